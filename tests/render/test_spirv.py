"""The SPIR-V renderer and its assembler, against Khronos's assembler and validator."""

import dataclasses
import re

import hardware
import pytest
import spirv_tools

from gradloom.compiler.pipeline import make_plan
from gradloom.dtypes import DType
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


@pytest.mark.parametrize(("device", "precision"), [("bare", "f32"), ("full", "f16")])
def test_modules_are_valid_and_assemble_as_with_spirv_as(device, precision):
    for source in sources(device, precision):
        spirv_tools.validate(ours := spirv.assemble(source))
        theirs = spirv_tools.run("spirv-as", source.encode(), "--target-env", "spv1.3", "-o", "-")
        assert canonical(ours) == canonical(theirs)


def test_all_float_arithmetic_is_marked_no_contraction():
    source = sources("full", "f32")[-1]
    arithmetic = re.findall(r"(%\d+) = (?:OpF(?:Add|Sub|Mul|Div)|OpExtInst %float)", source)
    assert arithmetic and {*arithmetic} <= {*re.findall(r"OpDecorate (%\d+) NoContraction", source)}


def test_the_validator_refuses_a_module_without_a_capability_that_it_needs():
    source = next(filter(spirv.uses_subgroups, sources("full", "f32")))
    broken = source.replace("OpCapability GroupNonUniformShuffle\n", "")
    with pytest.raises(AssertionError, match="GroupNonUniformShuffle"):
        spirv_tools.validate(spirv.assemble(broken))
