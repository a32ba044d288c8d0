"""What gradloom promises about state, history and `gl.compile`."""

import collections
import copy
import gc
import pickle
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from oracle import assert_close, eager_and_compiled, normal

import gradloom as gl
from gradloom import nn, optim
from gradloom.backends.reference import HOST
from gradloom.nn import functional as F


@pytest.fixture(autouse=True)
def reference():
    """Rules that are pure Python need one device. A test that asks for `device` gets them all."""
    gl.use_device("reference")


def counted(function):
    """`function` compiled, and a list that grows by one with each trace."""
    traces = []

    def watched(*arguments, **keywords):
        traces.append(None)
        return function(*arguments, **keywords)

    return gl.compile(watched), traces


def vector(*values):
    return gl.tensor(values, "float32")


# Values in and out.


def test_both_directions_copy(device):
    array = np.zeros(3, np.float32)
    tensors = [gl.tensor(array), nn.Buffer(array), gl.compile(lambda x: x)(array)]
    array += 1
    for tensor in tensors:
        tensor.numpy()[:] = 2
        np.asarray(tensor)[:] = 3
        assert tensor.tolist() == [0, 0, 0]


def test_arrays_of_any_layout_are_arguments(device):
    identity, array = gl.compile(lambda x: x), np.arange(12, dtype=np.float32).reshape(3, 4)
    layouts = [array[::-1], np.asfortranarray(array), np.broadcast_to(array[0], (3, 4))]
    for layout in *layouts, array.astype(np.float64), array.astype(">f4"):
        assert identity(layout).tolist() == layout.tolist()


def test_wide_types_are_narrowed():
    assert gl.tensor([1.5]).dtype == np.float32
    assert gl.tensor(np.array([1], np.int64)).dtype == np.int32
    assert gl.tensor([2**40], "float32").item() == 2**40
    assert (np.ones(2) + vector(1, 2)).dtype == np.float32


def test_pytorch_tensors_are_arrays():
    torch = pytest.importorskip("torch")
    values = torch.tensor([1.5, -2.0], dtype=torch.bfloat16, requires_grad=True)
    assert gl.tensor(values).tolist() == [1.5, -2]
    assert gl.compile(gl.abs)(values).tolist() == [1.5, 2]


@eager_and_compiled
def test_a_list_of_tensors_becomes_one(wrap):
    assert wrap(lambda x: gl.tensor([[x, 2], [x * 3, 4]]))(1.0).tolist() == [[1, 2], [3, 4]]


def test_copies_are_independent():
    original = nn.Parameter([1, 2], requires_grad=False)
    for twin in copy.deepcopy(original), pickle.loads(pickle.dumps(original)):
        twin += 1
        assert (type(twin), twin.requires_grad, twin.tolist()) == (nn.Parameter, False, [2, 3])
    assert original.tolist() == [1, 2]


# Arguments and results.


def test_arguments_and_results_nest():
    Pair = collections.namedtuple("Pair", ["left", "right"])

    @gl.compile
    def function(batch, *, extra):
        (a, b), pair = batch["inputs"], batch["pair"]
        return {"sums": [a + b, (pair.left + extra,)], "pair": Pair(pair.right, "text"), "no": None}

    for x in 1, 10:
        batch = {"inputs": [vector(x), np.ones(1)], "pair": Pair(vector(x), vector(-x))}
        result = function(batch, extra=vector(5))
        total, (shifted,) = result["sums"]
        assert (total.item(), shifted.item(), result["pair"].left.item()) == (x + 1, x + 5, -x)
        assert (result["pair"].right, result["no"]) == ("text", None)
        assert (type(result["sums"]), type(result["sums"][1])) == (list, tuple)


def test_repeated_unused_and_constant_values(device):
    captured = vector(7, 8, 9)

    @gl.compile
    def function(a, b, unused):
        total = a + b
        return total, total, a, captured, gl.ones(3)

    for x in vector(1, 2, 3), vector(4, 5, 6):
        doubled = [2 * value for value in x.tolist()]
        expected = [doubled, doubled, x.tolist(), [7, 8, 9], [1, 1, 1]]
        assert [result.tolist() for result in function(x, x, x)] == expected


def test_floats_are_inputs(device):
    scaled, traces = counted(lambda x, factor: x * gl.full(3, factor))
    for factor in 2.0, -0.5, np.float32(3), np.float64(4):
        assert scaled(vector(1, 2, 3), factor).tolist() == [factor, 2 * factor, 3 * factor]
    assert len(traces) == 2  # a NumPy scalar has a type of its own, which a Python float has not


