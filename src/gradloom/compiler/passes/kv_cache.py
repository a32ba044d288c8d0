"""Flash decoding: attention to a long KV cache is split along the cache.

A few queries cannot fill a GPU. Each part of the cache gives its own attention and its logsumexp,
and a softmax of those logsumexps weights the parts.
"""

from collections.abc import Sequence

from gradloom.compiler.rewriting import Target, rewrite
from gradloom.graph import build
from gradloom.graph.attributes import LOGSUMEXP_PLACES
from gradloom.graph.node import Node
from gradloom.graph.ops import Op
from gradloom.kernel.capabilities import Capabilities
from gradloom.schedules import family_for


def split_cached_attention(results: Sequence[Node], target: Target) -> list[Node]:
    return rewrite(results, lambda node: _in_parts(node, target.capabilities))


def _in_parts(node: Node, capabilities: Capabilities) -> Node:
    if node.op is not Op.CACHED_ATTENTION:
        return node
    size, rows = node.shape[-1], node.attribute.window or node.operands[1].shape[2]
    queries = node.size // size
    parts = family_for(capabilities).cache_parts(capabilities, queries, rows)
    if parts == 1:
        return node
    shape = (queries, parts, size + LOGSUMEXP_PLACES)
    both = Node(node.op, node.operands, shape, node.dtype, node.attribute._replace(parts=parts))
    results = build.strided_slice(both, [range(queries), range(parts), range(size)])
    logs = build.strided_slice(both, [range(queries), range(parts), range(size, size + 1)])

    def over_parts(op: Op, x: Node) -> Node:
        return build.reshape(build.reduce(op, x, [1]), (queries, 1, x.shape[-1]))

    def apply(op: Op, x: Node, smaller: Node) -> Node:
        return build.apply(op, x, build.broadcast(smaller, x.shape))

    weights = build.apply(Op.EXP, apply(Op.SUBTRACT, logs, over_parts(Op.MAX, logs)))
    weighted = over_parts(Op.SUM, apply(Op.MULTIPLY, results, weights))
    return build.reshape(apply(Op.DIVIDE, weighted, over_parts(Op.SUM, weights)), node.shape)
