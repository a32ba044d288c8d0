"""The `webgpu` device: Vulkan, Metal or DirectX 12, through wgpu."""

import contextlib
import functools
import os
import sys
import tempfile
import time
from collections import deque
from typing import Any

import numpy as np
import wgpu

# The wrapper takes twice as long to record a dispatch as the C functions under it.
from wgpu.backends.wgpu_native._api import libf as checked
from wgpu.backends.wgpu_native._ffi import ffi, lib
from wgpu.backends.wgpu_native.extras import set_instance_extras

from gradloom import settings
from gradloom.backends.compiled import CompiledDevice, Function, Program
from gradloom.backends.device import KIND_ORDER, DeviceInfo, DeviceKind
from gradloom.backends.pool import Block
from gradloom.backends.webgpu.features import FLOAT16, SUBGROUPS, converts_float16, subgroup_size
from gradloom.backends.webgpu.timing import TIMESTAMPS, time_dispatches
from gradloom.dtypes import Array, DType
from gradloom.errors import DeviceError
from gradloom.kernel.capabilities import UNLIMITED, Capabilities
from gradloom.kernel.plan import Kernel, Launch, Plan
from gradloom.render import wgsl

_KINDS: dict[str, DeviceKind] = {"DiscreteGPU": "discrete", "CPU": "software"}
# WebGPU tells neither how many multiprocessors a GPU has nor how much memory. Too high a guess at
# the first only splits sums finer; the second only decides whether a data set stays on the device.
_PROCESSORS = {"discrete": 128, "integrated": 16, "software": 4}
_ASSUMED_MEMORY = 4 * 2**30
_LAVAPIPE_LOOP_TURNS = 65535  # lavapipe silently ends a thread's loops after so many iterations
# Windows resets a GPU that spends two seconds on one submission. This is a tenth of a second on a
# slow one.
_WORK_A_SUBMISSION = 2 * 10**10
_SUBMISSIONS_AHEAD = 32
_BIND_GROUPS_KEPT = 8
_WORD = 4  # bytes. WebGPU copies whole words only, and every block has room for them.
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


def _kind_of(adapter: Any) -> DeviceKind:
    return _KINDS.get(adapter.info["adapter_type"], "integrated")


@functools.cache
def _adapters() -> list[Any]:
    """The adapters, best first. OpenGL's are left out: they repeat others, with fewer features."""
    if sys.platform == "linux":
        os.environ.setdefault("XDG_RUNTIME_DIR", tempfile.gettempdir())  # or Mesa complains
    with contextlib.suppress(RuntimeError):  # the program has started wgpu itself
        set_instance_extras(backends=["Primary"])
    found = [x for x in wgpu.gpu.enumerate_adapters_sync() if x.info["backend_type"] != "OpenGL"]
    return sorted(found, key=lambda adapter: KIND_ORDER.index(_kind_of(adapter)))


def _describe(number: int, adapter: Any) -> DeviceInfo:
    binding = adapter.limits["max-storage-buffer-binding-size"]
    features = [name for name in (FLOAT16, SUBGROUPS) if name in adapter.features]
    return DeviceInfo(
        f"webgpu:{number}",
        adapter.info["device"],
        _kind_of(adapter),
        driver=f"{adapter.info['backend_type']} {adapter.info['description']}".strip(),
        features=(*features, f"{round(binding / 2**20)} MiB a binding"),
    )


