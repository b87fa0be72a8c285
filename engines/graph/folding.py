"""Two equivalent rewrites that avoid layout conversions of large tensors on a CPU.

OpenVINO's convolutions use a channels-last layout, and its other operators channels-first. Converting between them
takes a quarter of an INT8 network's time, so input scaling and box decoding are expressed as convolutions.
"""

import copy

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from crowncount.engines.graph import canonical, editing, precision

PIXELS = "crowncount/pixels"  # the input as the first convolution reads it: channels first, from 0 to 255
BINS_KERNEL = "crowncount/bins/kernel"  # of the convolution that sums the bins, which needs floating point


def fold_graph(canonical_model: ModelProto) -> ModelProto:
    model = copy.deepcopy(canonical_model)
    for rewrite in (_fold_scaling, _fold_bins):
        rewrite(model.graph)
        editing.sort_nodes(model.graph)
    editing.prune_graph(model.graph)
    return model


def _fold_scaling(graph: GraphProto) -> None:
    """Fold the division of the input by 255 into the first convolution's weights."""
    images = next(node.output[0] for node in graph.node if canonical.SCALED in node.input)
    stored = editing.get_constants(graph)
    for node in graph.node:
        if node.op_type == "Conv" and node.input[0] == images and node.input[1] in stored:
            kernel = numpy_helper.to_array(stored[node.input[1]]) / 255
            node.input[:2] = PIXELS, editing.add_initializer(graph, f"{node.output[0]}/kernel", kernel)
    graph.node.append(helper.make_node("Transpose", [canonical.INPUT], [f"{PIXELS}/bytes"], perm=[0, 3, 1, 2]))
    graph.node.append(helper.make_node("Cast", [f"{PIXELS}/bytes"], [PIXELS], to=TensorProto.FLOAT))


def _fold_bins(graph: GraphProto) -> None:
    """Compute each box side's distance, the expectation of a softmax over bins, as a ratio of two convolutions."""
    stored = editing.get_constants(graph)
    heads, network = precision.find_head_outputs(graph)[::-1], precision.find_network_tensors(graph)
    means = [node for node in graph.node if node.op_type == "Conv" and node.output[0] not in network]
    readers = [node for node in graph.node if len(means) == 1 and means[0].output[0] in node.input]
    if [node.op_type for node in readers] != ["Reshape"] or means[0].input[1] not in stored:
        return
    steps = numpy_helper.to_array(stored[means[0].input[1]]).ravel()
    sums = np.vstack([np.kron(np.eye(4), steps), np.kron(np.eye(4), np.ones_like(steps))])
    kernel = editing.add_initializer(graph, BINS_KERNEL, sums.astype(np.float32)[:, :, None, None])
    low, high = (
        editing.add_initializer(graph, f"crowncount/bins/{limit}", np.array(limit, np.float32)) for limit in (-80, 80)
    )
    shape = editing.add_initializer(graph, "crowncount/bins/shape", np.array([0, 8, -1]))

    nodes: list[NodeProto] = []
    scoring = canonical.find_class_outputs(graph)
    for head in [head for head in heads if head not in scoring]:
        nodes += [
            helper.make_node("Clip", [head, low, high], [f"{head}/clipped"]),
            helper.make_node("Exp", [f"{head}/clipped"], [f"{head}/odds"]),
            helper.make_node("Conv", [f"{head}/odds", kernel], [f"{head}/sums"]),
            helper.make_node("Reshape", [f"{head}/sums", shape], [f"{head}/flat"]),
        ]
    halves = ["crowncount/bins/weighted", "crowncount/bins/total"]
    nodes.append(helper.make_node("Concat", [node.output[0] for node in nodes[3::4]], ["crowncount/bins"], axis=2))
    for half, first in zip(halves, (0, 4), strict=True):
        rows = editing.add_initializer(graph, f"{half}/rows", np.arange(first, first + 4))
        nodes.append(helper.make_node("Gather", ["crowncount/bins", rows], [half], axis=1))
    readers[0].CopyFrom(helper.make_node("Div", halves, readers[0].output))
    graph.node.extend(nodes)
