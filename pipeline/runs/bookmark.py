"""A sync's place in a change stream, kept in the ledger."""

import msgspec

from pipeline.protocol.orders import Query
from pipeline.runs.sources.base import Place

_NAME = "bookmark"


class Bookmark:
    """It holds only for the same query, job and collections, and only after a whole pass."""

    def __init__(self, place: Place, query: Query, identity: bytes) -> None:
        session, self._ledger, presence = place
        self._target, info = presence.target, session.info
        self._subject = msgspec.msgpack.encode([query, identity, info.salt, info.hidden_state])
        noted = self._ledger.note(self._target, _NAME) or b""
        is_ours = noted.startswith(self._subject)
        self.token = noted.removeprefix(self._subject) if is_ours else None
        self.is_outdated = bool(noted) and not is_ours

    def move(self, token: bytes | None) -> None:
        if token != self.token or self.is_outdated:
            self._ledger.set_note(self._target, _NAME, token and self._subject + token)
            self.token, self.is_outdated = token, False
