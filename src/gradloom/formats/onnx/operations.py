"""Each node of a graph as ONNX nodes."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import onnx
from onnx import helper

from gradloom.dtypes import HALVES, DType
from gradloom.errors import UsageError
from gradloom.formats.onnx import windows
from gradloom.formats.onnx.maps import WRITTEN_MAPS, write_map
from gradloom.formats.onnx.sizes import Formula, Size, weighted_sum
from gradloom.formats.onnx.writer import Value, Writer, declaration
from gradloom.graph.build import decode
from gradloom.graph.node import FlatNode, Graph
from gradloom.graph.ops import Op
from gradloom.graph.scan import Scan

_REMEDIES = {
    Op.RANDOM: "ONNX cannot repeat gradloom's random numbers. Put dropout in eval mode, and pass "
    "noise as an input.",
}


def write_graph(writer: Writer, graph: Graph, inputs: Iterable[Value]) -> list[Value]:
    """Its outputs, given a value for each of its inputs."""
    # Runtimes drop pairs of casts between floats, which would change the model's answers.
    if half := next((node.dtype for node in graph.flat_nodes if node.dtype in HALVES), None):
        raise UsageError(
            f"The model cannot be exported to ONNX, because it has {half} tensors. Keep them in "
            "float32; for a language model, load it with gl.load(path, weights='f32')."
        )
    given = iter(inputs)
    rectified = {
        at: x for at in range(len(graph.flat_nodes)) if (x := _rectified(graph, at)) is not None
    }
    needed = set(graph.outputs)
    for at in reversed(range(len(graph.flat_nodes))):
        if at in needed:
            needed.update([rectified[at]] if at in rectified else graph.flat_nodes[at].operands)
    values: dict[int, Any] = {}  # of a scan, the list of its results
    for at, node in enumerate(graph.flat_nodes):
        if node.op is Op.INPUT:
            values[at] = next(given)
        elif at in needed and at in rectified:
            x = values[rectified[at]]
            values[at] = x._replace(name=writer.add("Relu", x.name))
        elif at in needed:
            values[at] = _write_node(writer, node, [values[place] for place in node.operands])
    return [values[at] for at in graph.outputs]


def _rectified(graph: Graph, at: int) -> int | None:
    """The x of a node that is where(x <= 0, 0, x). Runtimes fuse a Relu into its layer."""
    node = graph.flat_nodes[at]
    if node.op is not Op.WHERE or node.dtype is not DType.FLOAT32:
        return None
    condition, otherwise, x = node.operands
    test = graph.flat_nodes[condition]
    is_test = test.op is Op.LESS_EQUAL and test.operands[0] == x
    return (
        x if is_test and _is_zero(graph, test.operands[1]) and _is_zero(graph, otherwise) else None
    )


def _is_zero(graph: Graph, at: int) -> bool:
    node = graph.flat_nodes[at]
    if node.op in (Op.BROADCAST, Op.RESHAPE):
        return _is_zero(graph, node.operands[0])
    return node.op is Op.CONSTANT and node.attribute == bytes(4)


def _write_node(writer: Writer, node: FlatNode, operands: list[Any]) -> Any:
    if node.op is Op.SCAN:
        return _scan(writer, node.attribute, operands)
    if node.op is Op.SCAN_RESULT:
        name = operands[0][node.attribute]
        return Value(name, node.shape, node.dtype, node.shape)
    if node.op is Op.CONSTANT:
        return Value(_constant(writer, node.attribute, node.dtype), node.shape, node.dtype, ())
    if 0 in node.shape:  # runtimes disagree about slices and sums of nothing
        return Value(writer.size(0, node.dtype), node.shape, node.dtype, ())
    is_of_scalar = node.op in (Op.RESHAPE, Op.TRANSPOSE, Op.SLICE) and operands[0].held == ()
    if is_of_scalar or node.op in (Op.BROADCAST, Op.BARRIER):
        return operands[0]._replace(shape=node.shape)
    if node.op in WRITTEN_MAPS:
        return Value(write_map(writer, node, operands), node.shape, node.dtype, _joined(operands))
    if node.op not in _WRITERS:
        remedy = _REMEDIES.get(node.op, "Export a model that does without it.")
        raise UsageError(
            f"The model cannot be exported to ONNX, because it uses the operation "
            f"{node.op.name.lower()!r}. {remedy}"
        )
    return Value(_WRITERS[node.op](writer, node, *operands), node.shape, node.dtype, node.shape)


def _joined(operands: Sequence[Value]) -> tuple[Size, ...]:
    """The shape that ONNX broadcasts them to."""
    axes = zip(*(x.held for x in operands if x.held), strict=True)
    return tuple(next((size for size in sizes if size != 1), 1) for sizes in axes)


def _constant(writer: Writer, value: bytes | Size, dtype: DType) -> str:
    if isinstance(value, bytes):
        return writer.constant(decode(value, dtype), dtype.numpy)
    return writer.size(value, dtype)


def _iota(writer: Writer, node: FlatNode) -> str:
    count = writer.add("ReduceProd", writer.sizes([1, *node.shape]), keepdims=0)
    return writer.reshape(writer.count_to(writer.cast(count, DType.INT32)), node.shape)


def _slice(writer: Writer, node: FlatNode, x: Value) -> str:
    starts, strides = zip(*node.attribute, strict=True)
    if any(isinstance(stride, Formula) for stride in strides):
        raise UsageError("ONNX export needs slices whose step does not change with the batch size.")
    # Backwards, the end may be before element 0, which only counting from the far end can say.
    ends = [
        weighted_sum((1, start), (stride, count), (-1 if stride < 0 else 0, extent))
        for start, stride, count, extent in zip(starts, strides, node.shape, x.shape, strict=True)
    ]
    bounds = map(writer.sizes, (starts, ends, range(len(starts)), strides))
    return writer.add("Slice", writer.whole(x), *bounds)


def _pad(writer: Writer, node: FlatNode, x: Value) -> str:
    before, fill = node.attribute
    after = [
        weighted_sum((1, result), (-1, extent), (-1, start))
        for result, extent, start in zip(node.shape, x.shape, before, strict=True)
    ]
    widths = writer.sizes([*before, *after])
    return writer.add("Pad", writer.whole(x), widths, _constant(writer, fill, node.dtype))


def _reduce(writer: Writer, node: FlatNode, x: Value) -> str:
    operator = {Op.SUM: "ReduceSum", Op.MAX: "ReduceMax", Op.MIN: "ReduceMin"}[node.op]
    return writer.add(operator, writer.whole(x), writer.sizes([1]), keepdims=0)


def _dequantise(writer: Writer, node: FlatNode, elements: Value, scales: Value) -> str:
    """Of int8. Words of 4-bit integers have float16 scales, and were refused for those."""
    groups = scales.shape[1]
    assert isinstance(groups, int)  # only the rows follow the input
    size = node.shape[1] // groups
    levels = writer.cast(writer.whole(elements), DType.FLOAT32)
    grouped = writer.reshape(levels, (*scales.shape, size))
    factors = writer.reshape(writer.whole(scales), (*scales.shape, 1))
    return writer.reshape(writer.add("Mul", grouped, factors), node.shape)


def _scatter_add(writer: Writer, node: FlatNode, values: Value, indices: Value) -> str:
    """The index -1 stands for no row. In ONNX it is the last, so one more is added and cut off."""
    parts, rows, width = node.shape
    zeros = Value(
        writer.size(0, node.dtype), (parts, weighted_sum((1, rows), (1, 1)), width), node.dtype, ()
    )
    column = writer.add("Unsqueeze", writer.whole(indices), writer.sizes([2]))
    places = writer.add("Expand", column, writer.sizes(values.shape))
    total = writer.add(
        "ScatterElements",
        writer.whole(zeros),
        places,
        writer.whole(values),
        axis=1,
        reduction="add",
    )
    return writer.add("Slice", total, *(writer.sizes([n]) for n in (0, -1, 1)))


def _argsort(writer: Writer, node: FlatNode, rows: Value) -> str:
    """TopK is stable too, but leaves NaN's place open. In float64 it can stand above infinity."""
    keys = writer.whole(rows)
    if rows.dtype is DType.FLOAT32:
        lowest, highest, above = (writer.constant(n, "float64") for n in (-1e39, 1e39, 1e40))
        finite = writer.add(
            "Clip", writer.add("Cast", keys, to=onnx.TensorProto.DOUBLE), lowest, highest
        )
        keys = writer.add("Where", writer.add("IsNaN", keys), above, finite)
    names = [writer.new_name("topk") for _ in range(2)]
    writer.add_named("TopK", [keys, writer.sizes(node.shape[1:])], names, largest=node.attribute)
    return writer.cast(names[1], DType.INT32)


