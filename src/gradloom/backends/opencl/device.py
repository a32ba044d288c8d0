"""The `opencl` device, through pyopencl."""

import dataclasses
import functools
import re
import warnings
from collections import deque
from typing import Any

import numpy as np
import pyopencl as cl
from pyopencl.characterize import has_src_build_cache

from gradloom.backends import vendors, watchdog
from gradloom.backends.cache import cached_kernels
from gradloom.backends.compiled import CompiledDevice, Function, Program
from gradloom.backends.device import KIND_ORDER, DeviceInfo, DeviceKind, Executable
from gradloom.backends.host import with_system_drivers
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
# Intel's compute unit is an execution unit, which runs only a part of a group.
_INTEL_UNITS_A_PROCESSOR = 8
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


def _platforms() -> list[Any]:
    try:
        return list(cl.get_platforms())
    except cl.Error:
        return []  # the loader's way to say that no driver is installed


def _offered_by(platform: Any) -> list[Any]:
    try:
        return [x for x in platform.get_devices() if x.available and x.compiler_available]
    except cl.Error:
        return []  # a driver whose hardware is absent


def _is_recent(device: Any) -> bool:
    """Whether it has OpenCL 1.2. Its version is written "OpenCL 1.1 Mesa 22.3.6"."""
    return re.match(r"OpenCL 1\.[01]\b", device.version) is None


def _why_none() -> str:
    platforms, causes = _platforms(), []
    for device in (x for platform in platforms for x in _offered_by(platform)):
        causes.append(
            f"{device.platform.name} runs {device.name.strip()} with {device.version.strip()}, "
            "but gradloom needs OpenCL 1.2."
        )
    if any(platform.name == "rusticl" for platform in platforms):
        causes.append(
            "Mesa's rusticl lists only the GPUs that a variable enables: set RUSTICL_ENABLE=iris "
            "for Intel, or RUSTICL_ENABLE=radeonsi for AMD, which Debian 12's Mesa 22.3 lacks."
        )
    install = (
        "Install the GPU's OpenCL driver; on Debian and Ubuntu that is intel-opencl-icd, "
        "nvidia-opencl-icd, or for AMD mesa-opencl-icd with RUSTICL_ENABLE=radeonsi set."
    )
    return " ".join([*(causes or [install]), "The vulkan and webgpu devices need no OpenCL."])


@functools.cache
def _devices() -> list[Any]:
    """The OpenCL devices, with the best first."""
    found = [x for platform in _platforms() for x in _offered_by(platform) if _is_recent(x)]
    # A driver that two vendor files name is listed twice, with the same handles.
    found = list({device.int_ptr: device for device in found}.values())
    return sorted(found, key=lambda device: KIND_ORDER.index(_kind_of(device)))


def _describe(number: int, device: Any) -> DeviceInfo:
    return DeviceInfo(
        f"opencl:{number}",
        device.name.strip(),
        _kind_of(device),
        device.global_mem_size,
        with_system_drivers(f"{device.platform.name} {device.driver_version}"),
        (device.opencl_c_version.strip(), f"{device.max_compute_units} compute units"),
    )


