"""The live page and the report."""

import base64
import http.client
import json
import re
import socket
import threading
import time
from urllib.parse import urlsplit

import numpy as np
import pytest
from browser import SCRIPT, chromium, page  # noqa: F401
from conftest import require

import gradloom as gl
from gradloom import nn, optim
from gradloom.callbacks import Callback, EarlyStopping
from gradloom.data import CharacterTokenizer, ImagePreprocessing
from gradloom.data.examples import TokenWindows
from gradloom.nn import functional as F
from gradloom.train.checkpoints.keeper import Checkpoint
from gradloom.watch import Watch, callback, landscape

# ruff: noqa: F811 (a fixture's name is repeated by the tests that take it)

RANDOM = np.random.default_rng(0)
PICTURES = RANDOM.integers(256, size=(90, 6, 5, 1)).astype(np.float32) / 255
CLASSES = RANDOM.integers(3, size=90)
LABELS = [SCRIPT, "b", "c"]
TRAINING, VALIDATION = (PICTURES[:60], CLASSES[:60]), (PICTURES[60:], CLASSES[60:])


@pytest.fixture(autouse=True)
def _look_at_every_chance(monkeypatch):
    monkeypatch.setattr(callback, "_SECONDS_BETWEEN_POSTS", 0)
    monkeypatch.setattr(callback, "_SHORTEST_RUN_WITH_LOOKS", 0)
    monkeypatch.setattr(callback, "_SECONDS_BETWEEN_LOOKS", 0)
    monkeypatch.setattr(callback, "_SHARE_FOR_LOOKS", float("inf"))
    monkeypatch.setattr(landscape, "_SIDES", (5, 5))
    gl.use_device("reference")
    gl.seed(0)


def classifier():
    model = nn.Sequential(nn.Flatten(), nn.Linear(30, 8), nn.ReLU(), nn.Linear(8, 3))
    model.preprocessing = ImagePreprocessing((6, 5, 1), LABELS)
    return model


def fit(model, *callbacks, data=TRAINING, lr=0.01, **options):
    defaults = {"loss": F.cross_entropy, "validation": VALIDATION, "epochs": 2, "batch_size": 20}
    optimizer = optim.Adam(model.parameters(), lr=lr)
    options = defaults | options
    return gl.fit(model, data, optimizer=optimizer, callbacks=callbacks, progress=False, **options)


def sections_in(report):
    return json.loads(re.search(r'id="sections">(.*?)</script>', report.read_text("utf-8"))[1])


@pytest.fixture
def report(tmp_path):
    return tmp_path / "report.html"


def reported(report, model, *callbacks, **options):
    fit(model, Watch(live=False, report=report), *callbacks, **options)
    return sections_in(report)


def get(watch, path="/", **headers):
    connection = http.client.HTTPConnection(urlsplit(watch.url).netloc)
    connection.request("GET", path, headers=headers)
    return connection.getresponse()


def follow(watch):
    """Stands in for an open tab. The list receives each message."""
    stream, messages = get(watch, "/events"), []
    stream.readline()

    def read():
        messages.extend(json.loads(line[5:]) for line in stream if line.startswith(b"data:"))

    reader = threading.Thread(target=read, daemon=True)
    reader.start()
    return messages, reader


class AfterEachEpoch(Callback):
    def __init__(self, action):
        self.action = action

    def on_epoch_end(self, run, results):
        self.action(run)


# In a browser.


