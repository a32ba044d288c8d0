"""Kernels in SPIR-V 1.3, for Vulkan.

`render` writes assembly text in the syntax of Khronos's `spirv-as`, which people can read, and
`assemble` turns that text into the words that a driver takes. Neither needs a tool.
"""

from gradloom.render.spirv.assembler import assemble
from gradloom.render.spirv.module import Features
from gradloom.render.spirv.writer import render, uses_subgroups

__all__ = ["Features", "assemble", "render", "uses_subgroups"]
