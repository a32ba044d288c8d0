"""Free text as a bag of terms: its words, and its pairs of neighbouring words."""

import itertools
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


class Bags(NamedTuple):
    """Row i has the terms `ids[starts[k]:starts[k + 1]]`, where k is `codes[i]`."""

    codes: Array
    starts: Array
    ids: Array
    weights: Array  # of each of `ids`; a bag's make a vector of length 1

    def write(self, out: Array, rows: Array) -> None:
        codes = self.codes[rows]
        starts, sizes = self.starts[codes], self.starts[codes + 1] - self.starts[codes]
        entries = np.arange(sizes.sum()) + np.repeat(starts - (sizes.cumsum() - sizes), sizes)
        out[np.repeat(np.arange(len(rows)), sizes), self.ids[entries]] = self.weights[entries]


def words_in(text: str) -> list[str]:
    return _WORD.findall(folded(text))[:_MOST_WORDS]


def terms_in(text: str) -> set[str]:
    words = words_in(text)
    return {*words, *map(" ".join, itertools.pairwise(words))}


def choose_terms(texts: Iterable[str], most: int) -> dict[str, float]:
    """The commonest terms that stand in two texts or more. Rarer ones weigh more."""
    counts: Counter[str] = Counter()
    total = 0
    for text in texts:
        counts.update(terms_in(text))
        total += 1
    shared = sorted((-count, term) for term, count in counts.items() if count > 1)[:most]
    return {term: round(float(np.log((1 + total) / (1 - minus))) + 1, 3) for minus, term in shared}


def bags_of(texts: Words, terms: Sequence[str], weights: Sequence[float]) -> Bags:
    known = {term: number for number, term in enumerate(terms)}
    bags = [
        np.array(sorted(known[term] for term in terms_in(text) if term in known), np.int32)
        for text in texts.distinct
    ]
    sizes = np.array([len(bag) for bag in bags])
    ids = np.concatenate(bags)
    values, owners = np.array(weights)[ids], np.repeat(np.arange(len(bags)), sizes)
    values /= np.sqrt(np.bincount(owners, values**2))[owners]
    return Bags(texts.codes, np.append(0, sizes.cumsum()), ids, values.astype(np.float32))
