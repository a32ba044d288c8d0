"""Lowers each group to a job: its routines, and the tensors that they bind."""

import functools
import math
from collections.abc import Callable, Sequence

from gradloom.compiler.cost import cost_of
from gradloom.compiler.fuse import Group
from gradloom.compiler.inline import copy_of
from gradloom.compiler.joins import Place
from gradloom.compiler.limits import Slice
from gradloom.compiler.loops import Loop
from gradloom.compiler.lower import Recipe, lower
from gradloom.compiler.order import Job
from gradloom.dtypes import DType
from gradloom.graph import build
from gradloom.graph.node import Node, capture
from gradloom.kernel.capabilities import Capabilities
from gradloom.kernel.language import Routine
from gradloom.kernel.plan import Cost

_SPOILT_INTEGER = 251  # it fits every type

# Is given a function that writes a kernel in any of its variants, and returns one of them.
Chooser = Callable[[Callable[[int], list[Routine]]], list[Routine]]


def first_variant(write: Callable[[int], list[Routine]]) -> list[Routine]:
    return write(0)


class JobMaker:
    """Lowers groups. Those with equal recipes share their routines."""

    def __init__(
        self,
        stored: dict[Node, DType],
        rows: dict[Node, int],
        overwrites: dict[Node, Node],
        reuses: dict[Node, Node],
        places: dict[Node, Place],
        pitches: dict[Node, Slice],
        outputs: set[Node],
        capabilities: Capabilities,
        choose: Chooser,
    ) -> None:
        self._stored, self._rows, self._outputs = stored, rows, outputs
        self._overwrites, self._reuses, self._places = overwrites, reuses, places
        self._pitches = pitches
        self._lowered = functools.cache(
            lambda recipe: (
                choose(functools.partial(lower, recipe, capabilities)),
                cost_of(recipe, capabilities),
            )
        )

    def _created(self, group: Group) -> list[Node]:
        own = [x for x in group.roots if x in self._stored and x not in self._overwrites]
        places = [self._places[x] for x in group.roots if x in self._places]
        return [*own, *dict.fromkeys(place.whole for place in places if place.is_first)]

    def of_group(self, group: Group) -> Job:
        graph, tensors = capture(group.roots, is_input=group.reads.__contains__)
        stores: list[int | None] = []
        for root in group.roots:
            if root in self._places:
                if (whole := self._places[root].whole) not in tensors:
                    tensors.append(whole)
                stores.append(tensors.index(whole))
            elif root not in self._stored:
                stores.append(None)
            elif (replaced := self._overwrites.get(root) or self._reuses.get(root)) in tensors:
                stores.append(tensors.index(replaced))
            else:
                stores.append(len(tensors))
                tensors.append(root)
        types = tuple(self._stored[x] for x in tensors)
        rows = tuple(self._rows.get(x, 1) for x in tensors)
        slices = tuple(self._places[x].slice if x in self._places else None for x in group.roots)
        has_output = not self._outputs.isdisjoint(group.roots)
        pitches = tuple(map(self._pitches.get, tensors))
        recipe = Recipe(graph, tuple(stores), types, rows, slices, pitches, has_output)
        routines, cost = self._lowered(recipe)
        return Job(group, routines, tensors, self._created(group), cost)

    def poisoning(self, stage: Sequence[Job]) -> list[list[Job]]:
        """Stages that spoil the memory of a stage's results, so that a stale read is seen."""
        stages = []
        for node in (x for job in stage for x in job.created if x.size and x not in self._reuses):
            spoilt = math.nan if node.dtype is DType.FLOAT32 else _SPOILT_INTEGER
            root = copy_of(build.constant(spoilt, (node.size,), node.dtype))
            rows = (self._rows.get(node, 1),)
            types, pitches = (self._stored[node],), (self._pitches.get(node),)
            recipe = Recipe(capture([root])[0], (0,), types, rows, (None,), pitches)
            routines, cost = self._lowered(recipe)
            stages.append([Job(Group([root], {}), routines, [node], [], cost)])
        return stages

    def of_loop(self, group: Group, loop: Loop) -> Job:
        created = [*self._created(group), *loop.scratch]
        return Job(group, [], [*group.reads, *created], created, Cost(), loop)
