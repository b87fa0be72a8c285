"""Ultralytics' detection loss, with MDF-Loss and nine-point MPDIoU where the architecture has them."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from ultralytics.utils.loss import BboxLoss, v8DetectionLoss
from ultralytics.utils.metrics import bbox_iou
from ultralytics.utils.ops import xywh2xyxy, xyxy2xywh
from ultralytics.utils.tal import make_anchors

from crowncount.training.networks.attention import AttentionSigmoid
from crowncount.training.networks.feedback import BatchCrowns, CountFeedback
from crowncount.training.networks.network import DetectionNetwork

MARGIN = 1.0
NAMING_GAIN = 3.0
NAMING_WEIGHT = 0.25
NAMING_SMOOTHING = 0.01
WRONG_NAME_COST = 4.0  # the cost of naming a fallback crown as a species, relative to the reverse


def _get_nine_points(boxes: Tensor) -> Tensor:
    steps = torch.tensor([0.0, 0.5, 1.0], device=boxes.device)
    return torch.lerp(boxes[:, None, :2], boxes[:, None, 2:], torch.cartesian_prod(steps, steps))


def compute_mpdiou_loss(predicted: Tensor, target: Tensor) -> Tensor:
    """Return 1 - IoU + the mean squared distance of nine point pairs over the enclosing box's squared diagonal."""
    enclosing = torch.maximum(predicted[:, 2:], target[:, 2:]) - torch.minimum(predicted[:, :2], target[:, :2])
    distance = (_get_nine_points(predicted) - _get_nine_points(target)).square().sum(2).mean(1)
    return 1 - bbox_iou(predicted, target, xywh=False)[:, 0] + distance / (enclosing.square().sum(1) + 1e-7)


def compute_mdf_loss(features: Tensor, labels: Tensor, centres: Tensor, attention_maps: list[Tensor]) -> Tensor:
    """Return the terms that MDF-Loss adds to the class loss: 0.1 * (L_intra + 0.5 * L_inter) + 0.01 * L_att."""
    # At unit length, features cannot lower the loss by shrinking, and the margin has a fixed meaning.
    intra = (functional.normalize(features, dim=1) - centres[labels]).square().sum() / max(len(labels), 1)
    inter = (MARGIN - functional.pdist(centres)).clamp(min=0).square().sum()
    attention = sum(weights.float().square().mean() for weights in attention_maps)
    return 0.1 * (intra + 0.5 * inter) + 0.01 * attention


class MPDIoULoss(BboxLoss):
    """MPDIoU instead of CIoU, with the stock distribution focal loss."""

    def forward(
        self, distributions: Tensor, predicted: Tensor, anchors: Tensor, *targets: Tensor
    ) -> tuple[Tensor, Tensor]:
        _, focal = super().forward(distributions, predicted, anchors, *targets)
        boxes, scores, total, matched = targets[:4]
        return (compute_mpdiou_loss(predicted[matched], boxes[matched]) * scores[matched].sum(1)).sum() / total, focal


@dataclass
class Activations:
    class_features: list[Tensor] = field(default_factory=list)
    attention_maps: list[Tensor] = field(default_factory=list)


@contextmanager
def _record_activations(network: DetectionNetwork) -> Iterator[Activations]:
    recorded = Activations()
    with ExitStack() as hooks:
        for layer in network.class_outputs:
            hooks.enter_context(layer.register_forward_pre_hook(lambda _, x: recorded.class_features.append(x[0])))
        for gate in (module for module in network.modules() if isinstance(module, AttentionSigmoid)):
            hooks.enter_context(gate.register_forward_hook(lambda _, x, y: recorded.attention_maps.append(y)))
        yield recorded


class ClassLoss(torch.nn.BCEWithLogitsLoss):
    """The stock class loss, weighted by `background` at the anchors that no crown of the class is matched to."""

    background: Tensor | float = 1.0
    factor: Tensor | float = 1.0  # set by count feedback

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return super().forward(input, target) * torch.where(target > 0, 1 / self.factor, self.background * self.factor)


