"""Converts any supported export to the canonical graph that every runtime takes.

The input `tiles` is uint8 RGB with shape [batch, height, width, 3]. The output `anchors` is float32 with shape [batch,
6, anchors], and holds the left, top, right, bottom, score and class of every anchor.

An export's own NMS or top-k is removed, and none is added, since a cap on detections would silently drop trees.
"""

from typing import Any

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from crowncount.engines.graph import editing, precision
from crowncount.engines.model import Model
from crowncount.errors import BadModel

INPUT, OUTPUT = "tiles", "anchors"
SCALED = "crowncount/scaled"  # the input from 0 to 1, with channels last
SCORE_ROW = 4


def canonicalize_model(model: Model) -> ModelProto:
    """Return the canonical graph, in FP32 and with a dynamic batch. Raises BadModel for an unsupported export."""
    proto = model.read_graph()
    try:
        _rewrite_graph(proto, model)
        proto = onnx.shape_inference.infer_shapes(proto, strict_mode=True)
        _check_classes(proto.graph, model)
        return proto
    except (ValueError, onnx.shape_inference.InferenceError) as error:
        raise BadModel(f"{model.path.name} cannot be used: {error}. Supply an Ultralytics detection export.") from error


def _rewrite_graph(proto: ModelProto, model: Model) -> None:
    graph = proto.graph
    _reject_external_data(proto)
    weights = {tensor.name for tensor in graph.initializer}
    inputs = [entry for entry in graph.input if entry.name not in weights]
    dims = [dim.dim_value for dim in inputs[0].type.tensor_type.shape.dim] if len(inputs) == 1 else []
    if len(dims) != 4 or dims[1] != 3:
        raise ValueError("it does not take one RGB image")
    if dims[2] not in (0, model.height) or dims[3] not in (0, model.width):
        raise ValueError("its input size differs from its 'imgsz' metadata")
    images = inputs[0].name

    editing.sort_nodes(graph)
    precision.upcast_to_fp32(graph)
    boxes, scores, centred = _find_predictions(graph)
    editing.set_nodes(
        graph, [*_make_preprocessing(graph, images), *graph.node, *_make_postprocessing(graph, boxes, scores, centred)]
    )
    del graph.input[:], graph.output[:], graph.value_info[:]
    graph.input.append(helper.make_tensor_value_info(INPUT, TensorProto.UINT8, ["batch", model.height, model.width, 3]))
    graph.output.append(helper.make_tensor_value_info(OUTPUT, TensorProto.FLOAT, ["batch", 6, None]))
    if dims[0]:
        editing.prune_graph(graph)
        _make_batch_dynamic(proto, dims[0])
    editing.prune_graph(graph)
    for node in graph.node:
        if any(attribute.HasField("g") for attribute in node.attribute):
            raise ValueError(f"it has control flow ({node.op_type})")
        node.name = node.output[0]  # TensorRT needs names to be unique


def _check_classes(graph: GraphProto, model: Model) -> None:
    stored, producers = editing.get_constants(graph), editing.get_producers(graph)
    kernels = [stored.get(producers[head].input[1]) for head in find_class_outputs(graph)]
    if mismatches := {kernel.dims[0] for kernel in kernels if kernel} - {len(model.classes)}:
        raise ValueError(f"it scores {max(mismatches)} classes, and its metadata names {len(model.classes)}")


def find_class_outputs(canonical_model: GraphProto) -> set[str]:
    """Return the outputs of the head's final convolutions that produce class logits."""
    return editing.find_upstream_tensors(canonical_model, ["crowncount/score"]).intersection(
        precision.find_head_outputs(canonical_model)
    )


def _reject_external_data(proto: ModelProto) -> None:
    """Reject external weights, since a runtime would open any path that they name."""
    if proto.functions or proto.graph.sparse_initializer:
        raise ValueError("it has local functions or sparse weights")
    if any(tensor.data_location == TensorProto.EXTERNAL for tensor in editing.iter_stored_tensors(proto.graph)):
        raise ValueError("its weights are in other files, and a model must be one file")


