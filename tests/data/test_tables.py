"""What `gl.data.table` infers and stores, the default recipe, and writing predictions."""

import copy
import csv
import datetime
import io
import json
from pathlib import Path

import numpy as np
import pytest

import gradloom as gl
from gradloom.data.preprocessing import preprocessing_from_config
from gradloom.data.tables import ReadOptions, features, inference
from gradloom.data.tables.reading import read_table
from gradloom.formats.table_file import require_writable_table, write_table
from gradloom.recipes.overrides import Overrides

SHARED = Path(__file__).parents[3] / "shared" / "data"
COUNT = 200


@pytest.fixture
def random():
    return np.random.default_rng(0)


def sentences(random, topics):
    filler = ["the", "a", "of", "it", "was", "and", "very", "this", "that", "with", "for", "on"]
    own = [["goal", "match", "player", "team"], ["soup", "baked", "tasty", "kitchen"]]
    return [
        " ".join(random.permutation([*random.choice(filler, 5), random.choice(own[t])]))
        for t in topics
    ]


def types_of(data):
    return {column.name: column.type for column in data.preprocessing.columns}


def trained(data, **length):
    gl.seed(0)
    job = gl.table_recipe(data, "mlp").job(Overrides(**length))
    return job.model, job.run("f32", progress=False).history, job


def test_the_recipe_is_public_and_its_model_answers_in_labels():
    sizes = np.linspace(0, 1, 100)
    data = gl.data.table({"size": sizes, "kind": np.where(sizes < 0.5, "small", "big")}, "kind")
    recipe = gl.table_recipe(data)
    assert len(recipe.fit(epochs=30, progress=False)["loss"]) == 30
    assert gl.predict(recipe.model, {"size": [0.1, 0.9]}).tolist() == ["small", "big"]
    history = recipe.fit(steps=2, metrics=["accuracy", "f1"], progress=False)
    assert len(history.steps["loss"]) == 2 and "val_f1" in history


# Inference.


def test_column_types(random, monkeypatch):
    monkeypatch.setenv("GRADLOOM_THREADS", "2")
    monkeypatch.setattr(inference, "_LONG", 0)
    topics = random.integers(2, size=COUNT)
    start = datetime.date(2020, 1, 1)
    columns = {
        "": np.arange(COUNT),
        "line": np.arange(COUNT) + 500,
        "customerID": random.permutation(10**6)[:COUNT],
        "ticket": [f"T-{n:05}" for n in random.permutation(COUNT)],
        "year": np.arange(COUNT) + 1800,
        "number of rooms": random.integers(1, 6, COUNT),
        "shop_id": random.integers(20, size=COUNT),
        "area": [f"0{n}" for n in random.integers(1000, 1009, COUNT)],
        "children": random.choice(["0", "1", "2", "3+"], COUNT),
        "doors": random.choice(["2", "4", "5more"], COUNT),
        "class": random.choice(["1st", "2nd", "3rd"], COUNT),
        "weight": ["heavy", *map(str, random.uniform(1, 9, COUNT - 1).round(2))],
        "day": [start + datetime.timedelta(int(n)) for n in random.integers(900, size=COUNT)],
        "is new": random.random(COUNT) < 0.5,
        "review": sentences(random, topics),
        "always": ["same"] * COUNT,
        "zero": np.zeros(COUNT),
        "nothing": [None] * COUNT,
        "y": topics,
    }
    data = gl.data.table(columns, "y", split="random")
    assert types_of(data) == {
        **dict.fromkeys(["year", "number of rooms", "weight"], "number"),
        **dict.fromkeys(["shop_id", "area", "children", "doors", "class", "is new"], "category"),
        "day": "date",
        "review": "text",
    }
    lines = [" ".join(line.split()) for line in data.description.splitlines()]
    for line in ("ticket identifier not used", "always unused constant", "nothing unused empty"):
        assert line in lines
    assert "'heavy' in column 'weight', row 0 of the data frame is not a number" in data.description

    chosen = gl.data.table(
        columns, "y", ignore=["year, review", "DAY"], types={"line": "number"}, split="random"
    )
    assert set(types_of(chosen)) == set(types_of(data)) - {"year", "review", "day"} | {"line"}


