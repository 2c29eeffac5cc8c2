"""The stored form of a result: its `_id`, and our bookkeeping."""

from collections.abc import Collection
from typing import Any

from pipeline.core.errors import CannotFinish
from pipeline.definition.spec import JobInfo
from pipeline.protocol.orders import Stamp
from pipeline.records.chunk import Stored

FORMAT = 1
BOOKKEEPING = "_pipeline"
CATALOG = "_pipeline.catalog"  # A collection, in each database that holds results.
# The fields of a mark, _pipeline.<job>. They are in every document, so their names are short.
VERSION = "v"
FINGERPRINT = "fp"
PART_COUNT = "parts"
MERGED_FIELDS = "fields"  # The fields that a merge has set.
KEPT_FIELDS = "kept"  # Those of the merged fields that the document had before.
MADE_WITH = "opts"  # A digest of the options that shaped a vector.
SOURCE = "src"  # A digest of the record's source.
REVISION = "rev"  # A digest of the model's revision.
MODEL_INPUT = "in"  # For reuse: a digest of what the model was given, and with which options.
MODEL_OUTPUT = "out"  # A digest of what the model made, which shows whether it has been edited.
# Only the mark of an in-place job has these:
FORMER_NULLS = "was"  # A null for each merged field that the application had left null.
UPSTREAM_JOBS = "after"  # The names of the jobs that this one comes after.
DEPENDENCY_CHAIN = "chain"  # What `inputs/chains.py` needs to notice jobs in a loop.
NO_RESULT = b""  # The fingerprint in a document that stays only for what others merged into it.

Part = tuple[int, int]  # Its number, and how many the record has.


def part_id(key: Any, number: Any) -> dict[str, Any]:
    return {"key": key, "part": number}


def stored_ids(key: Any, stored: Stored | None) -> list[Any]:
    if stored is None:
        return []
    parts = [part_id(key, number) for number in stored.parts]
    return [key, *parts] if stored.whole else parts


def common_mark(info: JobInfo, stamp: Stamp) -> dict[str, Any]:
    """What the marks of all of a feed's results start with."""
    known = {
        MADE_WITH: info.made_with,
        SOURCE: stamp.source,
        REVISION: stamp.revision,
        UPSTREAM_JOBS: list(stamp.after),
    }
    return {VERSION: FORMAT} | {name: value for name, value in known.items() if value}


def is_of_revision(mark: dict[str, Any], revisions: Collection[bytes] | None) -> bool:
    return revisions is None or mark.get(REVISION, b"") in revisions


def mark_path(job: str) -> str:
    return f"{BOOKKEEPING}.{job}"


def results_of(job: str) -> dict[str, Any]:
    """The query for the documents that hold a result of the job."""
    return {f"{mark_path(job)}.{FINGERPRINT}": {"$gt": NO_RESULT}}


def marks_in(document: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Each job's bookkeeping, by its name."""
    marks = document.get(BOOKKEEPING)
    return {k: v for k, v in marks.items() if type(v) is dict} if type(marks) is dict else {}


def check_format(mark: dict[str, Any], collection: str) -> None:
    if mark.get(VERSION) != FORMAT:
        raise CannotFinish(
            f"{collection} holds results in format {mark.get(VERSION)}, and this "
            f"release knows only format {FORMAT}. Upgrade pipeline."
        )


def added_by(mark: dict[str, Any]) -> set[str]:
    """The fields that a merge added to the document. A mark without KEPT_FIELDS added none."""
    fields = mark.get(MERGED_FIELDS, ())
    return set(fields).difference(mark.get(KEPT_FIELDS, fields))


def removable_by(job: str, marks: dict[str, dict[str, Any]]) -> set[str]:
    """The fields that the job added, and that no other job has also set."""
    theirs = (mark.get(MERGED_FIELDS, ()) for name, mark in marks.items() if name != job)
    return added_by(marks.get(job, {})).difference(*theirs)


def beyond(ids: list[Any]) -> dict[str, Any]:
    """The query for the `_id`s after `ids[0]`, or for all if `ids` is empty.

    It needs $expr, since a plain $gt matches only values of the same type.
    """
    return {"$expr": {"$gt": ["$_id", {"$literal": ids[0]}]}} if ids else {}
