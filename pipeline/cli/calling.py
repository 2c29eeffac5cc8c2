"""`call`."""

import collections
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from pipeline.cli.flags import Inputs, Json, with_flags
from pipeline.cli.output import show
from pipeline.core import log
from pipeline.core.errors import BadRecord

Url = Annotated[
    str | None, typer.Option("--url", metavar="URL", help="A service's daemon.address.")
]


@with_flags("config state_dir set")
def call(flags: Any, inputs: Inputs = None, url: Url = None, as_json: Json = False) -> None:
    """Send records to a running daemon or sync, and print a result a line."""
    from pipeline.core.config import load_settings
    from pipeline.mongo.extended_json import as_json as line_of
    from pipeline.service.calls.client import Service
    from pipeline.service.calls.messages import SOCKET

    settings, failed = load_settings(flags), False
    places: collections.deque[str] = collections.deque()
    with Service(url or Path(settings.state_dir, SOCKET), settings.daemon.token) as service:
        for answer in service._answers(_records(inputs or ["-"], settings, places)):
            place = places.popleft()
            if error := answer.get("error"):
                log.complain(f"{place} failed in {error['stage']}: {error['message']}")
                failed = True
            show(line_of(answer.get("result", answer)))
    raise typer.Exit(int(failed))


def _records(inputs: list[str], settings: Any, places: collections.deque[str]) -> Iterator[Any]:
    from pipeline.inputs import sources
    from pipeline.inputs.files import read_records
    from pipeline.inputs.records import Broken, checked

    with tempfile.TemporaryDirectory() as scratch:
        for source in sources.find_sources(inputs):
            if sources.is_stream(source):
                source = sources.copy(source, Path(scratch, "stream"))
            most = settings.limits.record_bytes
            for line, raw in read_records(source, settings.input, most, log.warn):
                places.append(f"{source.name}:{line}")
                try:
                    yield checked(raw)[0]
                except BadRecord as error:
                    yield Broken(str(error))
