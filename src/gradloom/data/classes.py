"""Whether numbers that are to be predicted are classes or amounts.

In an array, whole numbers are usually class ids. In a table they are usually counts, so
`tables/task.py` asks for more evidence, and finds some in the column's name.
"""

import numpy as np

from gradloom.dtypes import Array, is_float

_SURELY_CLASSES = 20  # as few distinct whole numbers as this are no amount


def are_whole(values: Array) -> bool:
    return not is_float(values.dtype) or bool((values == values.round()).all())


def may_be_classes(distinct: Array, rows: int) -> bool:
    """Whole numbers, most of which come several times."""
    return are_whole(distinct) and 2 * len(distinct) <= rows


def is_numbering(distinct: Array, firsts: tuple[int, ...] = (0, 1)) -> bool:
    """Whether sorted whole numbers count up without a gap."""
    first, last = float(distinct[0]), float(distinct[-1])
    return first in firsts and last - first + 1 == len(distinct)


def are_class_ids(targets: Array, firsts: tuple[int, ...] = (0, 1)) -> bool:
    """For the targets of a NumPy file, [rows] or [rows, ...]."""
    if targets.size != len(targets):
        return False
    distinct = np.unique(targets)
    are_few_or_numbered = len(distinct) <= _SURELY_CLASSES or is_numbering(distinct, firsts)
    return may_be_classes(distinct, len(targets)) and are_few_or_numbered


def strata_of(targets: Array | None, rows: int) -> Array:
    """The groups that each give their share of the held-out rows of a NumPy file.

    A saved model finds its held-out rows again by this rule, so it may never change.
    """
    if targets is not None and are_class_ids(targets, firsts=(0,)):
        return np.ravel(targets)
    return np.zeros(rows, np.uint8)
