"""Pascal VOC labels: an XML file per image, with named boxes in pixels."""

from collections.abc import Sequence
from pathlib import Path, PureWindowsPath

from lxml import etree

from crowncount.errors import BadInput
from crowncount.training.dataset.formats.annotations import (
    CrownAnnotation,
    ImageIndex,
    SampleCollector,
    check_size,
    infer_split,
    parse_number,
    read_text,
    rotate_box,
)
from crowncount.training.dataset.samples import SPLITS, Sample

EDGES = ("xmin", "ymin", "xmax", "ymax")


def is_voc(path: Path) -> bool:
    # GIS programs leave their own XML beside images, as `plot.tif.aux.xml` and `plot.tif.xml`.
    return path.suffix.lower() == ".xml" and not path.name.lower().endswith((".aux.xml", ".tif.xml"))


def read_voc(root: Path, files: Sequence[Path], images: ImageIndex, collector: SampleCollector) -> None:
    splits_by_stem = _read_image_sets(files)
    for file in filter(is_voc, files):
        try:
            annotation = etree.fromstring(file.read_bytes(), etree.XMLParser(resolve_entities=False))
        except etree.XMLSyntaxError as error:
            raise BadInput(f"{file}, line {error.lineno}: broken XML ({error.msg}).") from None
        if annotation.tag != "annotation":
            collector.add_warning("XML files that are not Pascal VOC were left out", file.name)
            continue
        image = images.claim_for_labels(file, Path(PureWindowsPath(annotation.findtext("filename", "").strip()).name))
        width, height = (
            parse_number(annotation.findtext(f"size/{side}") or 0, str(file)) for side in ("width", "height")
        )
        check_size(image, (width, height), str(file))
        split = splits_by_stem.get(file.stem) or infer_split(image.path.relative_to(root).parent.parts)
        collector.add_sample(split, image, [_parse_object(element, file) for element in annotation.iterfind("object")])


def _read_image_sets(files: Sequence[Path]) -> dict[str, str]:
    """Return the split of each image that is listed in ImageSets/Main."""
    splits: dict[str, str] = {}
    for file in files:
        if file.parent.name.lower() in ("main", "imagesets") and file.stem.lower() in SPLITS:
            for line, stem in enumerate(map(str.strip, read_text(file).splitlines()), 1):
                if stem and splits.setdefault(stem, file.stem.lower()) != file.stem.lower():
                    raise BadInput(f"{file}, line {line}: {stem} is also in the {splits[stem]} list.")
    return splits


def _parse_object(element: etree._Element, file: Path) -> CrownAnnotation:
    location = f"{file}, line {element.sourceline}"
    edges = [element.findtext(f"bndbox/{edge}") for edge in EDGES]
    if None in edges:
        raise BadInput(f"{location}: this object needs a <bndbox> with {', '.join(EDGES)}.")
    left, top, right, bottom = (parse_number(edge, location) for edge in edges)
    degrees = parse_number(element.findtext("attributes/attribute[name='rotation']/value") or 0, location)
    return CrownAnnotation(element.findtext("name", ""), rotate_box((left, top, right, bottom), degrees), location)


def format_voc_xml(sample: Sample, classes: Sequence[str]) -> bytes:
    def add_children(parent: etree._Element, **children: object) -> None:
        for tag, value in children.items():
            etree.SubElement(parent, tag).text = str(value)

    annotation = etree.Element("annotation")
    add_children(annotation, filename=sample.image.name)
    add_children(etree.SubElement(annotation, "size"), width=sample.width, height=sample.height, depth=3)
    for label, box in zip(sample.labels, sample.boxes, strict=True):
        crown = etree.SubElement(annotation, "object")
        add_children(crown, name=classes[label], difficult=0)
        add_children(
            etree.SubElement(crown, "bndbox"), **{edge: f"{value:g}" for edge, value in zip(EDGES, box, strict=True)}
        )
    return etree.tostring(annotation, encoding="utf-8", xml_declaration=True, pretty_print=True)
