"""Works out, from a traced model, which weights have their elements in another order in PyTorch.

An operation on whole axes means the same in both libraries. They differ only where an image
becomes a vector, or a vector an image: [height, width, channels] here, and [channels, height,
width] there. So each node gets a layout that describes the end of its row-major order, which a
reshape leaves as it is. Where a layout cannot be known, a *doubt* is noted and a guess is made.
"""

import math
from typing import NamedTuple, TypeAlias

import numpy as np

from gradloom.dtypes import Array, Shape
from gradloom.graph.node import Node, behind_reshapes, topological_order
from gradloom.graph.ops import MAPS, ORDER_KEEPING_VIEWS, REDUCTIONS, Op
from gradloom.tensors.state import State

_WINDOWS = (Op.CONVOLUTION, Op.CONVOLUTION_INPUT_GRADIENT, Op.MAX_POOL, Op.SUM_POOL)
_REARRANGEMENTS = (Op.TRANSPOSE, Op.BROADCAST, Op.SLICE, Op.PAD, Op.GATHER)
_MOST_COLOURS = 4


class Order:
    """For each position along one of our axes, PyTorch's position. Axes that meet share one."""

    def __init__(self, length: int, positions: Array | None = None) -> None:
        self.length = length
        self._positions = positions  # None until something decides them
        self._joined: Order | None = None

    @classmethod
    def unchanged(cls, length: int) -> "Order":
        return cls(length, np.arange(length))

    @classmethod
    def of_image(cls, length: int, channels: int) -> "Order":
        return cls(length, np.arange(length).reshape(channels, -1).T.ravel())

    def _root(self) -> "Order":
        order = self
        while order._joined is not None:
            order = order._joined
        return order

    def positions(self) -> Array:
        """If nothing has decided them yet, they now stay as they are."""
        root = self._root()
        if root._positions is None:
            root._positions = np.arange(self.length)
        return root._positions

    def join(self, other: "Order") -> bool:
        """Make the two one order, unless they are known to differ."""
        mine, theirs = self._root(), other._root()
        if mine._positions is not None and theirs._positions is not None:
            return np.array_equal(mine._positions, theirs._positions)
        if mine is not theirs:
            undecided, kept = (mine, theirs) if mine._positions is None else (theirs, mine)
            undecided._joined = kept
        return True


class Vectors(NamedTuple):
    """The elements are a run of vectors, each in this order."""

    order: Order
    was_cut: bool = False  # they are pieces of longer vectors, which may have been meant as images


class Images(NamedTuple):
    """The elements are one image for each of the `examples`, and its channels vary fastest."""

    channels: int
    examples: int
    # Whether PyTorch surely has the channels first here. It moves them last for a Linear or a
    # LayerNorm, and may or may not move them back.
    is_certain: bool = True


# None is for values that are the same along the last axis, or random, and so fit any order.
Layout: TypeAlias = Vectors | Images | None


def _width(node: Node) -> int:
    return node.shape[-1] if node.shape else 1


def _looks_like_pictures(shape: Shape) -> bool:
    return len(shape) == 4 and shape[-1] <= _MOST_COLOURS and shape[-1] < shape[1]


def _state_behind(node: Node) -> State | None:
    """The parameter or buffer that `node` is, or shows reshaped or transposed."""
    while node.op in ORDER_KEEPING_VIEWS or node.op is Op.TRANSPOSE:
        node = node.operands[0]
    return node.attribute if isinstance(node.attribute, State) else None


def _as_weight(node: Node) -> tuple[State, int] | None:
    """The matrix that the right factor of a product is, and the axis of it that is summed."""
    axis = 0
    while len(node.shape) == 2:
        if isinstance(node.attribute, State):
            return node.attribute, axis
        # A transpose of one row or column is made as a reshape.
        turns_line = node.op is Op.RESHAPE and node.operands[0].shape == node.shape[::-1]
        if node.op is not Op.TRANSPOSE and not (turns_line and 1 in node.shape):
            break
        node, axis = node.operands[0], 1 - axis
    return None


def _keeps_last_axis(node: Node) -> bool:
    """Whether a rearrangement moves only whole runs along its operand's last axis."""
    if node.op is Op.TRANSPOSE:
        return bool(node.attribute[-1] == len(node.shape) - 1)
    if node.op is Op.SLICE and node.attribute[-1] != (0, 1):
        return False
    return _width(node) == _width(node.operands[0])


