"""Code for processors that are not here: other NVIDIA cards, AVX-512, SSE2 and Arm."""

import dataclasses
import functools
import itertools
import os
import re
import shutil
import subprocess
import sys
from unittest import mock

import hardware
import llvmlite.binding as binding
import numpy as np
import pytest
from hardware import assert_matches_reference, with_gradients
from oracle import normal

import gradloom as gl
from gradloom.backends import optimiser
from gradloom.backends.cpu.jit import Jit, Processor, this_processor
from gradloom.backends.cpu.workers import runtime_source
from gradloom.backends.cuda import targets
from gradloom.compiler.pipeline import make_plan
from gradloom.errors import UsageError
from gradloom.nn import functional as F
from gradloom.render import host, nvptx

WORKLOADS = ["mlp", "cnn", "gpt-10m"]
# Each target, with the first PTX version that has it and warp shuffles with a mask.
PTX_TARGETS = {"sm_52": "6.0", "sm_75": "6.5", "sm_80": "7.0", "sm_90a": "8.3"}


def cuda_sources(target, precision):
    card = targets.capabilities_for(target, 132, (64 if target == "sm_75" else 99) * 1024)
    plans = [make_plan(hardware.workload(x, precision), card, precision) for x in WORKLOADS]
    return {nvptx.render(kernel): kernel.name for plan in plans for kernel in plan.kernels}


# Targets differ in their matrix instructions, and hardly at all in f32.
@pytest.mark.parametrize(
    ("target", "precision"),
    [
        *(("sm_52", "f32"), ("sm_75", "f16"), ("sm_80", "bf16"), ("sm_90a", "bf16")),
        *(pytest.param(x, "f32", marks=pytest.mark.long) for x in ("sm_75", "sm_80", "sm_90a")),
        pytest.param("sm_90a", "f16", marks=pytest.mark.long),
    ],
)
def test_workloads_become_ptx(target, precision, tmp_path):
    """And machine code, where ptxas is installed. The newest starts at sm_75."""
    ptxas, card = shutil.which("ptxas"), max(target, "sm_75")
    for source, name in cuda_sources(target, precision).items():
        text = targets.to_ptx(source, target)
        assert f".version {PTX_TARGETS[target]}\n.target {target}\n" in text
        assert f".entry {name}(" in text
        assert ".extern .func" not in text, "No library is there to link with."
        if ptxas:
            (path := tmp_path / "kernel.ptx").write_text(text)
            command = [ptxas, "-O0", f"-arch={card}", path, "-o", tmp_path / "kernel.cubin"]
            result = subprocess.run(command, capture_output=True, text=True)
            assert result.returncode == 0, f"{name}: {result.stderr}"


def test_each_card_gets_a_target_that_it_runs():
    expected = {(5, 0): "sm_50", (6, 1): "sm_60", (7, 2): "sm_70", (7, 5): "sm_75"}
    expected |= {(8, 9): "sm_80", (9, 0): "sm_90a", (10, 0): "sm_80", (12, 0): "sm_80"}
    assert {card: targets.target_for(card, 13000) for card in expected} == expected
    assert (
        targets.target_for((9, 0), 12020) == "sm_80"
    )  # a driver too old for Hopper's instructions


LINUX_X86, AVX2_FEATURES = "x86_64-unknown-linux-gnu", "+avx,+avx2,+fma"
# Each with an instruction that only its vector code has. Apple's processors report no features.
PROCESSORS = {
    "linux arm": (
        Processor("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon"),
        r"fmla\s+v\d+\.4s",
    ),
    "macos arm": (Processor("arm64-apple-darwin23.0.0", "apple-m1", ""), r"fmla\.4s"),
    # On Windows, llvmlite asks for ELF objects.
    "windows": (Processor("x86_64-pc-windows-msvc-elf", "haswell", AVX2_FEATURES), r"vfmadd.*ymm"),
    "windows arm": (Processor("aarch64-pc-windows-msvc-elf", "generic", ""), r"fmla\s+v\d+\.4s"),
    "sse2": (Processor(LINUX_X86, "x86-64", ""), r"\smulps"),
    "avx512": (Processor(LINUX_X86, "skylake-avx512", f"{AVX2_FEATURES},+avx512f"), r"vfmadd.*zmm"),
}
GROWN_STACK = 64 * 1024  # by workers.ll
# SSE2 cannot round, so it calls these in the C library.
ROUNDING = {"floorf", "nearbyintf"}


