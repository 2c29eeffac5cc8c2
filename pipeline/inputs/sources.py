"""From the inputs that a user names to a list of files."""

import os
import shutil
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from pipeline.core import log
from pipeline.core.errors import InputError
from pipeline.protocol.orders import Source

STDIN = "-"
_TEMPORARY_ENDINGS = ("~", ".tmp", ".temp", ".part", ".partial", ".crdownload", ".swp", ".crc")
_TEMPORARY_STARTS = (".", "~$", "#", "_success", "_temporary", "_metadata", "_common_metadata")


def find_sources(inputs: Sequence[str | os.PathLike[str]]) -> list[Source]:
    sources = []
    for name in [os.fspath(each) for each in inputs]:
        if name == STDIN:
            sources.append(Source(STDIN, "stdin", os.getcwd()))
            continue
        path = Path(os.path.abspath(name))
        try:
            path.stat()
            files = list(_files_in(path)) if path.is_dir() else [path]
            if not files and any(_is_visible(each) for each in path.iterdir()):
                log.warn(f"{name} holds only folders, which are not read. Name them as inputs.")
        except OSError as error:
            raise InputError(f"Cannot read {name}: {error.strerror}. Check the path.") from None
        for file in files:
            if not os.access(file, os.R_OK):
                raise InputError(f"Cannot read {file}: Permission denied.")
            folder = str(file.parent) if file.is_file() else os.getcwd()
            shown = os.fsencode(file).decode(errors="backslashreplace")
            sources.append(Source(str(file), shown, folder))
    return sources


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
    return Source(str(target), source.name, source.folder)


def _files_in(folder: Path) -> Iterator[Path]:
    return (path for path in sorted(folder.iterdir()) if path.is_file() and _is_visible(path))


def _is_visible(path: Path) -> bool:
    name = path.name.lower()
    return not (name.startswith(_TEMPORARY_STARTS) or name.endswith(_TEMPORARY_ENDINGS))
