"""How a published model learns from chats: their template, and the loss."""

import json
from collections.abc import Sequence

import numpy as np

from gradloom.data.text.chat_encoding import IGNORED, Chat
from gradloom.data.text.pretrained_tokenizer import PretrainedTokenizer
from gradloom.dtypes import Array
from gradloom.errors import UsageError
from gradloom.nn import Module
from gradloom.nn.functional import cross_entropy
from gradloom.recipes.saved import Source
from gradloom.tensors.autograd.weighting import Weight, with_weight
from gradloom.tensors.ops.arithmetic import maximum
from gradloom.tensors.tensor import Tensor

# For a model that was never tuned for chat.
_PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message.role | capitalize }}:\n{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' else '' }}\n{% endfor %}"
    "{% if add_generation_prompt %}Assistant:\n{% endif %}"
)


def answer_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """Each chat counts the same, so the gradient does not depend on how a batch is cut up."""
    if targets.ndim == 2:
        totals = cross_entropy(logits, targets, reduction="none").sum(-1)
        return (totals / (targets != IGNORED).sum(-1)).mean()
    labels, counts = targets[..., 0], targets[..., 1]  # of packed chats
    chats = ((labels != IGNORED) / counts).sum()
    total = (cross_entropy(logits, labels, reduction="none") / counts).sum()
    return with_weight(total / maximum(chats, 0.5), Weight(chats))  # a process's rows may be empty


def accuracy(logits: Tensor, targets: Tensor) -> Tensor:
    """The share of the answers' tokens that are the likeliest, in packed chats too."""
    labels = targets if targets.ndim == 2 else targets[..., 0]
    count = (labels != IGNORED).sum()
    return with_weight((logits.argmax(-1) == labels).sum() / maximum(count, 1), Weight(count))


def chat_tokenizer(model: Module, source: Source) -> tuple[PretrainedTokenizer, list[str]]:
    """The model's own, which gets a template if it has none. With it comes a remark on that."""
    tokenizer = model.preprocessing
    if not isinstance(tokenizer, PretrainedTokenizer):
        raise UsageError(
            f"Chats need a published language model with its tokenizer, but {source} is none. Give "
            "a hub name or a folder, such as HuggingFaceTB/SmolLM2-135M-Instruct."
        )
    if tokenizer.chat_template is not None:
        return tokenizer, []
    if "eos_token" not in tokenizer.special_tokens:
        raise UsageError(
            f"{source} has no chat template, and no end token with which to close an answer. "
            "Train it on plain text, or give a model that has one."
        )
    # A template writes all of a chat's tokens, so it must write the first one too.
    first = json.dumps(tokenizer.decode(tokenizer.first_ids), ensure_ascii=False)
    tokenizer.chat_template = f"{{{{ {first} }}}}" * bool(tokenizer.first_ids) + _PLAIN_TEMPLATE
    return tokenizer, [
        f"{source} has no chat template, so it gets a plain one, with 'User:' and 'Assistant:'."
    ]


def answer_tokens(chats: Sequence[Chat]) -> Array:
    return np.concatenate([chat.targets[chat.targets != IGNORED] for chat in chats])
