"""What the supervisor's dispatcher and the gateway, in its own process, say to each other."""

from collections.abc import Sequence

from msgspec import Struct

from pipeline.protocol.messages import Failure
from pipeline.records.texts import Embeds
from pipeline.service.searches.messages import SearchSetup

SOCKET = "calls.sock"
MOST_RECORDS = 2**14  # In one call.

Outcome = bytes | Failure  # A result is JSON.
Packed = str | bytes  # A caller's JSON, or a record that the gateway has made and pickled.


class ServiceState(Struct, frozen=True):
    """The gateway's first message, and again at each change."""

    token: str | None
    most_bytes: int
    embeds: Embeds | None
    memory_bytes: int = 0  # What all the workers may use.
    model: str = ""
    search: SearchSetup | None = None
    patience_seconds: float = 0.0  # For which a call may go without any record being answered.
    opens_files: bool = False  # A record's error may tell of this host's files.
    outage: str = ""  # What the job's `lookup` cannot reach.
    is_ready: bool = False  # The job is loaded.
    was_ready: bool = False  # So a call can wait for the reload to end.
    is_stopping: bool = False


class ToCompute(Struct, frozen=True):
    rows: list[int]
    records: list[Packed]


class Computed(Struct, frozen=True):
    rows: Sequence[int]
    outcomes: Sequence[Outcome]


class CallFigures(Struct, frozen=True):
    """The `calls` of `status`."""

    answered: int = 0
    refused: int = 0
    waiting: int = 0
    per_second: float = 0.0
    median_seconds: float | None = None
    p99_seconds: float | None = None
