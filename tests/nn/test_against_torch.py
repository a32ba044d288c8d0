"""Layers, optimizers and whole training runs give PyTorch's numbers from the same weights."""

import math

import numpy as np
import pytest
from small_runs import on_reference  # noqa: F401
from torch_oracle import assert_matches, compare, compare_layers, integers, normal, pair, torch

import gradloom as gl
from gradloom import nn, optim
from gradloom.errors import ShapeError
from gradloom.models import GPT
from gradloom.nn import functional as F

TF = torch.nn.functional


def channels_last(tensor):
    return tensor.permute(0, 2, 3, 1) if tensor.ndim == 4 else tensor


def copy_weights(theirs, ours):
    assert list(ours.state_dict()) == list(theirs.state_dict())
    ours.load_state_dict({name: channels_last(x) for name, x in theirs.state_dict().items()})


# Layers.


@pytest.mark.parametrize(
    ("name", "arguments", "keywords", "inputs"),
    [
        ("Linear", (7, 3), {}, [normal(2, 5, 7)]),
        ("Linear", (1, 1, False), {}, [normal(1, 1)]),
        ("Embedding", (11, 5), {}, [integers(11, 3, 7)]),
        ("Flatten", (), {}, [normal(2, 3, 5, 7)]),
        ("Flatten", (0, -2), {}, [normal(2, 3, 5, 7)]),
        ("Flatten", (), {}, [normal(0, 3, 5)]),
        ("LayerNorm", (13,), {}, [normal(3, 13)]),
        ("LayerNorm", ((3, 5), 0.1, True, False), {}, [normal(2, 3, 5)]),
        ("LayerNorm", (5,), {"elementwise_affine": False}, [normal(2, 5)]),
        ("RMSNorm", (13,), {}, [normal(3, 13)]),
        ("RMSNorm", ([3, 5], 0.1, False), {}, [normal(2, 3, 5)]),
        ("ReLU", (), {}, [normal(9)]),
        ("GELU", (), {}, [normal(9) * 3]),
        ("GELU", ("tanh",), {}, [normal(9) * 3]),
        ("CrossEntropyLoss", (), {}, [normal(6, 4), integers(4, 6)]),
        (
            "CrossEntropyLoss",
            (),
            {"ignore_index": 1, "reduction": "none"},
            [normal(9, 3), integers(3, 9)],
        ),
        ("MSELoss", (), {"reduction": "sum"}, [normal(6, 2), normal(6, 2, seed=1)]),
    ],
)
def test_layer(name, arguments, keywords, inputs):
    compare_layers(*pair(name, *arguments, **keywords), *inputs)


FUTURE = np.triu(np.ones((5, 5), bool), 1)
PADDING = np.arange(7) >= np.array([[7], [4]])


def test_self_attention_with_masks(device):
    def call(layer, x, padding, mask):
        return layer(x, x, x, key_padding_mask=padding, attn_mask=mask)

    layers = pair("MultiheadAttention", 12, 3, batch_first=True)
    compare_layers(*layers, normal(2, 5, 12), PADDING[:, :5], FUTURE, call=call)


@pytest.mark.parametrize("built_with", [{}, {"bias": False}, {"kdim": 5, "vdim": 7}])
@pytest.mark.parametrize(
    "masks",
    [
        {},
        {"key_padding_mask": PADDING},
        {"attn_mask": normal(5, 7), "key_padding_mask": normal(2, 7)},
        {"attn_mask": (integers(2, 6, 5, 7) == 0) & (np.arange(7) > 0)},
    ],
    ids=["none", "padding", "floats", "each head"],
)
def test_cross_attention(built_with, masks):
    def call(layer, query, key, value, *given):
        named = dict(zip(masks, given, strict=True))
        return layer(query, key, value, average_attn_weights=False, **named)

    ours, theirs = pair("MultiheadAttention", 12, 3, batch_first=True, **built_with)
    inputs = normal(2, 5, 12), normal(2, 7, ours.kdim), normal(2, 7, ours.vdim, seed=1)
    compare_layers(ours, theirs, *inputs, *masks.values(), call=call)


