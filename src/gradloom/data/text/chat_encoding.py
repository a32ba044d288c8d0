"""One chat as tokens, with targets for the assistant's answers alone.

A template does not say where an answer lies in its text. The answer starts where the prompt for
it ends, and ends where the chat up to it ends, so each answer takes two more renderings. They show
only the first exchange and the turns since the last answer, which keeps the work linear.
"""

import contextlib
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gradloom.data.text.chat_records import Message, is_to_learn
from gradloom.data.text.pretrained_tokenizer import PretrainedTokenizer
from gradloom.dtypes import Array
from gradloom.errors import DataError

IGNORED = -100  # the target that cross_entropy leaves out

# From messages, and whether to add the prompt for a reply, to their text.
_Render: TypeAlias = Callable[[Sequence[Message], bool], str]


class Chat(NamedTuple):
    tokens: Array
    targets: Array  # the next token at each position, or IGNORED


class _Answer(NamedTuple):
    start: int  # in characters of the whole chat's text
    end: int
    hides_calls: bool  # the turn has tool calls that the template does not write


def encode_chat(messages: Sequence[Message], tokenizer: PretrainedTokenizer) -> Chat:
    return encode_counting(messages, None, tokenizer)[0]


def encode_counting(
    messages: Sequence[Message], tools: list[Any] | None, tokenizer: PretrainedTokenizer
) -> tuple[Chat, int]:
    """The chat, and how many answers are left out because its text does not show them.

    Such a turn would teach the model to stop at once. It stays as context for later answers.
    """

    def render(turns: Sequence[Message], opens_reply: bool) -> str:
        return tokenizer.rendered(turns, opens_reply=opens_reply, tools=tools)

    turns = [x if x["content"] is not None else x | {"content": ""} for x in messages]
    text, answers = _find_answers(turns, render)
    if any(answer.hides_calls for answer in answers.values()):
        # A few templates write the calls only if the content is None.
        turns = [x | {"content": x["content"] or None} if "tool_calls" in x else x for x in turns]
        with contextlib.suppress(DataError):
            other_text, others = _find_answers(turns, render)
            if not any(answer.hides_calls for answer in others.values()):
                text, answers = other_text, others

    tokens, ends = tokenizer.encode_with_ends(text)
    is_learnt, left_out = np.zeros(len(tokens), bool), 0
    for at, answer in answers.items():
        message = messages[at]
        if answer.hides_calls or (message["content"] is None and "tool_calls" not in message):
            left_out += 1
            continue
        # A token that reaches over the end belongs to the next turn.
        first, last = np.searchsorted(ends, [answer.start, answer.end], side="right")
        (stops,) = np.nonzero(np.isin(tokens[first:last], tokenizer.stop_ids))
        is_learnt[first : first + stops[-1] + 1 if stops.size else last] = True
    targets = np.where(is_learnt, tokens, IGNORED)[1:].astype(np.int32)
    return Chat(tokens[:-1], targets), left_out


def _find_answers(messages: list[Message], render: _Render) -> tuple[str, dict[int, _Answer]]:
    """The chat's text, and the place in it of each answer to learn, by its message's position."""
    text = render(messages, False)
    found: dict[int, _Answer] = {}
    opening: list[Message] = []  # the turns up to the first answer
    opening_end = previous = 0
    for at, message in enumerate(messages):
        if at == 0 or not is_to_learn(message):
            continue
        answer = None
        if opening:
            excerpt = opening + messages[previous + 1 : at + 1]
            with contextlib.suppress(DataError):  # a template may insist on the turns between
                answer = _last_answer(excerpt, render, text, opening_end, found[previous].end)
        # The excerpt does not do for a template that, say, numbers the turns.
        answer = answer or _last_answer(messages[: at + 1], render, text, 0, 0)
        if answer is None:
            raise DataError(
                "The chat template changes earlier turns as a chat goes on, so the answers cannot "
                "be told from the rest. Train on the chats as plain text."
            )
        if not opening:
            opening, opening_end = messages[: at + 1], answer.end
        found[at], previous = answer, at
    return text, found


def _last_answer(
    turns: list[Message], render: _Render, text: str, skipped: int, position: int
) -> _Answer | None:
    """Where the last of `turns` lies in `text`, or None if the prompt for it is not there.

    The text of `turns`, after its first `skipped` characters, is expected at `position`.
    """
    prompt, answered = render(turns[:-1], True)[skipped:], render(turns, False)[skipped:]
    if not text.startswith(prompt, position) or (skipped and not prompt):
        return None
    shared = os.path.commonprefix([text[position : position + len(answered)], answered])  # noqa: RUF071 (texts, not paths)
    hides_calls = False
    if turns[-1].get("tool_calls"):
        plain = {name: value for name, value in turns[-1].items() if name != "tool_calls"}
        hides_calls = render([*turns[:-1], plain], False)[skipped:] == answered
    return _Answer(position + len(prompt), position + len(shared), hides_calls)
