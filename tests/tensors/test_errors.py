"""A mistake raises at the user's line, and names what was expected, what came and what to do."""

import dataclasses
import traceback

import numpy as np
import pytest
from oracle import eager_and_compiled

import gradloom as gl
from gradloom import nn
from gradloom.nn import functional as F


@pytest.fixture(autouse=True)
def reference():
    gl.use_device("reference")


def pooled_twice(x):
    (gradient,) = gl.grad((F.max_pool2d(x.reshape(1, 2, 3, 1), 2) ** 2).sum(), [x])
    return gl.grad(gradient.sum(), [x])


def set_element(x):
    x[0] = 1


# Each mistake is made on a float32 tensor of shape (2, 3). Then come the built-in kind of its
# error, and the pieces of its message.
MISTAKES = {
    "broadcast": (lambda x: x + x.T, ValueError, "(2, 3) and (3, 2)", "equal or 1", "Reshape"),
    "matmul": (lambda x: x @ x, ValueError, "(2, 3) and (2, 3)", "3 and 2", "Transpose"),
    "matmul of a number": (lambda x: x @ 2, ValueError, "(2, 3) and ()", "Use *"),
    "reshape": (lambda x: x.reshape(4, -1), ValueError, "(2, 3)", "(4, -1)", "product is 6"),
    "float length": (lambda x: x.reshape(1.5, 4), TypeError, "integers", "(1.5, 4)"),
    "negative length": (lambda x: gl.zeros((2, -1)), ValueError, "negative", "(2, -1)"),
    "axis": (lambda x: x.sum(2), ValueError, "sum got axis 2", "(2, 3)", "from -2 to 1"),
    "repeated axis": (lambda x: x.mean((0, -2)), ValueError, "mean", "(0, -2)", "once"),
    "empty maximum": (lambda x: x[:0].max(), ValueError, "at least one element", "(0, 3)"),
    "squeeze": (lambda x: x.squeeze(0), ValueError, "length 1", "axis 0 of shape (2, 3)"),
    "broadcast_to": (lambda x: gl.broadcast_to(x, 3), ValueError, "(2, 3) cannot become (3,)"),
    "concatenate": (lambda x: gl.concatenate([x, x.T]), ValueError, "axis 0", "(2, 3), (3, 2)"),
    "no list to join": (lambda x: gl.stack(x, x), TypeError, "shape (2, 3)", "one list"),
    "no parts": (lambda x: gl.concatenate([]), ValueError, "at least one", "none"),
    "stack": (lambda x: gl.stack([x, x[:1]]), ValueError, "(2, 3), (1, 3)", "concatenate"),
    "split": (lambda x: gl.split(x, 2, 1), ValueError, "(2, 3) into 2", "number of parts"),
    "pad": (lambda x: gl.pad(x, (1, 1, 0, 0)), ValueError, "(before, after)", "(1, 1, 0, 0)"),
    "pad fill": (lambda x: gl.pad(x, 1, constant_values=x), TypeError, "number", "concatenate"),
    "index": (lambda x: x[:, 3], IndexError, "Index 3", "length 3", "-3 to 2"),
    "index array": (lambda x: x[[0, -3]], IndexError, "Index -3", "length 2", "-2 to 1"),
    "too many indices": (lambda x: x[0, 0, 0], IndexError, "(2, 3)", "at most 2", "got 3"),
    "float index": (lambda x: x[x], TypeError, "integers", "float32", "astype('int32')"),
    "tensor in a slice": (lambda x: x[x.argmax() :], TypeError, "Python integers", "gl.arange"),
    "mask length": (lambda x: x[np.ones(3, bool)], ValueError, "mask", "2, but has 3"),
    "float logic": (lambda x: x & x, TypeError, "bool or integers", "float32", "brackets"),
    "bool arithmetic": (lambda x: -(x > 0), TypeError, "only bool", "Use ~"),
    "integer power": (lambda x: x.argmax() ** -1, TypeError, "power -1", "astype('float32')"),
    "wide integer": (lambda x: gl.tensor([2**31]), TypeError, "2147483648", "int32", "float32"),
    "wide byte": (lambda x: x.astype("uint8") + 256, TypeError, "256", "0 to 255", "astype"),
    "infinite integer": (lambda x: gl.full(2, np.inf, "int32"), TypeError, "int32", "inf"),
    "type": (lambda x: x.astype("complex64"), TypeError, "float32, float16", "complex64"),
    "text": (lambda x: x + "one", TypeError, "float32, float16", "numbers"),
    "ragged": (lambda x: gl.tensor([[1], [2, 3]]), TypeError, "equal length", "Pad"),
    "list of tensors": (lambda x: gl.sum([x, x]), TypeError, "list of tensors", "gl.stack"),
    "arange": (lambda x: gl.arange(x.argmax()), TypeError, "Python numbers", "got a tensor"),
    "small draw": (lambda x: gl.random.normal(x, size=3), ValueError, "(3,)", "(2, 3)", "Leave"),
    "seed": (lambda x: gl.seed(-1), ValueError, "from 0 up", "-1"),
    "truth of many": (lambda x: bool(x > 0), ValueError, "one element", "(2, 3)", "any()"),
    "item assignment": (set_element, ValueError, "never change", "gl.where", "assign()"),
    "assigned shape": (lambda x: nn.Buffer([1.0]).assign(x), ValueError, "(1,)", "(2, 3)"),
    "assigned type": (lambda x: nn.Buffer(1).assign(0.5), TypeError, "int32", "float32", "astype"),
    "assigned byte": (lambda x: nn.Buffer(np.uint8(1)).assign(300), TypeError, "300", "0 to 255"),
    "assigned bool": (lambda x: nn.Buffer(True).assign(2), TypeError, "holds bool", "int32"),
    "many losses": (lambda x: gl.grad(x * 2, [x]), ValueError, "one number", "(2, 3)", "mean()"),
    "no list": (lambda x: gl.grad(x.sum(), x), ValueError, "list of tensors", "[x]"),
    "grad of a function": (lambda x: gl.grad(gl.sum, [x]), ValueError, "a loss", "function"),
    "grad for an array": (lambda x: gl.grad(x.sum(), [np.ones(2)]), TypeError, "ndarray"),
    "integer loss": (lambda x: gl.grad(x.argmax(), [x]), TypeError, "float32", "int32"),
    "no history": (lambda x: gl.grad(x.sum().detach(), [x]), ValueError, "no history", "detached"),
    "second derivative": (pooled_twice, ValueError, "no second derivative", "detach()"),
    "labels": (lambda x: F.cross_entropy(x, [0, 1, 2]), ValueError, "shape (2,)", "got (3,)"),
    "float labels": (lambda x: F.cross_entropy(x, [0.0, 1.0]), TypeError, "integer", "mse_loss"),
    # Habits from PyTorch.
    "backward": (lambda x: x.sum().backward(), AttributeError, "optimizer.minimize(loss)"),
    "grad field": (lambda x: x.grad, AttributeError, "gl.grad(loss, tensors)"),
    "set field": (lambda x: setattr(x, "requires_grad", True), AttributeError, "nn.Parameter"),
    "data field": (lambda x: x.data, AttributeError, "detach()", "assign()"),
    "dim": (lambda x: x.mean(dim=1, keepdim=True), TypeError, "axis= for dim= and keepdims= for"),
    "dim of a function": (lambda x: gl.stack([x, x], dim=1), TypeError, "stack", "axis= for dim="),
    "max of two": (lambda x: gl.max(x, x), TypeError, "axes of max", "gl.maximum"),
    "model.predict": (lambda x: nn.ReLU().predict(x), AttributeError, "gl.predict(model, ...)"),
    "cat": (lambda x: gl.cat([x, x]), AttributeError, "'cat'", "gl.concatenate"),
    "ModuleDict": (lambda x: nn.ModuleDict(), AttributeError, "plain dict"),
    "F.pad": (lambda x: F.pad(x, (1, 1)), AttributeError, "gl.pad"),
    "view": (lambda x: x.view(6), AttributeError, "reshape()"),
    "flatten": (lambda x: x.flatten(1), ValueError, "all the axes", "reshape(len(x), -1)"),
    "identity transpose": (lambda x: x.transpose(0, 1), ValueError, "nothing", "swapaxes"),
    "partial transpose": (lambda x: x[None].transpose(1, 2), ValueError, "(1, 2, 3)", "swapaxes"),
    "constructor": (lambda x: gl.Tensor([1]), ValueError, "gl.tensor(values)"),
}


