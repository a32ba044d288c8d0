"""Presents an operand of a product to a schedule: how to load it, and how it lies in memory."""

import functools
import math
from collections.abc import Callable

from gradloom.compiler.lowering.evaluate import Evaluator
from gradloom.compiler.lowering.paging import Memory
from gradloom.compiler.views import as_strided_matrix, is_in_chunks, locate, other_axis
from gradloom.dtypes import HALVES
from gradloom.graph.node import Node, behind_views
from gradloom.kernel.builder import Builder
from gradloom.kernel.index import Coordinates, Index, lane, unflatten, variable
from gradloom.kernel.language import Buffer, TensorMap, Type
from gradloom.kernel.values import Value
from gradloom.schedules.problems import Located, MatrixFamily, Operand

_WIDEST_VECTOR = 32
# Without matrix units, a thread takes a pair along K from each of several rows, or one longer chunk
# along the outer axis.
_CHUNKS_ALONG_K, _CHUNKS_ACROSS_K = (2,), (8, 4)


def _extents(x: Node, k_axis: int) -> list[int]:
    """The operand's sizes as (batch, outer, k)."""
    return [math.prod(x.shape[:-2]), x.shape[other_axis(k_axis)], x.shape[k_axis]]


def _place_in_extents(along_k: bool) -> int:
    """Which of (batch, outer, k) is the K axis, or else the outer one."""
    return 2 if along_k else 1


def _coordinates(x: Node, k_axis: int, batch: Index, outer: Index, k: Index) -> Coordinates:
    matrix = (outer, k) if k_axis == -1 else (k, outer)
    return (*unflatten(batch, x.shape[:-2]), *matrix)


def _vector_width(
    builder: Builder, sources: dict[Node, Memory], x: Node, k_axis: int, along_k: bool
) -> int:
    """The widest vector that takes no more loads than one element, counted in trial kernels."""

    def accesses(lanes: int) -> int:
        draft = Builder("draft", builder.capabilities)
        extents, axis = _extents(x, k_axis), _place_in_extents(along_k)
        extents[axis] //= lanes
        place, _ = draft.launch(math.prod(extents))
        at = list(unflatten(place, extents))
        at[axis] = at[axis] * lanes + lane(lanes)
        memories = {node: Memory(draft, node, node.dtype, node.size) for node in sources}
        Evaluator(draft, memories).value(x, _coordinates(x, k_axis, *at))
        return draft.accesses

    longest = min(_WIDEST_VECTOR, _extents(x, k_axis)[_place_in_extents(along_k)])
    width, alone = 1, accesses(1)
    while 2 * width <= longest and accesses(2 * width) <= alone:
        width *= 2
    return width


def _is_contiguous(sources: dict[Node, Memory], x: Node, k_axis: int, along_k: bool) -> bool:
    extents = _extents(x, k_axis)
    at = [variable(0, extent - 1, None) for extent in extents]
    axis = _place_in_extents(along_k)
    at[axis] = lane(extents[axis])
    located = locate(x, _coordinates(x, k_axis, *at))
    if located is None:
        return False
    source, position, conditions = located
    return source in sources and position.is_contiguous and not conditions


def _chunk_length(sources: dict[Node, Memory], x: Node, k_axis: int, along_k: bool) -> int:
    """The longest chunks in which a stored 16-bit tensor can be read as words."""
    source = behind_views(x)
    if x.dtype not in HALVES or source not in sources or not sources[source].is_one_buffer:
        return 0
    axis, lengths = (k_axis, _CHUNKS_ALONG_K) if along_k else (other_axis(k_axis), _CHUNKS_ACROSS_K)
    whole = (n for n in lengths if x.shape[axis] % n == source.size % n == 0)
    return next((n for n in whole if is_in_chunks(x, axis, n)), 0)


def _tensor_map_maker(
    sources: dict[Node, Memory], x: Node, axis: int
) -> Callable[[tuple[int, int]], Buffer] | None:
    if (matrix := as_strided_matrix(x, axis)) is None:
        return None
    memory = sources[matrix.source]
    starts = (Index(matrix.offset + n * matrix.stride) for n in (0, 1))  # of the first two rows
    first, second = (memory.place_of(start).constant for start in starts)
    return lambda tile: memory.whole(TensorMap(first, second - first, matrix.extent, tile))


def as_operand(
    builder: Builder,
    sources: dict[Node, Memory],
    x: Node,
    k_axis: int,
    units: MatrixFamily | None,
    *,
    has_spare_binding: bool = False,
) -> Operand:
    """The node `x` as a schedule's operand, whose K is the axis `k_axis` (-1 or -2).

    If it is for matrix `units`, passes/matrix_units.py has made sure that they can load it.
    Chunks are read through a binding of their own, so without matrix units they need a spare one.
    """
    evaluator = Evaluator(builder, sources)
    coordinates = functools.partial(_coordinates, x, k_axis)

    def load(batch: Index, outer: Index, k: Index) -> Value:
        return evaluator.value(x, coordinates(batch, outer, k))

    def find(batch: Index, outer: Index, k: Index) -> Located:
        located = locate(x, coordinates(batch, outer, k))
        assert located is not None
        source, position, conditions = located
        return Located(sources[source].whole(), sources[source].place_of(position), conditions)

    def load_chunk(length: int, batch: Index, outer: Index, k: Index) -> Value:
        located = locate(x, coordinates(batch, outer, k))
        assert located is not None
        source, position, conditions = located
        memory, words = sources[source], length // 2
        first = memory.place_of(position) // length * words
        zeros = builder.constant(0, Type.INT, words)
        return builder.guarded(conditions, lambda: memory.words().load(first + lane(words)), zeros)

    if units is not None:
        along_k = is_in_chunks(x, k_axis, units.alignment)
        axis = k_axis if along_k else other_axis(k_axis)
        chunks = functools.partial(load_chunk, units.alignment)
        make_tensor_map = _tensor_map_maker(sources, x, axis)
        return Operand(x.dtype, load, along_k, units.alignment, find, chunks, make_tensor_map)
    widths = [_vector_width(builder, sources, x, k_axis, along) for along in (False, True)]
    along_k = widths[True] > widths[False]
    is_contiguous = _is_contiguous(sources, x, k_axis, along_k)
    length = _chunk_length(sources, x, k_axis, along_k) if has_spare_binding else 0
    chunks = functools.partial(load_chunk, length)
    return Operand(x.dtype, load, along_k, max(widths), find, chunks, None, is_contiguous, length)
