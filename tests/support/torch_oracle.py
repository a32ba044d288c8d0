"""Compares functions and layers with PyTorch. Importing it skips a test file if that is absent."""

import numpy as np
import pytest

import gradloom as gl
from gradloom import nn

torch = pytest.importorskip("torch")


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def integers(limit, *shape):
    return np.random.default_rng([limit, *shape]).integers(limit, size=shape)


def to_torch(array):
    """In float64, so that PyTorch's own rounding does not count against us."""
    tensor = torch.from_numpy(np.array(array))
    return tensor.double().requires_grad_() if tensor.is_floating_point() else tensor


def assert_matches(ours, theirs, what="", tolerance=2e-5):
    """Each element within `tolerance`, relative to the largest or to 1."""
    expected = theirs.detach().numpy()
    assert ours.shape == expected.shape, what
    allowed = tolerance * np.abs(expected).max(initial=1)
    np.testing.assert_allclose(
        np.asarray(ours), expected, rtol=0, atol=allowed, equal_nan=False, err_msg=what
    )


def compare(ours, theirs, *arrays, parameters=(), converted=None, second=False, eager=False):
    """Outputs, and the gradients for every float input and each (ours, theirs) of `parameters`.

    With `second`, also the gradients of the squared gradients. One compiled call computes it all,
    unless it is `eager`. `converted` gives the gradients of their parameters our layout.
    """

    def results(function, grad, inputs, wanted, convert):
        outputs = function(*inputs)
        outputs = list(outputs) if isinstance(outputs, tuple) else [outputs]
        weighted = [output * convert(normal(*output.shape, seed=9)) for output in outputs]
        gradients = grad(sum(part.sum() for part in weighted), wanted)
        if second:
            size = sum((gradient * gradient).sum() for gradient in gradients)
            gradients = [*gradients, *grad(size, wanted)]
        return [*outputs, *gradients]

    def our_results(*inputs):
        wanted = [x for x in inputs if x.dtype.kind == "f"] + [pair[0] for pair in parameters]
        return results(ours, gl.grad, inputs, wanted, gl.tensor)

    def their_grad(loss, wanted):
        found = torch.autograd.grad(loss, wanted, create_graph=second, materialize_grads=True)
        first = len(found) - len(parameters)
        return [*found[:first], *map(converted or (lambda x: x), found[first:])]

    inputs = [to_torch(array) for array in arrays]
    wanted = [x for x in inputs if x.is_floating_point()] + [pair[1] for pair in parameters]
    expected = results(theirs, their_grad, inputs, wanted, to_torch)
    found = our_results(*map(gl.tensor, arrays)) if eager else gl.compile(our_results)(*arrays)
    for number, pair in enumerate(zip(found, expected, strict=True)):
        assert_matches(*pair, what=f"result {number}")


def channels_first(function):
    """PyTorch's `function`, taking and giving images and weights with the channels last."""

    def converted(*tensors):
        moved = [tensor.permute(0, 3, 1, 2) if tensor.ndim == 4 else tensor for tensor in tensors]
        return function(*moved).permute(0, 2, 3, 1)

    return converted


def our_layout(module, tensor):
    """A parameter or buffer of PyTorch's `module`, as our layer keeps it."""
    if getattr(module, "transposed", False) and tensor.ndim > 2:
        by_group = tensor.chunk(module.groups)  # each [in / groups, out / groups, *kernel]
        return torch.cat([part.movedim(0, -1) for part in by_group])
    return tensor.movedim(1, -1) if tensor.ndim > 2 else tensor


def pair(name, *arguments, **keywords):
    """Our layer and PyTorch's in float64, with the same random weights and statistics."""
    ours = getattr(nn, name)(*arguments, **keywords)
    theirs = getattr(torch.nn, name)(*arguments, **keywords)
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter, std=0.4)
    for key, buffer in theirs.named_buffers():
        if key.startswith("running"):
            buffer.uniform_(0.5, 2)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    values = theirs.state_dict().items()
    ours.load_state_dict({key: our_layout(theirs, x).numpy() for key, x in values})
    return ours, theirs.double()


def compare_layers(ours, theirs, *arrays, call=None, **options):
    """`call(layer, *inputs)` may say how to use a layer."""
    call = call or (lambda layer, *inputs: layer(*inputs))
    compare(
        lambda *inputs: call(ours, *inputs),
        lambda *inputs: call(theirs, *inputs),
        *arrays,
        parameters=list(zip(ours.parameters(), theirs.parameters(), strict=True)),
        converted=lambda gradient: our_layout(theirs, gradient),
        **options,
    )


def with_channels_last(layer, x):
    """A `call` for the layers that PyTorch gives the channels first."""
    return layer(x) if isinstance(layer, nn.Module) else layer(x.movedim(-1, 1)).movedim(1, -1)
