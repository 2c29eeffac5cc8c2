"""Calls a hook on a batch and, if it raises, on smaller ones until the bad record is alone."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from pipeline.core.errors import BadRecord, describe
from pipeline.definition.functions import joiner_for
from pipeline.definition.snapshots import snapshot
from pipeline.mongo.client import as_fatal, is_outage
from pipeline.policy.blame import split
from pipeline.records.columns import checked_columns, rows_of
from pipeline.workers.context import Context
from pipeline.workers.runtimes.faults import is_out_of_memory

T = TypeVar("T")

_MEMORY = 2_000  # Records over which the failure rate is measured.


def is_no_records_fault(error: BaseException) -> bool:
    return is_out_of_memory(error) or is_outage(error) or as_fatal(error) is not None


class Attempts:
    def __init__(
        self, context: Context, is_shared: Callable[[BaseException], bool] = is_no_records_fault
    ) -> None:
        self._context = context
        self._tried = self._failed = 0.0
        self.joiner = joiner_for(
            context.job, context.role.stage, is_shared, lambda text: context.notice(text, text)
        )

    @property
    def one_at_a_time(self) -> bool:
        return self.joiner.one_at_a_time if self.joiner else self._context.job._one_at_a_time

    def run(
        self,
        members: Sequence[T],
        call: Callable[[Sequence[T]], Sequence[T] | None],
        fail: Callable[[T, BaseException], None],
        singly: bool,
    ) -> None:
        """`call` may return members that must be called again."""
        pending = [members]
        while pending:
            for group in self.groups(pending.pop(), singly):
                try:
                    pending.append(call(group) or ())
                    self.passed(len(group))
                except BaseException as error:
                    if fatal := as_fatal(error):
                        raise fatal from None
                    if len(group) == 1:
                        fail(group[0], error)
                    pending += self.failed(group, describe(error))[::-1]

    def groups(self, members: Sequence[T], singly: bool) -> Iterator[Sequence[T]]:
        """One by one, since a call may show that the rest can go together."""
        for at in range(len(members)):
            if not (singly or self.one_at_a_time):
                yield members[at:] if at else members
                return
            yield members[at : at + 1]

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
