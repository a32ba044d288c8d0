"""A mean and a variance down long columns from one pass over memory, for BatchNorm and GroupNorm.

The accurate way to a variance is to find the mean m and then to sum (x - m)², which reads x twice.
But a block of a few hundred rows fits in registers or in a cache, where a second pass is free. With
a block's count n, its own mean μ and its sum of squares M₂ about that,

    Σ (x - m) = n (μ - m)        Σ (x - m)² = M₂ + n (μ - m)²

for any m: the parallel variance algorithm. This pass finds sums of those two forms, and rewrites
them as sums over the blocks' moments. Both then fit one small row program.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from gradloom.compiler.passes.statistics import Epilogues
from gradloom.compiler.queries import Blocks
from gradloom.compiler.rewriting import Rule, Target, rewrite_chosen
from gradloom.dtypes import FLOATS, HALVES, DType
from gradloom.graph import build
from gradloom.graph.node import Node, behind_reshapes, topological_order
from gradloom.graph.ops import Op
from gradloom.schedules import family_for
from gradloom.schedules.problems import ceiling_divide

_SHORTEST_COLUMN = 128  # shorter ones are not split, so their two passes take two kernels anyway


class _CentredSum(NamedTuple):
    """A sum over `axes` of x less each of the `shifts`, which are constant along those axes."""

    x: Node
    axes: tuple[int, ...]
    shifts: tuple[Node, ...]
    is_squared: bool

    @property
    def long_axes(self) -> range:
        """The first run of summed axes. Any others are the last, such as a group's channels."""
        first = self.axes[0]
        kept = (n for n in range(first, len(self.x.shape)) if n not in self.axes)
        return range(first, next((n for n in kept if self.x.shape[n] > 1), len(self.x.shape)))

    @property
    def columns(self) -> tuple[int, int, int]:
        """x as [outer, length, inner], with the long axes in the middle."""
        shape, long = self.x.shape, self.long_axes
        outer, inner = math.prod(shape[: long.start]), math.prod(shape[long.stop :])
        return outer, self.x.size // (outer * inner), inner


def _summed_axes(total: Node) -> tuple[Node, tuple[int, ...]] | None:
    """The terms in their own shape, and the axes that are summed: `build.reduce` undone."""
    outer, length, _ = total.operands[0].shape
    view = behind_reshapes(total.operands[0])
    is_moved = view.op is Op.TRANSPOSE
    terms, order = (
        (view.operands[0], view.attribute) if is_moved else (view, range(len(view.shape)))
    )
    ends = [*itertools.accumulate(view.shape, lambda a, b: a * b)]
    if not {outer, outer * length} <= {1, *ends}:
        return None
    long = [(axis, end) for axis, end in zip(order, ends, strict=True) if terms.shape[axis] > 1]
    summed = sorted(axis for axis, end in long if outer < end <= outer * length)
    kept = [axis for axis, _ in long if axis not in summed]
    return (terms, tuple(summed)) if summed and kept == sorted(kept) else None


def _as_centred_sum(total: Node) -> _CentredSum | None:
    if total.op is not Op.SUM or total.dtype not in FLOATS or not (found := _summed_axes(total)):
        return None
    x, axes = found
    is_squared = x.op is Op.MULTIPLY and x.operands[0] is x.operands[1]
    x = x.operands[0] if is_squared else x
    shifts: list[Node] = []
    while x.op is Op.SUBTRACT and x.operands[1].op is Op.BROADCAST:
        (shift,) = x.operands[1].operands
        if any(shift.shape[axis] > 1 for axis in axes):
            break
        x, shifts = x.operands[0], [shift, *shifts]
    return _CentredSum(x, axes, tuple(shifts), is_squared) if shifts else None


def _suits_moments(found: _CentredSum) -> bool:
    _, length, inner = found.columns
    later = [n for n in range(found.long_axes.stop, len(found.x.shape)) if found.x.shape[n] > 1]
    is_summed = [axis in found.axes for axis in later]
    return length >= _SHORTEST_COLUMN and inner > 1 and is_summed == sorted(is_summed)


def _is_variance(found: _CentredSum) -> bool:
    """Whether it squares the differences from a mean.

    An infinite element makes its block's moments NaN. A variance is then NaN anyway, but the
    squares about any other point add up to infinity.
    """
    if not found.is_squared:
        return False
    behind = topological_order(found.shifts, lambda node: node.op is Op.SUM or node is found.x)
    return any(x.op is Op.SUM and x.operands[0].size == found.x.size for x in behind)


def _from_moments(total: Node, *, cut: Blocks) -> Node:
    found = _as_centred_sum(total)
    assert found is not None
    outer, length, inner = found.columns
    rows, count = cut.rows, 2 if cut.maker else 3
    blocks, x = ceiling_divide(length, rows), build.reshape(found.x, found.columns)
    moments = Node(Op.BLOCK_MOMENTS, (x,), (count, outer, inner, blocks), DType.FLOAT32, cut)
    # Each result has a row, with the blocks of all the channels that it sums.
    shape = (total.size, outer * inner * blocks // total.size)
    moments = build.reshape(moments, (count, *shape))
    centres, *errors, squares = (
        build.reshape(build.strided_slice(moments, [range(n, n + 1), *map(range, shape)]), shape)
        for n in range(count)
    )
    kept = tuple(1 if n in found.axes else extent for n, extent in enumerate(found.x.shape))
    for shift in found.shifts:
        by_row = build.reshape(build.broadcast(shift, kept), (total.size, 1))
        centres = build.apply(Op.SUBTRACT, centres, build.broadcast(by_row, shape))
    means = build.apply(Op.ADD, centres, *errors) if errors else centres
    counts = build.broadcast(_counts(length, rows), (outer * inner, blocks))
    terms = build.apply(Op.MULTIPLY, means, build.reshape(counts, shape))
    if found.is_squared:
        terms = build.apply(Op.ADD, squares, build.apply(Op.MULTIPLY, terms, means))
    return build.reshape(build.reduce(Op.SUM, terms, [1]), total.shape)


def _counts(length: int, rows: int) -> Node:
    """The rows in each block."""
    whole, rest = divmod(length, rows)
    shape = (whole + bool(rest),)
    full, last = (build.constant(count, shape, DType.FLOAT32) for count in (rows, rest))
    is_full = build.apply(Op.LESS, build.iota(shape), build.constant(whole, shape, DType.INT32))
    return build.apply(Op.WHERE, is_full, full, last) if rest else full


def use_block_moments(results: Sequence[Node], target: Target) -> list[Node]:
    order, capabilities = topological_order(results), target.capabilities
    candidates = ((node, _as_centred_sum(node)) for node in order)
    sums = {node: found for node, found in candidates if found and _suits_moments(found)}
    # Only a variance gains. A mean that is taken of the same values then comes with it.
    squared = {(found.x, found.axes) for found in sums.values() if _is_variance(found)}
    epilogues, rules = Epilogues(order if squared else [], capabilities), dict[Node, Rule]()
    for node, found in sums.items():
        if (found.x, found.axes) in squared:
            _, length, inner = found.columns
            # An epilogue rounds each mean to float32, which only 16-bit values have no digits for.
            cut = epilogues.blocks(found.x, length, inner) if found.x.dtype in HALVES else None
            cut = cut or Blocks(family_for(capabilities).moment_rows(capabilities, length, inner))
            rules[node] = functools.partial(_from_moments, cut=cut)
    return rewrite_chosen(results, rules)
