"""Optimizers, clipping, accumulation and schedulers give PyTorch's numbers over twenty steps."""

import json

import pytest
from small_runs import on_reference  # noqa: F401
from torch_oracle import assert_matches, normal, torch

import gradloom as gl
from gradloom import nn, optim

START = [normal(7, 5), normal(3)]
TARGETS = normal(20).tolist()

# Each optimizer with every branch of its update taken.
FULL = {
    "SGD": {"lr": 0.05, "momentum": 0.8, "nesterov": True, "weight_decay": 0.1},
    "Adam": {"lr": 0.05, "betas": (0.8, 0.9), "amsgrad": True, "weight_decay": 0.1},
    "AdamW": {"lr": 0.05, "weight_decay": 0.3},
    "Adagrad": {"lr": 0.2, "lr_decay": 0.1, "weight_decay": 0.1, "initial_accumulator_value": 0.5},
    "RMSprop": {"alpha": 0.8, "eps": 1e-3, "weight_decay": 0.1, "momentum": 0.5, "centered": True},
    "Adadelta": {"lr": 0.7, "rho": 0.8, "eps": 1e-2, "weight_decay": 0.1},
}


def bowl(parameters, target):
    return sum(((parameter - target) ** 4).sum() for parameter in parameters) / 40


class Pair:
    """Our optimizer and PyTorch's, each with its own copy of the same parameters."""

    def __init__(self, name, settings, start=START, **options):
        self.ours = [nn.Parameter(array) for array in start]
        self.theirs = [torch.nn.Parameter(torch.from_numpy(array).double()) for array in start]
        self.optimizer = getattr(optim, name)(self.ours, **settings, **options)
        self.their_optimizer = getattr(torch.optim, name)(self.theirs, **settings)

    def our_step(self, target):
        self.optimizer.minimize(bowl(self.ours, target))

    def their_step(self, target, clip=lambda parameters: None):
        bowl(self.theirs, target).backward()
        clip(self.theirs)
        self.their_optimizer.step()
        self.their_optimizer.zero_grad()

    def assert_same(self):
        for ours, theirs in zip(self.ours, self.theirs, strict=True):
            assert_matches(ours, theirs, repr(self.optimizer), tolerance=2e-6)


def twenty_steps(pairs, prepare=lambda step: step):
    step = prepare(lambda target: [pair.our_step(target) for pair in pairs])
    for target in TARGETS:
        step(target)
        for pair in pairs:
            pair.their_step(target)
            pair.assert_same()


@pytest.mark.parametrize("name", FULL)
def test_defaults_and_maximize(name):
    twenty_steps([Pair(name, {}), Pair(name, {"maximize": True, "weight_decay": 0.1})])


@pytest.mark.parametrize("prepare", [lambda step: step, gl.compile], ids=["eager", "compiled"])
def test_every_optimizer_on_every_device(device, prepare):
    twenty_steps([Pair(name, settings, START[:1]) for name, settings in FULL.items()], prepare)


@pytest.mark.parametrize("name", FULL)
def test_training_goes_on_from_pytorchs_state(name):
    pair = Pair(name, FULL[name])
    for target in TARGETS[:3]:
        pair.their_step(target)
    for ours, theirs in zip(pair.ours, pair.theirs, strict=True):
        ours.assign(theirs)
    pair.optimizer = getattr(optim, name)(pair.ours)
    pair.optimizer.load_state_dict(pair.their_optimizer.state_dict())
    twenty_steps([pair])


LIMITS = {"max_grad_value": 0.4, "max_grad_norm_per_tensor": 0.9, "max_grad_norm": 0.95}


def their_clipping(parameters, limits):
    utils = torch.nn.utils
    if "max_grad_value" in limits:
        utils.clip_grad_value_(parameters, limits["max_grad_value"])
    if "max_grad_norm_per_tensor" in limits:
        for parameter in parameters:
            utils.clip_grad_norm_(parameter, limits["max_grad_norm_per_tensor"])
    if "max_grad_norm" in limits:
        utils.clip_grad_norm_(parameters, limits["max_grad_norm"])


@pytest.mark.parametrize("names", [*([name] for name in LIMITS), list(LIMITS)], ids="+".join)
def test_clipping(names):
    limits = {name: LIMITS[name] for name in names}
    pair = Pair("SGD", {"lr": 0.05}, **limits)
    for target in TARGETS:
        pair.our_step(target)
        pair.their_step(target, lambda parameters: their_clipping(parameters, limits))
    pair.assert_same()


def accumulate_and_compare(prepare, reaches):
    """Three calls an update. `reaches(call)` is how many parameters that call's loss uses."""
    pair = Pair("AdamW", FULL["AdamW"], accumulation_steps=3, **LIMITS)
    step = prepare(lambda target, used: pair.optimizer.minimize(bowl(pair.ours[:used], target)))
    for call, target in enumerate(TARGETS):
        step(target, reaches(call))
        (bowl(pair.theirs[: reaches(call)], target) / 3).backward()
        if call % 3 == 2:
            their_clipping(pair.theirs, LIMITS)
            pair.their_optimizer.step()
            pair.their_optimizer.zero_grad()
        pair.assert_same()


