from benchmarks.workloads import RESULTS, on_the_device
from pipeline import Job


class Device(Job):
    collection = RESULTS

    def infer(self, items):
        return on_the_device([item["text"] for item in items])
