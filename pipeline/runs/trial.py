"""`pipeline try`: the hooks on a few records, in this process, with nothing written."""

import bdb
import contextlib
import itertools
import os
import tempfile
import time
from collections.abc import Callable, Generator, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from msgspec import Struct, field
from msgspec.structs import replace
from pymongo.errors import PyMongoError

from pipeline.core import log
from pipeline.core.errors import CannotFinish, PipelineError, describe, user_traceback
from pipeline.core.settings import Settings
from pipeline.definition.functions import joiner_for
from pipeline.definition.loading import LoadedJob
from pipeline.definition.shipping import pickled, unship
from pipeline.definition.spec import JobInfo, JobSpec
from pipeline.inputs import sources
from pipeline.inputs.documents import read_documents
from pipeline.inputs.files import read_records
from pipeline.inputs.records import Numbered, checked
from pipeline.inputs.staging import unpacked
from pipeline.mongo import reading
from pipeline.mongo.client import as_fatal, brief, connect, is_outage
from pipeline.mongo.join import take_tallies
from pipeline.protocol.messages import Store
from pipeline.protocol.orders import Inspect, Source, Walk
from pipeline.protocol.stages import Stage, stages_of
from pipeline.records.chunk import Parts
from pipeline.records.codec import canonical
from pipeline.records.identity import key_maker
from pipeline.records.texts import is_blank
from pipeline.runs.local_model import load_here
from pipeline.runs.rehearsal import Rehearsal
from pipeline.runs.server import mongo_settings
from pipeline.runs.sources.collection import query_for
from pipeline.workers.attempts import is_no_records_fault, one_each
from pipeline.workers.preprocess import as_value
from pipeline.workers.sinks import sink_for

_Records = Iterator[tuple[Source, Numbered]]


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
    with contextlib.ExitStack() as stack:
        trial = _Trial(settings, spec, stack)
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        if settings.input.collection:
            records = _documents(settings, trial.info, limit, stack)
        else:
            records = _of_files(settings, inputs, scratch)
        for source, (line, raw) in itertools.islice(records, limit):
            yield trial.record(source, line, raw)
        for rehearsal in trial.rehearsals.values():
            rehearsal.conclude()
    for label, (asked, matched, hint) in take_tallies().items():
        if asked and not matched:
            log.warn(f"nothing matched in the join of {label}. {hint}")


def _of_files(settings: Settings, inputs: list[Source], scratch: Path) -> _Records:
    most_bytes = settings.limits.record_bytes
    for source in inputs:
        if settings.input.files:
            from pipeline.inputs.folders import Folder

            walk = Walk(source.path, settings.input, str(scratch), "")
            for name, record in Folder(
                walk, settings.state_dir, scratch / "hashes", most_bytes
            ).records():
                yield Source(name, name, source.path), (0, record)
            return
        file = sources.copy(source, scratch / "stream") if sources.is_stream(source) else source
        yield from (
            (file, each) for each in read_records(file, settings.input, most_bytes, log.warn)
        )


def _documents(
    settings: Settings, info: JobInfo, limit: int, stack: contextlib.ExitStack
) -> _Records:
    query = query_for(settings.input, settings, info)
    db = connect(stack.enter_context(mongo_settings(settings)))
    stack.callback(db.client.close)
    try:
        found = reading.inspect(
            db, Inspect(query, info.built_in.input_field if info.built_in else "")
        )
        query = replace(query, ids_may_repeat=found.ids_may_repeat)
        records = read_documents(
            partial(reading.page_after, db, query, limit=limit), query, info.name
        )
        source = Source("", query.collection, os.getcwd())
        yield from ((source, (line, unpacked(record))) for line, record in records)
    except PyMongoError as error:
        _Trial._raise_if_not_the_records(error)
        raise


