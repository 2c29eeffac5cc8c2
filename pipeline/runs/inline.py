"""`pipeline.map(inline=True)`: what the workers would do, in the caller's own thread."""

import bdb
import contextlib
import functools
import itertools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any

from msgspec import Struct, field

from pipeline.core import log
from pipeline.core.errors import CannotFinish, RecordError, describe, user_traceback
from pipeline.core.settings import Settings
from pipeline.definition.batched.joiner import sort_out
from pipeline.definition.functions import joiner_for
from pipeline.definition.loading import LoadedJob
from pipeline.definition.shipping import pickled, unship
from pipeline.inputs.records import Broken
from pipeline.inputs.staging import pack
from pipeline.mongo.client import as_fatal, brief, connect, durable, is_outage
from pipeline.mongo.join import take_tallies
from pipeline.policy.blame import split
from pipeline.protocol.stages import Stage, stages_of
from pipeline.records.chunk import Parts
from pipeline.runs.local_model import LocalModel, load_here
from pipeline.runs.server import mongo_settings
from pipeline.workers.attempts import is_no_records_fault, one_each
from pipeline.workers.preprocess import as_value
from pipeline.workers.runtimes import faults

_BATCH_ITEMS = 32  # Fixed, so that a test sees the same calls every time.


class _Record(Struct):
    index: int
    items: list[bytes] = field(default_factory=list)  # Pickled, as between processes.
    is_split: bool = False
    error: RecordError | None = None


class _Member(Struct):
    """One item of a record."""

    record: _Record
    at: int


def map_inline(
    settings: Settings, loaded: LoadedJob, records: Iterable[Any], db: Any
) -> Iterator[Any]:
    with contextlib.ExitStack() as stack:
        hooks, numbered = _Hooks(settings, loaded, db, stack), enumerate(records)
        while chunk := [_received(*each) for each in itertools.islice(numbered, hooks.batch_items)]:
            hooks.run(chunk)
            for record in chunk:
                if record.error:
                    raise record.error
                results = list(map(unship, record.items))
                yield (results or None) if record.is_split else results[0]


def _received(index: int, raw: Any) -> _Record:
    if isinstance(packed := pack(raw), Broken):
        return _Record(index, error=RecordError(index, Stage.INPUT.value, packed.error, ""))
    return _Record(index, [packed])


