"""Decides which text columns also get a pretrained encoder's vectors beside their terms."""

import dataclasses
import functools

import numpy as np

from gradloom import settings
from gradloom.data.tables.cells import Words
from gradloom.data.tables.columns import TextColumn
from gradloom.data.tables.inference import Decision
from gradloom.data.tables.ridge import goals_of, guess_from_columns, left_out_score
from gradloom.data.tables.terms import Bags, words_in
from gradloom.data.tables.wording import shown
from gradloom.data.text.published_encoder import UnreachableError, published_encoder
from gradloom.data.text.sentence_encoder import SentenceEncoder
from gradloom.dtypes import Array
from gradloom.errors import UsageError

_FEWEST_WORDS = 3  # of a mean text. Shorter ones are names, whose terms say all.
_MOST_WORDS = 150_000  # of a column's different texts. More would take longer than the training.
_FEWEST_ROWS, _MOST_ROWS = 20, 1000  # of the trial
_WORTHWHILE = 0.01  # of the target's variance
_LENGTH = 4  # of a typical vector as the model gets it, where the terms together have length 1


class Sentences:
    """One table's use of the encoder. Its folds share this, and so encode no text twice."""

    def __init__(self, is_wanted: bool | None) -> None:
        """With None, a trial decides for each column."""
        self._is_forced = bool(is_wanted)
        self._source = None if is_wanted is False else settings.encoder_source()
        self._vectors: dict[str, Array] = {}
        self.notes: list[str] = []
        if is_wanted and self._source is None:
            raise UsageError(
                "--encoder (encoder=True) asks for the sentence encoder, but GRADLOOM_ENCODER=0 "
                "turns it off. Leave one out."
            )

    @property
    def is_on(self) -> bool:
        return self._source is not None

    @functools.cached_property
    def encoder(self) -> SentenceEncoder | None:
        assert self._source is not None
        try:
            return published_encoder(self._source)
        except UnreachableError as error:
            if self._is_forced:
                raise
            self.notes.append(f"{error} Until then, a text is read by its terms alone.")
            return None

    def decide(
        self, text: Decision, texts: Words, others: list[Decision], rows: Array, targets: Array
    ) -> Decision:
        """`others` are the columns that are not text, and `targets` are of the training `rows`."""
        assert isinstance(text.column, TextColumn)
        if not (self._is_forced or self._is_worth_a_trial(text.column.name, texts, rows)):
            return text
        if self.encoder is None:
            return text
        some = np.linspace(0, len(rows) - 1, min(len(rows), _MOST_ROWS)).astype(np.intp)
        rows, goals = rows[some], goals_of(targets[some])
        sample = self._encoded([texts.distinct[code] for code in texts.codes[rows]])
        centre = sample.mean(0, np.float64).round(4)
        spread = max(float(np.sqrt(np.square(sample - centre).sum(1).mean())), 0.01)
        if not self._is_forced:
            if others and goals.size:
                goals = goals - guess_from_columns(others, rows, goals)
            if not _helps((sample - centre) / spread, text.values, rows, goals):
                return text._replace(details=f"{text.details}; a pretrained encoder did not help")
        column = dataclasses.replace(
            text.column, centre=tuple(centre.tolist()), gain=round(_LENGTH / spread, 2)
        )
        bags = text.values._replace(vectors=self._encoded(list(texts.distinct)))
        return Decision("text", f"{text.details}, and a pretrained encoder", column, bags)

    def _is_worth_a_trial(self, name: str, texts: Words, rows: Array) -> bool:
        if len(rows) < _FEWEST_ROWS:
            return False
        some = texts.distinct[:: len(texts.distinct) // _MOST_ROWS + 1]
        words = float(np.mean([len(words_in(text)) for text in some]))
        if words < _FEWEST_WORDS:
            return False
        if words * len(texts.distinct) <= _MOST_WORDS:
            return True
        self.notes.append(
            f"{shown(name)} has so much text that a pretrained encoder would be slow. To use one, "
            "pass --encoder (encoder=True)."
        )
        return False

    def _encoded(self, texts: list[str]) -> Array:
        assert self.encoder is not None
        if new := [text for text in dict.fromkeys(texts) if text not in self._vectors]:
            self._vectors.update(zip(new, self.encoder(new), strict=True))
        return np.stack([self._vectors[text] for text in texts])


def _helps(vectors: Array, bags: Bags, rows: Array, goals: Array) -> bool:
    """Whether the vectors improve on the terms. No validation row has a say, or is flattered."""
    # A repeated text would be guessed from its own copies, so only its first row counts.
    first = np.unique(bags.codes[rows], return_index=True)[1]
    vectors, rows, goals = vectors[first], rows[first], goals[first] - goals[first].mean(0)
    owners, ids, weights = bags.entries(rows)
    used, places = np.unique(ids, return_inverse=True)
    terms = np.zeros((len(rows), len(used)), np.float32)
    terms[owners, places] = weights
    of_terms = (terms @ terms.T).astype(np.float64)
    with_vectors = left_out_score(of_terms + vectors @ vectors.T, goals)
    return with_vectors > left_out_score(of_terms, goals) + _WORTHWHILE
