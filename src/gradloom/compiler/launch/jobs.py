"""Lowers each group to a job: its routines, and the tensors that they bind."""

import functools
import math
from collections.abc import Callable, Sequence

from gradloom.compiler.fusion.groups import FusionGroup
from gradloom.compiler.launch.loops import Loop
from gradloom.compiler.launch.order import Job
from gradloom.compiler.lowering.cost import cost_of
from gradloom.compiler.lowering.lower import KernelSpec, RootLocation, lower
from gradloom.compiler.memory.storage import StoragePlan
from gradloom.dtypes import FLOATS
from gradloom.graph import build
from gradloom.graph.node import Node, capture
from gradloom.kernel.capabilities import Capabilities
from gradloom.kernel.language import Routine
from gradloom.kernel.plan import Cost

_POISON_INTEGER = 123  # integers have no NaN, and this number fits every integer type

# A chooser gets a function that writes variant n of a kernel, and the kernel's cost. It returns the
# variant to use.
Chooser = Callable[[Callable[[int], list[Routine]], Cost], list[Routine]]


def first_variant(write: Callable[[int], list[Routine]], cost: Cost) -> list[Routine]:
    return write(0)


class JobMaker:
    """Lowers groups. Those with equal specs share their routines."""

    def __init__(self, storage: StoragePlan, capabilities: Capabilities, choose: Chooser) -> None:
        @functools.cache
        def lowered(spec: KernelSpec) -> tuple[list[Routine], Cost]:
            cost = cost_of(spec, capabilities)
            return choose(functools.partial(lower, spec, capabilities), cost), cost

        self._storage, self._lowered = storage, lowered

    def _created(self, group: FusionGroup) -> list[Node]:
        storage = self._storage
        own = [x for x in group.roots if x in storage and x not in storage.overwrites]
        places = filter(None, map(storage.places.get, group.roots))
        return [*own, *dict.fromkeys(place.whole for place in places if place.is_first)]

    def of_group(self, group: FusionGroup) -> Job:
        storage = self._storage
        graph, tensors = capture(group.roots, is_input=group.reads.__contains__)
        locations: list[RootLocation | None] = []
        for root in group.roots:
            place = storage.places.get(root)
            if place is None and root not in storage:
                locations.append(None)
                continue
            replaced = storage.overwrites.get(root) or storage.reuses.get(root)
            tensor = place.whole if place else replaced if replaced in tensors else root
            if tensor not in tensors:
                tensors.append(tensor)
            own, is_state = place.slice if place else None, root in storage.overwrites
            locations.append(RootLocation(tensors.index(tensor), own, is_state))
        has_output = not storage.outputs.isdisjoint(group.roots)
        spec = KernelSpec(graph, tuple(locations), tuple(storage[x] for x in tensors), has_output)
        routines, cost = self._lowered(spec)
        return Job(group, routines, tensors, self._created(group), cost)

    def poisoning(self, stage: Sequence[Job]) -> list[list[Job]]:
        """For tests: stages that first fill a stage's results with NaN, to expose stale reads."""
        stages = []
        created = (x for job in stage for x in job.created)
        for node in (x for x in created if x.size and x not in self._storage.reuses):
            poison = math.nan if node.dtype in FLOATS else _POISON_INTEGER
            root = build.copy_of(build.constant(poison, (node.size,), node.dtype))
            spec = KernelSpec(capture([root])[0], (RootLocation(0),), (self._storage[node],))
            routines, cost = self._lowered(spec)
            stages.append([Job(FusionGroup([root], {}), routines, [node], [], cost)])
        return stages

    def of_loop(self, group: FusionGroup, loop: Loop) -> Job:
        created = [*self._created(group), *loop.scratch]
        return Job(group, [], [*group.reads, *created], created, Cost(), loop)
