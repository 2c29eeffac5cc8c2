"""Every setting, with its type and default."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field
from msgspec.structs import replace

Count = Annotated[int, Meta(ge=1)]
Auto = Annotated[int, Meta(ge=1, le=1024)] | Literal["auto"]
Seconds = Annotated[float, Meta(gt=0)]
Character = Annotated[str, Meta(min_length=1, max_length=1)]
Name = Annotated[str, Meta(min_length=1)]
DatabaseName = Annotated[str, Meta(pattern=r'^[^/\\. "$\x00]{1,63}$')]
Address = Annotated[str, Meta(pattern=r"^.*:\d{1,5}$")]
Format = Literal[
    "auto", "json", "jsonl", "json-values", "json-map", "csv", "tsv", "parquet", "bson", "text"
]
FieldType = Literal["str", "int", "float", "bool", "decimal", "datetime", "objectid", "json"]


class Typed(str):
    """A value from a flag or the environment, whose type is not known yet."""


class Given(Struct, frozen=True):
    """One setting as the user gave it."""

    name: str
    value: Any
    origin: str  # "default", "file", "environment" or "flag".
    folder: str  # What a path in it is relative to.
    typed: bool = False


class JobSettings(Struct, frozen=True):
    use: str | None = None
    name: str | None = None
    collection: str | None = None
    key: str | list[str] | None = None
    merge: bool | Literal["upsert"] | None = None
    options: dict[str, Any] = field(default_factory=dict)
    reuse: bool | None = None
    # Not a setting: the config file's folder, under `use` and each `options.NAME` that it set.
    folders: dict[str, str] = field(default_factory=dict)


class MongoSettings(Struct, frozen=True):
    uri: str | None = None
    database: DatabaseName = "pipeline"
    outage_seconds: Seconds = 300.0


class InputSettings(Struct, frozen=True):
    format: Format = "auto"
    encoding: str = "utf-8"
    delimiter: Character | None = None
    quote: Annotated[str, Meta(max_length=1)] | None = None
    escape: Character | None = None
    columns: list[str] | None = None
    header_line: Count | None = None
    types: dict[str, FieldType] = field(default_factory=dict)
    collection: Name | None = None
    database: DatabaseName | None = None
    where: str | None = None
    fields: Annotated[list[Name], Meta(min_length=1)] | None = None
    in_place: bool = False
    after: list[Name] = field(default_factory=list)
    files: Name | None = None
    exclude: list[Name] = field(default_factory=list)
    refresh: bool = False


class WorkerSettings(Struct, frozen=True):
    preprocess: Auto = "auto"
    lookup: Auto = "auto"
    write: Auto = "auto"


class DeviceSettings(Struct, frozen=True):
    use: Literal["auto", "cuda", "cpu"] | Annotated[list[str | int], Meta(min_length=1)] = "auto"
    streams: Annotated[int, Meta(ge=1, le=32)] | Literal["auto"] = "auto"
    batch_size: Count | Literal["auto"] = "auto"
    flush_seconds: Annotated[float, Meta(ge=0)] = 0.02
    memory_fraction: Annotated[float, Meta(gt=0, le=1)] = 1.0


class LimitSettings(Struct, frozen=True):
    memory_bytes: Annotated[int, Meta(ge=2**26)] | Literal["auto"] = "auto"
    record_bytes: Annotated[int, Meta(ge=1, le=2**29)] = 64 * 2**20
    call_seconds: Seconds = 600.0
    load_seconds: Seconds = 1800.0
    retry_seconds: Seconds = 3600.0
    calls_at_once: Annotated[int, Meta(ge=1, le=4096)] | Literal["auto"] = "auto"
    calls_per_minute: Annotated[float, Meta(gt=0)] | None = None


class DaemonSettings(Struct, frozen=True):
    keep_days: Annotated[float, Meta(ge=0)] = 14.0
    metrics_address: Address | None = None
    address: Address | None = None
    token: Name | None = None


class SyncSettings(Struct, frozen=True):
    rescan_seconds: Seconds | Literal["auto"] = "auto"
    max_removed_fraction: Annotated[float, Meta(ge=0, le=1)] = 0.5


class SearchSettings(Struct, frozen=True):
    serve: bool = False
    reranker: Name = "cross-encoder/ms-marco-MiniLM-L6-v2"


class RaySettings(Struct, frozen=True):
    address: str | None = None


class Settings(Struct, frozen=True):
    state_dir: str = ""
    engine: Literal["local", "ray"] = "local"
    job: JobSettings = field(default_factory=JobSettings)
    mongo: MongoSettings = field(default_factory=MongoSettings)
    input: InputSettings = field(default_factory=InputSettings)
    workers: WorkerSettings = field(default_factory=WorkerSettings)
    device: DeviceSettings = field(default_factory=DeviceSettings)
    limits: LimitSettings = field(default_factory=LimitSettings)
    daemon: DaemonSettings = field(default_factory=DaemonSettings)
    sync: SyncSettings = field(default_factory=SyncSettings)
    search: SearchSettings = field(default_factory=SearchSettings)
    ray: RaySettings = field(default_factory=RaySettings)
    given: list[Given] = field(default_factory=list)  # Not a setting: `retry` starts from these.

    @property
    def results(self) -> MongoSettings:
        """Where results go. In place, that need not be the database that the hooks get."""
        elsewhere = self.input.in_place and self.input.database
        return replace(self.mongo, database=elsewhere) if elsewhere else self.mongo


def split_use(use: str) -> tuple[str, str]:
    """The file or module, and the name after it. A folder's own name may hold a colon."""
    place, colon, attribute = use.rpartition(":")
    return (place, attribute) if colon and not use.endswith(".py") else (use, "")
