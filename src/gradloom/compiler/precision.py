"""bf16 plans: what is multiplied on tensor cores, and what is stored as bfloat16.

Kernels always compute and sum in float32. The operands of products are rounded to bfloat16, and so
are temporaries made element by element from products alone. Whatever mixes with a float32 tensor of
its own size stays float32, as a residual stream does, and so do reductions, results and state.
"""

import math
from collections.abc import Sequence

from gradloom.compiler.attention import attention_shape
from gradloom.compiler.factors import is_in_pieces
from gradloom.compiler.inline import behind_views, factor_positions
from gradloom.compiler.simplify import merge_twins, rewrite
from gradloom.compiler.split import matmul_shape
from gradloom.compiler.widening import widen_rows
from gradloom.dtypes import INT32_MAX, DType
from gradloom.graph import build
from gradloom.graph.attributes import TensorCores
from gradloom.graph.node import Node, behind_reshapes, topological_order
from gradloom.graph.ops import ATTENTIONS, MAPS, VIEWS, Op
from gradloom.kernel.capabilities import Capabilities
from gradloom.schedules import attention_for, tensor_core
from gradloom.schedules.tensor_core import PIECE

_MOVES = VIEWS | {Op.CONCATENATE}
_LARGEST_BFLOAT16 = (2 - 2**-7) * 2**127


def _over_narrowed(x: Node) -> Node:
    """The same views, of a bfloat16 copy of what is behind them."""
    if x.op in VIEWS:
        return x.with_operands([_over_narrowed(x.operands[0])])
    return x if x.op is Op.NARROW else build.apply(Op.NARROW, x)


def _aligned_copy(x: Node) -> Node:
    """`x` as a view of a bfloat16 copy whose rows are filled up with zeros to whole pieces."""
    widths = [(0, 0)] * (len(x.shape) - 1) + [(0, -x.shape[-1] % PIECE)]
    copy = build.apply(Op.NARROW, build.pad(x, widths))
    return build.strided_slice(copy, [range(extent) for extent in x.shape])


def _as_factor(x: Node, axes: Sequence[int]) -> Node:
    """`x` as tensor cores load it: in aligned pieces of bfloat16 along one of `axes`."""
    # The last piece of a row must be whole, or it would bring along what follows in memory.
    pieced = [axis for axis in axes if is_in_pieces(x, axis)]
    if pieced and all(x.shape[axis] % PIECE == 0 for axis in pieced):
        return _over_narrowed(x)
    if -2 in axes and build.is_matrix_transpose(x):
        # The same copy then serves a product and its gradients.
        return build.transpose_matrices(_aligned_copy(x.operands[0]))
    return _aligned_copy(x)


def use_tensor_cores(results: Sequence[Node], capabilities: Capabilities) -> list[Node]:
    def rule(node: Node) -> Node:
        if node.op is Op.MATMUL and tensor_core.is_worthwhile(matmul_shape(node)):
            factors = tuple(_as_factor(x, (-1, -2)) for x in node.operands)
            # A copy of a convolution's windows may be larger than any tensor can be.
            if all(behind_views(x).size <= INT32_MAX for x in factors):
                return Node(node.op, factors, node.shape, node.dtype, TensorCores())
        if node.op in ATTENTIONS:
            family = attention_for(capabilities, attention_shape(node))
            if family is tensor_core.ATTENTION:
                operands, positions = enumerate(node.operands), factor_positions(node)
                return node.with_operands(
                    _as_factor(x, (-1,)) if at in positions else x for at, x in operands
                )
        return node

    return _read_copies(merge_twins(widen_rows(merge_twins(rewrite(results, rule)))))


def _read_copies(results: Sequence[Node]) -> list[Node]:
    """Where a bfloat16 copy is as good as its original, all read it, and only it is stored."""
    order = topological_order(results)
    narrow = narrow_nodes(results)
    copied = {node.operands[0] for node in order if node.op is Op.NARROW} & narrow
    among_results = set(map(behind_views, results))
    replacements: dict[Node, Node] = {}
    originals: dict[Node, Node] = {}
    for node in order:
        if node.op is Op.NARROW and node.operands[0] in copied:
            replacements[node] = originals[node] = replacements[node.operands[0]]
            continue
        own = node.with_operands(replacements[x] for x in node.operands) if node.operands else node
        # A result is stored as float32, so it must share no view with a factor.
        is_view = node.op in VIEWS
        originals[node] = node.with_operands([originals[node.operands[0]]]) if is_view else own
        # An attention stores bfloat16 itself. A product's copy is its epilogue, or is made by the
        # sum of its parts if it is split later.
        needs_copy = node in copied and (node.op not in ATTENTIONS or node in among_results)
        replacements[node] = build.apply(Op.NARROW, own) if needs_copy else own
    return [originals[node] for node in results]


def _may_be_mask(x: Node, user: Node) -> bool:
    """Masks often hold float32's lowest number. As -inf, a row of it would make a softmax NaN."""
    if x.op is Op.CONSTANT:
        return _LARGEST_BFLOAT16 < abs(build.decode(x.attribute, x.dtype)) < math.inf
    if x.dtype is not DType.FLOAT32 or (x := behind_reshapes(x)).op is not Op.BROADCAST:
        return False
    (source,) = x.operands
    is_matrix = 1 < source.shape[-1] < source.size  # neither a bias, nor one number for each row
    return (user.op is Op.ADD and is_matrix) or (user.op is Op.WHERE and source.size == 1)


def narrow_nodes(results: Sequence[Node]) -> set[Node]:
    """The nodes that are stored as bfloat16 if they are temporaries."""
    narrow: set[Node] = set()
    # Nodes with no say: constants, integers, and what is stretched from something smaller.
    neutral: set[Node] = set()
    for node in topological_order(results):
        deciding = [x for x in node.operands if x not in neutral or _may_be_mask(x, node)]
        if node.dtype is not DType.FLOAT32 or node.op in (Op.CONSTANT, Op.BROADCAST, Op.RANDOM):
            neutral.add(node)
        elif node.op in ATTENTIONS:
            is_fed_narrow = behind_views(node.operands[0]) in narrow
            if is_fed_narrow and node.op is not Op.ATTENTION_LOG_TOTALS:
                narrow.add(node)
        elif node.op is Op.NARROW or (node.op is Op.MATMUL and node.attribute == TensorCores()):
            narrow.add(node)
        elif node.op in MAPS or node.op in _MOVES:
            if not deciding:
                neutral.add(node)
            elif narrow.issuperset(deciding):
                narrow.add(node)
    return narrow
