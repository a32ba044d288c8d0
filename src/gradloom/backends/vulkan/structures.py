"""The structures of the Vulkan API that the device uses, as vulkan_core.h lays them out."""

import ctypes
from ctypes import c_char, c_char_p, c_float, c_size_t, c_ubyte
from ctypes import c_uint32 as u32
from ctypes import c_uint64 as u64
from ctypes import c_void_p as pointer
from typing import Any

handle = u64


class _Structure(ctypes.Structure):
    """A call or a pointer field that is given one of these gets its address, and keeps it alive."""

    structure_type: int | None = None
    pointers: frozenset[str] = frozenset()

    def __init__(self, **values: Any) -> None:
        for name in self.pointers & values.keys():
            if isinstance(values[name], ctypes.Structure | ctypes.Array):
                values[name] = ctypes.cast(ctypes.pointer(values[name]), pointer)
        if self.structure_type is not None:
            values["type"] = self.structure_type
        super().__init__(**values)

    @property
    def _as_parameter_(self) -> Any:
        return ctypes.byref(self)


def structure(structure_type: int | None, /, **fields: Any) -> Any:
    """A structure that has a type starts with it, and with a pointer to the next in a chain."""
    if structure_type is not None:
        fields = {"type": u32, "next": pointer} | fields
    members = {
        "_fields_": list(fields.items()),
        "structure_type": structure_type,
        "pointers": frozenset(name for name, type_ in fields.items() if type_ is pointer),
    }
    return type("Structure", (_Structure,), members)


def array(element: Any, values: Any) -> Any:
    return (element * len(values))(*values)


def chain(first: Any, *others: Any) -> Any:
    """Link structures through their `next` fields. The caller keeps them alive."""
    for earlier, later in zip((first, *others), (*others, None), strict=True):
        earlier.next = None if later is None else ctypes.addressof(later)
    return first


# What a physical device offers. Fields that start with an underscore stand for unused ones.

ExtensionProperties = structure(None, name=c_char * 256, version=u32)
QueueFamilyProperties = structure(None, flags=u32, count=u32, timestamp_bits=u32, _rest=u32 * 3)
Limits = structure(
    None,
    _images=u32 * 7,
    storage_buffer_range=u32,
    _counts=u32 * 3,
    _sizes=u64 * 2,
    _sets=u32 * 3,
    storage_buffers=u32,
    _graphics=u32 * 34,
    shared_memory=u32,
    _group_count=u32 * 3,
    group_threads=u32,
    group_size=u32 * 3,
    _viewports=u32 * 13,
    _alignments=u64 * 4,
    _framebuffers=u32 * 22,
    timestamp_period=c_float,
    _lines=u32 * 12,
    _copies=u64 * 3,
)
Properties = structure(
    1000059001,
    api_version=u32,
    driver_version=u32,
    vendor=u32,
    model=u32,
    device_type=u32,
    name=c_char * 256,
    pipeline_cache_uuid=c_ubyte * 16,
    limits=Limits,
    _sparse=u32 * 5,
)
IdProperties = structure(
    1000071004, uuid=c_ubyte * 16, _driver=c_ubyte * 16, luid=c_ubyte * 8, _nodes=u32, has_luid=u32
)
Maintenance3Properties = structure(1000168000, _descriptors=u32, largest_allocation=u64)
DriverProperties = structure(
    1000196000, id=u32, name=c_char * 256, version=c_char * 256, _conformance=u32
)
SubgroupProperties = structure(1000094000, size=u32, stages=u32, operations=u32, _quads=u32)
SubgroupSizeProperties = structure(
    1000225000, smallest=u32, largest=u32, most_in_group=u32, stages=u32
)
FloatControlsProperties = structure(
    1000197000,
    _independence=u32 * 2,
    # Each of these is for 16, 32 and 64 bits.
    keeps_special_values=u32 * 3,
    keeps_subnormals=u32 * 3,
    _flushes=u32 * 3,
    rounds_to_even=u32 * 3,
    _truncates=u32 * 3,
)
NvidiaCoreProperties = structure(1000154001, count=u32, _warps=u32)
AmdCoreProperties = structure(1000227000, _features=u32, count=u32)
CooperativeMatrixProperties = structure(
    1000506001, m=u32, n=u32, k=u32, a=u32, b=u32, c=u32, result=u32, saturates=u32, scope=u32
)
MemoryType = structure(None, flags=u32, heap=u32)
MemoryHeap = structure(None, size=u64, flags=u32)
MemoryProperties = structure(
    1000059006, type_count=u32, types=MemoryType * 32, heap_count=u32, heaps=MemoryHeap * 16
)
MemoryBudget = structure(1000237000, budget=u64 * 16, usage=u64 * 16)

