"""Tokenizers that the `tokenizers` library runs: our byte-level BPE, and any tokenizer.json."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Self

import numpy as np

from gradloom.data.text.tokenizer import Tokenizer, require_string, require_vocab_size
from gradloom.dtypes import INT32_MAX, Array
from gradloom.errors import DataError

# The library needs hundreds of bytes for each token of a text, so it gets a long one in pieces.
# GPT-2's rule for splitting never joins a word to the space or line end after it.
_PIECE_LENGTH = 1 << 16
_WORD_END = re.compile(r"(?<=\S)[ \n]")
_SURROGATE = re.compile("[\ud800-\udfff]")


class SubwordTokenizer(Tokenizer):
    """Tokens from a byte up to a word. `definition` is the content of a tokenizer.json file."""

    kind = "subwords"
    fields = ("definition",)

    def __init__(self, definition: dict[str, Any]) -> None:
        import tokenizers

        try:
            self._engine = tokenizers.Tokenizer.from_str(json.dumps(definition))
            largest_id: int = max(self._engine.get_vocab().values())
            if largest_id > INT32_MAX:
                raise ValueError(f"it has the id {largest_id}")
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # a panic in the library's Rust is no Exception
            raise DataError(
                f"The tokenizer's definition cannot be read: {str(error)[:200]}. It must be the "
                "content of a tokenizer.json file."
            ) from None
        # A published file may ask for both, and would then lose or invent tokens.
        self._engine.no_truncation()
        self._engine.no_padding()
        self.definition = definition
        self._vocab_size = largest_id + 1

    @classmethod
    def from_text(cls, text: str | Iterable[str], vocab_size: int = 1024) -> Self:
        """Learn byte-level BPE from one text or several. It can encode any text at all.

        A short text may give fewer tokens than `vocab_size`: a pair must occur twice to merge.
        """
        from tokenizers import Tokenizer as Engine
        from tokenizers import decoders, models, pre_tokenizers, trainers

        require_vocab_size(vocab_size, 256, "a token for each byte")
        texts = [text] if isinstance(text, str) else list(text)
        for each in texts:
            _require_characters(each)
        engine = Engine(models.BPE())
        engine.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        engine.decoder = decoders.ByteLevel()
        trainer = trainers.BpeTrainer(
            vocab_size=vocab_size,
            min_frequency=2,
            initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
            show_progress=False,
        )
        engine.train_from_iterator((piece for each in texts for piece in _pieces(each)), trainer)
        return cls(json.loads(engine.to_str()))

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> Self:
        """The tokenizer in a tokenizer.json file."""
        try:
            # Not as text, whose normalizing would change the tokens.
            return cls(json.loads(Path(path).read_bytes()))
        except OSError as error:
            raise DataError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
        except (ValueError, RecursionError) as error:
            raise DataError(f"{path} is not a tokenizer.json file. {error}") from None

    @property
    def vocab_size(self) -> int:
        return self._vocab_size

    def _encode(self, text: str) -> Array:
        _require_characters(text)
        pieces = _pieces(text) if self._splits_as_gpt2() else [text]
        encodings = (self._engine.encode(piece, add_special_tokens=False) for piece in pieces)
        return np.concatenate([np.array(encoding.ids, np.int32) for encoding in encodings])

    def encode_marked(self, texts: list[str], most: int) -> list[Array]:
        """Each text's ids between the marks that its model expects, cut to `most` with those."""
        cleaned = [_SURROGATE.sub("", text) for text in texts]
        try:
            encodings = (self._engine.encode(text, add_special_tokens=False) for text in cleaned)
            room, marked = max(most - self._engine.num_special_tokens_to_add(False), 1), []
            for encoding in encodings:
                encoding.truncate(room)
                marked.append(np.array(self._engine.post_process(encoding).ids, np.int64))
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # a panic in the library's Rust is no Exception
            raise DataError(
                f"The tokenizer fails on a text: {str(error)[:200]}. Copy its file again."
            ) from None
        return marked

    def _splits_as_gpt2(self) -> bool:
        match self.definition:
            case {
                "normalizer": None,
                "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False} as splitter,
                "added_tokens": added,
            }:
                span_spaces = any(x["rstrip"] or _WORD_END.search(x["content"]) for x in added)
                return splitter.get("use_regex", True) and not span_spaces
        return False

    def _decode(self, ids: list[int]) -> str:
        text: str = self._engine.decode(ids, skip_special_tokens=False)
        return text

    def to_config(self) -> dict[str, Any]:
        return {"kind": self.kind, "definition": self.definition}

    def __repr__(self) -> str:
        return f"<SubwordTokenizer of {self.vocab_size:,} tokens>"


def _pieces(text: str) -> Iterator[str]:
    start = 0
    while cut := _WORD_END.search(text, start + _PIECE_LENGTH):
        yield text[start : cut.start()]
        start = cut.start()
    yield text[start:]


def _require_characters(text: str) -> None:
    require_string("A SubwordTokenizer", text)
    if found := _SURROGATE.search(text):
        raise DataError(
            f"The text has U+{ord(found[0]):04X} at position {found.start()}, which is no "
            "character. It was decoded with the wrong encoding: read it again."
        )
