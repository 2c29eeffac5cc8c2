"""Rewrites a filter so that it matches a document as it was before a job set its fields there.

Otherwise a backfill, such as {"size": {"$exists": false}}, would stop matching each document that
it had done. The mark says which fields are the job's, and which of those were null before.
"""

from typing import Any

from bson import MaxKey, MinKey

from pipeline.mongo.documents import BOOKKEEPING, FORMER_NULLS, MERGED_FIELDS, mark_path

_LISTS_OF_FILTERS = "$and", "$or", "$nor"
_NEED_A_VALUE = "$eq", "$gt", "$gte", "$lt", "$lte", "$regex", "$elemMatch", "$size"


def as_if_absent(where: dict[str, Any], job: str) -> dict[str, Any]:
    """`$where`, `$text` and `$jsonSchema` are left as they are."""
    clauses: list[dict[str, Any]] = []
    for name, condition in where.items():
        if name in _LISTS_OF_FILTERS and _are_filters(condition):
            clauses.append({name: [as_if_absent(each, job) for each in condition]})
        elif name == "$expr":
            clauses.append({name: _expression(condition, job)})
        elif name.startswith("$") or _top(name) in ("_id", BOOKKEEPING):
            clauses.append({name: condition})
        else:
            clauses.append(_clause(name, condition, job))
    return {"$and": clauses} if clauses else {}


def _are_filters(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(each, dict) for each in value)


def _top(path: str) -> str:
    return path.partition(".")[0]


def _clause(path: str, condition: Any, job: str) -> dict[str, Any]:
    own = f"{mark_path(job)}.{MERGED_FIELDS}"
    if_foreign = {path: condition, own: {"$ne": _top(path)}}
    if _needs_a_value(condition):  # This form can still use an index on the field.
        return if_foreign
    if_own = {f"{mark_path(job)}.{FORMER_NULLS}.{path}": condition, own: _top(path)}
    return {"$or": [if_foreign, if_own]}


def _needs_a_value(condition: Any) -> bool:
    """Whether it surely matches neither a missing field nor a null."""
    if isinstance(condition, dict):
        listed = condition.get("$in")
        is_listed = isinstance(listed, list) and all(map(_is_a_value, listed))
        return is_listed or any(_is_a_value(condition.get(name)) for name in _NEED_A_VALUE)
    return _is_a_value(condition)


def _is_a_value(value: Any) -> bool:
    return value is not None and not isinstance(value, MinKey | MaxKey)


def _expression(value: Any, job: str) -> Any:
    if isinstance(value, list):
        return [_expression(each, job) for each in value]
    if isinstance(value, dict):
        return {k: v if k == "$literal" else _expression(v, job) for k, v in value.items()}
    is_a_field = isinstance(value, str) and value.startswith("$") and not value.startswith("$$")
    if not is_a_field or _top(path := value[1:]) in ("_id", BOOKKEEPING):
        return value
    is_own = {"$in": [_top(path), {"$ifNull": [f"${mark_path(job)}.{MERGED_FIELDS}", []]}]}
    return {"$cond": [is_own, f"${mark_path(job)}.{FORMER_NULLS}.{path}", value]}
