import json
import unicodedata

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from crowncount.errors import BadImage, BadInput
from crowncount.names import get_name_key
from crowncount.training.dataset import Dataset, load
from crowncount.training.dataset.from_upload import import_dataset
from crowncount.training.dataset.species import merge_datasets
from crowncount.training.dataset.summary import collect_warnings
from crowncount.training.dataset.writing import LabelFormat, write_dataset
from tests.support.images import get_shared_path, write_geotiff
from tests.training.dataset.factories import (
    list_crowns,
    make_canopy,
    make_sample,
    make_voc_xml,
    write_file,
    write_yolo_dataset,
)

CLEAN = "0 0.25 0.5 0.1 0.2\n1 0.75 0.3 0.2 0.4\n"
CROWNS = [("oak", 40, 40, 60, 60), ("pine", 130, 10, 170, 50)]


def make_coco_json(**changes):
    document = {
        "images": [{"id": 7, "file_name": "a.jpg", "width": 200, "height": 100}],
        "categories": [{"id": 3, "name": "oak"}, {"id": 9, "name": "pine"}],
        "annotations": [
            {"id": 1, "image_id": 7, "category_id": 3, "bbox": [40, 40, 20, 20]},
            {"id": 2, "image_id": 7, "category_id": 9, "segmentation": [[130, 30, 150, 10, 170, 30, 150, 50]]},
        ],
    }
    return json.dumps(document | changes)


def make_labelme_json(*shapes, group=None, **changes):
    entries = [
        {"label": name, "shape_type": kind, "points": points, "group_id": group} for name, kind, points in shapes
    ]
    return json.dumps({"shapes": entries, "imagePath": "..\\a.jpg", "imageWidth": 200, "imageHeight": 100} | changes)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        "\n \n" + CLEAN.replace("\n", "\n\n"),
        CLEAN.replace(" ", "\t").rstrip(),
        "0.0 2.5e-1 .5 0.1 0.2\n1.0 0.75 0.3 0.2 0.4\n",
        "0 0.2 0.4 0.3 0.4 0.25 0.6\n1 0.65 0.3 0.75 0.1 0.85 0.3 0.75 0.5\n",
    ],
    ids=["clean", "bom", "crlf", "blank lines", "tabs", "floats", "polygons"],
)
def test_yolo_formatting_variants_give_the_same_dataset(tmp_path, content):
    dataset = load(write_yolo_dataset(tmp_path, {"a.txt": content}))
    assert list_crowns(dataset) == {("train", "a"): CROWNS}
    assert dataset.warnings == []


@pytest.mark.parametrize(
    ("labels", "content"),
    [("a.TXT", CLEAN), ("a.XML", "\ufeff" + make_voc_xml(*CROWNS)), ("a.JSON", "\ufeff" + make_coco_json())],
)
def test_every_format_is_detected_with_upper_case_extensions(tmp_path, labels, content):
    write_file(tmp_path / "a.JPG", make_canopy(200, 100))
    write_file(tmp_path / "._a.JPG", b"macOS")
    write_file(tmp_path / "classes.txt", "oak\r\npine\r\n")
    write_file(tmp_path / labels, content)
    dataset = load(tmp_path)
    assert list_crowns(dataset) == {("all", "a"): CROWNS}
    assert dataset.warnings == []


