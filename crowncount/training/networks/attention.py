"""CMEA and DPSA, the attention blocks of YOLOv8n-CMEA-DPSA."""

import torch
from torch import Tensor, nn
from torch.nn import functional
from ultralytics.nn.modules import C2f, Conv

KERNELS = (3, 5, 7, 9)
DILATIONS = (1, 3, 5, 7)


class AttentionSigmoid(nn.Sigmoid):
    """The sigmoid that produces an attention map. It has its own type so that MDF-Loss can find the maps."""


def _build_bottleneck(channels: int) -> nn.Sequential:
    hidden = max(channels // 8, 4)
    return nn.Sequential(nn.Conv2d(channels, hidden, 1), nn.ReLU(), nn.Conv2d(hidden, channels, 1))


def _build_fusion(channels_in: int, channels_out: int) -> Conv:
    """Build a 1x1 convolution with a small initial output, so that a new block barely changes a trained network."""
    fusion = Conv(channels_in, channels_out, 1)
    nn.init.constant_(fusion.bn.weight, 0.1)
    return fusion


def _pool_globally(x: Tensor) -> tuple[Tensor, Tensor]:
    return x.mean((2, 3), keepdim=True), x.amax((2, 3), keepdim=True)


class ChannelAttention(nn.Module):
    """x * sigmoid(MLP(avgpool) + MLP(maxpool))."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.mlp = _build_bottleneck(channels)
        self.gate = AttentionSigmoid()

    def compute_descriptors(self, x: Tensor) -> tuple[Tensor, ...]:
        return _pool_globally(x)

    def forward(self, x: Tensor) -> Tensor:
        # The descriptors are concatenated so that the MLP runs once.
        return x * self.gate(self.mlp(torch.cat(self.compute_descriptors(x), 2)).sum(2, keepdim=True))


class DynamicPoolingAttention(ChannelAttention):
    """Channel attention with a third descriptor: a * avgpool + (1 - a) * maxpool, where a = sigmoid(W avgpool)."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels)
        self.share = nn.Conv2d(channels, channels, 1)

    def compute_descriptors(self, x: Tensor) -> tuple[Tensor, ...]:
        average, peak = _pool_globally(x)
        return average, peak, peak + self.share(average).sigmoid() * (average - peak)


class SpatialAttention(nn.Module):
    """x * sigmoid(Conv([mean over channels; max over channels]))."""

    def __init__(self) -> None:
        super().__init__()
        self.conv = nn.Conv2d(2, 1, 7, padding=3)
        self.gate = AttentionSigmoid()

    def forward(self, x: Tensor) -> Tensor:
        return x * self.gate(self.conv(torch.cat((x.mean(1, keepdim=True), x.amax(1, keepdim=True)), 1)))


class MultiScaleDepthwise(nn.Module):
    """The sum of four depthwise convolutions, computed as one: convolution is linear in its kernel."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.kernels = nn.ParameterList(torch.randn(channels, 1, size, size) / (2 * size) for size in KERNELS)

    def merge_kernels(self) -> Tensor:
        padded = [functional.pad(kernel, [(KERNELS[-1] - kernel.shape[-1]) // 2] * 4) for kernel in self.kernels]
        return torch.stack(padded).sum(0)

    def forward(self, x: Tensor) -> Tensor:
        return functional.conv2d(x, self.merge_kernels(), padding=KERNELS[-1] // 2, groups=x.shape[1])

    def to_conv2d(self) -> nn.Conv2d:
        """Return an equivalent convolution with a constant kernel, which TensorRT requires."""
        channels = len(self.kernels[0])
        conv = nn.Conv2d(channels, channels, KERNELS[-1], padding=KERNELS[-1] // 2, groups=channels, bias=False)
        conv.weight = nn.Parameter(self.merge_kernels().detach(), requires_grad=False)
        return conv


class CMEA(nn.Module):
    """Convolutional multi-scale enhancement attention, as a residual block."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.scales: nn.Module = MultiScaleDepthwise(channels)
        self.fusion = _build_fusion(channels, channels)
        self.channel = ChannelAttention(channels)
        self.spatial = SpatialAttention()

    def forward(self, x: Tensor) -> Tensor:
        return x + self.spatial(self.channel(self.fusion(self.scales(x))))


class DPSA(nn.Module):
    """Dynamic pooling synergy attention, as a residual block."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        width = channels // 8
        self.channel = DynamicPoolingAttention(channels)
        self.branches = nn.ModuleList(Conv(channels, width, 3, d=dilation) for dilation in DILATIONS)
        self.fusion = _build_fusion(width * len(DILATIONS), channels)
        self.spatial = SpatialAttention()

    def forward(self, x: Tensor) -> Tensor:
        weighted = self.channel(x)
        return x + self.spatial(self.fusion(torch.cat([branch(weighted) for branch in self.branches], 1)))


class AttendedC2f(C2f):
    """A C2f followed by an attention block. The C2f's weights keep their stock names."""

    def __init__(self, stock: C2f, block: type[CMEA] | type[DPSA]) -> None:
        nn.Module.__init__(self)
        self.c, self.cv1, self.cv2, self.m = stock.c, stock.cv1, stock.cv2, stock.m
        self.attention = block(stock.cv2.conv.out_channels)

    def forward(self, x: Tensor) -> Tensor:
        return self.attention(self.forward_split(x))
