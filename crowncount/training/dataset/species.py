"""Maps species names to class labels, and renames or merges classes."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

import numpy as np

from crowncount.errors import BadInput
from crowncount.names import get_name_key, normalize_name
from crowncount.training.dataset.samples import Dataset, Sample


class ClassList:
    """Assigns labels to names in order of first appearance, and stores the first spelling of each."""

    def __init__(self, names: Iterable[str] = ()) -> None:
        self.names: list[str] = []
        self._labels: dict[str, int] = {}
        self.add_names(names)

    def add_name(self, name: str) -> int:
        label = self._labels.setdefault(get_name_key(name), len(self.names))
        if label == len(self.names):
            self.names.append(normalize_name(name))
        return label

    def add_names(self, names: Iterable[str]) -> np.ndarray:
        return np.array([self.add_name(name) for name in names], dtype=np.int64)


def get_similar_name_warnings(names: Iterable[str]) -> list[str]:
    """Return a warning for classes that differ only in punctuation or spacing, which is usually a typo."""
    by_letters = defaultdict(list)
    for name in names:
        by_letters["".join(filter(str.isalnum, get_name_key(name)))].append(name)
    groups = [" and ".join(f"'{name}'" for name in group) for group in by_letters.values() if len(group) > 1]
    return [f"The classes {group} differ only in punctuation or spacing. `rename` joins them." for group in groups]


def apply_rename_rules(names: Sequence[str], rules: Sequence[str]) -> list[str]:
    """Apply to each name the first `PATTERN=CLASS` rule that matches it."""
    result = list(names)
    unmatched = set(range(len(names)))
    for rule in rules:
        pattern, _, target = rule.rpartition("=")
        if not normalize_name(pattern) or not normalize_name(target):
            raise BadInput(f"Cannot read the renaming rule {rule!r}: write PATTERN=CLASS, as in 'Quercus*=oak'.")
        matched = {index for index, name in enumerate(names) if fnmatchcase(get_name_key(name), get_name_key(pattern))}
        if not matched:
            # With a catch-all rule after it, a misspelt pattern would silently rename a species to "other".
            raise BadInput(f"The renaming rule {rule!r} matches none of: {', '.join(sorted(set(names)))}.")
        for index in matched & unmatched:
            result[index] = target
        unmatched -= matched
    return result


def merge_datasets(datasets: Sequence[Dataset], rules: Sequence[str] = ()) -> Dataset:
    """Merge `datasets`, with their classes renamed by `rules` and then matched by name."""
    classes = ClassList()
    labels = classes.add_names(apply_rename_rules([name for dataset in datasets for name in dataset.classes], rules))
    splits: dict[str, list[Sample]] = defaultdict(list)
    label_offset = 0
    for dataset in datasets:
        for name, samples in dataset.splits.items():
            splits[name] += [replace(sample, labels=labels[label_offset + sample.labels]) for sample in samples]
        label_offset += len(dataset.classes)
    return Dataset(classes.names, dict(splits), [warning for dataset in datasets for warning in dataset.warnings])
