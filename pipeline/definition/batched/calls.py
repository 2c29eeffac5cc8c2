"""One record's call of a batched function."""

from collections.abc import Collection, Sequence
from contextvars import copy_context
from typing import Any

from pipeline.definition.batched import blocks, rows
from pipeline.definition.batched.wrapper import Batched

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

NO_ANSWER: Any = object()


class BatchedCall:
    """If it has neither a `result` nor an `error` after its wait, its record makes it alone."""

    __slots__ = "arguments", "columns", "context", "error", "key", "modes", "result", "size", "to"

    def __init__(self, to: Batched, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.to, self.arguments = to, (args, kwargs)
        self.columns: list[Any] = []  # The lists, arrays and tensors among the arguments.
        is_simple = len(args) == 1 and not kwargs
        layout = rows.layout(args[0] if is_simple else self.arguments, self.columns)
        self.key: object = is_simple, layout  # Only calls with equal keys are joined.
        sizes = {len(each) if type(each) is list else each.shape[0] for each in self.columns}
        self.size: int | None = sizes.pop() if len(sizes) == 1 else None
        self.result: Any = NO_ANSWER
        self.error: BaseException | None = None

    @property
    def may_hold_an_option(self) -> bool:
        """A list of one, such as `stop=["."]`, looks just like a batch of one."""
        return len(self.columns) > 1 and list in map(type, self.columns)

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

    def with_columns(self, columns: Sequence[Any]) -> Arguments:
        arguments: Arguments = rows.with_columns(self.arguments, iter(columns).__next__)
        return arguments

    def make_with(self, arguments: Arguments) -> Any:
        """Make a call as this one's record would, from outside that record."""
        args, kwargs = arguments
        with blocks.under(self.modes):
            return self.context.run(self.to.__wrapped__, *args, **kwargs)
