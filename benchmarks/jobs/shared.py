from benchmarks import workloads
from pipeline import Job, join


class SharedWork(Job):
    """Hands each hook to the code that the peers run too."""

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
