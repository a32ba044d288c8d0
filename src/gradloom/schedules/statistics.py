"""Fused statistics: an epilogue also sums its values, or finds their moments, down blocks of rows.

A norm after a convolution needs the moments of its result, and the norm's gradient needs two sums
over the result of the next convolution's gradient. Made here, they save a pass over memory each.

A thread makes a *summary* of its own rows, and summaries of equally many rows are merged in pairs
until one covers the block. A sum's summary is the sum. That of moments is the mean and the sum of
squares about it.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from gradloom.kernel.index import Index
from gradloom.kernel.values import Value

Summary = list[Value]


class Statistics(NamedTuple):
    """What is wanted of the terms that a problem's `store` returns."""

    rows: int  # in a block; the blocks divide the result evenly
    has_spread: tuple[bool, ...]  # for each term: its moments are wanted, and not its sum
    store: Callable[[Index, Index, Summary], None]  # (block, column, summary)

    @property
    def length(self) -> int:
        """The values in a summary."""
        return len(self.has_spread) + sum(self.has_spread)

    def summarise(self, rows: Sequence[Sequence[Value]]) -> Summary:
        """Of a few rows, each with its terms."""
        summary = []
        for has_spread, (first, *others) in zip(self.has_spread, zip(*rows), strict=True):  # noqa: B905
            if not has_spread:
                summary.append(sum(others, first))
                continue
            # Differences from one of the values lose nothing to a large mean.
            offsets = [(value.fenced() - first.fenced()).fenced() for value in others]
            total = squares = first.builder.constant(0, first.type, first.lanes)
            for offset in offsets:
                total, squares = total + offset, offset.multiply_add(offset, squares)
            shift = total * (1 / len(rows))
            summary += [first + shift, (squares - total * shift).at_least(0.0)]
        return summary

    def merge(self, first: Summary, second: Summary, rows: int) -> Summary:
        """Of two summaries of `rows` each. Exchanging them changes no bit."""
        pairs: Iterator[tuple[Value, Value]] = zip(first, second, strict=True)
        merged = []
        for has_spread in self.has_spread:
            a, b = next(pairs)
            merged.append((a + b) * 0.5 if has_spread else a + b)
            if has_spread:
                gap, (left, right) = (a - b).fenced(), next(pairs)
                merged.append((gap * gap).multiply_add(rows / 2, left + right))
        return merged

    def merge_all(self, summaries: Sequence[Summary], rows: int) -> Summary:
        """Of summaries of `rows` each, whose number is a power of two."""
        if len(summaries) == 1:
            return summaries[0]
        pairs = zip(summaries[::2], summaries[1::2], strict=True)
        return self.merge_all([self.merge(a, b, rows) for a, b in pairs], 2 * rows)

    def merge_across(self, summary: Summary, rows: int, distance: int, count: int) -> Summary:
        """Of the summaries in `count` threads of a subgroup that are `distance` apart."""
        while count > 1:
            others = [
                x.builder.pack([x.builder.exchange(x[n], distance) for n in range(x.lanes)])
                for x in summary
            ]
            summary = self.merge(summary, others, rows)
            rows, distance, count = 2 * rows, 2 * distance, count // 2
        return summary
