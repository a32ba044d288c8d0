"""The gradient of a scan: a second scan in the other direction, whose step is the step's gradient.

The forward scan stacks each step's carries and its costly values, such as products. The backward
step computes the cheap ones again. Whatever no gradient reads is pruned by the compiler.
"""

import functools
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

from gradloom.dtypes import DType
from gradloom.errors import UsageError
from gradloom.graph import build
from gradloom.graph.node import Node, topological_order
from gradloom.graph.ops import MAPS, VIEWS, Op
from gradloom.graph.scan import Carry, make_scan, varying_nodes
from gradloom.tensors.autograd.gradients import JointGradient, Unreached, history_of, pull_back
from gradloom.tensors.context import context, tracing_step
from gradloom.tensors.eager import require_addressable
from gradloom.tensors.record import record
from gradloom.tensors.tensor import Tensor

_RECOMPUTED = MAPS | VIEWS | {Op.CONCATENATE, Op.GATHER}
_LINEAR = (Op.ADD, Op.RESHAPE, Op.TRANSPOSE)


@dataclass(frozen=True, eq=False)
class TracedStep:
    starts: list[Tensor]
    carries: list[Tensor]  # what the step was given in their place
    following: list[Tensor]  # and what it made of them
    sequences: list[Tensor]
    items: list[Tensor]  # what the step was given in their place
    outputs: list[Tensor]
    length: int
    is_reversed: bool


class _ResultGradients(JointGradient):
    """The gradients of several results by number, so that one backward scan serves them all."""

    __slots__ = ("by_result", "of_operands")
    by_result: dict[int, Tensor]
    of_operands: dict[int, Node] | None

    @classmethod
    def holding(cls, by_result: dict[int, Tensor]) -> Self:
        gradients = cls._of(build.constant(0, (), DType.FLOAT32))
        gradients.by_result, gradients.of_operands = by_result, None
        return gradients

    def __add__(self, other: Any) -> Tensor:
        return self.holding(self.by_result | other.by_result)


def run_with_gradients(step: TracedStep) -> list[Tensor]:
    """The last carries and the stacked outputs, linked to all that the step read."""
    scan = _Scan(step)

    def rule(number: int, gradients: Tensor, whole: Tensor) -> Tensor:
        assert isinstance(gradients, _ResultGradients)
        if gradients.of_operands is None:
            wanted = {n for n, operand in enumerate(operands) if id(operand) in gradients.needed}
            gradients.of_operands = scan.backward(gradients.by_result, wanted)
        node = gradients.of_operands.get(number)
        if node is None:
            return Unreached._of(build.constant(0, operands[number].shape, DType.FLOAT32))
        return record(node, *((x, _refuse) for x in (whole, *gradients.by_result.values())))

    def share(number: int, gradient: Tensor, _: Tensor) -> Tensor:
        return _ResultGradients.holding({number: gradient})

    operands = [*step.starts, *step.sequences, *scan.captured]
    links = ((operand, functools.partial(rule, n)) for n, operand in enumerate(operands))
    whole = record(build.constant(0, (), DType.FLOAT32), *links)
    return [record(x, (whole, functools.partial(share, n))) for n, x in enumerate(scan.results)]


def _refuse(gradient: Tensor, result: Tensor) -> Tensor:
    raise UsageError(
        "gl.scan and the recurrent layers have no second derivative. Write the loop in Python, or "
        "detach() the first gradient."
    )


def _nodes(tensors: list[Tensor]) -> list[Node]:
    return [tensor._node for tensor in tensors]


def _zeros_like(x: Node) -> Node:
    return build.constant(0, x.shape, x.dtype)


def _reached(starts: Iterable[int], edges: Iterable[tuple[int, int]]) -> set[int]:
    """`starts`, and every vertex that a path of `edges` leads to from them."""
    following = defaultdict(list)
    for source, target in edges:
        following[source].append(target)
    found, pending = set(), list(starts)
    while pending:
        if (vertex := pending.pop()) not in found:
            found.add(vertex)
            pending += following[vertex]
    return found


