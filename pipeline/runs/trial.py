"""`pipeline try`: the hooks on a few records, in this process, with nothing written."""

import bdb
import contextlib
import copy
import itertools
import os
import tempfile
import time
from collections.abc import Generator
from functools import partial
from pathlib import Path
from typing import Any

from msgspec import Struct, field
from msgspec.structs import replace

from pipeline.core import log
from pipeline.core.errors import BadRecord, describe
from pipeline.core.settings import Settings
from pipeline.definition.loading import LoadedJob
from pipeline.definition.shipping import pickled
from pipeline.definition.spec import JobInfo, JobSpec
from pipeline.inputs.documents import read_documents
from pipeline.inputs.files import read_sources
from pipeline.inputs.records import Numbered, checked
from pipeline.inputs.staging import unpacked
from pipeline.mongo import reading
from pipeline.mongo.join import take_tallies
from pipeline.protocol.messages import Store
from pipeline.protocol.orders import Inspect, Source, Walk
from pipeline.protocol.stages import Stage
from pipeline.records.chunk import Parts
from pipeline.records.codec import canonical
from pipeline.records.identity import key_maker
from pipeline.records.texts import is_blank
from pipeline.runs.local_hooks import LocalHooks, LocalRecord
from pipeline.runs.rehearsal import Rehearsal
from pipeline.runs.server import results_database
from pipeline.runs.sources.collection import query_for
from pipeline.workers.sinks import sink_for

_Records = Generator[tuple[Source, Numbered], None, None]


class Step(Struct):
    stage: str
    seconds: float
    output: Any = None  # Parts() if the record was dropped.
    error: str | None = None
    traceback: str = ""


class Tried(Struct):
    file: str
    line: int
    key: Any = None
    steps: list[Step] = field(default_factory=list)


def try_job(
    settings: Settings, spec: JobSpec, inputs: list[Source], limit: int
) -> Generator[Tried, None, None]:
    try:
        with contextlib.ExitStack() as stack:
            trial = _Trial(settings, spec, stack)
            if settings.input.collection:
                records = _of_collection(settings, trial.info, limit)
            elif settings.input.files:
                records = _of_folder(settings, inputs[0])
            else:
                records = read_sources(inputs, settings)
            stack.enter_context(contextlib.closing(records))
            for source, (line, raw) in itertools.islice(records, limit):
                yield trial.record(source, line, raw)
            for rehearsal in trial.rehearsals.values():
                rehearsal.conclude()
    except bdb.BdbQuit:
        raise KeyboardInterrupt from None
    for label, (asked, matched, hint) in take_tallies().items():
        if asked and not matched:
            log.warn(f"nothing matched in the join of {label}. {hint}")


def _of_folder(settings: Settings, source: Source) -> _Records:
    from pipeline.inputs.folders import Folder

    with tempfile.TemporaryDirectory() as scratch:
        walk, hashes = Walk(source.path, settings.input, scratch, ""), Path(scratch, "hashes")
        folder = Folder(walk, settings.state_dir, hashes, settings.limits.record_bytes)
        with contextlib.closing(folder.records()) as records:
            for name, record in records:
                yield Source(name, name, source.path), (0, record)


def _of_collection(settings: Settings, info: JobInfo, limit: int) -> _Records:
    query = query_for(settings.input, settings, info)
    with results_database(settings, {}) as db:
        found = reading.inspect(db, Inspect(query, info.input_fields))
        query = replace(query, ids_may_repeat=found.ids_may_repeat)
        source = Source("", query.collection, os.getcwd())
        read_page = partial(reading.page_after, db, query, limit=limit)
        for line, record in read_documents(read_page, query, info.name):
            yield source, (line, unpacked(record))


class _Trial:
    def __init__(self, settings: Settings, spec: JobSpec, stack: contextlib.ExitStack) -> None:
        os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
        self._hooks = hooks = LocalHooks(settings, LoadedJob(spec), stack, is_trial=True)
        self.info = hooks.info
        self.rehearsals = {stage: Rehearsal(hooks, stage) for stage in hooks.jobs}
        if Stage.INFER in hooks.jobs:
            started = time.perf_counter()
            device = hooks.model.device
            log.say(f"load_model took {time.perf_counter() - started:.1f} s on {device.label}.")

    def record(self, source: Source, line: int, raw: Any) -> Tried:
        tried, started = Tried(source.name, line), time.perf_counter()
        try:
            value = checked(raw)[0]
            tried.key = key_maker(self.info.key)(value, canonical(value))
            record = LocalRecord(0, [pickled(value)])
        except BadRecord as error:
            tried.steps.append(Step(Stage.INPUT, 0.0, error=describe(error)))
            return tried
        tried.steps.append(Step(Stage.INPUT, time.perf_counter() - started, value))
        fields, is_document = self.info.input_fields, not source.path
        if fields and is_document and is_blank(value, fields):
            tried.steps.append(Step(Stage.PREPROCESS, 0.0, Parts()))
            return tried
        for stage in self._hooks.jobs:
            tried.steps.append(self._step(stage, record, source.folder))
            if record.error or not record.items:
                return tried
        tried.steps.append(self._encoding(record, tried.key))
        return tried

    def _step(self, stage: Stage, record: LocalRecord, folder: str) -> Step:
        before, started = copy.deepcopy(record), time.perf_counter()
        self._hooks.run_stage(stage, [record], folder)
        seconds = time.perf_counter() - started
        if record.error:
            return Step(stage, seconds, None, record.error.error, record.error.traceback)
        self.rehearsals[stage].remember(before, copy.deepcopy(record))
        return Step(stage, seconds, record.value)

    def _encoding(self, record: LocalRecord, key: Any) -> Step:
        """All of the write stage that can be done without writing."""
        results, started = record.value if record.is_split else [record.value], time.perf_counter()
        try:
            for number, result in enumerate([] if self.info.custom_write else results):
                part = (number, len(results)) if record.is_split else None
                sink_for(self.info, Store()).encode(result, key, b"", part)
        except BadRecord as error:
            return Step(Stage.WRITE, time.perf_counter() - started, error=describe(error))
        return Step(Stage.WRITE, time.perf_counter() - started)
