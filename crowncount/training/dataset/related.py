"""Finds images that must stay in one split: copies, overlapping tiles and neighbouring video frames."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import combinations

import shapely

from crowncount.training.dataset.images import read_rgb
from crowncount.training.dataset.overlap import SIDE_PX, ImageFeatures, find_overlapping_pairs
from crowncount.training.dataset.samples import Dataset, Sample

Pairs = set[tuple[int, int]]

_ROBOFLOW_SUFFIX = re.compile(r"(_(jpe?g|png|tiff?))?\.rf\.[0-9a-f]+$")
_AUGMENTED_SUFFIX = re.compile(
    r"([ _.-]+(aug(mented)?|copy|[hv]?flip(ped)?[hv]?|mirror(ed)?|rot(ated?)?|bright(ness)?|scaled?)[_-]{0,2}[\d.]*)+$"
)
_FRAME = re.compile(r"(.*)frame[ _-]?(\d+)")
NEIGHBOURING_FRAMES = 3

# About 2 cm, in degrees: enough for the rounding in the corners of tiles that abut.
_TOLERANCE_DEGREES = 2e-7


class RelatedImageFinder:
    """Finds related images by their names, their footprints and, unless `by_pixels` is off, their pixels."""

    def __init__(self, samples: Sequence[Sample], *, by_pixels: bool = True) -> None:
        self._metadata_pairs = _pair_by_name(samples) | _pair_by_footprint(samples, -_TOLERANCE_DEGREES)
        # Abutting tiles share only the crowns on their border: they are grouped where possible, but never dropped.
        self.abutting = _pair_by_footprint(samples, _TOLERANCE_DEGREES)
        self._features = []
        if by_pixels:
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                self._features = list(
                    pool.map(lambda sample: ImageFeatures.from_rgb(read_rgb(sample.image, SIDE_PX)), samples)
                )

    def find_pairs(self, queries: Sequence[int], candidates: Sequence[int]) -> Pairs:
        """Return the related pairs of an image in `queries` and an image in `candidates`."""
        query_set, candidate_set = set(queries), set(candidates)
        directed_pairs = self._metadata_pairs | {(b, a) for a, b in self._metadata_pairs}
        pairs = {(a, b) for a, b in directed_pairs if a in query_set and b in candidate_set}
        if self._features:
            pairs |= find_overlapping_pairs(self._features, queries, candidates)
        return pairs


def find_leaks(dataset: Dataset, *, by_pixels: bool = True) -> list[tuple[tuple[str, Sample], tuple[str, Sample]]]:
    """Return the pairs of related images that lie in different splits, each with the name of its split."""
    split_samples = [(name, sample) for name, samples in dataset.splits.items() for sample in samples]
    if len(dataset.splits) < 2:
        return []
    finder = RelatedImageFinder(dataset.samples, by_pixels=by_pixels)
    members = [[index for index, (split, _) in enumerate(split_samples) if split == name] for name in dataset.splits]
    pairs = set().union(*(finder.find_pairs(queries, candidates) for queries, candidates in combinations(members, 2)))
    return [(split_samples[a], split_samples[b]) for a, b in sorted(pairs)]


def _pair_by_name(samples: Sequence[Sample]) -> Pairs:
    groups = defaultdict(list)
    for index, sample in enumerate(samples):
        stem = _AUGMENTED_SUFFIX.sub("", sample.image.stem.casefold())
        groups[_AUGMENTED_SUFFIX.sub("", _ROBOFLOW_SUFFIX.sub("", stem))].append(index)
    pairs = {pair for group in groups.values() for pair in combinations(group, 2)}

    videos = defaultdict(list)
    for name, group in groups.items():
        if frame := _FRAME.fullmatch(name):
            videos[frame[1]].append((int(frame[2]), group))
    for frames in videos.values():
        frames.sort()
        for frame_index, (_, group) in enumerate(frames):
            for _, later in frames[frame_index + 1 : frame_index + 1 + NEIGHBOURING_FRAMES]:
                pairs |= {(a, b) for a in group for b in later}
    return pairs


def _pair_by_footprint(samples: Sequence[Sample], margin: float) -> Pairs:
    footprints = shapely.buffer([sample.footprint for sample in samples], margin, join_style="mitre")
    queries, candidates = shapely.STRtree(footprints).query(footprints, predicate="intersects").tolist()
    return {(a, b) for a, b in zip(queries, candidates, strict=True) if a < b}
