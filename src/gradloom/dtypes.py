"""Element types, their promotion, and how the host's values become them."""

import enum
import functools
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from gradloom.errors import DTypeError

Array: TypeAlias = NDArray[Any]
Shape: TypeAlias = tuple[int, ...]
Scalar: TypeAlias = bool | int | float
Precision: TypeAlias = Literal["f32", "bf16", "f16"]

INT32_MIN = -(2**31)
INT32_MAX = 2**31 - 1


class DType(enum.Enum):
    """The type of a tensor's elements. Each value is NumPy's name for it."""

    BOOL = "bool"
    UINT8 = "uint8"
    INT8 = "int8"
    INT32 = "int32"
    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"
    FLOAT32 = "float32"

    # Members are singletons, and graphs are hashed on every eager operation.
    __hash__ = object.__hash__

    @functools.cached_property
    def numpy(self) -> np.dtype[Any]:
        if self is DType.BFLOAT16:
            # It teaches NumPy the name. It comes late, since most programs never need the type.
            import ml_dtypes  # noqa: F401
        numpy_type: np.dtype[Any] = np.dtype(self.value)
        return numpy_type

    @functools.cached_property
    def size(self) -> int:
        """In bytes."""
        return 2 if self in HALVES else self.numpy.itemsize

    def __str__(self) -> str:
        return self.value


HALVES = frozenset({DType.FLOAT16, DType.BFLOAT16})
FLOATS = HALVES | {DType.FLOAT32}
INTEGERS = frozenset({DType.UINT8, DType.INT8, DType.INT32})
# The largest finite value of each 16-bit float.
LARGEST_HALF = {DType.FLOAT16: 65504.0, DType.BFLOAT16: (2 - 2**-7) * 2.0**127}
# The type in which each precision multiplies matrices.
OPERAND_TYPES: dict[Precision, DType] = {
    "f32": DType.FLOAT32,
    "bf16": DType.BFLOAT16,
    "f16": DType.FLOAT16,
}

# The type of an operation on two tensors. It is NumPy's, with every wider type cut to 32 bits.
_PROMOTION_TABLE = """
             bool      uint8     int8      int32     float16   bfloat16  float32
    bool     bool      uint8     int8      int32     float16   bfloat16  float32
    uint8    uint8     uint8     int32     int32     float16   bfloat16  float32
    int8     int8      int32     int8      int32     float16   bfloat16  float32
    int32    int32     int32     int32     int32     float32   float32   float32
    float16  float16   float16   float16   float32   float16   float32   float32
    bfloat16 bfloat16  bfloat16  bfloat16  float32   float32   bfloat16  float32
    float32  float32   float32   float32   float32   float32   float32   float32
"""
_COLUMNS, *_ROWS = ([*map(DType, line.split())] for line in _PROMOTION_TABLE.strip().splitlines())
_PROMOTIONS = {first: dict(zip(_COLUMNS, row, strict=True)) for first, *row in _ROWS}
_BY_NUMPY_TYPE = {dtype.numpy: dtype for dtype in DType if dtype is not DType.BFLOAT16}


def promoted(first: DType, *others: DType) -> DType:
    """The type in which values of all these types meet."""
    for other in others:
        first = _PROMOTIONS[first][other]
    return first


def dtype_of(array: Array) -> DType:
    """The type of an array whose elements already are of one of ours."""
    return _BY_NUMPY_TYPE.get(array.dtype) or DType(array.dtype.name)


def is_float(numpy_type: np.dtype[Any]) -> bool:
    """NumPy does not count bfloat16 among its floats, because ml_dtypes adds that type."""
    return numpy_type.kind == "f" or (numpy_type.kind == "V" and numpy_type.name == "bfloat16")


def is_number(numpy_type: np.dtype[Any]) -> bool:
    return numpy_type.kind in "biu" or is_float(numpy_type)


def is_assignable(given: DType, held: DType) -> bool:
    """Whether state of type `held` takes such values. Floats are rounded, but nothing wraps."""
    return held in FLOATS or promoted(given, held) is held


def _numpy_type(given: DTypeLike) -> np.dtype[Any]:
    try:
        is_bfloat16 = isinstance(given, str) and given == "bfloat16"
        numpy_type = DType.BFLOAT16.numpy if is_bfloat16 else np.dtype(given)
        if is_number(numpy_type):
            return numpy_type
    except TypeError:
        pass
    is_of_values = isinstance(given, np.dtype)
    remedy = "Convert the values to numbers first." if is_of_values else "Name one of those."
    if isinstance(given, int):
        remedy = "A shape is one argument, as in gl.zeros((2, 3))."
    raise DTypeError(f"Tensors hold {_ALL_TYPES}, but got the type {given}. {remedy}")


_ALL_TYPES = "float32, float16, bfloat16, int32, int8, uint8 or bool"


def as_dtype(given: DTypeLike) -> DType:
    """The type in which an array of a NumPy type arrives: floats as float32, integers as int32.

    Only bool and uint8, which pictures come in, stay as they are.
    """
    numpy_type = _numpy_type(given)
    if (own := _BY_NUMPY_TYPE.get(numpy_type)) in (DType.BOOL, DType.UINT8):
        return own
    return DType.INT32 if numpy_type.kind in "iu" else DType.FLOAT32


def requested_dtype(requested: DTypeLike) -> DType:
    """The type that `dtype=` or `astype` names. Python's `float` and `int` mean 32 bits."""
    numpy_type = _numpy_type(requested)
    if own := _BY_NUMPY_TYPE.get(numpy_type):
        return own
    if numpy_type.name in DType._value2member_map_:  # bfloat16, or the other byte order
        return DType(numpy_type.name)
    nearest = as_dtype(numpy_type)
    if requested is float or requested is int:
        return nearest
    raise DTypeError(
        f"Tensors hold {_ALL_TYPES}, but {numpy_type.name} was asked for. Use '{nearest}'."
    )


def as_array(values: object, dtype: DType | None = None, *, keeping: DType | None = None) -> Array:
    """Host values as an array of `dtype`, or of the type that they arrive in. It may share memory.

    An array that already has the type `keeping` stays as it is.
    """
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
    if array.dtype == dtype.numpy or (keeping is not None and array.dtype == keeping.numpy):
        return array
    if dtype in INTEGERS and array.size:
        for extreme in array.min(), array.max():
            require_fit(extreme.item(), dtype)
    if dtype not in HALVES:
        return array.astype(dtype.numpy)
    with np.errstate(over="ignore", invalid="ignore"):  # an infinity, as from a cast on a device
        return array.astype(dtype.numpy)


def require_fit(value: float, dtype: DType) -> None:
    """Refuse a number that `dtype`, if it is an integer type, would wrap or cannot hold."""
    if dtype not in INTEGERS:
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
