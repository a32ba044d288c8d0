"""Names the layer of a model whose values are too large for precision="f16"."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from gradloom.backends.choice import current_device
from gradloom.data.examples import Examples
from gradloom.dtypes import FLOATS, LARGEST_HALF, DType
from gradloom.errors import Float16RangeError
from gradloom.nn.module import Module, observing, walk
from gradloom.tensors.context import no_grad
from gradloom.tensors.ops.randomness import random_state, set_random_state
from gradloom.tensors.record import as_tensor
from gradloom.tensors.tensor import Tensor
from gradloom.tensors.tracing.compile import precision_on
from gradloom.train.forms import Source, as_batch, is_single_use
from gradloom.train.named import call

_LIMIT = LARGEST_HALF[DType.FLOAT16]
_MOST_BATCHES_SEARCHED = 200


def is_f16(precision: str) -> bool:
    return precision_on(current_device(), precision) == "f16"


def inputs_of(source: Source, batch_size: int) -> Iterator[tuple[Any, ...]]:
    """The model's arguments for each batch, if the source can be read once more."""
    if isinstance(source, Examples):
        yield from (inputs for inputs, _ in source.batches(batch_size))
    elif not is_single_use(source):
        yield from (as_batch(pair)[0] for pair in source)


def find_overflow(model: Callable[..., Any], batches: Iterable[tuple[Any, ...]]) -> str | None:
    """Run the model in float32, and describe the first value that float16 cannot hold.

    The model's buffers and the random state are left as they were.
    """
    layers = list(walk(model)) if isinstance(model, Module) else []
    paths = {id(layer): path for path, layer in reversed(layers)}
    findings: list[str] = []

    def look_at(layer: Module, inputs: tuple[Any, ...], output: Any) -> None:
        path = paths.get(id(layer))
        name = f"{type(layer).__name__}{f' (layer {path})' if path else ''}"
        # A layer without weights of its own multiplies nothing, and may well be given a mask.
        given = inputs[:1] if layer.parameters() and len(layer.modules()) == 1 else ()
        for verb, value in [*(("gets", x) for x in given), ("gives", output)]:
            if not findings and (size := _largest(value)) > _LIMIT:
                findings.append(f"{name} {verb} values up to {size:.3g}")

    buffers = [(x, x.detach()) for x in model.buffers()] if isinstance(model, Module) else []
    random = random_state()
    try:
        with no_grad(), observing(look_at):
            for inputs in itertools.islice(batches, _MOST_BATCHES_SEARCHED):
                call(model, type(inputs)(map(as_tensor, inputs)))
                if findings:
                    return (
                        f"The model cannot run in f16: {findings[0]}, and float16 ends at "
                        f"{_LIMIT:,.0f}. Scale the inputs, or use precision 'bf16' or 'f32'."
                    )
    finally:
        set_random_state(random)
        for buffer, value in buffers:
            buffer.assign(value)
    return None


def _largest(value: object) -> float:
    is_float = isinstance(value, Tensor) and value._node.dtype in FLOATS and value.size
    return float(abs(as_tensor(value)).max().item()) if is_float else 0.0


@contextmanager
def naming_overflow(model: Callable[..., Any], source: Source, batch_size: int) -> Iterator[None]:
    """Replace the device's report of an overflow, which knows no layers, by one that names it."""
    try:
        yield
    except Float16RangeError:
        if finding := find_overflow(model, inputs_of(source, batch_size)):
            raise Float16RangeError(finding) from None
        raise
