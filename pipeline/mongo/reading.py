"""Reads a collection's documents as records, a page at a time.

No cursor stays open between pages, so a pause, a failover or a lost cursor costs one page at most.
"""

import contextlib
import struct
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise, takewhile
from typing import Any, NamedTuple

import bson
from bson import Timestamp
from bson.codec_options import CodecOptions, DatetimeConversion
from pymongo.collection import Collection
from pymongo.errors import OperationFailure
from pymongo.read_concern import ReadConcern

from pipeline.core.errors import InputError, UsageError, suggestion
from pipeline.mongo.client import Db, as_fatal, brief, is_outage, primary
from pipeline.mongo.documents import (
    BOOKKEEPING,
    CATALOG,
    FORMER_NULLS,
    MERGED_FIELDS,
    UPSTREAM_JOBS,
    added_by,
    beyond,
)
from pipeline.mongo.extended_json import as_json
from pipeline.mongo.filters import as_refusal, parse_filter
from pipeline.mongo.own_fields import as_if_absent
from pipeline.mongo.progress import listing
from pipeline.mongo.sharding import SHARED_ID
from pipeline.mongo.values import document_bounds
from pipeline.protocol.orders import Id, Inspect, Inspected, Query
from pipeline.records.identity import comparable
from pipeline.records.texts import paths_in

CODEC: CodecOptions[dict[str, Any]] = CodecOptions(
    uuid_representation=bson.UuidRepresentation.STANDARD,
    datetime_conversion=DatetimeConversion.DATETIME_AUTO,
)
_LENIENT = CODEC.with_options(unicode_decode_error_handler="replace")
_ALL = 2**30  # With this limit, only the size of a reply ends a page.

encoded = partial(bson.encode, codec_options=CODEC)
decoded = partial(bson.decode, codec_options=CODEC)

# Takes documents out of a raw batch, but never the last. Returns the rest, and how many it took.
Sieve = Callable[[bytes], tuple[bytes, int]]


class Page(NamedTuple):
    documents: list[dict[str, Any]]
    errors: dict[int, str]  # By position. Only the `_id` of such a document can be relied on.
    is_all: bool  # No more documents match.
    sieved: int = 0  # Documents that were read, and left out.


def id_of(key: Any) -> Id:
    return encoded({"_id": key})


def keys_in(ids: Sequence[Id]) -> list[Any]:
    return [each["_id"] for each in bson.decode_all(b"".join(ids), _LENIENT)]


def time_of(number: int) -> Timestamp:
    return Timestamp(*divmod(number, 2**32))


def number_of(time: Timestamp | None) -> int:
    return time.time * 2**32 + time.inc if time else 0


def source_of(db: Db, query: Query) -> Collection[Any]:
    return primary(db.client.get_database(query.database, CODEC))[query.collection]


def projection(query: Query) -> dict[str, int] | None:
    if query.fields is None:
        return None
    # A number may be a place in an array, which a projection cannot pick.
    paths = {
        ".".join([first, *takewhile(lambda name: not name.isdecimal(), rest)])
        for first, *rest in (path.split(".") for path in (*query.fields, "_id"))
    }
    if query.is_results:
        paths.add(BOOKKEEPING)
    outermost = (path for path in paths if not any(path.startswith(f"{p}.") for p in paths))
    return dict.fromkeys(sorted(outermost), 1)


def take_bookkeeping(document: dict[str, Any], job: str, in_place: bool) -> dict[str, Any]:
    """Makes the document a record by taking out our bookkeeping, and returns that.

    In place, it also takes out the fields that the job has added.
    """
    if type(marks := document.pop(BOOKKEEPING, None)) is not dict:
        return {}
    if in_place:
        for name, mark in marks.items():
            # A job that comes after this one made its fields from this one's, so they go too.
            if type(mark) is dict and (name == job or job in mark.get(UPSTREAM_JOBS, ())):
                _take_fields(document, mark)
    return marks


def _take_fields(document: dict[str, Any], mark: dict[str, Any]) -> None:
    if not document.keys().isdisjoint(mark.get(MERGED_FIELDS, ())):
        for name in added_by(mark) & document.keys():
            if name in mark.get(FORMER_NULLS, ()):
                document[name] = None
            else:
                del document[name]


def inspect(db: Db, order: Inspect) -> Inspected:
    query = order.query
    source = source_of(db, query)
    if not (listed := listing(source.database, query.collection)):
        names = source.database.list_collection_names(nameOnly=True, authorizedCollections=True)
        hint = suggestion(query.collection, sorted(set(names) - {CATALOG}))
        raise InputError(
            f"The database {query.database} has no collection {query.collection!r}. {hint} "
            "--database or input.database names another database."
        )
    for needed in order.needs_fields:
        _require_fields(source, needed)
    hello = source.database.command("hello")
    now = number_of(hello.get("operationTime"))
    if listed.get("type") != "collection":
        return Inspected(0, now, has_stream=False, ids_may_repeat="view")
    is_sharded = hello.get("msg") == "isdbgrid"
    return Inspected(
        source.estimated_document_count(),
        now,
        has_stream="setName" in hello or is_sharded,
        ids_may_repeat="sharded" if is_sharded else "",
    )


