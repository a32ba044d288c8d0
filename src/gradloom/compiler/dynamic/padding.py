"""Rewrites a template as one graph of fixed shapes, which serves every size up to the bounds.

Maps and most views need nothing but larger shapes. The rules here are for the operations through
which padding could reach a real element, and for those that depend on an element's position.

The graph takes the trace's inputs and then `Positions.tables`. An input or an output that varies is
as large as its bound, and starts with the tensor's elements in row-major order. So callers store
tensors as they always do, with spare room after them.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from gradloom.compiler.dynamic.factors import (
    CannotPad,
    Factors,
    Variable,
    is_prefix,
    is_varying,
    joined,
)
from gradloom.compiler.dynamic.positions import Positions, along, compute, fitted, select
from gradloom.compiler.dynamic.template import Number, Template
from gradloom.dtypes import INT32_MAX, DType, Scalar
from gradloom.graph import build
from gradloom.graph.attention import is_filled_with
from gradloom.graph.attributes import IndexCheck, IndexKind
from gradloom.graph.node import Graph, Node, capture
from gradloom.graph.ops import (
    ATTENTIONS,
    CONVOLUTIONS,
    MAPS,
    ORDER_KEEPING_VIEWS,
    POOLINGS,
    REDUCTIONS,
    Op,
)
from gradloom.graph.scan import Carry, make_scan

_INDIFFERENT = MAPS | ORDER_KEEPING_VIEWS | {Op.TRANSPOSE, Op.MATMUL}
_WINDOWS = CONVOLUTIONS | POOLINGS
_SCATTERING_WINDOWS = {
    *(Op.CONVOLUTION_INPUT_GRADIENT, Op.CONVOLUTION_WEIGHT_GRADIENT),
    *(Op.MAX_POOL_GRADIENT, Op.SUM_POOL_GRADIENT),
}


def may_be_padded(graph: Graph) -> bool:
    """A quick test. A KV cache is filled in chunks of a few fixed lengths, and has no rules."""
    return all(node.op not in (Op.WRITE_ROWS, Op.CACHED_ATTENTION) for node in graph.flat_nodes)


def _needing_zeros(template: Template, place: int) -> Iterable[int]:
    """The operands whose padding is multiplied and added into real elements of the result."""
    op, operands = template.nodes[place].op, template.nodes[place].operands
    if op is Op.MATMUL:
        return operands if is_varying(template.axes[operands[0]][-1]) else ()
    if op in ATTENTIONS:
        has_padded_positions = any(is_varying(template.axes[at][2]) for at in operands[:2])
        return (*operands[:3], *operands[5:6]) if has_padded_positions else ()
    if op is Op.CONVOLUTION_WEIGHT_GRADIENT:
        return operands
    if op in _WINDOWS and op is not Op.MAX_POOL:
        has_padded_pictures = any(map(is_varying, template.axes[operands[0]][1:]))
        return operands[:1] if has_padded_pictures else ()
    return ()


class _Padder:
    def __init__(self, template: Template, bounds: Mapping[Variable, int]) -> None:
        self._template, self._nodes, self._axes = template, template.nodes, template.axes
        self.positions = Positions(template, bounds)
        self.new: dict[int, Node] = {}
        self._scan_results: dict[int, list[Node]] = {}
        self._is_real_step: Node | None = None  # within a scan whose length varies
        self._firsts = self._find_common_subexpressions()
        # A tensor is zeroed where it is made, and for all its users. The mask then joins the
        # kernel that makes it, and only one version of it is stored.
        self._zeroed: set[int] = set()
        self._has_zeros: set[int] = set()  # those, and the nodes that get zeros from them
        for place in range(len(self._nodes)):
            for operand in _needing_zeros(template, place):
                self._require_zeros(operand)

    def _require_zeros(self, place: int) -> None:
        if (place := self._shown_by(place)) in self._has_zeros:
            return
        self._has_zeros.add(place)
        if (operands := self._zeroed_before_attention(place)) is None:
            self._zeroed.add(place)
        for operand in operands or ():
            self._require_zeros(operand)

    def _zeroed_before_attention(self, place: int, depth: int = 6) -> list[int] | None:
        """If the node is only attention's results joined, the operands whose zeros give it zeros.

        FlashAttention has no epilogue, so a mask after it would be a kernel of its own.
        """
        node = self._nodes[place := self._shown_by(place)]
        if node.op in ATTENTIONS:
            averages_values = node.op is Op.ATTENTION and is_varying(self._axes[place][2])
            return None if averages_values else [*node.operands[:3], *node.operands[5:6]]
        # The gradient of cutting one product into query, key and value is a sum of paddings.
        adds_zeros = node.op is Op.PAD and not any(node.attribute[1]) and not self._cut_axes(place)
        if not depth or not (adds_zeros or node.op is Op.ADD):
            return None
        parts = [self._zeroed_before_attention(at, depth - 1) for at in node.operands]
        return None if None in parts else [at for part in parts for at in part or ()]

    def _find_common_subexpressions(self) -> list[int]:
        """For each node, the first that equals it. Zeroing only one would keep the two apart."""
        firsts: list[int] = []
        seen: dict[object, int] = {}
        for place, node in enumerate(self._nodes):
            operands = tuple(firsts[at] for at in node.operands)
            numbers = tuple(self._template.numbers.get(place, ()))
            key = node.op, operands, self._axes[place], node.dtype, node.attribute, numbers
            is_unique = node.op is Op.INPUT or place >= len(self._template.graph.flat_nodes)
            firsts.append(place if is_unique else seen.setdefault(key, place))
        return firsts

    def _shown_by(self, place: int) -> int:
        """The node behind the views whose padding is all padding of their operands."""
        while True:
            place = self._firsts[place]
            node = self._nodes[place]
            is_whole = node.op in ORDER_KEEPING_VIEWS or node.op is Op.TRANSPOSE
            if not (is_whole or (node.op is Op.SLICE and not self._cut_axes(place))):
                return place
            place = node.operands[0]

    def _cut_axes(self, place: int) -> list[int]:
        """The axes along which a slice or a padding depends on something that varies."""
        node = self._nodes[place]
        old, new = self._axes[node.operands[0]], self._axes[place]
        starts = self._template.numbers.get(place) or [0] * len(new)
        steps = [step for _, step in node.attribute] if node.op is Op.SLICE else [1] * len(new)
        return [
            axis
            for axis, (start, step) in enumerate(zip(starts, steps, strict=True))
            if (isinstance(start, Number) or is_varying(old[axis]) or is_varying(new[axis]))
            and (old[axis], start, step) != (new[axis], 0, 1)
        ]

    def define(self, place: int, node: Node) -> None:
        if node.size > INT32_MAX:
            raise CannotPad("a padded tensor would be too large")
        self.new[place] = self._masked(node, place, 0) if place in self._zeroed else node

    def rewrite(self, places: Iterable[int]) -> None:
        """Every node at `places`, except the inputs, which are defined already."""
        for place in places:
            if self._firsts[place] != place:
                self.new[place] = self.new[self._firsts[place]]
            elif self._nodes[place].op is Op.SCAN:
                self._scan(place)
            elif self._nodes[place].op is not Op.INPUT:
                self.define(place, self._rewritten(place))

    def _masked(self, x: Node, place: int, fill: Scalar, only: Sequence[int] | None = None) -> Node:
        """`x` stands for the node at `place`. By default, all its axes are masked."""
        axes = self._axes[place]
        chosen = range(len(axes)) if only is None else only
        return self.positions.masked(x, {axis: axes[axis] for axis in chosen}, fill)

    def _rewritten(self, place: int) -> Node:
        op, sources, _, dtype, attribute = self._nodes[place]
        if op is Op.SCAN_RESULT:
            return self._scan_results[sources[0]][int(attribute)]
        operands = tuple(self.new[at] for at in sources)
        node = Node(op, operands, self.positions.shape(self._axes[place]), dtype, attribute)
        if op is Op.CHECK_INDEX:
            return self._check_index(node, place)
        differing = self._template.numbers
        is_affected = place in differing or any(at in differing for at in sources)
        if self._is_real_step is not None and op in (Op.GATHER, Op.SCATTER_ADD):
            is_affected = True  # in a step that is padding, its indices may be anything
        if op in _INDIFFERENT or not is_affected:
            return node
        if op in REDUCTIONS:
            if op is Op.SUM and self._shown_by(sources[0]) in self._has_zeros:
                return node
            identity = build.identity_of(op, dtype)
            return node.with_operands([self._masked(operands[0], sources[0], identity, [1])])
        if op in ATTENTIONS:
            return self._attention(node, place)
        if op in _WINDOWS:
            return self._window(node, place)
        match op:
            case Op.CONSTANT:
                return self._constant(node, *differing[place])
            case Op.IOTA:
                positions = self.positions.positions(joined(self._axes[place]))
                return build.reshape(positions, node.shape)
            case Op.RANDOM:  # a draw depends on its position, so padding changes no draw
                return self.positions.drawn(node, self._axes[place])
            case Op.BROADCAST:
                pairs = zip(self._axes[sources[0]], self._axes[place], strict=True)
                if all(old in ((), new) for old, new in pairs):
                    return node
            case Op.SLICE:
                return self._slice(node, place)
            case Op.PAD:
                return self._pad(node, place)
            case Op.CONCATENATE:
                return self._concatenate(node, place)
            case Op.GATHER:
                places = self.positions.places(self._axes[sources[0]][0], operands[1])
                return node.with_operands([operands[0], places])
            case Op.SCATTER_ADD:
                indices = self._masked(operands[1], sources[1], -1)
                places = self.positions.places(self._axes[place][1], indices)
                places = select(compute(Op.LESS, indices, 0), indices, places)
                return node.with_operands([operands[0], places])
            case Op.ARGSORT if is_prefix(self._axes[sources[0]][1]):
                return self._argsort(node, place)
        raise CannotPad(f"{op.name.lower()} has no rule")

    def _constant(self, node: Node, number: Number | bytes) -> Node:
        if not isinstance(number, Number):
            return node
        value = self.positions.value(number)
        assert isinstance(value, Node)
        # Like a constant, a bias takes the type of whatever it meets in mixed precision.
        value = build.bias(value) if node.dtype is DType.FLOAT32 else build.cast(value, node.dtype)
        return build.broadcast(value, node.shape)

    def _check_index(self, node: Node, place: int) -> Node:
        indices = self._masked(node.operands[0], place, 0)
        if self._is_real_step is not None:
            indices = select(build.broadcast(self._is_real_step, node.shape), indices, 0)
        (limit,) = self._template.numbers.get(place) or [node.attribute.limit]
        if not isinstance(limit, Number):
            return node.with_operands([indices])
        if node.attribute.kind is not IndexKind.POSITION:
            raise CannotPad("the number of classes or tokens varies")
        extent = self.positions.value(limit)
        counted = select(compute(Op.LESS, indices, 0), compute(Op.ADD, indices, extent), indices)
        fits = compute(Op.AND, compute(Op.LESS, -1, counted), compute(Op.LESS, counted, extent))
        wrong = select(compute(Op.NOT, fits), indices, 0)
        zeros = build.check_index(wrong, IndexCheck(IndexKind.VARYING_POSITION, 1))
        return compute(Op.ADD, select(fits, counted, 0), zeros)

    def _starts(self, place: int, fixed: Iterable[int]) -> list[Any]:
        return [*map(self.positions.value, self._template.numbers.get(place) or fixed)]

    def _slice(self, node: Node, place: int) -> Node:
        (x,), cut = node.operands, self._cut_axes(place)
        old, new = self._axes[self._nodes[place].operands[0]], self._axes[place]
        ranges = [
            range(x.shape[axis]) if axis in cut else range(start, start + extent * step, step)
            for axis, (extent, (start, step)) in enumerate(
                zip(node.shape, node.attribute, strict=True)
            )
        ]
        x, starts = (
            build.strided_slice(x, ranges),
            self._starts(place, (s for s, _ in node.attribute)),
        )
        for axis in cut:
            step = node.attribute[axis][1]
            x = self.positions.moved(x, axis, old[axis], new[axis], starts[axis], step)
        return x

    def _inserted(
        self, x: Node, axis: int, old: Factors, new: Factors, start: Node | int, into: Node | Scalar
    ) -> Node:
        """`into`, whose axis is `new`, with `x` from the position `start` on."""
        back = -start if isinstance(start, int) else compute(Op.NEGATE, start)
        x = self.positions.moved(x, axis, old, new, back)
        within = compute(Op.SUBTRACT, self.positions.positions(new), start)
        is_before_end = compute(Op.LESS, within, self.positions.extent(old))
        is_inside = compute(Op.AND, compute(Op.LESS, -1, within), is_before_end)
        return select(along(is_inside, axis, x.shape), x, into)

    def _pad(self, node: Node, place: int) -> Node:
        (x,), cut = node.operands, self._cut_axes(place)
        old, new = self._axes[self._nodes[place].operands[0]], self._axes[place]
        befores, fill = node.attribute[0], build.decode(node.attribute[1], node.dtype)
        widths = [
            (0, 0) if axis in cut else (before, node.shape[axis] - x.shape[axis] - before)
            for axis, before in enumerate(befores)
        ]
        x, starts = build.pad(x, widths, fill), self._starts(place, befores)
        for axis in cut:
            x = self._inserted(x, axis, old[axis], new[axis], starts[axis], fill)
        return x

    def _concatenate(self, node: Node, place: int) -> Node:
        axis = node.attribute
        olds = [self._axes[at][axis] for at in self._nodes[place].operands]
        if not any(map(is_varying, olds)):
            return node
        result = build.constant(0, node.shape, node.dtype)
        start: Node | int = 0
        for part, old in zip(node.operands, olds, strict=True):
            result = self._inserted(part, axis, old, self._axes[place][axis], start, result)
            extent = self.positions.extent(old)
            are_fixed = isinstance(start, int) and isinstance(extent, int)
            start = start + extent if are_fixed else compute(Op.ADD, start, extent)  # type: ignore[operator]
        return result

    def _argsort(self, node: Node, place: int) -> Node:
        """The sort is stable, so padding that has the last value stays behind the real elements."""
        (rows,), (source,) = node.operands, self._nodes[place].operands
        last = build.identity_of(Op.MAX if node.attribute else Op.MIN, rows.dtype)
        rows = self._masked(rows, source, math.nan if last == math.inf else last, [1])
        count = min(node.shape[1], rows.shape[1])
        order = build.argsort(rows, count, is_descending=node.attribute)
        # A later reshape may have put padding between the positions that are kept.
        return self.positions.moved(order, 1, (count,), self._axes[place][1], 0)

    def _attention(self, node: Node, place: int) -> Node:
        """Queries, keys, values and the gradient are zeroed, so only the bias is left to mask."""
        query, key, value = (self._axes[at] for at in self._nodes[place].operands[:3])
        queries, keys = query[2], key[2]
        if is_varying(query[3]) or is_varying(value[3]):
            raise CannotPad("attention's heads vary in size")
        if node.attribute.is_causal and not (is_prefix(queries) and is_prefix(keys)):
            raise CannotPad("causal attention has padding between its positions")
        operands, bias = list(node.operands), node.operands[3]
        # A real query sees no key after its own position, and so none that is padding.
        hidden = {} if node.attribute.is_causal and queries == keys else {3: keys}
        if is_filled_with(bias, 0):
            if not any(map(is_varying, hidden.values())):
                return node
            small = build.constant(0, (1, 1, 1, bias.shape[3]), bias.dtype)
        else:
            small = bias.operands[0] if bias.op is Op.BROADCAST else bias
            small = build.broadcast(small, (*small.shape[:3], bias.shape[3]))
            axes = enumerate([*query[:3], keys])
            own = {axis: factors for axis, factors in axes if small.shape[axis] > 1}
            small = self.positions.masked(small, own, 0)
        operands[3] = build.broadcast(self.positions.masked(small, hidden, -math.inf), bias.shape)
        return node.with_operands(operands)

    def _window(self, node: Node, place: int) -> Node:
        """Zeros after a picture's edge are what a convolution's own padding would hold."""
        op, window, sources = node.op, node.attribute, self._nodes[place].operands
        all_axes = [self._axes[at] for at in (place, *sources)]
        weights = all_axes[0 if op is Op.CONVOLUTION_WEIGHT_GRADIENT else -1]
        if (
            any(is_varying(axes[-1]) for axes in all_axes)
            or (op in CONVOLUTIONS and any(map(is_varying, weights)))
            or not all(is_prefix(axis) for axes in all_axes for axis in axes[1:])
        ):
            raise CannotPad("a convolution or a pooling varies in more than its pictures")
        operands, picture = list(node.operands), range(1, len(node.shape) - 1)
        if op in (Op.MAX_POOL, Op.MAX_POOL_GRADIENT):
            operands[-1] = self._masked(operands[-1], sources[-1], -math.inf, picture)
        # The bounds of the two sides are chosen apart, so they need not suit the window.
        if op not in _SCATTERING_WINDOWS:
            shape = (node.shape[0], *window.output_extent(operands[0].shape[1:-1]), node.shape[-1])
            return fitted(Node(op, tuple(operands), shape, node.dtype, window), node.shape)
        images = operands[1].shape if op is Op.CONVOLUTION_WEIGHT_GRADIENT else node.shape
        gradient = operands[0]
        shape = (gradient.shape[0], *window.output_extent(images[1:-1]), gradient.shape[-1])
        return node.with_operands([fitted(gradient, shape), *operands[1:]])

    def _scan(self, place: int) -> None:
        """A step that is padding leaves the carries as they are."""
        body, (steps,) = self._nodes[place].attribute, self._axes[place]
        operands = [self.new[at] for at in self._nodes[place].operands]
        stand_ins = [
            build.leaf(self.positions.shape(self._axes[at]), self._nodes[at].dtype)
            for at in body.inputs[: body.carries + body.items]
        ]
        for at, node in zip(body.inputs, [*stand_ins, *operands[len(stand_ins) :]], strict=True):
            self.define(at, node)
        sequences = dict(zip(stand_ins[body.carries :], operands[body.carries :], strict=False))
        outer, is_real = self._is_real_step, build.leaf((), DType.BOOL)
        if is_varying(steps):
            sequences[is_real] = self.positions.is_real(steps)
            self._is_real_step = is_real if outer is None else compute(Op.AND, outer, is_real)
        self.rewrite(body.places)
        self._is_real_step = outer
        outputs = [self.new[at] for at in body.outputs]
        carries = []
        for initial, current, following in zip(
            operands, stand_ins, outputs[: body.carries], strict=False
        ):
            if is_varying(steps):
                following = select(build.broadcast(is_real, current.shape), following, current)
            carries.append(Carry(initial, current, following))
        self._scan_results[place] = make_scan(
            carries,
            sequences,
            outputs[body.carries :],
            self.positions.bound(steps),
            body.is_reversed,
        )


def padded_graph(template: Template, bounds: Mapping[Variable, int]) -> Graph:
    """It raises CannotPad."""
    graph, axes, padder = template.graph, template.axes, _Padder(template, bounds)
    positions, inputs = padder.positions, []
    for place, node in enumerate(graph.flat_nodes):
        if node.op is Op.INPUT:
            inputs.append(leaf := build.leaf(positions.shape(axes[place]), node.dtype))
            spread = positions.spread(leaf, axes[place])
            # Stored, so that products and attention need not gather each element as they load it.
            padder.define(place, leaf if spread is leaf else build.copy_of(spread))
    padder.rewrite(range(len(graph.flat_nodes)))
    if any(template.varies(place) for _, place in graph.updates):
        raise CannotPad("state varies in shape")
    outputs = [positions.packed(padder.new[place], axes[place]) for place in graph.outputs]
    updates = [(inputs[number], padder.new[place]) for number, place in graph.updates]
    # Naming the inputs first keeps all of them, and in their order.
    named = [*inputs, *positions.tables]
    padded, _ = capture([*named, *outputs], updates)
    return padded._replace(outputs=padded.outputs[len(named) :])
