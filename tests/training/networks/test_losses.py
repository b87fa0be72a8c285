import pytest

pytest.importorskip("torch")

import torch

from crowncount.training.architectures import Architecture
from crowncount.training.networks.learner import build_seeded_network
from crowncount.training.networks.losses import (
    ClassLoss,
    CrownLoss,
    ObjectnessClassLoss,
    compute_mdf_loss,
    compute_mpdiou_loss,
)

NO_FEATURES = torch.zeros(0, 2), torch.zeros(0, dtype=torch.long)


@pytest.mark.parametrize(
    ("predicted", "target", "expected"),
    [
        ([0, 0, 2, 2], [0, 0, 2, 2], 0),
        ([0, 0, 2, 2], [1, 0, 3, 2], 1 - 1 / 3 + 1 / 13),  # every point moves by 1
        ([1, 1, 3, 3], [0, 0, 4, 4], 1 - 1 / 4 + (4 * 2 + 4 * 1 + 0) / 9 / 32),  # corners, midpoints, centre
        ([0, 0, 1, 1], [3, 0, 4, 1], 1 + 9 / 17),
    ],
)
def test_mpdiou_has_its_known_values(predicted, target, expected):
    loss = compute_mpdiou_loss(torch.tensor([predicted]).float(), torch.tensor([target]).float())
    assert loss.item() == pytest.approx(expected, abs=1e-5)


def test_mpdiou_has_a_gradient_between_disjoint_boxes():
    box = torch.tensor([[0.0, 0, 1, 1]], requires_grad=True)
    compute_mpdiou_loss(box, torch.tensor([[3.0, 0, 4, 1]])).backward()
    assert box.grad[0, 0] + box.grad[0, 2] < 0


def test_mdf_intra_is_the_mean_squared_distance_of_unit_features_from_their_centres():
    features, labels = torch.tensor([[5.0, 0], [3, 0]]), torch.tensor([0, 1])
    assert compute_mdf_loss(features, labels, torch.eye(2), []).item() == pytest.approx(0.1 * (0 + 2) / 2)


def test_mdf_inter_sums_over_the_pairs_of_centres_within_the_margin():
    centres = torch.tensor([[0.0, 0], [0.4, 0], [1.2, 0]])
    assert compute_mdf_loss(*NO_FEATURES, centres, []).item() == pytest.approx(0.1 * 0.5 * (0.6**2 + 0.2**2 + 0))


def test_mdf_attention_is_the_mean_square_of_each_map():
    maps = [torch.full((2, 8, 1, 1), 0.5), torch.tensor([1.0, 0])]
    assert compute_mdf_loss(*NO_FEATURES, torch.zeros(1, 2), maps).item() == pytest.approx(0.01 * (0.25 + 0.5))


def test_background_weight_applies_only_to_unmatched_anchors():
    loss = ClassLoss(reduction="none")
    loss.background = torch.tensor([0.25, 0.25, 1.0])
    weights = loss(torch.zeros(3), torch.tensor([0.0, 0.7, 0.0])) / torch.tensor(2.0).log()
    assert weights.tolist() == pytest.approx([0.25, 1, 1])


def compute_objectness_class_loss(logits, target, trust=1.0):
    """The loss at one anchor whose classes are the fallback and two species."""
    loss = ObjectnessClassLoss(fallback=0)
    loss.logits, loss.background = torch.tensor([[logits]]), trust
    return loss(loss.logits.amax(2, keepdim=True), torch.tensor([[target]])).item()


def test_class_uncertainty_does_not_lower_the_optimal_score():
    levels = [level / 10 for level in range(-30, 30)]
    best = min(
        levels,
        key=lambda level: sum(
            compute_objectness_class_loss([level] * 3, target) for target in ([0, 0.8, 0], [0, 0, 0.8])
        ),
    )
    assert torch.tensor(best).sigmoid().item() == pytest.approx(0.8, abs=0.02)


def test_ambiguous_crown_is_assigned_the_fallback_class():
    def compute_expected_loss(logits):
        return compute_objectness_class_loss(logits, [0.8, 0, 0]) + compute_objectness_class_loss(logits, [0, 0.8, 0])

    assert (
        compute_expected_loss([1.0, 0.6, -1])
        < compute_expected_loss([1.0, 1, -1])
        < compute_expected_loss([0.6, 1.0, -1])
    )


def test_detection_among_unlabelled_trees_is_penalised_only_as_a_species():
    background = [0.0, 0, 0]
    assert (
        compute_objectness_class_loss([2.0, 0, 0], background, trust=0.0)
        < 0.05
        < 1
        < compute_objectness_class_loss([0, 2.0, 0], background, 0.0)
    )


def test_assigning_image_by_image_gives_the_loss_of_the_whole_batch():
    network, rng = build_seeded_network(Architecture("yolov8n"), ["oak", "pine"], 0), torch.Generator().manual_seed(0)
    batch = {
        "img": torch.rand(3, 3, 64, 64, generator=rng),
        "bboxes": 0.3 + 0.4 * torch.rand(4, 4, generator=rng),
        "cls": torch.tensor([0, 1, 1, 0]),
        "batch_idx": torch.tensor([0, 0, 0, 2]),
    }
    per_image, batched = CrownLoss(network), CrownLoss(network)
    batched.assigner = per_image.assigner.assigner
    torch.testing.assert_close(per_image.compute_terms(batch), batched.compute_terms(batch))


@pytest.mark.parametrize("is_point", [False, True])
def test_a_point_trains_the_box_position_but_not_its_size(is_point):
    network = build_seeded_network(Architecture("yolov8n"), ["oak"], 0)
    batch = {
        "img": torch.rand(1, 3, 96, 96, generator=torch.Generator().manual_seed(0)),
        "bboxes": torch.tensor([[0.45, 0.55, 0.6, 0.6]]),
        "cls": torch.tensor([0]),
        "batch_idx": torch.tensor([0]),
    }
    stock = CrownLoss(network).compute_terms(batch)
    terms = CrownLoss(network).compute_terms(batch | {"is_point": torch.tensor([is_point])})
    assert stock["box"] > 0 and stock["dfl"] > 0
    assert (terms["centre"] > 0) == is_point
    for name in ("box", "dfl"):
        assert terms[name].item() == pytest.approx(0 if is_point else stock[name].item())
