"""Functions to traverse and edit ONNX graphs, whose nodes must be in topological order."""

from collections.abc import Iterable, Iterator

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper


def get_producers(graph: GraphProto) -> dict[str, NodeProto]:
    return {name: node for node in graph.node for name in node.output}


def get_constants(graph: GraphProto) -> dict[str, TensorProto]:
    """Return the initializers and the values of Constant nodes, by tensor name."""
    constants = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            constants[node.output[0]] = node.attribute[0].t
    return constants


def get_shapes(graph: GraphProto) -> dict[str, list[int]]:
    """Return the shapes that shape inference has recorded, by tensor name. An unknown dimension is 0."""
    shapes = {info.name: [dim.dim_value for dim in info.type.tensor_type.shape.dim] for info in graph.value_info}
    return {name: shape for name, shape in shapes.items() if shape}


def get_attribute(node: NodeProto, name: str) -> object:
    return next((helper.get_attribute_value(attribute) for attribute in node.attribute if attribute.name == name), None)


def get_conv_weights(graph: GraphProto, node: NodeProto, kernel_size: int) -> list[np.ndarray]:
    """Return the kernel and bias of a square, stride-1, same-padded Conv, or an empty list for any other node."""
    expected_attributes = {
        "dilations": [1, 1],
        "group": 1,
        "kernel_shape": [kernel_size] * 2,
        "pads": [kernel_size // 2] * 4,
        "strides": [1, 1],
    }
    if node.op_type != "Conv" or any(get_attribute(node, name) != value for name, value in expected_attributes.items()):
        return []
    stored = get_constants(graph)
    weights = [numpy_helper.to_array(stored[name]) for name in node.input[1:] if name in stored]
    return weights if len(weights) == 2 else []


def add_initializer(graph: GraphProto, name: str, value: np.ndarray) -> str:
    """Add an initializer to the graph, and return its name."""
    graph.initializer.append(numpy_helper.from_array(value, name))
    return name


def iter_stored_tensors(graph: GraphProto) -> Iterator[TensorProto]:
    yield from graph.initializer
    for node in graph.node:
        yield from (attribute.t for attribute in node.attribute if attribute.HasField("t"))


def find_upstream_tensors(graph: GraphProto, tensors: Iterable[str]) -> set[str]:
    """Return `tensors` and every tensor that they depend on."""
    needed = set(tensors)
    for node in reversed(graph.node):
        if needed.intersection(node.output):
            needed.update(node.input)
            needed.discard("")  # an omitted optional input
    return needed


def find_input_dependent_tensors(graph: GraphProto) -> set[str]:
    """Return the tensors that depend on the input's values, not only on its shape."""
    reached = {graph.input[0].name}
    for node in graph.node:
        if node.op_type != "Shape" and reached.intersection(node.input):
            reached.update(node.output)
    return reached


def set_nodes(graph: GraphProto, nodes: Iterable[NodeProto]) -> None:
    copies = GraphProto(node=nodes)
    del graph.node[:]
    graph.node.extend(copies.node)


def sort_nodes(graph: GraphProto) -> None:
    """Sort the nodes topologically. FP16 exports append their Cast nodes out of order."""
    pending = list(graph.node)
    missing = set(get_producers(graph)) - {""}
    ordered = []
    while pending:
        blocked = []
        for node in pending:
            if missing.intersection(node.input):
                blocked.append(node)
            else:
                ordered.append(node)
                missing.difference_update(node.output)
        if len(blocked) == len(pending):
            raise ValueError("the graph has a cycle")
        pending = blocked
    set_nodes(graph, ordered)


def prune_graph(graph: GraphProto) -> None:
    """Remove the nodes and initializers that no output depends on."""
    needed = find_upstream_tensors(graph, (output.name for output in graph.output))
    set_nodes(graph, (node for node in graph.node if needed.intersection(node.output)))
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name not in needed:
            del graph.initializer[index]
