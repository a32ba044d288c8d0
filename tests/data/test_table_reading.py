"""Tables as people save them give what a clean one gives, or a message that says why not."""

import csv
import datetime
import io
import math
import re
import warnings
import zipfile

import numpy as np
import pytest

import gradloom as gl
from gradloom.data.tables import ReadOptions, csv_repair, plain_numbers
from gradloom.data.tables.csv_grid import CsvGrid
from gradloom.data.tables.dates import parse_date, read_dates
from gradloom.data.tables.numbers import read_numbers
from gradloom.data.tables.reading import read_table

HEADER = ["Shop Name", "size", "price", "share", "opened", "kind"]
SHOPS, KINDS = ["Zoë's café", 'The "Big" One', "Smith, Jones; Co"], ["small", "large"]


def clean_rows(count=40):
    random = np.random.default_rng(0)
    return [
        [
            SHOPS[row % 3],
            None if row % 9 == 4 else round(float(random.normal(0, 30)), 2),
            int(random.integers(900, 2_000_000)),
            round(float(random.uniform(5, 60)), 1),
            datetime.date(2021, 1, 1) + datetime.timedelta(int(random.integers(900))),
            None if row == 7 else KINDS[row % 2],
        ]
        for row in range(count)
    ]


def as_text(rows=None, header=HEADER, spell=None, missing="", **dialect):
    """`spell` has, by column, a function of the value."""
    text = io.StringIO()
    writer = csv.writer(text, **{"lineterminator": "\n", **dialect})
    writer.writerow(header)
    for row in rows or clean_rows():
        spellers = [(spell or {}).get(at, str) for at in range(len(row))]
        writer.writerow(missing if v is None else f(v) for f, v in zip(spellers, row, strict=True))
    return text.getvalue()


def saved(tmp_path, content, name="table.csv"):
    path = tmp_path / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def german(value):
    return f"{value:,}".translate(str.maketrans(",.", ".,"))


def with_line(text, position, line):
    lines = text.splitlines()
    return "\n".join([*lines[:position], line, *lines[position:]]) + "\n"


