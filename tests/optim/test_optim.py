"""What optimizers move and keep, and how compiled steps follow them. PyTorch checks the numbers."""

import copy
import math
import pickle

import numpy as np
import pytest
from conftest import require
from small_runs import on_reference  # noqa: F401

import gradloom as gl
from gradloom import nn, optim
from gradloom.errors import DTypeError, ShapeError, UsageError
from gradloom.optim import lr_scheduler


@pytest.fixture(params=["eager", "compiled"])
def prepare(request):
    return gl.compile if request.param == "compiled" else lambda function: function


def zeros(count):
    return [nn.Parameter(0.0) for _ in range(count)]


def values(parameters):
    return [parameter.item() for parameter in parameters]


def test_a_step_sees_each_new_rate_without_tracing_again(device):
    (weight,), traces = zeros(1), []
    optimizer = optim.SGD([weight], lr=1)

    @gl.compile
    def step():
        traces.append(1)
        optimizer.minimize(weight * 1)

    for rate in 1, 0.5, 0:
        optimizer.lr = rate
        step()
    assert (weight.item(), len(traces)) == (-1.5, 1)


def test_the_rate_reads_as_it_was_written_and_can_change_inside_a_step():
    optimizer = optim.AdamW(zeros(1))
    assert optimizer.lr == 1e-3

    @gl.compile
    def halve():
        optimizer.lr *= 0.5

    halve()
    halve()
    assert optimizer.lr == 2.5e-4


def test_a_step_follows_changes_to_groups_and_settings(prepare):
    first, second = parameters = zeros(2)
    optimizer = optim.SGD([first], lr=1)
    step = prepare(lambda: optimizer.minimize(3 * first + 4 * second))
    step()
    optimizer.add_param_group({"params": second, "lr": 2})
    step()
    assert values(parameters) == [-6, -8]
    optimizer.param_groups[0]["maximize"] = True
    optimizer.param_groups[1]["lr"] = 0
    step()
    assert values(parameters) == [-3, -8]
    optimizer.max_grad_norm = 2.5
    step()
    assert first.item() == pytest.approx(-1.5)
    optimizer.lr = lambda steps_taken: steps_taken * 10
    step()
    assert values(parameters) == pytest.approx([58.5, -88])


def test_only_own_reached_and_unfrozen_parameters_move(prepare):
    moved, frozen, _unreached, foreign = parameters = [nn.Parameter(1.0) for _ in range(4)]
    optimizer = optim.SGD(parameters[:3], lr=1, momentum=0.5, weight_decay=1)
    step = prepare(lambda: optimizer.minimize(moved + frozen + foreign))
    frozen.requires_grad = False
    assert step() is None
    assert values(parameters) == [-1, 1, 1, 1]
    assert [*optimizer.state_dict()["state"]] == [0]
    frozen.requires_grad = True
    step()
    assert frozen.item() == -1


def test_step_takes_arrays_and_none_in_the_order_given():
    parameters = zeros(4)
    parameters[2].requires_grad = False
    groups = [{"params": parameters[:2]}, {"params": parameters[2:], "lr": 10}]
    optim.SGD(groups, lr=1).step([np.float64(1), None, 3.0, gl.tensor(4)])
    assert values(parameters) == [-1, 0, 0, -40]


def test_a_parameter_given_twice_moves_once():
    (weight,) = zeros(1)
    optim.SGD([weight, weight], lr=1).minimize(weight * 1)
    assert weight.item() == -1


def test_a_loss_from_another_model_gets_a_warning():
    with pytest.warns(UserWarning, match="none of SGD's parameters"):
        optim.SGD(zeros(1)).minimize(nn.Parameter(1.0) * 2)


def test_a_refused_step_moves_nothing():
    parameters = zeros(2)
    with pytest.raises(ShapeError, match=r"Parameter 1 has shape \(\).*\(2,\)"):
        optim.SGD(parameters).step([1.0, np.ones(2)])
    assert values(parameters) == [0, 0]


def test_a_custom_optimizer_is_its_update():
    class Adagrad(optim.Optimizer):
        def state_names(self, settings):
            return ["sum"]

        def update(self, value, gradient, state, lr, settings):
            state["sum"] += gradient**2
            return value - lr * gradient / (gl.sqrt(state["sum"]) + settings["eps"])

    (weight,) = zeros(1)
    optimizer = Adagrad([weight], lr=1, eps=0)
    step = gl.compile(lambda slope: optimizer.minimize(weight * slope))
    step(3.0)
    step(4.0)
    assert weight.item() == pytest.approx(-1.8)


