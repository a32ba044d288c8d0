"""gl.import_torch on modules that each use one feature of PyTorch."""

import collections
import math

import numpy as np
import pytest

import gradloom as gl
from gradloom.graph.node import topological_order
from gradloom.graph.ops import Op
from gradloom.tensors.context import deferring

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402
from torch.nn import functional as F  # noqa: E402
from torch_twins import assert_twins, output_difference  # noqa: E402


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
    gl.seed(0)
    gl.use_device("reference")


class After(nn.Module):
    """A function of what a linear layer gives, so that there are weights to train."""

    def __init__(self, function):
        super().__init__()
        self.linear, self.function = nn.Linear(4, 6), function

    def forward(self, x):
        return self.function(self.linear(x))


def test_a_cnn_takes_any_batch_and_picture_size():
    module = nn.Sequential(
        nn.Conv2d(3, 4, 3, padding=1),
        nn.BatchNorm2d(4),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(2),
        nn.ConvTranspose2d(4, 6, 3, stride=2, groups=2),
        nn.GroupNorm(2, 6),
        nn.AdaptiveAvgPool2d(2),
        nn.Flatten(),
        nn.Linear(24, 2),
    )
    assert_twins(module, torch.randn(2, 3, 8, 8), torch.randn(1, 3, 9, 7), torch.randn(40, 3, 4, 4))


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(4, 5, 2, bidirectional=True, proj_size=3),
        lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 5)),
        lambda: nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(3, momentum=None)),
        lambda: nn.GRU(4, 5, batch_first=True),
        lambda: nn.RNN(4, 5, bias=False, nonlinearity="relu"),
        lambda: nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True),
        lambda: nn.Sequential(nn.Conv1d(3, 3, 2), nn.InstanceNorm1d(3, track_running_stats=True)),
    ],
)
def test_layers_over_sequences(make):
    assert_twins(make(), torch.randn(2, 3, 4), torch.randn(5, 3, 4))


def _slices(x):
    y = torch.zeros(len(x), 8)
    y[:, 1:7] = x
    y[0, ::2] += x[0, :4]
    return y


def _old_view(x):
    row, other = x[0], x.t()[1:]
    x.mul_(3)
    other.unsqueeze_(0).add_(1)
    return row + x


def _chunks(x):
    y = x * 1
    y.view(-1, 2, 3).permute(2, 0, 1)[1] = 5
    y[x > 0] = 0.5
    y[[0, 1], [2, 3]] = x[:2, 0]
    y.diagonal().mul_(2)
    return y


def _without_gradient(x):
    with torch.no_grad():
        scale = x.abs().max()
    y = x / scale
    y.data.clamp_(-0.5, 0.5)
    return y


def _checked(x):
    assert x.isfinite().all()
    assert x.max().item() < 100
    if len(x) > 1 and (x > 1e6).any():
        raise ValueError("Too large.")
    return x


class _Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        ctx.save_for_backward(x)
        return x.round()

    @staticmethod
    def backward(ctx, gradient):
        return -ctx.factor * gradient * ctx.saved_tensors[0].cos(), None


@pytest.mark.parametrize(
    "function",
    [
        _slices,
        _old_view,
        _chunks,
        _without_gradient,
        _checked,
        lambda x: _Reversed.apply(x, 2.0) + x,
        lambda x: x * torch.arange(len(x)).sum().item(),
        lambda x: x * 0 if torch.rand([]) < 0.0 else x,
        lambda x: x * 2 if len(x) > 3 else x / len(x) ** 0.5,
        lambda x: F.normalize(F.elu(x)) @ torch.tensor([1.0, 2, 3, 4, 5, 6]),
    ],
)
def test_writes_branches_and_custom_gradients(function):
    assert_twins(After(function), torch.randn(3, 4), torch.randn(2, 4), torch.randn(7, 4))


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: x if x.sum() > 0 else -x, "reads a tensor's value"),
        (lambda x: x[x > 0], "aten.index.* depends on the data"),
        (lambda x: x * np.random.rand(), "NumPy's random numbers"),
        (lambda x: x.nonzero(), "aten.nonzero depends on the data"),
    ],
)
def test_a_refusal_names_the_operator_the_module_and_the_line(function, words):
    line = f"in 0, at .*test_import_torch.py:{function.__code__.co_firstlineno}"
    with pytest.raises(gl.GradloomError, match=f"{line}.*{words}"):
        gl.import_torch(nn.Sequential(After(function)), torch.randn(3, 4))


