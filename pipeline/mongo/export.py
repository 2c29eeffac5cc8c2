"""Results as Extended JSON."""

from collections.abc import Iterator

from bson import json_util
from pymongo.errors import PyMongoError

from pipeline.core.errors import CannotFinish
from pipeline.core.settings import MongoSettings
from pipeline.mongo.client import as_fatal, brief, connect
from pipeline.mongo.documents import BOOKKEEPING, results_of
from pipeline.mongo.values import vectors_as_lists
from pipeline.records.identity import comparable

_OPTIONS = json_util.RELAXED_JSON_OPTIONS.with_options(uuid_representation=4)
_PAGE = 500


def exported(settings: MongoSettings, collection: str, job: str | None) -> Iterator[str]:
    """The job's documents, or with no job all of them, in the order of their `_id`."""
    db = connect(settings)
    query = results_of(job) if job else {}
    last = None
    try:
        # By pages, since the server drops a cursor that a slow reader leaves idle. `min` bounds
        # the index itself, so unlike $gt it carries on from one type of _id to the next.
        while True:
            with db[collection].find(query, {BOOKKEEPING: 0}).sort("_id").hint("_id_") as cursor:
                if last:
                    cursor.min([("_id", last["_id"])])
                page = cursor.limit(_PAGE).to_list()
            fresh = (
                page[1:]
                if last and page and comparable(page[0]["_id"]) == comparable(last["_id"])
                else page
            )
            yield from (
                json_util.dumps(vectors_as_lists(each), json_options=_OPTIONS) for each in fresh
            )
            if len(page) < _PAGE:
                return
            last = page[-1]
    except PyMongoError as error:
        raise as_fatal(error) or CannotFinish(
            f"Cannot read from MongoDB: {brief(error)}. Check that it is running, and mongo.uri."
        ) from None
    finally:
        db.client.close()
