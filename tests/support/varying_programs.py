"""Seeded random programs that do the same at every length of their input."""

import math

import numpy as np
from random_programs import Program

import gradloom as gl
from gradloom.nn import functional as F

SLICES = [np.s_[:], np.s_[:], np.s_[1:], np.s_[:-1], np.s_[::2], np.s_[::-1], np.s_[-2:], np.s_[:3]]


class VaryingProgram(Program):
    """Its choices depend on the seed and on ranks, never on lengths. No axis is shorter than 1."""

    largest_size = math.inf

    def fitted(self, shape):
        """A constant of the program, which so varies in shape too."""
        values = np.sin(np.arange(math.prod(shape)) * 0.7 + len(self.values)).reshape(shape)
        return self.add("constant", gl.tensor(values))

    def kinds(self):
        own = [self.merge, self.count, self.draw, self.attend, self.window, self.scan, self.sort]
        return [*super().kinds(), *own, self.gram, self.pick_by_row]

    def reshape(self, x, name):
        """Through one axis, and back."""
        return f"tanh({name}.flatten())", gl.tanh(x.flatten()).reshape(x.shape)

    def merge(self, x, name):
        at = self.axis(x)
        return f"merge({name}, {at})", x.reshape(*x.shape[:at], -1, *x.shape[at + 2 :])

    def slice(self, x, name):
        key = tuple(self.random.choice(SLICES) for _ in x.shape)
        return f"pad({name}, 1)[{key}]", gl.pad(x, 1)[key] if 1 in x.shape else x[key]

    def join(self, x, name):
        axis = self.axis(x)
        shape = (*x.shape[:axis], 2, *x.shape[axis + 1 :])
        parts = self.random.choices([x, -x, self.fitted(shape)], k=2)
        return f"concatenate({name}, {axis})", gl.concatenate(parts, axis)

    def gather(self, x, name):
        axis = self.axis(x)
        indices = self.random.choice([gl.tensor([0, -1, 0]), gl.arange(x.shape[axis]) // 2])
        return f"take({name}, {axis})", gl.take(x, indices, axis)

    def pick_by_row(self, x, name):
        axis = self.axis(x)
        indices = (x + self.fitted(x.shape)).argmax(axis, keepdims=True)
        return f"take_along_axis({name}, argmax, {axis})", gl.take_along_axis(x, indices, axis)

    def gram(self, x, name):
        rows = x.reshape(-1, x.shape[-1])
        return f"{name}.T @ {name}", rows.T @ gl.tanh(rows) / len(rows)

    def count(self, x, name):
        positions = gl.arange(x.size).reshape(x.shape) / x.size
        return f"{name} + positions", x + positions + 1 / math.sqrt(x.size + 1)

    def draw(self, x, name):
        return f"dropout({name})", F.dropout(x, 0.25)

    def sort(self, x, name):
        axis = self.axis(x)
        return f"sort({name}, {axis})", gl.sort(x + self.fitted(x.shape), axis)

    def _as_sequences(self, x, width):
        """[batch, time, width], with any of the axes as time."""
        x = gl.moveaxis(x, self.axis(x), -1)
        return gl.sin(x.reshape(-1, x.shape[-1], 1) + gl.arange(width))

    def attend(self, x, name):
        x = self._as_sequences(x, 8)[:, None]
        keys = self.random.choice([x, x, gl.pad(x, ((0, 0), (0, 0), (1, 0), (0, 0)))])
        shapes = [None, None, (x.shape[2], keys.shape[2]), (len(x), 1, 1, keys.shape[2])]
        shape, is_causal = self.random.choice(shapes), self.random.random() < 0.5
        mask, dropout = shape and self.fitted(shape), self.random.choice([0, 0, 0.25])
        # The gradient of a weight sums over all positions, before attention and after it.
        weight = self.fitted((8, 8)) * gl.tanh(x.mean())
        query, (key, value) = (
            x @ weight,
            gl.split(keys @ gl.concatenate([weight, -weight], 1), 2, -1),
        )
        mask = None if mask is None else mask * x.mean()
        result = (
            F.scaled_dot_product_attention(query, key, value, mask, dropout, is_causal) @ weight
        )
        return f"attention({name}, {shape}, {dropout}, {is_causal=})", result.mean(-1)[:, 0]

    def window(self, x, name):
        x, stride = self._as_sequences(x, 2)[..., None, :], self.random.choice([1, 2])
        x = self.random.choice([x, x.swapaxes(0, 2)])
        function = self.random.choice([F.conv2d, F.max_pool2d, F.avg_pool2d])
        weight = self.fitted((2, 3, 3, 2)) * gl.tanh(x.mean()) if function is F.conv2d else 3
        result = function(x + self.fitted(x.shape), weight, stride=stride, padding=1)
        return f"{function.__name__}({name}, {stride=})", result.sum(-1)

    def scan(self, x, name):
        weight, reverse = gl.tanh(x.mean()), self.random.random() < 0.5

        def step(carry, row):
            carry = gl.tanh(carry * weight + row - row.mean() / 2)
            return carry, carry

        last, rows = gl.scan(step, gl.zeros(x.shape[1:]), x, reverse=reverse)
        return f"scan({name}, {reverse=})", rows + last


# Three shapes of an input. The first two show what varies.
SHAPES = [
    [(3, 13, 4), (3, 7, 4), (3, 10, 4)],
    [(14, 5), (9, 5), (11, 5)],
    [(7, 11, 3), (6, 17, 3), (10, 9, 3)],
    [(4, 8), (4, 16), (4, 12)],
]


def program_of(seed, lines, length=5):
    def function(x):
        program = VaryingProgram(seed, [x])
        program.grow(length)
        outputs = [program.values[-1], program.random.choice(program.values[:-1])]
        lines[:] = program.lines
        loss = sum(gl.sin(output).sum() / math.sqrt(output.size) for output in outputs)
        return [*outputs, *gl.grad(loss + x.mean(), [x])]

    return function
