"""The compiler from top to bottom: the list of graph passes, and then the steps to a plan."""

import dataclasses
import functools
import itertools
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from gradloom import settings
from gradloom.compiler.fusion.groups import FusionGroup, fuse
from gradloom.compiler.fusion.kinds import Kind, kind_of
from gradloom.compiler.fusion.recomputation import recompute_activations
from gradloom.compiler.fusion.updates import place_updates
from gradloom.compiler.launch.binding import launches_of
from gradloom.compiler.launch.jobs import Chooser, JobMaker, first_variant
from gradloom.compiler.launch.loops import Loop, Stacks, left_for_fusion
from gradloom.compiler.launch.order import Job, order_stages
from gradloom.compiler.lowering.lower import COUNTER_MEMORY
from gradloom.compiler.lowering.paging import ERROR_MEMORY
from gradloom.compiler.memory.blocks import StageMemory, assign_blocks
from gradloom.compiler.memory.storage import StoragePlan
from gradloom.compiler.passes.alignment import pad_for_alignment
from gradloom.compiler.passes.attention import lower_attention
from gradloom.compiler.passes.column_sums import fuse_column_sums
from gradloom.compiler.passes.direct_convolution import use_direct_convolution
from gradloom.compiler.passes.expansion import expand_windows
from gradloom.compiler.passes.frozen_matrices import convert_in_slabs
from gradloom.compiler.passes.kv_cache import shorten_cached_attention
from gradloom.compiler.passes.layout import propagate_layouts
from gradloom.compiler.passes.matrix_units import use_matrix_units
from gradloom.compiler.passes.matvec import use_matvecs
from gradloom.compiler.passes.mixed_precision import insert_casts
from gradloom.compiler.passes.moments import use_block_moments
from gradloom.compiler.passes.rounding import round_compared_values
from gradloom.compiler.passes.row_chunks import chunk_wide_products
from gradloom.compiler.passes.scans import add_loop_counters, prune_scans
from gradloom.compiler.passes.segments import scatter_by_sorting
from gradloom.compiler.passes.shared_inputs import join_shared_inputs
from gradloom.compiler.passes.simplify import simplify
from gradloom.compiler.passes.slice_gradients import concatenate_padded_parts
from gradloom.compiler.passes.sorting import expand_sorts
from gradloom.compiler.passes.split import split_long_sums
from gradloom.compiler.passes.statistics import fuse_sums_into_epilogues
from gradloom.compiler.passes.winograd import use_winograd
from gradloom.compiler.queries import matrix_family_of
from gradloom.compiler.rewriting import Target, eliminate_common_subexpressions
from gradloom.compiler.verify import Form, verify, verify_results
from gradloom.dtypes import Precision
from gradloom.graph import build
from gradloom.graph.node import Graph, Node, Results, behind_reshapes, listing
from gradloom.graph.ops import ATTENTIONS, CONVOLUTIONS, POOLINGS, PRODUCTS, Op
from gradloom.kernel.capabilities import Capabilities
from gradloom.kernel.plan import ERROR_SLOT, Plan


class Pass(NamedTuple):
    name: str
    run: Callable[[Sequence[Node], Target], list[Node]]
    # Each pass walks the whole graph, so it runs only if the traced graph has one of these.
    only_with: frozenset[Op] | set[Op] | None
    needs: Sequence[Form] = ()  # an earlier pass must have left the graph in each of these forms
    ensures: Sequence[Form] = ()  # this pass leaves the graph in each of these forms


_WINDOWS = CONVOLUTIONS | POOLINGS
_SIMPLE = (Form.NO_EMPTY_TENSORS, Form.NO_COMMON_SUBEXPRESSIONS)
_ONLY_MATMULS = (Form.ATTENTION_LOWERED, Form.WINDOWS_EXPANDED)

