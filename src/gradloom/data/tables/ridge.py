"""Ridge regressions that tell, before any training, how much some features say of the target.

Each row is guessed from all the others (leave-one-out), which takes one fit and no held-out rows.
"""

import math

import numpy as np

from gradloom.data.tables.features import Features
from gradloom.data.tables.inference import Decision
from gradloom.dtypes import Array

_MOST_CLASSES = 20
_MOST_FEATURES = 300
_BINS = 8
_RIDGES = (0.1, 0.3, 1.0, 3.0, 10.0)
_GAUSSIAN_GAIN = 10  # so that the weakest ridge suits a target that has almost no noise


def goals_of(targets: Array) -> Array:
    """[rows, goals] with mean 0: the target's rank, or whether a row is of each common class."""
    if targets.dtype.kind == "f":
        goals = np.stack([np.searchsorted(np.sort(x), x) for x in targets.T], 1).astype(np.float64)
    else:
        common = np.argsort(-np.bincount(targets), kind="stable")[:_MOST_CLASSES]
        goals = (targets[:, None] == common).astype(np.float64)
    varying: Array = (goals - goals.mean(0))[:, np.ptp(goals, axis=0) > 0]
    return varying


def explained(guesses: Array, goals: Array) -> float:
    """The share of the goals' variance that a multiple of the guesses accounts for."""
    guesses = guesses - guesses.mean(0)
    overlap = max(float((guesses * goals).sum()), 0.0)
    return overlap and overlap**2 / float(np.square(guesses).sum() * np.square(goals).sum())


def guess_from_columns(columns: list[Decision], rows: Array, goals: Array) -> Array:
    """A ridge regression in which each row is guessed from the others."""
    features = Features([d.column for d in columns if d.column], [d.values for d in columns])
    inputs = np.asarray(features.spread(rows))
    inputs = inputs[:, np.argsort(-inputs.var(0), kind="stable")[:_MOST_FEATURES]]
    inputs = inputs - inputs.mean(0, np.float64)
    weighted = np.linalg.solve(inputs.T @ inputs + np.eye(inputs.shape[1]), inputs.T).T
    own_share = (inputs * weighted).sum(1, keepdims=True)
    fitted = inputs @ (weighted.T @ goals)
    guesses: Array = (fitted - own_share * goals) / (1 - own_share)
    return guesses


def left_out_score(similarities: Array, goals: Array) -> float:
    """The variance that the best ridge regression explains, each row guessed from the others."""
    values, bases = np.linalg.eigh(similarities)
    projected, squares, scores = bases.T @ goals, np.square(bases), []
    for ridge in _RIDGES:
        inverse = 1 / (values + ridge)
        errors = bases @ (inverse[:, None] * projected) / (squares @ inverse)[:, None]
        scores.append(explained(goals - errors, goals))
    return max(scores)


def noise_share(inputs: Array, targets: Array) -> float:
    """The share of the variance of `targets` [rows, outputs] that `inputs` leave unexplained.

    It is the lowest that three kernels leave, so that a curve or a step does not pass for noise:
    a linear one, a Gaussian one, and a Gaussian one that heeds only the features that matter alone.
    """
    inputs, goals = inputs - inputs.mean(0, np.float64), targets - targets.mean(0, np.float64)
    weights = np.array([_relevance(feature, goals) for feature in inputs.T])
    kernels = inputs @ inputs.T, _gaussian(inputs), _gaussian(inputs * weights)
    return 1 - max(left_out_score(kernel, goals) for kernel in kernels)


def _relevance(feature: Array, goals: Array) -> float:
    """The correlation of the goals with their means in the feature's bins, beyond chance."""
    bins = np.searchsorted(np.sort(feature), feature) * _BINS // len(feature)
    counts = np.bincount(bins)
    means = np.stack([np.bincount(bins, goal)[bins] / counts[bins] for goal in goals.T], 1)
    chance = 2 * (np.count_nonzero(counts) - 1) / len(feature)  # twice what noise explains
    return math.sqrt(max(explained(means, goals) - chance, 0))


def _gaussian(inputs: Array) -> Array:
    """[rows, rows]: a kernel whose width is the rows' usual distance."""
    products = inputs @ inputs.T
    squared_distances = products.diagonal() + products.diagonal()[:, None] - 2 * products
    kernel: Array = _GAUSSIAN_GAIN * np.exp(-squared_distances / (squared_distances.mean() or 1))
    return kernel
