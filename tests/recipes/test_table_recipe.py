"""The ensemble for tables, and what follows its run: the refit, folds, calibration, intervals."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from command_line import assert_refused, column, predictions, results, succeed, working_in

import gradloom as gl
from gradloom import nn, optim
from gradloom.data.tables.intervals import Intervals
from gradloom.models import TableEnsemble
from gradloom.nn import functional as F

pd = pytest.importorskip("pandas")
metrics = pytest.importorskip("sklearn.metrics")

FILES = Path(__file__).parents[1] / "files/tables"


@pytest.fixture(autouse=True)
def workplace(tmp_path):
    gl.seed(0)
    with working_in(tmp_path):
        yield


def flats(count, seed=0):
    """The price's noise grows with the size, and one flat in eight is sold."""
    random = np.random.default_rng(seed)
    size, town = random.uniform(1, 10, count).round(4), random.integers(15, size=count)
    price = 100 * size + 100 * (town % 2) + 10 * size * random.normal(size=count)
    is_sold = random.random(count) < 1 / (1 + np.exp(0.8 * size - 0.6))
    return pd.DataFrame(
        {
            "town": [f"Town {n}" for n in town],
            "size": size,
            "price": price.round(2),
            "sold": np.where(is_sold, "yes", "no"),
        }
    )


def linear(data):
    return nn.Sequential(nn.Linear(data.preprocessing.features, data.preprocessing.outputs))


# The network.


def test_each_member_learns_from_its_own_loss():
    model = TableEnsemble(3, 1, (4,), members=2)
    model.head.bias.assign(np.float32([[1], [-1]]))  # right together, but each is wrong by 1
    x, y = np.ones((8, 3), np.float32), np.zeros((8, 1), np.float32)
    assert gl.evaluate(model, (x, y), loss=F.mse_loss)["loss"] == 0
    optimizer = optim.SGD([model.head.bias], lr=0.25)
    assert gl.fit(model, (x, y), loss=F.mse_loss, optimizer=optimizer, progress=False)["loss"] == [
        1
    ]
    np.testing.assert_allclose(model.head.bias.numpy().ravel(), [0.75, -0.75])


def test_a_classifier_averages_probabilities_and_exports_to_onnx():
    runtime = pytest.importorskip("onnxruntime")
    data = gl.data.table(flats(100), "sold")
    recipe = gl.table_recipe(data)
    recipe.fit(steps=4, progress=False)
    model, x = recipe.model.eval(), np.asarray(data.validation[0])
    assert (model.numbers, model.sparse) == (2, 15) and model.temperature.item() != 1
    mean = F.softmax(model.member_outputs(x), -1).numpy().mean(1)
    np.testing.assert_allclose(model(x).numpy() * model.temperature.item(), np.log(mean), atol=1e-5)
    gl.save(model, "m")
    succeed("convert m m.onnx")
    session = runtime.InferenceSession("m.onnx")
    (output,) = session.run(None, {session.get_inputs()[0].name: x})
    np.testing.assert_allclose(output, model(x).numpy(), atol=1e-4)


def test_a_checkpoint_of_an_mlp_resumes_where_the_ensemble_is_the_default():
    data = gl.data.table(flats(60), "price")
    first = gl.table_recipe(data, "mlp").fit(epochs=2, checkpoint="run", progress=False)
    recipe = gl.table_recipe(data)
    assert recipe.fit(epochs=2, checkpoint="run", progress=False) == first
    assert isinstance(recipe.model, nn.Sequential)


# Small, noisy regressions.


def measurements(count, noise, seed=0):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(random.uniform(-1.7, 1.7, (count, 6)), columns=list("abcdef"))
    return frame.assign(y=frame.a + noise * random.normal(size=count))


def test_only_noise_gets_the_strong_regularisation():
    clean = measurements(300, 0.1)
    step = clean.assign(y=3.0 * (clean.a > 0) * (clean.b > 0.5) + (abs(clean.c) > 1) + clean.y / 9)
    wave = clean.assign(y=np.sin(4 * clean.b) + clean.y / 9)
    for frame, dropout in (measurements(300, 1), 0.5), (clean, 0.15), (step, 0.15), (wave, 0.15):
        assert gl.table_recipe(gl.data.table(frame, "y")).model.dropout == dropout


