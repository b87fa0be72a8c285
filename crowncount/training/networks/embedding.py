"""Embeds a trainable network in its ONNX export, without storing its kernels twice.

The graph already contains nearly all the weights: each kernel, multiplied by the gain of the batch normalisation that
was fused into it. Only the residual weights are added (the normalisations, and whatever the export rearranged), and the
kernels are recovered by dividing by that gain.
"""

from collections.abc import Iterator, Mapping

import onnx
import torch
from torch import Tensor, nn

from crowncount.engines.graph import editing, precision

TOLERANCE = 2e-3  # of a kernel's largest weight: twice what storing it in FP16 can lose


def extract_residual(network: nn.Module, graph: onnx.ModelProto) -> dict[str, Tensor]:
    """Return the network's weights, except those that can be recovered from `graph`."""
    weights = {name: weight.cpu() for name, weight in network.state_dict().items()}
    for name, kernel in list(_iter_unfused_kernels(network, weights, graph)):
        if (kernel - weights[name]).abs().max() <= TOLERANCE * weights[name].abs().max():
            del weights[name]
    return weights


def restore_weights(network: nn.Module, residual: Mapping[str, Tensor], graph: onnx.ModelProto) -> dict[str, Tensor]:
    """Return all the weights of `network`, from the `residual` weights and the exported `graph`."""
    return dict(_iter_unfused_kernels(network, residual, graph)) | dict(residual)


def _iter_unfused_kernels(
    network: nn.Module, weights: Mapping[str, Tensor], graph: onnx.ModelProto
) -> Iterator[tuple[str, Tensor]]:
    fp32_graph = onnx.GraphProto()
    fp32_graph.CopyFrom(graph.graph)
    precision.upcast_to_fp32(fp32_graph)
    stored = editing.get_constants(fp32_graph)
    for path, layer in network.named_modules():
        name = f"{path}.conv.weight"
        if isinstance(norm := getattr(layer, "bn", None), nn.BatchNorm2d) and name in stored:
            fused = torch.tensor(onnx.numpy_helper.to_array(stored[name]))
            if fused.shape == network.get_parameter(name).shape:
                gain = weights[f"{path}.bn.weight"] / (weights[f"{path}.bn.running_var"] + norm.eps).sqrt()
                yield name, fused / gain.view(-1, 1, 1, 1)
