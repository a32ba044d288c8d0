"""A kernel's least FLOPs and bytes of memory traffic. A profile divides these by its time."""

import math
from collections import Counter

from gradloom.compiler.lowering.lower import KernelSpec
from gradloom.compiler.queries import matmul_shape
from gradloom.graph.node import Node
from gradloom.graph.ops import DIRECT_CONVOLUTIONS, MAPS, VIEWS, Op
from gradloom.kernel.capabilities import Capabilities
from gradloom.kernel.plan import Cost

# An element of these needs at most one element of each operand.
_ONE_FOR_ONE = MAPS | VIEWS | {Op.CONCATENATE, Op.GATHER}
_ATTENTION_PRODUCTS = {
    Op.FLASH_ATTENTION: 2,
    Op.FLASH_LOGSUMEXP: 2,
    Op.FLASH_QUERY_GRADIENT: 3,
    Op.FLASH_DELTA: 0,
    Op.FLASH_KEY_GRADIENT: 4,
    Op.FLASH_VALUE_GRADIENT: 4,
}


def cost_of(spec: KernelSpec, capabilities: Capabilities) -> Cost:
    nodes = spec.graph.nodes()
    roots = [nodes[at] for at in spec.graph.outputs]
    needed = _elements_needed(nodes, roots)
    inputs = (node for node in nodes if node.op is Op.INPUT)
    stored = zip(spec.locations, roots, strict=True)
    moved = [
        *enumerate(inputs),
        *((location.tensor, root) for location, root in stored if location),
    ]
    return Cost(
        # The results of one attention kernel share their products.
        flops=max(map(_flops, roots)),
        bytes=sum(
            needed[node] * capabilities.item_size(spec.tensors[tensor].dtype)
            for tensor, node in moved
        ),
    )


def _flops(node: Node) -> int:
    if node.op is Op.MATVEC:
        return 2 * node.size * math.prod(node.attribute.flat_nodes[-1].shape)
    if node.op in _ATTENTION_PRODUCTS:
        query, key = node.operands[:2]
        one = (1 if node.attribute.is_causal else 2) * query.size * key.shape[-2]
        return _ATTENTION_PRODUCTS[node.op] * one
    if node.op in DIRECT_CONVOLUTIONS:
        # Each weight meets each position of the convolution's output, which a gradient has first.
        outputs = node if node.op is Op.DIRECT_CONVOLUTION else node.operands[0]
        filters = node if node.op is Op.DIRECT_WEIGHT_GRADIENT else node.operands[1]
        return 2 * math.prod(outputs.shape[:-1]) * math.prod(filters.shape[-4:])
    return 2 * math.prod(matmul_shape(node)) if node.op is Op.MATMUL else 0


def _elements_needed(nodes: list[Node], roots: list[Node]) -> Counter[Node]:
    """The elements that are read of each node. Gathering a batch does not read the data set."""
    needed = Counter({root: root.size for root in roots})
    for node in reversed(nodes):
        for operand in node.operands:
            more = needed[node] if node.op in _ONE_FOR_ONE else operand.size
            needed[operand] = min(needed[operand] + more, operand.size)
    return needed