PASSES = (
    Pass("simplify", simplify, None, ensures=_SIMPLE),
    Pass("layout propagation", propagate_layouts, _WINDOWS, _SIMPLE, _SIMPLE),
    Pass("prune scans", prune_scans, {Op.SCAN}),
    Pass("concatenate slices' gradients", concatenate_padded_parts, {Op.PAD}),
    Pass("join shared inputs", join_shared_inputs, {Op.MATMUL}),
    Pass("mixed precision", insert_casts, PRODUCTS, [Form.NO_EMPTY_TENSORS], [Form.OPERANDS_CAST]),
    Pass("attention", lower_attention, ATTENTIONS, [Form.OPERANDS_CAST], [Form.ATTENTION_LOWERED]),
    Pass("simplify attention", simplify, ATTENTIONS, ensures=_SIMPLE),
    Pass("row chunks", chunk_wide_products, {Op.MATMUL}, [Form.OPERANDS_CAST]),
    Pass(
        "alignment padding",
        pad_for_alignment,
        PRODUCTS,
        [Form.OPERANDS_CAST, Form.ATTENTION_LOWERED],
    ),
    Pass("direct convolution", use_direct_convolution, CONVOLUTIONS, [Form.OPERANDS_CAST]),
    Pass("Winograd", use_winograd, CONVOLUTIONS, [Form.OPERANDS_CAST]),
    Pass("implicit GEMM and pooling", expand_windows, _WINDOWS, ensures=[Form.WINDOWS_EXPANDED]),
    Pass("simplify windows", simplify, _WINDOWS, ensures=_SIMPLE),
    Pass("round compared values", round_compared_values, PRODUCTS, [Form.WINDOWS_EXPANDED]),
    Pass("matvec", use_matvecs, PRODUCTS, _ONLY_MATMULS),
    Pass("frozen matrices in slabs", convert_in_slabs, PRODUCTS, [Form.OPERANDS_CAST]),
    Pass("cached attention", shorten_cached_attention, {Op.CACHED_ATTENTION}),
    Pass(
        "matrix units",
        use_matrix_units,
        PRODUCTS,
        [Form.OPERANDS_CAST, *_ONLY_MATMULS],
        [Form.OPERANDS_ALIGNED],
    ),
    Pass("scatter by sorting", scatter_by_sorting, {Op.SCATTER_ADD}, [Form.NO_EMPTY_TENSORS]),
    Pass("merge sort", expand_sorts, {Op.ARGSORT, Op.SCATTER_ADD}, [Form.NO_EMPTY_TENSORS]),
    Pass("block moments", use_block_moments, {Op.SUM}),
    Pass("fused column sums", fuse_column_sums, None, [Form.OPERANDS_ALIGNED]),
    Pass("fused statistics", fuse_sums_into_epilogues, CONVOLUTIONS),
    Pass("split-K", split_long_sums, None, [Form.NO_EMPTY_TENSORS, Form.OPERANDS_ALIGNED]),
    Pass("loop counters", add_loop_counters, {Op.SCAN}, ensures=[Form.LOOPS_COUNTED]),
    Pass(
        "common subexpression elimination",
        lambda results, _: eliminate_common_subexpressions(results),
        None,
        ensures=[Form.NO_COMMON_SUBEXPRESSIONS],
    ),
)


def run_passes(results: Sequence[Node], ops: set[Op], target: Target) -> list[Node]:
    """The same values, from operations that schedules exist for. `ops` are those of the graph."""
    verifies, dumps = settings.verifies(), settings.verbosity() >= 2
    if dumps:
        print(f"gradloom: as traced:\n{listing(results)}", file=sys.stderr)
    for name, run, only_with, needs, ensures in PASSES:
        if only_with is not None and ops.isdisjoint(only_with):
            continue
        if verifies:
            verify(results, needs, target, f"Before {name}")
        before, results = results, run(results, target)
        # The same list keeps what is known of the graph, such as its order, for the next pass.
        if type(results) is not Results:
            results = before if results == before else Results(results)
        if verifies:
            verify(results, ensures, target, f"After {name}")
            verify_results(before, results, f"After {name}")
        if dumps:
            text = listing(results)
            shown = "unchanged" if text == listing(before) else f"\n{text}"
            print(f"gradloom: after {name}: {shown}", file=sys.stderr)
    if verifies:
        verify(results, Form, target, "Before fusion")
    return list(results)


def make_plan(
    graph: Graph,
    capabilities: Capabilities,
    precision: Precision = "f32",
    choose: Chooser = first_variant,
) -> Plan:
    if precision == "f32":
        capabilities = dataclasses.replace(capabilities, has_approximate_maths=False)
    return _plan(graph, Target(capabilities, precision), choose)


