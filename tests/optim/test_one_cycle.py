"""OneCycleLR and MultiStepLR give PyTorch's training, in a loop and in gl.fit."""

import numpy as np
import pytest
from small_runs import on_reference  # noqa: F401
from torch_oracle import assert_matches, normal, pair, to_torch, torch

import gradloom as gl
from gradloom import optim
from gradloom.errors import UsageError
from gradloom.nn import functional as F

X, Y = normal(8, 3), normal(8, 2)
CYCLE = {"max_lr": 0.1, "total_steps": 12}


def trained_by_pytorch(model, optimizer, scheduler, settings, batches):
    optimizer = getattr(torch.optim, optimizer)(model.parameters(), 0.05)
    scheduler = getattr(torch.optim.lr_scheduler, scheduler)(optimizer, **settings)
    for rows in batches:
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(to_torch(X[rows])), to_torch(Y[rows])).backward()
        optimizer.step()
        scheduler.step()
    return model.weight


@pytest.mark.parametrize(
    ("kind", "schedule", "settings"),
    [
        ("SGD", "OneCycleLR", CYCLE),
        ("AdamW", "OneCycleLR", {**CYCLE, "three_phase": True, "anneal_strategy": "linear"}),
        ("RMSprop", "OneCycleLR", {**CYCLE, "pct_start": 0.5}),
        ("Adagrad", "OneCycleLR", {**CYCLE, "cycle_momentum": False}),
        ("SGD", "MultiStepLR", {"milestones": [0, 7, 3, 7], "gamma": 0.5}),
    ],
)
def test_a_compiled_step_follows_without_tracing_again(kind, schedule, settings):
    ours, theirs = pair("Linear", 3, 2)
    optimizer, traces = getattr(optim, kind)(ours.parameters(), 0.05), []
    scheduler = getattr(optim.lr_scheduler, schedule)(optimizer, **settings)

    @gl.compile
    def step():
        traces.append(1)
        optimizer.minimize(F.mse_loss(ours(X), Y))

    for _ in range(12):
        step()
        scheduler.step()
    assert len(traces) == 1
    assert_matches(ours.weight, trained_by_pytorch(theirs, kind, schedule, settings, [...] * 12))


class Interruption(gl.callbacks.Callback):
    def on_epoch_end(self, run, results):
        if run.epoch == 2:
            raise KeyboardInterrupt


def test_fit_steps_a_cycle_by_the_update_and_resumes_it(tmp_path):
    def fit(*callbacks, total_steps=12, **options):
        torch.manual_seed(0)
        ours, theirs = pair("Linear", 3, 2)
        optimizer = optim.Adam(ours.parameters())
        scheduler = optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps)
        gl.fit(
            ours,
            (X, Y),
            loss=F.mse_loss,
            optimizer=optimizer,
            epochs=3,
            batch_size=2,
            shuffle=False,
            callbacks=[scheduler, *callbacks],
            **options,
        )
        assert scheduler.last_epoch == total_steps
        return ours, theirs

    ours, theirs = fit()
    batches = [slice(start, start + 2) for start in (0, 2, 4, 6)] * 3
    assert_matches(ours.weight, trained_by_pytorch(theirs, "Adam", "OneCycleLR", CYCLE, batches))
    with pytest.raises(KeyboardInterrupt):
        fit(Interruption(), checkpoint=gl.Checkpoint(tmp_path / "run", seconds=0))
    assert (tmp_path / "run").exists()
    resumed, _ = fit(checkpoint=gl.Checkpoint(tmp_path / "run", resume=True))
    np.testing.assert_array_equal(resumed.weight, ours.weight)
    fit(total_steps=3)  # one step an epoch
    with pytest.raises(UsageError, match="total_steps=12"):
        fit(total_steps=5)