def test_a_browser_sees_the_curves_grow_and_then_the_whole_run(page, report):
    watch, model = Watch(SCRIPT, report=report), classifier()
    page.goto(watch.url)
    page.wait_for_selector("#state.starting")
    drawn = []

    def look(run):
        page.wait_for_selector(f".loss .chart[data-points='{run.step}']")
        assert page.text_content("#state") == "Training"
        drawn.append(page.evaluate("document.querySelector('.loss canvas').toDataURL()"))

    history = fit(model, watch, AfterEachEpoch(look), epochs=3, metrics=["accuracy"])
    assert len(set(drawn)) == 3
    watch.close()  # as when the program exits

    for _ in ("the live page", "the report"):
        page.wait_for_selector("#state.finished")
        assert page.title() == page.text_content("h1") == SCRIPT
        assert f"{100 * history['val_accuracy'][-1]:.1f}%" in page.text_content("#run")
        assert page.locator(".curve h2").all_text_contents() == [
            "Loss",
            "Accuracy",
            "Learning rate",
        ]
        assert page.locator(".matrix .down").all_text_contents() == LABELS
        assert SCRIPT in page.locator(".gallery p").all_text_contents()
        assert page.locator(".layers td:nth-child(2)").all_text_contents() == ["30", "8", "8", "3"]
        assert page.locator(".layers td:nth-child(3)").all_text_contents() == ["", "248", "", "27"]
        assert page.is_visible("#landscape canvas") and page.text_content("#notes") == ""
        page.set_viewport_size({"width": 360, "height": 700})
        page.wait_for_function("() => document.documentElement.scrollWidth <= 360")
        page.goto(report.as_uri())
    assert {*page.requested} - {f"{watch.url}worker.js"} == {
        watch.url,
        f"{watch.url}events",
        report.as_uri(),
    }


def test_a_browser_shows_text_samples_regression_and_a_failure(page, report):
    text = f"{SCRIPT} <b>x</b> " * 4
    model = gl.models.GPT(len(set(text)), context=16, layers=1, heads=1, width=8)
    model.preprocessing = CharacterTokenizer.from_text(text)
    windows = TokenWindows(model.preprocessing.encode(text), 16)
    samples = reported(report, model, data=windows, validation=None)["findings"]["samples"]
    gl.seed(0)
    assert [sample["step"] for sample in samples] == [2, 1]
    page.goto(report.as_uri())
    expected = SCRIPT[:16] + gl.generate(model, SCRIPT[:16], 160, temperature=0.8)
    assert page.locator("#samples pre").first.text_content() == expected

    data = PICTURES.reshape(90, 30), PICTURES[:, 0, 0]
    reported(report, nn.Linear(30, 1), data=data, validation=None, loss=F.mse_loss)
    page.goto(report.as_uri())
    assert page.is_visible("#scatter canvas") and page.locator("#mistakes tbody tr").count() == 10

    def fail(run):
        raise RuntimeError(SCRIPT)

    with pytest.raises(RuntimeError):
        reported(report, classifier(), AfterEachEpoch(fail))
    page.goto(report.as_uri())
    assert (page.text_content("#state"), page.text_content("#problem")) == ("Failed", SCRIPT)


# What it shows.


def test_the_figures_are_those_of_the_final_weights(report):
    model, stopping = classifier(), EarlyStopping(patience=3)
    history = fit(model, Watch(live=False, report=report), stopping, epochs=50, lr=0.1)
    assert stopping.best_epoch < len(history["loss"]) < 50
    sections = sections_in(report)

    loss, rate = (curve["lines"] for curve in sections["curves"]["curves"])
    steps = len(history.steps["loss"])
    assert loss["training"] == [list(range(1, steps + 1)), history.steps["loss"].tolist()]
    assert loss["validation"] == [list(range(3, steps + 1, 3)), history["val_loss"]]
    np.testing.assert_allclose(rate["rate"][1], 0.1)

    logits, true = model(VALIDATION[0]).numpy(), VALIDATION[1]
    predicted, confidence = logits.argmax(1), np.exp(logits).max(1) / np.exp(logits).sum(1)
    counts = [[sum((true == a) & (predicted == b)) for b in range(3)] for a in range(3)]
    assert sections["findings"]["confusion"] == {
        "labels": LABELS,
        "counts": counts,
        "has_others": False,
    }
    worst, row = sections["findings"]["mistakes"][0], (confidence * (true != predicted)).argmax()
    assert (worst["truth"], worst["predicted"]) == (LABELS[true[row]], LABELS[predicted[row]])
    pixels = np.frombuffer(base64.b64decode(worst["picture"]), np.uint8)
    np.testing.assert_array_equal(
        pixels, np.rint(VALIDATION[0][int(worst["origin"])].ravel() * 255)
    )
    assert worst["size"] == pytest.approx(confidence[row])


