"""DataLoader workers preprocess and look up, the main thread infers, and threads write."""

from concurrent.futures import ThreadPoolExecutor
from itertools import chain

import torch
from torch.utils.data import DataLoader, default_collate

from benchmarks.peers import steps
from benchmarks.peers.steps import run, workload


def collate(lines):
    items = steps.lookup(steps.parse_and_preprocess(lines))
    if run.workload != "arrays":
        return items, None
    # In a worker this stacks straight into shared memory, so the arrays are never pickled.
    return items, default_collate([torch.from_numpy(item.pop("pixels")) for item in items])


def infer(items, stacked):
    return workload.infer(items) if stacked is None else workload.average(items, stacked.numpy())


def main():
    loader = DataLoader(
        list(steps.read_lines()), batch_size=run.batch, num_workers=run.loaders, collate_fn=collate
    )
    results = chain.from_iterable(infer(*batch) for batch in loader)
    with ThreadPoolExecutor(2) as writers:
        list(writers.map(steps.write, steps.batched(results, steps.WRITE_BATCH)))


if __name__ == "__main__":
    main()
