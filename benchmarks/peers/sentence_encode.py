"""The script that most people would write. Arguments: INPUT.jsonl FIELD OUTPUT.npy"""

import json
import sys

import numpy as np
from sentence_transformers import SentenceTransformer

from benchmarks.workloads import MODEL

if __name__ == "__main__":
    source, field, destination = sys.argv[1:]
    with open(source, encoding="utf-8") as lines:
        texts = [json.loads(line)[field] for line in lines]
    np.save(destination, SentenceTransformer(MODEL).encode(texts))
