"""Notices in-place jobs that keep giving each other work.

A record that holds other jobs' fields is recomputed whenever they change. If those jobs read this
one's fields too, and their results vary, that never ends. So the mark of such a result has a
*chain*: a digest of the record without any job's fields, and a length. The length is 0 when that
digest is new, and otherwise one more than the longest among the marks of the jobs that were read.
With no loop, it stays below the number of jobs.
"""

from typing import Any

from pipeline.core.errors import JobsInALoop
from pipeline.definition.spec import JobInfo
from pipeline.mongo.documents import DEPENDENCY_CHAIN, added_by
from pipeline.mongo.extended_json import as_json
from pipeline.mongo.reading import encoded
from pipeline.records.identity import fingerprint

_SPARE_LENGTH = 6  # Jobs whose results converge may first recompute each other a few times.


def next_chain(
    info: JobInfo, record: dict[str, Any], marks: dict[str, dict[str, Any]]
) -> tuple[bytes, int] | None:
    """The chain for this record's next mark. None if the record holds no other job's field."""
    read = {
        name: mark
        for name, mark in marks.items()
        if name != info.name and not added_by(mark).isdisjoint(record)
    }
    if not read:
        return None
    theirs = set().union(*map(added_by, read.values()))
    rest = {name: value for name, value in record.items() if name not in theirs}
    digest = fingerprint(info.salt + encoded(rest))[:4]
    last_digest, _ = _chain_in(marks.get(info.name, {}))
    if last_digest != digest:
        return digest, 0
    length = 1 + max(length for _, length in map(_chain_in, read.values()))
    if length > len(marks) + _SPARE_LENGTH:
        raise JobsInALoop(
            f"The jobs {', '.join(map(repr, [info.name, *read]))} are in a loop in "
            f"{info.collection}: each one's result changes the other's record, as in the document "
            f"with the _id {as_json(record['_id'])}. Name what each reads with --fields."
        )
    return digest, length


def _chain_in(mark: dict[str, Any]) -> tuple[bytes, int]:
    digest, length = mark.get(DEPENDENCY_CHAIN, (b"", 0))
    return digest, length