CLEAN = as_text()
TOTAL = sum(row[2] for row in clean_rows())
FORMS = {
    "semicolons": as_text(delimiter=";", spell={1: german, 2: german, 3: german}),
    "quoted decimal commas": as_text(spell={1: german, 2: german, 3: german}),
    "tabs": as_text(delimiter="\t"),
    "bars": as_text(delimiter="|"),
    "hint for Excel": "sep=^\n" + as_text(delimiter="^"),
    "all quoted": as_text(quoting=csv.QUOTE_ALL),
    "spaces around": as_text(quoting=csv.QUOTE_ALL).replace('","', '" , "'),
    "thousands": as_text(spell={2: "{:,}".format}),
    "thin spaces": as_text(spell={2: lambda v: f"{v:,}".replace(",", "\u202f")}),
    "apostrophes": as_text(spell={2: lambda v: "CHF " + f"{v:,}".replace(",", "\u2019")}),
    "dollars": as_text(spell={2: "${:,.2f}".format, 3: "{}%".format}),
    "euros": as_text(delimiter=";", spell={1: german, 2: lambda v: german(v) + " €", 3: german}),
    "units": as_text(spell={1: "{} m²".format}),
    "brackets": as_text(spell={1: lambda v: f"(${-v})" if v < 0 else f"${v}"}),
    "last minus": as_text(spell={1: lambda v: f"{-v}-" if v < 0 else f"+{v}"}),
    "true minus": as_text(spell={1: lambda v: str(v).replace("-", "\u2212")}),
    "exponents": as_text(spell={1: "{:.6e}".format, 2: "{:.8E}".format}),
    "UTF-8 mark": CLEAN.encode("utf-8-sig"),
    "UTF-16": as_text(delimiter="\t", lineterminator="\r\n").encode("utf-16"),
    "unmarked UTF-16": CLEAN.encode("utf-16-le"),
    "Windows-1252": CLEAN.encode("cp1252"),
    "old Mac": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.rstrip(),
    "empty rows": "\n" + with_line(CLEAN, 5, ",,,,,\n  \n\t\n\xa0,,\n") + ',"",,,,\n\n',
    "separator at the end": CLEAN.replace("\n", ",\n"),
    "separator after data alone": ",".join(HEADER)
    + "\n"
    + CLEAN.split("\n", 1)[1].replace("\n", ",\n"),
    "empty first column": "".join(f",{line}\n" for line in CLEAN.splitlines()),
    "title": "Shops by kind, 2024\n\nExported,yesterday,,,,\n" + CLEAN,
    "target as title": "Kind,,,,,\n" + CLEAN,
    "comments": "# made by a script\n" + with_line(CLEAN, 9, "# second batch"),
    "groups above": "About,,Money,,Other,\n" + CLEAN,
    "units below": with_line(CLEAN, 1, ",m2,EUR,%,,"),
    "header again": with_line(CLEAN, 20, ",".join(HEADER)),
    "total": CLEAN + f"Total,,{TOTAL},,,\n",
    "total in the target": CLEAN + f",,{TOTAL},,,TOTAL:\n",
    "unlabelled total": CLEAN + f",,{TOTAL},,,\n",
    "total and source": CLEAN
    + f"\nGrand total,,{TOTAL}\nAverage,,{TOTAL / 40},,,\n\nSource: us,,,,,\n",
    "names": as_text(header=[" shop_name", "SIZE ", "Price", "share", "Opened", " KIND"]),
    "curled quotes": CLEAN.replace("'", "\u2019", 2),
    "labels": CLEAN.replace("small\n", " SMALL \n", 3).replace("Big", "big", 2),
    **{f"missing as {word}": as_text(missing=word) for word in ("NA", "n/a", "NULL", "?", "#N/A")},
    **{
        f"dates as {pattern}": as_text(spell={4: lambda v, pattern=pattern: v.strftime(pattern)})
        for pattern in (
            *("%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y", "%Y/%m/%d", "%d-%b-%y", "%A, %B %d, %Y"),
            *("%Y%m%d", "%Y-%m-%dT00:00:00Z", "%m/%d/%Y 12:00 AM"),
        )
    },
}


def assert_same(data, clean):
    assert data.preprocessing.labels == clean.preprocessing.labels
    for ours, expected in zip(
        (*data.train, *data.validation), (*clean.train, *clean.validation), strict=True
    ):
        np.testing.assert_array_equal(ours, expected)


@pytest.mark.parametrize("form", FORMS)
def test_a_form_trains_and_predicts_like_the_clean_table(tmp_path, form):
    clean_path, path = saved(tmp_path, CLEAN, "clean.csv"), saved(tmp_path, FORMS[form])
    clean, data = gl.data.table(clean_path, "kind"), gl.data.table(path, "kind")
    assert [column.type for column in clean.preprocessing.columns] == [
        *("category", "number", "number", "number", "date")
    ]
    assert_same(data, clean)
    expected = clean.preprocessing.inputs(clean_path)
    with warnings.catch_warnings(action="ignore"):
        np.testing.assert_array_equal(clean.preprocessing.inputs(path), expected)
        np.testing.assert_array_equal(data.preprocessing.inputs(clean_path), expected)
    assert clean.preprocessing.truth(clean.preprocessing.read(path)).held_out is not None


def test_frames_are_like_the_file(tmp_path):
    pd, pl = pytest.importorskip("pandas"), pytest.importorskip("polars")
    path = saved(tmp_path, CLEAN)
    frame = pd.read_csv(path, parse_dates=["opened"])
    sources = [
        frame,
        frame.convert_dtypes(),
        frame.astype({"kind": "category"}).set_axis(range(100, 60, -1)),
        frame.assign(opened=frame.opened.dt.tz_localize("UTC")),
        pl.read_csv(path, try_parse_dates=True),
        pl.scan_csv(path),
        dict(zip(HEADER, zip(*clean_rows(), strict=True), strict=True)),
        [dict(zip(HEADER, row, strict=True)) for row in clean_rows()],
    ]
    for source in sources:
        assert_same(gl.data.table(source, "kind"), gl.data.table(path, "kind"))


