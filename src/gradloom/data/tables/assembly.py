"""Puts a table's data set together, once its columns are read and its rows divided."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from gradloom.data.dataset import Dataset
from gradloom.data.tables.columns import Column
from gradloom.data.tables.description import describe
from gradloom.data.tables.features import Features
from gradloom.data.tables.folds import Fold
from gradloom.data.tables.inference import Decision
from gradloom.data.tables.named_columns import Table
from gradloom.data.tables.preprocessing import TablePreprocessing
from gradloom.data.tables.row_keys import RowFilter, RowKeys, is_beyond_chance, packed, trained_on
from gradloom.data.tables.split_record import Split, fingerprint
from gradloom.data.tables.splits import Division, Rule, describe_rule
from gradloom.data.tables.targets import Answers, ClassTarget
from gradloom.data.tables.wording import counted, option, shown
from gradloom.dtypes import Array
from gradloom.errors import DataError


class Refit(NamedTuple):
    """What the model needs in order to learn the held-out rows too."""

    examples: Callable[[], Any]  # makes data for `gl.fit` of all the rows
    preprocessing: TablePreprocessing  # that encodes those, and records that all are learnt


class OtherUse(NamedTuple):
    """Another plausible use of the model, which another split measures."""

    name: str  # "known" or "unseen"
    columns: tuple[str, ...]  # whose values are known or unseen
    dataset: Callable[[], "TableDataset"]


@dataclass(frozen=True)
class TableDataset(Dataset):
    preprocessing: TablePreprocessing
    notes: tuple[str, ...] = ()  # the lines of `description` that the score must be read with
    clusters: Array | None = field(default=None, repr=False)  # as `Division` has them
    refit: Refit | None = field(default=None, repr=False)
    other_use: OtherUse | None = field(default=None, repr=False)
    # Makes the data set of one fold of a cross-validation, with scales and vocabularies of its own.
    for_fold: Callable[[Fold], "TableDataset"] | None = field(default=None, repr=False)
    fold_count: int = 0  # that the user has asked for
    # Whether a model's earlier refit has learnt none of these validation rows, and so may stay.
    spares_refit: bool = False
    copies: float = 0.0  # after a random split, the share of rows that repeat an earlier one

    def folds(self) -> Iterator["TableDataset"]:
        for number in range(self.fold_count):
            assert self.for_fold is not None
            yield self.for_fold(Fold(number, self.fold_count))


class Encoding(NamedTuple):
    """A table as a model's columns read it."""

    table: Table
    values: list[Any]
    answers: Answers
    keys: RowKeys


def encode(found: Table, preprocessing: TablePreprocessing) -> Encoding:
    answers, values = preprocessing.answers_in(found), preprocessing.values_in(found)
    for target, ids in zip(preprocessing.targets, answers.each_target, strict=True):
        if isinstance(target, ClassTarget) and ids.min() < 0:
            raise DataError(
                f"{found.quote(found.require(target.name), answers.positions[ids.argmin()])} is a "
                "class that the model has no output for. Correct it, or train a new model on rows "
                "that have it."
            )
    return Encoding(found, values, answers, RowKeys(values, answers))


