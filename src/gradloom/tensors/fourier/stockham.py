"""The fast Fourier transform of any length, in O(n log n), written with tensor operations.

The data is float32 [2, length, batch], with the real parts before the imaginary ones. A stage of
Stockham's algorithm takes one small factor off the length and puts it on the batch, so the results
come out in order, with no bit reversal. A length without a small factor goes to Bluestein's
algorithm. A stage is a short sum and not a matrix product, which mixed precision would round.
"""

import numpy as np

from gradloom.dtypes import Array
from gradloom.tensors.ops.shapes import flip, pad
from gradloom.tensors.record import as_tensor, with_gradient
from gradloom.tensors.tensor import Tensor

_RADICES = (8, 6, 4, 2, 9, 3, 5, 7, 11, 13, 17, 19, 23, 29, 31)  # the first that divides is taken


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
    terms = as_tensor(matrix[..., None]) * z.reshape(1, 2 * radix, rest * batch)
    z = terms.sum(1).reshape(2, radix, rest, batch)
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
    radix = next((radix for radix in _RADICES if length % radix == 0), None)
    if radix is None:
        return _bluestein(z, sign)
    return _transform(_stage(z, radix, sign), sign).reshape(z.shape)


def transform(z: Tensor, sign: int) -> Tensor:
    """The sums of z[j] exp(sign 2πi jk / length). Its adjoint is the same with the other sign."""
    return with_gradient(_transform(z, sign), (z, lambda gradient, _: transform(gradient, -sign)))
