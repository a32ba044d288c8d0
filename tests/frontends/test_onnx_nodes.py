"""ONNX's own node tests, through `gl.load`. A case gives the expected values, or it is refused.

`pytest tests/frontends/test_onnx_nodes.py -k reasons -s` lists the refusals.
"""

import collections
import re
import warnings
from dataclasses import dataclass, field

import numpy as np
import pytest
from conftest import require

import gradloom as gl

onnx = pytest.importorskip("onnx")

ONNX_VERSION, ALL_CASES, CASES_PASSED = "1.24.0", 2228, 1770

# These run, and may miss their tolerance by the rounding of a type.
ROUNDED = {
    "test_log1p_near_negative_one_float64",  # Its input is -1 in float32.
    "test_attention_4d_causal_fp16_expanded",  # Two of its 192 results are one float16 apart.
    # Their sums must cancel to within 1e-7, which depends on the order that BLAS takes.
    "test_dft_inverse",
    "test_dft_inverse_opset19",
}
# ONNX computes these in float16, and its own error takes up nearly all of their tolerance. Matrix
# units round otherwise, so the oracle is the same attention in float64. Each says if it is causal.
IN_FLOAT64 = {"test_attention_4d_fp16": False, "test_attention_4d_causal_fp16": True}
NARROWED = {"float64": "float32", "int64": "int32"}
BFLOAT16_TOLERANCE = 2**-6  # which ONNX's own runner allows that type

CASES_A_GRAPH = 50
# Of every so many cases, one is compiled in a usual run. The long run takes them all.
STRIDES = {"cpu": 12, "cuda": 1, "vulkan": 120, "webgpu": 120, "opencl": 120}


def as_array(value):
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def exact_attention(inputs, is_causal):
    query, key, value = (as_array(x).astype(float) for x in inputs)
    weights = np.exp(query @ key.mT / np.sqrt(query.shape[-1]))
    weights = np.tril(weights) if is_causal else weights
    return (weights / weights.sum(-1, keepdims=True) @ value).astype(np.float16)


@dataclass
class Case:
    name: str
    model: gl.nn.Module
    inputs: dict
    expected: list
    rtol: float
    atol: float

    def traced_inputs(self):
        """Many cases take a shape or an axis as an input, for which a trace has no values."""
        return {
            name: x for name, x in self.inputs.items() if name not in self.model._program.static
        }

    def faults(self, results):
        results = results if isinstance(results, tuple) else [results]
        for number, (result, expected) in enumerate(zip(results, self.expected, strict=True)):
            kind = NARROWED.get(expected.dtype.name, expected.dtype.name)
            rtol = max(self.rtol, BFLOAT16_TOLERANCE) if kind == "bfloat16" else self.rtol
            tolerances = {"rtol": rtol, "atol": self.atol} if "float" in kind else {"rtol": 0}
            try:
                assert (result.shape, result.dtype.name) == (expected.shape, kind)
                np.testing.assert_allclose(
                    result.numpy().astype(float), expected.astype(float), **tolerances
                )
            except AssertionError as error:
                yield f"{self.name}, output {number}: {error}"


@dataclass
class Suite:
    passed: list = field(default_factory=list)
    refused: dict = field(default_factory=lambda: collections.defaultdict(list))
    faults: dict = field(default_factory=dict)


@pytest.fixture(scope="module")
def suite(tmp_path_factory):
    """Sorts the cases by running them eagerly on `reference`."""
    from onnx.backend.test.loader import load_model_tests

    assert onnx.__version__ == ONNX_VERSION, "Each release has other cases: install the pinned one."
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Some expected values overflow on purpose.
        tests = load_model_tests(kind="node")
    gl.use_device("reference")
    suite, path = Suite(), tmp_path_factory.mktemp("nodes") / "case.onnx"
    for test in sorted(tests, key=lambda test: test.name):
        ((inputs, expected),) = test.data_sets
        if test.name in IN_FLOAT64:
            expected = [exact_attention(inputs, IN_FLOAT64[test.name])]
        path.write_bytes(test.model.SerializeToString())
        try:
            model = gl.load(path)
            named = dict(zip(model.inputs, map(as_array, inputs), strict=True))
            case = Case(test.name, model, named, [*map(as_array, expected)], test.rtol, test.atol)
            faults = list(case.faults(model(**named)))
        except gl.GradloomError as error:
            reason = re.sub(r"^Cannot load .*?onnx: | that computes '.*?'", "", str(error))
            suite.refused[reason.partition(". ")[0]].append(test.name)
            continue
        if faults:
            suite.faults[test.name] = "\n".join(faults)
        else:
            suite.passed.append(case)
    return suite


def assert_pass_compiled(cases):
    """Many cases make one graph, because small kernels then share a launch and a compilation."""
    faults = []
    for first in range(0, len(cases), CASES_A_GRAPH):
        batch = cases[first : first + CASES_A_GRAPH]

        @gl.compile
        def run(inputs, batch=batch):
            pairs = zip(batch, inputs, strict=True)
            return [case.model(**case.inputs | given) for case, given in pairs]

        for case, results in zip(batch, run([x.traced_inputs() for x in batch]), strict=True):
            faults += case.faults(results)
    assert not faults, "\n".join(faults)


def test_the_counts_and_the_reasons(suite):
    for reason, names in sorted(suite.refused.items(), key=lambda item: -len(item[1])):
        print(f"{len(names)}: {reason}: {', '.join(names)}")
    assert sum(case.name not in ROUNDED for case in suite.passed) == CASES_PASSED
    assert sum(map(len, suite.refused.values())) == ALL_CASES - CASES_PASSED - len(ROUNDED)


def test_no_case_that_runs_is_wrong(suite):
    assert suite.faults.keys() <= ROUNDED, "\n".join(suite.faults.values())


@pytest.mark.parametrize("name", STRIDES)
def test_a_sample_compiled(name, suite):
    require(name)
    assert_pass_compiled(suite.passed[:: STRIDES[name]])


@pytest.mark.long
@pytest.mark.parametrize("name", [name for name, stride in STRIDES.items() if stride > 1])
def test_every_case_compiled(name, suite):
    require(name)
    assert_pass_compiled(suite.passed)
