"""Loss scaling, which keeps the backward pass of precision="f16" inside float16's narrow range.

Gradients are often below 6e-5, where float16 loses digits. The backward pass is linear, so it is
started from a large number instead of 1, and its float32 results are divided by that number.

The usual method guesses the number, and skips steps until the guess is right. Here each backward
pass measures the largest gradient that enters its first products, and scales that to a target. The
size of the loss and of the batch then make no difference, even in the first step. What is left to
guess is how much gradients grow on their way through the model, so an optimizer lowers the target
after an overflow, and raises it again after many good steps.
"""

import functools
import math
import weakref
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from gradloom.dtypes import FLOATS, DType
from gradloom.graph import build
from gradloom.graph.attributes import IndexCheck, IndexKind
from gradloom.graph.node import Node, behind_views, topological_order
from gradloom.graph.ops import PRODUCTS, Op
from gradloom.tensors.context import Flag, context, estimating_gradients, no_grad, scaling_loss
from gradloom.tensors.ops.arithmetic import maximum, minimum, where
from gradloom.tensors.ops.maths import as_float
from gradloom.tensors.record import fused, record
from gradloom.tensors.state import Buffer, State
from gradloom.tensors.tensor import Rule, Tensor

# Gradients may grow 500 times from here, and keep all their digits down to a millionth of it.
FIRST_TARGET = 64.0
_HIGHEST_TARGET = 4096.0
_LOWEST_TARGET = 2.0**-24  # float16's smallest number
_BACKOFF = 4
_GOOD_STEPS_TO_DOUBLE = 200
_GOOD_STEPS_TO_RECOVER = 10  # from a target below 1, at which small gradients lose digits

# The backward pass as a function of the loss's own gradient. None stands for no gradient.
Backward = Callable[[Tensor], list[Tensor | None]]


class LossScale:
    """An optimizer's target for the largest entering gradient. It lives on the device."""

    def __init__(self) -> None:
        self.target = Buffer(np.float32(FIRST_TARGET))
        self.good_steps = Buffer(np.int32(0))  # since the target last changed
        self.is_in_use = Flag(False)  # whether the latest gradients were scaled, and may overflow
        self.is_current = Flag(True)  # false from when another takes over until its own next step

    def serve(self, parameters: Iterable[State]) -> None:
        """From now on `gl.grad` uses this target for any loss that depends on the parameters."""
        ids = set(map(id, parameters))
        _served.setdefault(self, set()).update(ids)
        if len(scales := _scales_serving(ids)) > 1:
            for scale in scales:
                scale.is_current.set(scale is self)

    def adjust(self, is_finite: Tensor) -> None:
        """Follow the outcome of one step. An overflow at the lowest target is reported."""
        target, good_steps = self._adjusted(is_finite)
        self.target.assign(target)
        self.good_steps.assign(good_steps)
        self.is_current.set(True)

    @fused
    def _adjusted(self, is_finite: Tensor) -> list[Tensor]:
        target, good_steps = self.target.detach(), self.good_steps + 1
        is_due = good_steps >= where(target < 1, _GOOD_STEPS_TO_RECOVER, _GOOD_STEPS_TO_DOUBLE)
        moved = where(is_finite, where(is_due, target * 2, target), target / _BACKOFF)
        zero = overflow_report(~is_finite & (target <= _LOWEST_TARGET))
        return [
            moved.clip(_LOWEST_TARGET, _HIGHEST_TARGET),
            where(is_finite & ~is_due, good_steps, zero),
        ]


# The ids of each scale's parameters. The optimizer that holds the scale also keeps those alive.
_served: weakref.WeakKeyDictionary[LossScale, set[int]] = weakref.WeakKeyDictionary()


def _scales_serving(ids: set[int]) -> list[LossScale]:
    return [scale for scale, served in list(_served.items()) if not served.isdisjoint(ids)]


def overflow_report(has_overflowed: Tensor) -> Tensor:
    """A zero. If the condition holds, the next read of the device raises Float16RangeError."""
    check = IndexCheck(IndexKind.FLOAT16_OVERFLOW, 1)
    return record(build.check_index(where(has_overflowed, 1, 0)._node, check))


def is_scaled(loss: Tensor) -> bool:
    """The body of a scan computes in float32 at any precision."""
    is_f16 = context.trace is not None and context.trace.precision == "f16"
    return is_f16 and not context.is_scanning and loss._node.dtype is DType.FLOAT32


