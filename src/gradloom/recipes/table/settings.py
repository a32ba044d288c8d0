"""The network and the settings that a table gets where nobody says otherwise.

benchmarks/table_quality.py holds them against scikit-learn on tables of many kinds.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from gradloom import nn, optim
from gradloom.data.tables.assembly import TableDataset
from gradloom.data.tables.features import targets_of
from gradloom.models.small import dense_layers
from gradloom.nn.functional import cross_entropy, mse_loss
from gradloom.train.callbacks import EarlyStopping
from gradloom.train.fitting import fit
from gradloom.train.history import History
from gradloom.train.metrics.measures import MeanFunction
from gradloom.train.run import Callback, Run


class Size(NamedTuple):
    hidden: tuple[int, ...]
    batch_size: int
    epochs: int
    fewest_steps: int
    dropout: float = 0.1
    lr: float = 5e-3


# By the number of training rows that each is for, at most.
_SIZES = {
    500: Size((256,), 32, 100, 1500),
    2000: Size((128, 128), 64, 80, 1500),
    8000: Size((128, 128), 128, 60, 2000),
    200_000: Size((256, 256), 256, 40, 3000, dropout=0.05),
    math.inf: Size((256, 256), 512, 5, 25_000, dropout=0.0, lr=3e-3),
}
# Terms are nearly linear evidence, and a few passes learn them.
_TEXT = Size((64,), 32, 10, 400, dropout=0.3, lr=3e-3)
_MUCH_TEXT = Size((64,), 128, 5, 1000, dropout=0.3, lr=3e-3)
_MOST_EPOCHS = 300
_FEW_ROWS = 2000
_WEIGHT_DECAY = 0.1


@dataclass(frozen=True)
class TableRecipe:
    rows: int
    features: int
    outputs: int
    task: str
    hidden: tuple[int, ...]
    dropout: float
    lr: float
    batch_size: int
    steps: int
    patience: int  # in epochs
    baseline: float = math.nan  # the validation score of the commonest class, or of the mean
    has_related_rows: bool = False  # whether whole groups or periods are held out

    @classmethod
    def for_data(
        cls,
        dataset: TableDataset,
        epochs: int | None = None,
        steps: int | None = None,
        batch_size: int | None = None,
        lr: float | None = None,
    ) -> Self:
        known = dataset.preprocessing
        train, held_out = targets_of(dataset.train), targets_of(dataset.validation)
        if known.labels is None:
            spread = float(held_out.var(dtype=np.float64))
            error = float(np.square(held_out - train.mean()).mean(dtype=np.float64))
            baseline = 1 - error / spread if spread else 0.0
        else:
            baseline = float((held_out == np.bincount(train).argmax()).mean())
        terms = sum(column.width for column in known.columns if column.type == "text")
        is_text = terms == known.features or terms > 1000
        shape = len(train), known.features, known.outputs, known.task
        recipe = cls.for_rows(
            *shape, epochs, steps, batch_size, lr, baseline=baseline, is_text=is_text
        )
        are_related = known.split is not None and known.split.rule in ("time", "group")
        return replace(recipe, has_related_rows=are_related)

    @classmethod
    def for_rows(
        cls,
        rows: int,
        features: int,
        outputs: int,
        task: str,
        epochs: int | None = None,
        steps: int | None = None,
        batch_size: int | None = None,
        lr: float | None = None,
        *,
        baseline: float = math.nan,
        is_text: bool = False,
    ) -> Self:
        """A length that was asked for is kept to. The default one may stop early."""
        if is_text:
            size = _TEXT if rows < 5000 else _MUCH_TEXT
        else:
            size = next(size for most, size in _SIZES.items() if rows <= most)
        batch_size = batch_size or size.batch_size
        steps_in_epoch = -(-rows // batch_size)
        usual = min(max(size.epochs, -(-size.fewest_steps // steps_in_epoch)), _MOST_EPOCHS)
        total = steps or (epochs or usual) * steps_in_epoch
        # The last gains come as the learning rate falls, so patience is long.
        patience = total if epochs or steps else max(usual // (3 if is_text else 2), 2)
        return cls(
            rows=rows,
            features=features,
            outputs=outputs,
            task=task,
            hidden=size.hidden,
            dropout=size.dropout,
            lr=lr or size.lr,
            batch_size=batch_size,
            steps=total,
            patience=patience,
            baseline=baseline,
        )

    @property
    def name(self) -> str:
        return f"an MLP with {' and '.join(map(str, self.hidden))} hidden units"

    @property
    def loss(self) -> MeanFunction:
        return mse_loss if self.task == "regression" else cross_entropy

    @property
    def metrics(self) -> list[str]:
        return ["r2" if self.task == "regression" else "accuracy"]

    def model(self) -> nn.Sequential:
        widths = (self.features, *self.hidden)
        layers = dense_layers(widths, dropout=self.dropout)
        return nn.Sequential(*layers, nn.Linear(widths[-1], self.outputs))

    def optimizer(self, model: nn.Module) -> optim.AdamW:
        schedule = optim.warmup_cosine(self.lr, self.steps, min(self.steps // 20, 100), final=0.0)
        return optim.AdamW(model.parameters(), lr=schedule, weight_decay=_WEIGHT_DECAY)

    def callbacks(self) -> list[Callback]:
        # On a dozen groups, the most accurate of many epochs is merely the luckiest.
        if self.task == "classification" and self.rows <= _FEW_ROWS and not self.has_related_rows:
            return [_LastMostAccurate("val_accuracy", patience=self.patience)]
        return [EarlyStopping(patience=self.patience)]

    def fit(
        self,
        model: nn.Module,
        dataset: TableDataset,
        callbacks: Iterable[Callback] = (),
        **options: Any,
    ) -> History:
        """`gl.fit` with these settings. `options` go to it too, and take their place."""
        defaults: dict[str, Any] = {
            "loss": self.loss,
            "optimizer": self.optimizer(model),
            "steps": self.steps,
            "batch_size": self.batch_size,
            "validation": dataset.validation,
            "metrics": self.metrics,
            "callbacks": [*self.callbacks(), *callbacks],
        }
        return fit(model, dataset.train, **defaults | options)


class _LastMostAccurate(EarlyStopping):
    """Keeps the last of the most accurate epochs.

    Over a few dozen rows, one confident mistake rules the loss, which then favours an epoch from
    before the model had learnt much. So does the first of many equal accuracies.
    """

    def on_epoch_end(self, run: Run, results: Mapping[str, float]) -> None:
        super().on_epoch_end(run, {"val_accuracy": results["val_accuracy"] + 1e-12 * run.epoch})
