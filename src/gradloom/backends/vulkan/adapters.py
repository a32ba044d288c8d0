"""Finds Vulkan's physical devices, and decides which of their optional features to use."""

import ctypes
import functools
from typing import Any

from gradloom.backends import vendors
from gradloom.backends.device import KIND_ORDER, DeviceInfo, DeviceKind
from gradloom.backends.vulkan import structures as vk
from gradloom.backends.vulkan.loader import VERSION_1_1, Instance, load_instance
from gradloom.dtypes import DType
from gradloom.kernel.capabilities import UNLIMITED, Capabilities, MatrixInterface, MatrixShape
from gradloom.render.spirv import Features

COMPUTE_STAGE = 0x20
_GRAPHICS_QUEUE, _COMPUTE_QUEUE, _TRANSFER_QUEUE = 0x1, 0x2, 0x4
_SHUFFLES = 0x11  # the basic subgroup operations, and shuffles
_SUBGROUP_SCOPE = 3
_FLOAT32 = 1
_OPERAND_TYPES = {0: DType.FLOAT16, 1000141000: DType.BFLOAT16}
_KINDS: dict[int, DeviceKind] = {2: "discrete", 4: "software"}
# A card that two drivers list goes to the one that is not here, or else to the earlier: AMD's own
# and AMDVLK after RADV, NVK after NVIDIA's, and last Dozen, which translates to DirectX.
_SECOND_CHOICE_DRIVERS = (1, 2, 24, 23)

# Only NVIDIA and AMD say how many multiprocessors there are. Too high a guess splits sums finer.
_ASSUMED_PROCESSORS = {"discrete": 32, "integrated": 16, "software": 4}
_LAVAPIPE_LOOP_TURNS = 65535  # it ends a thread's loops there without a word
_LARGEST_BINDING = 2**31  # so that an offset in bytes fits a signed integer
_MOST_BINDINGS = 64
# Smaller subgroups leave each thread more registers, but Intel's matrices need 16 threads.
_SMALLEST_SUBGROUP, _SMALLEST_SUBGROUP_WITH_MATRICES = 8, 16
# What Vulkan guarantees, except that it promises only four storage buffers, which is fewer than
# any desktop driver has.
_GUARANTEED = {
    "storage_buffer_range": 128 * 2**20,
    "storage_buffers": 8,
    "shared_memory": 16 * 1024,
    "group_threads": 128,
}

MEMORY_BUDGET = "VK_EXT_memory_budget"
_FLOAT_CONTROLS = "VK_KHR_shader_float_controls"
_SUBGROUP_SIZE = "VK_EXT_subgroup_size_control"
# Each extension with its structure of features, and those of them that kernels use.
_OPTIONAL_FEATURES = {
    "VK_KHR_8bit_storage": (vk.Storage8BitFeatures, ["buffers"]),
    "VK_KHR_shader_float16_int8": (vk.Float16Features, ["float16"]),
    _SUBGROUP_SIZE: (vk.SubgroupSizeFeatures, ["size_control", "full_subgroups"]),
    "VK_KHR_vulkan_memory_model": (vk.MemoryModelFeatures, ["memory_model"]),
    "VK_KHR_cooperative_matrix": (vk.CooperativeMatrixFeatures, ["matrices"]),
    "VK_KHR_shader_bfloat16": (vk.Bfloat16Features, ["bfloat16", "matrices"]),
}


