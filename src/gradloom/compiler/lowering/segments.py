"""The two kernels of a scatter by sorting, posed as maps. passes/segments.py has the method."""

from gradloom.compiler.lowering.evaluate import Evaluator
from gradloom.compiler.lowering.paging import Memory
from gradloom.graph.node import Node
from gradloom.kernel.builder import Builder, below
from gradloom.kernel.index import Index, flatten
from gradloom.kernel.language import REGISTER_TYPES, Type
from gradloom.schedules.problems import Map, ceiling_divide

_LOADS_IN_FLIGHT = 8  # this divides the length of a chunk


def segment_scanning(builder: Builder, node: Node, loads: Evaluator, memory: Memory) -> Map:
    """A thread walks down one chunk, for one vector of columns."""
    (values, keys), (count, width), chunk = node.operands, node.shape, node.attribute

    def scan(number: Index, column: Index) -> None:
        total = builder.local(builder.constant(0, REGISTER_TYPES[node.dtype], column.lanes))
        last_key = builder.local(builder.constant(-1, Type.INT))
        for batch in builder.loop(ceiling_divide(min(chunk, count), _LOADS_IN_FLIGHT)):
            first = number * chunk + batch * _LOADS_IN_FLIGHT
            items = [builder.clamp(first + n, count) for n in range(_LOADS_IN_FLIGHT)]
            # All loads come before the first store, so that they overlap.
            loaded = [(loads.value(keys, (x,)), loads.value(values, (x, column))) for x in items]
            for n, (key, value) in enumerate(loaded):
                total.set(key.equals(last_key.get()).select(total.get() + value, value))
                last_key.set(key)
                with builder.when(builder.holds(below(first + n, count))):
                    memory.store(flatten((items[n], column), node.shape), total.get())

    return Map(ceiling_divide(count, chunk), width, scan, work=chunk)


def segment_ending(builder: Builder, node: Node, loads: Evaluator, memory: Memory) -> Map:
    """A binary search for each key, which finds one bit of the position at a time."""
    (keys,) = node.operands
    bits = (keys.size - 1).bit_length()

    def search(row: Index, _: Index) -> None:
        wanted, found = builder.integer(row), builder.constant(0, Type.INT)
        for bit in reversed(range(bits)):
            further = (found + (1 << bit)).at_most(keys.size - 1)
            key = loads.value(keys, (builder.index(further, 0, keys.size - 1),))
            found = (key <= wanted).select(further, found)
        key = loads.value(keys, (builder.index(found, 0, keys.size - 1),))
        memory.store(row, key.equals(wanted).select(found + 1, 0))

    return Map(node.size, 1, search, work=bits)
