"""What the scripts for ONNX Runtime and OpenVINO share. They import no torch, sort the whole input
by length, cut batches by tokens, and write while the model runs."""

from concurrent.futures import ThreadPoolExecutor
from itertools import chain

import numpy as np
from bson.binary import Binary, BinaryVectorDtype

from benchmarks.peers import steps
from benchmarks.peers.steps import run

WRITE_BATCH = 250  # Small, as the last write overlaps nothing.


def embed_all(load):
    """`load` gives a function from the model's inputs to its states, for several threads."""
    with ThreadPoolExecutor(run.lanes) as lanes:
        loading = lanes.submit(load)
        items = steps.lookup(steps.parse_and_preprocess(steps.read_lines()))
        model = loading.result()
        results = lanes.map(lambda batch: _embedded(model, batch), _batches(items))
        for documents in steps.batched(chain.from_iterable(results), WRITE_BATCH):
            steps.write(documents)


def _batches(items):
    items.sort(key=lambda item: -len(item["tokens"]))
    start = 0
    while start < len(items):
        count = max(1, run.tokens // len(items[start]["tokens"]))
        yield items[start : start + count]
        start += count


def _embedded(model, items):
    ids = np.zeros((len(items), len(items[0]["tokens"])), np.int64)
    mask = np.zeros_like(ids)
    for row, item in enumerate(items):
        tokens = item.pop("tokens")
        ids[row, : len(tokens)], mask[row, : len(tokens)] = tokens, 1
    states = model({"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)})
    sums = (mask[:, None].astype(np.float32) @ states)[:, 0]
    for item, vector in zip(items, sums / np.linalg.norm(sums, axis=1)[:, None], strict=True):
        item["embedding"] = Binary.from_vector(vector, BinaryVectorDtype.FLOAT32)
    return items
