"""Builds the ONNX graph of DINOv2-S from its published weights, without PyTorch.

The graph takes uint8 RGB crops of shape [batch, side, side, 3]. Its output is one embedding for each crop: the class
token and the mean of the patch tokens, after layer normalisation. Only the first 6 of the 12 layers are used: their
features describe texture, which separates species better than the last layers' features do, in half of the time.
"""

from collections.abc import Mapping

import cv2
import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

CROP_PX = 84
EMBEDDING_SIZE = 768
_LAYER_COUNT = 6
_PATCH_PX = 14
_HEAD_SIZE = 64
_OPSET = 17
_IR_VERSION = 8
_NORM_EPSILON = 1e-6
_PIXEL_MEAN = np.array([0.485, 0.456, 0.406]) * 255
_PIXEL_STD = np.array([0.229, 0.224, 0.225]) * 255


def build_graph(weights: Mapping[str, np.ndarray], batch_size: int) -> ModelProto:
    """Build a static-shape graph. `weights` has the tensor names of the Hugging Face checkpoint."""
    builder = _GraphBuilder(weights, batch_size)
    tokens = builder.add_patch_embedding("crops")
    for layer in range(_LAYER_COUNT):
        tokens = builder.add_attention(tokens, f"encoder.layer.{layer}")
        tokens = builder.add_mlp(tokens, f"encoder.layer.{layer}")
    builder.nodes.append(helper.make_node("Identity", [builder.add_pooling(tokens)], ["embeddings"]))
    graph = helper.make_graph(
        builder.nodes,
        "dinov2",
        [helper.make_tensor_value_info("crops", TensorProto.UINT8, [batch_size, CROP_PX, CROP_PX, 3])],
        [helper.make_tensor_value_info("embeddings", TensorProto.FLOAT, [batch_size, EMBEDDING_SIZE])],
        builder.constants,
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", _OPSET)], ir_version=_IR_VERSION)


class _GraphBuilder:
    """Accumulates nodes and constants. Every `add_` method returns the name of its output tensor."""

    def __init__(self, weights: Mapping[str, np.ndarray], batch_size: int) -> None:
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []
        self._width = weights["embeddings.cls_token"].shape[-1]
        self._weights, self._batch_size = weights, batch_size
        self._grid_side = CROP_PX // _PATCH_PX

    def add_node(self, operator: str, *inputs: str | np.ndarray, **attributes: object) -> str:
        names = [value if isinstance(value, str) else self.add_constant(value) for value in inputs]
        output = f"{operator}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, names, [output], output, **attributes))  # type: ignore[arg-type]
        return output

    def add_constant(self, value: np.ndarray) -> str:
        name = f"constant_{len(self.constants)}"
        data_type = np.float32 if value.dtype.kind == "f" else np.int64
        self.constants.append(numpy_helper.from_array(value.astype(data_type), name))
        return name

    def add_patch_embedding(self, crops: str) -> str:
        pixels = self.add_node("Cast", crops, to=TensorProto.FLOAT)
        pixels = self.add_node("Mul", self.add_node("Sub", pixels, _PIXEL_MEAN), 1 / _PIXEL_STD)
        pixels = self.add_node("Transpose", pixels, perm=[0, 3, 1, 2])
        kernel, bias = self._get_parameters("embeddings.patch_embeddings.projection")
        patches = self.add_node("Conv", pixels, kernel, bias, kernel_shape=[_PATCH_PX] * 2, strides=[_PATCH_PX] * 2)
        patches = self.add_node("Reshape", patches, np.array([self._batch_size, self._width, -1]))
        patches = self.add_node("Transpose", patches, perm=[0, 2, 1])
        positions = self._weights["embeddings.position_embeddings"][0]
        patches = self.add_node("Add", patches, _resize_positions(positions[1:], self._grid_side))
        class_tokens = np.repeat(self._weights["embeddings.cls_token"] + positions[0], self._batch_size, axis=0)
        return self.add_node("Concat", class_tokens, patches, axis=1)

    def add_attention(self, tokens: str, layer: str) -> str:
        normalized = self._add_normalization(tokens, f"{layer}.norm1")

        def add_heads(projection: str, axes: list[int], scale: float = 1) -> str:
            projected = self._add_linear(normalized, f"{layer}.attention.attention.{projection}", scale)
            shape = np.array([self._batch_size, -1, self._width // _HEAD_SIZE, _HEAD_SIZE])
            return self.add_node("Transpose", self.add_node("Reshape", projected, shape), perm=axes)

        queries, keys = add_heads("query", [0, 2, 1, 3], _HEAD_SIZE**-0.5), add_heads("key", [0, 2, 3, 1])
        attention = self.add_node("Softmax", self.add_node("MatMul", queries, keys), axis=-1)
        context = self.add_node("MatMul", attention, add_heads("value", [0, 2, 1, 3]))
        context = self.add_node("Transpose", context, perm=[0, 2, 1, 3])
        context = self.add_node("Reshape", context, np.array([self._batch_size, -1, self._width]))
        layer_scale = self._weights[f"{layer}.layer_scale1.lambda1"]
        return self.add_node("Add", tokens, self._add_linear(context, f"{layer}.attention.output.dense", layer_scale))

    def add_mlp(self, tokens: str, layer: str) -> str:
        hidden = self._add_linear(self._add_normalization(tokens, f"{layer}.norm2"), f"{layer}.mlp.fc1")
        # Opset 17 has no Gelu operator. Both runtimes fuse this pattern into one.
        gate = self.add_node("Add", self.add_node("Erf", self.add_node("Div", hidden, np.array(2**0.5))), np.array(1.0))
        hidden = self.add_node("Mul", self.add_node("Mul", hidden, gate), np.array(0.5))
        layer_scale = self._weights[f"{layer}.layer_scale2.lambda1"]
        return self.add_node("Add", tokens, self._add_linear(hidden, f"{layer}.mlp.fc2", layer_scale))

    def add_pooling(self, tokens: str) -> str:
        """Add the product with a 2-row matrix, which selects the class token and averages the patch tokens."""
        patch_count = self._grid_side**2
        pooling = np.zeros((2, 1 + patch_count))
        pooling[0, 0], pooling[1, 1:] = 1, 1 / patch_count
        pooled = self.add_node("MatMul", pooling, self._add_normalization(tokens, "layernorm"))
        return self.add_node("Reshape", pooled, np.array([self._batch_size, -1]))

    def _add_linear(self, tokens: str, module: str, output_scale: float | np.ndarray = 1) -> str:
        matrix, bias = self._get_parameters(module)
        return self.add_node("Add", self.add_node("MatMul", tokens, matrix.T * output_scale), bias * output_scale)

    def _add_normalization(self, tokens: str, module: str) -> str:
        return self.add_node("LayerNormalization", tokens, *self._get_parameters(module), epsilon=_NORM_EPSILON)

    def _get_parameters(self, module: str) -> tuple[np.ndarray, np.ndarray]:
        return self._weights[f"{module}.weight"], self._weights[f"{module}.bias"]


def _resize_positions(positions: np.ndarray, grid_side: int) -> np.ndarray:
    """Resample a square grid of position embeddings to `grid_side` a side, bicubically, as DINOv2 does."""
    trained_side = round(len(positions) ** 0.5)
    resampling = cv2.resize(np.eye(trained_side), (trained_side, grid_side), interpolation=cv2.INTER_CUBIC)
    return np.kron(resampling, resampling) @ positions
