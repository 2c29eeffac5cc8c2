"""`join`: one query for a whole batch."""

import contextlib
import pickle
import threading
import time
from collections.abc import Hashable, Iterable, Mapping, MutableMapping
from typing import TYPE_CHECKING, Any, TypeVar

from pipeline.core.errors import BadRecord
from pipeline.records.identity import MISSING, bson_scalar, comparable, field, is_pattern
from pipeline.records.plain import all_are

if TYPE_CHECKING:
    from pymongo.collection import Collection

Item = TypeVar("Item", bound=MutableMapping[str, Any])

_CONTAINERS = {dict, list}
_NO_MATCH = [None]
_COLLATION_SECONDS = 10  # It changes only when the collection is made again.
_local = threading.local()
_collations: dict[tuple[int, str], tuple[bool, float]] = {}


def join(
    collection: "Collection[Any]",
    items: Iterable[Item],
    on: str,
    into: str,
    by: str = "_id",
    fields: Iterable[str] | None = None,
    many: bool = False,
) -> list[Item]:
    """Set `item[into]` to the document whose `by` equals the item's `on`, or to `None`.

    With `many`, it is the list of all such documents. `fields` limits what is fetched.
    """
    items = list(items)
    values = _values(items, on)
    wanted = _identities(values)
    distinct = dict(zip(wanted, values, strict=True))
    distinct.pop(None, None)
    found = _find(collection, list(distinct.values()), by, fields) if distinct else {}
    found.pop(None, None)
    matched = sum(map(found.__contains__, wanted))
    if many or by != "_id":
        handed_out: set[int] = set()
        for item, identity in zip(items, wanted, strict=True):
            if many:
                item[into] = [_own(document, handed_out) for document in found.get(identity, ())]
            else:
                item[into] = _own(found.get(identity, _NO_MATCH)[0], handed_out)
    else:
        untaken = found.copy()  # The first item with a value gets the document, the rest copies.
        for item, identity in zip(items, wanted, strict=True):
            documents = untaken.pop(identity, None)
            item[into] = documents[0] if documents else _copy(found.get(identity, _NO_MATCH)[0])
    vars(_local).setdefault("collections", set()).add(collection.full_name)
    _tally(f"{on!r} with {collection.name}.{by}", len(items), matched, list(distinct.values()), on)
    return items


def take_collections() -> frozenset[str]:
    """The full names of those that this thread's joins have read since the last call."""
    return frozenset(vars(_local).pop("collections", ()))


def take_tallies() -> dict[str, tuple[int, int, str]]:
    """This thread's joins since the last call: items asked for, items matched, and a hint."""
    tallies: dict[str, tuple[int, int, str]] = vars(_local).pop("tallies", {})
    return tallies


def _values(items: list[Item], on: str) -> list[Any]:
    if all_are(items, dict):
        with contextlib.suppress(KeyError):
            return [item[on] for item in items]
    try:
        return [field(item, on) for item in items]
    except TypeError:
        raise BadRecord("join needs items that are dicts. Return one from preprocess.") from None


def _identities(values: list[Any]) -> list[Hashable]:
    if all_are(values, int, str):
        return values
    return [None if value is MISSING else comparable(value) for value in values]


def _find(
    collection: "Collection[Any]", values: list[Any], by: str, fields: Iterable[str] | None
) -> dict[Hashable, list[Any]]:
    projection, hidden = _projection(fields, by)
    if not all_are(values, int) and _has_collation(collection):
        return _paired_by_server(collection, values, by, projection, hidden)
    documents = collection.find(_query(values, by), projection, batch_size=2**20).to_list()
    if by == "_id":
        identities = _identities([document["_id"] for document in documents])
        return {each: [document] for each, document in zip(identities, documents, strict=True)}
    found: dict[Hashable, list[Any]] = {}
    for document in documents:
        for identity in set(map(comparable, _values_at(document, by.split(".")))):
            found.setdefault(identity, []).append(document)
        if hidden:
            document.pop(hidden, None)
    return found


