"""The two models that the serving peers put behind their batches."""

import os

from benchmarks.workloads import MODEL, on_the_device

NAME, BATCH, WAIT_SECONDS, WORKERS = os.environ["BENCHMARK_SERVED"].split()
BATCH, WAIT_SECONDS, WORKERS = int(BATCH), float(WAIT_SECONDS), int(WORKERS)


def load():
    if NAME == "device":
        return on_the_device
    import torch
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // WORKERS))
    model = SentenceTransformer(MODEL, device="cpu")
    # It sorts by length, so small inner batches pad little.
    return lambda texts: [{"embedding": row} for row in model.encode(texts, batch_size=8).tolist()]
