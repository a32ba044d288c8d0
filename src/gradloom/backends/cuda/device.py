"""Memory, kernels and launches of the `cuda` device."""

import ctypes
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

from gradloom import settings
from gradloom.backends import llvm, watchdog
from gradloom.backends.cache import cached_kernels
from gradloom.backends.children import compile_all
from gradloom.backends.compiled import CompiledDevice, Function, PagedStorage, Program
from gradloom.backends.cuda import targets
from gradloom.backends.cuda.driver import (
    ERROR_LOG_OPTIONS,
    MOST_DYNAMIC_SHARED_MEMORY,
    NON_BLOCKING_STREAM,
    OUT_OF_MEMORY,
    PTX_INPUT,
    STACK_SIZE_LIMIT,
    Attribute,
    Driver,
    DriverError,
    KernelNode,
    driver_build,
    load_driver,
)
from gradloom.backends.cuda.edges import add_edges
from gradloom.backends.cuda.tensor_maps import encode_tensor_map
from gradloom.backends.cuda.timing import time_launches
from gradloom.backends.cuda.uploads import Uploader
from gradloom.backends.device import DeviceInfo
from gradloom.backends.host import usable_cores
from gradloom.backends.pool import Block
from gradloom.dtypes import Array
from gradloom.errors import DeviceError
from gradloom.kernel.language import TensorMap
from gradloom.kernel.plan import Kernel, Plan
from gradloom.render import nvptx

_LOG_BYTES = 4096


def _attribute(driver: Driver, card: int, attribute: Attribute) -> int:
    return driver.get("cuDeviceGetAttribute", attribute, card, type=c_int)


def _version(driver: Driver, card: int) -> tuple[int, int]:
    return (
        _attribute(driver, card, Attribute.MAJOR_VERSION),
        _attribute(driver, card, Attribute.MINOR_VERSION),
    )


def _device_info(driver: Driver, number: int) -> DeviceInfo:
    card = driver.get("cuDeviceGet", number, type=c_int)
    name = ctypes.create_string_buffer(256)
    driver.call("cuDeviceGetName", name, len(name), card)
    release, version = driver.get("cuDriverGetVersion", type=c_int), _version(driver, card)
    build = driver_build()
    return DeviceInfo(
        f"cuda:{number}",
        name.value.decode(),
        "integrated" if _attribute(driver, card, Attribute.IS_INTEGRATED) else "discrete",
        driver.get("cuDeviceTotalMem_v2", card, type=c_size_t),
        f"CUDA {release // 1000}.{release % 1000 // 10}" + (f", driver {build}" if build else ""),
        (
            "sm_{}{}".format(*version),
            f"{_attribute(driver, card, Attribute.MULTIPROCESSORS)} multiprocessors",
            *(name for name, first in targets.FIRST_WITH_TENSOR_CORES.items() if version >= first),
        ),
    )


class _Loaded:
    def __init__(self, function: int) -> None:
        self.function = function


class _Launches(Program):
    """Launches one by one, for a plan that may run only once."""

    binds_equals_together = False  # a graph's nodes each hold a copy of their arguments

    def __init__(self, device: "CudaDevice", plan: Plan, functions: list[Function]) -> None:
        super().__init__(plan, functions)
        self._device = device
        self._tensor_maps: dict[tuple[Block, TensorMap], PagedStorage] = {}
        # The driver takes a pointer to each argument, and each argument is an address.
        self._addresses = [(c_uint64 * len(launch.slots))() for launch in plan.launches]
        self._pointers = [
            (c_void_p * len(own))(*(ctypes.addressof(own) + 8 * n for n in range(len(own))))
            for own in self._addresses
        ]
        self._nodes = [
            KernelNode(
                functions[launch.kernel].handle.function,
                (plan.kernels[launch.kernel].groups, 1, 1),
                (plan.kernels[launch.kernel].threads, 1, 1),
                nvptx.shared_bytes(plan.kernels[launch.kernel]),
                parameters=ctypes.addressof(pointers),
            )
            for launch, pointers in zip(plan.launches, self._pointers, strict=True)
        ]
        self._starts: list[Callable[[], int]] | None = None

    def bind(self, launch: int, blocks: list[Block]) -> None:
        parameters = self.plan.kernels[self.plan.launches[launch].kernel].parameters
        self._addresses[launch][:] = [
            block.handle
            if parameter.tensor_map is None
            else self._tensor_map_address(block, parameter.tensor_map)
            for block, parameter in zip(blocks, parameters, strict=True)
        ]

    def _tensor_map_address(self, block: Block, tensor_map: TensorMap) -> int:
        """The device address of the encoded tensor map for the matrix in `block`.

        A tensor map holds its matrix's address, so it is encoded only when a block is bound.
        """
        if (block, tensor_map) not in self._tensor_maps:
            encoded = encode_tensor_map(self._device.driver, block.handle, tensor_map)
            self._tensor_maps[block, tensor_map] = self._device.upload(encoded)
        address: int = self._tensor_maps[block, tensor_map].blocks[0].handle
        return address

    def start(self) -> None:
        driver = self._device.driver
        if self._starts is None:
            self._starts = [driver.launcher(node, self._device.stream) for node in self._nodes]
        for start in self._starts:
            if code := start():
                raise driver.error("cuLaunchKernel", code)

    def run_timed(self) -> list[float]:
        return time_launches(self._device.driver, self._device.stream, self._nodes)