def test_a_custom_optimizer_compiles_to_as_few_kernels_as_ours():
    class Own(optim.Optimizer):
        def state_names(self, settings):
            return ["step", "square"]

        def update(self, value, gradient, state, lr, settings):
            state["square"] = 0.99 * state["square"] + 0.01 * gradient**2
            return value - lr * gradient / (gl.sqrt(state["square"]) + 1e-8)

    require("cpu")
    launches = []
    for kind in Own, optim.RMSprop:
        optimizer = kind([nn.Parameter(np.ones(100))], lr=0.1)
        with gl.profile() as profile:
            gl.compile(optimizer.step)([np.ones(100)])
        launches.append(sum(kernel.launches for kernel in profile.kernels))
    assert launches[0] == launches[1] <= 3  # the update, and two step counts


@pytest.mark.parametrize("result", ["nothing", "unlisted state"])
def test_a_custom_update_that_would_lose_its_work_is_refused(result):
    class Forgetful(optim.Optimizer):
        def update(self, value, gradient, state, lr, settings):
            if result == "unlisted state":
                state["sum"] = gradient
                return value - gradient

    with pytest.raises(UsageError, match="state_names"):
        Forgetful(zeros(1), lr=1).step([1.0])


def test_centred_rmsprop_survives_a_steady_gradient():
    weight = nn.Parameter(np.zeros(200))
    optimizer = optim.RMSprop([weight], alpha=0.3, centered=True)
    for _ in range(30):
        optimizer.step([np.linspace(1, 2, 200)])
    assert np.isfinite(weight.numpy()).all()


def test_accumulation_traces_once_and_a_schedule_counts_its_updates():
    (weight,), traces, seen = zeros(1), [], []
    optimizer = optim.SGD([weight, weight], lambda steps: 10.0**steps, accumulation_steps=2)

    @gl.compile
    def step(slope):
        traces.append(1)
        optimizer.minimize(weight * slope)

    for slope in 1.0, 3.0, 2.0, 4.0, 9.0:
        step(slope)
        seen.append(weight.item())
    assert (seen, len(traces)) == ([0, -2, -2, -32, -32], 1)


def test_gradients_from_before_a_freeze_do_not_come_back():
    thawed, _ = parameters = zeros(2)
    optimizer = optim.SGD(parameters, lr=1, accumulation_steps=2)
    for is_trained, gradient in (True, 100.0), (False, 1.0), (True, 1.0), (True, 3.0):
        thawed.requires_grad = is_trained
        optimizer.step([gradient, gradient])
    assert values(parameters) == [-2, -52.5]


def test_a_state_dict_holds_the_options_and_half_an_accumulation(prepare):
    weight, twin = zeros(2)
    optimizer = optim.Adam([weight], lr=1, accumulation_steps=3, max_grad_value=2.5)
    resumed = optim.Adam([twin])
    step = prepare(resumed.step)
    step([1.0])
    for gradient in 1.0, 2.0, 9.0, -3.0:
        optimizer.step([gradient])
    twin.assign(weight)
    resumed.load_state_dict(optimizer.state_dict())
    for gradient in 5.0, -1.0:
        optimizer.step([gradient])
        step([gradient])
    assert twin.item() == weight.item() < -1
    assert repr(resumed.state_dict()) == repr(optimizer.state_dict())


def test_the_first_layout_of_a_state_dict_loads():
    """Checkpoints hold this layout, so it must load in every release."""
    (weight,) = zeros(1)
    optimizer = optim.SGD([weight])
    state = {"step": 4.0, "momentum_buffer": 8.0, "gradient_sum": 3.0, "summed_for": 5}
    settings = {"momentum": 0.5, "dampening": 0, "weight_decay": 0, "nesterov": False}
    limits = {"max_grad_value": 3.0, "max_grad_norm_per_tensor": None, "max_grad_norm": None}
    optimizer.load_state_dict(
        {
            "state": {0: state},
            "param_groups": [
                {"params": [0], "lr": 2.0, **settings, "maximize": False, "scheduled": False}
            ],
            "options": {**limits, "accumulation_steps": 2},
            "steps": 4,
            "accumulated": 1,
        }
    )
    optimizer.step([5.0])
    assert weight.item() == -2 * (0.5 * 8 + min((3 + 5) / 2, 3))


def test_a_scheduler_takes_in_a_group_that_is_added_later():
    optimizer = optim.SGD(zeros(1), lr=1)
    scheduler = lr_scheduler.LambdaLR(optimizer, lambda epoch: 0.5**epoch)
    scheduler.step()
    optimizer.add_param_group({"params": zeros(1), "lr": 8})
    scheduler.step()
    assert scheduler.get_last_lr() == [0.25, 2]


