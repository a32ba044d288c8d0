"""The verifier: what must hold of a graph between passes. Tests run it after every pass.

Each check raises an AssertionError that names the node. GRADLOOM_VERIFY=1 switches it on.
"""

import enum
from collections.abc import Callable, Iterable, Sequence

from gradloom.compiler.queries import is_on_matrix_units, matrix_family_of, matrix_positions
from gradloom.compiler.rewriting import Target, expression_of
from gradloom.compiler.views import is_in_chunks
from gradloom.dtypes import FLOATS, OPERAND_TYPES, DType
from gradloom.graph.node import Node, topological_order
from gradloom.graph.ops import (
    ATTENTIONS,
    CONVOLUTIONS,
    FLASH_ATTENTIONS,
    MAPS,
    ORDER_KEEPING_VIEWS,
    POOLINGS,
    PREDICATES,
    REDUCTIONS,
    VIEWS,
    Op,
)


class Form(enum.Enum):
    """A property of a whole graph, which one pass ensures and a later one needs."""

    NO_EMPTY_TENSORS = enum.auto()
    NO_COMMON_SUBEXPRESSIONS = enum.auto()
    OPERANDS_CAST = enum.auto()  # operands have the precision's type, if matrix units take that
    ATTENTION_LOWERED = enum.auto()
    WINDOWS_EXPANDED = enum.auto()
    OPERANDS_ALIGNED = enum.auto()  # what runs on matrix units can be copied in chunks
    LOOPS_COUNTED = enum.auto()


def _has_no_empty_operand(node: Node, target: Target) -> bool:
    return node.op is Op.SCAN or node.op in ATTENTIONS or all(x.size for x in node.operands)


def _has_cast_operands(node: Node, target: Target) -> bool:
    wanted = OPERAND_TYPES[target.precision]
    operands = (node.operands[at] for at in matrix_positions(node))
    has_units = any(shape.operands is wanted for shape in target.capabilities.matrices)
    return not has_units or all(x.dtype is wanted for x in operands)


def _has_aligned_operands(node: Node, target: Target) -> bool:
    if node.op not in FLASH_ATTENTIONS and not is_on_matrix_units(node):
        return True
    if (family := matrix_family_of(node, target.capabilities)) is None:
        return node.op is not Op.MATMUL
    axes = (-1, -2) if node.op is Op.MATMUL else (-1,)
    operands = (node.operands[at] for at in matrix_positions(node))
    return all(any(is_in_chunks(x, axis, family.alignment) for axis in axes) for x in operands)


def _has_counter(node: Node, target: Target) -> bool:
    if node.op is not Op.SCAN:
        return True
    inputs = sum(flat_node.op is Op.INPUT for flat_node in node.attribute.body.flat_nodes)
    return len(node.operands) == inputs + 1


_TESTS: dict[Form, Callable[[Node, Target], bool]] = {
    Form.NO_EMPTY_TENSORS: _has_no_empty_operand,
    Form.OPERANDS_CAST: _has_cast_operands,
    Form.ATTENTION_LOWERED: lambda node, _: node.op not in ATTENTIONS,
    Form.WINDOWS_EXPANDED: lambda node, _: node.op not in CONVOLUTIONS | POOLINGS,
    Form.OPERANDS_ALIGNED: _has_aligned_operands,
    Form.LOOPS_COUNTED: _has_counter,
}


def _is_alike(first: DType, second: DType) -> bool:
    return first is second or {first, second} <= FLOATS


def _is_well_formed(node: Node) -> bool:
    """Whether the node's shape and type follow from its operands'."""
    op, operands = node.op, node.operands
    if op in MAPS:
        typed = operands[1:] if op is Op.WHERE else operands
        result = operands[0].dtype if op in PREDICATES or op is Op.CAST else node.dtype
        return all(x.shape == node.shape for x in operands) and all(
            _is_alike(x.dtype, result) for x in typed
        )
    if op in VIEWS or op is Op.CONCATENATE:
        keeps_size = op in ORDER_KEEPING_VIEWS or op in (Op.TRANSPOSE, Op.CONCATENATE)
        has_size = not keeps_size or node.size == sum(x.size for x in operands)
        return has_size and all(x.dtype is node.dtype for x in operands)
    if op in REDUCTIONS:
        (terms,) = operands
        return node.shape == terms.shape[::2] and _is_alike(terms.dtype, node.dtype)
    if op is Op.MATMUL:
        a, b = (x.shape for x in operands)
        has_shape = node.shape[-len(a) :] == (*a[:-1], b[-1])
        return has_shape and a[:-2] == b[:-2] and a[-1] == b[-2]
    return op is not Op.CONSTANT or len(node.attribute) == node.dtype.size


def verify(results: Sequence[Node], forms: Iterable[Form], target: Target, where: str) -> None:
    """Check every node's shape and type, and that the graph has each of `forms`."""
    order = topological_order(results)
    for node in order:
        assert _is_well_formed(node), f"{where}: {node} does not follow from {node.operands}."
    for form in forms:
        if form is Form.NO_COMMON_SUBEXPRESSIONS:
            first = {expression_of(node): node for node in reversed(order)}
            wrong = [node for node in order if first[expression_of(node)] is not node]
        else:
            wrong = [node for node in order if not _TESTS[form](node, target)]
        assert not wrong, f"{where}: {wrong[0]} breaks {form.name}."


def verify_results(old: Sequence[Node], new: Sequence[Node], where: str) -> None:
    for before, after in zip(old, new, strict=True):
        is_same = (before.shape, before.dtype) == (after.shape, after.dtype)
        assert is_same, f"{where}: the result {before} has become {after}."
