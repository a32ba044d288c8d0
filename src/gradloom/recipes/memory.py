"""Fits a language model's training step into a device's memory, by planning it without running."""

import math
from typing import NamedTuple

from gradloom.backends.compiled import CompiledDevice
from gradloom.backends.pool import block_size
from gradloom.dtypes import DType, Precision
from gradloom.errors import OutOfMemoryError
from gradloom.graph import build
from gradloom.graph.node import capture
from gradloom.models.language_model import LanguageModel
from gradloom.nn.functional import cross_entropy
from gradloom.nn.module import evaluating
from gradloom.tensors.autograd.gradients import grad
from gradloom.tensors.context import Trace, deferring, no_grad
from gradloom.tensors.tensor import Tensor

# The rest is for the driver, for other programs, and for what the plan of a real step adds.
_USABLE_SHARE = 0.85
# A processor is busy with this many tokens, and memory beyond that only costs page faults.
_ENOUGH_TOKENS_FOR_A_CPU = 1024
_MOST_LOGITS = 2**29
_ADAM_MOMENTS = 2


class StepMemory(NamedTuple):
    """In bytes."""

    weights: int
    optimizer: int  # with the gradients
    activations: int

    @property
    def total(self) -> int:
        return sum(self)


class Fit(NamedTuple):
    rows: int  # of a micro-batch
    memory: StepMemory
    free: int | None  # None if the device does not say


def step_memory(
    model: LanguageModel, shape: tuple[int, int], device: CompiledDevice, precision: Precision
) -> StepMemory:
    """Of a step of Adam on ids of this shape, with all the gradients kept for clipping."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    ids, targets = (Tensor._of(build.leaf(shape, DType.INT32)) for _ in range(2))
    with evaluating(model), deferring(Trace(precision)):
        loss = cross_entropy(model.train()(ids), targets)
        with no_grad():
            gradients = grad(loss, trained)
    graph, _ = capture([x._node for x in (loss, *gradients)])
    plan = device.plan(graph, precision)

    def size_of(tensors: list[Tensor]) -> int:
        pages = (device.page_bytes(x._node.dtype, x.size) for x in tensors)
        return sum(block_size(page) for own in pages for page in own)

    return StepMemory(
        size_of([*model.parameters(), *model.buffers()]),
        (1 + _ADAM_MOMENTS) * size_of([*trained]),
        sum(map(block_size, plan.temporaries)),
    )


def fit_into_memory(
    model: LanguageModel,
    batch_size: int,
    length: int,
    device: CompiledDevice,
    precision: Precision,
    rows: int | None = None,
) -> Fit:
    """The largest equal part of the batch that fits, unless `rows` says which.

    `model.recomputes` is switched on if not even one row fits without. Where the free memory
    is only a guess, a step that exceeds it is made as light as it can be, and then tried.
    """
    free = device.free_memory()
    most = _MOST_LOGITS // model.vocab_size
    if device.info.kind in ("cpu", "software"):
        most = min(most, _ENOUGH_TOKENS_FOR_A_CPU)
    divisors = [n for n in range(1, min(batch_size, most // length) + 1) if batch_size % n == 0]
    choices = [rows] if rows else divisors or [1]

    def planned(count: int) -> StepMemory:
        memory = step_memory(model, (count, length), device, precision)
        sums = memory.optimizer // (1 + _ADAM_MOMENTS) if count < batch_size else 0
        return memory._replace(optimizer=memory.optimizer + sums)

    for recomputes in (False,) if model.dropout else (False, True):
        model.recomputes = recomputes
        count = choices[-1]
        while True:
            memory = planned(count)
            # On all but a card, the weights are in this memory already.
            room = free if device.info.kind == "discrete" else free + memory.weights
            spare = _USABLE_SHARE * room - memory.weights - memory.optimizer
            if memory.activations <= spare:
                return Fit(count, memory, None if device.guesses_free_memory else room)
            if count == choices[0]:
                break
            likely = min(math.floor(count * spare / memory.activations), count - 1)
            count = max(n for n in choices if n <= max(likely, choices[0]))
    if device.guesses_free_memory:
        return Fit(count, memory, None)
    lighter = "Train adapters with --lora 8" if model.lora_rank is None else "Take a smaller model"
    raise OutOfMemoryError(
        f"A step on {count} texts of {length:,} tokens needs {gigabytes(memory.total)}, but "
        f"{device.info.name} has {gigabytes(room)} free, of which {_USABLE_SHARE:.0%} may be "
        f"used. {lighter}, or a shorter --context."
    )


def gigabytes(size: int) -> str:
    return f"{size / 1e9:,.2f} GB"
