"""Selects the floating-point type of each part of a graph."""

import copy

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from crowncount.engines.graph import editing

_HALF_MAX = float(np.finfo(np.float16).max)


def upcast_to_fp32(graph: GraphProto) -> None:
    """Convert every FP16 tensor to FP32, so that later rewrites handle only one type."""
    for tensor in editing.iter_stored_tensors(graph):
        if tensor.data_type == TensorProto.FLOAT16:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), tensor.name))
    weights = {tensor.name: tensor for tensor in graph.initializer if tensor.data_type == TensorProto.FLOAT}
    nodes = []
    for node in graph.node:
        if node.op_type == "Cast" and _get_cast_type(node).i in (TensorProto.FLOAT16, TensorProto.FLOAT):
            _get_cast_type(node).i = TensorProto.FLOAT
            if node.input[0] in weights:  # TensorRT requires a convolution's weights to be initializers
                graph.initializer.append(weights[node.input[0]])
                graph.initializer[-1].name = node.output[0]
                continue
        nodes.append(node)
    editing.set_nodes(graph, nodes)


def store_weights_as_fp16(model: ModelProto) -> ModelProto:
    """Return the same FP32 network with its kernels stored as FP16, which halves the file size."""
    model = copy.deepcopy(model)
    casts = []
    for tensor in model.graph.initializer:
        if tensor.data_type == TensorProto.FLOAT and len(tensor.dims) >= 4:
            name = tensor.name
            tensor.CopyFrom(_convert_to_fp16(tensor, f"{name}/stored"))
            casts.append(helper.make_node("Cast", [tensor.name], [name], f"{name}/widen", to=TensorProto.FLOAT))
    editing.set_nodes(model.graph, [*casts, *model.graph.node])
    return model


def find_head_outputs(graph: GraphProto) -> list[str]:
    """Return the outputs of the final learned convolutions. The nodes after them decode boxes."""
    producers = editing.get_producers(graph)
    pixels = editing.find_input_dependent_tensors(graph)

    def is_bin_average(conv: NodeProto) -> bool:
        source = producers.get(conv.input[0], NodeProto())
        while source.op_type in ("Transpose", "Reshape", "Cast", "QuantizeLinear", "DequantizeLinear"):
            source = producers.get(source.input[0], NodeProto())
        return source.op_type == "Softmax"

    heads = []
    decoding = {output.name for output in graph.output}
    for node in reversed(graph.node):
        if not decoding.intersection(node.output) or not pixels.intersection(node.output):
            continue
        if node.op_type == "Conv" and not is_bin_average(node):
            heads.append(node.output[0])
        else:
            decoding.update(node.input)
    return heads


def find_network_tensors(graph: GraphProto) -> set[str]:
    """Return the tensors from the input to the head's final convolutions, for which FP16 is sufficient."""
    return editing.find_upstream_tensors(graph, find_head_outputs(graph)) & editing.find_input_dependent_tensors(graph)


def convert_to_mixed_precision(model: ModelProto, network: set[str]) -> ModelProto:
    """Return a graph in which the tensors in `network` are typed FP16, and the rest, such as box decoding, FP32.

    Near the far edge of a tile, FP16 has a resolution of half a pixel, which would shift boxes.
    """
    model = onnx.shape_inference.infer_shapes(model)
    graph = model.graph
    stored = editing.get_constants(graph)
    floats = {info.name for info in graph.value_info if info.type.tensor_type.elem_type == TensorProto.FLOAT}
    floats |= {name for name, tensor in stored.items() if tensor.data_type == TensorProto.FLOAT}
    fp16_tensors: set[str] = set()
    converted: set[str] = set()
    nodes: list[NodeProto] = []

    def cast_tensor(name: str, is_fp16: bool) -> str:
        if name not in floats or (name in fp16_tensors) == is_fp16:
            return name
        converted_name = f"{name}/fp{16 if is_fp16 else 32}"
        if converted_name not in converted:
            converted.add(converted_name)
            if name in stored:
                graph.initializer.append(_convert_to_fp16(stored[name], converted_name))
            else:
                to = TensorProto.FLOAT16 if is_fp16 else TensorProto.FLOAT
                nodes.append(helper.make_node("Cast", [name], [converted_name], converted_name, to=to))
        return converted_name

    for node in graph.node:
        is_fp16 = bool(network.intersection(node.output)) and node.op_type != "Cast"
        if node.op_type not in ("Shape", "Cast"):
            for index in range(1 if node.op_type == "Resize" else len(node.input)):  # a Resize's scales stay FP32
                node.input[index] = cast_tensor(node.input[index], is_fp16)
        if is_fp16:
            fp16_tensors.update(node.output)
        nodes.append(node)
    editing.set_nodes(graph, nodes)
    editing.prune_graph(graph)
    del graph.value_info[:]
    return onnx.shape_inference.infer_shapes(model)


def _convert_to_fp16(tensor: TensorProto, name: str) -> TensorProto:
    return numpy_helper.from_array(numpy_helper.to_array(tensor).clip(-_HALF_MAX, _HALF_MAX).astype(np.float16), name)


def _get_cast_type(cast: NodeProto) -> onnx.AttributeProto:
    return next(attribute for attribute in cast.attribute if attribute.name == "to")
