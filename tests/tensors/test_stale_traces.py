"""A compiled function follows every change to the modules and optimizers that it uses."""

import dataclasses
import gc
import types
import weakref

import numpy as np
import pytest

import gradloom as gl
from gradloom import nn, optim
from gradloom.nn import functional as F

X = np.array([[1.0, -2.0], [3.0, 4.0]], np.float32)


@pytest.fixture(autouse=True)
def _on_reference():
    """What is traced does not depend on the device, and this one compiles nothing."""
    gl.use_device("reference")


@dataclasses.dataclass(slots=True)
class Config:
    scale: float = 1.0


class Everything(nn.Module):
    """It keeps its settings and layers in every way that Python offers."""

    def __init__(self):
        self.first = nn.Linear(2, 2)
        self.stack = nn.Sequential(nn.Linear(2, 2), nn.Tanh())
        self.listed = nn.ModuleList([nn.Linear(2, 2)])
        self.plain = self.alias = [nn.Linear(2, 2), [nn.Tanh()]]
        self.named = {"a": nn.Linear(2, 2), "gain": 1.0}
        self.skipped = set()
        self.config, self.options = Config(), types.SimpleNamespace(shifts=[0.0])
        self.small, self.large = np.ones(2), np.ones(10_000)
        self.constant, self.activation, self.offset = gl.ones(2), F.relu, 0.5

    def forward(self, x):
        x = self.stack(self.first(x))
        for layer in *self.listed, self.plain[0], *self.plain[1], self.named["a"]:
            x = layer(x)
        x = x * self.named["gain"] * self.config.scale * self.factor + self.options.shifts[0]
        x = x * self.small * self.large[:2] * self.constant + getattr(self, "offset", 0)
        x = x + self.activation(x) + getattr(self, "extra", 0) + len(self.skipped)
        return x + sum(parameter.sum() for parameter in self.parameters())


CHANGES = [
    "m.first.weight = nn.Parameter(np.eye(2))",
    "m.first.bias = None",
    "m.first = nn.Linear(2, 2)",
    "m.first.forward = lambda x: x",
    "m.stack.append(nn.Sigmoid())",
    "m.stack.insert(0, nn.ReLU())",
    "m.stack[1] = nn.Sigmoid()",
    "del m.stack[1]",
    "m.listed += [nn.Tanh()]",
    "m.plain[0] = nn.Linear(2, 2)",
    "m.alias[1].append(nn.Sigmoid())",
    "m.named['a'] = nn.Linear(2, 2)",
    "m.named.update(gain=3.0)",
    "m.skipped.add('a')",
    "m.config.scale = 2.0",
    "m.options.shifts[0] = 1.0",
    "m.small[0] = 5",
    "m.large[0] = 5",
    "m.constant = gl.full(2, 3.0)",
    "m.activation = F.gelu",
    "del m.offset",
    "m.extra = 1.0",
    "vars(m)['offset'] = 2.0",
    "m.factor = 3.0",
    "type(m).factor = 3.0",
    "m.unused = nn.Parameter([4.0])",
]


def counted(function):
    """The compiled function, and a list that grows by one for each trace."""
    traces = []
    return gl.compile(lambda *inputs: traces.append(1) or function(*inputs)), traces


def everything():
    gl.seed(0)
    return type("Model", (Everything,), {"factor": 1.0})()


