"""The command line on tables."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
from command_line import assert_refused, column, predictions, results, run, succeed, working_in

import gradloom as gl
from gradloom import nn

NAMES = ["id", "size", "colour", "kind", "price"]


def fruit(count, seed):
    """The kind follows from the size, and the price from the size and the colour."""
    generator = np.random.default_rng(seed)
    rows = []
    for number in range(count):
        kind, colour = number % 3, generator.choice(["red", "green"])
        size = round(10 * kind + generator.uniform(0, 5), 2)
        price = round(5000 + 100 * size + 700 * (colour == "red"), 1)
        rows.append([f"F{seed}-{number:04}", size, colour, ["plum", "äpple", "melon"][kind], price])
    return rows


def write(name, rows, names=NAMES, **dialect):
    with open(name, "w", newline="", encoding="utf-8") as file:
        csv.writer(file, **dialect).writerows([names, *rows] if names else rows)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    with working_in(tmp_path_factory.mktemp("tables")) as folder:
        write("fruit.csv", fruit(150, 0))
        write("new.csv", fruit(30, 1))
        kind = succeed("train fruit.csv --target kind --ignore price --epochs 15 --out kind")
        price = results(
            "train fruit.csv --target price --epochs 15 --seed 3 --validation 0.2 --out price"
        )
    return folder, kind, price


@pytest.fixture(autouse=True)
def workplace(trained, tmp_path):
    shutil.copytree(trained[0], tmp_path, dirs_exist_ok=True)
    with working_in(tmp_path):
        yield


def test_training_says_what_it_inferred_and_ends_with_the_baseline(trained):
    told = trained[1].err
    for word in "identifier", "category", "Classification", "Keeping the weights of epoch":
        assert word in told
    assert told.splitlines()[-1].startswith("Validation accuracy is 1.0000, against 0.3333 for")
    assert sorted(path.name for path in Path().iterdir()) == [
        "fruit.csv",
        "kind",
        "new.csv",
        "price",
    ]


def test_the_result_is_that_of_the_saved_weights_on_the_rows_held_out(trained):
    price = trained[2]
    scores = {"loss", "val_loss", "val_r2", "val_r2_low", "val_r2_high"}
    assert set(price) == {"device", "seconds", *scores}
    assert price["val_r2"] > 0.95
    evaluated = results("evaluate price fruit.csv")
    assert evaluated["r2"] == pytest.approx(price["val_r2"], rel=1e-5)
    assert evaluated["loss"] == pytest.approx(price["val_loss"], rel=1e-4)
    assert "the 30 rows held out" in run("evaluate price fruit.csv").err
    assert f"val_loss      {results('evaluate kind fruit.csv')['loss']:.4f}" in trained[1].out
    assert "all 150 rows" in run("evaluate price fruit.csv --all").err


def test_a_target_of_noise_gets_a_warning_and_the_best_epoch_s_weights():
    generator = np.random.default_rng(0)
    write("noise.csv", generator.normal(size=(100, 5)).round(4).tolist(), list("abcde"))
    result = succeed("train noise.csv --target e --model mlp --epochs 20 --out m")
    assert "Warning: The model is no better" in result.err
    epochs = [line.split() for line in result.err.splitlines() if line.startswith("epoch")]
    losses = [float(words[words.index("val_loss") + 1]) for words in epochs]
    assert len(losses) == 20 and min(losses) < losses[-1]
    assert f"val_loss  {min(losses):.4f}" in result.out
    assert results("evaluate m noise.csv")["loss"] == pytest.approx(min(losses), abs=1e-4)


def test_regression_is_in_the_user_s_units_and_every_new_row_counts():
    rows = predictions("price new.csv")
    assert list(rows[0]) == ["row", "prediction", "prediction_low", "prediction_high"]
    truth = np.array([row[4] for row in fruit(30, 1)])
    errors = np.array(column(rows, "prediction", float)) - truth
    evaluated = results("evaluate price new.csv")
    assert evaluated["mae"] == pytest.approx(abs(errors).mean(), rel=1e-4)
    assert evaluated["rmse"] == pytest.approx(np.sqrt((errors**2).mean()), rel=1e-4)
    assert evaluated["r2"] == pytest.approx(1 - (errors**2).mean() / truth.var(), rel=1e-5)
    assert evaluated["r2"] > 0.95


def test_evaluate_counts_an_unseen_label_as_wrong_and_leaves_out_rows_without_one():
    rows = fruit(30, 1)
    rows[0][3], rows[1][3], rows[2][3] = "fig", "", " MELON"
    write("new.csv", rows)
    evaluated = results("evaluate kind new.csv")
    assert evaluated["accuracy"] == pytest.approx(28 / 29)
    support = {entry["label"]: entry["support"] for entry in evaluated["classes"]}
    assert support == {"plum": 9, "äpple": 9, "melon": 10, "fig": 1}
    shown = succeed("evaluate kind new.csv")
    assert "recall" in shown.out and "äpple" in shown.out
    assert "never seen" in shown.err and "no 'kind': 1" in shown.err


def test_predict_matches_columns_by_name_and_keeps_rows_in_order():
    expected = predictions("kind new.csv --keep id --probabilities")
    assert column(expected, "prediction") == [row[3] for row in fruit(30, 1)]
    assert column(expected, "id") == [row[0] for row in fruit(30, 1)]
    assert column(expected, "row", int) == list(range(2, 32))
    for row in expected:
        shares = [float(row[f"probability_{name}"]) for name in ("plum", "äpple", "melon")]
        assert sum(shares) == pytest.approx(1, abs=1e-5)
        assert float(row["probability"]) == max(shares)

    rows = [[c, "x", str(size).replace(".", ","), name] for name, size, c, *_ in fruit(30, 1)]
    write("other.txt", rows, [" COLOUR", "extra", "Size", "id"], delimiter=";")
    assert predictions("kind other.txt --keep id --probabilities") == expected


def test_a_kept_column_never_replaces_one_of_ours():
    write("clash.csv", [[1, "red", "a", "b"]], ["size", "colour", "row", "prediction"])
    (row,) = predictions("kind clash.csv --keep row,prediction")
    assert (row["row"], row["prediction"]) == ("2", "plum")
    assert (row["input_row"], row["input_prediction"]) == ("a", "b")


def test_out_writes_csv_or_a_workbook_in_which_no_text_is_a_formula():
    openpyxl = pytest.importorskip("openpyxl")
    write("two.csv", [["=1+1", 1.5, "red"], ["007", 21, "red"]], NAMES[:3])
    assert succeed("predict kind two.csv --keep id --out answers.csv").out == ""
    assert Path("answers.csv").read_text() == succeed("predict kind two.csv --keep id").out
    succeed("predict kind two.csv --keep id --keep size --out answers.xlsx")
    cells = list(openpyxl.load_workbook("answers.xlsx").active.iter_rows(min_row=2))
    assert [[cell.value for cell in row[:4]] for row in cells] == [
        [2, "=1+1", 1.5, "plum"],
        [3, "007", 21, "melon"],
    ]
    assert cells[0][1].data_type == "s"


def test_flags_override_what_is_inferred():
    rows = [[n % 4, f"{n % 7}.{n:03}", f"0{n % 9 + 1}/02/2024", n % 3] for n in range(1, 61)]
    write("t.csv", rows, ["zip", "amount", "day", "stars"], delimiter=";")
    line = "train t.csv --target stars --steps 1 --out m --task regression --type zip=category"
    assert "val_r2" in results(
        f"{line} --decimal point --date-order dmy --validation 0.5 --split random"
    )
    types = {column.name: column.type for column in gl.load("m").preprocessing.columns}
    assert types == {"zip": "category", "amount": "number", "day": "date"}
    assert "30 rows held out" in succeed("evaluate m t.csv --decimal point --date-order dmy").err


def test_a_saved_model_trains_further_on_a_table(trained):
    further = results("train fruit.csv --model price --steps 1 --lr 1e-9 --out further")
    assert further["val_r2"] == pytest.approx(trained[2]["val_r2"], rel=1e-5)


def test_a_model_without_preprocessing_takes_the_columns_in_order():
    x = np.random.default_rng(0).normal(size=(12, 3)).round(3)
    many, one = nn.Sequential(nn.Linear(3, 2)), nn.Sequential(nn.Linear(3, 1), nn.Sigmoid())
    gl.save(many, "many")
    gl.save(one, "one")
    write("bare.csv", x.tolist(), None)
    rows, logits, shares = predictions("many bare.csv"), many(x).numpy(), one(x).numpy()[:, 0]
    assert column(rows, "prediction", int) == logits.argmax(1).tolist()
    np.testing.assert_allclose(column(rows, "output_1", float), logits[:, 1], atol=1e-6)
    found = column(predictions("one bare.csv"), "prediction", float)
    np.testing.assert_allclose(found, shares, atol=1e-6)

    y = np.arange(12) % 2
    write("named.csv", np.column_stack([y, x]).tolist(), list("yabc"))
    accuracy = results("evaluate many named.csv --target y")["accuracy"]
    assert accuracy == np.mean(logits.argmax(1) == y)
    loss = results("evaluate one named.csv --target y")["loss"]
    assert loss == pytest.approx(-np.log(np.where(y, shares, 1 - shares)).mean(), rel=1e-5)
    assert_refused("predict many named.csv", "takes 3 numbers a row", Path())
    assert_refused("evaluate many named.csv", "Add --target", Path())


def test_a_constant_column_is_named_and_does_no_harm():
    write("t.csv", [[*row[1:4], 7] for row in fruit(90, 0)], [*NAMES[1:4], "same"])
    result = succeed("train t.csv --target kind --model mlp --epochs 15")
    assert "val_accuracy  1.0000" in result.out
    assert any("same" in line and "constant" in line for line in result.err.splitlines())


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train empty.csv --target a", "is empty"),
        ("train one.csv --target kind", "'plum'"),
        ("train fruit.csv --target prize", "Did you mean 'price'?"),
        ("train ragged.csv --target kind", "Row 4"),
        ("train fruit.csv --target kind --task guess", "--task"),
        ("train fruit.csv --target kind --type size", "COLUMN=TYPE"),
        ("train fruit.csv --target kind --model cnn", "--model is ensemble, mlp or the path"),
        ("train fruit.csv --target kind --image-size 8", "--image-size is for pictures"),
        ("train fruit.csv --target kind --out ./fruit.csv", "would overwrite fruit.csv"),
        ("train fruit.csv --target price --model kind", "columns are settled"),
        ("evaluate kind new.csv --target price", "--target differs from the model's"),
        ("evaluate price short.csv", "'price'"),
        ("predict kind short.csv", "lacks 'colour'"),
        ("predict kind new.csv --keep ib", "'ib'"),
        ("predict kind new.csv --out new.csv", "would overwrite new.csv"),
        ("predict kind new.csv --out kind", "would overwrite kind"),
        ("predict kind new.csv --out answers.pdf", ".csv, .tsv or .xlsx"),
        ("predict kind new.csv --sort-into sorted", "--sort-into is for pictures"),
        ("predict price new.csv --probabilities", "is for a classifier"),
        ("predict new.csv kind", "not a model file"),
        ("train . --target kind", "name the file itself"),
        ("predict kind x.npy", "is a model of tables"),
    ],
)
def test_a_mistake_is_named(line, message):
    Path("empty.csv").touch()
    np.save("x.npy", np.ones((2, 2)))
    write("one.csv", fruit(30, 0)[::3])
    write("short.csv", [[1]], ["size"])
    rows = fruit(30, 0)
    rows[2] += [1, 2]
    write("ragged.csv", rows)
    assert_refused(line, message, Path())
