"""Lowering: turns a fused group into a routine, by posing it as a problem for a schedule.

The group's *leader*, such as a product or a reduction, decides the kind of problem. Nodes that are
inlined before it become the problem's load functions (its prologue), and the roots after it become
its store function (its epilogue).
"""

import functools
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from gradloom.compiler.fusion.kinds import Kind, kind_of, leader_of
from gradloom.compiler.lowering.attention import lower_attention
from gradloom.compiler.lowering.convolution import lower_direct_convolution
from gradloom.compiler.lowering.evaluate import Evaluator, reduction_of
from gradloom.compiler.lowering.kv_cache import cached_attention, row_writing
from gradloom.compiler.lowering.layouts import GuardedState, RowOfMemory, Slice, SliceOfMemory
from gradloom.compiler.lowering.matvec import matvec
from gradloom.compiler.lowering.operands import as_operand
from gradloom.compiler.lowering.paging import ERROR_MEMORY, Memory, in_pieces
from gradloom.compiler.lowering.row_program import RowProgram, as_stored, given
from gradloom.compiler.lowering.segments import segment_ending, segment_scanning
from gradloom.compiler.lowering.sorting import run_merging, run_sorting
from gradloom.compiler.lowering.statistics import fused_statistics, lower_block_statistics
from gradloom.compiler.lowering.winograd import lower_winograd
from gradloom.compiler.queries import (
    bindings_needed,
    is_on_matrix_units,
    matmul_shape,
    matrix_family_of,
)
from gradloom.dtypes import DType, Shape
from gradloom.graph.node import Graph, Node, behind_reshapes
from gradloom.graph.ops import BLOCK_STATISTICS, MAPS, ORDER_KEEPING_VIEWS, Op
from gradloom.kernel.builder import Builder
from gradloom.kernel.capabilities import MOST_UNIFORMS, Capabilities
from gradloom.kernel.index import ZERO, Coordinates, Index, flatten, reshape, unflatten
from gradloom.kernel.language import Buffer, Routine
from gradloom.kernel.values import Value
from gradloom.schedules import family_for
from gradloom.schedules.problems import Columns, Map, Matmul, Scatter
from gradloom.schedules.statistics import Statistics
from gradloom.schedules.transforms import transformed

COUNTER_MEMORY = "counter"  # the name of a scan's counter: the row that its loop has reached
_NAMED_MAPS = 3


class Stored(NamedTuple):
    """How a tensor lies in memory."""

    dtype: DType
    # Usually 1. In a scan's body the tensor may be one row of a sequence, which has so many rows.
    sequence_length: int
    padded_rows: Slice | None  # where its rows are, if there is padding between them


class RootLocation(NamedTuple):
    """Where a root is stored."""

    tensor: int
    slice: Slice | None = None  # the root's place, if it is only part of that tensor
    is_state: bool = False  # it keeps its old value if the error word reports a bad index


class KernelSpec(NamedTuple):
    """A fused group, cut out of the whole graph. Equal layers have equal specs, and share a kernel.

    The graph's outputs are the roots. Tensors are numbered: first the graph's inputs, then the
    results that do not overwrite one.
    """

    graph: Graph
    locations: tuple[RootLocation | None, ...]  # for each root, if it is stored
    tensors: tuple[Stored, ...]
    has_output: bool = False  # some root is a result that the caller gets


def lower(spec: KernelSpec, capabilities: Capabilities, variant: int = 0) -> list[Routine]:
    """Routines that do the spec's work between them. Usually there is one."""
    return in_pieces(
        lambda only: _Lowering(spec, capabilities, only, variant).routine(), capabilities
    )


