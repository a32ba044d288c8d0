"""NumPy's discrete Fourier transforms. Each takes real tensors, a `Complex` or a complex array."""

import math
from collections.abc import Sequence
from typing import Any

from gradloom.checks import checked_choice, checked_count
from gradloom.errors import DTypeError, ShapeError
from gradloom.tensors.fourier.complex import Complex, as_complex, is_complex
from gradloom.tensors.fourier.stockham import transform
from gradloom.tensors.ops.arithmetic import where
from gradloom.tensors.ops.axes import resolve_axes, resolve_axis, whole_numbers
from gradloom.tensors.ops.creation import arange
from gradloom.tensors.ops.shapes import moveaxis, pad, slice_axis, stack
from gradloom.tensors.pytorch_hints import numpy_keywords
from gradloom.tensors.record import TensorLike, fused
from gradloom.tensors.tensor import Tensor

Lengths = Sequence[int] | None

_FORWARD, _INVERSE = -1, 1  # the sign of the exponent


def _resized(x: Tensor, axis: int, length: int) -> Tensor:
    """Cut at the end of `axis`, or padded there with zeros."""
    x = slice_axis(x, axis, range(min(length, x.shape[axis])))
    return pad(x, [(0, length - x.shape[axis] if at == axis else 0) for at in range(x.ndim)])


def _along(name: str, x: Any, n: int | None, axis: int, norm: str | None, sign: int) -> Complex:
    checked_choice("norm", norm, None, "backward", "ortho", "forward")
    z = as_complex(x)
    axis = resolve_axis(name, axis, z.shape)
    length = checked_count(f"The length of {name}", z.shape[axis] if n is None else n)
    parts = moveaxis(_resized(stack(z), axis + 1, length), axis + 1, 1)
    result = transform(parts.reshape(2, length, math.prod(parts.shape[2:])), sign)
    if norm == "ortho":
        result = result / math.sqrt(length)
    elif sign == (_FORWARD if norm == "forward" else _INVERSE):
        result = result / length
    return Complex(*moveaxis(result.reshape(parts.shape), 1, axis + 1))


@numpy_keywords
@fused
def fft(x: Any, n: int | None = None, axis: int = -1, norm: str | None = None) -> Complex:
    """The transform along `axis`, which is first cut or padded with zeros to the length `n`."""
    return _along("fft", x, n, axis, norm, _FORWARD)


@numpy_keywords
@fused
def ifft(x: Any, n: int | None = None, axis: int = -1, norm: str | None = None) -> Complex:
    """The inverse of `fft`."""
    return _along("ifft", x, n, axis, norm, _INVERSE)


@numpy_keywords
@fused
def rfft(x: TensorLike, n: int | None = None, axis: int = -1, norm: str | None = None) -> Complex:
    """Of real `x`, the first n // 2 + 1 frequencies. The others are their conjugates."""
    if is_complex(x):
        raise DTypeError("rfft takes real numbers, but got complex ones. Use fft.")
    whole = _along("rfft", x, n, axis, norm, _FORWARD)
    axis %= len(whole.shape)
    return Complex(*(_resized(part, axis, part.shape[axis] // 2 + 1) for part in whole))


@numpy_keywords
@fused
def irfft(x: Any, n: int | None = None, axis: int = -1, norm: str | None = None) -> Tensor:
    """The inverse of `rfft`, of length `n`. By default that is even."""
    z = as_complex(x)
    axis = resolve_axis("irfft", axis, z.shape)
    length = checked_count("The length of irfft", 2 * (z.shape[axis] - 1) if n is None else n)
    # A frequency also stands for its conjugate, which adds the same to the real part.
    twice = 2 * arange(z.shape[axis]).reshape(z.shape[axis], *(1,) * (len(z.shape) - axis - 1))
    counts = where((twice == 0) | (twice == length), 1, where(twice < length, 2, 0))
    return _along("irfft", z * counts, length, axis, norm, _INVERSE).real


def _lengths_and_axes(name: str, x: Any, s: Lengths, axes: Lengths) -> list[tuple[Any, int]]:
    shape = as_complex(x).shape
    lengths = None if s is None else whole_numbers(f"The lengths of {name}", s)
    if axes is None and lengths is not None:
        axes = range(-len(lengths), 0)
    resolved = resolve_axes(name, axes, shape)
    if not resolved or len(lengths or resolved) != len(resolved):
        raise ShapeError(
            f"{name} needs one or more axes, and a length for each, but got {s, axes}."
        )
    given = lengths or [None] * len(resolved)
    return [(shape[at] if n == -1 else n, at) for n, at in zip(given, resolved, strict=True)]


@fused
def fftn(x: Any, s: Lengths = None, axes: Lengths = None, norm: str | None = None) -> Complex:
    """`fft` along each of `axes`, by default all, with the lengths `s`."""
    for length, axis in _lengths_and_axes("fftn", x, s, axes):
        x = fft(x, length, axis, norm)
    return as_complex(x)


@fused
def ifftn(x: Any, s: Lengths = None, axes: Lengths = None, norm: str | None = None) -> Complex:
    """The inverse of `fftn`."""
    for length, axis in _lengths_and_axes("ifftn", x, s, axes):
        x = ifft(x, length, axis, norm)
    return as_complex(x)


@fused
def rfftn(x: Any, s: Lengths = None, axes: Lengths = None, norm: str | None = None) -> Complex:
    """`rfft` along the last of `axes`, and `fft` along the others."""
    *others, last = _lengths_and_axes("rfftn", x, s, axes)
    z = rfft(x, *last, norm)
    for length, axis in others:
        z = fft(z, length, axis, norm)
    return z


@fused
def irfftn(x: Any, s: Lengths = None, axes: Lengths = None, norm: str | None = None) -> Tensor:
    """The inverse of `rfftn`."""
    *others, last = _lengths_and_axes("irfftn", x, s, axes)
    for length, axis in others:
        x = ifft(x, length, axis, norm)
    return irfft(x, *last, norm)


def fft2(x: Any, s: Lengths = None, axes: Lengths = (-2, -1), norm: str | None = None) -> Complex:
    """`fftn` of the last two axes."""
    return fftn(x, s, axes, norm)


def ifft2(x: Any, s: Lengths = None, axes: Lengths = (-2, -1), norm: str | None = None) -> Complex:
    """`ifftn` of the last two axes."""
    return ifftn(x, s, axes, norm)


def rfft2(x: Any, s: Lengths = None, axes: Lengths = (-2, -1), norm: str | None = None) -> Complex:
    """`rfftn` of the last two axes."""
    return rfftn(x, s, axes, norm)


def irfft2(x: Any, s: Lengths = None, axes: Lengths = (-2, -1), norm: str | None = None) -> Tensor:
    """`irfftn` of the last two axes."""
    return irfftn(x, s, axes, norm)
