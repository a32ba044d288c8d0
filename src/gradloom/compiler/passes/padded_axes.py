"""An axis whose runs of elements are padded to an aligned length, and the views to and from it."""

from typing import NamedTuple

from gradloom.dtypes import DType, Scalar, Shape
from gradloom.graph import build
from gradloom.graph.node import Node, behind_reshapes
from gradloom.graph.ops import Op
from gradloom.schedules.problems import round_up

_WIDEST_ALIGNMENT = 16  # elements


def with_axis(shape: Shape, axis: int, *extents: int) -> Shape:
    """`shape` with these extents in the place of one axis."""
    axis %= len(shape)
    return (*shape[:axis], *extents, *shape[axis + 1 :])


class Padding(NamedTuple):
    """An axis is cut into runs of `run` elements, and each run is padded to `padded_run`.

    A run is a whole row, or one head of an attention.
    """

    run: int
    padded_run: int

    @staticmethod
    def to_multiple(run: int, multiple: int) -> "Padding":
        return Padding(run, round_up(run, multiple))

    def padded_shape(self, shape: Shape, axis: int = -1) -> Shape:
        return with_axis(shape, axis, shape[axis] // self.run * self.padded_run)

    def _runs(self, shape: Shape, axis: int, count: int, length: int) -> Shape:
        return with_axis(shape, axis, *([length] if count == 1 else [count, length]))

    def inserted(self, x: Node, axis: int = -1) -> Node:
        """A view of `x` with zeros after each run. `axis` counts from the end."""
        count = x.shape[axis] // self.run
        runs = build.reshape(x, self._runs(x.shape, axis, count, self.run))
        runs = build.padded_to(runs, self._runs(x.shape, axis, count, self.padded_run))
        return build.reshape(runs, self.padded_shape(x.shape, axis))

    def removed(self, x: Node, axis: int = -1) -> Node:
        """A view of the real elements of a padded `x`."""
        count = x.shape[axis] // self.padded_run
        runs = build.reshape(x, self._runs(x.shape, axis, count, self.padded_run))
        runs = build.corner(runs, self._runs(x.shape, axis, count, self.run))
        return build.reshape(runs, with_axis(x.shape, axis, count * self.run))

    def filled(self, x: Node, fill: Scalar) -> Node:
        """A padded `x` with `fill` in the padding of its last axis."""
        runs = (x.shape[-1] // self.padded_run, self.padded_run)
        row = (self.padded_run,)
        is_real = build.apply(Op.LESS, build.iota(row), build.constant(self.run, row, DType.INT32))
        is_real = build.reshape(build.broadcast(is_real, runs), x.shape[-1:])
        operands = (build.broadcast(is_real, x.shape), x, build.constant(fill, x.shape, x.dtype))
        return Node(Op.WHERE, operands, x.shape, x.dtype)


def trims_little(x: Node) -> bool:
    """Whether `x` is a slice that only cuts a few elements off the ends of its operand's axes.

    Work on such a slice is better done on the whole operand, whose rows may be aligned.
    """
    if x.op is not Op.SLICE or set(x.attribute) != {(0, 1)}:
        return False
    extents = zip(x.shape, x.operands[0].shape, strict=True)
    return all(whole - own < min(own, _WIDEST_ALIGNMENT) for own, whole in extents)


def untrimmed_rows(terms: Node) -> Node:
    """The terms of a column sum, with any few columns that a slice has cut off each row."""
    x = behind_reshapes(terms)
    if not trims_little(x) or x.shape != (*x.operands[0].shape[:-1], terms.shape[-1]):
        return terms
    (whole,) = x.operands
    return build.reshape(whole, (*terms.shape[:-1], whole.shape[-1]))
