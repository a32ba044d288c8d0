"""The calls in docs/migrating.md give the other libraries' formulas, and its names exist."""

import ast
import inspect
import math
import re
from pathlib import Path

import numpy as np
import pytest
from small_runs import on_reference  # noqa: F401

import gradloom as gl
from gradloom import nn, optim
from gradloom.nn import functional as F

PAGE = (Path(__file__).parents[2] / "docs/migrating.md").read_text("utf-8")
NAMES = {"gl": gl, "nn": nn, "optim": optim, "F": F}
# intricate has no defaults.
CHOSEN = {"lr": 0.05, "gamma": 0.8, "epsilon": 0.01, "beta1": 0.7, "beta2": 0.9}


def call_in_row(library, feature, **variables):
    section = PAGE.split(f"## From {library}\n")[1].split("\n## ")[0]
    (code,) = re.findall(rf"^\| {re.escape(feature)} \| `([^`]+)`", section, re.MULTILINE)
    return eval(code, NAMES | CHOSEN | variables)


# Each rule takes the gradient, two running values and the step from 1, and gives the change too.


def momentum(lr, gamma):
    return lambda g, u, _, t: (u := gamma * u + lr * g, 0, -u)


def adam(lr, beta1, beta2, eps):
    def rule(g, m, v, t):
        m, v = beta1 * m + (1 - beta1) * g, beta2 * v + (1 - beta2) * g**2
        return m, v, -lr * m / (1 - beta1**t) / (np.sqrt(v / (1 - beta2**t)) + eps)

    return rule


def root_mean(old_share, new_share):
    def rule(g, a, _, t):
        a = old_share * a + new_share * g**2
        return a, 0, -0.001 * g / (np.sqrt(a) + 1e-8)

    return rule


def adadelta(g, a, d, t):
    a = 0.95 * a + 0.05 * g**2
    change = -g * np.sqrt(d + 1e-6) / np.sqrt(a + 1e-6)
    return a, 0.95 * d + 0.05 * change**2, change


def nesterov(g, u, _, t):
    """The change of the point looked ahead to, p - gamma u, where the gradient is taken."""
    new = 0.8 * u + 0.05 * g
    return new, 0, -new - 0.8 * (new - u)


def adagrad_with_epsilon_inside(g, total, _, t):
    return total + g**2, 0, -0.05 * g / np.sqrt(total + g**2 + 0.01)


def after(clip, rule):
    return lambda g, *others: rule(clip(g), *others)


def unit_norm(g):
    return g / max(np.linalg.norm(g), 1)


RULES = {
    ("neurex", "SGD"): after(unit_norm, momentum(0.001, 0.9)),
    ("neurex", "Adam"): after(unit_norm, adam(0.001, 0.9, 0.999, 1e-8)),
    ("neurex", "SGD of 0.0.7"): momentum(0.001, 0),
    ("neurex", "Adam of 0.0.7"): adam(0.001, 0.9, 0.999, 1e-8),
    ("neurex", "AdaGrad of 0.0.7"): root_mean(1, 1),
    ("neurex", "RMSprop of 0.0.7"): root_mean(0.9, 0.1),
    ("neurex", "Adadelta of 0.0.7"): adadelta,
    ("intricate", "Basic optimizer"): momentum(0.05, 0),
    ("intricate", "Momentum"): momentum(0.05, 0.8),
    ("intricate", "Nesterov"): nesterov,
    ("intricate", "Adagrad"): adagrad_with_epsilon_inside,
    ("intricate", "Adam"): adam(0.05, 0.7, 0.9, 0.01),
    ("tensorloop", "The update of 2.2.7"): after(lambda g: g.clip(-8, 8), momentum(0.02, 0)),
}


@pytest.mark.parametrize(("library", "feature"), RULES)
def test_an_optimizer(library, feature):
    scales = [1e-8, 0.3, 10]  # where epsilon counts, where nothing is clipped, and where all is
    parameters = [nn.Parameter(np.zeros(4)) for _ in scales]
    optimizer = call_in_row(library, feature, parameters=parameters)
    steps = np.random.default_rng(0).normal(size=(20, len(scales), 4)) * np.c_[scales]
    for gradients in steps:
        optimizer.step(list(gradients))
    for parameter, gradients in zip(parameters, steps.swapaxes(0, 1), strict=True):
        expected = first = second = 0
        for step, gradient in enumerate(gradients, start=1):
            first, second, change = RULES[library, feature](gradient, first, second, step)
            expected = expected + change
        np.testing.assert_allclose(parameter, expected, atol=1e-5 * abs(expected).max())


CURVES = {
    "`stepDecay`": lambda epoch: 0.5 ** (epoch // 10),
    "`exponentialDecay`": lambda epoch: 0.96**epoch,
    "`cosineAnnealing`": lambda epoch: (1 + math.cos(math.pi * epoch / 100)) / 2,
}


@pytest.mark.parametrize("feature", CURVES)
def test_a_schedule(feature):
    optimizer = optim.SGD([nn.Parameter(0.0)], lr=0.001)
    scheduler = call_in_row("neurex", feature, optimizer=optimizer)
    for epoch in range(120):
        assert optimizer.lr == pytest.approx(0.001 * CURVES[feature](epoch), rel=1e-9, abs=1e-15)
        scheduler.step()


def test_the_plateau():
    optimizer = optim.SGD([nn.Parameter(0.0)], lr=0.001)
    scheduler = call_in_row("neurex", "`reduceOnPlateau`", optimizer=optimizer)
    rate, best, waited = 0.001, math.inf, 0
    for loss in [*np.linspace(5, 4.996, 20), *np.linspace(0.1, 0.0999, 80)]:
        best, waited = (loss, 0) if loss < best - 1e-4 else (best, waited + 1)
        if waited > 5:
            rate, waited = max(rate / 2, 1e-6), 0
        scheduler.step(loss)
        assert optimizer.lr == rate
    assert rate == 1e-6


@pytest.mark.parametrize(("size", "stride"), [(2, 1), (3, 1), (3, 2), (2, 3)])
def test_neurex_pools_with_windows_cut_off_at_the_edges(size, stride):
    image = np.random.default_rng(0).normal(size=(7, 6)).astype(np.float32)
    (padding,) = re.findall(r"Max pooling, same \| Add `padding=([^`]+)`", PAGE)
    layer = nn.MaxPool2d(size, stride, eval(padding))
    expected = [
        [image[y : y + size, x : x + size].max() for x in range(0, 6, stride)]
        for y in range(0, 7, stride)
    ]
    np.testing.assert_array_equal(layer(image[None, :, :, None])[0, :, :, 0], expected)


def test_every_call_of_ours_names_what_exists_and_fits_its_signature():
    ours = re.sub(r"(?m)^\|[^|]*", "", PAGE)  # The first column has the other library's names.
    for code in re.findall(r"`((?:gl|nn|optim|F)\.[^`]+)`", ours):
        name, _, arguments = code.partition("(")
        function = eval(name, dict(NAMES))
        if arguments and "..." not in arguments:
            call = ast.parse(code, mode="eval").body
            keywords = dict.fromkeys(keyword.arg for keyword in call.keywords)
            inspect.signature(function).bind(*call.args, **keywords)
