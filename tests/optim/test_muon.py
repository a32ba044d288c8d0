"""Muon follows PyTorch's, which rounds its iteration to bfloat16."""

import numpy as np
import pytest
from small_runs import on_reference  # noqa: F401
from torch_oracle import normal, torch

from gradloom import nn, optim
from gradloom.errors import ShapeError
from gradloom.optim.muon import MuonWithAdamW


@pytest.mark.parametrize("settings", [{}, {"nesterov": False, "adjust_lr_fn": "match_rms_adamw"}])
def test_muon_takes_pytorchs_steps(settings, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)  # so that the oracle is exact
    starts = [normal(9, 4), normal(3, 8), normal(9, 4, seed=9)]  # two of them move as one stack
    ours = [nn.Parameter(start) for start in starts]
    theirs = [torch.nn.Parameter(torch.tensor(start).double()) for start in starts]
    optimizer = optim.Muon(iter(ours), lr=0.05, **settings)
    their_optimizer = torch.optim.Muon(theirs, lr=0.05, **settings)
    for step in range(6):
        gradients = [normal(*x.shape, seed=3 * step + at) for at, x in enumerate(starts)]
        optimizer.step(gradients)
        for parameter, gradient in zip(theirs, gradients, strict=True):
            parameter.grad = torch.tensor(gradient).double()
        their_optimizer.step()
        if step == 2:
            optimizer = optim.Muon(ours)
            optimizer.load_state_dict(their_optimizer.state_dict())
    for own, other in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(own, other.detach(), atol=1e-5)


def test_one_optimizer_takes_the_steps_of_muon_and_of_adamw(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)
    starts = [normal(4, 6, seed=at) for at in range(3)]
    ours = [nn.Parameter(start) for start in starts]
    theirs = [torch.nn.Parameter(torch.tensor(start).double()) for start in starts]
    groups = [{"params": ours[:2], "muon": True, "weight_decay": 0.5}, {"params": ours[2:]}]
    optimizer = MuonWithAdamW(groups, 0.05, (0.9, 0.99), ns_steps=3)
    their_optimizers = (
        torch.optim.Muon(theirs[:2], 0.05, 0.5, ns_steps=3, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(theirs[2:], 0.05, (0.9, 0.99), weight_decay=0),
    )
    for step in range(3):
        gradients = [normal(4, 6, seed=3 * step + at + 3) for at in range(3)]
        optimizer.step(gradients)
        for parameter, gradient in zip(theirs, gradients, strict=True):
            parameter.grad = torch.tensor(gradient).double()
        for their_optimizer in their_optimizers:
            their_optimizer.step()
    for own, other in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(own, other.detach(), atol=1e-5)


def test_muon_refuses_what_is_no_matrix():
    with pytest.raises(ShapeError, match=r"shape \(2,\).*AdamW"):
        optim.Muon(nn.Linear(3, 2).parameters())