@pytest.mark.parametrize(
    ("name", "values", "labels"),
    [
        ("y", ["b", "a", " B", "b"], ("a", "b")),
        ("y", [True, False], (False, True)),
        ("y", ["1.0", "0", "1"], (0, 1)),
        ("y", ["007", "010", "020"], ("007", "010", "020")),
        ("y", range(10), tuple(range(10))),
        ("y", range(1, 27), tuple(range(1, 27))),
        ("y", ["none", "mild", "severe", ""], ("mild", "none", "severe")),
        ("y", ["+", "-", "?"], ("+", "-")),
        ("y", ["EU", "NA", "AS"], ("AS", "EU", "NA")),
        ("y", ["yes", "no", "NA", "None", "-"], ("no", "yes")),
        ("y", [0.5, 1.5, 2.25], None),
        ("y", [*range(25), *[3, 4, 5] * 9], None),
        ("y", range(100, 4000, 25), None),
        ("visit count", range(6), None),
        ("y", ["$1", "$2", "$3"], None),
    ],
)
def test_the_task_and_the_labels(random, name, values, labels):
    targets = list(values) * (COUNT // len(values) + 1)
    known = gl.data.table({"x": random.random(len(targets)), name: targets}, name).preprocessing
    assert known.labels == labels
    assert labels is None or type(known.labels[0]) is type(labels[0])


def test_the_task_the_gaps_and_the_case_can_be_chosen(random):
    columns = {"x": [-999, *random.random(59)], "n": [1, 2, 3] * 20, "w": ["a", "A", "NA"] * 20}
    assert gl.data.table(columns, "n", task="regression").preprocessing.labels is None
    known = gl.data.table(columns, "w", keep_case=True, missing=[-999]).preprocessing
    assert known.labels == ("A", "NA", "a") and known.columns[0].scale.low > -2


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"x": [1, 2], "species": "ab"}, {"target": "speceis"}, "Did you mean 'species'"),
        ({"x": [1, 2], "y": "ab"}, {"target": None}, "--target y.*'x', 'y'"),
        ({"x": [1, 2, 3], "y": "aaa"}, {}, "only one value, 'a'"),
        ({"x": [1, 2, 3], "y": [4, 4, 4]}, {"task": "regression"}, "only one value"),
        ({"x": [1, 2], "y": [None, None]}, {}, "is empty"),
        ({"x": [1, 1, 1, 1], "y": "abab"}, {}, r"no column to learn from: 'x' \(constant\)"),
        ({"x": [1, 2], "y": "ab"}, {}, "no class twice"),
        ({"x": range(40), "y": [f"n{n}" for n in range(40)]}, {}, "too many to be classes"),
        ({"x": range(40), "y": [*range(0, 390, 10), "ask"]}, {}, "'ask' in column 'y', row 39"),
        ({"x": [1, 2, 3], "y": "ab"}, {}, "has 2 values, but 'x' has 3"),
        ({"x": [1, 2], "y": "ab"}, {"ignore": "y"}, "is the target"),
        ({"x": [1, 2], "y": "ab"}, {"types": {"x": "float"}}, "one of number, category"),
        ({"x": [1, 2], "y": "ab"}, {"validation": 20}, "between 0 and 1"),
    ],
)
def test_mistakes_are_named(columns, options, message):
    with pytest.raises(gl.GradloomError, match=message):
        gl.data.table({n: list(v) for n, v in columns.items()}, **{"target": "y", **options})


