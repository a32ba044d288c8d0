"""Prints the registers and spills of each kernel of a workload, as a GPU's compiler makes it.

    python -m benchmarks.registers mlp,cnn,gpt-10m --amd navi21
    python -m benchmarks.registers mlp,cnn,gpt-10m --intel tgllp --precision f32,bf16,f16

With --amd, Mesa's Vulkan driver RADV compiles for a card that need not be there: polaris10 and
vega10 are GCN, navi21 is RDNA2, and navi31 (gfx1100 before Mesa 24) is RDNA3. With --intel, Intel's
offline compiler ocloc compiles the OpenCL kernels: tgllp is Tiger Lake, and skl Skylake. With
neither, the Vulkan driver of the GPU at hand does.

Nothing runs. It exits with 1 if any kernel spills.
"""

import argparse
import ctypes
import dataclasses
import functools
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import gradloom as gl
from benchmarks.neighbours import find_workload
from benchmarks.options import PRECISIONS, names_from, positive, workload_names
from benchmarks.ours import Training
from benchmarks.workloads import LanguageModel
from gradloom.backends import vendors
from gradloom.backends.reference import HOST
from gradloom.backends.vulkan import structures as vk
from gradloom.backends.vulkan.adapters import find_adapters
from gradloom.backends.vulkan.gpu import Gpu
from gradloom.backends.vulkan.pipelines import Pipelines
from gradloom.backends.vulkan.queue import Queue
from gradloom.compiler.pipeline import make_plan
from gradloom.render import opencl, spirv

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
# The names in RADV, then in NVIDIA's driver, and last ours for what ocloc reports.
SPILLS = ("Spilled VGPRs", "Spilled SGPRs", "Scratch size", "Stack Size", "Spilled GRFs")
SHOWN = ("VGPRs", "Subgroups per SIMD", "Register Count", "SIMD width", *SPILLS)

# What OpenCL says of the Iris Xe in a Tiger Lake processor. Its type is CL_DEVICE_TYPE_GPU.
IRIS_XE = SimpleNamespace(
    name="Intel(R) Iris(R) Xe Graphics",
    vendor_id=vendors.INTEL,
    type=4,
    host_unified_memory=True,
    max_compute_units=96,
    max_work_group_size=512,
    local_mem_size=64 * 1024,
    max_parameter_size=2048,
    max_mem_alloc_size=2**32 - 8192,
)
OPENCL_OPTIONS = "-cl-std=CL1.2 -w -cl-fp32-correctly-rounded-divide-sqrt"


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
            Training(workload, workload.batch, precision=precision).step()
    except Traced as traced:
        return traced.args[0]


class VulkanInspector:
    """Compiles kernels for one adapter, and asks the driver what became of them."""

    def __init__(self, amd_family):
        if amd_family:
            os.environ["RADV_FORCE_FAMILY"] = amd_family
        adapters = find_adapters(is_bare=False)
        usable = [x for x in adapters if "VK_KHR_pipeline_executable_properties" in x.offered]
        usable = [x for x in usable if not amd_family or x.driver.name == b"radv"]
        if not usable:
            sys.exit("No driver reports on its pipelines. For --amd, install mesa-vulkan-drivers.")
        adapter, info = usable[0], usable[0].describe(0)
        self.title = f"{info.description}, {info.driver}: {', '.join(info.features)}"
        self.capabilities = adapter.capabilities()
        adapter.extensions.append("VK_KHR_pipeline_executable_properties")
        adapter.enabled.append(StatisticsFeatures(statistics=1))
        self._gpu = Gpu(adapter)
        self._pipelines = Pipelines(Queue(self._gpu, self._gpu.families[0]))
        self._pipelines.flags |= CAPTURE_STATISTICS

    def statistics(self, kernel):
        gpu = self._gpu
        # A pipeline from the cache would have no statistics.
        no_cache = {"read_entry": lambda *_: None, "write_entry": lambda *_: None}
        with mock.patch.multiple(Pipelines.__module__, **no_cache):
            pipeline = self._pipelines.build(kernel, spirv.render(kernel, gpu.adapter.features))
        executable = ExecutableInfo(pipeline=pipeline.handle)
        listed = gpu.listed(
            "vkGetPipelineExecutableStatisticsKHR", Statistic, gpu.handle, executable
        )
        return {statistic.name.decode(): statistic.value for statistic in listed}


