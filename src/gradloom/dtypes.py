"""Element types, and how the host's values become them."""

import enum
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from gradloom.errors import DTypeError

Array: TypeAlias = NDArray[Any]
Shape: TypeAlias = tuple[int, ...]
Scalar: TypeAlias = bool | int | float
Precision: TypeAlias = Literal["f32", "bf16"]

INT32_MIN = -(2**31)
INT32_MAX = 2**31 - 1


class DType(enum.IntEnum):
    """Ordered by promotion: an operation on two types gives the greater."""

    BOOL = 0
    UINT8 = 1
    INT32 = 2
    FLOAT32 = 3
    BFLOAT16 = 4  # no tensor has this type; it is how a bf16 plan stores some floats

    @property
    def numpy(self) -> np.dtype[Any]:
        return _NUMPY_TYPES[self]

    @property
    def size(self) -> int:
        """In bytes."""
        return 2 if self is DType.BFLOAT16 else self.numpy.itemsize

    def __str__(self) -> str:
        return self.name.lower()

    def __format__(self, specification: str) -> str:
        return format(str(self), specification)


_NUMPY_TYPES: dict[DType, np.dtype[Any]] = {
    dtype: np.dtype(str(dtype)) for dtype in DType if dtype is not DType.BFLOAT16
}
_INTEGERS = (DType.UINT8, DType.INT32)
_OUR_TYPES = {numpy_type: dtype for dtype, numpy_type in _NUMPY_TYPES.items()}


def as_dtype(requested: DTypeLike) -> DType:
    """The type that holds values of a NumPy type: every float is float32, wide integers int32."""
    try:
        numpy_type = np.dtype(requested)
    except TypeError:
        numpy_type = None
    if numpy_type is not None:
        if numpy_type in _OUR_TYPES:
            return _OUR_TYPES[numpy_type]
        if numpy_type.kind == "f" or numpy_type.name == "bfloat16":
            return DType.FLOAT32
        if numpy_type.kind in "iu":
            return DType.INT32
    remedy = "Convert the values to numbers first."
    if isinstance(requested, int):
        remedy = "A shape is one argument, as in gl.zeros((2, 3))."
    raise DTypeError(
        f"Tensors hold float32, int32, uint8 or bool, but got the type {requested}. {remedy}"
    )


def as_array(values: object, dtype: DType | None = None) -> Array:
    """Host values as an array of `dtype`, or of the type that holds them. It may share memory."""
    if type(values).__module__.partition(".")[0] == "torch":
        values = _from_torch(values)
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise DTypeError(
            f"A tensor needs rows of equal length, but the {type(values).__name__} given is "
            "ragged. Pad the rows to one length."
        ) from error
    own = as_dtype(array.dtype)  # refuses what is no number
    dtype = own if dtype is None else dtype
    if array.dtype == dtype.numpy:
        return array
    if dtype in _INTEGERS and array.size:
        for extreme in array.min(), array.max():
            require_fit(extreme.item(), dtype)
    return array.astype(dtype.numpy)


def require_fit(value: float, dtype: DType) -> None:
    """Refuse a number that `dtype`, if it is an integer type, would wrap or cannot hold."""
    if dtype not in _INTEGERS:
        return
    if isinstance(value, float | np.floating) and not np.isfinite(value):
        raise DTypeError(f"{dtype} cannot hold {value}. Convert with .astype('float32') first.")
    limits = np.iinfo(dtype.numpy)
    if not limits.min <= int(value) <= limits.max:
        raise DTypeError(
            f"The integer {int(value)} does not fit {dtype} ({limits.min} to {limits.max}). "
            "Convert to a wider type first, for example with .astype('float32')."
        )


def _from_torch(tensor: Any) -> Any:
    if tensor.device.type != "cpu":
        raise DTypeError(f"The PyTorch tensor is on {tensor.device}. Pass tensor.cpu() instead.")
    tensor = tensor.detach()
    is_narrow = tensor.is_floating_point() and tensor.element_size() < 4  # NumPy has no bfloat16
    return (tensor.float() if is_narrow else tensor).numpy()
