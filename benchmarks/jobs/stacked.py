import numpy  # noqa: F401  At the top, as a user has it.

import pipeline
from benchmarks import workloads
from benchmarks.jobs.shared import SharedWork


class Stacked(SharedWork):
    _workload = workloads.Arrays()

    def infer(self, items):
        return self._workload.average(items, pipeline.stack(items, "pixels"))
