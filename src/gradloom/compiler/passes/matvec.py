"""Matvec: the product of one row with a matrix, which is what generating a token consists of.

Each weight is used once, so tiles gain nothing, and a kernel can only stream the matrix. What is
left to save is launches: a matvec takes in the norm before it, and the maps after it.
"""

import functools
from collections import defaultdict
from collections.abc import Sequence

from gradloom.compiler.enclosure import enclosed, tensors_behind
from gradloom.compiler.queries import is_row_reduction
from gradloom.compiler.rewriting import Rule, Target, rewrite_chosen
from gradloom.dtypes import FLOATS, DType
from gradloom.graph import build
from gradloom.graph.node import Node, behind_reshapes, topological_order
from gradloom.graph.ops import MAPS, VIEWS, Op
from gradloom.schedules.problems import MATVEC_ALIGNMENT

_SHORTEST_K = 64
# A matvec shares out its rows alone. With few of them, a long sum is better split.
_MOST_K_FOR_EACH_ROW = 1024
_MOST_PROLOGUE_TENSORS = 4
_LONGEST_PROLOGUE = 64


def use_matvecs(results: Sequence[Node], target: Target) -> list[Node]:
    order = topological_order(results)
    products = [node for node in order if _is_one_row_by_a_transpose(node)]
    # A loop's row programs take in a whole recurrent cell, which a matvec could not.
    streamed = {x for x in products if not target.is_loop_body and _stored_matrix(x)}
    users: dict[Node, set[Node | None]] = defaultdict(set)
    for node in order if streamed else ():
        for operand in node.operands:
            users[operand].add(node)
    for node in results:
        users[node].add(None)

    rules: dict[Node, Rule] = dict.fromkeys(products, _as_row_sums)
    for node in streamed:
        prologue = _prologue(node.operands[0], users, streamed)
        rules[node] = functools.partial(_as_matvec, old_vector=node.operands[0], prologue=prologue)
    return rewrite_chosen(results, rules)


def _is_one_row_by_a_transpose(node: Node) -> bool:
    if node.op is not Op.MATMUL:
        return False
    vector, transposed = node.operands
    rows, k = vector.shape[-2:]
    return rows == 1 and k >= _SHORTEST_K and build.is_matrix_transpose(transposed)


def _stored_matrix(product: Node) -> tuple[Node, ...] | None:
    """The elements of the product's matrix and any scales, if they are the plan's own inputs."""
    vector, transposed = product.operands
    k, rows = transposed.shape[-2:]
    if vector.size > k or k % MATVEC_ALIGNMENT or k > _MOST_K_FOR_EACH_ROW * rows:
        return None
    matrix = behind_reshapes(transposed.operands[0])
    if matrix.op is Op.DEQUANTISE and matrix.shape == (rows, k):
        if k // matrix.operands[1].shape[1] % MATVEC_ALIGNMENT:
            return None
        parts = matrix.operands
    else:
        if matrix.op is Op.CAST and matrix.dtype is DType.FLOAT32:
            (matrix,) = matrix.operands
        if matrix.dtype not in FLOATS:
            return None
        parts = (build.reshape(matrix, (rows, k)),)
    return parts if all(behind_reshapes(x).op is Op.INPUT for x in parts) else None


def _prologue(vector: Node, users: dict[Node, set[Node | None]], products: set[Node]) -> set[Node]:
    """The row program that makes `vector` for these products alone, such as a norm, or nothing.

    Maps without a reduction are left outside, where the kernel before takes them in.
    """
    inside: set[Node] = set()
    waiting = [vector]
    while waiting and len(inside) <= _LONGEST_PROLOGUE:
        node = waiting.pop()
        is_reduction = is_row_reduction(node) and node.operands[0].shape == (1, vector.size, 1)
        is_simple = node.op in MAPS - {Op.CHECK_INDEX} or node.op in VIEWS or is_reduction
        others = users[node] - inside
        is_own = products.issuperset(others) if node is vector else not others
        if is_simple and is_own and node not in inside and node.size <= vector.size:
            inside.add(node)
            waiting += node.operands
    is_small = tensors_behind(enclosed([vector], inside)[1]) <= _MOST_PROLOGUE_TENSORS
    return inside if is_small and any(map(is_row_reduction, inside)) else set()


def _as_matvec(node: Node, old_vector: Node, prologue: set[Node]) -> Node:
    vector, matrix = node.operands[0], _stored_matrix(node)
    assert matrix is not None
    # The prologue's nodes have been copied if any node before them was rewritten.
    inside, waiting = set(), [(old_vector, vector)]
    while waiting:
        old, new = waiting.pop()
        if old in prologue and new not in inside:
            inside.add(new)
            waiting += zip(old.operands, new.operands, strict=True)
    graph, operands = enclosed([vector if inside else _stored(vector)], inside)
    result = Node(Op.MATVEC, (*matrix, *operands), (node.size,), node.dtype, graph)
    return build.reshape(result, node.shape)


def _stored(vector: Node) -> Node:
    """Every row would otherwise compute the vector again."""
    source = behind_reshapes(vector)
    return (
        build.reshape(build.copy_of(source), vector.shape) if source.op in MAPS | VIEWS else vector
    )


def _as_row_sums(node: Node) -> Node:
    """x Wᵀ as a sum along each row of W, which may be any view, and may have a batch."""
    vector, transposed = node.operands
    (matrix,) = transposed.operands
    products = build.apply(Op.MULTIPLY, matrix, build.broadcast(_stored(vector), matrix.shape))
    terms = build.reshape(products, (node.size, products.size // node.size))
    return build.kept_as(build.reshape(build.reduce(Op.SUM, terms, [1]), node.shape), node.dtype)
