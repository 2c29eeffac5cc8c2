"""`--after`: whether the jobs that come first have done a document as it is now."""

from collections.abc import Callable
from enum import Enum, auto
from typing import Any

from msgspec.structs import replace

from pipeline.mongo.documents import FINGERPRINT, NO_RESULT, UPSTREAM_JOBS, is_of_revision
from pipeline.mongo.reading import encoded, take_bookkeeping
from pipeline.protocol.orders import Query, Upstream
from pipeline.records.identity import OUT_OF_DATE, comparable, fingerprint, mixed

Marks = dict[str, dict[str, Any]]


class Readiness(Enum):
    READY = auto()
    WAITING = auto()
    ORPHANED = auto()  # The upstream result is gone, so this job's result must go too.


def readiness_of(
    keys: list[Any],
    marks: list[Marks],
    query: Query,
    upstream: tuple[Upstream, ...],
    read: Callable[[Query, list[Any]], list[dict[str, Any]]],
) -> list[Readiness]:
    """`marks` holds each key's marks, as read with its record. `read` fetches documents again."""
    states = [Readiness.READY] * len(keys)
    for job in upstream:
        wanted = {} if job.salt is None else _fingerprints(job, query, keys, read)
        for at, (key, own) in enumerate(zip(keys, marks, strict=True)):
            mark = own.get(job.name, {})
            stored = mark.get(FINGERPRINT, NO_RESULT)
            was_made_from_it = job.name in own.get(query.job, {}).get(UPSTREAM_JOBS, ())
            if stored == NO_RESULT and was_made_from_it:
                states[at] = Readiness.ORPHANED
            elif states[at] is Readiness.READY:
                if job.salt is None:
                    is_ready = stored not in (NO_RESULT, OUT_OF_DATE)
                else:
                    is_ready = stored == wanted.get(comparable(key))
                if not (is_ready and is_of_revision(mark, job.revisions)):
                    states[at] = Readiness.WAITING
    return states


def _fingerprints(
    job: Upstream,
    query: Query,
    keys: list[Any],
    read: Callable[[Query, list[Any]], list[dict[str, Any]]],
) -> dict[Any, bytes]:
    """The fingerprint that the upstream job would give each document now."""
    documents = read(replace(query, where=None, fields=job.fields, job=job.name), keys)
    for document in documents:
        take_bookkeeping(document, job.name, in_place=True)
    own = [fingerprint((job.salt or b"") + encoded(each)) for each in documents]
    ids = (comparable(each["_id"]) for each in documents)
    return dict(zip(ids, mixed(job.hidden_state, own), strict=True))
