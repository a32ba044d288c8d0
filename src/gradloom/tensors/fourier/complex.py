"""Complex numbers as a pair of float32 tensors, since no device has a complex type."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from gradloom.dtypes import Array, Shape
from gradloom.tensors.ops.algebra import vector_norm
from gradloom.tensors.ops.creation import zeros
from gradloom.tensors.ops.maths import as_float
from gradloom.tensors.ops.shapes import stack
from gradloom.tensors.ops.trigonometry import arctan2
from gradloom.tensors.record import fused, holds_tensors
from gradloom.tensors.tensor import Tensor


class _Parts(NamedTuple):
    real: Tensor
    imag: Tensor


class Complex(_Parts):
    """The `real` and `imag` parts of an array of complex numbers, with NumPy's arithmetic.

    It unpacks as that pair, so compiled functions take and return it. An index picks from both.
    """

    __slots__ = ()
    __array_ufunc__ = None  # so that NumPy hands `array * complex` to us

    @property
    def shape(self) -> Shape:
        return self.real.shape

    def numpy(self) -> Array:
        """A copy on the host, as complex64."""
        pairs = np.stack([np.asarray(part, np.float32) for part in self], -1)
        return pairs.view(np.complex64)[..., 0]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        return np.asarray(self.numpy(), dtype)

    def conj(self) -> Complex:
        """The complex conjugate."""
        return Complex(self.real, -self.imag)

    def angle(self) -> Tensor:
        """The phase, from -pi to pi."""
        return arctan2(self.imag, self.real)

    @fused
    def abs(self) -> Tensor:
        """The magnitude. Its gradient at 0 is 0."""
        return vector_norm(stack(self), 2, 0)

    def __abs__(self) -> Tensor:
        return self.abs()

    def __getitem__(self, key: Any) -> Complex:  # type: ignore[override]
        return Complex(self.real[key], self.imag[key])

    def __neg__(self) -> Complex:
        return Complex(-self.real, -self.imag)

    @fused
    def __add__(self, other: Any) -> Complex:
        real, imag = as_complex(other)
        return Complex(self.real + real, self.imag + imag)

    @fused
    def __sub__(self, other: Any) -> Complex:
        return self + -as_complex(other)

    @fused
    def __mul__(self, other: Any) -> Complex:
        if not is_complex(other):
            return Complex(self.real * other, self.imag * other)
        real, imag = as_complex(other)
        return Complex(self.real * real - self.imag * imag, self.real * imag + self.imag * real)

    @fused
    def __truediv__(self, other: Any) -> Complex:
        if not is_complex(other):
            return Complex(self.real / other, self.imag / other)
        divisor = as_complex(other)
        return self * divisor.conj() / (divisor.real**2 + divisor.imag**2)

    def __radd__(self, other: Any) -> Complex:
        return self.__add__(other)

    def __rsub__(self, other: Any) -> Complex:
        return as_complex(other) - self

    def __rmul__(self, other: Any) -> Complex:
        return self.__mul__(other)

    def __rtruediv__(self, other: Any) -> Complex:
        return as_complex(other) / self


def is_complex(value: Any) -> bool:
    if isinstance(value, Complex | Tensor):
        return isinstance(value, Complex)
    return not holds_tensors(value) and np.iscomplexobj(value)


def as_complex(value: Any) -> Complex:
    """A `Complex`, a complex array or number, or anything real."""
    if is_complex(value):
        return Complex(as_float(np.real(value)), as_float(np.imag(value)))
    real = as_float(value)
    return Complex(real, zeros(real.shape))