def test_captured_values_are_constants():
    settings, array = {"factor": 2.0}, np.ones(1)
    function = gl.compile(lambda x: x * settings["factor"] + array)
    assert function(1.0).item() == 3
    settings["factor"], array[0] = 5.0, 9
    assert function(1.0).item() == 3


def test_methods_and_nested_functions_compile():
    class Counter:
        def __init__(self):
            self.total = nn.Buffer(0.0)

        @gl.compile
        def add(self, amount):
            self.total += amount

    first, second = Counter(), Counter()
    twice = gl.compile(lambda amount: (first.add(amount), first.add(amount)))
    twice(1.0)
    twice(2.0)
    second.add(5.0)
    assert (first.total.item(), second.total.item()) == (6, 5)


def test_compilation_can_be_switched_off(monkeypatch):
    monkeypatch.setenv("GRADLOOM_EAGER", "1")
    assert gl.compile(lambda x: x.item() + 1)(2.0) == 3


# Tracing again.


def test_what_traces_again():
    function, traces = counted(lambda x, option=None: x + x)
    calls = [
        (np.ones(2),),
        (np.ones(3),),
        (np.ones(3, int),),
        (np.ones(3), 1),
        (np.ones(3), True),
        (np.ones(3), np.int64(1000)),
        (np.ones(3), np.float32),
    ]
    for count, arguments in enumerate(calls, 1):
        function(*arguments)
        assert len(traces) == count
    for x, *options in calls:
        function(gl.tensor(x), *copy.deepcopy(options))
    function(np.ones(3), np.int64(1000))
    assert len(traces) == len(calls)


def test_each_mode_is_traced_once():
    model = nn.Dropout()
    function, traces = counted(model)
    for mode in True, True, False, False, True:
        model.train(mode)
        assert (function(gl.ones(99)).numpy() == 0).any() == mode
    assert len(traces) == 2


def test_a_mode_set_inside_is_set_by_every_call():
    model = nn.Dropout()

    def evaluate(x):
        model.eval()
        result = model(x)
        model.train()
        return result

    function, traces = counted(evaluate)
    for mode in True, True, False:
        model.train(mode)
        assert function(np.ones(99)).numpy().all() and model.training
    assert len(traces) == 1


@eager_and_compiled
def test_freezing_is_followed(wrap):
    first, second = nn.Parameter(0.0), nn.Parameter(0.0)
    optimizer = optim.SGD([first, second], lr=1.0)
    step = wrap(lambda: optimizer.minimize(first + second))
    for is_trained in True, False, False, True:
        second.requires_grad = is_trained
        step()
    assert (first.item(), second.item()) == (-4, -2)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (lambda n: [{"x": np.ones(n)}], r"arguments\[0\]\['x'\] changed .*\(7,\) to .*\(8,\)"),
        (lambda n: [1.0, n], r"arguments\[1\] changed from 7 to 8"),
        (lambda n: [[1.0] * n], r"the layout of arguments\[0\] changed"),
    ],
)
def test_frequent_tracing_is_explained_once(arguments, cause):
    function = gl.compile(lambda *_: None)
    with pytest.warns(UserWarning, match=f"9 times, now because {cause}") as caught:
        for count in range(20):
            function(*arguments(count))
    assert [warning.filename for warning in caught] == [__file__]


def test_old_traces_are_dropped_but_not_one_in_use(monkeypatch):
    executables = weakref.WeakSet()
    prepare = HOST.prepare

    def watched_prepare(graph, **options):
        executable = prepare(graph, **options)
        executables.add(executable)
        return executable

    monkeypatch.setattr(HOST, "prepare", watched_prepare)
    function, traces = counted(gl.sum)
    with warnings.catch_warnings(action="ignore"):
        for length in range(1, 101):
            function(np.ones(length))
            function(np.ones(1))
    gc.collect()
    assert len(traces) == 100 and len(executables) <= 32


def test_eager_loops_reuse_their_kernels(monkeypatch):
    graphs, prepare = [], HOST.prepare

    def watched_prepare(graph, **options):
        graphs.append(graph)
        return prepare(graph, **options)

    monkeypatch.setattr(HOST, "prepare", watched_prepare)
    x = gl.tensor(normal(61, 3))
    for row in range(50):
        result = x[row : row + 2] * (row / 7) + x[row] + gl.full(3, row) + gl.arange(row, row + 3)
    assert result.shape == (2, 3) and len(graphs) <= 6


def test_a_failed_trace_changes_nothing():
    count = nn.Buffer(0)

    @gl.compile
    def function(x):
        count.assign(count + 1)
        return x.reshape(2)

    with pytest.raises(gl.GradloomError):
        function(np.ones(3))
    assert (count + 0).item() == 0
    function(np.ones(2))
    assert count.item() == 1


