"""The script that most people would write. It prints the seconds that `encode` took.

Arguments: INPUT.jsonl FIELD OUTPUT.npy [MODEL BATCH_SIZE...]
"""

import json
import sys
import time

import numpy as np
from sentence_transformers import SentenceTransformer

from benchmarks.workloads import MODEL

if __name__ == "__main__":
    source, field, destination, *tuning = sys.argv[1:]
    with open(source, encoding="utf-8") as lines:
        texts = [json.loads(line)[field] for line in lines]
    name, *batch_sizes = tuning or (MODEL, 32)
    model = SentenceTransformer(name)
    for batch_size in batch_sizes:
        started = time.perf_counter()
        np.save(destination, model.encode(texts, batch_size=int(batch_size)))
        print(time.perf_counter() - started)
