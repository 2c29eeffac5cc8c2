"""Computes an exported model with OpenVINO."""

import contextlib
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy

from pipeline.host import threads
from pipeline.host.limits import usable_cores
from pipeline.models.card import Array
from pipeline.models.pieces import Limits, pieces_of
from pipeline.policy.budget import cpu_lanes

# It takes a name and a function that fills a folder, and gives the cache's entry of that name.
Keeping = Callable[[str, Callable[[Path], None]], Path]

_COMPILED = "model.blob"
_only_one_thread = ContextVar("only_one_thread", default=False)


class Arithmetic(NamedTuple):
    name: str
    settings: dict[str, Any]
    piece_tokens: int  # Enough to spread the cost of reading the weights, yet stay in the cache.

    @property
    def key(self) -> str:
        return "-".join([self.name, *map(str, self.settings.values())])


FLOAT32 = Arithmetic("float32", {"INFERENCE_PRECISION_HINT": "f32"}, 512)
BFLOAT16 = Arithmetic("bfloat16", {"INFERENCE_PRECISION_HINT": "bf16"}, 1024)


@cache
def import_openvino() -> Any:
    """OpenVINO reports its use through a second package, and uses a stub if that is absent."""
    hidden = sys.modules.pop("openvino_telemetry", None)
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    try:
        import openvino
    finally:
        if hidden:
            sys.modules["openvino_telemetry"] = hidden
    return openvino


@contextlib.contextmanager
def for_single_inputs() -> Iterator[None]:
    """A network that is loaded meanwhile starts sooner, as it is compiled for one thread."""
    token = _only_one_thread.set(True)
    try:
        yield
    finally:
        _only_one_thread.reset(token)


class CompiledNetwork:
    """It has a stream for each of the consumer's lanes. A lone caller gets all of them."""

    def __init__(
        self, graph: Any, arithmetic: Arithmetic, may_pad: bool, keeping: Keeping | None = None
    ) -> None:
        """`keeping` caches the compiled graph, which then loads in a third of the time."""
        cores = 1 if _only_one_thread.get() else usable_cores().value
        cores = threads.users_count(threads.OPENVINO) or cores
        self._streams = cpu_lanes(cores, thread_safe=True)
        settings = arithmetic.settings | {
            "NUM_STREAMS": self._streams,
            "INFERENCE_NUM_THREADS": cores,
            "ENABLE_HYPER_THREADING": True,
            "ENABLE_CPU_PINNING": False,  # The other stages need the cores too.
        }
        openvino = import_openvino()
        core = openvino.Core()

        def save(folder: Path) -> None:
            compiled = core.compile_model(graph, "CPU", settings)
            (folder / _COMPILED).write_bytes(compiled.export_model().getbuffer())

        if keeping:
            file = keeping(f"compiled-{arithmetic.key}-{cores}", save) / _COMPILED
            self._weights = numpy.memmap(file, mode="c")  # The model reads them in place.
            mapped = openvino.Tensor(self._weights, shared_memory=True)
            self._compiled = core.import_model(mapped, "CPU", settings)
        else:
            self._compiled = core.compile_model(graph, "CPU", settings)
        # A further piece costs about as much as 16 tokens do.
        self._limits = Limits(arithmetic.piece_tokens, 16 if may_pad else 0, 0.0, images=2)
        self._idle_requests: list[Any] = []
        self._callers = 0
        self._lock = threading.Lock()

    def __call__(self, inputs: list[Any]) -> Array:
        running: deque[tuple[Any, Array, tuple[Array, ...]]] = deque()
        places, rows = [], []

        def finish_oldest() -> None:
            request, own_places, _ = running.popleft()
            request.wait()
            places.append(own_places)
            rows.append(request.get_output_tensor().data.astype(numpy.float32))
            self._idle_requests.append(request)

        with self._lock:
            self._callers += 1
        try:
            for own_places, arrays in pieces_of(inputs, self._limits):
                while len(running) >= max(1, self._streams // self._callers):
                    finish_oldest()
                request = self._idle_request()
                request.start_async(list(arrays), share_inputs=True)
                running.append((request, own_places, arrays))
            while running:
                finish_oldest()
        finally:
            with self._lock:
                self._callers -= 1
            for request, _, _ in running:  # They are still reading their arrays.
                with contextlib.suppress(RuntimeError):
                    request.wait()
        return numpy.concatenate(rows)[numpy.concatenate(places).argsort()]

    def _idle_request(self) -> Any:
        try:
            return self._idle_requests.pop()
        except IndexError:
            return self._compiled.create_infer_request()
