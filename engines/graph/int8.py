"""Quantizes a network's convolutions to INT8 for the CPU.

A model file keeps its floating-point weights. Calibration adds only the range of each activation on real images. From
those ranges, this module inserts a FakeQuantize node on every tensor that feeds a convolution or a sum. Tensors that
are concatenated or split share one range, so that they need no requantization.
"""

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, helper, numpy_helper

from crowncount.engines.graph import canonical, editing, folding, precision
from crowncount.engines.graph.calibration import Calibration
from crowncount.errors import EngineError

_DATA_MOVEMENT_OPS = ("Concat", "Split", "Slice", "MaxPool", "Resize")  # these only copy input values
_OPENVINO = "org.openvinotoolkit"


def find_quantized_tensors(graph: GraphProto) -> list[set[str]]:
    """Return the tensors of a folded graph to quantize, in groups that share a range."""
    producers, pixels = editing.get_producers(graph), editing.find_input_dependent_tensors(graph)

    def find_sources(name: str) -> set[str]:
        node = producers[name]
        if node.op_type not in _DATA_MOVEMENT_OPS:
            return {name}
        return {source for input_name in node.input if input_name in pixels for source in find_sources(input_name)}

    source_sets = [find_sources(conv.input[0]) for conv in _find_int8_convolutions(graph)]
    quantized = set().union(*source_sets)
    for node in reversed(graph.node):
        if node.op_type == "Add" and node.output[0] in quantized and pixels.issuperset(node.input):
            source_sets += map(find_sources, node.input)
            quantized.update(*source_sets[-2:])
    groups: list[set[str]] = []
    for group in source_sets:
        joined = group.union(*(other for other in groups if other & group))
        groups = [*(other for other in groups if not other & group), joined]
    return groups


def quantize_model(canonical_model: ModelProto, calibration: Calibration) -> ModelProto:
    """Return the folded graph with FakeQuantize nodes, which only OpenVINO supports."""
    model, ranges = folding.fold_graph(canonical_model), {**calibration.ranges, folding.PIXELS: (0, 255)}
    graph, stored = model.graph, editing.get_constants(model.graph)
    quantizers: dict[str, NodeProto] = {}

    def add_quantizer(name: str, low: np.ndarray, high: np.ndarray, levels: int) -> None:
        limits = [
            editing.add_initializer(graph, f"{name}/low", low),
            editing.add_initializer(graph, f"{name}/high", high),
        ]
        inputs = [name, *limits, *limits]
        quantizers[name] = helper.make_node("FakeQuantize", inputs, [f"{name}/int8"], domain=_OPENVINO, levels=levels)

    for group in find_quantized_tensors(graph):
        if not group <= ranges.keys():
            raise EngineError("The model's calibration does not fit its graph.")
        low, high = _align_zero_point(min(ranges[name][0] for name in group), max(ranges[name][1] for name in group))
        for name in sorted(group):
            add_quantizer(name, np.array(low, np.float32), np.array(high, np.float32), 256)
    for conv in _find_int8_convolutions(graph):
        max_abs = np.abs(numpy_helper.to_array(stored[conv.input[1]])).max(axis=(1, 2, 3), keepdims=True).clip(1e-12)
        add_quantizer(conv.input[1], -max_abs, max_abs, 255)

    scoring = canonical.find_class_outputs(graph)
    for node in graph.node:
        if node.output[0] in scoring and node.input[2:] and node.input[2] in stored:
            bias = numpy_helper.to_array(stored[node.input[2]]) + calibration.score_shift
            node.input[2] = editing.add_initializer(graph, f"{node.output[0]}/bias", bias)
        node.input[:] = [quantizers[name].output[0] if name in quantizers else name for name in node.input]
    editing.set_nodes(graph, [*graph.node, *quantizers.values()])
    editing.sort_nodes(graph)
    model.opset_import.append(helper.make_opsetid(_OPENVINO, 1))
    return model


def _find_int8_convolutions(graph: GraphProto) -> list[NodeProto]:
    """Return the convolutions to run in INT8.

    Three kinds are excluded, which are cheap and sensitive to quantization: the final class convolutions, the one that
    sums a box's bins, and those whose input is globally pooled.
    """
    pixels = editing.find_input_dependent_tensors(graph)
    pooled: set[str] = set()
    for node in graph.node:
        inputs = pixels.intersection(node.input)
        if node.op_type.startswith(("Reduce", "Global")) or (inputs and inputs <= pooled):
            pooled.update(node.output)
    eligible = precision.find_network_tensors(graph) - canonical.find_class_outputs(graph) - pooled
    kernels = {name for name, tensor in editing.get_constants(graph).items() if len(tensor.dims) == 4}
    kernels.discard(folding.BINS_KERNEL)
    return [
        node
        for node in graph.node
        if node.op_type == "Conv" and node.output[0] in eligible and node.input[1] in kernels
    ]


def _align_zero_point(low: float, high: float) -> tuple[float, float]:
    """Extend a range so that zero is exactly one of its 256 levels, since convolutions pad with zeros."""
    low, high = min(low, 0), max(high, 1e-6)
    zero_point = min(int(np.ceil(255 * low / (low - high))), 254)
    step = high / (255 - zero_point)
    return -zero_point * step, high
