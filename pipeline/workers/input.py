"""The input stage: stages the records, identifies them, and has them checked."""

import contextlib
import os
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import assert_never

from msgspec.structs import replace

from pipeline.catalog import enrolling
from pipeline.core.errors import CannotFinish, UsageError, describe, user_traceback
from pipeline.definition.built_in import BuiltInFacts
from pipeline.host.board import mark
from pipeline.host.limits import usable_memory
from pipeline.inputs import staging
from pipeline.inputs.duplicates import mark_duplicates
from pipeline.inputs.files import read_records
from pipeline.inputs.identify import ascending_span, index_of, one_by_one
from pipeline.inputs.records import Numbered
from pipeline.mongo import progress
from pipeline.mongo.client import as_fatal
from pipeline.protocol import orders
from pipeline.protocol.messages import Answered, InputTask, Processed, Staged
from pipeline.protocol.orders import Answer, Block, Question, Survey
from pipeline.records.codec import decode_record
from pipeline.state.folder import StateFolder
from pipeline.workers.check import Checker, open_ledger
from pipeline.workers.collections import Collections
from pipeline.workers.context import Context, Handler
from pipeline.workers.database import Database
from pipeline.workers.sweep import Sweeping

_HASHES = "hashes-1"  # Only a cache, so another format takes another name.


class Input(Handler):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._database = Database(context)
        self._checker = Checker(context, self._database)
        self._collections = Collections(context, self._database)
        self._sweeping = Sweeping(context, self._database, self._collections)

    def carry_out(self, input_task: InputTask) -> Processed | Answered:
        if isinstance(input_task.order, orders.Check):
            return self._checker.check(input_task.order, input_task)
        try:
            return Answered(input_task.id, self._answer_to(input_task.order, input_task))
        except UsageError as error:  # It ends this input, not the workers.
            return Answered(input_task.id, orders.Refused(error))

    def _answer_to(self, question: Question, input_task: InputTask) -> Answer:
        match question:
            case orders.Prepare():
                return self._prepare(question, input_task)
            case orders.Read():
                return self._read(question, input_task)
            case orders.Walk():
                return self._walk(question, input_task)
            case orders.Copy():
                records = self._collections.records(question.query)
                files = [(question.query.collection, os.getcwd(), records)]
                return self._stage(files, question.scratch, input_task, question.limit)
            case orders.Inspect():
                return self._collections.inspect(question)
            case orders.Fetch():
                return self._collections.fetch(question)
            case orders.Listen():
                return self._collections.listen(question)
            case orders.LookAtJoined():
                return self._collections.look_at_joined(question)
            case orders.Sweep():
                return self._sweeping.sweep(question, f"{question.scratch}/gone-{input_task.id}")
            case orders.Enroll() | orders.NoteJudgement() | orders.NoteComplete() | orders.Look():
                return self._database.with_retries(lambda: self._from_catalog(question))
            case orders.Recall():
                return self._recall(question, input_task)
            case orders.Identify():
                return self._identify(question, input_task)
            case orders.Deduplicate():
                return orders.Replaced(mark_duplicates(question.blocks, question.begun))
            case _:
                assert_never(question)

    def _prepare(self, order: orders.Prepare, input_task: InputTask) -> Survey:
        database = self._database

        def set_up() -> None:
            self.context.board.slot.show([mark(input_task.id)])
            self.job.setup_db(database.for_hooks)

        if order.setup and "setup_db" in self.info.hooks:
            try:
                self.context.patience.call(lambda: database.hook(set_up))
            except Exception as error:
                raise as_fatal(error) or CannotFinish(
                    f"setup_db failed: {describe(error)}\n{user_traceback(error)}"
                ) from None
            self.context.board.slot.clear()
        if not self.context.role.stores:
            database.with_retries(lambda: database.own.command("ping"))
            return Survey(True, False, b"")
        survey = database.with_retries(lambda: progress.survey(database.own, self.info))
        if not (order.setup and (facts := self.info.built_in)):
            return survey
        stored = database.with_retries(lambda: enrolling.stored_revision(database.own, self.info))
        return replace(survey, revisions=self._revisions(facts, stored))

    def _revisions(self, facts: BuiltInFacts, stored: str) -> orders.Revisions:
        if facts.url:
            from pipeline.models.remote import served_revisions

            patience = self.context.patience
            return patience.call(lambda: served_revisions(facts.url, facts.model, stored))
        from pipeline.models.revisions import revisions_of

        return revisions_of(facts.model, facts.revision, stored, facts.task)

    def _from_catalog(self, order: orders.OfCatalog) -> orders.FromCatalog:
        db, info = self._database.own, self.info
        match order:
            case orders.Enroll():
                return enrolling.enroll(db, info, order)
            case orders.Look():
                return enrolling.look(db, info, order)
            case orders.NoteJudgement():
                enrolling.note_judgement(db, info, order)
            case orders.NoteComplete():
                enrolling.note_complete(db, info)
        return orders.Noted()

    def _read(self, order: orders.Read, input_task: InputTask) -> orders.ReadThrough:
        limits = self.context.settings.limits
        memory = usable_memory().value if limits.memory_bytes == "auto" else limits.memory_bytes

        def records(source: orders.Source) -> Iterable[Numbered]:
            notice = self.context.notice
            return read_records(source, order.settings, limits.record_bytes, notice, memory)

        files = ((source.name, source.folder, records(source)) for source in order.sources)
        return self._stage(files, order.scratch, input_task, order.limit)

    def _walk(self, order: orders.Walk, input_task: InputTask) -> orders.ReadThrough:
        from pipeline.inputs.folders import Folder

        settings = self.context.settings
        state = StateFolder(settings.state_dir)
        hashes = state.file(state.folder(_HASHES) / order.target)
        folder = Folder(order, settings.state_dir, hashes, settings.limits.record_bytes)
        with contextlib.closing(folder.records()) as records:
            files = ((name, order.folder, [(0, record)]) for name, record in records)
            self._stage(files, order.scratch, input_task, order.limit)
        if remark := folder.passed_over:
            self.context.notice(remark[0].lower() + remark[1:], topic="near misses")
        return orders.ReadThrough(folder.gap)

    def _recall(self, order: orders.Recall, input_task: InputTask) -> orders.ReadThrough:
        with open_ledger(self.context) as ledger:
            records = (
                (each.file, os.fsdecode(each.folder), [(each.line, decode_record(each.record))])
                for each in ledger.failures(order.run, order.target)
                if each.record is not None
            )
            return self._stage(records, order.scratch, input_task)

    def _stage(
        self,
        files: Iterable[tuple[str, str, Iterable[Numbered]]],
        scratch: str,
        input_task: InputTask,
        limit: int | None = None,
    ) -> orders.ReadThrough:
        send, file = self.context.channel.send, Path(scratch, f"records-{input_task.id}")
        stager = staging.Stager(file, lambda block: send(Staged(input_task.id, block)))
        for name, folder, records in files:
            stager.add(name, folder, islice(records, limit - stager.count if limit else limit))
            if stager.count == limit:
                break
        stager.finish()
        return orders.ReadThrough()

    def _identify(self, order: orders.Identify, input_task: InputTask) -> Block:
        block, limit = order.block, self.context.settings.limits.record_bytes
        records, slot = staging.load_records(block).records, self.context.board.slot

        def show(at: int) -> None:
            slot.show_one(mark(input_task.id, at))

        if input_task.singly:
            index = one_by_one(records, self.info, limit, order.broken, show)
        else:
            index = index_of(records, self.info, limit)
        extent = staging.save_index(block, index)
        return replace(block, index=extent, span=ascending_span(index.keys))
