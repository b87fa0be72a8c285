"""Computes boxes only for the anchors whose score passes the threshold.

A YOLO head spends a sixth of the network's operations on a box for every anchor, although few anchors contain a tree.
On a CPU, it is faster to cut the graph before the box branches and evaluate each only at its candidates, unless those
are dense.
"""

import copy
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper

from crowncount.engines.graph import editing, precision
from crowncount.engines.graph.canonical import find_class_outputs

_DENSE_FRACTION = 0.04  # above this fraction of candidate cells, running a scale's whole branch is faster
_ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "SiLU": lambda values: values / (1 + np.exp(-values)),
    "Relu": lambda values: np.maximum(values, 0),
    "HardSwish": lambda values: values * (values / 6 + 0.5).clip(0, 1),
}


class BoxBranch(NamedTuple):
    """One scale's box branch: two 3x3 convolutions with an activation, then a 1x1. Each is a matrix and a bias."""

    features: str
    output: str
    layers: list[tuple[np.ndarray, np.ndarray]]
    activation: str

    def evaluate_cells(self, features: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Return the branch's output at the given cells, from `features` of shape [height, width, channels]."""
        height, width, channels = features.shape
        (first, second, last), activate = self.layers, _ACTIVATIONS[self.activation]
        neighbours = _find_neighbours(rows, columns, height, width)
        needed, inverse_indices = np.unique(neighbours, return_inverse=True)
        inputs = _find_neighbours(*np.divmod(needed, width), height, width)
        patches = features.reshape(-1, channels).take(inputs, axis=0)
        patches[inputs < 0] = 0
        hidden = activate(patches.reshape(len(needed), -1) @ first[0] + first[1])
        hidden[needed < 0] = 0
        hidden = activate(hidden[inverse_indices].reshape(len(rows), -1) @ second[0] + second[1])
        return hidden @ last[0] + last[1]

    def extract_model(self, canonical_model: ModelProto) -> ModelProto:
        """Return the branch as a separate channels-last model."""
        model = copy.deepcopy(canonical_model)
        graph = model.graph
        first = helper.make_node("Transpose", ["features"], [self.features], perm=[0, 3, 1, 2])
        last = helper.make_node("Transpose", [self.output], ["bins"], perm=[0, 2, 3, 1])
        editing.set_nodes(graph, [first, *(node for node in graph.node if self.features not in node.output), last])
        del graph.input[:], graph.output[:], graph.value_info[:]
        graph.input.append(helper.make_tensor_value_info("features", TensorProto.FLOAT, [None] * 4))
        graph.output.append(helper.make_tensor_value_info("bins", TensorProto.FLOAT, None))
        editing.prune_graph(graph)
        return model


class SparseHead(NamedTuple):
    trunk: ModelProto  # outputs each scale's class logits, followed by its channels-last features
    branches: list[BoxBranch]

    @classmethod
    def split_model(cls, canonical_model: ModelProto) -> SparseHead | None:
        """Cut a graph before its box branches. Return None if the head has an unrecognised structure."""
        trunk = copy.deepcopy(canonical_model)
        graph = trunk.graph
        heads = precision.find_head_outputs(graph)[::-1]
        scoring = find_class_outputs(graph)
        logits = [head for head in heads if head in scoring]
        branches = [branch for head in heads if head not in scoring and (branch := _read_branch(graph, head))]
        if not branches or not len(branches) == len(logits) == len(heads) / 2:
            return None
        del graph.output[:]
        for scores, branch in zip(logits, branches, strict=True):
            graph.node.append(
                helper.make_node("Transpose", [branch.features], [f"{scores}/features"], perm=[0, 2, 3, 1])
            )
            for name in (scores, f"{scores}/features"):
                graph.output.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, None))
        editing.prune_graph(graph)
        return cls(trunk, branches)


def decode_candidates(
    branches: list[BoxBranch],
    outputs: list[np.ndarray],
    height: int,
    confidence: float,
    run_dense: Callable[[int], np.ndarray],
) -> np.ndarray:
    """Return the candidates that the whole graph would give at `confidence`, from the trunk's outputs."""
    with np.errstate(divide="ignore", over="ignore"):
        min_logit = np.log(confidence) - np.log1p(-confidence)
        candidates = [np.empty((0, 6), np.float32)]
        for scale, (logits, features) in enumerate(zip(outputs[::2], outputs[1::2], strict=True)):
            rows, columns = (logits.max(axis=0) >= min_logit).nonzero()
            if len(rows):
                is_dense = len(rows) > _DENSE_FRACTION * logits[0].size
                bins = (
                    run_dense(scale)[rows, columns]
                    if is_dense
                    else branches[scale].evaluate_cells(features, rows, columns)
                )
                boxes = _decode_boxes(bins, rows, columns) * (height / len(features))
                selected_logits = logits[:, rows, columns]
                candidates.append(
                    np.column_stack(
                        [boxes, 1 / (1 + np.exp(-selected_logits.max(axis=0))), selected_logits.argmax(axis=0)]
                    )
                )
    return np.concatenate(candidates, dtype=np.float32)


def _decode_boxes(bins: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Decode boxes, in cell units. A side's distance is the expectation over its bins, or YOLO26's single value."""
    distances = bins
    if bins.shape[1] > 4:
        odds = np.exp(bins.reshape(4 * len(rows), -1).clip(-80, 80))
        steps = np.arange(odds.shape[1], dtype=np.float32)
        distances = ((odds @ steps) / (odds @ np.ones_like(steps))).reshape(-1, 4)
    return np.column_stack([columns, rows, columns, rows]) + 0.5 + distances * (-1, -1, 1, 1)


def _read_branch(graph: GraphProto, head: str) -> BoxBranch | None:
    """Read the three convolutions that produce the box output `head`. Return None for any other structure."""
    producers = editing.get_producers(graph)
    layers: list[tuple[np.ndarray, np.ndarray]] = []
    conv, activations = producers[head], set()
    for side in (1, 3, 3):
        if layers:
            activation, conv = _find_activation(conv.input[0], producers)
            if activation not in _ACTIVATIONS:
                return None
            activations.add(activation)
        if not (weights := editing.get_conv_weights(graph, conv, side)):
            return None
        kernel, bias = weights
        layers.insert(0, (np.ascontiguousarray(kernel.transpose(2, 3, 1, 0).reshape(-1, len(kernel))), bias))
    return BoxBranch(conv.input[0], head, layers, activations.pop()) if len(activations) == 1 else None


def _find_activation(output: str, producers: dict[str, NodeProto]) -> tuple[str, NodeProto]:
    """Return the operator that produces `output`, and the node before it. SiLU is exported as x * sigmoid(x)."""
    node = producers.get(output, NodeProto())
    first, *others = [producers.get(name, NodeProto()) for name in node.input] or [NodeProto()]
    is_silu = node.op_type == "Mul" and others[0].op_type == "Sigmoid" and list(others[0].input) == list(first.output)
    return "SiLU" if is_silu else node.op_type, first


_ROW_OFFSETS, _COLUMN_OFFSETS = np.mgrid[-1:2, -1:2].reshape(2, 9)


def _find_neighbours(rows: np.ndarray, columns: np.ndarray, height: int, width: int) -> np.ndarray:
    """Return the flat indices of each cell's 3x3 neighbourhood, with -1 for the zero padding."""
    rows, columns = rows[:, None] + _ROW_OFFSETS, columns[:, None] + _COLUMN_OFFSETS
    return np.where((rows >= 0) & (rows < height) & (columns >= 0) & (columns < width), rows * width + columns, -1)
