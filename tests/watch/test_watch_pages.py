"""The report and the live page describe the saved model, as a real browser shows them."""

import csv
import re

import numpy as np
import pytest
from browser import PHONE, chromium, page  # noqa: F401
from command_line import column, predictions, python, results, succeed, working_in
from PIL import Image
from sample_data import FASHION_MNIST, require, stripes, write_part

import gradloom as gl
from gradloom import nn, optim
from gradloom.callbacks import EarlyStopping
from gradloom.data.arrays.named import named_part
from gradloom.data.arrays.scaling import ArrayPreprocessing
from gradloom.nn import functional as F
from gradloom.watch import landscape, recent

# ruff: noqa: F811 (a fixture's name is repeated by the tests that take it)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(landscape, "_SIDES", (5, 5))
    with working_in(tmp_path):
        gl.seed(0)
        yield tmp_path


def open_report(page, folder):
    page.goto((folder / "run.html").as_uri())
    page.wait_for_selector("#state.finished")


def headline(page):
    """Each figure's value and small print, by its title."""
    boxes = page.locator(".figures > div").all()
    return {box.locator("dt").inner_text(): box.locator("dd").all_inner_texts() for box in boxes}


def number_in(text):
    return float(re.search(r"-?[\d,.]+", text)[0].replace(",", ""))


def mistakes(page):
    rows = page.locator("#mistakes tbody tr").all()
    return [row.locator("td").all_inner_texts() for row in rows]


def assert_fits_a_phone(page):
    page.set_viewport_size(PHONE)
    page.wait_for_function(f"() => document.documentElement.scrollWidth <= {PHONE['width']}")


def write_noisy_table(folder):
    """Mostly noise, so that a model soon overfits. A title and an empty line shift its rows."""
    random = np.random.default_rng(1)
    x = random.normal(size=(160, 8))
    y = x[:, 0] + 1.5 * random.normal(size=160)
    rows = [
        [*values.round(3), f"{500 + 40 * value:.1f} kg", "heavy" if value > 0.5 else "light"]
        for values, value in zip(x, y, strict=True)
    ]
    lines = [["Weighings"], [], [*"abcdefgh", "mass", "kind"], *rows[:50], [], *rows[50:]]
    with (folder / "table.csv").open("w", newline="") as file:
        csv.writer(file).writerows(lines)
    return dict(enumerate(lines, 1))


@pytest.mark.parametrize(("target", "other"), [("kind", "mass"), ("mass", "kind")])
def test_the_report_has_the_saved_model_s_scores_and_the_spreadsheet_s_rows(
    page, folder, target, other
):
    lines = write_noisy_table(folder)
    told = succeed(
        f"train table.csv --target {target} --ignore {other} --validation 0.3 --epochs 25 "
        "--model mlp "
        "--lr 0.02 --out m --report run.html"
    ).err
    kept = int(re.search(r"weights of epoch (\d+)", told)[1])
    baseline = float(re.search(r"against (\S+) for always", told)[1])
    saved = results("evaluate m table.csv")
    answers = {int(row["row"]): row["prediction"] for row in predictions("m table.csv")}
    assert kept < 25 and told.count("Wrote the report") == 1

    open_report(page, folder)
    figures = headline(page)
    assert figures["Kept epoch"] == [str(kept)]
    assert number_in(figures["Validation loss"][0]) == pytest.approx(saved["loss"], rel=1e-3)
    assert page.locator("#mistakes th").first.inner_text() == "Row" and mistakes(page)
    if target == "kind":
        assert number_in(figures["Validation accuracy"][0]) == pytest.approx(
            100 * saved["accuracy"], abs=0.051
        )
        assert number_in(figures["Baseline accuracy"][0]) == pytest.approx(100 * baseline, abs=0.06)
        assert "light" in figures["Baseline accuracy"][1]
        for row, truth, predicted, _ in mistakes(page):
            assert (truth, predicted) == (lines[int(row)][-1], answers[int(row)])
    else:
        assert number_in(figures["Validation R²"][0]) == pytest.approx(saved["r2"], abs=1e-4)
        assert number_in(figures["Baseline R²"][0]) == pytest.approx(baseline, abs=1e-4)
        assert figures["Mean error"][0] == f"{saved['mae']:.4g} kg"
        for row, *shown, _ in mistakes(page):
            expected = number_in(lines[int(row)][-2]), float(answers[int(row)])
            np.testing.assert_allclose([number_in(x) for x in shown], expected, rtol=1e-4)
    assert_fits_a_phone(page)


def test_the_report_describes_the_starting_weights_where_those_are_saved(page, folder):
    write_noisy_table(folder)
    succeed("train table.csv --target mass --ignore kind --epochs 5 --out m")
    before = results("evaluate m table.csv")
    succeed("train table.csv --model m --out m --lr 10 --epochs 2 --report run.html")
    assert results("evaluate m table.csv")["r2"] == before["r2"]
    open_report(page, folder)
    figures = headline(page)
    assert figures["Kept epoch"] == ["0"] and "started from" in page.inner_text("#run")
    assert number_in(figures["Validation R²"][0]) == pytest.approx(before["r2"], abs=1e-4)
    assert figures["Mean error"][0] == f"{before['mae']:.4g} kg"


