"""The compiler's passes, in order."""

import functools
import itertools
from collections.abc import Iterable, Sequence

from gradloom.compiler import convolution, pooling
from gradloom.compiler.bands import sum_in_bands
from gradloom.compiler.caches import split_cached_attention
from gradloom.compiler.depth_sums import sum_in_products
from gradloom.compiler.evaluate import ERROR_MEMORY
from gradloom.compiler.fuse import Kind, fuse, kind_of
from gradloom.compiler.heads import spread_heads
from gradloom.compiler.inline import copy_of, find_roots
from gradloom.compiler.jobs import Chooser, JobMaker, first_variant
from gradloom.compiler.joins import join_padded_parts
from gradloom.compiler.launches import launches_of
from gradloom.compiler.loops import Loop, Stacks, left_for_fusion, with_stored_operands
from gradloom.compiler.lower import STEP_MEMORY
from gradloom.compiler.memory import assign_blocks
from gradloom.compiler.order import order_stages
from gradloom.compiler.precision import use_tensor_cores
from gradloom.compiler.simplify import merge_twins, rewrite, simplify
from gradloom.compiler.split import split
from gradloom.compiler.storage import Storage
from gradloom.compiler.updates import place_updates
from gradloom.compiler.vectors import as_row_sums
from gradloom.compiler.widening import widen_channels
from gradloom.compiler.winograd import use_winograd
from gradloom.graph import build
from gradloom.graph.node import Graph, Node, behind_reshapes
from gradloom.graph.ops import Op
from gradloom.graph.scan import without_unused_results
from gradloom.kernel.capabilities import Capabilities
from gradloom.kernel.plan import ERROR_SLOT, Plan

_EXPANSIONS = convolution.EXPANSIONS | pooling.EXPANSIONS


def make_plan(
    graph: Graph,
    capabilities: Capabilities,
    stacks: Stacks | None = None,
    choose: Chooser = first_variant,
) -> Plan:
    """With `stacks`, the graph is the body of a loop."""
    nodes = graph.nodes()
    inputs = [node for node in nodes if node.op is Op.INPUT]
    changed = [(inputs[number], nodes[step]) for number, step in graph.updates]
    changed = [(old, new) for old, new in changed if old.size and old is not new]

    results = [*(nodes[step] for step in graph.outputs), *(new for _, new in changed)]
    results = _each_with_own_memory(_rewritten(results, {x.op for x in nodes}, capabilities))
    outputs, new_values = results[: len(graph.outputs)], results[len(graph.outputs) :]
    rows: dict[Node, int] = {}
    if stacks is not None:
        stacked = [*(inputs[n] for n in stacks.inputs), *(outputs[n] for n in stacks.outputs)]
        rows = dict.fromkeys(stacked, stacks.rows)

    computed = [node for node in results if node.size]
    fusing = left_for_fusion(capabilities, rows)
    groups = fuse(find_roots(computed, fusing), set(computed), fusing)
    updates = [(old, new) for (old, _), new in zip(changed, new_values, strict=True)]
    overwrites = place_updates(groups, updates)
    loops = {
        group: Loop(group.roots, capabilities, functools.partial(make_plan, choose=choose))
        for group in groups
        if kind_of(group.leader) is Kind.LOOP
    }
    storage = Storage(groups, loops, computed, outputs, overwrites, rows, capabilities)
    maker = JobMaker(storage, capabilities, choose)
    jobs = [maker.of_loop(x, loops[x]) if x in loops else maker.of_group(x) for x in groups]
    stages = order_stages(jobs, capabilities)

    numbers = itertools.count(ERROR_SLOT + 1)
    slots = {
        node: [next(numbers) for _ in capabilities.pages(node.dtype, node.size * rows.get(node, 1))]
        for node in [*inputs, *outputs]
    }
    slots.update((new, slots[old]) for new, old in overwrites.items())
    blocks, sizes = assign_blocks(stages, storage, capabilities)
    first_temporary = next(numbers)
    slots.update((node, [first_temporary + n for n in own]) for node, own in blocks.items())

    if capabilities.poisons:
        stages = [own for stage in stages for own in (*maker.poisoning(stage), stage)]
    named = {ERROR_MEMORY: ERROR_SLOT} | ({STEP_MEMORY: slots[inputs[-1]][0]} if stacks else {})
    kernels, launches = launches_of(stages, slots, named, capabilities)
    return Plan(kernels, launches, [(node.dtype, node.size) for node in outputs], sizes)


def _rewritten(results: Sequence[Node], ops: set[Op], capabilities: Capabilities) -> list[Node]:
    """The same values, from operations that schedules exist for.

    Each pass walks the whole graph, so those for `ops` that it lacks are left out.
    """
    if not ops.isdisjoint(_EXPANSIONS):
        results = widen_channels(results, capabilities)
        if not capabilities.has_tensor_cores:  # which multiply faster than transforms are made
            results = rewrite(results, lambda node: use_winograd(node, capabilities))
        results = rewrite(results, _expand_windows)
    results = simplify(results)
    if Op.PAD in ops:
        results = rewrite(results, join_padded_parts)
    if Op.SCAN in ops:
        results = without_unused_results(results)
    results = rewrite(
        results, lambda node: split_cached_attention(as_row_sums(node, capabilities), capabilities)
    )
    if capabilities.has_tensor_cores:
        results = use_tensor_cores(spread_heads(results, capabilities), capabilities)
        results = sum_in_products(results, capabilities)
    results = sum_in_bands(results, capabilities)
    results = rewrite(results, lambda node: split(node, capabilities))
    if Op.SCAN in ops:
        results = with_stored_operands(results, capabilities)
    return merge_twins(results)


def _expand_windows(node: Node) -> Node:
    if node.op not in _EXPANSIONS:
        return node
    return build.reshape(_EXPANSIONS[node.op](node), node.shape)


def _each_with_own_memory(results: Iterable[Node]) -> list[Node]:
    """Distinct computed nodes with the results' elements. A reshape is only another name."""
    distinct: dict[Node, None] = {}
    for node in map(behind_reshapes, results):
        needs_copy = node in distinct or node.op in (Op.INPUT, Op.CONSTANT, Op.IOTA)
        distinct[copy_of(node) if needs_copy else node] = None
    return list(distinct)