class _Remembering(nn.Module):
    def __init__(self, update):
        super().__init__()
        self.linear, self.update, self.count, self.last = nn.Linear(4, 4), update, 0, None
        self.total = torch.zeros(4)
        self.register_buffer("mean", torch.zeros(4))
        self.register_buffer("table", torch.ones(1, 1), persistent=False)

    def forward(self, x):
        return self.update(self, self.linear(x))


def _average(self, x):
    self.mean = 0.9 * self.mean + 0.1 * x.detach().mean(0)
    return x - self.mean


def _cache(self, x):
    if len(x) > len(self.table):
        self.table = torch.arange(len(x))[:, None] + 1.0
    self.last = x.detach()
    return _Pair(x * self.table[: len(x)], None)


def _limit(self, x):
    self.linear.weight.data = self.linear.weight.data.clamp(-0.2, 0.2)
    before, self.mean = self.mean, x.detach()[0]
    return self.linear(x.detach()), before


def _count(self, x):
    self.count += 1
    return x * self.count


def _add_up(self, x):
    self.total[:2] += x.detach()[0, :2]
    return x + self.total


def _carry(self, x):
    self.last = x if self.last is None else self.last.detach() + x
    return self.last


_Pair = collections.namedtuple("_Pair", ["first", "second"])


def test_a_module_may_replace_a_buffer_or_keep_a_cache():
    assert_twins(_Remembering(_average), torch.randn(3, 4), torch.randn(5, 4))
    assert_twins(_Remembering(_limit), torch.randn(3, 4), torch.randn(5, 4))
    model = assert_twins(_Remembering(_cache), torch.randn(3, 4), torch.randn(5, 4))
    assert model(np.ones((2, 4))).first.shape == (2, 4)


@pytest.mark.parametrize(
    ("update", "name"), [(_count, "count"), (_carry, "last"), (_add_up, "total")]
)
def test_memory_outside_buffers_is_refused_and_the_module_is_unchanged(update, name):
    module = _Remembering(update)
    with pytest.raises(
        gl.GradloomError, match=f"remembers earlier calls in the attribute '{name}'"
    ):
        gl.import_torch(module, torch.randn(3, 4))
    assert (module.count, module.last) == (0, None)
    assert "len" not in globals()


def test_weights_go_both_ways_as_they_are():
    def make():
        return nn.Sequential(nn.Conv2d(3, 3, 3), nn.BatchNorm2d(3), nn.Flatten())

    x, twin, other = torch.randn(2, 3, 4, 4), make(), make()
    model = gl.import_torch(make(), x)
    model(x)
    twin.load_state_dict(model.state_dict())
    assert twin[1].num_batches_tracked == 1
    assert output_difference(model.eval(), twin.eval(), x) < 1e-5
    model.load_state_dict(other.state_dict())
    assert output_difference(model, other.eval(), x) < 1e-5
    with pytest.raises(gl.GradloomError, match="graph is fixed"):
        model[0].weight = gl.nn.Parameter(np.ones(3))


class _Masked(nn.Module):
    """Attention with a mask that is built as transformers builds it, and spelled-out functions."""

    def __init__(self, allows):
        super().__init__()
        self.linear, self.allows = nn.Linear(4, 4), allows

    def forward(self, x, is_real):
        places = torch.arange(x.shape[1])
        mask = self.allows(places[:, None], places) & is_real[:, None, None, :]
        x = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)
        x = self.linear(x)
        x = 0.5 * x * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (x + 0.044715 * x**3.0)))
        x = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 0.1)
        heads = x.unflatten(-1, (2, 2)).transpose(1, 2)
        return F.scaled_dot_product_attention(heads, heads, heads, mask.expand(-1, 2, -1, -1))


@pytest.mark.parametrize(
    ("allows", "is_causal"),
    [(torch.ge, True), (torch.gt, False), (lambda q, k: (q >= k) & (q < k + 2), True)],
)
def test_a_causal_mask_reaches_the_kernel_as_is_causal(allows, is_causal):
    inputs = torch.randn(2, 5, 4), torch.rand(2, 5) > 0.3
    model = assert_twins(_Masked(allows), inputs)
    with deferring(None):
        nodes = topological_order([model(*inputs)._node])
    assert [x.attribute.is_causal for x in nodes if x.op is Op.ATTENTION] == [is_causal]
    assert not any(x.op is Op.POWER for x in nodes)


def test_dropout_follows_the_mode():
    model = gl.import_torch(nn.Dropout(0.25), torch.ones(2))
    assert np.mean(model(np.ones(4000)).numpy() == 0) == pytest.approx(0.25, abs=0.03)
    assert model.eval()(np.ones(4000)).numpy().all()
