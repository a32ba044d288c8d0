"""Finds the table in a grid: its header, and the rows that are data and not titles or totals."""

import functools
import re
from collections.abc import Sequence

import numpy as np

from gradloom.data.tables.dates import parse_date
from gradloom.data.tables.grid import Grid
from gradloom.data.tables.named_columns import Table
from gradloom.data.tables.numbers import other_words, parse_number
from gradloom.data.tables.read_options import ReadOptions
from gradloom.data.tables.spelling import folded, is_no_quantity, name_key
from gradloom.data.tables.wording import counted, option, shown
from gradloom.dtypes import Array
from gradloom.errors import DataError

_ROWS_SEARCHED = 60  # for the header from the top, and for notes from the bottom
_ROWS_COMPARED = 2000  # with a first row that may be data
_MOST_SUMMARY_ROWS = 6
_ROUNDING = 0.005  # of a total that says it is one; any other must be exact
_TOTAL = re.compile(
    r"(grand |sub ?|overall )?(total(s|e|es)?|totaal|totaux|sum(me|a|ma)?|somme|gesamt\w*|insgesamt"
    r"|ergebnis|razem|\u0438\u0442\u043e\u0433\u043e|\u5408[\u8a08\u8ba1]|\u603b\u8ba1)\b.{0,20}"
)
_AVERAGE = re.compile(r"(average|avg\.?|mean|mittelwert|durchschnitt|moyenne|promedio):?")
_REMARK = re.compile(r"[#*]|(sources?|notes?|quelle) ?:")


def table_in(grid: Grid, options: ReadOptions, expected: Sequence[str]) -> Table:
    """`expected` are names that the header should have, which tells it from a title."""
    rows = _filled_rows(grid)
    if not len(rows):
        raise DataError(f"{grid.name} is empty. Give a table with a header and rows of data.")
    notes: list[str] = []
    header_row = _header_row(grid, rows, options, expected)
    header = [] if header_row is None else grid.row(header_row)
    if header_row is not None:
        if (above := int(np.searchsorted(rows, header_row))) and options.header_row is None:
            notes.append(
                f"Took row {header_row + 1} as the header, and skipped {counted(above, 'row')} "
                f"above it. To choose another, pass {option('header_row', int(rows[0]) + 1)}."
            )
        rows = rows[rows > header_row]
    if len(rows):
        width = _usual_width(grid.widths[rows], header)
        rows = _without_remarks(grid, rows, width, notes)
        rows = _without_summaries(grid, rows, width, notes)
        _require_aligned(grid, rows, width, header)
        rows = _without_second_headers(grid, rows, header[:width], notes)
        _note_short_rows(grid, rows, _named_width(header) or width, notes)
    if not len(rows):
        raise DataError(f"{grid.name} has a header but no rows of data. Add some below it.")

    header = (header + [""] * width)[:width]
    columns = [at for at in range(width) if header[at] or not _is_empty(grid, at, rows)]
    table = Table(
        grid.name,
        [header[at] for at in columns],
        rows + 1,
        functools.cache(lambda column: grid.column(columns[column], rows)),
        options,
        grid.delimiter,
    )
    table.notes += notes
    return table


def _filled_rows(grid: Grid) -> Array:
    is_blank = np.zeros(len(grid.widths), bool)
    undecided = np.arange(len(grid.widths))
    column = 0
    while len(undecided):
        undecided = undecided[grid.column(column, undecided).equal_to("")]
        column += 1
        is_blank[undecided[grid.widths[undecided] <= column]] = True
        undecided = undecided[grid.widths[undecided] > column]
    return np.flatnonzero(~is_blank)


def _is_empty(grid: Grid, column: int, rows: Array) -> bool:
    return len(grid.column(column, rows).equal_to("")) == len(rows)


def _header_row(
    grid: Grid, rows: Array, options: ReadOptions, expected: Sequence[str]
) -> int | None:
    if options.header_row is not None:
        if options.header_row and options.header_row - 1 not in rows:
            raise DataError(
                f"Row {options.header_row} of {grid.name} is empty, so it is not the header. The "
                f"first row with something in it is {option('header_row', int(rows[0]) + 1)}."
            )
        return options.header_row - 1 if options.header_row else None
    top: dict[int, list[str]] = {row: grid.row(row) for row in rows[:_ROWS_SEARCHED].tolist()}
    key = functools.cache(name_key)
    wanted = {name_key(name) for name in expected} - {""}

    def rank(row: int) -> tuple[int, int]:
        # A header may leave the first column unnamed, as pandas and R do.
        named = 1 + sum(map(bool, top[row][1:]))
        return len(wanted & set(map(key, top[row]))), named

    fullest = max(sum(map(bool, cells)) for cells in top.values())
    best = max(top, key=rank)
    if rank(best)[0] and (2 * rank(best)[1] > fullest or best == rows[0]):
        return best
    first = next(row for row in top if 2 * rank(row)[1] > fullest)
    filled = [word for word in top[first] if not is_no_quantity(word)]
    is_data = 2 * sum(parse_number(word) is not None for word in filled) > len(filled)
    is_data = is_data or _is_like_the_rest(grid, first, rows[rows > first])
    return None if is_data and first == rows[0] else first


