"""All that a model file stores about a table."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from gradloom.data.preprocessing import Preprocessing, softmax
from gradloom.data.tables.columns import Column, TextColumn, texts_in
from gradloom.data.tables.features import Encoded, Features
from gradloom.data.tables.intervals import Intervals
from gradloom.data.tables.named_columns import Table
from gradloom.data.tables.read_options import ReadOptions
from gradloom.data.tables.reading import is_table_source, read_table
from gradloom.data.tables.row_keys import RowKeys, is_beyond_chance, trained_on
from gradloom.data.tables.several_targets import SeveralTargets, Target, joined
from gradloom.data.tables.spelling import Spelling
from gradloom.data.tables.split_record import Split, fingerprint
from gradloom.data.tables.stored import damaged, from_json, to_json
from gradloom.data.tables.targets import Answers, ClassTarget, NumberTarget, OneTarget
from gradloom.data.tables.wording import listed, shown
from gradloom.data.text.sentence_encoder import SentenceEncoder
from gradloom.dtypes import Array
from gradloom.errors import DataError, UsageError
from gradloom.tensors.tensor import Tensor


class Truth(NamedTuple):
    """`Answers`, and which of them training held out if this is the table it was trained on."""

    positions: Array
    values: Array
    targets: Array
    held_out: Array | None
    trained: int  # in any other table, about how many of the rows the model was trained on


class TablePreprocessing(Preprocessing):
    """A table's columns in, by name, and labels or numbers in the table's own units out."""

    kind = "table"
    fields = ("columns", "target", "missing", "keep_case", "split")
    optional_fields = ("intervals", "encoder")
    takes_arrays = True

    def __init__(
        self,
        columns: Any,
        target: Any,
        missing: Any,
        keep_case: Any,
        split: Any,
        intervals: Any = None,
        encoder: Any = None,
        arrays: Mapping[str, Array] | None = None,
    ) -> None:
        """From stored JSON values. `gl.data.table` makes one from data."""
        self.columns: tuple[Column, ...] = from_json(tuple[Column, ...], columns)
        self.target: Target = from_json(Target, target)
        self.spelling = Spelling(from_json(tuple[str, ...], missing), from_json(bool, keep_case))
        self.split: Split | None = from_json(Split | None, split)
        self.intervals: tuple[Intervals, ...] = from_json(tuple[Intervals, ...], intervals or [])
        self.features = sum(column.width for column in self.columns)
        if not self.features:
            raise damaged(columns)
        self.encoder = None if encoder is None else SentenceEncoder(encoder, arrays or {})
        widths = {len(column.centre) for column in self._encoded_columns}
        if widths != ({self.encoder.width} if self.encoder else set()):
            raise damaged(columns)

    @property
    def _encoded_columns(self) -> list[TextColumn]:
        return [x for x in self.columns if isinstance(x, TextColumn) and x.centre]

    @property
    def arrays(self) -> Mapping[str, Array]:
        return self.encoder.arrays if self.encoder else {}

    def require_no_encoder(self, export: str) -> None:
        if names := [shown(column.name) for column in self._encoded_columns]:
            raise UsageError(
                f"The model reads {listed(names)} with a pretrained sentence encoder, which "
                f"{export} cannot hold. Train it again with --no-encoder (encoder=False)."
            )

    @property
    def labels(self) -> tuple[Any, ...] | None:
        return self.target.labels if isinstance(self.target, ClassTarget) else None

    @property
    def targets(self) -> tuple[OneTarget, ...]:
        return self.target.parts if isinstance(self.target, SeveralTargets) else (self.target,)

    @property
    def task(self) -> str:
        """It is "several" for several targets, unless all of them are numbers."""
        if all(isinstance(target, NumberTarget) for target in self.targets):
            return "regression"
        return "several" if self.labels is None else "classification"

    @property
    def outputs(self) -> int:
        return self.target.width

    def to_config(self) -> dict[str, Any]:
        values = self.columns, self.target, self.spelling.missing, self.spelling.keep_case
        stored = to_json((*values, self.split))
        config = {"kind": self.kind, **dict(zip(self.fields, stored, strict=True))}
        config |= {"encoder": self.encoder.config} if self.encoder else {}
        return config | ({"intervals": to_json(self.intervals)} if self.intervals else {})

    def reads(self, raw: Any) -> bool:
        return is_table_source(raw)

    def read(self, source: Any, options: ReadOptions | None = None) -> Table:
        return read_table(
            source, options or ReadOptions(), [column.name for column in self.columns]
        )

    def inputs(self, raw: Any) -> Array:
        """A table as float32 [rows, features]. What `gl.data.table` encoded stays as it is."""
        if isinstance(raw, Encoded | Tensor):
            return np.asarray(raw)
        table = self._read_aloud(raw)
        return Features(self.columns, self.values_in(table)).spread(np.arange(len(table)))

    def batches(self, raw: Any, batch_size: int) -> Iterator[Array]:
        table = self._read_aloud(raw)
        features = Features(self.columns, self.values_in(table))
        return features.batches(np.arange(len(table)), batch_size)

    def _read_aloud(self, raw: Any) -> Table:
        """Whoever passes a `Table` can read its notes. Anybody else is warned."""
        table = self.read(raw)
        if table is not raw:
            table.warn_of_notes()
        return table

    def answers(self, outputs: Array) -> Array:
        return self.target.answers(outputs)

    def probabilities(self, outputs: Array) -> Array | None:
        """Of several targets, those of each one's classes stand side by side."""
        shares = [softmax(own) for x, own in self.divided(outputs) if isinstance(x, ClassTarget)]
        return np.hstack(shares) if shares else None

    def divided(self, outputs: Array) -> list[tuple[OneTarget, Array]]:
        """Each target with its own outputs: logits, or the standardised number."""
        if isinstance(self.target, SeveralTargets):
            return self.target.divided(outputs)
        return [(self.target, outputs)]

    def bounds(self, answers: Array) -> Array | None:
        """The prediction intervals, with an axis of two more than `answers`. Classes have NaN."""
        if not self.intervals:
            return None
        by_name, columns = {x.name: x for x in self.intervals}, answers.reshape(len(answers), -1)
        bounds = np.full((*columns.shape, 2), np.nan)
        for at, target in enumerate(self.targets):
            if target.name in by_name:
                bounds[:, at] = by_name[target.name].around(columns[:, at].astype(np.float64))
        return bounds.reshape(*answers.shape, 2)

    def values_in(self, table: Table) -> list[Any]:
        """What each column reads from the table's column of the same name."""
        names = [column.name for column in self.columns]
        places = [table.find(name) for name in names]
        # Of the model's `T` and `t`, a table with only `t` lacks the first.
        absent = [
            name
            for name, place in zip(names, places, strict=True)
            if place is None or (table.names[place] != name and places.count(place) > 1)
        ]
        if absent:
            spare = [name for at, name in enumerate(table.names) if at not in places]
            nearest = table.nearest(absent[0], spare)
            guess = f" Is {shown(nearest)} meant to be {shown(absent[0])}?" if nearest else ""
            raise DataError(
                f"{table.name} lacks {listed([shown(name) for name in absent], 20)}, which the "
                f"model needs.{guess} {table.listing()} Add or rename columns; cells may be empty."
            )
        pairs = [(column, table.require(column.name)) for column in self.columns]
        return [self._values_of(column, table, place) for column, place in pairs]

    def _values_of(self, column: Column, table: Table, place: int) -> Any:
        if not (self.encoder and isinstance(column, TextColumn) and column.centre):
            return column.read(table, place, self.spelling)
        vectors = self.encoder(texts_in(table, place, self.spelling).distinct)
        return column.read(table, place, self.spelling)._replace(vectors=vectors)

    def answers_in(self, table: Table) -> Answers:
        each = [x.read(table, table.require(x.name), self.spelling) for x in self.targets]
        for target, answers in zip(self.targets, each, strict=True):
            if not len(answers.positions):
                raise DataError(
                    f"The column {shown(target.name)} of {table.name} is empty, so there is "
                    "nothing to compare with. Fill it in, or predict instead."
                )
        return joined(self.target, each, table)

    def truth(self, table: Table) -> Truth:
        answers, split = self.answers_in(table), self.split
        if split is None:
            return Truth(*answers, None, 0)
        values = self.values_in(table)
        if split.rule != "file" and split.fingerprint == fingerprint(values, answers):
            return Truth(*answers, split.held_out_rows(answers), 0)
        keys = RowKeys(values, answers)
        is_trained = trained_on(split.learnt, keys)
        is_sure = keys.rows_are_unique and is_beyond_chance(split.learnt, keys, is_trained)
        return Truth(*answers, None, int(is_trained.sum()) if is_sure else 0)

    def with_split(self, split: Split | None) -> "TablePreprocessing":
        renewed = copy.copy(self)
        renewed.split = split
        return renewed

    def with_intervals(self, intervals: tuple[Intervals, ...]) -> "TablePreprocessing":
        renewed = copy.copy(self)
        renewed.intervals = intervals
        return renewed

    def __repr__(self) -> str:
        names = listed([repr(column.name) for column in self.columns])
        return f"<TablePreprocessing of {names} for {self.target.name!r}>"
