"""The optimisation state: a network, its optimiser and the moving average of its weights, on one device."""

import math
import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.utils.data import DataLoader
from ultralytics.utils.torch_utils import ModelEMA

from crowncount.engines.hardware import count_usable_cores
from crowncount.errors import BadInput
from crowncount.training.architectures import Activation, Architecture
from crowncount.training.augment.crops import CropBatches
from crowncount.training.networks.feedback import CountFeedback
from crowncount.training.networks.losses import CrownLoss
from crowncount.training.networks.network import DetectionNetwork
from crowncount.training.networks.optimizers import make_optimizer
from crowncount.training.recipe import Recipe

FINAL_LR_FRACTION = 0.01
MAX_GRADIENT_NORM = 10.0
MAX_WORKERS = 8


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if name not in ("cpu", *gpus) and not (name == "cuda" and gpus):
        raise BadInput(f"PyTorch has no device {name!r} here. Choose from: {', '.join(['auto', 'cpu', *gpus])}.")
    return torch.device(name)


def build_seeded_network(
    architecture: Architecture, classes: Sequence[str], seed: int, activation: Activation = "silu"
) -> DetectionNetwork:
    torch.manual_seed(seed)
    return DetectionNetwork(architecture, classes, activation)


def _has_fast_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return bool(torch.cpu._is_avx512_bf16_supported())


def compute_lr_factor(recipe: Recipe, progress: float) -> float:
    """Return the factor on the recipe's learning rate when the fraction `progress` of a run is complete."""
    decay = (1 + math.cos(math.pi * progress)) / 2 if recipe.schedule == "cosine" else 1 - progress
    ramp = min(progress / recipe.warmup, 1) if recipe.warmup else 1
    return ramp * (FINAL_LR_FRACTION + (1 - FINAL_LR_FRACTION) * decay)


class Learner:
    def __init__(self, network: DetectionNetwork, recipe: Recipe, steps: int, device: torch.device) -> None:
        self.network, self.recipe, self.steps, self.device = network.to(device).train(), recipe, steps, device
        for weight in network.parameters():
            if weight.ndim == 4:  # Module.to refuses this layout for a network that holds 5-D weights
                weight.data = weight.data.contiguous(memory_format=torch.channels_last)
        network.model[: recipe.freeze].requires_grad_(False).eval()
        self.bf16 = _has_fast_bf16(device)
        feedback = None
        if recipe.count_feedback and recipe.confidence and recipe.iou is not None:
            feedback = CountFeedback(recipe.count_feedback, recipe.confidence, recipe.iou)
        self.loss = CrownLoss(network, recipe.fallback, feedback)
        self.optimizer = make_optimizer(network, recipe)
        # Averaged over the last twentieth or so of the run, however long that is.
        self.average = ModelEMA(network, decay=max(1 - 20 / steps, 0), tau=steps / 20)
        self._start_time = time.monotonic()

    @property
    def step(self) -> int:
        return int(self.average.updates)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._start_time

    @property
    def progress(self) -> float:
        """The completed fraction of the run: of its steps, or of the recipe's `minutes` if that is greater."""
        time_fraction = self.seconds / (60 * self.recipe.minutes) if self.recipe.minutes else 0
        return min(max(self.step / self.steps, time_fraction), 1)

    @property
    def learning_rate(self) -> float:
        return self.recipe.lr * compute_lr_factor(self.recipe, min(self.progress + 0.5 / self.steps, 1))

    def iter_batches(self, crops: CropBatches) -> Iterator[dict[str, torch.Tensor]]:
        """Iterate over the remaining batches. Loader processes are used only on a GPU, where cores are idle."""
        on_gpu = self.device.type == "cuda"
        loader: DataLoader[Any] = DataLoader(
            crops,  # type: ignore[arg-type]
            batch_size=None,
            sampler=range(self.step, self.steps),
            num_workers=min(count_usable_cores() - 1, MAX_WORKERS) if on_gpu else 0,
            pin_memory=on_gpu,
        )
        return iter(loader)

    def train_step(self, batch: dict[str, torch.Tensor]) -> dict[str, float]:
        """Take one step, and return each term of the loss."""
        batch = {name: tensor.to(self.device, non_blocking=True) for name, tensor in batch.items()}
        batch["img"] = batch["img"].permute(0, 3, 1, 2) / 255
        terms = self.loss.compute_terms(batch, self.bf16)
        # Ultralytics scales its loss by the batch size, and the papers' learning rates assume that.
        (torch.stack(list(terms.values())).sum() * self.recipe.batch).backward()
        if not torch.nn.utils.clip_grad_norm_(self.network.parameters(), MAX_GRADIENT_NORM, foreach=True).isfinite():
            raise BadInput(f"Training diverged at step {self.step + 1}. Start again with a lower `lr`.")
        for group in self.optimizer.param_groups:
            group["lr"] = self.learning_rate
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.average.update(self.network)
        return {name: term.item() for name, term in terms.items()}

    def state_dict(self) -> dict[str, Any]:
        return {"step": self.step, "weights": self.network.state_dict(), "optimizer": self.optimizer.state_dict()}

    def load_state_dict(self, state: dict[str, Any], average: torch.nn.Module, seconds: float = 0) -> None:
        self._start_time = time.monotonic() - seconds
        self.network.load_state_dict(state["weights"])
        self.optimizer.load_state_dict(state["optimizer"])
        self.average.ema.load_state_dict(average.state_dict())
        self.average.updates = state["step"]