def _is_like_the_rest(grid: Grid, row: int, below: Array) -> bool:
    """Whether each cell is a number or a date, or a word that its column has again."""
    below, cells = below[:_ROWS_COMPARED], grid.row(row)
    words = {
        at: word
        for at, word in enumerate(cells)
        if not (is_no_quantity(word) or parse_number(word) or parse_date(word))
    }
    if not any(map(parse_number, cells)):
        return False
    again = [set(grid.column(at, below).equal_to(word).tolist()) for at, word in words.items()]
    # Where files were joined, a header such as "name, 2019" comes again too, but as a whole.
    return all(again) and all(grid.row(below[at]) != cells for x in again[:1] for at in x)


def _usual_width(widths: Array, header: list[str]) -> int:
    """The commonest width, or the header's if any row fills it and the others stop short."""
    counts = np.bincount(widths, minlength=len(header) + 1)
    usual = len(header) if counts[len(header)] == counts.max() else int(counts.argmax())
    if usual < _named_width(header) <= widths.max():
        return len(header)
    return usual


def _named_width(header: list[str]) -> int:
    return max((at + 1 for at, name in enumerate(header) if name), default=0)


def _without_remarks(grid: Grid, rows: Array, width: int, notes: list[str]) -> Array:
    """Lines that start with #, and lone sentences below the table."""
    odd = rows[grid.widths[rows] != width]
    firsts = grid.column(0, odd).texts()
    remarks = [row for row, first in zip(odd, firsts, strict=True) if first.startswith("#")]
    if width > 1:
        lone: list[int] = []
        for position in range(len(rows) - 1, max(len(rows) - _ROWS_SEARCHED, 0), -1):
            row = rows[position]
            filled = [word for word in grid.row(row) if word]
            if len(filled) > 1 or parse_number(filled[0]):
                break
            lone.append(row)
            is_set_apart = row - rows[position - 1] > 1 and width > 2
            if is_set_apart or grid.widths[row] == 1 or _REMARK.match(folded(filled[0])):
                remarks += lone
                lone = []
    if not remarks:
        return rows
    first = min(remarks)
    words = shown(" ".join(filter(None, grid.row(first))))
    notes.append(f"Skipped {counted(len(set(remarks)), 'remark')}, from row {first + 1}: {words}.")
    return rows[~np.isin(rows, remarks)]


def _without_summaries(grid: Grid, rows: Array, width: int, notes: list[str]) -> Array:
    """Totals and averages below the data."""
    labelled = 0
    while labelled < min(_MOST_SUMMARY_ROWS, len(rows) - 1) and any(
        _TOTAL.fullmatch(word) or _AVERAGE.fullmatch(word)
        for word in map(folded, grid.row(rows[-1 - labelled]))
    ):
        labelled += 1
    for count in range(max(labelled, 1), 0, -1):
        body = rows[:-count][grid.widths[rows[:-count]] <= width]
        if len(body) and all(_sums_up(grid, row, body, width) for row in rows[-count:]):
            notes += [f"Skipped row {row + 1}, which sums up those above." for row in rows[-count:]]
            return rows[:-count]
    return rows


def _sums_up(grid: Grid, row: int, body: Array, width: int) -> bool:
    cells = (grid.row(row) + [""] * width)[:width]
    numbers = {at: word for at, word in enumerate(cells) if parse_number(word)}
    labels = {at: word for at, word in enumerate(cells) if at not in numbers}
    labels = {at: word for at, word in labels.items() if not is_no_quantity(word)}
    if not labels:
        is_enough = len(body) > 3 and len(numbers) >= (1 if "" in cells else 2)
        return is_enough and all(
            _is_sum(grid, at, body, word, 1e-6) for at, word in numbers.items()
        )
    if not all(_TOTAL.fullmatch(w) or _AVERAGE.fullmatch(w) for w in map(folded, labels.values())):
        return False
    # A company may be called Total, and a rating may be "average".
    column, label = next(iter(labels.items()))
    above = grid.column(column, body)
    if len(above.equal_to(label)):
        return False
    is_average = _AVERAGE.fullmatch(folded(label)) is not None
    if not is_average and "" in cells and len(folded(label).split()) <= 2:
        return True
    if all(parse_number(word) or is_no_quantity(word) for word in above.sample().texts()):
        return True
    return any(_is_sum(grid, at, body, word, _ROUNDING, is_average) for at, word in numbers.items())


