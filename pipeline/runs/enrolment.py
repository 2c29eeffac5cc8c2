"""Enters a run in the ledger, and its job and source in the catalog."""

from msgspec.structs import replace

from pipeline.core import log
from pipeline.host.loop import Steps
from pipeline.protocol.orders import Enroll, Query, Standing, Survey
from pipeline.runs.origins import origin_of, source_of_retry
from pipeline.runs.sources.base import Place
from pipeline.state.ledger import Entry, Request


def begin_run(place: Place, request: Request) -> Entry:
    """Add a running run to the ledger."""
    _, ledger, presence = place
    ledger.close_killed_runs(presence.target)
    # The digest is stored at once, as an entry without one is taken to be of an older release.
    id = ledger.add("run", replace(request, source=_source_digest(place, request).hex()))
    ledger.start(id, presence.target)
    return ledger.get(id)


def enrolled(
    place: Place, entry: Entry, query: Query | None, survey: Survey, is_routine: bool = False
) -> Steps[Standing]:
    """Enter the job and the run's source in the catalog, and return what it says of them."""
    (session, ledger, presence), request = place, entry.request
    is_retry, source = request.retry is not None, _source_digest(place, request)
    if request.source is None:  # A submission is queued before its daemon's settings are known.
        ledger.set_source_digest(entry.id, source.hex())
    standing = yield from session.ask(
        Enroll(
            origin=None if is_retry else origin_of(request, session.settings),
            revisions=session.revisions,
            query=query,
            after=tuple(request.input.after),
            is_empty=survey.empty,
            is_routine=is_routine,
            is_live=presence.kind == "sync",
        )
    )
    assert isinstance(standing, Standing)
    if not is_routine:
        for remark in standing.remarks:
            log.say(remark)
    if not is_retry:
        return standing
    stamp = replace(standing.stamp, source=source)
    return replace(standing, stamp=stamp, sources=frozenset([source]))


def _source_digest(place: Place, request: Request) -> bytes:
    if request.retry is not None and not request.is_live:
        return source_of_retry(place.ledger, request, place.presence.target)
    return origin_of(request, place.session.settings).digest