def _find_predictions(graph: GraphProto) -> tuple[str, str, bool]:
    """Return the box tensor, the score tensor, and whether boxes are centre and size rather than two corners."""
    producers = editing.get_producers(graph)
    pixels = editing.find_input_dependent_tensors(graph)

    def find_source(name: str) -> NodeProto:
        node = producers.get(name, NodeProto())
        return find_source(node.input[0]) if node.op_type == "Cast" else node

    for node in reversed(graph.node):
        if node.op_type == "Concat" and [find_source(name).op_type for name in node.input] == ["Mul", "Sigmoid"]:
            boxes, scores = node.input
            in_strides = find_source(next((name for name in find_source(boxes).input if name in pixels), ""))
            if in_strides.op_type == "Concat":
                return boxes, scores, find_source(in_strides.input[0]).op_type != "Sub"
    raise ValueError("it has no YOLO detection head")


def _add_constant(graph: GraphProto, name: str, value: np.ndarray) -> str:
    return editing.add_initializer(graph, f"crowncount/{name}", value)


def _make_preprocessing(graph: GraphProto, images: str) -> list[NodeProto]:
    """Convert uint8 pixels to the export's input. The transpose is last, so that a runtime can cancel it."""
    max_value = _add_constant(graph, "white", np.array(255, np.float32))
    return [
        helper.make_node("Cast", [INPUT], ["crowncount/floats"], to=TensorProto.FLOAT),
        helper.make_node("Div", ["crowncount/floats", max_value], [SCALED]),
        helper.make_node("Transpose", [SCALED], [images], perm=[0, 3, 1, 2]),
    ]


def _make_postprocessing(graph: GraphProto, boxes: str, scores: str, centred: bool) -> list[NodeProto]:
    """Convert the export's predictions to each anchor's corners, highest score and class."""
    nodes: list[NodeProto] = []

    def add_node(operator: str, inputs: list[str], output: str, **attributes: Any) -> str:
        nodes.append(helper.make_node(operator, inputs, [f"crowncount/{output}"], **attributes))
        return f"crowncount/{output}"

    zero, one, two, four = (_add_constant(graph, str(n), np.array([n], np.int64)) for n in (0, 1, 2, 4))
    corners = [boxes]
    if centred:
        centre = add_node("Slice", [boxes, zero, two, one], "centre")
        size = add_node("Slice", [boxes, two, four, one], "size")
        half_size = add_node("Mul", [size, _add_constant(graph, "half", np.array(0.5, np.float32))], "reach")
        corners = [add_node("Sub", [centre, half_size], "near"), add_node("Add", [centre, half_size], "far")]
    nodes.append(helper.make_node("TopK", [scores, one], ["crowncount/score", "crowncount/index"], axis=1))
    label = add_node("Cast", ["crowncount/index"], "label", to=TensorProto.FLOAT)
    return [*nodes, helper.make_node("Concat", [*corners, "crowncount/score", label], [OUTPUT], axis=1)]


def _make_batch_dynamic(proto: ModelProto, batch_size: int) -> None:
    """Remove the constant batch size from the target shape of each Reshape.

    A first dimension that the Reshape preserves becomes 0, which copies it from the input. YOLO12's area attention
    moves a factor into the first dimension and back. That one becomes -1, with the other dimensions spelled out.
    """
    graph = proto.graph
    batch_dim = graph.input[0].type.tensor_type.shape.dim[0]
    batch_dim.dim_value = batch_size
    shapes = editing.get_shapes(onnx.shape_inference.infer_shapes(proto, data_prop=True).graph)
    batch_dim.dim_param = "batch"
    stored = editing.get_constants(graph)
    pixels = editing.find_input_dependent_tensors(graph)
    for node in graph.node:
        if node.op_type == "Reshape" and node.input[0] in pixels and node.input[1] in stored:
            input_shape, output_shape = shapes.get(node.input[0], [0]), shapes.get(node.output[0], [0])
            if input_shape[0] not in (0, output_shape[0]) and all(output_shape):
                shape = [-1, *output_shape[1:]]
            else:
                shape = numpy_helper.to_array(stored[node.input[1]]).tolist()
                if shape[0] in (batch_size, input_shape[0]):
                    shape[0] = 0
            node.input[1] = _add_constant(graph, f"{node.output[0]}/shape", np.array(shape, np.int64))
            del node.attribute[:]  # removes `allowzero`, which would make 0 a literal size
