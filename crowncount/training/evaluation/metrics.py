"""Computes one model's scores under many weightings of the images, for the bootstrap.

`weights` has a row per weighting and a column per image. Each score has a row per weighting, and a column per class
followed by one for all classes together. An undefined score, such as recall without crowns, is NaN.
"""

import numpy as np

from crowncount.training.evaluation.matching import IOUS, RECALLS, Matches

CONFIDENCES = np.linspace(0, 1, 101)

Scores = dict[str, np.ndarray]


def divide_or_nan(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    return numerator / np.where(denominator > 0, denominator, np.nan)


def compute_detection_scores(served: Matches, candidates: Matches, labelled: np.ndarray, weights: np.ndarray) -> Scores:
    """Return precision, recall and F1 of `served`, and AP of `candidates`. Row 0 of `weights` must be all ones."""
    hits, detected = (weights @ _count_matches(served, mask, labelled.shape) for mask in (served.hits[0], slice(None)))
    crowns = weights @ _append_total(labelled)
    observed_ap = candidates.precision.mean(axis=1)[None]
    ap = np.concatenate([observed_ap, compute_weighted_ap(candidates, labelled, weights[1:])])
    mean_ap = divide_or_nan(np.nansum(ap, axis=2, keepdims=True), np.isfinite(ap).sum(axis=2, keepdims=True))
    ap = np.concatenate([ap, mean_ap], axis=2)
    return {
        "precision": divide_or_nan(hits, detected),
        "recall": divide_or_nan(hits, crowns),
        "f1": divide_or_nan(2 * hits, detected + crowns),
        "ap50": ap[:, 0],
        "ap75": ap[:, 5],
        "ap50_95": ap.mean(axis=1),
    }


def compute_count_scores(served: Matches, labelled: np.ndarray, weights: np.ndarray) -> Scores:
    """Return the totals and the per-image count errors. An image of weight 0 is excluded."""
    detected = _count_matches(served, slice(None), labelled.shape)
    crowns = _append_total(labelled)
    images = weights.sum(axis=1, keepdims=True)
    return {
        "labelled": weights @ crowns,
        "counted": weights @ detected,
        "mae": divide_or_nan(weights @ np.abs(detected - crowns), images),
        "bias": divide_or_nan(weights @ (detected - crowns), images),
        "relative_bias": divide_or_nan(weights @ (detected - crowns), weights @ crowns),
    }


def compute_weighted_ap(matches: Matches, labelled: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return COCO's AP (weighting x IoU threshold x class) as if each image were repeated by its weight.

    Repeating an image does not change its matches, so only the cumulative sums are recomputed. The library would match
    every image again for every draw.
    """
    ap = np.full((len(weights), len(IOUS), labelled.shape[1]), np.nan)
    crowns = weights @ labelled
    for label in range(labelled.shape[1]):
        class_mask = matches.labels == label
        images = matches.images[class_mask]
        hit_ranks = [np.flatnonzero(hits) for hits in matches.hits[:, class_mask]]
        for row in np.flatnonzero(crowns[:, label]):
            copies = weights[row, images]
            detected = np.maximum(copies.cumsum(), 1)
            for column, ranks in enumerate(hit_ranks):
                hits = copies[ranks].cumsum()
                best_precision = np.maximum.accumulate((hits / detected[ranks])[::-1])[::-1]
                recall_indices = np.searchsorted(hits / crowns[row, label], RECALLS)
                ap[row, column, label] = best_precision[recall_indices[recall_indices < len(hits)]].sum() / len(RECALLS)
    return ap


def compute_f1_curves(matches: Matches, labelled: np.ndarray) -> np.ndarray:
    """Return F1 at each of CONFIDENCES (rows) for each class, then for all classes together."""
    rows = []
    crowns = _append_total(labelled).sum(axis=0)
    for confidence in CONFIDENCES:
        keep_mask = matches.confidences >= confidence
        hits = _count_matches(matches, keep_mask & matches.hits[0], labelled.shape).sum(axis=0)
        detected = _count_matches(matches, keep_mask, labelled.shape).sum(axis=0)
        rows.append(divide_or_nan(2 * hits, detected + crowns))
    return np.array(rows)


def _count_matches(matches: Matches, mask: np.ndarray | slice, shape: tuple[int, ...]) -> np.ndarray:
    cells = np.ravel_multi_index((matches.images[mask], matches.labels[mask]), shape)
    return _append_total(np.bincount(cells, minlength=shape[0] * shape[1]).reshape(shape))


def _append_total(counts: np.ndarray) -> np.ndarray:
    return np.column_stack([counts, counts.sum(axis=1)])
