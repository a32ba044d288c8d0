"""The `opencl` device, through pyopencl."""

import dataclasses
import functools
import warnings
from collections import deque
from typing import Any

import numpy as np
import pyopencl as cl
from pyopencl.characterize import has_src_build_cache

from gradloom.backends.cache import cached_kernel
from gradloom.backends.compiled import CompiledDevice, Function, Program
from gradloom.backends.device import KIND_ORDER, DeviceInfo, DeviceKind, Executable
from gradloom.backends.pool import Block
from gradloom.dtypes import Array, Precision
from gradloom.errors import DeviceError
from gradloom.graph.node import Graph
from gradloom.kernel.capabilities import Capabilities
from gradloom.kernel.plan import Kernel, Plan
from gradloom.render import opencl

_COMMANDS_AHEAD = 64
_LARGEST_QUEUED_WRITE = 16 * 2**20
_POINTER_BYTES = 8
_SMALL_GROUP = 64
_OUT_OF_MEMORY = (
    cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE,
    cl.status_code.OUT_OF_RESOURCES,
    cl.status_code.OUT_OF_HOST_MEMORY,
)


class _GroupTooLarge(DeviceError):
    pass


def _kind_of(device: Any) -> DeviceKind:
    if device.type & cl.device_type.CPU:
        return "software"
    return "integrated" if device.host_unified_memory else "discrete"


@functools.cache
def _devices() -> list[Any]:
    """The OpenCL devices, with the best first."""
    found = []
    try:
        platforms = cl.get_platforms()
    except cl.Error:
        platforms = []  # the loader's way to say that no driver is installed
    for platform in platforms:
        try:
            found += [x for x in platform.get_devices() if x.available and x.compiler_available]
        except cl.Error:
            continue  # a driver whose hardware is absent
    # A driver that two vendor files name is listed twice, with the same handles.
    found = list({device.int_ptr: device for device in found}.values())
    return sorted(found, key=lambda device: KIND_ORDER.index(_kind_of(device)))


def _describe(number: int, device: Any) -> DeviceInfo:
    return DeviceInfo(
        f"opencl:{number}",
        device.name.strip(),
        _kind_of(device),
        device.global_mem_size,
        f"{device.platform.name} {device.driver_version}",
        (device.opencl_c_version.strip(), f"{device.max_compute_units} compute units"),
    )


