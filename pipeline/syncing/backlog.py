"""Keeps the changes from a stream until each has an outcome. This has no I/O and no clock."""

import itertools
from collections import deque
from collections.abc import Container, Iterable, Mapping, Sequence

from msgspec import Struct

from pipeline.protocol.orders import Id


class _Answer(Struct):
    """One batch of events from the stream, and how many of its changes have no outcome yet."""

    token: bytes | None
    changed_at: float
    left: int = 0


class Backlog:
    """A changed id first waits, then is being read, and then is under way in a block.

    `token` is the place in the stream up to which every change has an outcome.
    """

    def __init__(self, token: bytes | None) -> None:
        self.token = token
        self._answers: deque[_Answer] = deque()
        self._waiting: dict[Id, _Answer] = {}  # Each id has the earliest answer that named it.
        self._being_read: dict[Id, _Answer] = {}
        self._under_way: dict[str, list[_Answer]] = {}  # By block.

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    @property
    def blocks(self) -> int:
        return len(self._under_way)

    @property
    def oldest_change_at(self) -> float | None:
        return self._answers[0].changed_at if self._answers else None

    def heard(self, ids: Iterable[Id], token: bytes | None, changed_at: float) -> None:
        answer = _Answer(token, changed_at)
        self._answers.append(answer)
        fresh = dict.fromkeys((each for each in ids if each not in self._waiting), answer)
        self._waiting |= fresh
        answer.left = len(fresh)
        self._advance()

    def has_free(self, held: Container[Id]) -> bool:
        return any(each not in held for each in self._waiting)

    def begin_reading(self, held: Container[Id], most: int) -> list[Id]:
        ids = list(itertools.islice((each for each in self._waiting if each not in held), most))
        self._being_read = {each: self._waiting.pop(each) for each in ids}
        return ids

    def end_reading(self, blocks: Mapping[str, Sequence[Id]], unread: Iterable[Id]) -> None:
        """The ids that are neither in a block nor unread need no work."""
        answers, self._being_read = self._being_read, {}
        for each in unread:
            if later := self._waiting.get(each):  # The id changed again, and one reading will do.
                later.left -= 1
            self._waiting[each] = answers.pop(each)
        for block, ids in blocks.items():
            self._under_way[block] = [answers.pop(each) for each in ids if each in answers]
        self._settle(answers.values())

    def done(self, block: str) -> None:
        self._settle(self._under_way.pop(block))

    def _settle(self, answers: Iterable[_Answer]) -> None:
        for answer in answers:
            answer.left -= 1
        self._advance()

    def _advance(self) -> None:
        while self._answers and not self._answers[0].left:
            self.token = self._answers.popleft().token
