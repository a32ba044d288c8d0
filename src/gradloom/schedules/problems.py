"""The kinds of kernel, as a schedule sees them.

A *schedule* writes the kernel for one kind of problem on one kind of hardware. The problem gives it
sizes, and functions that write the code to load an operand or store a result. The operations that
are fused into the kernel, its prologue and epilogue, hide in those functions. An index may span the
lanes of a vector. The value that comes back then has those lanes, or is a scalar that holds for all
of them.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from gradloom.dtypes import DType
from gradloom.kernel.builder import Builder
from gradloom.kernel.capabilities import Capabilities
from gradloom.kernel.index import Coordinates, Index
from gradloom.kernel.language import Buffer, Type
from gradloom.kernel.values import Value
from gradloom.schedules.statistics import Statistics


def ceiling_divide(count: int, size: int) -> int:
    return -(-count // size)


def round_up(count: int, multiple: int) -> int:
    return ceiling_divide(count, multiple) * multiple


def power_of_two_above(count: int) -> int:
    """The smallest power of two that is at least `count`."""
    return 1 << max(count - 1, 0).bit_length()


class Map(NamedTuple):
    """An elementwise kernel. Memory is likely to be contiguous along a row."""

    rows: int
    columns: int
    element: Callable[[Index, Index], object]  # (row, column)
    work: int = 1  # how many scattered values each element loads


class Reduction(NamedTuple):
    identity: Value
    combine: Callable[[Value, Value], Value]


class Row(ABC):
    """One row of a *row program*, such as a softmax, which calls these methods in its own order."""

    number: Index

    @abstractmethod
    def reduce(
        self, reductions: Sequence[Reduction], terms: Callable[[Index], list[Value]]
    ) -> list[Value]:
        """One pass over the columns, with a term for each reduction. Returns scalars."""

    @abstractmethod
    def each(self, element: Callable[[Index], Callable[[], None]]) -> None:
        """One pass over the columns. `element` computes, and returns the function that stores."""

    @abstractmethod
    def once(self, store: Callable[[], None]) -> None:
        """Store the results that have one value for the whole row."""

    def keep(self, key: Hashable, column: Index, compute: Callable[[], Value]) -> Value:
        """A value that several passes use. A schedule may keep it rather than compute it again."""
        return compute()

    def fetch(self, load: Callable[[Index], None]) -> None:  # noqa: B027
        """Name the loads that some pass will need, so that a schedule may start them early."""

    def add_to_column_sums(self, terms: Callable[[Index], list[Value]]) -> None:
        """One pass over the columns, with a term for each of the sums that `ColumnSums` stores."""
        raise AssertionError("A family without a column_sum_rows is given no column sums.")


class ColumnSums(NamedTuple):
    """Fused column sums: a row program also sums some terms down each block of its rows."""

    block_rows: int
    stores: list[Callable[[Index, Index, Value], None]]  # for each sum: (block, column, sum)


class Rows(NamedTuple):
    """The same program, with any number of reductions, on each row."""

    rows: int
    columns: int
    program: Callable[[Row], None]
    column_sums: ColumnSums | None = None
    reads_one_half: bool = False  # it loads only one large tensor, of 16-bit floats


class Columns(NamedTuple):
    """Reduce the middle axis of [outer, length, inner], with a term for each reduction."""

    outer: int
    length: int
    inner: int
    reductions: list[Reduction]
    load: Callable[[Index, Index, Index], list[Value]]
    store: Callable[[Index, Index, list[Value]], None]


class Moments(NamedTuple):
    """Three numbers for each block of `rows` along the middle axis of [outer, length, inner].

    They are a centre near the block's mean, the mean less that centre, and the sum of squares about
    the mean. The first two stay apart, since their sum would round away the spread of large values.
    """

    outer: int
    length: int
    inner: int
    rows: int
    load: Callable[[Index, Index, Index], Value]
    store: Callable[[Index, Index, Index, list[Value]], None]  # (outer, block, column, moments)

    @property
    def blocks(self) -> int:
        return ceiling_divide(self.length, self.rows)

    def count_of(self, builder: Builder, block: Index) -> Value:
        if self.length % self.rows == 0:
            return builder.constant(self.rows, Type.FLOAT)
        left = builder.integer(self.length - block * self.rows)
        return left.at_most(self.rows).convert(Type.FLOAT)

    @staticmethod
    def of_sums(centre: Value, offsets: Value, squares: Value, count: Value) -> list[Value]:
        """The moments, from the sums of the offsets from the centre and of their squares."""
        error = offsets / count
        return [centre, error, (squares - offsets * error).at_least(0.0)]


class WindowAxis(NamedTuple):
    """How a window slides along one axis, from a source of one extent to a result of another."""

    source_extent: int
    extent: int
    size: int
    stride: int
    padding: int  # before the first element
    dilation: int
    is_transposed: bool  # the source is the convolution's output, as in its input's gradient

    @property
    def skips_taps(self) -> bool:
        return self.is_transposed and self.stride > 1

    def source(self, place: Index, tap: Index) -> Index | None:
        """Where a tap reads, which may be past an edge. None if it falls between two strides."""
        if not self.is_transposed:
            return place * self.stride + tap * self.dilation - self.padding
        window, rest = divmod(place + self.padding - tap * self.dilation, self.stride)
        assert not rest.terms
        return None if rest.constant else window


class DirectShape(NamedTuple):
    """A convolution in which each group of channels has only a few."""

    batch: int
    axes: tuple[WindowAxis, WindowAxis]
    channels: int  # of the result
    group_inputs: int
    group_outputs: int

    @property
    def taps(self) -> int:
        return self.axes[0].size * self.axes[1].size


ImageLoad = Callable[[Index, Index, Index, Index], Value]  # (image, y, x, channel)


class DirectConvolution(NamedTuple):
    shape: DirectShape
    source: ImageLoad
    weight: Callable[[Index, Index, Index, Index], Value]  # (tap y, tap x, in of a group, out)
    # At (image, y, x, channel). It returns the terms of the statistics.
    store: Callable[[Coordinates, Value], list[Value]]
    statistics: Statistics | None = None


class DirectWeightGradient(NamedTuple):
    """The gradient of the weights, as partial sums that the compiler adds up."""

    shape: DirectShape
    parts: int
    gradient: ImageLoad
    source: ImageLoad
    store: Callable[[Coordinates, Value], object]  # at (part, tap y, tap x, in of a group, out)


class MatmulShape(NamedTuple):
    """For each of the batch, [rows, k] times [k, columns]. BLAS calls rows M, and columns N."""

    batch: int
    rows: int
    columns: int
    k: int


class Located(NamedTuple):
    """Where an element is in memory. Where a condition fails, it is zero instead."""

    buffer: Buffer
    position: Index
    conditions: list[Index]


class Operand(NamedTuple):
    """A or B of a product. Its `outer` axis is the one other than K: A's rows, or B's columns."""

    dtype: DType
    load: Callable[[Index, Index, Index], Value]  # (batch, outer, k)
    is_k_major: bool  # it is contiguous along K; otherwise along the outer axis, if at all
    # So many aligned elements along the contiguous axis load as one vector. It is a power of two.
    vector_width: int
    # The address of (batch, outer, k). Only for matrix units, whose operands are stored tensors.
    locate: Callable[[Index, Index, Index], Located]
    # The aligned chunk that starts there, as INTs of two elements each.
    load_chunk: Callable[[Index, Index, Index], Value]
    # Describes a tensor map for TMA loads of (columns, rows) tiles; the back end encodes it when it
    # binds the memory. None unless the operand is one strided matrix, with evenly spaced rows.
    make_tensor_map: Callable[[tuple[int, int]], Buffer] | None
    is_contiguous: bool = False  # it is a stored tensor, contiguous along the whole of one axis
    # Without matrix units: the elements in a chunk, which no edge cuts. 0 if it has no chunks.
    chunk: int = 0


class Matmul(NamedTuple):
    """A batched matrix product (GEMM), with float32 accumulators that `store` receives."""

    shape: MatmulShape
    a: Operand
    b: Operand
    # (batch, row, column, value) -> the terms of the statistics
    store: Callable[[Index, Index, Index, Value], list[Value]]
    # Split-K: if set, K is cut into parts of this length, and `store` gets each part's sum. Part p
    # of matrix b arrives as batch number p * shape.batch + b.
    split_k: int | None = None
    # If set, it gets each row of A summed over each part of K, as (part, row, value). These are the
    # column sums of Aᵀ, such as the gradient of a bias.
    store_column_sum: Callable[[Index, Index, Value], None] | None = None
    # `store` may get accumulators that are rounded to 16 bits, as warp specialisation gives them.
    may_round: bool = False
    statistics: Statistics | None = None

    @property
    def has_other_sums(self) -> bool:
        """Whether it also makes column sums or statistics, whose order depends on the tile."""
        return self.store_column_sum is not None or self.statistics is not None

    @property
    def has_tensor_maps(self) -> bool:
        return self.a.make_tensor_map is not None and self.b.make_tensor_map is not None


# A matvec's K is a multiple of this, and so is the size of a group that shares a scale.
MATVEC_ALIGNMENT = 32


class StreamedMatrix(NamedTuple):
    """A matvec's matrix. It is an input of the plan, so no earlier kernel writes it."""

    dtype: DType  # a float; or with scales int8, or int32 for words of 4-bit integers
    group_size: int | None  # the neighbours in a row that share a scale
    load: Callable[[Index, Index], Value]  # (row, element of its type)
    load_words: Callable[[Index, Index], Value]  # (row, word): the same bytes as INTs
    scale: Callable[[Index, Index], Value]  # (row, group)


