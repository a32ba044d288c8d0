"""`gl.from_torch`: PyTorch's weights in a model of ours, whose channels come last."""

from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np

from gradloom import nn
from gradloom.dtypes import Array, Shape, as_array
from gradloom.errors import DTypeError, ShapeError, UsageError
from gradloom.frontends.torch.orders import Orders
from gradloom.models.tracing import Call, as_inputs, require_module, tensors_in, trace_calls
from gradloom.nn.cells import Cell
from gradloom.nn.convolutions import Convolution, TransposedConvolution
from gradloom.nn.loading import describe_unmatched, named_array, some_names, unmatched_keys
from gradloom.nn.module import Module, evaluating, named_states
from gradloom.nn.norms import ChannelNorm
from gradloom.nn.recurrent import Recurrent
from gradloom.tensors.context import no_grad
from gradloom.tensors.state import State
from gradloom.tensors.tensor import Tensor
from gradloom.tensors.tracing.compile import compile

Model = TypeVar("Model", bound=Module)

_WRAPPERS = ("module.", "_orig_mod.")  # what DataParallel and torch.compile put before each key
_TOLERANCE = 1e-4  # of the largest output


def from_torch(
    model: Model, state_dict: Mapping[str, Any], example: Any, *, expected_output: Any = None
) -> Model:
    """Give `model` the weights of its PyTorch twin, or leave it as it was and say why not.

    `example` is a batch for `model`, channels last; for several inputs, a tuple of them.
    `expected_output` is what the twin gives for that batch in eval mode. With it the result is
    checked, and a model that leaves room for doubt can be converted too.
    """
    require_module("gl.from_torch", model)
    values = _matched_values(model, state_dict)
    inputs = as_inputs(example)
    _require_telling(inputs, needs_variety=expected_output is not None)
    calls = trace_calls(model, inputs)
    converted, doubts = _converted(model, values, calls, guess_images=True)
    if expected_output is None:
        if doubts:
            raise UsageError(
                f"gl.from_torch cannot be sure of the order of PyTorch's weights: {doubts[0]}. "
                "Pass the PyTorch model's output for the same batch as expected_output=, so that "
                "a conversion can be checked; or flatten as PyTorch does, after "
                "x.transpose(0, 3, 1, 2)."
            )
        model.load_state_dict(converted)
        return model
    error = _load_if_right(model, converted, inputs, expected_output)
    if error is not None and doubts:
        converted, _ = _converted(model, values, calls, guess_images=False)
        error = _load_if_right(model, converted, inputs, expected_output)
    if error is not None:
        raise UsageError(
            f"With PyTorch's weights, the output differs from expected_output by {error:.2g} of "
            f"its largest value{f' ({doubts[0]})' if doubts else ''}, so the model was left as it "
            "was. Check that the two compute the same, and that PyTorch's ran in eval mode, in "
            "float32, on the same batch with its channels first."
        )
    return model


def _matched_values(model: Module, state_dict: Mapping[str, Any]) -> dict[str, Array]:
    if not isinstance(state_dict, Mapping):
        raise DTypeError(
            f"gl.from_torch takes a dict of PyTorch's tensors, but got {type(state_dict).__name__}."
            " Pass torch_model.state_dict(), or torch.load(path)."
        )
    states, given = named_states(model), dict(state_dict)
    for wrapper in 2 * _WRAPPERS:
        if given.keys().isdisjoint(states) and all(str(key).startswith(wrapper) for key in given):
            given = {key.removeprefix(wrapper): value for key, value in given.items()}
    # Old checkpoints have no count of batches, and PyTorch loads them too.
    counts = [name for name in states if name.endswith("num_batches_tracked")]
    unmatched = unmatched_keys(states, dict.fromkeys([*given, *counts]))
    if any(unmatched):
        raise UsageError(
            f"PyTorch's weights do not fit {type(model).__name__}: {describe_unmatched(unmatched)}."
            " Give the layers the same names and places in both models, or rename the keys."
        )
    values = {}
    for name, value in given.items():
        if isinstance(value, Tensor):
            raise DTypeError(
                f"The value for {name!r} is a tensor of gradloom, and so needs no conversion. Use "
                "model.load_state_dict()."
            )
        values[name] = named_array(name, value)
    return values


def _require_telling(inputs: tuple[Any, ...], needs_variety: bool) -> None:
    tensors = tensors_in(inputs)
    if not tensors or not all(tensor.size for tensor in tensors):
        raise UsageError(
            "The example is a batch of one or more examples, such as np.zeros((1, 28, 28, 1)), "
            "and not a shape."
        )
    if needs_variety and not any(len(np.unique(x.numpy())) > 1 or x.size == 1 for x in tensors):
        raise UsageError(
            "All the values in the example are equal, so expected_output could not show weights "
            "in a wrong order. Use real or random examples."
        )


def _read_orders(model: Module, calls: list[Call], guess_images: bool) -> Orders:
    orders = Orders(guess_images)
    names = {id(module): name for name, module in model.named_modules()}
    for tensor in calls[-1].inputs:
        orders.note_input(tensor._node)
    for module, inputs, outputs in calls:
        name = names.get(id(module))
        kind = type(module).__name__
        orders.place = f"in or just before {kind} {name!r}" if name else f"in {kind}'s forward"
        # None of their operations is a window, so only the type shows that these take images.
        if (
            isinstance(module, ChannelNorm | nn.GroupNorm | nn.Upsample)
            and inputs
            and inputs[0].ndim > 2
        ):
            orders.read_channel_wise(inputs[0]._node, outputs[0]._node)
        elif isinstance(module, nn.GroupNorm) and inputs:
            orders.read_by_position(inputs[0]._node)
        orders.read([tensor._node for tensor in outputs])
    for tensor in calls[-1].outputs:
        orders.note_output(tensor._node)
    return orders


