"""A job as the supervisor knows it, which is without importing it."""

import os
import sys
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct

from pipeline.core.errors import UsageError, suggestion
from pipeline.core.settings import JobSettings, split_use
from pipeline.definition.built_in import BuiltInFacts
from pipeline.records.texts import Embeds

BUILT_IN = {
    "embed": "pipeline.jobs.embed:Embed",
    "classify": "pipeline.jobs.classify:Classify",
    "embed-images": "pipeline.jobs.images.jobs:EmbedImages",
    "classify-images": "pipeline.jobs.images.jobs:ClassifyImages",
    "prompt": "pipeline.jobs.prompt.job:Prompt",
}


class JobSpec(Struct, frozen=True):
    """Where a job comes from: a module, a file's text, or a pickled object."""

    overrides: JobSettings
    search_path: list[str]
    module: str = ""
    attribute: str = ""
    file: str = ""
    source: bytes = b""  # Read once, so a worker started after an edit still runs the same job.
    pickled: bytes = b""

    @property
    def label(self) -> str:
        return self.overrides.use or "the job"


class JobInfo(Struct, frozen=True):
    """What the job says about itself."""

    name: str
    collection: str
    key: str | tuple[str, ...] | None
    version: int | str
    merge: bool | Literal["upsert"]
    vectors: Literal["binary", "array"]
    thread_safe: bool
    hooks: frozenset[str]
    salt: bytes  # Everything in a fingerprint but the record.
    source_hash: str
    writes_raw: bool
    hidden_state: bytes = b""  # Of options whose text does not show it. It follows the salt.
    built_in: BuiltInFacts | None = None
    label: str = ""  # What the user calls the job's code.
    is_named_after_script: bool = False
    lean: bool = False  # Its items' kept fields go around the consumer.
    made_with: bytes = b""  # Of the options that shape a vector, if the job can be searched.
    reads: tuple[str, ...] | None = None  # The only fields of a record that matter, if it knows.
    embeds: Embeds | None = None
    reuses_by_default: bool = False
    made_fields: tuple[str, ...] = ()  # Of a lean job: those of a result that the model makes.
    vector_field: str = ""  # Only a job that has one can be searched.
    is_async: bool = False  # Its `infer` is, so its model is taken to be remote.

    @property
    def custom_write(self) -> bool:
        return "write" in self.hooks

    @property
    def needs_database(self) -> bool:
        """Apart from the write. from_functions brings its own client."""
        return "setup_db" in self.hooks or ("lookup" in self.hooks and not self.writes_raw)

    @property
    def needs_device(self) -> bool:
        return "infer" in self.hooks and not self.is_async

    @property
    def input_fields(self) -> tuple[str, ...]:
        return self.built_in.input_fields if self.built_in else ()

    @property
    def serial_write(self) -> bool:
        return self.custom_write and not self.thread_safe


def spec_from_settings(job: JobSettings) -> JobSpec:
    if not job.use:
        raise UsageError(
            "No job is chosen. Pass --job embed, --job classify or --job FILE.py, "
            "or set job.use in config.toml. `pipeline init DIR` writes a starter."
        )
    place, attribute = split_use(BUILT_IN.get(job.use, job.use))
    if place.endswith(".py"):
        file = Path(place)
        try:
            source = file.read_bytes()
        except OSError as error:
            raise UsageError(f"Cannot read the job file {file}: {error.strerror}.") from None
        search_path = [str(file.parent), os.getcwd()]
        return JobSpec(job, search_path, file.stem, attribute, str(file), source)
    if not attribute:
        raise UsageError(
            f"Unknown job {job.use!r}. {suggestion(job.use, BUILT_IN)} "
            "Name a job of your own as FILE.py, FILE.py:NAME or MODULE:NAME."
        )
    search_path = [] if job.use in BUILT_IN else [job.folders.get("use", os.getcwd()), os.getcwd()]
    return JobSpec(job, search_path, place, attribute)


def spec_from_object(job: Any, overrides: JobSettings, shipped: bool = True) -> JobSpec:
    from pipeline.definition.job import Job
    from pipeline.definition.randomness import warn_of_shared_randomness
    from pipeline.definition.shipping import ship

    if not isinstance(job, Job) and not (isinstance(job, type) and issubclass(job, Job)):
        raise UsageError(f"The job must be a Job, a subclass of Job or a job's name, not {job!r}.")
    if not shipped:
        return JobSpec(overrides, [])
    warn_of_shared_randomness(job)
    try:
        pickled = ship(job)
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(
            f"The job cannot be sent to the workers: {error}. It uses a value that cannot be "
            "pickled. Make that value in a cached_property or in load_model, or move the job "
            "into a module of its own."
        ) from error
    return JobSpec(overrides, [os.path.abspath(entry) for entry in sys.path], pickled=pickled)
