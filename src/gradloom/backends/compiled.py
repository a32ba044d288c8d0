"""What every device that runs generated kernels has in common.

A new one supplies a renderer, and the few calls of its driver that `CompiledDevice` lists.
"""

import dataclasses
import functools
import gc
import os
import sys
import threading
import weakref
import zlib
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import numpy as np

from gradloom import settings
from gradloom.backends import progress, watchdog
from gradloom.backends.cache import digest
from gradloom.backends.device import Device, DeviceInfo, Executable, Storage
from gradloom.backends.host import free_host_memory, usable_cores
from gradloom.backends.matrix_speed import are_matrices_faster, choice_name
from gradloom.backends.pool import Block, Pool
from gradloom.backends.profiling import is_profiling, record_run
from gradloom.backends.selfcheck import check_once
from gradloom.backends.stored_plans import plan_key, read_plan, write_plan
from gradloom.backends.timing import race
from gradloom.backends.tuning import Trial, Tuner, sample, search_for
from gradloom.compiler.pipeline import make_plan
from gradloom.dtypes import OPERAND_TYPES, Array, DType, Precision, dtype_of
from gradloom.errors import DeviceError, OutOfMemoryError
from gradloom.graph.attributes import IndexCheck, IndexKind
from gradloom.graph.collector import collector_paused
from gradloom.graph.node import Graph
from gradloom.kernel.capabilities import Capabilities, MatrixInterface
from gradloom.kernel.language import Buffer
from gradloom.kernel.plan import ERROR_WORDS, Kernel, Plan
from gradloom.outputs import replacing

# Smaller requests are not worth asking the system how much memory is free.
_SMALLEST_BUDGETED_BLOCK = 16 * 2**20
# A smaller graph is planned in less time than a full garbage collection takes.
_FEWEST_NODES_FOR_COLLECTING = 1500


class PagedStorage(Storage):
    """A tensor's memory: one block, or several pages if it is larger than a binding."""

    __slots__ = ("_pool", "blocks", "dtype", "size")

    def __init__(
        self, device: "CompiledDevice", dtype: DType, size: int, pages: list[int] | None = None
    ) -> None:
        """`pages` are the bytes of each block. A replay knows them, and spares the arithmetic."""
        self.device, self._pool = device, device.pool
        self.dtype, self.size = dtype, size
        self.blocks: list[Block] = []
        for page_bytes in pages or device.page_bytes(dtype, size):
            self.blocks.append(device.take_block(page_bytes))

    def __del__(self) -> None:
        self._pool.returned.extend(self.blocks)


class Function:
    """A compiled kernel. It is unloaded when the last plan that uses it has gone."""

    __slots__ = ("__weakref__", "handle")

    def __init__(self, handle: Any) -> None:
        self.handle = handle


class Program(ABC):
    """A plan's launches, bound to memory. Between runs, only what has moved is bound again."""

    # A scan's iterations repeat a few launches. This says whether binding one of them binds its
    # equals too.
    binds_equals_together = True

    def __init__(self, plan: Plan, functions: list[Function]) -> None:
        self._functions = functions
        self.plan = plan
        self._bound: list[Block] = []
        self._users: dict[int, list[int]] = defaultdict(list)
        numbers = {launch: number for number, launch in enumerate(plan.launches)}
        for number in numbers.values() if self.binds_equals_together else range(len(plan.launches)):
            for slot in plan.launches[number].slots:
                self._users[slot].append(number)

    def run(self, blocks: list[Block]) -> None:
        """Start the launches, with a block for each of the plan's slots."""
        if blocks != self._bound:
            bound, self._bound = self._bound, []  # so that a failure here leaves nothing stale
            launches, numbers = self.plan.launches, {0}
            if len(launches) > 1:
                moved = [at for at, x in enumerate(blocks) if not bound or x is not bound[at]]
                numbers = {number for slot in moved for number in self._users[slot]}
            for number in numbers:
                self.bind(number, [blocks[slot] for slot in launches[number].slots])
            self._bound = blocks
        if is_profiling():
            record_run(self.plan, self._functions, self.run_timed())
        else:
            self.start()

    @abstractmethod
    def bind(self, launch: int, blocks: list[Block]) -> None: ...

    @abstractmethod
    def start(self) -> None: ...

    @abstractmethod
    def run_timed(self) -> list[float]:
        """Do what `start` does, wait for it, and return the seconds that each launch took."""


