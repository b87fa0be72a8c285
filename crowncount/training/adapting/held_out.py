"""Selects the patches that are excluded from training, and decides from them whether an adapted model is better.

The adapted model replaces the survey's model only if it passes four tests on those patches: it needs fewer
corrections, its counts are no worse, its species proportions are no worse, and its crowns have the same width.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from crowncount.errors import BadInput
from crowncount.training.adapting.examples import PatchExample
from crowncount.training.adapting.point_metrics import PointErrors

HELD_OUT_FRACTION = 0.25
# A model that learns new species may miscount by this fraction of the held-out trees more than the survey's model.
NEW_SPECIES_MISCOUNT_TOLERANCE = 0.05
SPECIES_TOLERANCE = 0.05  # the increase in the species error that is taken as noise; at least one tree
WIDTH_TOLERANCE = 0.1


def select_held_out(examples: Sequence[PatchExample], trained_before: Sequence[bool]) -> list[int]:
    """Return the indices of the test examples: about a quarter of the patches, with an eighth of the trees or more.

    Patches that the survey's model was trained on come last, because they would bias the test in its favour. A patch is
    skipped if it would leave less than half of a species for training.
    """
    class_count = 1 + max(example.labels.max(initial=0) for example in examples)
    counts = np.array([np.bincount(example.labels, minlength=class_count) for example in examples])
    shuffled = np.random.default_rng(0).permutation(len(examples)).tolist()
    selected: list[int] = []
    for index in sorted(shuffled, key=lambda index: trained_before[index]):
        has_enough_trees = counts[selected].sum() >= HELD_OUT_FRACTION / 2 * counts.sum()
        if has_enough_trees and len(selected) >= HELD_OUT_FRACTION * len(examples):
            break
        preserves_training_species = (2 * counts[[*selected, index]].sum(axis=0) <= counts.sum(axis=0)).all()
        if preserves_training_species and 2 * (len(selected) + 1) <= len(examples):
            selected.append(index)
    if not counts[selected].any():
        raise BadInput("The checked trees stand in too few patches to hold any out for a test. Check more patches.")
    return selected


@dataclass(frozen=True)
class HeldOutTest:
    patches: int
    checked: Counter[str]  # the checked trees by species
    before: PointErrors  # of the survey's model
    after: PointErrors  # of the adapted model
    has_new_species: bool

    def list_failures(self) -> list[str]:
        """Return a phrase for each test that the adapted model fails."""
        before, after, trees = self.before, self.after, self.checked.total()
        failures = []
        if after.corrections >= before.corrections:
            failures.append("needs no fewer corrections")
        if after.miscount > before.miscount + (NEW_SPECIES_MISCOUNT_TOLERANCE * trees if self.has_new_species else 0):
            failures.append("miscounts by more")
        max_species_error = self._compute_species_error(before) + max(SPECIES_TOLERANCE, 1 / trees)
        if self._compute_species_error(after) > max_species_error:
            failures.append("distorts the species proportions")
        if after.width_ratio is not None and abs(after.width_ratio - 1) > WIDTH_TOLERANCE:
            failures.append("changes the crown widths")
        return failures

    def describe_outcome(self, gsd_m: float | None) -> list[str]:
        """Return sentences on the counts, species, widths and verdict. `gsd_m` is the adapted model's resolution."""
        before, after = self.before, self.after
        sentences = [
            f"On {self.patches} held-out patches with {self.checked.total():,} trees, the adapted model needs "
            f"{after.corrections:,} corrections and miscounts by {after.miscount:,}; the survey's model "
            f"needed {before.corrections:,} and miscounted by {before.miscount:,}."
        ]
        if len({*self.checked, *before.counts, *after.counts}) > 1:
            sentences.append(
                f"The checked trees are {_format_proportions(self.checked)}; the adapted model finds "
                f"{_format_proportions(after.counts)}, and the survey's model found "
                f"{_format_proportions(before.counts)}."
            )
        if after.width_ratio is None:
            sentences.append(
                "Crown widths could not be tested, because too few of these trees have a detected box. "
                "Do not rely on the adapted model's crown sizes."
            )
        else:
            sentences.append(f"Crowns that both models detect are {after.width_ratio:.0%} as wide as before.")
        if gsd_m and before.mean_width_px and after.mean_width_px:
            sentences.append(
                f"The mean width of all detected crowns goes from {before.mean_width_px * gsd_m:.1f} m "
                f"to {after.mean_width_px * gsd_m:.1f} m."
            )
        if failures := self.list_failures():
            sentences.append(
                f"The adapted model was rejected, because it {' and '.join(failures)}. "
                "Keep the survey's model, or check more patches and adapt again."
            )
        return sentences

    def _compute_species_error(self, errors: PointErrors) -> float:
        """Return the fraction of the detections that must change species to match the checked proportions."""
        detected = max(sum(errors.counts.values()), 1)
        proportions = {name: count / self.checked.total() for name, count in self.checked.items()}
        return 1 - sum(min(errors.counts.get(name, 0) / detected, fraction) for name, fraction in proportions.items())


def _format_proportions(counts: Mapping[str, int]) -> str:
    total = sum(counts.values())
    return ", ".join(f"{count / total:.0%} {name}" for name, count in sorted(counts.items())) or "none"
