"""A KV cache's two operations, posed as problems for the schedules."""

from gradloom.compiler.enclosure import opened
from gradloom.compiler.lowering.evaluate import Evaluator
from gradloom.compiler.lowering.paging import Memory
from gradloom.graph.attributes import LOGSUMEXP_PLACES
from gradloom.graph.node import Node
from gradloom.kernel.builder import Builder
from gradloom.kernel.index import ZERO, Index, flatten, lane, unflatten
from gradloom.kernel.values import Value
from gradloom.schedules.problems import CachedAttention, Map


def row_writing(
    builder: Builder, node: Node, loads: Evaluator, memory: Memory, *, is_in_place: bool
) -> Map:
    table, values, start = node.operands
    (outer, rows, width), count = table.shape, values.shape[1]

    def new_row(place: Index, column: Index) -> None:
        block, own = divmod(place, count)
        row = loads.value(start, ()) + builder.integer(own)
        with builder.when((row >= 0) & (row < rows)):
            at = (block, builder.index(row, 0, rows - 1), column)
            memory.store(flatten(at, node.shape), loads.value(values, (block, own, column)))

    def any_row(place: Index, column: Index) -> None:
        block, row = divmod(place, rows)
        own = builder.integer(row) - loads.value(start, ())
        nearest = builder.index(own.at_least(0).at_most(count - 1), 0, count - 1)
        new = loads.value(values, (block, nearest, column))
        old = loads.value(table, (block, row, column))
        memory.store(place * width + column, ((own >= 0) & (own < count)).select(new, old))

    return Map(outer * count, width, new_row) if is_in_place else Map(outer * rows, width, any_row)


def cached_attention(
    builder: Builder, node: Node, loads: Evaluator, memory: Memory
) -> CachedAttention:
    """The queries are numbered through all examples, heads and positions."""
    scale, window, parts, enclosure = node.attribute
    new_rows: dict[Node, Node] = {}  # for each table, its row `start`, which it does not hold yet
    if enclosure is None:
        query, keys, values, start = node.operands
    else:
        keys, values, start, *others = node.operands
        query, new_rows[keys], new_rows[values] = opened(enclosure, others)
    (_, heads, count, size), (_, key_heads, rows, _) = query.shape, keys.shape

    def end(number: Index) -> Value:
        last = loads.value(start, ()) + builder.integer(number % count)
        return (last + 1).at_least(0).at_most(rows)

    def seen(number: Index) -> Value:
        return end(number) if window is None else end(number).at_most(window)

    def head_of(number: Index) -> tuple[Index, Index]:
        example, head, _ = unflatten(number, query.shape[:3])
        return example, head // (heads // key_heads)

    def new_row(table: Node, number: Index, feature: Index) -> Value:
        outer = flatten(head_of(number), keys.shape[:2])
        return loads.value(new_rows[table], (outer, ZERO, feature))

    def cached(table: Node, number: Index, row: Index, feature: Index) -> Value:
        if window is not None:  # the schedule counts rows from the first that the query sees
            row = builder.index(builder.integer(row) + end(number) - seen(number), 0, rows - 1)
        old = loads.value(table, (*head_of(number), row, feature))
        if table not in new_rows:
            return old
        is_new = builder.integer(row).equals(loads.value(start, ()))
        return is_new.select(new_row(table, number, feature), old)

    def prepare(number: Index, feature: Index) -> None:
        for table in new_rows:
            new_row(table, number, feature)

    def prefetch(number: Index, row: Index, feature: Index) -> None:
        with builder.prefetching():
            for table in keys, values:
                loads.value(table, (*head_of(number), row, feature))

    def store(number: Index, part: Index, feature: Index, value: Value) -> None:
        memory.store((number * parts + part) * node.shape[-1] + feature, value)

    def store_logsumexp(number: Index, part: Index, value: Value) -> None:
        store(number, part, size + lane(LOGSUMEXP_PLACES), value)

    return CachedAttention(
        query.size // size,
        window or rows,
        size,
        parts,
        scale,
        seen,
        query=lambda number, at: loads.value(query, (*unflatten(number, query.shape[:3]), at)),
        key=lambda *at: cached(keys, *at),
        value=lambda *at: cached(values, *at),
        store=store,
        store_logsumexp=store_logsumexp,
        prepare=prepare,
        # With a window, the first rows are not known until `start` has been loaded.
        prefetch=prefetch if new_rows and window is None else None,
    )
