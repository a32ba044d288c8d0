"""Layout propagation, on graphs that transpose around each convolution as imported ones do."""

import numpy as np
import pytest

import gradloom as gl
from gradloom.compiler.passes.layout import propagate_layouts
from gradloom.compiler.passes.simplify import simplify
from gradloom.compiler.rewriting import Target
from gradloom.graph.meaning import evaluate
from gradloom.graph.node import topological_order
from gradloom.graph.ops import Op
from gradloom.nn import functional as F
from gradloom.tensors.context import deferring


def convolve(x, weight):
    return F.conv2d(x.transpose(0, 2, 3, 1), weight, padding=1).transpose(0, 3, 1, 2)


def shuffle(x):
    return x.reshape(2, 2, 3, 4, 5).swapaxes(1, 2).reshape(x.shape)


# Between two convolutions of [2, 6, 4, 5]. True if no transpose of such a tensor should be left.
BETWEEN = {
    "residual": (lambda x: F.relu(x) + x * gl.arange(6).reshape(6, 1, 1), True),
    "gate": (lambda x: x * F.sigmoid(x.mean((2, 3), keepdims=True)), True),
    "norm of channels": (lambda x: (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True), True),
    "join": (lambda x: gl.concatenate([x[:, 4:], F.silu(x[:, :4])], 1), True),
    "pad": (
        lambda x: gl.pad(x, [(0, 0), (0, 0), (1, 0), (0, 2)], constant_values=2)[..., ::2],
        True,
    ),
    "tokens": (
        lambda x: F.gelu(x.reshape(2, 6, 20).swapaxes(1, 2)).swapaxes(1, 2).reshape(x.shape),
        True,
    ),
    "upsample": (lambda x: gl.repeat(gl.repeat(x, 2, 2), 2, 3), True),
    "shuffle": (shuffle, False),
    "groups": (
        lambda x: (x.reshape(2, 3, -1) - x.reshape(2, 3, -1).max(2, keepdims=True)).reshape(
            x.shape
        ),
        False,
    ),
    "rows": (lambda x: x * x.sum((0, 2), keepdims=True) + x.max(3, keepdims=True), False),
    "one pixel": (lambda x: gl.tanh(x[:1, :, :1, 1:]).reshape(1, 6, 2, 2), False),
}


def values_of(results):
    values = {}
    for node in topological_order(results):
        if node.op is Op.INPUT:
            storage = node.attribute.storage
            values[node] = storage.device.download(storage).reshape(node.shape)
        else:
            values[node] = evaluate(node, *(values[x] for x in node.operands))
    return [values[node] for node in results]


@pytest.mark.parametrize("name", BETWEEN)
def test_transposes_between_convolutions_cancel(name):
    between, is_free = BETWEEN[name]
    generator = np.random.default_rng(0)
    x, first, second = (
        gl.tensor(generator.normal(size=shape))
        for shape in [(2, 4, 5, 3), (6, 3, 3, 3), (7, 3, 3, 6)]
    )
    with deferring(None):
        output = convolve(between(convolve(x.transpose(0, 3, 1, 2), first)), second)
        loss = gl.sin(output.transpose(0, 2, 3, 1) / 100).sum()
        traced = [value._node for value in (loss, *gl.grad(loss, [x, first, second]))]
    results = propagate_layouts(simplify(traced, Target(None)), Target(None))
    for value, expected in zip(values_of(results), values_of(traced), strict=True):
        np.testing.assert_allclose(value, expected, rtol=1e-4, atol=1e-5)
    if is_free:
        order = topological_order(results)
        assert not [
            node
            for node in order
            if node.op is Op.TRANSPOSE and len(node.shape) == 4 and node.size >= 240
        ]
