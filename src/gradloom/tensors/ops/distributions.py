"""Random integers, orders and other distributions, from a fixed number of uniform draws."""

import math
import numbers
from typing import NoReturn

from gradloom.checks import checked_count
from gradloom.dtypes import INT32_MAX, INTEGERS, DType, Shape, require_fit
from gradloom.errors import DTypeError, ShapeError, UsageError
from gradloom.graph.attributes import RANDOM_BITS
from gradloom.tensors.ops.arithmetic import add, maximum, where
from gradloom.tensors.ops.axes import resolve_axis
from gradloom.tensors.ops.creation import arange
from gradloom.tensors.ops.cumulative import cumsum
from gradloom.tensors.ops.indexing import take
from gradloom.tensors.ops.maths import as_float, exp, floor, log, log1p, sqrt
from gradloom.tensors.ops.randomness import Size, normal, shape_of_draw, uniform
from gradloom.tensors.ops.shapes import moveaxis
from gradloom.tensors.ops.sorting import argsort, searchsorted
from gradloom.tensors.record import TensorLike, as_tensor, fused, with_gradient
from gradloom.tensors.tensor import Tensor

_LARGEST_SQUARABLE = math.isqrt(INT32_MAX)
_TICKETS = 2**30  # which the classes of a categorical distribution share
_GAMMA_TRIES = 8  # each is accepted with a probability above 0.95


def _bits(shape: Shape) -> Tensor:
    """Integers below 2 ** RANDOM_BITS."""
    return (uniform(size=shape) * (1 << RANDOM_BITS)).astype("int32")


def open_uniform(shape: Shape) -> Tensor:
    """Uniform draws that are never 0 or 1."""
    return maximum(uniform(size=shape), 2.0 ** -(RANDOM_BITS + 1))


def _sum_modulo(a: Tensor, b: Tensor, limit: TensorLike) -> Tensor:
    """(a + b) % limit, of numbers below `limit`, without overflow."""
    room = limit - b
    return where(a >= room, a - room, a + b)


def _below(limit: Tensor | int, shape: Shape) -> Tensor:
    """Two draws, as one number of 48 bits, modulo `limit`. One alone would favour low numbers."""
    high, low = _bits(shape) % limit, _bits(shape) % limit
    if isinstance(limit, int) and limit <= _LARGEST_SQUARABLE:
        return (high * ((1 << RANDOM_BITS) % limit) + low) % limit
    for _ in range(RANDOM_BITS):
        high = _sum_modulo(high, high, limit)
    return _sum_modulo(high, low, limit)


@fused
def integers(low: TensorLike, high: TensorLike = None, size: Size = None) -> Tensor:
    """Whole numbers from `low` up to but without `high`; given one limit, from 0 up to that."""
    low, high = (0, low) if high is None else (low, high)
    if isinstance(low, numbers.Integral) and isinstance(high, numbers.Integral):
        first, count = int(low), int(high) - int(low)
        if not 0 < count <= INT32_MAX:
            raise UsageError(
                f"integers draws from 1 to {INT32_MAX:,} different numbers, but got the limits "
                f"{low} and {high}. The upper limit is not included."
            )
        require_fit(int(high) - 1, DType.INT32)
        return _below(count, shape_of_draw("integers", size)) + first
    low, high = as_tensor(low), as_tensor(high)
    if not {low._node.dtype, high._node.dtype} <= INTEGERS:
        raise DTypeError(f"integers takes integer limits, but got {low.dtype} and {high.dtype}.")
    counts = maximum(high.astype("int32") - low, 1)
    return add(_below(counts, shape_of_draw("integers", size, low, high)), low)


@fused
def permutation(x: TensorLike, axis: int = 0) -> Tensor:
    """The numbers below an integer in a random order; or a tensor, shuffled along `axis`."""
    if isinstance(x, numbers.Integral):
        shape = (checked_count("The length of a permutation", x, lowest=0),)
        # Equal keys keep their order, and 24 bits would have many, so a second sort parts them.
        return take(argsort(uniform(size=shape)), argsort(uniform(size=shape)))
    x = as_tensor(x)
    return take(x, permutation(x.shape[resolve_axis("permutation", axis, x.shape)]), axis)


@fused
def bernoulli(p: TensorLike = 0.5, size: Size = None) -> Tensor:
    """1.0 with the probability `p`, and otherwise 0.0."""
    if isinstance(p, numbers.Real) and not 0 <= float(p) <= 1:
        raise UsageError(f"A probability is a number from 0 to 1, but got {p!r}.")
    chance = as_float(p)
    return as_float(uniform(size=shape_of_draw("bernoulli", size, chance)) < chance)


