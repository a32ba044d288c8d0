"""Seeded random programs, of single operations or of layers. Each keeps its own text."""

import itertools
import math
import random

import numpy as np

import gradloom as gl
from gradloom import nn
from gradloom.nn import functional as F

EXTENTS = [1, 2, 3, 4, 5, 8, 9, 16, 17, 33]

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

    largest_size = 20_000  # of a value that later operations may use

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
        usable = [value for value in self.values if value.size <= self.largest_size]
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

    def kinds(self):
        """Each takes a value and its name, and gives the text of an operation and its result."""
        kinds = [self.unary, self.binary, self.binary, self.reduce, self.row_program, self.matmul]
        return [*kinds, self.transpose, self.reshape, self.slice, self.pad, self.join, self.gather]

    def grow(self, count):
        for _ in range(count):
            x = self.pick()
            self.add(*self.random.choice(self.kinds())(x, self.name(x)))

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


# Matrix units copy chunks of 8 elements and skip products thinner than 16. Some widths divide
# others, so that heads and slices cut a row into runs of several lengths.
WIDTHS = [16, 17, 18, 20, 21, 24, 30, 32, 36, 40, 42, 50, 60, 63, 72, 100, 120]


def divisors(number):
    return [n for n in range(1, number + 1) if number % n == 0]


class Network(Program):
    """A program that is mostly layers, in ragged sizes. It makes its weights as it grows."""

    largest_size = 12_000

    def __init__(self, seed, weights, rows=1):
        """It takes its weights from `weights`, or adds them to it. `rows` multiplies the batch."""
        super().__init__(seed, [])
        self.generator, self.weights = np.random.default_rng(seed), weights
        self.numbers = itertools.count()
        self.largest_size *= rows
        leading = self.random.choice([(33,), (70,), (1, 19), (2, 20), (3, 17), (2, 6, 5), (1,)])
        shape = (rows * leading[0], *leading[1:], self.random.choice(WIDTHS))
        self.add("input", self.weight(*shape))

    def weight(self, *shape, scale=1.0):
        values = scale * self.generator.standard_normal(shape, np.float32)
        if (name := f"w{next(self.numbers)} {shape}") not in self.weights:
            self.weights[name] = nn.Parameter(values)
        return self.weights[name]

    def bias(self, width):
        return self.weight(width, scale=0.3) if self.random.random() < 0.6 else None

    def kinds(self):
        layers = [*[self.linear] * 3, self.attention, self.convolution, self.pooling, self.runs]
        return [*super().kinds(), *layers, *layers, self.unary, self.norm]

    def linear(self, x, name, width=None):
        depth, width = x.shape[-1], width or self.random.choice([*WIDTHS, x.shape[-1], 1, 5])
        if self.random.random() < 0.3:
            return f"{name} @ weight", x @ self.weight(depth, width, scale=depth**-0.5)
        weight, bias = self.weight(width, depth, scale=depth**-0.5), self.bias(width)
        return f"linear({name}, bias={bias is not None})", F.linear(x, weight, bias)

    def norm(self, x, name):
        width = x.shape[-1]
        result = F.layer_norm(x, width, 1 + self.weight(width, scale=0.1), self.bias(width), 0.1)
        return f"layer_norm({name}, weight, eps=0.1)", result

    def runs(self, x, name):
        """Cut each row into equal runs, and take one of them or make rows of them all."""
        width = x.shape[-1]
        run = self.random.choice(divisors(width)[-5:])
        start = run * self.random.randrange(width // run)
        if self.random.random() < 0.4:
            text, x = f"{name} in rows of {run}", x.reshape(*x.shape[:-2], -1, run)
        else:
            text, x = f"{name}[..., {start}:{start + run}]", x[..., start : start + run]
        return self.linear(x, text) if self.random.random() < 0.5 else (text, x)

    def attention(self, x, name):
        choose = self.random.choice
        positions = choose([n for n in divisors(x.size // x.shape[-1]) if n <= 70][-2:])
        x = x.reshape(-1, positions, x.shape[-1])
        batch, heads, size = len(x), choose([1, 2, 3, 4]), choose([1, 5, 8, 10, 12, 20, 30, 32])
        if batch > 6 and self.largest_size == Network.largest_size:
            x, batch = x[:6], 6
        keys, width = choose([positions, positions, 1, -(-positions // 2)]), heads * size
        if self.random.random() < 0.5:
            whole = self.add(*self.linear(x, name, 3 * width))
            parts = [whole[..., n * width : (n + 1) * width] for n in range(3)]
        else:
            widths = (width, width, choose([width, width, 6 * heads]))
            parts = [self.add(*self.linear(x, name, n)) for n in widths]
        query, key, value = (y.reshape(batch, positions, heads, -1).swapaxes(1, 2) for y in parts)
        shape = tuple(choose([1, n]) for n in (batch, heads, positions, keys))
        kind, is_causal = choose([None, None, "bool", "float"]), self.random.random() < 0.4
        mask = self.weight(*shape) if kind == "float" else None
        if kind == "bool":
            mask = self.generator.random(shape) < 0.8
        result = F.scaled_dot_product_attention(
            query, key[:, :, :keys], value[:, :, :keys], mask, is_causal=is_causal
        )
        text = f"attention({name}, {heads=}, {size=}, {keys=}, {is_causal=}, mask={kind} {shape})"
        return text, result.swapaxes(1, 2).reshape(batch, positions, -1)

    def as_pictures(self, x):
        if x.ndim == 4:
            return x
        pixels = x.size // x.shape[-1]
        width = self.random.choice([n for n in divisors(pixels) if n <= 20][-2:])
        height = self.random.choice([n for n in divisors(pixels // width) if n <= 20][-2:])
        return x.reshape(-1, height, width, x.shape[-1])

    def convolution(self, x, name):
        choose, x = self.random.choice, self.as_pictures(x)
        groups = choose([1, 1, 1, 1, choose(divisors(x.shape[-1]))])
        inputs, side, stride = x.shape[-1] // groups, choose([1, 2, 3]), choose([1, 1, 2])
        outputs = choose([*WIDTHS[:11], 3]) if groups == 1 else groups * choose([1, 2])
        weight = self.weight(outputs, side, side, inputs, scale=inputs**-0.5 / side)
        result = F.conv2d(x, weight, self.bias(outputs), stride, side // 2, groups=groups)
        return f"conv2d({name} as {x.shape}, {side=}, {stride=}, {groups=})", result

    def pooling(self, x, name):
        x, function = self.as_pictures(x), self.random.choice([F.max_pool2d, F.avg_pool2d])
        side, stride = self.random.choice([(1, 1), (2, 2), (2, 1), (3, 2)])
        text = f"{function.__name__}({name} as {x.shape}, {side=}, {stride=})"
        return text, function(x, side, stride, side // 2)
