"""Two ways of writing numbers that only a whole column can show to be meant.

- "limits": a laboratory's <1.0 and >200. One cell alone may be a class, as <=50K is.
- "multipliers": 489K and 6.2M. One cell alone may be in kelvins or metres.

A model remembers which of them each column had, and reads new rows in the same way.
"""

import re
from collections.abc import Collection

import numpy as np

from gradloom.data.tables.cells import Cells
from gradloom.data.tables.numbers import (
    MULTIPLIERS,
    Parser,
    Written,
    other_words,
    parse_number,
    typical_size,
)
from gradloom.data.tables.spelling import folded

# What each notation tells the user.
NOTATIONS = {
    "limits": "<x as half of x, and >x as x",
    "multipliers": "K as thousands, M as millions and B as billions",
}
_LIMIT = re.compile(r"([<>\u2264\u2265])=? ?(.+)")
_MULTIPLIED = re.compile(rf"(.*\d) ?({'|'.join(MULTIPLIERS)})")
_FEWEST_EXACT = 12  # distinct numbers beside the limits. With fewer, a limit is one more class.
_LONGEST = 80


def parser_for(notations: Collection[str]) -> Parser:
    def parse(word: str) -> Written | None:
        text, factor, is_below = folded(word[:_LONGEST]), 1.0, False
        if "limits" in notations and (limit := _LIMIT.fullmatch(text)):
            text, is_below = limit[2], limit[1] in "<\u2264"
        if "multipliers" in notations and (multiplied := _MULTIPLIED.fullmatch(text)):
            text, factor = multiplied[1], MULTIPLIERS[multiplied[2]]
        if len(word) > _LONGEST or (number := parse_number(text)) is None:
            return None
        # Half the limit of detection is the usual stand-in for a value below it.
        point, comma = (x * factor / (2 if is_below and x > 0 else 1) for x in number[:2])
        return Written(point, comma, number.unit)

    return parse if notations else parse_number


def _are_multipliers(words: list[str], bare: list[float]) -> bool:
    found = [x for word in words if (x := _MULTIPLIED.fullmatch(word)) and parse_number(x[1])]
    suffixes = {match[2] for match in found}
    numbers = [number for match in found if (number := parse_number(match[1]))]
    if len(suffixes) > 1 or (suffixes and all(number.unit for number in numbers)):
        return True  # several sizes, or $2M
    if not bare or suffixes in (set(), {"m"}, {"b"}):
        return False  # the suffix is the column's unit
    # Among bare numbers of its own size, 300K is a temperature.
    sizes = typical_size(np.array([x.value(".") for x in numbers])), typical_size(np.array(bare))
    return max(sizes) > 3 * min(sizes)


def notations_in(cells: Cells) -> tuple[str, ...]:
    values = cells.plain_numbers(".")
    _, (distinct, _) = other_words(cells, values)
    words = [folded(word[:_LONGEST]) for word in distinct if any(map(str.isdigit, word[:_LONGEST]))]
    if not any(_LIMIT.fullmatch(word) or _MULTIPLIED.fullmatch(word) for word in words):
        return ()
    exact = [number for word in words if (number := parse_number(word))]
    plain = np.unique(values[np.isfinite(values)]).tolist()
    bare = plain + [number.value(".") for number in exact if not number.unit]
    # Any other unit shows that the letters are units too, as in 5 m and 3 km.
    others = {x.unit for x in exact if x.unit.isalpha()} - MULTIPLIERS.keys()
    found = {
        "limits": len(plain) + len(exact) > _FEWEST_EXACT and any(map(_LIMIT.fullmatch, words)),
        "multipliers": not others and _are_multipliers(words, bare),
    }
    return tuple(name for name in NOTATIONS if found[name])
