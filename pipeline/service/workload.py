"""What a service does with its warm job, and what the service offers it."""

from typing import Protocol

from pipeline.host.loop import Steps
from pipeline.runs.sources.base import Place
from pipeline.state.ledger import Entry

WIND_DOWN_SECONDS = 45  # With the time that closing takes, within the unit's TimeoutStopSec.


class ServiceHost(Protocol):
    @property
    def place(self) -> Place: ...

    @property
    def must_give_way(self) -> bool:
        """To a stop, or to a reloaded job."""

    @property
    def is_rung(self) -> bool:
        """Whether a command has asked for attention since this was last read."""

    def show(self, status: str, publish: bool = True) -> None:
        """Tell systemd what we are doing, and with `publish` also `pipeline status`."""

    def idle(self) -> Steps[None]:
        """Until a ring, a signal, or a moment has passed."""


class Workload(Protocol):
    kind: str

    def work(self, service: ServiceHost) -> Steps[None]:
        """Return now and then, and soon once the service must give way."""

    def owed(self, place: Place) -> list[Entry]:
        """The submissions that a reloaded job takes over."""
