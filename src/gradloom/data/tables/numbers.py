"""Numbers as people write them: 1,234.5 and 1.234,5; $12, 12 %, 12 kg; (12) and 12-."""

import functools
import math
import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from gradloom.data.tables.cells import Cells, Words
from gradloom.data.tables.named_columns import Table
from gradloom.data.tables.spelling import folded, is_no_quantity
from gradloom.data.tables.wording import option, shown
from gradloom.dtypes import Array
from gradloom.errors import DataError

CURRENCY = (
    r"[a-z]{0,2}\$|[\u00a2-\u00a5\u0e3f\u20a0-\u20c0]|usd|eur|gbp|chf|jpy|cny|inr|cad|aud|nzd|sek"
    r"|nok|dkk|pln|czk|huf|brl|mxn|zar|kr\.?|fr\.|rs\.?|z\u0142|k\u010d"
)
SAME_CURRENCY = {"usd": "$", "us$": "$", "eur": "\u20ac", "gbp": "\u00a3", "jpy": "\u00a5"}
_WRITTEN = re.compile(
    rf"'?(?P<sign>[+-])? ?(?P<before>{CURRENCY}|%)? ?(?P<open>\()?(?P<inner_sign>[+-])?"
    r"(?P<digits>[.,]?\d(?:[\d.,' ]*\d)?[.,]??)(?P<exponent>e[+-]?\d+)?(?P<last_sign>-)?(?(open)\))"
    rf" ?(?P<after>{CURRENCY}|[%\u2030]|(?:/?[^\W\d_]|\u00b0){{1,8}}[23]?)?"
)
_DIGITS = {
    # Groups of three, or in India of two before the last. All have the same separator.
    mark: re.compile(
        rf"(\d*|[1-9]\d{{0,2}}([{other} '])(?:\d{{3}}\2)*\d{{3}}|[1-9]\d?(?:,\d\d)+,\d{{3}})"
        rf"(?:[{mark}](\d*))?"
    )
    for mark, other in (".,", ",.")
}
_LOOKALIKES = str.maketrans({"\u2212": "-", "\u2013": "-", "\u2019": "'"})
MULTIPLIERS = {
    **dict.fromkeys(["k", "thousand"], 1e3),
    **dict.fromkeys(["m", "mn", "mio", "million"], 1e6),
    **dict.fromkeys(["b", "bn", "mrd", "billion"], 1e9),
}
_LARGEST = 1e100  # the square of anything larger might overflow
_LONGEST = 64
_ENOUGH_FOR_MARK = 40  # cells


class Written(NamedTuple):
    """One cell's value under each decimal mark; NaN where that mark cannot be meant."""

    with_point: float
    with_comma: float
    unit: str

    @property
    def is_ambiguous(self) -> bool:
        return abs(self.with_point - self.with_comma) > 0

    @property
    def mark(self) -> str | None:
        """The decimal mark that this cell proves."""
        return "." if math.isnan(self.with_comma) else "," if math.isnan(self.with_point) else None

    def value(self, mark: str | None) -> float:
        return self.with_comma if (self.mark or mark) == "," else self.with_point


Parser = Callable[[str], Written | None]


class Quantities(NamedTuple):
    """A column read as numbers, or as days."""

    values: Array  # float64, NaN where there is none
    strays: Array  # the positions of cells that hold something else
    style: str  # the unit of numbers, or the order of dates


class Known(NamedTuple):
    """What training saw in a column. It settles what a few new rows cannot."""

    unit: str
    typical: float

    def distance(self, values: Array) -> float:
        """In orders of magnitude."""
        sizes = np.abs(values[np.isfinite(values) & (values != 0)])
        return abs(math.log10(np.median(sizes) / self.typical)) if len(sizes) else 0.0


