"""What is done once to a built-in job's results from before there was a catalog."""

import math
import os
from itertools import islice
from typing import Any

import msgspec
from pymongo.collection import Collection

from pipeline.core.errors import CannotFinish
from pipeline.definition.built_in import BuiltInFacts
from pipeline.definition.spec import JobInfo
from pipeline.mongo.client import Db, primary
from pipeline.mongo.documents import FINGERPRINT, MERGED_FIELDS, SOURCE, mark_path, results_of
from pipeline.protocol.orders import Enroll, Revisions
from pipeline.records.identity import OUT_OF_DATE

_USUAL_FIELD = "embedding"
_IDS_AN_UPDATE = 200


def adopt_older_results(db: Db, info: JobInfo, order: Enroll) -> list[str]:
    """Returns remarks for the user."""
    if not (facts := info.built_in) or info.custom_write or facts.url:
        return []
    results = primary(db)[info.collection]
    is_named_by_us = info.name == facts.name_when_merging and info.name.split(":")[0] == "embed"
    if info.merge and is_named_by_us and not facts.is_subclass:
        _rename_by_field(results)
    older = results_of(info.name) | {f"{mark_path(info.name)}.{SOURCE}": {"$exists": False}}
    if results.find_one(older, {"_id": 1}) is None:
        return []
    remarks = []
    if count := _mark_what_is_not_finite(results, info, facts, older):
        remarks.append(f"{count:,} stored results are not finite, so they count as out of date.")
    if facts.task == "embed" and _has_unusual_settings(facts.model, order.revisions):
        remarks.append(
            f"Earlier releases ignored some settings of models such as {facts.model!r}, so the "
            "vectors that they stored may be wrong. `pipeline recompute` has them computed again."
        )
    reads_files = order.origin and order.origin.is_folder and facts.input_fields
    if reads_files and facts.task in ("embed", "classify"):
        remarks.append(_mark_what_was_read_as_syntax(results, info, older))
    return remarks


def _mark_what_was_read_as_syntax(
    results: Collection[Any], info: JobInfo, older: dict[str, Any]
) -> str:
    named = {"$regex": r"\.(x?html?|pdf|docx|rtf)$", "$options": "i"}
    change = {"$set": {f"{mark_path(info.name)}.{FINGERPRINT}": OUT_OF_DATE}}
    results.update_many(older | {"$or": [{"_id": named}, {"_id.key": named}]}, change)
    return (
        "Earlier releases read web pages and PDFs as their syntax, so those are computed again. "
        "They also read front matter, pasted pictures and blank files, and left CRs out of "
        "offsets. If your files have such things, `pipeline recompute` mends their results."
    )


def _rename_by_field(results: Collection[Any]) -> None:
    """Gives older marks the name of their `into`, as all of them used to be named "embed".

    The vector's field is the last that such a mark lists.
    """
    fields = f"{mark_path('embed')}.{MERGED_FIELDS}"
    older = {
        fields: {"$exists": True, "$ne": _USUAL_FIELD},
        f"{mark_path('embed')}.{SOURCE}": {"$exists": False},
    }
    last = {"$last": f"${fields}"}
    for group in results.aggregate([{"$match": older}, {"$group": {"_id": last}}]):
        if into := group["_id"]:
            renamed = mark_path(f"embed:{into}")
            alike = {"$expr": {"$eq": [last, {"$literal": into}]}, renamed: {"$exists": False}}
            results.update_many(older | alike, {"$rename": {mark_path("embed"): renamed}})


def _mark_what_is_not_finite(
    results: Collection[Any], info: JobInfo, facts: BuiltInFacts, older: dict[str, Any]
) -> int:
    """A model that overflowed in float16 used to have its NaNs stored."""
    from pipeline.mongo.values import vectors_as_lists

    field = "score"
    if facts.task.startswith("embed"):
        field = msgspec.json.decode(facts.options).get("into", _USUAL_FIELD)
    change = {"$set": {f"{mark_path(info.name)}.{FINGERPRINT}": OUT_OF_DATE}}
    documents = results.find(older, {field: 1})
    broken = (each["_id"] for each in documents if _is_broken(vectors_as_lists(each.get(field))))
    count = 0
    while ids := list(islice(broken, _IDS_AN_UPDATE)):
        count += results.update_many({"_id": {"$in": ids}, **older}, change).modified_count
    return count


def _is_broken(value: Any) -> bool:
    try:
        return not math.isfinite(sum(value) if isinstance(value, list) else value)
    except TypeError:  # Someone has put something else there.
        return False


def _has_unusual_settings(model: str, revisions: Revisions) -> bool:
    from pipeline.models.hub import model_folder
    from pipeline.models.plain import plain_settings

    try:
        folder = model_folder(model, "" if os.path.isdir(model) else revisions.chosen, "embed")
    except CannotFinish:
        return False
    return plain_settings(folder) is None
