"""Compares functions and layers with PyTorch. Importing it skips a test file if that is absent."""

import numpy as np
import pytest

import gradloom as gl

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


def compare(ours, theirs, *arrays, parameters=(), second=False):
    """Outputs, and the gradients for every float input and each (ours, theirs) of `parameters`.

    With `second`, also the gradients of the squared gradients. One compiled call computes it all.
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

    @gl.compile
    def our_results(*inputs):
        wanted = [x for x in inputs if x.dtype.kind == "f"] + [pair[0] for pair in parameters]
        return results(ours, gl.grad, inputs, wanted, gl.tensor)

    def their_grad(loss, wanted):
        return torch.autograd.grad(loss, wanted, create_graph=second, materialize_grads=True)

    inputs = [to_torch(array) for array in arrays]
    wanted = [x for x in inputs if x.is_floating_point()] + [pair[1] for pair in parameters]
    expected = results(theirs, their_grad, inputs, wanted, to_torch)
    for number, pair in enumerate(zip(our_results(*arrays), expected, strict=True)):
        assert_matches(*pair, what=f"result {number}")


def channels_first(function):
    """PyTorch's `function`, taking and giving images and weights with the channels last."""

    def converted(*tensors):
        moved = [tensor.permute(0, 3, 1, 2) if tensor.ndim == 4 else tensor for tensor in tensors]
        return function(*moved).permute(0, 2, 3, 1)

    return converted
