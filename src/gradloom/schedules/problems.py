"""The kinds of kernel, as a schedule sees them.

A problem gives sizes, and functions that write the code to load an operand or store a result.
Whatever has been fused into the kernel hides in those functions. An index may span lanes, and the
value that comes back has those lanes or is a scalar that holds for all of them.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from gradloom.kernel.builder import Builder
from gradloom.kernel.capabilities import Capabilities
from gradloom.kernel.index import Index
from gradloom.kernel.language import Buffer
from gradloom.kernel.values import Value


def ceiling_divide(count: int, size: int) -> int:
    return -(-count // size)


def round_up(count: int, multiple: int) -> int:
    return ceiling_divide(count, multiple) * multiple


def power_of_two_above(count: int) -> int:
    """The smallest power of two that is at least `count`."""
    return 1 << max(count - 1, 0).bit_length()


class Map(NamedTuple):
    """Independent elements. Memory is likely to be contiguous along a row."""

    rows: int
    columns: int
    element: Callable[[Index, Index], None]  # (row, column)
    work: int = 1  # how many values, from far apart in memory, an element takes in


class Reduction(NamedTuple):
    identity: Value
    combine: Callable[[Value, Value], Value]


class Row(ABC):
    """One row of a row program, which calls these methods in the order that it needs them."""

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
        """Store what the row has only one of."""

    def keep(self, key: Hashable, column: Index, compute: Callable[[], Value]) -> Value:
        """A value that several passes use. A schedule may keep it rather than compute it again."""
        return compute()

    def fetch(self, load: Callable[[Index], None]) -> None:  # noqa: B027
        """Loads that some pass will need. A schedule may start them now."""

    def add_to_column_sums(self, terms: Callable[[Index], list[Value]]) -> None:
        """One pass over the columns, with a term for each of the sums that `ColumnSums` stores."""
        raise AssertionError("A family without a column_sum_rows is given no bands.")


class ColumnSums(NamedTuple):
    """Sums down the columns of each `length` rows."""

    block_rows: int
    stores: list[Callable[[Index, Index, Value], None]]  # for each sum: (band, column, total)


class Rows(NamedTuple):
    """The same program, with any number of reductions, on each row."""

    rows: int
    columns: int
    program: Callable[[Row], None]
    column_sums: ColumnSums | None = None


class Columns(NamedTuple):
    """Reduce the middle axis of [outer, length, inner]."""

    outer: int
    length: int
    inner: int
    reduction: Reduction
    load: Callable[[Index, Index, Index], Value]
    store: Callable[[Index, Index, Value], None]


class MatmulShape(NamedTuple):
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
    """One side of a product. Its `outer` axis is A's rows, or B's columns."""

    load: Callable[[Index, Index, Index], Value]  # (batch, outer, depth)
    is_k_major: bool  # or else along the outer axis, if at all
    vector_width: int  # a power of two: so many aligned elements along that axis load as one vector
    # For tensor cores, whose factors are views of stored bfloat16.
    locate: Callable[[Index, Index, Index], Located]
    # A description for copying whole tiles of (columns, rows), if it is one plain matrix.
    tensor_map: Callable[[tuple[int, int]], Buffer] | None
    is_plain: bool = False  # it is stored, and contiguous along the whole of that axis


class Matmul(NamedTuple):
    shape: MatmulShape
    a: Operand
    b: Operand
    store: Callable[[Index, Index, Index, Value], None]  # (batch, row, column, value)
    # If set, `store` gets the sum over each so much of the depth: part p as batch p * batch + b.
    split_k: int | None = None
    # If set, it gets each row of A summed over each part of the depth: (part, row, value).
    store_column_sum: Callable[[Index, Index, Value], None] | None = None
    may_round: bool = False  # whether `store` may get its sums rounded to bfloat16

    @property
    def has_tensor_maps(self) -> bool:
        return self.a.tensor_map is not None and self.b.tensor_map is not None


class Scatter(NamedTuple):
    """Add [parts, items, width] into zeros [parts, rows, width]. The result can be read back."""

    parts: int
    items: int
    rows: int
    width: int
    target: Callable[[Index, Index], Value]  # (part, item) -> its row, or -1
    load: Callable[[Index, Index, Index], Value]  # (part, item, column)
    read: Callable[[Index, Index, Index], Value]  # (part, row, column)
    write: Callable[[Index, Index, Index, Value], None]


class AttentionShape(NamedTuple):
    heads: int  # in the whole batch
    queries: int
    keys: int
    size: int


RowStore = Callable[[Index, Index, Index, Value], None]  # (head, position, feature, value)


class Attention(NamedTuple):
    """weights = softmax(scale * query keyᵀ + bias), and the result is (weights * keep) value.

    A factor's outer axis is the position, and its depth the feature. No kernel stores the weights.
    A query that sees no key gets zeros, and the log total NO_KEYS_LOGSUMEXP.
    """

    shape: AttentionShape
    scale: float
    is_causal: bool
    query: Operand
    key: Operand
    value: Operand
    bias: "Bias | None"
    keep: Callable[[Index, Index, Index], Value] | None  # (head, query, key)


class Bias(NamedTuple):
    """What is added to the scores. Both functions take (head, query, key)."""

    load: Callable[[Index, Index, Index], Value]  # it may be -inf
    largest: Callable[[Index, Index, Index], Value]  # that the query sees; it is finite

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
    """On a GPU the queries' gradient, or else those of keys and values. On a CPU, any of the three.

    weights = exp(scale * query keyᵀ + bias - logsumexp)
    slopes = scale * weights * (keep * (gradient valueᵀ) - agreement)
    The gradients are slopes key, slopesᵀ query, and (weights * keep)ᵀ gradient.
    """

    attention: Attention
    gradient: Operand
    logsumexp: Callable[[Index, Index], Value]  # (head, query)
    delta: Callable[[Index, Index], Value]
    store_query: RowStore | None
    store_key: RowStore | None
    store_value: RowStore | None


class CachedAttention(NamedTuple):
    """softmax(scale * query keyᵀ) value for each query, over the first rows of a cache.

    Later rows may hold anything, even NaN. A query that sees no row gets zeros. With several
    `parts`, each attends to a share of the rows, and also gives the log of its softmax's total.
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


