"""Prepares eager operations so that a new number of rows seldom compiles anything.

A small operation is compiled for one *strip* of rows, and launched once for each strip of its
tensors (strip mining). A larger one is compiled for its rows rounded up by at most an eighth.
Either way the choice follows from the operation alone, so no result depends on earlier calls.
"""

import contextlib
import functools
import math
from collections.abc import Sequence

import numpy as np

from gradloom.backends.compiled import CompiledDevice, PagedStorage, PlanRunner
from gradloom.backends.device import Device, Executable, Storage
from gradloom.backends.padded import with_room
from gradloom.backends.shared_plans import SharedPlans
from gradloom.compiler.dynamic.bounds import finest, flops_of, power_of_two
from gradloom.compiler.dynamic.factors import CannotPad
from gradloom.compiler.dynamic.rows import RowGraph, flops_of_graph, row_counts, with_rows
from gradloom.graph.node import FlatNode, Graph
from gradloom.graph.ops import Op

_PLANS_KEPT, _FUNCTIONS_KEPT = 512, 64
# The rows of a strip, the preferred first. A multiple of 64 keeps every strip aligned.
_CPU_STRIPS, _GPU_STRIPS = (64,), (256, 64)
_MOST_STRIPS = 4
_MOST_GROWTH = 32  # of a tensor's memory by padding, since a program may keep many results
_LARGEST_STRIP_BYTES = 2**17  # of one tensor
_LONGEST_STRIP_SECONDS = 5e-5
# Beside a longer operation compiling is cheap, and in a larger tensor padding is not.
_LONGEST_PADDED_SECONDS, _LARGEST_PADDED_BYTES = 5e-3, 2**24


@functools.lru_cache(_PLANS_KEPT)
def _runner(device: CompiledDevice, graph: Graph) -> PlanRunner:
    runner = device.prepare(graph, replayed=False)
    assert isinstance(runner, PlanRunner)
    return runner


def _bytes_of(device: CompiledDevice, node: FlatNode) -> int:
    return math.prod(node.shape) * device.capabilities.item_size(node.dtype)


class _Strips(Executable):
    """Runs a graph of `strip` rows on `rows` of them. Rounding up is the case of one strip."""

    def __init__(self, device: CompiledDevice, padded: RowGraph, rows: int, strip: int) -> None:
        nodes = padded.graph.flat_nodes
        self._device, self._runner = device, _runner(device, padded.graph)
        self._count = count = -(-rows // strip)
        inputs, output = [x for x in nodes if x.op is Op.INPUT], nodes[padded.graph.outputs[0]]
        self._marks = [device.upload(np.arange(count * strip) < rows)] if padded.has_marks else []
        numbers = [*padded.row_inputs, *[len(inputs) - 1] * padded.has_marks]
        # The bytes of a strip, by the number of the input.
        self._strides = {number: _bytes_of(device, inputs[number]) for number in numbers}
        self._rooms = [(number, count * stride) for number, stride in self._strides.items()]
        self._stride = _bytes_of(device, output)
        self._output = output.dtype, math.prod(output.shape) // strip * rows, [count * self._stride]

    def run(self, inputs: Sequence[Storage]) -> list[Storage]:
        device = self._device
        storages: Sequence[PagedStorage] = [*inputs, *self._marks]  # type: ignore[list-item]
        with device.lock:
            try:
                device.enter()
                for number, room in self._rooms:
                    if (own := storages[number]).blocks[0].size < room:
                        # The tensor keeps the larger block, so this happens to it only once.
                        copy = with_room(device, own, room)
                        own.blocks, copy.blocks = copy.blocks, own.blocks
                output = PagedStorage(device, *self._output)
                self._runner.launch([x for each in storages for x in each.blocks] + output.blocks)
                for strip in range(1, self._count):
                    self._launch_later_strip(storages, output, strip)
            except device.driver_errors as error:
                raise device.lost(error) from error
        return [output]

    def _launch_later_strip(
        self, inputs: Sequence[PagedStorage], output: PagedStorage, strip: int
    ) -> None:
        rest_of, blocks = self._device.rest_of, []
        for number, storage in enumerate(inputs):
            stride = self._strides.get(number)
            blocks += [rest_of(storage.blocks[0], strip * stride)] if stride else storage.blocks
        self._runner.launch([*blocks, rest_of(output.blocks[0], strip * self._stride)])


def _by_rows(device: CompiledDevice, graph: Graph, rows: int) -> Executable | None:
    capabilities = device.capabilities
    strips = _GPU_STRIPS if capabilities.has_workgroups else _CPU_STRIPS
    probe = with_rows(graph, rows, strips[0])
    nodes = probe.graph.flat_nodes
    inputs = [node for node in nodes if node.op is Op.INPUT]
    tensors = [nodes[probe.graph.outputs[0]], *(inputs[number] for number in probe.row_inputs)]
    row_bytes = max(_bytes_of(device, node) for node in tensors) / strips[0]
    row_seconds = flops_of_graph(probe.graph) / flops_of(capabilities) / strips[0]
    binds_quickly = device.binds_at_offsets and not device.records_launches
    most_strips = _MOST_STRIPS if binds_quickly and not probe.counts_positions else 1

    def is_small(strip: int) -> bool:
        is_quick = strip * row_seconds <= _LONGEST_STRIP_SECONDS
        return (
            is_quick and strip * row_bytes <= _LARGEST_STRIP_BYTES and strip <= _MOST_GROWTH * rows
        )

    fitting = (x for x in strips if rows <= x * most_strips and is_small(x))
    if (strip := next(fitting, None)) is None:
        strip = power_of_two(rows) if is_small(power_of_two(rows)) else finest(rows)
    largest = min(_LARGEST_PADDED_BYTES, capabilities.binding_bytes // 2)
    if max(strip, rows) * row_bytes > largest or rows * row_seconds > _LONGEST_PADDED_SECONDS:
        return None
    padded = probe if strip == strips[0] else with_rows(graph, rows, strip)
    return _Strips(device, padded, rows, strip)


@functools.lru_cache(_FUNCTIONS_KEPT)
def _shared_plans(device: Device, operations: tuple[Op, ...]) -> SharedPlans:
    return SharedPlans(device, is_eager=True)


def prepare_operation(device: Device, graph: Graph, *, shares_plans: bool) -> Executable:
    """With `shares_plans`, shapes that keep changing are padded as a compiled function's are."""
    assert isinstance(device, CompiledDevice)
    if shares_plans:
        with device.lock:
            plans = _shared_plans(device, tuple(node.op for node in graph.flat_nodes))
            if executable := plans.padded(graph):
                return executable
    for rows in row_counts(graph):
        with contextlib.suppress(CannotPad):
            if executable := _by_rows(device, graph, rows):
                return executable
            break
    return device.prepare(graph, replayed=False)
