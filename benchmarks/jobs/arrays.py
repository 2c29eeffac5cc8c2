import numpy  # noqa: F401  At the top, as a user has it. The shared code imports it late.

from benchmarks import workloads
from benchmarks.jobs.shared import SharedWork


class Arrays(SharedWork):
    _workload = workloads.Arrays()
