"""Two rewrites of attention to a KV cache, which both shorten the time to the next token.

A token's attention takes its own key and value straight from the product that made them, so that it
need not wait for the kernels that rotate them and write them to the cache.

Flash decoding splits attention to a long cache along the cache, since a few queries cannot fill a
GPU. Each part gives its own attention and its logsumexp, and a softmax of those weights the parts.
"""

from collections.abc import Sequence

from gradloom.compiler.enclosure import enclosed, tensors_behind
from gradloom.compiler.rewriting import Target, rewrite
from gradloom.graph import build
from gradloom.graph.attributes import LOGSUMEXP_PLACES
from gradloom.graph.node import Node, behind_reshapes, topological_order
from gradloom.graph.ops import MAPS, VIEWS, Op
from gradloom.kernel.capabilities import Capabilities
from gradloom.schedules import family_for

_ENCLOSABLE = MAPS - {Op.CHECK_INDEX} | VIEWS | {Op.CONCATENATE}
_LONGEST_ENCLOSURE = 128


def shorten_cached_attention(results: Sequence[Node], target: Target) -> list[Node]:
    def rule(node: Node) -> Node:
        if node.op is not Op.CACHED_ATTENTION:
            return node
        return _in_parts(_before_the_write(node, target.capabilities), target.capabilities)

    return rewrite(results, rule)


def _before_the_write(node: Node, capabilities: Capabilities) -> Node:
    """The same attention to the cache as it was, with the new row enclosed beside the query."""
    query, keys, values, start = node.operands
    writes = [behind_reshapes(table) for table in (keys, values)]
    is_one_row = all(
        x.op is Op.WRITE_ROWS and x.operands[1].shape[1] == 1 and x.operands[2] is start
        for x in writes
    )
    if not (is_one_row and capabilities.has_workgroups and query.shape[2] == 1):
        return node
    new = [query, *(x.operands[1] for x in writes)]
    # What no product or reduction leads to, such as a table of sines, serves every layer.
    inside: set[Node] = set()
    order = topological_order(new, lambda x: x.op not in _ENCLOSABLE)
    for x in order:
        made = (y in inside or (y.op not in _ENCLOSABLE and y.operands) for y in x.operands)
        if x.op in _ENCLOSABLE and any(made):
            inside.add(x)
    graph, operands = enclosed(new, inside)
    old = [build.reshape(x.operands[0], keys.shape) for x in writes]
    # One binding is for the result, and one is spare.
    is_wide = tensors_behind([*old, start, *operands]) + 2 > capabilities.bindings
    if is_wide or len(inside) > _LONGEST_ENCLOSURE:
        return node
    attending = node.attribute._replace(enclosed=graph)
    return Node(node.op, (*old, start, *operands), node.shape, node.dtype, attending)


def _in_parts(node: Node, capabilities: Capabilities) -> Node:
    # The second operand is a table of the cache, with an enclosure or without.
    size, rows = node.shape[-1], node.attribute.window or node.operands[1].shape[2]
    queries = node.size // size
    parts = family_for(capabilities).cache_parts(capabilities, queries, rows)
    if parts == 1:
        return node
    shape = (queries, parts, size + LOGSUMEXP_PLACES)
    both = Node(node.op, node.operands, shape, node.dtype, node.attribute._replace(parts=parts))
    results = build.strided_slice(both, [range(queries), range(parts), range(size)])
    logs = build.strided_slice(both, [range(queries), range(parts), range(size, size + 1)])
    # The parts are few, so their softmax is written out, and all of it fuses into one map.
    pieces = [
        [
            build.strided_slice(x, [range(queries), range(n, n + 1), range(size)])
            for n in range(parts)
        ]
        for x in (results, build.broadcast(logs, results.shape))
    ]
    largest = _combined(Op.MAXIMUM, pieces[1])
    weights = [build.apply(Op.EXP, build.apply(Op.SUBTRACT, x, largest)) for x in pieces[1]]
    terms = [build.apply(Op.MULTIPLY, *pair) for pair in zip(pieces[0], weights, strict=True)]
    mean = build.apply(Op.DIVIDE, _combined(Op.ADD, terms), _combined(Op.ADD, weights))
    return build.reshape(mean, node.shape)


def _combined(op: Op, terms: Sequence[Node]) -> Node:
    half = len(terms) // 2
    return (
        build.apply(op, _combined(op, terms[:half]), _combined(op, terms[half:]))
        if half
        else terms[0]
    )