# State.


@eager_and_compiled
def test_assigning_never_changes_a_value_already_read(device, wrap):
    source = vector(1, 2, 3)
    state = nn.Buffer(source)
    twin = nn.Buffer(state)

    @wrap
    def advance():
        old = state.detach()
        state.assign(state + 1)
        return old, +state

    kept = [advance()]
    snapshot, view = state.detach(), state.reshape(3, 1)
    kept += [advance(), advance()]
    assert [(old.tolist()[0], new.tolist()[0]) for old, new in kept] == [(1, 2), (2, 3), (3, 4)]
    assert source.tolist() == twin.tolist() == [1, 2, 3]
    assert snapshot.tolist() == view.flatten().tolist() == [2, 3, 4]


def test_compiled_functions_see_each_assignment(device):
    state = nn.Buffer(np.zeros(3))
    read, traces = counted(lambda: state + 1)
    add = gl.compile(lambda x: state.assign(state + x))
    assert read().tolist() == [1, 1, 1]
    state.assign([1, 2, 3])
    assert read().tolist() == [2, 3, 4]
    add(state.detach())
    assert read().tolist() == [3, 5, 7]
    state.assign(0)
    add(np.ones(3))
    assert read().tolist() == [2, 2, 2] and len(traces) == 1


@eager_and_compiled
def test_states_swap_and_share_a_value(device, wrap):
    a, b, c = (nn.Buffer(np.full(3, value, np.float32)) for value in (1, 2, 3))

    @wrap
    def rotate():
        old = a.detach()
        a.assign(b)
        b.assign(old)
        c.assign(old)

    rotate()
    wrap(lambda: b.assign(b + 1))()
    assert [state.tolist() for state in (a, b, c)] == [[2] * 3, [2] * 3, [1] * 3]


def test_state_of_every_type_is_assigned(device):
    states = [nn.Buffer(np.zeros(5, dtype)) for dtype in ("int32", "uint8", "bool")]

    @gl.compile
    def advance(count, pixels, flags):
        count += gl.arange(5)
        pixels -= 1
        flags ^= count == 2

    for _ in range(3):
        advance(*states)
    expected = [[0, 3, 6, 9, 12], [253] * 5, [False, True, True, False, False]]
    assert [state.tolist() for state in states] == expected


def test_state_given_as_an_argument_stays_itself():
    double, traces = counted(lambda state: state.assign(state * 2))
    a, b = nn.Buffer(vector(1, 1)), nn.Buffer(vector(1, 1))
    results = [double(a), double(b), double(a)]
    assert (a.tolist(), b.tolist(), len(traces)) == ([4, 4], [2, 2], 2)
    assert results[0].tolist() == [2, 2]


def test_augmented_assignment_of_a_tensor_makes_a_new_one():
    x = alias = vector(1)
    x += 1
    assert (x.item(), alias.item()) == (2, 1)


def test_values_follow_the_device(device):
    state, offset = nn.Buffer(np.zeros(3)), vector(1, 2, 3)
    advance, traces = counted(lambda: state.assign(state + offset))
    results = []
    for name in device, "reference", device, "reference":
        gl.use_device(name)
        results.append(advance())
    assert [result.tolist()[2] for result in results] == [3, 6, 9, 12]
    assert len(traces) == len({device, "reference"})


# History.


@eager_and_compiled
def test_gradients_use_the_values_of_the_forward_pass_twice(device, wrap):
    weight = nn.Parameter([1, 2, 3])

    @wrap
    def function():
        loss = (weight * weight).sum()
        (first,) = gl.grad(loss, [weight])
        weight.assign(weight * 10)
        return first, *gl.grad(loss, [weight])

    assert [gradient.tolist() for gradient in function()] == [[2, 4, 6]] * 2
    assert [gradient.tolist() for gradient in function()] == [[20, 40, 60]] * 2


@eager_and_compiled
def test_what_cuts_the_history(wrap):
    frozen, state = nn.Parameter(1.0, requires_grad=False), nn.Buffer(0.0)

    def function(x):
        with gl.no_grad():
            unrecorded = x * 10
        state.assign(x * 100)
        loss = x + unrecorded + state + (x * 1000).detach() + frozen * x.astype("int32")
        return gl.grad(loss, [x, frozen])

    assert [gradient.item() for gradient in wrap(function)(gl.tensor(1.0))] == [1, 0]


