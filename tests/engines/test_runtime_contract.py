"""The contract of every runtime. The GPU runtime runs on a real GPU if there is one, and on the simulated one."""

import os
import subprocess
import sys
from dataclasses import replace

import cv2
import numpy as np
import pytest

from crowncount.engines.devices import open_runtime
from crowncount.engines.hardware import choose_gpus
from crowncount.engines.model import Model
from crowncount.engines.pixels import HostFrame, decode_image, decode_on_cpu
from crowncount.engines.probe import draw_canopy
from crowncount.engines.runtime import EncodedImage, InferenceRequest, InputTile
from crowncount.engines.settings import EngineSettings
from crowncount.errors import BadImage
from tests.support.images import encode_image
from tests.support.models import draw_markers, get_marker_boxes, make_lattice, write_marker_model

SIZE = (640, 640)
EOI = b"\xff\xd9"
JPEG_ENCODINGS = [
    {"subsampling": "4:2:0", "quality": 75},
    {"subsampling": "4:4:4", "quality": 100},
    {"subsampling": "4:2:2", "optimize": True},
    {"subsampling": "4:2:0", "restart_marker_rows": 1},
    {"subsampling": "4:2:2", "restart_marker_blocks": 3},
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return Model.load(write_marker_model(tmp_path_factory.mktemp("models") / "markers.onnx", wide=True))


@pytest.fixture(scope="module", params=["cpu", "gpu"])
def runtime(request, model):
    gpus = choose_gpus("auto" if request.param == "gpu" else "cpu")
    if request.param == "gpu" and not gpus:
        pytest.skip("there is no GPU")
    opened = open_runtime(gpus[0] if gpus else None, [model], EngineSettings(max_batch=4, optimization_level=0))
    opened.warm_model(model.sha256)
    yield opened
    opened.close()


@pytest.fixture
def run_images(runtime, model):
    def run_images(*images, size=SIZE, origin=(0, 0), confidence=0.5, stream_index=0, tile=None):
        frames = runtime.decode_images(
            [InferenceRequest(model.sha256, image, size, [origin], confidence) for image in images]
        )
        return runtime.run_batch(
            stream_index, model.sha256, [InputTile(frame, *origin, confidence) for frame in frames], tile
        )

    return run_images


def list_boxes(rows):
    return sorted(rows[:, :4].round(2).tolist())


def test_each_tile_of_a_batch_gets_its_own_result_on_every_stream(runtime, run_images):
    images = [draw_markers(SIZE, make_lattice(count)) for count in (3, 0, 7, 1)]
    for stream_index in range(runtime.stream_count):
        assert [list_boxes(rows) for rows in run_images(*images, stream_index=stream_index)] == [
            get_marker_boxes(make_lattice(n)) for n in (3, 0, 7, 1)
        ]


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_the_channel_order_is_rgb(run_images, format):
    (rows,) = run_images(EncodedImage(encode_image(draw_markers(SIZE, [(8, 8)], [(80, 8)]), format), format, *SIZE))
    assert rows[:, [0, 5]].tolist() == [[4, 0], [76, 1]]


def test_every_anchor_can_be_a_candidate(run_images):
    (rows,) = run_images(np.full((640, 640, 3), (255, 0, 0), np.uint8))
    assert len(rows) == 80 * 80


def test_a_tile_is_cut_at_its_origin_and_padded(run_images):
    (rows,) = run_images(draw_markers((800, 200), [(792, 192)]), size=(800, 200), origin=(320, -40))
    assert list_boxes(rows) == get_marker_boxes([(472, 232)])


def test_exif_orientation_is_applied(run_images):
    upright = draw_markers((640, 320), [(16, 8)])
    (rows,) = run_images(
        EncodedImage(encode_image(np.rot90(upright), "JPEG"), "JPEG", 320, 640, orientation=6), size=(640, 320)
    )
    assert list_boxes(rows) == get_marker_boxes([(16, 8)])


@pytest.mark.parametrize("stored", [(400, 400), (1000, 1000), (2560, 2560), (500, 900)])
def test_resampling_matches_opencv(run_images, stored):
    pixels = cv2.GaussianBlur(draw_canopy(*stored, seed=3), (0, 0), 1)
    pixels[..., 0] = pixels[..., 0] // 4 + 180  # so that scores lie on the steep part of the sigmoid
    pixels[..., 1] //= 8
    expected = cv2.resize(cv2.resize(pixels, np.minimum(stored, SIZE), interpolation=cv2.INTER_AREA), SIZE)
    (actual,), (reference,) = (
        run_images(pixels, origin=(-8, 16), confidence=0),
        run_images(expected, origin=(-8, 16), confidence=0),
    )
    assert reference[:, 4].std() > 0.05
    assert np.abs(actual[:, 4] - reference[:, 4]).max() < 0.03


def decode_jpegs(runtime, files, size=SIZE):
    return runtime.decode_images(
        [InferenceRequest("", EncodedImage(file, "JPEG", *size), size, [], 0) for file in files]
    )


def test_a_damaged_image_fails_alone(runtime):
    intact = encode_image(draw_canopy(*SIZE, seed=0), "JPEG")
    frames = decode_jpegs(runtime, [intact, intact[: len(intact) // 2] + EOI, intact])
    assert [isinstance(frame, BadImage) for frame in frames] == [False, True, False]


def test_a_damaged_jpeg_never_shows_the_previous_image(runtime, run_images):
    red = EncodedImage(encode_image(np.full((640, 640, 3), (255, 0, 0), np.uint8), "JPEG"), "JPEG", *SIZE)
    assert [len(rows) for rows in run_images(*[red] * 4)] == [80 * 80] * 4  # its buffers are now free
    intact = encode_image(draw_canopy(*SIZE, seed=0), "JPEG")
    files = [intact[: len(intact) * tenths // 10] + EOI for tenths in (1, 3, 6, 9)]
    assert all(isinstance(frame, BadImage) for frame in decode_jpegs(runtime, files))


def damage_file(file, random):
    """Apply one kind of damage at a random offset, which is in the header one time in eight."""
    offset = random.integers(2, 700 if random.random() < 1 / 8 else len(file) - 2)
    head, tail, length = file[:offset], file[offset:], random.choice([1, 2, 7, 64, 4096])
    variants = (
        head + EOI,
        head + bytes(len(tail) - 2) + EOI,
        head + bytes([tail[0] ^ 1 << random.integers(8)]) + tail[1:],
        head + bytes(length) + tail[length:],
        head + random.bytes(length) + tail[length:],
        head + tail[length:],
        head + tail[:length] + tail,
        file[: -2 - length] + EOI,
    )
    return variants[random.integers(len(variants))]


@pytest.mark.parametrize("encoding", JPEG_ENCODINGS, ids=str)
def test_intact_jpegs_stay_on_the_device_and_damaged_ones_get_the_cpu_verdict(runtime, monkeypatch, encoding):
    size, random, fallback_counts = (331, 250), np.random.default_rng(0), []
    pixels = draw_canopy(*size, seed=0)
    pixels[200:] = 0
    intact = encode_image(pixels, "JPEG", **encoding)
    monkeypatch.setattr(runtime, "on_fallback", fallback_counts.append)
    assert not isinstance(decode_jpegs(runtime, [intact], size)[0], BadImage)
    assert fallback_counts == []
    for _ in range(40):
        files = [damage_file(intact, random) for _ in range(runtime.decode_batch_size)]
        requests = [InferenceRequest("", EncodedImage(file, "JPEG", *size), size, [], 0) for file in files]
        expected = [isinstance(decode_on_cpu(request), BadImage) for request in requests]
        assert [isinstance(frame, BadImage) for frame in runtime.decode_images(requests)] == expected


@pytest.mark.parametrize("encoding", [{"keep_rgb": True}, {"progressive": True}, {"subsampling": "4:2:2"}], ids=str)
def test_unusual_jpeg_encodings_keep_their_colours(run_images, encoding):
    file = encode_image(draw_markers(SIZE, [(8, 8)], [(80, 8)]), "JPEG", **encoding)
    (rows,) = run_images(EncodedImage(file, "JPEG", *SIZE))
    assert rows[:, [0, 5]].tolist() == [[4, 0], [76, 1]]


@pytest.mark.parametrize(
    "padding", [bytes(3), bytes(64), bytes(100_000), b"\xff" * 65, bytes(64) + b"\xff" * 5], ids=len
)
def test_padding_before_the_end_marker_changes_nothing(run_images, padding):
    file = encode_image(draw_markers(SIZE, make_lattice(5)), "JPEG")
    (rows,) = run_images(EncodedImage(file[:-2] + padding + EOI, "JPEG", *SIZE))
    assert list_boxes(rows) == get_marker_boxes(make_lattice(5))


def test_padding_between_header_segments_changes_nothing_and_hides_no_damage(runtime, run_images):
    file = encode_image(draw_markers(SIZE, make_lattice(5)), "JPEG").replace(b"\xff\xdb", bytes(16) + b"\xff\xdb", 1)
    (rows,) = run_images(EncodedImage(file, "JPEG", *SIZE))
    assert list_boxes(rows) == get_marker_boxes(make_lattice(5))
    assert isinstance(decode_jpegs(runtime, [file[:-500] + EOI])[0], BadImage)


def test_a_jpeg_whose_end_was_overwritten_with_zeros_is_refused(runtime):
    intact = encode_image(draw_canopy(*SIZE, seed=0), "JPEG")
    for length in (100, 1000, 30_000):
        assert isinstance(decode_jpegs(runtime, [intact[:-length] + bytes(length) + EOI])[0], BadImage)


def test_only_jpegs_that_a_gpu_leaves_to_the_cpu_are_counted(runtime, run_images, monkeypatch):
    counts, pixels = [], draw_markers(SIZE)
    monkeypatch.setattr(runtime, "on_fallback", counts.append)
    jpeg, png = (EncodedImage(encode_image(pixels, format), format, *SIZE) for format in ("JPEG", "PNG"))
    run_images(jpeg, png, replace(jpeg, orientation=3))
    assert (runtime.jpeg_decoder, counts) == (
        ("libjpeg-turbo", []) if runtime.device == "cpu" else ("nvImageCodec", [1])
    )


@pytest.mark.parametrize("tile", [(704, 704), (1664, 96), (1472, 1664)])
def test_wide_tiles_are_processed_to_their_last_corner(run_images, tile):
    corners = [[(0, 0), (tile[0] - 8 * back, tile[1] - 8)] for back in (1, 2)]
    actual = run_images(*(draw_markers(tile, points) for points in corners), size=tile, tile=tile)
    assert [list_boxes(rows) for rows in actual] == [get_marker_boxes(points) for points in corners]


def test_a_png_is_decoded_exactly_and_silently_whatever_its_metadata(capfd):
    pixels = draw_canopy(*SIZE, seed=0)
    without_iend = encode_image(pixels)[:-12]
    files = [encode_image(pixels), encode_image(pixels, icc_profile=b"not a profile"), without_iend]
    assert all(np.array_equal(decode_image(EncodedImage(file, "PNG", *SIZE)), pixels) for file in files)
    with pytest.raises(BadImage):
        decode_image(EncodedImage(files[0][:5000], "PNG", *SIZE))
    assert not capfd.readouterr().err


def test_enlarging_tile_by_tile_matches_enlarging_the_whole():
    pixels, tile = draw_canopy(700, 500, seed=0), np.empty((640, 640, 3), np.uint8)
    HostFrame.from_request(InferenceRequest("", pixels, (1400, 1250), [], 0)).cut_tile(700, 600, tile)
    assert np.abs(tile.astype(int) - cv2.resize(pixels, (1400, 1250))[600:1240, 700:1340]).max() <= 1


@pytest.mark.parametrize("version", ["8.6.1", "10.16.1", "11.4.0"])
def test_the_contract_holds_on_a_simulated_device(simulate_gpu, version, request):
    env = os.environ | simulate_gpu().env | {"SIMULATED_TENSORRT": version}
    selection = "gpu" if version.startswith("10") else "gpu and each_tile"
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", request.path, "-k", selection]
    child = subprocess.run(command, env=env, capture_output=True, text=True)
    assert child.returncode == 0 and "skipped" not in child.stdout, child.stdout
