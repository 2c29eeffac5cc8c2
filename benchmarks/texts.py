"""Real texts of mixed length that every machine has: paragraphs of Python's documentation."""

import ast
import random
import re
import sysconfig
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics

SHORTEST_CHARACTERS = 60  # below this they are mostly headings and signatures
DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)


def real_texts(count):
    """Distinct paragraphs in a shuffled order that is fixed for each version of Python."""
    paragraphs = _paragraphs()
    if count > len(paragraphs):
        raise ValueError(f"This Python has only {len(paragraphs)} paragraphs, not {count}.")
    return paragraphs[:count]


@cache
def _paragraphs():
    distinct = {
        " ".join(paragraph.split())
        for document in [*topics.values(), *_docstrings()]
        for paragraph in re.split(r"\n\s*\n", document)
    }
    paragraphs = sorted(text for text in distinct if _is_prose(text))
    random.Random(0).shuffle(paragraphs)
    return paragraphs


def _is_prose(text):
    letters = sum(map(str.isalpha, text))
    return len(text) >= SHORTEST_CHARACTERS and letters > len(text) / 2 and text.isprintable()


def _docstrings():
    # Parsed, not imported: some modules act when they are imported.
    for path in Path(sysconfig.get_path("stdlib")).glob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, DOCUMENTED) and (docstring := ast.get_docstring(node)):
                yield docstring