def _capabilities(device: Any) -> Capabilities:
    return Capabilities(
        has_workgroups=True,
        processors=device.max_compute_units,
        threads=256 if device.max_work_group_size >= 256 else _SMALL_GROUP,
        # Drivers keep a little of it for themselves.
        group_memory=min(device.local_mem_size, 48 * 1024) - 256,
        bindings=min(device.max_parameter_size // _POINTER_BYTES, 64),
        binding_bytes=device.max_mem_alloc_size,
        is_emulated=_kind_of(device) == "software",
        has_fast_maths=True,  # a driver's own settings can turn it on
    )


class _OpenClProgram(Program):
    def __init__(self, device: "OpenClDevice", plan: Plan, functions: list[Function]) -> None:
        super().__init__(plan, functions)
        self._device = device
        # Each distinct launch has a kernel object of its own, which remembers its arguments.
        calls = {}
        for launch in set(plan.launches):
            kernel = plan.kernels[launch.kernel]
            instance = cl.Kernel(functions[launch.kernel].handle, kernel.name)
            calls[launch] = (instance, (kernel.groups * kernel.threads,), (kernel.threads,))
        self._calls = [calls[launch] for launch in plan.launches]

    def bind(self, launch: int, blocks: list[Block]) -> None:
        for number, block in enumerate(blocks):
            self._calls[launch][0].set_arg(number, block.handle)

    def start(self) -> None:
        queue = self._device.queue
        for call in self._calls:
            event = cl.enqueue_nd_range_kernel(queue, *call)
        self._device.follow(event)

    def run_timed(self) -> list[float]:
        self._device.wait()  # nothing else orders two queues
        queue = self._device.timed_queue
        try:
            events = [cl.enqueue_nd_range_kernel(queue, *call) for call in self._calls]
        finally:
            queue.finish()
        return [(event.profile.end - event.profile.start) / 1e9 for event in events]


class OpenClDevice(CompiledDevice):
    source_suffix = ".cl"
    driver_errors = (cl.Error,)

    def __init__(self, info: DeviceInfo, device: Any) -> None:
        super().__init__(info, _capabilities(device))
        self._device = device
        self._context = cl.Context([device])
        self.queue = cl.CommandQueue(self._context)
        self._in_flight: deque[Any] = deque()
        self._options = ["-cl-std=CL1.2", "-w"]
        if device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
            self._options.append("-cl-fp32-correctly-rounded-divide-sqrt")

    @functools.cached_property
    def timed_queue(self) -> Any:
        """A second queue for profiling, because timestamps slow every launch."""
        properties = cl.command_queue_properties.PROFILING_ENABLE
        return cl.CommandQueue(self._context, properties=properties)

    def spare_memory(self) -> int:
        return max(0, int(self._device.global_mem_size) - self.pool.held_bytes)

    def allocate(self, size: int) -> Any:
        if size > self.spare_memory():
            return None
        try:
            buffer = cl.Buffer(self._context, cl.mem_flags.READ_WRITE, size)
            # Drivers allocate on first use. Use it now, so that a failure comes here.
            cl.enqueue_fill_buffer(self.queue, buffer, np.int32(0), 0, 4)
        except cl.Error as error:
            if error.code in _OUT_OF_MEMORY:
                return None
            raise
        return buffer

    def release(self, handle: Any) -> None:
        handle.release()

    def follow(self, event: Any) -> None:
        """Start the queued work, but keep the host from running far ahead of it."""
        self.queue.flush()
        self._in_flight.append(event)
        if len(self._in_flight) > _COMMANDS_AHEAD:
            self._in_flight.popleft().wait()

    def write(self, block: Block, values: Array) -> None:
        if values.nbytes > _LARGEST_QUEUED_WRITE:
            cl.enqueue_copy(self.queue, block.handle, values)
        else:
            # The event keeps the copy alive until the driver has read it.
            self.follow(cl.enqueue_copy(self.queue, block.handle, values.copy(), is_blocking=False))

    def read(self, block: Block, values: Array) -> None:
        cl.enqueue_copy(self.queue, values, block.handle)
        self._in_flight.clear()

    def copy_block(self, source: Block, target: Block) -> None:
        cl.enqueue_copy(self.queue, target.handle, source.handle, byte_count=source.size)

    def wait(self) -> None:
        self.queue.finish()
        self._in_flight.clear()

    def render(self, kernel: Kernel) -> str:
        return opencl.render(kernel)

    def _compile(self, source: str) -> Any:
        # pyopencl's own cache is left off: its lock outlives a process that is killed.
        return cl.Program(self._context, source).build(self._options, cache_dir=False)

    def _compile_or_load(self, source: str) -> Any:
        if has_src_build_cache(self._device):
            return self._compile(source)
        target = f"{self.info.description} {self.info.driver} {self._options}"
        binary = cached_kernel(source, target, lambda: bytes(self._compile(source).binaries[0]))
        return cl.Program(self._context, [self._device], [binary]).build(self._options)

    def build(self, kernel: Kernel, source: str) -> Any:
        try:
            program = self._compile_or_load(source)
        except cl.Error as error:
            raise self.refused(kernel, error) from error
        largest = cl.Kernel(program, kernel.name).get_work_group_info(
            cl.kernel_work_group_info.WORK_GROUP_SIZE, self._device
        )
        if largest < kernel.threads:
            raise _GroupTooLarge(
                str(self.refused(kernel, f"it runs only {largest} threads a group"))
            )
        return program

    def prepare(self, graph: Graph, *, replayed: bool, precision: Precision = "f32") -> Executable:
        try:
            return super().prepare(graph, replayed=replayed, precision=precision)
        except _GroupTooLarge:
            # Only a compiled kernel tells how many threads its registers leave room for.
            self.capabilities = dataclasses.replace(self.capabilities, threads=_SMALL_GROUP)
            return super().prepare(graph, replayed=replayed, precision=precision)

    def program(self, plan: Plan, functions: list[Function], *, replayed: bool) -> Program:
        return _OpenClProgram(self, plan, functions)


def find_devices() -> list[DeviceInfo]:
    if not _devices():
        raise DeviceError(
            "OpenCL found no device. Install the GPU's OpenCL driver; on Debian and Ubuntu that is "
            "mesa-opencl-icd for AMD, intel-opencl-icd, or nvidia-opencl-icd."
        )
    return [_describe(number, device) for number, device in enumerate(_devices())]


def open_device(number: int) -> OpenClDevice:
    # Some drivers write to the build log even when all is well.
    warnings.filterwarnings("ignore", category=cl.CompilerWarning)
    return OpenClDevice(find_devices()[number], _devices()[number])
