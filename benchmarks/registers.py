"""Prints the registers and spills of each kernel of a workload, as a Vulkan driver compiles it.

    python -m benchmarks.registers mlp,cnn,gpt-10m --amd navi21

With --amd, Mesa's driver RADV compiles for a card that need not be there: navi21 is RDNA2, and
navi31 (gfx1100 before Mesa 24) is RDNA3. Nothing runs. It exits with 1 if any kernel spills.
"""

import argparse
import contextlib
import ctypes
import os
import sys
from unittest import mock

import gradloom as gl
from benchmarks.neighbours import find_workload
from benchmarks.options import PRECISIONS, workload_names
from benchmarks.ours import make_step
from gradloom.backends.reference import HOST
from gradloom.backends.vulkan import structures as vk
from gradloom.backends.vulkan.adapters import find_adapters
from gradloom.backends.vulkan.gpu import Gpu
from gradloom.backends.vulkan.pipelines import Pipelines
from gradloom.backends.vulkan.queue import Queue
from gradloom.compiler.pipeline import make_plan
from gradloom.render import spirv

# From VK_KHR_pipeline_executable_properties.
CAPTURE_STATISTICS = 0x40
StatisticsFeatures = vk.structure(1000269000, statistics=ctypes.c_uint32)
ExecutableInfo = vk.structure(1000269003, pipeline=ctypes.c_uint64, index=ctypes.c_uint32)
Statistic = vk.structure(
    1000269004,
    name=ctypes.c_char * 256,
    description=ctypes.c_char * 256,
    format=ctypes.c_uint32,
    value=ctypes.c_uint64,
)
# The names in RADV, and then in NVIDIA's driver.
SPILLS = ("Spilled VGPRs", "Spilled SGPRs", "Scratch size", "Stack Size")
SHOWN = ("VGPRs", "Subgroups per SIMD", "Register Count", *SPILLS)


class Traced(Exception):
    """Carries a step's graph out of gl.compile, before anything runs."""


def graph_of(workload, precision):
    prepare = HOST.prepare

    def intercept(graph, *, replayed, precision="f32"):
        if replayed:
            raise Traced(graph)
        return prepare(graph, replayed=False)

    gl.use_device("reference")
    offering = mock.patch.object(type(HOST), "precisions", (precision,))
    try:
        with offering, mock.patch.object(HOST, "prepare", intercept):
            make_step(workload, find_workload(workload).batch, precision)()
    except Traced as traced:
        return traced.args[0]


class Inspector:
    """Compiles kernels for one adapter, and asks the driver what became of them."""

    def __init__(self, adapter):
        adapter.extensions.append("VK_KHR_pipeline_executable_properties")
        adapter.enabled.append(StatisticsFeatures(statistics=1))
        self._gpu = Gpu(adapter)
        self._pipelines = Pipelines(Queue(self._gpu, self._gpu.families[0]))
        self._pipelines.flags |= CAPTURE_STATISTICS

    def statistics(self, kernel):
        gpu = self._gpu
        with mock.patch.object(self._pipelines, "_disk_cache", lambda _: contextlib.nullcontext()):
            pipeline = self._pipelines.build(kernel, spirv.render(kernel, gpu.adapter.features))
        executable = ExecutableInfo(pipeline=pipeline.handle)
        listed = gpu.listed(
            "vkGetPipelineExecutableStatisticsKHR", Statistic, gpu.handle, executable
        )
        return {statistic.name.decode(): statistic.value for statistic in listed}


def print_workload(inspector, capabilities, workload, precision):
    """Returns how many kernels spill."""
    kernels = make_plan(graph_of(workload, precision), capabilities, precision).kernels
    rows = [inspector.statistics(kernel) for kernel in kernels]
    if not any(name in rows[0] for name in SPILLS):
        sys.exit(f"This driver does not report spills, only: {', '.join(rows[0])}.")
    columns = [name for name in SHOWN if name in rows[0]]
    print(*columns, "kernel", sep="  ")
    for kernel, row in zip(kernels, rows, strict=True):
        print(*(f"{row[name]:{len(name)}}" for name in columns), kernel.name, sep="  ")
    spilling = sum(any(row.get(name) for name in SPILLS) for row in rows)
    print(f"{workload} in {precision}: {spilling} of {len(kernels)} kernels spill\n", flush=True)
    return spilling


def main():
    parser = argparse.ArgumentParser(
        "python -m benchmarks.registers",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("workloads", type=workload_names, help="for example mlp,cnn")
    add("--precision", choices=PRECISIONS[:3], default="f32", help="default: %(default)s")
    add("--amd", metavar="FAMILY", help="compile with RADV for this chip, not for the GPU at hand")
    arguments = parser.parse_args()
    if arguments.amd:
        os.environ["RADV_FORCE_FAMILY"] = arguments.amd
    adapters = find_adapters(is_bare=False)
    usable = [x for x in adapters if "VK_KHR_pipeline_executable_properties" in x.offered]
    usable = [x for x in usable if not arguments.amd or x.driver.name == b"radv"]
    if not usable:
        sys.exit("No driver here reports on its pipelines. For --amd, install mesa-vulkan-drivers.")
    info, capabilities = usable[0].describe(0), usable[0].capabilities()
    print(f"{info.description}, {info.driver}: {', '.join(info.features)}\n")
    inspector = Inspector(usable[0])
    counts = [
        print_workload(inspector, capabilities, workload, arguments.precision)
        for workload in arguments.workloads
    ]
    sys.exit(any(counts))


if __name__ == "__main__":
    main()