def _converted(
    model: Module, values: dict[str, Array], calls: list[Call], guess_images: bool
) -> tuple[dict[str, Array], list[str]]:
    """A state dict for `model`, and the doubts about it."""
    orders = _read_orders(model, calls, guess_images)
    unused = []
    for name, module in model.named_modules():
        if isinstance(module, TransposedConvolution):
            orders.transposed_kernels[id(module.weight)] = module.groups
        elif isinstance(module, Convolution):
            orders.kernels.add(id(module.weight))
        elif isinstance(
            module, nn.Linear | nn.Embedding | nn.MultiheadAttention | Recurrent | Cell
        ):
            orders.matrices.update(map(id, module.parameters()))
        if isinstance(module, nn.Linear) and id(module.weight) not in orders.axes:
            unused.append(name)
    has_images = bool(orders.saw_images or orders.kernels or orders.transposed_kernels)
    if unused and has_images:
        raise UsageError(
            f"In eval mode, the example does not reach {some_names(unused)}, so gl.from_torch "
            "cannot tell whether a flattened image goes in or out there. Take it out of the model "
            "and the state_dict, or convert a module whose forward uses it."
        )
    converted = {}
    for name, state in named_states(model).items():
        if name not in values:
            if name.endswith("num_batches_tracked"):
                converted[name] = state.numpy()
            continue
        orders.place = f"for {name!r}"
        value = _with_our_axes(name, values[name], state, orders, has_images)
        for axis, order in orders.axes.get(id(state), {}).items():
            if (np.diff(order.positions()) != 1).any():
                value = value.take(order.positions(), axis)
        converted[name] = value
    return converted, orders.doubts


def _require_shape(name: str, value: Array, shape: Shape) -> None:
    if value.shape != shape:
        raise ShapeError(
            f"For this model, PyTorch's {name!r} would have shape {shape}, but it has shape "
            f"{value.shape}. Build both models with the same sizes, and pass the weights as "
            "PyTorch has them."
        )


def _with_our_axes(
    name: str, value: Array, state: State, orders: Orders, has_images: bool
) -> Array:
    if id(state) in orders.kernels:
        if id(state) in orders.transposed_kernels:
            orders.doubt("a convolution and a transposed one share a weight")
        _require_shape(name, value, (state.shape[0], state.shape[-1], *state.shape[1:-1]))
        return np.moveaxis(value, 1, -1)
    if groups := orders.transposed_kernels.get(id(state)):
        outputs, *kernel, inputs = state.shape
        _require_shape(name, value, (inputs * groups, outputs // groups, *kernel))
        by_group = value.reshape(groups, inputs, outputs // groups, *kernel)
        return np.moveaxis(by_group, 1, -1).reshape(state.shape)
    if value.size == state.size == max(value.shape, default=1) == max(state.shape, default=1):
        return value.reshape(state.shape)  # such as [channels, 1, 1] for [channels]
    if has_images and id(state) not in orders.matrices:
        # A parameter of the user's own may be an image, with or without an axis before it.
        axes = (0, 1) if value.ndim <= 3 and 1 not in value.shape[:1] else (1, 0)
        moved = [np.moveaxis(value, axis, -1) for axis in axes if axis < value.ndim]
        options = [*moved, value] if orders.guess_images else [value, *moved]
        fitting = [option for option in options if option.shape == state.shape]
        if any(not np.array_equal(fitting[0], option) for option in fitting[1:]):
            orders.doubt(f"the shape {value.shape} fits with the channels first or last")
        value = fitting[0] if fitting else value
    _require_shape(name, value, state.shape)
    return value


def _load_if_right(
    model: Module, weights: dict[str, Array], inputs: tuple[Any, ...], expected: Any
) -> float | None:
    """Load the weights if they give the `expected` output. Otherwise, return the error."""
    before, is_right = model.state_dict(), False
    try:
        model.load_state_dict(weights)
        with evaluating(model), no_grad():
            outputs = [output.numpy() for output in tensors_in(compile(model)(*inputs))]
        wanted = _arrays_in(expected)
        if len(wanted) != len(outputs):
            raise UsageError(
                f"The model gives {len(outputs)} tensors, but expected_output has {len(wanted)}."
            )
        error = float(np.max(list(map(_difference, outputs, wanted))))
        is_right = error <= _TOLERANCE
    finally:
        # If right, once more, since the model's forward may have assigned to a buffer.
        model.load_state_dict(weights if is_right else before)
    return None if is_right else error


def _arrays_in(nest: Any) -> list[Array]:
    if isinstance(nest, tuple | list | Mapping):
        items = nest.values() if isinstance(nest, Mapping) else nest
        return [array for item in items for array in _arrays_in(item)]
    return [] if nest is None else [as_array(nest)]


def _difference(ours: Array, theirs: Array) -> float:
    """Relative to the largest of `theirs`, which may have its channels first."""
    theirs = theirs.astype(np.float64)
    layouts = [theirs, np.moveaxis(theirs, 1, -1)] if theirs.ndim > 2 else [theirs]
    errors = [np.abs(ours - x).max(initial=0) for x in layouts if x.shape == ours.shape]
    if not errors:
        raise ShapeError(
            f"The model's output has shape {ours.shape}, but expected_output has {theirs.shape}. "
            "Give PyTorch's output for the same batch."
        )
    return float(min(errors) / (np.abs(theirs).max(initial=0) or 1))