def test_after_a_split_by_time_the_report_has_the_score_from_before_the_latest_rows(page, folder):
    random = np.random.default_rng(0)
    days, prices = np.datetime64("2022-01-01") + np.arange(200), random.normal(size=200).cumsum()
    lines = [f"{day},{100 + price:.2f}" for day, price in zip(days, prices, strict=True)]
    (folder / "prices.csv").write_text("\n".join(["date,price", *lines]))
    printed = results("train prices.csv --target price --epochs 5 --out m --report run.html")
    saved = results("evaluate m prices.csv")
    open_report(page, folder)
    figures = headline(page)
    assert number_in(figures["Validation R²"][0]) == pytest.approx(printed["val_r2"], abs=1e-4)
    assert number_in(figures["Mean error"][0]) == pytest.approx(saved["mae"], rel=1e-3)
    assert "from before the model went on to learn" in page.inner_text("#run")
    assert all(int(row) > 150 for row, *_ in mistakes(page))
    assert_fits_a_phone(page)


def test_fit_with_early_stopping_reports_the_kept_weights_and_what_is_concluded(page, folder):
    random = np.random.default_rng(0)
    x = random.normal(size=(700, 12)).astype(np.float32)
    y = (x[:, 0] + 2 * random.normal(size=700) > 0.5).astype(np.int32)
    train, held_out = (x[:40], y[:40]), (x[40:], y[40:])
    model, stopping = nn.Linear(12, 2), EarlyStopping(patience=8)
    watch = gl.Watch(live=False, report="run.html")
    options = {"loss": F.cross_entropy, "optimizer": optim.Adam(model.parameters(), lr=0.1)}
    history = gl.fit(
        model, train, epochs=40, validation=held_out, callbacks=[watch, stopping], **options
    )
    kept = gl.evaluate(model, held_out, loss=F.cross_entropy, metrics=["accuracy"])
    assert history["val_loss"][-1] > 1.01 * kept["loss"]

    open_report(page, folder)
    figures = headline(page)
    assert figures["Kept epoch"] == [str(stopping.best_epoch)]
    assert number_in(figures["Validation loss"][0]) == pytest.approx(kept["loss"], rel=1e-3)
    assert figures["Validation accuracy"] == [f"{kept['accuracy']:.1%}"]  # though not a metric
    commonest = np.bincount(train[1]).argmax()
    assert figures["Baseline accuracy"][0] == f"{np.mean(held_out[1] == commonest):.1%}"

    watch.conclude(["It went on to learn <b>more</b>.\nWarning: A leak."], {"val_accuracy": 0.125})
    open_report(page, folder)
    assert headline(page)["Validation accuracy"] == ["12.5%"]
    remarks = page.locator(".remark").all_inner_texts()
    assert remarks[-2:] == ["It went on to learn <b>more</b>.", "Warning: A leak."]


def test_a_mistake_among_pictures_names_its_file(page, folder):
    random = np.random.default_rng(0)
    for number in range(60):
        file = folder / "pets" / ("cat", "dog")[number % 2] / f"photo {number}.png"
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(256, size=(8, 8), dtype=np.uint8)).save(file)
    succeed("train pets --model mlp --steps 2 --out m --report run.html")
    answers = {row["file"]: row["prediction"] for row in predictions("m pets")}
    open_report(page, folder)
    figures = page.locator(".gallery figure").all()
    assert figures and str(folder) not in page.content()
    for figure in figures:
        predicted, truth, file = figure.locator("p, figcaption").all_text_contents()
        (answer,) = (x for name, x in answers.items() if name.replace("\\", "/").endswith(file))
        assert file.startswith(f"{truth}/") and predicted == answer != truth


def test_a_mistake_among_arrays_names_its_row_in_the_file(page, folder):
    random = np.random.default_rng(0)
    x, y = random.normal(size=(100, 3)), random.normal(size=100)
    np.savez("data.npz", x=x, y=y)
    succeed("train data.npz --epochs 1 --report run.html")
    open_report(page, folder)
    assert len(mistakes(page)) == 10
    for row, truth, *_ in mistakes(page):
        assert number_in(truth) == pytest.approx(y[int(row)], rel=1e-4)


def test_a_mistake_among_idx_images_names_its_row_in_the_file(page, folder):
    images, _ = stripes(200)
    labels = np.random.default_rng(0).integers(3, size=200).astype(np.uint8)
    write_part(folder / "idx", "train", images, labels)
    succeed("train idx --model mlp --steps 2 --out m --report run.html")
    answers = column(predictions("m idx"), "prediction")
    open_report(page, folder)
    figures = page.locator(".gallery figure").all()
    assert len(figures) > 5
    for figure in figures:
        predicted, truth, place = figure.locator("p, figcaption").all_text_contents()
        row = int(place.removeprefix("Row "))
        assert (predicted, truth) == (answers[row], str(labels[row]))