class _Trial:
    def __init__(self, settings: Settings, spec: JobSpec, stack: contextlib.ExitStack) -> None:
        os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
        loaded = LoadedJob(spec)
        self._job = job = loaded.instance()
        self.info = info = loaded.info(job)
        self._db: Any = None
        if info.needs_database:
            server = stack.enter_context(mongo_settings(settings))
            self._db = connect(replace(server, database=settings.mongo.database), for_hooks=True)
            stack.callback(self._db.client.close)
            self._must("setup_db failed", lambda: job.setup_db(self._db))
        self._must("The job would not start", job._prepare)
        if "infer" in info.hooks:
            self._must("The model would not load", lambda: self._load_model(settings, stack))
        self.rehearsals = {
            hook: Rehearsal(hook, joiner)
            for hook in ("lookup", "infer")
            if (joiner := joiner_for(job, hook, is_no_records_fault, lambda _: None))
        }

    def record(self, source: Source, line: int, raw: Any) -> Tried:
        job, info, tried = self._job, self.info, Tried(source.name, line)
        job._folder = source.folder

        def identify(raw: Any) -> Any:
            record = checked(raw)[0]
            tried.key = key_maker(info.key)(record, canonical(record))
            return record

        facts, is_document = info.built_in, not source.path
        blank_field = facts.input_field if facts and is_document else ""
        hooks: dict[str, Callable[[Any], Any]] = {
            "input": identify,
            "preprocess": lambda value: (
                Parts() if blank_field and is_blank(value, blank_field) else self._preprocess(value)
            ),
            "lookup": lambda value: _on_items(value, "lookup", self._lookup),
            "infer": lambda value: _on_items(value, "infer", self._infer),
            "write": lambda value: self._storable(value, tried.key),
        }
        value = raw
        for stage in (Stage.INPUT, *stages_of(info.hooks), Stage.WRITE):
            started = time.perf_counter()
            try:
                value = hooks[stage](value)
                seconds = time.perf_counter() - started
                # A copy, since the next hook may change it, and to find what cannot be pickled.
                tried.steps.append(Step(stage, seconds, unship(pickled(value))))
            except (Exception, SystemExit) as error:
                self._raise_if_not_the_records(error)
                seconds = time.perf_counter() - started
                tried.steps.append(
                    Step(stage, seconds, None, describe(error), user_traceback(error))
                )
                break
            if type(value) is Parts and not value:
                break
        return tried

    def _preprocess(self, record: Any) -> Any:
        if "preprocess_batch" in self.info.hooks:
            return as_value(
                one_each("preprocess_batch", self._job.preprocess_batch([record]), 1)[0]
            )
        return as_value(self._job.preprocess(record))

    def _lookup(self, items: list[Any]) -> Any:
        rehearsal = self.rehearsals.get("lookup")
        return rehearsal.one_by_one(items) if rehearsal else self._job.lookup(self._db, items)

    def _infer(self, items: list[Any]) -> Any:
        for item in items:
            self._job.length(item)
        rehearsal = self.rehearsals.get("infer")
        return rehearsal.one_by_one(items) if rehearsal else self._job.infer(items)

    def _storable(self, value: Any, key: Any) -> Any:
        if not self.info.custom_write:
            results = value if type(value) is Parts else [value]
            for number, result in enumerate(results):
                part = (number, len(value)) if type(value) is Parts else None
                sink_for(self.info, Store()).encode(result, key, b"", part)
        return None

    def _load_model(self, settings: Settings, stack: contextlib.ExitStack) -> None:
        started = time.perf_counter()
        device, runtime = load_here(self._job, settings, may_hide_gpus=True)
        log.say(f"load_model took {time.perf_counter() - started:.1f} s on {device.label}.")
        stack.enter_context(runtime.lane())

    def _must(self, what: str, action: Callable[[], None]) -> None:
        try:
            action()
        except (Exception, SystemExit) as error:
            self._raise_if_not_the_records(error)
            raise CannotFinish(f"{what}: {describe(error)}\n{user_traceback(error)}") from None

    @staticmethod
    def _raise_if_not_the_records(error: BaseException) -> None:
        if isinstance(error, bdb.BdbQuit):
            raise KeyboardInterrupt from None
        if is_outage(error):
            raise CannotFinish(
                f"MongoDB is unreachable: {brief(error)}. Check mongo.uri."
            ) from None
        fatal: PipelineError | None = as_fatal(error)
        if fatal:
            raise fatal from None


def _on_items(value: Any, name: str, hook: Callable[[list[Any]], Any]) -> Any:
    items = list(value) if type(value) is Parts else [value]
    returned = one_each(name, hook(items), len(value) if type(value) is Parts else 1)
    return Parts(returned) if type(value) is Parts else returned[0]
