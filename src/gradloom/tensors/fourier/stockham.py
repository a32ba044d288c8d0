"""The fast Fourier transform of any length, in O(n log n), written with tensor operations.

The data is float32 [2, length, batch], with the real parts before the imaginary ones. A stage of
Stockham's algorithm takes one small factor off the length and puts it on the batch, so the results
come out in order, with no bit reversal. A length without a small factor goes to Bluestein's
algorithm. A stage is a product with a small DFT matrix. Mixed precision would round such a product
to 16 bits, so there it is written as a sum instead, which is slower and has a smaller radix.
"""

import numpy as np

from gradloom.dtypes import Array
from gradloom.tensors.context import context
from gradloom.tensors.ops.shapes import flip, pad
from gradloom.tensors.record import as_tensor, with_gradient
from gradloom.tensors.tensor import Tensor

_LARGEST_RADIX = 32
_LARGEST_SUMMED_RADIX = 8


def _products_are_exact() -> bool:
    return context.trace is None or context.trace.precision == "f32"


def _radix_of(length: int) -> int | None:
    """The largest factor that suits a stage; failing that, the smallest that it can take."""
    factors = [radix for radix in range(2, _LARGEST_RADIX + 1) if length % radix == 0]
    limit = _LARGEST_RADIX if _products_are_exact() else _LARGEST_SUMMED_RADIX
    return max((radix for radix in factors if radix <= limit), default=min(factors, default=None))


def _roots(numerators: Array, denominator: int, sign: int) -> Array:
    """exp(sign 2πi numerators / denominator), in float64. Parts that should be 0 are."""
    roots: Array = np.exp(sign * 2j * np.pi * (numerators % denominator) / denominator).round(15)
    return roots


def _times(z: Tensor, factors: Array) -> Tensor:
    """`z` [2, *shape, batch] times the complex `factors` of that shape."""
    signed = np.stack([-factors.imag, factors.imag])
    return z * as_tensor(factors.real[..., None]) + flip(z, 0) * as_tensor(signed[..., None])


def _stage(z: Tensor, radix: int, sign: int) -> Tensor:
    """[2, length, batch] to [2, length / radix, radix * batch]: butterflies, then twiddles."""
    _, length, batch = z.shape
    rest, digits = length // radix, np.arange(radix)
    roots = _roots(np.outer(digits, digits), radix, sign)
    matrix = np.block([[roots.real, -roots.imag], [roots.imag, roots.real]])
    weights, rows = as_tensor(matrix), z.reshape(2 * radix, rest * batch)
    mixed = weights @ rows if _products_are_exact() else (weights[..., None] * rows).sum(1)
    z = mixed.reshape(2, radix, rest, batch)
    if rest > 1:
        z = _times(z, _roots(np.outer(digits, np.arange(rest)), length, sign))
    return z.swapaxes(1, 2).reshape(2, rest, radix * batch)


def _bluestein(z: Tensor, sign: int) -> Tensor:
    """The transform as a convolution with a chirp, which transforms of a power of two compute."""
    length = z.shape[1]
    size = 1 << (2 * length - 2).bit_length()
    chirp = _roots(np.arange(length) ** 2, 2 * length, sign)
    both_ways = np.concatenate([chirp, np.zeros(size - 2 * length + 1), chirp[:0:-1]])
    response = np.fft.fft(both_ways.conj()) / size  # a table of constants, like the roots
    spectrum = _transform(pad(_times(z, chirp), [(0, 0), (0, size - length), (0, 0)]), -1)
    return _times(_transform(_times(spectrum, response), 1)[:, :length], chirp)


def _transform(z: Tensor, sign: int) -> Tensor:
    length = z.shape[1]
    if length == 1:
        return z
    if (radix := _radix_of(length)) is None:
        return _bluestein(z, sign)
    return _transform(_stage(z, radix, sign), sign).reshape(z.shape)


def transform(z: Tensor, sign: int) -> Tensor:
    """The sums of z[j] exp(sign 2πi jk / length). Its adjoint is the same with the other sign."""
    return with_gradient(_transform(z, sign), (z, lambda gradient, _: transform(gradient, -sign)))