class _SlicedLaunches(_Launches):
    """Launches in submissions short enough for a watchdog, for a plan that has long kernels."""

    def __init__(self, device: "CudaDevice", plan: Plan, functions: list[Function]) -> None:
        super().__init__(device, plan, functions)
        assert device.short_work is not None
        self._arguments: list[object] = []  # which the nodes point to
        slices = [*map(self._slices_of, range(len(plan.launches)))]
        self._submissions = [*watchdog.submissions(plan, device.short_work, slices)]

    def _slices_of(self, launch: int) -> list[KernelNode]:
        kernel, whole = self.plan.kernels[self.plan.launches[launch].kernel], self._nodes[launch]
        if kernel.slices == 1:
            return [whole]
        nodes = []
        for groups in kernel.sliced(kernel.groups):
            first, buffers = c_int(groups.start), self._pointers[launch]
            pointers = (c_void_p * (len(buffers) + 1))(*buffers, ctypes.addressof(first))
            self._arguments += first, pointers
            nodes.append(node := KernelNode.from_buffer_copy(whole))
            node.grid[0], node.parameters = len(groups), ctypes.addressof(pointers)
        return nodes

    def start(self) -> None:
        driver, stream = self._device.driver, self._device.stream
        for nodes in self._submissions:
            for node in nodes:
                driver.launch(node, stream)
            driver.flush(stream)

    def run_timed(self) -> list[float]:
        driver, stream = self._device.driver, self._device.stream
        seconds = [x for nodes in self._submissions for x in time_launches(driver, stream, nodes)]
        return watchdog.seconds_by_launch(self.plan, seconds)


class _GraphLaunch(_Launches):
    """All the launches as one CUDA graph, which runs independent ones side by side."""

    _graph: int | None = None

    def _instantiate(self) -> int:
        driver = self._device.driver
        recipe = driver.get("cuGraphCreate", 0)
        self._device.destroy_with(self, "cuGraphDestroy", recipe)
        self._handles = [
            driver.get("cuGraphAddKernelNode", recipe, None, 0, byref(node)) for node in self._nodes
        ]
        add_edges(driver, recipe, self._handles, self.plan, self._device.starts_kernels_early)
        graph = driver.get("cuGraphInstantiateWithFlags", recipe, 0)
        self._device.destroy_with(self, "cuGraphExecDestroy", graph)
        return graph

    def bind(self, launch: int, blocks: list[Block]) -> None:
        super().bind(launch, blocks)
        if self._graph is not None:
            # This changes later launches only, not one that is already queued.
            node = (self._handles[launch], byref(self._nodes[launch]))
            self._device.driver.call("cuGraphExecKernelNodeSetParams", self._graph, *node)

    def start(self) -> None:
        if self._graph is None:
            self._graph = self._instantiate()
        self._device.driver.call("cuGraphLaunch", self._graph, self._device.stream)


