"""Names a run's source, for marks and the catalog."""

import json

from pipeline.core.settings import Settings
from pipeline.protocol.orders import Origin
from pipeline.records.identity import short_digest
from pipeline.state.ledger import Ledger, Request

_MOST_NAMED = 3


def origin_of(request: Request, settings: Settings) -> Origin:
    """A retry of files names no source in its request, so it needs `source_of_retry` instead."""
    input = request.input
    if input.collection:
        name = f"{input.database or settings.mongo.database}.{input.collection}"
        return Origin(short_digest(f"collection {name}"), name, _filter_digest(input.where))
    if input.files:
        name = request.sources[0].name
        picking = json.dumps([input.files, sorted(input.exclude)])
        return Origin(short_digest(f"folder {name}"), name, short_digest(picking), is_folder=True)
    names = sorted({each.input or each.name for each in request.sources}) or ["Python"]
    more = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
    return Origin(short_digest(f"files {names}"), ", ".join(names[:_MOST_NAMED]) + more)


def _filter_digest(where: str | None) -> bytes:
    """Spacing does not count, and {} is no filter."""
    parsed = json.loads(where or "{}")
    return short_digest(json.dumps(parsed, sort_keys=True) if parsed else "")


def source_of_retry(ledger: Ledger, request: Request, target: str) -> bytes:
    """The source of the failures. If they have several, it is a digest that no sync has."""
    sources = ledger.sources_of_failures(target, request.retry or None)
    return bytes.fromhex(sources.pop()) if len(sources) == 1 else short_digest("several sources")


def made_unmarked_results(
    ledger: Ledger, target: str, request: Request, settings: Settings
) -> bool:
    """Whether a sync of this source was the last to run before marks named their sources."""
    older = ledger.entries("target = ? AND json_extract(request, '$.source') IS NULL", target)
    is_synced = False
    for entry in older:
        if entry.request.retry is None:
            is_same = _reads_the_same(entry.request, request, settings)
            is_synced = is_same and (is_synced or entry.request.mirror)
    return is_synced


def _reads_the_same(older: Request, request: Request, settings: Settings) -> bool:
    if older.is_live or request.is_live:
        return origin_of(older, settings).digest == origin_of(request, settings).digest
    # An older request lists a folder's files, which come and go, and not the folder itself.
    inputs = tuple({f"{each.input}/" for each in request.sources})
    return bool(older.sources) and all(f"{x.name}/".startswith(inputs) for x in older.sources)
