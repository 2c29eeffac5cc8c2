"""A starter job. Every hook is optional: delete those that you do not need."""

from pipeline import Job, join


class Starter(Job):
    collection = "results"
    key = "id"  # Becomes each result's _id.
    version = 1  # Raise it to recompute what is stored.
    long_words: int = 5  # An option: --option long_words=7

    def setup_db(self, db):
        """Runs once per start: indexes and reference data."""
        for product, name in enumerate(["kettle", "lamp", "chair"], 1):
            db.products.replace_one({"_id": product}, {"name": name}, upsert=True)

    def preprocess(self, record):
        """Runs on every core. Return an item, or None to drop the record."""
        return {"product_id": record["product_id"], "words": record["text"].split()}

    def lookup(self, db, items):
        """Runs in threads. `join` makes one query for the whole batch."""
        return join(db.products, items, on="product_id", into="product")

    def load_model(self, device):
        """Runs once per device, "cuda:0" or "cpu". What it returns becomes self.model."""
        return lambda words: sum(len(word) >= self.long_words for word in words)

    def infer(self, items):
        """Runs on the device, in batches. Return one dict for each item."""
        return [
            {"product": item["product"], "long_words": self.model(item["words"])} for item in items
        ]
