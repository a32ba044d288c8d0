"""Decides what each column is, and learns its scale or its vocabulary from the training rows."""

import copy
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gradloom.data.tables.cells import Cells
from gradloom.data.tables.columns import (
    MOST_STRAYS,
    CategoryColumn,
    Column,
    DateColumn,
    NumberColumn,
    TextColumn,
    note_strays,
    texts_in,
)
from gradloom.data.tables.dates import parse_date, read_dates, spelled_day
from gradloom.data.tables.named_columns import Table
from gradloom.data.tables.notations import NOTATIONS, notations_in, parser_for
from gradloom.data.tables.numbers import (
    other_words,
    parse_number,
    read_numbers,
    spelled_number,
    typical_size,
)
from gradloom.data.tables.personal import People, is_personal, redacted
from gradloom.data.tables.scale import Scale
from gradloom.data.tables.spelling import Spelling, is_no_quantity, name_words
from gradloom.data.tables.targets import is_code
from gradloom.data.tables.terms import bags_of, choose_terms, words_in
from gradloom.data.tables.threads import map_slices
from gradloom.data.tables.wording import counted, escaped, listed, option, shown
from gradloom.dtypes import Array

FEW_VALUES = 12  # so few that each can be learnt by itself
_ENOUGH_ROWS = 20  # to take all-different values for more than chance
_LONG = 50_000  # rows, from which columns are worth a thread each
_MOST_CATEGORIES = 2000
_MOST_TERMS = 20_000
_YEAR, _WEEK, _DAY = 365.2425, 7.0, 1.0
_LONG_UNITS = re.compile(
    "sec|min|hour|day|week|month|year|inch|feet|foot|yard|mile|acre|ounce|pound|ton|gallon|byte|"
    "kilo|mega|giga|centi|milli|micro|gram|met[er]|lit[er]|dollar|euro|cent|[kmg]bps|kcal|sq|"
    "thousand|billion"
)
# What programs and surveys write for a gap in a column of numbers.
_SENTINELS = {sign * (10**digits - 1) for sign in (1, -1) for digits in range(2, 8)}
_CODE_NAME = re.compile(r"(^| )(id|uid|uuid|guid|code|zip|zipcode|postcode|sku|key)$|^id ")
_COUNTER_NAME = re.compile(r"(^| )(no|nr|num|number|index|idx|row|rownames|serial|unnamed 0)$|^$")
_DATE_NAME = re.compile(r"\b(date|datum|fecha|dob|birthday)\b")
_ORDER_NAME = re.compile(r"\b(year|month|week|day|hour|time|t|period|step|trend|rank|age|x)s?\b")


class Decision(NamedTuple):
    """What becomes of one column. Without a `column`, the model does not see it."""

    type: str
    details: str
    column: Column | None = None
    values: Any = None  # what `column` would read from this table


class Source(NamedTuple):
    table: Table
    column: int
    train: Array  # the positions of the training rows
    spelling: Spelling
    is_forced: bool  # whether the user chose the type
    people: People | None  # None if what identifies people is to be kept

    @property
    def name(self) -> str:
        return self.table.names[self.column]


def decide(
    table: Table,
    chosen: dict[int, str | None],
    train: Array,
    spelling: Spelling,
    people: People | None,
) -> dict[int, Decision]:
    """For each column in `chosen`, which has the type that the user gave it, if any."""
    personal = people.columns if people else {}
    kinds = {
        at: kind or ("identifier" if at in personal else apparent_type(table.cells(at), spelling))
        for at, kind in chosen.items()
    }
    columns = list(kinds)

    def fit(part: slice) -> tuple[list[Decision], list[str]]:
        own = copy.copy(table)
        own.notes = []  # so that their order does not depend on the threads
        sources = [
            Source(own, at, train, spelling, chosen[at] is not None, people) for at in columns[part]
        ]
        return [FITTERS.get(kinds[s.column], _ignore)(s) for s in sources], own.notes

    fitted = map_slices(fit, len(columns), 1) if len(table) > _LONG else [fit(slice(None))]
    table.notes += [note for _, notes in fitted for note in notes]
    decisions = [decision for some, _ in fitted for decision in some]
    return dict(zip(columns, decisions, strict=True))