@functools.cache
def small_step(name):
    """Between them, the two have every schedule that training uses."""
    if name == "cnn":
        return hardware.workload("cnn")
    tokens = np.zeros((4, 64), np.int32)
    with hardware.using(hardware.HOST):
        step = hardware.training_step(gl.models.GPT(65, 64, 1, 2, 64))
    return hardware.graph_of(step, tokens, tokens)


def assembly_of(source, processor):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    machine = processor.machine().create()
    return machine.emit_assembly(optimiser.optimised(source, machine))


def kernel_assemblies(step, processor):
    limits = {"lanes": processor.lanes, "vector_registers": processor.vector_registers}
    plan = make_plan(small_step(step), dataclasses.replace(hardware.AVX2, **limits))
    return {kernel.name: assembly_of(host.render(kernel), processor) for kernel in plan.kernels}


QUICK = {
    ("linux arm", "cnn"),
    ("macos arm", "gpt"),
    ("windows", "cnn"),
    ("sse2", "gpt"),
    ("avx512", "gpt"),
}


@pytest.mark.parametrize(
    ("name", "step"),
    [
        pytest.param(*pair, marks=[] if pair in QUICK else pytest.mark.long)
        for pair in itertools.product(PROCESSORS, ["cnn", "gpt"])
    ],
)
def test_a_training_step_compiles_for_other_processors(name, step):
    processor, instruction = PROCESSORS[name]
    for kernel, assembly in kernel_assemblies(step, processor).items():
        assert f"{kernel}:" in assembly
        if kernel.startswith(("matmul", "winograd", "attention")):
            assert re.search(instruction, assembly), kernel
        routine, _ = assembly.split(f"{kernel}:")  # the entry point follows, and calls it
        assert "routine:" in routine
        if re.search(r"^\s+(callq|blr?)\s", routine, re.MULTILINE):
            assert name == "sse2" and any(function in assembly for function in ROUNDING), kernel
        if name in ("windows arm", "macos arm"):
            assert not re.search(r"\b[wx]18\b", assembly), "The system keeps this register."
        if name == "windows":
            frames = re.findall(r"subq\s+\$(\d+), %rsp", assembly)
            assert sum(map(int, frames)) < GROWN_STACK - 4096, kernel
            # Its convention has the buffers in rcx, and a callee restore the registers from xmm6.
            assert "(%rcx)" in assembly, kernel
            assert "%ymm6" not in assembly or re.search(r"mov\w+\s+%xmm6, .*%r[sb]p", assembly)


@pytest.mark.parametrize("name", PROCESSORS)
def test_the_runtime_compiles_for_other_processors(name):
    processor, _ = PROCESSORS[name]
    assembly = assembly_of(runtime_source(processor), processor)
    assert "work:" in assembly and "grow_stack:" in assembly
    assert "chkstk" not in assembly and "__aarch64_" not in assembly, "No library is there."


@pytest.mark.skipif(sys.platform == "win32", reason="llvmlite has no such linker for Windows")
def test_the_linker_that_arm_uses():
    with mock.patch.object(Processor, "needs_jit_link", True):
        assert_matches_reference(hardware.cpu(), lambda x: [gl.exp(x) @ x.T], normal(9, 20))


