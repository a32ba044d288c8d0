"""What `train`, `evaluate` and `predict` ask of a kind of data."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Self

from gradloom.backends.device import DeviceKind
from gradloom.cli.answers import Answers
from gradloom.cli.flags import DataFlags, EvaluateFlags, PredictFlags, TrainFlags
from gradloom.cli.scoring import Baseline, Evaluation
from gradloom.data.dataset import Dataset
from gradloom.errors import UsageError
from gradloom.nn import Module
from gradloom.nn.functional import cross_entropy
from gradloom.optim import Optimizer
from gradloom.recipes.table.conclusion import Conclusion
from gradloom.recipes.table.settings import TableRecipe
from gradloom.train.metrics.measures import MeanFunction
from gradloom.train.run import Callback


@dataclass(frozen=True)
class Job:
    """A model, and the way to train it."""

    name: str
    model: Module
    dataset: Dataset
    optimizer: Optimizer
    batch_size: int
    steps: int
    baseline: Baseline
    loss: MeanFunction = cross_entropy
    metric: str = "accuracy"
    callbacks: Sequence[Callback] = ()
    suits_bf16: bool = True
    # What follows the run, given the epoch that was kept and the precision. It may train on.
    conclude: Callable[[int, str], Conclusion] | None = None
    notes: Sequence[str] = ()  # what the score must be read with, as far as it is known beforehand
    settings: Mapping[str, Any] = field(default_factory=dict)  # that a resumed run must share

    @classmethod
    def of_recipe(
        cls, recipe: TableRecipe, name: str, model: Module, dataset: Dataset, baseline: Baseline
    ) -> Self:
        return cls(
            name,
            model,
            dataset,
            recipe.optimizer(model),
            recipe.batch_size,
            recipe.steps,
            baseline,
            recipe.loss,
            recipe.metrics[0],
            recipe.callbacks(),
            suits_bf16=False,  # measurements have more digits than it keeps
        )


class Kind(ABC):
    name: ClassVar[str]  # as in "DATA is ..."
    # Flags, by their fields' names. One that no kind lists applies to all.
    own_flags: ClassVar[tuple[str, ...]] = ()

    @abstractmethod
    def recognises(self, flags: DataFlags, model: Module | None) -> bool:
        """Whether DATA, which exists, is of this kind. `model` is what it will be given to."""

    @abstractmethod
    def job(self, flags: TrainFlags, device_kind: DeviceKind) -> Job: ...

    @abstractmethod
    def evaluation(self, flags: EvaluateFlags, model: Module) -> Evaluation: ...

    @abstractmethod
    def answers(self, flags: PredictFlags, model: Module) -> Answers: ...

    def model_file(self, flags: TrainFlags, networks: Sequence[str]) -> Path | None:
        """The file that --model names. None for a new network, which must be among `networks`."""
        if flags.model is None or flags.model in networks:
            return None
        if not os.path.exists(flags.model):
            raise UsageError(
                f"For {self.name}, --model is {', '.join(networks)} or the path of a model file, "
                f"but got {flags.model}."
            )
        return Path(flags.model)
