"""Pooling, between PyTorch's layout and ours."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradloom.dtypes import Array
from gradloom.frontends.torch.aten.layers import each_axis, in_our_layout
from gradloom.frontends.torch.aten.table import Ints, operator
from gradloom.nn.functional import pooling
from gradloom.tensors.ops.indexing import take, take_along_axis
from gradloom.tensors.record import as_tensor
from gradloom.tensors.tensor import Tensor


def _window(rank: int, size: Ints, stride: Ints, *others: Any) -> list[Any]:
    given = [size, stride or size, *others]
    return [each_axis(rank, item) if isinstance(item, list) else item for item in given]


def _max_pool(rank: int, x: Tensor, *window: Any) -> Tensor:
    return in_our_layout(rank, lambda x: pooling.max_pooling(rank, x, *_window(rank, *window)), x)


def _average_pool(rank: int, x: Tensor, *window: Any) -> Tensor:
    options = _window(rank, *window)
    return in_our_layout(rank, lambda x: pooling.average_pooling(rank, x, *options), x)


def _adaptive_average(rank: int, x: Tensor, size: Ints) -> Tensor:
    return in_our_layout(rank, lambda x: pooling.adaptive_average_pooling(rank, x, size), x)


def _places_of_maxima(x: Tensor, windows: Sequence[Array]) -> Tensor:
    """Where each window's first maximum is, counted through the pooled axes.

    For each of those axes, `windows` has the positions [windows, taps]. Some may repeat.
    """
    rank = len(windows)
    extent, places = x.shape[-rank:], as_tensor(0)
    for axis, (length, own) in enumerate(zip(extent, windows, strict=True)):
        shape = [1] * (2 * rank)
        shape[axis], shape[rank + axis] = own.shape
        places = places * length + own.reshape(shape)
    places = places.reshape(*[1] * (x.ndim - rank), *places.shape[:rank], -1)
    flat = x.detach().reshape(*x.shape[:-rank], math.prod(extent))
    candidates = take(flat, places.reshape(places.shape[x.ndim - rank :]), -1)
    return take_along_axis(places, candidates.argmax(-1, keepdims=True))[..., 0]


def _max_pool_with_places(rank: int, x: Tensor, *window: Any) -> tuple[Tensor, Tensor]:
    maxima, windows = _max_pool(rank, x, *window), []
    axes = zip(x.shape[-rank:], maxima.shape[-rank:], *_window(rank, *window)[:4], strict=True)
    for length, count, size, stride, padding, dilation in axes:
        taps = np.arange(count)[:, None] * stride - padding + np.arange(size) * dilation
        is_inside = (taps >= 0) & (taps < length)
        first_inside = np.take_along_axis(taps, is_inside.argmax(1)[:, None], 1)
        windows.append(np.where(is_inside, taps, first_inside.clip(0, length - 1)))
    return maxima, _places_of_maxima(x, windows)


def _adaptive_max(rank: int, x: Tensor, size: Ints) -> tuple[Tensor, Tensor]:
    maxima = in_our_layout(rank, lambda x: pooling.adaptive_max_pooling(rank, x, size), x)
    pairs = zip(x.shape[-rank:], maxima.shape[-rank:], strict=True)
    return maxima, _places_of_maxima(x, [pooling.adaptive_windows(*pair)[0] for pair in pairs])


for _rank in 1, 2, 3:
    for _names, _function in {
        "max_pool{0}d": _max_pool,
        "max_pool{0}d_with_indices": _max_pool_with_places,
        "avg_pool{0}d": _average_pool,
        "adaptive_avg_pool{0}d": _adaptive_average,
        "adaptive_max_pool{0}d": _adaptive_max,
    }.items():
        operator(_names.format(_rank))(functools.partial(_function, _rank))
    if _rank > 1:
        operator(f"_adaptive_avg_pool{_rank}d")(functools.partial(_adaptive_average, _rank))
