"""Automatic mixed precision: casts the operands of products to 16 bits, and types the activations.

Kernels always compute and sum in float32, so a type only says how a value is stored. What a value
is decides its type, and its shape never does:

- The operands of products, convolutions and attention are cast, and their results are 16-bit.
  Without matrix units, weights and arguments are read as they are: a cast would only cost time.
- A multiple of a 16-bit value has only that many good digits, so it is 16-bit too. So is any other
  function of 16-bit values, constants, layers' biases and statistics of 16-bit values.
- A sum with any other float32 tensor, such as a residual stream or an attention mask, is float32.
- So is a gradient that gathers terms which cancel in a bias's gradient: see `_cancelling_streams`.
- Reductions, state and what the function returns are float32.

float16 ends at 65,504 and loses digits below 6e-5, and fusion may store any value. So of the values
above, it takes only those that are known to be about as large as the operands of products: see
`_within_float16`.

A program can also ask for 16-bit tensors itself. Their products need no cast at any precision.
"""

import enum
import functools
import math
from collections.abc import Sequence

from gradloom.compiler.comparisons import SELECTIONS
from gradloom.compiler.queries import matrix_positions
from gradloom.compiler.rewriting import (
    Rule,
    Target,
    eliminate_common_subexpressions,
    rewrite_chosen,
)
from gradloom.dtypes import FLOATS, HALVES, LARGEST_HALF, OPERAND_TYPES, DType
from gradloom.graph import build
from gradloom.graph.node import Node, behind_views, topological_order
from gradloom.graph.ops import ATTENTIONS, MAPS, POOLINGS, PRODUCTS, REDUCTIONS, VIEWS, Op

_ADDITIONS = (Op.ADD, Op.SUBTRACT)
_SCALINGS = (Op.MULTIPLY, Op.DIVIDE)
_LINEAR = {*_ADDITIONS, Op.NEGATE} | VIEWS - {Op.CENTRED}
# Each element of their result is an element of an operand, or a sum of a few gradients.
_MOVES = {Op.CONCATENATE} | POOLINGS - {Op.SUM_POOL}
_RANGE_KEEPING = _MOVES | {Op.ADD, Op.SUBTRACT, Op.NEGATE, Op.ABS, Op.MAXIMUM, Op.MINIMUM, Op.WHERE}
_BOUNDED = {Op.TANH, Op.ERF, Op.SIN, Op.COS}
_SMALLEST_NORMAL = 2.0**-14  # of float16


class _Role(enum.Enum):
    """What a float is to mixed precision."""

    ACTIVATION = enum.auto()  # it is made from products, and kept in 16 bits
    WEAK = enum.auto()  # it takes the type of whatever it meets, as a Python number does
    STATISTIC = enum.auto()  # a float32 reduction of activations, which is weak once broadcast
    FULL = enum.auto()  # it needs float32, and so do sums with it
    HUGE = enum.auto()  # a constant beyond the 16-bit range, so even its multiples need float32

    __hash__ = object.__hash__  # an enum's own hash is a function in Python


def _fills_in_a_value(node: Node) -> bool:
    """Whether it pads with anything but zeros, which 16 bits might not hold."""
    return node.op is Op.PAD and any(node.attribute[1])


def _role_of_constant(data: bytes, half: DType) -> _Role:
    is_huge = LARGEST_HALF[half] < abs(build.decode(data, DType.FLOAT32)) < math.inf
    return _Role.HUGE if is_huge else _Role.WEAK


def _role_of_map(node: Node, roles: set[_Role]) -> _Role:
    if _Role.HUGE in roles:
        return _Role.FULL if _Role.ACTIVATION in roles else _Role.HUGE
    if _Role.STATISTIC in roles:
        return _Role.FULL if _Role.FULL in roles else _Role.STATISTIC
    if _Role.ACTIVATION in roles and (node.op in _SCALINGS or _Role.FULL not in roles):
        return _Role.ACTIVATION
    # What is made from booleans or integers, as masks are, is a float32 tensor in its own right.
    is_weak = roles == {_Role.WEAK} and all(x.dtype in FLOATS for x in node.operands)
    return _Role.WEAK if is_weak else _Role.FULL


