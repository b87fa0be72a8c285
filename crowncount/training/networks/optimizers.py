"""Builds the optimiser that a recipe names."""

import torch
from torch import Tensor
from ultralytics.optim.muon import muon_update

from crowncount.training.recipe import Recipe

ADAMW_STEP_RMS = 0.2
MIN_KERNEL_CHANNELS = 16


class Muon(torch.optim.AdamW):
    """Muon's orthogonalised steps for convolution kernels, and AdamW's for all else.

    PyTorch's own Muon takes no kernels, and Ultralytics' pairs it with SGD.
    """

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            kernels = [weight for weight in group["params"] if weight.grad is not None and _is_wide_kernel(weight)]
            if not kernels:
                continue
            for kernel in kernels:
                if not self.state[kernel]:  # AdamW reads `step` from a restored state
                    self.state[kernel] = {"exp_avg": torch.zeros_like(kernel), "step": torch.tensor(0.0)}
            momenta = [self.state[kernel]["exp_avg"] for kernel in kernels]
            updates = muon_update([kernel.grad for kernel in kernels], momenta, group["betas"][0])
            for kernel, update in zip(kernels, updates, strict=True):
                kernel.mul_(1 - group["lr"] * group["weight_decay"])
                # Sized like a step of AdamW, so that one learning rate serves both.
                kernel.sub_(update, alpha=group["lr"] * ADAMW_STEP_RMS * max(len(kernel), kernel[0].numel()) ** 0.5)
                kernel.grad = None
        super().step()


def _is_wide_kernel(weight: Tensor) -> bool:
    return weight.ndim == 4 and min(weight.shape[:2]) >= MIN_KERNEL_CHANNELS


def make_optimizer(network: torch.nn.Module, recipe: Recipe) -> torch.optim.Optimizer:
    trainable = [weight for weight in network.parameters() if weight.requires_grad]
    groups = [
        {"params": [weight for weight in trainable if weight.ndim > 1], "weight_decay": recipe.weight_decay},
        {"params": [weight for weight in trainable if weight.ndim == 1], "weight_decay": 0.0},
    ]
    if recipe.optimizer == "sgd":
        return torch.optim.SGD(groups, recipe.lr, recipe.momentum, nesterov=True, foreach=True)
    optimizer_class = {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW, "muon": Muon}[recipe.optimizer]
    return optimizer_class(groups, recipe.lr, (recipe.momentum, 0.999), foreach=True)