@pytest.mark.skipif(sys.platform != "linux", reason="Linux calls functions as macOS does.")
def test_kernels_for_macos_link_and_run(monkeypatch):
    """Mach-O has its own relocations, and an underscore before each name."""
    processor = this_processor()
    if processor.needs_jit_link:
        # That linker, if made for macOS, asks the process for Apple's unwinder.
        link = Jit(processor).link
        monkeypatch.setattr(Jit, "link", lambda _, code, name: link(code, f"_{name}"))
    architecture = "x86_64" if processor.is_x86 else "arm64"
    device = hardware.cpu(processor=processor._replace(triple=f"{architecture}-apple-darwin23.0.0"))
    layers = hardware.with_gradients(lambda x, w: F.softmax(gl.tanh(x @ w), -1) @ w.T)
    assert_matches_reference(device, layers, normal(9, 20), normal(20, 12) / 4)


@pytest.mark.parametrize(("limit", "lanes", "barred"), [("avx2", 8, "zmm"), ("sse2", 4, "ymm")])
def test_a_limit_on_the_instructions(monkeypatch, limit, lanes, barred):
    processor = PROCESSORS["avx512"][0].within(limit)
    assert (processor.lanes, processor.vector_registers) == (lanes, 16)
    graph = hardware.graph_of(lambda a, b: a @ b, normal(64, 64), normal(64, 64))
    (kernel,) = make_plan(graph, hardware.AVX2).kernels
    assert barred not in assembly_of(host.render(kernel), processor)
    assert not PROCESSORS["sse2"][0].within(limit).has("avx")
    with pytest.raises(UsageError, match="for x86 processors"):
        PROCESSORS["linux arm"][0].within(limit)
    monkeypatch.setenv("GRADLOOM_INSTRUCTIONS", limit.upper())
    with pytest.raises(UsageError, match="must be avx2 or sse2"):
        this_processor()


@pytest.fixture(scope="module", params=["sse2", "like avx512", "like arm"])
def other_cpu(request):
    """LLVM splits a vector that is wider than this processor's, so any schedule can run here."""
    if request.param != "sse2":
        return hardware.cpu(lanes=16 if "avx512" in request.param else 4, vector_registers=32)
    if not this_processor().is_x86:
        pytest.skip("SSE2 needs an x86 processor.")
    with mock.patch.dict(os.environ, GRADLOOM_INSTRUCTIONS="sse2"):
        device = hardware.cpu()
    assert device.capabilities.lanes == 4
    return device


def maps(x, counts):
    waves = gl.sin(x * 9) + gl.exp(x) * gl.tanh(x) + gl.log(abs(x) + 1)
    return [waves, gl.floor(x * 5), gl.round(x * 5), counts * counts // 7, (counts > 9) & (x > 0)]


def convolution(images, weights):
    return F.max_pool2d(F.conv2d(images, weights / 8, stride=(1, 2), padding=1), 2)


CASES = {
    "maps": (maps, normal(7, 37), np.arange(7 * 37).reshape(7, 37).astype(np.uint8)),
    "reductions": (lambda x: [F.softmax(x, -1), x.sum(0), x.argmax(1), x.var()], normal(41, 277)),
    "matmul": (with_gradients(lambda a, b: a @ b / 20), normal(37, 401), normal(401, 67)),
    "thin matmul": (lambda a, b: [a @ b.T, b @ a[0]], normal(19, 33), normal(3, 33)),
    "convolution": (with_gradients(convolution), normal(3, 9, 11, 17), normal(19, 3, 3, 17)),
    "embedding": (with_gradients(lambda table, i: table[i]), normal(11, 35), np.arange(29) % 11),
}


@pytest.mark.parametrize("name", CASES)
def test_other_vector_widths_give_right_answers(other_cpu, name):
    assert_matches_reference(other_cpu, *CASES[name])


def test_a_product_of_several_blocks_and_slabs():
    """In each of the three layouts, and with a last strip that overlaps the one before it."""
    product = with_gradients(lambda a, b: a @ b.T / 20)
    assert_matches_reference(hardware.cpu(3), product, normal(203, 450), normal(221, 450))
