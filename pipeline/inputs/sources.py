"""From the inputs that a user names to a list of files."""

import os
import re
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from urllib.parse import unquote

from msgspec.structs import replace

from pipeline.core import log
from pipeline.core.errors import InputError, UsageError
from pipeline.core.settings import InputSettings
from pipeline.protocol.orders import Source

STDIN = "-"
DUMP_NOTES = re.compile(r"(.+\.metadata|prelude)\.json(\.gz)?")  # mongodump writes these too.
_HIDDEN_STARTS = (".", "~$", "#", "__macosx", "@eadir", "thumbs.db", "desktop.ini")
_MARKER_STARTS = ("_success", "_temporary", "_metadata", "_common_metadata", "_spark_metadata")
_MARKERS = re.compile(r"_(started|committed)_(vacuum)?\d+|.*(_\$folder\$|:zone\.identifier)")
_UNFINISHED = re.compile(
    r"(~|\.(tmp|temp|swp|crc|part|partial|filepart|(cr|op)?download|crswap|uploading|upload"
    r"|incomplete|inprogress|in-progress|_copying_|aria2|!qb|!ut))$"
)
_PARTITION = re.compile(r"([^=]+)=(.*)")
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_MOST_NAMED = 10

Warn = Callable[[str], None]


def sources_for(
    inputs: Sequence[str | os.PathLike[str]], settings: InputSettings, warn: Warn = log.warn
) -> list[Source]:
    """The files to read, the one folder of `--files`, or nothing for a collection."""
    check_choice(settings, bool(inputs))
    if not settings.files:
        return find_sources(inputs, warn)
    if len(inputs) > 1:
        raise InputError("--files takes one folder, and was given several inputs.")
    if not os.path.isdir(inputs[0]):
        name = shown(os.fspath(inputs[0]))
        raise InputError(f"--files takes one folder, and was given {name}, which is not one.")
    folder = os.path.abspath(inputs[0])
    return [Source(folder, shown(folder), folder)]


def check_choice(settings: InputSettings, has_input: bool) -> None:
    if settings.collection and (has_input or settings.files):
        raise UsageError(
            f"Both the collection {settings.collection} (--from or input.collection) and "
            f"{'an INPUT' if has_input else '--files'} are given. Choose one."
        )
    if not settings.collection and not has_input:
        raise UsageError("Name an INPUT, or a collection with --from.")
    if not settings.collection and (settings.where or settings.fields):
        raise UsageError("--where and --fields apply to a collection. Name it with --from.")
    if settings.after and not settings.in_place:
        raise UsageError("--after applies to jobs that work in one collection. Pass --in-place.")
    if settings.exclude and not settings.files:
        raise UsageError("--exclude leaves out some of the files of --files. Pass that too.")


def find_sources(inputs: Sequence[str | os.PathLike[str]], warn: Warn = log.warn) -> list[Source]:
    sources = []
    for name in [os.fspath(each) for each in inputs]:
        if name == STDIN:
            sources.append(Source(STDIN, "stdin", os.getcwd(), input="stdin"))
            continue
        path = Path(os.path.abspath(name))
        left_out: list[Path] = []
        try:
            path.stat()
            files = list(_files_in(path, left_out)) if path.is_dir() else [path]
        except OSError as error:
            where = name if error.filename == str(path) else error.filename
            raise InputError(f"Cannot read {where}: {error.strerror}. Check the path.") from None
        if left_out:
            _warn_of_folders(name, [shown(each.relative_to(path)) for each in left_out], warn)
        for file in files:
            if not os.access(file, os.R_OK):
                raise InputError(f"Cannot read {file}: Permission denied.")
            folder = str(file.parent) if file.is_file() else os.getcwd()
            partition = "/".join(file.parts[len(path.parts) : -1])
            sources.append(Source(str(file), shown(file), folder, shown(partition), shown(path)))
    return sources


def partition_values(folders: str) -> dict[str, str | None]:
    """The fields that a path such as `year=2024/lang=en` stands for."""
    values = {}
    for folder in folders.split("/"):
        if found := _PARTITION.fullmatch(folder):
            name, text = found.groups()
            values[unquote(name)] = None if text == _NULL_PARTITION else unquote(text)
    return values


def is_partition(folder: str) -> bool:
    return bool(_PARTITION.fullmatch(folder)) and not folder.startswith(_HIDDEN_STARTS)


def is_visible(name: str) -> bool:
    name = name.lower()
    hidden = name.startswith(_HIDDEN_STARTS + _MARKER_STARTS)
    return not (hidden or _MARKERS.fullmatch(name) or _UNFINISHED.search(name))


def is_stream(source: Source) -> bool:
    """Whether only this process can read it, and only once."""
    own = source.path == STDIN or source.path.startswith(("/dev/fd/", "/dev/std", "/proc/self/"))
    return own or not os.path.isfile(source.path)


def copy(source: Source, target: Path) -> Source:
    with target.open("wb") as copied:
        if source.path == STDIN:
            shutil.copyfileobj(sys.stdin.buffer, copied)
        else:
            with open(source.path, "rb") as original:
                shutil.copyfileobj(original, copied, 2**20)
    return replace(source, path=str(target))


def _files_in(folder: Path, left_out: list[Path]) -> Iterator[Path]:
    paths = sorted(folder.iterdir())
    is_dump = any(path.name.endswith((".bson", ".bson.gz")) for path in paths)
    for path in paths:
        is_note = is_dump and DUMP_NOTES.fullmatch(path.name)
        if path.is_file() and is_visible(path.name) and not is_note:
            yield path
    for path in filter(Path.is_dir, paths):
        if is_partition(path.name):
            yield from _files_in(path, left_out)
        elif not path.name.lower().startswith(_HIDDEN_STARTS + _MARKER_STARTS):
            left_out.append(path)


def _warn_of_folders(name: str, folders: list[str], warn: Warn) -> None:
    more = f" and {len(folders) - _MOST_NAMED:,} more" if len(folders) > _MOST_NAMED else ""
    warn(
        f"{name} holds folders that are not read: {', '.join(folders[:_MOST_NAMED])}{more}. "
        "To read one, name it as an input."
    )
    if "_delta_log" in folders:
        warn(f"{name} is a Delta table, whose files may hold deleted rows. Export it first.")


def shown(path: str | Path) -> str:
    return os.fsencode(path).decode(errors="backslashreplace")