def scaled_backward(
    loss: Tensor, history: Sequence[Tensor], backward: Backward
) -> list[Tensor | None]:
    """What `backward` gives for 1, by way of a scale. `history` is that of the loss."""
    # The barrier keeps this 1 apart from every other constant while the graph is searched.
    one = Tensor._of(build.barrier(build.constant(1, loss.shape, DType.FLOAT32)))
    with estimating_gradients():
        estimates = backward(one)
    entering = _entering_products(one._node, [x._node for x in estimates if x is not None])
    if not entering:
        return backward(one)
    with no_grad():
        largest = _largest(_recomputed(entering, loss._node))
        scale = _scale_for(largest, _scales_serving(set(map(id, history))))
    with scaling_loss(scale):
        gradients = backward(scale.reshape(loss.shape))
    return [None if x is None else _unscaled(x, scale) for x in gradients]


def without_loss_scale(rule: Rule) -> Rule:
    """A user's gradient rule need not be linear, as clipping is not, so it gets the true gradient.

    Only a rule that multiplies matrices gets the scaled one, which its products need.
    """

    def run(gradient: Tensor, result: Tensor) -> Tensor:
        if (scale := context.loss_scale) is None:
            return rule(gradient, result)
        unscaled = gradient / scale
        share = rule(unscaled, result)
        multiplies = _entering_products(unscaled._node, [share._node])
        return rule(gradient, result) if multiplies else share * scale

    return run


def _entering_products(seed: Node, results: Sequence[Node]) -> list[Node]:
    """The values that are made from `seed` without a product, and are operands of one.

    A scan counts as a product here, because measuring behind it would run its loop twice.
    """
    before_products = {seed}
    entering: dict[Node, None] = {}
    for node in topological_order(results, lambda x: x is seed):
        reached = [x for x in node.operands if x in before_products]
        if node.op in PRODUCTS or node.op is Op.SCAN:
            entering |= dict.fromkeys(behind_views(x) for x in reached if x.dtype in FLOATS)
        elif reached:
            before_products.add(node)
    return [x for x in entering if x.size]


def _recomputed(gradients: Sequence[Node], loss: Node) -> list[Node]:
    """Copies that share only the forward pass with the real backward pass.

    Whatever else the two shared, such as the probabilities of a large vocabulary, would be stored.
    """
    forward = set(topological_order([loss]))
    copies: dict[Node, Node] = {}
    for node in topological_order(gradients, forward.__contains__):
        if node in forward and node.dtype in FLOATS:
            copies[node] = build.barrier(build.barrier(node))  # the real pass may use one barrier
        elif node in forward or not node.operands:
            copies[node] = node
        else:
            copies[node] = node.with_operands(copies[x] for x in node.operands)
    return [copies[x] for x in gradients]


def _largest(gradients: Sequence[Node]) -> Tensor:
    # Rows come first, so that the kernel of a softmax loss can take the maximum along the way.
    sizes = (abs(Tensor._of(build.cast(x, DType.FLOAT32))) for x in gradients)
    return functools.reduce(maximum, ((x.max(-1) if x.ndim else x).max() for x in sizes))


def _normaliser(largest: Tensor) -> Tensor:
    """The power of two that brings `largest` to between 1 and 2, or 1 if that is 0.

    A power of two changes no digits. It is found bit by bit, since a logarithm would be inexact.
    """
    normaliser = as_float(2.0**64)
    for exponent in 64, 32, 16, 8, 4, 2, 1:
        smaller = normaliser * 2.0**-exponent
        normaliser = where(largest * smaller >= 1, smaller, normaliser)
    return where(largest == 0, 1, normaliser)


def _scale_for(largest: Tensor, scales: Sequence[LossScale]) -> Tensor:
    normaliser, target = _normaliser(largest), as_float(FIRST_TARGET)
    if scales:
        # Any of the optimizers may get the gradients. But one that has been replaced would never
        # raise its target again, so that target does not count.
        for scale in scales:
            scale.is_in_use.set(True)
        current = [x for x in scales if x.is_current.get()] or scales
        target = functools.reduce(minimum, map(_first_target_in_trace, current))
        # In training, gradients that are too large for float16 without any scaling are a spike.
        # They overflow and their step is skipped, unless they last until the target has come down.
        normaliser = maximum(normaliser, 1 / FIRST_TARGET)
    # It is stored, or every kernel that uses it would compute it again.
    return Tensor._of(build.copy_of((target * normaliser)._node))


def _first_target_in_trace(scale: LossScale) -> Tensor:
    """Optimizers that minimize one loss in turn get equal scales, and share the backward pass."""
    assert context.trace is not None
    scale.target._current_node()
    return Tensor._of(context.trace.initial[scale.target])


def _unscaled(gradient: Tensor, scale: Tensor) -> Tensor:
    """An overflow becomes NaN, because clipping would turn an infinity into a finite number."""
    true = gradient * (1 / scale)
    result = where(abs(true) == math.inf, math.nan, true).astype(gradient.dtype)
    marked = Node(Op.UNSCALED, (result._node,), result.shape, result._node.dtype)
    return record(marked, (result, lambda gradient, _: gradient))
