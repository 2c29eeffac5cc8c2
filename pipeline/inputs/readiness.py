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
    ORPHANED = auto()  # The result that its own was made from is gone, so that must go too.


def readiness_of(
    keys: list[Any],
    marks: list[Marks],
    query: Query,
    upstream: tuple[Upstream, ...],
    read: Callable[[Query, list[Any]], list[dict[str, Any]]],
) -> list[Readiness]:
    """`marks` were read together with the records, and `read` reads the documents again."""
    states = [Readiness.READY] * len(keys)
    for job in upstream:
        wanted = {} if job.salt is None else _fingerprints(job, query, keys, read)
        for at, (key, own) in enumerate(zip(keys, marks, strict=True)):
            mark = own.get(job.name, {})
            stored = mark.get(FINGERPRINT, NO_RESULT)
            if stored == NO_RESULT and job.name in own.get(query.job, {}).get(UPSTREAM_JOBS, ()):
                states[at] = Readiness.ORPHANED
            elif states[at] is Readiness.READY:
                is_ready = stored not in (NO_RESULT, OUT_OF_DATE)
                if job.salt is not None:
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
    """What that job would give each document now."""
    documents = read(replace(query, where=None, fields=job.fields, job=job.name), keys)
    for document in documents:
        take_bookkeeping(document, job.name, in_place=True)
    own = [fingerprint((job.salt or b"") + encoded(each)) for each in documents]
    ids = (comparable(each["_id"]) for each in documents)
    return dict(zip(ids, mixed(job.hidden_state, own), strict=True))
