"""Trades time for memory: a block's activations are computed again when its gradient is due."""

import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from gradloom.dtypes import DType
from gradloom.graph import build
from gradloom.nn.module import Module
from gradloom.tensors.autograd.gradients import Unreached, history_of, pull_back
from gradloom.tensors.context import context, no_grad
from gradloom.tensors.ops.arithmetic import where
from gradloom.tensors.record import as_tensor, with_gradient
from gradloom.tensors.tensor import Tensor


class _Pass(threading.local):
    is_second = False


_pass = _Pass()


def is_recomputing() -> bool:
    return _pass.is_second


@contextmanager
def _second_pass() -> Iterator[None]:
    before = _pass.is_second, context.grad_enabled
    _pass.is_second = context.grad_enabled = True
    try:
        yield
    finally:
        _pass.is_second, context.grad_enabled = before


def recomputing(block: Module, x: Tensor, *others: Any) -> Tensor:
    """block(x, *others), keeping only x. The block draws nothing, and `others` get no gradient."""
    with no_grad():
        output = block(x, *others)
    kept = x
    if context.trace is not None and context.trace.precision != "f32":
        # The second pass rounds all its activations to 16 bits, so its input may be rounded too.
        # bfloat16 has the range that a residual stream needs.
        kept = Tensor._of(build.copy_of(build.cast(x._node, DType.BFLOAT16)))
    trained = [parameter for parameter in block.parameters() if parameter.requires_grad]
    latest: list[Any] = [None, None]  # a gradient and its shares: one pass serves all the rules

    def share(number: int, gradient: Tensor, _: Tensor) -> Tensor:
        if latest[0] is not gradient:
            # This is x, but the compiler can neither merge the two passes nor start the second
            # before the gradient has arrived.
            again = where(gradient > 0, kept, kept).astype(x.dtype).detach()
            with _second_pass():
                result = block(again, *others)
            shares = pull_back([(result, gradient)], history_of([result]), [again, *trained])
            again._links = ((x, lambda gradient, _: gradient),)  # for second derivatives
            latest[:] = gradient, shares
        found: Tensor | None = latest[1][number]
        return Unreached._of(gradient._node) if found is None else found

    sources = enumerate([x, *map(as_tensor, trained)])
    return with_gradient(output, *((source, functools.partial(share, n)) for n, source in sources))
