"""Two equivalent rewrites that avoid copying large tensors between convolutions on a CPU.

In a channels-last layout, OpenVINO copies a tensor to split or concatenate its channels. For a wide tile, these copies
miss the cache.
"""

import copy
from collections.abc import Sequence

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, helper

from crowncount.engines.graph import editing

_ACTIVATION_OPS = ("Sigmoid", "Mul", "HardSwish", "Relu")


def eliminate_copies(canonical_model: ModelProto) -> ModelProto:
    model = copy.deepcopy(canonical_model)
    graph = model.graph
    channels = {name: shape[1] for name, shape in editing.get_shapes(graph).items() if len(shape) == 4}
    for rewrite in (_split_convolution, _convolve_before_upsampling):
        replaced = [rewrite(graph, node, channels) or [node] for node in graph.node]
        editing.set_nodes(graph, (node for nodes in replaced for node in nodes))
    editing.prune_graph(graph)
    return model


def _split_convolution(graph: GraphProto, split: NodeProto, channels: dict[str, int]) -> list[NodeProto]:
    """Replace Conv, activation and Split with one Conv and activation per output, each with a slice of the kernel."""
    if (
        split.op_type != "Split"
        or editing.get_attribute(split, "axis") != 1
        or not all(map(channels.get, split.output))
    ):
        return []
    producers = editing.get_producers(graph)
    chain = [producers.get(split.input[0], NodeProto())]
    while chain[0].op_type in _ACTIVATION_OPS and chain[0].input[-1] in producers:
        chain.insert(0, producers[chain[0].input[-1]])
    conv, chain_outputs = chain[0], [name for node in chain for name in node.output]
    if not (weights := editing.get_conv_weights(graph, conv, 1)) or any(
        set(node.input) - set(chain_outputs) for node in chain[1:]
    ):
        return []
    ends = np.cumsum([channels[part] for part in split.output[:-1]])
    nodes = []
    for part, *weight_slices in zip(split.output, *(np.split(array, ends) for array in weights), strict=True):
        names = {name: f"{part}/{step}" for step, name in enumerate(chain_outputs[:-1])} | {chain_outputs[-1]: part}
        weight_names = [
            editing.add_initializer(graph, f"{part}/weights/{index}", weight_slice)
            for index, weight_slice in enumerate(weight_slices)
        ]
        nodes.append(_copy_node(conv, [conv.input[0], *weight_names], names[chain_outputs[0]]))
        nodes += [_copy_node(node, [names[name] for name in node.input], names[node.output[0]]) for node in chain[1:]]
    return nodes


def _convolve_before_upsampling(graph: GraphProto, conv: NodeProto, channels: dict[str, int]) -> list[NodeProto]:
    """Replace Resize, Concat and a 1x1 Conv with a Conv on each input, followed by Resize and Add."""
    if not (weights := editing.get_conv_weights(graph, conv, 1)):
        return []
    producers = editing.get_producers(graph)
    concat = producers.get(conv.input[0], NodeProto())
    if concat.op_type != "Concat" or editing.get_attribute(concat, "axis") != 1 or len(concat.input) != 2:
        return []
    resize = producers.get(concat.input[0], NodeProto())
    by_factors = resize.op_type == "Resize" and len(resize.input) == 3  # explicit sizes would fix the channel count
    if (
        not by_factors
        or editing.get_attribute(resize, "mode") != b"nearest"
        or not (coarse := channels.get(resize.input[0]))
    ):
        return []
    (kernel, bias), out = weights, conv.output[0]
    weight_slices = {"coarse": kernel[:, :coarse], "fine": kernel[:, coarse:], "bias": bias}
    first, *second = (
        editing.add_initializer(graph, f"{out}/weights/{name}", weight_slice)
        for name, weight_slice in weight_slices.items()
    )
    return [
        _copy_node(conv, [resize.input[0], first], f"{out}/coarse"),
        _copy_node(resize, [f"{out}/coarse", *resize.input[1:]], f"{out}/enlarged"),
        _copy_node(conv, [concat.input[1], *second], f"{out}/fine"),
        helper.make_node("Add", [f"{out}/fine", f"{out}/enlarged"], [out]),
    ]


def _copy_node(node: NodeProto, inputs: Sequence[str], output: str) -> NodeProto:
    return NodeProto(op_type=node.op_type, name=output, input=inputs, output=[output], attribute=node.attribute)