class ObjectnessClassLoss(ClassLoss):
    """A class loss that separates objectness (is there a crown?) from classification (which species is it?).

    Under the stock loss, uncertainty between two species halves both scores, and the crown is not counted. Here only
    the highest logit is trained as objectness. The class is a softmax over the logits times NAMING_GAIN, so small
    differences decide it and barely change the score. Errors cost more on crowns of the class `fallback`, so uncertain
    crowns get that class, as do detections where the labels are known to be incomplete.
    """

    logits: Tensor

    def __init__(self, fallback: int) -> None:
        super().__init__(reduction="none")
        self.fallback = fallback

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        crown, (quality, label) = input[..., :1], target.max(2, keepdim=True)
        matched = quality > 0
        trust = torch.as_tensor(self.background).to(target).expand_as(target).amin(2, keepdim=True)
        objectness = functional.binary_cross_entropy_with_logits(crown, quality, reduction="none")
        label = torch.where(matched, label, self.fallback)
        log_p = (NAMING_GAIN * self.logits).log_softmax(2)
        class_loss = -(1 - NAMING_SMOOTHING) * log_p.gather(2, label) - NAMING_SMOOTHING * log_p.mean(2, keepdim=True)
        cost = quality * torch.where(label == self.fallback, WRONG_NAME_COST, 1.0)
        cost = torch.where(matched, cost, (1 - trust) * crown.detach().sigmoid().square())
        return (
            objectness * torch.where(matched, 1 / self.factor, trust * self.factor) + NAMING_WEIGHT * cost * class_loss
        )


class PerImageAssigner(torch.nn.Module):
    """Runs an assigner on each image alone. Given a batch, it pads every image to the most crowns in any."""

    def __init__(self, assigner: torch.nn.Module) -> None:
        super().__init__()
        self.assigner = assigner

    def forward(self, scores: Tensor, boxes: Tensor, anchors: Tensor, *crowns: Tensor) -> tuple[Tensor, ...]:
        is_crown = crowns[-1]
        assigned = []
        for image, count in enumerate(is_crown.sum((1, 2)).clamp(min=1).int().tolist()):
            image_crowns = [column[image, None, :count] for column in crowns]
            assigned.append(self.assigner(scores[image, None], boxes[image, None], anchors, *image_crowns))
        return tuple(torch.cat(parts) for parts in zip(*assigned, strict=True))


def _sample_at_anchors(maps: Tensor, levels: list[Tensor]) -> Tensor:
    """Resample maps of [images, channels, rows, columns] to [images, anchors, channels]."""
    resampled = [functional.adaptive_avg_pool2d(maps, (level.size(2), level.size(3))).flatten(2) for level in levels]
    return torch.cat(resampled, 2).transpose(1, 2)


