"""Code for processors that are not here: other NVIDIA cards, AVX-512, SSE2 and Arm."""

import functools
import re
import shutil
import subprocess
from unittest import mock

import hardware
import llvmlite.binding as binding
import numpy as np
import pytest
from hardware import assert_matches_reference, with_gradients
from oracle import normal

import gradloom as gl
from gradloom.backends import llvm
from gradloom.backends.cpu.jit import Processor, this_processor
from gradloom.backends.cpu.workers import SCRATCH_BYTES, runtime_source
from gradloom.backends.cuda import ptx
from gradloom.backends.reference import ReferenceDevice
from gradloom.compiler.pipeline import make_plan
from gradloom.kernel.capabilities import Capabilities
from gradloom.nn import functional as F
from gradloom.render import host, nvptx

WORKLOADS = ["mlp", "cnn", "gpt-10m"]
# Each target, with the first PTX version that has it and warp shuffles with a mask.
PTX_TARGETS = {"sm_52": "6.0", "sm_75": "6.3", "sm_80": "7.0", "sm_90a": "8.3"}


@functools.cache
def cuda_sources():
    plans = [make_plan(hardware.workload(name), hardware.LARGE_CARD) for name in WORKLOADS]
    return {nvptx.render(kernel): kernel.name for plan in plans for kernel in plan.kernels}


def tensor_core_sources(target):
    if target not in ("sm_80", "sm_90a"):
        return {}
    card = ptx.with_tensor_cores(hardware.LARGE_CARD, 99 * 1024, has_warpgroups=target == "sm_90a")
    with mock.patch.object(ReferenceDevice, "fuses_attention", return_value=True):
        plans = [make_plan(hardware.workload.__wrapped__(name), card) for name in WORKLOADS]
    return {nvptx.render(kernel): kernel.name for plan in plans for kernel in plan.kernels}


@pytest.mark.parametrize("target", PTX_TARGETS)
def test_workloads_become_ptx(target, tmp_path):
    """And machine code, where ptxas is installed. The newest starts at sm_75."""
    ptxas, card = shutil.which("ptxas"), max(target, "sm_75")
    for source, name in (cuda_sources() | tensor_core_sources(target)).items():
        text = ptx.to_ptx(source, target)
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
    assert {card: ptx.target_for(card, 13000) for card in expected} == expected
    assert ptx.target_for((9, 0), 12020) == "sm_80"  # a driver too old for Hopper's instructions


# Each with an instruction that only its vector code has.
PROCESSORS = {
    "arm": (Processor("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon"), r"fmla\s+v\d+\.4s"),
    "avx512": (
        Processor("x86_64-unknown-linux-gnu", "skylake-avx512", "+avx,+avx2,+fma,+avx512f"),
        r"vfmadd\d+ps.*zmm",
    ),
}


@pytest.mark.parametrize("name", PROCESSORS)
def test_kernels_and_the_runtime_compile_for_other_processors(name):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    processor, instruction = PROCESSORS[name]
    machine = processor.machine()
    capabilities = Capabilities(
        has_workgroups=False,
        processors=8,
        lanes=processor.lanes,
        vector_registers=processor.vector_registers,
        group_memory=SCRATCH_BYTES,
    )
    assert "work:" in machine.emit_assembly(llvm.optimised(runtime_source(processor), machine))
    for kernel in make_plan(hardware.workload("cnn"), capabilities).kernels:
        assembly = machine.emit_assembly(llvm.optimised(host.render(kernel), machine))
        assert f"{kernel.name}:" in assembly
        assert not kernel.name.startswith("matmul") or re.search(instruction, assembly)


@pytest.fixture(scope="module", params=["sse2", "like avx512", "like arm"])
def other_cpu(request):
    """LLVM splits a vector that is wider than this processor's, so any schedule can run here."""
    if request.param != "sse2":
        return hardware.cpu(lanes=16 if "avx512" in request.param else 4, vector_registers=32)
    if not (here := this_processor()).is_x86:
        pytest.skip("SSE2 needs an x86 processor.")
    return hardware.cpu(processor=Processor(here.triple, "x86-64", "+sse2"))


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
