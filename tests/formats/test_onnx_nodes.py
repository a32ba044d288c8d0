"""ONNX's own node tests, run with gradloom's public functions on every device.

`pytest tests/formats/test_onnx_nodes.py -k reasons -s` lists the cases left out, by reason.
"""

import collections
import warnings
from dataclasses import dataclass, field

import numpy as np
import pytest
from conftest import require

import gradloom as gl

onnx = pytest.importorskip("onnx")

from onnx_nodes import layer_operators, tensor_operators  # noqa: E402, F401 (they register)
from onnx_nodes.interpreter import OPERATORS, LeftOut, operators_in, our_type, run_graph  # noqa: E402

ONNX_VERSION, ALL_CASES, CASES_RUN = "1.24.0", 2228, 1283

# Operators with no counterpart. A case that has one of them is left out.
ABSENT = {
    "quantised or packed numbers, and bit patterns": """
        BitCast BitShift ConvInteger DequantizeLinear DequantizePacked DynamicQuantizeLinear
        MatMulInteger Pack QLinearConv QLinearMatMul QuantizeLinear Unpack""",
    "sequences, optional values or loops": """
        Loop OptionalGetElement OptionalHasElement SequenceEmpty SequenceInsert SequenceMap
        SplitToSequence""",
    "strings, picture files or classical models": """
        ArrayFeatureExtractor Binarizer ImageDecoder LabelEncoder RegexFullMatch StringConcat
        StringNormalizer StringSplit TfIdfVectorizer TreeEnsemble""",
    "sorting, or a shape that depends on the data": "NonMaxSuppression NonZero TopK Unique",
    "resampling of images": "Col2Im DeformConv GridSample MaxUnpool Resize RoiAlign Upsample",
    "signal processing or linear algebra": "DFT Det Einsum MelWeightMatrix STFT",
    "the exact draws of NumPy's random generator": "Bernoulli RandomUniformLike",
    "a layer or rule that gradloom lacks": "Adam GlobalLpPool LRN ReverseSequence TensorScatter",
    "a composite that gradloom lacks (the expanded graph does run)": """
        AffineGrid BlackmanWindow CausalConvWithState CenterCropPad FlexAttention GroupedMatMul
        HammingWindow HannWindow LinearAttention LogCumSumExp MeanVarianceNormalization
        RotaryEmbedding""",
    "a GRU that resets before its product; gradloom's resets after, as PyTorch's does": "GRU",
}
_REASONS = {name: reason for reason, names in ABSENT.items() for name in names.split()}
# Cases whose numbers gradloom does not reach, by how their names start.
OUT_OF_REACH = {
    "an input that float32 rounds to -1": ("test_log1p_near_negative_one_float64",),
    "a log softmax within 4e-8 of 0, where PyTorch and ONNX's own graph round to 0 too": (
        "test_logsoftmax_small_log_probability",
        "test_sce_small_loss",
    ),
}
_COMPUTE_NOTHING = {"Constant", "Identity", "If", "Shape", "Size"}

CASES_A_GRAPH = 50
SOFTWARE_GPUS = ["webgpu", "opencl"]
SAMPLE_STRIDE = 60


@dataclass
class Case:
    """One test. An eager run records its static operands, for which a trace has no values."""

    name: str
    graph: onnx.GraphProto
    inputs: list
    expected: list
    tolerances: dict
    statics: list = field(default_factory=list)

    def run_eagerly(self):
        def record(value):
            self.statics.append(value.tolist())
            return self.statics[-1]

        return run_graph(self.graph, self.inputs, record)

    def trace(self, inputs):
        statics = iter(self.statics)
        return run_graph(self.graph, inputs, lambda _: next(statics))

    def faults(self, results):
        for number, (result, expected) in enumerate(zip(results, self.expected, strict=True)):
            try:
                assert (result.shape, result.dtype) == (expected.shape, our_type(expected.dtype))
                tolerances = self.tolerances if expected.dtype.kind == "f" else {"rtol": 0}
                np.testing.assert_allclose(result.numpy(), expected, **tolerances)
            except AssertionError as error:
                yield f"{self.name}, output {number}: {error}"


