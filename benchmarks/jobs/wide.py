import numpy as np

from pipeline import Job


class Wide(Job):
    """Results as large as MiniLM's, from a model that takes no time."""

    key = "id"

    def infer(self, items):
        return {"vector": np.ones((len(items), 384), np.float32)}