ROTATION_XML = "<attributes><attribute><name>rotation</name><value>270.0</value></attribute></attributes></object>"
ROTATED_BOXES = [
    {"image_id": 7, "category_id": 3, "bbox": [40, 40, 20, 20], "attributes": {"rotation": 45}},
    {"image_id": 7, "category_id": 9, "bbox": [130, 10, 40, 40], "attributes": {"rotation": 0}},
]
POSE = "0 0.25 0.5 0.1 0.2 0.26 0.49{0}\n1 0.75 0.3 0.2 0.4 0.7 0.3{0}\n"
NAMES_YAML = "names: [oak, pine]\n"
PAIR = {"images/a.jpg": None, "labels/a.txt": CLEAN}
EXPORTS = {
    "a round crown in a turned box": {"images/a.jpg": None, "a.json": make_coco_json(annotations=ROTATED_BOXES)},
    "a treetop point": {"a.jpg": None, "a.txt": POSE.format(""), "data.yaml": f"{NAMES_YAML}all: .\nkpt_shape: [1, 2]"},
    "a visible point": {"a.jpg": None, "a.txt": POSE.format(" 2"), "data.yaml": f"{NAMES_YAML}kpt_shape: [1, 3]"},
    "CVAT's list": PAIR | {"all.txt": "data/images/a.jpg\n", "data.yaml": f"{NAMES_YAML}path: .\nall: all.txt"},
    "a list from elsewhere": PAIR
    | {"all.txt": "D:\\work\\images\\a.jpg\r\n", "data.yaml": f"{NAMES_YAML}all: all.txt"},
    "images named in the YAML": PAIR | {"data.yaml": f"{NAMES_YAML}all: [images/a.jpg]"},
    "Label Studio": {
        "images/été 1.jpg": None,
        "labels/%C3%A9t%C3%A9%201.txt": CLEAN,
        "classes.txt": "oak\npine",
        "notes.json": "{}",
    },
    "accents as macOS stores them": {unicodedata.normalize("NFD", "été.jpg"): None, "été.xml": make_voc_xml(*CROWNS)},
    "previews and masks": {
        "JPEGImages/a.jpg": None,
        "AnnotationsVisualization/a.jpg": None,
        "SegmentationClass/a.png": None,
        "Annotations/a.xml": make_voc_xml(*CROWNS),
    },
    "labelme": {
        "a.jpg": None,
        "a.json": make_labelme_json(
            ("oak", "rectangle", [[60, 60], [40, 40]]), ("pine", "circle", [[150, 30], [162, 46]])
        ),
    },
    "labelme's groups": {
        "a.jpg": None,
        "a.json": make_labelme_json(
            ("oak", "polygon", [[40, 40], [50, 40], [45, 45]]),
            ("oak", "polygon", [[60, 60], [50, 60], [55, 55]]),
            ("pine", "rectangle", [[130, 10], [170, 50]]),
            group=0,
        ),
    },
}


@pytest.mark.parametrize("files", EXPORTS.values(), ids=EXPORTS)
def test_each_labelling_tools_export_gives_the_same_crowns(tmp_path, files):
    for name, content in files.items():
        write_file(tmp_path / name, content or make_canopy(200, 100))
    dataset = load(tmp_path)
    assert (list(list_crowns(dataset).values()), dataset.warnings) == ([CROWNS], [])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        (
            "a.json",
            make_coco_json(annotations=[ROTATED_BOXES[0] | {"bbox": [60, 40, 80, 20], "attributes": {"rotation": 90}}]),
        ),
        ("a.xml", make_voc_xml(("oak", 60, 40, 140, 60)).replace("</object>", ROTATION_XML)),
    ],
    ids=["coco", "voc"],
)
def test_cvat_rotation_is_applied(tmp_path, name, content):
    write_file(tmp_path / "a.jpg", make_canopy(200, 100))
    write_file(tmp_path / name, content)
    assert list_crowns(load(tmp_path)) == {("all", "a"): [("oak", 90, 10, 110, 90)]}


def test_a_pose_line_of_the_wrong_length_is_not_taken_for_a_polygon(tmp_path):
    with pytest.raises(BadInput, match=r"line 1: .*'kpt_shape'"):
        load(write_yolo_dataset(tmp_path, {"a.txt": POSE.format("")}, extra="kpt_shape: [2, 2]"))


