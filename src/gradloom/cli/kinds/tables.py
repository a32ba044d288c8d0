"""A table: CSV, Parquet, JSON or a workbook."""

import dataclasses
import math
from typing import Any

import numpy as np

from gradloom import nn
from gradloom.cli.answers import Answers, Columns, answer
from gradloom.cli.flags import DataFlags, EvaluateFlags, PredictFlags, TrainFlags
from gradloom.cli.kinds.kind import Kind
from gradloom.cli.output import tell
from gradloom.cli.resuming import checkpoint_path, resumed_settings
from gradloom.data.arrays.examples import Subset
from gradloom.data.classes import are_whole
from gradloom.data.tables import (
    ReadOptions,
    Table,
    TablePreprocessing,
    is_table_path,
    plain_numbers,
    table,
)
from gradloom.data.tables.learning import AS_OLDER_RUN
from gradloom.data.tables.numbers import read_numbers
from gradloom.data.tables.targets import Answers as TableAnswers
from gradloom.data.tables.wording import counted
from gradloom.dtypes import Array
from gradloom.errors import DataError, UsageError
from gradloom.formats.inputs import input_form, takes_ids
from gradloom.models.table_ensemble import TableEnsemble
from gradloom.recipes.evaluation import Evaluation, score_raw
from gradloom.recipes.job import Job
from gradloom.recipes.logits import before_softmax
from gradloom.recipes.plain import plain_job
from gradloom.recipes.saved import wrong_data
from gradloom.recipes.table.evaluation import evaluate_rows
from gradloom.recipes.table.notes import before_refit
from gradloom.recipes.table.recipe import NETWORKS, table_recipe
from gradloom.train.prediction import predict

_READ_OPTIONS = tuple(field.name for field in dataclasses.fields(ReadOptions))
_CHOICES = (
    "target",
    "task",
    "ignore",
    "missing",
    "keep_case",
    "validation",
    "split",
    "validation_data",
    "folds",
)
# A checkpoint without this setting is from before a table's rows were examined for their split.
_SPLIT_SETTING = "the split"
_ENCODER_SETTING = "the sentence encoder"  # of the runs that use it
_BATCH_SIZE = 128


class Tables(Kind):
    name = "a table"
    own_flags = (
        *_READ_OPTIONS,
        *_CHOICES,
        "type",
        "keep",
        "refit",
        "no_refit",
        "encoder",
        "no_encoder",
    )

    def recognises(self, flags: DataFlags, model: nn.Module | None) -> bool:
        """By its suffix, or else by what is asked of it."""
        is_for_tables = model is not None and isinstance(model.preprocessing, TablePreprocessing)
        return (
            is_table_path(flags.data)
            or is_for_tables
            or bool(flags.given(["target", *_READ_OPTIONS]))
        )

    def job(self, flags: TrainFlags) -> Job:
        saved = self.saved_model(flags, list(NETWORKS))
        if saved is not None and saved.preprocessing is None:
            x, y = _plain_examples(flags, saved, flags.ignore or [])
            flags.refuse_without_preprocessing()
            parts = {"train": Subset(x, y[:, None], np.arange(len(x)))}
            return plain_job(
                saved, str(flags.model), parts, flags.data, flags.seed, flags.overrides
            )
        choices, resumed = flags.given([*_CHOICES, *_READ_OPTIONS]), resumed_settings(flags)
        is_older_run = resumed is not None and _SPLIT_SETTING not in resumed
        if is_older_run and flags.validation_data is None:
            choices["split"] = AS_OLDER_RUN
        if flags.encoder or flags.no_encoder:
            choices["encoder"] = flags.encoder
        elif resumed is not None and saved is None and _ENCODER_SETTING not in resumed:
            choices["encoder"] = False  # the run may have begun without a network
        dataset = table(
            flags.data,
            types=_types(flags.type),
            seed=flags.seed,
            preprocessing=None if saved is None else _preprocessing(saved, flags),
            **choices,
        )
        refit = flags.refit if flags.refit or flags.no_refit else None
        recipe = table_recipe(dataset, flags.model if saved is None else saved, refit=refit)
        if flags.resume and flags.out is not None:
            recipe.follow(checkpoint_path(flags.out))
        job, split = recipe.job(flags.overrides), dataset.preprocessing.split
        settings: dict[str, Any] = (
            {} if is_older_run or split is None else {_SPLIT_SETTING: split.rule}
        )
        if dataset.preprocessing.encoder:
            settings[_ENCODER_SETTING] = "used"
        return dataclasses.replace(
            job,
            name=job.name if saved is None else str(flags.model),
            settings=settings,
        )

    def evaluation(self, flags: EvaluateFlags, model: nn.Module) -> Evaluation:
        if model.preprocessing is None:
            x, y = _plain_examples(flags, model, [])
            subject = flags.describe_part(counted(len(x), "row"), is_held_out=False)
            return score_raw(subject, model, x, y, flags.data, **flags.running)
        preprocessing = _preprocessing(model, flags)
        found = preprocessing.read(flags.data, _read_options(flags))
        own = [found.find(target.name) for target in preprocessing.targets]
        if flags.target is not None and not set(found.require_all([flags.target])) <= set(own):
            flags.refuse(["target"], f"differs from the model's, {preprocessing.target.name!r}")
        truth, split = preprocessing.truth(found), preprocessing.split
        is_held_out = truth.held_out is not None and not flags.all
        has_refit = is_held_out and isinstance(model, TableEnsemble) and model.has_refit
        is_undone = has_refit and isinstance(model, TableEnsemble) and model.undo_refit()
        outputs = _outputs(model, preprocessing, found, flags)[truth.positions]
        tell(*found.notes)
        if without_target := len(found) - len(truth.positions):
            tell(f"Rows left out for having no {preprocessing.target.name!r}: {without_target:,}.")

        part = truth.held_out if is_held_out else slice(None)
        rows = TableAnswers(truth.positions[part], truth.values[part], truth.targets[part])
        subject = flags.describe_part(counted(len(rows.positions), "row"), is_held_out=is_held_out)
        if is_held_out and split and (split.scores or is_undone):
            tell(before_refit(split))
            if split.scores:
                return Evaluation(subject, {x.name: x.value for x in split.scores})
        trained = len(rows.positions) if has_refit and not is_undone else truth.trained
        if trained and not flags.all:
            tell(
                f"Warning: The model was trained on about {trained:,} of these rows, so the "
                "scores flatter it."
            )
        evaluation, warnings = evaluate_rows(subject, preprocessing, rows, outputs[part])
        tell(*warnings)
        return evaluation

    def answers(self, flags: PredictFlags, model: nn.Module) -> Answers:
        inputs: Table | Array
        if model.preprocessing is None:
            inputs, found = _plain_inputs(flags, model, leave_out=flags.keep or [])
        else:
            inputs = found = _preprocessing(model, flags).read(flags.data, _read_options(flags))
        answers = answer(model, inputs, flags, {"row": found.rows, **_kept(found, flags)})
        tell(*found.notes)
        return answers


