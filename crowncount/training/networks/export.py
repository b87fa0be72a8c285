"""Exports a checkpoint as the single ONNX file that serving loads."""

import copy
import io
import warnings
from pathlib import Path

import onnx
import onnxslim
import torch
from ultralytics.nn.modules import C2f

from crowncount.engines.graph import editing
from crowncount.engines.graph.precision import store_weights_as_fp16
from crowncount.files import write_atomically
from crowncount.training.networks.attention import AttendedC2f, MultiScaleDepthwise
from crowncount.training.networks.checkpoints import Checkpoint

OPSET = 17  # the newest that TensorRT 8.6 parses


def export_model(checkpoint: Checkpoint, path: Path) -> Path:
    """Write the model with its kernels in FP16, and return `path`."""
    write_model(store_weights_as_fp16(to_onnx(checkpoint)), checkpoint, path)
    return path


def to_onnx(checkpoint: Checkpoint) -> onnx.ModelProto:
    """Return a standard Ultralytics detection export, with a dynamic batch and a fixed tile size."""
    network = copy.deepcopy(checkpoint.network).cpu().float().eval().requires_grad_(False)
    # Serving does its own suppression, so an end-to-end model exports its one-to-many head, which has no cap.
    network.end2end = False
    network.fuse(verbose=False)
    head = network.model[-1]
    head.export, head.format, head.dynamic, head.shape = True, "onnx", False, None
    for name, layer in list(network.named_modules()):
        if isinstance(layer, MultiScaleDepthwise):
            network.set_submodule(name, layer.to_conv2d())
        if isinstance(layer, C2f) and not isinstance(layer, AttendedC2f):
            # One Split, where `chunk` exports as arithmetic on shapes.
            layer.forward = layer.forward_split  # type: ignore[method-assign]
    tiles = torch.zeros(1, 3, *checkpoint.imgsz)
    network(tiles)  # the head keeps its anchors, which then export as constants
    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            network,
            (tiles,),
            file,  # type: ignore[arg-type]
            dynamo=False,  # the newer exporter writes opset 18 or later
            opset_version=OPSET,
            input_names=["images"],
            output_names=["output0"],
            dynamic_axes={"images": {0: "batch"}, "output0": {0: "batch"}},
        )
    return _simplify_graph(onnx.load_model_from_string(file.getvalue()))


def _simplify_graph(traced: onnx.ModelProto) -> onnx.ModelProto:
    """Simplify the graph, keeping the traced node order. onnxslim sorts by depth, which reorders ASFF's levels."""
    node_order = {name: index for index, node in enumerate(traced.graph.node) for name in node.output}
    model: onnx.ModelProto = onnxslim.slim(traced)
    for node in model.graph.node:
        latest = max(node_order.get(name, 0) for name in (*node.input, *node.output))
        node_order.update(dict.fromkeys(node.output, latest))
    editing.set_nodes(model.graph, sorted(model.graph.node, key=lambda node: node_order[node.output[0]]))
    return model


def write_model(graph: onnx.ModelProto, checkpoint: Checkpoint, path: Path) -> None:
    """Write the graph with the checkpoint's metadata. Ultralytics' own keys hold Python literals."""
    stock = {
        "task": "detect",
        "names": repr(dict(enumerate(checkpoint.classes))),
        "imgsz": repr(list(checkpoint.imgsz)),
        "stride": str(int(checkpoint.network.stride.max())),
    }
    onnx.helper.set_model_props(graph, checkpoint.metadata | stock | checkpoint.build_onnx_metadata(graph))
    write_atomically(path, graph.SerializeToString())
