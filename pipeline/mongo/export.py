"""Reads the results out, to a stream or to a file."""

import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

from pymongo.collection import Collection
from pymongo.errors import CursorNotFound

from pipeline.core.errors import CannotFinish, UsageError
from pipeline.mongo.client import Db
from pipeline.mongo.documents import BOOKKEEPING, beyond, results_of
from pipeline.mongo.extended_json import as_json

Document = dict[str, Any]

_SUFFIXES = ".parquet", ".jsonl", ".csv"
_PAGE = 500


def exported(
    db: Db, collection: str, jobs: list[str], where: Document, paged: bool
) -> Iterator[Document]:
    """The jobs' documents, or with no jobs all of them, in the order of their `_id`.

    `paged` is for a reader that may pause: the server drops a cursor that is left idle.
    """
    query = {"$and": [{"$or": list(map(results_of, jobs))} if jobs else {}, where]}
    # One field that an application has garbled must not hide all the results.
    codec = db.codec_options.with_options(unicode_decode_error_handler="replace")
    results = db.get_collection(collection, codec)
    try:
        if paged:
            yield from _in_pages(results, query)
        else:
            yield from results.find(query, {BOOKKEEPING: 0}, allow_disk_use=True).sort("_id")
    except CursorNotFound:
        raise CannotFinish(
            "MongoDB dropped the query, as it does when the reader pauses for 10 minutes. Run it "
            "again, with --to FILE."
        ) from None


def write_lines(documents: Iterable[Document], stream: TextIO) -> int:
    """Returns how many documents there were."""
    count = 0
    for document in documents:
        stream.write(as_json(document) + "\n")
        count += 1
    stream.flush()
    return count


def check_destination(file: Path | None, for_excel: bool = False) -> None:
    if for_excel and not (file and file.suffix.lower() == ".csv"):
        raise UsageError("--excel needs --to FILE.csv.")
    if file is None:
        return
    if file.suffix.lower() not in _SUFFIXES:
        raise UsageError(
            f"Cannot tell a format from the name {file}. End it in one of {', '.join(_SUFFIXES)}."
        )
    if os.path.exists(file) and not os.path.isfile(file):
        raise UsageError(f"{file} is not an ordinary file. Give --to another name.")
    if not os.path.isdir(file.parent):
        raise UsageError(f"There is no folder {file.parent}. Make it, or give --to another name.")


def save(documents: Iterable[Document], file: Path, for_excel: bool = False) -> int:
    """Replaces the file once the new one is whole. Returns how many documents it holds."""
    target = Path(os.path.realpath(file))  # If `file` is a link, it stays one.
    try:
        with tempfile.TemporaryDirectory(prefix=".export-", dir=target.parent) as folder:
            draft = Path(folder, "draft")
            count = _write(documents, draft, file.suffix.lower(), for_excel)
            with draft.open("rb") as written:
                os.fsync(written.fileno())
            if target.exists():
                shutil.copymode(target, draft)
            draft.replace(target)
    except OSError as error:
        raise CannotFinish(
            f"Cannot write {file}, which is left as it was: {error.strerror or error}. Check the "
            "folder's free space and permissions."
        ) from None
    return count


def _write(documents: Iterable[Document], file: Path, suffix: str, for_excel: bool) -> int:
    if suffix == ".jsonl":
        with file.open("w", encoding="utf-8") as stream:
            return write_lines(documents, stream)
    from pipeline.mongo.tables import write_table

    return write_table(documents, file, as_csv=suffix == ".csv", for_excel=for_excel)


def _in_pages(collection: Collection[Document], query: Document) -> Iterator[Document]:
    after: list[Any] = []
    while True:
        found = collection.find({"$and": [query, beyond(after)]}, {BOOKKEEPING: 0}, limit=_PAGE)
        page = found.sort("_id").hint("_id_").to_list()
        yield from page
        if len(page) < _PAGE:
            return
        after = [page[-1]["_id"]]
