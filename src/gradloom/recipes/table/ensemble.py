"""The ensemble that a table gets by default, and how it is trained.

benchmarks/table_quality.py holds these settings against boosted trees.
"""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from gradloom import nn, optim
from gradloom.data.tables.assembly import TableDataset
from gradloom.data.tables.columns import CategoryColumn, DateColumn, NumberColumn, TextColumn
from gradloom.data.tables.features import in_whole_batches, targets_of
from gradloom.data.tables.preprocessing import TablePreprocessing
from gradloom.data.tables.ridge import noise_share
from gradloom.dtypes import Array
from gradloom.models.table_ensemble import NUMBER_WIDTH, TableEnsemble
from gradloom.nn.functional import cross_entropy
from gradloom.recipes.overrides import Overrides
from gradloom.recipes.table.settings import TableSettings, is_mostly_text
from gradloom.train.callbacks import EarlyStopping
from gradloom.train.metrics.measures import MeanFunction
from gradloom.train.run import Callback, Run


class Size(NamedTuple):
    members: int
    hidden: tuple[int, ...]
    batch_size: int
    waves: int  # A few hundred rows are too few to learn periodic embeddings from.
    dropout: float
    lr: float
    weight_decay: float


# By the number of training rows that each is for, at most.
_SIZES = {
    600: Size(8, (128, 128, 128), 64, 0, 0.15, 0.006, 0.2),
    2500: Size(4, (160, 160, 160), 64, 16, 0.02, 0.008, 0.15),
    12_000: Size(4, (160, 160, 160), 128, 16, 0.08, 0.008, 0.1),
    math.inf: Size(4, (160, 160, 160), 256, 16, 0.02, 0.008, 0.1),
}
# A small regression that is largely noise is soon learnt by heart, and its few held-out rows would
# choose an epoch by luck. So it gets a shorter, strongly regularised run, and keeps the last epoch.
_NOISY = Size(8, (128, 128, 128), 64, 0, 0.5, 0.006, 4.0)
_NOISY_SHARE, _MOST_NOISY_ROWS = 0.25, 600
# An encoder's vectors need only one wide layer. Further members gained nothing on Banking77.
_SENTENCES = Size(1, (512,), 32, 0, 0.5, 0.003, 0.1)
_STEPS_FOR_SENTENCES = 440
# Epochs by training rows, and between these linearly on logarithmic scales. They are what two cores
# can afford. A first layer of more than _USUAL_WIDTH inputs costs more, and gets fewer.
_EPOCHS = {300: 160, 750: 130, 4500: 57, 45_000: 32, 1_000_000: 5}
_USUAL_WIDTH = 120
_SCALE_RATE = 8  # times the learning rate, for the scales of the features
_LOSS_WEIGHT = 0.15  # beside the accuracy, in choosing an epoch
_MOST_ONE_HOT = 12  # values of a category. A larger one is embedded.
_MOST_EMBEDDED_NUMBERS = 128
_ROWS_FOR_BINS = 10_000