def apparent_type(cells: Cells, spelling: Spelling) -> str:
    """ "number", "date" or "category", from a sample. The last may yet turn out to be more."""
    for some in (cells.sample(), cells):
        numbers = some.plain_numbers(".")
        _, words = other_words(some, numbers)
        counts = dict(zip(words.distinct, words.counts().tolist(), strict=True))
        counts = {w: n for w, n in counts.items() if spelling.key(w) and not is_no_quantity(w)}
        if filled := sum(counts.values()) + np.isfinite(numbers).sum():
            break
    else:
        return "category"
    texts = [text for text in some.sample(100).texts() if not is_no_quantity(text)]
    if texts and all(map(str.isdecimal, texts)):
        if all(map(parse_date, texts)):  # as 20240131
            return "date"
        if any(map(is_code, texts)):
            return "category"

    parse = parser_for(notations_in(some))
    parsed = {word: parse(word) for word in counts}
    strays = sum(counts[word] for word, number in parsed.items() if number is None)
    units = {number.unit for number in parsed.values() if number and number.unit}
    values = len(np.unique(numbers[np.isfinite(numbers)])) + sum(map(bool, parsed.values()))
    # "3+" among 0, 1 and 2 is a category, and so are 1st, 2nd and 3rd, or seats from 1A to 30F.
    is_stray_rare = strays <= (MOST_STRAYS if values > FEW_VALUES else MOST_STRAYS / 10) * filled
    is_one_quantity = len(units) <= 1 or (values > FEW_VALUES and not all(map(_is_mark, units)))
    if values <= FEW_VALUES and parse is not parse_number:
        is_one_quantity = False  # classes such as 50K and 1M
    has_bare = np.isfinite(numbers).any() or any(n and not n.unit for n in parsed.values())
    if values <= FEW_VALUES and has_bare and any(unit.isalpha() for unit in units):
        is_one_quantity = False  # "5more" beside 2, 3 and 4
    dates = sum(count for word, count in counts.items() if parse_date(word))
    if dates >= (1 - MOST_STRAYS) * filled:
        return "date"
    return "number" if is_stray_rare and is_one_quantity else "category"


def _is_mark(unit: str) -> bool:
    """Whether the letters after a number are part of a name."""
    is_word = len(unit) > 3 and unit.isalpha() and not _LONG_UNITS.match(unit)  # as in 1999FAIL
    return is_word or unit in ("st", "nd", "rd", "th") or (len(unit) == 1 and unit in "abcdefhij")


def _fit_number(source: Source) -> Decision:
    table, column, train, spelling, is_forced, _ = source
    notations = notations_in(table.cells(column).sample())
    found = read_numbers(table, column, spelling.missing, parse=parser_for(notations))
    values = found.values.take(train)
    if not is_forced:
        if reason := _why_useless(values):
            return Decision("unused", reason)
        if not found.style and (kind := _type_of_integers(source, found.values)):
            return FITTERS[kind](source)
    note_strays(table, column, found, "number")
    _note_sentinel(source, found.values)
    for name in notations:
        table.note(f"Read {NOTATIONS[name]} in the column {shown(source.name)}.")
    typical = typical_size(values)
    scale = Scale.of(values)
    fitted = NumberColumn(source.name, scale, found.style, typical, notations)
    details = _range(found.values, scale, spelled_number)
    unit = f"in {escaped(found.style)}, " if found.style else ""
    return Decision("number", unit + details, fitted, found.values)


