"""Prunes the terms of a text column that adds little to what the other columns say.

Thousands of terms let a model learn the rows by heart before it has learnt the numbers. Random
remarks beside the nine columns of a table on concrete took its R² from 0.92 to 0.77.
"""

import math

import numpy as np

from gradloom.data.tables.columns import TextColumn
from gradloom.data.tables.inference import Decision
from gradloom.data.tables.ridge import explained, goals_of, guess_from_columns
from gradloom.data.tables.terms import Bags
from gradloom.data.tables.wording import counted
from gradloom.dtypes import Array

_MOST_ROWS = 5000
_WORTHWHILE = 0.15  # of what the other columns explain
_FEWEST_TEXTS = 5  # that a term needs to count as evidence


def pruned(text: Decision, others: list[Decision], rows: Array, targets: Array) -> Decision:
    """`others` are the columns that are not text; `targets` are those of the training `rows`."""
    assert isinstance(text.column, TextColumn)
    some = np.linspace(0, len(rows) - 1, min(len(rows), _MOST_ROWS)).astype(np.intp)
    rows, goals = rows[some], goals_of(targets[some])
    bags: Bags = text.values
    if not goals.size:
        return text
    guesses = guess_from_columns(others, rows, goals)
    strength, errors = explained(guesses, goals), goals - guesses
    gain = explained(_guess_from_text(bags, rows, errors), errors) * (1 - strength)
    if gain >= _WORTHWHILE * strength:
        return text
    telling = _telling_terms(bags, rows, errors)
    if not len(telling):
        return Decision("unused", "text that adds nothing to the other columns")
    terms, weights = text.column.terms, text.column.weights
    column = TextColumn(
        text.column.name, tuple(terms[at] for at in telling), tuple(weights[at] for at in telling)
    )
    details = f"pruned to {counted(len(telling), 'telling term')}"
    return Decision("text", details, column, bags.only(telling, column.weights))


def _guess_from_text(bags: Bags, rows: Array, goals: Array) -> Array:
    """Each row is guessed from the goals of the other rows that have its terms."""
    owners, ids, weights = bags.entries(rows)
    others = np.maximum(np.bincount(ids)[ids] - 1, 1)
    guesses = np.empty_like(goals)
    for guess, goal in zip(guesses.T, goals.T, strict=True):
        votes = (np.bincount(ids, goal[owners])[ids] - goal[owners]) / np.sqrt(others)
        guess[:] = np.bincount(owners, weights * votes, len(rows))
    return guesses


def _telling_terms(bags: Bags, rows: Array, goals: Array) -> Array:
    """Those whose rows differ from the rest by more than the luckiest of so many terms would."""
    owners, ids, _ = bags.entries(rows)
    counts = np.bincount(ids)
    luck = 2 * math.log(len(counts) * goals.shape[1] + 1) + 2
    variances = counts * (1 - counts / (len(rows) + 1))  # of a sum over that many rows
    is_telling = np.zeros(len(counts), bool)
    for goal in goals.T:
        is_telling |= np.bincount(ids, goal[owners]) ** 2 > luck * variances * goal.var()
    return np.flatnonzero(is_telling & (counts >= _FEWEST_TEXTS))