@pytest.mark.long
def test_a_noisy_table_is_not_learnt_by_heart():
    gl.use_device("cpu")
    measurements(150, 1).to_csv("t.csv", index=False)
    trained = results("train t.csv --target y --out m --device cpu")
    assert results("evaluate m t.csv")["r2"] == pytest.approx(trained["val_r2"], rel=1e-4)
    model, new = gl.load("m"), measurements(1000, 0, seed=1)
    assert model.has_refit and metrics.r2_score(new.y, gl.predict(model, new)) > 0.85


# The refit.


@pytest.fixture(scope="module")
def refitted(tmp_path_factory):
    with working_in(tmp_path_factory.mktemp("refit")) as folder:
        flats(80).to_csv("t.csv", index=False)
        return folder, results("train t.csv --target price --steps 16 --refit --out m")


def test_the_refit_changes_the_model_but_not_its_score(refitted):
    shutil.copytree(refitted[0], ".", dirs_exist_ok=True)
    plain = results("train t.csv --target price --steps 16 --out plain")
    assert plain["val_r2"] == refitted[1]["val_r2"]
    assert results("evaluate m t.csv --all")["r2"] > results("evaluate plain t.csv --all")["r2"]
    evaluated = succeed("evaluate m t.csv --json")
    assert json.loads(evaluated.out)["r2"] == pytest.approx(plain["val_r2"], rel=1e-5)
    assert "from before" in evaluated.err
    pd.read_csv("t.csv")[::-1].to_csv("reversed.csv", index=False)
    assert "trained on about 80 of these" in succeed("evaluate m reversed.csv").err


def test_training_further_validates_the_weights_from_before_the_refit(refitted):
    shutil.copytree(refitted[0], ".", dirs_exist_ok=True)
    further = results("train t.csv --model m --steps 1 --lr 1e-9 --keep-trained --out further")
    assert further["val_r2"] == pytest.approx(refitted[1]["val_r2"], rel=1e-4)
    assert gl.load("further").has_refit
    before = Path("m").read_bytes()
    assert "stays as it was" in succeed("train t.csv --model m --out m --steps 2 --lr 3").err
    assert Path("m").read_bytes() == before

    flats(80, seed=1).to_csv("new.csv", index=False)  # other rows leave the refit alone
    succeed("train new.csv --model m --steps 1 --lr 1e-9 --keep-trained --out other")
    expected, found = (
        column(predictions(f"{name} t.csv"), "prediction", float) for name in ("m", "other")
    )
    np.testing.assert_allclose(found, expected, rtol=1e-4)


def test_training_of_one_s_own_after_a_refit_is_never_undone(refitted):
    shutil.copytree(refitted[0], ".", dirs_exist_ok=True)
    model = gl.load("m")
    model.head.bias.assign(model.head.bias + 100)
    gl.save(model, "m", force=True)
    evaluated = succeed("evaluate m t.csv --json")
    assert json.loads(evaluated.out)["r2"] < -100 and "flatter" in evaluated.err
    further = succeed("train t.csv --model m --steps 1 --lr 1e-9 --json")
    assert json.loads(further.out)["val_r2"] < -100 and "flatters" in further.err


# Folds.


def rows_of(part):
    return set(part[0].row_numbers.tolist())


def test_folds_hold_out_each_row_once_and_keep_relatives_together():
    frame = flats(120)
    copies = pd.concat([frame, frame[:40]], ignore_index=True)
    people = frame.assign(patient=[f"P{n % 30}" for n in range(120)])
    for table, keys, split in (
        (copies, copies["size"], None),
        (people, people.patient, "group:patient"),
    ):
        folds = list(gl.data.table(table, "sold", split=split, folds=4).folds())
        assert sorted(row for x in folds for row in rows_of(x.validation)) == list(table.index)
        for fold in folds:
            train, held_out = (set(keys[list(rows_of(x))]) for x in (fold.train, fold.validation))
            assert not train & held_out and fold.validation[1].any()