@pytest.mark.parametrize("shape", [(2, 5, 12), (5, 12)])
def test_is_causal_needs_no_mask(shape):
    ours, theirs = pair("MultiheadAttention", 12, 2, batch_first=True)
    compare(
        lambda x: ours(x, x, x, is_causal=True),
        lambda x: theirs(x, x, x, attn_mask=torch.from_numpy(FUTURE)),
        normal(*shape),
    )


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("Linear", (300, 2000)),
        ("Conv2d", (20, 2000, (3, 2))),
        ("Conv1d", (20, 2000, 3, 1, 0, 1, 4)),
        ("ConvTranspose2d", (20, 2000, 2, 1, 0, 0, 2)),
        ("BatchNorm2d", (8,)),
        ("LSTM", (10, 400)),
        ("Embedding", (100, 200)),
        ("LayerNorm", (8,)),
        ("RMSNorm", (8,)),
        ("MultiheadAttention", (96, 4)),
    ],
)
def test_initial_weights_have_the_same_distribution(name, arguments):
    ours, theirs = getattr(nn, name)(*arguments), getattr(torch.nn, name)(*arguments)
    quantiles = [0.05, 0.3, 0.5, 0.7, 0.95]
    for key, value in theirs.state_dict().items():
        drawn, expected = (
            np.quantile(x.numpy(), quantiles) for x in (ours.state_dict()[key], value)
        )
        np.testing.assert_allclose(drawn, expected, atol=0.1 * np.abs(expected).max(), err_msg=key)


def test_pytorchs_convolution_layout_is_never_taken_silently():
    with pytest.raises(ShapeError, match="from_torch"):
        nn.Conv2d(2, 4, 3).load_state_dict(torch.nn.Conv2d(2, 4, 3).state_dict())
    with pytest.raises(ShapeError, match="from_torch"):
        nn.ConvTranspose2d(2, 4, 3).load_state_dict(torch.nn.ConvTranspose2d(2, 4, 3).state_dict())
    with pytest.warns(UserWarning, match="fits either layout"):
        nn.Conv1d(3, 4, 3).load_state_dict(torch.nn.Conv1d(3, 4, 3).state_dict())
    with pytest.warns(UserWarning, match="fits either layout"):
        nn.Conv2d(3, 4, 3).load_state_dict(torch.nn.Conv2d(3, 4, 3).state_dict())


# Optimizers.

