"""What a service does with its warm job, and what the service offers it."""

from typing import Protocol

from pipeline.host.loop import Steps
from pipeline.runs.sources.base import Place
from pipeline.state.ledger import Entry

WIND_DOWN_SECONDS = 45  # This and the time to close must fit in the unit's TimeoutStopSec.


class ServiceHost(Protocol):
    @property
    def place(self) -> Place: ...

    @property
    def must_give_way(self) -> bool:
        """Whether the service is stopping, or a reloaded job is waiting to take over."""

    @property
    def is_rung(self) -> bool:
        """Whether a command has asked for attention since this was last read."""

    def show(self, status: str, publish: bool = True) -> None:
        """Tell systemd what we are doing, and with `publish` also `pipeline status`."""

    def idle(self) -> Steps[None]:
        """Wait for the doorbell or a signal, for a few seconds at most."""


class Workload(Protocol):
    kind: str

    def work(self, service: ServiceHost) -> Steps[None]:
        """Do some work. This must return soon once `service.must_give_way` is true."""

    def owed(self, place: Place) -> list[Entry]:
        """The submissions that a reloaded job takes over."""
