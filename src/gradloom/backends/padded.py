"""Runs a plan that was compiled for padded shapes on tensors of their true sizes.

A tensor is stored as always, and only its block is larger: see compiler/dynamic/padding.py.
"""

from collections.abc import Sequence

import numpy as np

from gradloom.backends.compiled import CompiledDevice, PagedStorage
from gradloom.backends.device import Executable, Storage
from gradloom.backends.pool import Block
from gradloom.dtypes import Array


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
        plan = self.plan
        with plan.device.lock:  # or another thread could write the tables before the launch
            for number, room in self._rooms:
                if inputs[number].blocks[0].size < room:  # type: ignore[attr-defined]
                    make_room(plan.device, inputs[number], room)
            if plan.written is not self._tables:
                self._write_tables()
            outputs = plan.executable.run([*inputs, *plan.tables])
        for storage, size in zip(outputs, self._output_sizes, strict=True):
            storage.size = size  # type: ignore[attr-defined]
        return outputs

    def _write_tables(self) -> None:
        plan = self.plan
        with plan.device.in_use():
            plan.written = ()  # in case this is interrupted
            for storage, table in zip(plan.tables, self._tables, strict=True):
                plan.device.write(storage.blocks[0], table)
            plan.written = self._tables


def make_room(device: CompiledDevice, storage: Storage, room: int) -> None:
    """Move the elements to a larger block for good, so that this happens once for each tensor."""
    assert isinstance(storage, PagedStorage)
    with device.in_use():
        (old,) = storage.blocks
        if old.size >= room:
            return  # another thread has done it
        new = device.take_block(room)
        if device.capabilities.poisons:
            device.write(new, np.full(new.size, 255, np.uint8))
        elif not device.capabilities.has_workgroups:
            device.clear(new, new.size)  # leftovers may be subnormal floats, which slow a CPU down
        used = device.page_bytes(storage.dtype, storage.size)[0]
        device.copy_block(Block(old.handle, used + -used % 4), new)
        storage.blocks = [new]
        device.pool.returned.append(old)
