"""Groups failures by their cause, in bounded memory.

A failure is described at three levels: where it was raised, the wording of its message without the
particulars, and the message itself. It joins the group of the narrowest level that is common. So a
404 and a 429 from one line are told apart, while messages that each name their record are not.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from pipeline.state.ledger import FailedRecord

_MOST_COUNTED = 10_000
_MOST_GROUPS = 1_000
_MOST_SPLITS = 5  # So that one line with many messages cannot crowd out the other lines.
_MOST_SHOWN = 20
_EXAMPLES = 3
# What differs from one record to the next: quoted text, paths, and words that hold a digit.
_PARTICULARS = re.compile(r"""(?<!\w)(?:'[^']*'|"[^"]*"|/[^:]*\.\w+)|[\w./-]*[\d/][\w./-]*""")

_Cause = tuple[str, ...]  # The first one, two or three levels.


class Group(Struct):
    message: str  # That of the first example.
    examples: list[FailedRecord]
    count: int = 0
    is_mixed: bool = False  # Whether its failures' messages differ.


class Causes(NamedTuple):
    commonest: list[Group]
    others: int  # How many failures are in none of those groups.
    total: int
    retryable: int


def causes_of(read_failures: Callable[[], Iterable[FailedRecord]]) -> Causes:
    common = _common_causes(read_failures())
    groups: dict[_Cause, Group] = {}
    total = retryable = 0
    for failure in read_failures():
        total += 1
        retryable += failure.record is not None
        levels = _levels(failure)
        cause = next((each for each in (levels, levels[:2]) if each in common), levels[:1])
        if cause not in groups and len(groups) >= _MOST_GROUPS:
            continue
        message = levels[-1]
        group = groups.setdefault(cause, Group(message, []))
        group.count += 1
        group.is_mixed |= message != group.message
        if group.count <= _EXAMPLES:
            group.examples.append(replace(failure, record=None))
    commonest = sorted(groups.values(), key=lambda group: -group.count)[:_MOST_SHOWN]
    return Causes(commonest, total - sum(group.count for group in commonest), total, retryable)


def _common_causes(failures: Iterable[FailedRecord]) -> set[_Cause]:
    """The wordings and the messages that get a group of their own."""
    counts: Counter[_Cause] = Counter()
    for failure in failures:
        levels = _levels(failure)
        counts.update([levels[:2], levels])
        if len(counts) > _MOST_COUNTED:
            counts = Counter(dict(counts.most_common(_MOST_COUNTED // 2)))
    common, splits = set(), Counter[_Cause]()
    for cause, count in counts.most_common():
        if count > 1 and splits[cause[:-1]] < _MOST_SPLITS:
            splits[cause[:-1]] += 1
            common.add(cause)
    return common


def _levels(failure: FailedRecord) -> _Cause:
    message = failure.error.partition("\n")[0][:300]
    wording, frames = _PARTICULARS.sub("", message), failure.frames
    # An error without a traceback is one of ours, and its wording tells where it came from.
    kind = wording.partition(":")[0] if frames else wording
    return "\n".join([failure.stage, kind, *frames]), wording, message