def scheduled_adam(weight):
    return optim.AdamW([weight], optim.warmup_cosine(0.5, 6, warmup_steps=2))


def test_a_new_optimizer_goes_on_exactly_from_a_state_dict(prepare):
    weight = nn.Parameter([1.0, -2.0])

    def take_steps(optimizer):
        step = prepare(lambda: optimizer.minimize((weight**2).sum()))
        for _ in range(2):
            step()
        return weight.tolist()

    optimizer = scheduled_adam(weight)
    halfway = take_steps(optimizer)
    saved = optimizer.state_dict()
    end = take_steps(optimizer)
    weight.assign(halfway)
    resumed = scheduled_adam(weight)
    resumed.load_state_dict(pickle.loads(pickle.dumps(saved)))
    assert take_steps(resumed) == end


def test_loading_rewinds_a_step_that_is_already_compiled():
    (weight,) = zeros(1)
    optimizer = optim.SGD([weight], lr=1, momentum=0.5)
    step = gl.compile(lambda: optimizer.minimize(weight * 1))
    fresh = optimizer.state_dict()
    step()
    optimizer.lr = 7
    optimizer.load_state_dict(fresh)
    step()
    assert weight.item() == -2


def test_a_deep_copy_trains_its_own_parameters():
    (weight,) = zeros(1)
    optimizer = optim.SGD([weight], lr=1, momentum=0.5)
    optimizer.step([1.0])
    twin_weight, twin = copy.deepcopy((weight, optimizer))
    twin.step([1.0])
    assert values([weight, twin_weight]) == [-1, -2.5]


@pytest.mark.parametrize(
    ("make_other", "error", "message"),
    [
        (lambda: optim.Adam(zeros(2), lr=9), UsageError, r"\[1\].*\[2\]"),
        (lambda: optim.SGD(zeros(1), lr=9), UsageError, "not from Adam"),
        (lambda: optim.Adam([nn.Parameter([1, 2])], lr=9), ShapeError, r"exp_avg of shape \(\)"),
        (lambda: scheduled_adam(*zeros(1)), UsageError, "lr=schedule"),
    ],
)
def test_a_refused_state_dict_changes_nothing(make_other, error, message):
    optimizer, other = optim.Adam(zeros(1)), make_other()
    optimizer.step([1.0])
    other.minimize(sum(parameter.sum() for parameter in other.param_groups[0]["params"]))
    before = repr(optimizer.state_dict())
    with pytest.raises(error, match=message):
        optimizer.load_state_dict(other.state_dict())
    assert repr(optimizer.state_dict()) == before


def test_warmup_cosine():
    schedule = optim.warmup_cosine(1e-3, 2000, warmup_steps=100, final=1e-4)
    for step in 0, 1, 99, 100, 101, 1050, 1999:
        falling = 1e-4 + 4.5e-4 * (1 + math.cos(math.pi * (step - 100) / 1900))
        expected = 1e-3 * (step + 1) / 100 if step < 100 else falling
        assert schedule(step).item() == pytest.approx(expected, rel=1e-6)
    assert schedule(2000).item() == schedule(10**9).item() == pytest.approx(1e-4)
    assert optim.warmup_cosine(2, 2)(gl.arange(3)).tolist() == pytest.approx([2, 1, 0])
    assert optim.warmup_cosine(2, 2, 2)(gl.arange(3)).tolist() == [1, 2, 0]


def test_clipping_scales_all_gradients_together_and_keeps_unreached_ones():
    first, second, _unreached = parameters = [nn.Parameter(1.0) for _ in range(3)]
    gradients = gl.grad(3 * first + 4 * second, parameters)
    assert values(optim.clip_grad_norm(gradients, 10)) == [3, 4, 0]
    assert values(optim.clip_grad_norm([0.0], 1)) == [0]
    optim.SGD(parameters, lr=1, weight_decay=1).step(optim.clip_grad_norm(gradients, 1))
    assert values(parameters) == pytest.approx([-0.6, -0.8, 1])


def test_the_other_clipping_functions():
    gradients = [np.array([3.0, -4.0]), None, np.array([0.5])]
    by_value = optim.clip_grad_value(gradients, 3.5)
    by_norm = optim.clip_grad_norm(gradients, 1, per_tensor=True)
    assert by_value[1] is by_norm[1] is None
    assert [by_value[0].tolist(), by_value[2].tolist()] == [[3, -3.5], [0.5]]
    assert [*by_norm[0].tolist(), by_norm[2].item()] == pytest.approx([0.6, -0.8, 0.5])


def sgd():
    return optim.SGD(zeros(1))