def _role_of(node: Node, known: dict[Node, _Role], half: DType) -> _Role:
    roles = {known[x] for x in node.operands if x in known}
    if node.dtype in HALVES:
        return _Role.FULL  # the program has chosen this type, and it stays
    if node.op in MAPS or node.op in _MOVES:
        return _role_of_map(node, roles)
    if node.op is Op.UNSCALED:
        return _Role.FULL
    if matrix_positions(node):
        return _Role.ACTIVATION
    if node.op is Op.CONSTANT:
        return _role_of_constant(node.attribute, half)
    if node.op is Op.BIAS or (node.op is Op.BROADCAST and roles == {_Role.STATISTIC}):
        return _Role.WEAK
    if _fills_in_a_value(node):
        return _Role.FULL
    if node.op in VIEWS:
        return roles.pop()
    if node.op in REDUCTIONS or node.op is Op.SUM_POOL:
        return _Role.FULL if roles & {_Role.FULL, _Role.HUGE} else _Role.STATISTIC
    return _Role.FULL


def _within_float16(order: Sequence[Node], activations: set[Node]) -> set[Node]:
    """Those of the activations that float16's range suits.

    Operands of products have to fit anyway. So do the results that lead to another product, and
    their sums and selections. Squares, exponentials and quotients need not fit. Nor does a last
    product, such as a weight's gradient, which sums over the batch and has the loss scale in it.
    """
    operands = {behind_views(x.operands[at]) for x in order for at in matrix_positions(x)}
    operands |= {behind_views(x.operands[0]) for x in order if x.op is Op.MAX_POOL}
    lead_to_products = set(topological_order(operands, lambda x: x.op is Op.UNSCALED))
    fitting: set[Node] = set()
    for node in order:
        keeps_range = all(x in fitting for x in node.operands if x.dtype in FLOATS)
        if node.op is Op.CONSTANT and node.dtype in FLOATS:
            size = abs(build.decode(node.attribute, node.dtype))
            fits = size in (0, math.inf) or _SMALLEST_NORMAL <= size <= LARGEST_HALF[DType.FLOAT16]
        elif node.op in VIEWS:
            # A bias without axes is a number that varies between calls, so it may have any size.
            fits = keeps_range or (node.op is Op.BIAS and bool(node.shape))
        elif node in activations and node in lead_to_products:
            fits = node in operands or node.op in PRODUCTS | _BOUNDED
            fits |= keeps_range and node.op in _RANGE_KEEPING
        else:
            fits = False
        if fits:
            fitting.add(node)
    return activations & fitting


def _linear_operands(node: Node) -> Sequence[Node]:
    """The operands that it only adds up, moves, or scales by something that is broadcast."""
    if node.op in _LINEAR:
        return node.operands
    if node.op in _SCALINGS and node.operands[1].op in (Op.BROADCAST, Op.CONSTANT):
        return node.operands[:1]
    return ()


def _cancelling_streams(order: Sequence[Node]) -> set[Node]:
    """The additions on the way from a centred value to a sum, and their centred terms.

    The gradient of a BatchNorm's input sums to zero in each channel. If that input is a residual
    stream, the gradient of each bias before it is a small remainder of large terms. In 16 bits,
    each block would add a rounding of those large terms to it.
    """
    reached: set[Node] = set()
    for node in order:
        if node.op is Op.CENTRED or (reached and not reached.isdisjoint(_linear_operands(node))):
            reached.add(node)
    summed = {x.operands[0] for x in order if x.op is Op.SUM}
    additions: set[Node] = set()
    for node in (x for x in reversed(order) if x in reached and x in summed):
        summed.update(_linear_operands(node))
        if node.op in _ADDITIONS:
            additions.add(node)
    terms = (x for node in additions for x in node.operands if x in reached)
    return additions | set(map(behind_views, terms))


def _with_cast_operands(node: Node, half: DType, *, casts_inputs: bool = True) -> Node:
    positions = matrix_positions(node)
    if not casts_inputs and node.op not in ATTENTIONS:
        positions = [at for at in positions if behind_views(node.operands[at]).op is not Op.INPUT]
    return node.with_operands(
        build.cast_behind_views(x, half) if at in positions else x
        for at, x in enumerate(node.operands)
    )


def _type_before_widening(x: Node) -> DType:
    while x.op in VIEWS and not _fills_in_a_value(x):
        x = x.operands[0]
    return x.operands[0].dtype if x.op is Op.CAST and x.dtype is DType.FLOAT32 else x.dtype


