"""A JSON or JSON Lines file of chats, for a published language model."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from gradloom.backends.device import DeviceKind
from gradloom.cli.answers import Answers
from gradloom.cli.fine_tuning import FineTuning, context_for
from gradloom.cli.flags import DataFlags, EvaluateFlags, PredictFlags, TrainFlags
from gradloom.cli.kinds.kind import Job, Kind
from gradloom.cli.output import tell
from gradloom.cli.scoring import Baseline, Evaluation
from gradloom.data.text.chat_encoding import IGNORED, Chat
from gradloom.data.text.chat_file import DEFAULT_CONTEXT, ChatBatches, read_chats
from gradloom.data.text.chat_records import has_chat_fields
from gradloom.data.text.json_sniffing import ascii_start, is_json
from gradloom.data.text.pretrained_tokenizer import PretrainedTokenizer
from gradloom.dtypes import Array
from gradloom.errors import UsageError
from gradloom.formats.huggingface.sources import is_published
from gradloom.formats.loading import load
from gradloom.nn import Module
from gradloom.nn.functional import cross_entropy
from gradloom.tensors.tensor import Tensor
from gradloom.train.fitting import evaluate

_TOKENS_IN_BATCH = 1024
# For a model that was never tuned for chat.
_PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message.role | capitalize }}:\n{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' else '' }}\n{% endfor %}"
    "{% if add_generation_prompt %}Assistant:\n{% endif %}"
)


def answer_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """Each chat counts the same, so the gradient does not depend on how a batch is cut up."""
    totals = cross_entropy(logits, targets, reduction="none").sum(-1)
    return (totals / (targets != IGNORED).sum(-1)).mean()


class Chats(Kind):
    name = "chats"
    own_flags = ("context", "lora", "micro_batch")

    def recognises(self, flags: DataFlags, model: Module | None) -> bool:
        """JSON for a language model, or JSON with a chat's fields. Other JSON is a table."""
        path = Path(flags.data)
        start = ascii_start(path)
        if not is_json(path, start) or flags.given(["target"]):
            return False
        if model is not None:
            return hasattr(model, "context")
        name = flags.model if isinstance(flags, TrainFlags) else None
        is_for_published = name is not None and is_published(name)
        return is_for_published or bool(flags.given(self.own_flags)) or has_chat_fields(start)

    def job(self, flags: TrainFlags, device_kind: DeviceKind) -> Job:
        if flags.model in (None, "gpt"):
            raise UsageError(
                f"{flags.data} is chats, which only a published model can learn from. Add --model "
                "with its hub name or folder, such as HuggingFaceTB/SmolLM2-135M-Instruct. If it "
                "is a table, name the column to predict with --target."
            )
        path = Path(flags.model)
        model = load(path)
        tokenizer = _tokenizer_of(model, path)
        tuning = FineTuning(flags, model, path, DEFAULT_CONTEXT)
        file = read_chats(Path(flags.data), tokenizer, tuning.context)
        parts = tuning.choose_parts(file.lengths[-1])
        steps = tuning.steps(len(file.train))
        token, targets = int(np.bincount(_learnt(file.train)).argmax()), _learnt(file.held_out)
        return Job(
            tuning.name,
            model,
            file.dataset(tokenizer, tuning.batch_size, parts),
            tuning.optimizer(steps, parts),
            tuning.batch_size // parts,
            steps * parts,
            Baseline(
                float(np.mean(targets == token)), repr(tokenizer.decode([token])), len(targets)
            ),
            answer_loss,
        )

    def evaluation(self, flags: EvaluateFlags, model: Module) -> Evaluation:
        tokenizer = _tokenizer_of(model, flags.model)
        file = read_chats(Path(flags.data), tokenizer, context_for(model, DEFAULT_CONTEXT))
        chats = file.train + file.held_out if flags.all else file.held_out
        size = flags.batch_size or max(_TOKENS_IN_BATCH // file.lengths[-1], 1)
        batches = ChatBatches(chats, file.lengths, size).in_order()
        scores = evaluate(model, batches, loss=answer_loss, metrics=["accuracy"], **flags.running)
        part = flags.describe_part(f"{len(chats):,} chats", is_held_out=not flags.all)
        return Evaluation(part, scores)

    def answers(self, flags: PredictFlags, model: Module) -> Answers:
        raise UsageError(
            f"{flags.data} is chats, which are for train and evaluate. To talk to a language "
            f"model, use: gradloom chat {flags.model}"
        )


def _tokenizer_of(model: Module, path: Path) -> PretrainedTokenizer:
    tokenizer = model.preprocessing
    if not isinstance(tokenizer, PretrainedTokenizer):
        raise UsageError(
            f"Chats need a published language model with its tokenizer, but {path} is none. Give "
            "a hub name or a folder, such as HuggingFaceTB/SmolLM2-135M-Instruct."
        )
    if tokenizer.chat_template is None:
        if "eos_token" not in tokenizer.special_tokens:
            raise UsageError(
                f"{path} has no chat template, and no end token with which to close an answer. "
                "Train it on plain text, or give a model that has one."
            )
        tell(f"{path} has no chat template, so it gets a plain one, with 'User:' and 'Assistant:'.")
        # A template writes all of a chat's tokens, so it must write the first one too.
        first = json.dumps(tokenizer.decode(tokenizer.first_ids), ensure_ascii=False)
        tokenizer.chat_template = f"{{{{ {first} }}}}" * bool(tokenizer.first_ids) + _PLAIN_TEMPLATE
    return tokenizer


def _learnt(chats: Sequence[Chat]) -> Array:
    return np.concatenate([chat.targets[chat.targets != IGNORED] for chat in chats])