def test_gradients_of_intermediate_and_unreached_tensors():
    x, unreached = vector(1, 2), vector(5, 5, 5)
    hidden = x * 3
    gradients = gl.grad((hidden * hidden).sum(), iter([hidden, x, unreached, x]))
    assert [gradient.tolist() for gradient in gradients] == [[6, 12], [18, 36], [0] * 3, [18, 36]]


def test_an_unreached_gradient_is_still_skipped_after_crossing_compiled_functions():
    used, unused = nn.Parameter(1.0), nn.Parameter(1.0)
    optimizer = optim.SGD([used, unused], lr=1.0, weight_decay=0.5)
    gradients = gl.compile(lambda: gl.grad(used * 1, [used, unused]))()
    gl.compile(optimizer.step)(gradients)
    assert (used.item(), unused.item()) == (-0.5, 1)


def test_a_history_deeper_than_the_recursion_limit():
    def function(x):
        total = x
        for _ in range(3000):
            total = total + x
        return gl.grad(total, [x])[0]

    assert gl.compile(function)(1.0).item() == 3001


SECOND_DERIVATIVES = {
    "maps": lambda x: gl.tanh(x) * gl.exp(x) / (x**2 + 1) + gl.erf(x) * gl.sin(x),
    "power": lambda x: (x * x + 1) ** x,
    "matmul": lambda x: x @ x.T,
    "views": lambda x: gl.concatenate([x[[0, 0, 2], ::-2], gl.pad(x[1:, :2], ((1, 0), (0, 0)))]),
    "reductions": lambda x: x.max(0) * x.std(0),
    "softmax": lambda x: F.softmax(x) + F.log_softmax(x, 0),
    "norms": lambda x: F.layer_norm(x, 4) * 2 + F.rms_norm(x, 4),
    "activations": lambda x: F.gelu(x) + F.gelu(x, "tanh") * F.sigmoid(x) + F.relu(x),
    "cross_entropy": lambda x: F.cross_entropy(x, [0, 3, 1]),
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True),
    "conv2d": lambda x: F.conv2d(x.reshape(1, 3, 2, 2), x.reshape(3, 2, 1, 2), padding=1) / 4,
}


@eager_and_compiled
@pytest.mark.parametrize("name", SECOND_DERIVATIVES)
def test_second_derivatives_match_differences_of_the_first(wrap, name):
    point, direction = normal(3, 4) * 0.7, normal(3, 4, seed=1)

    def first(x):
        return gl.grad(gl.sin(SECOND_DERIVATIVES[name](x)).sum(), [x])[0]

    def second(x):
        return gl.grad((first(x) * direction).sum(), [x])[0]

    step = 1e-3  # the differences are of float32 values, so they are good to about 1e-4
    ahead, behind = (first(gl.tensor(point + way * direction)).numpy() for way in (step, -step))
    assert_close(wrap(second)(gl.tensor(point)), (ahead - behind) / (2 * step), 1e-3)


def test_a_gradient_out_of_a_compiled_function_is_refused():
    x, weight, other = vector(1), nn.Parameter([2]), nn.Parameter([3])
    captured = other * 2
    loss = gl.compile(lambda x: (x * weight * captured).sum())(x)
    for source in x, weight, captured, other:
        with pytest.raises(gl.GradloomError, match="do not flow out of a compiled function"):
            gl.grad(loss, [source])


def test_a_compiled_result_is_a_constant_where_no_gradient_would_flow():
    weight, frozen = nn.Parameter(2.0), nn.Parameter(3.0, requires_grad=False)
    target, feature = gl.compile(lambda: (weight.detach() * 5, frozen * 1))()
    gradients = gl.grad(weight * target * feature, [weight, frozen])
    assert [gradient.item() for gradient in gradients] == [30, 0]


# Threads.


def test_threads_share_a_compiled_function(device):
    total = nn.Buffer(np.zeros(3))

    def add(x):
        total.assign(total + x)
        return x + 1

    function, traces = counted(add)

    def work(value):
        return {function(np.full(3, value, np.float32)).tolist()[0] for _ in range(25)}

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == [{1}, {2}, {3}, {4}]
    assert total.tolist() == [150] * 3 and len(traces) == 1


def test_threads_run_eager_operations(device):
    def work(value):
        return {(vector(value, 0, 0) + 1).tolist()[0] for _ in range(25)}

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == [{1}, {2}, {3}, {4}]


def test_tracing_and_no_grad_belong_to_one_thread():
    weight = nn.Parameter(3.0)

    def elsewhere():
        return gl.grad(weight * weight, [weight])[0].item()

    @gl.compile
    def function():
        with gl.no_grad(), ThreadPoolExecutor(1) as pool:
            return pool.submit(elsewhere).result()

    assert function() == 6
