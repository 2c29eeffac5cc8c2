"""The four workloads as the product's jobs, with nothing tuned."""

from benchmarks import workloads
from pipeline import Job, join
from pipeline.jobs.embed import Embed as BuiltInEmbed


class _SharedWork(Job):
    collection = workloads.RESULTS
    key = "id"
    thread_safe = True
    _workload = None

    def preprocess(self, record):
        return self._workload.preprocess(record)

    def lookup(self, db, items):
        self._workload.wait_for_lookup()
        return join(db.products, items, on="product_id", into="product")

    def infer(self, items):
        return self._workload.infer(items)


class Light(_SharedWork):
    _workload = workloads.Light()


class Balanced(_SharedWork):
    _workload = workloads.Balanced()


class Arrays(_SharedWork):
    _workload = workloads.Arrays()


class Embed(BuiltInEmbed):
    collection = workloads.RESULTS
    key = "id"

    def lookup(self, db, items):
        fields = [item["fields"] for item in items]
        joined = join(db.products, fields, on="product_id", into="product")
        return [{**item, "fields": found} for item, found in zip(items, joined, strict=True)]
