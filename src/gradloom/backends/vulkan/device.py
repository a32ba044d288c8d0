"""The `vulkan` device, put together from its memory, queue and pipelines."""

import atexit
import weakref

from gradloom import settings
from gradloom.backends import watchdog
from gradloom.backends.compiled import CompiledDevice, Function, Program
from gradloom.backends.device import DeviceInfo
from gradloom.backends.pool import Block
from gradloom.backends.vulkan.adapters import Adapter, find_adapters
from gradloom.backends.vulkan.gpu import Gpu
from gradloom.backends.vulkan.loader import DEVICE_LOST, DRIVER_REMEDY, VulkanError
from gradloom.backends.vulkan.memory import Allocator, Region
from gradloom.backends.vulkan.pipelines import Pipeline, Pipelines
from gradloom.backends.vulkan.program import VulkanProgram
from gradloom.backends.vulkan.queue import Queue
from gradloom.backends.vulkan.transfers import Transfers
from gradloom.dtypes import Array
from gradloom.errors import DeviceError
from gradloom.kernel.plan import Kernel, Plan
from gradloom.render import spirv


class VulkanDevice(CompiledDevice):
    source_suffix = ".spvasm"
    driver_errors = (VulkanError,)
    binds_at_offsets = records_launches = True
    short_work: int

    def __init__(self, info: DeviceInfo, adapter: Adapter) -> None:
        super().__init__(info, adapter.capabilities())
        self.features = adapter.features
        self.gpu = gpu = Gpu(adapter)
        weakref.finalize(self, gpu.close).atexit = False
        # A software driver's threads crash if the process unloads the driver while they work.
        atexit.register(_finish_at_exit, weakref.ref(self))
        is_unified = info.kind != "discrete"
        self.queue = Queue(gpu, gpu.families[0])
        has_copy_engine = len(gpu.families) > 1 and not is_unified
        side_queue = Queue(gpu, gpu.families[1]) if has_copy_engine else None
        self.allocator = Allocator(gpu, is_unified=is_unified)
        self.transfers = Transfers(self.queue, side_queue, is_unified=is_unified)
        self.pipelines = Pipelines(self.queue)
        self.short_work = watchdog.short_work(adapter.counted_processors)

    def spare_memory(self) -> int:
        return self.allocator.spare_bytes()

    def allocate(self, size: int) -> Region | None:
        return self.allocator.allocate(size)

    def release(self, handle: Region) -> None:
        self.wait()
        self.allocator.release(handle)

    def write(self, block: Block, values: Array) -> None:
        self.transfers.write(block.handle, values)

    def read(self, block: Block, values: Array) -> None:
        self.transfers.read(block.handle, values)

    def copy_block(self, source: Block, target: Block) -> None:
        self.transfers.copy(source.handle, target.handle, source.size)

    def rest_of(self, block: Block, start: int) -> Block:
        whole, size = block.handle, block.size - start
        return Block(Region(whole.chunk, whole.start + start, size), size)

    def wait(self) -> None:
        self.queue.wait()

    def render(self, kernel: Kernel) -> str:
        return spirv.render(kernel, self.features)

    def dialect(self) -> object:
        return self.features

    def build(self, kernel: Kernel, source: str) -> Pipeline:
        try:
            return self.pipelines.build(kernel, source)
        except VulkanError as error:
            if error.code == DEVICE_LOST:
                raise
            raise self.refused(kernel, error) from error

    def program(self, plan: Plan, functions: list[Function], *, replayed: bool) -> Program:
        return VulkanProgram(self.queue, plan, functions, self.short_work, replayed)


def _finish_at_exit(reference: "weakref.ref[VulkanDevice]") -> None:
    # A daemon thread may be in the middle of a step, and hold the lock for good.
    if (device := reference()) and device.lock.acquire(timeout=1):
        device.gpu.finish()
        device.lock.release()


def _adapters() -> list[Adapter]:
    try:
        adapters = find_adapters(is_bare=settings.least_limits())
    except VulkanError as error:
        raise DeviceError(f"Vulkan could not list its GPUs: {error}. {DRIVER_REMEDY}") from error
    if not adapters:
        raise DeviceError(f"No GPU with Vulkan 1.1 was found. {DRIVER_REMEDY}")
    return adapters


def find_devices() -> list[DeviceInfo]:
    return [adapter.describe(number) for number, adapter in enumerate(_adapters())]


def open_device(number: int) -> VulkanDevice:
    return VulkanDevice(find_devices()[number], _adapters()[number])
