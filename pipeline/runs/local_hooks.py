"""Runs a job's hooks in this very process, as its workers would: for `try` and inline `map`."""

import bdb
import contextlib
import functools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

from msgspec import Struct, field
from msgspec.structs import replace

from pipeline.core import log
from pipeline.core.errors import (
    Blame,
    CannotFinish,
    RecordError,
    Surroundings,
    describe,
    gave_up_retrying,
    user_traceback,
)
from pipeline.core.settings import Settings
from pipeline.definition.built_in import built_in_of
from pipeline.definition.job import INPUT_FOLDER, Job
from pipeline.definition.loading import LoadedJob
from pipeline.definition.shipping import pickled, unship
from pipeline.host import gpus
from pipeline.mongo.client import as_fatal, brief, connect, durable, is_outage
from pipeline.pools.resources import local_resources
from pipeline.protocol.messages import Device
from pipeline.protocol.stages import Stage, stages_of
from pipeline.records.chunk import Parts
from pipeline.runs.server import mongo_settings
from pipeline.workers.attempts import Attempts, blame_for, one_each, prepare
from pipeline.workers.loading import Loader, UnusableGpu
from pipeline.workers.patience import Patience
from pipeline.workers.preprocess import as_value
from pipeline.workers.runtimes import faults
from pipeline.workers.runtimes.base import Runtime

_BATCH_ITEMS = 32  # Fixed, so that a test sees the same calls every time.


class LocalRecord(Struct):
    index: int
    items: list[bytes] = field(default_factory=list)  # Pickled, as between processes.
    is_split: bool = False
    error: RecordError | None = None

    @property
    def value(self) -> Any:
        values = list(map(unship, self.items))
        return Parts(values) if self.is_split else values[0]


class _Item(NamedTuple):
    record: LocalRecord
    position: int


class LocalModel(NamedTuple):
    device: Device
    runtime: Runtime


class LocalHooks:
    """Each stage has an instance of the job to itself, as it has in its worker."""

    def __init__(
        self,
        settings: Settings,
        loaded: LoadedJob,
        stack: contextlib.ExitStack,
        db: Any = None,
        is_trial: bool = False,
    ) -> None:
        """A trial owns its process, and its results are meant to be stored."""
        self._settings, self._db, self._is_trial = settings, db, is_trial
        self.info = info = loaded.info(first := loaded.instance())
        # A job that its module has already made is copied for a trial. A test may keep its own.
        make = loaded.separate_instance if is_trial else loaded.instance
        self.jobs = {stage: make() for stage in stages_of(info.hooks)}
        self._patience = Patience(partial(_give_up_after, settings.limits.retry_seconds))
        surroundings = Surroundings(_blame, functools.cache(log.warn))
        self.attempts = {
            stage: Attempts(job, stage, surroundings, self._patience)
            for stage, job in self.jobs.items()
        }
        size = settings.device.batch_size
        self.batch_items = _BATCH_ITEMS if size == "auto" else size
        self._calls_take_one = info.is_async and (size == "auto" or info.lean or info.writes_raw)
        self._loop = (
            stack.enter_context(_own_loop(self.jobs[Stage.INFER])) if info.is_async else None
        )
        if info.needs_database and db is None:
            server = stack.enter_context(mongo_settings(settings))
            own = connect(replace(server, database=settings.mongo.database), for_hooks=True)
            stack.callback(own.client.close)
            with must("Cannot use MongoDB"):
                self._db = durable(own)
        with must("setup_db failed"):
            self._patience.call(lambda: first.setup_db(self._db))
        with must("The preprocess stage failed"):
            prepare(self.jobs[Stage.PREPROCESS])

    @cached_property
    def model(self) -> LocalModel:
        """On the first of the chosen devices, or else on the CPU. It is loaded on first use."""
        settings, job = self._settings, self.jobs[Stage.INFER]
        if self._loop:

            async def load() -> LocalModel:  # A client may bind itself to the loop.
                return load_on(gpus.REMOTE, job, patience=self._patience)

            return self._loop(load())  # type: ignore[no-any-return]
        inventory = local_resources(settings, needs_device=True).inventory
        device, number = gpus.choose(settings.device.use, inventory)[0], 0
        if self._is_trial:
            os.environ["CUDA_VISIBLE_DEVICES"] = device.uuid
        elif device.uuid:  # The caller may use other GPUs, so the job is told its GPU's number.
            os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")  # As nvidia-smi numbers them.
            number = inventory.gpus.index(device)
        try:
            return load_on(device, job, number, self._patience)
        except UnusableGpu as reason:
            if settings.device.use != "auto":
                raise CannotFinish(f"Cannot use {device.label}: {reason}.") from None
            log.warn(f"{device.label} IS NOT BEING USED: {reason}.")
        return load_on(gpus.CPU, job, patience=self._patience)

    def run_stage(self, stage: Stage, records: Sequence[LocalRecord], folder: str) -> None:
        """Replace each record's items with what the stage makes of them, or set its error."""
        attempts, fail = self.attempts[stage], partial(self._fail, stage)
        call: Callable[[Sequence[_Item]], Sequence[_Item] | None]
        call = {Stage.PREPROCESS: self._preprocess, Stage.LOOKUP: self._lookup}.get(
            stage, self._infer
        )
        singly = stage is Stage.PREPROCESS and "preprocess_batch" not in self.info.hooks
        singly |= stage is Stage.INFER and self._calls_take_one
        if stage is Stage.PREPROCESS:
            vars(self.jobs[stage])[INPUT_FOLDER] = folder
        with _explaining_outages():
            if stage is Stage.INFER and _items_of(records):
                _ = self.model
                if "length" in self.info.hooks and not self.info.lean:
                    attempts.run(_items_of(records), self._length, fail, singly=True)
            items = _items_of(records)
            for start in range(0, len(items), self.batch_items):
                attempts.run(items[start : start + self.batch_items], call, fail, singly)

    def _preprocess(self, group: Sequence[_Item]) -> None:
        job, records = self.jobs[Stage.PREPROCESS], _values_of(group)
        if "preprocess_batch" in self.info.hooks:
            returned = one_each("preprocess_batch", job.preprocess_batch(records), len(group))
        else:
            returned = [job.preprocess(records[0])]
        for (record, _), value in zip(group, list(map(as_value, returned)), strict=True):
            record.is_split = type(value) is Parts
            values = value if record.is_split else [value]
            record.items = [b""] * len(values)
            self._keep(Stage.PREPROCESS, _items_of([record]), values)

    def _lookup(self, group: Sequence[_Item]) -> Sequence[_Item]:
        attempts, fail = self.attempts[Stage.LOOKUP], partial(self._fail, Stage.LOOKUP)
        results = attempts.lookup(self._db, _values_of(group))
        finished, results, not_run = attempts.sort_out(group, results, fail)
        self._keep(Stage.LOOKUP, finished, results)
        return not_run

    def _length(self, group: Sequence[_Item]) -> None:
        math.ceil(self.jobs[Stage.INFER].length(_values_of(group)[0]))

    def _infer(self, group: Sequence[_Item]) -> Sequence[_Item]:
        attempts, fail = self.attempts[Stage.INFER], partial(self._fail, Stage.INFER)
        inputs, kept, runtime = _values_of(group), None, self.model.runtime
        if self.info.lean and (built_in := built_in_of(self.jobs[Stage.INFER])):
            inputs, kept = built_in.divide(inputs)
        with runtime.lane():
            if self._loop:
                returned = self._loop(attempts.infer_async(inputs))
            else:
                returned = attempts.infer(inputs, is_stored=self._is_trial)
            results = one_each("infer", returned, len(group))
            if kept is not None:
                results = [{**fields, **row} for fields, row in zip(kept, results, strict=True)]
            finished, results, not_run = attempts.sort_out(group, results, fail)
            results = runtime.collect(results, reused=False)()
        self._keep(Stage.INFER, finished, results)
        return not_run

    def _keep(self, stage: Stage, items: Sequence[_Item], results: Sequence[Any]) -> None:
        for item, result in zip(items, results, strict=True):
            try:
                item.record.items[item.position] = pickled(result)
            except Exception as error:
                self._fail(stage, item, error)

    def _fail(self, stage: Stage, item: _Item, error: BaseException) -> None:
        record, text = item.record, describe(error)
        if stage is Stage.INFER and faults.is_out_of_memory(error) and not faults.is_doubtful(text):
            text = faults.too_large(self.model.device.label, text)
        if not record.error:
            record.error = RecordError(record.index, stage.value, text, user_traceback(error))
            record.error.__cause__ = error  # A debugger can then step into the hook's frames.


