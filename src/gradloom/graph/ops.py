"""The operations of a graph. The comments name the attribute that each one carries.

Floats are always computed in float32, from operands of any float type. A node's type says how its
result is kept: it is rounded to that type when it is stored, and may keep more digits while it
stays in registers. Only a CAST always rounds. A view or a concatenation has its operands' type.
"""

import enum


class Op(enum.Enum):
    # Leaves.
    INPUT = enum.auto()  # whatever its maker uses to find the data
    CONSTANT = enum.auto()  # the bytes of the one value that fills the shape
    IOTA = enum.auto()  # 0, 1, 2, ... in row-major order

    # Maps: all operands have the result's shape.
    NEGATE = enum.auto()
    ABS = enum.auto()
    EXP = enum.auto()
    EXPM1 = enum.auto()
    LOG = enum.auto()
    LOG1P = enum.auto()
    SQRT = enum.auto()
    SIN = enum.auto()
    COS = enum.auto()
    TANH = enum.auto()
    ERF = enum.auto()
    FLOOR = enum.auto()
    ROUND = enum.auto()
    IS_NAN = enum.auto()
    NOT = enum.auto()
    ADD = enum.auto()
    SUBTRACT = enum.auto()
    MULTIPLY = enum.auto()
    DIVIDE = enum.auto()
    FLOOR_DIVIDE = enum.auto()
    REMAINDER = enum.auto()
    POWER = enum.auto()
    MAXIMUM = enum.auto()
    MINIMUM = enum.auto()
    LESS = enum.auto()
    LESS_EQUAL = enum.auto()
    EQUAL = enum.auto()
    AND = enum.auto()
    OR = enum.auto()
    XOR = enum.auto()
    WHERE = enum.auto()
    CAST = enum.auto()  # to its operand's own type, it is a copy that is always stored
    CHECK_INDEX = enum.auto()  # IndexCheck

    # Views: each element of the result is one element of the operand, or a fill value.
    RESHAPE = enum.auto()
    BARRIER = enum.auto()  # the identity, which common subexpression elimination cannot cross
    BIAS = enum.auto()  # the identity, which tells mixed precision that this is a layer's bias
    UNSCALED = enum.auto()  # the identity, which tells it that this gradient has no loss scale left
    CENTRED = enum.auto()  # the identity, which tells it that each channel here sums to zero
    TRANSPOSE = enum.auto()  # the operand's axes in their new order
    BROADCAST = enum.auto()
    SLICE = enum.auto()  # (start, step) for each axis
    PAD = enum.auto()  # (elements before each axis, the fill's bytes)
    REINDEX = enum.auto()  # an index map; only the compiler makes these

    # Reductions of the middle axis: [outer, length, inner] -> [outer, inner].
    SUM = enum.auto()
    MAX = enum.auto()
    MIN = enum.auto()
    # Sums down the columns of each block of so many rows: [rows, columns, 1] -> [blocks, columns].
    # Only the compiler makes these.
    PARTIAL_COLUMN_SUM = enum.auto()
    # Statistics of each block of so many rows: [outer, length, inner] -> [values, outer, inner,
    # blocks]. In an epilogue, a block may be any rows. Only the compiler makes these.
    BLOCK_SUMS = enum.auto()
    BLOCK_MOMENTS = enum.auto()  # three `Moments`, or two values with the first two added up

    CONCATENATE = enum.auto()  # the axis
    GATHER = enum.auto()  # table [rows, width], indices [count] -> [count, width]
    # elements [rows, n], scales [rows, groups] -> each integer times its group's scale. The
    # elements are int8, or int32 words of NIBBLES 4-bit integers: see attributes.py.
    DEQUANTISE = enum.auto()
    SCATTER_ADD = enum.auto()  # values [parts, count, width], indices -> [parts, rows, width]
    # [rows, length] -> the positions [rows, count] of each row's first elements in order. The sort
    # is stable, and NaN is largest. The attribute is whether the order is descending.
    ARGSORT = enum.auto()
    # The steps of its merge sort, which give runs of (key, position) as [rows, runs, length, 2].
    # Only the compiler makes these: see compiler/passes/sorting.py.
    SORT_RUNS = enum.auto()  # RunSorting
    MERGE_RUNS = enum.auto()
    # The steps of a scatter by sorting, in which a *segment* is a run of equal keys. Only the
    # compiler makes these: see compiler/passes/segments.py.
    # values [count, width], sorted keys [count] -> running sums, which start again with each
    # segment and with each chunk. The attribute is the length of a chunk.
    SEGMENT_SCAN = enum.auto()
    SEGMENT_END = enum.auto()  # sorted keys -> the position after the last 0, 1, 2, ..., or else 0
    # table [outer, rows, width], values [outer, count, width], the first row -> the new table
    WRITE_ROWS = enum.auto()
    # key int32[2] -> uniform in [0, 1). In a padded graph the result is [rows, width], and a second
    # operand gives the position of each row's first draw.
    RANDOM = enum.auto()
    MATMUL = enum.auto()  # [..., m, k], [..., k, n] with equal leading axes; None or MatrixUnits
    # A stored matrix [rows, k], its scales if it has integers, and the operands of the attribute,
    # an enclosed Graph that makes the vector -> [rows]. Only the compiler makes these.
    MATVEC = enum.auto()
    # L x Lᵀ for many small squares x, with the attribute L. Only the compiler makes these.
    # [side, side, rows, channels] -> [outer, new side, middle, new side, inner]
    TRANSFORM = enum.auto()
    # Transforms and products in one kernel, with the matrices as the attribute. Only the compiler
    # makes these: see compiler/passes/winograd.py.
    WINOGRAD = enum.auto()
    WINOGRAD_FILTER_GRADIENT = enum.auto()
    # Convolutions of small groups, with a Window. Filters are [*taps, in of a group, out]. Only the
    # compiler makes these: see compiler/passes/direct_convolution.py.
    DIRECT_CONVOLUTION = enum.auto()  # images, filters
    DIRECT_INPUT_GRADIENT = enum.auto()  # output gradient, filters
    DIRECT_WEIGHT_GRADIENT = enum.auto()  # output gradient, images -> [parts, *the filters' shape]

    # The attribute is an Attending. The operands are query, key and value as [batch, heads,
    # positions, size], then two [batch, heads, queries, keys]: a bias that is added to the scores,
    # and dropout's factor for the weights. See graph/attention.py.
    ATTENTION = enum.auto()
    # Two more operands: the gradient of the attention's result, and that result.
    ATTENTION_QUERY_GRADIENT = enum.auto()
    ATTENTION_KEY_GRADIENT = enum.auto()
    ATTENTION_VALUE_GRADIENT = enum.auto()
    # The same in fused kernels. Only the compiler makes these: see compiler/passes/attention.py.
    FLASH_ATTENTION = enum.auto()
    FLASH_LOGSUMEXP = enum.auto()
    FLASH_QUERY_GRADIENT = enum.auto()
    FLASH_DELTA = enum.auto()
    FLASH_KEY_GRADIENT = enum.auto()
    FLASH_VALUE_GRADIENT = enum.auto()
    # A CacheAttending. query [batch, heads, count, size], keys and values [batch, key heads, rows,
    # size], and an integer: the last row that the first query sees. The result is like the query.
    CACHED_ATTENTION = enum.auto()

    # Channels come last. The attribute is a Window. Weights with a fraction of the images'
    # channels make so many groups.
    CONVOLUTION = enum.auto()  # images, weights
    CONVOLUTION_INPUT_GRADIENT = enum.auto()  # output gradient, weights
    CONVOLUTION_WEIGHT_GRADIENT = enum.auto()  # output gradient, images
    MAX_POOL = enum.auto()  # images
    MAX_POOL_GRADIENT = enum.auto()  # output gradient, images
    SUM_POOL = enum.auto()  # images
    SUM_POOL_GRADIENT = enum.auto()  # output gradient

    SCAN = enum.auto()  # a Scan; it has no value but its results
    SCAN_RESULT = enum.auto()  # which output of the body: a last carry, or all steps' values

    # Members are singletons, and graphs are hashed on every eager operation.
    __hash__ = object.__hash__


