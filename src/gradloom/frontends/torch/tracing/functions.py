"""Traces a torch.autograd.Function with its own `backward`, which is seldom its true derivative."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
import torch.utils.checkpoint

from gradloom.frontends.torch.program import Backward, references, without_dead_code
from gradloom.frontends.torch.tracing.dispatch import Dispatcher
from gradloom.frontends.torch.tracing.recorder import Slot
from gradloom.frontends.torch.tracing.values import Unsupported, our_type


class _Context:
    """Stands in for the `ctx` that PyTorch passes to a Function."""

    def __init__(self, inputs: tuple[Any, ...]) -> None:
        self.needs_input_grad = tuple(map(_is_float, inputs))
        self.saved_tensors: tuple[Any, ...] = ()
        self.constant_results: tuple[Any, ...] = ()
        self.written: tuple[Any, ...] = ()

    def save_for_backward(self, *tensors: Any) -> None:
        self.saved_tensors = tensors

    def mark_non_differentiable(self, *tensors: Any) -> None:
        self.constant_results = tensors

    def mark_dirty(self, *tensors: Any) -> None:
        self.written = tensors

    def _ignore(self, *_: Any) -> None:
        pass

    save_for_forward = set_materialize_grads = _ignore


def _is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and bool(value.is_floating_point())


class Functions:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self.backwards: list[Backward] = []

    @contextmanager
    def intercepting(self) -> Iterator[None]:
        """Below the Python `apply`, which a module may have bound to a name when it was loaded."""

        def apply(function: Any, *inputs: Any, **keywords: Any) -> Any:
            return self._apply(function, inputs, keywords)

        base = torch.autograd.function._SingleLevelFunction
        with mock.patch.object(base, "apply", classmethod(apply), create=True):
            yield

    def _apply(self, function: Any, inputs: tuple[Any, ...], keywords: Any) -> Any:
        if function is torch.utils.checkpoint.CheckpointFunction:
            return inputs[0](*inputs[2:])  # It saves memory, and changes no gradient.
        dispatcher, context = self._dispatcher, _Context(inputs)
        recorder = dispatcher.recorder
        sources = [dispatcher.argument(x) if _is_float(x) else None for x in inputs]
        with torch.no_grad():
            if function.setup_context is torch.autograd.Function.setup_context:
                returned = function.forward(context, *inputs, **keywords)
            else:
                returned = function.forward(*inputs, **keywords)
                function.setup_context(context, inputs, returned)
        if not torch.is_grad_enabled():
            return returned
        results = list(returned) if isinstance(returned, tuple) else [returned]
        places = [
            at
            for at, x in enumerate(results)
            if _is_float(x) and not any(x is fixed for fixed in context.constant_results)
        ]
        if not places or not any(sources):
            return returned
        values = [dispatcher.argument(results[at]) for at in places]
        backward, linked = self._backward(function, context, results, places, sources)
        made = {*backward.gradients, *(n for x in backward.instructions for n, _ in x.results)}
        read = [backward.outputs, *(x.arguments for x in backward.instructions)]
        used = [{"value": number} for number in sorted(set(references(read, "value")) - made)]
        dtypes = [our_type(results[at].dtype) for at in places]
        arguments = [values, linked, used, len(self.backwards)]
        self.backwards.append(backward)
        linked_values = recorder.emit("custom_gradient", arguments, dtypes)
        for at, value, dtype in zip(places, linked_values, dtypes, strict=True):
            if not any(results[at] is x for x in context.written):
                results[at] = dispatcher.empty(results[at].shape, results[at].dtype)
                dispatcher.bind(results[at], Slot(value, dtype))
            else:
                recorder.write(dispatcher.slot(results[at]), value, keeps_history=False)
        return tuple(results) if isinstance(returned, tuple) else results[0]

    def _backward(
        self, function: Any, context: _Context, results: Any, places: list[int], sources: Any
    ) -> tuple[Backward, list[Any]]:
        """The block, and the inputs to which it gives a gradient."""
        dispatcher = self._dispatcher
        recorder = dispatcher.recorder
        for saved in context.saved_tensors:
            dispatcher.argument(saved)  # A view that is out of date is taken again out here.
        forward, recorder.instructions = recorder.instructions, []
        with torch.no_grad():
            given = [torch.zeros_like(x) if isinstance(x, torch.Tensor) else None for x in results]
            numbers = []
            for at in places:
                value = recorder.new_value()
                numbers.append(value["value"])
                dispatcher.bind(given[at], Slot(value, our_type(results[at].dtype)))
            try:
                shares = function.backward(context, *given)
                pairs = zip(
                    sources, shares if isinstance(shares, tuple) else [shares], strict=False
                )
                linked = [(x, dispatcher.argument(y)) for x, y in pairs if x and y is not None]
            except (Exception, Unsupported) as error:
                what = f"the backward of {function.__name__} ({str(error)[:200]})"
                (refusal,) = recorder.emit("refuse", [what], ["float32"])
                linked = [(source, refusal) for source in sources if source]
        outputs = [share for _, share in linked]
        instructions = without_dead_code(recorder.instructions, outputs)
        recorder.instructions = forward
        return Backward(numbers, instructions, outputs), [source for source, _ in linked]
