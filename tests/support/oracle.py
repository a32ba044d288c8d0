"""Checks tensor operations against NumPy in float64, and gradients against finite differences.

A case is an expression of `xp`, which is gradloom in one run and NumPy in the other. Many cases
run in one compiled call, because a kernel takes far longer to compile than to run.
"""

import functools
import math
import types
import zlib

import numpy as np
import pytest

import gradloom as gl

NUMPY = types.SimpleNamespace(**vars(np), erf=np.vectorize(math.erf, otypes=[np.float64]))
SMALLEST_NORMAL = float(np.finfo(np.float32).tiny)  # a device may flush anything below it to zero
GRADIENT_TOLERANCE = 1e-5
STEP = 1e-6  # of the central differences
MOST_ELEMENTS_PERTURBED_SINGLY = 600


def eagerly(function):
    return function


# Runs a test twice: its argument `wrap` leaves a function as it is, or compiles it.
eager_and_compiled = pytest.mark.parametrize(
    "wrap", [eagerly, gl.compile], ids=["eager", "compiled"]
)


def _generator(*key):
    return np.random.default_rng(zlib.crc32(repr(key).encode()))


def normal(*shape, seed=0):
    return _generator("normal", shape, seed).standard_normal(shape).astype(np.float32)


def uniform(low, high, *shape, seed=0):
    return _generator("uniform", shape, seed).uniform(low, high, shape).astype(np.float32)


def distinct(*shape):
    """Shuffled values from -1 to 3, further apart than STEP, so that it never changes a maximum."""
    size = math.prod(shape)
    order = _generator("distinct", shape).permutation(size).reshape(shape)
    return (order * (4 / size) - 1).astype(np.float32)


def integers(low, high, *shape, dtype=np.int32, seed=0):
    return _generator("integers", shape, seed).integers(low, high, shape).astype(dtype)


def difference(got, expected, tolerance=0.0, floor=None):
    """How `got` departs from `expected`, in words, or None.

    An element may be off by tolerance * (its magnitude + floor). The floor allows for
    cancellation; by default it is the typical magnitude of the result, and at least 1.
    """
    got, expected = np.asarray(got), np.asarray(expected)
    if got.shape != expected.shape:
        return f"has shape {got.shape}, not {expected.shape}"
    if expected.dtype.kind != "f":
        wrong = got != expected
    else:
        with np.errstate(all="ignore"):
            rounded = expected.astype(np.float32)
            finite = np.isfinite(rounded)
            if floor is None:
                squares = np.square(expected[finite], dtype=np.float64)
                floor = max(1.0, math.sqrt(squares.mean())) if squares.size else 1.0
            allowed = tolerance * (np.abs(expected) + floor) + SMALLEST_NORMAL
            close = finite & (np.abs(got.astype(np.float64) - expected) <= allowed)
        wrong = ~(close | (got == rounded) | (np.isnan(got) & np.isnan(expected)))
    if not wrong.any():
        return None
    places = [tuple(map(int, place)) for place in np.argwhere(wrong)[:4]]
    examples = "; ".join(f"at {place} got {got[place]}, not {expected[place]}" for place in places)
    return f"is wrong in {wrong.sum()} of {wrong.size} elements: {examples}"


def assert_close(got, expected, tolerance=1e-6):
    problem = difference(got, np.asarray(expected), tolerance)
    assert problem is None, f"The result {problem}"


class Case:
    """One expression and its inputs. `expected` stands in where NumPy's answer is undefined."""

    def __init__(
        self, name, function, *inputs, tolerance=3e-6, floor=None, gradients=True, expected=None
    ):
        self.name, self.function = name, function
        self.inputs = [np.asarray(array) for array in inputs]
        self.tolerance, self.floor = tolerance, floor
        self._given, self._wants_gradients = expected, gradients

    def _in_numpy(self, inputs):
        with np.errstate(all="ignore"):
            return np.asarray(self.function(NUMPY, *inputs))

    @functools.cached_property
    def _wide_inputs(self):
        return [x.astype(np.float64) if x.dtype.kind == "f" else x for x in self.inputs]

    @functools.cached_property
    def expected(self):
        return self._in_numpy(self._wide_inputs) if self._given is None else np.asarray(self._given)

    @functools.cached_property
    def differentiated(self):
        """The numbers of the inputs whose gradients are checked."""
        if not self._wants_gradients or self.expected.dtype.kind != "f":
            return []
        return [number for number, array in enumerate(self.inputs) if array.dtype.kind == "f"]

    @functools.cached_property
    def weights(self):
        """The loss is the result weighted by these, so that no two elements count alike."""
        return uniform(0.5, 1.5, *self.expected.shape, seed=1) if self.differentiated else None

    def _slope(self, number, direction):
        """The derivative of the loss as one input moves along `direction`."""
        ends = []
        for step in STEP, -STEP:
            inputs = list(self._wide_inputs)
            inputs[number] = inputs[number] + step * direction
            ends.append(self._in_numpy(inputs))
        return float(((ends[0] - ends[1]) * self.weights).sum()) / (2 * STEP)

    def _gradient_problem(self, number, got):
        array = self.inputs[number]
        if got.shape != array.shape:
            return f"has shape {got.shape}, not {array.shape}"
        if array.size <= MOST_ELEMENTS_PERTURBED_SINGLY:
            units = np.eye(array.size).reshape(array.size, *array.shape)
            slopes = np.reshape([self._slope(number, unit) for unit in units], array.shape)
            return difference(got, slopes, GRADIENT_TOLERANCE)
        # Along random signs, rounding errors cancel and a single wrong element stands out.
        got = got.astype(np.float64)
        for seed in range(3):
            signs = integers(0, 2, *array.shape, seed=seed) * 2.0 - 1
            along, slope = (got * signs).sum(), self._slope(number, signs)
            if not abs(along - slope) <= GRADIENT_TOLERANCE * np.linalg.norm(got) < math.inf:
                return f"gives the slope {along} in a random direction, not {slope}"
        return None

    def run(self, inputs, weights):
        """The result on the device in use, followed by the gradients."""
        try:
            result = self.function(gl, *inputs)
            if not self.differentiated:
                return [result]
            loss = (result * weights).sum()
            return [result, *gl.grad(loss, [inputs[number] for number in self.differentiated])]
        except Exception as error:
            error.add_note(f"in the case: {self.name}")
            raise

    def problems(self, results):
        result, *gradients = (tensor.numpy() for tensor in results)
        narrowed = {"float64": "float32", "int64": "int32", "uint64": "int32"}
        dtype = narrowed.get(self.expected.dtype.name, self.expected.dtype.name)
        if result.dtype != dtype:
            yield f"{self.name} has type {result.dtype}, not {dtype}"
        if problem := difference(result, self.expected, self.tolerance, self.floor):
            yield f"{self.name} {problem}"
        for number, gradient in zip(self.differentiated, gradients, strict=True):
            if problem := self._gradient_problem(number, gradient):
                yield f"{self.name}: the gradient of input {number} {problem}"


def check(cases, *, compiled=True):
    """Run `cases` on the device in use, and fail with every one that is wrong."""

    def run_all(arguments):
        return [case.run(*given) for case, given in zip(cases, arguments, strict=True)]

    arguments = [([gl.tensor(array) for array in case.inputs], case.weights) for case in cases]
    results = (gl.compile(run_all) if compiled else run_all)(arguments)
    problems = [
        problem
        for case, tensors in zip(cases, results, strict=True)
        for problem in case.problems(tensors)
    ]
    assert not problems, "\n".join(problems)
