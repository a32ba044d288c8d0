"""All that was inferred about a table, in lines to print."""

import numpy as np

from gradloom.data.tables.inference import FEW_VALUES, Decision
from gradloom.data.tables.named_columns import Table
from gradloom.data.tables.numbers import spelled_number
from gradloom.data.tables.preprocessing import TablePreprocessing
from gradloom.data.tables.targets import Answers, NumberTarget, OneTarget
from gradloom.data.tables.wording import counted, escaped, listed, option, shown
from gradloom.dtypes import Array

_MOST_COLUMNS = 40  # of more, those that are plain numbers are only counted
_WIDEST_NAME = 32


def describe(
    table: Table,
    preprocessing: TablePreprocessing,
    answers: Answers,
    sizes: tuple[int, int],
    decisions: dict[str, Decision],
) -> str:
    """`sizes` are the numbers of rows that train and that validate."""
    lines = [
        f"Read {counted(len(table), 'row')} and {len(table.names):,} columns from {table.name}.",
        *map(_task, preprocessing.targets, answers.each_target),
        *_columns(decisions),
        *table.notes,
    ]
    if len(answers.positions) < len(table):
        lines.append(_left_out(table, preprocessing.targets, answers))
    lines.append(
        f"{sizes[0]:,} rows train and {sizes[1]:,} validate, with "
        f"{counted(preprocessing.features, 'feature')} each."
    )
    return "\n".join(lines)


def _task(target: OneTarget, values: Array) -> str:
    """`values` are the numbers, or the class ids."""
    name = shown(target.name)
    if isinstance(target, NumberTarget):
        least, most = spelled_number(values.min()), spelled_number(values.max())
        line = f"Regression of {name}, from {least} to {most}."
        if not (values % 1).any() and len(np.unique(values[:10_000])) <= 4 * FEW_VALUES:
            line += f" If these are classes, pass {option('task', 'classification')}."
        return line
    labels = target.labels
    counts = np.bincount(values.astype(np.intp), minlength=len(labels)).tolist()
    classes = [f"{shown(label)} ({count:,})" for label, count in zip(labels, counts, strict=True)]
    line = f"Classification of {name} into {len(labels):,} classes: {listed(classes, 10)}."
    if len(labels) > 2 and type(labels[0]) is int:
        line += f" If these are amounts, pass {option('task', 'regression')}."
    return line


def _columns(decisions: dict[str, Decision]) -> list[str]:
    numbers = [name for name, decision in decisions.items() if decision.type == "number"]
    unlisted = set(numbers[_MOST_COLUMNS // 2 :] if len(decisions) > _MOST_COLUMNS else ())
    width = min(max(map(len, decisions)), _WIDEST_NAME)
    lines = [
        f"  {escaped(name):<{width}}  {decision.type:<10}  {decision.details}".rstrip()
        for name, decision in decisions.items()
        if name not in unlisted
    ]
    return lines + [f"  and {len(unlisted):,} more columns of numbers"] * bool(unlisted)


def _left_out(table: Table, targets: tuple[OneTarget, ...], answers: Answers) -> str:
    is_left_out = np.ones(len(table), bool)
    is_left_out[answers.positions] = False
    positions = np.flatnonzero(is_left_out)
    words = table.cells(table.require(targets[0].name)).take(positions).words().distinct
    spelled = [shown(word) for word in sorted(words) if word and len(targets) == 1]
    written = f", written {listed(spelled, 5)}" if spelled else ""
    lack = "without a target" if len(targets) == 1 else "with a target missing"
    rows = listed([str(row) for row in table.rows[positions[:5]]]) + ", ..." * (len(positions) > 5)
    return (
        f"Left out {counted(len(positions), 'row')} {lack}{written} "
        f"(row{'s' * (len(positions) > 1)} {rows})."
    )
