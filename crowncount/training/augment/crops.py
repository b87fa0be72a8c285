"""Builds training batches of square crops, each filled with randomly transformed pieces of the labelled images."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from crowncount.engines.runtime import PADDING_VALUE
from crowncount.training.augment import colours
from crowncount.training.augment.copy_paste import (
    DonorCrowns,
    draw_distractor,
    find_free_box,
    paste_crown,
    sample_orchard_centres,
)
from crowncount.training.augment.distractors import draw_roads, generate_ground
from crowncount.training.dataset import Sample
from crowncount.training.dataset.images import read_rgb
from crowncount.training.dataset.samples import count_crowns, transform_boxes
from crowncount.training.plan import get_letterbox_scale, get_serving_scale
from crowncount.training.recipe import Recipe

MIN_PIECE_PX = 32
FULL_TILE_EVERY = 8
CACHE_BYTES = 1 << 30
SYNTHETIC_GROUND_PROBABILITY = 0.35
# In descending order, so that large crowns are placed while there is free space.
PASTE_ZOOM_RANGES = ((1.1, 2.2), (0.6, 1.6), (0.3, 1.2), (0.15, 0.8), (0.15, 0.5))
LEAF_TEXTURE_PROBABILITY = 0.5
DISTRACTOR_ATTEMPTS = 4
ORCHARD_CROWN_PX = (14, 64)
ORCHARD_DONORS = 3
MAX_COPIES = 5
COPY_BRIGHTNESS = 0.2
COPY_ANGLES = (-45, -30, -15, 15, 30, 45)

Floats = NDArray[np.float64]


def compute_repeat_factors(samples: Sequence[Sample], class_count: int) -> Floats:
    """Return each image's repeat factor, 1 to MAX_COPIES, that makes its rarest class as frequent as the commonest."""
    present = count_crowns(samples, class_count) > 0
    image_counts = present.sum(0)
    return np.clip((present * image_counts.max() / np.maximum(image_counts, 1)).max(1), 1, MAX_COPIES)


@dataclass
class Crop:
    pixels: colours.Pixels
    trust: NDArray[np.float32]  # per class and pixel: the weight of the background loss
    boxes: list[Floats] = field(default_factory=lambda: [np.zeros((0, 4))])
    labels: list[NDArray[np.int64]] = field(default_factory=lambda: [np.zeros(0, np.int64)])