# (reduction, a function from a column to its term) -> the total over the whole vector
VectorReducer = Callable[[Reduction, Callable[[Index], Value]], Value]


class Matvec(NamedTuple):
    """Each of the matrices [rows, k], which have one type, times the same vector."""

    rows: int
    k: int
    matrices: list[StreamedMatrix]
    # It makes the reductions that the vector needs, such as a norm's. Its result loads a column.
    prepare: Callable[[VectorReducer], Callable[[Index], Value]]
    store: Callable[[Index, list[Value]], None]  # (row, a value for each matrix)
    # These start the loads that a column of the vector, or a row's `store`, will need.
    fetch_column: Callable[[Index], None]
    fetch_row: Callable[[Index], None]


class Scatter(NamedTuple):
    """Scatter-add of [parts, items, width] into zeros [parts, rows, width], without atomics."""

    parts: int
    items: int
    rows: int
    width: int
    target: Callable[[Index, Index], Value]  # (part, item) -> its row, or -1
    load: Callable[[Index, Index, Index], Value]  # (part, item, column)
    read: Callable[[Index, Index, Index], Value]  # (part, row, column)
    write: Callable[[Index, Index, Index, Value], None]


class SortRuns(NamedTuple):
    """A stable sort of each of some runs of integer keys."""

    runs: int
    length: int
    key: Callable[[Index, Index], Value]  # (run, place)
    store: Callable[[Index, Value, Value, Value], None]  # (run, new place, key, old place)


