"""Ray Data reads the file, and a pool of tasks does all the steps on each chunk.

One function for all the steps keeps the items out of the object store between them.
"""

import ray

from benchmarks.peers.steps import CHUNK, CORES, process, run


def store(table):
    process(table.to_pylist())
    return {"stored": [len(table)]}


def main():
    ray.init(address="local", num_cpus=CORES, include_dashboard=False)
    ray.data.DataContext.get_current().enable_progress_bars = False
    ray.data.read_json(run.input, override_num_blocks=4 * run.workers).map_batches(
        store,
        batch_size=CHUNK,
        batch_format="pyarrow",
        compute=ray.data.TaskPoolStrategy(size=run.workers),
        num_cpus=min(1, CORES / run.workers),
    ).materialize()


if __name__ == "__main__":
    main()
