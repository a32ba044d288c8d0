"""What a trace cannot follow gives the right numbers or an error, and harmless Python works."""

import copy
import functools
import itertools
import random
import threading

import numpy as np
import pytest

import gradloom as gl
from gradloom import nn, optim
from gradloom.nn import functional as F

X = np.ones((2, 2), np.float32)
imported_random, imported_rand = random.random, np.random.rand
GENERATOR = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def _on_reference():
    """What is traced does not depend on the device, and this one compiles nothing."""
    gl.use_device("reference")


def module(code, **attributes):
    """A module whose forward(self, x) has these lines."""
    names = dict(globals())
    exec("def forward(self, x):\n    " + code.replace("; ", "\n    "), names)
    made = type("Model", (nn.Module,), {"forward": names["forward"]})()
    for name, value in copy.deepcopy(attributes).items():
        setattr(made, name, value)
    return made


def results(function, count=5):
    return [function(gl.tensor(X)).numpy().tolist() for _ in range(count)]


STATE = [
    ("self.h = self.h + x; return self.h", gl.zeros(2)),
    ("self.h = self.h + 1; return x * self.h", gl.zeros(2)),
    ("self.h = x if self.h is None else self.h + x; return self.h", None),
    ("self.h = self.h + x.sum(); return x", 0),
    ("self.h += 1; return x * self.h", 0),
    ("self.h += 1; return x * 2 if self.h > 3 else x", 0),
    ("n = self.h; self.h = n + 1; return x * (n > 3)", 0),
    ("n = self.h = self.h + 1; return x * (n > 3)", 0),
    ("self.h = not self.h; return x * self.h", True),
    ("self.h['a'] = self.h['a'] + x; return self.h['a']", {"a": 0}),
    ("h = self.h; h[0] += 1; return x * (h[0] > 3)", [0]),
    ("self.h.append(x); return sum(self.h)", []),
    ("self.h.append(x); return x * (len(self.h) > 3)", []),
    ("self.h += 1; return x * self.h", np.zeros(2)),
]


@pytest.mark.parametrize(("code", "start"), STATE)
def test_state_in_a_plain_attribute_is_refused_and_left_as_it_was(code, start):
    model = module(code, h=start)
    for _ in range(2):
        with pytest.raises(gl.GradloomError, match=r"Model\.h .*nn\.Buffer"):
            gl.compile(model)(X)
    assert results(model) == results(module(code, h=start))


def test_an_iterator_is_state_too():
    model = module("return x * (next(self.steps) > 3)")
    model.steps = itertools.count()
    with pytest.raises(gl.GradloomError, match=r"Model\.steps .*nn\.Buffer"):
        gl.compile(model)(X)


def test_a_counter_that_training_advances_and_evaluation_uses_is_state():
    model = module("if not self.training: return x / self.n; self.n += 1; return x", n=0)
    compiled = gl.compile(model)
    compiled(X), compiled(X), compiled(X[:1])
    model.eval()
    with pytest.raises(gl.GradloomError, match=r"Model\.n .*nn\.Buffer"):
        compiled(X)
    model.n = 2
    assert compiled(X).tolist() == (X / 2).tolist()


def test_an_optimizer_that_counts_in_a_plain_attribute_is_refused():
    class Slowing(optim.Optimizer):
        count = 0

        def update(self, value, gradient, state, lr, settings):
            self.count += 1
            return value - lr / self.count * gradient

    weight = nn.Parameter([0.0])
    optimizer = Slowing([weight], lr=1)
    with pytest.raises(gl.GradloomError, match=r"Slowing\.count .*nn\.Buffer"):
        gl.compile(lambda: optimizer.minimize(weight.sum()))()
    assert (optimizer.count, weight.item()) == (0, 0)


def test_a_summary_and_an_export_leave_state_as_it_was(tmp_path):
    model = module("self.h = self.h + x; return self.h", h=gl.zeros(2))
    gl.summary(model, X)
    with pytest.raises(gl.GradloomError, match=r"nn\.Buffer"):
        gl.export_onnx(model, tmp_path / "model.onnx", X)
    assert model(X).tolist() == X.tolist()


HARMLESS = [
    ("self.h = x * 2; return self.h + 1", None),
    ("self.h += 1; return x", 0),
    ("self.h = self.h + 1; return x", 0),
    ("self.h.append(x); self.h.append(x.shape); return x", []),
    ("self.h['a'] = x * 2; return self.h['a'] * self.h['gain']", {"gain": 3}),
    ("self.h.clear(); self.h.append(x * 2); return sum(self.h)", []),
    ("if self.h is None: self.h = gl.tril(gl.ones((2, 2))); return x * self.h", None),
    ("if 2 not in self.h: self.h[2] = np.arange(2); return x * self.h[2]", {}),
    ("if self.h is None: self.h = nn.Linear(2, 2); return self.h(x)", None),
    ("if self.h: self.h, x = False, x * 2; return x", True),
    ("return x * np.random.default_rng(0).random()", None),
    ("np.random.seed(3); return x * np.random.rand()", None),
]


@pytest.mark.parametrize(("code", "start"), HARMLESS)
def test_stashes_logs_tallies_and_caches_work(code, start):
    gl.seed(0)
    expected = results(module(code, h=start))
    gl.seed(0)
    model, runs = module(code, h=start), []
    compiled = gl.compile(lambda x: runs.append(1) or model(x))
    np.testing.assert_allclose(results(compiled), expected, rtol=1e-6)
    compiled(X[:1])
    runs.clear()
    compiled(X), compiled(X[:1])
    assert not runs
    np.testing.assert_allclose(results(copy.deepcopy(model))[-1], expected[-1], rtol=1e-6)