class _Lowering:
    def __init__(
        self, spec: KernelSpec, capabilities: Capabilities, only: range | None, variant: int
    ) -> None:
        self._nodes = spec.graph.nodes()
        self._roots = [self._nodes[at] for at in spec.graph.outputs]
        self._terms: list[Node] = []  # of the statistics that the epilogue makes
        self._has_output = spec.has_output
        self._leader = leader_of(self._roots)
        self._family = family_for(capabilities)
        self._builder = Builder(self._name(), capabilities, only, variant)
        inputs = (node for node in self._nodes if node.op is Op.INPUT)
        self._sources = {node: self._memory(spec, n, node) for n, node in enumerate(inputs)}
        self._root_memories = {
            root: self._root_memory(spec, root, location)
            for root, location in zip(self._roots, spec.locations, strict=True)
            if location is not None
        }
        self._loads = Evaluator(self._builder, self._sources)

    def _root_memory(self, spec: KernelSpec, root: Node, location: RootLocation) -> Memory:
        memory = self._memory(spec, location.tensor, root, location.slice)
        return GuardedState(memory) if location.is_state else memory

    def _memory(
        self, spec: KernelSpec, number: int, node: Node, own: Slice | None = None
    ) -> Memory:
        builder, (dtype, length, padded_rows) = self._builder, spec.tensors[number]
        if length == 1:
            size = own.span(node.size) if own else node.size
            memory = Memory(builder, number, dtype, padded_rows.span(size) if padded_rows else size)
            return functools.reduce(SliceOfMemory, filter(None, (padded_rows, own)), memory)
        counter = Memory(builder, COUNTER_MEMORY, DType.INT32, 1)
        reached = builder.remember(COUNTER_MEMORY, lambda: counter.load(ZERO))
        row = builder.index(reached, 0, length - 1)
        return RowOfMemory(builder, number, dtype, node.size, length, row)

    def _name(self) -> str:
        """The kind of kernel, its sizes other than 1, and the first few fused operations."""
        leader, kind = self._leader, kind_of(self._leader)
        if kind is Kind.MATMUL:
            sizes: Shape = matmul_shape(leader)
        elif kind is Kind.MATVEC:
            sizes = (leader.size, *leader.attribute.flat_nodes[-1].shape)
        else:
            reduces = kind in (Kind.ROWS, Kind.COLUMNS, Kind.MOMENTS)
            sizes = leader.operands[0].shape if reduces else leader.shape
        parts = [node.op.name for node in self._nodes if node.op in MAPS or node in self._roots]
        parts = [
            name.removeprefix("FLASH_").removeprefix("BLOCK_").removeprefix(f"{kind.name}_")
            for name in parts
        ]
        parts = [name for name in parts if name != kind.name]
        parts = list(dict.fromkeys(parts))[:_NAMED_MAPS]
        extents = "x".join(str(extent) for extent in sizes if extent > 1) or "1"
        return "_".join([kind.name, extents, *parts]).lower()

    def routine(self) -> Routine:
        {
            Kind.MAP: self._map,
            Kind.ROWS: self._rows,
            Kind.COLUMNS: self._columns,
            Kind.MOMENTS: self._moments,
            Kind.MATMUL: self._matmul,
            Kind.MATVEC: self._matvec,
            Kind.DIRECT: self._direct,
            Kind.TRANSFORM: self._transform,
            Kind.WINOGRAD: self._winograd,
            Kind.SCATTER: self._scatter,
            Kind.SORT: self._sort,
            Kind.SEGMENT: self._segment,
            Kind.ATTENTION: self._attention,
            Kind.WRITE: self._write,
            Kind.CACHED_ATTENTION: self._cached_attention,
        }[kind_of(self._leader)]()
        routine = self._builder.routine
        for buffer in [*filter(_can_be_uniform, routine.arguments)][:MOST_UNIFORMS]:
            buffer.is_uniform = True
        return routine

    def _finish(self, at: Coordinates, value: Value) -> list[Value]:
        """Run the epilogue on the leader's value at `at`."""
        return self._store_roots(at, self._leader.shape, {self._leader: value})

    def _store_roots(
        self, at: Coordinates, shape: Shape, made: Mapping[Node, Value]
    ) -> list[Value]:
        """The epilogue: compute and store the roots at one element, given those already `made`."""
        known: dict[Node, Callable[[], Value]] = {}
        evaluator = Evaluator(self._builder, self._sources, known)
        for root in self._roots:
            own = reshape(at, shape, root.shape)
            value = made[root] if root in made else evaluator.compute(root, own)
            known[root] = given(as_stored(self._root_memories, root, value))
        terms = [evaluator.value(x, reshape(at, shape, x.shape)) for x in self._terms]
        # The stores come last, because a root may overwrite what another reads.
        for root, memory in self._root_memories.items():
            memory.store(flatten(at, shape), known[root]())
        return [self._builder.splat(term, at[-1].lanes) for term in terms]

    def _map(self) -> None:
        size = self._leader.size
        # Rows end where some operand's elements stop being contiguous.
        lengths = [
            next((extent for extent in reversed(node.shape) if extent > 1), 1)
            for node in self._nodes
            if node.size == size and node.operands and not _keeps_order(node)
        ]
        columns = math.gcd(*lengths) if lengths else size
        shape = (size // columns, columns)
        problem = Map(*shape, lambda row, column: self._store_roots((row, column), shape, {}))
        self._family.map(self._builder, problem)

    def _columns(self) -> None:
        totals = [root for root in self._roots if kind_of(root) is Kind.COLUMNS]

        def store(outer: Index, column: Index, values: list[Value]) -> None:
            made = dict(zip(totals, values, strict=True))
            self._store_roots((outer, column), self._leader.shape, made)

        outer, length, inner = self._leader.operands[0].shape
        problem = Columns(
            outer,
            length,
            inner,
            [reduction_of(self._builder, total) for total in totals],
            lambda *at: [self._loads.value(total.operands[0], at) for total in totals],
            store,
        )
        self._family.columns(self._builder, problem)

    def _moments(self) -> None:
        lower_block_statistics(self._builder, self._leader, self._loads, self._root_memories)

    def _direct(self) -> None:
        statistics = self._take_statistics()
        lower_direct_convolution(self._builder, self._leader, self._loads, self._finish, statistics)

    def _take_statistics(self) -> Statistics | None:
        """Take the fused statistics out of the roots. The epilogue then returns their terms."""
        roots = [root for root in self._roots if root.op in BLOCK_STATISTICS]
        self._roots = [root for root in self._roots if root not in roots]
        self._terms = [root.operands[0] for root in roots]
        return fused_statistics({x: self._root_memories.pop(x) for x in roots}) if roots else None

    def _matmul(self) -> None:
        leader, shape = self._leader, matmul_shape(self._leader)

        def store(batch: Index, row: Index, column: Index, total: Value) -> list[Value]:
            at = (*unflatten(batch, leader.shape[:-2]), row, column)
            return self._finish(at, total)

        a, b = leader.operands
        builder, sources = self._builder, self._sources
        is_marked = is_on_matrix_units(leader)
        units = matrix_family_of(leader, builder.capabilities) if is_marked else None
        # Each of the two operands may take another binding, and the error word takes one.
        bound = bindings_needed([*sources, *self._root_memories], builder.capabilities)
        has_room = bound + 3 <= builder.capabilities.bindings
        left, right = (
            as_operand(builder, sources, x, k_axis, units, has_spare_binding=has_room)
            for x, k_axis in ((a, -1), (b, -2))
        )
        problem = Matmul(shape, left, right, store)
        if units is None:
            self._family.matmul(builder, problem)
            return
        problem = problem._replace(
            split_k=leader.attribute.split_k,
            statistics=self._take_statistics(),
            store_column_sum=self._take_column_sums(),
            # A product that is typed as 16-bit may be rounded before its epilogue, which warp
            # specialisation does. But what the caller gets from this kernel keeps all its digits.
            may_round=leader.dtype is a.dtype and not self._has_output,
        )
        units.matmul(builder, problem)

    def _matvec(self) -> None:
        products = [root for root in self._roots if root.op is Op.MATVEC]

        def store(row: Index, totals: list[Value]) -> None:
            self._store_roots((row,), self._leader.shape, dict(zip(products, totals, strict=True)))

        self._family.matvec(self._builder, matvec(self._builder, products, self._sources, store))

    def _take_column_sums(self) -> Callable[[Index, Index, Value], None] | None:
        """Take a product's fused column sums out of its epilogue, and return how to store them."""
        sums = next((root for root in self._roots if root.op is Op.PARTIAL_COLUMN_SUM), None)
        if sums is None:
            return None
        self._roots.remove(sums)
        memory = self._root_memories.pop(sums)
        return lambda part, row, total: memory.store(flatten((part, row), sums.shape), total)

    def _transform(self) -> None:
        """One element of the map is a whole square, so that each input is loaded once."""
        leader, matrix = self._leader, self._leader.attribute
        (x,) = leader.operands
        (side, _, *shape), places = x.shape, leader.shape[::2]

        def element(*at: Index) -> None:
            outer, middle, inner = reshape(at, tuple(shape), places)
            for y, n, value in transformed(
                matrix, lambda *in_square: self._loads.value(x, (*in_square, *at))
            ):
                self._finish((outer, y, middle, n, inner), value)

        self._family.map(self._builder, Map(shape[0], shape[1], element, work=side**2))

    def _winograd(self) -> None:
        lower_winograd(self._builder, self._leader, self._loads, self._finish)

    def _attention(self) -> None:
        lower_attention(self._builder, self._roots, self._sources, self._root_memories)

    def _write(self) -> None:
        leader, memory = self._leader, self._root_memories[self._leader]
        table = self._sources.get(behind_reshapes(leader.operands[0]))
        is_in_place = table is not None and table.name == memory.name
        problem = row_writing(self._builder, leader, self._loads, memory, is_in_place=is_in_place)
        self._family.map(self._builder, problem)

    def _cached_attention(self) -> None:
        builder, leader = self._builder, self._leader
        problem = cached_attention(builder, leader, self._loads, self._root_memories[leader])
        self._family.cached_attention(builder, problem)

    def _scatter(self) -> None:
        leader = self._leader
        (values, indices), result = leader.operands, self._root_memories[leader]
        parts, count, width = values.shape
        problem = Scatter(
            parts,
            count,
            leader.shape[1],
            width,
            target=lambda *at: self._loads.value(indices, at),
            load=lambda *at: self._loads.value(values, at),
            read=lambda *at: result.load(flatten(at, leader.shape)),
            write=lambda part, row, column, value: result.store(
                flatten((part, row, column), leader.shape), value
            ),
        )
        self._family.scatter(self._builder, problem)

    def _sort(self) -> None:
        builder, leader = self._builder, self._leader
        arguments = builder, leader, self._loads, self._root_memories[leader]
        if leader.op is Op.SORT_RUNS:
            self._family.sort_runs(builder, run_sorting(*arguments))
        else:
            self._family.map(builder, run_merging(*arguments))

    def _segment(self) -> None:
        builder, leader = self._builder, self._leader
        pose = segment_scanning if leader.op is Op.SEGMENT_SCAN else segment_ending
        self._family.map(builder, pose(builder, leader, self._loads, self._root_memories[leader]))

    def _rows(self) -> None:
        program = RowProgram(self._builder, self._roots, self._sources, self._root_memories)
        self._family.rows(self._builder, program.problem())


def _can_be_uniform(buffer: Buffer) -> bool:
    """Whether a buffer is tiny and only read, as a learning rate or the error word may be."""
    is_tiny = buffer.size == 1 or buffer.tag[0] == ERROR_MEMORY
    return is_tiny and buffer.dtype.size == 4 and not buffer.is_written


def _keeps_order(node: Node) -> bool:
    is_scalar = node.op is Op.BROADCAST and node.operands[0].size == 1
    is_flat_draw = node.op is Op.RANDOM and len(node.operands) == 1
    return node.op in MAPS or node.op in ORDER_KEEPING_VIEWS or is_flat_draw or is_scalar
