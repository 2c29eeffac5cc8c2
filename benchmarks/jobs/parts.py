from benchmarks.workloads import RESULTS
from pipeline import Job


class Parts(Job):
    collection = RESULTS
    key = "id"
    parts: int = 0

    def preprocess(self, record):
        return ({**record, "number": n} for n in range(self.parts)) if self.parts else record
