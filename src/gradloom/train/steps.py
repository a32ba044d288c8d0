"""What happens to one batch: the model is measured, and in training the weights move."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from gradloom.models.table_ensemble import TableEnsemble
from gradloom.nn.functional.class_losses import noting_labels
from gradloom.nn.functional.reduction import BatchOfMany, batch_of_many
from gradloom.optim import Optimizer
from gradloom.tensors.autograd.loss_scaling import overflow_report
from gradloom.tensors.autograd.weighting import Weight, weight_of, with_weight
from gradloom.tensors.ops.maths import isnan
from gradloom.tensors.ops.randomness import drawing_for
from gradloom.tensors.ops.repeating import repeat
from gradloom.tensors.tensor import Tensor
from gradloom.tensors.tracing.compile import compile
from gradloom.train.distributed.processes import Share
from gradloom.train.float16_range import is_f16
from gradloom.train.metrics.measures import (
    Answers,
    MeanFunction,
    Measure,
    Metric,
    batch_mean,
    ignored_by,
    threshold_of,
    weighted_measure,
)
from gradloom.train.named import call, main_output, own_loss, with_targets
from gradloom.train.step_log import StepLog
from gradloom.train.unlabelled import UnlabelledBatches

Inputs = tuple[Any, ...]
# The scores and the class ids in a model's own loss, which a language model has shifted to match.
Compared = tuple[Tensor, Tensor] | None


@dataclass(frozen=True)
class Objective:
    """A model, and what is measured on its output."""

    model: Callable[..., Any]
    loss: MeanFunction | None
    metrics: dict[str, Metric]
    precision: str

    @property
    def names(self) -> list[str]:
        return [*self.metrics] if self.loss is None else ["loss", *self.metrics]


class Step:
    """Measures a batch. It is called while a feed's function is being traced."""

    def __init__(self, objective: Objective, log: StepLog) -> None:
        self._objective, self._log = objective, log

    def expect(self, targets: Any, *, are_one_batch: bool) -> None:
        """The feed shows the targets that the coming calls get, or take their batches from."""

    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function` fetches a batch, and returns what this step returns for it."""
        return compile(function, precision=self._objective.precision)

    def __call__(self, inputs: Inputs, targets: Any, share: Share | None) -> Any:
        with _drawing_for(share), batch_of_many() as batch:
            output, compared = self._output(inputs, targets)
            _, measures = self._measure(output, len(inputs[0]), targets, batch, compared)
        if isinstance(output, Tensor) and is_f16(self._objective.precision):
            # A metric such as accuracy would hide an overflow. An output of -inf may be a mask's.
            first, *others = measures[0]
            has_overflowed = (isnan(output) | (output == math.inf)).any()
            measures[0] = [first + overflow_report(has_overflowed), *others]
        self._write(measures, share)

    def _output(self, inputs: Inputs, targets: Any) -> tuple[Any, Compared]:
        model = self._objective.model
        is_own = self._objective.loss is own_loss
        with noting_labels() as compared:
            output = call(model, with_targets(model, inputs, targets) if is_own else inputs)
        return output, compared[0] if compared and (is_own or isinstance(output, dict)) else None

    def _measure(
        self, output: Any, rows: int, targets: Any, batch: BatchOfMany, compared: Compared
    ) -> tuple[Tensor | None, list[Measure]]:
        """The loss, which has a weight, and a measure for each of the objective's names."""
        objective = self._objective
        loss, measures = None, []
        if objective.loss is not None:
            loss = batch_mean("The loss", objective.loss, output, targets)
            weight = weight_of(loss) or Weight(rows)  # a user's own loss is a mean over rows
            loss, measures = with_weight(loss, weight), [weighted_measure(loss, weight, rows)]
        ignored = ignored_by(objective.loss) if batch.ignore_index is None else batch.ignore_index
        threshold = threshold_of(objective.model, objective.loss)
        answers = Answers(output, targets, rows, loss is not None, threshold, ignored)
        with batch_of_many():  # a metric may be a loss too, with other labels to ignore
            for metric in objective.metrics.values():
                if metric.is_function:
                    measures.append(metric.measure(answers))
                else:
                    scores, labels = compared or (main_output(output), targets)
                    measures.append(metric.measure(answers._replace(output=scores, target=labels)))
        return loss, measures

    def _write(self, measures: list[Measure], share: Share | None) -> None:
        if share is not None and share.is_spare:
            named = len(self._objective.names)
            measures[:named] = [[value * 0 for value in measure] for measure in measures[:named]]
        self._log.write(measures)


class TrainingStep(Step):
    """Its last measure is the learning rate."""

    def __init__(
        self,
        objective: Objective,
        log: StepLog,
        optimizer: Optimizer,
        augment: Callable[[Inputs], Inputs] | None,
    ) -> None:
        super().__init__(objective, log)
        self.optimizer, self._augment = optimizer, augment
        self._unlabelled = UnlabelledBatches()

    def expect(self, targets: Any, *, are_one_batch: bool) -> None:
        if self.optimizer.accumulation_steps == 1:  # an accumulation tests each weight anyway
            self._unlabelled.expect(targets, are_one_batch=are_one_batch)

    def __call__(self, inputs: Inputs, targets: Any, share: Share | None) -> Any:
        loss, measures = self._measure_for_training(inputs, targets, share)
        self.optimizer.minimize(loss)
        self._write(measures, share)

    def _measure_for_training(
        self, inputs: Inputs, targets: Any, share: Share | None
    ) -> tuple[Tensor, list[Measure]]:
        with _drawing_for(share), batch_of_many() as batch:
            inputs = self._augment(inputs) if self._augment else inputs
            model, rows, compared = self._objective.model, len(inputs[0]), None
            if isinstance(model, TableEnsemble):
                # Each member answers for itself, so that the members stay different.
                output = model.member_outputs(*inputs).reshape(rows * model.members, -1)
                targets = None if targets is None else repeat(targets, model.members, axis=0)
            else:
                output, compared = self._output(inputs, targets)
            loss, measures = self._measure(output, rows, targets, batch, compared)
        weight = weight_of(loss)
        assert loss is not None and weight is not None
        if isinstance(weight.value, Tensor) and self._unlabelled.are_possible(batch):
            loss = with_weight(loss, weight._replace(may_be_zero=True))
        return loss, [*measures, [self.optimizer.lr]]


def _drawing_for(share: Share | None) -> AbstractContextManager[None]:
    return nullcontext() if share is None else drawing_for(share.rows, share.total)
