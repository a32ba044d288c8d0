"""Runs a plan that was compiled for padded shapes on tensors of their true sizes.

A tensor is stored as always, and only its block is larger: see compiler/dynamic/padding.py.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gradloom.backends.compiled import CompiledDevice, PagedStorage
from gradloom.backends.device import Executable, Storage
from gradloom.backends.pool import Block
from gradloom.dtypes import Array

_MOST_IDLE_ELEMENTS = 2**14  # in a smaller result, padding is not worth a copy


class PaddedPlan:
    """The compiled graph, and the tables that tell it the true sizes.

    The tables stay in the same blocks, because binding others would touch most of the launches.
    """

    def __init__(
        self, device: CompiledDevice, executable: Executable, tables: Sequence[Array]
    ) -> None:
        self.device, self.executable = device, executable
        self.tables = [device.upload(table) for table in tables]
        self.written = tables


class PaddedRun(Executable):
    """A padded plan at one set of true sizes."""

    def __init__(
        self,
        plan: PaddedPlan,
        rooms: Sequence[tuple[int, int]],
        output_sizes: Sequence[int],
        tables: Sequence[Array],
    ) -> None:
        """`rooms` has the number of each input that is padded, and the bytes that it then takes."""
        self.plan, self._rooms, self._output_sizes, self._tables = plan, rooms, output_sizes, tables

    def run(self, inputs: Sequence[Storage]) -> list[Storage]:
        plan, device = self.plan, self.plan.device
        storages: list[Any] = [*inputs, *plan.tables]
        with device.lock:  # or another thread could write the tables before the launch
            for number, room in self._rooms:
                if storages[number].blocks[0].size < room:
                    storages[number] = with_room(device, storages[number], room)
            if plan.written is not self._tables:
                self._write_tables()
            outputs: list[Any] = plan.executable.run(storages)
        for number, size in enumerate(self._output_sizes):
            output = outputs[number]
            is_wasteful = output.size > max(2 * size, _MOST_IDLE_ELEMENTS)
            output.size = size
            if is_wasteful:  # the caller may keep many results
                outputs[number] = with_room(device, output, 0)
        return outputs

    def _write_tables(self) -> None:
        plan = self.plan
        with plan.device.in_use():
            plan.written = ()  # in case this is interrupted
            for storage, table in zip(plan.tables, self._tables, strict=True):
                plan.device.write(storage.blocks[0], table)
            plan.written = self._tables


def with_room(device: CompiledDevice, storage: PagedStorage, room: int) -> PagedStorage:
    """A copy in one block of at least `room` bytes."""
    (old,), (used,) = storage.blocks, device.page_bytes(storage.dtype, storage.size)
    with device.in_use():
        copy = PagedStorage(device, storage.dtype, storage.size, [max(room, used)])
        (new,) = copy.blocks
        if device.capabilities.poisons:
            device.write(new, np.full(new.size, 255, np.uint8))
        elif not device.capabilities.has_workgroups:
            device.clear(new, new.size)  # leftovers may be subnormal floats, which slow a CPU down
        device.copy_block(Block(old.handle, used + -used % 4), new)
    return copy
