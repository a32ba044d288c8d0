"""Data parallelism: each process has a replica of the model, and all take the same steps."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from gradloom.errors import UsageError
from gradloom.optim import Optimizer
from gradloom.tensors.autograd.gradients import Unreached
from gradloom.tensors.autograd.weighting import Weight, gradients_with_weight, weight_of
from gradloom.tensors.context import no_grad
from gradloom.tensors.ops.maths import as_float
from gradloom.tensors.ops.randomness import random_state, set_random_state
from gradloom.tensors.ops.shapes import concatenate
from gradloom.tensors.tensor import Tensor
from gradloom.tensors.tracing.compile import compile
from gradloom.train.checkpoints import fingerprint
from gradloom.train.checkpoints.file import take_snapshot
from gradloom.train.distributed.processes import Processes, Share
from gradloom.train.run import Run
from gradloom.train.step_log import StepLog
from gradloom.train.steps import Inputs, Objective, TrainingStep
from gradloom.train.weights import assign_all, states_of

# A read-back and a message each have a fixed cost, so small gradients travel together.
_BUCKET_SIZE = 2**18  # elements
_STEPS_BETWEEN_ALIGNMENTS = 100
_WEIGHT = -1  # stands for the position of the loss's weight, which ends the last bucket


@dataclass(frozen=True)
class _Layout:
    """For each bucket, the positions among the optimizer's parameters of the gradients in it."""

    buckets: tuple[tuple[int, ...], ...]
    is_sum: bool  # whether the loss is a sum, and not a mean


class SharedStep(TrainingStep):
    """Two compiled functions, between which the host adds up the processes' gradients.

    The first gives the gradients of a process's total loss, and the weight of that loss. The second
    divides the sum of the gradients by the sum of the weights, and takes the step.
    """

    def __init__(
        self,
        objective: Objective,
        log: StepLog,
        optimizer: Optimizer,
        augment: Callable[[Inputs], Inputs] | None,
        processes: Processes,
    ) -> None:
        super().__init__(objective, log, optimizer, augment)
        self._processes = processes
        self._move = compile(functools.partial(_move, optimizer), precision=objective.precision)

    def compile(self, function: Callable[..., Any]) -> Callable[..., None]:
        # A checkpoint has only the first process's history of shapes, so none may matter.
        find_gradients = compile(function, precision=self._objective.precision, pad=False)

        def step(*arguments: Any) -> None:
            buckets, layout = find_gradients(*arguments)
            sums = self._processes.add_up(bucket.numpy() for bucket in buckets)
            self._move(sums, layout, is_unlabelled=bool(sums[-1][-1] == 0))

        return step

    def __call__(self, inputs: Inputs, targets: Any, share: Share | None) -> Any:
        assert share is not None
        loss, measures = self._measure_for_training(inputs, targets, share)
        trained = {at: x for at, x in enumerate(self.optimizer.parameters()) if x.requires_grad}
        weight = weight_of(loss)
        assert weight is not None
        own_weight = as_float(0 if share.is_spare else weight.value)
        total = loss * (own_weight != 0 if weight.is_sum else own_weight)
        found = zip(trained, self.optimizer._gradients(total, [*trained.values()]), strict=True)
        with no_grad():
            reached = {at: x for at, x in found if not isinstance(x, Unreached)}
            # An overflow reaches every process in the sums, and all skip the step. But running
            # statistics move in this function, so they are guarded here.
            self.optimizer._check_for_overflow([*reached.values()])
            gradients = {at: x.flatten() for at, x in reached.items()}
            gradients[_WEIGHT] = own_weight.flatten()
            layout = _Layout(_in_buckets(gradients), weight.is_sum)
            buckets = [concatenate([gradients[at] for at in bucket]) for bucket in layout.buckets]
        self._write(measures, share)
        return buckets, layout


def _in_buckets(gradients: dict[int, Tensor]) -> tuple[tuple[int, ...], ...]:
    """A large gradient is a bucket by itself, and so is never copied."""
    buckets: list[tuple[int, ...]] = []
    small, size = [], 0
    for position, gradient in gradients.items():
        if gradient.size >= _BUCKET_SIZE:
            buckets.append((position,))
            continue
        small.append(position)
        size += gradient.size
        if size >= _BUCKET_SIZE:
            buckets.append(tuple(small))
            small, size = [], 0
    return (*buckets, tuple(small)) if small else tuple(buckets)


def _move(
    optimizer: Optimizer, buckets: Sequence[Tensor], layout: _Layout, *, is_unlabelled: bool
) -> None:
    parameters = optimizer.parameters()
    shapes = {at: parameter.shape for at, parameter in enumerate(parameters)} | {_WEIGHT: ()}
    sums: dict[int, Tensor] = {}
    for bucket, positions in zip(buckets, layout.buckets, strict=True):
        ends = list(itertools.accumulate(math.prod(shapes[at]) for at in positions))
        for at, start, end in zip(positions, [0, *ends], ends, strict=False):
            sums[at] = bucket[start:end].reshape(shapes[at])
    weight = sums.pop(_WEIGHT)
    divisor = 1 if layout.is_sum or is_unlabelled else weight
    gradients = [sums[at] / divisor if at in sums else None for at in range(len(parameters))]
    optimizer.step(gradients_with_weight(gradients, Weight(weight, layout.is_sum, is_unlabelled)))


class Replicas:
    """Makes every replica equal to the first.

    All get the same gradients, but unlike devices round an update differently, and each process
    has running statistics of its own rows.
    """

    def __init__(self, run: Run, processes: Processes, settings: fingerprint.Settings) -> None:
        self._run, self._processes = run, processes
        self._aligned_at = 0
        first, *others = processes.gather(settings)
        for rank, other in enumerate(others, start=1):
            if names := fingerprint.differences(first, other):
                wording = f"{{}} is {{}} in process 0 and {{}} in process {rank}"
                raise UsageError(
                    f"The processes differ: {fingerprint.describe(names, first, other, wording)}. "
                    "Give each the same model and all of the data, with any random split seeded: "
                    "fit takes each one's share."
                )

    def start(self) -> None:
        """From the same random state, all draw the same order of the data."""
        set_random_state(self._from_first(random_state))
        self._align_all()

    def align_if_due(self) -> None:
        if self._run.step - self._aligned_at >= _STEPS_BETWEEN_ALIGNMENTS:
            self._align_all()

    def align_weights(self) -> None:
        states = states_of(self._run)
        values = self._from_first(lambda: states)
        if self._processes.rank:
            assign_all(states, values)

    def _align_all(self) -> None:
        self.align_weights()
        state_dict = self._from_first(self._run.optimizer.state_dict)
        if self._processes.rank:
            self._run.optimizer.load_state_dict(state_dict)
        self._aligned_at = self._run.step

    def _from_first(self, get_state: Callable[[], Any]) -> Any:
        return self._processes.on_first(lambda: take_snapshot(get_state())).state()
