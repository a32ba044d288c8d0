"""The two kernels of a stable merge sort: one sorts runs, and the other merges pairs of them.

Both work on integer keys that are ordered as the elements are. So NaN needs no special comparison,
and a driver's fast maths cannot change the order.
"""

from gradloom.compiler.lowering.evaluate import Evaluator
from gradloom.compiler.lowering.paging import Memory
from gradloom.dtypes import INT32_MAX
from gradloom.graph.node import Node
from gradloom.kernel.builder import Builder, below
from gradloom.kernel.index import Index, flatten, unflatten
from gradloom.kernel.language import Type
from gradloom.kernel.values import Value
from gradloom.schedules.problems import Map, SortRuns, ceiling_divide

_INFINITY_BITS = 0x7F800000
_KEY, _POSITION = Index(0), Index(1)
# The pairs that one thread merges after its binary search.
_GPU_SHARE, _CPU_SHARE = 4, 256


def _key_of(x: Value, *, is_descending: bool) -> Value:
    """The two zeros share a key, and every NaN has the one key above infinity's."""
    if x.type is Type.FLOAT:
        bits = x.bitcast(Type.INT)
        magnitude = bits & INT32_MAX
        signed = (bits < 0).select(-magnitude, magnitude)
        x = (magnitude > _INFINITY_BITS).select(_INFINITY_BITS + 1, signed)
    return ~x if is_descending else x


def run_sorting(builder: Builder, node: Node, loads: Evaluator, memory: Memory) -> SortRuns:
    (x,), (run_length, is_descending) = node.operands, node.attribute
    length, (rows, runs, kept, _) = x.shape[1], node.shape

    def key_at(number: Index, place: Index) -> Value:
        row, run = divmod(number, runs)
        position = run * run_length + place
        element = loads.value(x, (row, builder.clamp(position, length)))
        key = _key_of(element, is_descending=is_descending)
        return builder.holds(below(position, length)).select(key, INT32_MAX)

    def store(number: Index, new_place: Value, key: Value, old_place: Value) -> None:
        row, run = divmod(number, runs)
        position = builder.integer(run * run_length) + old_place
        with builder.when(new_place < kept):
            at = (row, run, builder.index(new_place, 0, kept - 1))
            memory.store(flatten((*at, _KEY), node.shape), key)
            memory.store(flatten((*at, _POSITION), node.shape), position)

    return SortRuns(rows * runs, run_length, key_at, store)


def run_merging(builder: Builder, node: Node, loads: Evaluator, memory: Memory) -> Map:
    """Merge path: a thread searches for where its share of the result starts in the two runs.

    From there it merges one pair after another. On a tie the left run comes first.
    """
    (x,) = node.operands
    width, (rows, runs, kept, _) = x.shape[2], node.shape
    share = min(kept, _GPU_SHARE if builder.capabilities.has_workgroups else _CPU_SHARE)
    shares = ceiling_divide(kept, share)

    def merge_share(number: Index, _: Index) -> None:
        row, run, own = unflatten(number, (rows, runs, shares))

        def read(side: int, place: Value, field: Index) -> Value:
            inside = builder.index(place.at_least(0).at_most(width - 1), 0, width - 1)
            return loads.value(x, (row, run * 2 + side, inside, field))

        # `taken` of the result's pairs so far come from the left run, and the rest from the right.
        start = builder.integer(own * share)
        taken = builder.local((start - width).at_least(0))
        most = builder.local(start.at_most(width))
        for _step in builder.loop(width.bit_length() if shares > 1 else 0):
            low, high = taken.get(), most.get()
            middle = low + ((high - low) >> 1)
            takes_more = (low < high) & (read(0, middle, _KEY) <= read(1, start - 1 - middle, _KEY))
            taken.set(takes_more.select(middle + 1, low))
            most.set(takes_more.select(high, middle))

        for place in builder.loop(share, own * share, kept):
            left = taken.get()
            right = builder.integer(place) - left
            is_lower = read(0, left, _KEY) <= read(1, right, _KEY)
            takes_left = (left < width) & ((right >= width) | is_lower)
            for field in _KEY, _POSITION:
                value = takes_left.select(read(0, left, field), read(1, right, field))
                memory.store(flatten((row, run, place, field), node.shape), value)
            taken.set(left + takes_left.select(1, 0))

    return Map(rows * runs * shares, 1, merge_share, work=share)
