"""Runs PyTorch's own operator samples (OpInfo) through gl.import_torch: values and gradients.

Each sample becomes a module whose inputs are the sample's tensors. An operator *passes* if every
one of its samples is imported and right. A refusal is no failure, but a wrong answer is.
"""

import functools
import random
import warnings
from typing import NamedTuple

import numpy as np
import pytest
from oracle import difference, uniform

import gradloom as gl

torch = pytest.importorskip("torch")
pytree = pytest.importorskip("torch.utils._pytree")

TOLERANCE = 1e-4
DRAWS = 30  # Dropout of one element repeats its result half of the time.


@functools.cache
def operators():
    # The import takes seconds, so it waits until a test needs it.
    from torch.testing._internal.common_methods_invocations import op_db

    return {op.full_name: op for op in op_db}


def samples_of(op, dtype=None):
    """In float32, or for an operator without that type in int64."""
    supported = [x for x in (torch.float32, torch.int64) if op.supports_dtype(x, "cpu")]
    dtype = dtype or next(iter(supported), None)
    if dtype is None or not op.supports_dtype(dtype, "cpu"):
        return []
    torch.manual_seed(0)
    return list(op.sample_inputs("cpu", dtype, dtype.is_floating_point and op.supports_autograd))


class Unanswered(Exception):
    """The importer refused the sample, or its result cannot be compared."""


def as_module(op, sample):
    """A module that computes the sample, and the tensors to call it with."""
    leaves, layout = pytree.tree_flatten(([sample.input, *sample.args], sample.kwargs))
    places = [at for at, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]

    class Sample(torch.nn.Module):
        def forward(self, *tensors):
            given = dict(zip(places, tensors, strict=True))
            filled = [given.get(at, leaf) for at, leaf in enumerate(leaves)]
            arguments, keywords = pytree.tree_unflatten(filled, layout)
            outputs = pytree.tree_leaves(op(*arguments, **keywords))
            # Our tensors are real, so a complex result is returned as pairs.
            return [torch.view_as_real(x.resolve_conj()) if _is_complex(x) else x for x in outputs]

    return Sample(), [leaves[at] for at in places]


def _is_complex(value):
    return isinstance(value, torch.Tensor) and value.is_complex()


def _weights(output):
    return uniform(0.5, 1.5, *output.shape)


def _as_array(value):
    if not isinstance(value, torch.Tensor | gl.Tensor):
        return np.asarray(np.nan if value is None else value)
    if isinstance(value, gl.Tensor):
        return (value.astype("float32") if value.dtype.itemsize == 2 else value).numpy()
    return (value.double() if value.is_floating_point() else value).detach().numpy()


def their_results(module, tensors, dtype):
    """The outputs, whether each has a gradient, and for each input its gradient or None."""
    inputs = [
        x.detach().to(dtype if x.dtype == torch.float32 else x.dtype, copy=True) for x in tensors
    ]
    for copy, x in zip(inputs, tensors, strict=True):
        copy.requires_grad_(x.requires_grad)
    outputs = module(*inputs)
    counted = [getattr(x, "requires_grad", False) for x in outputs]
    losses = [
        (x * torch.tensor(_weights(x))).sum() for x in outputs if getattr(x, "requires_grad", False)
    ]
    arrays = [_as_array(x).copy() for x in outputs]
    if losses:
        sum(losses).backward()
    return arrays, counted, [None if x.grad is None else _as_array(x.grad) for x in inputs]


def our_results(model, tensors, counted, gradients):
    """The outputs, followed by the gradients that PyTorch has."""
    inputs = [gl.tensor(x) for x in tensors]
    outputs = list(model(*inputs))
    wanted = [x for x, gradient in zip(inputs, gradients, strict=True) if gradient is not None]
    if wanted:
        losses = [
            (x * _weights(x)).sum() for x, counts in zip(outputs, counted, strict=True) if counts
        ]
        outputs += gl.grad(sum(losses, gl.zeros(())), wanted)
    return [_as_array(x) for x in outputs]


def _problem(ours, theirs):
    outputs, _, gradients = theirs
    expected = [*outputs, *(x for x in gradients if x is not None)]
    if len(ours) != len(expected):
        return f"there are {len(ours)} results, not {len(expected)}"
    for number, (got, right) in enumerate(zip(ours, expected, strict=True)):
        if (got.dtype.kind == "f") != (right.dtype.kind == "f"):
            return f"result {number} has the type {got.dtype}, not {right.dtype}"
        if problem := difference(got, right, TOLERANCE):
            return f"{'output' if number < len(outputs) else 'gradient'} {number} {problem}"
    return None


def problem_with(op, sample):
    """None if the sample is right."""
    module, tensors = as_module(op, sample)
    if op.has_nondeterministic_output or "empty" in op.name:
        raise Unanswered("its result is undefined")
    if any(x.layout != torch.strided or x.is_complex() for x in tensors):
        raise Unanswered("it takes sparse or complex tensors")
    try:
        single = their_results(module, tensors, torch.float32)
    except (AssertionError, RuntimeError, TypeError) as error:
        raise Unanswered(f"PyTorch refuses it: {error}") from None
    try:
        model = gl.import_torch(module, tuple(x.detach() for x in tensors))
        ours = our_results(model, tensors, *single[1:])
    except gl.GradloomError as error:
        raise Unanswered(str(error)) from None
    if (problem := _problem(ours, single)) is None:
        return None
    for _ in range(DRAWS):
        again = our_results(model, tensors, *single[1:])
        if any(difference(*pair) for pair in zip(again, ours, strict=True)):
            raise Unanswered("it is random")
    # PyTorch's own rounding does not count against us.
    return _problem(ours, their_results(module, tensors, torch.float64)) and problem


class Verdict(NamedTuple):
    right: int
    wrong: list[str]
    unanswered: list[str]

    @property
    def passes(self):
        return self.right > 0 and not self.wrong and not self.unanswered


def verdict_on(name, most_samples=None, dtype=None):
    """Of all the operator's samples, or of so many that are drawn with a seed."""
    op, right, wrong, unanswered = operators()[name], 0, [], []
    with warnings.catch_warnings(action="ignore"):
        samples = samples_of(op, dtype)
        random.Random(name).shuffle(samples)
        for sample in samples[:most_samples]:
            try:
                problem = problem_with(op, sample)
            except Unanswered as reason:
                unanswered.append(f"{reason} In {sample.summary()}")
                continue
            right += problem is None
            wrong += [f"{problem}. In {sample.summary()}"] if problem else []
    return Verdict(right, wrong, unanswered)
