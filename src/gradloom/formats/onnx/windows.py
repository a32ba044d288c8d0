"""Convolution and pooling in ONNX, whose channels come first. Runtimes cancel the transposes."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradloom.formats.onnx.sizes import Size, SizeDependenceError, weighted_sum
from gradloom.formats.onnx.writer import Value, Writer
from gradloom.graph.attributes import Window
from gradloom.graph.node import FlatNode
from gradloom.graph.ops import Op


def convolution(writer: Writer, node: FlatNode, images: Value, weights: Value) -> str:
    return _channels_first(
        writer, "Conv", [images, weights], node.attribute, group=_groups(images.shape, weights)
    )


def transposed_convolution(writer: Writer, node: FlatNode, images: Value, weights: Value) -> str:
    window = _fixed_window(node.attribute)
    # The last pixels of the result, which no window reaches.
    beyond = [
        weighted_sum((1, result), (1, sum(padding) - span + stride), (-stride, extent))
        for result, extent, padding, span, stride in zip(
            node.shape[1:-1],
            images.shape[1:-1],
            window.padding,
            window.span,
            window.stride,
            strict=True,
        )
    ]
    return _channels_first(
        writer,
        "ConvTranspose",
        [images, weights],
        window,
        group=_groups(node.shape, weights),
        output_padding=_fixed(beyond),
    )


def pool(writer: Writer, node: FlatNode, images: Value) -> str:
    window = _fixed_window(node.attribute)
    is_max = node.op is Op.MAX_POOL
    # onnxruntime takes no padding that is as large as the window.
    if any(max(pair) >= size for pair, size in zip(window.padding, window.size, strict=True)):
        before, after = zip((0, 0), *window.padding, (0, 0), strict=True)
        fill = writer.constant(-math.inf if is_max else 0, np.float32)
        padded = writer.add("Pad", writer.whole(images), writer.sizes(before + after), fill)
        images = images._replace(name=padded, held=images.shape)
        window = window._replace(padding=((0, 0),) * len(window.size))
    if is_max:
        return _channels_first(writer, "MaxPool", [images], window)
    mean = _channels_first(writer, "AveragePool", [images], window, count_include_pad=1)
    return writer.add("Mul", mean, writer.constant(math.prod(window.size), np.float32))


def _channels_first(
    writer: Writer, operator: str, operands: Sequence[Value], window: Window, **attributes: Any
) -> str:
    window = _fixed_window(window)
    last = len(window.size) + 1
    moved = [
        writer.add("Transpose", writer.whole(x), perm=[0, last, *range(1, last)]) for x in operands
    ]
    before, after = zip(*window.padding, strict=True)
    result = writer.add(
        operator,
        *moved,
        kernel_shape=window.size,
        strides=window.stride,
        pads=before + after,
        dilations=window.dilation,
        **attributes,
    )
    return writer.add("Transpose", result, perm=[0, *range(2, last + 1), 1])


def _groups(images: Sequence[Size], weights: Value) -> int:
    channels, in_group = _fixed([images[-1], weights.shape[-1]])
    return channels // in_group


def _fixed_window(window: Window) -> Window:
    for numbers in window.size, window.stride, window.dilation, *window.padding:
        _fixed(numbers)
    return window


def _fixed(sizes: Sequence[Size]) -> list[int]:
    numbers = [size for size in sizes if isinstance(size, int)]
    if len(numbers) < len(sizes):
        raise SizeDependenceError("the window of a convolution or a pooling changes with the sizes")
    return numbers
