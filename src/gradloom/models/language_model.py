"""What a decoder has besides its architecture: packed matrices, adapters, and recomputation."""

import inspect
import warnings
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import Any, TypeVar

from gradloom import nn
from gradloom.errors import DTypeError, ShapeError, UsageError
from gradloom.models import matrices
from gradloom.models.importance import Importance
from gradloom.models.matrices import Adapted, Packed, PackedLinear
from gradloom.models.recomputation import recomputing
from gradloom.nn import initial
from gradloom.nn.checks import check_choice, checked_number, checked_size
from gradloom.nn.module import named_states
from gradloom.tensors.context import Flag, context
from gradloom.tensors.record import TensorLike, as_tensor, with_gradient
from gradloom.tensors.tensor import Tensor


class LanguageModel(nn.Module):
    """Token ids [batch, time] to the logits of each next token, [batch, time, vocab_size]."""

    vocab_size: int
    context: int
    tied: bool  # whether the head is the token embedding
    token_embedding: nn.Module
    blocks: nn.ModuleList
    final_norm: nn.Module
    head: nn.Module

    dropout = 0.0
    weights = "f32"
    lora_rank: int | None = None
    lora_alpha: float | None = None

    def _finish(self, weights: str, lora_rank: int | None, lora_alpha: float | None) -> None:
        """A constructor's last step, once the model stands with float32 matrices."""
        rows, width = matrices.shape_of(self.token_embedding)
        with initial.shapes_only() if self.tied else nullcontext():
            self.head = matrices.linear(width, rows, bias=False)
        if self.tied:
            matrices.tie(self.head, self.token_embedding)
        self._recomputes = Flag(False)
        repack(self, weights)
        if lora_rank is not None:
            lora(self, lora_rank, lora_alpha)

    def _arguments(self) -> dict[str, Any]:
        """Keyword-only arguments are left out while they have their defaults."""
        arguments = super()._arguments()
        built_in = (x for x in type(self).__mro__ if x.__module__.startswith("gradloom."))
        constructor = next(vars(x)["__init__"] for x in built_in if "__init__" in vars(x))
        for name, parameter in inspect.signature(constructor).parameters.items():
            is_optional = parameter.kind is parameter.KEYWORD_ONLY
            if is_optional and getattr(self, name) != parameter.default:
                arguments[name] = getattr(self, name)
        return arguments

    @property
    def recomputes(self) -> bool:
        """Whether training keeps only each block's input, and runs the block again for the rest."""
        return self._recomputes.get()

    @recomputes.setter
    def recomputes(self, value: bool) -> None:
        self._recomputes.set(bool(value))

    def _checked_ids(self, tokens: TensorLike) -> Tensor:
        ids = as_tensor(tokens)
        if ids.ndim != 2 or not 1 <= ids.shape[1] <= self.context:
            raise ShapeError(
                f"{type(self).__name__} expects token ids [batch, time] with a time from 1 to its "
                f"context, {self.context}, but got shape {ids.shape}. Add a batch axis with "
                f"ids[None], or keep the last tokens with ids[:, -{self.context}:]."
            )
        return ids

    def _through_blocks(self, x: Tensor, others: Sequence[tuple[Any, ...]]) -> Tensor:
        """`others` has each block's further arguments."""
        recomputes = self.recomputes and context.grad_enabled
        if recomputes and self.dropout and self.training:
            raise UsageError(
                "Recomputation would draw other dropout masks than the forward pass did. Build "
                "the model with dropout=0, or set model.recomputes = False."
            )
        for block, own in zip(self.blocks, others, strict=True):
            x = recomputing(block, x, *own) if recomputes else block(x, *own)
        if self.weights != "f32" and self.lora_rank is None:
            x = with_gradient(x, (x, self._warn_of_frozen_matrices))
        return x

    def _warn_of_frozen_matrices(self, gradient: Tensor, _: Tensor) -> Tensor:
        warnings.warn(
            f"This {type(self).__name__}'s matrices are {self.weights}, so training moves only "
            "its norms and biases. Add adapters with gl.lora(model, 8), or train all weights "
            "after gl.load(name, weights='f32').",
            stacklevel=2,
        )
        return gradient


Model = TypeVar("Model", bound=LanguageModel)


def _linear_layers(module: nn.Module) -> Iterator[tuple[nn.Module, str, nn.Module]]:
    """Each with its owner, and its name there."""
    for owner in module.modules():
        for name, layer in owner.named_children():
            if isinstance(layer, nn.Linear | PackedLinear):
                yield owner, name, layer


def _has_values(model: nn.Module) -> bool:
    """A model that is being loaded has only shapes."""
    return any(state._node.attribute is not None for state in named_states(model).values())


def repack(model: LanguageModel, weights: str) -> None:
    """Keep the model's matrices in this format from now on. Norms and biases stay float32."""
    check_choice(model, "weights", weights, *matrices.WEIGHTS)
    if weights == model.weights:
        return
    has_values, importance = _has_values(model), Importance(model)
    places = [(model, "token_embedding", model.token_embedding), *_linear_layers(model)]
    while places:  # so that each old matrix is freed as soon as the new one stands
        owner, name, layer = places.pop(0)
        # An error in the head goes straight into the logits, and costs far more than any other.
        is_head = name == "head" or (name == "token_embedding" and model.tied)
        new = matrices.like(layer, weights, is_sensitive=is_head)
        if model.tied and layer is model.head:
            matrices.tie(new, model.token_embedding)
        elif has_values:
            importance.fill(new, matrices.values_of(layer), layer)
        if model.lora_rank is not None:
            new.requires_grad_(False)
        setattr(owner, name, new)
    model.weights = weights


def lora(model: Model, rank: int, alpha: float | None = None) -> Model:
    """Freeze a language model, and give each matrix in its blocks an adapter to train instead.

    An adapter adds `alpha / rank` times a product of that rank; by default, twice the product. It
    starts at zero. The model is changed in place, and returned.
    """
    if not isinstance(model, LanguageModel):
        raise DTypeError(
            f"gl.lora takes a GPT, a Llama or a Decoder, but got {type(model).__name__}."
        )
    if model.lora_rank is not None:
        raise UsageError(
            f"The model has adapters of rank {model.lora_rank} already. Train those further, or "
            "start again from the model without them."
        )
    rank = checked_size(model, "LoRA rank", rank)
    alpha = checked_number(model, "LoRA alpha", 2 * rank if alpha is None else alpha)
    if rank > (width := matrices.shape_of(model.token_embedding)[1]):
        raise UsageError(
            f"A LoRA rank is at most the model's width, {width}, but got {rank}. 8 or 16 is usual."
        )
    model.requires_grad_(False)
    for owner, name, layer in list(_linear_layers(model.blocks)):
        setattr(owner, name, Adapted(layer, rank, alpha).train(layer.training))
    model.lora_rank, model.lora_alpha = rank, alpha
    return model


def packed_count(model: nn.Module) -> int:
    """The weights that `parameters()` does not list."""
    packed = {id(part.elements): part.shape for part in model.modules() if isinstance(part, Packed)}
    return sum(rows * columns for rows, columns in packed.values())
