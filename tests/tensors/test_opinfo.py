"""PyTorch's own operator samples (OpInfo), against each counterpart: values and gradients.

`reference` runs every sample. The other devices compile a kernel for each, so they run a seeded
few, and all of them under the `long` mark.
"""

import collections
import functools
import inspect
import random
import warnings

import pytest
from conftest import require
from opinfo_counterparts import COUNTERPARTS, NoCounterpart
from oracle import difference, uniform

import gradloom as gl
from gradloom.frontends.torch.aten import OPERATORS

torch = pytest.importorskip("torch")

DTYPES = [torch.float32, torch.int32, torch.uint8, torch.bool]
TOLERANCE = 2e-5
FLOATS_ON_CPU = 2  # samples of each operation, beside one of another type

# How many samples of each operation may be refused, or use an option that gradloom lacks.
MOST_UNANSWERED = {
    # Options: alpha, dtype, attention's dropout, recomputed scale factors, volumes and bytes.
    **{"add": 8, "sub": 6, "prod": 8, "cumsum": 3, "cumprod": 3},
    "nn.functional.scaled_dot_product_attention": 12,
    "nn.functional.interpolate.nearest": 24,
    "nn.functional.interpolate.linear": 6,
    "nn.functional.interpolate.bilinear": 26,
    # Integers that do not fit their type, where PyTorch wraps or truncates.
    **{"matmul": 11, "mm": 1, "bmm": 1, "mv": 1, "full_like": 1, "arange": 21},
    # What NumPy refuses too, such as an axis of a scalar, unequal parts and negative padding.
    **{"transpose": 4, "index_select": 4, "cat": 4, "tensor_split": 12, "squeeze": 8, "sign": 1},
    "nn.functional.pad.constant": 16,
    # Empty tensors, and an empty stride.
    **{
        "softmax": 1,
        "log_softmax": 1,
        "nn.functional.batch_norm": 2,
        "nn.functional.avg_pool2d": 1,
    },
}
# The importer does not call these. Tests of their own compare them with NumPy or PyTorch.
COMPARED_BY_THEMSELVES = """
    diag istft nonzero norm outer stft trace unique cosine_similarity dropout2d dropout3d
    grid_sample kl_div normalize pixel_shuffle pixel_unshuffle relu6
"""


@functools.cache
def operators():
    # The import takes seconds, so it waits until a test needs it.
    from torch.testing._internal.common_methods_invocations import op_db

    return {op.full_name: op for op in op_db}


def samples_of(name):
    op = operators()[name]
    torch.manual_seed(0)
    dtypes = [dtype for dtype in DTYPES if op.supports_dtype(dtype, "cpu")] or [torch.int64]
    return [
        (dtype, sample)
        for dtype in dtypes
        for sample in op.sample_inputs(
            "cpu", dtype, dtype.is_floating_point and op.supports_autograd
        )
    ]


def converted(sample, convert):
    """(arguments, keywords) with `convert` applied to all that is not a container."""

    def walk(value):
        if isinstance(value, list | tuple):
            return (list if isinstance(value, list) else tuple)(map(walk, value))
        return convert(value)

    arguments = walk([sample.input, *sample.args])
    # These keywords only say how PyTorch keeps a tensor.
    placing = ("device", "requires_grad", "layout", "memory_format")
    keywords = {key: walk(x) for key, x in sample.kwargs.items() if key not in placing}
    return arguments, keywords


def weights_for(output):
    return uniform(0.5, 1.5, *output.shape)


def their_results(name, sample):
    """The outputs, and the gradient for each float input (None where PyTorch has none)."""
    op, inputs = operators()[name], []

    def widened(value):
        """In float64, so that PyTorch's own rounding does not count against us."""
        if isinstance(value, torch.Tensor) and value.is_floating_point():
            inputs.append(value.detach().double().requires_grad_(value.requires_grad))
            return inputs[-1]
        return value

    arguments, keywords = converted(sample, widened)
    outputs = op(*arguments, **keywords)
    outputs = list(outputs) if isinstance(outputs, list | tuple) else [outputs]
    outputs = outputs[:1] if "max_pool" in name else outputs  # the second holds indices
    gradients = [None] * len(inputs)
    if losses := [(x * torch.tensor(weights_for(x))).sum() for x in outputs if x.requires_grad]:
        sum(losses).backward()
        gradients = [x.grad for x in inputs]
    return [[x if x is None else x.detach().numpy() for x in xs] for xs in (outputs, gradients)]


