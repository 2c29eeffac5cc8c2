"""Keeps a consumer from computing what it, or an earlier run, has already computed.

An item is known by a digest of the model's input, the job's options and the model's revision. Its
result is looked for in three places: MongoDB, this consumer's memory, and the items in flight. The
first of several equal items leads, and the others wait for its result.
"""

import hashlib
import threading
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from pipeline.core.errors import BadRecord
from pipeline.definition.shipping import item_digest, pickled, unship
from pipeline.mongo.bulk import Bulk
from pipeline.mongo.documents import BOOKKEEPING, FINGERPRINT, MODEL_INPUT, marks_in, stored_ids
from pipeline.mongo.progress import marks_collection
from pipeline.mongo.stored_results import StoredResults
from pipeline.policy.batching import Entry
from pipeline.protocol.messages import Reusing, Store
from pipeline.records.identity import DIGEST_BYTES, NO_DIGEST, OUT_OF_DATE, comparable
from pipeline.workers.assignment import Assignment
from pipeline.workers.context import Context
from pipeline.workers.database import Database

_GENERATION_BYTES = 2**25
_BYTES_AN_ENTRY = 200  # What Python takes for it, beyond the result.


class _Memory:
    """The latest results, pickled. It holds two generations, and drops the older one when full."""

    def __init__(self) -> None:
        self._newer: dict[bytes, bytes] = {}
        self._older: dict[bytes, bytes] = {}
        self._bytes = 0
        self._passes: list[int] = []
        self._whole_pass = 0  # The pass of which no result has been forgotten.

    def enter(self, pass_id: int) -> None:
        """A new pass may follow a `remove` or a `recompute`, so all that came before is dropped."""
        if pass_id not in self._passes:
            self._passes = [*self._passes[-63:], pass_id]
            self._newer, self._older, self._bytes, self._whole_pass = {}, {}, 0, pass_id

    def holds_all_of(self, pass_id: int) -> bool:
        return self._whole_pass == pass_id

    def get(self, digest: bytes) -> bytes | None:
        return self._newer.get(digest) or self._older.get(digest)

    def put(self, digest: bytes, result: bytes) -> None:
        if self._bytes >= _GENERATION_BYTES:
            self._whole_pass = 0 if self._older else self._whole_pass
            self._newer, self._older, self._bytes = {}, self._newer, 0
        self._newer[digest] = result
        self._bytes += len(result) + _BYTES_AN_ENTRY


class _Flight:
    """The items that wait for an equal one to be computed."""

    def __init__(self) -> None:
        self.followers: list[Entry] = []
        self.result: bytes | None = None


