"""`gl.data.table`."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradloom.data.dataset import Dataset
from gradloom.data.splitting import held_out_fraction
from gradloom.data.tables.description import describe
from gradloom.data.tables.features import Features
from gradloom.data.tables.form import Form, counted, listed, option, shown
from gradloom.data.tables.inference import FITTERS, Decision, decide
from gradloom.data.tables.named_columns import Table
from gradloom.data.tables.numbers import typical_size
from gradloom.data.tables.preprocessing import Split, TablePreprocessing, fingerprint, split_rows
from gradloom.data.tables.reading import read_table
from gradloom.data.tables.side_texts import thinned
from gradloom.data.tables.spelling import USUAL_MISSING, Spelling, folded
from gradloom.data.tables.stored import to_json
from gradloom.data.tables.targets import Answers, NumberTarget, Target
from gradloom.data.tables.task import TASKS, Classes, read_target
from gradloom.dtypes import Array
from gradloom.errors import DataError, UsageError

# A small table needs every row to learn from, so a tenth is held out, unless that is too few.
_FEWEST_HELD_OUT = 15


@dataclass(frozen=True)
class TableDataset(Dataset):
    preprocessing: TablePreprocessing


def table(
    source: Any,
    target: str | None = None,
    *,
    task: str | None = None,
    ignore: str | Iterable[str] = (),
    types: Mapping[str, str] | None = None,
    missing: str | Iterable[str] | None = None,
    keep_case: bool = False,
    validation: float | None = None,
    seed: int = 0,
    preprocessing: TablePreprocessing | None = None,
    sheet: str | int | None = None,
    header_row: int | None = None,
    delimiter: str | None = None,
    encoding: str | None = None,
    decimal: str | None = None,
    date_order: str | None = None,
) -> TableDataset:
    """A CSV file, a workbook or a data frame as data to predict the column `target` from.

    The result's `description` says what was inferred, and the arguments override it. With a
    model's `preprocessing`, the table is encoded as that model needs. docs/tables.md has the rest.
    """
    form = Form(sheet, header_row, delimiter, encoding, decimal, date_order)
    if task not in (None, *TASKS):
        raise UsageError(f"--task (task=) is {' or '.join(TASKS)}, but got {task!r}.")
    if validation is not None and not (isinstance(validation, float) and 0 < validation < 1):
        raise UsageError(
            f"--validation (validation=) is a share of the rows between 0 and 1, such as 0.2, but "
            f"got {validation!r}."
        )
    ignored = [str(name) for name in _several(ignore)]
    if preprocessing is not None:
        _require_unchanged(preprocessing, target, task, bool(ignored or types or missing))
        return _encode_again(preprocessing.read(source, form), preprocessing, validation, seed)

    types = {str(name): kind for name, kind in (types or {}).items()}
    named = [] if target is None else [str(target), *ignored, *types]
    found = read_table(source, form, named)
    if target is None:
        raise UsageError(
            f"Say which column of {found.name} to predict, such as "
            f"{option('target', found.names[-1])}. {found.listing()}"
        )
    words = USUAL_MISSING if missing is None else [folded(str(w)) for w in _several(missing)]
    spelling = Spelling(tuple(words), bool(keep_case))
    target_column = _target_column(found, str(target))
    chosen = _chosen_types(found, target_column, ignored, types)
    return _learn(found, target_column, chosen, spelling, task, validation, seed)


def _several(values: Any) -> list[Any]:
    return (
        list(values) if isinstance(values, Iterable) and not isinstance(values, str) else [values]
    )


def _target_column(found: Table, target: str) -> int:
    column = found.require(target)
    if found.header[column] and found.header.count(found.header[column]) > 1:
        raise DataError(
            f"{found.name} has more than one column named {shown(target)}. Rename or remove all "
            "but the one to predict."
        )
    return column


def _chosen_types(
    found: Table, target: int, ignored: list[str], types: dict[str, str]
) -> dict[int, str]:
    for name, kind in types.items():
        if kind not in FITTERS:
            raise UsageError(
                f"A column's type is one of {', '.join(FITTERS)}, but {shown(name)} got {kind!r}."
            )
    chosen = {found.require(name): kind for name, kind in types.items()}
    chosen |= dict.fromkeys(found.require_all(ignored), "ignored")
    if target in chosen:
        raise UsageError(
            f"{shown(found.names[target])} is the target, so --ignore and --type do not apply to "
            f"it. {option('task', 'classification')} or --task regression says what it is."
        )
    return chosen


def _learn(
    found: Table,
    target_column: int,
    chosen: dict[int, str],
    spelling: Spelling,
    task: str | None,
    validation: float | None,
    seed: int,
) -> TableDataset:
    read = read_target(found, target_column, spelling, task)
    target: Target
    if isinstance(read, Classes):
        target, answers = read
        fraction, train, held_out = _split(found, answers.targets, validation, seed)
    else:
        values = read.values[~np.isnan(read.values)]
        fraction, train, held_out = _split(found, values, validation, seed)
        mean, deviation = float(values[train].mean()), float(values[train].std()) or 1.0
        name = found.names[target_column]
        target = NumberTarget(name, mean, deviation, read.style, typical_size(values[train]))
        answers = target.among(read.values)

    training_rows = answers.positions[train]
    inputs = {at: chosen.get(at) for at in range(len(found.names)) if at != target_column}
    by_column = decide(found, inputs, training_rows, spelling)
    others = [d for d in by_column.values() if d.column and d.type != "text"]
    for column, decision in by_column.items():
        if others and decision.type == "text" and column not in chosen:
            by_column[column] = thinned(decision, others, training_rows, answers.targets[train])
    decisions = {found.names[column]: decision for column, decision in by_column.items()}
    used = [decision for decision in decisions.values() if decision.column]
    if not used:
        raise _no_inputs(found, decisions)
    columns, read_values = tuple(d.column for d in used), [d.values for d in used]
    split = Split(fraction, int(seed), fingerprint(read_values, answers))
    stored = to_json((columns, target, spelling.missing, spelling.keep_case, split))
    preprocessing = TablePreprocessing(*stored)
    return _dataset(found, preprocessing, read_values, answers, train, held_out, decisions)


def _split(
    found: Table, targets: Array, validation: float | None, seed: int
) -> tuple[float, Array, Array]:
    fraction = validation or held_out_fraction(len(targets), _FEWEST_HELD_OUT)
    train, held_out = split_rows(targets, fraction, seed)
    if not len(held_out):
        raise DataError(
            f"{found.name} has only {counted(len(targets), 'row')} with a target"
            f"{'' if targets.dtype.kind == 'f' else ' and no class twice'}, so none can be held "
            "out to validate on. Add more rows."
        )
    return fraction, train, held_out


def _no_inputs(found: Table, decisions: dict[str, Decision]) -> DataError:
    if not decisions:
        return DataError(
            f"{found.name} has only the one column {shown(found.names[0])}, and none to predict it "
            f"from. If it has more, say what separates them, as in {option('delimiter', ';')}."
        )
    reasons = [f"{shown(name)} ({d.details or d.type})" for name, d in decisions.items()]
    return DataError(
        f"{found.name} has no column to learn from: {listed(reasons)}. Add one, or insist on a "
        f"type, as in {option('types', {next(iter(decisions)): 'text'})}."
    )


def _require_unchanged(
    preprocessing: TablePreprocessing, target: str | None, task: str | None, has_choices: bool
) -> None:
    if not isinstance(preprocessing, TablePreprocessing):
        raise UsageError(
            f"preprocessing is that of a model trained on a table, but got {preprocessing!r}."
        )
    name = preprocessing.target.name
    is_same = folded(str(target or name)) == folded(name) and task in (None, preprocessing.task)
    if has_choices or not is_same:
        raise UsageError(
            f"The model does {preprocessing.task} of {shown(name)}, and its columns are settled. "
            "Leave out --target, --task, --ignore, --type and --missing, or train a new model."
        )


def _encode_again(
    found: Table, preprocessing: TablePreprocessing, validation: float | None, seed: int
) -> TableDataset:
    answers, values = preprocessing.answers_in(found), preprocessing.values_in(found)
    if preprocessing.labels is not None and answers.targets.min() < 0:
        position = answers.positions[answers.targets.argmin()]
        raise DataError(
            f"{found.quote(found.require(preprocessing.target.name), position)} is a class that "
            "the model has no output for. Correct it, or train a new model."
        )
    mark, earlier = fingerprint(values, answers), preprocessing.split
    if earlier and earlier.fingerprint == mark:  # or rows once trained on would validate
        validation, seed = earlier.fraction, earlier.seed
    strata = answers.values if preprocessing.labels is None else answers.targets
    fraction, train, held_out = _split(found, strata, validation, seed)
    config = preprocessing.to_config() | {"split": to_json(Split(fraction, int(seed), mark))}
    renewed = TablePreprocessing(*(config[field] for field in preprocessing.fields))
    decisions = {c.name: Decision(c.type, "as the model has it") for c in preprocessing.columns}
    return _dataset(found, renewed, values, answers, train, held_out, decisions)


def _dataset(
    found: Table,
    preprocessing: TablePreprocessing,
    values: list[Any],
    answers: Answers,
    train: Array,
    held_out: Array,
    decisions: dict[str, Decision],
) -> TableDataset:
    features, count = Features(preprocessing.columns, values), len(answers.positions)
    training, validating = (
        features.examples(answers.positions[part], answers.targets[part], count, found.rows)
        for part in (train, held_out)
    )
    description = describe(found, preprocessing, answers, len(held_out), decisions)
    return TableDataset(training, validating, preprocessing, description)
