"""Builds the settings from the file, the environment and the flags, in rising precedence."""

import contextlib
import difflib
import os
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, get_origin

import msgspec
import platformdirs
from msgspec import Struct
from msgspec.structs import replace

from pipeline.core.errors import UsageError
from pipeline.core.settings import Given, Settings, Typed, split_use
from pipeline.core.uris import has_unescaped_password

SYSTEM_CONFIG = Path("/etc/pipeline/config.toml")
URI_CREDENTIAL = "mongo-uri"
_PREFIX = "PIPELINE_"
_CONFIG = "--config"
_ORIGINS = "default", "file", "environment", "flag"


def _setting_types() -> dict[str, Any]:
    types = {}
    for name, kind in Settings.__annotations__.items():
        if isinstance(kind, type) and issubclass(kind, Struct):
            types.update({f"{name}.{inner}": each for inner, each in kind.__annotations__.items()})
        else:
            types[name] = kind
    del types["job.folders"], types["given"]
    return types


SETTING_TYPES = _setting_types()
_TABLES = [name for name, kind in SETTING_TYPES.items() if get_origin(kind) is dict]


class Flags(Struct, frozen=True):
    """The flags that the commands share. `set` and `option` hold NAME=VALUE texts or a mapping."""

    config: str | os.PathLike[str] | None = None
    job: str | None = None
    option: Sequence[str] | Mapping[str, Any] | None = None
    key: str | Sequence[str] | None = None
    collection: str | None = None
    uri: str | None = None
    database: str | None = None
    state_dir: str | os.PathLike[str] | None = None
    engine: str | None = None
    set: Sequence[str] | Mapping[str, Any] | None = None
    from_: str | None = None
    where: str | None = None
    fields: str | Sequence[str] | None = None
    in_place: bool | None = None
    files: str | None = None
    job_name: str | None = None
    after: str | Sequence[str] | None = None
    exclude: str | Sequence[str] | None = None
    reuse: bool | None = None
    refresh: bool | None = None


def load_settings(
    flags: Flags, beneath: Mapping[str, Any] | None = None, earlier: Sequence[Given] = ()
) -> Settings:
    """`beneath` holds settings by their dotted names, in place of the defaults.

    Each of an `earlier` run's settings lies just beneath those from the same source now.
    """
    here = str(Path.cwd())
    found = [
        (Given(name, value, "default", here, isinstance(value, str)), "the earlier run")
        for name, value in (beneath or {}).items()
    ]
    found += [(each, "the earlier run") for each in earlier if each.name != _CONFIG]
    used = next((each.value for each in earlier if each.name == _CONFIG), "")
    if file := find_config(flags) if flags.config or not os.path.isfile(used) else Path(used):
        for name, value in _flatten(_read_toml(file)):
            found.append((Given(name, value, "file", str(file.parent)), str(file)))
    for origin, some in (("environment", _from_environment()), ("flag", _from_flags(flags))):
        for name, value, source in some:
            found.append((Given(name, value, origin, here, isinstance(value, Typed)), source))
    found.sort(key=lambda pair: _ORIGINS.index(pair[0].origin))

    tree: dict[str, Any] = {}
    folders: dict[str, str] = {}
    for each, source in found:
        value = Typed(each.value) if each.typed else each.value
        _assign(tree, each.name, value, source, Path(each.folder))
        folders.pop(name := each.name.removeprefix("job."), None)
        if each.origin == "file" and (each.name == "job.use" or name.startswith("options.")):
            folders[name] = each.folder
    tree.setdefault("job", {})["folders"] = folders
    if tree.get("input", {}).get("in_place"):
        _merge_in_place(tree["input"], tree["job"])
    if not tree.get("state_dir"):
        tree["state_dir"] = platformdirs.user_state_dir("pipeline")
    remembered = {(each.name, each.origin): each for each, _ in found if _is_remembered(each)}
    named = [Given(_CONFIG, str(file), "flag", here)] if file and (flags.config or used) else []
    return replace(msgspec.convert(tree, Settings), given=[*named, *remembered.values()])


def _merge_in_place(input: dict[str, Any], job: dict[str, Any]) -> None:
    if not (source := input.get("collection")):
        raise UsageError("--in-place needs the collection to work in. Name it with --from.")
    if job.get("collection", source) != source:
        raise UsageError(
            f"--in-place puts the results into {source}, but --collection or job.collection "
            f"says {job['collection']}. Leave out one of the two."
        )
    job |= {"collection": source, "merge": True, "key": "_id"}


def _is_remembered(given: Given) -> bool:
    """For `retry`: what decides the results, and what the flags said, but no secret."""
    if given.name in ("input.collection", "input.database", "input.in_place"):
        return True
    if given.name in ("mongo.uri", "daemon.token", "state_dir") or given.name.startswith("input."):
        return False
    return given.origin == "flag" or given.name.startswith(("job.", "mongo.database"))


def find_config(flags: Flags) -> Path | None:
    if named := flags.config or os.environ.get("PIPELINE_CONFIG"):
        return Path(named).expanduser().absolute()
    usual = Path("config.toml"), platformdirs.user_config_path("pipeline") / "config.toml"
    return next((file.absolute() for file in (*usual, SYSTEM_CONFIG) if os.path.isfile(file)), None)


