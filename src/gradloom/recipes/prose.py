"""The text and the model that a language model's recipe is given, in any of their forms."""

import os
from pathlib import Path
from typing import TypeAlias

import numpy as np

from gradloom.checks import checked_count
from gradloom.data.dataset import Dataset
from gradloom.data.examples import TokenWindows
from gradloom.data.text.documents import Documents, Paths, are_paths, read_documents
from gradloom.data.text.text_file import make_tokenizer, text_dataset
from gradloom.data.text.tokenizer import Tokenizer
from gradloom.errors import UsageError
from gradloom.formats.loading import load
from gradloom.nn import Module
from gradloom.recipes.baselines import Baseline, commonest_token
from gradloom.recipes.saved import Source

Data: TypeAlias = Paths | Dataset
Model: TypeAlias = str | os.PathLike[str] | Module


class Prose:
    """Text files, or a data set whose tokenizer and context are chosen already."""

    def __init__(self, data: Data) -> None:
        self._given: Dataset | None = None
        self._documents = Documents([], "", [])
        if are_paths(data):
            self._documents = read_documents(data)
        elif isinstance(data, Dataset) and isinstance(data.train, TokenWindows):
            self._given = data
        else:
            raise UsageError(
                "The data is the path of a text file or a folder, a list of paths, or what "
                "gl.data.text returns, but got "
                f"{type(data).__name__}."
            )

    @property
    def given_context(self) -> int | None:
        return None if self._given is None else int(self._given.train.context)

    def new_tokenizer(self, kind: Tokenizer | str | None, vocab_size: int | None) -> Tokenizer:
        if self._given is not None:
            if kind is not None or vocab_size is not None:
                raise UsageError(
                    "The data set has its tokenizer already. Give tokenizer= and vocab_size= to "
                    "gl.data.text, or give the recipe the file's path."
                )
            return _tokenizer_of(self._given)
        if not isinstance(kind, Tokenizer):
            return make_tokenizer(kind or "characters", self._documents.joined(), vocab_size)
        if vocab_size is not None:
            raise UsageError("The tokenizer has its vocabulary already. Leave out vocab_size.")
        return kind

    def lend_tokenizer(self, model: Module) -> None:
        """A model that the user has just built takes the tokenizer of their data set."""
        if model.preprocessing is None and self._given is not None:
            model.preprocessing = self._given.preprocessing

    def require_within(self, longest: int, context: int | None, source: Source) -> None:
        require_context(context, longest, source)
        if self._given is not None and self._given.train.context > longest:
            raise UsageError(
                f"{source} sees at most {longest:,} tokens, but the data set's context is "
                f"{self._given.train.context:,}. Give gl.data.text a lower context."
            )

    def dataset(
        self, tokenizer: Tokenizer, context: int | None, usual: int, *, least_windows: int
    ) -> Dataset:
        """Windows of `context`, or else of `usual`, or less if the text has too few of those."""
        if self._given is None:
            content = self._documents.joined(tokenizer)
            if context is None:
                context = _capped(usual, content, tokenizer, least_windows)
            dataset = text_dataset(content, self._documents.name, context, tokenizer)
        else:
            dataset = self._given
            require_tokenizer(dataset, tokenizer)
            if context not in (None, dataset.train.context):
                raise UsageError(
                    f"The data set has a context of {dataset.train.context:,}, but got "
                    f"context={context!r}. Give it to gl.data.text instead."
                )
        description = (
            f"{len(dataset.train.tokens):,} {tokenizer.unit} to train on, with a vocabulary of "
            f"{tokenizer.vocab_size:,}. The last {len(dataset.validation.tokens):,} are for "
            "validation."
        )
        description = "\n".join([*self._documents.remarks, description])
        return Dataset(dataset.train, dataset.validation, tokenizer, description)


def _capped(context: int, content: str, tokenizer: Tokenizer, windows: int) -> int:
    is_surely_long = len(content) > 100 * windows * context  # which spares encoding it
    if is_surely_long:
        return context
    return min(context, max(len(tokenizer.encode(content)) // windows, 1))


def open_model(model: Model) -> tuple[Module, Source]:
    if isinstance(model, Module):
        return model, f"the given {type(model).__name__}"
    return load(model), Path(model)


def require_context(context: int | None, longest: int, source: Source) -> None:
    if context is not None and checked_count("context", context) > longest:
        raise UsageError(
            f"{source} sees at most {longest:,} tokens, but --context is {context:,}. Lower it."
        )


def require_tokenizer(dataset: Dataset, tokenizer: Tokenizer) -> None:
    """Another tokenizer's ids would train without an error, and teach the model nonsense."""
    if dataset.preprocessing is not tokenizer and dataset.preprocessing != tokenizer:
        raise UsageError(
            "The data set was made with another tokenizer than the model's. Give the recipe the "
            "file's path, or read the file with tokenizer=model.preprocessing."
        )


def token_baseline(dataset: Dataset) -> Baseline:
    batches = dataset.validation.batches(len(dataset.validation))
    targets = np.concatenate([batch.ravel() for _, batch in batches])
    return commonest_token(dataset.train.tokens, targets, _tokenizer_of(dataset))


def _tokenizer_of(dataset: Dataset) -> Tokenizer:
    if not isinstance(dataset.preprocessing, Tokenizer):
        raise UsageError("The data set has no tokenizer. Make it with gl.data.text.")
    return dataset.preprocessing
