"""Where a run's records come from. A kind of source is a file here, and a line in `source_for`."""

from collections.abc import Iterable

from pipeline.runs.sources.base import Place, RecordSource
from pipeline.runs.sources.collection import Collection, RekeyedCollection, query_for
from pipeline.runs.sources.staged import FileSource, FolderSource, IterableSource, OpenFailures
from pipeline.state.ledger import Request


def source_for(
    place: Place, request: Request, records: Iterable[object] | None = None
) -> RecordSource:
    if records is not None:
        return IterableSource(place, request, records)
    session, is_retry = place.session, request.retry is not None
    # A retry reads a collection or a folder afresh, since the ledger's copies may be stale. That
    # works only where a record's key says which document or file it is.
    if request.input.collection:
        query = query_for(request.input, session.settings, session.info)
        if query.is_keyed_by_id:
            return Collection(place, request, query)
        if not is_retry:
            return RekeyedCollection(place, request, query)
    elif request.input.files:
        is_keyed_by_path = session.info.key in (None, "_id", "path")
        if is_keyed_by_path or not is_retry:
            return FolderSource(place, request)
    return OpenFailures(place, request) if is_retry else FileSource(place, request)
