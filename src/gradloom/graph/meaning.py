"""What each operation means, in plain NumPy. The `reference` device runs these."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from gradloom.dtypes import HALVES, INT32_MAX, INT32_MIN, INTEGERS, Array, Shape
from gradloom.graph.attributes import HASH_LAST_SHIFT, HASH_STEPS, NIBBLE_ZERO, RANDOM_BITS, Window
from gradloom.graph.build import decode, group_count, identity_of
from gradloom.graph.node import Node
from gradloom.graph.ops import ATTENTIONS, VIEWS, Op

_MOVES = VIEWS | {Op.GATHER, Op.CONCATENATE, Op.WRITE_ROWS}


def evaluate(node: Node, *operands: Any) -> Any:
    """The array of `node`, given those of its operands. For a scan, the list of its results."""
    if node.op is Op.SCAN:
        return _scan(node, *operands)
    if node.op not in _MOVES:
        pairs = zip(operands, node.operands, strict=True)
        operands = tuple(x.astype(np.float32) if own.dtype in HALVES else x for x, own in pairs)
    with np.errstate(all="ignore"):
        if node.op in _PLAIN:
            value = _PLAIN[node.op](*operands)
        else:
            value = _WITH_NODE[node.op](node, *operands)
        return np.asarray(value).astype(node.dtype.numpy, copy=False)


def _scan(node: Node, *operands: Array) -> list[Array]:
    body, carries, items, length, is_reversed = node.attribute
    nodes = body.nodes()
    carried, sequences = list(operands[:carries]), operands[carries : carries + items]
    rows = []
    for row in reversed(range(length)) if is_reversed else range(length):
        inputs = iter([*carried, *(x[row] for x in sequences), *operands[carries + items :]])
        values: dict[Node, Array] = {}
        for own in nodes:
            given = (values[operand] for operand in own.operands)
            values[own] = next(inputs) if own.op is Op.INPUT else evaluate(own, *given)
        outputs = [values[nodes[at]] for at in body.outputs]
        carried = outputs[:carries]
        rows.append(outputs[carries:])
    return [*carried, *map(np.stack, zip(*(rows[::-1] if is_reversed else rows), strict=True))]


def _power(base: Array, exponent: Array) -> Any:
    if base.dtype.kind == "f":
        return np.power(base, exponent)
    # NumPy refuses negative integer powers; a kernel cannot, so they round toward zero.
    reciprocal = np.where(np.abs(base) == 1, np.power(base, exponent & 1), 0)
    return np.where(exponent < 0, reciprocal, np.power(base, np.maximum(exponent, 0)))


def _cast(node: Node, x: Array) -> Any:
    if x.dtype.kind == "f" and node.dtype in INTEGERS:
        # Saturate where C leaves the result undefined.
        return np.nan_to_num(x.astype(np.float64)).clip(INT32_MIN, INT32_MAX).astype(np.int32)
    return x


def _check_index(node: Node, indices: Array) -> Any:
    check = node.attribute
    wrong = (indices < check.lowest) | (indices >= check.limit)
    if wrong.any():
        raise check.error(int(indices[wrong][0]))
    return np.where(indices < 0, indices + check.limit, indices)


def _slice(node: Node, x: Array) -> Any:
    for axis, (start, step) in enumerate(node.attribute):
        x = x.take(start + step * np.arange(node.shape[axis]), axis)
    return x


def _pad(node: Node, x: Array) -> Any:
    starts, fill = node.attribute
    padded = np.full(node.shape, decode(fill, node.dtype), x.dtype)
    inside = (slice(start, start + extent) for start, extent in zip(starts, x.shape, strict=True))
    padded[tuple(inside)] = x
    return padded


def _scatter_add(node: Node, values: Array, indices: Array) -> Any:
    total = np.zeros(node.shape, np.float64)
    part, position = np.nonzero(indices >= 0)
    np.add.at(total, (part, indices[part, position]), values[part, position])
    return total


def _argsort(node: Node, rows: Array) -> Any:
    if not node.attribute:
        return np.argsort(rows, stable=True)[:, : node.shape[1]]
    backwards = np.argsort(rows[:, ::-1], stable=True)[:, ::-1]  # so that ties keep their order
    return rows.shape[1] - 1 - backwards[:, : node.shape[1]]


def _write_rows(node: Node, table: Array, values: Array, start: Array) -> Any:
    rows = int(start) + np.arange(values.shape[1])
    is_inside = (rows >= 0) & (rows < table.shape[1])
    written = table.copy()
    written[:, rows[is_inside]] = values[:, is_inside]
    return written


def dequantised(elements: Array, scales: Array) -> Array:
    if elements.dtype == np.int32:
        pairs = np.ascontiguousarray(elements, "<i4").view(np.uint8)
        elements = np.stack([pairs & 15, pairs >> 4], -1).view(np.int8) - NIBBLE_ZERO
    size = elements.size // max(scales.size, 1)
    grouped = elements.reshape(*scales.shape, size) * scales.astype(np.float32)[..., None]
    weights: Array = grouped.reshape(len(scales), scales.shape[1] * size)
    return weights


def _hash(x: Any) -> Any:
    for shift, multiplier in HASH_STEPS:
        x = (x ^ (x >> shift)) * np.uint32(multiplier)
    return x ^ (x >> HASH_LAST_SHIFT)


def _random(node: Node, key: Array, starts: Array | None = None) -> Any:
    seed, counter = key.astype(np.uint32).reshape(2, 1)
    stream = _hash(_hash(seed) + counter)
    positions = np.arange(node.size if starts is None else node.shape[1], dtype=np.uint32)
    if starts is not None:
        positions = positions + starts.astype(np.uint32)[:, None]
    bits = _hash(_hash(positions + stream) ^ _hash(stream + seed))
    return ((bits >> (32 - RANDOM_BITS)) * 2.0**-RANDOM_BITS).reshape(node.shape)


def _attention(node: Node, *operands: Array) -> Any:
    query, key, value, bias, keep, *backward = (x.astype(np.float64) for x in operands)
    scale, is_causal = node.attribute
    # The sum is rounded to float32, as in PyTorch, so a bias such as -1e9 swallows the score.
    scores = (query @ key.mT * scale + bias).astype(np.float32).astype(np.float64)
    if is_causal:
        scores = np.where(np.tri(*scores.shape[-2:], dtype=np.bool_), scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True, initial=-1e300))
    weights /= np.maximum(weights.sum(-1, keepdims=True), 1)  # 0 only where every key is masked
    if node.op is Op.ATTENTION:
        return weights * keep @ value
    gradient, _ = backward
    if node.op is Op.ATTENTION_VALUE_GRADIENT:
        return (weights * keep).mT @ gradient
    of_weights = gradient @ value.mT * keep
    of_dots = weights * (of_weights - (of_weights * weights).sum(-1, keepdims=True)) * scale
    return of_dots @ key if node.op is Op.ATTENTION_QUERY_GRADIENT else of_dots.mT @ query


def _cached_attention(node: Node, query: Array, keys: Array, values: Array, start: Array) -> Any:
    result = np.zeros(node.shape)
    for place in range(query.shape[2]):
        if (seen := int(start) + place + 1) > 0:
            first = max(seen - (node.attribute.window or seen), 0)
            key, value = (
                x[:, :, first:seen].repeat(query.shape[1] // x.shape[1], 1).astype(np.float64)
                for x in (keys, values)
            )
            scores = query[:, :, place, None] @ key.mT * node.attribute.scale
            weights = np.exp(scores - np.logaddexp.reduce(scores, -1, keepdims=True))
            result[:, :, place, None] = weights @ value
    return result


def _padded(images: Array, window: Window, fill: float = 0) -> Array:
    return np.pad(images, ((0, 0), *window.padding, (0, 0)), constant_values=fill)


def _unpadded(padded: Array, window: Window) -> Array:
    inside = (slice(before, -after or None) for before, after in window.padding)
    return padded[:, *inside]


def _taps(window: Window, output: Shape) -> Iterator[tuple[Any, tuple[slice, ...]]]:
    """Each position in the window, and the part of the padded images that it meets."""
    for tap in itertools.product(*map(range, window.size)):
        met = (
            slice(offset * gap, offset * gap + (extent - 1) * stride + 1, stride)
            for offset, gap, stride, extent in zip(
                tap, window.dilation, window.stride, output[1:-1], strict=True
            )
        )
        yield tap, (slice(None), *met)


def _groups(images: Shape, weights: Shape) -> Iterator[tuple[slice, slice]]:
    """Each group's input channels and output channels."""
    count = group_count(images, weights)
    inputs, outputs = weights[-1], weights[0] // count
    for n in range(count):
        yield slice(n * inputs, (n + 1) * inputs), slice(n * outputs, (n + 1) * outputs)