def parse_number(word: str) -> Written | None:
    text = folded(word[: _LONGEST + 1]).translate(_LOOKALIKES)
    is_bracketed = text.startswith("(") and text.endswith(")")
    match = _WRITTEN.fullmatch(text[1:-1] if is_bracketed else text)
    if not match or len(word) > _LONGEST:
        return None
    signs = [sign for sign in match.group("sign", "inner_sign", "last_sign", "open") if sign]
    signs += "-" * is_bracketed
    if len(signs) > 1 or (match["before"] and match["after"]):
        return None
    values = []
    for pattern in _DIGITS.values():
        if digits := pattern.fullmatch(match["digits"]):
            whole = re.sub(r"\D", "", digits[1])
            value = float(f"{whole}.{digits[3] or ''}{match['exponent'] or ''}")
            values.append(-value if signs and signs != ["+"] else value)
        else:
            values.append(math.nan)
    if match["exponent"] and abs(values[0] - values[1]) > 0:  # nobody groups digits before one
        values = [values[0], math.nan] if "." in match["digits"] else [math.nan, values[1]]
    unit = match["before"] or match["after"] or ""
    return (
        None
        if all(map(math.isnan, values))
        else Written(values[0], values[1], SAME_CURRENCY.get(unit, unit))
    )


def is_currency(unit: str) -> bool:
    return re.fullmatch(CURRENCY, unit) is not None


def other_words(cells: Cells, values: Array) -> tuple[Array, Words]:
    """The positions and the words of the cells that have no value yet."""
    positions = np.flatnonzero(np.isnan(values))
    return positions, cells.take(positions).words()


def _likely_mark(table: Table, column: int, parse: Parser) -> tuple[str | None, dict[str, Written]]:
    """A sample nearly always shows the mark, and then Arrow can parse the plain cells."""
    written = _written_in(table.cells(column).sample(_ENOUGH_FOR_MARK), parse)
    usual = "." if table.delimiter == "," else None
    proven = next((number.mark for number in written.values() if number.mark), usual)
    return table.options.mark or proven, written


def read_numbers(
    table: Table,
    column: int,
    missing: Iterable[str],
    known: Known | None = None,
    parse: Parser = parse_number,
) -> Quantities:
    cells, where = table.cells(column), functools.partial(table.quote_word, column)
    mark, written = _likely_mark(table, column, parse)
    for _ in range(2):  # again if a cell outside the sample proves the other mark
        guess = mark
        values = cells.plain_numbers(guess)
        positions, (distinct, codes) = other_words(cells, values)
        parsed = [parse(word) for word in distinct]
        written |= {word: number for word, number in zip(distinct, parsed, strict=True) if number}
        mark = table.options.mark or _choose_mark(table, written, known, where) or guess
        if guess in (mark, None):
            break
    values[positions] = np.array([n.value(mark) if n else math.nan for n in parsed])[codes]

    missing = set(missing)
    for sentinel in filter(None, map(parse_number, missing)):  # such as -999
        values[values == sentinel.value(mark)] = np.nan
    values[(values > _LARGEST) | (values < -_LARGEST)] = np.nan
    has_unit = np.zeros(len(values), bool)
    has_unit[positions] = np.array([bool(n and n.unit) for n in parsed], bool)[codes]
    unit = _one_unit(table, written, values, has_unit, known, where)
    _match_percentages(table, column, values, has_unit, unit, known)
    is_stray = [
        not (number or is_no_quantity(word) or folded(word) in missing)
        for word, number in zip(distinct, parsed, strict=True)
    ]
    return Quantities(values, positions[np.array(is_stray, bool)[codes]], unit)


def _written_in(cells: Cells, parse: Parser = parse_number) -> dict[str, Written]:
    """The numbers among the cells that are text. Typed ones say nothing about the mark."""
    _, words = other_words(cells, cells.plain_numbers(None))
    return {word: number for word in words.distinct if (number := parse(word))}


def _proven_mark(written: dict[str, Written], where: Callable[[str], str]) -> str | None:
    proofs = {number.mark: word for word, number in written.items() if number.mark}
    if len(proofs) > 1:
        raise DataError(
            f"{where(proofs[','])} has a decimal comma, but {where(proofs['.'])} has a decimal "
            f"point. Write them alike, or say which of the two a number like 1,234 has with "
            f"{option('decimal', 'point')} or --decimal comma."
        )
    return next(iter(proofs), None)


