from benchmarks import workloads
from pipeline import join
from pipeline.jobs.embed import Embed as BuiltInEmbed


class Embed(BuiltInEmbed):
    collection = workloads.RESULTS
    key = "id"

    def lookup(self, db, items):
        fields = [item["fields"] for item in items]
        joined = join(db.products, fields, on="product_id", into="product")
        return [{**item, "fields": found} for item, found in zip(items, joined, strict=True)]