class CompiledDevice(Device):
    source_suffix: str
    binds_at_offsets = False  # whether it supplies `rest_of`
    records_launches = False  # so that binding other blocks costs far more than a launch
    driver_errors: tuple[type[Exception], ...] = ()  # what its library raises when a call fails
    # If the device has a watchdog, this much work is surely short enough for one submission.
    short_work: int | None = None
    guesses_free_memory = False  # nothing may be refused on such a figure

    def __init__(self, info: DeviceInfo, capabilities: Capabilities) -> None:
        self.info = info
        self.capabilities = dataclasses.replace(capabilities, poisons=settings.poisons_memory())
        self.pool = Pool(self._allocate_within_budget, self.release)
        self.lock = threading.RLock()
        self.may_have_errors = False
        self._process = os.getpid()
        self._functions: weakref.WeakValueDictionary[str, Function] = weakref.WeakValueDictionary()
        self._errors: Block | None = None
        self._trusted_operands: set[DType] = set()
        # For each type whose matrix instructions have been timed, whether they are used.
        self._matrices_used: dict[DType, bool] = {}

    @property
    def precisions(self) -> tuple[Precision, ...]:
        # bf16 comes before f16 because it needs no loss scaling. A GPU without matrix units still
        # gains from 16-bit activations, which halve its memory traffic. A CPU does not.
        shapes = () if settings.uses_matrices() is False else self.capabilities.matrices
        multiplied = {shape.operands for shape in shapes}
        if not (multiplied or self.capabilities.has_workgroups):
            return ("f32",)
        if multiplied == {DType.FLOAT16} and not self._has_slow_matrices("f16"):
            return ("f16", "bf16", "f32")
        return ("bf16", "f16", "f32")

    @property
    def _slow_operands(self) -> set[DType]:
        if settings.uses_matrices():
            return set()
        return {operands for operands, are_used in self._matrices_used.items() if not are_used}

    def timed_choices(self) -> dict[str, bool]:
        return {choice_name(self.info, x): are_used for x, are_used in self._matrices_used.items()}

    def adopt_choices(self, choices: Mapping[str, bool]) -> None:
        for operands in OPERAND_TYPES.values():
            if (name := choice_name(self.info, operands)) in choices:
                self._matrices_used[operands] = bool(choices[name])

    # What a back end supplies.

    @abstractmethod
    def allocate(self, size: int) -> Any:
        """The driver's handle for `size` bytes, or None if it has too few."""

    @abstractmethod
    def release(self, handle: Any) -> None: ...

    @abstractmethod
    def write(self, block: Block, values: Array) -> None:
        """Copy contiguous `values`, which may change as soon as this returns."""

    def clear(self, block: Block, size: int) -> None:
        """Set the block's first `size` bytes to zero."""
        self.write(block, np.zeros(size, np.uint8))

    @abstractmethod
    def read(self, block: Block, values: Array) -> None:
        """Fill contiguous `values`, after all earlier work."""

    @abstractmethod
    def copy_block(self, source: Block, target: Block) -> None: ...

    def rest_of(self, block: Block, start: int) -> Block:
        """The block from an aligned byte on. It is only for binding, and belongs to no pool."""
        raise NotImplementedError

    @abstractmethod
    def wait(self) -> None: ...

    @abstractmethod
    def render(self, kernel: Kernel) -> str: ...

    def dialect(self) -> object:
        """As plain data, whatever `render` reads besides the kernel and the capabilities."""
        return None

    def build(self, kernel: Kernel, source: str) -> Any:
        """Compile and load one kernel. A back end supplies either this or `build_all`."""
        raise NotImplementedError

    @abstractmethod
    def program(self, plan: Plan, functions: list[Function], *, replayed: bool) -> Program: ...

    def spare_memory(self) -> int:
        """The bytes that the driver could still give."""
        return free_host_memory()

    def enter(self) -> None:
        """Make ready for calls from this thread."""
        if os.getpid() != self._process:
            raise DeviceError(
                f"{self.info.name} was opened before this process forked, and a GPU's context does "
                "not survive that. Start processes with multiprocessing.get_context('spawn')."
            )

    @contextmanager
    def in_use(self) -> Iterator[None]:
        with self.lock:
            try:
                self.enter()
                yield
            except self.driver_errors as error:
                raise self.lost(error) from error

    def lost(self, error: Exception) -> DeviceError:
        return DeviceError(
            f"{self.info.name} has stopped working, as a GPU may after sleep, a driver update or a "
            "reset. Saved files are unharmed. Start the program again, from its checkpoint if it "
            f"has one. The driver said: {error}"
        )

    # Memory.

    @property
    def _shares_host_memory(self) -> bool:
        return self.info.kind != "discrete"

    def free_memory(self) -> int:
        with self.in_use():
            self.pool.collect()
            spare = self.spare_memory()
            if self._shares_host_memory:
                spare = min(spare, free_host_memory())
            return spare + self.pool.idle_bytes

    def _allocate_within_budget(self, size: int) -> Any:
        # The system would promise host memory that it lacks, and later kill the process for it.
        is_budgeted = self._shares_host_memory and size >= _SMALLEST_BUDGETED_BLOCK
        return None if is_budgeted and size > free_host_memory() else self.allocate(size)

    def out_of_memory(self, needed: int) -> OutOfMemoryError:
        held = self.pool.held_bytes - self.pool.idle_bytes
        free = "fewer" if self.guesses_free_memory else f"only {self.free_memory():,}"
        return OutOfMemoryError(
            f"{self.info.name} is out of memory: this step needs {needed:,} more bytes, but {free} "
            f"are free, and {held:,} already hold tensors. Lower the batch size first, then the "
            "context length or the model's width."
        )

    def take_block(self, size: int) -> Block:
        block = self.pool.take(size)
        if block is None:
            raise self.out_of_memory(size)
        return block

    def require_room(self, total: int) -> None:
        """Host memory counts as free until it is written, so a run's blocks are judged together."""
        self.pool.collect()
        lacking = total - self.pool.idle_bytes
        is_budgeted = self._shares_host_memory and lacking >= _SMALLEST_BUDGETED_BLOCK
        if is_budgeted and lacking > free_host_memory():
            raise self.out_of_memory(total)

    def take_blocks(self, sizes: Sequence[int]) -> list[Block]:
        """All of the blocks, or an error that gives their total."""
        total = sum(sizes)
        blocks: list[Block] = []
        self.require_room(total)
        for size in sizes:
            if (block := self.pool.take(size)) is None:
                self.pool.returned.extend(blocks)
                self.pool.release_idle()
                raise self.out_of_memory(total)
            blocks.append(block)
        return blocks

    def page_bytes(self, dtype: DType, size: int) -> list[int]:
        item_size = self.capabilities.item_size(dtype)
        return [count * item_size for count in self.capabilities.pages(dtype, size)]

    def _stored_type(self, dtype: DType) -> np.dtype[Any]:
        is_widened = self.capabilities.item_size(dtype) != dtype.numpy.itemsize
        return DType.INT32.numpy if is_widened else dtype.numpy

    def _pages_of(self, storage: PagedStorage, values: Array) -> list[tuple[Block, Array]]:
        page = self.capabilities.page_size(storage.dtype)
        return [
            (block, values[n * page : (n + 1) * page]) for n, block in enumerate(storage.blocks)
        ]

    def upload(self, array: Array) -> PagedStorage:
        dtype = dtype_of(array)
        with self.in_use():
            storage = PagedStorage(self, dtype, array.size)
            for block, page in self._pages_of(storage, array.reshape(-1)):
                self.write(block, np.ascontiguousarray(page, self._stored_type(dtype)))
        return storage

    def zeros(self, dtype: DType, size: int) -> PagedStorage:
        pages = self.page_bytes(dtype, size)
        with self.in_use():
            storage = PagedStorage(self, dtype, size, pages)
            for block, page_bytes in zip(storage.blocks, pages, strict=True):
                self.clear(block, page_bytes)
        return storage

    def download(self, storage: Storage) -> Array:
        assert isinstance(storage, PagedStorage)
        values = np.empty(storage.size, self._stored_type(storage.dtype))
        with self.in_use():
            for block, page in self._pages_of(storage, values):
                self.read(block, page)
            self.raise_reported_error()
        return values.astype(storage.dtype.numpy, copy=False)

    def copy(self, storage: Storage) -> Storage:
        assert isinstance(storage, PagedStorage)
        with self.in_use():
            pages = [block.size for block in storage.blocks]  # with any room for padding
            result = PagedStorage(self, storage.dtype, storage.size, pages)
            for source, target in zip(storage.blocks, result.blocks, strict=True):
                self.copy_block(source, target)
        return result

    # The error word.

    def error_block(self) -> Block:
        if self._errors is None:
            self._errors = self.take_block(4 * ERROR_WORDS)
            self.write(self._errors, np.zeros(ERROR_WORDS, np.int32))
        return self._errors

    def raise_reported_error(self) -> None:
        if not self.may_have_errors:
            return
        words = np.empty(ERROR_WORDS, np.int32)
        self.read(self.error_block(), words)
        self.may_have_errors = False
        kind, value, limit, _ = words.tolist()
        if kind:
            self.write(self.error_block(), np.zeros_like(words))
            raise IndexCheck(IndexKind(kind), limit).error(value)

    def synchronize(self) -> None:
        with self.in_use():
            self.wait()
            self.raise_reported_error()

    # Kernels.

    def refused(self, kernel: Kernel, log: object) -> DeviceError:
        return DeviceError(
            f"The driver of {self.info.name} could not compile the kernel {kernel.name}. Update "
            "it, or choose another device. To report this, set GRADLOOM_KERNELS to a folder, "
            f"which receives the kernel's source. The driver said: {log}"
        )

    def build_all(self, sources: Sequence[tuple[Kernel, str]]) -> list[Any]:
        def build(job: tuple[Kernel, str]) -> Any:
            handle = self.build(*job)
            progress.count_kernel()
            return handle

        progress.expect_kernels(len(sources))
        if len(sources) < 2:
            return [*map(build, sources)]
        with ThreadPoolExecutor(usable_cores()) as threads:
            return list(threads.map(build, sources))

    def compile_kernels(self, kernels: Sequence[Kernel]) -> list[Function]:
        sources = [kernel.source or self.render(kernel) for kernel in kernels]
        keys = [digest(source) for source in sources]
        functions = {key: found for key in keys if (found := self._functions.get(key))}
        missing = {
            key: (kernel, source)
            for key, kernel, source in zip(keys, kernels, sources, strict=True)
            if key not in functions
        }
        if folder := settings.kernel_folder():
            folder.mkdir(parents=True, exist_ok=True)
            for key, (kernel, source) in missing.items():
                with replacing(folder / f"{kernel.name}.{key[:8]}{self.source_suffix}") as file:
                    file.write_text(source)
        for key, handle in zip(missing, self.build_all([*missing.values()]), strict=True):
            functions[key] = self._functions[key] = Function(handle)
        return [functions[key] for key in keys]

    @progress.compiling()
    def prepare(self, graph: Graph, *, replayed: bool, precision: Precision = "f32") -> Executable:
        is_large = len(graph.flat_nodes) >= _FEWEST_NODES_FOR_COLLECTING
        if is_large and self.pool.held_bytes >= _SMALLEST_BUDGETED_BLOCK:
            gc.collect()  # a dead model may still hold memory that this one needs
        plan = self.plan(graph, precision, replayed=replayed)
        with self.in_use():
            for checked, operands in OPERAND_TYPES.items():
                if operands in plan.matrix_operands - self._trusted_operands:
                    self._check_matrix_units(checked)
        if plan.matrix_operands & self._slow_operands:
            plan = self.plan(graph, precision, replayed=replayed)
        if settings.verbosity():
            print(f"gradloom: {self.info.name}: {plan}", file=sys.stderr)
        with self.in_use():
            return PlanRunner(self, plan, replayed=replayed)

    @collector_paused()
    def plan(
        self, graph: Graph, precision: Precision, with_matrices: bool = True, replayed: bool = False
    ) -> Plan:
        """The plan with its kernels' source: from the cache, or else made and put there.

        One that will be `replayed` may be worth a search for its tile sizes.
        """
        usable = (x for x in self.capabilities.matrices if x.operands not in self._slow_operands)
        matrices = tuple(usable) if with_matrices and settings.uses_matrices() is not False else ()
        # Only a replayed plan keeps its blocks, and so binds their parts just once.
        capabilities = dataclasses.replace(
            self.capabilities,
            matrices=matrices,
            binds_at_offsets=self.binds_at_offsets and replayed,
        )
        target = type(self).__name__, self.info.description, self.info.driver, self.dialect()
        search = search_for(self.info, replayed=replayed)
        key = plan_key(graph, *target, capabilities, precision, self.short_work, search.name)
        if key and (stored := read_plan(key)):
            return stored
        tuner = Tuner(search, self.info, capabilities.processors, self.render, self._try_plans, {})
        plan = make_plan(graph, capabilities, precision, tuner.choose)
        self._slice_long_launches(plan)
        plan.kernels = [x._replace(source=self.render(x)) for x in plan.kernels]
        if key:
            write_plan(key, plan, tuner.choices)
        return plan

    def _slice_long_launches(self, plan: Plan) -> None:
        if self.short_work:
            processors = self.capabilities.processors
            watchdog.slice_long_launches(plan, self.short_work, processors, self._work_a_second)

    def _work_a_second(self) -> int:
        if self.info.kind == "software":  # which is slower than the slowest GPU
            return 0

        def prepare(graph: Graph) -> Executable:
            return PlanRunner(self, self.plan(graph, "f32"), replayed=True)

        with self.in_use():
            speed = watchdog.work_a_second(self, prepare, self.wait)
            self.pool.release_idle()
            return speed

    def _try_plans(
        self, plans: Sequence[Plan], buffers: Sequence[Buffer], rounds: int
    ) -> list[Trial]:
        """Run plans of one kernel each for the tuner, on memory that belongs to no tensor."""
        sizes = [x.size * self.capabilities.item_size(x.dtype) for x in buffers]
        for plan in plans:
            self._slice_long_launches(plan)
        with self.in_use():
            blocks = self.take_blocks(sizes)
            memory = [*zip(blocks, buffers, sizes, strict=True)]
            try:
                functions = self.compile_kernels([plan.kernels[0] for plan in plans])
                runs = [
                    functools.partial(self.program(plan, [function], replayed=True).run, blocks)
                    for plan, function in zip(plans, functions, strict=True)
                ]
                for block, buffer, size in memory:
                    if not buffer.is_written:
                        self.write(block, sample(buffer, size))
                written = [x for x in memory if x[1].is_written]
                checksums = [self._checksum_after(run, written) for run in runs]
                return [*map(Trial, race(runs, self.wait, rounds), checksums)]
            finally:
                self.pool.returned.extend(blocks)
                self.pool.release_idle()

    def _checksum_after(
        self, run: Callable[[], None], written: Sequence[tuple[Block, Buffer, int]]
    ) -> int:
        """A kernel may update its buffers in place, so each run starts from the same samples."""
        for block, buffer, size in written:
            self.write(block, sample(buffer, size))
        run()
        checksum = 0
        for block, _, size in written:
            self.read(block, values := np.empty(size, np.uint8))
            checksum = zlib.crc32(values.data, checksum)
        return checksum

    def _has_slow_matrices(self, precision: Precision) -> bool:
        """Whether this type's matrix instructions are only emulated. It may time them, once."""
        operands = OPERAND_TYPES[precision]

        def prepare(graph: Graph, with_matrices: bool) -> Executable:
            return PlanRunner(self, self.plan(graph, precision, with_matrices), replayed=True)

        shapes = (x for x in self.capabilities.matrices if x.operands is operands)
        # Turing's instruction, whose K is 8, also runs on cards without tensor cores: GTX 16.
        may_be_slow = any(x.interface is MatrixInterface.COOPERATIVE or x.k == 8 for x in shapes)
        with self.in_use():
            is_open = operands not in self._matrices_used and settings.uses_matrices() is None
            if may_be_slow and is_open:
                self._matrices_used[operands] = are_matrices_faster(self, operands, prepare)
                self.pool.release_idle()  # no step is likely to want blocks of those sizes
        return operands in self._slow_operands

    def _check_matrix_units(self, precision: Precision) -> None:
        """Raise if they give wrong numbers, unless they are slow and so are never used."""
        if self._has_slow_matrices(precision):
            return
        operands = OPERAND_TYPES[precision]
        self._trusted_operands.add(operands)  # so that the check's own plan may run
        try:
            check_once(self, precision)
        except BaseException:
            self._trusted_operands.remove(operands)
            raise
        self.pool.release_idle()


