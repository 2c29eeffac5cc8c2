"""Reads the results out, to a stream or to a file."""

import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

from pymongo.collection import Collection
from pymongo.errors import CursorNotFound, PyMongoError

from pipeline.core.errors import CannotFinish, UsageError
from pipeline.core.settings import MongoSettings
from pipeline.mongo.client import connect
from pipeline.mongo.documents import BOOKKEEPING, results_of
from pipeline.mongo.extended_json import as_json
from pipeline.mongo.filters import as_failed_read
from pipeline.records.identity import comparable

Document = dict[str, Any]

_SUFFIXES = ".parquet", ".jsonl", ".csv"
_PAGE = 500


def exported(
    settings: MongoSettings, collection: str, job: str | None, where: Document, paged: bool
) -> Iterator[Document]:
    """The job's documents, or with no job all of them, in the order of their `_id`.

    `paged` is for a reader that may pause: the server drops a cursor that is left idle.
    """
    db = connect(settings)
    query = {"$and": [results_of(job) if job else {}, where]}
    try:
        if paged:
            yield from _in_pages(db[collection], query)
        else:
            yield from db[collection].find(query, {BOOKKEEPING: 0}, allow_disk_use=True).sort("_id")
    except CursorNotFound:
        raise CannotFinish(
            "MongoDB dropped the query, as it does when the reader pauses for 10 minutes. Run it "
            "again, with --to FILE."
        ) from None
    except PyMongoError as error:
        raise as_failed_read(error, where) from None
    finally:
        db.client.close()


def write_lines(documents: Iterable[Document], stream: TextIO) -> int:
    """Returns how many there were."""
    count = 0
    for count, document in enumerate(documents, 1):  # noqa: B007
        stream.write(as_json(document) + "\n")
    stream.flush()
    return count


def check_destination(file: Path) -> None:
    if file.suffix.lower() not in _SUFFIXES:
        raise UsageError(
            f"Cannot tell a format from the name {file}. End it in one of {', '.join(_SUFFIXES)}."
        )
    if os.path.exists(file) and not os.path.isfile(file):
        raise UsageError(f"{file} is not an ordinary file. Give --to another name.")
    if not os.path.isdir(file.parent):
        raise UsageError(f"There is no folder {file.parent}. Make it, or give --to another name.")


def save(documents: Iterable[Document], file: Path) -> int:
    """Replaces the file once the new one is whole. Returns how many documents it holds."""
    target = Path(os.path.realpath(file))  # A link goes on pointing at it.
    try:
        with tempfile.TemporaryDirectory(prefix=".export-", dir=target.parent) as folder:
            draft = Path(folder, "draft")
            count = _write(documents, draft, file.suffix.lower())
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


def _write(documents: Iterable[Document], file: Path, suffix: str) -> int:
    if suffix == ".jsonl":
        with file.open("w", encoding="utf-8") as stream:
            return write_lines(documents, stream)
    from pipeline.mongo.tables import write_table

    return write_table(documents, file, as_csv=suffix == ".csv")


def _in_pages(collection: Collection[Document], query: Document) -> Iterator[Document]:
    last = None
    while True:
        with collection.find(query, {BOOKKEEPING: 0}).sort("_id").hint("_id_") as cursor:
            if last:
                # It bounds the index itself, so unlike $gt it crosses the types of _id.
                cursor.min([("_id", last["_id"])])
            page = cursor.limit(_PAGE).to_list()
        repeats = last and page and comparable(page[0]["_id"]) == comparable(last["_id"])
        yield from page[1:] if repeats else page
        if len(page) < _PAGE:
            return
        last = page[-1]
