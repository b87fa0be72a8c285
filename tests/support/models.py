"""A detector with exactly known outputs, structured as an Ultralytics export.

It reports a 16 px box around each 8 px cell that is red (class 0) or blue (class 1). It uses only tiles of its own size
unless it is created with `wide=True`.
"""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

RED, BLUE, GROUND = (255, 0, 0), (0, 0, 255), (90, 120, 90)


def write_marker_model(path, size=(640, 640), batch="batch", names=("red", "blue"), **metadata):
    width, height = size
    kernel = np.array([[20, 0, 0], [0, 0, 20]], np.float32)[:, :, None, None].repeat(8, 2).repeat(8, 3) / 64
    kernel[:, 1] = -20 / 64
    anchors = np.stack(np.meshgrid(np.arange(width // 8), np.arange(height // 8))).reshape(1, 2, -1) + 0.5
    batch_dim = 0 if batch == "batch" else batch
    weights = {
        "class_kernel": kernel,
        "class_bias": np.float32([-15, -15]),
        "box_kernel": np.zeros((4, 3, 8, 8), np.float32),
        "box_bias": np.float32([1, 1, 1, 1]),
        "class_shape": np.int64([batch_dim, 2, -1]),
        "box_shape": np.int64([batch_dim, 4, -1]),
        "anchors_xy": anchors.astype(np.float32),
        "two": np.float32(2),
        "stride": np.float32(8),
    }
    node = helper.make_node
    nodes = [
        node("Conv", ["images", "class_kernel", "class_bias"], ["class_map"], strides=[8, 8]),
        node("Conv", ["images", "box_kernel", "box_bias"], ["box_map"], strides=[8, 8]),
        node("Reshape", ["class_map", "class_shape"], ["logits"]),
        node("Reshape", ["box_map", "box_shape"], ["distances"]),
        node("Split", ["distances"], ["before", "after"], axis=1),
        node("Sub", ["anchors_xy", "before"], ["near"]),
        node("Add", ["anchors_xy", "after"], ["far"]),
        node("Add", ["near", "far"], ["sum"]),
        node("Div", ["sum", "two"], ["centre"]),
        node("Sub", ["far", "near"], ["size"]),
        node("Concat", ["centre", "size"], ["cells"], axis=1),
        node("Mul", ["cells", "stride"], ["boxes"]),
        node("Sigmoid", ["logits"], ["scores"]),
        node("Concat", ["boxes", "scores"], ["output0"], axis=1),
    ]
    graph = helper.make_graph(
        nodes,
        "markers",
        [helper.make_tensor_value_info("images", TensorProto.FLOAT, [batch, 3, height, width])],
        [helper.make_tensor_value_info("output0", TensorProto.FLOAT, [batch, 6, anchors.shape[2]])],
        [numpy_helper.from_array(np.asarray(value), name) for name, value in weights.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    entries = {"names": dict(enumerate(names)), "imgsz": [height, width], "task": "detect", "wide": False} | metadata
    helper.set_model_props(model, {key: str(value) for key, value in entries.items()})
    onnx.save(model, path)
    return path


def draw_markers(size, red=(), blue=()):
    """Return an image with an 8 px marker at each of the given corners, which must be multiples of 8."""
    pixels = np.full((size[1], size[0], 3), GROUND, np.uint8)
    for corners, colour in ((red, RED), (blue, BLUE)):
        for x, y in corners:
            pixels[y : y + 8, x : x + 8] = colour
    return pixels


def get_marker_boxes(corners):
    return sorted([x - 4, y - 4, x + 12, y + 12] for x, y in corners)


def make_lattice(count, start=16, step=32, column_count=19):
    return [(start + step * (index % column_count), start + step * (index // column_count)) for index in range(count)]