def capabilities_of(device: Any) -> Capabilities:
    vendor = vendors.vendor_of(device.vendor_id, device.name)
    is_software, processors = _kind_of(device) == "software", device.max_compute_units
    if vendor == vendors.INTEL and not is_software:
        processors = max(1, processors // _INTEL_UNITS_A_PROCESSOR)
    capabilities = Capabilities(
        has_workgroups=True,
        processors=processors,
        threads=256 if device.max_work_group_size >= 256 else _SMALL_GROUP,
        # Drivers keep a little of it for themselves.
        group_memory=min(device.local_mem_size, 48 * 1024) - 256,
        bindings=min(device.max_parameter_size // _POINTER_BYTES, 64),
        binding_bytes=device.max_mem_alloc_size,
        is_emulated=is_software,
        has_fast_maths=True,  # a driver's own settings can turn it on
    )
    return vendors.with_vendors_figures(capabilities, vendor)


class _OpenClProgram(Program):
    def __init__(self, device: "OpenClDevice", plan: Plan, functions: list[Function]) -> None:
        super().__init__(plan, functions)
        self._device = device
        # Each distinct launch has a kernel object of its own, which remembers its arguments.
        calls = {}
        for launch in set(plan.launches):
            kernel = plan.kernels[launch.kernel]
            instance = cl.Kernel(functions[launch.kernel].handle, kernel.name)
            threads = kernel.threads
            calls[launch] = [
                (
                    instance,
                    (len(x) * threads,),
                    (threads,),
                    (x.start * threads,) if x.start else None,
                )
                for x in kernel.sliced(kernel.groups)
            ]
        self._calls = [calls[launch] for launch in plan.launches]
        self._submissions = [*watchdog.submissions(plan, device.short_work, self._calls)]

    def bind(self, launch: int, blocks: list[Block]) -> None:
        instance = self._calls[launch][0][0]
        for number, block in enumerate(blocks):
            instance.set_arg(number, block.handle)

    def start(self) -> None:
        queue = self._device.queue
        for calls in self._submissions:
            for call in calls:
                event = cl.enqueue_nd_range_kernel(queue, *call)
            self._device.follow(event)

    def run_timed(self) -> list[float]:
        self._device.wait()  # nothing else orders two queues
        queue, events = self._device.timed_queue, []
        try:
            for calls in self._submissions:
                events += [cl.enqueue_nd_range_kernel(queue, *call) for call in calls]
                queue.flush()
        finally:
            queue.finish()
        seconds = [(event.profile.end - event.profile.start) / 1e9 for event in events]
        return watchdog.seconds_by_launch(self.plan, seconds)


class OpenClDevice(CompiledDevice):
    source_suffix = ".cl"
    driver_errors = (cl.Error,)
    # Vendors mean things of very different sizes by a compute unit, so their count says little.
    short_work: int = watchdog.short_work()

    def __init__(self, info: DeviceInfo, device: Any) -> None:
        super().__init__(info, capabilities_of(device))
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
            self._finish_oldest()

    def _finish_oldest(self) -> None:
        """Only an event tells of work that was ended, as by a watchdog.

        Some drivers fail the wait for it, and others just give it a negative status. It then stays,
        so that nothing is ever read after it.
        """
        event = self._in_flight[0]
        event.wait()
        if (status := event.command_execution_status) < 0:
            raise self.lost(RuntimeError(f"a command ended with the status {status}."))
        self._in_flight.popleft()

    def _require_all_done(self) -> None:
        while self._in_flight:
            self._finish_oldest()

    def write(self, block: Block, values: Array) -> None:
        if values.nbytes > _LARGEST_QUEUED_WRITE:
            cl.enqueue_copy(self.queue, block.handle, values)
        else:
            # The event keeps the copy alive until the driver has read it.
            self.follow(cl.enqueue_copy(self.queue, block.handle, values.copy(), is_blocking=False))

    def read(self, block: Block, values: Array) -> None:
        cl.enqueue_copy(self.queue, values, block.handle)
        self._require_all_done()

    def copy_block(self, source: Block, target: Block) -> None:
        cl.enqueue_copy(self.queue, target.handle, source.handle, byte_count=source.size)

    def wait(self) -> None:
        self.queue.finish()
        self._require_all_done()

    def render(self, kernel: Kernel) -> str:
        return opencl.render(kernel)

    def _compile(self, source: str) -> Any:
        # pyopencl's own cache is left off: its lock outlives a process that is killed.
        return cl.Program(self._context, source).build(self._options, cache_dir=False)

    def _compile_or_load(self, source: str) -> Any:
        if has_src_build_cache(self._device):
            return self._compile(source)
        target = f"{self.info.description} {self.info.driver} {self._options}"

        def build(_: list[str]) -> dict[str, bytes]:
            return {source: bytes(self._compile(source).binaries[0])}

        def load(binaries: list[bytes]) -> Any:
            return cl.Program(self._context, [self._device], binaries).build(self._options)

        return cached_kernels([source], target, build, load, (cl.Error,))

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
        raise DeviceError(f"OpenCL found no device that it can use. {_why_none()}")
    return [_describe(number, device) for number, device in enumerate(_devices())]


def open_device(number: int) -> OpenClDevice:
    # Some drivers write to the build log even when all is well.
    warnings.filterwarnings("ignore", category=cl.CompilerWarning)
    return OpenClDevice(find_devices()[number], _devices()[number])