def load_on(
    device: Device, job: Job, gpu_number: int = 0, patience: Patience | None = None
) -> LocalModel:
    loader = Loader(job, device, as_arrays=False, gpu_number=gpu_number)
    with must(f"The model would not load on {device.label}"):
        if patience:
            patience.call(loader.load)
        else:
            loader.load()
    return LocalModel(device, loader.runtime)


@contextlib.contextmanager
def must(what: str) -> Iterator[None]:
    """Surrounds a step without which no record can be run. `what` starts the error's message."""
    with _explaining_outages():
        try:
            yield
        except (Exception, SystemExit) as error:
            if isinstance(error, UnusableGpu) or _blame(error) is Blame.FATAL:
                raise as_fatal(error) or error from None
            raise CannotFinish(f"{what}: {describe(error)}\n{user_traceback(error)}") from error


@contextlib.contextmanager
def _explaining_outages() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not is_outage(error):
            raise
        raise CannotFinish(
            f"MongoDB is unreachable: {brief(error)}. Check mongo.uri, or give map a db=."
        ) from None


def _own_loop(job: Job) -> contextlib.AbstractContextManager[Callable[[Any], Any]]:
    from pipeline.runs.own_loop import own_loop  # asyncio is slow to import.

    return own_loop(built_in_of(job))


def _give_up_after(most_seconds: float, seconds: float, cause: str) -> None:
    if seconds > most_seconds:
        raise gave_up_retrying(f"a server ({cause})", most_seconds)


def _blame(error: BaseException) -> Blame:
    """Here nobody waits out an outage, and quitting the debugger ends everything."""
    is_interruption = isinstance(error, bdb.BdbQuit | KeyboardInterrupt)
    return Blame.FATAL if is_interruption or is_outage(error) else blame_for(error)


def _items_of(records: Iterable[LocalRecord]) -> list[_Item]:
    return [_Item(each, at) for each in records if not each.error for at in range(len(each.items))]


def _values_of(items: Sequence[_Item]) -> list[Any]:
    """As they arrived, whatever an earlier attempt did to them."""
    return [unship(record.items[position]) for record, position in items]