def _between(first: Op, last: Op) -> frozenset[Op]:
    return frozenset(op for op in Op if first.value <= op.value <= last.value)


MAPS = _between(Op.NEGATE, Op.CHECK_INDEX)
VIEWS = _between(Op.RESHAPE, Op.REINDEX)
REDUCTIONS = _between(Op.SUM, Op.MIN)
ATTENTIONS = _between(Op.ATTENTION, Op.ATTENTION_VALUE_GRADIENT)
FLASH_ATTENTIONS = _between(Op.FLASH_ATTENTION, Op.FLASH_VALUE_GRADIENT)
CONVOLUTIONS = _between(Op.CONVOLUTION, Op.CONVOLUTION_WEIGHT_GRADIENT)
DIRECT_CONVOLUTIONS = _between(Op.DIRECT_CONVOLUTION, Op.DIRECT_WEIGHT_GRADIENT)
BLOCK_STATISTICS = _between(Op.BLOCK_SUMS, Op.BLOCK_MOMENTS)
POOLINGS = _between(Op.MAX_POOL, Op.SUM_POOL_GRADIENT)
PRODUCTS = CONVOLUTIONS | ATTENTIONS | {Op.MATMUL}
SCANS = frozenset({Op.SCAN, Op.SCAN_RESULT})
PREDICATES = frozenset({Op.IS_NAN, Op.LESS, Op.LESS_EQUAL, Op.EQUAL})
# Views that leave every element at its row-major position.
ORDER_KEEPING_VIEWS = frozenset({Op.RESHAPE, Op.BARRIER, Op.BIAS, Op.UNSCALED, Op.CENTRED})
# The map that combines two partial results of each reduction.
COMBINERS = {Op.SUM: Op.ADD, Op.MAX: Op.MAXIMUM, Op.MIN: Op.MINIMUM}