Features = structure(1000059000, _core=u32 * 55)
Storage16BitFeatures = structure(1000083000, buffers=u32, _rest=u32 * 3)
Storage8BitFeatures = structure(1000177000, buffers=u32, _rest=u32 * 2)
Float16Features = structure(1000082000, float16=u32, _int8=u32)
SubgroupSizeFeatures = structure(1000225002, size_control=u32, full_subgroups=u32)
MemoryModelFeatures = structure(1000211000, memory_model=u32, _rest=u32 * 2)
CooperativeMatrixFeatures = structure(1000506000, matrices=u32, _robust=u32)
Bfloat16Features = structure(1000141000, bfloat16=u32, _dot_product=u32, matrices=u32)

# Instances, devices and queues.

ApplicationInfo = structure(
    0, name=c_char_p, version=u32, engine=c_char_p, engine_version=u32, api_version=u32
)
_NAMES = {"layer_count": u32, "layers": pointer, "extension_count": u32, "extensions": pointer}
InstanceCreateInfo = structure(1, flags=u32, application=pointer, **_NAMES)
QueueCreateInfo = structure(2, flags=u32, family=u32, count=u32, priorities=pointer)
DeviceCreateInfo = structure(
    3, flags=u32, queue_count=u32, queues=pointer, **_NAMES, features=pointer
)
SubmitInfo = structure(
    4,
    wait_count=u32,
    waits=pointer,
    wait_stages=pointer,
    count=u32,
    command_buffers=pointer,
    signal_count=u32,
    signals=pointer,
)
FenceCreateInfo = structure(8, flags=u32)
SemaphoreCreateInfo = structure(9, flags=u32)
QueryPoolCreateInfo = structure(11, flags=u32, query_type=u32, count=u32, statistics=u32)
CommandPoolCreateInfo = structure(39, flags=u32, family=u32)
CommandBufferAllocateInfo = structure(40, pool=handle, level=u32, count=u32)
CommandBufferBeginInfo = structure(42, flags=u32, inheritance=pointer)
MemoryBarrier = structure(46, earlier_access=u32, later_access=u32)

# Memory.

BufferCreateInfo = structure(
    12, flags=u32, size=u64, usage=u32, is_concurrent=u32, family_count=u32, families=pointer
)
MemoryRequirements = structure(None, size=u64, alignment=u64, type_bits=u32)
MemoryAllocateInfo = structure(5, size=u64, memory_type=u32)

# Pipelines and descriptors.

ShaderModuleCreateInfo = structure(16, flags=u32, size=c_size_t, code=c_char_p)
PipelineCacheCreateInfo = structure(17, flags=u32, size=c_size_t, data=c_char_p)
RequiredSubgroupSize = structure(1000225001, size=u32)
ShaderStageCreateInfo = structure(
    18, flags=u32, stage=u32, module=handle, name=c_char_p, specialisation=pointer
)
ComputePipelineCreateInfo = structure(
    29, flags=u32, stage=ShaderStageCreateInfo, layout=handle, base=handle, base_index=u32
)
PipelineLayoutCreateInfo = structure(
    30, flags=u32, count=u32, set_layouts=pointer, range_count=u32, ranges=pointer
)
SetLayoutBinding = structure(
    None, binding=u32, descriptor_type=u32, count=u32, stages=u32, samplers=pointer
)
SetLayoutCreateInfo = structure(32, flags=u32, count=u32, bindings=pointer)
DescriptorPoolSize = structure(None, descriptor_type=u32, count=u32)
DescriptorPoolCreateInfo = structure(33, flags=u32, most_sets=u32, count=u32, sizes=pointer)
DescriptorSetAllocateInfo = structure(34, pool=handle, count=u32, set_layouts=pointer)
UpdateTemplateEntry = structure(
    None, binding=u32, element=u32, count=u32, descriptor_type=u32, offset=c_size_t, stride=c_size_t
)
UpdateTemplateCreateInfo = structure(
    1000085000,
    flags=u32,
    count=u32,
    entries=pointer,
    template_type=u32,
    set_layout=handle,
    bind_point=u32,
    pipeline_layout=handle,
    set=u32,
)
