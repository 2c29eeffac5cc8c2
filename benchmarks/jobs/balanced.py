from benchmarks import workloads
from benchmarks.jobs.shared import SharedWork


class Balanced(SharedWork):
    _workload = workloads.Balanced()
