"""Gives each attention to FlashAttention kernels, or decomposes it into products and a softmax.

FlashAttention never stores the scores. Its forward kernel keeps each query's logsumexp, from which
the backward kernels compute the softmax again. A flash node has these operands:

    query, key, value, bias, keep    as the attention has them
    largest                          the largest bias that each query sees: see `problems.Bias`
    reach                            what a mask leaves visible: see schedules/attention_steps.py

and one that computes a gradient has three more:

    gradient                         of the attention's result
    logsumexp                        [batch, heads, queries]
    delta                            rowsum(gradient * result), which equals rowsum(dP * P)

Some kernels for the queries' gradient make delta themselves, which saves a pass over memory. Their
last operand is the result, and FLASH_DELTA is what they store for the other gradients.

Flash kernels store [batch, positions, heads, size], which is the order that layers need.
"""

from collections.abc import Sequence

from gradloom.compiler.passes.attention_reach import has_reach, reach_of
from gradloom.compiler.queries import attention_shape, bindings_needed, matrix_family_of
from gradloom.compiler.rewriting import Target, rewrite
from gradloom.dtypes import DType
from gradloom.graph import build
from gradloom.graph.attention import decomposed, is_filled_with, largest_bias
from gradloom.graph.node import Node, behind_views, capture, topological_order
from gradloom.graph.ops import ATTENTIONS, Op
from gradloom.kernel.capabilities import Capabilities
from gradloom.schedules import attention_for

_FLASH_OPS = {
    Op.ATTENTION: Op.FLASH_ATTENTION,
    Op.ATTENTION_QUERY_GRADIENT: Op.FLASH_QUERY_GRADIENT,
    Op.ATTENTION_KEY_GRADIENT: Op.FLASH_KEY_GRADIENT,
    Op.ATTENTION_VALUE_GRADIENT: Op.FLASH_VALUE_GRADIENT,
}
_SWAP_HEADS_AND_POSITIONS = (0, 2, 1, 3)


def _most_bindings(node: Node, capabilities: Capabilities) -> int:
    """The bindings of the kernel for the keys' and the values' gradients, which has the most."""
    query, key, value, bias, keep = node.operands[:5]
    rows = build.leaf(query.shape[:-1], DType.FLOAT32)
    tensors = [*{behind_views(x) for x in (query, key, value)}]
    tensors += [query, rows, rows, key, value]  # gradient, logsumexp, delta and the two results
    if not is_filled_with(bias, 0):
        tensors += [behind_views(bias), rows]
    # Dropout binds only the operands of its draw.
    behind = topological_order([keep], lambda x: x.op is Op.RANDOM)
    drawn = [len(x.operands) for x in behind if x.op is Op.RANDOM]
    return bindings_needed(tensors, capabilities) + max(drawn, default=not is_filled_with(keep, 1))


def _suits_flash_kernels(node: Node, target: Target) -> bool:
    query, key, value = node.operands[:3]
    capabilities = target.capabilities
    if target.is_loop_body or not (query.size and key.size) or value.shape != key.shape:
        return False
    if _most_bindings(node, capabilities) > capabilities.bindings:
        return False
    family = matrix_family_of(node, capabilities)
    return (family or attention_for(capabilities, attention_shape(node))) is not None


def _in_flash_kernels(node: Node, capabilities: Capabilities) -> Node:
    (query, _, _, bias, _), backward = node.operands[:5], node.operands[5:]
    if is_filled_with(bias, 0):
        largest = build.constant(0, (*bias.shape[:-1], 1), DType.FLOAT32)
    else:
        largest = largest_bias(bias, node.attribute)
    # The kernels of a CPU skip only what a causal mask hides.
    has_room = _most_bindings(node, capabilities) < capabilities.bindings
    if capabilities.has_workgroups and has_room and has_reach(bias):
        reach = reach_of(bias, largest)
    else:
        reach = build.constant(0, (1,), DType.INT32)
    operands = (*node.operands[:5], largest, reach)
    if backward:
        logsumexp = Node(
            Op.FLASH_LOGSUMEXP, operands, query.shape[:-1], DType.FLOAT32, node.attribute
        )
        gradient, result = backward
        operands += (gradient, logsumexp)
        family = matrix_family_of(node, capabilities)
        if family and family.attention.makes_delta and result.dtype is query.dtype:
            delta = Node(
                Op.FLASH_DELTA, (*operands, result), logsumexp.shape, DType.FLOAT32, node.attribute
            )
            operands += (result if node.op is Op.ATTENTION_QUERY_GRADIENT else delta,)
        else:
            # The two are multiplied in the order in which they are stored.
            stored = (build.transpose(x, _SWAP_HEADS_AND_POSITIONS) for x in backward)
            delta = build.reduce(Op.SUM, build.apply(Op.MULTIPLY, *stored), [3])
            operands += (build.transpose(delta, (0, 2, 1)),)
    shape = tuple(node.shape[axis] for axis in _SWAP_HEADS_AND_POSITIONS)
    result = Node(_FLASH_OPS[node.op], operands, shape, node.dtype, node.attribute)
    return build.transpose(result, _SWAP_HEADS_AND_POSITIONS)


def lower_attention(results: Sequence[Node], target: Target) -> list[Node]:
    def rule(node: Node) -> Node:
        if node.op not in ATTENTIONS:
            return node
        if _suits_flash_kernels(node, target):
            return _in_flash_kernels(node, target.capabilities)
        return decomposed(node)

    return rewrite(results, rule)


def decompose_attention(results: Sequence[Node]) -> list[Node]:
    """For a format that has no attention: every one as products and a softmax, in scans too."""

    def rule(node: Node) -> Node:
        if node.op is not Op.SCAN:
            return decomposed(node) if node.op in ATTENTIONS else node
        nodes = node.attribute.body.nodes()
        inputs = [x for x in nodes if x.op is Op.INPUT]
        outputs = decompose_attention([nodes[at] for at in node.attribute.body.outputs])
        # Naming the inputs first keeps all of them, and in their order.
        body, _ = capture([*inputs, *outputs])
        scan = node.attribute._replace(body=body._replace(outputs=body.outputs[len(inputs) :]))
        return Node(Op.SCAN, node.operands, node.shape, node.dtype, scan)

    return rewrite(results, rule)
