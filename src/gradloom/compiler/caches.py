"""The kernels of a key-value cache. Both are maps, so one version serves every device."""

import functools
import math
import operator
from collections.abc import Callable

from gradloom.compiler.evaluate import Evaluator
from gradloom.compiler.limits import Memory
from gradloom.graph import build
from gradloom.graph.node import Node
from gradloom.graph.ops import Op
from gradloom.kernel import maths
from gradloom.kernel.builder import Builder
from gradloom.kernel.capabilities import Capabilities
from gradloom.kernel.index import ZERO, Index, flatten, lane, unflatten
from gradloom.kernel.language import Type, Value
from gradloom.schedules.problems import Map, ceiling_divide, power_of_two_above

_LOWEST_SCORE = -1e30  # finite, so that differences of it are no NaN
_LOG_TOTAL_PLACES = 4  # after each part's result. One would do, but rows stay aligned
_MOST_PARTS = 256
_FEWEST_PART_ROWS = 8


def row_writing(
    builder: Builder, node: Node, loads: Evaluator, target: Memory, *, is_in_place: bool
) -> Map:
    table, values, start = node.operands
    (outer, rows, width), count = table.shape, values.shape[1]

    def new_row(place: Index, column: Index) -> None:
        block, own = divmod(place, count)
        row = loads.value(start, ()) + builder.integer(own)
        with builder.when((row >= 0) & (row < rows)):
            at = (block, builder.index(row, 0, rows - 1), column)
            target.store(flatten(at, node.shape), loads.value(values, (block, own, column)))

    def any_row(place: Index, column: Index) -> None:
        block, row = divmod(place, rows)
        own = builder.integer(row) - loads.value(start, ())
        nearest = builder.index(own.at_least(0).at_most(count - 1), 0, count - 1)
        new = loads.value(values, (block, nearest, column))
        old = loads.value(table, (block, row, column))
        target.store(place * width + column, ((own >= 0) & (own < count)).select(new, old))

    return Map(outer * count, width, new_row) if is_in_place else Map(outer * rows, width, any_row)


def split_cached_attention(node: Node, capabilities: Capabilities) -> Node:
    """A few queries cannot fill a GPU, so each is given to threads that take every nth row.

    Each part gives its own attention and its log total. A softmax of those weights the parts.
    """
    if node.op is not Op.CACHED_ATTENTION or not capabilities.has_workgroups:
        return node
    size, rows = node.shape[-1], node.operands[1].shape[2]
    queries = node.size // size
    wanted = capabilities.processors * capabilities.threads // queries
    parts = power_of_two_above(min(wanted, _MOST_PARTS, rows // _FEWEST_PART_ROWS))
    parts = max(parts, ceiling_divide(rows, capabilities.loop_turns // 2))
    if parts == 1:
        return node
    shape = (queries, parts, size + _LOG_TOTAL_PLACES)
    both = Node(node.op, node.operands, shape, node.dtype, node.attribute._replace(parts=parts))
    results = build.strided_slice(both, [range(queries), range(parts), range(size)])
    logs = build.strided_slice(both, [range(queries), range(parts), range(size, size + 1)])

    def over_parts(op: Op, x: Node) -> Node:
        return build.broadcast(build.reshape(build.reduce(op, x, [1]), (queries, 1, 1)), x.shape)

    weights = build.apply(Op.EXP, build.apply(Op.SUBTRACT, logs, over_parts(Op.MAX, logs)))
    weights = build.apply(Op.DIVIDE, weights, over_parts(Op.SUM, weights))
    weighted = build.apply(Op.MULTIPLY, results, build.broadcast(weights, results.shape))
    return build.reshape(build.reduce(Op.SUM, weighted, [1]), node.shape)


def cached_attention(builder: Builder, node: Node, loads: Evaluator, target: Memory) -> Map:
    """An element is one part of one query. It keeps a running softmax while it reads the rows."""
    (query, keys, values, start), (scale, parts) = node.operands, node.attribute
    (_, heads, _, size), (_, key_heads, rows, _) = query.shape, keys.shape
    lanes = math.gcd(size, builder.capabilities.lanes)
    features = [first + lane(lanes) for first in range(0, size, lanes)]

    def element(place: Index, _: Index) -> None:
        example, head, position, part = unflatten(place, (*query.shape[:3], parts))
        seen = (loads.value(start, ()) + builder.integer(position) + 1).at_least(0).at_most(rows)
        turns = (seen - builder.integer(part) + (parts - 1)) / parts

        def row_of(x: Node, *at: Index) -> list[Value]:
            return [builder.splat(loads.value(x, (example, *at, f)), lanes) for f in features]

        largest = builder.local(builder.constant(_LOWEST_SCORE, Type.FLOAT))
        total = builder.local(builder.constant(0, Type.FLOAT))
        sums = [builder.local(builder.constant(0, Type.FLOAT, lanes)) for _ in features]
        for turn in builder.between(ZERO, builder.index(turns, 0, ceiling_divide(rows, parts))):
            at = (head // (heads // key_heads), builder.assuming(turn * parts + part, rows))
            score = _dot(row_of(query, head, position), row_of(keys, *at)) * scale
            # One of the two factors is always 1, so a single exp gives both.
            is_largest, before = score > largest.get(), largest.get()
            smaller = maths.exp(-abs(score - before))
            fading, weight = is_largest.select(smaller, 1.0), is_largest.select(1.0, smaller)
            largest.set(is_largest.select(score, before))
            total.set(total.get().multiply_add(fading, weight))
            for own, value in zip(sums, row_of(values, *at), strict=True):
                own.set(value.multiply_add(weight, own.get() * fading))

        divisor = total.get().equals(0.0).select(1.0, total.get())
        origin = place * node.shape[-1]
        for own, feature in zip(sums, features, strict=True):
            target.store(origin + feature, own.get() / divisor)
        if parts > 1:
            log_total = largest.get() + maths.log(divisor)
            target.store(origin + size + lane(_LOG_TOTAL_PLACES), log_total)

    return Map(query.size // size * parts, 1, element, work=size * ceiling_divide(rows, parts))


def _dot(left: list[Value], right: list[Value]) -> Value:
    products = _in_pairs(operator.add, list(map(operator.mul, left, right)))
    return _in_pairs(operator.add, [products[n] for n in range(products.lanes)])


def _in_pairs(combine: Callable[[Value, Value], Value], values: list[Value]) -> Value:
    """A tree, so that the steps need not wait for each other."""
    while len(values) > 1:
        values = [functools.reduce(combine, values[n : n + 2]) for n in range(0, len(values), 2)]
    return values[0]
