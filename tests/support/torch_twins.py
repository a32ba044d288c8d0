"""Compares an imported model with the PyTorch module that it came from."""

import copy
import logging

import numpy as np
import torch
from torch.utils import _pytree

import gradloom as gl
from gradloom import optim

# pytest listens to every logger, and PyTorch then formats a stack for each symbolic length.
torch._logging._internal.trace_log = logging.Logger("unheard")


def call(model, inputs):
    if isinstance(inputs, dict):
        return model(**inputs)
    return model(*inputs) if isinstance(inputs, tuple) else model(inputs)


def tensors_in(nest):
    leaves = _pytree.tree_leaves(nest)
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor | gl.Tensor)]


def difference(ours, theirs):
    """The largest, as a share of the largest element or of 1. Infinities must be equal."""
    ours, theirs = np.asarray(ours, np.float64), theirs.detach().double().cpu().numpy()
    assert ours.shape == theirs.shape
    same = (ours == theirs) | (np.isnan(ours) & np.isnan(theirs))
    largest = np.abs(theirs[np.abs(theirs) < 1e30]).max(initial=1)
    with np.errstate(invalid="ignore"):
        return (
            np.nan_to_num(np.where(same, 0, np.abs(ours - theirs)), nan=np.inf).max(initial=0)
            / largest
        )


def output_difference(model, module, inputs):
    with torch.no_grad(), gl.no_grad():
        theirs = tensors_in(call(module, copy.deepcopy(inputs)))
        ours = tensors_in(gl.compile(lambda inputs: call(model, inputs))(as_arrays(inputs)))
    return max(difference(a, b) for a, b in zip(ours, theirs, strict=True))


def as_arrays(inputs):
    return _pytree.tree_map_only(torch.Tensor, lambda x: x.numpy(), inputs)


def _loss(output, tensor):
    """The model's own, or else a fixed random mix of its first result."""
    if isinstance(output, dict) and "loss" in output:
        return output["loss"]
    first = tensors_in(output)[0]
    mix = np.random.default_rng(0).normal(size=first.shape).astype(np.float32)
    return (first * tensor(mix)).sum() / np.sqrt(mix.size)


def train_in_pytorch(module, inputs, steps=3, lr=0.02):
    optimizer = torch.optim.SGD(module.parameters(), lr=lr)
    for _ in range(steps):
        optimizer.zero_grad()
        _loss(call(module, copy.deepcopy(inputs)), torch.from_numpy).backward()
        torch.nn.utils.clip_grad_norm_(module.parameters(), 1.0)
        optimizer.step()


def training_difference(model, module, inputs, steps=3, lr=0.02):
    """Trains both with SGD. It gives the largest difference of any state, and the largest move."""
    before = copy.deepcopy(module.state_dict())
    ours = optim.SGD(model.parameters(), lr=lr, max_grad_norm=1.0)
    step = gl.compile(lambda inputs: ours.minimize(_loss(call(model, inputs), gl.tensor)))
    for _ in range(steps):
        step(as_arrays(inputs))
    train_in_pytorch(module, inputs, steps, lr)
    after, states = module.state_dict(), model.state_dict()
    assert sorted(states) == sorted(after)
    moved = max(
        difference(before[name].numpy(), after[name]) for name, _ in module.named_parameters()
    )
    return max(difference(states[name], after[name]) for name in after), moved


def assert_twins(module, example, *others, trains=True):
    """In eval mode for all the inputs, and then after training on the example."""
    model = gl.import_torch(module.eval(), example)
    for inputs in (example, *others):
        assert output_difference(model, module, inputs) < 1e-5
    if trains:
        error, moved = training_difference(model.train(), module.train(), example)
        assert error < 1e-5
        assert moved > 1e-4
    return model
