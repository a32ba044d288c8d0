"""`gl.scan`: a loop whose step is traced and compiled once, however many times it runs."""

from collections.abc import Callable
from typing import Any

from gradloom.errors import DTypeError, ShapeError, UsageError
from gradloom.graph import build
from gradloom.tensors.autograd.scan_gradient import TracedStep, run_with_gradients
from gradloom.tensors.context import context, tracing_step
from gradloom.tensors.eager import require_addressable
from gradloom.tensors.record import as_tensor, fused
from gradloom.tensors.tensor import Tensor
from gradloom.tensors.tracing.host_randomness import without_host_draws
from gradloom.tensors.tracing.nesting import Structure, first_difference, put_together, take_apart
from gradloom.tensors.tracing.replay import Input


def scan(
    step: Callable[[Any, Any], tuple[Any, Any]],
    initial: Any,
    sequences: Any,
    *,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """Call `carry, outputs = step(carry, items)` for each row of `sequences`.

    Returns the last carry, and the outputs stacked along a new first axis. Each of these is a
    tensor, or tuples, lists and dicts of tensors. With `reverse` the rows are taken from the last
    to the first, and the outputs still line up with them. Inside a step the carry has no history,
    so a `gl.grad` there does not reach into earlier steps.
    """
    if context.is_scanning:
        raise UsageError("A step of gl.scan cannot call gl.scan. Write the inner loop in Python.")
    carry_layout, starts = _flatten(initial)
    items_layout, rows = _flatten(sequences)
    length = _common_length(rows)
    carries = [Tensor._of(build.leaf(x.shape, x._node.dtype)) for x in starts]
    items = [Tensor._of(build.leaf(x.shape[1:], x._node.dtype)) for x in rows]

    def call_step() -> Any:
        return step(
            put_together(carry_layout, iter(carries)), put_together(items_layout, iter(items))
        )

    with tracing_step():
        # A compiled function looks for the host's random numbers itself.
        returned = call_step() if context.trace else without_host_draws(call_step)
        if not isinstance(returned, tuple) or len(returned) != 2:
            raise UsageError(
                f"A step of gl.scan returns (carry, outputs), but got {type(returned).__name__}. "
                "Without outputs, return (carry, None)."
            )
        following_layout, following = _flatten(returned[0])
        outputs_layout, outputs = _flatten(returned[1])
    if difference := first_difference(carry_layout, following_layout, "the carry"):
        raise ShapeError(
            f"A step of gl.scan must return a carry like the one it got, but {difference}. "
            "Give the initial carry the shape and type that the step makes."
        )
    for output in outputs:
        require_addressable((length, *output.shape), length * output.size)
    traced = TracedStep(starts, carries, following, rows, items, outputs, length, bool(reverse))
    results = iter(_run(traced))
    return put_together(carry_layout, results), put_together(outputs_layout, results)


@fused
def _run(step: TracedStep) -> list[Tensor]:
    if step.length:
        return run_with_gradients(step)
    nothing = (build.constant(0, (0, *x.shape), x._node.dtype) for x in step.outputs)
    return [*step.starts, *map(Tensor._of, nothing)]


def _flatten(nest: Any) -> tuple[Structure, list[Tensor]]:
    """None stays where it is. Everything else becomes a tensor."""
    tensors: list[Tensor] = []

    def describe(value: Any) -> Input | None:
        if value is None:
            return None
        tensors.append(as_tensor(value))
        return Input(tensors[-1].shape, tensors[-1]._node.dtype)

    return take_apart(nest, describe, []), tensors


def _common_length(sequences: list[Tensor]) -> int:
    if not sequences:
        raise DTypeError(
            "gl.scan needs a sequence to know how many steps to take. For n steps that read "
            "nothing, pass gl.arange(n)."
        )
    if len({x.shape[:1] for x in sequences}) > 1 or not sequences[0].ndim:
        raise ShapeError(
            "gl.scan steps along the first axis, which must be equally long in all sequences, but "
            f"got shapes {', '.join(str(x.shape) for x in sequences)}. Move the steps' axis first "
            "with gl.moveaxis, and join a list of rows with gl.stack."
        )
    return sequences[0].shape[0]