def close(actual, expected):
    np.testing.assert_allclose(np.asarray(actual), np.asarray(expected), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_a_module_is_seen(change):
    model, x = everything(), gl.tensor(X)
    compiled, traces = counted(model)
    before = compiled(x).numpy()
    close(compiled(x), before)
    exec(change, {"m": model, "nn": nn, "np": np, "gl": gl, "F": F})
    after = compiled(x).numpy()
    close(compiled(x), after)
    close(after, model(x))
    assert not np.allclose(after, before)
    assert len(traces) == 2


def test_what_changes_no_number_does_not_trace_again():
    model, other = everything(), everything()
    compiled, traces = counted(model)
    compiled(X)
    model.offset, model.first.weight = 1 / 2, model.first.weight
    model.config, model.small, model.named = Config(), np.ones(2), dict(model.named)
    model.metadata, model.epoch, model.stack.preprocessing = {"a": 1}, 3, object()
    model.large.sum()
    other.offset = 2.0
    other.stack.append(nn.ReLU())
    compiled(X)
    assert len(traces) == 1
    model.named["gain"] = 2.0  # in the new dict
    close(compiled(X), model(X))


def test_switching_back_and_forth_reuses_the_traces():
    model = nn.Sequential(nn.Linear(2, 2), nn.Dropout(0.5))
    compiled, traces = counted(model)
    for _ in range(3):
        for p in 0.5, 0.25:
            model.train()[1].p = p
            compiled(X)
        model.eval()
        compiled(X)
    assert len(traces) == 3


def test_replaced_weights_are_freed_and_the_warning_names_the_attribute(device):
    layer, old = nn.Linear(2, 2, bias=False), []
    compiled = gl.compile(layer)
    with pytest.warns(UserWarning, match=r"Linear\.weight changed"):
        for n in range(12):
            layer.weight = nn.Parameter(n * np.eye(2))
            old.append(weakref.ref(layer.weight))
            close(compiled(X), n * X)
    gc.collect()
    assert sum(reference() is not None for reference in old) <= 4


def test_layers_that_the_function_builds_are_no_change():
    model = nn.Sequential(nn.Linear(2, 2), nn.Tanh())
    compiled, traces = counted(lambda x: nn.ModuleList([nn.ReLU()])[0](model[:1](x)))
    for _ in range(3):
        close(compiled(X), F.relu(model[0](X)))
        nn.ReLU().note = []
    assert len(traces) == 1


def test_a_callback_changes_the_model_for_training_and_validation(device):
    class Change(gl.callbacks.Callback):
        def on_epoch_end(self, run, results):
            run.model[0].weight, run.model[1].p = nn.Parameter(2 * np.eye(2)), 0

    model = nn.Sequential(nn.Linear(2, 2), nn.Dropout(0.9))
    model[0].bias.assign(0)
    options = {"loss": F.mse_loss, "optimizer": optim.SGD(model.parameters(), lr=0)}
    data = X, 2 * X
    history = gl.fit(model, data, epochs=2, validation=data, callbacks=[Change()], **options)
    assert history["loss"][0] > 1 and history["val_loss"][0] > 1
    assert history["loss"][1] == history["val_loss"][1] == 0


class Scaled(optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, lr, gains=[1.0])
        self.scale = 1.0

    def update(self, value, gradient, state, lr, settings):
        return value - lr * self.scale * settings["gains"][0] * gradient


@dataclasses.dataclass
class Constant:
    rate: float = 1.0

    def __call__(self, steps):
        return self.rate


@pytest.mark.parametrize(
    "change",
    [
        "optimizer.scale = 0.5",
        "optimizer.param_groups[0]['gains'] = [0.5]",
        "optimizer.param_groups[0]['gains'][0] = 0.5",
        "optimizer.max_grad_value = 0.5",
        "schedule.rate = 0.5",
    ],
)
def test_a_change_to_an_optimizer_or_its_schedule_is_seen(change):
    weight, schedule = nn.Parameter([0.0]), Constant()
    optimizer = Scaled([weight], schedule)
    step, traces = counted(lambda: optimizer.minimize(weight.sum()))
    step()
    exec(change, {"optimizer": optimizer, "schedule": schedule})
    step(), step()
    assert (weight.item(), len(traces)) == (-2, 2)


def test_generation_follows_a_changed_setting():
    gl.seed(0)
    model = gl.models.GPT(vocab_size=8, context=8, layers=1, heads=1, width=8)
    model.preprocessing = types.SimpleNamespace(
        vocab_size=8,
        encode=lambda text: np.array([int(x) for x in text]),
        decode=lambda ids: "".join(map(str, ids)),
    )
    gl.generate(model, "12", 3, temperature=0)
    model.logits = lambda x: x * 0 + gl.eye(8)[5]
    assert gl.generate(model, "12", 3, temperature=0) == "555"
