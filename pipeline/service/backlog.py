"""Which submission a daemon takes next."""

import os
from collections.abc import Iterator

from pipeline.core import log
from pipeline.state import spool
from pipeline.state.ledger import Entry, Ledger
from pipeline.state.presence import Presence, present

MOST_STRIKES = 10


def backlog(ledger: Ledger, presence: Presence) -> Iterator[Entry]:
    """This daemon's submissions, oldest first. Daemons of other jobs may share the folder."""
    others = None
    for entry in ledger.unfinished():
        if entry.kind == "submission" and presence.serves(entry.request.job):
            if others is None:
                others = {who["target"] for who in present(ledger.state)} - {presence.target}
            if (entry.request.target or entry.target) not in others:
                yield entry


def claim_next(ledger: Ledger, presence: Presence) -> Entry | None:
    for entry in backlog(ledger, presence):
        files = (source.path for source in spool.sources_of(ledger.state, entry.request))
        if lost := next((file for file in files if not os.path.isfile(file)), None):
            fail(ledger, entry, 2, f"Its snapshot {lost} is gone. Submit the input again.")
        elif entry.request.target not in (None, presence.target):
            why = "Those failures are of another job, collection or server than the daemon's."
            fail(ledger, entry, 2, why)
        elif entry.strikes >= MOST_STRIKES and any(
            other.id > entry.id for other in backlog(ledger, presence)
        ):
            why = (
                f"The daemon ended {entry.strikes} times while it worked on this, with nothing "
                "stored, so it was set aside for the next. The log says why."
            )
            fail(ledger, entry, 3, why)
        elif ledger.claim(entry, presence.target):
            return entry
    return None


def fail(ledger: Ledger, entry: Entry, exit_status: int, error: str) -> None:
    if ledger.finish(entry.id, "failed", exit_status, log.hide_passwords(error)):
        log.complain(f"Submission {entry.id} failed. {error}")
