"""How `train` goes on from a published language model, on text or on chats."""

from pathlib import Path

from gradloom import optim
from gradloom.backends.choice import current_device
from gradloom.backends.compiled import CompiledDevice
from gradloom.cli.flags import TrainFlags
from gradloom.cli.output import tell
from gradloom.cli.saved import text_parts
from gradloom.data.text.pretrained_tokenizer import PretrainedTokenizer
from gradloom.errors import UsageError
from gradloom.models.language_model import LanguageModel, lora, repack
from gradloom.nn import Module
from gradloom.recipes.memory import fit_into_memory, gigabytes
from gradloom.tensors.tracing.compile import precision_on

TEXT_CONTEXT = 256
_RATE, _ADAPTER_RATE = 5e-5, 3e-4
_EPOCHS = 3
_FEWEST_STEPS = 20
# (batch size, the most steps by default)
_ON_A_CARD, _ELSEWHERE = (8, 1000), (4, 100)


def is_pretrained(model: Module) -> bool:
    return isinstance(model, LanguageModel) and (
        isinstance(model.preprocessing, PretrainedTokenizer)
        or model.weights != "f32"
        or model.lora_rank is not None
    )


def context_for(model: Module, default: int) -> int:
    """How many tokens to evaluate on at once: as many as in its last fine-tuning."""
    notes = model.metadata if isinstance(model.metadata, dict) else {}
    tuned = notes.get("fine_tuned_context")
    longest: int = model.context  # type: ignore[attr-defined]
    return min(tuned if type(tuned) is int and tuned > 0 else default, longest)


class FineTuning:
    """It readies the model for what the flags ask, and then says how to train it."""

    def __init__(self, flags: TrainFlags, model: Module, path: Path, default_context: int) -> None:
        self.tokenizer, longest = text_parts(model, path)
        if not isinstance(model, LanguageModel):
            raise UsageError(
                f"Only a GPT or a Llama can be fine-tuned in this way, but {path} is a "
                f"{type(model).__name__}. Train it on plain text, without --lora."
            )
        if flags.context is not None and flags.context > longest:
            raise UsageError(
                f"{path} sees at most {longest:,} tokens, but --context is {flags.context:,}. "
                "Lower it."
            )
        self._flags, self.model = flags, model
        self.context = flags.context or context_for(model, default_context)
        is_card = current_device().info.kind == "discrete"
        batch_size, self._most_steps = _ON_A_CARD if is_card else _ELSEWHERE
        self.batch_size = flags.batch_size or max(batch_size, flags.micro_batch or 1)
        if flags.micro_batch and self.batch_size % flags.micro_batch:
            raise UsageError(
                f"--micro-batch {flags.micro_batch} does not divide the batch of "
                f"{self.batch_size}. Make --batch-size a multiple of it."
            )
        if flags.lora is not None and flags.lora != model.lora_rank:
            lora(model, flags.lora)
            if model.weights == "f32":
                repack(model, "f16")
        elif model.lora_rank is None:
            repack(model, "f32")
        if isinstance(model.metadata, dict | None):
            model.metadata = (model.metadata or {}) | {"fine_tuned_context": self.context}
        rank = model.lora_rank
        self.name = f"all of {path}" if rank is None else f"adapters of rank {rank} for {path}"

    def choose_parts(self, length: int) -> int:
        """How many micro-batches make a batch of texts this long. It says what they need."""
        device, flags = current_device(), self._flags
        if not isinstance(device, CompiledDevice):
            return self.batch_size // (flags.micro_batch or self.batch_size)
        precision = precision_on(device, flags.precision or "mixed")
        rows, memory, free = fit_into_memory(
            self.model, self.batch_size, length, device, precision, flags.micro_batch
        )
        parts = self.batch_size // rows
        tell(
            f"Memory: about {gigabytes(memory.total)} of {gigabytes(free)} (weights "
            f"{gigabytes(memory.weights)}, gradients and optimizer {gigabytes(memory.optimizer)}, "
            f"activations {gigabytes(memory.activations)})."
        )
        if self.model.recomputes:
            tell("To fit, each block's activations are computed again for its gradient.")
        if parts > 1:
            tell(
                f"Each batch of {self.batch_size} goes through as {parts} micro-batches of {rows}, "
                "which the progress counts."
            )
        return parts

    def steps(self, examples: int) -> int:
        in_epoch = -(-examples // self.batch_size)
        default = min(max(_EPOCHS * in_epoch, _FEWEST_STEPS), self._most_steps)
        return self._flags.length(in_epoch, default)

    def optimizer(self, steps: int, parts: int) -> optim.AdamW:
        """Warm-up, then a cosine down to a tenth. Nothing decays: the weights are good already."""
        peak = self._flags.lr or (_RATE if self.model.lora_rank is None else _ADAPTER_RATE)
        return optim.AdamW(
            [parameter for parameter in self.model.parameters() if parameter.requires_grad],
            lr=optim.warmup_cosine(peak, steps, steps // 20, final=peak / 10),
            weight_decay=0.0,
            max_grad_norm=1.0,
            accumulation_steps=parts,
        )