def test_folds_in_time_train_on_the_past_alone():
    frame = flats(120).assign(week=np.arange(120) // 4)
    folds = list(gl.data.table(frame, "price", folds=3).folds())
    for fold in folds:
        train, held_out = (frame.week[list(rows_of(x))] for x in (fold.train, fold.validation))
        assert train.max() + 1 == held_out.min() and 24 <= len(held_out) <= 36
    assert [max(rows_of(x.validation)) + 1 for x in folds] == [
        *(len(x.train[1]) for x in folds[1:]),
        120,
    ]


def test_in_time_the_baseline_of_each_fold_knows_only_its_past():
    frame = flats(120).assign(week=np.arange(120), price=lambda x: x.price + 20 * x.week)
    frame.to_csv("t.csv", index=False)
    told = succeed("train t.csv --target price --model mlp --steps 2 --folds 2").err
    prices = frame.price.to_numpy()
    scores = [metrics.r2_score(prices[n : n + 40], [prices[:n].mean()] * 40) for n in (40, 80)]
    assert f"against {np.mean(scores):.4f} for always" in told


def test_the_score_of_folds_foretells_that_on_new_rows():
    flats(300).to_csv("t.csv", index=False)
    flats(2000, seed=1).to_csv("new.csv", index=False)
    line = "train t.csv --target price --model mlp --epochs 4 --json"
    one, folded = results(line), succeed(f"{line} --folds 3 --out m")
    scores = json.loads(folded.out)
    assert "from 3 folds" in folded.err and f"R² is {scores['val_r2']:.4f}" in folded.err
    assert scores["val_r2_low"] < results("evaluate m new.csv")["r2"] < scores["val_r2_high"]
    widths = [x["val_r2_high"] - x["val_r2_low"] for x in (scores, one)]
    assert widths[0] < 0.6 * widths[1]
    assert_refused(f"{line} --folds 301", "Ask for fewer folds", Path())
    assert_refused("train t.csv --model m --folds 3", "trains new models", Path())
    assert_refused(f"{line} --refit", "Only the ensemble", Path())


# Probabilities and intervals.


def test_unbalanced_classes_get_auc_and_the_rare_class_s_recall():
    flats(300).to_csv("t.csv", index=False)
    new = flats(400, seed=1)
    new.to_csv("new.csv", index=False)
    trained = results("train t.csv --target sold --model mlp --epochs 5 --out m --validation 0.3")
    held_out = results("evaluate m t.csv")
    for name in "auc", "rare_recall", "loss":
        assert trained[f"val_{name}"] == pytest.approx(held_out[name], rel=1e-5)
    found, scores = gl.predict(gl.load("m"), new, details=True), results("evaluate m new.csv")
    shares = found.probabilities[:, found.labels.index("yes")]
    assert scores["auc"] == pytest.approx(metrics.roc_auc_score(new.sold == "yes", shares), 1e-4)
    assert scores["rare_recall"] == metrics.recall_score(new.sold, found.answers, pos_label="yes")


def test_an_overconfident_model_is_calibrated():
    data = gl.data.table(flats(3000)[["size", "sold"]], "sold", validation=0.7)
    scale, model = data.preprocessing.columns[0].scale, linear(data)
    # Three times the true logits.
    model[0].weight.assign(np.float32([[0], [-2.4 * scale.deviation]]))
    model[0].bias.assign(np.float32([0, 1.8 - 2.4 * scale.mean]))
    assert data.preprocessing.labels == ("no", "yes")
    gl.table_recipe(data, model).fit(steps=1, lr=1e-9, batch_size=1024, progress=False)
    sizes = np.array([1.0, 2, 4])
    shares = gl.predict(model, {"size": sizes}, details=True).probabilities[:, 1]
    np.testing.assert_allclose(shares, 1 / (1 + np.exp(0.8 * sizes - 0.6)), atol=0.03)


def test_intervals_cover_nine_in_ten_new_rows_both_small_and_large():
    data = gl.data.table(flats(3000), "price", ignore="sold", validation=0.5)
    recipe = gl.table_recipe(data, linear(data))
    recipe.fit(steps=60, lr=0.1, batch_size=512, progress=False)
    gl.save(recipe.model, "m")
    new = flats(4000, seed=1)
    new.to_csv("new.csv", index=False)
    rows = predictions("m new.csv")
    low, high = (np.array(column(rows, f"prediction_{end}", float)) for end in ("low", "high"))
    is_inside, is_small = new.price.between(low, high), new["size"] < 4
    assert 0.87 < is_inside[is_small].mean() < 0.93 and 0.87 < is_inside[~is_small].mean() < 0.93
    assert (high - low)[is_small].mean() < (high - low)[~is_small].mean() / 2
    assert results("evaluate m new.csv")["coverage"] == pytest.approx(is_inside.mean(), abs=1e-3)


@pytest.mark.parametrize("count", [15, 60, 250])
def test_intervals_from_few_skewed_errors_are_right_on_average(count):
    random, covered = np.random.default_rng(0), []
    for _ in range(300):
        predicted = random.uniform(1, 5, count + 200)
        truth = predicted * random.exponential(size=count + 200)
        intervals = Intervals.of("y", truth[:count], predicted[:count])
        low, high = intervals.around(predicted[count:]).T
        covered.append(np.mean((low <= truth[count:]) & (truth[count:] <= high)))
    assert np.mean(covered) == pytest.approx(0.9, abs=0.015)
    assert Intervals.of("y", truth[:8], predicted[:8]) is None


# Several targets.


def test_a_second_target_is_no_input():
    data = gl.data.table(FILES / "orders.csv", ["total", "qty"])
    assert not {"total", "qty"} & {column.name for column in data.preprocessing.columns}
    assert data.train[1].shape[1] == 2 and data.preprocessing.task == "regression"
    assert gl.data.table(FILES / "orders.csv", "total,qty").preprocessing == data.preprocessing


def test_numbers_and_classes_are_predicted_together():
    frame, new = (
        x.assign(sold=np.select([x["size"] < 4, x["size"] < 7], ["no", "soon"], "yes"))
        for x in (flats(300), flats(200, seed=1))
    )
    frame.loc[:4, "price"] = np.nan
    frame.to_csv("t.csv", index=False)
    new.to_csv("new.csv", index=False)
    line = "train t.csv --target sold --target price --model mlp --epochs 12 --json"
    trained = succeed(f"{line} --out m --report r.html")
    assert "Left out 5 rows with a target missing" in trained.err
    held_out, scores = results("evaluate m t.csv"), results("evaluate m new.csv")
    for name in "r2[price]", "accuracy[sold]", "r2", "accuracy", "loss":
        assert json.loads(trained.out)[f"val_{name}"] == pytest.approx(held_out[name], rel=1e-4)

    rows = pd.DataFrame(predictions("m new.csv --probabilities"))
    price = rows.prediction_price.astype(float)
    assert scores["r2[price]"] == pytest.approx(metrics.r2_score(new.price, price), rel=1e-5)
    assert scores["accuracy[sold]"] == (rows.prediction_sold == new.sold).mean()
    assert min(scores["r2"], scores["accuracy"]) > 0.8
    assert price.between(
        *(rows[f"prediction_price_{x}"].astype(float) for x in ("low", "high"))
    ).all()
    shares = rows.filter(like="probability_sold_").astype(float)
    np.testing.assert_allclose(shares.sum(axis=1), 1, atol=1e-5)
    assert gl.predict(gl.load("m"), new)[:, 0].tolist() == rows.prediction_sold.tolist()

    assert "val_r2[price]" in results("train new.csv --model m --steps 1")
    assert_refused("train t.csv --model m --target price", "'sold', 'price'", Path())
    assert_refused(f"{line} --ignore price", "is the target", Path())
