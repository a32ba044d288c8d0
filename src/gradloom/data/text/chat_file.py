"""Chats, in JSON or a table, as data for a language model. Only the answers are learnt."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gradloom.data.dataset import Dataset
from gradloom.data.decoding import read_text
from gradloom.data.tables import ReadOptions, Table
from gradloom.data.tables.reading import is_table_path, is_table_source, read_table
from gradloom.data.text.chat_encoding import IGNORED, Chat, encode_counting
from gradloom.data.text.chat_records import EXAMPLE, read_record
from gradloom.data.text.chat_tables import table_records
from gradloom.data.text.documents import are_paths, as_paths, name_of
from gradloom.data.text.json_sniffing import ascii_start, is_json
from gradloom.data.text.packing import Shape, choose_shapes, fits, pack
from gradloom.data.text.pretrained_tokenizer import PretrainedTokenizer
from gradloom.dtypes import Array
from gradloom.errors import DataError, UsageError
from gradloom.tensors.ops.randomness import host_generator

DEFAULT_CONTEXT = 1024

# What may stand between two chats: an array's punctuation, a code fence as a language model writes
# it, and the byte order marks of files that were joined.
_GAP = re.compile(r"(?:[\s\ufeff,\[\]]+|```\w*)*")
_DECODER = json.JSONDecoder(strict=False)
_QUOTED = 40  # characters of the file in an error
# Each length is compiled once, so chats are padded to one of a few.
_BUCKETS = 3
_LENGTH_STEP = 32
_LONGEST_PACKED_ROW = 1024  # unless a chat is longer
_BATCHES_SAMPLED = 100


class ChatBatches:
    """Batches of chats of like length. For training, each is whole and comes in `parts` pieces."""

    def __init__(
        self, chats: Sequence[Chat], lengths: Sequence[int], size: int, parts: int = 1
    ) -> None:
        self.chats, self.lengths = chats, lengths
        self._size, self._parts = size, parts

    def __len__(self) -> int:
        return -(-len(self.chats) // self._size) * self._parts

    def __iter__(self) -> Iterator[tuple[Any, Array]]:
        """The order is drawn now, which is where a checkpoint expects it."""
        return map(self._batch, self._epoch(host_generator()))

    def _batch(self, numbers: Array) -> tuple[Any, Array]:
        return self._padded(numbers)

    def _epoch(self, generator: np.random.Generator) -> Array:
        """The numbers of the chats in each piece of each batch."""
        count = len(self) // self._parts * self._size
        order = np.resize(generator.permutation(len(self.chats)), count)
        order = order[np.argsort([self._bucket([at]) for at in order], kind="stable")]
        batches = generator.permutation(order.reshape(-1, self._size))
        return batches.reshape(len(self), -1)

    def in_order(self) -> list[tuple[Array, Array]]:
        """Each chat once, for validation."""
        order = np.argsort([len(chat.tokens) for chat in self.chats], kind="stable")
        rows = self._size // self._parts
        return [self._padded(order[at : at + rows]) for at in range(0, len(order), rows)]

    def _bucket(self, numbers: Any) -> int:
        longest = max(len(self.chats[at].tokens) for at in numbers)
        return min(length for length in self.lengths if length >= longest)

    def _padded(self, numbers: Array, length: int | None = None) -> tuple[Array, Array]:
        """The padding follows the text, where a causal model cannot see it."""
        shape = len(numbers), length or self._bucket(numbers)
        tokens, targets = np.zeros(shape, np.int32), np.full(shape, IGNORED, np.int32)
        for row, at in enumerate(numbers):
            chat = self.chats[at]
            tokens[row, : len(chat.tokens)], targets[row, : len(chat.tokens)] = chat
        return tokens, targets


class PackedChatBatches(ChatBatches):
    """The same batches for a decoder, with short chats packed into one row."""

    def __init__(
        self, chats: Sequence[Chat], lengths: Sequence[int], size: int, parts: int, context: int
    ) -> None:
        super().__init__(chats, lengths, size, parts)
        sample = self._epoch(np.random.default_rng(0))[: _BATCHES_SAMPLED * parts]
        sizes = [[len(chats[at].tokens) for at in numbers] for numbers in sample]
        longest_row = max(lengths[-1], min(context, _LONGEST_PACKED_ROW))
        self._shapes = choose_shapes(sizes, Shape(size // parts, lengths[-1]), longest_row)

    def _batch(self, numbers: Array) -> tuple[Any, Array]:
        chats = [self.chats[at] for at in numbers]
        sizes = [len(chat.tokens) for chat in chats]
        shape = next(shape for shape in self._shapes if fits(sizes, shape))
        if shape.rows == len(chats):  # which needs no mask
            return self._padded(numbers, shape.length)
        return pack(chats, shape)


class ChatFile(NamedTuple):
    train: list[Chat]
    held_out: list[Chat]
    lengths: list[int]
    description: str

    def dataset(
        self,
        tokenizer: PretrainedTokenizer,
        batch_size: int,
        parts: int = 1,
        packed_within: int | None = None,
    ) -> "ChatDataset":
        """With `packed_within`, a decoder's context, the batches for training are packed."""
        train, held_out = (ChatBatches(x, self.lengths, batch_size, parts) for x in self[:2])
        if packed_within is not None:
            train = PackedChatBatches(self.train, self.lengths, batch_size, parts, packed_within)
        return ChatDataset(train, held_out.in_order(), tokenizer, self.description, file=self)


@dataclass(frozen=True, kw_only=True)
class ChatDataset(Dataset):
    file: ChatFile = field(repr=False)  # from which a recipe makes batches of another size


