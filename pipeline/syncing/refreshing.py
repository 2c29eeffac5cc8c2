"""For `sync --refresh`: watches the collections that the job's `join` has read."""

import time

from pipeline.host.loop import Steps
from pipeline.protocol.orders import JoinedStates, LookAtJoined
from pipeline.runs.session import Session

_SHORTEST_REST_SECONDS = 1.0
_REST_FACTOR = 10  # Without a change stream, a look reads the whole collections.


class JoinedCollections:
    """A collection counts as changed when it is first seen, as `join` has read it before that."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._states: dict[str, bytes] = {}
        self._look_at = 0.0

    def have_changed(self) -> Steps[bool]:
        started, names = time.monotonic(), self._session.scheduler.joined_collections
        if started < self._look_at or not names:
            return False
        states = {name: self._states.get(name, b"") for name in names}
        answer = yield from self._session.ask(LookAtJoined(states))
        assert isinstance(answer, JoinedStates)
        self._states, now = answer.states, time.monotonic()
        self._look_at = now + max(_SHORTEST_REST_SECONDS, _REST_FACTOR * (now - started))
        return answer.have_changed