class PlanRunner(Executable):
    """A plan with its compiled kernels and, if it is replayed, the memory of its temporaries."""

    def __init__(self, device: CompiledDevice, plan: Plan, *, replayed: bool) -> None:
        self._device, self._replayed = device, replayed
        self._outputs = [(*output, device.page_bytes(*output)) for output in plan.outputs]
        self._temporaries = plan.temporaries
        self._checks_indices = plan.checks_indices
        self._errors = device.error_block()
        found = device.pool.find_scratch(plan.temporaries) if replayed else []
        lacking = [plan.temporaries[at] for at, scratch in enumerate(found) if scratch is None]
        self._output_bytes = sum(sum(pages) for _, _, pages in self._outputs)
        device.require_room(self._output_bytes + sum(lacking if replayed else plan.temporaries))
        new = map(device.pool.as_scratch, device.take_blocks(lacking))
        self._scratch = [scratch or next(new) for scratch in found]
        blocks = [scratch.block for scratch in self._scratch]
        parts = [device.rest_of(blocks[x.block], x.start) for x in plan.parts]
        self._scratch_blocks = [*blocks, *parts]
        functions = device.compile_kernels(plan.kernels)
        self._program = device.program(plan, functions, replayed=replayed) if functions else None

    def run(self, inputs: Sequence[Storage]) -> list[Storage]:
        device = self._device
        # This is `in_use` written out, which saves microseconds on every step.
        with device.lock:
            try:
                device.enter()
                return self._run(inputs)
            except device.driver_errors as error:
                raise device.lost(error) from error

    def _run(self, inputs: Sequence[Storage]) -> list[Storage]:
        device = self._device
        if self._output_bytes >= _SMALLEST_BUDGETED_BLOCK:
            device.require_room(self._output_bytes)
        outputs = [PagedStorage(device, *output) for output in self._outputs]
        blocks: list[Block] = []
        for storage in (*inputs, *outputs):
            blocks += storage.blocks  # type: ignore[attr-defined]
        self.launch(blocks)
        return [*outputs]

    def launch(self, blocks: list[Block]) -> None:
        """Run on the blocks of the inputs and outputs. The caller has entered the device."""
        if self._program is None:
            return
        device = self._device
        device.may_have_errors |= self._checks_indices
        if self._replayed:
            self._program.run([self._errors, *blocks, *self._scratch_blocks])
            return
        borrowed = device.take_blocks(self._temporaries) if self._temporaries else []
        try:
            self._program.run([self._errors, *blocks, *borrowed])
        finally:
            device.pool.returned.extend(borrowed)
        if self._checks_indices:
            device.raise_reported_error()