def test_the_split_is_seeded_and_stratified_and_statistics_ignore_its_held_out_rows(random):
    columns = {
        "x": random.normal(size=COUNT),
        "c": random.choice(["p", "q"], COUNT).astype(object),
        "y": ["a"] * 150 + ["b"] * 39 + ["once"] + [""] * 10,
    }
    data = gl.data.table(columns, "y", validation=0.2, seed=3)
    assert np.bincount(data.validation[1]).tolist() == [30, 8] and 2 in data.train[1]
    assert "Left out 10 rows without a target" in data.description
    known = data.preprocessing
    held_out = known.truth(known.read(columns)).held_out
    np.testing.assert_array_equal(known.inputs(columns)[held_out], data.validation[0])
    train = np.delete(columns["x"][:190], held_out)
    np.testing.assert_allclose(data.train[0][:, 0], (train - train.mean()) / train.std(), rtol=1e-6)

    columns["x"][held_out], columns["c"][held_out] = 1e6, "new"
    assert (
        gl.data.table(columns, "y", validation=0.2, seed=3).preprocessing.columns == known.columns
    )
    assert (
        gl.data.table(columns, "y", validation=0.2, seed=4).preprocessing.columns != known.columns
    )
    assert known.truth(known.read(columns)).held_out is None


def test_text_that_says_nothing_beside_telling_numbers_is_left_out(random):
    x, topics = random.normal(size=COUNT), random.integers(2, size=COUNT)
    columns = {"x": x, "note": sentences(random, topics)}
    assert types_of(gl.data.table(columns | {"y": x}, "y")) == {"x": "number"}
    for weight in (0.7, 3):
        assert "note" in types_of(gl.data.table(columns | {"y": x + weight * topics}, "y"))
    pruned = gl.data.table(columns | {"y": x + 0.7 * topics}, "y")
    known = pruned.preprocessing
    held_out = known.truth(known.read(columns | {"y": x + 0.7 * topics})).held_out
    inputs = known.inputs(known.read(columns))
    np.testing.assert_array_equal(inputs[held_out], pruned.validation[0])


# What a model file stores. This config and its features may never change.

SCALE = {"fill": 2, "low": -10, "high": 10, "mean": 1, "deviation": 2, "flags_missing": True}
TAIL = {"centre": 0, "width": 3, "mean": 1, "deviation": 0.5}
CONFIG = {
    "kind": "table",
    "columns": [
        {"type": "number", "name": "n", "scale": SCALE | {"tail": TAIL}, "unit": "", "typical": 3},
        {
            "type": "date",
            "name": "d",
            "scale": SCALE | {"tail": None},
            "periods": [4],
            "order": None,
        },
        {"type": "category", "name": "c", "values": ["", "Red", "7"]},
        {"type": "text", "name": "t", "terms": ["cat", "cat !", "~<cat"], "weights": [1, 2, 2]},
    ],
    "target": {
        "type": "number",
        "name": "y",
        "mean": 100,
        "deviation": 10,
        "unit": "",
        "typical": 99,
    },
    "missing": ["na"],
    "keep_case": False,
    "split": None,
}


def test_a_stored_config_means_what_it_did():
    known = preprocessing_from_config(CONFIG)
    assert known.to_config() == CONFIG
    rows = {
        "t": ["Cat! cat", "cats", "dog"],
        "extra": [1, 2, 3],
        "C": [" red", "NA", "007"],
        "d": ["1970-01-02", None, "1970-01-03"],
        "n": [3, None, 1000],
    }
    tail = [(np.arcsinh(value / 3) - 1) * 2 for value in (3, 2, 10)]
    expected = [
        [1, tail[0], 0, 0, 0, 1, 0, 0, 1, 0, 1 / 3, 2 / 3, 2 / 3],
        [0.5, tail[1], 1, 0.5, 1, 0, 0, 1, 0, 0, 0, 0, 1],
        [4.5, tail[2], 0, 0.5, 0, 0, -1, 0, 0, 1, 0, 0, 0],
    ]
    table = known.read(rows)
    np.testing.assert_allclose(known.inputs(table), expected, atol=1e-6)
    far, bare = table.notes
    assert "'1000' in column 'n', row 2" in far and "no word of 'dog'" in bare
    assert known.answers(np.float32([[0.5], [-2]])).tolist() == [105, 80]


