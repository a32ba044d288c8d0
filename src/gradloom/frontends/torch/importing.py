"""`gl.import_torch`: a PyTorch module as a model of ours."""

import sys
from collections.abc import Mapping
from typing import Any

from gradloom.errors import DTypeError
from gradloom.frontends.torch.library import Library
from gradloom.frontends.torch.model import TorchModel
from gradloom.tensors.context import Trace, deferring


def import_torch(module: Any, example: Any) -> TorchModel:
    """A model that computes what the PyTorch `module` does, with a copy of its weights.

    `example` is a tensor, a tuple of them, or a dict of keyword arguments. The model is called as
    the module is, in PyTorch's layouts and with any sizes that the module takes. It starts in the
    module's mode, and `state_dict()` has the module's keys and shapes.
    """
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(module, torch.nn.Module):
        raise DTypeError(
            f"gl.import_torch takes a torch.nn.Module, but got {type(module).__name__}. Build the "
            "module, load its weights into it, and pass that."
        )
    if any(isinstance(part, torch.jit.ScriptModule) for part in module.modules()):
        raise DTypeError(
            "gl.import_torch runs a module's Python, which TorchScript lacks. Pass the module that "
            "was scripted, or export it as ONNX and open that with gl.load."
        )
    from gradloom.frontends.torch.tracing.source import Source, copied_states

    is_named = isinstance(example, Mapping)
    inputs = () if is_named else example if isinstance(example, tuple) else (example,)
    keywords = example if is_named else {}
    states, source = copied_states(module), Source(module)
    outline = source.outline(states, inputs, keywords)
    model = TorchModel(outline, states, Library([], {}, source))
    model._set_modes(source.modes())
    # A run that computes nothing finds what cannot be imported now, and not at the first batch.
    with deferring(Trace("f32")):
        model(*inputs, **keywords)
    return model
