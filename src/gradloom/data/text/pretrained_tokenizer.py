"""A published model's tokenizer, with the tokens that end its texts and its chat template."""

import itertools
import json
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from gradloom.data.preprocessing import holds_only
from gradloom.data.text.subwords import SubwordTokenizer, _require_characters
from gradloom.dtypes import Array
from gradloom.errors import DataError, UsageError

LONGEST_TEMPLATE = 200_000  # characters


class PretrainedTokenizer(SubwordTokenizer):
    """`special_tokens` are the texts that a template knows by names such as "eos_token"."""

    kind = "pretrained"
    fields = ("definition", "special_tokens", "stop_ids", "chat_template")  # type: ignore[assignment]

    def __init__(
        self,
        definition: dict[str, Any],
        special_tokens: dict[str, str],
        stop_ids: Sequence[int],
        chat_template: str | None,
    ) -> None:
        super().__init__(definition)
        is_template = isinstance(chat_template, str) and len(chat_template) <= LONGEST_TEMPLATE
        are_texts = isinstance(special_tokens, dict) and holds_only([*special_tokens.values()], str)
        for name, value, is_sound, expected in (
            ("special tokens", special_tokens, are_texts, "texts by name"),
            ("stop tokens", stop_ids, holds_only(stop_ids, int), "a list of ids"),
            (
                "chat template",
                chat_template,
                chat_template is None or is_template,
                f"a text of at most {LONGEST_TEMPLATE:,} characters",
            ),
        ):
            if not is_sound:
                raise DataError(
                    f"The tokenizer's {name} must be {expected}, but got {reprlib.repr(value)}."
                )
        self.special_tokens = special_tokens
        self.stop_ids = tuple(stop_ids)
        self.chat_template = chat_template

    def id_of(self, token: str) -> int | None:
        found: int | None = self._engine.token_to_id(token)
        return found

    def keep_whole(self, tokens: Iterable[dict[str, Any]]) -> None:
        """Never split these texts. Each is the arguments of the library's AddedToken."""
        from tokenizers import AddedToken

        known = self._engine.get_added_tokens_decoder().values()
        flags = {token.content: token.__getstate__().items() for token in known}
        if new := [x for x in tokens if not x.items() <= flags.get(x["content"], {}.items())]:
            _require_characters("".join(token["content"] for token in new))
            self._engine.add_tokens([AddedToken(**token) for token in new])
            super().__init__(json.loads(self._engine.to_str()))

    @property
    def first_ids(self) -> tuple[int, ...]:
        encoding = self._engine.encode("a")
        added = itertools.takewhile(
            lambda x: x[1] is None, zip(encoding.ids, encoding.sequence_ids, strict=True)
        )
        return tuple(token for token, _ in added)

    def encode_prompt(self, text: str) -> Array:
        """As `encode`, but with the marks that this model expects around a text."""
        _require_characters(text)
        return np.array(self._engine.encode(text).ids, np.int32)

    def encode_with_ends(self, text: str) -> tuple[Array, Array]:
        """Each token's id, and the position in `text` at which it ends, in rising order."""
        _require_characters(text)
        encoding = self._engine.encode(text, add_special_tokens=False)
        ends = np.array([end for _, end in encoding.offsets], np.int64)
        return np.array(encoding.ids, np.int32), np.maximum.accumulate(ends)

    def chat_text(self, messages: Sequence[Mapping[str, str]], *, opens_reply: bool) -> str:
        """The messages as the model was trained to see them."""
        if problem := problem_with(messages):
            raise UsageError(
                f"The messages cannot be used: {problem}. Give a list such as "
                '[{"role": "user", "content": "Hello"}].'
            )
        turns = [{**message, "content": message.get("content") or ""} for message in messages]
        return self.rendered(turns, opens_reply=opens_reply)

    def rendered(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        opens_reply: bool,
        tools: list[Any] | None = None,
    ) -> str:
        """As `chat_text`, for messages that are checked already."""
        from gradloom.data.text.chat_template import render  # late: it brings jinja2

        assert self.chat_template is not None
        variables = {"messages": list(map(dict, messages)), "add_generation_prompt": opens_reply}
        given = {"tools": tools, "documents": None}
        return render(self.chat_template, {**self.special_tokens, **given, **variables})

    def to_config(self) -> dict[str, Any]:
        return super().to_config() | {
            "special_tokens": self.special_tokens,
            "stop_ids": list(self.stop_ids),
            "chat_template": self.chat_template,
        }

    def __repr__(self) -> str:
        return f"<PretrainedTokenizer of {self.vocab_size:,} tokens>"


def problem_with(messages: object) -> str | None:
    if not isinstance(messages, list | tuple) or not messages:
        return f"{reprlib.repr(messages)} is not a list of one message or more"
    for number, message in enumerate(messages, 1):
        is_call = isinstance(message, Mapping) and message.get("tool_calls")
        for field in ["role"] if is_call else ["role", "content"]:
            if not isinstance(message, Mapping) or not isinstance(message.get(field), str):
                return f'message {number} has no text under "{field}"'
    return None
