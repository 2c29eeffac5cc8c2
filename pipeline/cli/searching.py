"""`search`."""

import textwrap
from typing import Annotated, Any

import typer

from pipeline.cli.flags import Json, Where, with_flags
from pipeline.cli.output import printing_to_stderr, show

_SHOWN_CHARACTERS = 240


@with_flags("config job job_name option collection uri database state_dir set")
def search(
    flags: Any,
    text: Annotated[
        str, typer.Argument(metavar="TEXT", help="The query. For embed-images, an image's file.")
    ],
    limit: Annotated[int, typer.Option(min=1, metavar="N", help="How many results.")] = 10,
    where: Where = None,
    rerank: Annotated[
        bool,
        typer.Option("--rerank", help="Order the best 50 with the cross-encoder search.reranker."),
    ] = False,
    as_json: Json = False,
) -> None:
    """Show the stored results that are nearest to TEXT, the best first."""
    from pipeline.catalog.picking import spells_out_a_job
    from pipeline.core.config import load_settings
    from pipeline.definition.spec import spec_from_settings
    from pipeline.mongo import extended_json
    from pipeline.mongo.filters import parse_filter
    from pipeline.runs.hits import text_of
    from pipeline.runs.search import Search

    settings = load_settings(flags)
    wanted = {} if where is None else parse_filter(where)
    with printing_to_stderr():
        spec = spec_from_settings(settings.job) if spells_out_a_job(settings) else None
        searching = Search(settings, spec)
        results = searching.nearest(text, limit, wanted, rerank)
    for result in results:
        if as_json:
            print(extended_json.as_json(result), flush=True)
            continue
        id = extended_json.as_json(result["document"]["_id"], ensure_ascii=False)
        page = result["document"].get("page")
        score = result.get("rerank_score", result["score"])
        show(f"{score:.3f}  {id}" + (f", page {page}" if type(page) is int else ""))
        if stored := text_of(result, searching.info).strip():
            start = " ".join(stored[: 4 * _SHOWN_CHARACTERS].split())
            start = start if len(start) <= _SHOWN_CHARACTERS else f"{start[:_SHOWN_CHARACTERS]}..."
            show(textwrap.indent(textwrap.fill(start, 90), " " * 7))