def _note_sentinel(source: Source, values: Array) -> None:
    """A row of nines that comes again, further from the other values than they are spread."""
    for extreme in _SENTINELS & {np.fmin.reduce(values), np.fmax.reduce(values)}:
        count, others = np.count_nonzero(values == extreme), values[abs(values - extreme) > 0]
        if count > 1 and len(others) and abs(others - extreme).min() > np.ptp(others):
            source.table.note(
                f"The column {shown(source.name)} has {extreme:.0f} in {count:,} rows, "
                "far from its other values. If that marks a gap, pass "
                f"{option('missing', [f'{extreme:.0f}'])}."
            )


def _why_useless(values: Array) -> str | None:
    least, most = np.fmin.reduce(values), np.fmax.reduce(values)
    if np.isnan(least):
        return "empty"
    return "constant" if least == most and not np.isnan(values).any() else None


def _type_of_integers(source: Source, values: Array) -> str | None:
    """Whole numbers may be dates, or names: of rows, or of groups such as shops."""
    some = values[:: len(values) // 10_000 + 1]
    some = some[~np.isnan(some)]
    if not len(some) or (some % 1).any() or len(source.table.names) <= 2:
        return None
    name = name_words(source.table.header[source.column])
    if _DATE_NAME.search(name) and some.min() >= 20_000 and some.max() <= 60_000:
        return "date"  # a spreadsheet's count of days, from 1954 to 2064
    if _CODE_NAME.search(name):
        return "category"
    if len(np.unique(some)) < len(some) or _ORDER_NAME.search(name):
        return None
    # Chance does not fill half of a range without a repeat.
    is_dense = len(some) >= _ENOUGH_ROWS and np.ptp(some) <= 2 * len(values)
    is_counter = _COUNTER_NAME.search(name) and any(source.table.header)
    return "identifier" if is_counter or (is_dense and _are_distinct(values)) else None


def _are_distinct(values: Array) -> bool:
    ordered = np.sort(values)
    return not (ordered[1:] == ordered[:-1]).any()


def _range(values: Array, scale: Scale, spell: Callable[[float], str]) -> str:
    missing = int(np.count_nonzero(np.isnan(values)))
    if missing == len(values):
        return "empty"
    details = f"{spell(np.fmin.reduce(values))} to {spell(np.fmax.reduce(values))}"
    return details + (f"; {missing:,} missing, filled with {spell(scale.fill)}" if missing else "")


def _fit_date(source: Source) -> Decision:
    found = read_dates(source.table, source.column, source.spelling.missing)
    days = found.values[source.train]
    if not source.is_forced and (reason := _why_useless(days)):
        return Decision("unused", reason)
    note_strays(source.table, source.column, found, "date")
    present = days[~np.isnan(days)]
    present_days = np.floor(present)
    span = np.ptp(present) if len(present) else 0
    # A cycle is of use if it has come round. Its overtones let a model single out a weekend.
    periods = [_YEAR, _YEAR / 2] if span >= _YEAR else []
    if span >= 2 * _WEEK and np.ptp(present_days.astype(np.int64) % int(_WEEK)):
        periods += [_WEEK, _WEEK / 2, _WEEK / 3]
    if span and np.ptp(present - present_days):
        periods += [_DAY, _DAY / 2, _DAY / 3]
    scale = Scale.of(days)
    fitted = DateColumn(source.name, scale, tuple(periods), found.style or None)
    order = f", written {found.style}" if found.style else ""
    return Decision("date", _range(found.values, scale, spelled_day) + order, fitted, found.values)


def _fit_category(source: Source) -> Decision:
    table, column, train, spelling, is_forced, people = source
    if not is_forced and (kind := _type_of_words(source)):
        return FITTERS[kind](source)
    words = table.cells(column).words()
    groups = spelling.groups(words, train)
    if len(groups) == 1 and not is_forced:
        return Decision("unused", "empty" if "" in groups else "constant")
    counts = {key: sum(spellings.values()) for key, spellings in groups.items()}
    # Values seen once stay out, unless there are few. Their rows teach the model what to do with
    # a value that it has never seen.
    least = 1 if len(groups) <= FEW_VALUES else 2
    common = sorted(counts, key=counts.__getitem__, reverse=True)[:_MOST_CATEGORIES]
    kept = sorted(key for key in common if counts[key] >= least)
    if not kept:
        return Decision("identifier", "not used: no value comes twice")
    rare = len(groups) - len(kept)
    if people and not is_forced:
        kept = [key for key in kept if not is_personal(next(iter(groups[key])), people.name_parts)]
    if not kept:
        return _skip_personal(source, "values that identify people")
    fitted = CategoryColumn(source.name, tuple(key and next(iter(groups[key])) for key in kept))
    note_merged(table, column, groups)
    details = listed([shown(value) for value in fitted.values if value], 3)
    if rare:
        details += f"; {counted(rare, 'rare value')} pooled"
    if personal := len(groups) - rare - len(kept):
        details += f"; {personal:,} that may identify people pooled"
    if missing := spelling.groups(words).get(""):
        details += f"; {sum(missing.values()):,} missing"
    return Decision("category", details, fitted, fitted.ids(words, spelling))


def note_merged(table: Table, column: int, groups: dict[str, dict[str, int]]) -> None:
    for key, (first, *others) in groups.items():
        for other in others:
            if key and first.lower() == other.lower():
                table.note(
                    f"{shown(first)} and {shown(other)} are one value in the column "
                    f"{shown(table.names[column])}. To keep them apart, pass "
                    f"{option('keep_case', True)}."
                )
                return


def _type_of_words(source: Source) -> str | None:
    """Words that seldom repeat are sentences or names of rows."""
    cells = source.table.cells(source.column)
    for some in (cells.sample(), cells):
        groups = source.spelling.groups(some.words())
        groups.pop("", None)
        if groups:
            break
    filled = sum(sum(spellings.values()) for spellings in groups.values())
    if len(groups) <= FEW_VALUES and len(groups) <= max(0.9 * filled, 3):
        return None
    # Spaces, and not punctuation, make a sentence: AB-12/7 is one word.
    lengths = [len([w for w in words_in(key) if w.isalpha()]) for key in groups]
    are_spaced = np.mean([" " in key or not key.isascii() for key in groups]) > 0.5
    words = float(np.mean(lengths)) if are_spaced else 1.0
    is_varied = len(groups) > filled / 2
    if words >= 4 or (words >= 1.5 and is_varied):
        return "text"
    if not is_varied or len(cells) < _ENOUGH_ROWS:
        return None
    # In a long table, even thousands of categories look all different in a sample.
    some = cells.sample(10 * _MOST_CATEGORIES)
    filled = len(some) - len(some.equal_to(""))
    return "identifier" if len(some.words().distinct) > filled / 2 else None


def _fit_text(source: Source) -> Decision:
    texts = texts_in(source.table, source.column, source.spelling)
    in_training = texts.codes[source.train[:: len(source.train) // 100_000 + 1]]
    sample = [texts.distinct[code] for code in in_training.tolist()]
    if source.people and source.column not in source.people.columns:
        sample = redacted(sample, source.people.name_parts)
    weights = choose_terms(sample, _MOST_TERMS)
    if not weights:
        return Decision("identifier", "not used: no word comes twice")
    fitted = TextColumn(source.name, tuple(weights), tuple(weights.values()))
    details = f"{len(weights):,} terms"
    return Decision("text", details, fitted, bags_of(texts, fitted.terms, fitted.weights))


def _ignore(source: Source) -> Decision:
    return Decision("ignored", "")


def _skip_identifier(source: Source) -> Decision:
    if source.people and not source.is_forced and source.column in source.people.columns:
        return _skip_personal(source, source.people.columns[source.column])
    return Decision("identifier", "not used")


def _skip_personal(source: Source, content: str) -> Decision:
    remedy = option("types", {source.name: "category"})
    return Decision("identifier", f"not used: {content}. To use them, pass {remedy}")


FITTERS: dict[str, Callable[[Source], Decision]] = {
    "number": _fit_number,
    "category": _fit_category,
    "date": _fit_date,
    "text": _fit_text,
    "identifier": _skip_identifier,
}
