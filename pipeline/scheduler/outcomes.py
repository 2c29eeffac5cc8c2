"""What a feed hears. Each of its records is in exactly one Ended, Failed, Returned or Lost."""

from collections import Counter
from collections.abc import Sequence

from msgspec import Struct

from pipeline.protocol.messages import Ending, Failure, JoinTallies
from pipeline.protocol.orders import Answer, Block, Question
from pipeline.records.chunk import Parts


class Ended(Struct, frozen=True):
    how: Ending
    rows: Sequence[int]


class Failed(Struct, frozen=True):
    failures: Sequence[Failure]


class Returned(Struct, frozen=True):
    rows: Sequence[int]
    results: list[bytes | Parts]


class Lost(Struct, frozen=True):
    """These records were on a Ray node that died, and must be put in again."""

    rows: Sequence[int]


class FailedBefore(Struct, frozen=True):
    """Rows with an open failure in the ledger, and their keys' digests. Their outcomes follow."""

    digests: dict[int, bytes]


class Joined(Struct, frozen=True):
    tallies: JoinTallies


class Counted(Struct, frozen=True):
    """What the summary counts beside records, such as reused results."""

    counts: Counter[str]


class Reply(Struct, frozen=True):
    question: Question
    answer: Answer


class Found(Struct, frozen=True):
    """A block that a question has staged, ahead of its reply."""

    block: Block


Outcome = Ended | Failed | Returned | Lost | FailedBefore | Joined | Counted | Reply | Found