def test_fashion_mnist_has_its_names_on_both_pages(page, folder):
    require(FASHION_MNIST)
    succeed("train fashion-mnist --model mlp --steps 10 --out m --report run.html")
    open_report(page, folder)
    names = page.locator(".matrix .down").all_inner_texts()
    assert names[:2] == ["T-shirt/top", "Trouser"] and names[9] == "Ankle boot"
    accuracy = results("evaluate m fashion-mnist")["accuracy"]
    assert number_in(headline(page)["Validation accuracy"][0]) == pytest.approx(
        100 * accuracy, abs=0.051
    )

    succeed("convert m web --to web")
    images, labels = named_part("fashion-mnist", "test")
    Image.fromarray(np.uint8(255 * images[labels == 1][0, ..., 0])).save("trousers.png")
    page.goto((folder / "web" / "index.html").as_uri())
    page.set_input_files("input", "trousers.png")
    assert page.inner_text("#prediction") == "Trouser"


@pytest.mark.parametrize(
    "name",
    [
        "Department of Internal Medicine, ward {}".format,
        "{} (as classified by the second national survey)".format,
        lambda number: f"{('Tomato', 'Potato')[number % 2]}___leaf_with_late_blight_stage_{number}",
    ],
    ids=["one start", "one end", "two starts"],
)
def test_many_classes_with_long_labels_are_told_apart(page, folder, name):
    true = np.arange(300) % 30
    guessed = np.where(np.arange(300) < 90, (true + 1) % 30, true)  # every class has mistakes
    model = nn.Linear(30, 30)
    model.weight.assign(10 * np.eye(30))
    scaling = {"mean": [0.0] * 30, "std": [1.0] * 30}
    model.preprocessing = ArrayPreprocessing([30], scaling, list(range(30)), None, None)
    model.preprocessing.labels = tuple(map(name, range(30)))
    optimizer, watch = optim.SGD(model.parameters(), 1e-6), gl.Watch(live=False, report="run.html")
    data = np.eye(30)[guessed], true
    gl.fit(model, data, loss=F.cross_entropy, optimizer=optimizer, callbacks=[watch])

    open_report(page, folder)
    assert_fits_a_phone(page)
    drawn = {
        kind: sum(int(text or 0) for text in page.locator(f".cell.{kind}").all_text_contents())
        for kind in ("right", "wrong")
    }
    assert drawn == {"right": 210, "wrong": 90}
    for selector in (".matrix .down", ".matrix .across span"):
        texts = page.locator(selector).all_inner_texts()
        assert len(set(texts)) == len(texts) >= 16
    assert all(truth != predicted for _, truth, predicted, _ in mistakes(page))
    labels = page.locator(".matrix .down, .matrix .across span, #mistakes td")
    is_cut = "(x) => x.scrollWidth > x.clientWidth + 1 || x.scrollHeight > x.clientHeight + 2"
    assert labels.evaluate_all(f"(all) => all.filter({is_cut}).length") == 0


def test_the_page_of_a_short_run_can_be_opened_after_the_program_has_ended(page, folder):
    write_noisy_table(folder)
    arguments = "train table.csv --target kind --ignore mass --epochs 2 --watch"
    ended = python("-m", "gradloom", *arguments.split())
    assert ended.code == 0, ended.err
    page.goto(re.search(r"file://\S+", ended.err)[0])
    page.wait_for_selector("#state.finished")
    assert page.is_visible(".matrix") and "Validation accuracy" in headline(page)


def fit_briefly(*callbacks):
    model, x = nn.Linear(2, 1), np.random.default_rng(0).normal(size=(20, 2))
    optimizer = optim.SGD(model.parameters(), 0.1)
    gl.fit(model, (x, x[:, :1]), loss=F.mse_loss, optimizer=optimizer, callbacks=callbacks)


def test_a_tab_survives_reloads_after_its_server_has_gone(page):
    watch = gl.Watch("Short", open_browser=False)
    page.goto(watch.url)
    page.wait_for_url("**/gradloom")
    fit_briefly(watch)
    page.wait_for_selector("#state.finished")
    watch.close()
    before = headline(page)
    for _ in range(2):
        page.reload()
        page.wait_for_selector("#state.finished")
        assert headline(page) == before and page.is_visible("#scatter canvas")

    # The next run on that port takes the tab over.
    watch = gl.Watch("Next", port=int(watch.url.split(":")[2].strip("/")), open_browser=False)
    fit_briefly(watch)
    page.reload()
    page.wait_for_selector("h1:text-is('Next')")


def test_only_the_latest_finished_pages_are_kept(folder, monkeypatch, capsys):
    monkeypatch.setenv("GRADLOOM_CACHE", str(folder))
    monkeypatch.setattr(recent, "_MOST_PAGES", 2)
    (folder / "runs").mkdir()
    (folder / "runs" / "run-mine.html").touch()
    for _ in range(4):
        watch = gl.Watch(open_browser=False)
        fit_briefly(watch)
    watch.conclude(["Done."])
    pages = {path.as_uri() for path in (folder / "runs").iterdir()}
    assert len(pages) == 3 and (folder / "runs" / "run-mine.html").exists()
    assert re.findall(r"file://\S+", capsys.readouterr().err)[-1] in pages