# The log total of a query that sees no key. It makes each of that query's weights zero.
NO_KEYS_LOGSUMEXP = 1e30
LOWEST_SCORE = -1e30  # where a running maximum starts. It is finite, so differences are no NaN


class AttentionFamily(NamedTuple):
    forward: Callable[[Builder, AttentionForward], None]
    backward: Callable[[Builder, AttentionBackward], None]


class Family(NamedTuple):
    """The schedules for one kind of hardware."""

    map: Callable[[Builder, Map], None]
    rows: Callable[[Builder, Rows], None]
    columns: Callable[[Builder, Columns], None]
    matmul: Callable[[Builder, Matmul], None]
    scatter: Callable[[Builder, Scatter], None]
    cached_attention: Callable[[Builder, CachedAttention], None]
    # How much of a summed axis one kernel should take. The compiler adds up the partial results.
    split_k_length: Callable[[Capabilities, MatmulShape], int]
    reduction_length: Callable[[Capabilities, int, int, int], int]  # (outer, length, inner)
    scatter_count: Callable[[Capabilities, int, int], int]  # (count, elements of the result)
    cache_parts: Callable[[Capabilities, int, int], int]  # (queries, rows)
    # For (rows, columns), the length of `ColumnSums`; None if a row program cannot sum its columns.
    column_sum_rows: Callable[[Capabilities, int, int], int | None] | None = None


class MatrixFamily(NamedTuple):
    """The schedules for one kind of matrix unit. Their operands are stored, as 16-bit floats."""

    alignment: int  # operands are copied in aligned chunks of so many elements
    row_alignment: int  # and load fastest if their rows start at multiples of so many
    is_worthwhile: Callable[[MatmulShape], bool]
    matmul: Callable[[Builder, Matmul], None]
    split_k_length: Callable[[Capabilities, MatmulShape], int]  # as in `Family`
    can_attend: Callable[[Capabilities, AttentionShape], bool]
    attention: AttentionFamily
    sums_columns: bool = False  # its matmul takes a `store_column_sum`