def _scan(writer: Writer, scan: Scan, operands: list[Value]) -> list[str]:
    """Fixed values need no passing: a body sees the names around it."""
    count = scan.carries + scan.items
    outer = [writer.whole(x) for x in operands[:count]]
    types = [(x.shape, x.dtype) for x in scan.body.flat_nodes if x.op is Op.INPUT][:count]
    if not scan.items:  # ONNX takes the number of steps from a sequence
        outer.append(writer.count_to(writer.size(scan.length, DType.INT32)))
        types.append(((), DType.INT32))
    inner = [Value(writer.new_name("step_input"), shape, dtype, shape) for shape, dtype in types]
    nodes: list[onnx.NodeProto] = []
    with writer.writing_to(nodes):
        results = write_graph(writer, scan.body, [*inner[:count], *operands[count:]])
        results = [x._replace(name=writer.add("Identity", writer.whole(x))) for x in results]
    takes, gives = (
        [declaration(x.name, x.shape, x.dtype) for x in side] for side in (inner, results)
    )
    body = helper.make_graph(nodes, writer.new_name("step"), takes, gives)
    sequences, stacked = len(outer) - scan.carries, len(results) - scan.carries
    directions = {"scan_input_directions": sequences, "scan_output_directions": stacked}
    backwards = {name: [1] * n for name, n in directions.items() if n and scan.is_reversed}
    names = [writer.new_name("scan") for _ in results]
    writer.add_named("Scan", outer, names, body=body, num_scan_inputs=sequences, **backwards)
    return names


