"""Omni-dimensional dynamic convolution, in a form that exports with a dynamic batch."""

import torch
from torch import Tensor, nn
from torch.nn import functional
from ultralytics.nn.modules import Conv

CANDIDATES = 4


class ODConv(nn.Module):
    """Replaces a stock convolution, and initially computes nearly the same function.

    Each candidate kernel is the stock kernel plus an offset, so that stock weights load under their own names.
    """

    def __init__(self, stock: Conv) -> None:
        super().__init__()
        self.conv, self.bn, self.act = stock.conv, stock.bn, stock.act
        outputs, inputs, self.size, _ = self.conv.weight.shape
        self.offsets = nn.Parameter(torch.randn(CANDIDATES, *self.conv.weight.shape) * 1e-3)
        self.sections = [self.size**2, inputs, outputs, CANDIDATES]
        hidden = max(inputs // 16, 16)
        logits = nn.Linear(hidden, sum(self.sections))
        nn.init.normal_(logits.weight, std=0.01)
        nn.init.zeros_(logits.bias)
        self.attend = nn.Sequential(nn.Linear(inputs, hidden), nn.ReLU(), logits)

    def compute_attentions(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return each image's weights over kernel positions, input channels, output channels and candidates."""
        positions, inputs, outputs, candidates = self.attend(x.mean((2, 3))).split(self.sections, 1)
        # Doubled, so that a logit of zero leaves the kernel as it is.
        return 2 * positions.sigmoid(), 2 * inputs.sigmoid(), 2 * outputs.sigmoid(), candidates.softmax(1)

    def convolve(self, x: Tensor) -> Tensor:
        """Apply one kernel per image, as a batched matrix product with the image's patches."""
        positions, inputs, outputs, candidates = self.compute_attentions(x)
        _, channels_in, channels_out, _ = self.sections
        stride, padding = self.conv.stride[0], self.conv.padding[0]
        height, width = ((int(side) + 2 * padding - self.size) // stride + 1 for side in x.shape[2:])
        padded = functional.pad(x, [padding] * 4)
        shifted = [
            padded[
                :,
                :,
                row : row + stride * (height - 1) + 1 : stride,
                column : column + stride * (width - 1) + 1 : stride,
            ]
            for row in range(self.size)
            for column in range(self.size)
        ]
        depth = self.size**2 * channels_in
        patches = torch.cat(shifted, 1).reshape(-1, depth, height * width)
        bank = (self.conv.weight + self.offsets).permute(0, 1, 3, 4, 2).reshape(CANDIDATES, -1)
        taps = (positions[:, :, None] * inputs[:, None, :]).reshape(-1, 1, depth)
        kernels = (candidates @ bank).reshape(-1, channels_out, depth) * taps
        return ((kernels @ patches) * outputs[:, :, None]).reshape(-1, channels_out, height, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.act(self.bn(self.convolve(x)))
