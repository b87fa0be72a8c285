"""COCO labels: one JSON file per split, listing images, categories and boxes in pixels."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from crowncount.errors import BadInput
from crowncount.training.dataset.formats.annotations import (
    Box,
    CrownAnnotation,
    ImageIndex,
    SampleCollector,
    check_size,
    compute_bounds,
    infer_split,
    parse_number,
    rotate_box,
)
from crowncount.training.dataset.samples import Sample


def read_coco(document: dict[str, Any], file: Path, root: Path, images: ImageIndex, collector: SampleCollector) -> None:
    split = infer_split([*file.stem.replace("-", "_").split("_"), *file.relative_to(root).parent.parts])
    names = {str(category["id"]): str(category["name"] or "") for category in document["categories"]}
    crowns: dict[str, list[CrownAnnotation]] = {str(image["id"]): [] for image in document["images"]}
    if len(crowns) < len(document["images"]) or len(names) < len(document["categories"]):
        raise BadInput(f"{file}: two images, or two categories, have the same id.")
    for index, annotation in enumerate(document["annotations"], 1):
        location = f"{file}, annotation {annotation.get('id', index)}"
        image_id, category_id = str(annotation["image_id"]), str(annotation["category_id"])
        if category_id not in names:
            raise BadInput(f"{location}: category id {category_id} has no name.")
        if image_id not in crowns:
            raise BadInput(f"{location}: image id {image_id} is not among the images.")
        if annotation.get("iscrowd") in (1, "1"):
            collector.add_warning("Crowd regions, which are not single crowns, were left out", location)
        else:
            crowns[image_id].append(CrownAnnotation(names[category_id], _parse_box(annotation, location), location))

    # Roboflow lists a parent category that nothing belongs to.
    parents = {category.get("supercategory") for category in document["categories"]}
    used = {crown.species for image_crowns in crowns.values() for crown in image_crowns}
    collector.classes.add_names(
        name for name in names.values() if name.strip() and (name in used or name not in parents)
    )
    for entry in document["images"]:
        location = f"{file}, image {entry['id']}"
        image = images.claim_image(Path(entry["file_name"].strip().replace("\\", "/")), file, location)
        width, height = (parse_number(entry.get(side) or 0, location) for side in ("width", "height"))
        check_size(image, (width, height), location)
        collector.add_sample(split, image, crowns[str(entry["id"])])


def _parse_box(annotation: dict[str, Any], location: str) -> Box:
    if len(annotation.get("bbox") or ()) == 4:
        left, top, width, height = (parse_number(value, location) for value in annotation["bbox"])
        attributes = annotation.get("attributes")
        degrees = attributes.get("rotation") if isinstance(attributes, dict) else None
        return rotate_box((left, top, left + width, top + height), parse_number(degrees or 0, location))
    outline = [parse_number(value, location) for polygon in annotation.get("segmentation") or () for value in polygon]
    if len(outline) < 6:
        raise BadInput(f"{location}: expected a 'bbox' of 4 numbers, or polygons in 'segmentation'.")
    return compute_bounds(outline)


def build_coco_document(samples: Sequence[Sample], classes: Sequence[str]) -> dict[str, list[dict[str, Any]]]:
    """Return the samples as COCO labels. Ids start at 1, because COCO's tools use 0 for "no match"."""
    images = []
    annotations: list[dict[str, Any]] = []
    for image_id, sample in enumerate(samples, 1):
        images.append({"id": image_id, "file_name": sample.image.name, "width": sample.width, "height": sample.height})
        for label, (left, top, right, bottom) in zip(sample.labels.tolist(), sample.boxes.tolist(), strict=True):
            width, height = right - left, bottom - top
            annotations.append(
                {
                    "id": len(annotations) + 1,
                    "image_id": image_id,
                    "category_id": label + 1,
                    "bbox": [left, top, width, height],
                    "area": width * height,
                    "iscrowd": 0,
                }
            )
    categories = [{"id": label, "name": name} for label, name in enumerate(classes, 1)]
    return {"images": images, "annotations": annotations, "categories": categories}
