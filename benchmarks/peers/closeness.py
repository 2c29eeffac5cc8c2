"""Checks the contenders that may round: by cosine."""

import numpy as np

from benchmarks.measure import RunFailed
from benchmarks.records import make_records
from benchmarks.verify import REFERENCE_STRIDE, _expected, _reference_vectors


def verify_closely(collection, workload, count, least_cosine):
    documents = collection.find({}, {"_pipeline": False}).sort("_id").to_list()
    vectors = np.array([each.pop("embedding").as_vector().data for each in documents])
    records = make_records(workload, count)
    if documents != [{"_id": each["id"], **_expected(workload, each)} for each in records]:
        raise RunFailed("the stored documents are not the records with their products")
    sample = vectors[::REFERENCE_STRIDE]
    cosine = (sample * _reference_vectors()[: len(sample)]).sum(1).min()
    if not (cosine >= least_cosine and np.allclose(np.linalg.norm(vectors, axis=1), 1, atol=1e-4)):
        raise RunFailed(f"a vector is not of unit length, or has a cosine of only {cosine:.4f}")
