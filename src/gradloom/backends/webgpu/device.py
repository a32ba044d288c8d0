"""The `webgpu` device: Vulkan, Metal or DirectX 12, through wgpu."""

import time
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
import wgpu

# The wrapper takes twice as long to record a dispatch as the C functions under it.
from wgpu.backends.wgpu_native._api import libf as checked
from wgpu.backends.wgpu_native._ffi import ffi, lib

from gradloom import settings
from gradloom.backends import vendors, watchdog
from gradloom.backends.compiled import CompiledDevice, Function, Program
from gradloom.backends.device import DeviceInfo
from gradloom.backends.pool import Block
from gradloom.backends.webgpu.adapters import describe, find_adapters, warn_of_slow_compiler
from gradloom.backends.webgpu.features import FLOAT16, SUBGROUPS, converts_float16, subgroup_size
from gradloom.backends.webgpu.reading import WORD, SubmissionCounter, read_words
from gradloom.backends.webgpu.timing import TIMESTAMPS, time_dispatches
from gradloom.dtypes import Array, DType
from gradloom.errors import DeviceError
from gradloom.kernel.capabilities import UNLIMITED, Capabilities
from gradloom.kernel.plan import Kernel, Launch, Plan
from gradloom.render import wgsl

# WebGPU tells neither how many multiprocessors a GPU has nor how much memory. Too high a guess at
# the first only splits sums finer. The second only makes a run thrifty, and never refuses one.
_PROCESSORS = {"discrete": 128, "integrated": 16, "software": 4}
_ASSUMED_MEMORY = 4 * 2**30
_LAVAPIPE_LOOP_TURNS = 65535  # lavapipe silently ends a thread's loops after so many iterations
_IMMEDIATES = "immediates"  # wgpu has them on every API. They tell a slice where it starts.
_SUBMISSIONS_AHEAD = 32
_BIND_GROUPS_KEPT = 8
_LARGEST_TRANSFER = 64 * 2**20
# The limits that WebGPU's specification guarantees on every device.
_GUARANTEED = {
    "max-buffer-size": 256 * 2**20,
    "max-compute-invocations-per-workgroup": 256,
    "max-compute-workgroup-size-x": 256,
    "max-compute-workgroup-storage-size": 16 * 1024,
    "max-compute-workgroups-per-dimension": 65535,
    "max-storage-buffer-binding-size": 128 * 2**20,
    "max-storage-buffers-per-shader-stage": 8,
}
_USAGE = (
    wgpu.BufferUsage.STORAGE
    | wgpu.BufferUsage.UNIFORM
    | wgpu.BufferUsage.COPY_SRC
    | wgpu.BufferUsage.COPY_DST
)


def _capabilities(info: DeviceInfo, gpu: Any) -> Capabilities:
    is_software, limits = info.kind == "software", gpu.limits
    # wgpu reports all 31 of Metal's buffer slots, but the buffers' lengths and immediates take two.
    most_bindings = 29 if info.driver.startswith("Metal") else 64
    capabilities = Capabilities(
        has_workgroups=True,
        processors=_PROCESSORS[info.kind],
        threads=256 if limits["max-compute-invocations-per-workgroup"] >= 256 else 64,
        group_memory=min(limits["max-compute-workgroup-storage-size"], 48 * 1024),
        bindings=min(limits["max-storage-buffers-per-shader-stage"], most_bindings),
        binding_bytes=min(limits["max-storage-buffer-binding-size"], limits["max-buffer-size"]),
        subgroup=subgroup_size(gpu),
        has_bytes=False,
        converts=frozenset({DType.FLOAT16} if converts_float16(gpu) else ()),
        loop_turns=_LAVAPIPE_LOOP_TURNS if is_software else UNLIMITED,
        is_emulated=is_software,
        has_fast_maths=True,
    )
    vendor = vendors.vendor_of(gpu.adapter.info["vendor_id"], info.description)
    return vendors.with_vendors_figures(capabilities, vendor)


def _immediate(kernel: Kernel, columns: range) -> Any:
    return ffi.new("uint32_t *", columns.start) if kernel.slices > 1 else None


