"""One record's call of a batched function, and the one call that is made for many."""

from collections.abc import Callable, Collection, Sequence
from contextvars import copy_context
from types import CodeType, FrameType
from typing import Any

from pipeline.core.errors import BadRecord
from pipeline.definition.batched import blocks, rows
from pipeline.definition.batched.tally import Tally
from pipeline.definition.batched.wrapper import Batched


class WrongRows(BadRecord):
    pass


class Call:
    """Its `result` or its `error` is set by `answer`."""

    __slots__ = "arguments", "columns", "context", "error", "key", "modes", "result", "size", "to"

    def __init__(self, to: Batched, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.to, self.arguments = to, (args, kwargs)
        self.columns: list[Any] = []
        is_simple = len(args) == 1 and not kwargs
        self.key: object = (
            is_simple,
            rows.layout(args[0] if is_simple else self.arguments, self.columns),
        )
        sizes = {len(each) if type(each) is list else each.shape[0] for each in self.columns}
        self.size: int | None = sizes.pop() if len(sizes) == 1 else None
        self.result: Any = None
        self.error: BaseException | None = None

    @property
    def name(self) -> str:
        return self.to._batched_label[0]

    def obstacle(self, caller: FrameType, outermost: CodeType, changes_arguments: bool) -> str:
        """Why it cannot wait for other calls, or ""."""
        if not self.columns:
            return "it gets no list, array or tensor that could be joined."
        if self.size is None:
            return (
                "the lists or arrays that it gets differ in length. "
                "Pass what is no batch as a tuple, or bind it with functools.partial."
            )
        if changes_arguments:
            return "it changes its arguments. Let it work on a copy."
        if place := blocks.unknown_block(caller, outermost):
            return (
                f"it is called inside the `with` block of {place}, which other records would run "
                "in too. Move the block into the batched function, or the call out of it."
            )
        return ""

    def make_alone(self) -> Any:
        args, kwargs = self.arguments
        result = self.to.__wrapped__(*args, **kwargs)
        if self.size:  # So that whether a record fails does not depend on its company.
            self.share_out(result, [self.size])
        return result

    def set_aside(self, private_variables: Collection[Any]) -> None:
        """Take what the call depends on, before another record can change it."""
        self.columns = list(map(rows.own, self.columns))
        self.context, self.modes = copy_context(), blocks.modes()
        variables = self.context and frozenset(
            (variable, rows.as_key(value))
            for variable, value in self.context.items()
            if variable not in private_variables
        )
        self.key = self.to._batched_identity, self.key, self.modes, variables or None

    def share_out(self, result: Any, sizes: list[int]) -> Sequence[Any]:
        try:
            return rows.shared_out(result, sizes)
        except rows.NoRows as problem:
            raise WrongRows(
                f"{self.name} returned {problem}. A batched function must return a row for each "
                "row that it gets: a list, an array or a tensor, or a dict or a tuple of those. "
                "Several inputs go in a tuple or a dict, since a list is itself a batch."
            ) from None


def answer(calls: Sequence[Call], tally: Tally, is_shared: Callable[[BaseException], bool]) -> None:
    """Make like calls as one, and as halves if that raises.

    An error that `is_shared` is no one call's fault, and is raised.
    """
    first = calls[0]
    try:
        with blocks.under(first.modes):
            shares = first.share_out(_as_one(calls, tally), [call.size or 0 for call in calls])
    except (Exception, SystemExit) as error:
        if len(calls) == 1:
            first.error = error
            return
        if is_shared(error):
            raise
        miscounted = str(error) if isinstance(error, WrongRows) else ""
    else:
        for call, share in zip(calls, shares, strict=True):
            call.result = share
        return
    half = len(calls) // 2
    answer(calls[:half], tally, is_shared)
    answer(calls[half:], tally, is_shared)
    if miscounted and all(call.error is None for call in calls):  # The function is at fault, then.
        for call in calls:
            call.error = WrongRows(miscounted)


def _as_one(calls: Sequence[Call], tally: Tally) -> Any:
    first = calls[0]
    columns = list(map(rows.joined, zip(*[call.columns for call in calls], strict=True)))
    args, kwargs = rows.with_columns(first.arguments, iter(columns).__next__)
    return tally.make(lambda: first.context.run(first.to.__wrapped__, *args, **kwargs), columns)
