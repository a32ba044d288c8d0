"""Dates and times as people write them, read as days since 1970."""

import datetime
import functools
import math
import re
import unicodedata
from collections.abc import Iterable

import numpy as np

from gradloom.data.tables.named_columns import Table
from gradloom.data.tables.numbers import Quantities
from gradloom.data.tables.read_options import DATE_ORDERS
from gradloom.data.tables.spelling import folded, is_no_quantity
from gradloom.data.tables.wording import option
from gradloom.errors import DataError

_EPOCH = datetime.datetime(1970, 1, 1)
_DAY = datetime.timedelta(days=1)
_SPREADSHEET_DAY_OF_EPOCH = 25569
_ANY_ORDER = ""
_LONGEST = 60
# English, German, French, Spanish, Italian, Portuguese and Dutch, without accents.
_MONTH_NAMES = (
    "january januar janvier enero gennaio janeiro januari",
    "february februar fevrier febrero febbraio fevereiro februari",
    "march marz mrz mars marzo marco maart mrt",
    "april avril abril aprile",
    "may mai mayo maggio maio mei",
    "june juni juin junio giugno junho",
    "july juli juillet julio luglio julho",
    "august aout agosto augustus",
    "september septembre septiembre settembre setembro",
    "october oktober octobre octubre ottobre outubro",
    "november novembre noviembre novembro",
    "december dezember decembre diciembre dicembre dezembro",
)
MONTHS = {
    name[:length]: month
    for month, names in enumerate(_MONTH_NAMES, 1)
    for name in names.split()
    for length in (3, 4, len(name))
    if name[:length] != "jui"
}
_FILLER = re.compile(
    r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*\b|(?<=\d)(st|nd|rd|th|er)\b|\b(of|de|at)\b"
)
_TIME = re.compile(
    r"(?:^|[ t])(\d\d?):(\d\d)(?::(\d\d(?:[.,]\d+)?))? ?(?:([ap])\.?m\.?)?"
    r" ?(?:z|utc|gmt)?(?:([+-])(\d\d):?(\d\d)?)?$"
)
_THREE_NUMBERS = re.compile(r"(\d{1,4})([-/.]) ?(\d\d?)\2 ?(\d{1,4})\.?")
_YEAR_FIRST = re.compile(r"(\d{4})[-/\u5e74] ?(\d\d?)(?:\u6708(?: ?(\d\d?)\u65e5)?)?")
_MONTH_FIRST = re.compile(r"(\d\d?)/(\d{4})")
_QUARTER = re.compile(r"(\d{4})[-/ ]?q([1-4])|q([1-4])[-/ ]?(\d{4})")
_ISO_WEEK = re.compile(r"(\d{4})[- ]?w(\d\d?)(?:-([1-7]))?")
# A spreadsheet writes January 2010 as Jan-10, and the tenth of January as 10-Jan.
_MONTH_AND_SHORT_YEAR = re.compile(r"([^\W\d]+)(?:-| ?')(\d\d)")
_COMPACT = re.compile(r"((?:19|20)\d\d)(\d\d)(\d\d)")


def parse_date(word: str) -> dict[str, float]:
    """The days that `word` stands for, under each order of day, month and year that it can have."""
    if len(word) >= 10 and word[4] == word[7] == "-":
        try:
            moment = datetime.datetime.fromisoformat(word)
            if offset := moment.utcoffset():
                moment -= offset
            return {_ANY_ORDER: (moment.replace(tzinfo=None) - _EPOCH) / _DAY}
        except (ValueError, OverflowError):
            pass
    if len(word) > _LONGEST:
        return {}
    text, time_of_day = folded(word), 0.0
    if clock := _TIME.search(text):
        text, time_of_day = text[: clock.start()].rstrip(", "), _time_of_day(clock)
        if not text:
            return {_ANY_ORDER: time_of_day}
    readings = {}
    for order, (year, month, day) in _calendar_dates(text).items():
        try:
            readings[order] = (datetime.datetime(year, month, day) - _EPOCH).days + time_of_day
        except ValueError:
            continue
    return readings


def _time_of_day(clock: re.Match[str]) -> float:
    hours, minutes, seconds, half, sign, zone_hours, zone_minutes = clock.groups("")
    hour = int(hours) % 12 + 12 * (half == "p") if half else int(hours)
    zone = int(f"{sign}1") * (60 * int(zone_hours or 0) + int(zone_minutes or 0))
    return (60 * (60 * hour + int(minutes) - zone) + float(seconds.replace(",", ".") or 0)) / 86400


