import cv2
import numpy as np
import pytest
from PIL import Image

from crowncount.errors import BadInput
from crowncount.training.dataset.cutting.video import compute_ssim, extract_frames
from tests.training.dataset.factories import make_canopy, write_file

GROUND = make_canopy(1500, 120)


def write_video(path, frames, fps=3):
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"MJPG"), fps, (160, 120))
    for rgb in frames:
        writer.write(cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR))
    writer.release()
    return path


def make_frames(count):
    return [GROUND[:, 20 * step : 20 * step + 160] for step in range(count)]


def list_frame_numbers(directory):
    return [int(path.stem[-6:]) for path in sorted(directory.iterdir())]


def test_three_frames_are_taken_from_each_second_in_their_own_colours(tmp_path):
    extract_frames([write_video(tmp_path / "a.AVI", make_frames(60), fps=30)], tmp_path / "out")
    assert list_frame_numbers(tmp_path / "out") == [0, 10, 20, 30, 40, 50]
    colour = np.mean(Image.open(tmp_path / "out/a_frame000000.jpg"), axis=(0, 1))
    assert colour == pytest.approx(GROUND[:, :160].mean(axis=(0, 1)), abs=3)


def test_blurred_and_repeated_frames_are_skipped(tmp_path):
    frames = make_frames(12)
    frames[0], frames[3] = cv2.GaussianBlur(frames[0], (0, 0), 2), cv2.blur(frames[3], (9, 1))
    frames[7:10] = [frames[6]] * 3
    (counts,) = extract_frames([write_video(tmp_path / "a.avi", frames)], tmp_path / "out")
    assert list_frame_numbers(tmp_path / "out") == [1, 2, 4, 5, 6, 10, 11]
    assert (counts.written, counts.blurred, counts.repeated, counts.warning) == (7, 2, 3, None)


def test_truncated_video_is_reported(tmp_path):
    video = write_video(tmp_path / "a.avi", make_frames(20))
    video.write_bytes(video.read_bytes()[: video.stat().st_size // 2])
    assert "of its 20 frames" in extract_frames([video], tmp_path / "out")[0].warning


@pytest.mark.parametrize(("name", "cause"), [("b.mp4", "cannot be decoded"), ("b.txt", "not a video")])
def test_one_bad_file_fails_before_any_output(tmp_path, name, cause):
    with pytest.raises(BadInput, match=cause):
        extract_frames(
            [write_video(tmp_path / "a.avi", make_frames(2)), write_file(tmp_path / name, "words")], tmp_path / "out"
        )
    assert not (tmp_path / "out").exists()


def test_ssim_follows_its_formula():
    dark, light = np.full((20, 20), 50, np.uint8), np.full((20, 20), 100, np.uint8)
    assert compute_ssim(dark, light) == pytest.approx((2 * 50 * 100 + 2.55**2) / (50**2 + 100**2 + 2.55**2))
    board = (np.indices((20, 20)).sum(axis=0) % 2 * 200).astype(np.uint8)
    assert compute_ssim(board, board) == pytest.approx(1)
    assert compute_ssim(board, 200 - board) == pytest.approx((7.65**2 - 2 * 100**2) / (7.65**2 + 2 * 100**2), abs=1e-4)
