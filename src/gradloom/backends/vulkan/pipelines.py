"""Compute pipelines, their cache on disk, and the descriptor sets that bind their buffers."""

import contextlib
import ctypes
import functools
import threading
import weakref
from collections.abc import Sequence
from ctypes import byref, c_size_t, c_uint64
from typing import Any

from gradloom.backends.cache import digest, read_entry, write_entry
from gradloom.backends.pool import Block
from gradloom.backends.vulkan import structures as vk
from gradloom.backends.vulkan.adapters import COMPUTE_STAGE
from gradloom.backends.vulkan.gpu import Gpu
from gradloom.backends.vulkan.loader import VulkanError
from gradloom.backends.vulkan.memory import DESCRIPTOR
from gradloom.backends.vulkan.queue import Queue
from gradloom.kernel.plan import Kernel
from gradloom.render import spirv

_UNIFORM_BUFFER, _STORAGE_BUFFER = 6, 7
_REQUIRE_FULL_SUBGROUPS = 0x2
_DISPATCH_BASE = 0x10  # a launch may be dispatched in slices
_FIRST_SETS = 16


class Layout:
    """The bindings of all kernels whose parameters are uniform in the same places."""

    def __init__(self, gpu: Gpu, are_uniform: tuple[bool, ...]) -> None:
        self._gpu, self._are_uniform = gpu, are_uniform
        self._types = [_UNIFORM_BUFFER if x else _STORAGE_BUFFER for x in are_uniform]
        bindings, entries = [], []
        for number, type_ in enumerate(self._types):
            common = {"binding": number, "descriptor_type": type_, "count": 1}
            bindings.append(vk.SetLayoutBinding(**common, stages=COMPUTE_STAGE))
            entries.append(vk.UpdateTemplateEntry(**common, offset=number * DESCRIPTOR.size))
        count = len(bindings)
        self._set_layout = gpu.create(
            "DescriptorSetLayout",
            vk.SetLayoutCreateInfo(count=count, bindings=vk.array(vk.SetLayoutBinding, bindings)),
        )
        self._template = gpu.create(
            "DescriptorUpdateTemplate",
            vk.UpdateTemplateCreateInfo(
                count=count,
                entries=vk.array(vk.UpdateTemplateEntry, entries),
                set_layout=self._set_layout,
            ),
        )
        set_layouts = vk.array(c_uint64, [self._set_layout])
        self.handle = gpu.create(
            "PipelineLayout", vk.PipelineLayoutCreateInfo(count=1, set_layouts=set_layouts)
        )
        self.spare_sets: list[int] = []  # which no command buffer uses
        self._set_count = 0

    def set_for(self, blocks: Sequence[Block]) -> int:
        """A descriptor set that binds these blocks."""
        if not self.spare_sets:
            self._double_sets()
        gpu, taken = self._gpu, self.spare_sets.pop()
        pairs = zip(blocks, self._are_uniform, strict=True)
        data = b"".join([block.handle.descriptors[is_uniform] for block, is_uniform in pairs])
        gpu.run("vkUpdateDescriptorSetWithTemplate", gpu.handle, taken, self._template, data)
        return taken

    def _double_sets(self) -> None:
        gpu, count = self._gpu, max(self._set_count, _FIRST_SETS)
        sizes = [
            vk.DescriptorPoolSize(descriptor_type=type_, count=count * self._types.count(type_))
            for type_ in set(self._types)
        ]
        description = vk.DescriptorPoolCreateInfo(
            most_sets=count, count=len(sizes), sizes=vk.array(vk.DescriptorPoolSize, sizes)
        )
        request = vk.DescriptorSetAllocateInfo(
            pool=gpu.create("DescriptorPool", description),
            count=count,
            set_layouts=vk.array(c_uint64, [self._set_layout] * count),
        )
        sets = (c_uint64 * count)()
        gpu.call("vkAllocateDescriptorSets", gpu.handle, request, sets)
        self.spare_sets += sets
        self._set_count += count


class Pipeline:
    def __init__(self, handle: int, layout: Layout) -> None:
        self.handle, self.layout = handle, layout


class Pipelines:
    """Builds pipelines, on several threads at once."""

    flags = _DISPATCH_BASE

    def __init__(self, queue: Queue) -> None:
        self._queue, self._gpu = queue, queue.gpu
        self._layouts: dict[tuple[bool, ...], Layout] = {}
        self._lock = threading.Lock()

    def build(self, kernel: Kernel, source: str) -> Pipeline:
        gpu, adapter = self._gpu, self._gpu.adapter
        are_uniform = tuple(parameter.is_uniform for parameter in kernel.parameters)
        with self._lock:
            if are_uniform not in self._layouts:
                self._layouts[are_uniform] = Layout(gpu, are_uniform)
        layout, code = self._layouts[are_uniform], spirv.assemble(source)
        stage: dict[str, Any] = {"stage": COMPUTE_STAGE, "name": b"main"}
        if spirv.uses_subgroups(source):
            stage["flags"] = _REQUIRE_FULL_SUBGROUPS
            if adapter.subgroup_sizes.stages & COMPUTE_STAGE:
                stage["next"] = vk.RequiredSubgroupSize(size=adapter.features.subgroup)
        module = gpu.create("ShaderModule", vk.ShaderModuleCreateInfo(size=len(code), code=code))
        try:
            description = vk.ComputePipelineCreateInfo(
                flags=self.flags,
                stage=vk.ShaderStageCreateInfo(module=module, **stage),
                layout=layout.handle,
            )
            handle = self._create_or_load(description, source)
        finally:
            gpu.destroy("ShaderModule", module)
        pipeline = Pipeline(gpu.own("Pipeline", handle), layout)
        destroy = functools.partial(gpu.destroy, "Pipeline", handle)
        weakref.finalize(pipeline, self._queue.clean_ups.append, destroy).atexit = False
        return pipeline

    def _create_or_load(self, description: Any, source: str) -> int:
        """Each kernel has its own pipeline cache, so that processes never have to merge them."""
        properties = self._gpu.adapter.properties
        driver = properties.vendor, properties.model, properties.driver_version
        key = digest(repr(driver), bytes(properties.pipeline_cache_uuid).hex(), source)
        if (stored := read_entry("kernels", key)) is not None:
            # A driver should ignore data that it cannot use, but it may fail instead.
            with contextlib.suppress(VulkanError):
                return self._create(description, key, stored)
        return self._create(description, key, None)

    def _create(self, description: Any, key: str, stored: bytes | None) -> int:
        gpu = self._gpu
        contents = vk.PipelineCacheCreateInfo(size=len(stored or b""), data=stored)
        cache = gpu.create("PipelineCache", contents)
        try:
            handle = gpu.get("vkCreateComputePipelines", gpu.handle, cache, 1, description, None)
            if stored is None:
                size = c_size_t()
                gpu.call("vkGetPipelineCacheData", gpu.handle, cache, byref(size), None)
                data = ctypes.create_string_buffer(size.value)
                gpu.call("vkGetPipelineCacheData", gpu.handle, cache, byref(size), data)
                write_entry("kernels", key, data.raw[: size.value])
            return handle
        finally:
            gpu.destroy("PipelineCache", cache)