@eager_and_compiled
@pytest.mark.parametrize("name", MISTAKES)
def test_mistake(wrap, name):
    mistake, kind, *pieces = MISTAKES[name]
    with pytest.raises(gl.GradloomError) as caught:
        wrap(mistake)(gl.ones((2, 3)))
    assert isinstance(caught.value, kind)
    assert [piece for piece in pieces if piece not in str(caught.value)] == [], caught.value
    # A known index is checked where it is used; an index array only when the plan runs.
    if wrap is not gl.compile or name != "index array":
        frames = [frame.f_code for frame, _ in traceback.walk_tb(caught.tb)]
        assert mistake.__code__ in frames


@pytest.mark.parametrize("read", [gl.Tensor.item, gl.Tensor.numpy, float, bool, np.asarray])
def test_reading_a_traced_value(read):
    with pytest.raises(gl.GradloomError, match=r"no value.*return the tensor.*GRADLOOM_EAGER=1"):
        gl.compile(read)(1.0)


def test_one_output_for_two_classes():
    with pytest.raises(IndexError, match=r"one output.*binary_cross_entropy_with_logits"):
        F.cross_entropy(gl.ones((2, 1)), [0, 1]).item()


def test_reading_state_while_tracing():
    count = nn.Buffer(0)
    with pytest.raises(gl.GradloomError, match="no value"):
        gl.compile(count.item)()


