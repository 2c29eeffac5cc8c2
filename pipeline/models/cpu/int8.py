"""Marks an exported model's linear layers for OpenVINO's 8-bit kernels.

Whether the scales are found at run time or fixed beforehand, a text's result does not depend on
the rest of its batch.
"""

from collections import defaultdict
from typing import Any

import numpy

from pipeline.models.card import Array
from pipeline.models.cpu.features import cpu_features
from pipeline.models.cpu.runtime import FLOAT32, Arithmetic, import_openvino

# With VNNI, the runtime scales each group of a token's inputs by itself.
_GROUP_SIZE = "DYNAMIC_QUANTIZATION_GROUP_SIZE"
IN_GROUPS = Arithmetic("int8", FLOAT32.settings | {_GROUP_SIZE: 128}, 1024)
IN_SMALL_GROUPS = Arithmetic("int8", FLOAT32.settings | {_GROUP_SIZE: 32}, 1024)
# Without it, the scales must be fixed beforehand, and only convolutions have a quick kernel.
CALIBRATED = Arithmetic("int8", FLOAT32.settings, 1024)

_MOST_WITHOUT_VNNI = 63  # AVX2 adds two products in 16 bits, which larger weights would overflow.
_HEADROOM = 1.3  # Users' texts give larger inputs than the probes do.
_SMOOTHING = 0.65  # The share of the inputs' unevenness that is moved into the weights.


def quickest() -> Arithmetic:
    return IN_GROUPS if "vnni" in cpu_features() else CALIBRATED


def round_graph(graph: Any, arithmetic: Arithmetic, probes: list[bytes]) -> None:
    layers = [node for node in graph.get_ordered_ops() if _is_linear_on_tokens(node)]
    if arithmetic is not CALIBRATED:
        for layer in layers:
            layer.input(1).replace_source_output(_as_unsigned(_weights(layer)).output(0))
    elif layers:
        _calibrate(graph, layers, probes)


def _is_linear_on_tokens(node: Any) -> bool:
    """A model's last layers see one row for each text, so they are left exact at little cost."""
    return (
        node.get_type_name() == "MatMul"
        and node.get_transpose_b()
        and len(node.input_value(0).get_partial_shape()) == 3
        and node.input_value(1).get_node().get_type_name() == "Constant"
        and len(node.input_value(1).get_partial_shape()) == 2
    )


def _weights(layer: Any) -> Array:
    return numpy.asarray(layer.input_value(1).get_node().data, numpy.float32)


def _rounded(weights: Array, most: int) -> tuple[Array, Array]:
    """The weights as whole numbers up to `most`, and the scale for each output."""
    scales = numpy.abs(weights).max(1, keepdims=True).clip(1e-12) / most
    return numpy.rint(weights / scales), scales


def _as_unsigned(weights: Array) -> Any:
    ops = import_openvino().opset13
    whole, scales = _rounded(weights, 127)
    shifted = ops.convert(ops.constant((whole + 128).astype(numpy.uint8)), numpy.float32)
    zeros = ops.convert(ops.constant(numpy.full(scales.shape, 128, numpy.uint8)), numpy.float32)
    return ops.multiply(ops.subtract(shifted, zeros), ops.constant(scales))


def _calibrate(graph: Any, layers: list[Any], probes: list[bytes]) -> None:
    ops = import_openvino().opset13
    by_input = defaultdict(list)
    for layer in layers:
        by_input[layer.input_value(0)].append(layer)
    ranges = _ranges(graph, list(by_input), probes)
    # A convolution has its channels first. Between two of them, the values stay that way.
    channels_first: dict[Any, tuple[Any, Any]] = {}
    for readers, (lows, highs) in zip(by_input.values(), ranges, strict=True):
        source = readers[0].input_value(0)
        largest_weights = numpy.max([numpy.abs(_weights(each)).max(0) for each in readers], axis=0)
        evening = numpy.maximum(-lows, highs).clip(1e-3) ** _SMOOTHING
        evening /= largest_weights.clip(1e-3) ** (1 - _SMOOTHING)
        if source in channels_first:
            inputs, texts_and_tokens = channels_first[source]
            inputs = _quantized(inputs, evening[None, :, None], lows, highs)
        else:
            texts_and_tokens = ops.gather(ops.shape_of(source), [0, 1], 0)
            inputs = _quantized(source, evening[None, None], lows, highs)
            inputs = ops.transpose(ops.reshape(inputs, [1, -1, len(evening)], False), [0, 2, 1])
        for layer in readers:
            outputs, replaced = _convolution(inputs, layer, evening)
            width = ops.constant([len(_weights(layer))], numpy.int64)
            shape = ops.concat([texts_and_tokens, width], 0)
            as_before = ops.reshape(ops.transpose(outputs, [0, 2, 1]), shape, False).output(0)
            replaced.output(0).replace(as_before)
            channels_first[as_before] = outputs, texts_and_tokens


def _ranges(graph: Any, values: list[Any], probes: list[bytes]) -> list[tuple[Array, Array]]:
    """The least and the greatest number that the probes give in each channel of each value."""
    openvino = import_openvino()
    ops = openvino.opset13
    ends = [end(value, [0, 1]) for value in values for end in (ops.reduce_min, ops.reduce_max)]
    watched = openvino.Model(ends, graph.get_parameters())
    compiled = openvino.Core().compile_model(watched, "CPU", FLOAT32.settings)
    texts = (numpy.frombuffer(each, numpy.int32)[None].astype(numpy.int64) for each in probes)
    seen = [compiled([ids, numpy.ones_like(ids)]).to_tuple() for ids in texts]
    by_end = [numpy.stack(each) for each in zip(*seen, strict=True)]
    return [(a.min(0), b.max(0)) for a, b in zip(by_end[::2], by_end[1::2], strict=True)]


def _quantized(inputs: Any, evening: Array, lows: Array, highs: Array) -> Any:
    ops = import_openvino().opset13
    low = _HEADROOM * min(0.0, (lows / evening.ravel()).min())
    step = (_HEADROOM * max(1e-6, (highs / evening.ravel()).max()) - low) / 255
    low = round(low / step) * step  # Zero must be one of the 256 levels.
    ends = [ops.constant(numpy.float32(each)) for each in (low, low + 255 * step)]
    return ops.fake_quantize(ops.multiply(inputs, ops.constant(1 / evening)), *ends, *ends, 256)


def _convolution(inputs: Any, layer: Any, evening: Array) -> tuple[Any, Any]:
    """The layer with the bias and the GELU that follow it, and the last node that this replaces."""
    ops = import_openvino().opset13
    whole, scales = _rounded(_weights(layer) * evening, _MOST_WITHOUT_VNNI)
    kernel = ops.convert(ops.constant(whole.astype(numpy.int8)[:, :, None]), numpy.float32)
    kernel = ops.multiply(kernel, ops.constant(scales[:, :, None]))
    outputs, last = ops.convolution(inputs, kernel, [1], [0], [0], [1]), layer
    if adding := _only_reader(last, "Add"):
        bias = adding.input_value(1).get_node()
        if bias.get_type_name() == "Constant" and bias.data.size == len(whole):
            outputs, last = ops.add(outputs, ops.constant(bias.data.reshape(1, -1, 1))), adding
    if gelu := _only_reader(last, "Gelu"):
        outputs, last = ops.gelu(outputs, gelu.get_attributes()["approximation_mode"]), gelu
    return outputs, last


def _only_reader(node: Any, kind: str) -> Any:
    readers = [each.get_node() for each in node.output(0).get_target_inputs()]
    return readers[0] if [each.get_type_name() for each in readers] == [kind] else None