def _is_sum(
    grid: Grid, column: int, body: Array, word: str, tolerance: float, is_average: bool = False
) -> bool:
    cells, claimed = grid.column(column, body), parse_number(word)
    assert claimed is not None
    for mark in ".," if claimed.is_ambiguous else claimed.mark or ("," if "," in word else "."):
        values = cells.plain_numbers(mark)
        positions, (distinct, codes) = other_words(cells, values)
        parsed = map(parse_number, distinct)
        values[positions] = np.array([n.value(mark) if n else np.nan for n in parsed])[codes]
        values = values[np.isfinite(values)]
        if np.count_nonzero(values) > 1:
            total = values.mean() if is_average else values.sum()
            if np.isclose(total, claimed.value(mark), rtol=tolerance, atol=0):
                return True
    return False


def _require_aligned(grid: Grid, rows: Array, width: int, header: list[str]) -> None:
    """A row may stop early. A cell too many, or one left out, shifts all those after it."""
    widths = grid.widths[rows]
    odd = rows[widths > width]
    if not len(odd) and header:
        has_unnamed = any(not _is_empty(grid, at, rows) for at in range(len(header), width))
        if width < _named_width(header) or has_unnamed:
            odd = rows[widths != len(header)]
    if not len(odd):
        odd = _shifted_rows(grid, rows[widths < width], rows[widths == width])
    if not len(odd):
        return
    expected = f"the other rows have {width}"
    if header and grid.widths[odd[0]] != len(header):
        expected = f"the header has {len(header)}"
    others = f" ({counted(len(odd), 'row')} in all)" if len(odd) > 1 else ""
    remedy = "Give it one value for each column."
    if grid.delimiter is not None:
        remedy = (
            f"Mend the row: put quotes around a cell with {grid.delimiter!r} or a line end in it, "
            "and keep a place for each empty cell. If that is not what separates the cells, pass "
            f"{option('delimiter', ',' if grid.delimiter == ';' else ';')}."
        )
    raise DataError(
        f"Row {odd[0] + 1} of {grid.name} has {counted(grid.widths[odd[0]], 'cell')}{others}, but "
        f"{expected}. {remedy}"
    )


def _shifted_rows(grid: Grid, short: Array, full: Array) -> Array:
    """The short rows whose last cell is a word where the full rows have numbers."""
    shifted = [short[:0]]
    for width in sorted(set(grid.widths[short].tolist())):
        if _holds_numbers(grid, width - 1, full):
            rows = short[grid.widths[short] == width]
            cells = grid.column(width - 1, rows)
            positions, (distinct, codes) = other_words(cells, cells.plain_numbers("."))
            is_word = [not (parse_number(word) or is_no_quantity(word)) for word in distinct]
            shifted.append(rows[positions[np.array(is_word, bool)[codes]]])
    return np.sort(np.concatenate(shifted))


def _note_short_rows(grid: Grid, rows: Array, width: int, notes: list[str]) -> None:
    if len(short := rows[grid.widths[rows] < width]):
        notes.append(
            f"{counted(len(short), 'row')} had fewer than {width} cells, from row {short[0] + 1}. "
            "The cells missing at the end count as gaps."
        )


def _without_second_headers(grid: Grid, rows: Array, header: list[str], notes: list[str]) -> Array:
    """The header again, where files were joined; and a row of units right below it."""
    if not (header and len(rows)):
        return rows
    repeats = rows
    for column, name in enumerate(header):
        repeats = repeats[grid.column(column, repeats).equal_to(name)]
    if len(repeats) and not all(map(parse_number, filter(None, header))):
        notes.append(f"Skipped {counted(len(repeats), 'repeat')} of the header.")
        rows = rows[~np.isin(rows, repeats)]
    if len(rows) > 3:
        first = {at: word for at, word in enumerate(grid.row(rows[0])) if word}
        is_wordy = any(word == "-" or not is_no_quantity(word) for word in first.values())
        if is_wordy and all(_is_unit(grid, at, rows[1:], word) for at, word in first.items()):
            notes.append(f"Skipped row {rows[0] + 1}, which holds units and no data.")
            return rows[1:]
    return rows


def _is_unit(grid: Grid, column: int, below: Array, word: str) -> bool:
    return not parse_number(word) and _holds_numbers(grid, column, below)


def _holds_numbers(grid: Grid, column: int, rows: Array) -> bool:
    words = [w for w in grid.column(column, rows[:_ROWS_SEARCHED]).texts() if not is_no_quantity(w)]
    return bool(words) and all(map(parse_number, words))
