"""TensorFlow. Memory growth, the device and thread limits come from the consumer's environment,
which is set before the job can start the runtime. It has one compute stream per GPU, so lanes
overlap only host work and copies."""

from typing import Any

import tensorflow as tf

from pipeline.workers.runtimes.base import Fetch, Runtime, replace_leaves

_GPU = "GPU:0"


class TensorFlowRuntime(Runtime):
    _model_bytes = 0
    _held_bytes = 0

    def unusable(self) -> str | None:
        if tf.config.list_physical_devices("GPU"):
            return None
        return (
            f"TensorFlow {tf.__version__} finds no GPU, usually for want of CUDA's libraries. "
            'Install "tensorflow[and-cuda]"'
        )

    def after_load(self) -> None:
        super().after_load()
        self.start_measuring()

    def collect(self, results: list[Any], reused: bool) -> Fetch:
        kept = super().collect(results, reused)()
        return lambda: replace_leaves(kept, tf.Tensor, lambda tensor: tensor.numpy())

    def probe(self) -> None:
        with tf.device(_GPU):
            (tf.ones(1) + 1).numpy()

    def start_measuring(self) -> None:
        if self.on_gpu:
            self._model_bytes = self._memory()["current"]
            tf.config.experimental.reset_memory_stats(_GPU)

    def peak_bytes(self) -> int:
        if not self.on_gpu:
            return 0
        memory = self._memory()
        self._model_bytes = memory["current"]  # The first call may have built the model.
        return memory["peak"] - self._model_bytes

    def held_bytes(self) -> tuple[int, int]:
        if self.on_gpu:
            self._memory()
        return self._model_bytes, self._held_bytes

    def _memory(self) -> dict[str, int]:
        found: dict[str, int] = tf.config.experimental.get_memory_info(_GPU)
        self._held_bytes = max(self._held_bytes, found["peak"])  # It never gives any back.
        return found
