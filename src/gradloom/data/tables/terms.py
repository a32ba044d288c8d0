"""Free text as a bag of terms: its words, their pairs, and their pieces of four letters.

The pieces join "compute" to "computers" in any language, which matters most when texts are few.
"""

import functools
import itertools
import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from gradloom.data.tables.cells import Words
from gradloom.data.tables.spelling import folded
from gradloom.dtypes import Array

# Chinese and Japanese have no spaces, so each character is a word. So is each punctuation mark.
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[^\W{_UNSPACED}]+|\S")
_MOST_WORDS = 256
_LONGEST_CUT = 30  # letters of a word that is cut into pieces
_PAIR_WEIGHT = 0.5  # most pairs say no more than their words


class Bags(NamedTuple):
    """Row i has the terms `ids[starts[k]:starts[k + 1]]`, where k is `codes[i]`."""

    codes: Array
    starts: Array
    ids: Array
    weights: Array  # of each of `ids`; a bag's make a vector of length 1
    vectors: Array | None = None  # for each k, if the column uses the sentence encoder

    def entries(self, rows: Array) -> tuple[Array, Array, Array]:
        """For each term of each of `rows`: the position in `rows`, the id and the weight."""
        codes = self.codes[rows]
        starts, sizes = self.starts[codes], self.starts[codes + 1] - self.starts[codes]
        places = np.arange(sizes.sum()) + np.repeat(starts - (sizes.cumsum() - sizes), sizes)
        return np.repeat(np.arange(len(rows)), sizes), self.ids[places], self.weights[places]

    def only(self, kept: Array, weights: Sequence[float]) -> "Bags":
        """The bags for a vocabulary of just the terms `kept`, which are in rising order."""
        is_kept = np.isin(self.ids, kept)
        starts = np.append(0, is_kept.cumsum())[self.starts]
        return _weighted(self.codes, starts, np.searchsorted(kept, self.ids[is_kept]), weights)


def words_in(text: str) -> list[str]:
    return _WORD.findall(folded(text))[:_MOST_WORDS]


def terms_in(text: str) -> set[str]:
    words = words_in(text)
    return {*words, *map(" ".join, itertools.pairwise(words))}.union(*map(_pieces, words))


@functools.lru_cache(1 << 16)
def _pieces(word: str) -> tuple[str, ...]:
    """ "cats" gives "~<cat", "~cats" and "~ats>"."""
    if not 3 <= len(word) <= _LONGEST_CUT:
        return ()
    marked = f"<{word}>"
    return tuple(f"~{marked[at : at + 4]}" for at in range(len(word) - 1))


def choose_terms(texts: Iterable[str], most: int) -> dict[str, float]:
    """The commonest terms that stand in two texts or more. Rarer ones weigh more."""
    counts: Counter[str] = Counter()
    total = 0
    for text in texts:
        counts.update(terms_in(text))
        total += 1

    def weight(term: str) -> float:
        rarity = math.log((1 + total) / (1 + counts[term])) + 1
        return round(rarity * (_PAIR_WEIGHT if " " in term else 1), 3)

    shared = sorted(term for term, count in counts.items() if count > 1)
    shared.sort(key=counts.__getitem__, reverse=True)
    return {term: weight(term) for term in shared[:most]}


def bags_of(texts: Words, terms: Sequence[str], weights: Sequence[float]) -> Bags:
    known = {term: number for number, term in enumerate(terms)}
    bags = [
        np.array(sorted(known[term] for term in terms_in(text) if term in known), np.int32)
        for text in texts.distinct
    ]
    starts = np.cumsum([0, *map(len, bags)])
    return _weighted(texts.codes, starts, np.concatenate(bags), weights)


def _weighted(codes: Array, starts: Array, ids: Array, weights: Sequence[float]) -> Bags:
    values, owners = np.array(weights)[ids], np.repeat(np.arange(len(starts) - 1), np.diff(starts))
    values /= np.sqrt(np.bincount(owners, values**2))[owners]
    return Bags(codes, starts, ids, values.astype(np.float32))
