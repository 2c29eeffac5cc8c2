"""What the supervisor needs from an engine: workers, and a way to move chunks between them."""

from typing import Any, Protocol

from pipeline.definition.spec import JobInfo
from pipeline.pools.resources import Resources
from pipeline.protocol.messages import Role

Handle = Any  # A worker, in the pool's own terms.


class Pool(Protocol):
    elastic: bool  # Whether processes may be added beyond the plan's.

    @property
    def info(self) -> JobInfo | None:
        """The job's description, once `wait` has brought it."""

    def resources(self, needs_device: bool) -> Resources: ...

    def start(self, role: Role) -> Handle: ...

    def send(self, worker: Handle, message: Any) -> None: ...

    def stop(self, worker: Handle, gently: bool = False) -> None:
        """End a worker. `wait` reports its death."""

    def wait(self, seconds: float) -> list[tuple[Handle, Any]]:
        """The workers' messages. It may return early with none."""

    def rest(self) -> None:
        """No work is under way: give back what can be spared."""

    def close(self) -> None: ...
