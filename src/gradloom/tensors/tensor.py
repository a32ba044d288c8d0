"""The Tensor class. Its operators and methods only name functions of the modules beside it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, Self, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from gradloom.dtypes import Array, DType, Shape
from gradloom.errors import DTypeError, ShapeError, UsageError
from gradloom.graph import build
from gradloom.graph.node import Node
from gradloom.tensors.dlpack import HOST_DEVICE, capsule_of
from gradloom.tensors.eager import data_node, download
from gradloom.tensors.pytorch_hints import OF_TENSORS, ForeignHabit, numpy_keywords

if TYPE_CHECKING:
    from gradloom.tensors.record import TensorLike

Axes: TypeAlias = int | Sequence[int] | None
Rule: TypeAlias = Callable[["Tensor", "Tensor"], "Tensor"]
Link: TypeAlias = tuple["Tensor", Rule]


class Tensor:
    """An array on a device. It never changes, and it follows NumPy's names and rules."""

    __slots__ = ("__weakref__", "_links", "_node")
    _node: Node
    _links: Sequence[Link]  # its history: see `record`

    # Makes NumPy hand `array + tensor` to us, rather than copy the tensor to the host.
    __array_ufunc__ = None
    __hash__ = object.__hash__

    def __init__(self, *arguments: object) -> None:
        raise UsageError("Make a tensor with gl.tensor(values).")

    @classmethod
    def _of(cls, node: Node) -> Self:
        tensor = cls.__new__(cls)
        tensor._node, tensor._links = node, ()
        return tensor

    def _snapshot(self) -> Tensor:
        return self

    @property
    def shape(self) -> Shape:
        return self._node.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._node.dtype.numpy

    @property
    def ndim(self) -> int:
        return len(self._node.shape)

    @property
    def size(self) -> int:
        return self._node.size

    # Reading values: each of these waits for the device.

    def numpy(self) -> Array:
        """A copy on the host."""
        return download(self._node)

    def item(self) -> Any:
        """The only element, as a Python number."""
        if self.size != 1:
            raise ShapeError(
                f"Only a tensor with one element is a number, but this one has shape {self.shape}. "
                "Reduce it first, for example with mean() or any(), or read it with numpy()."
            )
        return self.numpy().item()

    def tolist(self) -> Any:
        """The elements as nested lists of Python numbers."""
        return self.numpy().tolist()

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise UsageError("Reading a tensor always copies it. Leave out copy=False.")
        return self.numpy() if dtype is None else self.numpy().astype(dtype, copy=False)

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """A copy on the host, for another library. Shared memory would let it change the tensor."""
        if copy is False or dl_device not in (None, HOST_DEVICE):
            raise BufferError(
                "A tensor goes through DLPack as a copy on the CPU. Leave out copy=False and the "
                "device, and move the result."
            )
        return capsule_of(self.numpy(), max_version)

    def __dlpack_device__(self) -> tuple[int, int]:
        return HOST_DEVICE

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __format__(self, specification: str) -> str:
        return format(self.item(), specification) if specification else str(self)

    def __repr__(self) -> str:
        name = type(self).__name__
        try:
            # NumPy aligns and shortens only its own floats.
            shown = self.__array__(np.float32 if self._node.dtype is DType.BFLOAT16 else None)
            values = np.array2string(shown, separator=", ", prefix=f"{name}(")
        except UsageError:
            values = f"traced, shape={self.shape}"
        return f"{name}({values}, dtype={self.dtype})"

    def __reduce__(self) -> tuple[Any, ...]:
        try:
            return _restore, (self.numpy(),)
        except UsageError:  # a trace left it in a module, which can be copied all the same
            return Tensor._of, (build.leaf(self.shape, self._node.dtype),)

    def __len__(self) -> int:
        if not self.shape:
            raise DTypeError("A tensor with no axes has no length. Read it with item().")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return (self[row] for row in range(len(self)))

    # Operations.

    def detach(self) -> Tensor:
        """The same value without its history: no gradient flows through it."""
        return Tensor._of(self._snapshot()._node)

    def astype(self, dtype: DTypeLike) -> Tensor:
        """The values in another type: float32, float16, bfloat16, int32, int8, uint8 or bool."""
        return arithmetic.astype(self, dtype)

    def clip(self, min: TensorLike = None, max: TensorLike = None) -> Tensor:
        return arithmetic.clip(self, min, max)

    def abs(self) -> Tensor:
        return arithmetic.abs(self)

    def sign(self) -> Tensor:
        return arithmetic.sign(self)

    def exp(self) -> Tensor:
        return maths.exp(self)

    def expm1(self) -> Tensor:
        return maths.expm1(self)

    def log(self) -> Tensor:
        return maths.log(self)

    def log1p(self) -> Tensor:
        return maths.log1p(self)

    def log2(self) -> Tensor:
        return maths.log2(self)

    def log10(self) -> Tensor:
        return maths.log10(self)

    def sqrt(self) -> Tensor:
        return maths.sqrt(self)

    def rsqrt(self) -> Tensor:
        return maths.rsqrt(self)

    def square(self) -> Tensor:
        return maths.square(self)

    def sin(self) -> Tensor:
        return maths.sin(self)

    def cos(self) -> Tensor:
        return maths.cos(self)

    def tan(self) -> Tensor:
        return maths.tan(self)

    def tanh(self) -> Tensor:
        return maths.tanh(self)

    def erf(self) -> Tensor:
        return maths.erf(self)

    def floor(self) -> Tensor:
        return maths.floor(self)

    def ceil(self) -> Tensor:
        return maths.ceil(self)

    def round(self) -> Tensor:
        return maths.round(self)

    def trunc(self) -> Tensor:
        return maths.trunc(self)

    def isnan(self) -> Tensor:
        return maths.isnan(self)

    def isinf(self) -> Tensor:
        return maths.isinf(self)

    def isfinite(self) -> Tensor:
        return maths.isfinite(self)

    def reshape(self, *shape: int | Sequence[int]) -> Tensor:
        return shapes.reshape(self, shapes.spread_or_sequence(shape))

    def flatten(self, *axes: object) -> Tensor:
        if axes:
            raise UsageError(
                f"flatten() joins all the axes, as in NumPy, but got the arguments {axes}. "
                "To keep the batch axis, write x.reshape(len(x), -1)."
            )
        return shapes.reshape(self, -1)

    def transpose(self, *axes: int | Sequence[int]) -> Tensor:
        return shapes.transpose(self, shapes.spread_or_sequence(axes) if axes else None)

    def swapaxes(self, axis1: int, axis2: int) -> Tensor:
        return shapes.swapaxes(self, axis1, axis2)

    @numpy_keywords
    def squeeze(self, axis: Axes = None) -> Tensor:
        return shapes.squeeze(self, axis)

    @property
    def T(self) -> Tensor:
        return shapes.transpose(self)

    @numpy_keywords
    def sum(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        return reductions.sum(self, axis, keepdims=keepdims)

    @numpy_keywords
    def mean(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        return reductions.mean(self, axis, keepdims=keepdims)

    @numpy_keywords
    def max(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        return reductions.max(self, axis, keepdims=keepdims)

    @numpy_keywords
    def min(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        return reductions.min(self, axis, keepdims=keepdims)

    @numpy_keywords
    def any(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        return reductions.any(self, axis, keepdims=keepdims)

    @numpy_keywords
    def all(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        return reductions.all(self, axis, keepdims=keepdims)

    @numpy_keywords
    def prod(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        return cumulative.prod(self, axis, keepdims=keepdims)

    @numpy_keywords
    def cumsum(self, axis: int | None = None) -> Tensor:
        return cumulative.cumsum(self, axis)

    @numpy_keywords
    def var(self, axis: Axes = None, *, ddof: int = 0, keepdims: bool = False) -> Tensor:
        return reductions.var(self, axis, ddof=ddof, keepdims=keepdims)

    @numpy_keywords
    def std(self, axis: Axes = None, *, ddof: int = 0, keepdims: bool = False) -> Tensor:
        return reductions.std(self, axis, ddof=ddof, keepdims=keepdims)

    @numpy_keywords
    def argmax(self, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
        return reductions.argmax(self, axis, keepdims=keepdims)

    @numpy_keywords
    def argmin(self, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
        return reductions.argmin(self, axis, keepdims=keepdims)

    @numpy_keywords
    def cumprod(self, axis: int | None = None) -> Tensor:
        return cumulative.cumprod(self, axis)

    @numpy_keywords
    def logsumexp(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        return reductions.logsumexp(self, axis, keepdims=keepdims)

    def __getitem__(self, key: Any) -> Tensor:
        return indexing.index(self, key)

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        raise UsageError(
            "Tensors never change. Make a new one with gl.where(mask, new, old), and store it in "
            "a Parameter or Buffer with assign()."
        )

    def __neg__(self) -> Tensor:
        return arithmetic.negative(self)

    def __pos__(self) -> Tensor:
        return self._snapshot()

    def __abs__(self) -> Tensor:
        return arithmetic.abs(self)

    def __invert__(self) -> Tensor:
        return arithmetic.invert(self)

    def __matmul__(self, other: TensorLike) -> Tensor:
        return products.matmul(self, other)

    def __rmatmul__(self, other: TensorLike) -> Tensor:
        return products.matmul(other, self)

    def __add__(self, other: TensorLike) -> Tensor:
        return NotImplemented if _is_complex(other) else arithmetic.add(self, other)

    def __radd__(self, other: TensorLike) -> Tensor:
        return arithmetic.add(other, self)

    def __sub__(self, other: TensorLike) -> Tensor:
        return NotImplemented if _is_complex(other) else arithmetic.subtract(self, other)

    def __rsub__(self, other: TensorLike) -> Tensor:
        return arithmetic.subtract(other, self)

    def __mul__(self, other: TensorLike) -> Tensor:
        return NotImplemented if _is_complex(other) else arithmetic.multiply(self, other)

    def __rmul__(self, other: TensorLike) -> Tensor:
        return arithmetic.multiply(other, self)

    def __truediv__(self, other: TensorLike) -> Tensor:
        return NotImplemented if _is_complex(other) else arithmetic.divide(self, other)

    def __rtruediv__(self, other: TensorLike) -> Tensor:
        return arithmetic.divide(other, self)

    def __floordiv__(self, other: TensorLike) -> Tensor:
        return arithmetic.floor_divide(self, other)

    def __rfloordiv__(self, other: TensorLike) -> Tensor:
        return arithmetic.floor_divide(other, self)

    def __mod__(self, other: TensorLike) -> Tensor:
        return arithmetic.remainder(self, other)

    def __rmod__(self, other: TensorLike) -> Tensor:
        return arithmetic.remainder(other, self)

    def __pow__(self, other: TensorLike) -> Tensor:
        return arithmetic.power(self, other)

    def __rpow__(self, other: TensorLike) -> Tensor:
        return arithmetic.power(other, self)

    def __and__(self, other: TensorLike) -> Tensor:
        return arithmetic.bitwise_and(self, other)

    def __rand__(self, other: TensorLike) -> Tensor:
        return arithmetic.bitwise_and(other, self)

    def __or__(self, other: TensorLike) -> Tensor:
        return arithmetic.bitwise_or(self, other)

    def __ror__(self, other: TensorLike) -> Tensor:
        return arithmetic.bitwise_or(other, self)

    def __xor__(self, other: TensorLike) -> Tensor:
        return arithmetic.bitwise_xor(self, other)

    def __rxor__(self, other: TensorLike) -> Tensor:
        return arithmetic.bitwise_xor(other, self)

    def __lt__(self, other: TensorLike) -> Tensor:
        return arithmetic.less(self, other)

    def __le__(self, other: TensorLike) -> Tensor:
        return arithmetic.less_equal(self, other)

    def __gt__(self, other: TensorLike) -> Tensor:
        return arithmetic.greater(self, other)

    def __ge__(self, other: TensorLike) -> Tensor:
        return arithmetic.greater_equal(self, other)

    def __eq__(self, other: TensorLike) -> Tensor:  # type: ignore[override]
        return NotImplemented if _is_no_number(other) else arithmetic.equal(self, other)

    def __ne__(self, other: TensorLike) -> Tensor:  # type: ignore[override]
        return NotImplemented if _is_no_number(other) else arithmetic.not_equal(self, other)


def _refused_attribute(name: str, spelling: str) -> property:
    def refuse(*_: object) -> NoReturn:
        raise ForeignHabit(f"A tensor has no `{name}`. {spelling}")

    return property(refuse, refuse)


# Properties, because a __getattr__ would slow every other attribute of every tensor.
for _name, _spelling in OF_TENSORS.items():
    setattr(Tensor, _name, _refused_attribute(_name, _spelling))


def _is_complex(value: object) -> bool:
    """Whether it is a `gl.fft.Complex`, which does its own arithmetic with tensors."""
    return isinstance(value, tuple) and hasattr(value, "imag")


def _is_no_number(value: object) -> bool:
    return value is None or isinstance(value, str)


def _restore(array: Array) -> Tensor:
    return Tensor._of(data_node(array))


# These modules make tensors, so they can only be imported once the class exists.
from gradloom.tensors.ops import (  # noqa: E402
    arithmetic,
    cumulative,
    indexing,
    maths,
    products,
    reductions,
    shapes,
)
