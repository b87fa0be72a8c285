"""Makes a graph's input size dynamic, so that a large image can run in a few wide tiles.

Neighbouring tiles overlap, so 640 px tiles process each pixel twice, and 1,500 px tiles only 1.3 times. A network with
only local operators gives the same detection for a crown in a tile of any size. One with attention or global pooling
may not, so it keeps its own input size unless calibration has validated it in wide tiles.

A fixed-size export also stores each anchor's position and stride as constants, and the anchor count in its shapes.
These are checked against the standard anchor grid, and replaced by nodes that compute them from the input size.
"""

import copy
from typing import Any

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, NodeProto, helper, numpy_helper

from crowncount.engines.graph import editing, precision

STRIDE = 32  # the output is shift-equivariant only for multiples of the coarsest stride
MAX_TILE_PX = 1664  # larger tiles save little more, and delay small requests for longer

_WINDOWED = {"Conv", "ConvTranspose", "MaxPool", "AveragePool", "BatchNormalization", "Cast", "Identity"}
_ARITHMETIC = {"Add", "Sub", "Mul", "Div", "Clip", "PRelu"}
_ACTIVATIONS = {"Relu", "LeakyRelu", "Sigmoid", "HardSigmoid", "HardSwish", "Tanh", "Softplus", "Mish", "Erf", "Gelu"}


def can_widen(graph: GraphProto, width: int, height: int, is_validated: bool) -> bool:
    """Return whether an export may run in wide tiles. `is_validated` means that calibration has tested that."""
    if width % STRIDE or height % STRIDE or max(width, height) >= MAX_TILE_PX:
        return False
    try:
        editing.sort_nodes(graph)
        sides = graph.input[0].type.tensor_type.shape.dim[2:]
        is_resizable = _find_stored_anchors(graph, width, height) or not any(side.dim_value for side in sides)
        return bool(is_resizable) and (is_validated or _is_local(graph))
    except LookupError, ValueError, TypeError:  # not a detector: canonicalize_model reports the cause
        return False


def make_size_dynamic(canonical_model: ModelProto, width: int, height: int) -> ModelProto:
    """Return a graph that accepts any multiple of STRIDE up to MAX_TILE_PX as its input size."""
    model = copy.deepcopy(canonical_model)
    graph = model.graph
    if anchors := _find_stored_anchors(graph, width, height):
        _compute_anchors(graph, anchors, width, height)
    _replace_global_max(graph)
    sides = graph.input[0].type.tensor_type.shape.dim
    sides[1].dim_param, sides[2].dim_param = "height", "width"
    graph.output[0].type.tensor_type.shape.dim[2].dim_param = "anchors"
    del graph.value_info[:]
    return onnx.shape_inference.infer_shapes(model)


def _replace_global_max(graph: GraphProto) -> None:
    """Replace each global maximum, which grows with area, with the mean of the maxima of model-sized windows."""
    shapes = editing.get_shapes(graph)
    nodes = []
    for node in graph.node:
        axes = [list(attribute.ints) for attribute in node.attribute if attribute.name == "axes"]
        window = shapes.get(node.input[0], [])[2:] if node.op_type == "ReduceMax" and axes == [[2, 3]] else []
        if window and all(window):
            peaks = f"{node.output[0]}/peaks"
            pooling: dict[str, Any] = {"kernel_shape": window, "strides": window, "auto_pad": "SAME_UPPER"}
            nodes.append(helper.make_node("MaxPool", node.input, [peaks], peaks, **pooling))
            node.op_type, node.input[0] = "ReduceMean", peaks
        nodes.append(node)
    editing.set_nodes(graph, nodes)


def _is_local(graph: GraphProto) -> bool:
    network, stored = precision.find_network_tensors(graph), editing.get_constants(graph)

    def is_local_node(node: NodeProto) -> bool:
        if node.op_type in ("Concat", "Split"):
            return any(attribute.name == "axis" and attribute.i == 1 for attribute in node.attribute)
        if node.op_type == "Slice":
            return numpy_helper.to_array(stored[node.input[3]]).tolist() == [1]
        if node.op_type == "Resize":
            return not any(node.input[3:])  # by a factor, and not to a size
        if node.op_type in _ARITHMETIC:  # unless a constant input varies by position
            return all(set(stored[name].dims[-2:]) <= {1} for name in node.input if name in stored)
        return node.op_type in _WINDOWED or node.op_type in _ACTIVATIONS

    return bool(network) and all(is_local_node(node) for node in graph.node if network.intersection(node.output))


