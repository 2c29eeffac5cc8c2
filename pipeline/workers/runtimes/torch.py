"""PyTorch: inference mode, a CUDA stream per lane, and pinned copies."""

import contextlib
import threading
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch

from pipeline.host import threads
from pipeline.workers.runtimes import faults
from pipeline.workers.runtimes.base import Fetch, Runtime, replace_leaves

cuda: Any = torch.cuda


class _Pending:
    """Stands in for a tensor in the results, until its copy on the host takes its place."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value


def _stacked(group: list[_Pending], may_share: bool) -> torch.Tensor:
    """The group as one tensor. With `may_share`, a group of one is not copied."""
    if may_share and len(group) == 1 and group[0].value.is_contiguous():
        return torch.unsqueeze(group[0].value, 0)
    return torch.stack([each.value for each in group])


class TorchRuntime(Runtime):
    def __init__(
        self, on_gpu: bool, memory_fraction: float, as_arrays: bool, gpu_number: int = 0
    ) -> None:
        super().__init__(on_gpu, memory_fraction)
        self._gpu = f"cuda:{gpu_number}"
        self._of_thread = threading.local()
        self._as_arrays = as_arrays
        self._model_bytes = 0
        self._last_turn: Any = None

    def unusable(self) -> str | None:
        if torch.version.cuda is None:
            return f"torch {torch.__version__} is a build without CUDA. Install one with CUDA"
        try:
            self.probe()
        except Exception as error:
            if not faults.is_out_of_memory(error):
                return f"torch {torch.__version__} cannot start CUDA: {error}"
        return None

    def probe(self) -> None:
        torch.ones(1, device=self._gpu).add_(1).item()
        cuda.synchronize(self._gpu)

    def before_load(self) -> None:
        if self.on_gpu:
            # cuDNN's attention plans anew for each shape in each thread, and our shapes vary.
            torch.backends.cuda.enable_cudnn_sdp(False)
            if self.memory_fraction < 1:
                cuda.set_per_process_memory_fraction(self.memory_fraction)

    def after_load(self) -> None:
        super().after_load()
        if self.on_gpu:
            cuda.synchronize(self._gpu)  # The lanes' streams do not wait for the weights' copies.
            self._model_bytes = cuda.memory_allocated()

    def use_threads(self, count: int) -> None:
        super().use_threads(count)
        torch.set_num_threads(threads.users_count(threads.TORCH) or count)

    @contextlib.contextmanager
    def lane(self) -> Iterator[None]:
        if self.on_gpu and not hasattr(self._of_thread, "stream"):
            # A thread keeps its stream, as torch reuses cached memory only on the same stream.
            self._of_thread.stream = cuda.Stream(self._gpu)
        stream = cuda.stream(self._of_thread.stream) if self.on_gpu else contextlib.nullcontext()
        with super().lane(), stream:
            yield

    def before_infer(self, in_turn: bool) -> None:
        if self.on_gpu and in_turn and self._last_turn is not None:
            cuda.current_stream().wait_event(self._last_turn)

    def collect(self, results: list[Any], reused: bool) -> Fetch:
        groups: dict[tuple[Any, ...], list[_Pending]] = defaultdict(list)

        def set_aside(tensor: torch.Tensor) -> _Pending:
            pending = _Pending(tensor)
            groups[tensor.device, tensor.dtype, tensor.shape].append(pending)
            return pending

        kept = super().collect(results, reused)()
        marked: list[Any] = replace_leaves(kept, torch.Tensor, set_aside)
        # One copy for all the tensors of a shape, not one for each record.
        may_share = self._as_arrays and not reused
        copies = [self._to_host(_stacked(group, may_share)) for group in groups.values()]
        copied = self._record_event()

        def fetch() -> list[Any]:
            if copied is not None:
                copied.synchronize()
            for group, copy in zip(groups.values(), copies, strict=True):
                rows = copy.numpy() if self._as_arrays else copy
                for pending, row in zip(group, rows, strict=True):
                    pending.value = row
            if not groups:
                return marked
            fetched: list[Any] = replace_leaves(marked, _Pending, lambda each: each.value)
            return fetched

        return fetch

    def settle(self) -> None:
        if (event := self._record_event()) is not None:
            event.synchronize()

    def start_measuring(self) -> None:
        if self.on_gpu:
            cuda.reset_peak_memory_stats()

    def peak_bytes(self) -> int:
        if not self.on_gpu:
            return 0
        # What stays allocated after a call, such as a workspace, counts as part of the model.
        self._model_bytes = cuda.memory_allocated()
        return int(cuda.max_memory_allocated() - self._model_bytes)

    def held_bytes(self) -> tuple[int, int]:
        return (self._model_bytes, cuda.memory_reserved()) if self.on_gpu else (0, 0)

    def release_cache(self) -> None:
        if self.on_gpu:
            cuda.empty_cache()

    def _copy(self, array: Any) -> Any:
        return array if isinstance(array, torch.Tensor) else array.copy()  # `collect` copies those.

    def _to_host(self, tensor: torch.Tensor) -> torch.Tensor:
        tensor = tensor.detach()
        if self._as_arrays and tensor.dtype is torch.bfloat16:
            tensor = tensor.float()
        if not tensor.is_cuda:
            return tensor
        pinned = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
        return pinned.copy_(tensor, non_blocking=True)

    def _record_event(self) -> Any:
        if not self.on_gpu:
            return None
        event = cuda.Event(blocking=True)  # Waiting then sleeps, and leaves the core to others.
        event.record()
        self._last_turn = event
        return event
