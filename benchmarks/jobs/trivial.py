from benchmarks.workloads import RESULTS
from pipeline import Job


class Trivial(Job):
    collection = RESULTS

    def preprocess(self, record):
        return record["text"] if "text" in record else record["path"]

    def infer(self, items):
        return [{"characters": len(text)} for text in items]
