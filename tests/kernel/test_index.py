"""Symbolic indices agree with Python's integers, on seeded random expressions."""

import itertools
import math
import random

import numpy as np
import pytest

from gradloom.kernel.index import (
    Division,
    Index,
    flatten,
    lane,
    reshape,
    unflatten,
    variable,
)

SEEDS = range(8)
DIVISORS = [1, 2, 3, 4, 5, 6, 8, 12, 16, 32]


def evaluate(index, values):
    """The index at many points. `values` has an array for each variable, and None's is the lane."""
    total = index.constant
    for atom, scale in index.terms:
        if isinstance(atom, Division):
            numerator = evaluate(atom.numerator, values)
            assert np.min(numerator) >= 0, "Kernels divide without a sign."
            value = numerator % atom.divisor if atom.is_remainder else numerator // atom.divisor
        else:
            value = values[atom.value]
        total = total + scale * value
    return total


def expressions(choices):
    """Every point of some variables, and (index, its value at each point, its text)."""
    lows = {name: choices.choice([0, 0, 0, 3, -5]) for name in "abc"}
    ranges = {
        name: range(low, low + choices.choice([1, 2, 4, 7, 12])) for name, low in lows.items()
    }
    lanes = choices.choice([1, 3, 4, 8])
    points = np.array(list(itertools.product(*ranges.values(), range(lanes))))
    values = dict(zip([*ranges, None], points.T, strict=True))
    made = [(variable(own[0], own[-1], name), values[name], name) for name, own in ranges.items()]
    made.append((lane(lanes), values[None], "lane"))
    for _ in range(14):
        x, xs, x_text = choices.choice(made[-3:] if choices.random() < 0.6 else made)
        y, ys, y_text = choices.choice(made)
        n, offset = choices.choice(DIVISORS), choices.randint(-20, 20)
        made.append(
            choices.choice(
                [
                    (x * n + y, xs * n + ys, f"({x_text} * {n} + {y_text})"),
                    (x - y, xs - ys, f"({x_text} - {y_text})"),
                    (x + offset, xs + offset, f"({x_text} + {offset})"),
                    (offset - x, offset - xs, f"({offset} - {x_text})"),
                    (x // n, xs // n, f"({x_text} // {n})"),
                    (x % n, xs % n, f"({x_text} % {n})"),
                    (x // n * n + y % n, xs // n * n + ys % n, f"join({x_text}, {y_text}, {n})"),
                ]
            )
        )
    return values, made


@pytest.mark.parametrize("seed", SEEDS)
def test_expressions_have_the_values_and_bounds_of_integers(seed):
    choices = random.Random(seed)
    for _ in range(100):
        values, made = expressions(choices)
        for index, expected, text in made:
            assert np.all(evaluate(index, values) == expected), text
            assert index.low <= expected.min() and expected.max() <= index.high, text
            for divisor in filter(index.is_multiple_of, DIVISORS):
                assert np.all(expected % divisor == 0), text


@pytest.mark.parametrize("seed", SEEDS)
def test_each_lane_sees_its_own_value(seed):
    choices = random.Random(f"lanes {seed}")
    for _ in range(40):
        values, made = expressions(choices)
        lanes = values[None].max() + 1
        for index, expected, text in made:
            by_lane = expected.reshape(-1, lanes)
            for number in range(lanes):
                one = index.at_lane(number)
                assert one.lanes == 1, text
                assert np.all(evaluate(one, values) == by_lane[:, number].repeat(lanes)), text
            if index.is_contiguous:
                assert np.all(np.diff(by_lane) == 1), text


def random_shape(choices, size):
    shape = []
    for _ in range(choices.randint(0, 3)):
        rest = size // math.prod(shape)
        shape.append(choices.choice([n for n in range(1, rest + 1) if rest % n == 0]))
    return (*shape, size // math.prod(shape))


@pytest.mark.parametrize("seed", SEEDS)
def test_chains_of_reshapes_and_transposes_find_the_element_that_numpy_does(seed):
    choices = random.Random(f"views {seed}")
    for _ in range(60):
        size = choices.choice([1, 7, 24, 60, 64, 180])
        shape = random_shape(choices, size)
        expected = np.arange(size).reshape(shape)
        at = unflatten(variable(0, size - 1, "i"), shape)
        for _ in range(3):
            new = random_shape(choices, size)
            axes = choices.sample(range(len(new)), len(new))
            at = reshape(at, expected.shape, new)
            at, expected = tuple(at[axis] for axis in axes), expected.reshape(new).transpose(axes)
        positions = evaluate(flatten(at, expected.shape), {"i": np.arange(size)})
        assert np.all(expected.reshape(-1)[positions] == np.arange(size))


def test_the_simplifications_that_vector_loads_depend_on():
    i, j = variable(0, 99, "i"), variable(0, 6, "j")
    assert (8 * i + lane(8)) % 32 == 8 * (i % 4) + lane(8)
    assert (8 * i + lane(8)) // 32 == i // 4
    assert divmod(i * 7 + j, 7) == (i, j)
    assert i // 3 // 5 == i // 15
    assert i - i == Index(0)
    position = 4 * variable(0, 59, "k") + lane(4)
    assert flatten(unflatten(position, (3, 10, 8)), (3, 10, 8)) == position
    assert not (2 * lane(4)).is_contiguous
