"""The SPIR-V renderer and its assembler, against Khronos's assembler and validator."""

import dataclasses
import re

import hardware
import numpy as np
import pytest
import spirv_tools
from matrix_simulator import with_matrices

from gradloom.compiler.pipeline import make_plan
from gradloom.dtypes import DType
from gradloom.nn import functional as F
from gradloom.render import spirv

pytestmark = spirv_tools.needed

EVERYTHING = spirv.Features(32, True, True, True, True, True)
LARGE_CARD = dataclasses.replace(
    hardware.SMALLEST_WEBGPU,
    processors=132,
    subgroup=32,
    bindings=64,
    has_bytes=True,
    converts=frozenset({DType.FLOAT16}),
    has_approximate_maths=True,
    has_fast_maths=False,
)
DEVICES = {"bare": (hardware.SMALLEST_WEBGPU, spirv.Features()), "full": (LARGE_CARD, EVERYTHING)}


def sources(device, precision):
    capabilities, features = DEVICES[device]
    plan = make_plan(hardware.workload("cnn", precision), capabilities, precision)
    return [spirv.render(kernel, features) for kernel in plan.kernels]


def canonical(module):
    """The module's instructions, with its ids numbered as they first appear."""
    text = spirv_tools.run("spirv-dis", module, "--raw-id", "--no-header", "--no-indent").decode()
    numbers = {}
    return re.sub(r"%\d+", lambda id_: f"%{numbers.setdefault(id_[0], len(numbers))}", text)


def assert_is_valid_and_assembles_as_with_spirv_as(source):
    spirv_tools.validate(ours := spirv.assemble(source))
    theirs = spirv_tools.run("spirv-as", source.encode(), "--target-env", "spv1.3", "-o", "-")
    assert canonical(ours) == canonical(theirs)


@pytest.mark.parametrize(("device", "precision"), [("bare", "f32"), ("full", "f16")])
def test_modules_are_valid_and_assemble_as_with_spirv_as(device, precision):
    for source in sources(device, precision):
        assert_is_valid_and_assembles_as_with_spirv_as(source)


@pytest.mark.parametrize(("shape", "precision"), [((16, 16, 16), "bf16"), ((8, 16, 16), "f16")])
def test_modules_with_cooperative_matrices(shape, precision):
    def layer(x, weight, bias):
        heads = F.linear(x, weight, bias).reshape(32, 1, 64, 32)
        return F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)

    arrays = (np.zeros(shape, np.float32) for shape in ((2048, 32), (32, 32), 32))
    graph = hardware.graph_of(hardware.with_gradients(layer), *arrays, precision=precision)
    plan = make_plan(graph, with_matrices(shape, 32), precision)
    texts = [spirv.render(kernel, EVERYTHING) for kernel in plan.kernels]
    assert sum("OpCooperativeMatrixMulAddKHR" in text for text in texts) >= 5
    for text in texts:
        assert_is_valid_and_assembles_as_with_spirv_as(text)


def test_all_float_arithmetic_is_marked_no_contraction():
    source = sources("full", "f32")[-1]
    arithmetic = re.findall(r"(%\d+) = (?:OpF(?:Add|Sub|Mul|Div)|OpExtInst %float)", source)
    assert arithmetic and {*arithmetic} <= {*re.findall(r"OpDecorate (%\d+) NoContraction", source)}


def test_the_validator_refuses_a_module_without_a_capability_that_it_needs():
    source = next(filter(spirv.uses_subgroups, sources("full", "f32")))
    broken = source.replace("OpCapability GroupNonUniformShuffle\n", "")
    with pytest.raises(AssertionError, match="GroupNonUniformShuffle"):
        spirv_tools.validate(spirv.assemble(broken))