DRAWS = [
    "return x * np.random.rand()",
    "return x + np.random.normal(size=x.shape)",
    "return x * random.random()",
    "return x * (random.random() < 1e-9)",
    "return x * (np.random.rand() < 1e-9)",
    "return x * (imported_random() < 1e-9)",
    "return x * (imported_rand() < 1e-9)",
    "return x * (GENERATOR.random() < 1e-9)",
    "return x * (self.generator.random() < 1e-9)",
    "return x * (self.others[0].random() < 1e-9)",
    "return x * (self.others[1].rand() < 1e-9)",
    "return nn.Linear(2, 2)(x)",
]


@pytest.mark.parametrize("code", DRAWS)
def test_the_hosts_random_numbers_are_refused(code):
    others = [random.Random(0), np.random.RandomState(0)]
    model = module(code, generator=np.random.default_rng(0), others=others)
    with pytest.raises(gl.GradloomError, match=r"gl\.random"):
        gl.predict(model, X)


def test_a_loss_of_fit_that_draws_on_the_host_is_refused():
    generator, model = np.random.default_rng(0), nn.Linear(2, 2)

    def loss(output, target):
        return F.mse_loss(output, target + generator.normal())

    with pytest.raises(gl.GradloomError, match=r"gl\.random"):
        gl.fit(model, (X, X), loss=loss, optimizer=optim.SGD(model.parameters()), epochs=1)


def test_a_step_of_a_scan_that_draws_on_the_host_is_refused():
    with pytest.raises(gl.GradloomError, match=r"gl\.random"):
        gl.scan(lambda total, x: (total + x * np.random.rand(), None), gl.zeros(2), X)


def test_another_thread_may_draw_during_a_trace():
    def forward(x):
        thread = threading.Thread(target=lambda: (random.random(), np.random.rand()))
        thread.start()
        thread.join()
        return x * 2

    functions = random.random, np.random.rand
    assert gl.compile(forward)(X).tolist() == (2 * X).tolist()
    assert (random.random, np.random.rand) == functions


class Tied(nn.Module):
    def __init__(self, store=lambda w: None):
        self.w = nn.Parameter([[1.0, 2.0], [3.0, 4.0]])
        self.tie(store)

    def tie(self, store):
        self.back = store(self.w)

    def forward(self, x):
        return x @ self.w @ self.back


class Cached(Tied):
    def __init__(self):
        self.w = nn.Parameter([[1.0, 2.0], [3.0, 4.0]])

    back = functools.cached_property(lambda self: self.w.T)


@pytest.mark.parametrize("store", [lambda w: w.T, lambda w: w * 2, lambda w: [{"a": w[0]}]])
def test_a_constructor_cannot_store_a_function_of_a_parameter(store):
    with pytest.raises(gl.GradloomError, match=r"Tied\.back .*in forward"):
        Tied(store)


@pytest.mark.parametrize("wrap", [lambda f: f, gl.compile])
@pytest.mark.parametrize("is_cached", [False, True])
def test_training_through_a_view_that_was_stored_later_is_refused(wrap, is_cached):
    model = Cached() if is_cached else Tied()
    if not is_cached:
        model.back = model.w.T
    optimizer = optim.SGD(model.parameters(), lr=0.01)
    step = wrap(lambda: optimizer.minimize(model(X).sum()))
    with pytest.raises(gl.GradloomError, match=r"nn\.Parameter|nn\.Buffer"):
        step(), step()


@pytest.mark.parametrize("wrap", [lambda f: f, gl.compile])
def test_a_function_of_a_frozen_parameter_serves_until_that_changes(wrap):
    class Frozen(Tied):
        def __init__(self):
            self.w = nn.Parameter([[1.0, 2.0], [3.0, 4.0]], requires_grad=False)
            self.back = self.w.T

    forward = wrap(model := Frozen())
    np.testing.assert_allclose(forward(X).numpy(), X @ np.float32([[5, 11], [11, 25]]))
    model.load_state_dict({"w": np.ones((2, 2), np.float32)})
    with pytest.raises(gl.GradloomError, match=r"Frozen\.back"):
        forward(X)


@pytest.mark.parametrize("wrap", [lambda f: f, gl.compile])
def test_a_function_of_a_buffer_serves_until_the_buffer_changes(wrap):
    model = module("return x * self.inverse", deviation=nn.Buffer(2.0))
    model.inverse = 1 / model.deviation
    forward = wrap(model)
    assert results(forward) == [(X / 2).tolist()] * 5
    model.load_state_dict({"deviation": np.float32(2)})
    assert results(forward) == [(X / 2).tolist()] * 5
    gl.compile(lambda: model.deviation.assign(4))()
    with pytest.raises(gl.GradloomError, match=r"Model\.inverse"):
        forward(gl.tensor(X))


def test_a_captured_view_takes_no_gradient_in_a_compiled_step():
    weight = nn.Parameter(X)
    back, optimizer = weight.T, optim.SGD([weight])
    with pytest.raises(gl.GradloomError, match="Compute it inside"):
        gl.compile(lambda: optimizer.minimize((weight @ back).sum()))()


def test_eager_training_may_keep_activations_and_detached_weights():
    code = "self.h = self.layer(x + self.h.detach()); self.all.append(self.h); return self.h"
    model = module(code, layer=nn.Linear(2, 2), h=gl.zeros(2), all=[])
    model.start = Tied(lambda w: w.detach().T)
    optimizer = optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        optimizer.minimize(model(X).sum())
        model.start(X)
    assert len(model.all) == 3 and model.h.numpy().sum() < model.all[0].numpy().sum()