class _Scan:
    def __init__(self, step: TracedStep) -> None:
        self._step = step
        self._returned = [*step.following, *step.outputs]
        sequences = dict(zip(_nodes(step.items), _nodes(step.sequences), strict=True))
        varying = varying_nodes(_nodes(self._returned), _nodes([*step.carries, *step.items]))
        saved = [x for x in varying if x.op not in _RECOMPUTED and x not in sequences]
        carries = map(Carry, _nodes(step.starts), _nodes(step.carries), _nodes(step.following))
        stacked = [*_nodes(step.outputs), *saved]
        results = make_scan([*carries], sequences, stacked, step.length, step.is_reversed)
        self.results = results[: len(self._returned)]
        # Every step's value of each of these nodes of the body.
        self._known = sequences | dict(zip(saved, results[len(self._returned) :], strict=True))

        # The tensors that differ from step to step, and those from outside that they use.
        history = history_of(self._returned)
        varying = varying_nodes(_nodes(history), varying)
        inside: dict[int, Tensor] = {}
        for tensor in history:
            if tensor._node in varying or any(id(x) in inside for x, _ in tensor._links):
                inside[id(tensor)] = tensor
        self._history = list(inside.values())
        used = [*self._returned, *(x for tensor in self._history for x, _ in tensor._links)]
        self.captured = list({id(x): x for x in used if id(x) not in inside}.values())
        self._sources = [*step.carries, *step.items, *self.captured]  # one for each operand

    def _carries_between(self, wanted: set[int], given: set[int]) -> set[int]:
        """The carries through which a `wanted` operand reaches a `given` result.

        The rules behind the others must not run: one may refuse, or multiply zero by an infinity.
        """
        carries = range(len(self._step.carries))
        # Edges from each tensor to those made from it, and from a next carry to that carry.
        edges = [(id(x), id(tensor)) for tensor in self._history for x, _ in tensor._links]
        edges += [(id(self._returned[n]), id(self._sources[n])) for n in carries]
        fed = _reached((id(self._sources[n]) for n in wanted), edges)
        felt = _reached((id(self._returned[n]) for n in given), ((b, a) for a, b in edges))
        return {
            n
            for n in carries
            if id(self._sources[n]) in fed and (n in given or id(self._sources[n]) in felt)
        }

    def backward(self, given: dict[int, Tensor], wanted: set[int]) -> dict[int, Node]:
        """The gradients of those `wanted` operands that reach a result whose gradient is `given`.

        Operands are numbered in the order of starts, sequences and captured tensors.
        """
        if context.is_scanning:
            raise UsageError(
                "A step of gl.scan cannot take a gradient through another scan, which is a scan "
                "too. Write one of the loops in Python."
            )
        step, count = self._step, len(self._step.carries)
        carried = sorted(self._carries_between(wanted, set(given)))
        outputs = sorted(n for n in given if n >= count)
        incoming = {
            n: build.leaf(self._returned[n].shape, self._returned[n]._node.dtype)
            for n in carried + outputs
        }
        sequences = {incoming[n]: given[n]._node for n in outputs} | self._known
        seeds = [(self._returned[n], Tensor._of(node)) for n, node in incoming.items()]
        asked = carried + sorted(n for n in wanted if n >= count)
        with tracing_step():
            found = pull_back(seeds, self._history, [self._sources[n] for n in asked])

        loop = _BackwardLoop(sequences, step.length)
        gradients: dict[int, Node] = {}
        for n, share in zip(asked, found, strict=True):
            if n < count:
                zeros = _zeros_like(incoming[n])
                last = given[n]._node if n in given else zeros
                earlier = zeros if share is None else share._node
                gradients[n] = loop.last(Carry(last, incoming[n], earlier))
            elif share is not None and n < count + len(step.items):
                gradients[n] = loop.stacked(share._node)
            elif share is not None:
                gradients[n] = loop.summed(build.cast(share._node, DType.FLOAT32))
        return loop.finish(gradients, is_reversed=not step.is_reversed)


class _BackwardLoop:
    """Collects what a loop must give. Until `finish`, leaves stand for its results."""

    def __init__(self, sequences: dict[Node, Node], length: int) -> None:
        self._sequences, self._length = sequences, length
        self._carries: dict[Carry, Node] = {}
        self._stacked: dict[Node, Node] = {}
        # What is known for each node of the body, so that one with many users is visited once.
        self._stacks = dict(sequences)
        self._sums: dict[Node, Node] = {}

    def last(self, carry: Carry) -> Node:
        return self._carries.setdefault(carry, build.leaf(carry.initial.shape, carry.initial.dtype))

    def stacked(self, x: Node) -> Node:
        """Every step's `x`. Views are taken of the stack, after the loop."""
        views = []
        while x not in self._stacks and x.op in (Op.RESHAPE, Op.TRANSPOSE):
            views.append(x)
            x = x.operands[0]
        if x not in self._stacks:
            self._stacks[x] = self._stacked[x] = build.leaf((self._length, *x.shape), x.dtype)
        stack = self._stacks[x]
        for view in reversed(views):
            if view.op is Op.RESHAPE:
                stack = build.reshape(stack, (self._length, *view.shape))
            else:
                stack = build.transpose(stack, [0, *(n + 1 for n in view.attribute)])
            self._stacks[view] = stack
        return stack

    def summed(self, x: Node) -> Node:
        """The sum of every step's `x`. Additions and views are applied to sums, after the loop."""
        sums = self._sums
        for node in topological_order([x], lambda node: node in sums or node.op not in _LINEAR):
            if node in sums:
                continue
            if node.op in _LINEAR:
                sums[node] = node.with_operands(sums[operand] for operand in node.operands)
            else:
                sums[node] = self._sum_of_term(node)
        return sums[x]

    def _sum_of_term(self, x: Node) -> Node:
        if x.op is Op.MATMUL and len(x.shape) == 2:
            # A weight's gradient: one deep product after the loop, not a shallow one in each step.
            a, b = map(self.stacked, x.operands)
            depth = self._length * b.shape[1]
            a = build.reshape(build.transpose(a, (1, 0, 2)), (x.shape[0], depth))
            return build.matmul(a, build.reshape(b, (depth, x.shape[1])))
        total = build.leaf(x.shape, DType.FLOAT32)
        return self.last(Carry(_zeros_like(total), total, build.apply(Op.ADD, total, x)))

    def finish(self, nodes: dict[int, Node], *, is_reversed: bool) -> dict[int, Node]:
        """`nodes`, made from the loop's results."""
        for stack in (*self._sequences.values(), *self._stacked.values()):
            require_addressable(stack.shape, stack.size)
        results = make_scan(
            [*self._carries], self._sequences, [*self._stacked], self._length, is_reversed
        )
        real = dict(zip([*self._carries.values(), *self._stacked.values()], results, strict=True))
        for node in varying_nodes(nodes.values(), real):
            if node not in real:
                real[node] = node.with_operands(real.get(x, x) for x in node.operands)
        return {number: real.get(node, node) for number, node in nodes.items()}