def _convolution(node: Node, images: Array, weights: Array) -> Any:
    padded = _padded(images, node.attribute)
    total = np.zeros(node.shape, np.float32)
    for tap, met in _taps(node.attribute, node.shape):
        for inputs, outputs in _groups(images.shape, weights.shape):
            factors = padded[*met, inputs], weights[outputs, *tap]
            total[..., outputs] += np.tensordot(*factors, (-1, -1))
    return total


def _convolution_input_gradient(node: Node, gradient: Array, weights: Array) -> Any:
    padded = _padded(np.zeros(node.shape, np.float32), node.attribute)
    for tap, met in _taps(node.attribute, gradient.shape):
        for inputs, outputs in _groups(node.shape, weights.shape):
            padded[*met, inputs] += np.tensordot(gradient[..., outputs], weights[outputs, *tap], 1)
    return _unpadded(padded, node.attribute)


def _convolution_weight_gradient(node: Node, gradient: Array, images: Array) -> Any:
    padded = _padded(images, node.attribute)
    positions = list(range(images.ndim - 1))
    weights = np.empty(node.shape, np.float32)
    for tap, met in _taps(node.attribute, gradient.shape):
        for inputs, outputs in _groups(images.shape, node.shape):
            factors = gradient[..., outputs], padded[*met, inputs]
            weights[outputs, *tap] = np.tensordot(*factors, (positions, positions))
    return weights