def test_a_workbook_is_like_the_file_and_its_sheet_is_found(tmp_path):
    openpyxl = pytest.importorskip("openpyxl")
    book, path = openpyxl.Workbook(), tmp_path / "shops.xlsx"
    book.active.append(["About this file"])
    for title, count in (("All shops", 40), ("Some", 30)):
        sheet = book.create_sheet(title)
        for row in [["Shops"], [], HEADER, *clean_rows(count), ["Total", None, "=SUM(C4:C43)"]]:
            sheet.append([None, *row])
    book.save(path)
    data = gl.data.table(path, "kind")
    assert_same(data, gl.data.table(saved(tmp_path, CLEAN), "kind"))
    assert "sheet 'All shops'" in data.description
    assert data.preprocessing.read(path).rows.tolist() == list(range(4, 44))
    for sheet in ("some", 3, "3"):
        assert len(read_table(path, ReadOptions(sheet=sheet), ["kind"])) == 30
    with pytest.raises(gl.GradloomError, match=r"no sheet 'Other'.*'All shops', 'Some'"):
        gl.data.table(path, "kind", sheet="Other")
    with pytest.raises(gl.GradloomError, match="damaged"):
        gl.data.table(saved(tmp_path, path.read_bytes()[:2000], "cut.xlsx"), "kind")


