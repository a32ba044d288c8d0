"""Chooses the examples that are held out of training.

`gradloom evaluate` repeats a model's split, so the choice for a seed may never change.
"""

import numpy as np

from gradloom.checks import checked_count
from gradloom.dtypes import Array

# What the name of a folder or an array calls each part.
PART_OF_WORD = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
# Fewer held-out examples than this give a score that is mostly noise.
_ENOUGH_TO_SCORE = 200


def shuffled(count: int, seed: int) -> Array:
    """A permutation. Unlike a Generator's, RandomState's draws are the same in every NumPy."""
    seed = checked_count("A seed", seed, lowest=0)
    return np.random.RandomState(seed % 2**32).permutation(count)


def held_out_fraction(count: int, enough: int = _ENOUGH_TO_SCORE) -> float:
    """A fifth of a small data set, and a tenth of a large one."""
    return min(max(enough / count, 0.1), 0.2)


def stratified_split(
    labels: Array, fraction: float, seed: int, is_trained: Array | None = None
) -> tuple[Array, Array]:
    """The positions to train on and those to hold out, each in rising order.

    Each class gives about `fraction` of its examples, and never its last one, or one that a model
    `is_trained` on.
    """
    order = shuffled(len(labels), seed)
    if is_trained is not None:
        order = order[np.argsort(is_trained[order], kind="stable")]
    order = order[np.argsort(labels[order], kind="stable")]
    ordered = labels[order]
    starts = np.flatnonzero(np.append(True, ordered[1:] != ordered[:-1]))
    sizes = np.diff(starts, append=len(labels))
    most = sizes - 1
    if is_trained is not None:
        most = np.minimum(np.add.reduceat(~is_trained[order], starts, dtype=int), most)
    quotas = np.minimum((sizes * fraction).astype(int), most)
    # Rounding down leaves some over. They come from the classes that it shortchanged most.
    left_over = max(round(len(labels) * fraction), 1) - quotas.sum()
    candidates = shuffled(len(sizes), seed)
    candidates = candidates[(quotas < most)[candidates]]
    candidates = candidates[np.argsort((quotas - sizes * fraction)[candidates], kind="stable")]
    quotas[candidates[:left_over]] += 1
    is_held_out = np.zeros(len(order), bool)
    for start, quota in zip(starts, quotas, strict=True):
        is_held_out[order[start : start + quota]] = True
    return np.flatnonzero(~is_held_out), np.flatnonzero(is_held_out)
