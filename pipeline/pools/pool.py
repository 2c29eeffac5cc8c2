"""What the scheduler needs from an engine: workers, and a way to move chunks between them."""

from collections.abc import Hashable, Iterable
from typing import Protocol

from pipeline.definition.spec import JobInfo
from pipeline.pools.resources import Resources
from pipeline.protocol.messages import Event, Instruction, Parcel, Role
from pipeline.records.chunk import Chunk

Handle = Hashable  # A worker, in the pool's own terms.


class Pool(Protocol):
    """Only `close` may wait."""

    elastic: bool  # Whether processes may be added beyond the plan's.

    @property
    def info(self) -> JobInfo | None:
        """The job's description, once `poll` has brought it."""

    def resources(self, needs_device: bool) -> Resources: ...

    def start(self, role: Role) -> Handle: ...

    def send(self, worker: Handle, message: Instruction) -> None: ...

    def stop(self, worker: Handle, gently: bool = False) -> None:
        """End a worker. `poll` reports its death."""

    def hold(self, chunk: Chunk) -> Parcel: ...

    def open(self, parcel: Parcel) -> Chunk | None:
        """Read a chunk, which must hold no arrays. Returns None if it is gone."""

    def descriptors(self) -> Iterable[int]:
        """One of them is readable when `poll` has something to report."""

    def before_wait(self) -> float:
        """Returns the most seconds that may pass before the next `poll`."""

    def poll(self) -> list[tuple[Handle, Event]]:
        """Raises if the job cannot be imported."""

    def rest(self) -> None:
        """No work is under way: give back what can be spared."""

    def close(self) -> None: ...