def test_any_damaged_part_of_a_config_is_refused():
    def places(value):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            if isinstance(value[key], dict | list):
                yield from places(value[key])

    config = copy.deepcopy(CONFIG)
    for holder, key in list(places(config)):
        right = holder[key]
        zero = [0] if key in ("deviation", "width", "typical") else []
        for wrong in [{"later": 1}, [[]], float("nan"), *zero]:
            holder[key] = wrong
            with pytest.raises(gl.GradloomError):
                preprocessing_from_config(config)
        holder[key] = right


def test_new_rows_are_checked():
    known = preprocessing_from_config(CONFIG)
    row = {"n": 1, "d": "1970-01-02", "c": "red", "t": "cat"}
    with pytest.raises(gl.GradloomError, match=r"lacks 'n', 'c'.*Is 'nn' meant"):
        known.inputs({"nn": 1, "d": None, "t": ""})
    with pytest.raises(gl.GradloomError, match=r"'many' in column 'n', row 0.*not a number"):
        known.inputs(row | {"n": "many"})
    with pytest.warns(UserWarning, match="does not know 'blue' in column 'c'"):
        assert not known.inputs(row | {"c": "blue"})[0, 7:10].any()
    with pytest.raises(gl.GradloomError, match="known by their names"):
        known.inputs(np.zeros((2, known.features), np.float32))


def test_truths_match_in_any_spelling_and_unseen_labels_count_as_wrong():
    columns = {"flag": [True, False] * 10, "y": ["Cat", "Dog"] * 10}
    known = gl.data.table(columns, "y").preprocessing
    assert known.inputs({"flag": ["WAHR", "no", "1"]}).tolist() == [[0, 1], [1, 0], [0, 1]]
    new = {"flag": [True] * 4, "y": ["dog", "", "Emu", "CAT"]}
    truth = known.truth(known.read(new))
    assert truth.positions.tolist() == [0, 2, 3] and truth.targets.tolist() == [1, -1, 0]
    assert truth.values.tolist() == ["Dog", "Emu", "Cat"]
    with pytest.raises(gl.GradloomError, match=r"'Emu'.*no output"):
        gl.data.table(new, preprocessing=known)
    again = gl.data.table(columns, preprocessing=known, seed=9)
    assert again.preprocessing == known


# Training.


def test_a_saved_regression_answers_in_the_users_units(random, tmp_path):
    gl.use_device("cpu")
    size, town = random.uniform(30, 200, COUNT), random.choice(["Ayr", "Bath"], COUNT)
    price = 2000 * size + 90_000 * (town == "Bath")
    data = gl.data.table(
        {"size": size, "town": town, "price": [f"${p:,.2f}" for p in price]}, "price"
    )
    model, history, job = trained(data, epochs=30, batch_size=20)
    assert len(history["loss"]) == 30 and job.baseline.score <= 0
    kept = gl.evaluate(model, data.validation, loss=job.loss, batch_size=20)["loss"]
    assert kept == pytest.approx(min(history["val_loss"]), rel=1e-4)
    gl.save(model, tmp_path / "model.safetensors")
    (tmp_path / "new.csv").write_text("TOWN;size\nbath;100,5\nAyr;60\n")
    predicted = gl.predict(gl.load(tmp_path / "model.safetensors"), tmp_path / "new.csv")
    np.testing.assert_allclose(predicted, [291_000, 120_000], rtol=0.05)