def test_accumulation_with_clipping_in_one_compiled_step(device):
    accumulate_and_compare(gl.compile, lambda call: 2)


@pytest.mark.parametrize("prepare", [lambda step: step, gl.compile], ids=["eager", "compiled"])
def test_accumulation_moves_what_any_of_its_calls_reached(prepare):
    accumulate_and_compare(prepare, lambda call: 2 if call in (3, 10, 11, 17) else 1)


# Each takes the module of schedulers and an optimizer, and gives the schedulers to step in turn.
SCHEDULERS = {
    "step": lambda kinds, optimizer: [kinds.StepLR(optimizer, 6)],
    "exponential": lambda kinds, optimizer: [kinds.ExponentialLR(optimizer, 0.9)],
    "cosine": lambda kinds, optimizer: [kinds.CosineAnnealingLR(optimizer, 6)],
    "cosine with a floor": lambda kinds, optimizer: [kinds.CosineAnnealingLR(optimizer, 15, 0.01)],
    "warm-up": lambda kinds, optimizer: [kinds.LinearLR(optimizer)],
    "line to zero": lambda kinds, optimizer: [kinds.LinearLR(optimizer, 1.0, 0.0, 12)],
    "function": lambda kinds, optimizer: [kinds.LambdaLR(optimizer, lambda e: 0.5 if e < 4 else 2)],
    "function a group": lambda kinds, optimizer: [
        kinds.LambdaLR(optimizer, [lambda e: 1 / (1 + e), lambda e: e / 20])
    ],
    "plateau": lambda kinds, optimizer: [kinds.ReduceLROnPlateau(optimizer)],
    "plateau with a cooldown": lambda kinds, optimizer: [
        kinds.ReduceLROnPlateau(optimizer, "min", 0.5, 1, 0.3, "abs", 2, [0.02, 0.001])
    ],
    "plateau of a maximum": lambda kinds, optimizer: [
        kinds.ReduceLROnPlateau(optimizer, "max", 0.3, 0, threshold=0.2, eps=1e-3)
    ],
    "sequence": lambda kinds, optimizer: [
        kinds.SequentialLR(
            optimizer,
            [
                kinds.LinearLR(optimizer, 0.1, total_iters=4),
                kinds.CosineAnnealingLR(optimizer, 10),
                kinds.LinearLR(optimizer, 0.5, 0.1),
            ],
            [4, 12],
        )
    ],
    "together": lambda kinds, optimizer: [
        kinds.LinearLR(optimizer),
        kinds.CosineAnnealingLR(optimizer, 14),
        kinds.ReduceLROnPlateau(optimizer, patience=3, factor=0.5),
    ],
}
WATCHED = [3, 3.5, 2.9, 4.5, 1, 1.1, 0.99995, 5, float("nan"), *[1.2, 5.5] * 5, 0.5]


def scheduled(optimizers, parameters, kind):
    groups = [{"params": parameters[:1]}, {"params": parameters[1:], "lr": 0.03}]
    optimizer = optimizers.SGD(groups, lr=0.1)
    return optimizer, SCHEDULERS[kind](optimizers.lr_scheduler, optimizer)


def end_epoch(schedulers, value):
    for scheduler in schedulers:
        scheduler.step(*[value] * hasattr(scheduler, "patience"))


def rates(optimizer):
    return [group["lr"] for group in optimizer.param_groups]


def follow_schedulers(kind, prepare):
    pair = Pair("SGD", {})
    pair.optimizer, schedulers = scheduled(optim, pair.ours, kind)
    pair.their_optimizer, their_schedulers = scheduled(torch.optim, pair.theirs, kind)
    step = prepare(pair.our_step)
    for target, value in zip(TARGETS, WATCHED, strict=True):
        assert rates(pair.optimizer) == pytest.approx(rates(pair.their_optimizer), abs=1e-14)
        step(target)
        pair.their_step(target)
        end_epoch(schedulers, value)
        end_epoch(their_schedulers, value)
    pair.assert_same()


@pytest.mark.parametrize("kind", SCHEDULERS)
def test_a_scheduler_with_eager_steps(kind):
    follow_schedulers(kind, lambda step: step)


def test_every_scheduler_with_a_compiled_step(device):
    for kind in SCHEDULERS:  # They share their kernels.
        follow_schedulers(kind, gl.compile)


@pytest.mark.parametrize("kind", SCHEDULERS)
def test_a_scheduler_goes_on_exactly_from_json(kind):
    def fresh():
        optimizer, schedulers = scheduled(optim, [nn.Parameter(0.0), nn.Parameter(0.0)], kind)
        return [optimizer, *schedulers]

    undisturbed, resumed = fresh(), fresh()
    for value in WATCHED:
        saved = json.dumps([part.state_dict() for part in resumed])
        resumed = fresh()
        for part, state in zip(resumed, json.loads(saved), strict=True):
            part.load_state_dict(state)
        end_epoch(undisturbed[1:], value)
        end_epoch(resumed[1:], value)
        assert rates(resumed[0]) == rates(undisturbed[0])
