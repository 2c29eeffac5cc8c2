"""Whether a run reuses results."""

import secrets

from pipeline.core.errors import UsageError
from pipeline.protocol.messages import Reusing
from pipeline.runs.session import Session
from pipeline.state.ledger import Request


def reusing_for(session: Session, request: Request) -> Reusing | None:
    """A submission's own choice comes before the daemon's."""
    chosen = session.settings.job.reuse if request.job.reuse is None else request.job.reuse
    if chosen or (chosen is None and session.info.reuses_by_default):
        is_local_built_in = session.info.lean and not session.info.is_async
        return Reusing(
            pass_id=1 + secrets.randbits(62),
            is_afresh=request.force,
            is_refresh=request.input.refresh,
            may_pause=chosen is None and is_local_built_in and not request.input.refresh,
        )
    if request.input.refresh:
        raise UsageError(
            "--refresh needs --reuse, or job.reuse, by which a result remembers the item that it "
            "was made from. That is right for a job whose infer gives equal items equal results."
        )
    return None
