"""Checks what a run stored, against values worked out without the workloads' own functions."""

import os
import sys
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
from bson.binary import VECTOR_SUBTYPE, Binary, BinaryVectorDtype

from benchmarks.measure import RunFailed, measure
from benchmarks.records import RECORD_COUNTS, make_records, product, write_lines
from benchmarks.workloads import BUSY_STEPS_VARIABLE

TOLERANCE = 1e-4
REFERENCE_STRIDE = 10  # every tenth vector is recomputed; the rest must have unit length


def verify(collection, workload, count):
    stored = collection.count_documents({})
    if stored != count:
        raise RunFailed(f"{stored} documents were stored, not {count}")
    documents = collection.find({}, {"_pipeline": False}).sort("_id")
    for record, document in zip(make_records(workload, count), documents, strict=True):
        if workload == "embed":
            _check_vector(record["id"], document.pop("embedding", None))
        if workload == "arrays" and "mean" in document:
            document["mean"] = round(document["mean"], 2)
        expected = {"_id": record["id"], "id": record["id"], **_expected(workload, record)}
        if document != expected:
            raise RunFailed(f"stored {document}, not {expected}")


def _expected(workload, record):
    found = product(record["product_id"])
    quantity, text = record["quantity"], record["text"]
    if workload == "light":
        return {"text": text, "characters": len(text), "cents": quantity * found["cents"]}
    if workload == "balanced":
        steps = int(os.environ[BUSY_STEPS_VARIABLE])
        return {"checksum": quantity * steps * (steps - 1) // 2, "cents": found["cents"]}
    if workload == "arrays":
        return {"mean": quantity, "cents": found["cents"]}
    return {**record, "product": found}


def _check_vector(number, stored):
    if not isinstance(stored, Binary) or stored.subtype != VECTOR_SUBTYPE:
        raise RunFailed(f"record {number} has no BSON vector")
    decoded = stored.as_vector()
    vector, references = np.array(decoded.data), _reference_vectors()
    if decoded.dtype != BinaryVectorDtype.FLOAT32 or vector.shape != references[0].shape:
        raise RunFailed(f"record {number} has {len(vector)} values of {decoded.dtype}")
    if number % REFERENCE_STRIDE:
        error = abs(np.linalg.norm(vector) - 1)
    else:
        error = np.abs(vector - references[number // REFERENCE_STRIDE]).max()
    if not error <= TOLERANCE:
        raise RunFailed(f"the vector of record {number} is off by {error:.2g}")


@cache
def _reference_vectors():
    # In another process: torch's pages in this one would lower the contenders' PSS.
    with tempfile.TemporaryDirectory() as folder:
        texts, vectors = Path(folder, "texts.jsonl"), Path(folder, "vectors.npy")
        write_lines(texts, list(make_records("embed", RECORD_COUNTS["embed"]))[::REFERENCE_STRIDE])
        measure([sys.executable, "-m", "benchmarks.peers.sentence_encode", texts, "text", vectors])
        return np.load(vectors)
