"""What a kernel must compute and move at the least. A profile divides these by its time."""

import math
from collections import Counter

from gradloom.compiler.lower import Recipe
from gradloom.compiler.split import matmul_shape
from gradloom.graph.node import Node
from gradloom.graph.ops import MAPS, VIEWS, Op
from gradloom.kernel.capabilities import Capabilities
from gradloom.kernel.plan import Cost

# An element of these needs at most one element of each operand.
_ONE_FOR_ONE = MAPS | VIEWS | {Op.CONCATENATE, Op.GATHER}


def cost_of(recipe: Recipe, capabilities: Capabilities) -> Cost:
    nodes = recipe.graph.nodes()
    roots = [nodes[step] for step in recipe.graph.outputs]
    needed = _elements_needed(nodes, roots)
    moved = [node for node in nodes if node.op is Op.INPUT]
    moved += [root for root, store in zip(roots, recipe.stores, strict=True) if store is not None]
    return Cost(
        flops=sum(2 * math.prod(matmul_shape(node)) for node in nodes if node.op is Op.MATMUL),
        bytes=sum(needed[node] * capabilities.item_size(node.dtype) for node in moved),
    )


def _elements_needed(nodes: list[Node], roots: list[Node]) -> Counter[Node]:
    """So that a batch gathered from a data set counts as the batch, not as the data set."""
    needed = Counter({root: root.size for root in roots})
    for node in reversed(nodes):
        for operand in node.operands:
            more = needed[node] if node.op in _ONE_FOR_ONE else operand.size
            needed[operand] = min(needed[operand] + more, operand.size)
    return needed
