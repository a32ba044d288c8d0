"""Which plan runs each trace of a function: one of its own, or a padded one that it shares.

The first trace gets its own, so a function whose shapes never change pays nothing. A later one
that differs from it only in lengths shows which lengths vary, and the two make a template. See
compiler/dynamic.

A padded plan may add in another order than an exact one. So that a call always gives the same
bits, what has been decided for a trace is never revised: exact traces and templates are only ever
added, and the first that fits is taken.

The graphs of an eager function come from all over a program, and two of them may well belong to
different models. So there the first two get their own plans, and so does any with round lengths.
"""

import contextlib
import functools
import math
import weakref
from collections.abc import Callable, Hashable, Mapping

from gradloom.backends.compiled import CompiledDevice
from gradloom.backends.device import Device, Executable
from gradloom.backends.padded import PaddedPlan, PaddedRun
from gradloom.compiler.dynamic.bounds import BoundChooser
from gradloom.compiler.dynamic.factors import CannotPad, Variable
from gradloom.compiler.dynamic.padding import may_be_padded, padded_graph
from gradloom.compiler.dynamic.positions import tables_of
from gradloom.compiler.dynamic.template import (
    Template,
    Values,
    extent_of,
    have_same_operations,
    have_same_shapes,
)
from gradloom.dtypes import DType, Precision
from gradloom.errors import OutOfMemoryError
from gradloom.graph.collector import collector_paused
from gradloom.graph.node import Graph
from gradloom.graph.ops import Op
from gradloom.kernel.capabilities import Capabilities, MatrixInterface

# Of exact traces and templates together. Each keeps a graph, and is compared with every new trace.
_MOST_REMEMBERED = 16
# Masks cost a training step a few percent. Over longer epochs, that outweighs a second compilation.
_MOST_PAIRED_SECONDS = 3.0
_ROUND = 32


def _is_trusted(capabilities: Capabilities, precision: Precision) -> bool:
    """A padded training step in f16 has moved weights wrongly on NVIDIA's Vulkan driver.

    The cause is not known. The same step is right there in bf16 and f32, and on `cuda` in f16.
    """
    shapes = capabilities.matrix_shapes(MatrixInterface.COOPERATIVE, DType.FLOAT16)
    return not (precision == "f16" and shapes)


class _Shared:
    """A template, and its plans for the bounds that are in use."""

    def __init__(
        self,
        device: CompiledDevice,
        prepare: Callable[[Graph], Executable],
        graph: Graph,
        other: Graph,
    ) -> None:
        self._device, self._prepare = device, prepare
        self.template = template = Template(graph, other)
        self.chooser = BoundChooser(template, device.capabilities)
        self._inputs = [at for at, node in enumerate(graph.flat_nodes) if node.op is Op.INPUT]
        self._plans = weakref.WeakValueDictionary[Hashable, PaddedPlan]()
        self.fixed_bounds: dict[Variable, int] | None = None

    def match(self, graph: Graph) -> Values | None:
        values, bounds = self.template.match(graph), self.fixed_bounds
        if values and bounds and any(n > bounds[x] for x, n in values.extents.items()):
            return None
        return values

    def _size(self, place: int, extents: Mapping[Variable, int]) -> int:
        return math.prod(extent_of(axis, extents) for axis in self.template.axes[place])

    def executable(self, values: Values) -> PaddedRun:
        template, device, nodes = self.template, self._device, self.template.nodes
        bounds = self.fixed_bounds or self.chooser.choose(values.extents)
        for place in filter(template.varies, [*self._inputs, *template.graph.outputs]):
            if self._size(place, bounds) > device.capabilities.page_size(nodes[place].dtype):
                raise CannotPad("a padded argument or result would take several pages")
        tables = tables_of(template, values)
        if (plan := self._plans.get(key := tuple(bounds.values()))) is None:
            with collector_paused():
                graph = padded_graph(template, bounds)
            plan = self._plans[key] = PaddedPlan(device, self._prepare(graph), tables)
        rooms = [
            (number, self._size(place, bounds) * device.capabilities.item_size(nodes[place].dtype))
            for number, place in enumerate(self._inputs)
            if template.varies(place)
        ]
        sizes = [self._size(place, values.extents) for place in template.graph.outputs]
        return PaddedRun(plan, rooms, sizes, tables)


class SharedPlans:
    """Of one function, on one device."""

    def __init__(
        self, device: Device, precision: Precision = "f32", *, is_eager: bool = False
    ) -> None:
        assert isinstance(device, CompiledDevice)
        self._device, self._is_eager = device, is_eager
        self._prepare = functools.partial(
            device.prepare, replayed=not is_eager, precision=precision
        )
        self._pads = _is_trusted(device.capabilities, precision)
        self._exact: list[Graph] = []
        self._shared: list[_Shared] = []
        self._paired: list[_Shared] = []

    @property
    def remembered(self) -> int:
        """It grows with each trace that later decisions depend on."""
        return len(self._exact) + len(self._shared)

    def note(self, graph: Graph) -> tuple[_Shared, Values] | None:
        """Decide for this trace, and compile nothing. None means a plan of its own."""
        if not may_be_padded(graph):
            return None
        alike = (x for x in self._exact if have_same_shapes(x, graph))
        if any(have_same_operations(x, graph) for x in alike):
            return None
        for shared in self._shared:
            if values := shared.match(graph):
                return shared, values
        if self.remembered == _MOST_REMEMBERED:
            return None
        for other in self._exact if len(self._exact) > self._is_eager else ():
            if found := self._share(graph, other):
                self._shared.append(found[0])
                return found
        self._exact.append(graph)
        return None

    def _share(self, graph: Graph, other: Graph) -> tuple[_Shared, Values] | None:
        if self._pads and have_same_operations(graph, other) and not have_same_shapes(graph, other):
            with contextlib.suppress(CannotPad), collector_paused():
                shared = _Shared(self._device, self._prepare, graph, other)
                if values := shared.match(graph):
                    return shared, values
        return None

    def padded(self, graph: Graph) -> Executable | None:
        """None if the trace is to have a plan of its own."""
        found = self.note(graph)
        if self._is_eager and found and not any(n % _ROUND for n in found[1].extents.values()):
            return None
        return _executable(found)

    def paired(
        self, graph: Graph, trace_partner: Callable[[], Graph | None], calls: int
    ) -> Executable | None:
        """A plan just large enough for this trace and its partner, which take so many `calls`."""
        for shared in self._paired:
            if values := shared.match(graph):
                return _executable((shared, values))
        if (partner := trace_partner()) is None or (found := self._share(graph, partner)) is None:
            return None
        shared = found[0]
        shared.fixed_bounds = {x: max(x.extents) for x in shared.template.variables}
        if calls * shared.chooser.seconds(shared.fixed_bounds) > _MOST_PAIRED_SECONDS:
            return None
        self._paired = [shared, *self._paired[: _MOST_REMEMBERED - 1]]
        return _executable(found)


def _executable(found: tuple[_Shared, Values] | None) -> Executable | None:
    with contextlib.suppress(CannotPad, OutOfMemoryError):
        return found and found[0].executable(found[1])
    return None