class CropBatches:
    """Item `n` is the batch of step `n`. It depends only on `n` and the seed, so a resumed run is reproducible."""

    def __init__(self, samples: Sequence[Sample], classes: Sequence[str], recipe: Recipe, balance: bool) -> None:
        self.samples, self.classes, self.recipe = samples, classes, recipe
        self.sources = [recipe.get_source(sample.image) for sample in samples]
        self.repeat_factors = compute_repeat_factors(samples, len(classes)) if balance else np.ones(len(samples))
        weights = np.array([source.weight for source in self.sources])
        self.probabilities = weights * self.repeat_factors / (weights @ self.repeat_factors)
        # Sources that are usually recoloured have unnatural colours, so they are not used as target palettes.
        natural = np.array([source.weight if source.recolour <= 0.5 else 0.0 for source in self.sources])
        self.palette_probabilities = natural / natural.sum() if natural.any() else self.probabilities
        self.donors = DonorCrowns(samples, [index for index, source in enumerate(self.sources) if source.donor])
        self.steps_per_epoch = math.ceil(len(samples) / recipe.batch)
        self._cache: dict[int, tuple[colours.Pixels, colours.ColourMap]] = {}
        self._cached_bytes = 0

    def __len__(self) -> int:
        return self.steps_per_epoch * self.recipe.epochs

    def __getitem__(self, step: int) -> dict[str, Any]:
        rng = np.random.default_rng([self.recipe.seed, step])
        side, count = min(self.recipe.crop or self.recipe.imgsz, self.recipe.imgsz), self.recipe.batch
        if step % FULL_TILE_EVERY == FULL_TILE_EVERY - 1:
            # Global pooling gives different values on a full tile than on a crop, and serving uses full tiles.
            side, count = self.recipe.imgsz, math.ceil(count * (side / self.recipe.imgsz) ** 2)
        crops = [self.build_crop(side, rng) for _ in range(count)]
        boxes = [np.concatenate(crop.boxes) for crop in crops]
        corners = (np.concatenate(boxes) / side).astype(np.float32)
        return {
            "img": np.stack([crop.pixels for crop in crops]),
            "trust": np.stack([crop.trust[:, 4::8, 4::8] for crop in crops]),
            "bboxes": np.hstack(((corners[:, :2] + corners[:, 2:]) / 2, corners[:, 2:] - corners[:, :2])),
            "cls": np.concatenate([labels for crop in crops for labels in crop.labels]),
            "batch_idx": np.repeat(np.arange(count), [len(crop_boxes) for crop_boxes in boxes]),
        }

    def _read_image(self, index: int) -> tuple[colours.Pixels, colours.ColourMap]:
        if index in self._cache:
            return self._cache[index]
        pixels = read_rgb(self.samples[index].image)
        entry = pixels, colours.fit_palette(pixels)
        if self._cached_bytes + pixels.nbytes <= CACHE_BYTES:
            self._cache[index] = entry
            self._cached_bytes += pixels.nbytes
        return entry

    def build_crop(self, side: int, rng: np.random.Generator) -> Crop:
        crop = Crop(
            np.full((side, side, 3), PADDING_VALUE, np.uint8), np.ones((len(self.classes), side, side), np.float32)
        )
        if self.donors and self._sample_bernoulli(self.recipe.augment.orchard, rng):
            self._draw_orchard(crop, rng)
            return crop
        use_copy_paste = self.donors and rng.random() < self.recipe.augment.transplant
        if use_copy_paste and rng.random() < SYNTHETIC_GROUND_PROBABILITY:
            crop.pixels = generate_ground(side, rng)
            draw_roads(crop.pixels, rng)
        else:
            self._fill_mosaic(crop, side, rng)
        if use_copy_paste:
            shadow = rng.uniform(-0.8, 0.8, 2)
            for _ in range(DISTRACTOR_ATTEMPTS):
                draw_distractor(crop.pixels, np.concatenate(crop.boxes), shadow, rng)
            for zoom in PASTE_ZOOM_RANGES:
                self._paste_donor_crown(crop, rng.uniform(*zoom), shadow, rng)
        return crop

    @staticmethod
    def _sample_bernoulli(probability: float, rng: np.random.Generator) -> bool:
        """Return True with `probability`. At 0 it does not advance `rng`, so other augmentations are unaffected."""
        return probability > 0 and rng.random() < probability

    def _draw_orchard(self, crop: Crop, rng: np.random.Generator) -> None:
        """Fill the crop with rows of similar crowns on synthetic ground."""
        side, shadow = len(crop.pixels), rng.uniform(-0.45, 0.45, 2)
        crop.pixels = generate_ground(side, rng)
        crown_px = np.exp(rng.uniform(*np.log(ORCHARD_CROWN_PX)))
        donor_crowns = []
        for _ in range(ORCHARD_DONORS):
            index, core, label = self.donors.sample_crown(rng)
            crown = cv2.resize(self._read_image(index)[0][core], (round(crown_px),) * 2, interpolation=cv2.INTER_AREA)
            donor_crowns.append((self._augment_colours(np.asarray(crown), index, False, rng), label))
        centres = sample_orchard_centres(side, crown_px, rng)
        # Draw towards the sun, so that no shadow is drawn over a crown.
        for centre in centres[np.argsort(centres @ -shadow)]:
            crown, label = donor_crowns[rng.integers(len(donor_crowns))]
            size = (crown_px * rng.uniform(0.75, 1.2) * rng.uniform(0.92, 1.08, 2)).astype(np.int64)
            crown = cv2.resize(np.rot90(crown, int(rng.integers(4))), size.tolist())
            corner = (centre - size / 2).astype(np.int64)
            self._add_crown(crop, np.asarray(crown), np.concatenate((corner, corner + size)), label, shadow, rng)
        crop.pixels = colours.blur_or_sharpen(crop.pixels, rng)

    def _fill_mosaic(self, crop: Crop, side: int, rng: np.random.Generator) -> None:
        empty_regions = [(0, 0, side, side)]
        if rng.random() < self.recipe.augment.mosaic:
            x, y = (int(cut) for cut in rng.integers(side // 4, 3 * side // 4, 2))
            empty_regions = [(0, 0, x, y), (x, 0, side, y), (0, y, x, side), (x, y, side, side)]
        # Serving pads a small image, so some crops keep their padding.
        fill = rng.random() < (0.85 if self.recipe.augment.mosaic else 0)
        while empty_regions:
            left, top, right, bottom = empty_regions.pop()
            if min(right - left, bottom - top) >= min(MIN_PIECE_PX, side // 4):
                width, height = self._paste_piece(crop, left, top, np.array([right - left, bottom - top]), rng)
                if fill:
                    empty_regions += [(left + width, top, right, top + height), (left, top + height, right, bottom)]

    def _paste_donor_crown(self, crop: Crop, zoom: float, shadow: Floats, rng: np.random.Generator) -> None:
        index, core, label = self.donors.sample_crown(rng)
        crown = np.rot90(self._read_image(index)[0][core], int(rng.integers(4)))
        # High-resolution imagery is not downsampled first: it is the only source of large, sharp crowns.
        scale = max(get_serving_scale(self.samples[index], self.recipe), 1) * zoom
        size = np.maximum(np.array(crown.shape[1::-1]) * scale, 8).astype(np.int64)
        if (box := find_free_box(size, len(crop.pixels), np.concatenate(crop.boxes), rng)) is not None:
            crown = np.asarray(
                cv2.resize(crown, size.tolist(), interpolation=cv2.INTER_AREA if scale < 1 else cv2.INTER_CUBIC)
            )
            crown = self._augment_colours(crown, index, False, rng)
            if rng.random() < LEAF_TEXTURE_PROBABILITY:
                crown = colours.add_leaf_texture(crown, self._read_image(self.donors.sample_crown(rng)[0])[0], rng)
            self._add_crown(crop, crown, box, label, shadow, rng)

    def _add_crown(
        self, crop: Crop, crown: colours.Pixels, box: np.ndarray, label: int, shadow: Floats, rng: np.random.Generator
    ) -> None:
        box = paste_crown(crop.pixels, crown, box, shadow, rng)
        crop.trust[:, box[1] : box[3], box[0] : box[2]] = 1
        crop.boxes.append(box[None].astype(np.float64))
        crop.labels.append(np.array([label]))

    def _paste_piece(
        self, crop: Crop, left: int, top: int, max_size: NDArray[np.int64], rng: np.random.Generator
    ) -> tuple[int, int]:
        """Paste a piece of a random image at (`left`, `top`), and return the piece's width and height."""
        index = int(rng.choice(len(self.samples), p=self.probabilities))
        sample, source = self.samples[index], self.sources[index]
        is_copy = rng.random() > 1 / self.repeat_factors[index]
        letterboxed = rng.random() < source.letterbox
        matrix, size = self._sample_transform(index, max_size, is_copy, letterboxed, rng)
        width, height = int(size[0]), int(size[1])
        piece = warp_image(self._read_image(index)[0], matrix, width, height)
        augmented = self._augment_colours(piece, index, is_copy, rng)
        if self.donors and self._sample_bernoulli(source.leafy, rng):
            augmented = colours.add_leaf_texture(augmented, self._read_image(self.donors.sample_crown(rng)[0])[0], rng)
        elif sample.gsd_m and not letterboxed and self._sample_bernoulli(self.recipe.augment.coarsen, rng):
            piece_gsd_m = sample.gsd_m / math.sqrt(abs(np.linalg.det(matrix[:, :2])))
            factor = rng.uniform(1, np.clip(source.coarsest_m / piece_gsd_m, 1, 3))
            augmented = colours.downsample_and_restore(augmented, factor, rng)
        crop.pixels[top : top + height, left : left + width] = augmented

        full_boxes = _scale_boxes(transform_boxes(sample.boxes.astype(np.float64), matrix), source.box_scale)
        boxes = full_boxes.clip(0, np.tile(size, 2))
        sides = boxes[:, 2:] - boxes[:, :2]
        min_areas = self.recipe.augment.least_visible * (full_boxes[:, 2:] - full_boxes[:, :2]).prod(1)
        keep_mask = (sides.prod(1) >= min_areas) & (sides.min(1) >= 2)
        crop.boxes.append(boxes[keep_mask] + (left, top, left, top))
        labels = sample.labels[keep_mask].astype(np.int64)
        if letterboxed and self.recipe.fallback:
            # A species shown far from its true size resembles others (a large banana looks like a palm).
            labels[:] = self.classes.index(self.recipe.fallback)
        crop.labels.append(labels)
        for name in source.unlabelled:
            trust = np.where(_mask_unlabelled_vegetation(piece, boxes[keep_mask]), source.trust, 1)
            crop.trust[self.classes.index(name), top : top + height, left : left + width] = trust
        return width, height

    def _sample_transform(
        self, index: int, max_size: NDArray[np.int64], is_copy: bool, letterboxed: bool, rng: np.random.Generator
    ) -> tuple[Floats, NDArray[np.int64]]:
        """Return a random affine map from the image to a piece of at most `max_size`, and the piece's size."""
        augment, sample = self.recipe.augment, self.samples[index]
        if letterboxed:
            scale = get_letterbox_scale(sample, self.recipe) * rng.uniform(0.5, 1.2)
        else:
            zoom = self.sources[index].zoom or augment.zoom
            scale = get_serving_scale(sample, self.recipe) * np.exp(rng.uniform(*np.log(zoom)))
        degrees = rng.uniform(-45, 45) if rng.random() < augment.rotate else 0.0
        signs = np.where((augment.flip != "none", augment.flip == "all"), rng.choice((-1, 1), 2), 1)
        if is_copy:
            scale, degrees, signs = scale * rng.uniform(0.9, 1.1), int(rng.choice(COPY_ANGLES)), rng.choice((-1, 1), 2)
        unrotated = np.diag(
            scale * signs * np.exp(rng.uniform(-augment.stretch, augment.stretch) * np.array([0.5, -0.5]))
        )
        if augment.flip == "all" and rng.random() < 0.5:
            unrotated = unrotated[::-1]
        image_size = np.array([sample.width, sample.height])
        extent = np.abs(unrotated) @ image_size
        size = np.minimum(np.maximum(extent.round(), 1), max_size).astype(np.int64)
        # Clipping a wider range samples the image's borders about as often as its centre.
        shift = (rng.uniform(-0.65, 0.65, 2).clip(-0.5, 0.5) * (extent - size)).round()
        linear = cv2.getRotationMatrix2D((0, 0), float(degrees), 1)[:, :2] @ unrotated
        return np.column_stack((linear, size / 2 + shift - linear @ image_size / 2)), size

    def _augment_colours(
        self, piece: colours.Pixels, index: int, is_copy: bool, rng: np.random.Generator
    ) -> colours.Pixels:
        augment, palette = self.recipe.augment, self._read_image(index)[1]
        colour_map = np.eye(4)
        if rng.random() < self.sources[index].recolour:
            target_palette = self._read_image(int(rng.choice(len(self.samples), p=self.palette_probabilities)))[1]
            colour_map = colours.transfer_palette(palette, target_palette, rng.uniform(0.6, 1))
        brightness = max(augment.brightness, COPY_BRIGHTNESS) if is_copy else augment.brightness
        colour_map = colours.sample_jitter((colour_map @ palette)[:3, 3], brightness, augment.colour, rng) @ colour_map
        if self._sample_bernoulli(augment.false_colour, rng):
            colour_map = colours.sample_false_colour(rng) @ colour_map
        piece = np.asarray(cv2.transform(piece, colour_map[:3]))
        if self._sample_bernoulli(augment.tone, rng):
            piece = colours.apply_tone_curve(piece, rng)
        return colours.blur_or_sharpen(piece, rng) if rng.random() < augment.sharpness else piece


def _mask_unlabelled_vegetation(piece: colours.Pixels, boxes: Floats) -> NDArray[np.bool_]:
    """Return the mask of the vegetation outside the labelled boxes, where an unlabelled crown could be."""
    mask = colours.compute_vegetation_mask(piece)
    for left, top, right, bottom in _scale_boxes(boxes, 1.3).clip(0).round().astype(int):
        mask[top:bottom, left:right] = False
    return mask


def _scale_boxes(boxes: Floats, factor: float) -> Floats:
    return boxes + (factor - 1) / 2 * np.tile(boxes[:, 2:] - boxes[:, :2], 2) * (-1, -1, 1, 1)


def warp_image(pixels: colours.Pixels, matrix: Floats, width: int, height: int) -> colours.Pixels:
    linear, offset = matrix[:, :2], matrix[:, 2]
    scale = math.sqrt(abs(np.linalg.det(linear)))
    if scale < 0.7:
        # warpAffine does not average, so it would alias where serving does not.
        size = np.array(pixels.shape[1::-1])
        reduced_size = np.ceil(size * scale).astype(int)
        pixels, linear = (
            np.asarray(cv2.resize(pixels, reduced_size.tolist(), interpolation=cv2.INTER_AREA)),
            linear * size / reduced_size,
        )
    # OpenCV's origin is the centre of the first pixel; the boxes' origin is its corner.
    centred = np.column_stack((linear, offset + linear.sum(1) / 2 - 0.5))
    return np.asarray(cv2.warpAffine(pixels, centred, (width, height), borderValue=(PADDING_VALUE,) * 3))