class AttentionShape(NamedTuple):
    heads: int  # in the whole batch
    queries: int
    keys: int
    size: int


RowStore = Callable[[Index, Index, Index, Value], None]  # (head, position, feature, value)


class Attention(NamedTuple):
    """weights = softmax(scale * query keyᵀ + bias), and the result is (weights * keep) value.

    Each operand's outer axis is the position, and its K the feature. `keep` is dropout's mask. No
    kernel stores the weights. A query that sees no key gets zeros, and the logsumexp
    NO_KEYS_LOGSUMEXP.
    """

    shape: AttentionShape
    scale: float
    is_causal: bool
    query: Operand
    key: Operand
    value: Operand
    bias: "Bias | None"
    keep: Callable[[Index, Index, Index], Value] | None  # (head, query, key)
    # If the bias is a mask, the blocks that it leaves visible, as schedules/attention_steps.py
    # describes them: (head, block, which of its four numbers).
    reach: Callable[[Index, Index, Index], Value] | None = None


class Bias(NamedTuple):
    """What is added to the scores. Both functions take (head, query, key)."""

    load: Callable[[Index, Index, Index], Value]  # it may be -inf
    largest: Callable[[Index, Index, Index], Value]  # the largest that the query sees; finite

    @staticmethod
    def added(score: Value, bias: Value, largest: Value) -> Value:
        """score + bias - largest, which has the softmax of score + bias.

        The sum is rounded first, as an unfused attention's is, so a bias of -1e9 swallows the
        score. Without the subtraction, such a row's logsumexp would round to -1e9 as well, and the
        weights that the backward pass makes from it would not add up to 1.
        """
        return (score.fenced() + bias).fenced() - largest


class AttentionForward(NamedTuple):
    attention: Attention
    store: RowStore | None
    store_logsumexp: Callable[[Index, Index, Value], None] | None  # (head, query, value)


class AttentionBackward(NamedTuple):
    """Attention's gradients. A GPU kernel stores the queries', or else the keys' and values'.

    A CPU kernel stores any of the three. `delta` is each query's dot product of `gradient` with the
    forward result.

        weights = exp(scale * query keyᵀ + bias - logsumexp)
        score gradients = scale * weights * (keep * (gradient valueᵀ) - delta)
        query's gradient = (score gradients) key
        key's gradient = (score gradients)ᵀ query
        value's gradient = (weights * keep)ᵀ gradient
    """

    attention: Attention
    gradient: Operand
    logsumexp: Callable[[Index, Index], Value]  # (head, query)
    delta: Callable[[Index, Index], Value]
    store_query: RowStore | None
    store_key: RowStore | None
    store_value: RowStore | None
    # If the family `makes_delta`, the queries' kernel may get the forward result, not `delta`.
    result: Operand | None = None
    store_delta: Callable[[Index, Index, Value], None] | None = None  # (head, query, value)


