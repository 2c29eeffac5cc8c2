"""The one place where the supervisor's process waits."""

import contextlib
import select
from collections.abc import Generator, Iterable
from typing import Protocol, TypeVar

T = TypeVar("T")

# Long work is a generator, which yields the most seconds that may pass before it goes on.
Steps = Generator[float, None, T]
SOON = 0.1


class Part(Protocol):
    """Something that the loop wakes for. None of its methods may block."""

    def descriptors(self) -> Iterable[int]: ...

    def before_wait(self) -> float:
        """Start what can be started. Returns the most seconds that the loop may wait."""

    def after_wait(self) -> None: ...


class Loop:
    def __init__(self) -> None:
        self.parts: list[Part] = []

    def turn(self, seconds: float) -> None:
        poll = select.poll()
        for part in self.parts:
            seconds = min(seconds, part.before_wait())
            for descriptor in part.descriptors():
                poll.register(descriptor, select.POLLIN)
        poll.poll(1000 * max(0.0, seconds))
        for part in self.parts:
            part.after_wait()

    def run(self, steps: Steps[T]) -> T:
        try:
            while True:
                self.turn(next(steps))
        except StopIteration as end:
            return end.value  # type: ignore[no-any-return]
        finally:
            steps.close()


def beside(*several: Steps[T]) -> Steps[T]:
    """Run the generators side by side until one of them ends, and then close the others."""
    with contextlib.ExitStack() as stack:
        for steps in several:
            stack.callback(steps.close)
        while True:
            try:
                seconds = min([next(steps) for steps in several])
            except StopIteration as end:
                return end.value  # type: ignore[no-any-return]
            yield seconds
