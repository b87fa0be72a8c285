"""Which models use wide tiles, how those are placed, and that their count matches one untiled pass."""

from dataclasses import replace
from itertools import pairwise
from unittest.mock import Mock

import cv2
import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from crowncount.engines.graph.calibration import Calibration
from crowncount.engines.graph.widening import MAX_TILE_PX, STRIDE, make_size_dynamic
from crowncount.engines.model import Model
from crowncount.engines.pixels import decode_image
from crowncount.survey.detection.agreement import Agreement
from crowncount.survey.detection.tiling import TileGrid, compute_overlap
from crowncount.survey.detector import BaseDetector
from tests.support.images import get_shared_path, write_geotiff
from tests.support.models import draw_markers, get_marker_boxes, write_marker_model


@pytest.fixture(scope="module")
def wide_markers(tmp_path_factory):
    """A fixed-size export with a fixed batch."""
    return write_marker_model(tmp_path_factory.mktemp("models") / "wide.onnx", batch=1, gsd_m=0.1, wide=True)


def add_global_pooling(proto):
    pooling = [
        helper.make_node("GlobalAveragePool", ["images"], ["mean"]),
        helper.make_node("Sub", ["images", "mean"], ["centred"]),
    ]
    proto.graph.node[0].input[0] = "centred"
    proto.graph.node.extend(pooling)


def add_position_embedding(proto):
    proto.graph.initializer.append(numpy_helper.from_array(np.zeros((1, 3, 640, 640), np.float32), "positions"))
    proto.graph.node[0].input[0] = "embedded"
    proto.graph.node.append(helper.make_node("Add", ["images", "positions"], ["embedded"]))


def shift_anchors(proto):
    anchors = next(tensor for tensor in proto.graph.initializer if tensor.name == "anchors_xy")
    anchors.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(anchors) - 0.5, anchors.name))


def save_and_load(proto, directory):
    onnx.save(proto, directory / "changed.onnx")
    return Model.load(directory / "changed.onnx")


@pytest.mark.parametrize("change", [add_global_pooling, add_position_embedding, shift_anchors])
def test_size_dependent_model_does_not_use_wide_tiles(wide_markers, tmp_path, change):
    change(proto := onnx.load(wide_markers))
    assert Model.load(wide_markers).wide and not save_and_load(proto, tmp_path).wide


def test_global_max_becomes_mean_of_window_maxima():
    tiles = helper.make_tensor_value_info("tiles", onnx.TensorProto.FLOAT, [1, 64, 64, 1])
    nodes = [
        helper.make_node("Transpose", ["tiles"], ["map"], perm=[0, 3, 1, 2]),
        helper.make_node("ReduceMax", ["map"], ["peak"], axes=[2, 3]),
    ]
    graph = helper.make_graph(nodes, "peak", [tiles], [helper.make_tensor_value_info("peak", 1, [None] * 4)])
    proto = onnx.shape_inference.infer_shapes(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]))
    evaluator = ReferenceEvaluator(make_size_dynamic(proto, 64, 64))
    pixels = np.zeros((1, 64, 128, 1), np.float32)
    pixels[0, 5, 9], pixels[0, 60, 100] = 2, 6
    assert [evaluator.run(None, {"tiles": part})[0].item() for part in (pixels[:, :, :64], pixels)] == [2, 4]


def test_calibration_is_invalidated_when_weights_change(wide_markers, tmp_path):
    add_global_pooling(proto := onnx.load(wide_markers))
    Calibration(wide=True).write(proto)
    assert save_and_load(proto, tmp_path).wide
    proto.graph.initializer[1].CopyFrom(numpy_helper.from_array(np.float32([-14, -14]), "class_bias"))
    assert not save_and_load(proto, tmp_path).wide


