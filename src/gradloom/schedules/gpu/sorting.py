"""A merge sort of one run in a group's shared memory.

Each round merges neighbouring sorted pieces, whose length doubles. An element's new place is its
place in its own piece plus the elements of the other piece that come before it, which a binary
search counts. So an element stays in one thread's registers, and only keys go through the memory.
"""

from gradloom.kernel.builder import Builder
from gradloom.kernel.index import ZERO
from gradloom.kernel.language import Type
from gradloom.kernel.values import Value
from gradloom.schedules.gpu.maps import schedule_map
from gradloom.schedules.problems import SortRuns
from gradloom.schedules.rank_sort import LONGEST_RANK_SORT, rank_sort

LONGEST_RUN = 2048


def schedule_sort_runs(builder: Builder, problem: SortRuns) -> None:
    """A run that is too long for a rank sort has a power of two as its length."""
    length = problem.length
    if length <= LONGEST_RANK_SORT:
        schedule_map(builder, rank_sort(builder, problem))
        return
    threads = min(length, builder.capabilities.most_threads)
    run, thread = builder.launch(problem.runs, threads)
    shared = builder.array(length)
    starts = [thread + first for first in range(0, length, threads)]
    keys = [problem.key(run, start) for start in starts]
    places = [builder.local(builder.integer(start)) for start in starts]

    def shared_key(place: Value) -> Value:
        return builder.load(shared, builder.index(place, 0, length - 1)).bitcast(Type.INT)

    for level in builder.loop(length.bit_length() - 1):
        piece = builder.constant(1, Type.INT) << builder.integer(level)
        old = [place.get() for place in places]
        for place, key in zip(old, keys, strict=True):
            builder.store(shared, builder.index(place, 0, length - 1), key.bitcast(Type.FLOAT))
        builder.barrier()
        others = [(place & -piece) ^ piece for place in old]  # where the other piece starts
        counts = [builder.local(builder.constant(0, Type.INT)) for _ in old]
        # The search takes strides of half a piece, a quarter, and so on down to 1, and 1 again.
        for step in builder.between(ZERO, level + 1):
            stride = (piece >> builder.integer(step + 1)).at_least(1)
            for place, key, other, count in zip(old, keys, others, counts, strict=True):
                further = count.get() + stride
                probe = shared_key(other + further - 1)
                # Of equal keys, those of the left piece come first, which keeps the sort stable.
                comes_first = (probe < key) | (probe.equals(key) & (other < place))
                count.set(comes_first.select(further, count.get()))
        for local, place, count in zip(places, old, counts, strict=True):
            local.set((place & ~piece) + count.get())
        builder.barrier()
    for start, key, local in zip(starts, keys, places, strict=True):
        problem.store(run, local.get(), key, builder.integer(start))