class _Hooks:
    """Each stage has an instance of the job's class to itself, as it has in its worker."""

    def __init__(
        self, settings: Settings, loaded: LoadedJob, db: Any, stack: contextlib.ExitStack
    ) -> None:
        self._settings, self._db = settings, db
        stack.enter_context(loaded.borrowed())
        self._info = info = loaded.info(first := loaded.instance())
        self._jobs = {stage: loaded.instance() for stage in stages_of(info.hooks)}
        self._joiners = {
            stage: joiner_for(job, stage, is_no_records_fault, functools.cache(log.warn))
            for stage, job in self._jobs.items()
        }
        size = settings.device.batch_size
        self.batch_items = _BATCH_ITEMS if size == "auto" else size
        if info.needs_database and db is None:
            own = connect(stack.enter_context(mongo_settings(settings)), for_hooks=True)
            stack.callback(own.client.close)
            with _must("Cannot use MongoDB"):
                self._db = durable(own)
        with _must("setup_db failed"):
            first.setup_db(self._db)
        with _must("The preprocess stage failed"):
            self._jobs[Stage.PREPROCESS]._prepare()
        self._jobs[Stage.PREPROCESS]._folder = os.getcwd()

    def run(self, chunk: list[_Record]) -> None:
        for stage in self._jobs:
            members = _members(chunk)
            if stage is Stage.INFER and members:
                _ = self._model
                if "length" in self._info.hooks:
                    self._attempt(stage, members, self._measure, lambda: True)
                    members = _members(chunk)
            call = self._preprocess if stage is Stage.PREPROCESS else partial(self._call, stage)
            for start in range(0, len(members), self.batch_items):
                batch = members[start : start + self.batch_items]
                self._attempt(stage, batch, call, partial(self._takes_one, stage))
        take_tallies()

    def _takes_one(self, stage: Stage) -> bool:
        if stage is Stage.PREPROCESS:
            return "preprocess_batch" not in self._info.hooks
        joiner = self._joiners[stage]
        return joiner.one_at_a_time if joiner else self._jobs[stage]._one_at_a_time

    def _attempt(
        self,
        stage: Stage,
        members: Sequence[_Member],
        call: Callable[[Sequence[_Member]], Sequence[_Member] | None],
        takes_one: Callable[[], bool],
    ) -> None:
        """Halve a call that raises until the guilty are alone. `call` returns who must rerun."""
        pending = [members]
        while pending:
            if not (group := pending.pop()):
                continue
            if takes_one():
                pending.append(group[1:])
                group = group[:1]
            try:
                pending.append(call(group) or ())
            except (Exception, SystemExit) as error:
                _raise_if_no_records_fault(error)
                if len(group) == 1:
                    self._fail(stage, group[0], error)
                else:
                    pending += split(group)[::-1]

    def _preprocess(self, group: Sequence[_Member]) -> None:
        job, records = self._jobs[Stage.PREPROCESS], _items(group)
        if "preprocess_batch" in self._info.hooks:
            returned = one_each("preprocess_batch", job.preprocess_batch(records), len(group))
        else:
            returned = [job.preprocess(records[0])]
        for member, value in zip(group, list(map(as_value, returned)), strict=True):
            record = member.record
            record.is_split = type(value) is Parts
            record.items = [b""] * (len(value) if record.is_split else 1)
            self._keep(Stage.PREPROCESS, _members([record]), value if record.is_split else [value])

    def _measure(self, group: Sequence[_Member]) -> None:
        math.ceil(self._jobs[Stage.INFER].length(_items(group)[0]))

    def _call(self, stage: Stage, group: Sequence[_Member]) -> Sequence[_Member]:
        job, joiner, items = self._jobs[stage], self._joiners[stage], _items(group)
        again: Sequence[_Member] = ()
        with self._model.runtime.lane() if stage is Stage.INFER else contextlib.nullcontext():
            if joiner:
                group, results, again = sort_out(
                    group, joiner.run(items), partial(self._fail, stage)
                )
            else:
                returned = job.infer(items) if stage is Stage.INFER else job.lookup(self._db, items)
                results = one_each(stage, returned, len(group))
            if stage is Stage.INFER:
                results = self._model.runtime.collect(results, reused=False)()
        self._keep(stage, group, results)
        return again

    def _keep(self, stage: Stage, members: Sequence[_Member], results: Sequence[Any]) -> None:
        for member, result in zip(members, results, strict=True):
            try:
                member.record.items[member.at] = pickled(result)
            except Exception as error:
                self._fail(stage, member, error)

    def _fail(self, stage: Stage, member: _Member, error: BaseException) -> None:
        _raise_if_no_records_fault(error)
        record, text = member.record, describe(error)
        if stage is Stage.INFER and faults.is_out_of_memory(error) and not faults.is_doubtful(text):
            text = f"It does not fit on {self._model.device.label} alone. {text}"
        if not record.error:
            record.error = RecordError(record.index, stage.value, text, user_traceback(error))
            record.error.__cause__ = error  # A debugger can then step into the hook's frames.

    @cached_property
    def _model(self) -> LocalModel:
        """It is loaded only when an item has come, as in a worker."""
        job = self._jobs[Stage.INFER]
        return load_here(job, self._settings, may_hide_gpus=False, explained=_must)


def _members(records: Iterable[_Record]) -> list[_Member]:
    return [
        _Member(each, at) for each in records if not each.error for at in range(len(each.items))
    ]


def _items(members: Sequence[_Member]) -> list[Any]:
    """As they arrived, whatever an earlier attempt did to them."""
    return [unship(each.record.items[each.at]) for each in members]


@contextlib.contextmanager
def _must(what: str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        _raise_if_no_records_fault(error)
        raise CannotFinish(f"{what}: {describe(error)}\n{user_traceback(error)}") from error


def _raise_if_no_records_fault(error: BaseException) -> None:
    if isinstance(error, bdb.BdbQuit):
        raise error
    if is_outage(error):
        raise CannotFinish(
            f"MongoDB is unreachable: {brief(error)}. Check mongo.uri, or pass db=."
        ) from None
    if fatal := as_fatal(error):
        raise fatal from None