def our_results(name, sample, wanted):
    """The outputs, and the gradients for the float inputs that are `wanted`."""
    inputs = []

    def ours(value):
        if isinstance(value, torch.dtype):
            name = str(value).removeprefix("torch.")
            return name.replace("64", "32")  # tensors have no wider types
        if not isinstance(value, torch.Tensor):
            return value
        tensor = gl.tensor(value.detach().numpy())
        inputs.extend([tensor] * value.is_floating_point())
        return tensor

    arguments, keywords = converted(sample, ours)
    try:
        inspect.signature(COUNTERPARTS[name]).bind(*arguments, **keywords)
    except TypeError as error:
        raise NoCounterpart(error) from None
    outputs = COUNTERPARTS[name](*arguments, **keywords)
    outputs = list(outputs) if isinstance(outputs, list | tuple) else [outputs]
    sources = [x for x, is_wanted in zip(inputs, wanted, strict=True) if is_wanted]
    gradients = (
        gl.grad(sum((x * weights_for(x)).sum() for x in outputs), sources) if sources else []
    )
    return [x.numpy() for x in (*outputs, *gradients)]


def run(name, samples):
    """Fails on any wrong answer. Returns why samples got no answer, with the count of each."""
    problems, unanswered = [], collections.Counter()
    for dtype, sample in samples:
        with warnings.catch_warnings(action="ignore"):
            outputs, gradients = their_results(name, sample)
        try:
            results = our_results(name, sample, [x is not None for x in gradients])
        except (gl.GradloomError, NoCounterpart) as error:
            unanswered[repr(error)] += 1
            continue
        expected = [*outputs, *(x for x in gradients if x is not None)]
        for number, (got, right) in enumerate(zip(results, expected, strict=True)):
            if problem := difference(got, right, TOLERANCE):
                what = "output" if number < len(outputs) else "gradient"
                problems.append(f"{dtype} {sample.summary()}: the {what} {problem}")
    assert not problems, "\n".join(problems)
    return unanswered


def run_all(name):
    samples = samples_of(name)
    unanswered = run(name, samples)
    assert unanswered.total() <= MOST_UNANSWERED.get(name, 0) < len(samples), unanswered


@pytest.mark.parametrize("name", COUNTERPARTS)
def test_every_sample_on_the_reference_device(name):
    require("reference")
    run_all(name)


@pytest.mark.parametrize("name", COUNTERPARTS)
def test_some_samples_on_the_cpu(name):
    require("cpu")
    samples, chance = samples_of(name), random.Random(name)
    chance.shuffle(samples)
    floats = [x for x in samples if x[0] is torch.float32]
    others = [x for x in samples if x[0] is not torch.float32]
    run(name, floats[:FLOATS_ON_CPU] + others[:1])


def test_every_operation_with_a_counterpart_is_compared():
    ours = {f"nn.functional.{name}" for name in gl.nn.functional.__all__} | set(gl.__all__)
    # PyTorch means something else by the first three, and draws other masks for the last.
    others = {"equal", "repeat", "split", "nn.functional.dropout"}
    # The importer's table calls these, and tests/frontends/test_opinfo_imports.py runs them all.
    elsewhere = {name.partition(".")[0] for name in OPERATORS} | {*COMPARED_BY_THEMSELVES.split()}
    others |= {*elsewhere, *(f"nn.functional.{name}" for name in elsewhere)}
    assert ours & set(operators()) - set(COUNTERPARTS) - others == set()


@pytest.mark.long
@pytest.mark.parametrize("name", COUNTERPARTS)
def test_every_sample(device, name):
    run_all(name)
