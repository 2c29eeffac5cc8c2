"""A search's hits as users get them, from the command, from Python and from the service."""

from typing import Any

from pipeline.core.errors import BadQuery, UsageError
from pipeline.definition.spec import JobInfo
from pipeline.mongo.documents import BOOKKEEPING
from pipeline.records.texts import values_named

Shown = dict[str, Any]

RERANKED = 50


def check_request(query: str, limit: int) -> None:
    if type(limit) is not int or limit < 1:
        raise UsageError(f"limit must be a whole number, 1 or more, not {limit!r}.")
    if not isinstance(query, str) or not query.strip():
        raise BadQuery(f"The query must be some text, not {query!r:.60}.")


def shown_hit(score: float, document: dict[str, Any], vector_field: str) -> Shown:
    hidden = BOOKKEEPING, vector_field
    return {"score": score, "document": {k: v for k, v in document.items() if k not in hidden}}


def text_of(hit: Shown, info: JobInfo) -> str:
    """The text that a hit's vector is of, if it is stored."""
    names = (info.embeds.stored_text, "text") if info.embeds else ("text",)
    found = ([x for x in values_named(hit["document"], each) if type(x) is str] for each in names)
    return "\n\n".join(next(filter(None, found), ()))


def reranked(hits: list[Shown], query: str, info: JobInfo, model: str) -> list[Shown]:
    from pipeline.models.reranking import rerank_scores

    texts = [text_of(each, info) for each in hits]
    if hits and not (info.embeds and any(texts)):
        raise BadQuery(
            "Reranking reads the hits' texts, and these results hold none. Run embed with "
            "passage_tokens, or with the text's field in keep."
        )
    scores = rerank_scores(model, query, texts) if hits else []
    scored = [hit | {"rerank_score": score} for hit, score in zip(hits, scores, strict=True)]
    return sorted(scored, key=lambda hit: -hit["rerank_score"])