class CudaDevice(CompiledDevice):
    source_suffix = ".ll"
    binds_at_offsets = True
    driver_errors = (DriverError,)

    def __init__(self, driver: Driver, number: int) -> None:
        card = driver.get("cuDeviceGet", number, type=c_int)
        info, version = _device_info(driver, number), _version(driver, card)
        if version < targets.OLDEST_CARD:
            raise DeviceError(
                f"{info.description} ({info.features[0]}) is older than Maxwell (sm_50), the "
                "oldest that the cuda device runs on. Try the opencl or the webgpu device."
            )
        processors = _attribute(driver, card, Attribute.MULTIPROCESSORS)
        self._target = targets.target_for(version, driver.get("cuDriverGetVersion", type=c_int))
        if self._target == "sm_90a" and not settings.uses_hopper_instructions():
            self._target = "sm_80"
        most = _attribute(driver, card, Attribute.MOST_SHARED_MEMORY)
        of_an_sm = _attribute(driver, card, Attribute.SHARED_MEMORY_OF_AN_SM)
        super().__init__(info, targets.capabilities_for(self._target, processors, most, of_an_sm))
        self.driver = driver
        if _attribute(driver, card, Attribute.HAS_WATCHDOG):
            self.short_work = watchdog.short_work(processors)
        self.starts_kernels_early = self._target == "sm_90a"
        flags, is_shared = c_int(), c_int()
        driver.call("cuDevicePrimaryCtxGetState", card, byref(flags), byref(is_shared))
        self._context = driver.get("cuDevicePrimaryCtxRetain", card)
        self._dead: deque[tuple[str, int]] = deque()
        self.enter()
        if not is_shared.value:
            # A context reserves 1 KiB of stack for every thread that the card can hold. The driver
            # raises the limit by itself for a kernel that needs a stack, which few of ours do.
            driver.call("cuCtxSetLimit", STACK_SIZE_LIMIT, 0)
        self.stream = driver.get("cuStreamCreate", NON_BLOCKING_STREAM)
        self._uploader = Uploader(driver, self.stream)

    def enter(self) -> None:
        super().enter()
        self.driver.call("cuCtxSetCurrent", self._context)

    def destroy_with(self, owner: object, call: str, handle: int) -> None:
        """Destroy `handle` some time after `owner` has gone, when the GPU is known to be idle."""
        weakref.finalize(owner, self._dead.append, (call, handle)).atexit = False

    def spare_memory(self) -> int:
        return self.driver.get("cuMemGetInfo_v2", byref(c_size_t()), type=c_size_t)

    def allocate(self, size: int) -> int | None:
        try:
            return self.driver.get("cuMemAlloc_v2", size, type=c_uint64)
        except DriverError as error:
            if error.code == OUT_OF_MEMORY:
                return None
            raise

    def release(self, handle: int) -> None:
        self.wait()
        self.driver.call("cuMemFree_v2", handle)

    def write(self, block: Block, values: Array) -> None:
        self._uploader.send(block.handle, values)

    def clear(self, block: Block, size: int) -> None:
        self.driver.call("cuMemsetD8Async", block.handle, 0, size, self.stream)

    def read(self, block: Block, values: Array) -> None:
        place = values.ctypes.data
        self.driver.call("cuMemcpyDtoHAsync_v2", place, block.handle, values.nbytes, self.stream)
        self.wait()

    def copy_block(self, source: Block, target: Block) -> None:
        self.driver.call(
            "cuMemcpyDtoDAsync_v2", target.handle, source.handle, source.size, self.stream
        )

    def rest_of(self, block: Block, start: int) -> Block:
        return Block(block.handle + start, block.size - start)

    def wait(self) -> None:
        self.driver.call("cuStreamSynchronize", self.stream)
        while self._dead:
            self.driver.call(*self._dead.popleft())

    def render(self, kernel: Kernel) -> str:
        return nvptx.render(kernel, self.starts_kernels_early)

    def dialect(self) -> object:
        return self._target

    def _assemble(self, kernel: Kernel, text: bytes) -> bytes:
        """The driver's own compiler turns PTX into this card's machine code."""
        self.enter()  # this may be a new thread
        log = ctypes.create_string_buffer(_LOG_BYTES)
        options = (c_int * 2)(*ERROR_LOG_OPTIONS)
        values = (c_void_p * 2)(ctypes.addressof(log), _LOG_BYTES)
        call, linker, binary, size = self.driver.call, c_void_p(), c_void_p(), c_size_t()
        call("cuLinkCreate_v2", len(options), options, values, byref(linker))
        try:
            name = kernel.name.encode()
            call("cuLinkAddData_v2", linker, PTX_INPUT, text, len(text) + 1, name, 0, None, None)
            call("cuLinkComplete", linker, byref(binary), byref(size))
            return ctypes.string_at(binary, size.value)
        except DriverError as error:
            raise self.refused(kernel, f"{error} {log.value.decode()}") from error
        finally:
            call("cuLinkDestroy", linker)

    def build_all(self, sources: Sequence[tuple[Kernel, str]]) -> list[_Loaded]:
        kernels, machine = {source: x for x, source in sources}, targets.machine_for(self._target)

        def assemble(source: str, ptx: bytes) -> bytes:
            return self._assemble(kernels[source], ptx)

        target = f"{self.info.description} {self.info.driver} {self._target} {llvm.VERSION}"

        def build(new: list[str]) -> dict[str, bytes]:
            return compile_all(new, machine, usable_cores(), assemble)

        def load(binaries: list[bytes]) -> list[_Loaded]:
            return [*map(self._load, kernels.values(), binaries)]

        return cached_kernels([*kernels], target, build, load, (DriverError,))

    def _load(self, kernel: Kernel, binary: bytes) -> _Loaded:
        module = self.driver.get("cuModuleLoadData", binary)
        loaded = _Loaded(self.driver.get("cuModuleGetFunction", module, kernel.name.encode()))
        self.destroy_with(loaded, "cuModuleUnload", module)
        if shared := nvptx.shared_bytes(kernel):  # more than 48 KiB must be asked for
            self.driver.call(
                "cuFuncSetAttribute", loaded.function, MOST_DYNAMIC_SHARED_MEMORY, shared
            )
        return loaded

    def program(self, plan: Plan, functions: list[Function], *, replayed: bool) -> Program:
        if any(kernel.slices > 1 for kernel in plan.kernels):
            return _SlicedLaunches(self, plan, functions)
        return (_GraphLaunch if replayed else _Launches)(self, plan, functions)


def find_devices() -> list[DeviceInfo]:
    driver = load_driver()
    return [_device_info(driver, n) for n in range(driver.get("cuDeviceGetCount", type=c_int))]


def open_device(number: int) -> CudaDevice:
    return CudaDevice(load_driver(), number)