def _multiply_halves_directly(returned: Sequence[Node]) -> list[Node]:
    """Skip the widening of a product's operands, if they all come from one 16-bit type.

    That is exact, except in attention, which then rounds its weights too. So an attention and its
    gradients skip it only if the program rounds the attention's result anyway.
    """
    order = topological_order(returned)
    rounded = (behind_views(x.operands[0]) for x in order if x.op is Op.CAST and x.dtype in HALVES)
    may_round = {x.operands for x in rounded if x.op is Op.ATTENTION}
    rules: dict[Node, Rule] = {}
    for node in (x for x in order if x.op in PRODUCTS):
        types = {_type_before_widening(node.operands[at]) for at in matrix_positions(node)}
        is_allowed = node.op not in ATTENTIONS or node.operands[:5] in may_round
        if is_allowed and len(types) == 1 and types <= HALVES:
            rules[node] = functools.partial(_with_cast_operands, half=types.pop())
    return rewrite_chosen(returned, rules)


def _passed_to_caller(returned: Sequence[Node]) -> set[Node]:
    """The returned nodes, and those whose elements views and concatenations pass on to them."""
    return set(topological_order(returned, lambda x: x.op not in VIEWS | {Op.CONCATENATE}))


def _selects_from_float32(node: Node) -> bool:
    """Such a selection keeps every digit, or `maximum(x, y) == x` would never hold."""
    sources = (x for x in node.operands if x.op is not Op.CONSTANT)
    return node.op in SELECTIONS and any(x.dtype is DType.FLOAT32 for x in sources)


def _in_mixed_precision(returned: Sequence[Node], half: DType, *, has_units: bool) -> list[Node]:
    order = topological_order(returned)
    roles: dict[Node, _Role] = {}
    for node in (x for x in order if x.dtype in FLOATS):
        roles[node] = _role_of(node, roles, half)
    # The caller gets all the digits of a returned value, though what is made from it may be 16-bit.
    halved = {x for x in roles if roles[x] is _Role.ACTIVATION} - _passed_to_caller(returned)
    if half is DType.FLOAT16:
        halved = _within_float16(order, halved)
    halved -= _cancelling_streams(order)

    new: dict[Node, Node] = {}
    for node in order:
        if not node.operands:
            new[node] = node
            continue
        own = node.with_operands(map(new.__getitem__, node.operands))
        is_half = node in halved and not _selects_from_float32(own)
        if node.op in (Op.BIAS, Op.UNSCALED, Op.CENTRED):
            (own,) = own.operands
        elif node.op in VIEWS and not _fills_in_a_value(node):
            own = _view_of(own)
        elif node.op in MAPS or node.op in POOLINGS:
            own = own.with_dtype(half) if is_half else own
        elif matrix_positions(node):
            own = _with_cast_operands(own, half, casts_inputs=has_units)
            own = own.with_dtype(half if is_half else node.dtype)
        elif node.op is Op.CONCATENATE and is_half:
            own = own.with_operands(build.cast(x, half) for x in own.operands).with_dtype(half)
        elif node.op not in REDUCTIONS:
            # Anything else, such as a scan, gets operands of the types that it was traced with.
            pairs = zip(own.operands, node.operands, strict=True)
            own = own.with_operands(build.cast(x, old.dtype) for x, old in pairs)
        new[node] = own
    return [build.cast(new[node], node.dtype) for node in returned]


def _view_of(view: Node) -> Node:
    """A view has the type of its operand, and so has the zero that a padding fills in."""
    dtype = view.operands[0].dtype
    if view.op is not Op.PAD:
        return view.with_dtype(dtype)
    return Node(
        Op.PAD, view.operands, view.shape, dtype, (view.attribute[0], build.encode(0, dtype))
    )


def insert_casts(results: Sequence[Node], target: Target) -> list[Node]:
    """The graph's `results` are what the function returns, and the new values of its state."""
    half = OPERAND_TYPES[target.precision]
    if half is DType.FLOAT32:
        returned = _multiply_halves_directly(results)
    else:
        has_units = any(shape.operands is half for shape in target.capabilities.matrices)
        returned = _in_mixed_precision(results, half, has_units=has_units)
    return eliminate_common_subexpressions(returned)
