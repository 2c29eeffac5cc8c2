"""A script that works, one order at a time. Usage: python before.py orders.jsonl"""

import json
import os
import sys

import numpy as np
from pymongo import MongoClient

db = MongoClient(os.environ["SHOP_URI"])[os.environ.get("SHOP_DATABASE", "shop")]
weights = np.array([0.9, 0.3, -0.6, -4.0])  # The model: a logistic regression.


def predict(rows):
    return 1 / (1 + np.exp(-(rows * weights).sum(axis=1)))


def parse(order):
    total = sum(line["price"] * line["count"] for line in order["lines"])
    return {**order, "total": total}


def count_past_orders(order):
    return db.past_orders.count_documents({"customer": {"$eq": order["customer"]}})


def score(order, past_orders):
    features = [np.log1p(order["total"]), len(order["lines"]), past_orders, 1]
    return {"_id": order["id"], "risk": float(predict(np.array([features]))[0])}


def save(result):
    db.risks.replace_one({"_id": {"$eq": result["_id"]}}, result, upsert=True)


if __name__ == "__main__":
    with open(sys.argv[1], encoding="utf-8") as lines:
        for x in map(json.loads, lines):
            a = parse(x)
            b = count_past_orders(a)
            c = score(a, b)
            save(c)
