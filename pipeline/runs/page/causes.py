"""Groups failures by their cause, in bounded memory."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from msgspec.structs import replace

from pipeline.state.ledger import FailedRecord

_MOST_TRACKED = 1_000
_MOST_SHOWN = 20
_EXAMPLES = 3
# What differs from one record to the next: quoted text, paths, and words that hold a digit.
_PARTICULARS = re.compile(r"""(?<!\w)(?:'[^']*'|"[^"]*"|/[^:]*\.\w+)|[\w./-]*[\d/][\w./-]*""")


class Causes(NamedTuple):
    commonest: list[tuple[int, list[FailedRecord]]]  # How many have it, and the first of them.
    others: int
    total: int


def causes_of(failures: Iterable[FailedRecord]) -> Causes:
    counts: Counter[tuple[str, ...]] = Counter()
    examples: dict[tuple[str, ...], list[FailedRecord]] = {}
    total = 0
    for total, failure in enumerate(failures, 1):  # noqa: B007
        if (cause := _cause(failure)) in counts or len(counts) < _MOST_TRACKED:
            counts[cause] += 1
            if counts[cause] <= _EXAMPLES:
                examples.setdefault(cause, []).append(replace(failure, record=None))
    commonest = [(count, examples[cause]) for cause, count in counts.most_common(_MOST_SHOWN)]
    return Causes(commonest, total - sum(count for count, _ in commonest), total)


def _cause(failure: FailedRecord) -> tuple[str, ...]:
    """The kind of error and the path to it, or with no traceback the message's wording."""
    frames = [line for line in failure.traceback.splitlines() if line.startswith("  File")]
    message = failure.error.partition("\n")[0][:300]
    kind = message.partition(":")[0] if frames else message
    return failure.stage, _PARTICULARS.sub("", kind), *frames
