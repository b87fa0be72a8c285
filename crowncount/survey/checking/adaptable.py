"""The minimum review needed to adapt a model. The service checks it before it queues the task."""

import numpy as np
import shapely

from crowncount.errors import BadInput
from crowncount.survey.records.record import SurveyRecord

MIN_PATCHES, MIN_TREES = 5, 30
MAX_UNSAMPLED_FRACTION = 0.05  # of the site's trees, for a species that the adapted model would not know


def check_adaptable(record: SurveyRecord) -> None:
    patches = record.review.checked
    trees = sum(map(len, record.review.find_points_in_patches(patches, record.listed.centres)))
    if len(patches) < MIN_PATCHES or trees < MIN_TREES:
        raise BadInput(
            f"Adapting needs at least {MIN_PATCHES} checked patches that hold {MIN_TREES} trees between them, and "
            f"this survey has {len(patches)} with {trees}. Check more: 20 patches are a good start."
        )
    site_labels = record.labels[shapely.intersects_xy(record.site, record.listed.centres)]
    for label in find_unsampled_labels(record):
        if (fraction := np.mean(site_labels == label)) >= MAX_UNSAMPLED_FRACTION:
            raise BadInput(
                f"{fraction:.0%} of the trees are {record.classes[label]}, but no checked patch contains one, so an "
                "adapted model would misname them all. Check more patches, until some contain that species."
            )


def find_unsampled_labels(record: SurveyRecord) -> list[int]:
    """Return the labels of the listed species that occur in no checked patch, either before or after corrections."""
    labels = set(record.labels.tolist())
    for trees in (record.listed, record.classified[record.counted]):
        for rows in record.review.find_points_in_patches(record.review.checked, trees.centres):
            labels.difference_update(trees.labels[rows].tolist())
    return sorted(labels)
