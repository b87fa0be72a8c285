import math

import pytest

pytest.importorskip("torch")

import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

from crowncount.training.networks.asff import ASFF
from crowncount.training.networks.attention import (
    CMEA,
    DPSA,
    ChannelAttention,
    Conv,
    DynamicPoolingAttention,
    MultiScaleDepthwise,
    SpatialAttention,
)
from crowncount.training.networks.odconv import ODConv

# One channel whose average is 0.25 and whose maximum is 1.
IMPULSE = torch.tensor([[[[1.0, 0.0], [0.0, 0.0]]]])


@pytest.fixture(autouse=True)
def _no_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def compute_sigmoid(x):
    return 1 / (1 + math.exp(-x))


def measure_receptive_offsets(layer, channels):
    """How far from an impulse, along its row, the layer responds."""
    impulse = torch.zeros(1, channels, 21, 21)
    impulse[..., 10, 10] = 1
    return (layer(impulse)[0, :, 10, 10:].abs().sum(0) > 0).nonzero()[:, 0].tolist()


def test_channel_attention_adds_the_two_pooled_descriptors():
    attention = ChannelAttention(1)
    attention.mlp = nn.Identity()
    assert_close(attention(IMPULSE), IMPULSE * compute_sigmoid(0.25 + 1))


def test_channel_attention_passes_each_descriptor_through_the_same_mlp():
    attention, x = ChannelAttention(16), torch.randn(2, 16, 5, 5)
    pooled = functional.adaptive_avg_pool2d(x, 1), functional.adaptive_max_pool2d(x, 1)
    assert_close(attention(x), x * (attention.mlp(pooled[0]) + attention.mlp(pooled[1])).sigmoid())


def test_dynamic_pooling_adds_a_learned_mix_of_average_and_maximum():
    attention = DynamicPoolingAttention(1)
    attention.mlp = nn.Identity()
    attention.share.weight.fill_(4 * math.log(3))  # a = sigmoid(ln 3) = 0.75
    attention.share.bias.zero_()
    assert_close(attention(IMPULSE), IMPULSE * compute_sigmoid(0.25 + 1 + (0.75 * 0.25 + 0.25 * 1)))


def test_spatial_attention_weighs_the_mean_and_maximum_over_channels():
    attention, x = SpatialAttention(), torch.tensor([1.0, 3.0]).view(1, 2, 1, 1)
    attention.conv.weight[0, :, 3, 3] = torch.tensor([1.0, -0.5])
    attention.conv.bias.zero_()
    assert_close(attention(x), x * compute_sigmoid(2 - 0.5 * 3))


def test_the_merged_kernel_equals_four_parallel_depthwise_convolutions():
    scales, x = MultiScaleDepthwise(4), torch.randn(2, 4, 12, 12)
    assert [kernel.shape[-1] for kernel in scales.kernels] == [3, 5, 7, 9]
    assert_close(scales(x), sum(functional.conv2d(x, kernel, padding="same", groups=4) for kernel in scales.kernels))


def test_dpsa_branches_have_dilations_1_3_5_and_7():
    assert [measure_receptive_offsets(branch, 16) for branch in DPSA(16).eval().branches] == [
        [0, 1],
        [0, 3],
        [0, 5],
        [0, 7],
    ]


@pytest.mark.parametrize("block_class", [CMEA, DPSA])
def test_with_both_gates_half_open_a_block_adds_a_quarter_of_its_features(block_class):
    block, x = block_class(16).eval(), torch.randn(2, 16, 8, 8)
    for weight in (*block.channel.mlp.parameters(), *block.spatial.parameters()):
        weight.zero_()
    if block_class is CMEA:
        features = block.fusion(block.scales(x)) / 2
    else:
        features = block.fusion(torch.cat([branch(x / 2) for branch in block.branches], 1))
    assert_close(block(x) - x, features / 2)


@pytest.mark.parametrize(("stride", "size"), [(1, (6, 6)), (2, (8, 6)), (2, (7, 9))])
def test_odconv_equals_the_usual_form_that_folds_the_batch_into_groups(stride, size):
    layer, x = ODConv(Conv(4, 6, 3, stride)).double(), torch.randn(3, 4, *size).double()
    for weight in layer.parameters():
        weight.normal_()
    positions, inputs, outputs, candidates = layer.compute_attentions(x)
    assert not torch.allclose(candidates[0], candidates[1])
    kernels = (
        candidates.view(3, 4, 1, 1, 1, 1)
        * outputs.view(3, 1, 6, 1, 1, 1)
        * inputs.view(3, 1, 1, 4, 1, 1)
        * positions.view(3, 1, 1, 1, 3, 3)
        * (layer.conv.weight + layer.offsets)
    ).sum(1)
    folded = functional.conv2d(x.view(1, 12, *size), kernels.view(18, 4, 3, 3), stride=stride, padding=1, groups=3)
    assert_close(layer.convolve(x), folded.view(3, 6, *folded.shape[2:]))


@pytest.mark.parametrize(("level", "side"), [(0, 8), (1, 4), (2, 2)])
def test_asff_blends_the_three_levels_by_a_softmax(level, side):
    fusion = ASFF([1, 1, 1], level).eval()
    for resizer in fusion.resizers:
        for name, layer in resizer.named_children():
            if isinstance(layer, Conv):
                setattr(resizer, name, nn.Identity())
    fusion.logits.weight.zero_()
    fusion.logits.bias.copy_(torch.tensor([0.5, 0.3, 0.2]).log() + 7)
    levels = [torch.full((1, 1, size, size), value) for size, value in ((8, 1.0), (4, 10.0), (2, 100.0))]
    assert_close(fusion(levels), torch.full((1, 1, side, side), 0.5 + 3 + 20))
