"""The ensemble that a table gets by default, and how it is trained.

benchmarks/table_quality.py holds these settings against boosted trees.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from gradloom import nn, optim
from gradloom.data.tables.assembly import TableDataset
from gradloom.data.tables.columns import CategoryColumn, DateColumn, NumberColumn, TextColumn
from gradloom.data.tables.features import in_whole_batches
from gradloom.data.tables.preprocessing import TablePreprocessing
from gradloom.models.table_ensemble import TableEnsemble
from gradloom.recipes.overrides import Overrides
from gradloom.recipes.table.settings import TableSettings
from gradloom.train.callbacks import EarlyStopping
from gradloom.train.run import Callback


class Size(NamedTuple):
    members: int
    hidden: tuple[int, ...]
    batch_size: int
    steps: int


# By the number of training rows that each is for, at most.
_SIZES = {
    2000: Size(4, (128, 128, 128), 64, 800),
    12_000: Size(4, (128, 128, 128), 128, 2000),
    math.inf: Size(4, (128, 128, 128), 256, 6000),
}
_FEWEST_EPOCHS, _MOST_EPOCHS = 5, 200
_DROPOUT, _LR, _WEIGHT_DECAY = 0.1, 0.01, 0.1
_SCALE_RATE = 10  # times the learning rate, for the scales of the features
_MOST_ONE_HOT = 12  # values of a category. A larger one is embedded.
_MOST_EMBEDDED_NUMBERS = 128
_ROWS_FOR_BINS = 10_000


@dataclass(frozen=True)
class EnsembleSettings(TableSettings):
    members: int = 1

    @classmethod
    def for_data(cls, dataset: TableDataset, overrides: Overrides) -> Self:
        plain = super().for_data(dataset, overrides)
        size = next(size for most, size in _SIZES.items() if plain.rows <= most)
        epochs = round(size.steps * size.batch_size / plain.rows)
        batch_size = min(overrides.batch_size or size.batch_size, plain.rows)
        steps_in_epoch = -(-plain.rows // batch_size)
        usual = min(max(epochs, _FEWEST_EPOCHS), _MOST_EPOCHS) * steps_in_epoch
        steps = overrides.length(steps_in_epoch, usual)
        return replace(
            plain,
            members=size.members,
            hidden=size.hidden,
            dropout=_DROPOUT,
            lr=overrides.lr or _LR,
            batch_size=batch_size,
            steps=steps,
            patience=steps,
        )

    @property
    def name(self) -> str:
        widths = ", ".join(map(str, self.hidden))
        return f"an ensemble of {self.members} MLPs with {widths} hidden units"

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
            len(sparse),
            sparse_width,
        )
        rows = in_whole_batches(dataset.train)
        some = np.linspace(0, len(rows) - 1, min(len(rows), _ROWS_FOR_BINS)).astype(np.intp)
        model.arrange(numbers, sparse, np.asarray(rows.pick(rows.arrays, some)[0][0]))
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
        groups = [
            group(list(named.values()), 1, _WEIGHT_DECAY),
            group(free, 1, 0),
            group([scale], _SCALE_RATE, _WEIGHT_DECAY / _SCALE_RATE),
        ]
        return optim.AdamW(groups, betas=(0.9, 0.95))

    def callbacks(self) -> list[Callback]:
        return [EarlyStopping(patience=self.patience)]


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
            sparse += range(start, start + column.width)
            width += 8 if is_large else 32
        start += column.width
    return numbers * (len(numbers) <= _MOST_EMBEDDED_NUMBERS), sparse, min(max(width, 8), 64)
