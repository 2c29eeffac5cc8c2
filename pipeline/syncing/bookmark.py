"""A sync's place in a change stream, kept in the ledger."""

import msgspec

from pipeline.protocol.orders import Identity, Query
from pipeline.runs.sources.base import Place
from pipeline.state.ledger import BOOKMARK


class Bookmark:
    """A saved bookmark is valid only for the same query, job, model and collections."""

    def __init__(self, place: Place, query: Query) -> None:
        session, self._ledger, presence = place
        self._target, info = presence.target, session.info
        self._job = query, info.salt, info.hidden_state, session.revisions.chosen
        self._saved = self._ledger.note(self._target, BOOKMARK)

    @property
    def exists(self) -> bool:
        return bool(self._saved)

    def token(self, identity: Identity) -> bytes | None:
        saved, subject = self._saved or b"", self._subject(identity)
        return saved.removeprefix(subject) if saved.startswith(subject) else None

    def save(self, identity: Identity, token: bytes | None) -> None:
        note = self._subject(identity) + token if token else None
        if note != self._saved:
            self._ledger.set_note(self._target, BOOKMARK, note)
            self._saved = note

    def _subject(self, identity: Identity) -> bytes:
        """What the bookmark is valid for. It is saved in front of the stream's token."""
        return msgspec.msgpack.encode([*self._job, identity])