def _plan_loop_body(body: Graph, stacks: Stacks, *, target: Target, choose: Chooser) -> Plan:
    """A loop computes in float32, because its carries would gather a rounding in every step."""
    plain = dataclasses.replace(target.capabilities, matrices=(), binds_at_offsets=False)
    return _plan(body, Target(plain, is_loop_body=True), choose, stacks)


def _plan(graph: Graph, target: Target, choose: Chooser, stacks: Stacks | None = None) -> Plan:
    """With `stacks`, the graph is the body of a loop."""
    capabilities, nodes = target.capabilities, graph.nodes()
    inputs = [node for node in nodes if node.op is Op.INPUT]
    changed = [(inputs[number], nodes[at]) for number, at in graph.updates]
    changed = [(old, new) for old, new in changed if old.size and old is not new]

    # The passes.
    results = [*(nodes[at] for at in graph.outputs), *(new for _, new in changed)]
    results = _each_with_own_memory(run_passes(results, {x.op for x in nodes}, target))
    count = len(graph.outputs)
    rows: dict[Node, int] = {}
    if stacks is not None:
        stacked = [*(inputs[n] for n in stacks.inputs), *(results[n] for n in stacks.outputs)]
        rows = dict.fromkeys(stacked, stacks.rows)

    # Fusion. Its groups show which activations need not be kept, and then it runs again.
    def fused(results: Sequence[Node]) -> list[FusionGroup]:
        computed = [node for node in results if node.size]
        return fuse(computed, set(results[count:]), left_for_fusion(capabilities, rows))

    groups = fused(results)
    if stacks is None and (leaner := recompute_activations(results, groups)) != results:
        results, groups = leaner, fused(leaner)
    outputs, new_values = results[:count], results[count:]
    updates = [(old, new) for (old, _), new in zip(changed, new_values, strict=True)]
    groups, overwrites = place_updates(groups, updates)

    # Storage and lowering.
    plan_body = functools.partial(_plan_loop_body, target=target, choose=choose)
    loops = {x: Loop(x.roots, plan_body) for x in groups if kind_of(x.leader) is Kind.LOOP}
    scratch = {x for group, loop in loops.items() for x in (*group.roots[1:], *loop.scratch)}
    storage = StoragePlan(groups, outputs, overwrites, scratch, rows, capabilities)
    maker = JobMaker(storage, capabilities, choose)
    jobs = [maker.of_loop(x, loops[x]) if x in loops else maker.of_group(x) for x in storage.groups]

    # Order, memory and launches.
    stages = order_stages(jobs, capabilities)
    numbers = itertools.count(ERROR_SLOT + 1)
    slots = {
        node: [next(numbers) for _ in capabilities.pages(node.dtype, node.size * rows.get(node, 1))]
        for node in [*inputs, *outputs]
    }
    slots.update((new, slots[old]) for new, old in overwrites.items())
    sizes, parts, places = assign_blocks([*map(_memory_of, stages)], storage, capabilities)
    first_temporary = next(numbers)
    slots.update((node, [first_temporary + n for n in own]) for node, own in places.items())
    if capabilities.poisons:
        stages = [own for stage in stages for own in (*maker.poisoning(stage), stage)]
    named = {ERROR_MEMORY: ERROR_SLOT} | ({COUNTER_MEMORY: slots[inputs[-1]][0]} if stacks else {})
    kernels, launches = launches_of(stages, slots, named, capabilities)
    products = [x.leader for x in groups if matrix_family_of(x.leader, capabilities)]
    operands = frozenset(x.operands[0].dtype for x in products)
    returned = [(x.dtype, x.size) for x in outputs]
    return Plan(kernels, launches, returned, sizes, operands, tuple(parts), first_temporary)


def _memory_of(stage: Sequence[Job]) -> StageMemory:
    created = [node for job in stage for node in job.created]
    return StageMemory(created, [node for job in stage for node in job.tensors])


def _each_with_own_memory(results: Iterable[Node]) -> list[Node]:
    """Distinct computed nodes with the results' elements. A reshape is only another name."""
    distinct: dict[Node, None] = {}
    for node in map(behind_reshapes, results):
        needs_copy = node in distinct or node.op in (Op.INPUT, Op.CONSTANT, Op.IOTA)
        distinct[build.copy_of(node) if needs_copy else node] = None
    return list(distinct)