def _operator(name: str, attribute: str | None = None) -> Callable[..., str]:
    """For an operation that ONNX has as it is. It may have a name for the node's attribute."""

    def write(writer: Writer, node: FlatNode, *operands: Value) -> str:
        attributes = {} if attribute is None else {attribute: node.attribute}
        return writer.add(name, *map(writer.whole, operands), **attributes)

    return write


_WRITERS: dict[Op, Callable[..., str]] = {
    Op.IOTA: _iota,
    Op.RESHAPE: lambda writer, node, x: writer.reshape(writer.whole(x), node.shape),
    Op.TRANSPOSE: _operator("Transpose", "perm"),
    Op.SLICE: _slice,
    Op.PAD: _pad,
    Op.SUM: _reduce,
    Op.MAX: _reduce,
    Op.MIN: _reduce,
    Op.CONCATENATE: _operator("Concat", "axis"),
    Op.GATHER: _operator("Gather"),
    Op.DEQUANTISE: _dequantise,
    Op.SCATTER_ADD: _scatter_add,
    Op.ARGSORT: _argsort,
    Op.MATMUL: _operator("MatMul"),
    Op.CONVOLUTION: windows.convolution,
    Op.CONVOLUTION_INPUT_GRADIENT: windows.transposed_convolution,
    Op.MAX_POOL: windows.pool,
    Op.SUM_POOL: windows.pool,
}