def _query(values: list[Any], by: str) -> dict[str, Any]:
    if all_are(values, int, str):
        return {by: {"$in": values}}
    plain, exact = [], []
    for value in values:
        if isinstance(value, Mapping) or is_pattern(value):  # In $in, these act as queries.
            exact.append({by: {"$eq": value}})
        else:
            plain.append(bson_scalar(value))
    return {"$or": [{by: {"$in": plain}}, *exact]} if exact else {by: {"$in": plain}}


def _projection(fields: Iterable[str] | None, by: str) -> tuple[list[str] | None, str | None]:
    """The fields to fetch, and the one that is fetched only to match on and is then removed."""
    if fields is None:
        return None, None
    names = [fields] if isinstance(fields, str) else list(fields)
    if any(f"{by}.".startswith(f"{name}.") for name in names):
        return names, None
    top = by.partition(".")[0]
    is_wanted = top == "_id" or any(name.partition(".")[0] == top for name in names)
    return [*names, by], None if is_wanted else top


def _has_collation(collection: "Collection[Any]") -> bool:
    """Whether the collection has its own rule for equal texts, such as one that ignores case."""
    place, now = (id(collection.database.client), collection.full_name), time.monotonic()
    known, until = _collations.get(place, (False, 0.0))
    if now > until:
        known = "collation" in collection.options()
        _collations[place] = known, now + _COLLATION_SECONDS
    return known


def _paired_by_server(
    collection: "Collection[Any]",
    values: list[Any],
    by: str,
    projection: list[str] | None,
    hidden: str | None,
) -> dict[Hashable, list[Any]]:
    asked = [value for value in values if not isinstance(value, list)]  # $lookup would unwind it.
    shaping = [] if projection is None else [{"$project": dict.fromkeys(projection or ["_id"], 1)}]
    lookup = {"from": collection.name, "localField": "v", "foreignField": by, "as": "found"}
    stages: list[dict[str, Any]] = [
        {"$limit": 1},
        {"$replaceWith": {"v": {"$literal": list(map(bson_scalar, asked))}}},
        {"$unwind": {"path": "$v", "includeArrayIndex": "at"}},
        {"$lookup": {**lookup, "pipeline": shaping}},
        {"$unwind": "$found"},
    ]
    found: dict[Hashable, list[Any]] = {}
    for pair in collection.aggregate(stages):
        pair["found"].pop(hidden, None)
        found.setdefault(comparable(asked[pair["at"]]), []).append(pair["found"])
    return found


def _values_at(value: Any, path: list[str]) -> list[Any]:
    """What MongoDB compares with: it looks inside arrays, along the path and at its end."""
    if not path:
        return [value, *value] if isinstance(value, list) else [value]
    if isinstance(value, list):
        inside = [each for member in value for each in _values_at(member, path)]
        if path[0].isdecimal() and int(path[0]) < len(value):
            inside += _values_at(value[int(path[0])], path[1:])
        return inside
    if isinstance(value, Mapping) and path[0] in value:
        return _values_at(value[path[0]], path[1:])
    return []


def _own(document: Any, handed_out: set[int]) -> Any:
    """A copy for every item but the first, since hooks may change what they were given."""
    if id(document) not in handed_out:
        handed_out.add(id(document))
        return document
    return _copy(document)


def _copy(document: Any) -> Any:
    if document is None:
        return None
    if _CONTAINERS.isdisjoint(map(type, document.values())):
        return document.copy()
    return pickle.loads(pickle.dumps(document, protocol=5))


def _tally(label: str, asked: int, matched: int, values: list[Any], on: str) -> None:
    hint = f"No item has a value in {on!r}."
    if values:
        hint = f"One value was {repr(values[0])[:60]}. Check the collection, and the values' type."
        if isinstance(values[0], str):
            hint += (
                " Text never equals a number or an ObjectId: to convert a column, use "
                f"input.types, as in --set input.types.{on}=int"
            )
    tallies = vars(_local).setdefault("tallies", {})
    before = tallies.get(label, (0, 0, ""))
    tallies[label] = before[0] + asked, before[1] + matched, hint