def as_array(value):
    if isinstance(value, onnx.TensorProto):
        value = onnx.numpy_helper.to_array(value)
    if not isinstance(value, np.ndarray | np.generic):
        raise LeftOut(_REASONS["Loop"])
    our_type(value.dtype)
    if value.dtype == np.int64 and (value != value.astype(np.int32)).any():
        raise LeftOut("an integer that does not fit int32")
    return np.asarray(value)


def prepare(test):
    ((inputs, expected),) = test.data_sets
    inputs, expected = list(map(as_array, inputs)), list(map(as_array, expected))
    operators = operators_in(test.model.graph)
    if absent := sorted(operators & set(_REASONS)):
        raise LeftOut(_REASONS[absent[0]])
    for reason, starts in OUT_OF_REACH.items():
        if test.name.startswith(starts):
            raise LeftOut(reason)
    if operators <= _COMPUTE_NOTHING:
        raise LeftOut("nothing for gradloom to compute")
    return Case(
        test.name, test.model.graph, inputs, expected, {"rtol": test.rtol, "atol": test.atol}
    )


@dataclass
class Suite:
    cases: list = field(default_factory=list)
    left_out: dict = field(default_factory=lambda: collections.defaultdict(list))
    eager_faults: list = field(default_factory=list)


@pytest.fixture(scope="module")
def suite():
    """Sorts the cases by running them eagerly on `reference`."""
    from onnx.backend.test.loader import load_model_tests

    assert onnx.__version__ == ONNX_VERSION, "Each release has other cases: install the pinned one."
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Some expected values overflow on purpose.
        tests = load_model_tests(kind="node")
    gl.use_device("reference")
    suite = Suite()
    for test in sorted(tests, key=lambda test: test.name):
        try:
            case = prepare(test)
            suite.eager_faults += case.faults(case.run_eagerly())
        except LeftOut as reason:
            suite.left_out[str(reason)].append(test.name)
        except Exception as error:
            suite.eager_faults.append(f"{test.name}: {error!r}")
        else:
            suite.cases.append(case)
    return suite


def assert_pass_compiled(cases):
    """Many cases make one graph, because small kernels then share a launch and a compilation."""
    faults = []
    for first in range(0, len(cases), CASES_A_GRAPH):
        batch = cases[first : first + CASES_A_GRAPH]

        @gl.compile
        def run(inputs, batch=batch):
            return [case.trace(given) for case, given in zip(batch, inputs, strict=True)]

        for case, results in zip(batch, run([case.inputs for case in batch]), strict=True):
            faults += case.faults(results)
    assert not faults, "\n".join(faults)


def test_the_counts_and_the_reasons(suite):
    for reason, names in sorted(suite.left_out.items(), key=lambda item: -len(item[1])):
        print(f"{len(names)} need {reason}: {', '.join(names)}")
    assert not set(_REASONS) & set(OPERATORS)
    assert len(suite.cases) == CASES_RUN >= 400
    assert sum(map(len, suite.left_out.values())) == ALL_CASES - CASES_RUN


def test_every_case_eagerly_on_reference(suite):
    assert not suite.eager_faults, "\n".join(suite.eager_faults)


@pytest.mark.parametrize(
    "name", ["cpu", "cuda", *(pytest.param(name, marks=pytest.mark.long) for name in SOFTWARE_GPUS)]
)
def test_every_case_compiled(name, suite):
    require(name)
    assert_pass_compiled(suite.cases)


@pytest.mark.parametrize("name", SOFTWARE_GPUS)
def test_a_sample_where_compiling_is_slow(name, suite):
    require(name)
    assert_pass_compiled(suite.cases[::SAMPLE_STRIDE])
