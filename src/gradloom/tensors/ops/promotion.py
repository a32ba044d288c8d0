"""Type promotion: the type in which operands meet, and how 16-bit floats are computed with.

A 16-bit float is a way to store a number. A function widens such arguments to float32, computes,
and rounds its result once, so nothing overflows or loses digits on the way. In a graph the 16-bit
types therefore appear only on inputs, constants, casts and operations that move elements.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeAlias

import numpy as np

from gradloom.dtypes import FLOATS, HALVES, INTEGERS, DType, is_float, promoted, require_fit
from gradloom.graph import build
from gradloom.tensors.context import context
from gradloom.tensors.eager import data_node
from gradloom.tensors.record import TensorLike, as_tensor, fused
from gradloom.tensors.tensor import Tensor

Arguments = ParamSpec("Arguments")
Operation: TypeAlias = Callable[Arguments, Tensor]

PYTHON_TYPES = {bool: DType.BOOL, int: DType.INT32, float: DType.FLOAT32}


class WeakFloat(Tensor):
    """A Python float that was passed to a compiled function. It promotes as the float would."""

    __slots__ = ()

    @classmethod
    def like(cls, x: Tensor) -> Tensor:
        weak = cls._of(x._node)
        weak._links = x._links
        return weak


def _staying_weak(operator: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Arithmetic on Python numbers gives a Python number."""

    def run(x: Tensor, *others: TensorLike) -> Tensor:
        result = operator(x, *others)
        return WeakFloat.like(result) if all(map(_is_weak, others)) else result

    return run


for _name in "add", "sub", "mul", "truediv", "floordiv", "mod", "pow":
    for _method in f"__{_name}__", f"__r{_name}__":
        setattr(WeakFloat, _method, _staying_weak(getattr(Tensor, _method)))
for _method in "__neg__", "__abs__":
    setattr(WeakFloat, _method, _staying_weak(getattr(Tensor, _method)))


def _is_weak(value: TensorLike) -> bool:
    return type(value) in PYTHON_TYPES or type(value) is WeakFloat


def same_gradient(gradient: Tensor, result: Tensor) -> Tensor:
    """The gradient rule of a cast. `pull_back` gives each gradient the type of its tensor."""
    return gradient


def cast(x: Tensor, dtype: DType) -> Tensor:
    """`x` in another type. The operation that uses the result runs the cast."""
    if x._node.dtype is dtype:
        return x
    result = Tensor._of(build.cast(x._node, dtype))
    if x._node.dtype in FLOATS and dtype in FLOATS and context.grad_enabled:
        result._links = ((x, same_gradient),)
    return result


def widened(x: Tensor) -> Tensor:
    """A 16-bit float as float32. Any other tensor stays as it is."""
    return cast(x, DType.FLOAT32) if x._node.dtype in HALVES else x


def promote(*values: TensorLike, at_least: DType = DType.BOOL) -> list[Tensor]:
    """The values as tensors of one type. `at_least` applies unless that type is a float.

    Python numbers are weak, as in NumPy 2: they take the type of the tensors if it is of their
    kind or a higher one, in the order bool, integer, float.
    """
    are_two_tensors = len(values) == 2 and type(values[0]) is type(values[1]) is Tensor
    if are_two_tensors and values[0]._node.dtype is values[1]._node.dtype is DType.FLOAT32:
        return [*values]  # the usual case, which a deep model meets thousands of times
    items = [value if type(value) in PYTHON_TYPES else as_tensor(value) for value in values]
    dtype, weak_types = DType.BOOL, []
    for item in items:
        if isinstance(item, Tensor) and type(item) is not WeakFloat:
            dtype = promoted(dtype, item._node.dtype)
        else:
            weak_types.append(PYTHON_TYPES.get(type(item), DType.FLOAT32))
    if dtype not in FLOATS:
        dtype = promoted(dtype, at_least)
        if DType.FLOAT32 in weak_types or dtype not in INTEGERS:
            dtype = promoted(dtype, *weak_types)
    return [cast(x, dtype) if isinstance(x, Tensor) else _number(x, dtype) for x in items]


def _number(value: float, dtype: DType) -> Tensor:
    require_fit(value, dtype)
    if dtype in HALVES:
        value = float(value)  # bfloat16 takes no integer of more than 64 bits
    if context.deferred:
        return Tensor._of(build.constant(value, (), dtype))
    # As data, so that an eager loop with a changing number does not compile a kernel for each.
    with np.errstate(over="ignore"):
        return Tensor._of(data_node(np.array(value, dtype.numpy)))


def _is_half(value: TensorLike) -> bool:
    return isinstance(value, Tensor) and value._node.dtype in HALVES


def _float_type(value: TensorLike) -> DType:
    """What an argument adds to the result's type. Labels, masks and Python numbers add nothing."""
    if isinstance(value, Tensor):
        is_typed = value._node.dtype in FLOATS and not _is_weak(value)
        return value._node.dtype if is_typed else DType.BOOL
    is_float_array = isinstance(value, np.ndarray | np.generic) and is_float(value.dtype)
    return DType.FLOAT32 if is_float_array else DType.BOOL


def in_float32(*names: str) -> Callable[[Operation[Arguments]], Operation[Arguments]]:
    """Lets a function of float32 tensors take 16-bit floats for the parameters with these names.

    They are widened, and the result is rounded to the type in which those arguments meet.
    """

    def decorate(function: Operation[Arguments]) -> Operation[Arguments]:
        signature = inspect.signature(function)
        places = [(list(signature.parameters).index(name), name) for name in names]

        @fused
        def run_rounded(*arguments: Any, **keywords: Any) -> Tensor:
            call = signature.bind(*arguments, **keywords)
            given = {name: call.arguments.get(name) for name in names}
            call.arguments.update(
                (k, widened(as_tensor(x))) for k, x in given.items() if _is_half(x)
            )
            dtype = promoted(*map(_float_type, given.values()))
            return function(*call.args, **call.kwargs).astype(dtype.numpy)

        @functools.wraps(function)
        def run_widened(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Tensor:
            for place, name in places:
                if _is_half(arguments[place] if place < len(arguments) else keywords.get(name)):
                    return run_rounded(*arguments, **keywords)
            return function(*arguments, **keywords)

        return run_widened

    return decorate
