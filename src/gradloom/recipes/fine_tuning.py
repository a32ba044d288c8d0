"""`gl.fine_tuning_recipe`: how a published language model learns a text or chats."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gradloom import optim
from gradloom.backends.choice import current_device
from gradloom.backends.compiled import CompiledDevice
from gradloom.checks import checked_count
from gradloom.data.dataset import Dataset
from gradloom.data.text.chat_file import DEFAULT_CONTEXT, ChatDataset, holds_chats, read_chats
from gradloom.data.text.pretrained_tokenizer import PretrainedTokenizer
from gradloom.errors import UsageError
from gradloom.formats.loading import load
from gradloom.models import language_model
from gradloom.models.decoder import Decoder
from gradloom.models.language_model import LanguageModel, repack
from gradloom.nn import Module
from gradloom.nn.functional import cross_entropy
from gradloom.recipes.baselines import commonest_token
from gradloom.recipes.chats import accuracy, answer_loss, answer_tokens, chat_tokenizer
from gradloom.recipes.job import Job
from gradloom.recipes.memory import fit_into_memory, gigabytes
from gradloom.recipes.overrides import Overrides
from gradloom.recipes.prose import (
    Data,
    Model,
    Prose,
    open_model,
    require_context,
    require_tokenizer,
    token_baseline,
)
from gradloom.recipes.recipe import Recipe
from gradloom.recipes.saved import Source, text_parts
from gradloom.tensors.tracing.compile import precision_on

TEXT_CONTEXT = 256
_RATE, _ADAPTER_RATE = 5e-5, 3e-4
_EPOCHS = 3
_FEWEST_STEPS = 20
# (batch size, the most steps by default)
_ON_A_CARD, _ELSEWHERE = (8, 1000), (4, 100)


@dataclass(eq=False)
class FineTuningRecipe(Recipe):
    """Steps count updates. The job's steps, and so the history's, count micro-batches."""

    model: LanguageModel
    micro_batch: int | None = None  # None takes the largest that fits
    _remarks: list[str] = field(default_factory=list, repr=False)

    def job(self, overrides: Overrides) -> Job:
        usual_size, most_steps = _pace()
        batch_size = overrides.batch_size or max(usual_size, self.micro_batch or 1)
        dataset = self.dataset
        if isinstance(dataset, ChatDataset):
            file, tokenizer = dataset.file, dataset.preprocessing
            assert isinstance(tokenizer, PretrainedTokenizer)
            parts, remarks = self._micro_batches(batch_size, file.lengths[-1], overrides.precision)
            packs = type(self.model).forward is Decoder.forward  # which takes segments
            context = self.model.context if packs else None
            dataset, examples = file.dataset(tokenizer, batch_size, parts, context), len(file.train)
            targets = answer_tokens(file.train), answer_tokens(file.held_out)
            baseline = commonest_token(*targets, tokenizer)
        else:
            length, examples = dataset.train.context, len(dataset.train)
            parts, remarks = self._micro_batches(batch_size, length, overrides.precision)
            baseline = token_baseline(dataset)
        steps_in_epoch = -(-examples // batch_size)
        usual_steps = min(max(_EPOCHS * steps_in_epoch, _FEWEST_STEPS), most_steps)
        steps = overrides.length(steps_in_epoch, usual_steps)
        return Job(
            self.description,
            self.model,
            dataset,
            self._optimizer(overrides.lr, steps, parts),
            batch_size // parts,
            steps * parts,
            baseline,
            answer_loss if isinstance(dataset, ChatDataset) else cross_entropy,
            starts_trained=True,
            remarks=[*self._remarks, *remarks],
            metric_function=accuracy if isinstance(dataset, ChatDataset) else None,
        )

    def _micro_batches(
        self, batch_size: int, length: int, precision: str | None
    ) -> tuple[int, list[str]]:
        """How many make a batch of texts this long, and remarks on the memory that they need."""
        if self.micro_batch and batch_size % self.micro_batch:
            raise UsageError(
                f"--micro-batch {self.micro_batch} does not divide the batch of {batch_size}. Make "
                "--batch-size a multiple of it."
            )
        device = current_device()
        if not isinstance(device, CompiledDevice):
            return batch_size // (self.micro_batch or batch_size), []
        planned = precision_on(device, precision or "mixed")
        rows, memory, free = fit_into_memory(
            self.model, batch_size, length, device, planned, self.micro_batch
        )
        parts = batch_size // rows
        of_free = "" if free is None else f" of {gigabytes(free)}"
        remarks = [
            f"Memory: about {gigabytes(memory.total)}{of_free} (weights "
            f"{gigabytes(memory.weights)}, gradients and optimizer {gigabytes(memory.optimizer)}, "
            f"activations {gigabytes(memory.activations)})."
        ]
        if free is None and (parts > 1 or self.model.recomputes):
            remarks.append(
                f"{device.info.name} does not say how much memory it has, so the step is kept "
                "small. On a large card, a larger --micro-batch or --device vulkan may be faster."
            )
        if self.model.recomputes:
            remarks.append("To fit, each block's activations are computed again for its gradient.")
        if parts > 1:
            remarks.append(
                f"Each batch of {batch_size} goes through as {parts} micro-batches of {rows}, "
                "which the progress counts."
            )
        return parts, remarks

    def _optimizer(self, lr: float | None, steps: int, parts: int) -> optim.AdamW:
        """Warm-up, then a cosine down to a tenth. Nothing decays: the weights are good already."""
        peak = lr or (_RATE if self.model.lora_rank is None else _ADAPTER_RATE)
        return optim.AdamW(
            [parameter for parameter in self.model.parameters() if parameter.requires_grad],
            lr=optim.warmup_cosine(peak, steps, steps // 20, final=peak / 10),
            weight_decay=0.0,
            max_grad_norm=1.0,
            accumulation_steps=parts,
        )


def fine_tuning_recipe(
    data: Any,
    network: Model,
    *,
    lora: int | None = None,
    weights: str | None = None,
    context: int | None = None,
    micro_batch: int | None = None,
) -> FineTuningRecipe:
    """What `gradloom train --model` does with a published model, on a text or on chats.

    `data` is what `gl.data.text` or `gl.data.chats` takes or returns. `network` is a hub name, a
    path, or a decoder, which is changed in place. `lora` is the rank of adapters to train instead
    of all the weights. `weights` is the format of the frozen matrices under them, such as "q4".
    """
    if micro_batch is not None:
        micro_batch = checked_count("micro_batch", micro_batch)
    if isinstance(data, ChatDataset) or holds_chats(data):
        model, source = _opened(network, lora, weights)
        return _tuning_on_chats(data, model, source, lora, context, micro_batch)
    prose = Prose(data)
    model, source = _opened(network, lora, weights)
    return tuning_on_prose(prose, model, source, lora, context, micro_batch)


def _opened(network: Model, rank: int | None, weights: str | None) -> tuple[Module, Source]:
    if weights == "f32" and rank is not None:
        raise UsageError("Matrices under adapters are frozen in 16 bits or fewer, and not in f32.")
    if weights not in (None, "f32") and rank is None:
        raise UsageError(
            f"Matrices in {weights} are frozen, so only adapters over them can be trained. Add "
            "--lora 8, or the rank that the model's adapters have."
        )
    if weights is None:
        return open_model(network)
    if not isinstance(network, Module):  # each matrix is rounded as it is read
        return load(network, weights=weights), Path(network)
    model, source = open_model(network)
    repack(_language_model(model, source), weights)
    return model, source


def tuning_on_prose(
    prose: Prose,
    model: Module,
    source: Source,
    lora: int | None = None,
    context: int | None = None,
    micro_batch: int | None = None,
) -> FineTuningRecipe:
    tokenizer, longest = text_parts(model, source)
    model = _language_model(model, source)
    prose.require_within(longest, context, source)
    usual = context_for(model, TEXT_CONTEXT)
    dataset = prose.dataset(tokenizer, context, usual, least_windows=2)
    description = _prepare(model, source, lora, context or prose.given_context or usual)
    return FineTuningRecipe(model, dataset, description, micro_batch)


def _tuning_on_chats(
    data: Data,
    model: Module,
    source: Source,
    lora: int | None,
    context: int | None,
    micro_batch: int | None,
) -> FineTuningRecipe:
    tokenizer, remarks = chat_tokenizer(model, source)
    _, longest = text_parts(model, source)
    model = _language_model(model, source)
    require_context(context, longest, source)
    if isinstance(data, Dataset):
        assert isinstance(data, ChatDataset)
        require_tokenizer(data, tokenizer)
        if context is not None or data.file.lengths[-1] > longest:
            raise UsageError(
                f"The chats are cut to a context already. Give gl.data.chats one of at most "
                f"{longest:,} tokens, and the recipe none."
            )
        file, context = data.file, max(context_for(model, DEFAULT_CONTEXT), data.file.lengths[-1])
    else:
        context = context or context_for(model, DEFAULT_CONTEXT)
        file = read_chats(data, tokenizer, context)
    description = _prepare(model, source, lora, context)
    dataset = file.dataset(tokenizer, _pace()[0])
    return FineTuningRecipe(model, dataset, description, micro_batch, remarks)


def is_pretrained(model: Module) -> bool:
    return isinstance(model, LanguageModel) and (
        isinstance(model.preprocessing, PretrainedTokenizer)
        or model.weights != "f32"
        or model.lora_rank is not None
    )


def context_for(model: Module, default: int) -> int:
    """How many tokens to take at once: as many as in the model's last fine-tuning."""
    notes = model.metadata if isinstance(model.metadata, dict) else {}
    tuned = notes.get("fine_tuned_context")
    longest: int = model.context  # type: ignore[attr-defined]
    return min(tuned if type(tuned) is int and tuned > 0 else default, longest)


def _pace() -> tuple[int, int]:
    return _ON_A_CARD if current_device().info.kind == "discrete" else _ELSEWHERE


def _language_model(model: Module, source: Source) -> LanguageModel:
    if not isinstance(model, LanguageModel):
        raise UsageError(
            f"Only a GPT, a Llama or a Decoder can be fine-tuned in this way, but {source} is a "
            f"{type(model).__name__}. Train it on plain text, without --lora."
        )
    return model


def _prepare(model: LanguageModel, source: Source, rank: int | None, context: int) -> str:
    """Add adapters beside frozen 16-bit matrices, or make all weights trainable. Says which."""
    if rank is not None and rank != model.lora_rank:
        language_model.lora(model, rank)
        if model.weights == "f32":
            repack(model, "f16")
    elif model.lora_rank is None:
        repack(model, "f32")
    if isinstance(model.metadata, dict | None):
        model.metadata = (model.metadata or {}) | {"fine_tuned_context": context}
    if model.lora_rank is None:
        return f"all of {source}"
    return f"adapters of rank {model.lora_rank} for {source}"
