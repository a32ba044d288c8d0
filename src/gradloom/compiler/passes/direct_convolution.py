"""Chooses direct convolution for depthwise convolutions, other small groups, and their gradients.

See schedules/direct_convolution.py. Those kernels load vectors of output channels, so they get a
copy of the weights as [tap rows, tap columns, input channels of a group, output channels].
"""

from collections.abc import Sequence

from gradloom.compiler.queries import direct_shape
from gradloom.compiler.rewriting import Target, rewrite
from gradloom.dtypes import DType
from gradloom.graph import build
from gradloom.graph.node import Node
from gradloom.graph.ops import CONVOLUTIONS, Op
from gradloom.kernel.capabilities import Capabilities
from gradloom.schedules import family_for

_LARGEST_GROUP = 8  # channels in or out; larger groups fill a product's tiles well enough
# The kernels unroll a row of the window, and a strided gradient's the whole window and stride.
_WIDEST_WINDOW = 32
_MOST_STRIDED_TAPS = 256
_LONGEST_STRIDE = 8


def _stored(filters: Node) -> Node:
    return build.copy_of(build.cast(filters, DType.FLOAT32))


def _directly(node: Node, capabilities: Capabilities) -> Node:
    if node.op not in CONVOLUTIONS or len(node.attribute.size) != 2:
        return node
    (first, second), window = node.operands, node.attribute
    images, weights = {
        Op.CONVOLUTION: (first, second),
        Op.CONVOLUTION_INPUT_GRADIENT: (node, second),
        Op.CONVOLUTION_WEIGHT_GRADIENT: (second, node),
    }[node.op]
    groups = build.group_count(images.shape, weights.shape)
    channels, rows, columns, inputs = weights.shape
    outputs, stride = channels // groups, max(window.stride)
    is_long = stride > _LONGEST_STRIDE or (stride > 1 and rows * columns > _MOST_STRIDED_TAPS)
    if groups == 1 or max(inputs, outputs) > _LARGEST_GROUP or columns > _WIDEST_WINDOW or is_long:
        return node

    if node is weights:
        shape = (1, rows, columns, inputs, channels)
        whole = Node(Op.DIRECT_WEIGHT_GRADIENT, node.operands, shape, DType.FLOAT32, window)
        count = family_for(capabilities).direct.gradient_parts(capabilities, direct_shape(whole))
        parts = Node(whole.op, whole.operands, (count, *shape[1:]), whole.dtype, window)
        total = build.reduce(Op.SUM, parts, [0]) if count > 1 else build.reshape(parts, shape[1:])
        return build.kept_as(build.transpose(total, (3, 0, 1, 2)), node.dtype)
    if node is images:
        by_group = build.reshape(weights, (groups, outputs, rows, columns, inputs))
        filters = build.transpose(by_group, (2, 3, 1, 0, 4))
        filters = build.reshape(filters, (rows, columns, outputs, groups * inputs))
        op = Op.DIRECT_INPUT_GRADIENT
    else:
        op, filters = Op.DIRECT_CONVOLUTION, build.transpose(weights, (1, 2, 3, 0))
    return Node(op, (first, _stored(filters)), node.shape, node.dtype, window)


def use_direct_convolution(results: Sequence[Node], target: Target) -> list[Node]:
    return rewrite(results, lambda node: _directly(node, target.capabilities))
