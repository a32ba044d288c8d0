"""Scans as launches.

The body is planned once, and each iteration binds its kernels to other memory.

A carry is read from one block and written to another, and the two change places after each
iteration (double buffering). Items and outputs stay in their sequences: a kernel finds its row
there from a counter, which is one more carry.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from gradloom.dtypes import DType
from gradloom.graph import build
from gradloom.graph.node import FlatNode, Graph, Node
from gradloom.graph.ops import Op
from gradloom.graph.scan import Scan
from gradloom.kernel.capabilities import Capabilities
from gradloom.kernel.plan import ERROR_SLOT, Launch, Plan

_FEWEST_BINDINGS = 4


class Stacks(NamedTuple):
    """Which of a body's inputs and outputs are the current row of a sequence.

    The body's last input is the counter, which holds that row's number.
    """

    inputs: range
    outputs: range
    rows: int


def left_for_fusion(capabilities: Capabilities, rows: dict[Node, int]) -> Capabilities:
    """Fusion counts a row as one binding, but a kernel binds all of its pages and the counter."""
    if not rows:
        return capabilities
    pages = (len(capabilities.pages(x.dtype, x.size * count)) for x, count in rows.items())
    left = capabilities.bindings - 1 - sum(max(count - 1, 0) for count in pages)
    return dataclasses.replace(capabilities, bindings=max(left, _FEWEST_BINDINGS))


def _with_counter(scan: Scan) -> Graph:
    """The body with one more input and one more output, both last."""
    counter = len(scan.body.flat_nodes)
    stride = build.encode(-1 if scan.is_reversed else 1, DType.INT32)
    counting = (
        FlatNode(Op.INPUT, (), (), DType.INT32, None),
        FlatNode(Op.CONSTANT, (), (), DType.INT32, stride),
        FlatNode(Op.ADD, (counter, counter + 1), (), DType.INT32, None),
    )
    return Graph(scan.body.flat_nodes + counting, (*scan.body.outputs, counter + 2))


class Loop:
    def __init__(
        self,
        roots: Sequence[Node],
        plan_body: Callable[[Graph, Stacks], Plan],
    ) -> None:
        """`roots` are a scan that has been given its counter, and its used results."""
        node, *results = roots
        scan: Scan = node.attribute
        body = _with_counter(scan)
        self._length, self._operands = scan.length, node.operands
        stacks = Stacks(
            range(scan.carries, scan.carries + scan.items),
            range(scan.carries, len(scan.body.outputs)),
            scan.length,
        )
        # (input, output) of each carry.
        self._carries = [(n, n) for n in range(scan.carries)]
        self._carries.append((len(node.operands) - 1, len(body.outputs) - 1))

        # Where each output ends up. A carry that only the loop itself needs has no result.
        given = {result.attribute: result for result in results}
        outputs = [body.flat_nodes[at] for at in body.outputs]
        self._results = [given.get(n) or _spare(flat_node) for n, flat_node in enumerate(outputs)]
        self._double_buffers = {
            n: (_spare(outputs[n]), _spare(outputs[n])) for _, n in self._carries
        }

        self.plan = plan_body(body, stacks)
        self._temporaries = [
            build.leaf((-(-size // 4),), DType.FLOAT32) for size in self.plan.temporaries
        ]

    @property
    def scratch(self) -> list[Node]:
        """Placeholder nodes for the memory that the loop needs while it runs."""
        unused = (x for x in self._results if x.op is not Op.SCAN_RESULT)
        return [*unused, *itertools.chain(*self._double_buffers.values()), *self._temporaries]

    def launches(self, slots: dict[Node, list[int]], kernels: Sequence[int]) -> Iterator[Launch]:
        """The launches of all iterations, given the outer plan's number for each body kernel."""
        # Between the first and the last, iterations differ only in which buffer they read.
        by_parity = [self._iteration(number, slots, kernels) for number in (2, 1)]
        for number in range(self._length):
            is_between = 0 < number < self._length - 1
            yield from (
                by_parity[number % 2] if is_between else self._iteration(number, slots, kernels)
            )

    def _iteration(
        self, number: int, slots: dict[Node, list[int]], kernels: Sequence[int]
    ) -> list[Launch]:
        inputs, outputs = list(self._operands), list(self._results)
        for taken, made in self._carries:
            if number > 0:
                inputs[taken] = self._double_buffers[made][(number - 1) % 2]
            if number < self._length - 1:
                outputs[made] = self._double_buffers[made][number % 2]
        tensors = (x for x in (*inputs, *outputs, *self._temporaries) if x.size)
        outer = [ERROR_SLOT, *(slot for tensor in tensors for slot in slots[tensor])]
        return [
            launch._replace(
                kernel=kernels[launch.kernel], slots=tuple(outer[slot] for slot in launch.slots)
            )
            for launch in self.plan.launches
        ]


def _spare(flat_node: FlatNode) -> Node:
    return build.leaf(flat_node.shape, flat_node.dtype)
