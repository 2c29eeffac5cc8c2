"""A run's dealings with the catalog."""

from msgspec.structs import replace

from pipeline.core import log
from pipeline.host.loop import Steps
from pipeline.protocol.orders import Enroll, Origin, Query, Standing, Survey
from pipeline.runs.origins import origin_of, source_of_retry
from pipeline.runs.sources.base import Place
from pipeline.state.ledger import Entry


def enrolled(
    place: Place, entry: Entry, query: Query | None, survey: Survey, is_routine: bool = False
) -> Steps[Standing]:
    """Enter the job and the run's source in the catalog."""
    (session, ledger, presence), request = place, entry.request
    origin: Origin | None = None
    if request.retry is None or request.is_live:
        origin = origin_of(request, session.settings)
    source = origin.digest if origin else source_of_retry(ledger, request, presence.target)
    if request.source is None:
        ledger.name_source(entry.id, source.hex())
    standing = yield from session.ask(
        Enroll(
            origin if request.retry is None else None,
            session.revisions,
            query,
            tuple(request.input.after),
            survey.empty,
            is_routine,
            is_live=presence.kind == "sync",
        )
    )
    assert isinstance(standing, Standing)
    for remark in () if is_routine else standing.remarks:
        log.say(remark)
    if request.retry is None:
        return standing
    stamp = replace(standing.stamp, source=source)
    return replace(standing, stamp=stamp, sources=frozenset([source]))
