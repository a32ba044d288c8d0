"""Chooses how far to pad. High bounds need few plans, and low ones waste little work.

The choice follows from the sizes and the kind of device alone. So a call's result does not depend
on timing, on the number of threads, or on how often its shapes have come.
"""

from collections import Counter
from collections.abc import Mapping

from gradloom.compiler.dynamic.factors import Factors, Variable, joined
from gradloom.compiler.dynamic.template import Template, extent_of
from gradloom.graph.ops import ATTENTIONS, CONVOLUTIONS, VIEWS, Op
from gradloom.kernel.capabilities import Capabilities

_FLOPS_OF_A_CPU, _FLOPS_OF_A_GPU_PROCESSOR = 1e11, 3e11  # in a second
_FLOPS_FOR_AN_ELEMENT = 8  # of a map or a reduction, most of which are fused
_SECONDS_FOR_A_GPU_SCAN_STEP = 1e-5  # however small, it launches a few kernels
_NEVER_STORED = VIEWS | {Op.CONSTANT, Op.IOTA}
_FREE = _NEVER_STORED | {Op.INPUT, Op.SCAN_RESULT}


def power_of_two(extent: int) -> int:
    """The first from `extent` up."""
    return 1 << (extent - 1).bit_length()


def rounded_up(extent: int, step: int) -> int:
    return -(-extent // step) * step


def _coarse(extent: int) -> int:
    return max(power_of_two(extent), 128)


def _fine(extent: int) -> int:
    return min(rounded_up(extent, max(power_of_two(extent) // 8, 16)), power_of_two(extent))


def finest(extent: int) -> int:
    """At most an eighth more."""
    return rounded_up(extent, max(power_of_two(extent) // 16, 1))


# Each rounding, with what its padding may waste: seconds of a call, and elements of a tensor.
_ROUNDINGS = ((_coarse, 2e-3, 2**24), (power_of_two, 2e-3, 2**24), (_fine, 5e-2, 2**26))


def flops_of(capabilities: Capabilities) -> float:
    """Roughly, in a second."""
    if capabilities.has_workgroups:
        return _FLOPS_OF_A_GPU_PROCESSOR * capabilities.processors
    return _FLOPS_OF_A_CPU


def _flops(template: Template, place: int) -> Factors:
    """The work of one node, as a product."""
    node, own = template.nodes[place], template.axes[place]
    operands = [template.axes[at] for at in node.operands]
    if node.op is Op.MATMUL:
        return joined([*own, operands[0][-1], (2,)])
    if node.op in ATTENTIONS:
        return joined([*operands[0], operands[1][2], (4,)])
    if node.op in CONVOLUTIONS:
        outputs = own if node.op is Op.CONVOLUTION else operands[0]
        weights = own if node.op is Op.CONVOLUTION_WEIGHT_GRADIENT else operands[1]
        return joined([*outputs, *weights[1:], (2,)])
    return joined([*own, (_FLOPS_FOR_AN_ELEMENT,)])


class BoundChooser:
    def __init__(self, template: Template, capabilities: Capabilities) -> None:
        self._flops = flops_of(capabilities)
        self._terms: Counter[Factors] = Counter()  # of the work, which is a polynomial
        stored = (at for at in template.numbers if template.nodes[at].op not in _NEVER_STORED)
        self._sizes = {joined(template.axes[place]) for place in stored}
        repeats: dict[int, Factors] = {}  # for a node in a scan's body
        for place, node in enumerate(template.nodes):
            outer = repeats.get(place, ())
            if node.op is Op.SCAN:
                steps = joined([outer, *template.axes[place]])
                repeats.update(dict.fromkeys(node.attribute.places, steps))
                if capabilities.has_workgroups:
                    self._terms[steps] += round(_SECONDS_FOR_A_GPU_SCAN_STEP * self._flops)
            elif node.op not in _FREE:
                self._terms[joined([outer, _flops(template, place)])] += 1

    def seconds(self, extents: Mapping[Variable, int]) -> float:
        """A rough estimate of one call."""
        return sum(n * extent_of(term, extents) for term, n in self._terms.items()) / self._flops

    def choose(self, extents: Mapping[Variable, int]) -> dict[Variable, int]:
        needed = self.seconds(extents)
        for rounding, seconds, elements in _ROUNDINGS:
            bounds = {variable: rounding(max(n, 2)) for variable, n in extents.items()}
            padding = (extent_of(x, bounds) - extent_of(x, extents) for x in self._sizes)
            if self.seconds(bounds) - needed <= seconds and max(padding, default=0) <= elements:
                return bounds
        return {variable: finest(max(n, 2)) for variable, n in extents.items()}
