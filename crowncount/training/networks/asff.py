"""The adaptively spatial feature fusion (ASFF) head of YOLOv11-OAM."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from ultralytics.nn.modules import Conv, Detect

WEIGHT_CHANNELS = 8
OWN_LEVEL_LOGIT = 4.0


def _build_resizer(channels: Sequence[int], source: int, target: int) -> nn.Module:
    """Build the layer that resizes level `source` to `target`. Its convolution runs at the coarser of the two sizes."""
    if source == target:
        return nn.Identity()
    factor = 2 ** abs(source - target)
    conv = Conv(channels[source], channels[target], 1)
    if source < target:
        return nn.Sequential(nn.MaxPool2d(factor), conv)
    return nn.Sequential(conv, nn.Upsample(scale_factor=factor, mode="nearest"))


class ASFF(nn.Module):
    """Blends every level into one, pixel by pixel. At first it passes its own level through almost unchanged."""

    def __init__(self, channels: Sequence[int], level: int) -> None:
        super().__init__()
        width, levels = channels[level], len(channels)
        self.resizers = nn.ModuleList(_build_resizer(channels, source, level) for source in range(levels))
        self.squeezers = nn.ModuleList(Conv(width, WEIGHT_CHANNELS, 1) for _ in range(levels))
        self.logits = nn.Conv2d(WEIGHT_CHANNELS * levels, levels, 1)
        self.output = nn.Conv2d(width, width, 1, bias=False)
        nn.init.normal_(self.logits.weight, std=0.01)
        self.logits.bias = nn.Parameter(OWN_LEVEL_LOGIT * torch.eye(levels)[level].clone())
        nn.init.dirac_(self.output.weight)

    def forward(self, levels: Sequence[Tensor]) -> Tensor:
        resized = [resize(level) for resize, level in zip(self.resizers, levels, strict=True)]
        squeezed = [squeeze(level) for squeeze, level in zip(self.squeezers, resized, strict=True)]
        weights = self.logits(torch.cat(squeezed, 1)).softmax(1)
        first, *others = (level * weights[:, index : index + 1] for index, level in enumerate(resized))
        return self.output(sum(others, first))


class ASFFHead(Detect):
    """The stock class and box branches, each fed a blend of all three levels."""

    def __init__(self, stock: Detect) -> None:
        channels = [branch.get_parameter("0.conv.weight").shape[1] for branch in stock.cv2]
        super().__init__(stock.nc, stock.reg_max, ch=channels)
        self.cv2, self.cv3, self.stride = stock.cv2, stock.cv3, stock.stride
        self.fusions = nn.ModuleList(ASFF(channels, level) for level in range(len(channels)))

    def forward(self, x: list[Tensor]) -> Any:
        return super().forward([fusion(x) for fusion in self.fusions])