def _calendar_dates(text: str) -> dict[str, tuple[int, int, int]]:
    if numbers := _THREE_NUMBERS.fullmatch(text):
        first, separator, second, third = numbers.groups()
        if len(first) == 4:
            return {_ANY_ORDER: (int(first), int(second), int(third))}
        # 1.2.10 is a version.
        if len(third) not in (2, 4) or (separator == "." and len(first + second + third) < 6):
            return {}
        return {
            "dmy": (_year(third), int(second), int(first)),
            "mdy": (_year(third), int(first), int(second)),
            "ymd": (_year(first), int(second), int(third)),
        }
    if parts := _YEAR_FIRST.fullmatch(text) or _COMPACT.fullmatch(text):
        return {_ANY_ORDER: (int(parts[1]), int(parts[2]), int(parts[3] or 1))}
    if parts := _MONTH_FIRST.fullmatch(text):
        return {_ANY_ORDER: (int(parts[2]), int(parts[1]), 1)}
    if parts := _QUARTER.fullmatch(text):
        return {_ANY_ORDER: (int(parts[1] or parts[4]), 3 * int(parts[2] or parts[3]) - 2, 1)}
    if parts := _ISO_WEEK.fullmatch(text):
        try:
            date = datetime.date.fromisocalendar(int(parts[1]), int(parts[2]), int(parts[3] or 1))
        except ValueError:
            return {}
        return {_ANY_ORDER: (date.year, date.month, date.day)}
    unaccented = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFD", text))
    if (parts := _MONTH_AND_SHORT_YEAR.fullmatch(unaccented)) and parts[1] in MONTHS:
        return {_ANY_ORDER: (_year(parts[2]), MONTHS[parts[1]], 1)}
    tokens = re.findall(r"\d+|[^\W\d]+", _FILLER.sub(" ", unaccented))
    months = [MONTHS[token] for token in tokens if token in MONTHS]
    digits = [token for token in tokens if token.isdecimal() and len(token) in (1, 2, 4)]
    if len(months) != 1 or len(digits) != len(tokens) - 1:
        return {}
    if len(digits) == 1 and len(digits[0]) == 4:
        return {_ANY_ORDER: (int(digits[0]), months[0], 1)}
    if len(digits) != 2:
        return {}
    day, year = digits[::-1] if len(digits[0]) == 4 else digits
    return {_ANY_ORDER: (_year(year), months[0], int(day))}


def _year(digits: str) -> int:
    """Two digits run from 1969 to 2068, as in POSIX."""
    return int(digits) if len(digits) > 2 else 1969 + (int(digits) - 69) % 100


def read_dates(
    table: Table, column: int, missing: Iterable[str], trained_order: str | None = None
) -> Quantities:
    words = table.cells(column).words()
    days = np.full(len(words.distinct), np.nan)
    is_stray = np.zeros(len(words.distinct), bool)
    unsettled: dict[int, dict[str, float]] = {}
    missing = set(missing)
    for code, word in enumerate(words.distinct):
        readings = parse_date(word)
        if _ANY_ORDER in readings:
            days[code] = readings[_ANY_ORDER]
        elif readings:
            unsettled[code] = readings
        elif not (is_no_quantity(word) or folded(word) in missing):
            days[code] = _spreadsheet_day(word)
            is_stray[code] = math.isnan(days[code])
    order = _ANY_ORDER
    if unsettled:
        by_word = {words.distinct[code]: readings for code, readings in unsettled.items()}
        order = table.options.date_order or _choose_order(table, column, by_word, trained_order)
        for code, readings in unsettled.items():
            days[code] = readings.get(order or "dmy", math.nan)
            is_stray[code] = math.isnan(days[code])
    return Quantities(days[words.codes], np.flatnonzero(is_stray[words.codes]), order)


def _spreadsheet_day(word: str) -> float:
    """A date that lost its format is a count of days. Five digits reach from 1927 to 2173."""
    if not re.fullmatch(r"\d{5}([.,]\d+)?", word):
        return math.nan
    return float(word.replace(",", ".")) - _SPREADSHEET_DAY_OF_EPOCH


def _possible_orders(readings: Iterable[dict[str, float]]) -> set[str]:
    """The year comes first only where nothing else is possible."""
    orders = set(DATE_ORDERS).intersection(*(one for one in readings if one.keys() - {_ANY_ORDER}))
    return orders - {"ymd"} or orders


def _choose_order(
    table: Table, column: int, dates: dict[str, dict[str, float]], trained_order: str | None
) -> str:
    """From the column itself, the rest of the table, or the training file."""
    where = functools.partial(table.quote_word, column)
    if trained_order == "ymd" and all("ymd" in readings for readings in dates.values()):
        return trained_order
    orders = _possible_orders(dates.values())
    if len(orders) == 1:
        return orders.pop()
    remedy = f"{option('date_order', 'dmy')} for day first, or --date-order mdy for month first"
    if not orders:
        not_dmy, not_mdy = (
            next(word for word, readings in dates.items() if order not in readings)
            for order in ("dmy", "mdy")
        )
        raise DataError(
            f"{where(not_mdy)} cannot have the month first, and {where(not_dmy)} cannot have the "
            f"day first. Write them alike, or pass {remedy}."
        )
    doubtful = [word for word, readings in dates.items() if readings["dmy"] != readings["mdy"]]
    if not doubtful:
        return _ANY_ORDER
    if all(re.match(r"\d+\.", word) for word in doubtful):
        return "dmy"  # no country writes the month first with points
    samples = (table.cells(at).sample().words().distinct for at in range(len(table.names)))
    elsewhere = _possible_orders(parse_date(word) for sample in samples for word in sample)
    if len(elsewhere & orders) == 1:
        return elsewhere.pop()
    if trained_order in orders:
        first = "day" if trained_order == "dmy" else "month"
        table.note(
            f"Read {where(doubtful[0])} with the {first} first, as in the training file. If it is "
            f"not, pass {remedy}."
        )
        return trained_order
    raise DataError(f"{where(doubtful[0])} could have the day or the month first. Pass {remedy}.")


def spelled_day(days: float) -> str:
    moment = np.datetime64(round(days * 86400), "s")
    return str(moment)[11:] if 0 <= days < 1 else str(moment.astype("M8[D]"))
