"""Parquet, JSON and compressed tables give what the same table gives as CSV."""

import bz2
import gzip
import io
import json
import lzma
import zipfile

import numpy as np
import pytest
import xlsxwriter
from arro3 import core as arrow
from arro3.io import write_parquet
from command_line import predictions, run, succeed, working_in
from test_table_reading import CLEAN, HEADER, as_text, assert_same, clean_rows, saved

import gradloom as gl
from gradloom.data.tables import ReadOptions, compression
from gradloom.data.tables.reading import read_table

ROWS = [[*row[:4], str(row[4]), row[5]] for row in clean_rows()]
RECORDS = [dict(zip(HEADER, row, strict=True)) for row in ROWS]
COLUMNS = {name: [record[name] for record in RECORDS] for name in HEADER}
LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)


def zipped(members):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in members.items():
            archive.writestr(name, text)
    return file.getvalue()


def parquet(columns, **options):
    kinds = {str: arrow.DataType.string(), int: arrow.DataType.int64()}
    arrays = {
        name: arrow.Array(values, kinds.get(type(values[0]), arrow.DataType.float64()))
        for name, values in columns.items()
    }
    file = io.BytesIO()
    write_parquet(arrow.Table.from_pydict(arrays), file, **options)
    return file.getvalue()


FILES = {
    "records.json": json.dumps(RECORDS, indent=2),
    "sparse.json": json.dumps([{k: v for k, v in r.items() if v is not None} for r in RECORDS]),
    "columns.json": json.dumps(COLUMNS),
    "labelled columns.json": json.dumps({k: dict(enumerate(v)) for k, v in COLUMNS.items()}),
    "labelled rows.json": json.dumps(dict(enumerate(RECORDS))),
    "split.json": json.dumps({"columns": HEADER, "index": list(range(40)), "data": ROWS}),
    "wrapped.json": json.dumps({"count": 40, "links": [{"next": None}], "results": RECORDS}),
    "lists.json": json.dumps([HEADER, *ROWS]),
    "windows.json": json.dumps(RECORDS, indent=1).replace("\n", "\r\n").encode("utf-16"),
    "lines.jsonl": LINES,
    "lines.json": LINES.replace("\n", "\n\n"),
    "lines.txt": LINES,
    "lines.ndjson.gz": gzip.compress(LINES.encode()),
    "table.csv.gz": gzip.compress(CLEAN.encode()),
    "misnamed.csv": gzip.compress(CLEAN.encode("cp1252")),
    "table.tsv.bz2": bz2.compress(as_text(delimiter="\t").encode()),
    "table.csv.xz": lzma.compress(CLEAN.encode()),
    "table.zip": zipped({"shops/table.csv": CLEAN, "__MACOSX/shops/._table.csv": "\0"}),
    "table.parquet": parquet(COLUMNS, compression="snappy", max_row_group_size=7),
}


@pytest.mark.parametrize("name", FILES)
def test_a_format_trains_and_predicts_like_csv(tmp_path, name):
    clean_path, path = saved(tmp_path, CLEAN, "clean.csv"), saved(tmp_path, FILES[name], name)
    clean = gl.data.table(clean_path, "kind")
    assert_same(gl.data.table(path, "kind"), clean)
    inputs = clean.preprocessing.inputs
    np.testing.assert_array_equal(inputs(path), inputs(clean_path))


def test_the_command_line_takes_each_format_for_a_table(tmp_path):
    names = ["records.json", "lines.jsonl", "lines.ndjson.gz", "table.csv.gz", "table.parquet"]
    with working_in(tmp_path):
        saved(tmp_path, CLEAN)
        for name in names:
            saved(tmp_path, FILES[name], name)
            assert "Say which column" in run(f"train {name}").err
        succeed("train lines.jsonl --target kind --epochs 1 --out model")
        expected = [row | {"row": ""} for row in predictions("model table.csv")]
        for name in names:
            assert [row | {"row": ""} for row in predictions(f"model {name}")] == expected


def test_a_full_stop_after_a_word_makes_no_new_value():
    columns = {"firm": ["Acme Ltd.", "Acme Ltd.", "Acme Ltd", "Best"] * 9}
    columns["paid"] = ["yes", "no", "no", "yes"] * 8 + ["Yes.", "no", "no.", "yes"]
    known = gl.data.table(columns, "paid").preprocessing
    assert known.labels == ("no", "yes")
    new = {"firm": ["acme ltd", "Acme Ltd.", "Best."]}
    assert known.inputs(new).tolist() == [[1, 0], [1, 0], [0, 1]]
    assert len(gl.data.table(columns, "paid", keep_case=True).preprocessing.labels) == 4


