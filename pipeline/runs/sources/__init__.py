"""Where a run's records come from. A kind of source is a file here, and a line in `source_for`."""

from collections.abc import Iterable

from pipeline.runs.sources.base import Place, Source
from pipeline.runs.sources.staged import Files, OpenFailures, Records
from pipeline.state.ledger import Request


def source_for(place: Place, request: Request, records: Iterable[object] | None) -> Source:
    if records is not None:
        return Records(place, records)
    return Files(place, request) if request.retry is None else OpenFailures(place, request)
