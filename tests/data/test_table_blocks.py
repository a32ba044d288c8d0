"""A CSV file of many blocks, in which columns of integers are not held as text."""

import csv
import io

import numpy as np
import pytest

import gradloom as gl
from gradloom.data.tables import csv_grid, csv_repair
from gradloom.data.tables.csv_grid import CsvGrid

ROWS = 600


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(csv_repair, "_BLOCK_BYTES", (256, 256))
    monkeypatch.setattr(csv_grid, "_BLOCKS_JOINED", 3)


def integer_rows():
    numbers = np.random.default_rng(0).integers(-50, 500, (ROWS, 3))
    return [["a", "b", "c", "label"]] + [[*map(str, row), "xy"[row[0] % 2]] for row in numbers]


def written(rows, delimiter=",", quoting=csv.QUOTE_MINIMAL):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, quoting=quoting, lineterminator="\n").writerows(rows)
    return text.getvalue()


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize(
    "odd", ["", "0", "007", "00", "+7", "-0", "-07", "\t07", "1e3", "7.0", "NA", "2147483648"]
)
def test_a_late_cell_among_integers_keeps_its_spelling(odd, quoting):
    rows = integer_rows()
    rows[300][0] = rows[450][1] = rows[-1][2] = odd
    grid = CsvGrid("table", written(rows, ";", quoting).encode(), ";")
    expected = np.char.strip(np.array(rows))
    assert [grid.row(row) for row in range(len(rows))] == expected.tolist()
    everything = np.arange(len(rows))
    for positions in (everything, everything[250:], everything[::50], np.array([450, 3, 300, 3])):
        for column in range(4):
            assert grid.column(column, positions).texts() == expected[positions, column].tolist()


def test_many_blocks_give_the_features_of_the_same_numbers_in_memory(tmp_path):
    header, *rows = integer_rows()
    rows[200][0], rows[400][1], rows[500][2] = "", "2.5", "3000000000"
    path = tmp_path / "table.csv"
    path.write_text(written([header, *rows]))
    *numbers, labels = zip(*rows, strict=True)
    columns = [np.array([float(cell or "nan") for cell in column]) for column in numbers]
    expected = gl.data.table(dict(zip(header, [*columns, list(labels)], strict=True)), "label")
    found = gl.data.table(path, "label")
    np.testing.assert_array_equal(found.train[0], expected.train[0])
    np.testing.assert_array_equal(found.validation[0], expected.validation[0])
