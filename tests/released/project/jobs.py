"""A job for each kind of result."""

import datetime
import decimal
import uuid
from pathlib import Path

import numpy as np

from pipeline import Job
from pipeline.jobs.embed import Embed


class Scale:
    """An option whose text is only its address."""

    def __init__(self, factor):
        self.factor = factor


class Whole(Job):
    key, version = "id", "2b"
    labels: tuple[str, ...] = ("a", "b")
    threshold: float = 0.5

    def preprocess(self, record):
        return record if record["text"] else None

    def infer(self, items):
        values = {
            "vector": np.arange(3, dtype=np.float32),
            "matrix": np.eye(2),
            "day": datetime.date(2024, 2, 29),
            "price": decimal.Decimal("1.10"),
            "uuid": uuid.UUID(int=7),
        }
        return [{**item, **values} for item in items]


class Arrays(Whole):
    key, vectors = ("shop.name", "id"), "array"


class Keyless(Job):
    scale: object = Scale(2)


class Words(Job):
    key = "id"

    def preprocess(self, record):
        yield from ({"word": word} for word in record["text"].split())


class Merged(Job):
    key, collection, merge = "id", "whole", "upsert"

    def preprocess(self, record):
        return {"letters": len(record["text"]), "text": record["text"].upper()}


class OwnWrite(Job):
    key = "id"

    def write(self, db, documents):
        for each in documents:
            db[self.collection].replace_one({"_id": each["_id"]}, each, upsert=True)


class Titled(Embed):
    into: str = "an option that the built-in job gained later"


class Fragile(Job):
    key = "id"

    def infer(self, items):
        if any(item["id"] == 2 for item in items) and not Path("mended").exists():
            raise ValueError("not yet")
        return items


functions = Job.from_functions(
    preprocess=lambda record: record["text"], infer=lambda text: {"size": len(text)}, key="id"
)
