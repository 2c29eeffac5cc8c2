"""Compares a block's records with what is stored, and sends on those that need work."""

import contextlib
import operator
import os
from collections.abc import Sequence
from itertools import compress

from pipeline.host import arena
from pipeline.inputs import staging
from pipeline.inputs.duplicates import replaced_in
from pipeline.mongo import progress
from pipeline.mongo.bulk import Bulk
from pipeline.mongo.extended_json import as_json
from pipeline.protocol.messages import Ending, Failure, InputTask, Passed, Processed
from pipeline.protocol.orders import Check
from pipeline.protocol.stages import Stage
from pipeline.records.chunk import Chunk, Parts, compact
from pipeline.records.identity import mixed
from pipeline.state.drops import dropped_among
from pipeline.state.folder import StateFolder
from pipeline.state.ledger import Ledger
from pipeline.workers.context import Context
from pipeline.workers.database import Database


def open_ledger(context: Context) -> contextlib.closing[Ledger]:
    return contextlib.closing(Ledger(StateFolder(context.settings.state_dir)))


class Checker:
    """Until the last step of `check`, a chunk's values are its records' indices in the block."""

    def __init__(self, context: Context, database: Database) -> None:
        self._context, self._database, self._info = context, database, context.info

    def check(self, order: Check, input_task: InputTask) -> Processed:
        block, index = order.block, staging.load_index(order.block)
        fingerprints = mixed(order.survey.generation + self._info.hidden_state, index.fingerprints)
        places = list(range(block.count))
        chunk = Chunk(list(block.rows), index.keys, fingerprints, [None] * block.count, places)
        ended: dict[Ending, Sequence[int]] = {}
        failures: list[Failure] = []
        failed_before: dict[int, bytes] = {}
        if order.rows is not None:
            chunk = chunk.pick([row - block.first_row for row in order.rows])
        else:
            chunk = _without(chunk, replaced_in(block), Ending.DUPLICATE, ended)
            if order.failures_of:
                failed_before, same = self._renew_failures(order, index, chunk)
                known = [order.mirror and not order.force and at in same for at in chunk.values]
                chunk = _without(chunk, known, Ending.FAILED_BEFORE, ended)
            if index.errors:
                failures = [
                    Failure(block.rows[at], Stage.INPUT, index.errors[at])
                    for at in chunk.values
                    if at in index.errors
                ]
                sound = [n for n, at in enumerate(chunk.values) if at not in index.errors]
                chunk = chunk.pick(sound)

        unchanged, sources = self._compare(order, chunk, index)
        if block.gone:  # Only a sync removes results, and only those that its own source made.
            unchanged = [
                not (order.mirror and stored and source in order.standing.sources)
                for stored, source in zip(chunk.stored, sources, strict=True)
            ]
        else:
            self._warn_of_replacing(order, chunk, unchanged, sources)
        if block.gone or not order.force:
            chunk = _without(chunk, unchanged, Ending.UNCHANGED, ended)
        may_skip_drops = order.drops and not block.gone and not order.force
        if may_skip_drops and chunk.rows and os.path.exists(order.drops):
            chunk = _without(chunk, _dropped_before(order, index, chunk), Ending.DROPPED, ended)
        passed = None
        if chunk.rows:
            records = [Parts()] * block.count if block.gone else staging.load_records(block).records
            whole = len(chunk.values) == block.count
            chunk.values = records if whole else [records[at] for at in chunk.values]
            payload = arena.put(self._context.arena, input_task.slab, chunk)
            items = 0 if block.gone else len(chunk.rows)
            passed = Passed(payload, compact(chunk.rows), items, payload.nbytes)
        return Processed(input_task.id, passed, ended, failures, failed_before)

    def _renew_failures(
        self, order: Check, index: staging.Index, chunk: Chunk
    ) -> tuple[dict[int, bytes], set[int]]:
        """Updates the ledger's copies of failed records, so that no retry brings back an old one.

        Returns the rows that failed before, and the indices of those that have not changed since.
        """
        block, digests = order.block, {index.digest(at): at for at in chunk.values}
        with open_ledger(self._context) as ledger:
            failed = ledger.failed_among(order.failures_of, list(digests))
            again = {digests[digest]: digest for digest in failed}
            same = {at for at, digest in again.items() if failed[digest] == index.fingerprints[at]}
            renewed = again.keys() - same if order.mirror else again.keys()
            if renewed and not block.gone:
                staged, folder = staging.load_records(block), os.fsencode(block.folder)
                files, lines, _ = staged
                newer = (
                    (files[at], lines[at], folder, staged.for_retry(at, index), again[at])
                    for at in renewed
                )
                ledger.renew_failures(order.failures_of, newer)
        return {block.rows[at]: digest for at, digest in again.items()}, same

    def _warn_of_replacing(
        self, order: Check, chunk: Chunk, unchanged: list[bool], sources: list[bytes]
    ) -> None:
        if not (others := set(sources) - order.standing.sources - {b""}):
            return
        for key, is_unchanged, source in zip(chunk.keys, unchanged, sources, strict=True):
            if source in others and (order.force or not is_unchanged):
                self._context.notice(
                    f"replacing results that another source made, such as that with the _id "
                    f"{as_json(key)}. If they are of other records, give each source its own "
                    "--collection, or keys of its own.",
                    topic=f"replacing {order.standing.stamp.source.hex()}",
                )
                return

    def _compare(
        self, order: Check, chunk: Chunk, index: staging.Index
    ) -> tuple[list[bool], list[bytes]]:
        """Sets `chunk.stored`. Returns which records are up to date, and each result's source."""
        database, info, survey = self._database, self._info, order.survey
        if index.known is not None:
            known = [index.known[at] for at in chunk.values]
            chunk.stored = [stored for stored, _, _ in known]
            return [is_same for _, is_same, _ in known], [source for _, _, source in known]

        def find(fingerprints: list[bytes]) -> progress.Comparison:
            return database.with_retries(
                lambda: progress.find(
                    database.own, info, survey, chunk.keys, fingerprints, order.standing.revisions
                )
            )

        found = find(chunk.fingerprints)
        chunk.stored = found.stored
        if not info.hidden_state or all(found.unchanged):
            return found.unchanged, found.sources
        # A result whose fingerprint lacks the hidden state is taken to be of the present state.
        former = mixed(survey.generation, [index.fingerprints[at] for at in chunk.values])
        kept = find(former).unchanged
        bulk = Bulk(progress.marks_collection(database.own, info), database.with_retries)
        progress.refresh(bulk, info, chunk.pick([at for at, is_kept in enumerate(kept) if is_kept]))
        return list(map(operator.or_, found.unchanged, kept)), found.sources


def _dropped_before(order: Check, index: staging.Index, chunk: Chunk) -> list[bool]:
    """A record that still has a result does not count, as it must go on to have that removed."""
    own = [index.fingerprints[at] for at in chunk.values]
    dropped = dropped_among(order.drops, own)
    return [
        each in dropped and not (stored and (stored.whole or stored.parts))
        for each, stored in zip(own, chunk.stored, strict=True)
    ]


def _without(
    chunk: Chunk, ending: Sequence[object], how: Ending, ended: dict[Ending, Sequence[int]]
) -> Chunk:
    """The chunk without the records whose `ending` is true. Their rows go into `ended[how]`."""
    if not any(ending):
        return chunk
    ended[how] = compact(list(compress(chunk.rows, ending)))
    return chunk.pick([at for at, ends in enumerate(ending) if not ends])