def test_an_opendocument_sheet_is_like_the_file(tmp_path):
    def cell(value):
        if value is None:
            return "<table:table-cell/>"
        kind = {str: "string", datetime.date: "date"}.get(type(value), "float")
        stored = {"string": "", "date": "office:date-value", "float": "office:value"}[kind]
        attributes = f'office:value-type="{kind}" ' + (stored and f'{stored}="{value}"')
        return f"<table:table-cell {attributes}><text:p>{value}</text:p></table:table-cell>"

    rows = ("".join(map(cell, row)) for row in [HEADER, *clean_rows()])
    sheet = "".join(f"<table:table-row>{row}</table:table-row>" for row in rows)
    with zipfile.ZipFile(tmp_path / "shops.ods", "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        archive.writestr("content.xml", f'<table:table table:name="Shops">{sheet}</table:table>')
    clean = gl.data.table(saved(tmp_path, CLEAN), "kind")
    assert_same(gl.data.table(tmp_path / "shops.ods", "kind"), clean)


def test_short_numbers_are_those_of_float():
    for words in ["7", "-3", "42"], ["1e3", "-.5", "2.5", "1234", "0"]:
        cells = CsvGrid("", "\n".join(words).encode(), ",")
        found = cells.column(0, np.arange(len(words))).plain_numbers(".")
        assert found.tolist() == list(map(float, words))


def test_another_encoding_is_asked_for(tmp_path):
    path = saved(tmp_path, CLEAN.replace("Zoë's café", "Булочная на углу").encode("cp1251"))
    with pytest.raises(gl.GradloomError, match="--encoding"):
        gl.data.table(path, "kind")
    assert "Булочная" in gl.data.table(path, "kind", encoding="cp1251").description


# Splitting and parsing, against Python's own.


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_cells_are_those_that_the_csv_module_wrote(monkeypatch, quoting):
    monkeypatch.setattr(csv_repair, "_BLOCK_BYTES", (61, 61))
    random = np.random.default_rng(1)
    for alphabet in (list('ab,"\n é'), list("ab "), list("a")):
        lengths = random.choice([0, 1, 2, 3, 9, 17, 70], (300, 3), p=[0.166] * 6 + [0.004])
        rows = [["".join(random.choice(alphabet, n)) for n in row] for row in lengths]
        text = as_text(rows[1:], rows[0], quoting=quoting)
        grid = CsvGrid("", text.encode(), ",")
        assert grid.widths.tolist() == [3] * 300
        for column in range(3):
            assert grid.column(column, np.arange(300)).texts() == [r[column].strip() for r in rows]


@pytest.mark.parametrize("delimiter", [",", " ", "\t", "^", "\\"])
def test_uneven_rows_and_empty_lines_keep_their_places(monkeypatch, delimiter):
    monkeypatch.setattr(csv_repair, "_BLOCK_BYTES", (40, 40))
    random = np.random.default_rng(3)
    words = ["", "1.5", "a b", "x\n\ny", 'say "hi"', "a,b^c"]
    rows = [random.choice(words, random.integers(5)).tolist() for _ in range(200)]
    for stray in [], [['5"nails']]:
        text = as_text(rows[1:], rows[0], delimiter=delimiter) + '5"nails' * len(stray)
        grid = CsvGrid("", text.encode(), delimiter)
        assert [grid.row(at) for at in range(len(grid.widths))] == [r or [""] for r in rows + stray]


def test_commas_and_points_stay_as_written_whichever_is_commoner():
    for words in ["1,5", "2,5", "3.5", "a, b.", ""], ["1.5", "2.5", "3,5", "a, b.", ""]:
        grid = CsvGrid("", "".join(f"{word};x\n" for word in words).encode(), ";")
        cells = grid.column(0, np.arange(5))
        assert cells.texts() == [grid.row(row)[0] for row in range(5)] == words
        assert [cells.equal_to(word).tolist() for word in words] == [[0], [1], [2], [3], [4]]
        np.testing.assert_array_equal(cells.plain_numbers(words[0][1])[:3], [1.5, 2.5, np.nan])
        np.testing.assert_array_equal(cells.plain_numbers(words[2][1])[:3], [np.nan, np.nan, 3.5])


def test_a_quote_that_encloses_no_cell_is_text_and_swallows_no_rows():
    text = b'"Great" film\tgood\n"Never closed\tbad\n5" nails\tgood\n"a\tb"\tbad\n'
    grid = CsvGrid("", text, "\t")
    assert [grid.row(row)[0] for row in range(4)] == [
        '"Great" film',
        '"Never closed',
        '5" nails',
        "a\tb",
    ]


def column_of(words, delimiter=";", **options):
    grid = CsvGrid("t.csv", "\n".join(words).encode(), "\x1f")
    rows = np.arange(len(words))
    return gl.data.tables.Table(
        "t.csv", ["x"], rows + 2, lambda _: grid.column(0, rows), ReadOptions(**options), delimiter
    )


@pytest.mark.parametrize("mark", [".", ","])
def test_numbers_are_those_of_float(mark):
    random = np.random.default_rng(2)
    values = (random.normal(size=600) * 10.0 ** random.integers(-8, 12, 600)).tolist()
    for pattern in ("{:.0f}", "{:.2f}", "{:.9g}", "{:.18e}", "{!r}"):
        words = [pattern.format(value) for value in values] + [".5", "5.", "-0", "1" + "0" * 40]
        found = read_numbers(column_of([word.replace(".", mark) for word in words]), 0, ())
        assert found.values.tolist() == [float(word) for word in words]


@pytest.mark.parametrize(
    "word", ["1.2.3", "1-2", "--1", "e5", "1_000", "12,34,5", "1 2", "+-1", "-(3)", "0x1F", "1/2"]
)
def test_what_is_no_number_is_not_read_as_one(word):
    found = read_numbers(column_of(["1.5", word]), 0, ())
    assert math.isnan(found.values[1]) and found.strays.tolist() == [1]


@pytest.mark.parametrize(
    ("word", "moment"),
    [
        ("3. März 2021", "2021-03-03"),
        ("1er août 2020", "2020-08-01"),
        ("Sept 22nd, 1999", "1999-09-22"),
        ("2024年1月31日", "2024-01-31"),
        ("2024-02", "2024-02-01"),
        ("2024-01-31 23:30:00-01:00", "2024-02-01T00:30"),
        ("2024/1/31 1:05:30 pm", "2024-01-31T13:05:30"),
        ("14:30", "1970-01-01T14:30"),
        *[(word, None) for word in ("30 February 2021", "1.2.10", "May", "2024-13-01", "12")],
    ],
)
def test_dates(word, moment):
    expected = [] if moment is None else [np.datetime64(moment, "s").astype(int) / 86400]
    assert list(parse_date(word).values()) == pytest.approx(expected, abs=1e-9, rel=0)


# What is ambiguous.


def test_an_ambiguous_number_names_its_column_row_and_flag():
    words = ["950", "1.234", "12.500"]
    with pytest.raises(
        gl.GradloomError,
        match=r"'1.234' in column 'x', row 3 .* be 1.234 or 1234.*--decimal point.*decimal=",
    ):
        read_numbers(column_of(words), 0, ())
    assert read_numbers(column_of(words, decimal="comma"), 0, ()).values.tolist() == [
        950,
        1234,
        12500,
    ]
    assert read_numbers(column_of(words, ","), 0, ()).values.tolist() == [950, 1.234, 12.5]
    with pytest.raises(gl.GradloomError, match="--decimal"):
        read_numbers(column_of(["1,234"], ","), 0, ())
    with pytest.raises(gl.GradloomError, match=r"row 3.*decimal comma.*row 2.*decimal point"):
        read_numbers(column_of(["1.5", "2,5"]), 0, ())


def test_one_cell_among_thousands_settles_the_mark():
    words = ["1.234"] * 3000 + ["0,5"]
    assert read_numbers(column_of(words, ","), 0, ()).values[[0, -1]].tolist() == [1234, 0.5]


def test_mixed_units_are_refused():
    for words in (["5 kg", "7 lb"], ["$5", "€7"], ["500", "7k"]):
        with pytest.raises(gl.GradloomError, match="Convert the column to one unit"):
            read_numbers(column_of(words), 0, ())


def test_an_ambiguous_date_names_its_column_row_and_flag():
    words = ["01/01/1970", "02/01/1970"]
    with pytest.raises(
        gl.GradloomError, match=r"'02/01/1970' in column 'x', row 3.*--date-order dmy.*date_order="
    ):
        read_dates(column_of(words), 0, ())
    assert read_dates(column_of(words, date_order="dmy"), 0, ()).values.tolist() == [0, 1]
    assert read_dates(column_of(words, date_order="mdy"), 0, ()).values.tolist() == [0, 31]
    with pytest.raises(gl.GradloomError, match=r"row 2.*month first.*row 3.*day first"):
        read_dates(column_of(["13/01/2020", "01/13/2020"]), 0, ())


def test_training_settles_what_one_new_row_cannot(tmp_path):
    spell = {3: "{}%".format, 4: lambda v: v.strftime("%d/%m/%Y")}
    known = gl.data.table(saved(tmp_path, as_text(spell=spell)), "kind").preprocessing
    header = ";".join(HEADER[:5])
    expected = known.inputs(saved(tmp_path, f"{header}\nZoë's café;12.125;640000;25%;2022-02-01"))
    for row in ("12,125;640.000;0,25;01/02/2022", "12.125;640,000;25;44593"):
        table = known.read(saved(tmp_path, f"{header}\nZOË'S CAFÉ;{row}"))
        np.testing.assert_array_equal(known.inputs(table), expected)


# What is broken.


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        (" \n\n", "is empty"),
        (",,\n,,\n", "is empty"),
        ("size,kind\n", "header but no rows"),
        (
            with_line(CLEAN, 6, "a,1,2,3,2021-01-01,small,extra"),
            "Row 7 .* 7 cells, but the header has 6",
        ),
        (with_line(CLEAN, 6, "a,1,2,small"), "Row 7 .* 4 cells, but the header has 6"),
        (with_line(CLEAN, 6, "a,1,5,2,3,2021-01-01,"), "Row 7 .* 7 cells"),
        ("size,weight, kg,kind\n1,5,a\n2,5,b\n", "Row 2 .* 3 cells .*the header has 4"),
        ("size,kind\n" + "1,a\n" * 9000 + "," * 9000, "Row 9002 .* 9,001 cells"),
        ("size,kind\n1,5,a\n2,5,b\n", "Row 2 .* 3 cells .*the header has 2"),
        ("kind,size,kind\na,1,a\n", "more than one column named 'kind'"),
        (bytes(range(256)) * 9, "binary"),
    ],
    ids=range(12),
)
def test_a_broken_file_is_refused_with_its_cause(tmp_path, content, message):
    with pytest.raises(gl.GradloomError, match=message):
        gl.data.table(saved(tmp_path, content), "kind")


