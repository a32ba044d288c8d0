"""The compiler's passes, in order."""

import functools
import itertools
from collections.abc import Iterable, Sequence

from gradloom.compiler.cost import cost_of
from gradloom.compiler.evaluate import ERROR_MEMORY
from gradloom.compiler.fuse import Group, fuse
from gradloom.compiler.inline import find_roots
from gradloom.compiler.lower import Recipe, lower
from gradloom.compiler.memory import assign_blocks, reuse_dying_temporaries
from gradloom.compiler.order import Job, order_stages
from gradloom.compiler.precision import narrow_nodes, use_tensor_cores
from gradloom.compiler.simplify import merge_twins, rewrite, simplify
from gradloom.compiler.split import split_concatenation, split_sums
from gradloom.compiler.updates import copy_of, place_updates
from gradloom.compiler.windows import expand_windows
from gradloom.dtypes import DType
from gradloom.graph.node import Graph, Node, behind_reshapes, capture
from gradloom.graph.ops import Op
from gradloom.kernel.capabilities import Capabilities
from gradloom.kernel.language import Routine
from gradloom.kernel.plan import ERROR_SLOT, Cost, Kernel, Launch, Parameter, Part, Plan


def make_plan(graph: Graph, capabilities: Capabilities) -> Plan:
    nodes = graph.nodes()
    inputs = [node for node in nodes if node.op is Op.INPUT]
    changed = [(inputs[number], nodes[step]) for number, step in graph.updates]
    changed = [(old, new) for old, new in changed if old.size and old is not new]

    results = [*(nodes[step] for step in graph.outputs), *(new for _, new in changed)]
    results = simplify(rewrite(results, expand_windows))
    if capabilities.has_tensor_cores:
        results = use_tensor_cores(results, capabilities)
    results = rewrite(results, lambda node: split_sums(split_concatenation(node), capabilities))
    results = _each_with_own_memory(merge_twins(results))
    outputs, new_values = results[: len(graph.outputs)], results[len(graph.outputs) :]

    computed = [node for node in results if node.size]
    groups = fuse(find_roots(computed, capabilities), set(computed), capabilities)
    updates = [(old, new) for (old, _), new in zip(changed, new_values, strict=True)]
    overwrites = place_updates(groups, updates)
    stored = {*computed, *overwrites, *(source for group in groups for source in group.reads)}
    temporaries = stored - {*inputs, *outputs, *overwrites}
    narrow = narrow_nodes(computed) - set(computed) if capabilities.has_tensor_cores else set()
    types = {node: DType.BFLOAT16 if node in narrow else node.dtype for node in stored}
    reuses = reuse_dying_temporaries(groups, temporaries, types)
    jobs = _lower_all(groups, types, overwrites, reuses, capabilities)
    stages = order_stages(jobs, capabilities)

    numbers = itertools.count(ERROR_SLOT + 1)
    slots = {
        node: [next(numbers) for _ in capabilities.pages(node.dtype, node.size)]
        for node in [*inputs, *outputs]
    }
    slots.update((new, slots[old]) for new, old in overwrites.items())
    blocks, sizes = assign_blocks(stages, {x: types[x] for x in temporaries}, reuses, capabilities)
    first_temporary = next(numbers)
    slots.update((node, [first_temporary + n for n in own]) for node, own in blocks.items())

    plan = Plan([], [], [(node.dtype, node.size) for node in outputs], sizes)
    _add_launches(plan, stages, slots, capabilities)
    return plan


def _each_with_own_memory(results: Iterable[Node]) -> list[Node]:
    """Distinct computed nodes with the results' elements. A reshape is only another name."""
    distinct: dict[Node, None] = {}
    for node in map(behind_reshapes, results):
        needs_copy = node in distinct or node.op in (Op.INPUT, Op.CONSTANT, Op.IOTA)
        distinct[copy_of(node) if needs_copy else node] = None
    return list(distinct)


def _lower_all(
    groups: Iterable[Group],
    stored: dict[Node, DType],
    overwrites: dict[Node, Node],
    reuses: dict[Node, Node],
    capabilities: Capabilities,
) -> list[Job]:
    @functools.cache
    def lowered(recipe: Recipe) -> tuple[list[Routine], Cost]:
        return lower(recipe, capabilities), cost_of(recipe, capabilities)

    jobs = []
    for group in groups:
        graph, tensors = capture(group.roots, is_input=group.reads.__contains__)
        stores: list[int | None] = []
        for root in group.roots:
            if root not in stored:
                stores.append(None)
            elif (replaced := overwrites.get(root) or reuses.get(root)) in tensors:
                stores.append(tensors.index(replaced))
            else:
                stores.append(len(tensors))
                tensors.append(root)
        routines, cost = lowered(Recipe(graph, tuple(stores), tuple(stored[x] for x in tensors)))
        created = [root for root in group.roots if root in stored and root not in overwrites]
        jobs.append(Job(group, routines, tensors, created, cost))
    return jobs


def _add_launches(
    plan: Plan,
    stages: Sequence[Sequence[Job]],
    slots: dict[Node, list[int]],
    capabilities: Capabilities,
) -> None:
    kernel_numbers: dict[Kernel, int] = {}
    for stage in stages:
        parts = [(job, routine) for job in stage for routine in job.routines]
        # A GPU runs a stage as one launch. A CPU's threads just go on to the next kernel's tasks.
        is_one_launch = capabilities.has_workgroups and len(stage) > 1
        for number, together in enumerate([parts] if is_one_launch else [[x] for x in parts]):
            kernel, bound = _bind(together, slots)
            flops = sum(job.cost.flops // len(job.routines) for job, _ in together)
            cost = Cost(flops, sum(job.cost.bytes // len(job.routines) for job, _ in together))
            kernel_number = kernel_numbers.setdefault(kernel, len(kernel_numbers))
            plan.launches.append(Launch(kernel_number, bound, number == 0, cost))
    plan.kernels.extend(kernel_numbers)


def _bind(
    together: Sequence[tuple[Job, Routine]], slots: dict[Node, list[int]]
) -> tuple[Kernel, tuple[int, ...]]:
    """The kernel for routines that share a launch, and the slot for each of its parameters."""
    numbers: dict[tuple[int, Parameter], int] = {}
    parts = []
    for job, routine in together:
        own = []
        for buffer in routine.arguments:
            name, page = buffer.tag
            slot = ERROR_SLOT if name == ERROR_MEMORY else slots[job.tensors[name]][page]
            parameter = Parameter(
                buffer.dtype, buffer.is_written, buffer.is_vectorised, buffer.tile_map
            )
            own.append(numbers.setdefault((slot, parameter), len(numbers)))
        parts.append(Part(routine, tuple(own)))
    kernel = Kernel(tuple(parts), tuple(parameter for _, parameter in numbers))
    return kernel, tuple(slot for slot, _ in numbers)