@given(st.integers(1, 20_000), st.integers(641, 5000), st.sampled_from([None, 30, 150]))
def test_wide_tiles_cover_each_pixel_once_and_cost_no_more_than_small_ones(wide_markers, width, height, crown_px):
    model = replace(Model.load(wide_markers), crown_px=crown_px)
    grid = TileGrid.cover_image((width, height), model)
    for spans, length, side in zip((grid.columns, grid.rows), (width, height), grid.tile, strict=True):
        assert side % STRIDE == 0 and side <= MAX_TILE_PX
        assert [span.core_start for span in spans] + [length] == [0] + [span.core_end for span in spans]
        assert all(span.start <= span.core_start < span.core_end <= span.end <= span.origin + side for span in spans)
        assert all(before.end - after.start >= compute_overlap(model) for before, after in pairwise(spans))
    small = TileGrid.cover_image((width, height), replace(model, wide=False))
    assert len(grid) * np.prod(grid.tile) <= len(small) * 640**2


@pytest.mark.parametrize(("shape", "max_cells"), [((4, 4), 4), ((24, 1), 8), ((1, 24), 8)])
def test_blocks_of_wide_tiles_stay_small_and_hold_each_cell_once(wide_markers, shape, max_cells):
    grid = TileGrid.cover_image((30_000, 20_000), Model.load(wide_markers))
    blocks = grid.split_into_blocks(*shape)
    cells = [cell for block in blocks for cell in block]
    assert max(map(len, blocks)) == max_cells and len(cells) == len(set(cells)) == len(grid)
    assert list(blocks[3:7]) == list(blocks)[3:7]


def test_a_fixed_size_export_counts_frames_and_rasters_in_wide_tiles(wide_markers, tmp_path):
    corners = [(x, y) for x in range(8, 3500, 56) for y in range(8, 1800, 56)]
    pixels, tiles = draw_markers((3500, 1800), corners), set()
    with BaseDetector(wide_markers) as detector:
        for image in (pixels, write_geotiff(tmp_path / "mosaic.tif", pixels)):
            result = detector.detect(image, gsd_m=0.1, progress=lambda done, total: tiles.add(total))
            assert sorted(result.boxes.tolist()) == get_marker_boxes(corners)
    assert tiles == {3 * 2}


def test_a_photo_in_wide_tiles_is_decoded_once(wide_markers, monkeypatch):
    photo, spy = cv2.imencode(".jpg", draw_markers((5280, 3956), [(64, 64)]))[1].tobytes(), Mock(wraps=decode_image)
    with BaseDetector(wide_markers, "cpu") as detector:
        monkeypatch.setattr("crowncount.engines.pixels.decode_image", spy)
        detector.detect(photo, scale=1)
    assert [call.args[0].width for call in spy.call_args_list].count(5280) == 1


def test_tiling_agrees_with_one_untiled_pass_over_neon_plots(tmp_path, monkeypatch):
    stock, side = get_shared_path("models/yolov8n-crowns.onnx"), 4160
    plots = [
        cv2.imread(path, cv2.IMREAD_COLOR_RGB)
        for path in sorted(get_shared_path("data/crowns/images").glob("*/neon_*"))
    ]
    plots = [cv2.resize(plot, (640, 640)) for plot in plots if plot.shape == (400, 400, 3)]
    mosaic = np.vstack([np.hstack(plots[row * 7 : row * 7 + 7]) for row in range(7)])
    views = [mosaic[y : y + side, x : x + side] for x, y in ((0, 0), (107, 251), (301, 58))]
    proto = onnx.load(stock)
    next(entry for entry in proto.metadata_props if entry.key == "imgsz").value = str([side, side])
    onnx.save(proto, tmp_path / "untiled.onnx")
    with BaseDetector(stock) as detector:
        tiled = [detector.detect(view).boxes for view in views]
    monkeypatch.setenv("CROWNCOUNT_CPU_PRECISION", "fp32")
    monkeypatch.setenv("CROWNCOUNT_MAX_BATCH", "1")
    with BaseDetector(tmp_path / "untiled.onnx", "cpu") as detector:
        untiled = [result.boxes for _, result in detector.detect_many(views)]
    for pair in zip(tiled, untiled, strict=True):
        print(agreement := Agreement.from_box_pairs([pair], 0.5))
        assert agreement.f1 >= 0.98 and abs(agreement.count_error) <= 0.02
