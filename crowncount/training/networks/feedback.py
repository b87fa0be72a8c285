"""Reweights the class loss, so that one threshold counts correctly in both easy and ambiguous imagery.

Cross-entropy trains a score to be the probability that one particular box is right. Where crowns merge or are blurred,
that probability is divided among competing boxes, none passes the threshold, and the count is too low. Each batch is
therefore counted as serving would count it. Where the count is too low, labelled crowns get more weight and the
background less; where it is too high, the reverse.
"""

from typing import NamedTuple

from torch import Tensor
from torch.nn import functional
from torchvision.ops import batched_nms

CELL_PX = 32
WINDOW_CELLS = 7
PRIOR_CROWNS = 1.5  # added to both counts, or one stray box on bare ground would be an infinite error
MAX_WEIGHT_FACTOR = 4.0


class BatchCrowns(NamedTuple):
    """A batch's detected or labelled crowns."""

    images: Tensor
    boxes: Tensor  # left, top, right and bottom, in pixels
    weights: Tensor

    def count_in_windows(self, shape: tuple[int, int, int]) -> Tensor:
        """Count the crowns in the window around each cell of a grid of [images, rows, columns]."""
        x, y = ((self.boxes[:, :2] + self.boxes[:, 2:]) / (2 * CELL_PX)).long().T
        cells = self.images.long(), y.clamp(0, shape[1] - 1), x.clamp(0, shape[2] - 1)
        grid = self.weights.new_zeros(shape).index_put_(cells, self.weights, accumulate=True)
        return functional.avg_pool2d(grid[:, None], WINDOW_CELLS, 1, WINDOW_CELLS // 2, divisor_override=1)


class CountFeedback(NamedTuple):
    gain: float
    confidence: float
    iou: float

    def compute_factors(
        self, candidates: BatchCrowns, scores: Tensor, labelled: BatchCrowns, shape: tuple[int, int, int]
    ) -> Tensor:
        """Return, for each cell, the factor that multiplies the background's loss and divides the crowns' loss."""
        keep_indices = batched_nms(candidates.boxes, scores, candidates.images, self.iou)
        detected = BatchCrowns(*(column[keep_indices] for column in candidates))
        ratio = (detected.count_in_windows(shape) + PRIOR_CROWNS) / (labelled.count_in_windows(shape) + PRIOR_CROWNS)
        return (ratio ** (self.gain / 2)).clamp(1 / MAX_WEIGHT_FACTOR, MAX_WEIGHT_FACTOR)
