"""Joins reviews with their products, classifies them, and adds the verdict to each review."""

import json
from functools import cached_property
from pathlib import Path

from transformers import AutoModelForSequenceClassification, AutoTokenizer

from pipeline import Job, join

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


class Sentiment(Job):
    collection = "reviews"
    merge = True
    threshold: float = 0.9

    @cached_property
    def tokenizer(self):
        return AutoTokenizer.from_pretrained(MODEL)

    def setup_db(self, db):
        """Stands in for a shop whose collections are already there."""
        for name in ("products", "reviews"):
            if not db[name].find_one():
                lines = Path(__file__).with_name(f"{name}.jsonl").read_bytes().splitlines()
                db[name].insert_many(map(json.loads, lines))

    def preprocess(self, record):
        tokens = self.tokenizer(record["text"], truncation=True)["input_ids"]
        return {"tokens": tokens, "product_id": record["product_id"]}

    def lookup(self, db, items):
        return join(db.products, items, on="product_id", into="product", fields=["team"])

    def load_model(self, device):
        return AutoModelForSequenceClassification.from_pretrained(MODEL).to(device)

    def length(self, item):
        return len(item["tokens"])

    def infer(self, items):
        batch = self.tokenizer.pad(
            {"input_ids": [item["tokens"] for item in items]}, return_tensors="pt"
        )
        chances = self.model(**batch.to(self.model.device)).logits.softmax(dim=1)
        return [
            {
                "negative": negative,
                "escalate_to": item["product"]["team"]
                if item["product"] and negative > self.threshold
                else None,
            }
            for item, negative in zip(items, chances[:, 0].tolist(), strict=True)
        ]