def chats(
    path: Any,
    tokenizer: PretrainedTokenizer,
    *,
    context: int = DEFAULT_CONTEXT,
    batch_size: int = 8,
) -> Dataset:
    """Batches from a file with one {"messages": [...]} a line. Every tenth chat is held out.

    The file may also be a JSON array, and hold ShareGPT, Alpaca or prompt and completion records.
    `path` may also be a table of questions and answers, a list of files, or a list of records.

    `tokenizer` is a chat model's `preprocessing`. The targets are the assistant's tokens and the
    token that ends each of its turns; all others are -100, which `cross_entropy` leaves out.
    """
    if not isinstance(batch_size, int) or batch_size < 1:
        raise UsageError(f"batch_size is a whole number from 1 up, but got {batch_size!r}.")
    return read_chats(path, tokenizer, context).dataset(tokenizer, batch_size)


def holds_chats(source: object) -> bool:
    """Whether `source` is records or a table, and so no prose."""
    if not are_paths(source):
        return isinstance(source, list | tuple) or is_table_source(source)
    return all(is_json(x, ascii_start(x)) or is_table_path(x) for x in as_paths(source))


def read_chats(source: Any, tokenizer: PretrainedTokenizer, context: int) -> ChatFile:
    if not isinstance(tokenizer, PretrainedTokenizer) or tokenizer.chat_template is None:
        raise UsageError(
            f"Chats need a tokenizer with a chat template, but got {tokenizer!r} without one. Use "
            "that of a model that was tuned for chat, or set its chat_template."
        )
    if not isinstance(context, int) or context < 1:
        raise UsageError(f"context is a whole number of tokens from 1 up, but got {context!r}.")
    remarks: list[str] = []
    encoded, left_out = [], 0
    for place, record in _records(source, remarks):
        try:
            chat, count = encode_counting(*read_record(record), tokenizer)
        except DataError as error:
            raise DataError(f"{place}: {error}") from None
        encoded.append(chat)
        left_out += count
    name = name_of(as_paths(source)) if are_paths(source) else getattr(source, "name", "The data")
    whole = [chat for chat in encoded if (chat.targets != IGNORED).any()]
    note = (
        "Answers left out because they are empty, or are tool calls that the chat template does "
        f"not write: {left_out:,}."
    )
    cut = [Chat(chat.tokens[:context], chat.targets[:context]) for chat in whole]
    kept = [chat for chat in cut if (chat.targets != IGNORED).any()]
    if len(kept) < 2:
        raise DataError(
            f"{name} has {len(kept)} chats with an answer in their first {context} tokens, and at "
            "least 2 are needed: one is for validation. Give more chats, or a longer context."
            + f" {note}"
            * bool(left_out)
        )
    # From all over the file, which may be sorted.
    held = set(range(9, len(kept), 10)) or {len(kept) - 1}
    train = [chat for at, chat in enumerate(kept) if at not in held]
    learnt = sum(int((chat.targets != IGNORED).sum()) for chat in train)
    description = (
        f"{len(train):,} chats to train on, with {learnt:,} tokens of answers, and {len(held):,} "
        "for validation."
    )
    if left_out:
        description += f"\n{note}"
    if truncated := sum(len(chat.tokens) > context for chat in whole):
        description += f"\nChats truncated to the context of {context:,} tokens: {truncated:,}."
        if lost := len(whole) - len(kept):
            description += f" Of those, left out because no answer remains: {lost:,}."
    longest = max(len(chat.tokens) for chat in kept)
    steps = {-(-longest // (_LENGTH_STEP << n)) for n in range(_BUCKETS)}
    lengths = sorted(min(count * _LENGTH_STEP, context) for count in steps)
    return ChatFile(
        train, [kept[at] for at in sorted(held)], lengths, "\n".join([*remarks, description])
    )


def _records(source: Any, remarks: list[str]) -> Iterator[tuple[str, Any]]:
    """Each after the place that an error should name. `remarks` gets those on a table."""
    if isinstance(source, list | tuple) and not are_paths(source):
        for number, item in enumerate(source):
            is_table = isinstance(item, Table)
            yield from _records(item, remarks) if is_table else [(f"Record {number}", item)]
        return
    for item in as_paths(source) if are_paths(source) else [source]:
        if isinstance(item, Path) and (is_json(item, ascii_start(item)) or not is_table_path(item)):
            yield from _json_records(item)
            continue
        table = read_table(item, ReadOptions())
        records, own = table_records(table)
        remarks += own
        yield from ((f"Row {number} of {table.name}", record) for number, record in records)


def _json_records(path: Path) -> Iterator[tuple[str, Any]]:
    """A chat may take several lines, as in an indented array. Its place is the first."""
    text, start, end, line = read_text(path), 0, 0, 1
    while (next_start := _past_gap(text, end)) < len(text):
        line, start = line + text.count("\n", start, next_start), next_start
        try:
            record, end = _record_at(text, start)
        except DataError as error:
            raise DataError(f"Line {line} of {path}: {error}") from None
        yield f"Line {line} of {path}", record


def _past_gap(text: str, position: int) -> int:
    gap = _GAP.match(text, position)
    assert gap is not None  # it may be empty
    return gap.end()


def _record_at(text: str, start: int) -> tuple[Any, int]:
    """The JSON value there, and where it ends."""
    try:
        return _DECODER.raw_decode(text, start)
    except json.JSONDecodeError as error:
        rest = text[error.pos : error.pos + _QUOTED].partition("\n")[0]
        cause = f"{error.msg.removesuffix(' at')} at {repr(rest) if rest else 'the end'}"
    except (ValueError, RecursionError):
        cause = "it is nested too deeply, or a number is too long"
    raise DataError(f"It is not JSON ({cause}). Write one chat a line: {EXAMPLE}")
