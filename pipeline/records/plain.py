"""Tells, at C speed, when many values can take a fast path that knows only built-in types."""

import gc
from typing import Any

_BUILT_IN = {dict, list, tuple, str, int, float, bool, bytes, type(None)}


def is_plain(values: list[Any], deepest: int, most_per_level: float = float("inf")) -> bool:
    """Whether the values hold only exact built-in types, within limits of depth and breadth."""
    for _ in range(deepest):
        if len(values) > most_per_level or not _BUILT_IN.issuperset(map(type, values)):
            return False
        if not (values := gc.get_referents(*values)):
            return True
    return False


def all_are(values: list[Any], *kinds: type) -> bool:
    return set(kinds).issuperset(map(type, values))
