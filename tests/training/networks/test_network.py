import pytest

pytest.importorskip("torch")

import torch

from crowncount.errors import BadInput
from crowncount.training.architectures import FOREST_PARTS, ORCHARD_PARTS, Architecture
from crowncount.training.networks.losses import CrownLoss, v8DetectionLoss
from crowncount.training.networks.network import DetectionModel, DetectionNetwork

CLASSES = ["oak", "pine"]
PAPERS = [("yolov8n-cmea-dpsa", "yolov8n", FOREST_PARTS), ("yolo11-oam", "yolo11n", ORCHARD_PARTS)]
WEIGHT_PREFIXES = {
    "cmea": ("model.4.attention",),
    "dpsa": ("model.12.attention", "model.18.attention"),
    "mdf": ("centres",),
    "odconv": ("model.5.offsets", "model.5.attend", "model.7.offsets", "model.7.attend"),
    "asff": ("model.23.fusions",),
}


def build_network(name, without=(), classes=CLASSES):
    torch.manual_seed(0)
    return DetectionNetwork(Architecture.from_name(name, without), classes)


def make_batch(crowns=3):
    return {
        "img": torch.rand(2, 3, 96, 96, generator=torch.Generator().manual_seed(0)),
        "batch_idx": torch.tensor([0, 1, 1])[:crowns],
        "cls": torch.tensor([0, 1, 0])[:crowns],
        "bboxes": torch.tensor([[0.5, 0.5, 0.9, 0.9], [0.3, 0.3, 0.4, 0.5], [0.7, 0.7, 0.3, 0.3]])[:crowns],
    }


@pytest.mark.parametrize(("name", "stock", "parts"), PAPERS)
def test_with_every_part_off_the_network_and_its_loss_are_the_stock_ones(name, stock, parts):
    custom, reference = build_network(name, parts), DetectionModel(f"{stock}.yaml", nc=2, verbose=False)
    reference.load_state_dict(custom.state_dict())
    reference.args = custom.args
    _, expected = v8DetectionLoss(reference)(reference(make_batch()["img"]), make_batch())
    torch.testing.assert_close(list(CrownLoss(custom).compute_terms(make_batch()).values()), list(expected.values()))


@pytest.mark.parametrize(("name", "stock", "parts"), PAPERS)
def test_each_part_switches_off_alone(name, stock, parts):
    all_keys = set(build_network(name).state_dict())
    for part in parts:
        network = build_network(name, [part])
        assert network.architecture.parts == tuple(other for other in parts if other != part)
        assert set(network.state_dict()) == {
            key for key in all_keys if not key.startswith(WEIGHT_PREFIXES.get(part, ()))
        }


def test_mpdiou_changes_the_box_loss_alone():
    on, off = (
        CrownLoss(build_network("yolo11-oam", without)).compute_terms(make_batch()) for without in ([], ["mpdiou"])
    )
    assert [name for name in on if on[name] != off[name]] == ["box"]


@pytest.mark.parametrize(("name", "stock", "parts"), PAPERS)
def test_gradients_reach_every_new_weight(name, stock, parts):
    network = build_network(name)
    sum(CrownLoss(network).compute_terms(make_batch()).values()).backward()
    added = {
        key: weight for key, weight in network.named_parameters() if key.startswith(sum(WEIGHT_PREFIXES.values(), ()))
    }
    assert added
    assert [key for key, weight in added.items() if weight.grad is None or not weight.grad.any()] == []


def test_mdf_alone_reaches_the_class_features_the_attention_and_the_centre_of_the_class_present():
    network = build_network("yolov8n-cmea-dpsa")
    network.centres.data = 5 * torch.eye(2, 64)  # beyond the margin, so that only L_intra moves them
    one_pine = make_batch(1) | {"batch_idx": torch.tensor([1]), "cls": torch.tensor([1])}
    CrownLoss(network).compute_terms(one_pine)["mdf"].backward()
    assert network.centres.grad.any(1).tolist() == [False, True]
    assert any(branch[1].conv.weight.grad.any() for branch in network.model[-1].cv3)
    assert network.model[4].attention.spatial.conv.weight.grad.any()


@pytest.mark.parametrize(("name", "stock", "parts"), PAPERS)
def test_a_batch_with_no_crowns_has_a_finite_loss(name, stock, parts):
    assert sum(CrownLoss(build_network(name)).compute_terms(make_batch(0)).values()).isfinite()


def test_class_with_zero_background_weight_gets_no_gradient():
    network = build_network("yolov8n")
    trust = torch.ones(2, 2, 12, 12)
    trust[:, 0] = 0
    CrownLoss(network).compute_terms(make_batch(0) | {"trust": trust})["class"].backward()
    assert network.class_outputs[0].bias.grad.bool().tolist() == [False, True]


@pytest.mark.parametrize(("name", "stock", "parts"), PAPERS)
def test_stock_weights_all_load_and_the_new_layers_barely_change_the_output(name, stock, parts):
    custom, reference = build_network(name), DetectionModel(f"{stock}.yaml", nc=2, verbose=False)
    for layer in reference.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.weight.data.fill_(0.5)  # at full gain an untrained network is chaotic
    assert custom.load_matching(reference.state_dict(), CLASSES) > 0.99
    expected, actual = (network(make_batch()["img"])["boxes"].flatten() for network in (reference, custom))
    assert torch.corrcoef(torch.stack((expected, actual)))[0, 1] > 0.9


def test_class_outputs_are_loaded_by_name():
    source, target = build_network("yolov8n"), build_network("yolov8n", classes=["Pine", "elm"])
    source.class_outputs[0].bias.data = torch.tensor([1.0, 2.0])
    untouched = target.class_outputs[0].bias[1].item()
    target.load_matching(source.state_dict(), CLASSES)
    assert target.class_outputs[0].bias.tolist() == [2.0, untouched]


def test_the_orchard_network_builds_at_the_papers_scale():
    assert build_network("yolo11m-oam").eval()(make_batch()["img"])[0].shape == (2, 4 + 2, 12**2 + 6**2 + 3**2)


def test_unknown_names_are_refused_with_the_choices():
    with pytest.raises(BadInput, match="yolo11-oam"):
        Architecture.from_name("yolo11-cmea-dpsa")
    with pytest.raises(BadInput, match="odconv, asff"):
        Architecture.from_name("yolo11-oam", ["cmea"])


def test_stock_weights_cover_the_layers_before_the_first_new_one():
    network = build_network("yolov8n-cmea-dpsa")
    starts = ({}, build_network("yolov8n").state_dict(), network.state_dict())
    assert [network.count_initialised_layers(weights) for weights in starts] == [0, 4, 23]
