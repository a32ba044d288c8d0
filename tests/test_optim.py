"""What optimizers move and keep, and how compiled steps follow them. PyTorch checks the numbers."""

import copy
import math
import pickle

import numpy as np
import pytest

import gradloom as gl
from gradloom import nn, optim
from gradloom.errors import DTypeError, ShapeError, UsageError


@pytest.fixture(autouse=True)
def reference_by_default():
    gl.use_device("reference")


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
    ],
)
def test_a_mistake_is_named_with_its_remedy(call, error, message):
    with pytest.raises(error, match=message):
        call()