def _sum_pool(node: Node, images: Array) -> Any:
    padded = _padded(images, node.attribute).astype(np.float64)
    return sum(padded[met] for _, met in _taps(node.attribute, node.shape))


def _sum_pool_gradient(node: Node, gradient: Array) -> Any:
    padded = _padded(np.zeros(node.shape), node.attribute)
    for _, met in _taps(node.attribute, gradient.shape):
        padded[met] += gradient
    return _unpadded(padded, node.attribute)


def _window_maximum(padded: Array, window: Window, output: Shape) -> Any:
    return np.max([padded[met] for _, met in _taps(window, output)], axis=0)


def _max_pool(node: Node, images: Array) -> Any:
    return _window_maximum(_padded(images, node.attribute, -np.inf), node.attribute, node.shape)


def _max_pool_gradient(node: Node, gradient: Array, images: Array) -> Any:
    """Each window's gradient goes to the first of its largest elements."""
    window = node.attribute
    padded = _padded(images, window, -np.inf)
    is_inside = _padded(np.ones(images.shape, bool), window)
    largest = _window_maximum(padded, window, gradient.shape)
    unclaimed = np.ones(gradient.shape, bool)
    result = np.zeros_like(padded)
    for _, met in _taps(window, gradient.shape):
        wins = unclaimed & is_inside[met] & ((padded[met] == largest) | np.isnan(padded[met]))
        result[met] += np.where(wins, gradient, 0)
        unclaimed &= ~wins
    return _unpadded(result, window)