def convert(value: Any, kind: Any) -> Any:
    """Check a value against a type. Typed text is tried as TOML, as text and as a list."""
    if not isinstance(value, Typed):
        return msgspec.convert(value, kind, dec_hook=_construct)
    text = str(value)
    readings: list[Any] = [text, [part.strip() for part in text.split(",") if part.strip()]]
    if kind not in (str, str | None):
        with contextlib.suppress(tomllib.TOMLDecodeError):
            readings.insert(0, tomllib.loads(f"value = {text}")["value"])
    errors = []
    for strict in (True, False):
        for reading in readings:
            try:
                return msgspec.convert(reading, kind, strict=strict, dec_hook=_construct)
            except msgspec.ValidationError as error:
                errors.append(error)
    raise errors[0]


def _construct(kind: type, value: Any) -> Any:
    return value if isinstance(value, kind) else kind(value)


def _read_toml(file: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UsageError(f"Cannot read the config file {file}: {error.strerror}.") from None
    except ValueError as error:
        raise UsageError(f"{file} is not valid TOML in UTF-8: {error}.") from None


def _flatten(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in table.items():
        if isinstance(value, dict) and prefix != "job.options.":
            yield from _flatten(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _from_environment() -> Iterator[tuple[str, Any, str]]:
    if folder := os.environ.get("CREDENTIALS_DIRECTORY"):
        credential = Path(folder, URI_CREDENTIAL)
        if credential.exists() and (uri := credential.read_text(encoding="utf-8-sig").strip()):
            yield "mongo.uri", uri, str(credential)
    for variable, text in os.environ.items():
        path = variable.removeprefix(_PREFIX).replace("__", ".")
        # CI systems set names such as PIPELINE_ID, which are not meant for us.
        if variable.startswith(_PREFIX) and ("." in path or path.lower() in SETTING_TYPES):
            yield path.lower(), Typed(text), f"${variable}"


def _from_flags(flags: Flags) -> Iterator[tuple[str, Any, str]]:
    for name, value in _pairs(flags.set, "--set"):
        yield name, value, "--set"
    for name, value in _pairs(flags.option, "--option"):
        yield f"job.options.{name}", value, "--option"
    keys = [part.strip() for key in _listed(flags.key) for part in key.split(",")]
    named = {
        "job.use": flags.job,
        "job.name": flags.job_name,
        "job.reuse": flags.reuse,
        "input.refresh": flags.refresh or None,
        "job.key": keys[0] if len(keys) == 1 else keys or None,
        "job.collection": flags.collection,
        "mongo.uri": flags.uri,
        "mongo.database": flags.database,
        "state_dir": flags.state_dir and os.fspath(flags.state_dir),
        "engine": flags.engine,
        "input.collection": flags.from_,
        "input.where": flags.where,
        "input.fields": Typed(flags.fields) if isinstance(flags.fields, str) else flags.fields,
        "input.in_place": flags.in_place or None,
        "input.files": flags.files,
        "input.after": _listed(flags.after) or None,
        "input.exclude": _listed(flags.exclude) or None,
    }
    yield from ((name, value, "the flags") for name, value in named.items() if value is not None)


def _listed(given: str | Sequence[str] | None) -> list[str]:
    return [given] if isinstance(given, str) else list(given or ())


def _pairs(given: Sequence[str] | Mapping[str, Any] | None, flag: str) -> Iterator[tuple[str, Any]]:
    if isinstance(given, Mapping):
        yield from _flatten(given) if flag == "--set" else given.items()
        return
    for text in _listed(given):
        name, equals, value = text.partition("=")
        if not equals:
            raise UsageError(f"{flag} takes NAME=VALUE, not {text!r}.")
        yield name.strip(), Typed(value)


def _assign(tree: dict[str, Any], name: str, value: Any, source: str, folder: Path) -> None:
    table = next((table for table in _TABLES if name.startswith(f"{table}.")), None)
    if table is None and name not in SETTING_TYPES:
        last = name.rpartition(".")[2].lower()
        misplaced = [known for known in SETTING_TYPES if known.rpartition(".")[2] == last]
        near = difflib.get_close_matches(name.lower(), misplaced or SETTING_TYPES, 1, 0)
        hint = f"Did you mean {near[0]!r}?"
        raise UsageError(f"Unknown setting {name!r} in {source}. {hint}")
    path = [*table.split("."), name[len(table) + 1 :]] if table else name.split(".")
    if table != "job.options":  # Options get their types from the job.
        value = _checked(name, value, table, source)
    if name == "mongo.uri" and not value:
        raise UsageError(f'mongo.uri is empty in {source}. Give a URI or "private", or unset it.')
    if name == "mongo.uri" and has_unescaped_password(value):
        raise UsageError(
            f"mongo.uri in {source} is not a valid MongoDB URI: percent-encode any @ : / ? or % "
            "in the password."
        )
    if name == "state_dir" and value:
        value = str(folder / Path(value).expanduser())
    if name == "job.use" and value and split_use(value)[0].endswith(".py"):
        value = os.path.normpath(folder / Path(value).expanduser())
    for section in path[:-1]:
        tree = tree.setdefault(section, {})
    tree[path[-1]] = value


def _checked(name: str, value: Any, table: str | None, source: str) -> Any:
    kind = SETTING_TYPES[table].__args__[1] if table else SETTING_TYPES[name]
    if name == "input.delimiter" and value in ("\\t", "tab"):
        value = "\t"
    try:
        return convert(value, kind)
    except msgspec.ValidationError as error:
        words = ", ".join(map(repr, _words(kind)))
        shown = "" if name in ("mongo.uri", "daemon.token") else f" {value!r}"
        hint = f" The words it takes: {words}." if words else ""
        raise UsageError(f"Wrong value{shown} for {name} in {source}: {error}.{hint}") from None


def _words(kind: Any) -> list[str]:
    if isinstance(kind, str):
        return [kind]
    return [word for inner in getattr(kind, "__args__", ()) for word in _words(inner)]