def test_a_traced_tensor_prints_its_shape():
    assert gl.compile(repr)(np.ones((2, 3))) == "Tensor(traced, shape=(2, 3), dtype=float32)"


def test_a_mask_cannot_be_traced():
    with pytest.raises(gl.GradloomError, match=r"depends on the data.*gl\.where"):
        gl.compile(lambda x: x[x > 0])(np.ones(3))


def test_a_tensor_that_escaped_its_trace():
    escaped = []
    gl.compile(lambda x: escaped.append(x * 2))(1.0)
    with pytest.raises(gl.GradloomError, match="no value"):
        escaped[0] + 1
    with pytest.raises(gl.GradloomError, match=r"left over from an earlier trace.*nn\.Buffer"):
        gl.compile(lambda x: x + escaped[0])(1.0)


def test_an_unhashable_argument():
    batch = dataclasses.make_dataclass("Batch", ["x"])(np.ones(2))
    with pytest.raises(gl.GradloomError, match=r"unhashable type: 'Batch'.*Pass its fields"):
        gl.compile(lambda batch: batch.x)(batch)


def test_bad_arguments_of_compile():
    with pytest.raises(gl.GradloomError, match="takes a function, but got int"):
        gl.compile(3)
    with pytest.raises(gl.GradloomError, match="'f16' or 'mixed', but got 'fp16'"):
        gl.compile(gl.sum, precision="fp16")


def test_an_unknown_device_changes_nothing():
    with pytest.raises(gl.GradloomError, match="'abacus'"):
        gl.use_device("abacus")
    assert (gl.ones(1) + 1).item() == 2


def test_a_habit_is_no_attribute():
    assert not hasattr(gl.ones(1), "backward")
    assert not hasattr(gl, "cat") and not hasattr(nn, "utils") and not hasattr(F, "nothing")