def test_an_upload_with_no_crowns_is_refused(tmp_path):
    with pytest.raises(BadInput, match="no labelled crowns"):
        import_dataset(write_yolo_dataset(tmp_path / "in", {"a.txt": "", "b.txt": ""}), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_an_empty_label_file_is_a_background_image(tmp_path):
    dataset = load(write_yolo_dataset(tmp_path, {"a.txt": CLEAN, "b.txt": ""}))
    background = dataset.splits["train"][1]
    assert (background.boxes.shape, background.labels.shape, dataset.warnings) == ((0, 4), (0,), [])


def test_unpaired_files_and_repeated_boxes_are_reported(tmp_path):
    write_yolo_dataset(tmp_path, {"a.txt": CLEAN + CLEAN, "b.txt": CLEAN})
    (tmp_path / "images/train/b.jpg").rename(tmp_path / "images/train/c.jpg")
    dataset = load(tmp_path)
    assert list_crowns(dataset) == {("train", "a"): CROWNS, ("train", "c"): []}
    repeated, unlabelled, orphan = dataset.warnings
    assert "a.txt, line 3" in repeated
    assert "c.jpg" in unlabelled
    assert "b.txt" in orphan


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("2 0.5 0.5 0.1 0.1", "class id 2 has no name"),
        ("0.5 0.5 0.5 0.1 0.1", "class id 0.5 has no name"),
        ("0 50 50 20 20", "50 looks like pixels"),
        ("0 0,5 0,5 0,1 0,1", "'0,5' is not a number"),
        ("0 nan 0.5 0.1 0.1", "'nan' is not a number"),
        ("0 0.5 0.5 0.1 0.1 0.93", "expected a class id, then a box"),
        ("0 0.5 0.5 -0.1 0.1", "the box ends before it starts"),
        ("0 1.3 0.5 0.1 0.1", "the box lies outside a.jpg"),
    ],
)
def test_a_bad_yolo_line_is_named_with_its_file(tmp_path, line, cause):
    with pytest.raises(BadInput, match=f"a.txt, line 4: {cause}"):
        load(write_yolo_dataset(tmp_path, {"a.txt": f"{CLEAN}\n{line}\n"}))


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.xml", make_voc_xml(CROWNS[0], (" ", 1, 1, 9, 9)), "a.xml, line 3: this crown has no species name"),
        ("a.xml", make_voc_xml(("oak", "x", 1, 9, 9)), "a.xml, line 2: 'x' is not a number"),
        ("a.xml", make_voc_xml(*CROWNS)[:-9], "a.xml, line 4: broken XML"),
        ("a.xml", make_voc_xml(*CROWNS, size=(100, 200)), "labels are for an image of 100x200"),
        ("b.xml", make_voc_xml(*CROWNS, filename="b.jpg"), "no image named b.jpg"),
        (
            "a.json",
            make_coco_json(categories=[{"id": 3, "name": "oak"}]),
            "a.json, annotation 2: category id 9 has no name",
        ),
        ("a.json", make_coco_json(images=[]), "a.json, annotation 1: image id 7 is not among"),
        ("a.json", make_coco_json(images=[{"id": 7}]), "lacks 'file_name'"),
        ("a.json", make_coco_json(annotations=[3]), "not laid out as COCO"),
        ("a.json", make_coco_json()[:-1], "a.json, line 1: broken JSON"),
        ("a.json", make_labelme_json(("oak", "point", [[5, 5]])), "a.json, shape 1: a point has no area"),
        ("a.json", make_labelme_json(("oak", "circle", [[5, 5]])), "not laid out as labelme"),
        ("a.json", make_labelme_json(imageWidth=100), "labels are for an image of 100x100"),
        pytest.param("a.json", "[" * 100_000, "nested too deeply", id="deep"),
        ("data.yaml", "kpt_shape: 3", "two whole numbers"),
        ("a.txt", CLEAN, "no class names"),
        ("data.yaml", "names: [chêne]".encode("cp1252"), "data.yaml, line 1: this is not UTF-8"),
        ("data.yaml", "names:\n  0: oak\n  0: pine", "data.yaml, line 3: '0' is given twice"),
        ("data.yaml", "nc: 3\nnames: [oak]", "'nc' is 3"),
        ("data.yaml", "train: gone\nnames: [oak]", "gone does not exist"),
        ("data.yaml", "train: .\nnames: [oak]", "None of the images has a label file"),
        ("data.yaml", "gsd_m: 0", "above 0"),
        ("notes.md", "", "holds no labelled images"),
    ],
)
def test_invalid_labels_are_rejected_with_the_cause(tmp_path, name, content, cause):
    write_file(tmp_path / "a.jpg", make_canopy(200, 100))
    write_file(tmp_path / name, content)
    with pytest.raises(BadInput, match=cause):
        load(tmp_path)


