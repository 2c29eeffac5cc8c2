"""Calls a hook on a batch and, if it raises, on smaller ones until the bad record is alone."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from pipeline.core.errors import BadRecord, describe
from pipeline.definition.snapshots import snapshot
from pipeline.mongo.client import as_fatal
from pipeline.policy.blame import split
from pipeline.records.columns import checked_columns, rows_of
from pipeline.workers.context import Context

T = TypeVar("T")

_MEMORY = 2_000  # Records over which the failure rate is measured.


class Attempts:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._tried = self._failed = 0.0

    def run(
        self,
        members: Sequence[T],
        call: Callable[[Sequence[T]], None],
        fail: Callable[[T, BaseException], None],
        singly: bool,
    ) -> None:
        groups = self.groups(members, singly)[::-1]
        while groups:
            group = groups.pop()
            try:
                call(group)
                self.passed(len(group))
            except BaseException as error:
                if fatal := as_fatal(error):
                    raise fatal from None
                if len(group) == 1:
                    fail(group[0], error)
                groups += self.failed(group, describe(error))[::-1]

    def groups(self, members: Sequence[T], singly: bool) -> list[Sequence[T]]:
        if singly or self._context.job._one_at_a_time:
            return [members[at : at + 1] for at in range(len(members))]
        return [members] if members else []

    def passed(self, count: int) -> None:
        self._tried += count
        if self._tried > _MEMORY:
            self._tried, self._failed = self._tried / 2, self._failed / 2

    def failed(self, group: Sequence[T], error: str) -> list[Sequence[T]]:
        """What to try instead."""
        if len(group) == 1:
            self._failed += 1
            self.passed(1)
            return []
        if len(group) <= 3 and not self._failed and self._tried > 50:
            self._context.notice(
                f"{self._context.role.stage} fails on batches whose records pass in smaller "
                f"ones, which is slow: {error}",
                topic="batches",
            )
        return split(group, self._failed / self._tried if self._failed >= 3 else 0.0)


def one_each(hook: str, returned: Any, count: int) -> list[Any]:
    """The hook's values, once it is certain which item each belongs to."""
    if hook == "infer" and isinstance(returned, Mapping):
        return rows_of(checked_columns(returned, count))
    if isinstance(returned, Mapping | str | bytes | set) or not isinstance(returned, Iterable):
        raise BadRecord(
            f"{hook} returned {'None' if returned is None else type(returned).__name__}. "
            "It must return a list with one value for each item, in order."
        )
    values = returned
    if type(values) is not list:
        values = list(map(snapshot, values) if isinstance(values, Iterator) else values)
    if len(values) != count:
        raise BadRecord(
            f"{hook} returned {len(values)} values for {count} items. It must return one for each "
            "item, in order. To drop a record, return None from preprocess."
        )
    return values