class _WebGpuProgram(Program):
    def __init__(self, device: "WebGpuDevice", plan: Plan, functions: list[Function]) -> None:
        super().__init__(plan, functions)
        self._device = device
        self._bind_groups: dict[Launch, dict[tuple[Block, ...], Any]] = {}
        # A launch has a dispatch for each slice: [pipeline, bind group, columns, rows, first
        # column], in the C library's types. The last is None unless the kernel has slices.
        self._dispatches: dict[Launch, list[list[Any]]] = {}
        for launch in set(plan.launches):
            (pipeline, _), kernel = functions[launch.kernel].handle, plan.kernels[launch.kernel]
            columns, rows = kernel.grid
            self._dispatches[launch] = [
                [pipeline._internal, None, len(own), rows, _immediate(kernel, own)]
                for own in kernel.sliced(columns)
            ]
        dispatches = [self._dispatches[launch] for launch in plan.launches]
        self._submissions = [*watchdog.submissions(plan, device.short_work, dispatches)]

    def bind(self, launch: int, blocks: list[Block]) -> None:
        own = self.plan.launches[launch]
        known, key = self._bind_groups.setdefault(own, {}), tuple(blocks)
        if key not in known:
            if len(known) >= _BIND_GROUPS_KEPT:
                del known[next(iter(known))]
            _, layout = self._functions[own.kernel].handle
            entries = [
                {"binding": number, "resource": {"buffer": block.handle}}
                for number, block in enumerate(blocks)
            ]
            known[key] = self._device.gpu.create_bind_group(layout=layout, entries=entries)
        for dispatch in self._dispatches[own]:
            dispatch[1] = known[key]._internal

    def start(self) -> None:
        for dispatches in self._submissions:
            self._device.submit(dispatches)

    def run_timed(self) -> list[float]:
        device = self._device
        time_all = time_dispatches if TIMESTAMPS in device.gpu.features else self._time_on_host
        seconds = [x for each in self._submissions for x in time_all(device.gpu, each)]
        return watchdog.seconds_by_launch(self.plan, seconds)

    def _time_on_host(self, gpu: Any, dispatches: Sequence[list[Any]]) -> list[float]:
        device, seconds = self._device, []
        device.wait()
        for dispatch in dispatches:
            began = time.perf_counter()
            device.submit([dispatch])
            device.wait()
            seconds.append(time.perf_counter() - began)
        return seconds