@dataclass(frozen=True)
class EnsembleSettings(TableSettings):
    members: int = 1
    waves: int = 0
    weight_decay: float = 0.0
    bin_rate: float = 1.0  # times the learning rate, for the piecewise linear embeddings
    label_smoothing: float = 0.0
    copies: float = 0.0  # as the data set has them

    @classmethod
    def for_data(cls, dataset: TableDataset, overrides: Overrides, *, is_new: bool = True) -> Self:
        """Only a new model gets a strong weight decay, which would make a trained one forget."""
        plain = super().for_data(dataset, overrides)
        own: dict[str, Any] = {}
        if dataset.preprocessing.encoder and is_mostly_text(dataset):
            size = _SENTENCES if plain.rows < 5000 else _SENTENCES._replace(batch_size=128)
            epochs = min(max(_STEPS_FOR_SENTENCES * size.batch_size // plain.rows, 10), 160)
            if is_new:
                # As in ridge regression, the penalty counts for less beside more rows.
                size = size._replace(weight_decay=min(max(1400 / plain.rows, 0.1), 2.0))
                # Hundreds of features soon tell a few examples apart, and labels then teach no
                # more unless they are smoothed. A refit as long as the run gives the held-out
                # examples as much weight as the others.
                own = {"label_smoothing": 0.3, "refit_shares": (1.0, 1.0)}
        elif is_new and _is_small_and_noisy(dataset):
            size, own = _NOISY, {"bin_rate": 0.1, "keeps_last": not overrides.has_length}
            epochs = _epochs(plain.rows, size, dataset.preprocessing) // 2
        else:
            size = next(size for most, size in _SIZES.items() if plain.rows <= most)
            epochs = _epochs(plain.rows, size, dataset.preprocessing)
        batch_size = min(overrides.batch_size or size.batch_size, plain.rows)
        steps_in_epoch = -(-plain.rows // batch_size)
        steps = overrides.length(steps_in_epoch, epochs * steps_in_epoch)
        return replace(
            plain,
            members=size.members,
            hidden=size.hidden,
            waves=size.waves,
            weight_decay=size.weight_decay,
            dropout=size.dropout,
            lr=overrides.lr or size.lr,
            batch_size=batch_size,
            steps=steps,
            patience=steps if overrides.has_length else epochs * 2 // 3,
            copies=dataset.copies,
            **own,
        )

    @property
    def loss(self) -> MeanFunction:
        if self.task == "classification" and self.label_smoothing:
            return functools.partial(cross_entropy, label_smoothing=self.label_smoothing)
        return super().loss

    @property
    def name(self) -> str:
        widths = ", ".join(map(str, self.hidden))
        what = "an MLP" if self.members == 1 else f"an ensemble of {self.members} MLPs"
        return f"{what} with {widths} hidden units"

    def model_for(self, dataset: TableDataset) -> TableEnsemble:
        numbers, sparse, sparse_width = _feature_roles(dataset.preprocessing)
        model = TableEnsemble(
            self.features,
            self.outputs,
            self.hidden,
            self.members,
            self.dropout,
            self.task == "classification",
            len(numbers),
            self.waves,
            len(sparse),
            sparse_width,
        )
        model.arrange(numbers, sparse, _some_features(dataset))
        return model

    def batched(self, examples: Any) -> Any:
        return in_whole_batches(examples)

    def optimizer(self, model: nn.Module) -> optim.AdamW:
        def group(parameters: list[nn.Parameter], rate: float, decay: float) -> dict[str, object]:
            schedule = optim.warmup_cosine(self.lr * rate, self.steps, self.steps // 20)
            return {"params": parameters, "lr": schedule, "weight_decay": decay}

        named = dict(model.named_parameters())
        scale = named.pop("scale")
        free = [named.pop(x) for x in list(named) if x.endswith(("bias", "phase", "frequency"))]
        bins = named.pop("piecewise.weight", None)
        groups = [
            group(list(named.values()), 1, self.weight_decay),
            group(free, 1, 0),
            group([scale], _SCALE_RATE, self.weight_decay / _SCALE_RATE),
        ]
        if bins is not None:
            groups.append(group([bins], self.bin_rate, self.weight_decay / self.bin_rate))
        return optim.AdamW(groups, betas=(0.9, 0.95))

    def callbacks(self) -> list[Callback]:
        return [] if self.keeps_last else [_BestForNewRows(self.copies, self.patience)]


class _BestForNewRows(EarlyStopping):
    """Keeps the epoch that promises most for the rows still to come.

    Accuracy counts for more than the loss, since calibration mends a model that is merely too sure.
    And if a share of the table's rows are `copies`, so many new rows will be copies of training
    rows, on which the model does as it does in training. No validation row is such a copy.
    """

    def __init__(self, copies: float, patience: int) -> None:
        super().__init__(patience=patience)
        self._copies = copies

    def on_epoch_end(self, run: Run, results: Mapping[str, float]) -> None:
        unseen, seen = (
            _LOSS_WEIGHT * results[f"{prefix}loss"] - results.get(f"{prefix}accuracy", 0)
            for prefix in ("" if run.validation is None else "val_", "")
        )
        super().on_epoch_end(run, {self._name: unseen + self._copies * (seen - unseen)})


def _is_small_and_noisy(dataset: TableDataset) -> bool:
    """A table in time order is never taken for one, since a row's neighbours would guess it."""
    known, targets = dataset.preprocessing, targets_of(dataset.train)
    if known.task != "regression" or known.split is None or known.split.rule == "time":
        return False
    is_small = len(targets) <= _MOST_NOISY_ROWS
    return is_small and noise_share(_some_features(dataset), targets) > _NOISY_SHARE


def _some_features(dataset: TableDataset) -> Array:
    """Those of the training rows, or of an even sample of a long table's."""
    rows = in_whole_batches(dataset.train)
    some = np.linspace(0, len(rows) - 1, min(len(rows), _ROWS_FOR_BINS)).astype(np.intp)
    return np.asarray(rows.pick(rows.arrays, some)[0][0])


def _epochs(rows: int, size: Size, known: TablePreprocessing) -> int:
    usual = math.exp(np.interp(math.log(rows), *np.log(list(_EPOCHS.items())).T))
    numbers, sparse, _ = _feature_roles(known)
    width = known.features - len(sparse) + NUMBER_WIDTH * len(numbers)
    later_inputs = sum(size.hidden[1:])
    affordable = (_USUAL_WIDTH + later_inputs) / (width + later_inputs)
    return max(round(usual * min(max(affordable, 1 / 3), 1)), 3)


def _feature_roles(known: TablePreprocessing) -> tuple[list[int], list[int], int]:
    """The features to embed as numbers, the sparse ones, and the width for those together."""
    numbers: list[int] = []
    sparse: list[int] = []
    start = width = 0
    for column in known.columns:
        is_large = isinstance(column, CategoryColumn) and column.width > _MOST_ONE_HOT
        if isinstance(column, NumberColumn | DateColumn):
            # The logarithmic view of a long tail keeps the usual values further apart.
            numbers.append(start + (column.scale.tail is not None))
        elif is_large or isinstance(column, TextColumn):
            count = len(column.terms) if isinstance(column, TextColumn) else column.width
            sparse += range(start, start + count)
            width += 8 if is_large else 32
        start += column.width
    return numbers * (len(numbers) <= _MOST_EMBEDDED_NUMBERS), sparse, min(max(width, 8), 64)
