from benchmarks import workloads
from benchmarks.jobs.shared import SharedWork


class Light(SharedWork):
    _workload = workloads.Light()
