"""Seeded random networks in ragged sizes give the reference device's results and gradients.

In bf16 a result may be far from float32's and still be right: a gradient may cancel to nothing, and
a rounding may change which element is the largest. So a result that is more than TOLERANCE off must
be about as far off on the reference device, once that rounds too. A failure prints its network.
"""

import functools
import os
from unittest import mock

import hardware
import numpy as np
import pytest
from conftest import require
from random_programs import Network
from simulator import Simulator

import gradloom as gl
from gradloom.backends import reference
from gradloom.backends.choice import current_device
from gradloom.backends.reference import HOST
from gradloom.dtypes import DType
from gradloom.graph import build, meaning
from gradloom.graph.attention import decomposed
from gradloom.graph.node import topological_order
from gradloom.graph.ops import ATTENTIONS, CONVOLUTIONS, MAPS, Op

QUICK_SEEDS = range(int(os.environ.get("GRADLOOM_TEST_SEEDS", "8")))
SEEDS = [
    *QUICK_SEEDS,
    *(pytest.param(n, marks=pytest.mark.long) for n in range(QUICK_SEEDS.stop, 640)),
]
TOLERANCE = 0.03
# Rounding a multiple of each value gives other errors of the same size.
MULTIPLES = np.linspace(1, 0.5, 8, endpoint=False, dtype=np.float32)
PRODUCTS = CONVOLUTIONS | {Op.MATMUL}


class Case:
    """Some values of a network and its gradients. Every third case adds those to its weights."""

    def __init__(self, seed, rows=1):
        self.seed, self.rows, self.weights, self.lines = seed, rows, {}, []
        with hardware.using(HOST):
            self.network()
        self.initial = {name: weight.numpy() for name, weight in self.weights.items()}

    def network(self):
        network = Network(self.seed, self.weights, self.rows)
        network.grow(7)
        self.lines = network.lines
        return network

    def step(self):
        network = self.network()
        outputs = [network.values[-1], network.random.choice(network.values[1:])]
        loss = sum(
            (x * network.generator.standard_normal(x.shape, np.float32)).sum() for x in outputs
        )
        results = {network.name(x): x for x in outputs if network.random.random() < 0.5}
        gradients = dict(zip(self.weights, gl.grad(loss, [*self.weights.values()]), strict=True))
        if self.seed % 3:
            return results | gradients
        for name, weight in self.weights.items():
            weight.assign(weight + gradients[name])
        return results

    def run(self, device, precision="f32"):
        """By name, each result, and each weight's gradient or change."""
        with hardware.using(device):
            for name, weight in self.weights.items():
                weight.assign(self.initial[name])
            results = gl.compile(self.step, precision=precision)()
            changes = {name: x.numpy() - self.initial[name] for name, x in self.weights.items()}
            return changes | {name: x.numpy() for name, x in results.items()}

    @functools.cached_property
    def exact(self):
        return self.run(HOST)

    def errors(self, device, precision="f32"):
        """Relative to each result's norm. Values are near 1, so one under 0.001 counts as that."""
        results, norm = self.run(device, precision), np.linalg.norm
        return {
            name: norm(results[name] - x) / (norm(x) + 1e-3 * x.size**0.5)
            for name, x in self.exact.items()
        }

    def rounding_errors(self, rounded_ops):
        """The largest errors of a reference device that rounds at these operations."""
        samples = []
        for multiple in MULTIPLES:
            with mock.patch.object(reference, "evaluate", rounding(rounded_ops, multiple)):
                samples.append(self.errors(HOST))
        return {name: max(errors[name] for errors in samples) for name in self.exact}

    def check(self, wrong):
        problems = [f"{name} is off by {error:.2%}" for name, error in wrong.items()]
        assert not problems, "\n".join([*problems, "", *self.lines])


def rounding(rounded_ops, multiple):
    """`meaning.evaluate` that rounds to bfloat16: products' operands, and results from then on."""
    after_products = set()

    def rounded(x):
        with np.errstate(over="ignore"):
            near = (x * multiple).astype(DType.BFLOAT16.numpy).astype(np.float32) / multiple
        return np.where(np.isinf(near), x, near)  # float32's lowest value stays finite

    def evaluate(node, *operands):
        if node.op in PRODUCTS | ATTENTIONS or not after_products.isdisjoint(node.operands):
            after_products.add(node)
        if node.op in ATTENTIONS:
            leaves = [build.leaf(x.shape, x.dtype) for x in node.operands]
            values = dict(zip(leaves, operands, strict=True))
            for x in topological_order([result := decomposed(node.with_operands(leaves))]):
                if x not in values:
                    values[x] = evaluate(x, *map(values.get, x.operands))
            return values[result]
        value = meaning.evaluate(
            node, *(map(rounded, operands) if node.op in PRODUCTS else operands)
        )
        is_rounded = node in after_products and node.op in rounded_ops and value.dtype == np.float32
        return rounded(value) if is_rounded else value

    return evaluate


def unexplained(errors, rounding_errors):
    return {name: x for name, x in errors.items() if not x <= 3 * rounding_errors[name]}


@functools.cache
def simulator(has_warpgroups):
    return hardware.limited(Simulator(has_warpgroups), poisons=True)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("card", ["simulated", "cuda"])
def test_bf16_is_off_by_no_more_than_rounding_explains(card, seed):
    if card == "cuda":
        require("cuda")
        if "bf16" not in current_device().precisions:
            pytest.skip("this card has no bfloat16 tensor cores")
    # Only long sums are split or fused into products, and they take long to simulate.
    case = Case(seed, rows=64 if card == "cuda" and seed % 4 == 0 else 1)
    errors = case.errors(current_device() if card == "cuda" else simulator(seed % 2 == 0), "bf16")
    wrong = {name: error for name, error in errors.items() if not error <= TOLERANCE}
    for rounded_ops in (PRODUCTS, PRODUCTS | MAPS):
        wrong = wrong and unexplained(wrong, case.rounding_errors(rounded_ops))
    case.check(wrong)
