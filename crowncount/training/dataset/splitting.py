"""Makes train, val and test splits that show no common ground and have the same class proportions."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from crowncount.errors import BadInput
from crowncount.names import format_truncated_list
from crowncount.training.dataset.related import Pairs, RelatedImageFinder
from crowncount.training.dataset.samples import SPLITS, Dataset, count_crowns

# Small datasets, where the result varies most, get the most attempts.
MAX_ATTEMPTS = 200
ASSIGNMENT_BUDGET = 20_000
MIN_BLOCK_SIZE = 4  # a corner tile and its neighbours


def split_dataset(
    dataset: Dataset, ratios: Sequence[float] = (8, 1, 1), *, seed: int = 0, by_pixels: bool = True
) -> Dataset:
    """Split all the images again, ignoring their current splits.

    Related images stay together. Where they form one large connected component, as a flight's frames or overlapping
    tiles do, the component is cut into blocks and the images along the cuts are dropped.
    """
    if len(ratios) != len(SPLITS) or not np.isfinite(ratios).all() or min(ratios) < 0 or ratios[0] == 0:
        raise BadInput("Give three ratios, for train, val and test, as in 8:1:1. Only the last two may be 0.")
    names = [name for name, ratio in zip(SPLITS, ratios, strict=True) if ratio]
    fractions = np.array([ratio for ratio in ratios if ratio]) / sum(ratios)
    samples = list({sample.image: sample for sample in dataset.samples}.values())
    all_indices = range(len(samples))
    finder = RelatedImageFinder(samples, by_pixels=by_pixels)
    pairs = finder.find_pairs(all_indices, all_indices)
    smallest_split = fractions.min() * len(samples)
    # Among a few tiles, keeping those that only abut together would overfill val and test.
    grouping_pairs = pairs | finder.abutting if smallest_split >= MIN_BLOCK_SIZE else pairs
    blocks = _grow_blocks(len(samples), grouping_pairs, smallest_split)
    counts = np.column_stack([count_crowns(samples, len(dataset.classes)), np.ones(len(samples))])
    assignments = _search_assignments(blocks, counts, pairs, fractions, np.random.default_rng(seed))

    members = [np.flatnonzero(assignments == split).tolist() for split in range(len(names))]
    # Held-out images are scarce, so a leak is removed from the earlier split. The search is repeated against the later
    # splits alone, because among all images a frame's nearest neighbours displace its more distant ones.
    for split in reversed(range(len(names) - 1)):
        later = [index for indices in members[split + 1 :] for index in indices]
        leaking = {index for index, _ in finder.find_pairs(members[split], later)}
        leaking |= {a for pair in pairs for a, b in (pair, pair[::-1]) if assignments[a] == split < assignments[b]}
        members[split] = [index for index in members[split] if index not in leaking]
    if empty := [name for name, indices in zip(names, members, strict=True) if not indices]:
        raise BadInput(
            f"The images ({len(samples)}) show too little separate ground to fill {' and '.join(empty)}: "
            "copies, overlapping tiles and neighbouring frames must stay together. "
            "Add images from elsewhere, or cut smaller tiles that do not overlap."
        )

    warnings = list(dataset.warnings)
    if dropped := sorted(set(all_indices).difference(*members)):
        dropped_names = format_truncated_list(samples[index].image.name for index in dropped)
        warnings.append(f"Images that share ground with another split were left out ({len(dropped)}): {dropped_names}.")
    splits = {name: [samples[index] for index in indices] for name, indices in zip(names, members, strict=True)}
    return Dataset(dataset.classes, splits, warnings)


def _grow_blocks(count: int, pairs: Pairs, size: float) -> np.ndarray:
    """Return a block index for each image. A block grows breadth-first through `pairs` until it has `size` images."""
    neighbours = defaultdict(set)
    for a, b in pairs:
        neighbours[a].add(b)
        neighbours[b].add(a)
    blocks = np.full(count, -1)
    block = 0
    for first in range(count):
        if blocks[first] >= 0:
            continue
        frontier, block_size = {first}, 0
        while frontier and (block_size < size or block_size == 1):  # always include the first image's neighbours
            blocks[list(frontier)] = block
            block_size += len(frontier)
            frontier = {other for index in frontier for other in neighbours[index] if blocks[other] < 0}
        block += 1
    return blocks


def _search_assignments(
    blocks: np.ndarray, counts: np.ndarray, pairs: Pairs, fractions: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return a split index for each image: the best balanced of several attempts, after dropping leaking images."""
    counts = counts[:, counts.any(axis=0)]
    counts = counts / counts.sum(axis=0)  # weights a rare class as much as a common one
    loads = np.zeros((blocks.max() + 1, counts.shape[1]))
    np.add.at(loads, blocks, counts)
    links = np.array(sorted(pairs | {pair[::-1] for pair in pairs}), dtype=np.int64).reshape(-1, 2)

    def compute_cost(assignments: np.ndarray) -> tuple[int, int, float]:
        """Return the number of empty splits, the number of classes missing from train, and the imbalance."""
        keep_mask = np.ones(len(assignments), dtype=bool)
        keep_mask[links[assignments[links[:, 0]] < assignments[links[:, 1]], 0]] = False
        split_loads = np.array(
            [counts[keep_mask & (assignments == split)].sum(axis=0) for split in range(len(fractions))]
        )
        imbalance = float(((split_loads - fractions[:, None]) ** 2 / fractions[:, None]).sum())
        return int((split_loads[:, -1] == 0).sum()), int((split_loads[0] == 0).sum()), imbalance

    attempts = int(np.clip(ASSIGNMENT_BUDGET // len(loads), 1, MAX_ATTEMPTS))
    return min((_assign_blocks(loads, fractions, rng)[blocks] for _ in range(attempts)), key=compute_cost)


def _assign_blocks(loads: np.ndarray, fractions: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Greedily assign each block, roughly the largest first, to the split that it unbalances least, in two passes."""
    split_loads = np.zeros((len(fractions), loads.shape[1]))
    assignments = np.full(len(loads), -1)
    order = np.argsort(-loads.max(axis=1) * rng.lognormal(0, 1, len(loads)))
    for block in np.tile(order, 2):
        load = loads[block]
        if assignments[block] >= 0:
            split_loads[assignments[block]] -= load
        # Without this noise, the largest blocks would all go to train, and test would have no dense stands.
        assignments[block] = np.argmin((2 * split_loads + load * rng.random()) @ load / fractions)
        split_loads[assignments[block]] += load
    return assignments