@fused
def categorical(logits: TensorLike, size: Size = None, *, axis: int = -1) -> Tensor:
    """Class numbers, with the probabilities `softmax(logits)` along `axis`.

    The result has the other axes of `logits`. A `size` may put more axes before those.
    """
    scores = as_float(logits).detach()
    scores = moveaxis(scores, resolve_axis("categorical", axis, scores.shape), -1)
    *others, classes = scores.shape
    if classes == 0:
        raise ShapeError(f"categorical needs at least one class, but got shape {scores.shape}.")
    scores = scores - scores.max(-1, keepdims=True)
    shape = shape_of_draw("categorical", size, scores[..., 0])
    if math.prod(shape) == math.prod(others):  # the Gumbel-max trick, which is one pass
        return (scores - log(-log(open_uniform(scores.shape)))).argmax(-1).reshape(shape)
    # Many draws search the running total. In integers it is exact, so it never falls.
    weights = exp(scores)
    tickets = floor(weights / weights.sum(-1, keepdims=True) * _TICKETS).astype("int32")
    totals = cumsum(tickets, -1)
    drawn = _below(maximum(totals[..., -1], 1), shape)
    # The axes along which one distribution serves many draws go last.
    aligned = [1] * (len(shape) - len(others)) + others
    own = [at for at, extent in enumerate(aligned) if extent != 1]
    moved = moveaxis(drawn, own, range(len(own)))
    rows = math.prod(others)
    found = searchsorted(totals.reshape(rows, classes), moved.reshape(rows, -1), "right")
    return moveaxis(found.reshape(moved.shape), range(len(own)), own)


def _log_gamma(alpha: Tensor, shape: Shape) -> Tensor:
    """The logarithm of a gamma draw, by Marsaglia and Tsang's rejection method."""
    d = where(alpha < 1, alpha + 1, alpha) - 1 / 3
    tries = (*shape, _GAMMA_TRIES)
    x = normal(size=tries)
    t = x / sqrt(9 * d)[..., None]
    log_v = 3 * log1p(maximum(t, -0.999))
    limit = 0.5 * x * x + d[..., None] * (log_v - t * (3 + t * (3 + t)))
    is_accepted = (t > -0.999) & (log(open_uniform(tries)) < limit)
    is_first = is_accepted & (arange(_GAMMA_TRIES) == is_accepted.argmax(-1, keepdims=True))
    # Below 1, a draw for alpha + 1 is shrunk by a uniform one to the power 1 / alpha.
    shrinking = where(alpha < 1, log(open_uniform(shape)) / alpha, 0)
    return where(alpha > 0, log(d) + where(is_first, log_v, 0).sum(-1) + shrinking, math.nan)


def _no_gradient(gradient: Tensor, result: Tensor) -> NoReturn:
    raise UsageError(
        "Gamma and beta draws have no gradient for their shape parameters. Pass those with "
        "detach(), and train them through the log density of the draw."
    )


def _concentration(name: str, value: TensorLike) -> Tensor:
    if isinstance(value, numbers.Real) and not 0 < float(value) < math.inf:
        raise UsageError(f"The parameters of {name} are numbers above 0, but got {value!r}.")
    return as_float(value)


@fused
def gamma(shape: TensorLike, scale: TensorLike = 1.0, size: Size = None) -> Tensor:
    """Draws from a gamma distribution, whose mean is `shape * scale`."""
    alpha, scale = _concentration("gamma", shape), _concentration("gamma", scale)
    draws = exp(_log_gamma(alpha, shape_of_draw("gamma", size, alpha, scale)))
    scaled: Tensor = with_gradient(draws, (alpha, _no_gradient)) * scale
    return scaled


@fused
def beta(a: TensorLike, b: TensorLike, size: Size = None) -> Tensor:
    """Draws from a beta distribution, whose mean is `a / (a + b)`."""
    a, b = _concentration("beta", a), _concentration("beta", b)
    shape = shape_of_draw("beta", size, a, b)
    # The share of one gamma draw in two. From logarithms, since both may underflow.
    lead = _log_gamma(a, shape) - _log_gamma(b, shape)
    decay = exp(-abs(lead))
    return with_gradient(
        where(lead < 0, decay, 1) / (1 + decay), (a, _no_gradient), (b, _no_gradient)
    )
