"""Seeded random programs give the same results fused, unfused and on the reference device.

GRADLOOM_TEST_SEEDS raises the number of programs of each kind. A failure prints its program.
"""

import math
import os
import random

import numpy as np
import pytest
from oracle import difference, eagerly

import gradloom as gl
from gradloom import nn
from gradloom.nn import functional as F

SEEDS = int(os.environ.get("GRADLOOM_TEST_SEEDS", "4"))
EAGER_SEEDS = max(1, SEEDS // 8)  # op by op, a program needs several times as many kernels
EXTENTS = [1, 2, 3, 4, 5, 8, 9, 16, 17, 33]
LARGEST_SIZE = 20_000
TOLERANCE = 3e-5

# Values stay near 1, so that one tolerance fits every program. Kinks stand away from 0 and from
# a == b, where rounding could put two devices on different sides.
UNARY = {
    "tanh({})": gl.tanh,
    "sin({})": gl.sin,
    "-{}": gl.negative,
    "{} * 0.7 + 0.2": lambda x: x * 0.7 + 0.2,
    "exp(-{} ** 2)": lambda x: gl.exp(-(x**2)),
    "sqrt({} ** 2 + 1)": lambda x: gl.sqrt(x**2 + 1),
    "relu({} - 0.137)": lambda x: F.relu(x - 0.137),
    "gelu({})": lambda x: F.gelu(x, "tanh"),
}
BINARY = {
    "{} + {}": gl.add,
    "{} - {}": gl.subtract,
    "{} * tanh({})": lambda a, b: a * gl.tanh(b),
    "{} / ({} ** 2 + 1)": lambda a, b: a / (b**2 + 1),
    "maximum({}, {} + 0.119)": lambda a, b: gl.maximum(a, b + 0.119),
    "where({0} > 0.313, {1}, {0})": lambda a, b: gl.where(a > 0.313, b, a),
}


class Program:
    """Applies random operations. Its choices depend on the seed and on shapes, never on values."""

    def __init__(self, seed, inputs):
        self.random = random.Random(seed)
        self.values, self.lines = [], []
        for value in inputs:
            self.add("input", value)

    def add(self, text, value):
        self.lines.append(f"v{len(self.values)} = {text}  # {value.shape}")
        self.values.append(value)
        return value

    def name(self, value):
        return next(f"v{number}" for number, known in enumerate(self.values) if known is value)

    def pick(self):
        """Mostly a recent value, which makes chains; else any, which shares intermediates."""
        usable = [value for value in self.values if value.size <= LARGEST_SIZE]
        return self.random.choice(usable[-2:] if self.random.random() < 0.7 else usable)

    def axis(self, x):
        return self.random.randrange(x.ndim)

    def fitted(self, shape):
        """Some value, brought to `shape` by views if none has it already."""
        matching = [value for value in self.values if value.shape == shape]
        if matching and self.random.random() < 0.8:
            return self.random.choice(matching)
        x, size = self.pick(), math.prod(shape)
        repeated = gl.broadcast_to(x.flatten(), (-(-size // x.size), x.size))
        return self.add(f"resize({self.name(x)})", repeated.flatten()[:size].reshape(shape))

    def grow(self, count):
        kinds = [self.unary, self.binary, self.binary, self.reduce, self.row_program, self.matmul]
        kinds += [self.transpose, self.reshape, self.slice, self.pad, self.join, self.gather]
        for _ in range(count):
            x = self.pick()
            self.add(*self.random.choice(kinds)(x, self.name(x)))

    def unary(self, x, name):
        text, function = self.random.choice(list(UNARY.items()))
        return text.format(name), function(x)

    def binary(self, x, name):
        shape = tuple(1 if self.random.random() < 0.25 else extent for extent in x.shape)
        other = self.fitted(shape[self.random.random() < 0.2 and x.ndim > 1 :])
        text, function = self.random.choice(list(BINARY.items()))
        return text.format(name, self.name(other)), function(x, other)

    def reduce(self, x, name):
        axes = tuple(self.random.sample(range(x.ndim), self.random.randint(1, min(2, x.ndim))))
        keepdims = len(axes) == x.ndim or self.random.random() < 0.5
        kind = self.random.choice(["mean", "mean", "max", "min", "var"])
        return f"{kind}({name}, {axes}, {keepdims=})", getattr(gl, kind)(x, axes, keepdims=keepdims)

    def row_program(self, x, name):
        if self.random.random() < 0.3:
            return f"layer_norm({name}, eps=0.1)", F.layer_norm(x, x.shape[-1], eps=0.1)
        axis = self.random.choice([-1, self.axis(x)])
        function = self.random.choice([F.softmax, F.log_softmax])
        return f"{function.__name__}({name}, {axis})", function(x, axis)

    def matmul(self, x, name):
        depth, width = x.shape[-1], self.random.choice(EXTENTS)
        batch = x.shape[:-2] if self.random.random() < 0.5 else ()
        if self.random.random() < 0.5:
            other = self.fitted((*batch, depth, width))
            return f"{name} @ {self.name(other)} / {depth}", x @ other / depth
        other = self.fitted((*batch, width, depth))
        return f"{name} @ {self.name(other)}.mT / {depth}", x @ other.swapaxes(-1, -2) / depth

    def transpose(self, x, name):
        source, target = self.axis(x), self.axis(x)
        if source == target:
            return f"{name}.T", x.T
        return f"moveaxis({name}, {source}, {target})", gl.moveaxis(x, source, target)

    def reshape(self, x, name):
        shape, rest = [], x.size
        for _ in range(self.random.randint(1, 2)):
            shape.append(self.random.choice([n for n in range(1, 34) if rest % n == 0]))
            rest //= shape[-1]
        return f"reshape({name})", x.reshape(*shape, rest)

    def slice(self, x, name):
        def part(extent):
            step = self.random.choice([1, 1, 1, 2, 3, -1, -2])
            skipped = self.random.randint(0, (extent - 1) // 3)
            return slice(skipped if step > 0 else extent - 1 - skipped, None, step)

        key = tuple(part(extent) for extent in x.shape)
        return f"{name}[{key}]", x[key]

    def pad(self, x, name):
        widths = [tuple(self.random.choices([0, 0, 1, 3], k=2)) for _ in x.shape]
        fill = self.random.choice([0, 0.5])
        return f"pad({name}, {widths}, {fill})", gl.pad(x, widths, constant_values=fill)

    def join(self, x, name):
        axis = self.axis(x)
        extent = self.random.choice([x.shape[axis], 1, 3])
        other = self.fitted((*x.shape[:axis], extent, *x.shape[axis + 1 :]))
        text = f"concatenate([{name}, {self.name(other)}], {axis})"
        return text, gl.concatenate([x, other], axis)

    def gather(self, x, name):
        axis = self.axis(x)
        extent = x.shape[axis]
        indices = self.random.choices(range(-extent, extent), k=self.random.choice(EXTENTS))
        return f"take({name}, {indices}, {axis})", gl.take(x, indices, axis)

    def assign(self, buffers):
        """Overwrite a buffer, often with a view of itself or of its neighbour."""
        number, other_number = self.random.sample(range(len(buffers)), 2)
        buffer, other = buffers[number], buffers[other_number]
        old = self.add(f"buffer{number}", buffer.detach())
        makers = {
            "its transpose": lambda: buffer.T,
            "its rows reversed": lambda: buffer[::-1] * 0.9,
            "itself shifted": lambda: gl.pad(buffer[:-1], ((1, 0), (0, 0))),
            "itself rolled": lambda: gl.concatenate([buffer[:, 1:], buffer[:, :1]], 1),
            "its square": lambda: gl.tanh(buffer @ buffer / 4),
            "itself centred": lambda: buffer - buffer.mean(self.axis(buffer), keepdims=True),
            "its rows gathered": lambda: buffer[gl.arange(len(buffer)) // 2],
            "a running mean": lambda: buffer * 0.5 + gl.tanh(self.fitted(buffer.shape)),
            "an earlier value": lambda: self.fitted(buffer.shape),
            "its neighbour": lambda: other,
            "a swap": lambda: other,
        }
        kind = self.random.choice(list(makers))
        buffer.assign(makers[kind]())
        if kind == "a swap":
            other.assign(old)
        self.lines.append(f"buffer{number} is assigned {kind} (neighbour: buffer{other_number})")
        if self.random.random() < 0.5:
            self.add(f"buffer{number}", buffer.detach())


def arrays(seed, shapes):
    generator = np.random.default_rng(seed)
    return [generator.standard_normal(shape).astype(np.float32) for shape in shapes]


def run_with_gradients(seed, wrap):
    """A program's text, and by name some of its values and the gradients of its inputs."""
    choices = random.Random(f"shapes {seed}")
    shapes = [choices.choices(EXTENTS, k=choices.randint(2, 3)) for _ in range(2)]
    lines = []

    def function(inputs):
        program = Program(seed, inputs)
        program.grow(9)
        outputs = [program.values[-1], *program.random.sample(program.values[2:-1], 2)]
        lines[:] = program.lines
        loss = sum(gl.sin(output).sum() / math.sqrt(output.size) for output in outputs)
        results = {program.name(output): output for output in outputs}
        gradients = gl.grad(loss, inputs)
        return results | {f"the gradient of v{n}": value for n, value in enumerate(gradients)}

    results = wrap(function)([gl.tensor(array) for array in arrays(seed, shapes)])
    return lines, {name: value.numpy() for name, value in results.items()}


def run_with_state(seed, wrap):
    """The same for two calls of a program that assigns buffers and reads their old values."""
    side = random.Random(f"side {seed}").choice([3, 17, 33, 65])
    *initial, first, second = arrays(seed, [(side, side)] * 5)
    buffers = [nn.Buffer(array) for array in initial]
    lines = []

    def function(x):
        program = Program(seed, [x])
        for _ in range(4):
            program.assign(buffers)
            program.grow(program.random.randint(0, 1))
        lines[:] = program.lines
        outputs = [program.values[-1], *program.random.sample(program.values[:-1], 2)]
        return {program.name(output): output for output in outputs}

    wrapped, results = wrap(function), {}
    for call, x in enumerate([gl.tensor(first), gl.tensor(second)]):
        results |= {f"{name} of call {call}": value for name, value in wrapped(x).items()}
    results |= {f"buffer{number} at the end": buffer for number, buffer in enumerate(buffers)}
    return lines, {name: value.numpy() for name, value in results.items()}


def assert_same(run, other_run):
    (lines, got), (_, expected) = run, other_run
    assert got.keys() == expected.keys()
    problems = [
        f"{name} {problem}"
        for name in expected
        if (problem := difference(got[name], expected[name], TOLERANCE))
    ]
    assert not problems, "\n".join([*problems, "", *lines])


@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.parametrize("run", [run_with_gradients, run_with_state])
def test_fused_equals_the_reference_device(device, run, seed):
    fused = run(seed, gl.compile)
    gl.use_device("reference")
    assert_same(fused, run(seed, eagerly))


@pytest.mark.parametrize("seed", range(EAGER_SEEDS))
@pytest.mark.parametrize("run", [run_with_gradients, run_with_state])
def test_fused_equals_unfused(device, run, seed):
    assert_same(run(seed, gl.compile), run(seed, eagerly))
