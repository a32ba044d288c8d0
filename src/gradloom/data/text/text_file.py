"""Text files as data for a language model."""

from gradloom.checks import checked_count
from gradloom.data.dataset import Dataset
from gradloom.data.examples import TokenWindows
from gradloom.data.text.characters import CharacterTokenizer
from gradloom.data.text.documents import Paths, read_documents
from gradloom.data.text.subwords import SubwordTokenizer
from gradloom.data.text.tokenizer import Tokenizer
from gradloom.data.text.words import WordTokenizer
from gradloom.dtypes import Array
from gradloom.errors import DataError, UsageError

_SHORTEST_TEXT = 20  # its last tenth has one token to see and one to predict
_LEARNED: dict[str, type[WordTokenizer | SubwordTokenizer]] = {
    "words": WordTokenizer,
    "bpe": SubwordTokenizer,
}


def text(
    path: Paths,
    *,
    context: int = 64,
    tokenizer: Tokenizer | str | None = None,
    vocab_size: int | None = None,
) -> Dataset:
    """Windows of `context` tokens from a text file, whose last tenth is held out for validation.

    `path` may also be a list of files, or a folder of documents.
    `tokenizer` is a Tokenizer, or the kind to make from the file: "characters" (the default),
    "words" or "bpe". The last two have at most `vocab_size` tokens.
    """
    documents = read_documents(path)
    return text_dataset(documents.joined(tokenizer), documents.name, context, tokenizer, vocab_size)


def make_tokenizer(kind: str, content: str, vocab_size: int | None = None) -> Tokenizer:
    if kind == "characters":
        if vocab_size is not None:
            raise UsageError(
                "A vocabulary size is for the tokenizers words and bpe, but this one takes every "
                "character. Leave it out, or choose one of those."
            )
        return CharacterTokenizer.from_text(content)  # all of it: it has no id for the unknown
    if not isinstance(kind, str) or kind not in _LEARNED:
        raise UsageError(f"The tokenizer is characters, words, bpe or a Tokenizer, not {kind!r}.")
    # The held-out end must be as new to the tokenizer as it is to the model.
    seen = content[: len(content) * 9 // 10]
    learn = _LEARNED[kind].from_text
    return learn(seen) if vocab_size is None else learn(seen, vocab_size)


def text_dataset(
    content: str,
    name: str,
    context: int,
    tokenizer: Tokenizer | str | None = None,
    vocab_size: int | None = None,
) -> Dataset:
    context = checked_count("context", context)
    if not isinstance(tokenizer, Tokenizer):
        tokenizer = make_tokenizer(tokenizer or "characters", content, vocab_size)
    elif vocab_size is not None:
        raise UsageError("The tokenizer has its vocabulary already. Leave out vocab_size.")
    train, held_out = split_tokens(tokenizer.encode(content), name, tokenizer.unit)
    if len(train) <= context:
        raise DataError(
            f"{name} has {len(train)} {tokenizer.unit} to train on, too few for a context of "
            f"{context}. Use a longer text, or a context of at most {len(train) - 1}."
        )
    windows = TokenWindows(train, context, tokenizer.first_ids)
    return Dataset(windows, windows_up_to(held_out, context, tokenizer), tokenizer)


def split_tokens(tokens: Array, name: str, unit: str = "tokens") -> tuple[Array, Array]:
    """The first nine tenths, and the last."""
    if len(tokens) < _SHORTEST_TEXT:
        raise DataError(
            f"{name} is too short: it has {len(tokens)} {unit}, and at least {_SHORTEST_TEXT} "
            "are needed. A model learns little from fewer than 100,000."
        )
    boundary = len(tokens) * 9 // 10
    return tokens[:boundary], tokens[boundary:]


def windows_up_to(tokens: Array, context: int, tokenizer: Tokenizer) -> TokenWindows:
    """Windows of `context` tokens, or one shorter window if there are too few."""
    return TokenWindows(tokens, min(context, len(tokens) - 1), tokenizer.first_ids)
