"""Calls a hook on a batch and, if it raises, on smaller ones until the bad record is alone.

The workers, `try` and `map(inline=True)` all call hooks through this.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import repeat
from typing import TYPE_CHECKING, Any, TypeVar

from pipeline.core.errors import NOT_RUN, BadRecord, Blame, RetryLater, Surroundings, describe
from pipeline.definition.built_in import built_in_of
from pipeline.definition.functions import functions_of
from pipeline.definition.job import Job
from pipeline.definition.snapshots import snapshot
from pipeline.mongo.client import as_fatal, is_outage
from pipeline.policy.blame import split
from pipeline.records.columns import as_tensors, checked_columns, rows_of
from pipeline.workers.patience import Patience
from pipeline.workers.runtimes.faults import is_out_of_memory

if TYPE_CHECKING:
    from pipeline.definition.batched.joiner import Joiner

T = TypeVar("T")

_MEMORY = 2_000  # Records over which the failure rate is measured.


def blame_for(error: BaseException) -> Blame:
    if as_fatal(error):
        return Blame.FATAL
    if is_outage(error) or isinstance(error, RetryLater):
        return Blame.OUTAGE
    return Blame.MEMORY if is_out_of_memory(error) else Blame.RECORD


def prepare(job: Job) -> None:
    """Load what `preprocess` needs, so that a failure is the run's and not each record's."""
    if owner := built_in_of(job) or functions_of(job):
        owner.prepare()


class Attempts:
    def __init__(self, job: Job, hook: str, surroundings: Surroundings, patience: Patience) -> None:
        self._patience = patience
        self._job, self._hook, self._surroundings = job, hook, surroundings
        self._tried = self._failed = 0.0
        self._has_warned = False
        built_in = built_in_of(job)
        self._lean = built_in if built_in and built_in.is_lean() else None
        self._functions = functions = functions_of(job)
        self.joiner: Joiner | None = None
        is_joinable = functions and hook in functions.steps.keys() & {"lookup", "infer"}
        if functions and is_joinable and getattr(job, hook) == getattr(functions, hook):
            from pipeline.definition.batched import joiner  # It imports NumPy, which is slow.

            self.joiner = joiner.Joiner(functions.steps[hook].function, surroundings)

    @property
    def one_at_a_time(self) -> bool:
        """A loop's functions gain nothing from batches, unless their calls are joined."""
        return self.joiner.one_at_a_time if self.joiner else self._functions is not None

    def lookup(self, db: Any, items: list[Any]) -> list[Any]:
        if self.joiner and self._functions:
            return self._functions.for_infer(items, self.joiner.run([(each,) for each in items]))
        return one_each("lookup", self._job.lookup(db, items), len(items))

    def infer(self, items: list[Any], is_stored: bool) -> Any:
        """What the hook returns. For a lean job, `items` hold only the model's inputs."""
        if self.joiner and self._functions:
            return self.joiner.run(list(map(self._functions.infer_arguments, items)))
        if self._lean:
            columns = self._lean.columns(items)
            return columns if is_stored else as_tensors(columns)
        return self._job.infer(items)

    async def infer_async(self, items: list[Any]) -> Any:
        if self._lean:
            return [await self._lean.row(each) for each in items]
        return await self._job.infer(items)  # type: ignore[misc]

    def run(
        self,
        members: Sequence[T],
        call: Callable[[Sequence[T]], Sequence[T] | None],
        fail: Callable[[T, BaseException], None],
        singly: bool,
    ) -> None:
        """`call` may return members that it has not run."""
        pending = [members]
        while pending:
            for group in self.groups(pending.pop(), singly):
                try:
                    with self._patience.turn():
                        not_run = call(group) or ()
                    pending.append(not_run)
                    self.passed(len(group) - len(not_run))
                except RetryLater as later:
                    self._patience.refused(later)
                    pending += split(group)[::-1]  # A whole batch may be over the server's limit.
                except BaseException as error:
                    if self._surroundings.blame(error) is Blame.FATAL:
                        raise as_fatal(error) or error from None
                    if len(group) == 1:
                        fail(group[0], error)
                    pending += self.failed(group, describe(error))[::-1]

    def groups(self, members: Sequence[T], singly: bool) -> Iterator[Sequence[T]]:
        """They come one by one, since a call may show that the rest can go together."""
        for at in range(len(members)):
            if not (singly or self.one_at_a_time):
                yield members[at:] if at else members
                return
            yield members[at : at + 1]

    def sort_out(
        self, members: Sequence[T], results: list[Any], fail: Callable[[T, BaseException], None]
    ) -> tuple[Sequence[T], list[Any], list[T]]:
        """The members that have a result, their results, and the members that are still to run.

        An exception in a result's place fails its member.
        """
        if not any(map(issubclass, set(map(type, results)), repeat(BaseException))):
            return members, results, []
        finished, kept, not_run, later = [], [], [], None
        for member, result in zip(members, results, strict=True):
            if not isinstance(result, BaseException):
                finished.append(member)
                kept.append(result)
            elif result is NOT_RUN or isinstance(result, RetryLater):
                not_run.append(member)
                later = result if isinstance(result, RetryLater) else later
            else:
                fail(member, result)
        if later:
            self._patience.refused(later)
        return finished, kept, not_run

    def passed(self, count: int) -> None:
        if count:
            self._patience.succeeded()
        self._tried += count
        if self._tried > _MEMORY:
            self._tried, self._failed = self._tried / 2, self._failed / 2

    def failed(self, group: Sequence[T], error: str) -> list[Sequence[T]]:
        """What to try instead."""
        if len(group) == 1:
            self._failed += 1
            self.passed(1)
            return []
        if len(group) <= 3 and not self._failed and self._tried > 50 and not self._has_warned:
            self._has_warned = True
            self._surroundings.warn(
                f"{self._hook} fails on batches whose records pass in smaller ones, which is "
                f"slow: {error}"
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