class WebGpuDevice(CompiledDevice):
    source_suffix = ".wgsl"
    driver_errors = (wgpu.GPUError,)
    short_work: int = watchdog.short_work()

    def __init__(self, info: DeviceInfo, adapter: Any) -> None:
        wanted = [TIMESTAMPS, _IMMEDIATES]
        wanted += [] if settings.least_limits() else [FLOAT16, SUBGROUPS]
        self.gpu = adapter.request_device_sync(
            required_features=[name for name in wanted if name in adapter.features],
            required_limits=adapter.limits | (_GUARANTEED if settings.least_limits() else {}),
        )
        super().__init__(info, _capabilities(info, self.gpu))
        self._in_flight: deque[int] = deque()
        self._counter = SubmissionCounter(self.gpu) if info.driver.startswith("Metal") else None
        self.guesses_free_memory = info.kind == "discrete"

    def spare_memory(self) -> int:
        if not self.guesses_free_memory:
            return super().spare_memory()
        return max(0, _ASSUMED_MEMORY - self.pool.held_bytes)

    def allocate(self, size: int) -> Any:
        try:
            return self.gpu.create_buffer(size=size, usage=_USAGE)
        except wgpu.GPUError as error:
            if isinstance(error, wgpu.GPUOutOfMemoryError) or "memory" in str(error).lower():
                return None
            raise

    def release(self, handle: Any) -> None:
        self.wait()  # a buffer is only freed once the work that uses it has ended
        handle.destroy()

    def write(self, block: Block, values: Array) -> None:
        data = values.view(np.uint8)
        for start in range(0, data.size, _LARGEST_TRANSFER):
            part = data[start : start + _LARGEST_TRANSFER]
            if part.size % WORD:  # every block has room for whole words
                part = np.pad(part, (0, -part.size % WORD))
            self.gpu.queue.write_buffer(block.handle, start, part)
            if data.size >= _LARGEST_TRANSFER // 8:
                self.wait()  # frees wgpu's staging copy

    def read(self, block: Block, values: Array) -> None:
        data = values.view(np.uint8)
        for start in range(0, data.size, _LARGEST_TRANSFER):
            part = data[start : start + _LARGEST_TRANSFER]
            size = part.size + -part.size % WORD
            words = read_words(self.gpu, block.handle, start, size, self._counter)
            part[:] = words[: part.size]

    def copy_block(self, source: Block, target: Block) -> None:
        encoder = self.gpu.create_command_encoder()
        encoder.copy_buffer_to_buffer(source.handle, 0, target.handle, 0, source.size)
        self.gpu.queue.submit([encoder.finish()])

    def _empty_commands(self) -> Any:
        """This raises if wgpu knows the device to be lost, when submitting would abort."""
        return self.gpu.create_command_encoder().finish()

    def wait(self) -> None:
        self.gpu.queue.submit([self._empty_commands()])  # which starts pending writes
        checked.wgpuDevicePoll(self.gpu._internal, True, ffi.NULL)
        self._in_flight.clear()
        if self._counter:
            read_words(self.gpu, self._counter.buffer, 0, WORD, self._counter)

    def submit(self, dispatches: list[list[Any]]) -> None:
        """Recording cannot fail. A fault, or a lost device, comes out when the encoder finishes."""
        if counter := self._counter:
            dispatches = [*dispatches, counter.dispatch]
        device, null = self.gpu._internal, ffi.NULL
        encoder = lib.wgpuDeviceCreateCommandEncoder(device, null)
        compute = lib.wgpuCommandEncoderBeginComputePass(encoder, null)
        for pipeline, bind_group, columns, rows, first in dispatches:
            lib.wgpuComputePassEncoderSetPipeline(compute, pipeline)
            lib.wgpuComputePassEncoderSetBindGroup(compute, 0, bind_group, 0, null)
            if first is not None:
                lib.wgpuComputePassEncoderSetImmediates(compute, 0, first, WORD)
            lib.wgpuComputePassEncoderDispatchWorkgroups(compute, columns, rows, 1)
        try:
            checked.wgpuComputePassEncoderEnd(compute)
            commands = checked.wgpuCommandEncoderFinish(encoder, null)
        finally:
            lib.wgpuComputePassEncoderRelease(compute)
            lib.wgpuCommandEncoderRelease(encoder)
        queue = self.gpu.queue._internal
        self._in_flight.append(checked.wgpuQueueSubmitForIndex(queue, 1, [commands]))
        lib.wgpuCommandBufferRelease(commands)
        if counter:
            counter.expected += 1
        if len(self._in_flight) == 2 * _SUBMISSIONS_AHEAD:
            # Keeps the queue, and the memory that it holds, from growing without end.
            older = [self._in_flight.popleft() for _ in range(_SUBMISSIONS_AHEAD)]
            checked.wgpuDevicePoll(device, True, [older[-1]])

    def render(self, kernel: Kernel) -> str:
        return wgsl.render(kernel, DType.FLOAT16 in self.capabilities.converts)

    def build(self, kernel: Kernel, source: str) -> tuple[Any, Any]:
        """(pipeline, bind group layout). wgpu gives out no binaries; drivers cache their own."""
        entries = [
            {
                "binding": number,
                "visibility": wgpu.ShaderStage.COMPUTE,
                "buffer": {"type": wgsl.binding_type(parameter)},
            }
            for number, parameter in enumerate(kernel.parameters)
        ]
        try:
            layout = self.gpu.create_bind_group_layout(entries=entries)
            pipeline = self.gpu.create_compute_pipeline(
                label=kernel.name,
                layout=self.gpu.create_pipeline_layout(
                    bind_group_layouts=[layout], immediate_size=WORD if kernel.slices > 1 else 0
                ),
                compute={
                    "module": self.gpu.create_shader_module(code=source),
                    "entry_point": "main",
                },
            )
        except wgpu.GPUError as error:
            self._empty_commands()  # raises if the cause is a lost device, and not the kernel
            raise self.refused(kernel, error) from error
        return pipeline, layout

    def program(self, plan: Plan, functions: list[Function], *, replayed: bool) -> Program:
        return _WebGpuProgram(self, plan, functions)


def find_devices() -> list[DeviceInfo]:
    if not find_adapters():
        raise DeviceError(
            "WebGPU found no Vulkan, Metal or DirectX 12 adapter. Install the GPU's driver; on "
            "Debian and Ubuntu also libvulkan1, and for AMD or Intel mesa-vulkan-drivers."
        )
    return [describe(number, adapter) for number, adapter in enumerate(find_adapters())]


def open_device(number: int) -> WebGpuDevice:
    info = find_devices()[number]
    warn_of_slow_compiler(info)
    return WebGpuDevice(info, find_adapters()[number])
