"""An SPDL pipeline of four concurrent stages, preprocessing in threads or in processes."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from itertools import chain

from spdl.pipeline import PipelineBuilder

from benchmarks.peers import steps
from benchmarks.peers.steps import run, workload

LOOKUP_THREADS = 3


def write(result_batches):
    steps.write(chain.from_iterable(result_batches))


def forked_pool():
    pool = ProcessPoolExecutor(run.processes, multiprocessing.get_context("fork"))
    pool.submit(int).result()  # forks now, before there are threads
    return pool


def main():
    pool = forked_pool() if run.processes else None
    # A second batch per process keeps it busy while the first one's result travels.
    preprocessing = 2 * run.processes or steps.CORES
    pipeline = (
        PipelineBuilder()
        .add_source(steps.batched(steps.read_lines(), run.batch))
        .pipe(steps.parse_and_preprocess, concurrency=preprocessing, executor=pool)
        .pipe(steps.lookup, concurrency=LOOKUP_THREADS)
        .pipe(workload.infer, concurrency=run.lanes)
        .aggregate(max(1, steps.WRITE_BATCH // run.batch))
        .pipe(write, concurrency=run.writers)
        .add_sink()
        .build(num_threads=preprocessing + LOOKUP_THREADS + run.lanes + run.writers, max_failures=0)
    )
    with pipeline.auto_stop():
        for _ in pipeline:
            pass
    if pool:
        pool.shutdown()


if __name__ == "__main__":
    main()
