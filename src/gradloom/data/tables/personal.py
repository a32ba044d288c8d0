"""Finds what identifies people, so that it stays out of a model's features and of its file.

A model file stores every category and every term of a text, and so do its exports. A whole column
is judged by its name and by the shape of its cells. Free text is redacted before its vocabulary
is chosen.
"""

import itertools
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

import numpy as np

from gradloom.data.tables.dates import parse_date
from gradloom.data.tables.given_names import GIVEN_NAMES
from gradloom.data.tables.named_columns import Table
from gradloom.data.tables.numbers import parse_number
from gradloom.data.tables.spelling import Spelling, name_words

_NAMES = "people's names"
# What a column's name calls a person, as in `patient` or `customer_id`.
PERSON = (
    "customer|cust|client|user|patient|person|subject|participant|respondent|member|employee|"
    "student|pupil|applicant|candidate|guest|passenger|subscriber|donor|buyer|owner|driver|"
    "doctor|physician|nurse|teacher|manager|salesperson|rep|author|speaker|player|athlete|worker|"
    "borrower|tenant|contact|recipient|sender|kunde|kunden|mitarbeiter|cliente|paciente|usuario"
)
KEY_WORDS = "id|uid|uuid|guid|key|code|no|nr|num|number|ref|name"  # as in `patient_no`
_NAMES_A_PERSON = re.compile(rf"(^| )({PERSON}) ?({KEY_WORDS})?$")
_NAMES_A_NAME = re.compile(
    r"^(name|nom|nombre|nome|naam)$|(^| )((first|last|full|given|family|middle|maiden|sur|fore|"
    rf"nick|vor|nach|{PERSON}) ?name|prenom|apellidos?)$"
)
_NAMES_A_NUMBER = re.compile(
    r"(^| )((tele|cell ?)?phone|tel|telefono?|mobile|fax|ssn|nino|nhs|bsn|cpf|dni|nif|pesel|"
    r"aadhaa?r|passport|iban|national|social security|insurance|tax|licen[cs]e|card|account|mrn|"
    rf"personal|identity)( ?({KEY_WORDS}))*$|^id( ?({KEY_WORDS}))*$"
)
_NAMES_AN_ADDRESS = re.compile(r"(^| )(address|addr|adresse|anschrift)( line)?( ?\d)?$")
_NAMES_NO_PERSON = re.compile(
    r"\b(sku|ean|upc|gtin|isbn|barcode|product|item|part|article|model|zip|postcode|time|timestamp|"
    r"amount|price|total|revenue|sales|population|gdp|bytes|size|value|budget|cap|"
    r"city|town|county|state|place|station|airport|brand|make|company|team|species|title)\b"
)

# Each pattern starts only at the start of a word, so a search takes linear time.
_EMAIL = r"(?<![\w.+'-])[\w.+'-]+@[\w-]+(?:\.[\w-]+)*"
_IP_ADDRESS = r"\b\d{1,3}(?:\.\d{1,3}){3}\b"
_DIGIT_GROUPS = r"(?<![\w+])[+(]{0,2}\d(?:[ ().\u2013/-]{0,2}\d){6,}(?:[ -]?[A-Za-z]\b|x\d+)?"
_LETTERED_ID = (  # as in a passport, an IBAN, or a British, Italian or Indian tax number
    r"\b[A-Z]{1,2}\d{7,}[A-Z]?\b|\b[A-Z]{2}(?: ?\d\d){3} ?[A-D]\b|\b[A-Z]{5}\d{4}[A-Z]\b"
    r"|\b[A-Z]{2}\d\d(?: ?[A-Z\d]{4}){3,7}(?: ?[A-Z\d]{1,3})?\b"
    r"|\b[A-Z]{6}\d\d[A-Z]\d\d[A-Z]\d{3}[A-Z]\b"
)
_STREET = (
    r"\b\d{1,5}[a-z]?,? (?:[A-Z][\w'-]+ ){1,3}"
    r"(?:Street|St|Road|Rd|Avenue|Ave|Lane|Ln|Drive|Dr|Boulevard|Blvd|Way|Close|Court|Place)\b"
)
_CONTACT = re.compile("|".join([_EMAIL, _IP_ADDRESS, _LETTERED_ID, _STREET, _DIGIT_GROUPS]))
_HANDLE_OR_CODE = re.compile(r"(?<!\w)@\w+|(?<![\w-])(?=(?:[A-Za-z-]{0,8}\d){6})[\w-]+")
_SURE_NUMBER = re.compile(r"\d{3}-\d\d-\d{4}|\+\d[\d ().-]{8,}|\(?\d{3}\)?[ .-]\d{3}[.-]\d{4}")
_RANGE = re.compile(r"\d*0 ?[\u2013-] ?\d*[09]|(19|20)\d\d ?[\u2013/-] ?(19|20)\d\d")
_WORD = re.compile(r"[^\W\d_]+")
_CAPITALISED = r"[A-Z\u00c0-\u00de][a-z\u00df-\u017f]+"
_CAPITALISED_PAIR = re.compile(rf"\b(?=({_CAPITALISED}) ({_CAPITALISED})\b)")
_NAME_SHAPE = re.compile(r"[^\W\d_]+(?:[ ,.'\u2019-]{1,2}[^\W\d_]+){0,4}\.?")
_TITLES = frozenset(["mr", "mrs", "ms", "miss", "dr", "prof", "herr", "frau", "mme", "sra"])
_SAINTS = frozenset(["st", "saint", "san", "santa", "sao"])  # begin the names of places
_BEFORE_A_NAME = _TITLES | {"dear", "regards", "named", "signed", *PERSON.split("|")}
_MOST_NAMES = 100_000
_LEAST_ID = 1e5  # seven digits, of which the first may be zero
_FEW = 12  # a column of so few codes holds kinds, and no people


