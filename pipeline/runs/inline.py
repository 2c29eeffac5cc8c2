"""`pipeline.map(inline=True)`: what the workers would do, in the caller's own thread."""

import contextlib
import itertools
import os
from collections.abc import Iterable, Iterator
from typing import Any

from pipeline.core.errors import RecordError
from pipeline.core.settings import Settings
from pipeline.definition.loading import LoadedJob
from pipeline.inputs.records import Broken
from pipeline.inputs.staging import pack
from pipeline.mongo.join import take_tallies
from pipeline.protocol.stages import Stage
from pipeline.runs.local_hooks import LocalHooks, LocalRecord


def map_inline(
    settings: Settings, loaded: LoadedJob, records: Iterable[Any], db: Any
) -> Iterator[Any]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(loaded.borrowed())
        hooks = LocalHooks(settings, loaded, stack, db)
        numbered, folder = enumerate(records), os.getcwd()
        while chunk := [_received(*each) for each in itertools.islice(numbered, hooks.batch_items)]:
            for stage in hooks.jobs:
                hooks.run_stage(stage, chunk, folder)
            take_tallies()
            for record in chunk:
                if record.error:
                    raise record.error
                yield (list(record.value) or None) if record.is_split else record.value


def _received(index: int, raw: Any) -> LocalRecord:
    if isinstance(packed := pack(raw), Broken):
        return LocalRecord(index, error=RecordError(index, Stage.INPUT.value, packed.error, ""))
    return LocalRecord(index, [packed])