class IntelInspector:
    """Compiles the kernels that an Iris Xe gets through OpenCL, for one of Intel's GPUs."""

    def __init__(self, chip):
        from gradloom.backends.opencl.device import capabilities_of

        if not shutil.which("ocloc"):
            sys.exit("--intel needs ocloc on the PATH. Debian has it in intel-opencl-icd.")
        self.title, self.capabilities = f"Intel {chip}, ocloc", capabilities_of(IRIS_XE)
        self._compile = functools.cache(functools.partial(compile_with_ocloc, chip))

    def statistics(self, kernel):
        return self._compile(opencl.render(kernel))


def compile_with_ocloc(chip, source):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.cl").write_text(source)
        command = ["ocloc", "compile", "-file", "kernel.cl", "-device", chip, "--format", "zebin"]
        command += ["-options", OPENCL_OPTIONS]
        finished = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        log = finished.stdout + finished.stderr
        if finished.returncode:
            sys.exit(f"ocloc could not compile for {chip}:\n{log}")
        binary = next(Path(folder).glob("*.bin")).read_bytes()
    # A binary in this format describes its kernel in YAML. Only the log counts spilled registers.
    scratch = re.findall(rb"type: +scratch\s+usage: +\w+\s+size: +(\d+)", binary)
    return {
        "SIMD width": int(re.search(rb"simd_size: +(\d+)", binary)[1]),
        "Scratch size": sum(map(int, scratch)),
        "Spilled GRFs": sum(map(int, re.findall(r"spilled around (\d+)", log))),
    }


def print_workload(inspector, name, precision, layers):
    """Returns how many kernels spill."""
    workload = find_workload(name)
    if layers and isinstance(workload, LanguageModel):
        workload = dataclasses.replace(workload, layers=layers)
    kernels = make_plan(graph_of(workload, precision), inspector.capabilities, precision).kernels
    rows = [inspector.statistics(kernel) for kernel in kernels]
    if not any(column in rows[0] for column in SPILLS):
        sys.exit(f"This driver does not report spills, only: {', '.join(rows[0])}.")
    columns = [column for column in SHOWN if column in rows[0]]
    print(*columns, "kernel", sep="  ")
    for kernel, row in zip(kernels, rows, strict=True):
        print(*(f"{row[column]:{len(column)}}" for column in columns), kernel.name, sep="  ")
    spilling = sum(any(row.get(column) for column in SPILLS) for row in rows)
    print(f"{name} in {precision}: {spilling} of {len(kernels)} kernels spill\n", flush=True)
    return spilling


def main():
    parser = argparse.ArgumentParser(
        "python -m benchmarks.registers",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("workloads", type=workload_names, help="for example mlp,cnn")
    add("--precision", type=names_from(PRECISIONS[:3]), default="f32", help="for example f32,f16")
    add("--layers", type=positive(int), help="of a GPT. Equal layers share kernels, so 1 is quick")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--amd", metavar="FAMILY", help="compile with RADV for this chip, not for the GPU at hand")
    add("--intel", metavar="CHIP", help="compile with ocloc for this chip")
    arguments = parser.parse_args()
    chip = arguments.intel
    inspector = IntelInspector(chip) if chip else VulkanInspector(arguments.amd)
    print(f"{inspector.title}\n")
    counts = [
        print_workload(inspector, name, precision, arguments.layers)
        for name in arguments.workloads
        for precision in arguments.precision
    ]
    sys.exit(any(counts))


if __name__ == "__main__":
    main()
