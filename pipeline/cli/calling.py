"""`call`."""

import collections
from collections.abc import Iterator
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
    from pipeline.service.calls.client import service_of

    settings, failed = load_settings(flags), False
    places: collections.deque[str] = collections.deque()
    with service_of(settings, url) as service:
        for answer in service._answers(_records(inputs or ["-"], settings, places)):
            place = places.popleft()
            if error := answer.get("error"):
                log.complain(f"{place} failed in {error['stage']}: {error['message']}")
                failed = True
            show(line_of(answer.get("result", answer)))
    raise typer.Exit(int(failed))


def _records(inputs: list[str], settings: Any, places: collections.deque[str]) -> Iterator[Any]:
    from pipeline.inputs.files import read_sources
    from pipeline.inputs.records import Broken, checked
    from pipeline.inputs.sources import find_sources

    for source, (line, raw) in read_sources(find_sources(inputs), settings):
        places.append(f"{source.name}:{line}")
        try:
            yield checked(raw)[0]
        except BadRecord as error:
            yield Broken(str(error))