class People(NamedTuple):
    """What a table holds about people."""

    columns: dict[int, str]  # those that identify them, and with what
    name_parts: frozenset[str]  # of the names in those columns, as `_plain` spells them

    @classmethod
    def of(cls, table: Table, columns: Iterable[int], spelling: Spelling) -> Self:
        found = {at: what for at in columns if (what := identifying_content(table, at, spelling))}
        names = (table.cells(at).sample(_MOST_NAMES) for at in found if found[at] == _NAMES)
        words = (word for cells in names for word in cells.words().distinct if spelling.key(word))
        parts = (part for word in words for part in _WORD.findall(_plain(word)))
        return cls(found, frozenset(part for part in parts if len(part) > 1))


def names_a_person(name: str) -> bool:
    return _NAMES_A_PERSON.search(name_words(name)) is not None


def identifying_content(table: Table, column: int, spelling: Spelling) -> str | None:
    """What the column holds, in a few words, if its cells identify people."""
    name = name_words(table.header[column])
    cells = table.cells(column).sample()
    numbers = cells.plain_numbers(".")
    # Most columns are measurements, and need no look at each cell.
    are_measurements = (np.abs(numbers) < _LEAST_ID) | (numbers > np.floor(numbers))
    if are_measurements.mean() > 0.5 and not _NAMES_A_PERSON.search(name):
        return None
    sample = cells.words()
    counts = dict(zip(sample.distinct, sample.counts().tolist(), strict=True))
    words = [word for word, count in counts.items() if count and spelling.key(word)]
    if not words:
        return None
    some = words[:: len(words) // 200 + 1]

    def share(pattern: str | re.Pattern[str]) -> float:
        return sum(re.fullmatch(pattern, word) is not None for word in some) / len(some)

    if share(rf"(.{{0,60}}<)?{_EMAIL}>?") >= 0.5:
        return "e-mail addresses"
    if _are_names(name, some):
        return _NAMES
    if share(_STREET + ".{0,60}") >= 0.5 or (_NAMES_AN_ADDRESS.search(name) and len(words) > _FEW):
        return "addresses"
    if _NAMES_NO_PERSON.search(name):
        return None
    repeats = len(words) <= sum(counts[word] for word in words) * 0.9
    if _are_personal_numbers(name, some, repeats=repeats):
        return "phone or ID numbers"
    # Bare numbers under a name such as `passenger` or `patient` may be counts or measurements.
    is_key = re.search(rf"({KEY_WORDS})$", name) or share(r"[^\d]*[^\W\d_].*") >= 0.5
    if _NAMES_A_PERSON.search(name) and is_key and len(words) > _FEW:
        return "people's IDs"
    return None


def _are_names(column_name: str, words: Sequence[str]) -> bool:
    shaped = [_WORD.findall(_plain(word)) for word in words if _NAME_SHAPE.fullmatch(word)]
    if len(shaped) < 0.7 * len(words):
        return False
    known = sum(
        x[0] not in _SAINTS and (x[0] in _TITLES or not GIVEN_NAMES.isdisjoint(x)) for x in shaped
    ) / len(shaped)
    if _NAMES_A_NAME.search(column_name):
        # A bare `name` may be that of a product, whose names are seldom capitalised pairs.
        are_pairs = sum(word.istitle() and word.count(" ") < 3 for word in words) > len(words) / 2
        return column_name != "name" or known >= 0.1 or (are_pairs and len(words) > _FEW)
    if _NAMES_A_PERSON.search(column_name):
        return known >= 0.2
    if _NAMES_NO_PERSON.search(column_name):
        return False
    are_capitalised = sum(word[0].isupper() for word in words) > len(words) / 2
    return len(words) >= 3 and known >= (0.3 if are_capitalised else 0.6)


def _are_personal_numbers(column_name: str, words: Sequence[str], *, repeats: bool) -> bool:
    def most(matches: Iterable[object]) -> bool:
        return sum(map(bool, matches)) >= 0.6 * len(words)

    if most(map(parse_date, words)) or most(map(_RANGE.fullmatch, words)):
        return False
    if most(
        _SURE_NUMBER.fullmatch(word) and not re.fullmatch(r"\+\d+\.\d+", word) for word in words
    ):
        return True
    digits = [re.sub(r"\D", "", word) for word in words]
    is_round = most(number.endswith("00") for number in digits)
    if is_round or most(re.fullmatch(r"-?\d+[.,]\d+(e-?\d+)?", word) for word in words):
        return False
    if _NAMES_A_NUMBER.search(column_name) and most(len(number) >= 7 for number in digits):
        return True
    if len(words) <= _FEW or not most(map(_CONTACT.fullmatch, words)):
        return False
    if not most(parse_number(word) and word[0] != "0" and word[-1].isdigit() for word in words):
        return True
    # A quantity of nine digits seldom repeats, unless it is the seconds since 1970.
    length = len(digits[0])
    is_time = length in (10, 13, 16, 19) and all(number[0] == "1" for number in digits)
    return length >= 9 and all(len(x) == length for x in digits) and repeats and not is_time


def is_personal(value: str, known_names: frozenset[str]) -> bool:
    """Whether one value of a category has a person's name, or a way to reach or identify one."""
    words = _WORD.findall(value)
    for first, second in itertools.pairwise(words):
        is_first_name = _plain(first) in GIVEN_NAMES or _plain(first) in _TITLES
        is_known = {_plain(first), _plain(second)} <= known_names
        if is_known or (is_first_name and second.istitle()):
            return True
    return any(
        "@" in found or _SURE_NUMBER.fullmatch(found) or (len(words) > 1 and not parse_date(found))
        for found in _CONTACT.findall(value)
        if not _RANGE.fullmatch(found)
    )


def redacted(texts: Sequence[str], known_names: frozenset[str]) -> list[str]:
    """The texts without contact details, long numbers and people's names.

    `known_names` are the parts of the names in the table's other columns. A word that is part of a
    name in one text is removed from all, unless the texts also use it as an ordinary word.
    """
    cleaned = {x: _HANDLE_OR_CODE.sub(" ", _CONTACT.sub(" ", x)) for x in dict.fromkeys(texts)}
    names: set[str] = set()
    pairs: set[tuple[str, str]] = set()
    lower_case: set[str] = set()
    capitalised: set[str] = set()
    for text in cleaned.values():
        for word in _WORD.findall(text):
            (lower_case if word.islower() else capitalised).add(word)
        names.update(_names_in(text))
        pairs.update(_CAPITALISED_PAIR.findall(text) if _is_sentence(text) else ())
    ordinary = lower_case - GIVEN_NAMES - known_names
    # Two capitalised words that the texts never use otherwise may be a name that no list has.
    names.update(*(pair for pair in pairs if ordinary.isdisjoint(map(str.lower, pair))))
    names = {_plain(name) for name in names if name.lower() not in ordinary}
    names |= GIVEN_NAMES | known_names
    banned = {word for word in lower_case | capitalised if _plain(word) in names}
    for original, text in cleaned.items():
        if not banned.isdisjoint(_WORD.findall(text)):
            cleaned[original] = _WORD.sub(lambda word: "" if word[0] in banned else word[0], text)
    return [cleaned[text] for text in texts]


def _is_sentence(text: str) -> bool:
    """Unlike a title, in which nearly every word has a capital."""
    words = text.split()
    return 3 * sum(map(str.islower, words)) >= len(words)


def _names_in(text: str) -> Iterable[str]:
    """The capitalised words that follow a title or a given name, or that follow one of those."""
    end, follows_name = 0, False
    for match in _WORD.finditer(text):
        word, gap = match[0], text[end : match.start()]
        is_name = follows_name and word[0].isupper() and gap in (" ", "-", "'", ". ", ": ")
        if is_name:
            yield word
        plain = _plain(word)
        end = match.end()
        # A full stop ends the name, except after a title or an initial.
        is_open = not text.startswith(".", end) or plain in _TITLES or len(word) == 1
        follows_name = is_open and (is_name or plain in GIVEN_NAMES or plain in _BEFORE_A_NAME)


def _plain(word: str) -> str:
    """In lower case, and without accents."""
    if word.isascii():
        return word.lower()
    return re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", word.lower()))
