"""Detects outlines that cover only part of their imagery, whose other trees would be trained as background.

The labelled ground is estimated as the crowns, the gaps between them, and a margin of one typical spacing. Only gaps
narrower than MAX_GAP_SPACINGS are included, which excludes the ground between two sample plots.
"""

from typing import NamedTuple

import numpy as np
import shapely

from crowncount.survey.detection.merging import compute_centres

MAX_GAP_SPACINGS = 8
MAX_UNLABELLED_FRACTION = 0.3
# With fewer labelled crowns, or space for fewer missing ones, unlabelled ground may be a natural clearing.
MIN_CROWNS, MIN_MISSING_CROWNS = 5, 10


class LabelCoverage(NamedTuple):
    crowns: int
    labelled_m2: float
    unlabelled_m2: float

    @classmethod
    def from_boxes(cls, boxes: np.ndarray, ground_points: np.ndarray, point_area_m2: float) -> LabelCoverage:
        """Measure coverage at `ground_points`, a regular grid in which each point represents `point_area_m2`."""
        spacing = float(np.median(boxes[:, 2:] - boxes[:, :2]))
        points = shapely.points(compute_centres(boxes))
        _, distances = shapely.STRtree(points).query_nearest(points, exclusive=True, return_distance=True)
        if len(distances):
            spacing = max(spacing, float(np.median(distances)))
        radius = MAX_GAP_SPACINGS * spacing / 2
        dilated = shapely.union_all(shapely.box(*(boxes + np.array([-radius, -radius, radius, radius])).T))
        covered = dilated.buffer(spacing - radius, join_style="mitre")
        shapely.prepare(covered)
        inside = int(shapely.intersects_xy(covered, ground_points).sum())
        return cls(len(boxes), inside * point_area_m2, (len(ground_points) - inside) * point_area_m2)

    @property
    def unlabelled_fraction(self) -> float:
        return self.unlabelled_m2 / (self.labelled_m2 + self.unlabelled_m2) if self.unlabelled_m2 else 0

    @property
    def is_partial(self) -> bool:
        fits_many_crowns = self.crowns * self.unlabelled_m2 >= MIN_MISSING_CROWNS * self.labelled_m2
        return self.unlabelled_fraction > MAX_UNLABELLED_FRACTION and self.crowns >= MIN_CROWNS and fits_many_crowns