class Reuse:
    def __init__(self, context: Context) -> None:
        self._context, self._info = context, context.info
        self._database, self._stored = Database(context), StoredResults(context.info)
        self._lock = threading.Lock()  # It guards the memory and the flights.
        self._memory = _Memory()
        # By priority too, so that a change never waits behind bulk work.
        self._flights: dict[tuple[int, bytes], _Flight] = {}
        self.looked_for = self.found = 0

    @property
    def has_flights(self) -> bool:
        return bool(self._flights)

    def look_up(self, assignment: Assignment) -> None:
        """Give its items their digests, and the results that MongoDB has. This may wait."""
        store = assignment.task.destination
        assert isinstance(store, Store) and store.reusing
        salt = self._info.salt + self._info.hidden_state + store.stamp.revision
        assignment.set_digests([_digest(salt, item) for item in assignment.items])
        self._context.board.slot.clear()
        with self._lock:
            self._memory.enter(store.reusing.pass_id)
        self.looked_for += len(assignment.items)
        if store.reusing.is_afresh:
            return
        outputs, wanted = self._look_at_own_documents(assignment, store.reusing)
        with self._lock:
            is_all_known = store.reusing.was_empty and self._memory.holds_all_of(
                store.reusing.pass_id
            )
            missing = {assignment.digests[at] for at in wanted} - outputs.keys() - {NO_DIGEST}
            missing = {each for each in missing if not self._memory.get(each)}
        if missing and not is_all_known and not self._info.custom_write:
            outputs |= self._database.with_retries(
                lambda: self._stored.find(self._database.own, missing)
            )
            if refusal := self._stored.index_refusal:
                self._context.notice_once(
                    "only a record's own stored results can be reused, since MongoDB refuses the "
                    f"index that would find those of other records: {refusal}"
                )
        found = [at for at in wanted if assignment.digests[at] in outputs]
        self._hand_over(assignment, found, [outputs[assignment.digests[at]] for at in found])

    def leaders_among(self, entries: list[Entry]) -> tuple[list[Entry], list[Entry]]:
        """Those that must be computed, and those that now wait for an equal one."""
        leaders, remembered, waiting = [], [], []
        with self._lock:
            for entry in entries:
                _, _, assignment, position = entry
                digest = assignment.digests[position]
                if position in assignment.reused:
                    continue
                if result := self._memory.get(digest):
                    remembered.append((entry, result))
                elif flight := self._flights.get(_flight_key(entry)):
                    flight.followers.append(entry)
                    waiting.append(entry)
                else:
                    leaders.append(entry)
                    if digest != NO_DIGEST:
                        self._flights[_flight_key(entry)] = _Flight()
        self._share(remembered)
        return leaders, waiting

    def computed(self, entries: Sequence[Entry], results: Iterable[Any]) -> None:
        """Call this before the job can reuse the results' buffers."""
        for entry, result in zip(entries, results, strict=True):
            if entry[2].digests and (flight := self._flights.get(key := _flight_key(entry))):
                try:
                    flight.result = pickled(result)
                except BadRecord:
                    continue
                with self._lock:
                    self._memory.put(key[1], flight.result)

    def after(self, ended: Iterable[Entry]) -> tuple[list[Entry], list[Entry]]:
        """The followers that now have results, and those that take the lead from a failed item."""
        served, new_leaders = [], []
        with self._lock:
            for entry in ended:
                if not (entry[2].digests and (flight := self._flights.get(_flight_key(entry)))):
                    continue
                if flight.result is None and flight.followers:
                    new_leaders.append(flight.followers.pop())
                    continue
                del self._flights[_flight_key(entry)]
                served += [(each, flight.result or b"") for each in flight.followers]
        self._share(served)
        return [entry for entry, _ in served], new_leaders

    def _look_at_own_documents(
        self, assignment: Assignment, reusing: Reusing
    ) -> tuple[dict[bytes, Any], list[int]]:
        """Returns the outputs in them, and the positions whose results may come from MongoDB."""
        chunk, database = assignment.known, self._database
        ids = list(map(stored_ids, chunk.keys, chunk.stored))
        if not any(ids):
            return {}, list(range(len(assignment.items)))
        marks = marks_collection(database.with_retries(lambda: database.own), self._info)
        fields = [BOOKKEEPING] if self._info.custom_write else self._stored.projection
        documents = Bulk(marks, database.with_retries).fetch(
            [x for own in ids for x in own], fields
        )
        mark_of = {comparable(x["_id"]): marks_in(x).get(self._info.name, {}) for x in documents}
        # A built-in job's kept fields are not in the digest, and a subclass may change them.
        may_skip = reusing.is_refresh and (not self._info.lean or self._info.reads is not None)
        wanted: list[int] = []
        for index, own_ids in enumerate(ids):
            own = [mark_of.get(comparable(each), {}) for each in _in_order(own_ids)]
            fingerprints = {mark.get(FINGERPRINT) for mark in own}
            digests = assignment.chunk.digests[index]
            is_as_stored = fingerprints == {chunk.fingerprints[index]} and digests == b"".join(
                mark.get(MODEL_INPUT, b"?") for mark in own
            )
            if may_skip and is_as_stored and NO_DIGEST not in digests:
                self.found += assignment.leave_unchanged(index)
            elif OUT_OF_DATE not in fingerprints:  # `recompute` asks for the model.
                wanted += assignment.positions_of(index)
        return self._stored.outputs_in(documents) if wanted else {}, wanted

    def _share(self, results: list[tuple[Entry, bytes]]) -> None:
        by_assignment: dict[Assignment, dict[int, Any]] = defaultdict(dict)
        for (_, _, assignment, position), result in results:
            by_assignment[assignment][position] = unship(result)
        for assignment, own in by_assignment.items():
            self._hand_over(assignment, list(own), list(own.values()))

    def _hand_over(self, assignment: Assignment, positions: list[int], results: list[Any]) -> None:
        if not positions:
            return
        self.found += len(positions)
        assignment.reused.update(positions)
        if self._info.lean:  # The write stage adds each record's own kept fields to its row.
            columns = {name: [each[name] for each in results] for name in results[0]}
            assignment.keep_columns(positions, columns)
        else:
            assignment.keep(positions, results)


def _digest(salt: bytes, item: Any) -> bytes:
    """Different records share results by it, so it must resist someone who seeks a collision."""
    content = hashlib.sha256(salt)
    return content.digest()[:DIGEST_BYTES] if item_digest(item, content.update) else NO_DIGEST


def _flight_key(entry: Entry) -> tuple[int, bytes]:
    _, _, assignment, position = entry
    return assignment.task.priority, assignment.digests[position]


def _in_order(ids: list[Any]) -> list[Any]:
    return sorted(ids, key=_part_number) if len(ids) > 1 else ids


def _part_number(id: Any) -> int:
    return id.get("part", -1) if isinstance(id, dict) else -1
