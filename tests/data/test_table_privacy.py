"""What identifies people stays out of a model, and saving says which text a file holds."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from command_line import succeed, working_in

import gradloom as gl

PEOPLE = 150
RANDOM = np.random.default_rng(0)
WHO = RANDOM.permutation(np.repeat(np.arange(PEOPLE), 4))
NUMBERS = [str(n) for n in RANDOM.integers(2 * 10**9, 10**10, PEOPLE)]
FIRST = ["Maria", "John", "Aisha", "Piotr", "José", "Thandiwe", "Oyelaran", "Emma", "Wei", "Lucy"]
LAST = [f"{a}{b}" for a in ("Quen", "Zab", "Vorn") for b in ("by", "owski", "ez", "holm", "ucci")]
NAMES = [f"{first} {last}" for first in FIRST for last in LAST]


@pytest.fixture(autouse=True)
def workplace(tmp_path):
    with working_in(tmp_path):
        yield


def table(**columns):
    x = np.random.default_rng(1).normal(size=len(WHO))
    own = {name: np.array(values)[WHO] for name, values in columns.items()}
    return pd.DataFrame({"x": x, **own, "y": x + WHO % 2})


def inputs(frame, **options):
    return [column.name for column in gl.data.table(frame, "y", **options).preprocessing.columns]


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("a", [f"p.{n}@example.org" for n in NUMBERS]),
        ("a", [f"{n[:3]}-{n[3:5]}-{n[5:9]}" for n in NUMBERS]),
        ("a", [f"+44 {n[:4]} {n[4:]}" for n in NUMBERS]),
        ("a", [f"({n[:3]}) {n[3:6]}-{n[6:]}" for n in NUMBERS]),
        ("a", [f"0{n}" for n in NUMBERS]),
        ("a", [int(n) for n in NUMBERS]),
        ("a", [f"{n[:3]}.{n[3:6]}.{n[6:9]}-{n[:2]}" for n in NUMBERS]),
        ("a", [f"QQ{n[:6]}C" for n in NUMBERS]),
        ("a", [f"{n[:8]}Z" for n in NUMBERS]),
        ("a", [f"DE89{n}{n[:8]}" for n in NUMBERS]),
        ("a", [f"4000 {n[:4]} {n[4:8]} {n[6:]}" for n in NUMBERS]),
        ("a", [f"{n[:2]} {last} Road, Ayr" for n, last in zip(NUMBERS, LAST * 10, strict=True)]),
        ("a", NAMES),
        ("a", [", ".join(name.upper().split()[::-1]) for name in NAMES]),
        ("surname", LAST * 10),
        ("Mobile No.", [int(n[:8]) for n in NUMBERS]),
        ("national_id", [int(n[:7]) for n in NUMBERS]),
        ("id_number", [int(n[:8]) for n in NUMBERS]),
        ("username", [f"cat{n[:3]}" for n in NUMBERS]),
    ],
)
def test_a_column_that_identifies_people_is_no_feature_unless_asked_for(name, values):
    frame = table(**{name: values})
    assert inputs(frame) == inputs(frame, split="random") == ["x"]
    assert inputs(frame, types={name: "category"}) == ["x", name]


def test_columns_that_only_look_alike_stay():
    steps = np.arange(PEOPLE)
    columns = {
        "revenue": [int(n) for n in NUMBERS],
        "created": 1_600_000_000 + 977 * steps,
        "reading": [f"{n[:5]}.{n[5:]}" for n in NUMBERS],
        "joined": [f"{n % 28 + 1:02}.{n % 12 + 1:02}.2021" for n in steps],
        "band": [f"{n % 15}0000-{n % 15}9999" for n in steps],
        "city": ["New York", "San Jose", "Victoria", "Los Angeles", "St Paul"] * 30,
        "customer type": ["new", "returning"] * 75,
        "account": [int(n[:7]) * 1.01 for n in NUMBERS],
        "product name": ["Red Mug", "Blue Mug", "Tea Pot"] * 50,
    }
    assert inputs(table(**columns), split="random") == ["x", *columns]


@pytest.mark.parametrize(("types", "beside"), [(None, {"name": NAMES}), ({"note": "text"}, {})])
def test_free_text_keeps_its_words_and_loses_its_people(types, beside):
    notes = [
        f"{['refund', 'praise'][at % 2]} said Dr {LAST[at % 15]}, so ask {NAMES[at]} on "
        f"{n[:3]}-{n[3:6]}-{n[6:]} or at kx{n[:2]}@mailhost.org about ID AB{n[:7]}"
        for at, n in enumerate(NUMBERS)
    ]
    frame = table(note=notes, **beside)
    known = gl.data.table(frame.assign(y=WHO % 2), "y", types=types).preprocessing
    terms = " ".join(known.columns[-1].terms)
    assert "refund" in terms and not any(map(str.isdigit, terms))
    for word in ("mailhost", *FIRST, *LAST):
        assert word.lower()[:4] not in terms


def test_a_category_loses_the_few_values_that_name_someone():
    values = ["web", "shop", "web", "post", "ask Maria Quenby", "bo@example.org"] * 25
    known = gl.data.table(table(channel=values), "y").preprocessing
    assert known.columns[1].values == ("post", "shop", "web")


def test_no_saved_or_exported_file_holds_people_and_each_says_what_it_holds():
    ids = [f"{n[:3]}-{n[3:5]}-{n[5:9]}" for n in NUMBERS]
    frame = table(email=[f"u{n}@example.org" for n in NUMBERS], ssn=ids, plan=["gold", "free"] * 75)
    frame.assign(y=np.where(frame.y > 0, "stays", "leaves")).to_csv("t.csv", index=False)
    line = "Of your own text it holds 3 column names; the categories of 'plan' (2); 2 class names."
    for command in (
        "train t.csv --target y --steps 1 --out m",
        "convert m m.onnx",
        "convert m page --to web",
    ):
        assert line in succeed(command).err.splitlines()
    for path in [Path("m"), Path("m.onnx"), *Path("page").iterdir()]:
        content = path.read_bytes()
        assert b"example.org" not in content and not any(x.encode() in content for x in ids)
    filters = gl.load("m").preprocessing.to_config()["split"]["trained"]
    assert len(json.dumps(filters)) < 2 * len(frame)  # far too little to hold the rows
    assert filters[0]["bits"].encode() not in Path("m.onnx").read_bytes()


def test_saving_a_language_model_names_its_vocabulary():
    Path("t.txt").write_text("to be or not to be " * 60)
    told = succeed("train t.txt --steps 1 --layers 1 --width 8 --context 4 --out m").err
    assert "a vocabulary of 7 characters. Its weights can repeat passages" in told
