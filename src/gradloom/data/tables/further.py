"""Makes the data set for training a saved model further. No row that it has learnt validates."""

import dataclasses
from typing import Literal, cast

import numpy as np

from gradloom.data.tables.assembly import Encoding, TableDataset, assemble, encode
from gradloom.data.tables.inference import Decision
from gradloom.data.tables.learning import SplitOptions
from gradloom.data.tables.named_columns import Table
from gradloom.data.tables.preprocessing import TablePreprocessing
from gradloom.data.tables.row_keys import RowFilter, is_beyond_chance, trained_on
from gradloom.data.tables.split_record import Split
from gradloom.data.tables.splits import RANDOM, Division, Rule, at_random, divide, inferred_rules
from gradloom.data.tables.survey import Input, Survey
from gradloom.data.tables.wording import counted
from gradloom.dtypes import Array
from gradloom.errors import DataError

_UNKNOWN_ROWS = (
    "Warning: The model's file does not say which rows it was trained on. If some are in this "
    "table, the score flatters it: give --validation-data rows that it has never seen."
)


def encode_again(
    found: Table, preprocessing: TablePreprocessing, options: SplitOptions
) -> TableDataset:
    own, earlier = encode(found, preprocessing), preprocessing.split
    answers, count = own.answers, len(own.answers.positions)
    pairs = zip(preprocessing.columns, own.values, strict=True)
    inputs = {found.require(column.name): Input(column.type, values) for column, values in pairs}
    targets = [found.require(target.name) for target in preprocessing.targets]
    survey = Survey(
        found, targets, answers.positions, answers.strata, inputs, preprocessing.spelling
    )

    start = earlier.trained_at_start(own.values, answers) if earlier else np.zeros(0, bool)
    spares_refit = options.validation_data is not None or not _has_refit_rows(own, earlier, start)
    if earlier and spares_refit:
        earlier = dataclasses.replace(earlier, trained=earlier.learnt, refit=None)
    filters, is_trained = _trained_rows(own, earlier, start)
    warnings = [] if filters or options.validation_data is not None else [_UNKNOWN_ROWS]
    fraction, seed = options.fraction, options.seed
    stored = _stored_rule(found, earlier) if earlier and earlier.held_out else None
    if earlier and len(start) == count:  # the same table holds out the same rows again
        fraction, seed, stored = earlier.fraction, earlier.seed, stored or RANDOM

    if options.validation_data is not None:
        rule, division = Rule("file"), Division.of_everything(count)
    elif options.as_older_run:
        rule, division = RANDOM, at_random(answers.strata, fraction, seed)
    else:
        originals = own.keys.originals()
        rule = options.rule(survey) or stored or inferred_rules(survey, originals)[0]
        division = divide(survey, rule, fraction, seed, originals, is_trained)
    if rule.kind != "file" and not (len(division.held_out) and len(division.train)):
        raise _nothing_to_validate(found, is_trained)
    dataset = assemble(
        own,
        preprocessing,
        {c.name: Decision(c.type, "as the model has it") for c in preprocessing.columns},
        rule,
        division,
        seed,
        earlier=filters,
        validation_data=options.validation_data,
        warnings=warnings,
    )
    return dataclasses.replace(dataset, spares_refit=spares_refit)


def _has_refit_rows(own: Encoding, earlier: Split | None, start: Array) -> bool:
    """Whether this table has the rows that were held out earlier, and then learnt in a refit."""
    if len(start) or earlier is None or earlier.refit is None:
        return bool(len(start))
    return is_beyond_chance([earlier.refit], own.keys, earlier.refit.holds(own.keys))


def _trained_rows(
    own: Encoding, earlier: Split | None, start: Array
) -> tuple[tuple[RowFilter, ...], Array]:
    """Filters of all that the model has learnt, and whether each row of this table is among it.

    `start` says that exactly for the first rows, whereas a filter also claims a few new ones.
    """
    filters = earlier.trained if earlier else ()
    is_trained = trained_on(filters, own.keys)
    if len(start):
        assert earlier is not None
        if earlier.has_one_table:  # so the rows that were added to it are new
            is_trained[:] = False
        is_trained[: len(start)] = start
        filters = filters or (RowFilter.of(own.keys, np.flatnonzero(start)),)
    elif is_trained.mean() > 0.95 and not own.keys.rows_are_unique:
        is_trained[:] = False  # a few coarse columns cannot tell new rows from old ones
    return filters, is_trained


def _stored_rule(found: Table, earlier: Split) -> Rule | None:
    columns = [found.find(name) for name in earlier.columns]
    if earlier.rule == "file" or None in columns:
        return None
    kind = cast(Literal["random", "time", "group"], earlier.rule)
    return Rule(kind, tuple(column for column in columns if column is not None))


def _nothing_to_validate(found: Table, is_trained: Array) -> DataError:
    if not is_trained.any():
        return DataError(
            f"{found.name} has only {counted(len(is_trained), 'row')} with a target, too few to "
            "hold some out. Add more rows, or give --validation-data (validation_data=) a file."
        )
    return DataError(
        f"The model has already learnt from the rows of {found.name}, so none is left to validate "
        "on. Add new rows, give --validation-data (validation_data=) a file of them, or train a "
        "new model."
    )
