"""Extracts frames from video, skipping blurred and repeated ones."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from crowncount.errors import BadInput, UnsupportedFormat
from crowncount.training.dataset.images import fit_size, write_rgb
from crowncount.training.dataset.writing import StemAllocator, create_directory_atomically

VIDEO_SUFFIXES = (".mp4", ".mov", ".m4v", ".avi", ".mkv", ".mts", ".webm")

# Frames are downsampled: at full size, sensor noise would count as detail and a drone's drift as a new view.
SHARPNESS_SIDE_PX = 1280
SSIM_SIDE_PX = 256
WINDOW_RADIUS_FRAMES = 7


@dataclass
class VideoFrameCounts:
    video: Path
    written: int = 0
    blurred: int = 0
    repeated: int = 0
    warning: str | None = None


class _VideoFrame(NamedTuple):
    number: int
    rgb: np.ndarray
    grey: np.ndarray
    sharpness: float


def extract_frames(
    videos: Sequence[Path], output_directory: Path, *, fps: float = 3, max_ssim: float = 0.8, min_sharpness: float = 0.5
) -> list[VideoFrameCounts]:
    """Write `fps` frames for each second of each video.

    A frame is left out if it is less than `min_sharpness` times as sharp as the frames around it, or if its SSIM
    with the last frame kept is above `max_ssim`.
    """
    if not fps > 0:
        raise BadInput("`fps` must be above 0.")
    for video in videos:
        _open_video(video).release()
    names = StemAllocator()
    video_counts = [VideoFrameCounts(video) for video in videos]
    with create_directory_atomically(output_directory) as temp_directory:
        for counts in video_counts:
            stem = names.claim_stem(counts.video.stem)
            previous = None
            for frame, median_sharpness in _pair_with_median_sharpness(_sample_frames(counts, fps)):
                thumbnail = _downsample_frame(frame.grey, SSIM_SIDE_PX)
                if frame.sharpness < min_sharpness * median_sharpness:
                    counts.blurred += 1
                elif previous is not None and min(compute_ssim(thumbnail, previous), 1) > max_ssim:
                    counts.repeated += 1
                else:
                    write_rgb(temp_directory / f"{stem}_frame{frame.number:06d}.jpg", frame.rgb)
                    counts.written += 1
                    previous = thumbnail
    return video_counts


def compute_ssim(first: np.ndarray, second: np.ndarray) -> float:
    """Return the mean SSIM of two 8-bit grey images, with the window and constants of Wang et al. (2004)."""

    def compute_local_mean(values: np.ndarray) -> np.ndarray:
        return cv2.GaussianBlur(values, (11, 11), 1.5)

    x, y = first.astype(np.float64), second.astype(np.float64)
    c1, c2 = (0.01 * 255) ** 2, (0.03 * 255) ** 2
    mean_x, mean_y = compute_local_mean(x), compute_local_mean(y)
    product, squares = mean_x * mean_y, mean_x**2 + mean_y**2
    covariance, variances = compute_local_mean(x * y) - product, compute_local_mean(x * x + y * y) - squares
    return float(np.mean((2 * product + c1) * (2 * covariance + c2) / ((squares + c1) * (variances + c2))))


def measure_sharpness(grey: np.ndarray) -> float:
    """Return the lowest directional detail divided by the contrast, because motion blurs only one direction."""
    kernels = [np.array([[1, -2, 1]]), np.diag([1, -2, 1])]
    kernels += [np.rot90(kernel) for kernel in kernels]
    detail = min(cv2.filter2D(grey, cv2.CV_32F, kernel.astype(np.float32)).var() for kernel in kernels)
    return float(detail / (grey.var() + 1))


def _downsample_frame(grey: np.ndarray, side: int) -> np.ndarray:
    height, width = grey.shape
    return cv2.resize(grey, fit_size(width, height, min(side, max(grey.shape))), interpolation=cv2.INTER_AREA)


def _open_video(video: Path) -> cv2.VideoCapture:
    if not video.is_file():
        raise BadInput(f"{video} is not a file.")
    if video.suffix.lower() not in VIDEO_SUFFIXES:
        raise UnsupportedFormat(f"{video} is not a video: give one of {', '.join(VIDEO_SUFFIXES)}.")
    capture = cv2.VideoCapture(str(video.absolute()), cv2.CAP_FFMPEG)
    if not capture.isOpened():
        raise BadInput(f"{video} cannot be decoded: it is damaged, truncated, or in a codec that OpenCV lacks.")
    return capture


def _sample_frames(counts: VideoFrameCounts, fps: float) -> Iterator[_VideoFrame]:
    capture = _open_video(counts.video)
    declared_frames = int(capture.get(cv2.CAP_PROP_FRAME_COUNT))
    number, last_slot = 0, -1
    while capture.grab():
        # Timestamps are used because the frame rate may vary. The extra millisecond allows for their rounding.
        slot = int((capture.get(cv2.CAP_PROP_POS_MSEC) + 1) / 1000 * fps)
        if slot != last_slot:
            decoded, bgr = capture.retrieve()
            if not decoded:
                break
            grey = _downsample_frame(cv2.cvtColor(bgr, cv2.COLOR_BGR2GRAY), SHARPNESS_SIDE_PX)
            yield _VideoFrame(number, cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB), grey, measure_sharpness(grey))
        number, last_slot = number + 1, slot
    capture.release()
    if number == 0:
        raise BadInput(f"No frame of {counts.video} can be decoded.")
    if number < 0.98 * declared_frames:  # some containers only estimate their length
        counts.warning = f"{counts.video} ends after {number} of its {declared_frames} frames: it may be truncated."


def _pair_with_median_sharpness(frames: Iterable[_VideoFrame]) -> Iterator[tuple[_VideoFrame, float]]:
    """Pair each frame with the median sharpness of its neighbours, because no fixed threshold suits all scenes."""
    pending: deque[_VideoFrame] = deque()
    window: deque[float] = deque(maxlen=2 * WINDOW_RADIUS_FRAMES + 1)
    for frame in frames:
        pending.append(frame)
        window.append(frame.sharpness)
        if len(pending) > WINDOW_RADIUS_FRAMES:
            yield pending.popleft(), float(np.median(window))
    for frame in pending:
        yield frame, float(np.median(window))
