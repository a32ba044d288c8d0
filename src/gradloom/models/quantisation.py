"""Rounds a matrix to small integers, with one scale for each group of neighbours in a row."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from gradloom.backends.host import usable_cores
from gradloom.dtypes import LARGEST_HALF, Array, DType, as_array
from gradloom.errors import UsageError
from gradloom.graph.attributes import NIBBLE_ZERO, NIBBLES

# The levels at which a group's largest magnitude is tried. Past 8 it is cut off, and the rest of
# the group gets finer steps.
_TRIED_LEVELS = (7.0, 7.4, 7.7, 8.0, 8.3, 8.6, 9.0)
_GROUPS_IN_CACHE = 4096
_LEAST_ENERGY = 0.05  # of a column, over the mean: an estimate near zero may be wrong


def to_8_bits(values: Array, groups: int, scale_type: DType) -> tuple[Array, Array]:
    """Symmetric (absmax) quantisation: int8 [rows, columns], and their scales [rows, groups].

    Each group's largest magnitude becomes 127, so an outlier coarsens only its own group.
    """
    elements, scales = np.empty(values.shape, np.int8), []
    step = max(1, _GROUPS_IN_CACHE // groups)
    for first in range(0, len(values), step):
        rows = as_array(values[first : first + step])
        grouped = rows.reshape(len(rows), groups, -1)
        scales.append(_stored(np.abs(grouped).max(-1) / 127, scale_type))
        levels = grouped / _or_one(scales[-1])[..., None]
        elements[first : first + step] = np.rint(levels).clip(-127, 127).reshape(rows.shape)
    return elements, np.concatenate(scales)


def to_4_bits(values: Array, group_size: int, energy: Array | None = None) -> tuple[Array, Array]:
    """Words [rows, columns / 8] as `Op.DEQUANTISE` reads them, and float16 scales [rows, groups].

    The levels are -8 to 7 and a scale may be negative, as in GGUF's Q4_0. `energy` is the mean
    square of each column's input, so that errors count for more where they are multiplied by more.
    """
    grouped = values.reshape(-1, group_size)
    shares: Array = np.ones(values.shape[1], np.float32)
    if energy is not None and 0 < energy.mean() < np.inf:
        shares[:] = energy / energy.mean() + _LEAST_ENERGY
    shares = shares.reshape(-1, group_size).T

    def search(first: int) -> tuple[Array, Array]:
        groups = grouped[first : first + _GROUPS_IN_CACHE]
        places = np.arange(first, first + len(groups)) % shares.shape[1]  # within their rows
        return _searched(groups, shares.take(places, 1))

    firsts = range(0, len(grouped), _GROUPS_IN_CACHE)
    with ThreadPoolExecutor(usable_cores()) as threads:
        words, scales = zip(*threads.map(search, firsts), strict=True)
    rows = len(values)
    return np.concatenate(words).reshape(rows, -1), np.concatenate(scales).reshape(rows, -1)


def _searched(groups: Array, energy: Array) -> tuple[Array, Array]:
    """Tries several roundings of each group, and keeps the one with the least weighted error."""
    x = np.ascontiguousarray(as_array(groups).T)  # [group size, groups], so that sums vectorise
    lowest, highest = x.min(0), x.max(0)
    extreme = np.where(highest > -lowest, highest, lowest)
    x /= _or_one(extreme)
    # A model is hurt most by errors in its large weights, so those count for more.
    importance = x * x
    importance += importance.mean(0)
    importance *= energy
    weighted = importance * x
    best, scales = np.zeros_like(extreme), np.zeros_like(extreme)
    for level in _TRIED_LEVELS:
        levels = _nearest_levels(x * -level)
        overlap = np.einsum("ij,ij->j", weighted, levels)
        scale = overlap / _or_one(np.einsum("ij,ij->j", importance, levels * levels))
        # With the least-squares scale, the error falls by scale * overlap.
        is_better = scale * overlap > best
        best, scales = np.maximum(best, scale * overlap), np.where(is_better, scale, scales)
    stored = _stored(scales * extreme, DType.FLOAT16)
    return packed_nibbles(_nearest_levels(x * (extreme / _or_one(stored))).T), stored


def _nearest_levels(x: Array) -> Array:
    levels: Array = np.rint(x, out=x).clip(-NIBBLE_ZERO, NIBBLE_ZERO - 1, out=x)
    return levels


def packed_nibbles(levels: Array) -> Array:
    """Levels [..., columns] from -8 to 7, as int32 words [..., columns / 8]."""
    nibbles = np.ascontiguousarray((levels + NIBBLE_ZERO).astype(np.uint8))
    pairs: Array = nibbles[..., 0::2] | nibbles[..., 1::2] << 4
    return pairs.view("<i4").reshape(*levels.shape[:-1], levels.shape[-1] // NIBBLES)


def _or_one(divisors: Array) -> Array:
    return np.where(divisors == 0, 1, divisors).astype(np.float32)


def _stored(scales: Array, dtype: DType) -> Array:
    if not (np.abs(scales) <= LARGEST_HALF.get(dtype, np.finfo(np.float32).max)).all():
        raise UsageError(
            "A matrix has weights that are too large to be quantised, or are not finite. Use bf16 "
            "or f32."
        )
    return scales.astype(dtype.numpy)
