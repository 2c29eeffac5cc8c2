import os
import time
from pathlib import Path

import fake_cuda  # noqa: F401
import torch

from benchmarks import workloads
from pipeline.jobs.embed import Embed
from pipeline.models.loading import FiniteNetwork
from pipeline.models.outputs import Execution

WIDTH = 384


class Instant(Embed):
    """`embed` with a network that takes no time, so that all that is left is the host's work."""

    collection = workloads.RESULTS
    key = "id"

    def load_model(self, device):
        vectors = torch.rand(2**16, WIDTH).numpy()
        self.__built_in__.network = FiniteNetwork(
            Execution("float32", lambda tokens: vectors[: len(tokens)])
        )
        Path(os.environ["FAKE_GPUS"]).with_name("loading").write_text(str(time.process_time()))
