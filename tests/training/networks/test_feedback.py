import pytest

pytest.importorskip("torch")

import torch

from crowncount.errors import BadInput
from crowncount.training.architectures import Architecture
from crowncount.training.networks.feedback import MAX_WEIGHT_FACTOR, BatchCrowns, CountFeedback
from crowncount.training.networks.learner import build_seeded_network
from crowncount.training.networks.losses import CrownLoss
from crowncount.training.recipe import load_recipe

FEEDBACK = CountFeedback(gain=2, confidence=0.35, iou=0.5)


def make_crown_row(count, weight=1.0, step=20):
    """Crowns along the top of the first of two images."""
    boxes = torch.tensor([[0.0, 0, 16, 16]]) + step * torch.arange(count)[:, None] * torch.tensor([1, 0, 1, 0])
    return BatchCrowns(torch.zeros(count, dtype=torch.long), boxes, torch.full((count,), weight))


def get_factors(detected, labelled):
    return FEEDBACK.compute_factors(detected, torch.ones(len(detected.boxes)), labelled, (2, 10, 10))[:, 0]


@pytest.mark.parametrize(
    ("detected", "labelled", "expected"),
    [
        (make_crown_row(4), make_crown_row(4), 1),
        (make_crown_row(1), make_crown_row(4), 2.5 / 5.5),
        (make_crown_row(4), make_crown_row(1), 5.5 / 2.5),
        (make_crown_row(4, step=1), make_crown_row(1), 1),  # suppressed, as in serving
        (make_crown_row(4, weight=0.25), make_crown_row(1), 1),
        (make_crown_row(0), make_crown_row(6), 1 / MAX_WEIGHT_FACTOR),
    ],
)
def test_weight_factor_follows_the_local_count_error(detected, labelled, expected):
    first, second = get_factors(detected, labelled)
    assert first[0, 0].item() == pytest.approx(expected)
    assert (first[4:] == 1).all() and (second == 1).all()


@pytest.mark.parametrize("fallback", [None, "oak"])
@pytest.mark.parametrize(("bias", "raised"), [(-4.0, True), (2.0, False)])
def test_scores_are_pushed_up_where_too_few_are_counted_and_down_where_too_many(fallback, bias, raised):
    batch = {
        "img": torch.rand(1, 3, 96, 96, generator=torch.Generator().manual_seed(0)),
        "bboxes": torch.tensor([[0.3, 0.3, 0.4, 0.4], [0.7, 0.7, 0.4, 0.4]]),
        "cls": torch.tensor([0, 0]),
        "batch_idx": torch.tensor([0, 0]),
    }
    gradients = []
    for feedback in (None, FEEDBACK):
        network = build_seeded_network(Architecture("yolov8n"), ["oak"], 0)
        for layer in network.class_outputs:
            layer.bias.data.fill_(bias)
        CrownLoss(network, fallback, feedback).compute_terms(batch)["class"].backward()
        gradients.append(sum(layer.bias.grad.item() for layer in network.class_outputs))
    assert gradients[1] < gradients[0] if raised else gradients[1] > gradients[0]


def test_feedback_needs_the_thresholds_that_it_counts_with():
    with pytest.raises(BadInput, match="`count_feedback` needs `confidence` and `iou`"):
        load_recipe("finetune", {"count_feedback": 6, "confidence": 0.3})
