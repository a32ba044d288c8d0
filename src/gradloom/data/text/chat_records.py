"""The forms in which data sets write a chat, each read as a list of messages.

They are OpenAI's and transformers' "messages", ShareGPT's "conversations", Alpaca's instructions,
and pairs such as a prompt and its completion.
"""

import json
import re
import reprlib
from collections.abc import Collection
from typing import Any, NamedTuple, TypeAlias

from gradloom.errors import DataError

Message: TypeAlias = dict[str, Any]

EXAMPLE = (
    '{"messages": [{"role": "user", "content": "..."}, {"role": "assistant", "content": "..."}]}'
)
_LISTS = ("messages", "conversations", "conversation")
# The fields of a request and of its answer. The first pair that a record has is taken.
_PAIRS = (
    ("instruction", "output"),
    ("instruction", "response"),
    ("prompt", "completion"),
    ("prompt", "response"),
    ("question", "answer"),
    ("question", "response"),
    ("input", "output"),
)
_MATERIALS = ("input", "context")  # what a request is about
_SYSTEM_FIELDS = ("system", "system_prompt")
SIDE_FIELDS = (*_MATERIALS, *_SYSTEM_FIELDS)
_ROLES = ("system", "user", "assistant", "tool")
_OTHER_ROLES = {
    "developer": "system",
    "human": "user",
    "gpt": "assistant",
    "function": "tool",
    "observation": "tool",
}
_FIELD = re.compile(r'(?<!\\)"(\w+)"\s*:\s*(\[?)')


class Record(NamedTuple):
    """Each message has one of four roles. Its content is text, or None for an assistant's."""

    messages: list[Message]
    tools: list[Any] | None  # what the assistant may call


class _Arguments(dict[str, Any]):
    """Templates take a tool call's arguments as a mapping or as JSON text, so this is both."""

    def __init__(self, fields: dict[str, Any], text: str) -> None:
        super().__init__(fields)
        self._text = text

    def __str__(self) -> str:
        return self._text

    def __radd__(self, before: str) -> str:
        return before + self._text


def has_chat_fields(start_of_json: str) -> bool:
    fields = _FIELD.findall(start_of_json)
    names = {name for name, _ in fields}
    has_list = any(name in _LISTS and opens_list for name, opens_list in fields)
    return has_list or any(set(pair) <= names for pair in _PAIRS)


def pair_in(fields: Collection[str]) -> tuple[str, str] | None:
    """The fields of the request and of its answer."""
    return next((pair for pair in _PAIRS if all(name in fields for name in pair)), None)


def is_to_learn(message: Message) -> bool:
    """As in OpenAI's format, an answer with the weight 0 is only context for later ones."""
    return message["role"] == "assistant" and message.get("weight") != 0


def read_record(record: Any) -> Record:
    fields = record if isinstance(record, dict) else {}
    turns = _turns(fields)
    if not isinstance(turns, list) or not turns:
        raise _refusal(f"{reprlib.repr(turns)} is not a list of one message or more")
    messages = [_message(turn, number) for number, turn in enumerate(turns, 1)]
    system = next(filter(None, map(fields.get, _SYSTEM_FIELDS)), None)
    if system and messages[0]["role"] != "system":
        messages.insert(0, _message({"role": "system", "content": system}, 0))
    if not any(map(is_to_learn, messages[1:])):
        raise _refusal("It has no answer of the assistant to learn")
    tools = _parsed(fields.get("tools") or fields.get("functions") or None)
    if not isinstance(tools, list | None):
        raise _refusal(f'Its "tools" are no list, but {reprlib.repr(tools)}')
    return Record(messages, tools or None)


def _turns(fields: dict[str, Any]) -> Any:
    for name in _LISTS:
        if fields.get(name) is not None:
            return fields[name]
    if (pair := pair_in(fields)) is None:
        found = f"has the fields {reprlib.repr(list(fields))}, but " if fields else "has "
        raise _refusal(
            f'It {found}no "messages" or "conversations", no "instruction" and "output", and no '
            '"prompt" and "completion"'
        )
    request, answer = (fields[name] for name in pair)
    if isinstance(request, list) and isinstance(answer, list):
        # Both are messages already. The assistant's turns in the prompt are only context.
        return [
            turn | {"weight": 0} if isinstance(turn, dict) else turn for turn in request
        ] + answer
    materials = [fields.get(name) for name in _MATERIALS if name != pair[0]]
    texts = [_as_text(part) for part in (request, *materials) if part not in (None, "")]
    history = fields.get("history") or []
    if not (isinstance(history, list) and all(type(x) is list and len(x) == 2 for x in history)):
        raise _refusal(f'Its "history" is no list of pairs, but {reprlib.repr(history)}')
    # An empty answer is a gap in the data, and no lesson in keeping silent.
    last = "\n\n".join(texts), None if answer in (None, "") else _as_text(answer)
    return [
        {"role": role, "content": content}
        for exchange in (*history, last)
        for role, content in zip(("user", "assistant"), exchange, strict=True)
    ]


def _message(turn: Any, number: int) -> Message:
    message = dict(turn) if isinstance(turn, dict) else {}
    if "role" not in message and "from" in message:
        message["role"], message["content"] = message.pop("from"), message.pop("value", None)
    if not isinstance(message.get("role"), str):
        raise _refusal(f'Message {number} has no text under "role"')
    role, content = message["role"].strip().lower(), message.get("content")
    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if role == "function_call":  # ShareGPT's turn that is a call, as JSON text
        role, content, calls = "assistant", None, content
    role = _OTHER_ROLES.get(role, role)
    if role not in _ROLES:
        raise _refusal(f"The role {reprlib.repr(role)} is none of {', '.join(_ROLES)}")
    if message.get("weight") not in (None, 0, 1):
        raise _refusal(f'A message\'s "weight" is 0 or 1, not {reprlib.repr(message["weight"])}')
    if isinstance(content, list) and all(map(_is_text_part, content)):
        content = "".join(part["text"] for part in content)
    elif role == "tool":
        content = _as_text("" if content is None else content)
    if not (isinstance(content, str) or (content is None and role == "assistant")):
        raise _refusal(f'Message {number} has no text under "content"')
    if calls := _parsed(calls):
        message["tool_calls"] = list(map(_call, calls if isinstance(calls, list) else [calls]))
    return message | {"role": role, "content": content}


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)


def _call(call: Any) -> dict[str, Any]:
    """As {"type": "function", "function": {"name": ..., "arguments": ...}}."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise _refusal(f'The tool call {reprlib.repr(call)} has no "name"')
    given = function.get("arguments") or {}
    arguments = _parsed(given)
    if isinstance(arguments, dict):
        arguments = _Arguments(arguments, _as_text(given))
    return {"type": "function", **call, "function": function | {"arguments": arguments}}


def _parsed(value: Any) -> Any:
    """Some fields hold JSON inside a string. Any other value stays as it is."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _refusal(problem: str) -> DataError:
    return DataError(f"{problem}. Write one chat a line: {EXAMPLE}")
