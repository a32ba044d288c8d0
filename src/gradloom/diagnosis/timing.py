"""Times a square product and two training steps."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import gradloom as gl
from gradloom import nn, optim
from gradloom.backends.choice import current_device
from gradloom.backends.device import DeviceKind
from gradloom.backends.timing import STEADY_SECONDS, race
from gradloom.dtypes import OPERAND_TYPES, Precision
from gradloom.models import CNN, GPT
from gradloom.nn import functional as F
from gradloom.tensors.tensor import Tensor

_ROUNDS = 4
_SIDES: dict[DeviceKind, int] = {"discrete": 4096, "integrated": 2048, "cpu": 1024, "software": 256}


class Timing(NamedTuple):
    work: str
    seconds: float
    flops: int | None = None


def _seconds(call: Callable[[], object]) -> float:
    return race([call], current_device().synchronize, _ROUNDS, STEADY_SECONDS)[0]


def _product(precision: Precision) -> Timing:
    side, generator = _SIDES[current_device().info.kind], np.random.default_rng(0)
    dtype = OPERAND_TYPES[precision].numpy
    a, b = (gl.tensor(generator.standard_normal((side, side), np.float32), dtype) for _ in range(2))
    multiply = gl.compile(lambda a, b: a @ b.T, precision=precision)
    return Timing(f"{side} x {side} x {side}", _seconds(lambda: multiply(a, b)), 2 * side**3)


def _step_seconds(model: nn.Module, inputs: Any, labels: Any, precision: Precision) -> float:
    optimizer = optim.AdamW(model.parameters())

    def step(inputs: Tensor, labels: Tensor) -> None:
        optimizer.minimize(F.cross_entropy(model(inputs), labels))

    compiled, batch = gl.compile(step, precision=precision), (gl.tensor(inputs), gl.tensor(labels))
    return _seconds(lambda: compiled(*batch))


def _batch(rows: int) -> int:
    """A GPU in software would take up to half a minute for a whole batch."""
    return rows // 8 if current_device().info.kind == "software" else rows


def _cnn(precision: Precision) -> Timing:
    generator, rows = np.random.default_rng(0), _batch(128)
    images, labels = generator.random((rows, 28, 28, 1)), generator.integers(0, 10, rows)
    return Timing(f"{rows} images of 28 x 28", _step_seconds(CNN(), images, labels, precision))


def _gpt(precision: Precision) -> Timing:
    tokens = np.random.default_rng(0).integers(0, 65, (_batch(8), 129))
    seconds = _step_seconds(GPT(65, 128, 2, 4, 128), tokens[:, :-1], tokens[:, 1:], precision)
    return Timing(f"2 layers of 128, {len(tokens)} x 128 tokens", seconds)


PRODUCT = "speed: product"
TIMINGS: dict[str, Callable[[Precision], Timing]] = {
    PRODUCT: _product,
    "speed: CNN training step": _cnn,
    "speed: GPT training step": _gpt,
}
