"""The edges of a CUDA graph: which launch waits for which."""

from collections import defaultdict
from collections.abc import Sequence
from ctypes import c_ubyte, c_void_p

from gradloom.backends.cuda.driver import Driver
from gradloom.kernel.plan import Plan

# A CUgraphEdgeData: from the programmatic port, to the default one, of the programmatic type.
_EARLY_EDGE = (1, 0, 1, 0, 0, 0, 0, 0)
_PLAIN_EDGE = (0,) * len(_EARLY_EDGE)


def dependencies(plan: Plan) -> list[tuple[int, int]]:
    """The fewest (earlier, later) that keep each write in order with other uses of its block."""
    writers: dict[int, int] = {}
    readers: dict[int, list[int]] = defaultdict(list)  # since the slot was written
    ancestors: list[int] = []  # a bit set for each launch
    edges = []
    for number, launch in enumerate(plan.launches):
        used = {slot for slot, _ in plan.uses(launch)}
        written = {slot for slot, writes in plan.uses(launch) if writes}
        needed = {writers[slot] for slot in used if slot in writers}
        needed.update(reader for slot in written for reader in readers.pop(slot, ()))
        reached = 0
        for earlier in sorted(needed, reverse=True):
            if not reached >> earlier & 1:
                edges.append((earlier, number))
                reached |= ancestors[earlier] | 1 << earlier
        ancestors.append(reached)
        writers.update(dict.fromkeys(written, number))
        for slot in used - written:
            readers[slot].append(number)
    return edges


def add_edges(
    driver: Driver, graph: int, nodes: Sequence[int], plan: Plan, starts_early: bool
) -> None:
    """Add the plan's dependencies to a CUDA graph.

    With programmatic dependent launch, a kernel `starts_early` and does its own waiting, which
    hides the time of its launch. Only a kernel that is written to overlap starts while one that
    overlaps is still at work.
    """
    if not (edges := dependencies(plan)):
        return
    count = len(edges)
    earlier, later = ((c_void_p * count)(*(nodes[edge[end]] for edge in edges)) for end in (0, 1))
    if starts_early:
        overlaps = [plan.kernels[launch.kernel].overlaps for launch in plan.launches]
        data = [_PLAIN_EDGE if overlaps[a] and not overlaps[b] else _EARLY_EDGE for a, b in edges]
        kinds = (c_ubyte * (len(_EARLY_EDGE) * count))(*(byte for own in data for byte in own))
        driver.call("cuGraphAddDependencies_v2", graph, earlier, later, kinds, count)
    else:
        driver.call("cuGraphAddDependencies", graph, earlier, later, count)