@pytest.mark.parametrize("short_rows", [[5], [0, 39], range(1, 35)])
def test_the_cells_that_a_short_row_lacks_are_gaps_and_counted(tmp_path, short_rows):
    short, padded = clean_rows(), clean_rows()
    for row in short_rows:
        short[row], padded[row][4:] = short[row][:4], [None, None]
    data = gl.data.table(saved(tmp_path, as_text(short)), "price")
    assert_same(data, gl.data.table(saved(tmp_path, as_text(padded)), "price"))
    count, first = len(short_rows), short_rows[0] + 2
    assert re.search(f"{count} rows? had fewer than 6 cells, from row {first}", data.description)


@pytest.mark.parametrize(
    "last", ["Total,7,8", "average,,3", "Total Recall 2 (1990),,4", "Shell,,", ",3,"]
)
def test_a_last_row_that_sums_nothing_up_is_data(tmp_path, last):
    path = saved(tmp_path, f"name,a,b\nEsso,1,2\nBP,3,9\nAral,2,5\nAgip,4,4\n{last}\n")
    assert len(read_table(path, ReadOptions(), ["a"])) == 5


def test_a_last_row_near_the_sum_by_chance_is_data(tmp_path):
    path = saved(tmp_path, "a,b\n1000,\n2000,5\n3000,6\n4000,7\n10004,\n")
    assert len(read_table(path, ReadOptions(), ["a"])) == 5