def _make_anchor_grid(stride: int, width: int, height: int) -> np.ndarray:
    """Return the x, y and stride of each cell of one scale, with shape [3, rows, columns]."""
    rows, columns = np.mgrid[: height // stride, : width // stride] + 0.5
    return np.stack([columns, rows, np.full_like(rows, stride)]).astype(np.float32)


def _find_stored_anchors(graph: GraphProto, width: int, height: int) -> tuple[list[int], dict[str, range]] | None:
    """Return the scales' strides, and the rows of the anchor grid that each constant anchor tensor holds.

    Return None if the graph stores no anchors. Raises ValueError if they are not the standard grid.
    """
    stored = editing.get_constants(graph)
    for strides in ([4, 8, 16, 32], [8, 16, 32], [4, 8, 16], [8, 16], [16, 32], [8]):
        layout = np.hstack([_make_anchor_grid(stride, width, height).reshape(3, -1) for stride in strides])
        count = layout.shape[1]
        tensors = {
            name: numpy_helper.to_array(tensor) for name, tensor in stored.items() if tensor.dims[-1:] == [count]
        }
        rows = {name: range(2) if array.size == 2 * count else range(2, 3) for name, array in tensors.items()}
        if range(2) in rows.values():
            if any(not np.array_equal(tensors[name].reshape(-1, count), layout[rows[name]]) for name in tensors):
                raise ValueError("its anchors are not the standard grid")
            return strides, rows
    return None


def _compute_anchors(graph: GraphProto, anchors: tuple[list[int], dict[str, range]], width: int, height: int) -> None:
    strides, rows_by_tensor = anchors
    stored = editing.get_constants(graph)
    nodes: list[NodeProto] = []

    def add_node(operator: str, *inputs: Any, **attributes: Any) -> str:
        """Append a node. Each input is a tensor name, or a value to store as an initializer."""
        output = f"crowncount/free/{len(nodes)}"
        names = [
            value if isinstance(value, str) else editing.add_initializer(graph, f"{output}/{index}", np.asarray(value))
            for index, value in enumerate(inputs)
        ]
        nodes.append(helper.make_node(operator, names, [output], output, **attributes))
        return output

    size = add_node("Slice", add_node("Shape", graph.input[0].name), [1], [3])
    scales = []
    for stride in strides:
        cells = add_node(
            "Slice",
            _make_anchor_grid(stride, MAX_TILE_PX, MAX_TILE_PX),
            [0, 0],
            add_node("Div", size, [stride] * 2),
            [1, 2],
        )
        scales.append(add_node("Reshape", cells, [3, -1]))
    layout = add_node("Concat", *scales, axis=1)
    computed = {}
    for name, rows in rows_by_tensor.items():
        values = add_node("Slice", layout, [rows.start], [rows.stop], [0])
        computed[name] = add_node("Reshape", values, [*stored[name].dims[:-1], -1])

    counts = [(width // stride) * (height // stride) for stride in strides]
    stride_of_map = {(height // stride, width // stride): stride for stride in strides}
    for node in graph.node:
        node.input[:] = [computed.get(name, name) for name in node.input]
        if node.op_type != "Reshape" or node.input[1] not in stored:
            continue
        shape = numpy_helper.to_array(stored[node.input[1]]).tolist()
        if len(shape) == 4 and (map_stride := stride_of_map.get((shape[2], shape[3]))):  # restores a feature map
            node.input[1] = add_node("Concat", [0, shape[1]], add_node("Div", size, [map_stride] * 2), axis=0)
        elif len(shape) > 2 and shape[-1] in (*counts, sum(counts)):
            node.input[1] = editing.add_initializer(graph, f"{node.output[0]}/free", np.array([0, *shape[1:-1], -1]))
        else:
            continue
        del node.attribute[:]  # removes `allowzero`, which would make 0 a literal size
    editing.set_nodes(graph, [*nodes, *graph.node])
    editing.prune_graph(graph)
