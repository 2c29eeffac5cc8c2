"""The work itself, shared by the product's jobs and every peer.

Every timed process imports this, so NumPy and torch are imported only where they are used.
"""

import fcntl
import os
import threading
import time
from functools import cache

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
MODEL_MAX_TOKENS = 256
RESULTS = "results"
ARRAY_SHAPE = (3, 224, 224)

LOOKUP_WAIT_SECONDS = 0.010
DEVICE_CALL_SECONDS = 0.008
DEVICE_ITEM_SECONDS = 0.0002

# The harness sets both, so that every process of every contender agrees on them.
BUSY_STEPS_VARIABLE = "BENCHMARK_BUSY_STEPS"
DEVICE_LOCK_VARIABLE = "BENCHMARK_DEVICE_LOCK"


def busy_sum(factor, steps):
    """A fixed amount of pure Python: unlike a spin on the clock, it needs a core and the GIL."""
    total = 0
    for step in range(steps):
        total += step * factor
    return total


def hold_device(seconds):
    # Each call opens the file anew, so the lock excludes other threads as well as other processes.
    with open(os.environ[DEVICE_LOCK_VARIABLE], "a") as device:
        fcntl.flock(device, fcntl.LOCK_EX)
        time.sleep(seconds)


def on_the_device(texts):
    hold_device(DEVICE_CALL_SECONDS + DEVICE_ITEM_SECONDS * len(texts))
    return [{"characters": len(text)} for text in texts]


class Workload:
    """Items reach `infer` with the looked-up document under "product"."""

    def preprocess_batch(self, records):
        return [self.preprocess(record) for record in records]

    def wait_for_lookup(self):
        pass


class Light(Workload):
    def preprocess(self, record):
        return {**record, "characters": len(record["text"])}

    def infer(self, items):
        return [
            {
                "id": item["id"],
                "text": item["text"],
                "characters": item["characters"],
                "cents": item["quantity"] * item["product"]["cents"],
            }
            for item in items
        ]


class Balanced(Workload):
    def preprocess(self, record):
        steps = int(os.environ[BUSY_STEPS_VARIABLE])
        return {**record, "checksum": busy_sum(record["quantity"], steps)}

    def wait_for_lookup(self):
        time.sleep(LOOKUP_WAIT_SECONDS)

    def infer(self, items):
        hold_device(DEVICE_CALL_SECONDS + DEVICE_ITEM_SECONDS * len(items))
        return [
            {"id": item["id"], "checksum": item["checksum"], "cents": item["product"]["cents"]}
            for item in items
        ]


class Arrays(Workload):
    def preprocess(self, record):
        import numpy as np

        return {**record, "pixels": np.full(ARRAY_SHAPE, record["quantity"], np.float32)}

    def infer(self, items):
        import numpy as np

        return self.average(items, np.stack([item["pixels"] for item in items]))

    def average(self, items, stacked):
        means = stacked.mean(axis=(1, 2, 3)).tolist()
        return [
            {"id": item["id"], "mean": mean, "cents": item["product"]["cents"]}
            for item, mean in zip(items, means, strict=True)
        ]


class Embed(Workload):
    """The peers' embedding; the product uses its built-in job.

    It calls transformers directly, which starts sooner than sentence-transformers.
    """

    def __init__(self, model_batch=32, threads=None):
        self.model_batch = model_batch
        self.threads = threads

    def preprocess_batch(self, records):
        encodings = _tokenizer().encode_batch_fast([record["text"] for record in records])
        return [
            {**record, "tokens": encoding.ids}
            for record, encoding in zip(records, encodings, strict=True)
        ]

    def infer(self, items):
        """Sorts by length to save padding, so the results come in another order than the items."""
        with _loading_model:
            model = _model(self.threads)
        items = sorted(items, key=lambda item: -len(item["tokens"]))
        results = []
        for start in range(0, len(items), self.model_batch):
            batch = items[start : start + self.model_batch]
            vectors = _embed(model, [item.pop("tokens") for item in batch])
            results += [
                {**item, "embedding": vector} for item, vector in zip(batch, vectors, strict=True)
            ]
        return results


_loading_model = threading.Lock()


@cache
def _tokenizer():
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_pretrained(MODEL)
    tokenizer.no_padding()
    tokenizer.enable_truncation(MODEL_MAX_TOKENS)
    return tokenizer


@cache
def _model(threads):
    import torch
    from transformers import BertModel

    if threads:
        torch.set_num_threads(threads)
    return BertModel.from_pretrained(MODEL, add_pooling_layer=False).eval()


def _embed(model, token_lists):
    import torch
    from bson.binary import Binary, BinaryVectorDtype

    lengths = torch.tensor([len(tokens) for tokens in token_lists])
    width = int(lengths.max())
    padded = torch.tensor([tokens + [0] * (width - len(tokens)) for tokens in token_lists])
    mask = torch.arange(width) < lengths[:, None]
    with torch.inference_mode():
        states = model(input_ids=padded, attention_mask=mask.long()).last_hidden_state
        # Normalising makes the sum equal to the mean.
        vectors = torch.nn.functional.normalize((states * mask[..., None]).sum(dim=1))
    return [Binary.from_vector(vector, BinaryVectorDtype.FLOAT32) for vector in vectors.numpy()]


WORKLOADS = {"light": Light, "balanced": Balanced, "arrays": Arrays, "embed": Embed}
