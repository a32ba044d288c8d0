"""Memory and launches of the `cpu` device."""

import itertools
import os
import time
from collections.abc import Sequence

import numpy as np

from gradloom import settings
from gradloom.backends import llvm
from gradloom.backends.compiled import CompiledDevice, Function, Program
from gradloom.backends.cpu.jit import Jit, Loaded, Processor, this_processor
from gradloom.backends.cpu.matrix_units import matrix_units_of
from gradloom.backends.cpu.memory import Arena, Memory
from gradloom.backends.cpu.workers import SCRATCH_BYTES, Workers, task_table
from gradloom.backends.device import DeviceInfo
from gradloom.backends.forking import hold_while_forking
from gradloom.backends.host import total_host_memory, usable_cores
from gradloom.backends.pool import Block
from gradloom.dtypes import Array, DType
from gradloom.kernel.capabilities import Capabilities
from gradloom.kernel.plan import Kernel, Plan
from gradloom.render import host

# A thread is woken only for this much work. Less would end before it had woken.
_WORK_FOR_A_HELPER = 2**22


class _CpuProgram(Program):
    def __init__(self, device: "CpuDevice", plan: Plan, functions: list[Function]) -> None:
        super().__init__(plan, functions)
        self._device = device
        self._buffers = {x: np.zeros(len(x.slots), np.uint64) for x in set(plan.launches)}
        self._buffers_of = [self._buffers[launch] for launch in plan.launches]
        described = {
            x: (functions[x.kernel].handle.address, own.ctypes.data, plan.kernels[x.kernel].groups)
            for x, own in self._buffers.items()
        }
        stages = itertools.accumulate(launch.waits for launch in plan.launches)
        rows = [(*described[x], stage) for x, stage in zip(plan.launches, stages, strict=True)]
        self._launches = np.array(rows, np.int64)
        self._tasks = task_table(self._launches, device.capabilities.processors)
        work = sum(launch.cost.work for launch in plan.launches)
        helpers = min(int(self._launches[:, 2].max()) - 1, work // _WORK_FOR_A_HELPER)
        self._arguments = (self._tasks.ctypes.data, len(self._tasks), helpers)

    def bind(self, launch: int, blocks: list[Block]) -> None:
        self._buffers_of[launch][:] = [block.handle.address for block in blocks]

    def start(self) -> None:
        self._device.workers.run(*self._arguments)

    def run_timed(self) -> list[float]:
        *_, helpers = self._arguments
        threads, seconds = self._device.capabilities.processors, []
        for tasks in [task_table(launch[None], threads) for launch in self._launches]:
            address, began = tasks.ctypes.data, time.perf_counter()
            self._device.workers.run(address, len(tasks), helpers)
            seconds.append(time.perf_counter() - began)
        return seconds


def _describe(processor: Processor, threads: int) -> DeviceInfo:
    features = [
        name
        for name in ("amx-bf16", "avx512bf16", "avx512f", "avx2", "fma", "neon")
        if processor.has(name)
    ]
    description = f"{processor.name}, {threads} thread{'s' * (threads > 1)}"
    return DeviceInfo("cpu", description, "cpu", total_host_memory(), llvm.VERSION, (*features,))


def _thread_count() -> int:
    """Processes that mpiexec started on one machine share its cores."""
    share = (os.cpu_count() or 1) // settings.launch().local_size
    return settings.thread_count() or max(min(usable_cores(), share), 1)


class CpuDevice(CompiledDevice):
    source_suffix = ".ll"
    binds_at_offsets = True

    def __init__(self, processor: Processor, threads: int) -> None:
        capabilities = Capabilities(
            has_workgroups=False,
            processors=threads,
            lanes=processor.lanes,
            vector_registers=processor.vector_registers,
            group_memory=SCRATCH_BYTES,
            # Otherwise LLVM would widen a float16 by calling a library that is not there.
            converts=frozenset({DType.FLOAT16} if processor.converts_float16 else ()),
            matrices=matrix_units_of(processor),
        )
        super().__init__(_describe(processor, threads), capabilities)
        self._processor = processor
        self._arena = Arena()
        self._jit = Jit(processor)
        self._start_workers()
        hold_while_forking(self.lock)  # or the child could get half of another thread's step

    def _start_workers(self) -> None:
        self.workers = Workers(self._jit, self._processor, self.capabilities.processors)
        self._process = os.getpid()

    def enter(self) -> None:
        if os.getpid() != self._process:
            self._start_workers()

    def allocate(self, size: int) -> Memory | None:
        try:
            return self._arena.take(size)
        except MemoryError:
            return None

    def release(self, handle: Memory) -> None:
        handle.give_back()

    def write(self, block: Block, values: Array) -> None:
        block.handle.bytes[: values.nbytes] = values.view(np.uint8)

    def clear(self, block: Block, size: int) -> None:
        block.handle.bytes[:size] = 0

    def read(self, block: Block, values: Array) -> None:
        values.view(np.uint8)[:] = block.handle.bytes[: values.nbytes]

    def copy_block(self, source: Block, target: Block) -> None:
        target.handle.bytes[: source.size] = source.handle.bytes[: source.size]

    def rest_of(self, block: Block, start: int) -> Block:
        memory = Memory(block.handle.bytes[start:], block.handle.address + start)
        return Block(memory, block.size - start)

    def wait(self) -> None:
        """A step has ended by the time it returns."""

    def render(self, kernel: Kernel) -> str:
        assert 4 * sum(size + 16 for size in kernel.array_sizes().values()) <= SCRATCH_BYTES
        return host.render(kernel, poisons=self.capabilities.poisons)

    def build_all(self, sources: Sequence[tuple[Kernel, str]]) -> list[Loaded]:
        cores = min(self.capabilities.processors, usable_cores())
        compiled = self._jit.compile([source for _, source in sources], cores)
        return [
            self._jit.link(code, x.name) for code, (x, _) in zip(compiled, sources, strict=True)
        ]

    def program(self, plan: Plan, functions: list[Function], *, replayed: bool) -> Program:
        return _CpuProgram(self, plan, functions)


def find_devices() -> list[DeviceInfo]:
    return [_describe(this_processor(), _thread_count())]


def open_device(number: int) -> CpuDevice:
    return CpuDevice(this_processor(), _thread_count())