_PLAIN: dict[Op, Callable[..., Any]] = {
    Op.NEGATE: np.negative,
    Op.ABS: np.abs,
    Op.EXP: np.exp,
    Op.EXPM1: np.expm1,
    Op.LOG: np.log,
    Op.LOG1P: np.log1p,
    Op.SQRT: np.sqrt,
    Op.SIN: np.sin,
    Op.COS: np.cos,
    Op.TANH: np.tanh,
    Op.ERF: np.vectorize(math.erf, otypes=[np.float64]),
    Op.FLOOR: np.floor,
    Op.ROUND: np.rint,
    Op.IS_NAN: np.isnan,
    Op.NOT: np.invert,
    Op.ADD: np.add,
    Op.SUBTRACT: np.subtract,
    Op.MULTIPLY: np.multiply,
    Op.DIVIDE: np.divide,
    Op.FLOOR_DIVIDE: np.floor_divide,
    Op.REMAINDER: np.remainder,
    Op.POWER: _power,
    Op.MAXIMUM: np.maximum,
    Op.MINIMUM: np.minimum,
    Op.LESS: np.less,
    Op.LESS_EQUAL: np.less_equal,
    Op.EQUAL: np.equal,
    Op.AND: np.bitwise_and,
    Op.OR: np.bitwise_or,
    Op.XOR: np.bitwise_xor,
    Op.WHERE: np.where,
    Op.BARRIER: lambda x: x,
    Op.BIAS: lambda x: x,
    Op.UNSCALED: lambda x: x,
    Op.CENTRED: lambda x: x,
    Op.SUM: lambda x: x.sum(1, np.float64 if x.dtype.kind == "f" else np.int32),
    Op.GATHER: lambda table, indices: table[indices],
    Op.MATMUL: np.matmul,
}

_WITH_NODE: dict[Op, Callable[..., Any]] = {
    Op.CONSTANT: lambda node: np.broadcast_to(decode(node.attribute, node.dtype), node.shape),
    Op.IOTA: lambda node: np.arange(node.size).reshape(node.shape),
    Op.CAST: _cast,
    Op.CHECK_INDEX: _check_index,
    Op.RESHAPE: lambda node, x: x.reshape(node.shape),
    Op.TRANSPOSE: lambda node, x: x.transpose(node.attribute),
    Op.BROADCAST: lambda node, x: np.broadcast_to(x, node.shape),
    Op.SLICE: _slice,
    Op.PAD: _pad,
    Op.MAX: lambda node, x: x.max(1, initial=identity_of(Op.MAX, node.dtype)),
    Op.MIN: lambda node, x: x.min(1, initial=identity_of(Op.MIN, node.dtype)),
    Op.CONCATENATE: lambda node, *parts: np.concatenate(parts, node.attribute),
    Op.SCATTER_ADD: _scatter_add,
    Op.ARGSORT: _argsort,
    Op.DEQUANTISE: lambda node, elements, scales: dequantised(elements, scales),
    Op.WRITE_ROWS: _write_rows,
    Op.CACHED_ATTENTION: _cached_attention,
    Op.RANDOM: _random,
    **dict.fromkeys(ATTENTIONS, _attention),
    Op.CONVOLUTION: _convolution,
    Op.CONVOLUTION_INPUT_GRADIENT: _convolution_input_gradient,
    Op.CONVOLUTION_WEIGHT_GRADIENT: _convolution_weight_gradient,
    Op.MAX_POOL: _max_pool,
    Op.MAX_POOL_GRADIENT: _max_pool_gradient,
    Op.SUM_POOL: _sum_pool,
    Op.SUM_POOL_GRADIENT: _sum_pool_gradient,
    Op.SCAN_RESULT: lambda node, results: results[node.attribute],
}
