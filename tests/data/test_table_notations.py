"""Limits, multipliers, periods, codes and sentinels in cells, and tables without a header."""

import json

import numpy as np
import pandas as pd
import pytest

import gradloom as gl
from gradloom.data.preprocessing import preprocessing_from_config
from gradloom.data.tables import ReadOptions
from gradloom.data.tables.reading import read_table

ROWS = 60


def table_of(tmp_path, cells, **options):
    path = tmp_path / "table.csv"
    noise = np.random.default_rng(0).normal(size=(2, len(cells))).round(3)
    pd.DataFrame({"a": cells, "x": noise[0], "y": noise[1]}).to_csv(path, index=False)
    return gl.data.table(path, "y", split="random", **options), path


def kinds(data):
    return {column.name: column.type for column in data.preprocessing.columns}


def values_after_saving(data, path):
    stored = preprocessing_from_config(json.loads(json.dumps(data.preprocessing.to_config())))
    return stored.columns[0].read(read_table(path, ReadOptions()), 0, stored.spelling)


EXACT = [f"{n + 1.25}" for n in range(40)]


@pytest.mark.parametrize(
    ("others", "written"),
    [
        (EXACT, {"<1.0": 0.5, ">200": 200, "≤ 0.2": 0.1, ">=50": 50, "<-3": -3}),
        ([f"{x} mg" for x in EXACT], {"<1 mg": 0.5, "> 90 mg": 90}),
        ([f"{x}K" for x in EXACT], {"6.2M": 6.2e6, "489": 489, "1.5 bn": 1.5e9}),
        ([f"{x}k" for x in EXACT], {"950": 950, "800": 800}),
        ([f"${x}M" for x in EXACT], {"$300K": 3e5, "$950": 950}),
    ],
)
def test_limits_and_multipliers_are_numbers(tmp_path, others, written):
    data, path = table_of(tmp_path, [*written] * 8 + others)
    assert kinds(data)["a"] == "number"
    np.testing.assert_allclose(values_after_saving(data, path)[: len(written)], [*written.values()])
    assert "in the column 'a'" in data.description


@pytest.mark.parametrize(
    "cells",
    [
        ["<=50K", ">50K"] * 30,
        ["<18", "18-25", "26-40", ">40"] * 15,
        ["50K", "1M", "200K"] * 20,
        [f"{1990 + n // 8}{'PASS' if n % 2 else 'FAIL'}" for n in range(160)],
        [f"{n // 8}{'north' if n % 2 else 'south'}" for n in range(160)],
    ],
)
def test_classes_that_begin_like_numbers(tmp_path, cells):
    assert kinds(table_of(tmp_path, cells)[0])["a"] == "category"


@pytest.mark.parametrize(
    "units", [("K", ""), (" m", " km"), (" days", " weeks")], ids=["kelvin", "length", "time"]
)
def test_letters_that_may_be_units_are_not_multiplied(tmp_path, units):
    with pytest.raises(gl.GradloomError, match="Convert the column to one unit"):
        table_of(tmp_path, [f"{270.5 + n}{units[n % 2]}" for n in range(ROWS)])


@pytest.mark.parametrize(
    ("frequency", "spell"),
    [
        ("QS", lambda day: f"{day.year} Q{day.quarter}"),
        ("QS", lambda day: f"Q{day.quarter}-{day.year}"),
        ("W-MON", lambda day: f"{day:%G-W%V}"),
        ("MS", lambda day: f"{day:%b-%y}"),
    ],
)
def test_periods_are_their_first_days(tmp_path, frequency, spell):
    days = pd.date_range("1998-01-01", periods=ROWS, freq=frequency)
    data, path = table_of(tmp_path, [spell(day) for day in days])
    assert kinds(data)["a"] == "date"
    expected = (days - pd.Timestamp("1970-01-01")).days
    np.testing.assert_array_equal(values_after_saving(data, path), expected)


@pytest.mark.parametrize(("extreme", "is_noted"), [("-999", True), ("9999", True), ("99", False)])
def test_a_sentinel_gets_a_note(tmp_path, extreme, is_noted):
    cells = [extreme] * 5 + [f"{2 * n + 0.5}" for n in range(45)]
    notes = table_of(tmp_path, cells)[0].description
    assert (f"--missing {extreme}" in notes) == is_noted
    assert "--missing" not in table_of(tmp_path, cells, missing=[extreme])[0].description


@pytest.mark.parametrize(
    ("first", "names"),
    [
        ("37,Private,north,yes", ["column 1", "column 2", "column 3", "column 4"]),
        ("2019,sector,region,paid", ["2019", "sector", "region", "paid"]),
    ],
)
def test_a_first_row_like_the_others_is_data(tmp_path, first, names):
    rows = [
        f"{n},{'State' if n % 2 else 'Private'},north,{'yes' if n % 3 else 'no'}" for n in range(9)
    ]
    (path := tmp_path / "table.csv").write_text("\n".join([first, *rows]))
    assert read_table(path, ReadOptions()).names == names