def test_text_trains_a_classifier_whether_packed_or_not(random, monkeypatch):
    gl.use_device("reference")
    topics = random.integers(2, size=COUNT)
    columns = {"text": sentences(random, topics), "topic": np.array(["sport", "food"])[topics]}
    spread = gl.data.table(columns, "topic")
    monkeypatch.setattr(features, "_MOST_SPREAD", 0)
    packed = gl.data.table(columns, "topic")
    (((inputs,), targets),) = packed.train.batches(COUNT)
    np.testing.assert_array_equal(inputs, spread.train[0])
    np.testing.assert_array_equal(targets, spread.train[1])

    model, _, _ = trained(packed, epochs=8)
    json.dumps(model.preprocessing.to_config(), allow_nan=False)
    found = gl.predict(model, {"text": ["The PLAYERS", "tasty soups"]}, details=True)
    assert found.answers.tolist() == ["sport", "food"] and found.labels == ("food", "sport")
    np.testing.assert_allclose(found.probabilities.sum(1), 1, rtol=1e-6)
    assert (
        gl.predict(model, spread.validation) == np.array(found.labels)[spread.validation[1]]
    ).all()


def test_training_on_noise_stops_early(random):
    gl.use_device("reference")
    data = gl.data.table({name: random.normal(size=100) for name in "abcdefgy"}, "y")
    _, history, job = trained(data, batch_size=100)
    assert len(history["loss"]) < job.steps


@pytest.mark.skipif(not SHARED.exists(), reason="needs the penguins in shared/data")
def test_the_raw_penguins_train_as_they_are():
    gl.use_device("reference")
    data = gl.data.table(SHARED / "penguins_raw.csv", "species")
    types = types_of(data)
    assert types["Date Egg"] == "date" and not {"Individual ID", "Region", "Stage"} & set(types)
    _, history, _ = trained(data, epochs=8)
    assert history["val_accuracy"][-1] >= 0.97


# Writing.

FORMULAS = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", " =1", "\uff1d1"]
TEXTS = ["-5", "+", "007", "a;=b", 'say "hi"', "two\nlines", "é", "{=1}", "<r>&</r>", "mailto:a@b"]


def test_no_cell_of_a_csv_file_is_a_formula():
    stream = io.StringIO()
    labels = FORMULAS + TEXTS
    numbers = np.float32([0.1, np.nan, -3] + [0] * (len(labels) - 3))
    write_table({"=label": labels, "p": numbers}, stream)
    header, *rows = csv.reader(io.StringIO(stream.getvalue()))
    assert header == ["'=label", "p"] and '"a;=b"' in stream.getvalue()
    assert [row[0] for row in rows] == [f"'{text}" for text in FORMULAS] + TEXTS
    assert [row[1] for row in rows[:3]] == ["0.1", "", "-3"]


def test_text_stays_text_in_a_workbook(tmp_path):
    openpyxl = pytest.importorskip("openpyxl")
    labels = FORMULAS + TEXTS
    write_table(
        {"label": labels, "n": [1.5, None, 10**17] + [2] * (len(labels) - 3)}, tmp_path / "a.xlsx"
    )
    texts, numbers = openpyxl.load_workbook(tmp_path / "a.xlsx").active.iter_cols(min_row=2)
    assert [(cell.value, cell.data_type) for cell in texts] == [(label, "s") for label in labels]
    assert [cell.value for cell in numbers[:4]] == [1.5, None, str(10**17), 2]


def test_a_file_name_that_is_no_text_is_written(tmp_path):
    for name in ("a.csv", "a.xlsx"):
        write_table({"file": ["caf\udce9.jpg"], "row": [1]}, tmp_path / name)
        written = read_table(tmp_path / name, ReadOptions(), ["file"]).texts("file")
        assert written == ["caf\N{REPLACEMENT CHARACTER}.jpg"]


def test_a_table_that_cannot_be_written_leaves_the_old_file(tmp_path):
    path = tmp_path / "a.xlsx"
    write_table({"short": ["x"]}, path)
    old = path.read_bytes()
    with pytest.raises(gl.GradloomError, match="32,767 characters"):
        write_table({"long": ["x" * 40_000]}, path)
    assert path.read_bytes() == old and list(tmp_path.iterdir()) == [path]
    for arguments, message in [((path, 2**20), "A sheet holds"), (("a.xls",), r"\.csv, \.tsv")]:
        with pytest.raises(gl.GradloomError, match=message):
            require_writable_table(*arguments)