def test_a_damaged_image_is_named(tmp_path):
    image = write_yolo_dataset(tmp_path, {"a.txt": CLEAN}) / "images/train/a.jpg"
    image.write_bytes(image.read_bytes()[:-900])
    with pytest.raises(BadImage, match=r"a\.jpg: .*cut short"):
        load(tmp_path)


@pytest.mark.parametrize("label_format", LabelFormat)
def test_spellings_of_one_species_are_one_class_and_are_exported_intact(tmp_path, label_format):
    names = ["Épicéa commun", " épicéa\u00a0 COMMUN ", unicodedata.normalize("NFD", "Épicéa commun"), "核桃", "no"]
    write_file(tmp_path / "in/a.jpg", make_canopy(200, 100))
    write_file(tmp_path / "in/a.xml", make_voc_xml(*((name, left, 0, left + 9, 9) for left, name in enumerate(names))))
    write_dataset(load(tmp_path / "in"), tmp_path / "out", label_format)
    dataset = load(tmp_path / "out")
    assert dataset.classes == ["Épicéa commun", "核桃", "no"]
    assert dataset.samples[0].labels.tolist() == [0, 0, 0, 1, 2]


def test_yolo_ids_with_one_name_are_one_class(tmp_path):
    dataset = load(write_yolo_dataset(tmp_path, {"a.txt": CLEAN}, names="{0: Oak, 1: ' oak', 5: elm}"))
    assert (dataset.classes, dataset.samples[0].labels.tolist()) == (["Oak", "elm"], [0, 0])


def test_similar_class_names_are_reported_and_can_be_renamed(tmp_path):
    dataset = load(write_yolo_dataset(tmp_path, {"a.txt": CLEAN}, names=r"[Tree, Tree\]"))
    assert "differ only in punctuation" in collect_warnings(dataset)[0]
    assert merge_datasets([dataset], ["tree*=tree"]).classes == ["tree"]
    with pytest.raises(BadInput, match="matches none"):
        merge_datasets([dataset], ["trea*=tree", "*=other"])


def test_merged_datasets_match_classes_by_name_not_by_id(tmp_path):
    first = load(write_yolo_dataset(tmp_path / "1", {"a.txt": CLEAN}))
    second = load(write_yolo_dataset(tmp_path / "2", {"a.txt": CLEAN}, names="[Pine, elm]"))
    write_dataset(merge_datasets([first, second]), tmp_path / "out")
    crowns = list_crowns(load(tmp_path / "out"))
    assert crowns["train", "a"] == CROWNS
    assert [crown[0] for crown in crowns["train", "2-a"]] == ["pine", "elm"]


def test_a_roboflow_export_from_another_machine_is_read(tmp_path):
    write_file(tmp_path / "valid/images/a.jpg", make_canopy(200, 100))
    write_file(tmp_path / "valid/labels/a.txt", CLEAN)
    write_file(
        tmp_path / "data.yaml", "path: C:\\data\r\nval: ..\\valid\\images\r\ntest:\r\nnc: 2\r\nnames: ['oak', 'pine']"
    )
    assert list_crowns(load(tmp_path / "data.yaml")) == {("val", "a"): CROWNS}