class CachedAttention(NamedTuple):
    """softmax(scale * query keyᵀ) value for each query, over the first rows of a KV cache.

    Later rows may hold anything, even NaN. A query that sees no row gets zeros. With several
    `parts` (flash decoding), each attends to a share of the rows and also stores its logsumexp.
    """

    queries: int
    rows: int
    size: int
    parts: int
    scale: float
    seen: Callable[[Index], Value]  # (query) -> how many rows, from 0 to all
    query: Callable[[Index, Index], Value]  # (query, feature)
    key: Callable[[Index, Index, Index], Value]  # (query, row, feature)
    value: Callable[[Index, Index, Index], Value]
    store: RowStore  # (query, part, feature, value)
    store_logsumexp: Callable[[Index, Index, Value], None]  # (query, part, value)
    # (query, feature). Called before a loop, it computes what `key` and `value` would repeat there.
    prepare: Callable[[Index, Index], None]
    prefetch: Callable[[Index, Index, Index], None] | None  # (query, row, feature) of both tables


# The logsumexp of a query that sees no key. It makes each of that query's weights zero.
NO_KEYS_LOGSUMEXP = 1e30
# An online softmax's running maximum starts here. It is finite, so that no difference is NaN.
LOWEST_SCORE = -1e30


class AttentionFamily(NamedTuple):
    forward: Callable[[Builder, AttentionForward], None]
    backward: Callable[[Builder, AttentionBackward], None]
    makes_delta: bool = False  # its kernel for the queries' gradient does, for the keys' kernel too


class DirectFamily(NamedTuple):
    convolution: Callable[[Builder, DirectConvolution], None]
    weight_gradient: Callable[[Builder, DirectWeightGradient], None]
    gradient_parts: Callable[[Capabilities, DirectShape], int]
    # The `rows` of `Statistics` whose blocks divide each so many positions, if it can make those.
    statistic_rows: Callable[[Capabilities, DirectShape, int], int | None] = lambda *_: None


class Family(NamedTuple):
    """The schedules for one kind of hardware."""

    map: Callable[[Builder, Map], None]
    rows: Callable[[Builder, Rows], None]
    columns: Callable[[Builder, Columns], None]
    moments: Callable[[Builder, Moments], None]
    direct: DirectFamily
    matmul: Callable[[Builder, Matmul], None]
    matvec: Callable[[Builder, Matvec], None]
    scatter: Callable[[Builder, Scatter], None]
    sort_runs: Callable[[Builder, SortRuns], None]
    cached_attention: Callable[[Builder, CachedAttention], None]
    # How much of a summed axis one kernel should take. The compiler adds up the partial results.
    split_k_length: Callable[[Capabilities, MatmulShape], int]
    reduction_length: Callable[[Capabilities, int, int, int], int]  # (outer, length, inner)
    moment_rows: Callable[[Capabilities, int, int], int]  # (length, inner)
    scatter_count: Callable[[Capabilities, int, int], int]  # (count, elements of the result)
    cache_parts: Callable[[Capabilities, int, int], int]  # (queries, rows)
    sorted_run: int  # the length of the runs that a long row is sorted in, before they are merged
    # For (rows, columns), the `block_rows` of `ColumnSums`; None if they are not worth fusing.
    column_sum_rows: Callable[[Capabilities, int, int], int | None] | None = None


class MatrixFamily(NamedTuple):
    """The schedules for one kind of matrix unit. Their operands are stored, as 16-bit floats."""

    alignment: int  # operands are copied in aligned chunks of so many elements
    row_alignment: int  # operands load fastest if their rows start at multiples of this
    is_worthwhile: Callable[[MatmulShape], bool]
    matmul: Callable[[Builder, Matmul], None]
    split_k_length: Callable[[Capabilities, MatmulShape], int]  # as in `Family`
    can_attend: Callable[[Capabilities, AttentionShape], bool]
    attention: AttentionFamily
    sums_columns: bool = False  # its matmul takes a `store_column_sum`
    # The `rows` of the `Statistics` that its matmul can make for a shape, if any.
    statistic_rows: Callable[[Capabilities, MatmulShape], int | None] | None = None
