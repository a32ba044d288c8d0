"""A text file as data for a language model."""

import os
from pathlib import Path

from gradloom.data.dataset import Dataset
from gradloom.data.decoding import read_text
from gradloom.data.examples import TokenWindows
from gradloom.data.preprocessing import CharacterTokenizer
from gradloom.dtypes import Array
from gradloom.errors import DataError, UsageError

_SHORTEST_TEXT = 20  # its last tenth has one character to see and one to predict


def text(
    path: str | os.PathLike[str], *, context: int = 64, tokenizer: CharacterTokenizer | None = None
) -> Dataset:
    """Windows of `context` tokens from a text file, whose last tenth is held out for validation.

    Without a `tokenizer`, each distinct character of the file is a token.
    """
    return text_dataset(read_text(Path(path)), str(path), context, tokenizer)


def text_dataset(
    content: str, name: str, context: int, tokenizer: CharacterTokenizer | None = None
) -> Dataset:
    if not isinstance(context, int) or context < 1:
        raise UsageError(f"context is a whole number of tokens from 1 up, but got {context!r}.")
    tokenizer = tokenizer or CharacterTokenizer.from_text(content)
    train, held_out = split_tokens(tokenizer.encode(content), name)
    if len(train) <= context:
        raise DataError(
            f"{name} has {len(train)} characters to train on, too few for a context of {context}. "
            f"Use a longer text, or a context of at most {len(train) - 1}."
        )
    return Dataset(TokenWindows(train, context), windows_up_to(held_out, context), tokenizer)


def split_tokens(tokens: Array, name: str) -> tuple[Array, Array]:
    """The first nine tenths, and the last."""
    if len(tokens) < _SHORTEST_TEXT:
        raise DataError(
            f"{name} is too short: it has {len(tokens)} characters, and at least {_SHORTEST_TEXT} "
            "are needed. A model learns little from fewer than 100,000."
        )
    boundary = len(tokens) * 9 // 10
    return tokens[:boundary], tokens[boundary:]


def windows_up_to(tokens: Array, context: int) -> TokenWindows:
    """Windows of `context` tokens, or one shorter window if there are too few."""
    return TokenWindows(tokens, min(context, len(tokens) - 1))
