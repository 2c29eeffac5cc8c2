"""A folder of 500 documents of five kinds to stored vectors, against LangChain's usual recipe."""

import html
import itertools
import random
import sys
import textwrap

from benchmarks.arena import open_arena
from benchmarks.isolation import go_offline
from benchmarks.measure import measure
from benchmarks.reuse import command
from benchmarks.texts import real_texts
from benchmarks.workloads import MODEL
from tests.documents.making import pdf, word

DOCUMENTS, PARAGRAPHS, TOKENS = 500, 5000, 200


def as_pdf(paragraphs):
    lines = [line for each in paragraphs for line in (*textwrap.wrap(each, 80), "")]
    return pdf(*("\n".join(lines[at : at + 50]).strip() for at in range(0, len(lines), 50)))


def as_page(paragraphs):
    body = "".join(f"<p>{html.escape(each)}</p>\n" for each in paragraphs)
    return f"<html><style>p {{ margin: 1em }}</style><body>{body}</body></html>".encode()


def as_text(paragraphs):
    return "\n\n".join(paragraphs).encode()


def fill(folder):
    """The text is Python's documentation. No paragraph is used twice."""
    makers = {"md": as_text, "txt": as_text, "html": as_page, "pdf": as_pdf}
    kinds = itertools.cycle([*makers.items(), ("docx", lambda some: word(*some))])
    paragraphs = real_texts(PARAGRAPHS)
    cuts = [0, *sorted(random.Random(0).sample(range(1, PARAGRAPHS), DOCUMENTS - 1)), PARAGRAPHS]
    folder.mkdir()
    for (start, end), (ending, make) in zip(itertools.pairwise(cuts), kinds, strict=False):
        (folder / f"{start}.{ending}").write_bytes(make(paragraphs[start:end]))


def main():
    go_offline(needs_model=True, must_isolate=True)
    with open_arena(with_redis=False) as arena:
        fill(folder := arena.folder / "documents")
        words = "sync", "--once", folder, "--files", "*", "--job", "embed"
        words += "--option", f"passage_tokens={TOKENS}"
        peer = measure([sys.executable, "-m", "benchmarks.peers.lang_chain", folder, MODEL, TOKENS])
        first = command(arena, *words)
        with (folder / "0.md").open("a") as edited:
            edited.write("\n\nThis sentence is new.")
        second = command(arena, *words)
        assert (first["stored"], second["stored"]) == (DOCUMENTS, 1), (first, second)
        passages = arena.db.embed.count_documents({})
    print("| Measured | Result |\n|---|---|")
    print(f"| LangChain | {peer.seconds:.1f} s, {int(peer.output):,} passages |")
    print(f"| Passages that the first pass reused | {first['reused']} |")
    for name, run in ("The first pass", first), ("After an edit", second):
        speed = peer.seconds / run["wall"]
        print(f"| {name} | {run['wall']:.1f} s, {speed:.2f}× the speed, {passages:,} passages |")


if __name__ == "__main__":
    main()
