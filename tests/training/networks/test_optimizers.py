import copy

import pytest

pytest.importorskip("torch")

import torch

from crowncount.training.networks.optimizers import make_optimizer
from crowncount.training.recipe import Recipe


def apply_step(layer, optimizer, seed):
    torch.manual_seed(seed)
    # Far stronger in some channels, as real gradients are.
    layer.weight.grad = torch.randn_like(layer.weight) * torch.logspace(0, 1, len(layer.weight)).view(-1, 1, 1, 1)
    layer.bias.grad = torch.ones_like(layer.bias)
    optimizer.step()


@pytest.mark.parametrize("shape", [(32, 16, 3), (16, 128, 1)])
def test_muon_orthogonalises_kernel_updates_and_uses_adamw_for_biases(shape):
    layer = torch.nn.Conv2d(*shape)
    before = copy.deepcopy(layer)
    apply_step(layer, make_optimizer(layer, Recipe(optimizer="muon", lr=0.1, weight_decay=0)), 0)
    change = (layer.weight - before.weight).detach().flatten(1)
    assert torch.linalg.cond(change) < 2
    assert change.square().mean().sqrt() == pytest.approx(0.2 * 0.1, rel=0.2)
    torch.testing.assert_close(layer.bias, before.bias - 0.1)


def test_muon_resumes_exactly_from_a_saved_state():
    layer, recipe = torch.nn.Conv2d(16, 16, 3), Recipe(optimizer="muon")
    optimizer = make_optimizer(layer, recipe)
    apply_step(layer, optimizer, 0)
    clone = copy.deepcopy(layer)
    restored = make_optimizer(clone, recipe)
    restored.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    apply_step(layer, optimizer, 1)
    apply_step(clone, restored, 1)
    torch.testing.assert_close(clone.state_dict(), layer.state_dict(), rtol=0, atol=0)
