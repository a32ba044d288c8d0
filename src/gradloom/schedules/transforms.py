"""Winograd's transforms: L x Lᵀ, for a small square x in registers and a constant matrix L."""

from collections.abc import Callable, Iterator, Sequence

from gradloom.kernel.index import Index
from gradloom.kernel.values import Value

Constants = Sequence[Sequence[float]]


def transformed(
    matrix: Constants, load: Callable[[Index, Index], Value]
) -> Iterator[tuple[Index, Index, Value]]:
    """Each (row, column, element) of the result, from x as load(row, column)."""
    side = [Index(number) for number in range(len(matrix[0]))]
    columns = [_times(matrix, [load(y, x) for y in side]) for x in side]
    for y, row in enumerate(zip(*columns, strict=True)):
        for x, value in enumerate(_times(matrix, row)):
            yield Index(y), Index(x), value


def _times(matrix: Constants, vector: Sequence[Value]) -> list[Value]:
    """Rows for the points p and -p differ only in the signs of their odd terms, and share sums."""
    results: list[Value] = []
    for number, row in enumerate(matrix):
        mirrored = tuple(-factor if at % 2 else factor for at, factor in enumerate(row))
        is_first, is_second = (mirrored in rows for rows in (matrix[number + 1 :], matrix[:number]))
        if not (is_first or is_second) or mirrored == row:
            results.append(_dot(row, vector))
            continue
        # The builder computes equal values once, so the second row reuses the first one's sums.
        first = row if is_first else mirrored
        even, odd = (_dot(first[start::2], vector[start::2]) for start in (0, 1))
        results.append(even + odd if is_first else even - odd)
    return results


def _dot(factors: Sequence[float], vector: Sequence[Value]) -> Value:
    """A dot product with constants, which spends no instruction on a zero or a one."""
    terms = [(factor, value) for factor, value in zip(factors, vector, strict=True) if factor]
    (factor, total), *others = sorted(terms, key=lambda term: term[0] != 1)
    total = total if factor == 1 else total * factor
    for factor, value in others:
        total = value.multiply_add(factor, total)
    return total