def test_the_landscape_of_a_linear_model_is_a_bowl_around_its_weights(report):
    x = np.random.default_rng(1).normal(size=(40, 4)).astype(np.float32)
    y, model = x @ np.float32([[1], [-2], [3], [0]]), nn.Linear(4, 1)
    options = {"validation": None, "loss": F.mse_loss, "epochs": 100, "lr": 0.1}
    sections = reported(report, model, data=(x, y), **options)
    losses, predictions = np.array(sections["landscape"]["losses"]), model(x).numpy()
    assert losses[2, 2] == losses.min() == pytest.approx(((predictions - y) ** 2).mean(), rel=1e-3)
    for axis in (0, 1):  # a quadratic
        bends = np.diff(losses, 2, axis)
        assert bends.min() > 1
        np.testing.assert_allclose(bends, bends.mean(), rtol=1e-3)
    scatter, order = sections["findings"]["scatter"], y.ravel().argsort()
    np.testing.assert_allclose(scatter["truths"], y[order, 0])
    np.testing.assert_allclose(scatter["predictions"], predictions[order, 0], atol=1e-5)


def test_a_table_s_numbers_are_shown_in_its_own_units(report):
    rows = [{"size": size, "price": 1000.5 + 7.3 * size} for size in range(100)]
    data = gl.data.table(rows, "price")
    model = nn.Linear(data.preprocessing.features, 1)
    model.preprocessing = data.preprocessing
    options = {"data": data.train, "validation": data.validation, "loss": F.mse_loss}
    scatter = reported(report, model, **options)["findings"]["scatter"]
    sizes = (np.array(scatter["truths"]) - 1000.5) / 7.3
    np.testing.assert_allclose(sizes, sizes.round(), atol=1e-4)
    expected = gl.predict(model, [{"size": size} for size in sizes.round()])
    np.testing.assert_allclose(scatter["predictions"], expected, rtol=1e-6)
    assert scatter["name"] == "price"


def test_of_many_classes_the_matrix_keeps_the_most_confused(report):
    true = np.arange(300) % 30
    guessed = np.where(true == 29, 28, true)
    model = nn.Linear(30, 30)
    model.weight.assign(10 * np.eye(30))
    data = np.eye(30)[guessed], true
    confusion = reported(report, model, data=data, validation=None)["findings"]["confusion"]
    assert confusion["labels"][-3:] == ["28", "29", "15 others"]
    assert confusion["counts"][-2][-3:] == [10, 0, 0] and np.sum(confusion["counts"]) == 300


def test_batches_in_a_list_are_examined_and_a_stream_is_left_alone(report):
    batches = [(PICTURES[at : at + 10], np.eye(3)[CLASSES[at : at + 10]]) for at in (0, 10)]
    assert reported(report, classifier(), validation=batches)["findings"]["count"] == 20

    class Stream:
        passes = 0

        def __iter__(self):
            self.passes += 1
            return iter(batches)

    stream = Stream()
    sections = reported(report, classifier(), data=stream, validation=None)
    assert stream.passes == 2 and sections["layers"]["parameters"] == 275
    assert len(sections["notes"]) == 2 and "data is a Stream" in sections["notes"][0]


def test_a_resumed_run_shows_the_curves_from_its_start(report, tmp_path):
    def interrupt(run):
        if run.epoch == 2 and not report.exists():
            raise KeyboardInterrupt

    def train():
        gl.seed(0)
        checkpoint = Checkpoint(tmp_path / "checkpoint.safetensors")
        options = {"epochs": 4, "checkpoint": checkpoint}
        return reported(report, classifier(), AfterEachEpoch(interrupt), **options)

    with pytest.raises(KeyboardInterrupt):
        train()
    lines = train()["curves"]["curves"][0]["lines"]
    assert lines["training"][0] == list(range(1, 13)) and lines["validation"][0] == [3, 6, 9, 12]