def _require_fields(source: Collection[Any], names: str) -> None:
    lenient = source.with_options(_LENIENT)

    def is_absent(path: str) -> bool:
        return lenient.find_one({path: {"$exists": True}}, {"_id": 1}) is None

    if not is_absent(names) or not (path := next(filter(is_absent, paths_in(names)), "")):
        return
    if sample := lenient.find({}, {BOOKKEEPING: 0}, limit=20).to_list():
        present = list(dict.fromkeys(name for document in sample for name in document))
        raise InputError(
            f"No document in {source.name} has the field {path!r}. They have: "
            f"{', '.join(present[:30])}. Name the right one with --option text=FIELD, "
            "image=FIELD for images, or in the prompt."
        )


def page_after(
    db: Db, query: Query, after: list[Any], limit: int, sieve: Sieve | None = None
) -> Page:
    page = _page(db, query, beyond(after), limit, None if query.ids_may_repeat else sieve)
    if not query.ids_may_repeat or page.is_all:
        return page
    # The next page starts beyond this one's last `_id`, so the documents that share an `_id` must
    # be on one page. Those with the last `_id` wait for the next, unless they fill this one.
    id = page.documents[-1]["_id"]
    last = comparable(id)
    count = sum(comparable(each["_id"]) != last for each in page.documents)
    if count:
        errors = {at: error for at, error in page.errors.items() if at < count}
        return Page(page.documents[:count], errors, False)
    page = page_of(db, query, [id])
    if not page.is_all:
        raise InputError(
            f"Over 16 MiB of {query.collection}'s rows have the _id {as_json(id)}. Have the view "
            "give each row an _id of its own, or read less of each with --fields."
        )
    return page._replace(is_all=False)


def page_of(db: Db, query: Query, keys: list[Any]) -> Page:
    limit = _ALL if query.ids_may_repeat else len(keys) + 1
    return _page(db, query, {"_id": {"$in": keys}}, limit)


def _page(
    db: Db, query: Query, which: dict[str, Any], limit: int, sieve: Sieve | None = None
) -> Page:
    """Reads one reply from the server, which is at most 16 MiB."""
    where = parse_filter(query.where or "{}")
    # A write that is rolled back would leave a result with no record, and no event to say so.
    source = source_of(db, query).with_options(read_concern=ReadConcern("majority"))
    try:
        with db.client.start_session() if query.since else contextlib.nullcontext() as session:
            if session:
                session.advance_operation_time(time_of(query.since))
            with source.find_raw_batches(
                {"$and": [as_if_absent(where, query.job) if query.in_place else where, which]},
                projection(query),
                sort=[("_id", 1)],
                limit=limit,
                batch_size=limit,
                session=session,
            ) as cursor:
                data, is_cut = next(cursor, b""), bool(cursor.cursor_id)
    except OperationFailure as error:
        if is_outage(error) or as_fatal(error):
            raise
        raise as_refusal(error, where) or UsageError(
            f"MongoDB refuses to read {query.collection}: {brief(error)}. Check --fields."
        ) from None
    sieved = 0
    if sieve and data:
        data, sieved = sieve(data)
    errors: dict[int, str] = {}
    try:
        documents = bson.decode_all(data, CODEC)
    except bson.errors.InvalidBSON:
        documents = list(_one_by_one(data, errors))
    if query.ids_may_repeat:
        _check_ids(query, documents, errors)
    return Page(documents, errors, not is_cut and len(documents) + sieved < limit, sieved)


def _check_ids(query: Query, documents: list[dict[str, Any]], errors: dict[int, str]) -> None:
    if not all("_id" in each for each in documents):
        raise InputError(
            f"The view {query.collection} has rows without an _id, by which it is read in pages. "
            "Have the view give each row an _id."
        )
    if not query.is_keyed_by_id:
        return
    counts = Counter(comparable(each["_id"]) for each in documents)
    for at, id in enumerate(each["_id"] for each in documents):
        if counts[comparable(id)] == 1:
            continue
        if query.ids_may_repeat == "view":
            raise InputError(
                f"Several rows of the view {query.collection} have the _id {as_json(id)}. Name "
                "a field that tells them apart with --key."
            )
        errors[at] = SHARED_ID


def _one_by_one(data: bytes, errors: dict[int, str]) -> Iterator[dict[str, Any]]:
    for number, (start, end) in enumerate(pairwise(document_bounds(data))):
        try:
            yield decoded(data[start:end])
        except bson.errors.InvalidBSON as error:
            errors[number] = f"The document cannot be decoded: {error}. Write it again."
            yield {"_id": _id_in(data[start:end])}


def _id_in(document: bytes) -> Any:
    """The server puts `_id` first, so it is in the shortest start of the document that decodes."""
    for end in range(9, len(document)):
        start = struct.pack("<i", end + 1) + document[4:end] + b"\0"
        with contextlib.suppress(bson.errors.InvalidBSON):
            return bson.decode(start, _LENIENT)["_id"]
    return None