class CrownLoss(v8DetectionLoss):
    bce: ClassLoss
    hyp: Any  # Ultralytics' settings, with the gain of each term

    def __init__(
        self, network: DetectionNetwork, fallback: str | None = None, feedback: CountFeedback | None = None
    ) -> None:
        super().__init__(network)
        self.network, self.feedback, self.bce = network, feedback, ClassLoss(reduction="none")
        if fallback is not None:
            self.bce = ObjectnessClassLoss(list(network.names.values()).index(fallback))
        if self.device.type == "cpu":
            self.assigner = PerImageAssigner(self.assigner)  # type: ignore[assignment]
        if "mpdiou" in network.architecture.parts:
            self.bbox_loss = MPDIoULoss(self.reg_max)

    def compute_terms(self, batch: dict[str, Any], bf16: bool = False) -> dict[str, Tensor]:
        """Run the network on a batch, and return each term of the loss. The loss itself is always in FP32."""
        autocast = torch.autocast(self.device.type, torch.bfloat16, enabled=bf16)
        with _record_activations(self.network) as recorded, autocast:
            raw = self.network(batch["img"])
        # The stock loss takes its anchors' type from these maps, and reads nothing else of them but their size.
        levels = [level[:, :1].detach().float() for level in raw["feats"]]
        outputs: dict[str, Any] = {"boxes": raw["boxes"].float(), "scores": raw["scores"].float(), "feats": levels}
        if isinstance(self.bce, ObjectnessClassLoss):
            # Anchors are matched to crowns by their highest score, whichever class has it.
            self.bce.logits = outputs["scores"].transpose(1, 2)
            outputs["scores"] = outputs["scores"].amax(1, keepdim=True).expand_as(raw["scores"])
        if "trust" in batch:
            self.bce.background = _sample_at_anchors(batch["trust"], levels)
        if self.feedback:
            self.bce.factor = _sample_at_anchors(self._compute_factors(self.feedback, outputs, batch), levels)
        assignments: list[tuple[Tensor, ...]] = []
        with self.assigner.register_forward_hook(lambda _, inputs, output: assignments.append(output)):
            _, losses, _ = self.get_assigned_targets_and_loss(outputs, batch)
        terms = dict(zip(("box", "class", "dfl"), losses, strict=True))
        _, target_boxes, target_scores, matched, crown_of_anchor = assignments[0]
        images, anchors = matched.nonzero(as_tuple=True)
        crowns = torch.searchsorted(batch["batch_idx"], images) + crown_of_anchor[images, anchors].long()
        if "is_point" in batch:
            is_point = torch.zeros_like(matched).index_put_((images, anchors), batch["is_point"][crowns])
            terms |= self._compute_point_terms(outputs, target_boxes, target_scores, matched, is_point)
        if "mdf" in self.network.architecture.parts:
            levels = [level.flatten(2).transpose(1, 2) for level in recorded.class_features]
            features, labels = torch.cat(levels, 1)[images, anchors].float(), batch["cls"][crowns]
            terms["mdf"] = compute_mdf_loss(features, labels, self.network.centres, recorded.attention_maps)
        return terms

    def _compute_point_terms(
        self, outputs: dict[str, Any], boxes: Tensor, scores: Tensor, matched: Tensor, is_point: Tensor
    ) -> dict[str, Tensor]:
        """Return the box losses without the anchors in `is_point`, which are trained on the box's centre alone."""
        anchors, strides = make_anchors(outputs["feats"], self.stride, 0.5)
        distributions = outputs["boxes"].transpose(1, 2).contiguous()
        predicted, target = self.bbox_decode(anchors, distributions), boxes / strides
        total, has_size = scores.sum().clamp(min=1), matched & ~is_point
        box, dfl = self.bbox_loss(distributions, predicted, anchors, target, scores, total, has_size, None, strides)
        predicted, target = xyxy2xywh(predicted[is_point]), xyxy2xywh(target[is_point])
        offsets = ((predicted[:, :2] - target[:, :2]) / target[:, 2:]).abs().sum(1)
        centre = (offsets * scores[is_point].sum(1)).sum() / total
        return {"box": self.hyp.box * box, "dfl": self.hyp.dfl * dfl, "centre": self.hyp.box * centre}

    @torch.no_grad()
    def _compute_factors(self, feedback: CountFeedback, outputs: dict[str, Any], batch: dict[str, Any]) -> Tensor:
        scores = outputs["scores"].amax(1).sigmoid()
        images, anchors = (scores > feedback.confidence).nonzero(as_tuple=True)
        points, strides = make_anchors(outputs["feats"], self.stride, 0.5)
        boxes = self.bbox_decode(points[anchors], outputs["boxes"][images, :, anchors][None])[0] * strides[anchors]
        # A detection where crowns may be unlabelled counts only with the weight of the background loss there.
        trust = torch.as_tensor(self.bce.background).to(scores).expand(*scores.shape, self.nc).amin(2)
        candidates = BatchCrowns(images, boxes, trust[images, anchors])
        target_boxes = xywh2xyxy(batch["bboxes"]) * batch["img"].shape[-1]
        labelled = BatchCrowns(batch["batch_idx"], target_boxes, target_boxes.new_ones(len(target_boxes)))
        return feedback.compute_factors(candidates, scores[images, anchors], labelled, outputs["feats"][-1][:, 0].shape)