OPTIMIZERS = [
    ("SGD", {}),
    ("SGD", {"lr": 0.05, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
    ("SGD", {"lr": 0.05, "momentum": 0.8, "nesterov": True}),
    ("SGD", {"lr": 0.01, "momentum": 0.5, "maximize": True, "weight_decay": 0.1}),
    ("Adam", {}),
    ("Adam", {"lr": 0.05, "betas": (0.8, 0.9), "eps": 1e-2, "weight_decay": 0.1}),
    ("Adam", {"lr": 0.2, "betas": (0.5, 0.5), "amsgrad": True, "maximize": True}),
    ("Adam", {"lr": 0.01, "betas": (0.0, 0.0)}),
    ("AdamW", {}),
    ("AdamW", {"lr": 0.05, "betas": (0.9, 0.9999), "weight_decay": 0.3}),
]
START = [normal(7, 5), normal(3)]


def parameter_pairs():
    ours = [nn.Parameter(array) for array in START]
    return ours, [torch.nn.Parameter(torch.from_numpy(array).double()) for array in START]


def bowl(parameters, target):
    return sum(((parameter - target) ** 4).sum() for parameter in parameters) / 40


def their_step(optimizer, parameters, target, max_norm=None):
    optimizer.zero_grad()
    bowl(parameters, target).backward()
    if max_norm:
        torch.nn.utils.clip_grad_norm_(parameters, max_norm)
    optimizer.step()


def assert_same_parameters(ours, theirs):
    for our_parameter, their_parameter in zip(ours, theirs, strict=True):
        assert_matches(our_parameter, their_parameter, tolerance=2e-6)


def twenty_steps(name, settings, prepare):
    ours, theirs = parameter_pairs()
    optimizer = getattr(optim, name)(ours, **settings)
    their_optimizer = getattr(torch.optim, name)(theirs, **settings)
    step = prepare(lambda target: optimizer.minimize(bowl(ours, target)))
    for target in normal(20).tolist():
        step(target)
        their_step(their_optimizer, theirs, target)
        assert_same_parameters(ours, theirs)


@pytest.mark.parametrize(("name", "settings"), OPTIMIZERS)
def test_twenty_eager_steps(name, settings):
    twenty_steps(name, settings, lambda step: step)


@pytest.mark.parametrize(("name", "settings"), [OPTIMIZERS[1], OPTIMIZERS[-1]])
def test_twenty_compiled_steps(device, name, settings):
    twenty_steps(name, settings, gl.compile)


def test_groups_clipping_and_a_schedule_together(device):
    def groups(parameters):
        return [{"params": parameters[:1]}, {"params": parameters[1:], "weight_decay": 0}]

    ours, theirs = parameter_pairs()
    schedule = optim.warmup_cosine(0.05, 20, warmup_steps=4, final=0.005)
    optimizer = optim.AdamW(groups(ours), schedule, eps=0.1, weight_decay=0.1, max_grad_norm=2.0)
    their_optimizer = torch.optim.AdamW(groups(theirs), eps=0.1, weight_decay=0.1)
    step = gl.compile(lambda target: optimizer.minimize(bowl(ours, target)))
    for number, target in enumerate(normal(20).tolist()):
        falling = 0.005 + 0.0225 * (1 + math.cos(math.pi * (number - 4) / 16))
        for group in their_optimizer.param_groups:
            group["lr"] = 0.05 * (number + 1) / 4 if number < 4 else falling
        step(target)
        their_step(their_optimizer, theirs, target, max_norm=2.0)
    assert_same_parameters(ours, theirs)


def test_a_parameter_reached_now_and_then_counts_its_own_steps():
    ours, theirs = parameter_pairs()
    optimizer, their_optimizer = optim.AdamW(ours, 0.05), torch.optim.AdamW(theirs, 0.05)
    for number in range(9):
        used = 2 if number % 3 == 2 else 1
        optimizer.minimize(bowl(ours[:used], 1.0))
        their_step(their_optimizer, theirs[:used], 1.0)
    assert_same_parameters(ours, theirs)


@pytest.mark.parametrize(("name", "settings"), [OPTIMIZERS[1], OPTIMIZERS[-1]])
def test_training_goes_on_from_pytorchs_optimizer_state(name, settings):
    ours, theirs = parameter_pairs()
    their_optimizer = getattr(torch.optim, name)(theirs, **settings)
    for _ in range(3):
        their_step(their_optimizer, theirs, 1.0)
    for our_parameter, their_parameter in zip(ours, theirs, strict=True):
        our_parameter.assign(their_parameter)
    optimizer = getattr(optim, name)(ours)
    optimizer.load_state_dict(their_optimizer.state_dict())
    optimizer.minimize(bowl(ours, 1.0))
    their_step(their_optimizer, theirs, 1.0)
    assert_same_parameters(ours, theirs)


# Whole models.


class FlattenChannelsLast(torch.nn.Module):
    def forward(self, images):
        return channels_last(images).flatten(1)


def mlp(layers):
    return layers.Sequential(
        layers.Linear(784, 512),
        layers.ReLU(),
        layers.Linear(512, 512),
        layers.ReLU(),
        layers.Linear(512, 10),
    )


def cnn(layers, flatten):
    return layers.Sequential(
        layers.Conv2d(1, 32, 3, padding=1),
        layers.ReLU(),
        layers.MaxPool2d(2),
        layers.Conv2d(32, 64, 3, padding=1),
        layers.ReLU(),
        layers.MaxPool2d(2),
        flatten,
        layers.Linear(3136, 128),
        layers.ReLU(),
        layers.Linear(128, 10),
    )


class TorchGPT(torch.nn.Module):
    """The same network from PyTorch's own transformer layers."""

    def __init__(self, ours):
        super().__init__()
        width, gelu = ours.width, torch.nn.GELU("tanh")
        self.tokens = torch.nn.Embedding(ours.vocab_size, width)
        self.positions = torch.nn.Embedding(ours.context, width)
        self.blocks = torch.nn.ModuleList(
            torch.nn.TransformerEncoderLayer(
                width, ours.heads, 4 * width, 0.0, gelu, batch_first=True, norm_first=True
            )
            for _ in range(ours.layers)
        )
        self.norm = torch.nn.LayerNorm(width)
        with torch.no_grad():
            for theirs, parameter in zip(self.in_our_order(), ours.parameters(), strict=True):
                theirs.copy_(torch.from_numpy(parameter.numpy()))

    def in_our_order(self):
        parts = [self.tokens, self.positions]
        for block in self.blocks:
            parts += [block.norm1, block.self_attn, block.norm2, block.linear1, block.linear2]
        return [parameter for part in [*parts, self.norm] for parameter in part.parameters()]

    def forward(self, ids):
        mask = torch.nn.Transformer.generate_square_subsequent_mask(ids.shape[1])
        x = self.tokens(ids) + self.positions.weight[: ids.shape[1]]
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        return self.norm(x) @ self.tokens.weight.T


def assert_trains_alike(ours, their_forward, their_parameters, inputs, labels):
    """Ten AdamW steps give the same losses, and the first gives the same gradients."""
    optimizer = optim.AdamW(ours.parameters(), 3e-4)
    their_optimizer = torch.optim.AdamW(their_parameters, 3e-4)

    @gl.compile
    def step(x, y):
        loss = F.cross_entropy(ours(x), y)
        gradients = gl.grad(loss, ours.parameters())
        optimizer.step(gradients)
        return loss, gradients

    for number in range(10):
        loss, gradients = step(inputs, labels)
        their_optimizer.zero_grad()
        logits = their_forward(torch.from_numpy(inputs))
        their_loss = TF.cross_entropy(logits.flatten(0, -2), torch.from_numpy(labels).flatten())
        their_loss.backward()
        their_optimizer.step()
        assert loss.item() == pytest.approx(their_loss.item(), abs=1e-4), f"step {number}"
        if number == 0:
            names = dict(ours.named_parameters())
            for name, gradient, theirs in zip(names, gradients, their_parameters, strict=True):
                expected = channels_last(theirs.grad).numpy()
                error = np.linalg.norm(gradient.numpy() - expected) / np.linalg.norm(expected)
                assert error < 1e-4, name


@torch.no_grad()
def examples_clear_of_kinks(layers, count, *shape):
    """Random inputs in which no ReLU or pooling is decided by rounding.

    There the gradient jumps, so two correct float32 programs may disagree by any amount.
    """
    candidates, margin = normal(3 * count, *shape), 5e-6
    x = torch.from_numpy(candidates).movedim(-1, 1)
    is_clear = torch.ones(len(x), dtype=torch.bool)
    for layer in layers:
        if isinstance(layer, torch.nn.ReLU):
            is_clear &= (x.abs() > margin).flatten(1).all(1)
        if isinstance(layer, torch.nn.MaxPool2d):
            best, second = x.unfold(2, 2, 2).unfold(3, 2, 2).flatten(-2).topk(2).values.unbind(-1)
            is_clear &= ((best - second > margin) | (best == 0)).flatten(1).all(1)
        x = layer(x)
    assert is_clear.sum() >= count
    return candidates[is_clear.numpy()][:count]


def test_mlp_trains_alike(device):
    ours, theirs = mlp(nn), mlp(torch.nn)
    copy_weights(theirs, ours)
    inputs = examples_clear_of_kinks(theirs, 128, 784)
    assert_trains_alike(ours, theirs, [*theirs.parameters()], inputs, integers(10, 128))


def test_cnn_trains_alike(device):
    ours, theirs = cnn(nn, nn.Flatten()), cnn(torch.nn, FlattenChannelsLast())
    copy_weights(theirs, ours)
    batch = 16 if gl.use_device(device).kind == "software" else 128
    assert_trains_alike(
        ours,
        lambda images: theirs(images.permute(0, 3, 1, 2)),
        [*theirs.parameters()],
        examples_clear_of_kinks(theirs, batch, 28, 28, 1),
        integers(10, batch),
    )


def test_gpt_trains_alike(device):
    ours = GPT(vocab_size=65, context=40, layers=2, heads=3, width=48)
    theirs = TorchGPT(ours)
    text = integers(65, 5, 34)
    assert_trains_alike(ours, theirs, theirs.in_our_order(), text[:, :-1], text[:, 1:])
