"""What is known of one batched function."""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

from msgspec import Struct

from pipeline.definition.shipping import dump_items

T = TypeVar("T")


class Tally(Struct):
    name: str
    function: Any
    changes_arguments: bool = False
    asked: int = 0
    made: int = 0
    obstacle: str = ""
    checks_left: int = 4  # The first calls show whether it changes its arguments.

    def make(self, call: Callable[[], T], columns: list[Any]) -> T:
        self.made += 1
        self.checks_left -= 1
        if self.checks_left < 0:
            return call()
        before = _pickled(columns)
        try:
            return call()
        finally:
            self.changes_arguments |= before != _pickled(columns)


def _pickled(columns: list[Any]) -> bytes | None:
    with contextlib.suppress(Exception):
        return dump_items(columns)
    return None
