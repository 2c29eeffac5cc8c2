"""The input records and the collection that they are joined to."""

import json
import random

from benchmarks.texts import real_texts

RECORD_COUNTS = {"light": 200_000, "balanced": 20_000, "arrays": 6_000, "embed": 3_000}
PRODUCT_COUNT = 10_000
FILLER_CHARACTERS = 235  # makes a line of about 300 bytes


def product(number):
    return {"_id": number, "name": f"product {number}", "cents": 100 + number * 37 % 9_900}


def make_records(workload, count):
    """A smaller count gives the first records of a larger one."""
    chance = random.Random(0)
    texts = real_texts(count) if workload == "embed" else None
    for number in range(count):
        yield {
            "id": number,
            "product_id": chance.randrange(PRODUCT_COUNT),
            "quantity": chance.randint(1, 99),
            "text": texts[number] if texts else chance.randbytes(120).hex()[:FILLER_CHARACTERS],
        }


def write_lines(path, records):
    with open(path, "w", encoding="utf-8") as file:
        file.writelines(json.dumps(record) + "\n" for record in records)