def _read_options(flags: DataFlags) -> ReadOptions:
    return ReadOptions(**flags.given(_READ_OPTIONS))


def _types(entries: list[str] | None) -> dict[str, str]:
    for entry in entries or ():
        if "=" not in entry:
            raise UsageError(f"--type is COLUMN=TYPE, as in zip=category, but got {entry}.")
    pairs = (entry.rpartition("=") for entry in entries or ())
    return {column: kind.strip() for column, _, kind in pairs}


def _preprocessing(
    model: nn.Module, flags: TrainFlags | EvaluateFlags | PredictFlags
) -> TablePreprocessing:
    if not isinstance(model.preprocessing, TablePreprocessing):
        raise wrong_data(model, str(flags.model), f"{flags.data} is a table")
    return model.preprocessing


def _outputs(
    model: nn.Module, preprocessing: TablePreprocessing, found: Table, flags: DataFlags
) -> Array:
    network = before_softmax(model)
    batches = ((x, None) for x in preprocessing.batches(found, flags.batch_size or _BATCH_SIZE))
    # A plain function has no preprocessing, which would turn the outputs into answers.
    outputs: Array = predict(network.__call__, batches, **flags.running)
    return outputs


def _kept(found: Table, flags: PredictFlags) -> Columns:
    is_typed = flags.out is not None and flags.out.suffix.lower() == ".xlsx"
    columns: Columns = {}
    for column in found.require_all(flags.keep or ()):
        title = found.names[column]
        numbers = found.numbers(title) if is_typed else None
        cells = found.texts(title) if numbers is None else numbers
        columns["input_row" if title == "row" else title] = cells
    return columns


def _plain_inputs(flags: DataFlags, model: nn.Module, leave_out: list[str]) -> tuple[Array, Table]:
    """For a model without preprocessing, every other column is an input, in order."""
    numbers, found = plain_numbers(flags.data, _read_options(flags), leave_out)
    form = input_form(model)
    if form is not None and not form.is_sequence:
        if numbers.shape[1] != math.prod(form.shape):
            raise DataError(
                f"The model takes {math.prod(form.shape):,} numbers a row, but {flags.data} has "
                f"{numbers.shape[1]:,} columns of inputs. It has no preprocessing, so all columns "
                "count, in order, but those named by --keep, --ignore or --target."
            )
        numbers = numbers.reshape(len(numbers), *form.shape)
    if takes_ids(model) and are_whole(numbers):
        return numbers.astype(np.int32), found
    return numbers, found


def _plain_examples(
    flags: TrainFlags | EvaluateFlags, model: nn.Module, ignored: list[str]
) -> tuple[Array, Array]:
    target = flags.sole_target
    if target is None:
        raise UsageError(
            f"{flags.model} does not say which column of {flags.data} has the true answers. Add "
            "--target COLUMN."
        )
    inputs, found = _plain_inputs(flags, model, leave_out=[target, *ignored])
    targets = read_numbers(found, found.require(target), ()).values
    if not np.isfinite(targets).all():
        raise DataError(
            f"{flags.model} has no labels, so the column {target!r} needs a number in every "
            "cell. Number the classes from 0, in the order of the model's outputs."
        )
    return inputs, targets