def test_rows_keep_their_numbers_and_cells_their_text(tmp_path):
    table = read_table(
        saved(tmp_path, 'Title\n\nid,n\n007,1.5\n\n"a\nb",\n9,2\n'), ReadOptions(), ["n"]
    )
    assert table.rows.tolist() == [4, 6, 7]
    assert table.texts("ID") == ["007", "a\nb", "9"] and table.numbers("id") is None
    np.testing.assert_array_equal(table.numbers("n"), [1.5, np.nan, 2])


def test_the_last_bytes_of_a_file_are_read(tmp_path):
    for last in ("7", "1.25", "12345678", "123456789.5"):
        assert plain_numbers(saved(tmp_path, f"x\n{last}"), ReadOptions())[0] == np.float32(last)


def test_plain_numbers_come_with_or_without_a_header(tmp_path):
    for text in ("1;2,5\n3;4\n", "a,b\n1,2.5\n3,4\n"):
        assert plain_numbers(saved(tmp_path, text), ReadOptions())[0].tolist() == [[1, 2.5], [3, 4]]
    assert plain_numbers(tmp_path / "table.csv", ReadOptions(), ["a"])[0].tolist() == [[2.5], [4]]
    with pytest.raises(gl.GradloomError, match="'x' in column 'b', row 3"):
        plain_numbers(saved(tmp_path, "a,b\n1,2\n3,x\n"), ReadOptions())


@pytest.mark.parametrize(
    "option",
    [
        {"decimal": ";"},
        {"date_order": "ddmm"},
        {"delimiter": "::"},
        {"header_row": -1},
        {"encoding": "rot13"},
    ],
)
def test_a_bad_option_is_named(option):
    with pytest.raises(gl.GradloomError, match=f"{next(iter(option))}="):
        ReadOptions(**option)