class Adapter:
    """A physical device. A bare one is taken to have only what Vulkan 1.1 guarantees."""

    def __init__(self, instance: Instance, handle: int, *, is_bare: bool = False) -> None:
        self.instance, self.handle = instance, handle
        listed = instance.listed(
            "vkEnumerateDeviceExtensionProperties", vk.ExtensionProperties, handle, None
        )
        self.offered = {extension.name.decode() for extension in listed}
        self.properties = vk.Properties()
        instance.run("vkGetPhysicalDeviceProperties2", handle, self.properties)
        self.limits = self.properties.limits
        self.kind = _KINDS.get(self.properties.device_type, "integrated")
        self.driver = self._properties(vk.DriverProperties, "VK_KHR_driver_properties")
        self.families = instance.listed(
            "vkGetPhysicalDeviceQueueFamilyProperties",
            vk.QueueFamilyProperties,
            handle,
            has_status=False,
        )
        if is_bare:
            self.offered = set()
            for name, limit in _GUARANTEED.items():
                setattr(self.limits, name, limit)

        # What the logical device enables: extensions, and a chain of structures of features.
        self.extensions = [x for x in (MEMORY_BUDGET, _FLOAT_CONTROLS) if x in self.offered]
        self.enabled: list[Any] = []
        has_16_bit_storage = not is_bare and self._enable(vk.Storage16BitFeatures, ["buffers"])
        for extension, (structure, names) in _OPTIONAL_FEATURES.items():
            if extension in self.offered and self._enable(structure, names):
                self.extensions.append(extension)

        self.subgroup_sizes = self._properties(vk.SubgroupSizeProperties, _SUBGROUP_SIZE)
        subgroup = self._subgroup()
        has_float16 = "VK_KHR_shader_float16_int8" in self.extensions
        allows_matrices = subgroup > 1 and has_float16 and has_16_bit_storage
        self.matrices = self._matrices() if allows_matrices else ()
        floats = self._properties(vk.FloatControlsProperties, _FLOAT_CONTROLS)
        controls = (floats.keeps_special_values, floats.keeps_subnormals, floats.rounds_to_even)
        self.features = Features(
            subgroup=subgroup,
            has_8_bit_storage="VK_KHR_8bit_storage" in self.extensions,
            has_16_bit_storage=has_16_bit_storage,
            keeps_special_values=bool(floats.keeps_special_values[1]),
            rounds_float16=has_float16 and all(control[0] for control in controls),
            has_vulkan_memory_model=bool(self.matrices),
            is_subgroup_in_lockstep=self.kind == "software",
        )

    def _properties(self, structure: Any, extension: str | None = None) -> Any:
        """The structure filled in, or all zeros if its extension is not offered."""
        result = structure()
        if extension is None or extension in self.offered:
            first = vk.Properties(next=result)
            self.instance.run("vkGetPhysicalDeviceProperties2", self.handle, first)
        return result

    def _enable(self, structure: Any, names: list[str]) -> bool:
        """Use these features of the structure if the device has all of them, and no others."""
        offered = structure()
        self.instance.run("vkGetPhysicalDeviceFeatures2", self.handle, vk.Features(next=offered))
        if has_all := all(getattr(offered, name) for name in names):
            self.enabled.append(structure(**dict.fromkeys(names, 1)))
        return has_all

    def _subgroup(self) -> int:
        """The size of the full subgroups that pipelines can ask for, or 1 if they cannot."""
        subgroups, sizes = self._properties(vk.SubgroupProperties), self.subgroup_sizes
        is_usable = (
            _SUBGROUP_SIZE in self.extensions
            and subgroups.stages & COMPUTE_STAGE
            and subgroups.operations & _SHUFFLES == _SHUFFLES
        )
        if not is_usable:
            return 1
        size: int = subgroups.size
        if sizes.stages & COMPUTE_STAGE:
            has_matrices = "VK_KHR_cooperative_matrix" in self.extensions
            wanted = _SMALLEST_SUBGROUP_WITH_MATRICES if has_matrices else _SMALLEST_SUBGROUP
            size = min(max(sizes.smallest, wanted), sizes.largest)
        return size if size <= 64 else 1  # a workgroup may have as few as 64 threads

    def _matrices(self) -> tuple[MatrixShape, ...]:
        """The products of 16-bit floats that a subgroup sums in float32."""
        if not {"VK_KHR_cooperative_matrix", "VK_KHR_vulkan_memory_model"} <= {*self.extensions}:
            return ()
        listed = self.instance.listed(
            "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR",
            vk.CooperativeMatrixProperties,
            self.handle,
        )
        shapes = dict.fromkeys(
            MatrixShape(MatrixInterface.COOPERATIVE, x.m, x.n, x.k, _OPERAND_TYPES[x.a])
            for x in listed
            if x.a == x.b and x.a in _OPERAND_TYPES
            if x.c == x.result == _FLOAT32 and x.scope == _SUBGROUP_SCOPE and not x.saturates
        )
        has_bfloat16 = "VK_KHR_shader_bfloat16" in self.extensions
        return tuple(x for x in shapes if has_bfloat16 or x.operands is DType.FLOAT16)

    @property
    def compute_family(self) -> int | None:
        """A family of queues that compute, if possible one without graphics.

        Such a queue runs beside the desktop's, and takes less time between two launches.
        """
        computing = (n for n, x in enumerate(self.families) if x.flags & _COMPUTE_QUEUE)
        return min(computing, key=lambda n: self.families[n].flags & _GRAPHICS_QUEUE, default=None)

    @property
    def transfer_family(self) -> int | None:
        """A family of queues that only copy, which a card's copy engines serve."""
        kinds = _GRAPHICS_QUEUE | _COMPUTE_QUEUE | _TRANSFER_QUEUE
        only_copy = (n for n, x in enumerate(self.families) if x.flags & kinds == _TRANSFER_QUEUE)
        return next(only_copy, None)

    @property
    def card(self) -> bytes:
        """What identifies the hardware, whichever driver lists it."""
        identity = self._properties(vk.IdProperties)
        return bytes(identity.luid if identity.has_luid else identity.uuid)

    @functools.cached_property
    def counted_processors(self) -> int:
        """The multiprocessors or compute units, or 0 if the driver does not say."""
        nvidia = self._properties(vk.NvidiaCoreProperties, "VK_NV_shader_sm_builtins")
        amd = self._properties(vk.AmdCoreProperties, "VK_AMD_shader_core_properties2")
        return int(nvidia.count or amd.count)

    def memory_properties(self, budget: Any = None) -> Any:
        properties = vk.MemoryProperties(next=budget)
        self.instance.run("vkGetPhysicalDeviceMemoryProperties2", self.handle, properties)
        return properties

    def capabilities(self) -> Capabilities:
        limits, features, is_software = self.limits, self.features, self.kind == "software"
        most_threads = min(limits.group_threads, limits.group_size[0], 1024)
        if features.subgroup > 1 and self.subgroup_sizes.stages & COMPUTE_STAGE:
            most_threads = min(most_threads, features.subgroup * self.subgroup_sizes.most_in_group)
        threads = 256 if most_threads >= 256 else 64
        is_amd = self.properties.vendor == vendors.AMD
        largest_allocation = self._properties(vk.Maintenance3Properties).largest_allocation
        capabilities = Capabilities(
            has_workgroups=True,
            processors=self.counted_processors or _ASSUMED_PROCESSORS[self.kind],
            threads=threads,
            most_threads=1024 if most_threads == 1024 and not is_software else threads,
            group_memory=min(limits.shared_memory, 48 * 1024),
            opt_in_group_memory=limits.shared_memory,
            subgroup=features.subgroup,
            bindings=min(limits.storage_buffers, _MOST_BINDINGS),
            binding_bytes=min(limits.storage_buffer_range, largest_allocation, _LARGEST_BINDING),
            has_bytes=features.has_8_bit_storage,
            # Vulkan cannot ask for bfloat16 to be rounded to even, and NVIDIA's driver truncates.
            converts=frozenset({DType.FLOAT16} if features.rounds_float16 else ()),
            matrices=self.matrices,
            # In RDNA3, every 16 threads of a subgroup hold the whole of each operand.
            operand_copies=max(1, features.subgroup // 16) if is_amd else 1,
            has_approximate_maths=features.keeps_special_values,
            loop_turns=_LAVAPIPE_LOOP_TURNS if is_software else UNLIMITED,
            is_emulated=is_software,
            has_fast_maths=not features.keeps_special_values,
        )
        return vendors.with_vendors_figures(capabilities, self.properties.vendor)

    def describe(self, number: int) -> DeviceInfo:
        properties, driver, features = self.properties, self.driver, self.features
        memory = self.memory_properties()
        local_heaps = [heap.size for heap in memory.heaps[: memory.heap_count] if heap.flags & 1]
        # The number changes with every update, which a driver's own words may not.
        words = (driver.name + b" " + driver.version).decode(errors="replace").strip()
        shapes = dict.fromkeys(f"{x.m}x{x.n}x{x.k}" for x in self.matrices)
        return DeviceInfo(
            f"vulkan:{number}",
            properties.name.decode(errors="replace"),
            self.kind,
            max(local_heaps, default=None) if self.kind == "discrete" else None,
            f"{words or 'Vulkan'} ({properties.driver_version:#x})",
            (
                *([f"subgroups of {features.subgroup}"] if features.subgroup > 1 else []),
                *(["16-bit storage"] if features.has_16_bit_storage else []),
                *([f"matrices {' '.join(shapes)}"] if shapes else []),
            ),
        )


def _driver_rank(adapter: Adapter) -> int:
    is_second = adapter.driver.id in _SECOND_CHOICE_DRIVERS
    return 1 + _SECOND_CHOICE_DRIVERS.index(adapter.driver.id) if is_second else 0


def one_for_each_card(adapters: list[Adapter]) -> list[Adapter]:
    """Each card under its best driver, with the best kind of card first."""
    cards: dict[bytes, list[Adapter]] = {}
    for adapter in adapters:
        cards.setdefault(adapter.card, []).append(adapter)
    chosen = [min(listings, key=_driver_rank) for listings in cards.values()]
    return sorted(chosen, key=lambda adapter: KIND_ORDER.index(adapter.kind))


@functools.cache
def find_adapters(*, is_bare: bool) -> list[Adapter]:
    instance, usable = load_instance(), []
    for handle in instance.listed("vkEnumeratePhysicalDevices", ctypes.c_void_p, instance.handle):
        # A Vulkan 1.0 device has only the older function, whose structure starts at `api_version`.
        properties = vk.Properties()
        older = ctypes.addressof(properties) + vk.Properties.api_version.offset
        instance.run("vkGetPhysicalDeviceProperties", handle, older)
        if properties.api_version >= VERSION_1_1:
            usable.append(Adapter(instance, handle, is_bare=is_bare))
    return one_for_each_card([x for x in usable if x.compute_family is not None])