def step_lr():
    return lr_scheduler.StepLR(sgd(), 2)


def set_setting(name, value):
    optim.SGD(zeros(1)).param_groups[0][name] = value


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: optim.SGD(zeros(1)).zero_grad(), UsageError, "minimize"),
        (lambda: optim.SGD(zeros(1)).step(), UsageError, "minimize"),
        (lambda: optim.SGD(zeros(1)).step(gl.tensor(1.0)), UsageError, "one array"),
        (lambda: optim.SGD(zeros(2)).step([1.0]), UsageError, "2 gradients.*got 1"),
        (lambda: optim.SGD([]), UsageError, "no parameters"),
        (lambda: optim.SGD(nn.Linear(1, 1)), DTypeError, r"model\.parameters\(\)"),
        (lambda: optim.SGD([gl.tensor(1.0)]), DTypeError, "nn.Parameter"),
        (lambda: optim.SGD([{"params": zeros(1)}] * 2), UsageError, "two groups"),
        (lambda: optim.SGD([{"params": zeros(1), "betas": 1}]), UsageError, "'betas'"),
        (lambda: optim.SGD(zeros(1), lr=-1), UsageError, "lr.*-1"),
        (lambda: optim.SGD(zeros(1), lr=math.nan), UsageError, "lr.*nan"),
        (lambda: optim.SGD(zeros(1), nesterov=True), UsageError, "momentum"),
        (lambda: optim.SGD(zeros(1), max_grad_norm=0), UsageError, "None"),
        (lambda: optim.SGD(zeros(1), lambda _: [1, 2]).step([1]), ShapeError, "one number"),
        (lambda: optim.Adam(zeros(1), betas=(0.9, 1)), UsageError, "below 1"),
        (lambda: optim.Adam(zeros(1), betas=0.9), UsageError, "pair"),
        (lambda: optim.Adam(zeros(1)).load_state_dict({}), UsageError, "param_groups"),
        (lambda: set_setting("momentum", -1), UsageError, "momentum"),
        (lambda: set_setting("learning_rate", 1), UsageError, "'learning_rate'"),
        (lambda: optim.clip_grad_norm(zeros(1), 1), UsageError, "not parameters"),
        (lambda: optim.warmup_cosine(1, 10, 11), UsageError, "includes the warm-up"),
        (lambda: optim.warmup_cosine(1, 0), UsageError, "total_steps"),
        (lambda: optim.AdamW(zeros(1), fused=True), UsageError, "AdamW has no argument 'fused'"),
        (lambda: optim.SGD(zeros(1), accumulation_steps=0), UsageError, "from 1 up"),
        (lambda: optim.SGD(zeros(1), max_grad_value=-1), UsageError, "max_grad_value"),
        (lambda: optim.RMSprop(zeros(1), alpha=1), UsageError, "alpha.*below 1"),
        (lambda: optim.Adadelta(zeros(1), rho=1.5), UsageError, "rho"),
        (lambda: optim.Adagrad(zeros(1), lr_decay=-1), UsageError, "lr_decay"),
        (lambda: optim.clip_grad_value(zeros(1), 1), UsageError, "max_grad_value="),
        (lambda: lr_scheduler.StepLR(0.1, 2), UsageError, "optimizer first"),
        (lambda: lr_scheduler.StepLR(scheduled_adam(*zeros(1)), 2), UsageError, "is a function"),
        (lambda: gl.compile(step_lr().step)(), UsageError, "only once"),
        (lambda: step_lr().load_state_dict({"gamma": 1}), UsageError, "not from StepLR"),
        (lambda: lr_scheduler.LinearLR(sgd(), 0), UsageError, "start_factor"),
        (lambda: lr_scheduler.LambdaLR(sgd(), 0.5), UsageError, "is a function"),
        (lambda: lr_scheduler.LambdaLR(sgd(), [abs, abs]), UsageError, "2 entries"),
        (lambda: lr_scheduler.LambdaLR(sgd(), lambda _: -1), UsageError, "rate from LambdaLR"),
        (lambda: lr_scheduler.SequentialLR(sgd(), [step_lr()], []), UsageError, "its own"),
        (lambda: lr_scheduler.SequentialLR(sgd(), [], [1]), UsageError, "one fewer"),
        (lambda: lr_scheduler.ReduceLROnPlateau(sgd(), "up"), UsageError, "'min' or 'max'"),
        (lambda: lr_scheduler.ReduceLROnPlateau(sgd()).step(), UsageError, r"step\(loss\)"),
    ],
)
def test_a_mistake_is_named_with_its_remedy(call, error, message):
    with pytest.raises(error, match=message):
        call()
