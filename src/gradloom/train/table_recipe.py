"""The network and the settings that a table gets where nobody says otherwise.

benchmarks/table_quality.py holds them against scikit-learn on tables of many kinds.
"""

import itertools
import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from gradloom import nn, optim
from gradloom.data.tables.dataset import TableDataset
from gradloom.data.tables.features import targets_of
from gradloom.nn.functional import cross_entropy, mse_loss
from gradloom.train.callbacks import EarlyStopping
from gradloom.train.metrics import MeanFunction
from gradloom.train.run import Callback


@dataclass(frozen=True)
class TableRecipe:
    features: int
    outputs: int
    task: str
    hidden: tuple[int, ...]
    dropout: float
    lr: float
    weight_decay: float
    batch_size: int
    steps: int
    patience: int  # in epochs
    baseline: float = math.nan  # the validation score of the commonest class, or of the mean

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
        return cls.for_rows(
            len(train),
            known.features,
            known.outputs,
            known.task,
            epochs,
            steps,
            batch_size,
            lr,
            baseline=baseline,
        )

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
    ) -> Self:
        """A length that was asked for is kept to. The default one may stop early."""
        batch_size = batch_size or (32 if rows < 2000 else 128 if rows < 20000 else 256)
        steps_in_epoch = -(-rows // batch_size)
        is_asked = bool(epochs or steps)
        steps = (
            steps
            or (epochs or (200 if rows < 2000 else 80 if rows < 20000 else 40)) * steps_in_epoch
        )
        epochs = -(-steps // steps_in_epoch)
        width = 128
        return cls(
            features,
            outputs,
            task,
            (width, width),
            0.1,
            lr or 3e-3,
            0.05,
            batch_size,
            steps,
            epochs if is_asked else epochs // 3,
            baseline,
        )

    @property
    def name(self) -> str:
        return f"an MLP with hidden layers of {' and '.join(map(str, self.hidden))}"

    @property
    def loss(self) -> MeanFunction:
        return mse_loss if self.task == "regression" else cross_entropy

    @property
    def metrics(self) -> list[str]:
        return ["r2" if self.task == "regression" else "accuracy"]

    def model(self) -> nn.Sequential:
        widths = [self.features, *self.hidden]
        layers: list[nn.Module] = []
        for before, after in itertools.pairwise(widths):
            layers += [nn.Linear(before, after), nn.ReLU(), nn.Dropout(self.dropout)]
        return nn.Sequential(*layers, nn.Linear(widths[-1], self.outputs))

    def optimizer(self, model: nn.Module) -> optim.AdamW:
        schedule = optim.warmup_cosine(self.lr, self.steps, min(self.steps // 20, 100), final=0.0)
        return optim.AdamW(model.parameters(), lr=schedule, weight_decay=self.weight_decay)

    def callbacks(self) -> list[Callback]:
        return [EarlyStopping(patience=self.patience)]
