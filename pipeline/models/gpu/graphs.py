"""Replays an encoder as CUDA graphs. A small model's kernels take longer to launch than to run."""

import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pipeline.models.card import Array
from pipeline.models.gpu.encoder import Encoder
from pipeline.models.gpu.packing import PackedLayout, PackedShape, pieces
from pipeline.models.wordpiece import TOKEN_BYTES

cuda: Any = torch.cuda

# The largest should fill a big card. The smallest answers a single text, and ends a batch.
ROWS = (512, 2048, 4096, 8192, 16384)
_WIDTHS = (16, 32, 64, 128, 256, 512)


class _Graph(NamedTuple):
    recording: Any
    numbers: Tensor  # Its input.
    rows: Tensor  # Its output.


class Graphs:
    """An encoder's graphs, which are all recorded at load, while no other thread uses CUDA.

    The graphs share their memory, so replays take turns: on the host by a lock, and on the device
    by an event. Nothing waits for the device. The copies to and from it run on each caller's
    stream, and overlap the replays.
    """

    @torch.inference_mode()
    def __init__(self, encoder: Encoder, most_tokens: int) -> None:
        self._encoder = encoder
        widths = sorted({min(width, most_tokens, encoder.most_tokens) for width in _WIDTHS})
        self._shapes = {width: [_shape(rows, width) for rows in ROWS] for width in widths}
        self._turn = threading.Lock()
        stream, pool = cuda.Stream(), cuda.graph_pool_handle()
        cuda.synchronize()  # Another stream would not wait for the weights.
        shapes = [shape for each in self._shapes.values() for shape in each]
        with cuda.stream(stream):
            # The largest first, so that the others fit in the memory that it leaves.
            self._graphs = {
                shape: self._record(shape, stream, pool) for shape in sorted(shapes, reverse=True)
            }
        self._last_replay = stream.record_event()

    @torch.inference_mode()
    def __call__(self, tokens: list[bytes]) -> Tensor:
        # No graph is wide enough for a long text, whose kernels run for long enough without one.
        if max(map(len, tokens)) > TOKEN_BYTES * max(self._shapes):
            return self._encoder(tokens)
        cut = pieces(tokens, self._shape_for, self._encoder.device)
        sample = self._graphs[cut[0].shape].rows
        result = sample.new_empty(len(tokens), sample.shape[1])
        stream = cuda.current_stream()
        with self._turn:
            stream.wait_event(self._last_replay)
            try:
                for piece in cut:
                    graph = self._graphs[piece.shape]
                    graph.numbers.copy_(piece.numbers)
                    graph.recording.replay()
                    result.index_copy_(0, piece.places, graph.rows[: len(piece.lengths)])
            finally:  # Even if memory ran out half way, the earlier replays are still running.
                self._last_replay = stream.record_event()
        return result

    def trials(self, probes: list[bytes]) -> Iterator[list[bytes]]:
        """A batch for each graph, of unequal texts cut from the probes."""
        longest = max(self._shapes)
        source = b"".join(probes) * longest
        for rows, _, width in self._graphs:
            lengths = [max(1, width - number % 2) for number in range(rows // width)]
            yield [
                source[TOKEN_BYTES * at : TOKEN_BYTES * (at + length)]
                for at, length in enumerate(lengths)
            ]

    def _record(self, shape: PackedShape, stream: Any, pool: Any) -> _Graph:
        numbers = torch.zeros(shape.size, dtype=torch.int32, device=self._encoder.device)
        # Run it once first, as the libraries' own initialisation cannot be recorded.
        self._encoder.run(PackedLayout(shape, numbers))
        recording = cuda.CUDAGraph()
        with cuda.graph(recording, pool=pool, stream=stream):
            rows = self._encoder.run(PackedLayout(shape, numbers))
        return _Graph(recording, numbers, rows)

    def _shape_for(self, lengths: Array) -> PackedShape:
        """The largest shape that these texts would nearly fill, or else the smallest."""
        shapes = next(each for width, each in self._shapes.items() if width >= lengths[0])
        for shape in reversed(shapes):
            crowded = shape.width <= _WIDTHS[0] and len(lengths) >= shape.slots
            if crowded or lengths[: shape.slots].sum() >= 0.85 * shape.rows:
                return shape
        return shapes[0]


def _shape(rows: int, width: int) -> PackedShape:
    """Texts of up to half the width belong in a narrower shape, unless this is the narrowest."""
    return PackedShape(rows, (2 if width > _WIDTHS[0] else 3) * rows // width, width)
