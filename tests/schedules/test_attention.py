"""Attention over long contexts, which GPUs compute without storing the scores."""

import dataclasses
from unittest import mock

import hardware
import numpy as np
import pytest

import gradloom as gl
from gradloom.backends.choice import current_device
from gradloom.backends.reference import HOST
from gradloom.compiler.pipeline import make_plan
from gradloom.graph.ops import ATTENTIONS
from gradloom.kernel.capabilities import Capabilities
from gradloom.nn import functional as F
from gradloom.schedules import MOST_UNFUSED_KEYS, attention_for
from gradloom.schedules.problems import AttentionShape

LONG = MOST_UNFUSED_KEYS + 1
# Of the largest expected element: some tens of float32 roundings, in sums of hundreds of terms.
TOLERANCE = 4e-6

# What WebGPU guarantees.
SMALLEST_GPU = Capabilities(has_workgroups=True, processors=8, bindings=8, binding_bytes=2**27)
PLAIN_GPU = hardware.LARGE_CARD


def draw(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def operands(queries, keys, size, heads=2, shared_heads=2):
    """Query, key, value, and the gradient of the result."""
    query, gradient = (draw(1, heads, queries, size, seed=seed) for seed in (0, 1))
    key, value = (draw(1, shared_heads, keys, size, seed=seed) for seed in (2, 3))
    return query, key, value, gradient


def oracle(query, key, value, gradient, bias=0.0, keep=1.0, is_causal=False, scale=None):
    """The result, and the gradients of query, key and value, in float64."""
    query, key, value, gradient = (x.astype(np.float64) for x in (query, key, value, gradient))
    scale = scale or query.shape[-1] ** -0.5
    sharers = query.shape[1] // key.shape[1]
    key, value = key.repeat(sharers, 1), value.repeat(sharers, 1)
    scores = scale * query @ key.mT + bias
    if is_causal:
        scores[..., *np.triu_indices(query.shape[2], 1, key.shape[2])] = -np.inf
    powers = np.exp(scores)  # the scores here are far too small to overflow
    totals = powers.sum(-1, keepdims=True)
    divisors = np.where(totals == 0, 1, totals)
    weights = powers / divisors
    by_weight = gradient @ value.mT * keep
    by_score = weights * (by_weight - (by_weight * weights).sum(-1, keepdims=True))

    def summed_over_sharers(x):
        return x.reshape(len(x), -1, sharers, *x.shape[2:]).sum(2)

    return [
        weights * keep @ value,
        scale * by_score @ key,
        summed_over_sharers(scale * by_score.mT @ query),
        summed_over_sharers((weights * keep).mT @ gradient),
    ]


def attention(**options):
    def with_gradients(query, key, value, gradient):
        factors = [gl.tensor(x) if isinstance(x, np.ndarray) else x for x in (query, key, value)]
        result = F.scaled_dot_product_attention(*factors, **options)
        return [result, *gl.grad((result * gradient).sum(), factors)]

    return with_gradients


def assert_close(results, expected):
    for got, wanted in zip(results, expected, strict=True):
        largest = np.nanmax(np.abs(wanted))
        np.testing.assert_allclose(np.asarray(got), wanted, rtol=0, atol=TOLERANCE * largest)


# A software GPU takes seconds to compile each variant, so each case combines several features.
LARGE_HEADS = [(576, 576, 64), (70, 516, 128)]


@pytest.mark.parametrize(
    ("queries", "keys", "size"),
    [(576, 576, 32), *(pytest.param(*x, marks=pytest.mark.long) for x in LARGE_HEADS)],
)
def test_causal_result_and_gradients(device, queries, keys, size):
    arrays = operands(queries, keys, size)
    results = gl.compile(attention(is_causal=True))(*arrays)
    assert_close(results, oracle(*arrays, is_causal=True))


def test_grouped_queries_and_a_bias_eagerly(device):
    arrays = operands(650, LONG, 7, heads=4)
    bias = draw(4, 1, LONG)
    bias[..., :70] = -np.inf  # the first queries see nothing, and the rest nothing at first
    results = attention(attn_mask=bias, is_causal=True, enable_gqa=True, scale=-0.3)(*arrays)
    assert_close(results, oracle(*arrays, bias=bias, is_causal=True, scale=-0.3))
    assert not results[0].numpy()[:, :, :70].any()


def masks_that_hide_whole_tiles(queries, keys):
    query, key = np.arange(queries)[:, None], np.arange(keys)
    window = (key <= query) & (key > query - 100)
    window[300:400] = False  # queries that see nothing
    documents = np.digitize(query, [130, 131, 500]) == np.digitize(key, [130, 131, 500])
    padding = np.stack([key < 70, key >= 400, key >= 0, key == 333])[:, None]
    lowest = np.finfo(np.float32).min
    yield "window", np.where(window, 0, -np.inf), False
    yield "documents", np.where(documents, 0, lowest), True
    yield "padding", np.where(padding, 0, -np.inf), False


@pytest.mark.parametrize(
    "name", ["window", *(pytest.param(x, marks=pytest.mark.long) for x in ("documents", "padding"))]
)
def test_masks_that_hide_whole_tiles(device, name):
    arrays = operands(530, 600, 8, heads=4)
    bias, is_causal = next(x[1:] for x in masks_that_hide_whole_tiles(530, 600) if x[0] == name)
    function = attention(attn_mask=bias.astype(np.float32), is_causal=is_causal, enable_gqa=True)
    assert_close(gl.compile(function)(*arrays), oracle(*arrays, bias=bias, is_causal=is_causal))


def test_a_huge_finite_bias_on_every_visible_key(device):
    arrays, padding = operands(40, LONG, 16), np.zeros(LONG, np.float32)
    padding[:8] = -1e9
    function = gl.compile(attention(attn_mask=padding, is_causal=True))
    *_, value_gradient = function(*arrays)
    # Whatever the first queries' weights are, each query's add up to 1.
    expected = arrays[3].astype(np.float64).sum(2)
    assert_close([value_gradient.numpy().astype(np.float64).sum(2)], [expected])


def test_dropout_and_a_mask_as_on_the_reference(device):
    arrays, mask, results = operands(100, 516, 16), draw(100, 516) > 0, []
    mask[3] = False
    mask[5, :-1], mask[5, -1] = False, True  # nothing until the very last step
    for name in (device, "reference"):
        gl.use_device(name)
        gl.seed(0)
        function = gl.compile(attention(attn_mask=mask, dropout_p=0.3))
        results.append([x.numpy() for x in function(*arrays)])
    assert_close(*results)


def test_nan_and_scores_too_large_for_exp(device):
    query, key, value, _ = operands(37, LONG, 16)
    query, key = np.ones_like(query), np.zeros_like(key)
    key[:, :, 100], key[:, :, 300] = 50, 100  # scores of 200 and 400
    expected = value[:, :, 300:301].repeat(37, axis=2)
    query[0, 0, 36, 2] = expected[0, 0, 36] = np.nan
    assert_close([F.scaled_dot_product_attention(query, key, value)], [expected])


@pytest.mark.parametrize(
    ("wanted", "size"),
    [(2, 38), pytest.param(3, 100, marks=pytest.mark.long)],
    ids=["key", "value"],
)
def test_one_gradient_alone_on_the_smallest_workgroups(device, monkeypatch, wanted, size):
    capabilities = getattr(current_device(), "capabilities", None)
    if capabilities is None or not capabilities.has_workgroups:
        pytest.skip(f"{device} has no workgroups")
    smallest = dataclasses.replace(capabilities, threads=64, group_memory=16 * 1024)
    monkeypatch.setattr(current_device(), "capabilities", smallest)
    arrays = operands(45, LONG, size)
    gradient = gl.compile(lambda *tensors: attention()(*tensors)[wanted])(*arrays)
    assert_close([gradient], [oracle(*arrays)[wanted]])


# A CPU fuses attention where there are heads enough for its cores. Any vector width can run here.
VECTORS = {"avx2": (8, 16), "avx512": (16, 32), "neon": (4, 32)}


def run_fused_on_cpu(vectors, function, *arrays):
    lanes, registers = VECTORS[vectors]
    device = hardware.cpu(lanes=lanes, vector_registers=registers, poisons=True)
    assert is_fused(traced(device.capabilities, function, *arrays))
    return hardware.results_on(device, function, *arrays)


@pytest.mark.parametrize(
    ("vectors", "queries", "keys", "size", "is_causal"),
    [
        ("avx2", 128, 128, 64, True),
        ("avx2", 131, 77, 5, True),
        ("avx2", 50, 33, 21, False),
        ("avx2", 49, 130, 16, True),  # keys that no query sees, far past the last query
        ("avx512", 119, 150, 37, True),
        ("neon", 67, 67, 3, True),
    ],
)
def test_a_cpu_fuses_many_heads(vectors, queries, keys, size, is_causal):
    arrays = operands(queries, keys, size, heads=8, shared_heads=4)
    results = run_fused_on_cpu(vectors, attention(is_causal=is_causal, enable_gqa=True), *arrays)
    assert_close(results, oracle(*arrays, is_causal=is_causal))


def test_one_huge_bias_swallows_all_scores():
    query, key, value, _ = operands(32, 32, 8, heads=8, shared_heads=8)
    function = attention(attn_mask=np.float32(-1e9))
    result, *_ = run_fused_on_cpu("avx2", function, query, key, value, value)
    assert_close([result], [np.broadcast_to(value.mean(2, keepdims=True), value.shape)])


@pytest.mark.parametrize("lowest", [-1e9, np.finfo(np.float32).min])
@pytest.mark.parametrize(("batch", "keys"), [(2, 32), (1, 32), (1, LONG)])
def test_a_wholly_masked_row_is_pytorchs_whether_fused_or_not(device, batch, keys, lowest):
    """A CPU fuses the first shape, a GPU the last, and neither the second."""
    torch = pytest.importorskip("torch")
    arrays = [draw(batch, 4, count, 8, seed=n) for n, count in enumerate([32, keys, keys, 32])]
    mask = np.zeros((32, keys), np.float32)
    mask[5], mask[9, 3:] = lowest, lowest
    theirs = [torch.tensor(x, requires_grad=True) for x in arrays[:3]]
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        result = torch.nn.functional.scaled_dot_product_attention(*theirs, torch.tensor(mask))
    expected = [result.detach(), *torch.autograd.grad(result, theirs, torch.tensor(arrays[3]))]
    results = gl.compile(attention(attn_mask=mask))(*arrays)
    assert_close(results, [x.numpy() for x in expected])


def test_a_cpu_fuses_masks_and_dropout():
    arrays, bias = operands(53, 70, 16, heads=8, shared_heads=8), draw(53, 70)
    bias[3] = bias[:, :2] = -np.inf
    function = attention(attn_mask=bias, dropout_p=0.3, is_causal=True)
    results = []
    for device in (hardware.cpu(), HOST):
        with hardware.using(device):
            gl.seed(0)
            results.append([x.numpy() for x in gl.compile(function)(*arrays)])
    assert is_fused(traced(hardware.AVX2, function, *arrays))
    assert_close(*results)


@pytest.mark.parametrize(("vectors", "size"), [("avx2", 64), ("avx512", 3), ("neon", 200)])
def test_the_longest_attention_that_a_cpu_fuses_fits_its_scratch(vectors, size):
    lanes, registers = VECTORS[vectors]
    cpu = dataclasses.replace(hardware.AVX2, lanes=lanes, vector_registers=registers)
    shapes = (AttentionShape(8, 64, keys, size) for keys in range(10_000, 0, -1))
    keys = next(shape.keys for shape in shapes if attention_for(cpu, shape))
    plan = traced(cpu, attention(is_causal=True), *operands(64, keys, size, 8, 8))
    assert is_fused(plan)
    assert_plans_within_limits(plan, cpu)


def test_the_second_derivative_of_fused_attention():
    def gradients_of_a_penalty(query, key, value, _):
        result = F.scaled_dot_product_attention(query, key + query, value, is_causal=True)
        firsts = gl.grad(gl.sin(result).sum(), [query, key, value])
        return gl.grad(sum((x * x).sum() for x in firsts), [query, key, value])

    arrays = operands(32, 32, 8, heads=8, shared_heads=8)
    unfused = hardware.results_on(HOST, gradients_of_a_penalty, *arrays)
    assert_close(run_fused_on_cpu("avx2", gradients_of_a_penalty, *arrays), unfused)


def traced(capabilities, function, *arguments, precision="f32"):
    return make_plan(
        hardware.graph_of(function, *arguments, precision=precision), capabilities, precision
    )


def is_fused(plan):
    return any(
        own.routine.name.startswith("attention") for x in plan.kernels for own in x.subkernels
    )


def assert_plans_within_limits(plan, capabilities):
    for kernel in plan.kernels:
        assert kernel.bindings <= capabilities.bindings
        assert kernel.threads <= capabilities.threads
        assert 4 * sum(kernel.array_sizes().values()) <= capabilities.group_memory


@pytest.mark.parametrize(
    ("capabilities", "precision"),
    [(SMALLEST_GPU, "f32"), (PLAIN_GPU, "f32"), (PLAIN_GPU, "bf16")],
    ids=["smallest", "plain", "tensor"],
)
def test_temporaries_grow_linearly_with_the_context(capabilities, precision):
    def temporary_bytes(context):
        plan = traced(
            capabilities,
            attention(is_causal=True),
            *operands(context, context, 64),
            precision=precision,
        )
        return sum(plan.temporaries)

    assert 0 < temporary_bytes(10_240) <= 10 * temporary_bytes(1_024)


def test_a_gpt_with_dropout_is_fused_within_eight_bindings():
    gl.use_device("reference")
    model = gl.models.GPT(50, 1024, layers=1, heads=1, width=128, dropout=0.1)

    def gradients(tokens):
        return gl.grad(F.cross_entropy(model(tokens), tokens), list(model.parameters()))

    plan = traced(SMALLEST_GPU, gradients, np.zeros((2, 1024), np.int32))
    assert is_fused(plan)
    assert_plans_within_limits(plan, SMALLEST_GPU)


@pytest.mark.parametrize(("bindings", "fuses"), [(8, False), (10, False), (11, True)])
def test_too_many_operands_to_bind_leave_it_unfused(bindings, fuses):
    capabilities = dataclasses.replace(SMALLEST_GPU, bindings=bindings)
    function = attention(attn_mask=draw(LONG, LONG) > 0, dropout_p=0.1)
    plan = traced(capabilities, function, *operands(LONG, LONG, 16))
    assert is_fused(plan) == fuses
    assert_plans_within_limits(plan, capabilities)


def test_what_stays_unfused():
    shape = AttentionShape(heads=1, queries=LONG, keys=LONG, size=64)
    limited = dataclasses.replace(PLAIN_GPU, loop_turns=65_535)
    assert attention_for(limited, shape) is not None
    assert attention_for(limited, shape._replace(keys=MOST_UNFUSED_KEYS)) is None
    assert attention_for(limited, shape._replace(queries=100_000)) is None
    assert attention_for(SMALLEST_GPU, shape._replace(size=129)) is None


def test_a_graph_is_the_same_whichever_device_traced_it():
    arrays, graphs = operands(32, 32, 8, heads=8, shared_heads=8), []
    for device in (hardware.cpu(), HOST):
        spy = mock.patch.object(device, "prepare", wraps=device.prepare)
        with spy as prepare:
            hardware.results_on(device, attention(is_causal=True), *arrays)
        graphs.append(prepare.call_args.args[0])
    assert graphs[0] == graphs[1]
    assert {node.op for node in graphs[0].flat_nodes} >= ATTENTIONS
