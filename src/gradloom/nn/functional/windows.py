"""What convolution and pooling share: their arguments as a Window, and the shapes that they take.

`rank` is the number of axes that a window slides along: 1 for sequences, 2 for images and 3 for
volumes.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from gradloom.dtypes import Shape
from gradloom.errors import ShapeError, UsageError
from gradloom.graph.attributes import Window
from gradloom.tensors.ops.axes import whole_numbers
from gradloom.tensors.tensor import Tensor

# One number for all the axes, or one for each.
Lengths: TypeAlias = int | Sequence[int]
# Also "valid", "same", or (before, after) for each axis.
Padding: TypeAlias = Lengths | str | Sequence[Sequence[int]]
Sides: TypeAlias = tuple[tuple[int, int], ...]


def as_lengths(name: str, given: Lengths, rank: int, lowest: int = 1) -> Shape:
    numbers = whole_numbers(name, given)
    if len(numbers) not in (1, rank) or min(numbers) < lowest:
        or_pair = {1: "", 2: ", or a pair of them"}.get(rank, f", or {rank} of them")
        raise UsageError(f"{name} is a whole number from {lowest} up{or_pair}, but got {given!r}.")
    return numbers * (rank // len(numbers))


def as_padding(given: Padding, rank: int) -> Padding:
    """`given`, checked, as a word or as tuples."""
    if isinstance(given, str):
        if given in ("valid", "same"):
            return given
    elif not isinstance(given, Sequence) or not any(isinstance(x, Sequence) for x in given):
        numbers = whole_numbers("padding", given)
        if len(numbers) in (1, rank):
            return as_lengths("padding", numbers, rank, 0)
    elif len(given) == rank:
        return tuple(as_lengths("padding", whole_numbers("padding", x), 2, 0) for x in given)
    raise UsageError(
        f"padding is a number, 'valid', 'same', or a number or a (before, after) pair for each "
        f"axis, as in {((1, 0),) * rank}, but got {given!r}."
    )


def padding_sides(given: Padding, rank: int, totals_for_same: Sequence[int]) -> Sides:
    """(before, after) for each axis. "same" puts the smaller half of its total before."""
    padding = as_padding(given, rank)
    if padding == "same":
        return tuple((total // 2, total - total // 2) for total in totals_for_same)
    assert not isinstance(padding, int)
    sides = ((0,) * rank) if isinstance(padding, str) else padding
    return tuple((x, x) if isinstance(x, int) else (x[0], x[1]) for x in sides)


def unpadded_window(size: Lengths, stride: Lengths, dilation: Lengths, rank: int) -> Window:
    return Window(
        as_lengths("kernel_size", size, rank),
        as_lengths("stride", stride, rank),
        ((0, 0),) * rank,
        as_lengths("dilation", dilation, rank),
    )


def padded(window: Window, padding: Padding, extent: Shape) -> Window:
    """`window` with its padding. "same" leaves ceil(extent / stride) places."""
    totals = [
        max(span - 1 - (length - 1) % stride, 0)
        for length, span, stride in zip(extent, window.span, window.stride, strict=True)
    ]
    return window._replace(padding=padding_sides(padding, len(extent), totals))


def describe_input(rank: int, channels: int | str = "channels") -> str:
    kinds = {1: "sequences", 2: "images", 3: "volumes"}
    axes = "length" if rank == 1 else ", ".join(("depth", "height", "width")[-rank:])
    return f"{kinds[rank]} [batch, {axes}, {channels}]"


ADD_AN_AXIS = "Add a channel axis with x[..., None], or a batch axis with x[None]."


def extent_of(name: str, x: Tensor, rank: int) -> Shape:
    """The lengths of the axes between the batch and the channels."""
    if x.ndim != rank + 2:
        remedy = ADD_AN_AXIS if x.ndim < rank + 2 else "Reshape it."
        raise ShapeError(
            f"{name} expects {describe_input(rank)}, but got shape {x.shape}. {remedy}"
        )
    return x.shape[1:-1]


def require_fit(name: str, x: Tensor, window: Window) -> None:
    if min(window.output_extent(x.shape[1:-1])) < 1:
        raise ShapeError(
            f"{name} has a window of {window.span}, which does not fit an input of shape "
            f"{x.shape} (channels come last). Use a larger input, a smaller window or padding."
        )


def as_images(operation: Callable[..., Tensor], *operands: Tensor, window: Window) -> Tensor:
    """operation(*operands, window), where a sequence is an image of one row."""
    if len(window.size) > 1:
        return operation(*operands, window)
    size, stride, padding, dilation = window
    flat = Window((1, *size), (1, *stride), ((0, 0), *padding), (1, *dilation))
    return operation(*(x.reshape(len(x), 1, *x.shape[1:]) for x in operands), flat).squeeze(1)
