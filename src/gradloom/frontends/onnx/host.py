"""Shape arithmetic, in NumPy.

An exported graph computes the shapes for its Reshape and Slice nodes with ordinary operators, from
Shape nodes and constants. A trace has no values to give those nodes, so such small operands are
computed on the host instead, with all their 64 bits. The trace then sees only the result.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from gradloom.dtypes import Array
from gradloom.frontends.onnx.elements import host_type, type_name
from gradloom.frontends.onnx.graph import MOST_HOST_NUMBERS, Body, Node
from gradloom.frontends.onnx.operators import OPERATORS, shapes


def _divide(a: Array, b: Array) -> Any:
    return a / b if a.dtype.kind not in "iu" else (a - np.fmod(a, b)) // b  # toward zero


def _reduction(reduce: Callable[..., Any]) -> Callable[..., Any]:
    def run(x: Array, axes: Any = None, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Any:
        chosen = tuple(axes) if axes else () if noop_with_empty_axes else None
        return reduce(x, chosen, keepdims=bool(keepdims)).astype(x.dtype) if x.size else None

    return run


def _folding(combine: np.ufunc) -> Callable[..., Any]:
    return lambda *parts: functools.reduce(combine, parts) if len(parts) <= 2 else None


def _filled(shape: list[int], value: Any = None) -> Array | None:
    fill = np.float32(0) if value is None else value.reshape(())
    return np.full(shape, fill) if math.prod(shape) <= MOST_HOST_NUMBERS else None


def _range(start: Any, limit: Any, delta: Any, stash_type: int = 1) -> Array | None:
    first, last, step = (number.item() for number in (start, limit, delta))
    is_short = (last - first) / step <= MOST_HOST_NUMBERS
    return np.arange(first, last, step).astype(start.dtype) if is_short else None


def _expand(x: Array, shape: list[int]) -> Array | None:
    return x * np.ones(shape, x.dtype) if math.prod(shape) <= MOST_HOST_NUMBERS else None


def _split(x: Array, split: Any = None, *, count: int, axis: int = 0, **_: int) -> list[Array]:
    lengths = split or [math.ceil(x.shape[axis] / count)] * count
    return np.split(x, np.cumsum(lengths[:-1], dtype=int), axis)


# Each takes what the operator of the same name takes. It returns None to leave a node to that one.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Abs": np.abs,
    "Add": operator.add,
    "And": operator.and_,
    "Cast": lambda x, to, **_: x.astype(host_type(type_name(to))),
    "CastLike": lambda x, like, **_: x.astype(like.dtype),
    "Ceil": np.ceil,
    "Concat": lambda *parts, axis: np.concatenate(parts, axis),
    "Div": _divide,
    "Equal": operator.eq,
    "Floor": np.floor,
    "Gather": lambda x, indices, axis=0: np.take(x, indices, axis),
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "Identity": lambda x: x,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Max": _folding(np.maximum),
    "Min": _folding(np.minimum),
    "Mod": lambda a, b, fmod=0: np.fmod(a, b) if fmod else a % b,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Not": operator.invert,
    "Or": operator.or_,
    "Reciprocal": np.reciprocal,
    "ReduceMax": _reduction(np.max),
    "ReduceMin": _reduction(np.min),
    "ReduceProd": _reduction(np.prod),
    "ReduceSum": _reduction(np.sum),
    "Relu": lambda x: np.maximum(x, 0),
    "Split": _split,
    "Sqrt": np.sqrt,
    "Sub": operator.sub,
    "Transpose": lambda x, perm=None: x.transpose(perm),
    "Where": np.where,
    # These use only what arrays and tensors have in common.
    "Flatten": shapes.flatten,
    "Reshape": shapes.reshape,
    "Slice": shapes.slice_,
    "Squeeze": shapes.squeeze,
    "Unsqueeze": shapes.unsqueeze,
}
# These also make positions and masks, which grow with the input. On the device those stay formulas
# that fuse and that export at any size, so they run here only on the way to a static operand.
_GROWING: dict[str, Callable[..., Any]] = {
    "ConstantOfShape": _filled,
    "Expand": _expand,
    "Range": _range,
}


def static_names(body: Body) -> set[str]:
    """The values that decide a shape, an axis or a branch, and those that they are made from."""
    static: set[str] = set()
    for node in reversed(list(body.walk())):
        places = OPERATORS[node.operator].static_places
        static.update(name for place, name in enumerate(node.inputs) if place in places)
        is_arithmetic = node.operator in _FUNCTIONS or node.operator in _GROWING
        if is_arithmetic and not static.isdisjoint(node.outputs):
            static.update(node.inputs[:1] if node.operator == "CastLike" else node.inputs)
        for branch in node.bodies() if node.operator == "If" else ():
            pairs = zip(node.outputs, branch.outputs, strict=False)
            static.update([inner for outer, inner in pairs if outer in static])
        static.discard("")
    return static


def on_host(node: Node, operands: list[Any], is_static: bool) -> list[Array]:
    """The node's results, or none if they are for the device to compute."""
    function = _FUNCTIONS.get(node.operator) or (_GROWING.get(node.operator) if is_static else None)
    if function is None or not all(x is None or _is_small_array(x) for x in operands):
        return []
    places = OPERATORS[node.operator].number_places
    given = [x.tolist() if at in places and x is not None else x for at, x in enumerate(operands)]
    with np.errstate(all="ignore"):
        if function is _split:
            return _split(*given, **node.attributes, count=len(node.outputs))
        result = function(*given, **node.attributes)
    return [] if result is None else [np.asarray(result)]


def _is_small_array(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.size <= MOST_HOST_NUMBERS