def _stretches_last_axis(node: Node) -> bool:
    return node.op is Op.BROADCAST and not _keeps_last_axis(node)


class Orders:
    """Follows a graph, and gathers what it shows of each parameter and buffer, by `id`.

    `guess_images` is the guess for what may or may not have its channels first in PyTorch.
    """

    def __init__(self, guess_images: bool) -> None:
        self.guess_images = guess_images
        self.doubts: list[str] = []
        self.place = ""  # for the doubts: where in the model the nodes being read are
        self.axes: dict[int, dict[int, Order]] = {}
        self.matrices: set[int] = set()  # those that are a factor of a product, or a table
        self.kernels: set[int] = set()
        self.transposed_kernels: dict[int, int] = {}  # with their numbers of groups
        self._layouts: dict[Node, Layout] = {}

    @property
    def saw_images(self) -> bool:
        return any(isinstance(layout, Images) for layout in self._layouts.values())

    def doubt(self, reason: str) -> None:
        self.doubts.append(f"{self.place}, {reason}")

    def note_input(self, node: Node) -> None:
        if len(node.shape) >= 4:
            examples = math.prod(node.shape[:-3])
            self._layouts[node] = Images(_width(node), examples, _looks_like_pictures(node.shape))

    def read_channel_wise(self, source: Node, result: Node) -> None:
        """Step over a layer that keeps the channels in place, and has them first in PyTorch."""
        self.read([source])
        images = Images(_width(source), source.shape[0])
        self._layouts[source] = images._replace(is_certain=self._fit(source, images))
        # A sequence may be turned for this one layer, and turned back. Images stay as they are.
        layout = images if len(source.shape) == 4 else self._layouts[source]
        # A later reshape starts from behind the layer's own last one.
        self._layouts[result] = self._layouts[behind_reshapes(result)] = layout

    def read_by_position(self, source: Node) -> None:
        """For a layer that takes neighbours along the last axis together."""
        self.read([source])
        self._settle(source, "a flattened image is cut into groups, which hold other elements")

    def note_output(self, node: Node) -> None:
        layout = self._layout(node)
        if len(node.shape) == 4 and isinstance(layout, Vectors) and self._is_cut(node, layout):
            images = Images(_width(node), node.shape[0], _looks_like_pictures(node.shape))
            self._fit(node, images)
        else:
            self._settle(node, "the output is a flattened image, whose elements would be reordered")

    def read(self, nodes: list[Node]) -> None:
        for node in topological_order(nodes, self._layouts.__contains__):
            if _state_behind(node) is None:  # those wait, as a product reads them in its own way
                self._layout(node)

    def _layout(self, node: Node) -> Layout:
        if node not in self._layouts:
            self._layouts[node] = self._find_layout(node)
        return self._layouts[node]

    def _find_layout(self, node: Node) -> Layout:
        if isinstance(node.attribute, State):
            return self._of_state(node.attribute)
        if node.op in (Op.CONSTANT, Op.RANDOM):
            return None
        if node.op in ORDER_KEEPING_VIEWS:
            return self._layout(node.operands[0])
        if node.op is Op.CONCATENATE and node.attribute == len(node.shape) - 1:
            return self._of_joined(node)
        if node.op in MAPS or node.op is Op.CONCATENATE:
            return self._of_meeting(node)
        if node.op in _WINDOWS:
            return self._of_window(node)
        if node.op is Op.MATMUL and (weight := _as_weight(node.operands[1])):
            return self._of_linear(node, *weight)
        if node.op not in _REARRANGEMENTS and node.op not in REDUCTIONS:
            return self._of_other(node)
        if node.op is Op.GATHER:
            self._settle(node.operands[1])
            if (table := _state_behind(node.operands[0])) is not None:
                self.matrices.add(id(table))
        layout = self._layout(node.operands[0])
        if isinstance(layout, Images):
            return self._of_moved_images(node, layout)
        return None if layout is None else self._of_moved_vectors(node, layout)

    # Orders.

    def _axis(self, state: State, axis: int) -> Order:
        return self.axes.setdefault(id(state), {}).setdefault(axis, Order(state.shape[axis]))

    def _join(self, one: Order, other: Order, reason: str = "") -> None:
        if not one.join(other):
            self.doubt(reason or "values are needed both in an image's order and in their own")

    def _fix(self, order: Order, reason: str = "") -> None:
        self._join(order, Order.unchanged(order.length), reason)

    def _flattened(self, images: Images, length: int) -> Order:
        if not images.is_certain and 1 < images.channels < length:
            self.doubt("PyTorch may have the channels first or last where it flattens or reshapes")
            if not self.guess_images:
                return Order.unchanged(length)
        return Order.of_image(length, images.channels)

    def _last_order(self, node: Node) -> Order:
        """The order of the node's last axis."""
        layout, width = self._layout(node), _width(node)
        if isinstance(layout, Vectors):
            if layout.order.length == width:
                return layout.order
            self._fix(layout.order)
        elif isinstance(layout, Images) and layout.channels not in (1, width):
            if width % layout.channels == 0 and node.size == layout.examples * width:
                return self._flattened(layout, width)
            self.doubt("a reshape joins the channels to only a part of an image, or splits them")
        return Order.unchanged(width)

    def _settle(self, node: Node, reason: str = "") -> None:
        """The node's last axis is used by position, so it must be in PyTorch's order."""
        self._fix(self._last_order(node), reason)

    def _is_cut(self, node: Node, vectors: Vectors) -> bool:
        return vectors.was_cut or _width(node) % max(vectors.order.length, 1) != 0

    def _fit(self, node: Node, images: Images) -> bool:
        """The node is used as such images. Returns whether it leaves them certain."""
        layout, channels = self._layout(node), images.channels
        if isinstance(layout, Images):
            if layout.channels != channels:
                self.doubt("a reshape gives an image other channels")
            return layout.is_certain
        if layout is None:
            return True
        length = layout.order.length
        is_whole_image = length % channels == 0 and node.size == images.examples * length
        if layout.was_cut or not (is_whole_image or channels % length == 0 or channels == 1):
            self.doubt("an image is made from vectors by more than one reshape")
        elif is_whole_image and length > channels:
            self._join(layout.order, self._flattened(images, length))
            return True
        self._fix(layout.order)
        # One value a channel says nothing about PyTorch's layout. A sequence of them does.
        source = behind_reshapes(node)
        if source.op is Op.BROADCAST and math.prod(source.operands[0].shape[1:-1]) == 1:
            return True
        return channels == 1 or source.size <= images.examples * channels

    # The layout of each kind of node.

    def _of_state(self, state: State) -> Layout:
        if state.size == 1:
            return None
        for axis in range(state.ndim - 1):
            self._fix(self._axis(state, axis))
        return Vectors(self._axis(state, state.ndim - 1))

    def _of_window(self, node: Node) -> Layout:
        source, *weights = node.operands
        self._fit(source, Images(_width(source), source.shape[0]))
        kernel = _state_behind(weights[0]) if weights else None
        if kernel is not None and kernel.ndim in (3, 4, 5):
            if node.op is Op.CONVOLUTION_INPUT_GRADIENT:
                self.transposed_kernels[id(kernel)] = _width(source) // kernel.shape[-1]
            elif behind_reshapes(weights[0]).attribute is kernel:
                self.kernels.add(id(kernel))
        return Images(_width(node), node.shape[0])

    def _of_linear(self, node: Node, weight: State, summed: int) -> Layout:
        self.matrices.add(id(weight))
        source, outputs = node.operands[0], self._axis(weight, 1 - summed)
        self._join(self._axis(weight, summed), self._last_order(source))
        layout = self._layout(source)
        if isinstance(layout, Images) and source.shape[0] > layout.examples:  # once for each pixel
            self._fix(outputs)
            return Images(_width(node), layout.examples, is_certain=False)
        return Vectors(outputs)

    def _images_among(self, node: Node) -> list[tuple[Node, Images]]:
        layouts = [(operand, self._layout(operand)) for operand in node.operands]
        return [(operand, layout) for operand, layout in layouts if isinstance(layout, Images)]

    def _of_meeting(self, node: Node) -> Layout:
        """A map, or a concatenation along another axis than the last."""
        if found := self._images_among(node):
            source, images = max(found, key=lambda pair: pair[1].channels)
            fits = [self._fit(operand, images) for operand in node.operands]
            if node.op is Op.CONCATENATE and node.attribute == 0:
                return Images(
                    images.channels, images.examples * node.size // source.size, all(fits)
                )
            # Pooled images may be stacked as vectors, or as the pixels of new images.
            is_stack = (
                node.op is Op.CONCATENATE and source.size <= images.examples * images.channels
            )
            return images._replace(is_certain=all(fits) and not is_stack)
        layouts = [(operand, self._layout(operand)) for operand in node.operands]
        runs = [(operand, layout) for operand, layout in layouts if isinstance(layout, Vectors)]
        if not runs:
            return None
        first = runs[0][1].order
        if all(vectors.order.length == first.length for _, vectors in runs) and (
            node.op in MAPS or _width(node) % first.length == 0
        ):
            for _, vectors in runs:
                self._join(first, vectors.order)
            return Vectors(first, any(vectors.was_cut for _, vectors in runs))
        for _, vectors in runs:
            self._fix(vectors.order)
        return Vectors(Order.unchanged(_width(node)), any(self._is_cut(*run) for run in runs))

    def _of_joined(self, node: Node) -> Layout:
        """A concatenation along the last axis."""
        found = self._images_among(node)
        if found and all(_width(operand) == images.channels for operand, images in found):
            examples = found[0][1].examples
            fits = [
                self._fit(operand, Images(_width(operand), examples)) for operand in node.operands
            ]
            return Images(_width(node), examples, all(fits))
        if found and len(node.shape) > 2 and all(images.channels == 1 for _, images in found):
            return self._of_other(node)
        positions, start, was_cut = [], 0, False
        for operand in node.operands:
            positions.append(start + self._last_order(operand).positions())
            start += _width(operand)
            layout = self._layout(operand)
            was_cut |= isinstance(layout, Vectors) and self._is_cut(operand, layout)
        return Vectors(Order(start, np.concatenate(positions)), was_cut)

    def _of_other(self, node: Node) -> Layout:
        for operand in node.operands:
            self._settle(operand)
        found = self._images_among(node)
        if found and node.op is not Op.SCAN:  # a recurrent layer has its features last everywhere
            return Images(_width(node), found[0][1].examples, is_certain=False)
        return Vectors(Order.unchanged(_width(node)))

    def _of_moved_vectors(self, node: Node, vectors: Vectors) -> Layout:
        source, length = node.operands[0], vectors.order.length
        is_reduction = node.op in REDUCTIONS
        if (is_reduction or _keeps_last_axis(node)) and _width(source) % length == 0:
            return vectors
        if is_reduction and _width(source) == 1 and source.shape[1] % length == 0:
            return None  # whole vectors are reduced, and so their order does not matter
        self._fix(vectors.order)
        if _stretches_last_axis(node):
            return None
        is_turned = node.op is Op.TRANSPOSE and not _keeps_last_axis(node)
        was_cut = self._is_cut(source, vectors) and not is_turned
        return Vectors(Order.unchanged(_width(node)), was_cut)

    def _of_moved_images(self, node: Node, images: Images) -> Layout:
        source, channels = node.operands[0], images.channels
        width, is_pooled = _width(source), source.size <= images.examples * channels
        if node.op is Op.BROADCAST and is_pooled and width in (1, channels):
            return None if _stretches_last_axis(node) else Vectors(Order.unchanged(channels))
        if node.op is Op.SLICE and source.shape[0] == images.examples:
            images = images._replace(examples=node.shape[0])
        if (node.op in REDUCTIONS or _keeps_last_axis(node)) and width % channels == 0:
            return images
        if node.op in REDUCTIONS:
            if width == 1 and source.shape[1] % channels == 0:
                if channels < source.shape[1] < source.size // images.examples:
                    self.doubt("a flattened image is reduced in parts, which hold other elements")
                return Images(1, images.examples, False) if source.shape[1] == channels else None
        elif node.op is not Op.TRANSPOSE:
            if width == channels:
                return images._replace(channels=_width(node))
            if channels == 1:
                return images
        elif width == channels or channels == 1:
            last = len(node.shape) - 1
            if width == channels and node.attribute == (0, last, *range(1, last)):
                return Images(1, images.examples)  # channels first, and so in PyTorch's order
            fastest = next(length for length in reversed(node.shape) if length > 1)
            return Images(fastest, images.examples, is_certain=False)
        if images.is_certain and not is_pooled:
            self.doubt("an image is reshaped and then rearranged")
        return Vectors(Order.unchanged(_width(node)), was_cut=True)
