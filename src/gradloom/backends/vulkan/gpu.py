"""A logical Vulkan device, and the lifetimes of the objects that are made on it."""

import functools
import os
from ctypes import c_char_p, c_float
from typing import Any

from gradloom.backends.vulkan import structures as vk
from gradloom.backends.vulkan.adapters import Adapter
from gradloom.backends.vulkan.loader import Functions


class Gpu(Functions):
    def __init__(self, adapter: Adapter) -> None:
        self.adapter = adapter
        families = (adapter.compute_family, adapter.transfer_family)
        self.families = [family for family in families if family is not None]  # one queue of each
        priority = vk.array(c_float, [1.0])
        queues = [vk.QueueCreateInfo(family=x, count=1, priorities=priority) for x in self.families]
        description = vk.DeviceCreateInfo(
            queue_count=len(queues),
            queues=vk.array(vk.QueueCreateInfo, queues),
            extension_count=len(adapter.extensions),
            extensions=vk.array(c_char_p, [name.encode() for name in adapter.extensions]),
        )
        vk.chain(description, *adapter.enabled)
        self.handle = adapter.instance.get("vkCreateDevice", adapter.handle, description, None)
        super().__init__(functools.partial(adapter.instance.find_for_device, self.handle))
        self._process = os.getpid()
        self._alive: dict[tuple[str, int], None] = {}  # a set that keeps its order

    def create(self, kind: str, description: Any) -> int:
        """Call vkCreate<kind>. The object lives until `destroy` or `close`."""
        return self.own(kind, self.get(f"vkCreate{kind}", self.handle, description, None))

    def own(self, kind: str, handle: int) -> int:
        self._alive[kind, handle] = None
        return handle

    def destroy(self, kind: str, handle: int) -> None:
        del self._alive[kind, handle]
        function = "vkFreeMemory" if kind == "Memory" else f"vkDestroy{kind}"
        self.run(function, self.handle, handle, None)

    def finish(self) -> None:
        """Wait for all work. A lost device has none, and a forked child has no right to wait."""
        if os.getpid() == self._process:
            self.run("vkDeviceWaitIdle", self.handle)

    def close(self) -> None:
        if os.getpid() == self._process:
            self.finish()
            for kind, handle in reversed([*self._alive]):
                self.destroy(kind, handle)
            self.run("vkDestroyDevice", self.handle, None)