@pytest.mark.filterwarnings("error")
def test_a_workbook_is_read_without_a_warning(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "shops.xlsx") as workbook:
        sheet = workbook.add_worksheet()
        sheet.merge_range(0, 0, 0, 3, "Our shops")
        for at, row in enumerate([HEADER, *ROWS], 1):
            sheet.write_row(at, 0, row)
    found = gl.data.table(tmp_path / "shops.xlsx", "kind")
    assert_same(found, gl.data.table(saved(tmp_path, CLEAN), "kind"))


def test_parquet_that_polars_wrote_is_like_its_frame(tmp_path):
    pl = pytest.importorskip("polars")
    frame = pl.read_csv(saved(tmp_path, CLEAN), try_parse_dates=True).with_columns(
        pl.col("kind").cast(pl.Categorical),
        pl.col("share").cast(pl.Float32),
        is_dear=pl.col("price") > 10**6,
        gappy=pl.when(pl.col("size") > 0).then(pl.col("price")),
        exact=pl.col("size").cast(pl.Decimal(8, 2)),
        moment=pl.col("opened").cast(pl.Datetime("ns")) + pl.duration(milliseconds="price"),
        zoned=pl.col("opened").cast(pl.Datetime("us", "UTC")).dt.convert_time_zone("Asia/Tokyo"),
        waited=pl.duration(seconds="price"),
    )
    frame.write_parquet(tmp_path / "shops.parquet")
    assert_same(gl.data.table(tmp_path / "shops.parquet", "kind"), gl.data.table(frame, "kind"))


def test_inner_objects_become_columns_and_lists_are_named(tmp_path):
    pl = pytest.importorskip("polars")
    rows = [{"at": {"town": "Ayr", "floor": 2}, "tags": ["a"]}, {"at": None, "tags": []}]
    pl.DataFrame(rows).write_parquet(tmp_path / "a.parquet")
    for path in tmp_path / "a.parquet", saved(tmp_path, json.dumps(rows), "a.json"):
        table = read_table(path, ReadOptions())
        assert (table.texts("at.town"), table.texts("at.floor")) == (["Ayr", ""], ["2", ""])
        assert table.notes == ["The column 'tags' holds lists, which are read as text."]


def test_rows_keep_their_numbers_and_long_integers_their_digits(tmp_path):
    ids = [2**60 + 1, None]
    lines = saved(tmp_path, "".join(f"\n{json.dumps({'id': id})}\n" for id in ids), "a.jsonl")
    stored = saved(tmp_path, parquet({"id": ids, "__index_level_0__": [7, 9]}), "a.parquet")
    for path, rows in (lines, [2, 4]), (stored, [1, 2]):
        table = read_table(path, ReadOptions())
        assert (table.names, table.rows.tolist()) == (["id"], rows)
        assert table.texts("id") == [str(ids[0]), ""]


BROKEN = {
    "cut.csv.gz": (FILES["table.csv.gz"][:-30], "Cannot unpack"),
    "cut.csv.xz": (FILES["table.csv.xz"][:-30], "Cannot unpack"),
    "two.zip": (zipped({"a.csv": CLEAN, "b.csv": CLEAN}), "holds 2 files"),
    "cut.parquet": (FILES["table.parquet"][:-30], "damaged"),
    "cut.jsonl": (LINES[:-9], "not valid JSON at line 40"),
    "mixed.jsonl": (LINES + "7\n", "Row 41 .* is '7'"),
    "empty.json": ("[]", "is empty"),
    "deep.json": ("[" * 100_000, "nested too deeply"),
    "uneven.json": ('{"kind": [1, 2], "size": [1]}', "from 1 to 2 values"),
    "two.json": (json.dumps({"train": RECORDS, "test": RECORDS}), "tables: 'train', 'test'"),
    "strangers.json": (json.dumps([{n: 1} for n in range(4000)]), "4,000 different names"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_is_refused_with_its_cause(tmp_path, name):
    content, message = BROKEN[name]
    with pytest.raises(gl.GradloomError, match=message):
        gl.data.table(saved(tmp_path, content, name), "kind")


def test_a_file_may_not_unpack_past_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(compression, "_ALWAYS_ALLOWED", 10**6)
    for name, content in {
        "a.csv.gz": gzip.compress(b"kind\n" + b"a\n" * 10**6),
        "a.parquet": parquet({"kind": ["a" * 1000] * 2000}),
    }.items():
        with pytest.raises(gl.GradloomError, match="unpacks to more than 1 MB"):
            gl.data.table(saved(tmp_path, content, name), "kind")