def test_an_interrupted_run_still_gets_its_report(report):
    def interrupt(run):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        reported(report, classifier(), AfterEachEpoch(interrupt))
    run = sections_in(report)["run"]
    assert (run["state"], run["step"]) == ("interrupted", 3)


# What it leaves alone.


class Restless(nn.Module):
    """It draws numbers and changes a buffer even in eval mode."""

    def __init__(self):
        self.calls = nn.Buffer(np.float32(0))
        self.layers = nn.Sequential(
            nn.Flatten(), nn.BatchNorm1d(30), nn.Dropout(0.5), nn.Linear(30, 3)
        )

    def forward(self, x):
        self.calls += 1
        return self.layers(x + gl.random.uniform(size=x.shape) / self.calls)


@pytest.mark.parametrize(
    "name", ["reference", "cpu", pytest.param("webgpu", marks=pytest.mark.long)]
)
def test_watching_changes_no_number(name):
    def outcome(*callbacks):
        gl.seed(0)
        model = Restless()
        history = fit(model, *callbacks, validation=None, epochs=3)
        state = {key: value.numpy() for key, value in model.state_dict().items()}
        draws = gl.random.uniform(size=2).numpy(), nn.Linear(2, 2).weight.numpy()
        return history.steps, state, draws, model.training

    require(name)
    watch = Watch()
    messages, reader = follow(watch)
    np.testing.assert_equal(outcome(watch), outcome())
    watch.close()
    reader.join()
    assert messages[-1]["run"]["state"] == "finished"
    assert any(message.get("landscape") for message in messages)
    assert min(message["findings"]["step"] for message in messages if message.get("findings")) < 9


def test_the_model_is_not_run_for_a_closed_tab_until_the_end(monkeypatch):
    monkeypatch.setattr(callback, "_SECONDS_BETWEEN_UNREAD_POSTS", 0)

    class Counting(nn.Linear):
        traces = 0

        def forward(self, x):
            self.traces += 1
            return super().forward(x.reshape(-1, 30))

    watch, watched, alone = Watch(), Counting(30, 3), Counting(30, 3)
    with get(watch, "/events") as stream:
        stream.readline()
    while watch._board.has_readers:  # the server finds out when it next writes
        watch._board.post()
        time.sleep(0.01)
    traces = []
    for model, callbacks in (watched, [watch]), (alone, []):
        fit(model, *callbacks, AfterEachEpoch(lambda run: traces.append(run.model.traces)))
    assert traces[:2] == traces[2:]
    assert json.loads(get(watch, "/events").readline()[5:])["findings"]["count"] == 30


# The server.


def test_the_server_is_for_this_machine_s_own_names():
    watch = Watch()
    port = urlsplit(watch.url).port
    assert watch.url == f"http://127.0.0.1:{port}/"
    for host in (f"127.0.0.1:{port}", "localhost:8000"):
        assert get(watch, Host=host).status == 200
    for host in ("example.test", f"localhost.example.test:{port}", "127.0.0.1.example.test", ""):
        assert get(watch, Host=host).status == get(watch, "/events", Host=host).status == 403
    assert get(watch, "/../callback.py").status == 404
    response = get(watch)
    assert response.headers["Content-Security-Policy"] == "frame-ancestors 'none'"
    assert b"default-src 'none'; script-src 'sha256-" in response.read()

    with pytest.raises(gl.GradloomError, match=f"cannot have port {port}"):
        Watch(port=port)
    del watch
    with socket.create_server(("127.0.0.1", port)):  # it has been given back
        pass


def test_mistakes_are_found_before_training(tmp_path):
    for options, message in [
        ({"live": False}, "would show nothing"),
        ({"port": 70000}, "up to 65535"),
        ({"report": tmp_path / "model.safetensors"}, r"ends in \.html"),
        ({"report": tmp_path / "absent" / "report.html"}, "its folder exists"),
    ]:
        with pytest.raises(gl.GradloomError, match=message):
            Watch(**options)
