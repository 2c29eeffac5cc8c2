"""What a consumer needs from a framework. This base serves a job that uses none."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

from pipeline.definition.snapshots import copied, snapshot
from pipeline.host import threads
from pipeline.workers.runtimes import faults

_LEAVES = {str, int, float, bool, bytes, type(None)}

Fetch = Callable[[], list[Any]]


class Runtime:
    def __init__(self, on_gpu: bool, memory_fraction: float) -> None:
        self.on_gpu, self.memory_fraction = on_gpu, memory_fraction
        self._blas: Any = None

    def unusable(self) -> str | None:
        """Why the framework cannot use the GPU that this process sees."""
        return None

    def before_load(self) -> None:
        pass

    def after_load(self) -> None:
        if "numpy" in sys.modules:
            import threadpoolctl

            # Not in a lane: listing the libraries can deadlock with another thread's import.
            self._blas = threadpoolctl.ThreadpoolController().select(user_api="blas")

    def use_threads(self, count: int) -> None:
        """Let the calling lane's library calls use this many threads."""
        if self._blas:
            self._blas.limit(limits=threads.users_count(threads.BLAS) or count)

    @contextlib.contextmanager
    def lane(self) -> Iterator[None]:
        """Entered by each lane's thread, for its lifetime."""
        torch = sys.modules.get("torch")  # A TensorFlow job may call it too.
        with torch.inference_mode() if torch else contextlib.nullcontext():
            yield

    def before_infer(self, in_turn: bool) -> None:
        """`in_turn`: the device must finish the last call's work before it starts this one's."""

    def collect(self, results: list[Any], reused: bool) -> Fetch:
        """Start copying results to the host. The function returned waits for them.

        `reused`: the next call may reuse the buffers that these results point into.
        """
        kept = [snapshot(result, self._copy) for result in results] if reused else results
        return lambda: kept

    def _copy(self, array: Any) -> Any:
        """It may be a tensor even here, as a job may import torch only in its first call."""
        return copied(array)

    def is_ruined(self, error: BaseException) -> bool:
        """Whether the error has left the device unusable for this process."""
        if not self.on_gpu:
            return False
        try:
            self.probe()
        except NotImplementedError:
            return faults.is_sticky(error)
        except Exception as again:
            return not faults.is_out_of_memory(again)
        return False

    def probe(self) -> None:
        """Run a tiny operation on the device."""
        raise NotImplementedError

    def settle(self) -> None:
        """Wait for the lane's work on the device, so that a fault shows with its own batch."""

    def start_measuring(self) -> None:
        pass

    def peak_bytes(self) -> int:
        """The most that was in use beyond the model since `start_measuring`, or 0 if unknown."""
        return 0

    def held_bytes(self) -> tuple[int, int]:
        """Device memory that this process holds: for the model, and in all."""
        return 0, 0

    def release_cache(self) -> None:
        pass


def replace_leaves(value: Any, kind: type, replace: Callable[[Any], Any]) -> Any:
    """A copy of nested dicts, lists and tuples with each value of a kind replaced."""
    own = type(value)
    if own is dict:
        return {
            name: inner if type(inner) in _LEAVES else replace_leaves(inner, kind, replace)
            for name, inner in value.items()
        }
    if own is list or own is tuple:
        if _LEAVES.issuperset(map(type, value)):
            return own(value)
        return own([replace_leaves(inner, kind, replace) for inner in value])
    return replace(value) if isinstance(value, kind) else value
