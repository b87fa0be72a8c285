"""A stock Ultralytics detector with a paper's layers swapped in."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import ultralytics
from torch import Tensor, nn
from ultralytics.cfg import get_cfg
from ultralytics.nn.tasks import DetectionModel
from ultralytics.utils import YAML
from ultralytics.utils.torch_utils import initialize_weights

from crowncount.names import get_name_key
from crowncount.training.architectures import Activation, Architecture
from crowncount.training.networks.asff import ASFFHead
from crowncount.training.networks.attention import CMEA, DPSA, AttendedC2f
from crowncount.training.networks.odconv import ODConv

STOCK_FILES = {"yolov8": "v8/yolov8.yaml", "yolo11": "11/yolo11.yaml"}
ACTIVATIONS = {"silu": nn.SiLU, "hardswish": nn.Hardswish, "relu": nn.ReLU}

# Indices into the stock networks. Layers are replaced, never inserted, so every stock weight keeps its name.
SWAPS: dict[str, tuple[tuple[int, ...], Callable[[Any], nn.Module]]] = {
    "cmea": ((4,), lambda layer: AttendedC2f(layer, CMEA)),
    "dpsa": ((12, 18), lambda layer: AttendedC2f(layer, DPSA)),
    "odconv": ((5, 7), ODConv),
    "asff": ((23,), ASFFHead),
}


class DetectionNetwork(DetectionModel):
    model: Any  # the layers, to which Ultralytics adds its graph connections as attributes

    def __init__(self, architecture: Architecture, classes: Sequence[str], activation: Activation = "silu") -> None:
        # By its full path: given a bare name, Ultralytics prefers a file of that name in the working directory.
        layout = YAML.load(Path(ultralytics.__file__).parent / "cfg/models" / STOCK_FILES[architecture.stock[:-1]])
        super().__init__(layout | {"scale": architecture.stock[-1]}, nc=len(classes), verbose=False)
        self.architecture, self.activation = architecture, activation
        self.names = dict(enumerate(classes))
        self.args = get_cfg()
        for indices, swap in (SWAPS[part] for part in architecture.parts if part in SWAPS):
            for index in indices:
                stock = self.model[index]
                layer = swap(stock)
                for attribute in ("i", "f", "type", "np"):
                    setattr(layer, attribute, getattr(stock, attribute))
                self.model[index] = layer
        if "mdf" in architecture.parts:
            width = self.class_outputs[0].in_channels
            self.centres = nn.Parameter(torch.randn(len(classes), width) / width**0.5)
        for module in list(self.modules()):
            if isinstance(getattr(module, "act", None), nn.SiLU):
                module.act = ACTIVATIONS[activation]()
        initialize_weights(self)

    @property
    def class_outputs(self) -> list[nn.Conv2d]:
        """The last layer of the class branch at each level."""
        return [branch[-1] for branch in self.model[-1].cv3]

    def shift_scores(self, logits: Sequence[float]) -> None:
        """Add a constant to each class's logit."""
        for layer in self.class_outputs:
            bias = layer.get_parameter("bias").data
            bias += bias.new_tensor(logits)

    def count_initialised_layers(self, weights: Mapping[str, Tensor]) -> int:
        """Count the leading layers whose weights are all in `weights`."""
        missing = [name for name in self.model.state_dict() if f"model.{name}" not in weights]
        return min((int(name.partition(".")[0]) for name in missing), default=len(self.model))

    def load_matching(
        self, weights: Mapping[str, Tensor], classes: Sequence[str], fallback: str | None = None
    ) -> float:
        """Copy every weight whose name and shape match, and return the fraction of `weights` that was copied.

        Class outputs are matched by name, so that a species never inherits the output of another. A new species starts
        from the output of the class `fallback`, if there is one.
        """
        own_state = self.state_dict()
        outputs = [name for name, module in self.named_modules() if module in self.class_outputs]
        by_class = {"centres", *(f"{name}.{kind}" for name in outputs for kind in ("weight", "bias"))}
        source_rows = {get_name_key(name): row for row, name in enumerate(classes)}
        fallback_row = source_rows.get(get_name_key(fallback or ""))
        rows = {row: source_rows.get(get_name_key(name), fallback_row) for row, name in self.names.items()}
        loaded_count = 0
        for name in own_state.keys() & weights.keys():
            target, source = own_state[name], weights[name]
            if name in by_class and target.shape[1:] == source.shape[1:]:
                for row, source_row in rows.items():
                    if source_row is not None:
                        target[row] = source[source_row]
            elif target.shape == source.shape:
                target.copy_(source)
                loaded_count += source.numel()
        return loaded_count / sum(weight.numel() for weight in weights.values())