def _choose_mark(
    table: Table, written: dict[str, Written], known: Known | None, where: Callable[[str], str]
) -> str | None:
    """From the column itself, the size of the numbers in training, or the rest of the table."""
    if mark := _proven_mark(written, where):
        return mark
    doubtful = {word: number for word, number in written.items() if number.is_ambiguous}
    if not doubtful:
        return None
    word, number = next(iter(doubtful.items()))
    elsewhere = _marks_in(table)
    if len(elsewhere) == 1 and known is None:
        return next(iter(elsewhere))
    has_only_points = not any("," in word for word in doubtful)
    if has_only_points and table.delimiter == "," and "," not in elsewhere:
        return "."  # this is what programs write
    if known is not None:
        # The two readings are three orders of magnitude apart.
        for mark in sorted(".,", key=lambda mark: mark not in elsewhere):
            readings = np.array([other.value(mark) for other in doubtful.values()])
            if known.distance(readings) < 1 or elsewhere == {mark}:
                return mark
    if has_only_points and table.delimiter != ";" and not (elsewhere or number.unit):
        table.note(f"Read {where(word)} with a decimal point. If it is not, pass --decimal comma.")
        return "."
    if number.unit in ("$", "\u00a3", "\u00a5") and table.delimiter != ";" and not elsewhere:
        return "."
    raise DataError(
        f"{where(word)} could be {number.with_point:.10g} or {number.with_comma:.10g}. Pass "
        f"{option('decimal', 'point')} for the first, or --decimal comma for the second."
    )


def _marks_in(table: Table) -> set[str]:
    if table.decimal_marks is None:
        samples = (table.cells(at).sample(_ENOUGH_FOR_MARK) for at in range(len(table.names)))
        numbers = (number for sample in samples for number in _written_in(sample).values())
        table.decimal_marks = {number.mark for number in numbers if number.mark}
    return table.decimal_marks


def _one_unit(
    table: Table,
    written: dict[str, Written],
    values: Array,
    has_unit: Array,
    known: Known | None,
    where: Callable[[str], str],
) -> str:
    examples = {number.unit: word for word, number in written.items() if number.unit}
    if not examples:
        return ""
    (unit, word), *others = examples.items()
    problem = None
    if others:
        problem = f"{where(others[0][1])} has another"
    elif unit in MULTIPLIERS and np.isfinite(values[~has_unit]).any():
        problem = "other numbers there have none"
    elif known and unit != known.unit:
        trained = f"the model was trained on {shown(known.unit) if known.unit else 'bare numbers'}"
        if is_currency(unit) and is_currency(known.unit):
            table.note(f"{where(word)} is not converted, though {trained}.")
        elif known.unit or unit in MULTIPLIERS:
            problem = trained
    if problem:
        remedy = (
            ""
            if known
            else ", make it a category with --type (in Python, types=), or leave it out with "
            "--ignore (in Python, ignore=)"
        )
        raise DataError(
            f"{where(word)} has the unit {shown(unit)}, but {problem}. Convert the column to one "
            f"unit{remedy}."
        )
    return unit


def _match_percentages(
    table: Table, column: int, values: Array, has_sign: Array, unit: str, known: Known | None
) -> None:
    """12% is 12. But a spreadsheet keeps it as 0.12, and may drop the sign from either."""
    if known is not None and known.unit == "%":
        changed, factor = ~has_sign, 100.0
    elif known is not None and unit == "%":
        changed, factor = has_sign, 0.01
    elif unit == "%":
        changed, factor, known = ~has_sign, 100.0, Known(unit, typical_size(values[has_sign]))
    else:
        return
    if known.distance(values[changed] * factor) < known.distance(values[changed]):
        values[changed] *= factor
        reading = "0.12 as 12%" if factor > 1 else "12% as 0.12"
        table.note(f"Read {reading} in the column {shown(table.names[column])}, to fit its range.")


def typical_size(values: Array) -> float:
    sizes = np.abs(values[:: len(values) // 10_000 + 1])
    sizes = sizes[sizes > 0]
    return float(np.median(sizes)) if len(sizes) else 1.0


def spelled_number(value: float) -> str:
    """Short, for a description. A year gets no separator."""
    return f"{value:,.0f}" if 1e4 <= abs(value) < 1e15 else f"{value:.5g}"
