"""The plain MLP for a table or for arrays, and the settings that it gets by default."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from gradloom import nn, optim
from gradloom.data.dataset import Dataset
from gradloom.data.tables.assembly import TableDataset
from gradloom.data.tables.features import targets_of
from gradloom.models.small import dense_layers
from gradloom.nn.functional import cross_entropy, mse_loss
from gradloom.recipes.baselines import Baseline, commonest_class, training_mean
from gradloom.recipes.job import Job
from gradloom.recipes.overrides import Overrides
from gradloom.train.callbacks import EarlyStopping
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
class TableSettings:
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
    has_related_rows: bool = False  # whether whole groups or periods are held out
    # A refit's length as a share of the kept epochs, and its learning rate as a share of `lr`.
    refit_shares: tuple[float, float] = (1 / 3, 1 / 4)
    # Whether validation chooses no epoch, so that the refit can repeat the run on all the rows.
    keeps_last: bool = False

    @classmethod
    def for_data(cls, dataset: TableDataset, overrides: Overrides, *, is_new: bool = True) -> Self:
        """`is_new` says that these settings build the model, which has learnt nothing yet."""
        known = dataset.preprocessing
        shape = len(targets_of(dataset.train)), known.features, known.outputs, known.task
        settings = cls.for_rows(*shape, overrides, is_text=is_mostly_text(dataset))
        are_related = known.split is not None and known.split.rule in ("time", "group")
        return replace(settings, has_related_rows=are_related)

    @classmethod
    def for_rows(
        cls,
        rows: int,
        features: int,
        outputs: int,
        task: str,
        overrides: Overrides,
        *,
        is_text: bool = False,
    ) -> Self:
        """A length that was asked for is kept to. The default one may stop early."""
        if is_text:
            size = _TEXT if rows < 5000 else _MUCH_TEXT
        else:
            size = next(size for most, size in _SIZES.items() if rows <= most)
        batch_size = overrides.batch_size or size.batch_size
        steps_in_epoch = -(-rows // batch_size)
        usual = min(max(size.epochs, -(-size.fewest_steps // steps_in_epoch)), _MOST_EPOCHS)
        total = overrides.length(steps_in_epoch, usual * steps_in_epoch)
        # The last gains come as the learning rate falls, so patience is long.
        patience = total if overrides.has_length else max(usual // (3 if is_text else 2), 2)
        return cls(
            rows=rows,
            features=features,
            outputs=outputs,
            task=task,
            hidden=size.hidden,
            dropout=size.dropout,
            lr=overrides.lr or size.lr,
            batch_size=batch_size,
            steps=total,
            patience=patience,
        )

    def for_other(self, dataset: TableDataset) -> Self:
        """The same network and epochs, for the same table with other rows held out."""
        known, rows = dataset.preprocessing, len(targets_of(dataset.train))
        batch_size = min(self.batch_size, rows)
        epochs = self.steps / -(-self.rows // self.batch_size)
        steps = max(round(epochs * -(-rows // batch_size)), 1)
        return replace(self, rows=rows, features=known.features, batch_size=batch_size, steps=steps)

    @property
    def name(self) -> str:
        return f"an MLP with {' and '.join(map(str, self.hidden))} hidden units"

    @property
    def loss(self) -> MeanFunction:
        return cross_entropy if self.task == "classification" else mse_loss

    @property
    def metric(self) -> str:
        return "accuracy" if self.task == "classification" else "r2"

    def model(self) -> nn.Sequential:
        widths = (self.features, *self.hidden)
        layers = dense_layers(widths, dropout=self.dropout)
        return nn.Sequential(*layers, nn.Linear(widths[-1], self.outputs))

    def model_for(self, dataset: TableDataset) -> nn.Module:
        return self.model()

    def batched(self, examples: Any) -> Any:
        """Training data as `gl.fit` is to get it."""
        return examples

    def optimizer(self, model: nn.Module) -> optim.AdamW:
        schedule = optim.warmup_cosine(self.lr, self.steps, min(self.steps // 20, 100), final=0.0)
        return optim.AdamW(model.parameters(), lr=schedule, weight_decay=_WEIGHT_DECAY)

    def callbacks(self) -> list[Callback]:
        # On a dozen groups, the most accurate of many epochs is merely the luckiest.
        if self.task == "classification" and self.rows <= _FEW_ROWS and not self.has_related_rows:
            return [_LastMostAccurate("val_accuracy", patience=self.patience)]
        return [EarlyStopping(patience=self.patience)]

    def job(
        self,
        name: str,
        model: nn.Module,
        dataset: Dataset,
        baseline: Baseline,
        *,
        starts_trained: bool = False,
    ) -> Job:
        return Job(
            name,
            model,
            dataset,
            self.optimizer(model),
            self.batch_size,
            self.steps,
            baseline,
            self.loss,
            self.metric,
            self.callbacks(),
            suits_16_bits=False,  # measurements have more digits than those keep
            starts_trained=starts_trained,
        )

    def table_job(self, model: nn.Module, dataset: TableDataset) -> Job:
        """The run of a new model, with nothing to follow it."""
        labels = dataset.preprocessing.labels
        targets = targets_of(dataset.train), targets_of(dataset.validation)
        baseline = training_mean(*targets) if labels is None else commonest_class(*targets, labels)
        return self.job(
            self.name, model, replace(dataset, train=self.batched(dataset.train)), baseline
        )


def is_mostly_text(dataset: TableDataset) -> bool:
    known = dataset.preprocessing
    terms = sum(column.width for column in known.columns if column.type == "text")
    return terms == known.features or terms > 1000


class _LastMostAccurate(EarlyStopping):
    """Keeps the last of the most accurate epochs.

    Over a few dozen rows, one confident mistake rules the loss, which then favours an epoch from
    before the model had learnt much. So does the first of many equal accuracies.
    """

    def on_epoch_end(self, run: Run, results: Mapping[str, float]) -> None:
        super().on_epoch_end(run, {"val_accuracy": results["val_accuracy"] + 1e-12 * run.epoch})
