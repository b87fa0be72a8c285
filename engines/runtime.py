"""The requests that a runtime receives, and the interface that it implements."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from crowncount.engines.graph.canonical import SCORE_ROW
from crowncount.engines.model import Model
from crowncount.errors import CrowncountError

PADDING_VALUE = 114  # the grey that YOLO models are trained to see beyond an image
Precision = Literal["int8", "bf16", "fp16", "fp32"]
Size = tuple[int, int]  # a width and a height
STANDARD_TILE_PIXELS = 640 * 640


@dataclass(slots=True)
class EncodedImage:
    """An image file, with the fields of its header."""

    data: bytes | memoryview
    format: str  # as Pillow names it
    width: int  # as stored, before `orientation` is applied
    height: int
    mode: str = "RGB"
    orientation: int = 1


@dataclass(slots=True)
class InferenceRequest:
    """Resample an upright image to `size`, cut a tile at each of `origins`, and find the candidates in each."""

    model: str  # its SHA-256
    image: EncodedImage | np.ndarray  # pixels are uint8 RGB, [height, width, 3]
    size: Size
    origins: list[tuple[int, int]]  # left and top; what lies outside the image is padded
    confidence: float
    deadline: float | None = None  # on time.monotonic(): the request is refused if it cannot start by then
    background: bool = False  # runs at a lower priority
    caller: str = ""  # the queues serve callers round-robin
    tile_size: Size | None = None  # of wide tiles; None for the model's own size

    @property
    def pixel_count(self) -> int:
        return self.image.width * self.image.height if isinstance(self.image, EncodedImage) else self.image.size // 3

    @property
    def tile_load(self) -> int:
        """The number of standard tiles that one of its tiles counts as."""
        return -(-self.tile_size[0] * self.tile_size[1] // STANDARD_TILE_PIXELS) if self.tile_size else 1

    @property
    def load(self) -> int:
        return len(self.origins) * self.tile_load


Candidates = list[np.ndarray]  # per tile, float32 rows of left, top, right, bottom, score and class, in tile pixels


class InputTile(NamedTuple):
    frame: Any  # what `Runtime.decode_images` returned
    left: int
    top: int
    confidence: float


class Runtime(Protocol):
    backend: str
    device: str
    jpeg_decoder: str  # the library that decodes them
    on_fallback: Callable[
        [int], object
    ]  # is called with the number of JPEGs whenever the CPU decodes in place of a GPU
    stream_count: int  # batches that can run at once
    max_batch_size: int
    decode_thread_count: int  # threads that should call `decode_images`
    decode_batch_size: int  # the maximum number of images in one call of `decode_images`

    def load_model(self, model: Model) -> None:
        """Make the model ready to run, and check it."""

    def warm_model(self, model_hash: str) -> None:
        """Do the set-up that a long-running service benefits from. Call it before the model's first batch."""

    def get_precision(self, model_hash: str) -> Precision:
        """Return the arithmetic that a loaded model's network runs in."""

    def unload_model(self, model_hash: str) -> None:
        """Free a model that has no pending requests."""

    def decode_images(self, requests: Sequence[InferenceRequest]) -> list[Any | CrowncountError]:
        """Decode each image into a frame that tiles can be cut from. An image that fails gives its error."""

    def run_batch(
        self, stream_index: int, model_hash: str, tiles: Sequence[InputTile], size: Size | None = None
    ) -> Candidates:
        """Run one batch, of wide tiles if a size is given. Each stream is used by one thread at a time."""

    def close(self) -> None: ...


def select_candidates(anchors: np.ndarray, confidences: Sequence[float]) -> Candidates:
    """Copy each tile's candidates out of the graph's output. A batch shares the calls, which release the GIL."""
    keep_mask = anchors[:, SCORE_ROW] >= np.array(confidences, np.float32)[:, None]
    tiles, anchor_indices = np.divmod(np.flatnonzero(keep_mask), anchors.shape[2])
    rows = anchors[tiles, :, anchor_indices]
    starts = tiles.searchsorted(np.arange(len(anchors) + 1)).tolist()
    return [rows[start:end] for start, end in pairwise(starts)]
