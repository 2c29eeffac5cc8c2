"""A prompt with places for a record's values."""

import re
from collections.abc import Callable
from typing import Any

from pipeline.core.errors import UsageError
from pipeline.mongo.extended_json import as_json

_PIECE = re.compile(r"\{\{|\}\}|\{([^{}\"'\n]+)\}|[{}]")


class PromptTemplate:
    """It is read once, so a record's text is never taken for a template."""

    def __init__(self, option: str, text: str) -> None:
        self._texts, self.fields, end = [""], list[str](), 0
        for piece in _PIECE.finditer(text):
            self._texts[-1] += text[end : piece.start()]
            end = piece.end()
            if piece[1]:
                self.fields.append(piece[1].strip())
                self._texts.append("")
            elif len(piece[0]) == 2:
                self._texts[-1] += piece[0][0]
            else:
                raise UsageError(
                    f"The option {option} has a brace that is no {{field}}, at "
                    f"{text[piece.start() :][:30]!r}. Write {{{{ and }}}} for braces of its own."
                )
        self._texts[-1] += text[end:]

    def filled(self, value_of: Callable[[str], Any]) -> str:
        values = map(_as_text, map(value_of, self.fields))
        return self._texts[0] + "".join(map(str.__add__, values, self._texts[1:]))


def _as_text(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return as_json(value, ensure_ascii=False)
