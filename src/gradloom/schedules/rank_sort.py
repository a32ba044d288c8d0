"""Rank sort, for short runs on any device. It is a map, so its threads share nothing."""

from gradloom.kernel.builder import Builder
from gradloom.kernel.index import Index
from gradloom.kernel.language import Type
from gradloom.schedules.problems import Map, SortRuns

LONGEST_RANK_SORT = 64


def rank_sort(builder: Builder, problem: SortRuns) -> Map:
    """Each element counts those of its run that come before it, which is its place."""

    def place_element(number: Index, _: Index) -> None:
        run, own = divmod(number, problem.length)
        key, rank = problem.key(run, own), builder.local(builder.constant(0, Type.INT))
        for other in builder.loop(problem.length):
            others = problem.key(run, other)
            is_earlier = builder.integer(other) < builder.integer(own)
            comes_first = (others < key) | (others.equals(key) & is_earlier)
            rank.set(rank.get() + comes_first.select(1, 0))
        problem.store(run, rank.get(), key, builder.integer(own))

    return Map(problem.runs * problem.length, 1, place_element, work=problem.length)