def _capabilities(info: DeviceInfo, gpu: Any) -> Capabilities:
    is_software, limits = info.kind == "software", gpu.limits
    # wgpu reports all 31 of Metal's buffer slots, but takes one itself for the buffers' lengths.
    most_bindings = 30 if info.driver.startswith("Metal") else 64
    return Capabilities(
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


class _WebGpuProgram(Program):
    def __init__(self, device: "WebGpuDevice", plan: Plan, functions: list[Function]) -> None:
        super().__init__(plan, functions)
        self._device = device
        self._bind_groups: dict[Launch, dict[tuple[Block, ...], Any]] = {}
        # A dispatch is [pipeline, bind group, columns, rows], in handles of the C library.
        self._dispatches: dict[Launch, list[Any]] = {}
        for launch in set(plan.launches):
            pipeline, _ = functions[launch.kernel].handle
            grid = plan.kernels[launch.kernel].grid
            self._dispatches[launch] = [pipeline._internal, None, *grid]
        self._submissions = [
            [self._dispatches[launch] for launch in launches]
            for launches in plan.submissions(_WORK_A_SUBMISSION)
        ]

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
        self._dispatches[own][1] = known[key]._internal

    def start(self) -> None:
        for dispatches in self._submissions:
            self._device.submit(dispatches)

    def run_timed(self) -> list[float]:
        device = self._device
        if TIMESTAMPS in device.gpu.features:
            return [x for each in self._submissions for x in time_dispatches(device.gpu, each)]
        seconds = []
        device.wait()
        for launch in self.plan.launches:
            began = time.perf_counter()
            device.submit([self._dispatches[launch]])
            device.wait()
            seconds.append(time.perf_counter() - began)
        return seconds


class WebGpuDevice(CompiledDevice):
    source_suffix = ".wgsl"
    driver_errors = (wgpu.GPUError,)

    def __init__(self, info: DeviceInfo, adapter: Any) -> None:
        wanted = [TIMESTAMPS, *([] if settings.least_limits() else [FLOAT16, SUBGROUPS])]
        self.gpu = adapter.request_device_sync(
            required_features=[name for name in wanted if name in adapter.features],
            required_limits=adapter.limits | (_GUARANTEED if settings.least_limits() else {}),
        )
        super().__init__(info, _capabilities(info, self.gpu))
        self._in_flight: deque[int] = deque()

    def spare_memory(self) -> int:
        if self.info.kind != "discrete":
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
            if part.size % _WORD:
                part = np.pad(part, (0, -part.size % _WORD))
            self.gpu.queue.write_buffer(block.handle, start, part)
            if data.size >= _LARGEST_TRANSFER // 8:
                self.wait()  # frees wgpu's staging copy

    def read(self, block: Block, values: Array) -> None:
        data = values.view(np.uint8)
        for start in range(0, data.size, _LARGEST_TRANSFER):
            part = data[start : start + _LARGEST_TRANSFER]
            words = self.gpu.queue.read_buffer(block.handle, start, part.size + -part.size % _WORD)
            part[:] = words[: part.size]

    def copy_block(self, source: Block, target: Block) -> None:
        encoder = self.gpu.create_command_encoder()
        encoder.copy_buffer_to_buffer(source.handle, 0, target.handle, 0, source.size)
        self.gpu.queue.submit([encoder.finish()])

    def wait(self) -> None:
        self.gpu.queue.submit([])  # pending writes start only with a submission
        checked.wgpuDevicePoll(self.gpu._internal, True, ffi.NULL)
        self._in_flight.clear()

    def submit(self, dispatches: list[list[Any]]) -> None:
        """Recording cannot fail; what is wrong with it comes out when the encoder finishes."""
        device, null = self.gpu._internal, ffi.NULL
        encoder = lib.wgpuDeviceCreateCommandEncoder(device, null)
        compute = lib.wgpuCommandEncoderBeginComputePass(encoder, null)
        for pipeline, bind_group, columns, rows in dispatches:
            lib.wgpuComputePassEncoderSetPipeline(compute, pipeline)
            lib.wgpuComputePassEncoderSetBindGroup(compute, 0, bind_group, 0, null)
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
                layout=self.gpu.create_pipeline_layout(bind_group_layouts=[layout]),
                compute={
                    "module": self.gpu.create_shader_module(code=source),
                    "entry_point": "main",
                },
            )
        except wgpu.GPUError as error:
            raise self.refused(kernel, error) from error
        return pipeline, layout

    def program(self, plan: Plan, functions: list[Function], *, replayed: bool) -> Program:
        return _WebGpuProgram(self, plan, functions)


def find_devices() -> list[DeviceInfo]:
    if not _adapters():
        raise DeviceError(
            "WebGPU found no Vulkan, Metal or DirectX 12 adapter. Install the GPU's driver; on "
            "Debian and Ubuntu also libvulkan1, and for AMD or Intel mesa-vulkan-drivers."
        )
    return [_describe(number, adapter) for number, adapter in enumerate(_adapters())]


def open_device(number: int) -> WebGpuDevice:
    return WebGpuDevice(find_devices()[number], _adapters()[number])
