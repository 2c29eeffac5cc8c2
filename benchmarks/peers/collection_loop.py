"""A batched loop over a collection: URI, a batch size, and "write" or "read"."""

import sys
from itertools import islice

from pymongo import MongoClient, UpdateOne

uri, size, mode = sys.argv[1], int(sys.argv[2]), sys.argv[3]
articles = MongoClient(uri, w=1, journal=True).benchmark.articles
cursor = articles.find({}, {"text": 1}, batch_size=size)
while batch := list(islice(cursor, size)):
    if mode == "write":
        updates = [
            UpdateOne({"_id": each["_id"]}, {"$set": {"characters": len(each["text"])}})
            for each in batch
        ]
        articles.bulk_write(updates, ordered=False)