def test_images_of_one_name_get_the_labels_of_their_own_split(tmp_path):
    for split, crown in zip(("train", "test"), CROWNS, strict=True):
        write_file(tmp_path / f"images/{split}/a.jpg", make_canopy(200, 100))
        write_file(tmp_path / f"xml/{split}/a.xml", make_voc_xml(crown, filename="C:\\old\\name.jpg"))
    assert list_crowns(load(tmp_path)) == {("train", "a"): CROWNS[:1], ("test", "a"): CROWNS[1:]}


def test_boxes_are_in_the_upright_image(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(make_canopy(100, 200)).save(
        write_yolo_dataset(tmp_path, {"a.txt": CLEAN}) / "images/train/a.jpg", exif=exif
    )
    assert list_crowns(load(tmp_path)) == {("train", "a"): CROWNS}


@pytest.mark.parametrize(
    ("declared", "per_image", "common"),
    [
        ("", [None, None], None),
        ("gsd_m: 0.05", [0.05, 0.05], 0.05),
        ("gsd_m: {'A*': 0.02, '*': 0.1}", [0.02, 0.1], None),
        ("gsd_m: {b.jpg: 0.1}", [None, 0.1], None),
    ],
)
def test_ground_resolution_is_a_number_or_by_file_name(tmp_path, declared, per_image, common):
    dataset = load(write_yolo_dataset(tmp_path, {"a.txt": "", "b.txt": ""}, extra=declared))
    assert ([sample.gsd_m for sample in dataset.samples], dataset.gsd_m) == (per_image, common)


def test_float_geotiff_keeps_its_colours_resolution_and_footprint_when_written(tmp_path):
    (tmp_path / "in").mkdir()
    write_geotiff(tmp_path / "in/a.tif", make_canopy(200, 100).astype(np.float32))
    write_file(tmp_path / "in/a.xml", make_voc_xml(*CROWNS))
    source = load(tmp_path / "in")
    write_dataset(source, tmp_path / "out")
    (copy,) = load(tmp_path / "out").samples
    assert np.array_equal(Image.open(copy.image), make_canopy(200, 100))
    assert copy.gsd_m == pytest.approx(0.1, rel=1e-3)
    assert copy.footprint == source.samples[0].footprint


NAMES = st.text(st.characters(categories=["L", "N", "P", "S"]), min_size=1, max_size=8).map(get_name_key)
BOXES = st.tuples(st.integers(0, 99), st.integers(0, 49), st.integers(100, 200), st.integers(50, 100))


@settings(max_examples=30)
@given(
    st.lists(NAMES, min_size=1, max_size=3, unique_by=get_name_key),
    st.lists(BOXES, unique=True),
    st.sampled_from(LabelFormat),
)
def test_writing_and_reading_any_format_changes_nothing(tmp_path_factory, classes, boxes, label_format):
    root = tmp_path_factory.mktemp("round")
    labels = [index % len(classes) for index in range(len(boxes))]
    splits = {
        "train": [
            make_sample(write_file(root / "a.jpg", make_canopy(200, 100)), boxes, labels, (200, 100), gsd_m=0.05)
        ],
        "test": [make_sample(write_file(root / "b.png", make_canopy(200, 100)), size=(200, 100))],
    }
    dataset = merge_datasets([Dataset(classes, splits)])
    write_dataset(dataset, root / "out", label_format)
    reloaded = load(root / "out")
    assert (reloaded.classes, list_crowns(reloaded)) == (dataset.classes, list_crowns(dataset))
    assert [sample.gsd_m for sample in reloaded.samples] == [0.05, None]


def test_the_crowns_data_is_read_whole():
    dataset = load(get_shared_path("data/crowns"))
    lines = sum(len(file.read_text().splitlines()) for file in (get_shared_path("data/crowns/labels")).glob("*/*.txt"))
    assert {name: len(samples) for name, samples in dataset.splits.items()} == {"train": 813, "val": 98, "test": 63}
    assert sum(len(sample.labels) for sample in dataset.samples) == lines