def assemble(
    own: Encoding,
    preprocessing: TablePreprocessing,
    decisions: dict[str, Decision],
    rule: Rule,
    division: Division,
    seed: int,
    *,
    earlier: tuple[RowFilter, ...] = (),
    validation_data: Any = None,
    refit_columns: Iterable[Column] = (),
    warnings: Sequence[str] = (),
) -> TableDataset:
    """`preprocessing` gets a record of this split, in which `earlier` are the earlier runs' rows.

    `refit_columns` replace those of the same names once the model learns the latest rows too.
    """
    found, answers, count = own.table, own.answers, len(own.answers.positions)
    is_held_out = np.zeros(count, bool)
    is_held_out[division.held_out] = True
    before, mark = preprocessing.split, fingerprint(own.values, answers)
    split = Split(
        division.fraction,
        int(seed),
        mark,
        rule.kind,
        tuple(found.names[column] for column in rule.columns),
        packed(is_held_out),
        _with_rows(earlier, own.keys, division.train),
        has_one_table=before is None or (before.has_one_table and before.fingerprint == mark),
    )
    preprocessing = preprocessing.with_split(split)
    source, rows, clusters = own, division.held_out, division.clusters
    if validation_data is None:
        subject = describe_rule(rule, found.names, clusters)
        line = f"Validating on {subject}."
        if rule.kind != "random":
            line += f" For rows drawn at random, pass {option('split', 'random')}."
    else:
        source = encode(preprocessing.read(validation_data, found.options), preprocessing)
        rows = clusters = _untrained_rows(source, own, earlier)
        found.notes += source.table.notes
        line = f"Validating on {source.table.name}."

    def examples(
        encoding: Encoding, part: Array, known: TablePreprocessing = preprocessing
    ) -> Callable[[], Any]:
        positions, targets = encoding.answers.positions[part], encoding.answers.targets[part]
        features = Features(known.columns, encoding.values)
        return functools.partial(features.examples, positions, targets, count, encoding.table.rows)

    refit = None
    if rule.kind != "file":
        # A filter that numbers equal rows must count the training rows too.
        rest = RowFilter.of(own.keys, rows if own.keys.inputs_are_unique else np.arange(count))
        final = preprocessing.with_split(
            dataclasses.replace(split, trained=(*split.trained, rest))
            if rule.kind == "time"
            else dataclasses.replace(split, refit=rest)
        )
        changed = {column.name: column for column in refit_columns}
        final.columns = tuple(changed.get(column.name, column) for column in final.columns)
        refit = Refit(examples(own, np.arange(count), final), final)
    notes = (line, *warnings)
    sizes = len(division.train), len(rows)
    description = "\n".join([describe(found, preprocessing, answers, sizes, decisions), *notes])
    train, validation = examples(own, division.train)(), examples(source, rows)()
    originals = own.keys.originals() if rule.kind == "random" else None
    copies = 0.0 if originals is None else float(np.mean(originals != np.arange(count)))
    return TableDataset(
        train, validation, preprocessing, description, notes, clusters, refit, copies=copies
    )


def _with_rows(earlier: tuple[RowFilter, ...], keys: RowKeys, rows: Array) -> tuple[RowFilter, ...]:
    """A new filter needs only the rows that no earlier one claims, unless it counts equal rows."""
    if earlier and keys.inputs_are_unique:
        rows = rows[~trained_on([x for x in earlier if not x.counts_rows], keys)[rows]]
    added = [RowFilter.of(keys, rows)] if len(rows) else []
    return tuple(dict.fromkeys([*earlier, *added]))


def _untrained_rows(other: Encoding, own: Encoding, earlier: Sequence[RowFilter]) -> Array:
    """The rows of a validation file that neither this run nor an earlier one trains on."""
    is_trained = np.zeros(len(other.answers.positions), bool)
    if own.keys.rows_are_unique:
        is_trained = np.isin(other.keys.of_rows, own.keys.of_rows)
        if is_beyond_chance(earlier, other.keys, claimed := trained_on(earlier, other.keys)):
            is_trained |= claimed
    if is_trained.all():
        raise DataError(
            f"The model trains on every row of {other.table.name}, so a score on them would "
            "flatter it. Give --validation-data other rows, or leave it out."
        )
    if is_trained.any():
        other.table.note(
            f"Left out {counted(int(is_trained.sum()), 'row')} of {other.table.name} that the "
            "model also trains on."
        )
    return np.flatnonzero(~is_trained)


def giveaway_warning(name: str) -> str:
    return (
        f"Warning: The column {shown(name)} alone gives the target away. If it is known only "
        f"afterwards, the score means nothing: pass {option('ignore', [name])}."
    )
