"""One training run with everything decided, and what comes of it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from gradloom.data.dataset import Dataset
from gradloom.data.preprocessing import Preprocessing
from gradloom.nn import Module
from gradloom.nn.functional import cross_entropy
from gradloom.optim import Optimizer
from gradloom.recipes.baselines import Baseline
from gradloom.recipes.logits import before_softmax
from gradloom.train.callbacks import EarlyStopping
from gradloom.train.fitting import evaluate, fit
from gradloom.train.history import History
from gradloom.train.metrics.measures import MeanFunction
from gradloom.train.run import Callback, KeptEpoch, Run
from gradloom.train.starting_weights import KeepStartIfBest


@dataclass(frozen=True)
class Outcome:
    history: History
    loss: MeanFunction
    precision: str
    kept: KeptEpoch | None  # None if the model has the weights of its last step
    rejected: Mapping[str, float] | None  # the trained weights' results, if the starting ones won

    @property
    def kept_epoch(self) -> int:
        return len(self.history["loss"]) if self.kept is None else self.kept.number

    @property
    def results(self) -> Mapping[str, float]:
        """What the run measured of the weights that the model has now."""
        if self.kept is not None:
            return self.kept.results
        return {name: values[-1] for name, values in self.history.items()}


@dataclass(frozen=True)
class Conclusion:
    """What is learnt after a run."""

    notes: Sequence[str] = ()  # to be read with the score
    # More scores, such as `val_r2_unseen`. One that the run has measured too replaces the run's.
    other_scores: Mapping[str, float] = field(default_factory=dict)
    # If the model has learnt the held-out rows since, its preprocessing with a record of that.
    refitted: Preprocessing | None = None
    # The score's 95% confidence interval. It is NaN if too few rows validate to tell.
    interval: tuple[float, float] | None = None
    verdict: str | None = None  # in place of that of the job's baseline


@dataclass(frozen=True)
class Job:
    name: str  # as in "Training ..."
    model: Module
    dataset: Dataset
    optimizer: Optimizer
    batch_size: int
    steps: int
    baseline: Baseline
    loss: MeanFunction = cross_entropy
    metric: str = "accuracy"
    callbacks: Sequence[Callback] = ()
    suits_16_bits: bool = True
    starts_trained: bool = False  # whether the model has weights that the run must not make worse
    conclude: Callable[[Outcome], Conclusion] = lambda _: Conclusion()  # it may train on
    remarks: Sequence[str] = ()  # on what was decided, for before the run
    notes: Sequence[str] = ()  # what the score must be read with, as far as it is known beforehand
    settings: Mapping[str, Any] = field(default_factory=dict)  # that a resumed run must share
    # Measures `metric`, and has its name, if the built-in one cannot read the targets.
    metric_function: MeanFunction | None = None

    def run(
        self,
        precision: str,
        *,
        keep_trained: bool = False,
        callbacks: Iterable[Callback] = (),
        **options: Any,
    ) -> Outcome:
        """Train. `options` go to `gl.fit`, in place of the job's own.

        A model that starts trained gets its starting weights back if they validate better, unless
        `keep_trained`.
        """
        defaults = {
            "loss": self.loss,
            "optimizer": self.optimizer,
            "validation": self.dataset.validation,
            "metrics": [self.metric_function or self.metric],
        }
        options, ending = defaults | options, _Ending()
        contests = []
        if self.starts_trained and not keep_trained and options["validation"] is not None:
            monitors = (x.monitor for x in self.callbacks if isinstance(x, EarlyStopping))
            contests.append(KeepStartIfBest(self.metric, next(monitors, None) or "val_loss"))
        history = fit(
            before_softmax(self.model),
            self.dataset.train,
            steps=self.steps,
            batch_size=self.batch_size,
            precision=precision,
            callbacks=[*self.callbacks, *callbacks, *contests, ending],
            **options,
        )
        rejected = next((contest.trained for contest in contests if contest.has_won), None)
        return Outcome(history, options["loss"], precision, ending.kept, rejected)

    def needs_validation(self, *, keep_trained: bool) -> bool:
        """Whether validation during the run decides which weights it ends with."""
        return bool(self.callbacks) or (self.starts_trained and not keep_trained)

    def scores(self, outcome: Outcome) -> dict[str, float]:
        """The loss, and the validation loss and metric, of the weights that the run kept."""
        results = dict(outcome.results)
        if "val_loss" not in results:
            measured = evaluate(
                before_softmax(self.model),
                self.dataset.validation,
                loss=outcome.loss,
                metrics=[self.metric],
                batch_size=self.batch_size,
                precision=outcome.precision,
            )
            results |= {f"val_{name}": score for name, score in measured.items()}
        return {name: results[name] for name in ("loss", "val_loss", f"val_{self.metric}")}

    def rejection(self, outcome: Outcome, source: str) -> str:
        """The warning for a run that the starting weights, those of `source`, have won."""
        names = "val_loss", f"val_{self.metric}"
        start, trained = (
            ", ".join(f"{name} {results[name]:.4g}" for name in names if name in results)
            for results in (outcome.results, outcome.rejected or {})
        )
        return (
            f"Warning: Keeping the weights of {source} ({start}), since training made them worse "
            f"({trained})."
        )


class _Ending(Callback):
    """Notes which epoch the callbacks before it have kept, which `fit` does not return."""

    kept: KeptEpoch | None = None

    def on_end(self, run: Run) -> None:
        self.kept = run.kept
