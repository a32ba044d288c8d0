"""The web export. A real browser must give the answers that the reference device gives."""

import csv
import functools
import http.server
import json
import threading

import numpy as np
import pytest
from browser import SCRIPT, chromium, page  # noqa: F401
from PIL import ExifTags, Image

import gradloom as gl
from gradloom import nn
from gradloom.data import CharacterTokenizer, ImagePreprocessing, WordTokenizer
from gradloom.data.arrays.scaling import ArrayPreprocessing
from gradloom.formats.web import export, export_web

# ruff: noqa: F811 (a fixture's name is repeated by the tests that take it)

PREDICT = "async (x) => Array.from((await model.predict(...x)).outputs)"


@pytest.fixture(autouse=True)
def _on_the_reference_device():
    gl.use_device("reference")
    gl.seed(0)


def open_export(page, model, folder, example=None, **options):
    """Open the page from disk, as a double click does."""
    export_web(model, folder, example, **options)
    page.goto((folder / "index.html").as_uri())
    page.wait_for_selector("#main:visible, #problem:visible")
    assert page.text_content("#problem") == ""


def raw_outputs(model, *inputs):
    return model.eval()(*map(gl.tensor, inputs)).numpy().reshape(-1)


def assert_same(got, expected):
    assert np.ptp(expected) > 0.01 or np.size(expected) == 1  # or any model would pass
    np.testing.assert_allclose(got, expected, rtol=0, atol=1e-4)


def picture_model(shape, labels):
    model = nn.Sequential(
        nn.Conv2d(shape[-1], 4, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Dropout(0.5),
        nn.Flatten(),
        nn.Linear(shape[0] * shape[1], len(labels)),
    )
    model[-1].weight.assign(model[-1].weight * 10)
    model.preprocessing = ImagePreprocessing(shape, labels)
    return model


def table_model(folder, target):
    """With every kind of column: plain, skewed, with gaps, with a unit, dates, words and text."""
    random = np.random.default_rng(0)
    words = ["good", "bad", "not", "très", "好", "slow,", "fast!", "it's", "very", "arrived"]
    rows = [
        {
            "size": f"{random.normal(5):.2f}",
            "income": "" if row % 9 == 0 else f"{random.lognormal(8, 2):.1f}",
            "share": f"{random.integers(100)}%",
            "when": f"{np.datetime64('2021-01-01T00:00') + random.integers(1_500_000)}",
            SCRIPT: random.choice(["New York", SCRIPT, "", "L'Aquila"]),
            "member": random.choice(["yes", "no"]),
            "review": " ".join(random.choice(words, 9)),
            "kind": random.choice([SCRIPT, "b", "c"]),
        }
        for row in range(200)
    ]
    with (folder / "table.csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    preprocessing = gl.data.table(folder / "table.csv", target).preprocessing
    types = {column.type for column in preprocessing.columns}
    assert types == {"number", "date", "category", "text"}
    model = nn.Sequential(nn.Linear(preprocessing.features, preprocessing.outputs))
    model.preprocessing = preprocessing
    return model, rows


@pytest.mark.filterwarnings("ignore:.*(does not know|knows no word|far outside|is empty)")
@pytest.mark.parametrize("target", ["kind", "size"])
def test_a_table_model_reads_a_row_as_python_does(page, tmp_path, target):
    model, rows = table_model(tmp_path, target)
    open_export(page, model, tmp_path / "web")
    odd_rows = [
        dict.fromkeys(rows[0]),
        rows[1] | {SCRIPT: " new  YORK", "member": True, "when": "2024-02-29", "share": 12.5},
        rows[1] | {SCRIPT: "Paris", "income": 1e30, "review": "NOT good:好好 TRÈS_bad, fast!"},
        rows[1] | {SCRIPT: "L\u2019Aquila"},
        rows[1] | {SCRIPT: "n/a", "income": "NA", "member": None, "review": "unheard of"},
    ]
    for row in [*rows[:5], *odd_rows]:
        expected = raw_outputs(model, model.preprocessing.inputs([row]))
        assert_same(page.evaluate(PREDICT, [row]), expected)
    for row, message in [
        ({}, "The row lacks"),
        (rows[1] | {"income": "1;5"}, "column 'income' is not a number"),
        (rows[1] | {"when": "2023-02-30"}, "column 'when' is not a date"),
    ]:
        with pytest.raises(Exception, match=message):
            page.evaluate(PREDICT, [row])

    row = rows[1] | {SCRIPT: SCRIPT, "share": "7"}
    for column in model.preprocessing.columns:
        field = page.locator("label", has=page.get_by_text(column.name)).locator("span + *").first
        (field.select_option if column.type == "category" else field.fill)(row[column.name])
    (answer,) = gl.predict(model, [row])
    shown = answer if target == "kind" else f"{answer:.6g}"[:-2]
    page.wait_for_selector(f"#prediction:has-text('{shown}')")
    assert SCRIPT in page.locator("label span").all_text_contents()
    if target == "kind":
        share = gl.predict(model, [row], details=True).probabilities.max()
        page.wait_for_selector(f".classes li:first-child:has-text('{share:.1%}')")


def test_a_model_of_arrays_takes_and_gives_the_data_s_own_units(page, tmp_path):
    model = nn.Linear(2, 1)
    scaling, target = {"mean": [1.7e9, -3.0], "std": [5.0, 0.5]}, {"mean": [40.0], "std": [2.0]}
    model.preprocessing = ArrayPreprocessing([2], scaling, None, target, None)
    open_export(page, model, tmp_path)
    row = [1_700_000_003, -2.5]  # the first is more than a float32 holds
    answer = page.evaluate("async (row) => (await model.predict(row)).prediction", row)
    assert_same(answer, gl.predict(model, np.array([row]))[0])
    page.fill("textarea", str(row))
    page.wait_for_selector(f"#prediction:text-is('{answer:.6g}')")


def test_a_last_softmax_is_not_applied_twice(page, tmp_path):
    model = nn.Sequential(nn.Linear(2, 3), nn.Softmax())
    scaling = {"mean": [0.0, 0.0], "std": [1.0, 1.0]}
    model.preprocessing = ArrayPreprocessing([2], scaling, [0, 1, 2], None, None)
    open_export(page, model, tmp_path)
    shares = page.evaluate("async () => (await model.predict([3, -2])).probabilities")
    assert_same(shares, raw_outputs(model, [[3.0, -2.0]]))


def write_pictures(folder):
    """Files as people have them: large and small, turned, grey, indexed and see-through."""
    noise = np.random.default_rng(0).integers(256, size=(61, 47, 4), dtype=np.uint8)
    clear, colour = Image.fromarray(noise), Image.fromarray(noise[..., :3])
    turned = Image.Exif()
    turned[ExifTags.Base.Orientation] = 6
    colour.save(folder / "colour.png")
    clear.save(folder / "clear.png")
    colour.crop((0, 0, 5, 3)).save(folder / "small.bmp")
    colour.crop((0, 0, 12, 8)).convert("L").save(folder / "grey.png")
    colour.quantize(16).save(folder / "indexed.gif")
    colour.save(folder / "turned.jpg", exif=turned)
    return sorted(folder.glob("*.*"))


@pytest.mark.parametrize("channels", [1, 3])
def test_a_picture_model_sees_the_pixels_that_it_sees_in_python(page, tmp_path, channels):
    shape, labels = (8, 12, channels), [SCRIPT, "b", "c"]
    model = picture_model(shape, labels)
    if channels == 3:
        model.preprocessing = ImagePreprocessing(shape, labels, [0.4, 0.5, 0.6], [0.2, 0.3, 0.4])
    files = write_pictures(tmp_path)
    open_export(page, model, tmp_path / "web", title=SCRIPT)
    assert page.title() == page.text_content("h1") == SCRIPT

    for file in files:
        page.set_input_files("input", file)
        page.wait_for_selector(f"figcaption:text-is('{file.name}')")
        outputs = page.evaluate(f"({PREDICT})(document.querySelector('input').files)")
        assert_same(outputs, raw_outputs(model, model.preprocessing.inputs(file)))
        assert page.text_content("#prediction") == gl.predict(model, file)[0]
    assert SCRIPT in page.locator(".classes .label").all_text_contents()

    page.evaluate("""() => {
        const dataTransfer = new DataTransfer();
        dataTransfer.items.add(new File(["words"], "notes.txt"));
        document.body.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true }));
    }""")
    assert "notes.txt is not a picture" in page.wait_for_selector("#problem").text_content()


def test_a_character_gpt_writes_what_it_writes_in_python(page, tmp_path):
    tokenizer = CharacterTokenizer.from_text(SCRIPT + " é🙂\n")
    model = gl.models.GPT(tokenizer.vocab_size + 3, context=8, layers=1, heads=2, width=16)
    for parameter in model.parameters():
        parameter.assign(gl.random.normal(size=parameter.shape) * 0.5)
    model.preprocessing = tokenizer
    open_export(page, model, tmp_path)

    for prompt in ["a", "é🙂 t", SCRIPT]:  # the last is longer than the context
        logits = model.eval()(tokenizer.encode(prompt)[None, -8:]).numpy()
        assert_same(page.evaluate(PREDICT, [prompt]), logits[0, -1, : tokenizer.vocab_size])

    page.get_by_label("Text to continue").fill(SCRIPT)
    page.get_by_label("Characters").fill("10")
    page.get_by_label("Temperature").fill("0")
    page.click("button")
    page.wait_for_selector("button:text('Write')")
    assert page.text_content("#answer") == SCRIPT + gl.generate(model, SCRIPT, 10, temperature=0)

    page.get_by_label("Text to continue").fill("aZ")
    page.click("button")
    assert '"Z" is not among' in page.wait_for_selector("#problem").text_content()
    assert all(address.startswith(("file:", "data:")) for address in page.requested)


class TwoInputs(nn.Module):
    def __init__(self):
        self.embedding, self.linear = nn.Embedding(5, 3), nn.Linear(3, 4)
        self.offsets = np.arange(4, dtype=np.float32)

    def forward(self, ids, unused, x):
        return self.linear(self.embedding(ids).sum(1) * x) + self.offsets


@pytest.fixture
def served(tmp_path):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_the_module_runs_in_a_page_of_one_s_own(page, tmp_path, served, monkeypatch):
    model = TwoInputs()
    inputs = np.array([[1, 4]] * 2), np.zeros((2, 1)), np.array([[0.5, -1, 2]] * 2)
    monkeypatch.setattr(export, "MOST_INLINE_BYTES", 0)
    export_web(model, tmp_path / "model", inputs)
    expected = raw_outputs(model, *(x[:1] for x in inputs))

    (tmp_path / "index.html").write_text("<!doctype html><title>Mine</title>")
    page.goto(served)
    first, bad_id, second, too_few, fraction, loaded, missing = page.evaluate("""async () => {
        const { load, predict } = await import("./model/gradloom.js");
        const x = [0.5, -1, 2];
        const answers = await Promise.allSettled([
            predict([1, 4], [0], x),
            predict([1, 5], [0], x),
            predict(new Int32Array([1, 4]), [0], [x]),
            predict([1], [0], x),
            predict([1, 1.5], [0], x),
            load("model/").then((model) => model.predict([1, 4], [0], x)),
            load("elsewhere"),
        ]);
        return answers.map(({ value, reason }) => reason?.message ?? [...value.prediction]);
    }""")
    for outputs in (first, second, loaded):
        assert_same(outputs, expected)
    assert "index 5, but has only 5" in bad_id and "takes 2 numbers" in too_few
    assert "item 2 is 1.5" in fraction and "Could not fetch elsewhere/" in missing

    # Weights too large to be inside the page come from the server, and from disk it says so.
    page.goto(f"{served}/model/")
    for box, text in zip(range(3), ["[1, 4]", "0", "0.5 -1\n2"], strict=True):
        page.locator("textarea").nth(box).fill(text)
    page.wait_for_selector(f"#answer:has-text('{str(expected[3])[:5]}')")
    assert_same(json.loads(f"[{page.text_content('#answer')}]"), expected)
    page.goto((tmp_path / "model" / "index.html").as_uri())
    assert "python -m http.server" in page.wait_for_selector("#problem").text_content()


def test_the_plan_keeps_to_webgpu_s_guaranteed_limits(tmp_path):
    class Wide(nn.Module):
        """Twelve tensors in one sum, and a temporary larger than a binding."""

        def __init__(self):
            self.terms = [nn.Parameter(np.full(6000, n, np.float32)) for n in range(12)]

        def forward(self, x):
            table = gl.tanh(sum(self.terms)[:, None] @ x)
            return (table @ table[0]).sum()

    export_web(Wide(), tmp_path, np.ones((1, 6000)))
    plan = json.loads((tmp_path / "model.json").read_text())["plan"]
    assert max(plan["buffers"]) == 128 * 2**20
    assert max(len(dispatch["buffers"]) for dispatch in plan["dispatches"]) <= 8
    assert max(max(kernel["groups"]) for kernel in plan["kernels"]) <= 65535


def test_what_a_page_cannot_do_is_refused_by_name_and_writes_nothing(tmp_path):
    class Pair(nn.Module):
        def forward(self, x):
            return x, x

    class Noisy(nn.Module):
        def forward(self, x):
            return x + gl.random.uniform()

    class Mirrored(ImagePreprocessing):
        pass

    def with_preprocessing(preprocessing):
        model = picture_model((4, 4, 1), ["a", "b"])
        model.preprocessing = preprocessing
        return model

    for model, example, message in [
        (nn.Conv2d(2, 2, 3), None, "Pass example="),
        (Noisy(), np.zeros((1, 2)), "draws random numbers"),
        (with_preprocessing(WordTokenizer(["a"])), None, "preprocessing is WordTokenizer"),
        (nn.Linear(2, 2), np.zeros((0, 2)), "at least one row"),
        (Pair(), np.zeros((1, 2)), "returns a tuple"),
        (with_preprocessing(Mirrored((4, 4, 1), [0, 1])), None, "preprocessing is Mirrored"),
        (with_preprocessing(ImagePreprocessing((4, 4, 1), [0, 1, 2])), None, "needs 3 outputs"),
        (with_preprocessing(ImagePreprocessing((4, 4, 7), [0, 1])), None, "takes 7"),
        (with_preprocessing(ImagePreprocessing((4, 4, 1), [0, 1])), np.zeros((1, 9)), r"has \(9,"),
        (with_preprocessing(CharacterTokenizer("ab")), None, "`context`"),
    ]:
        with pytest.raises(gl.GradloomError, match=message):
            export_web(model, tmp_path / "web", example)
    assert not list(tmp_path.iterdir())


def test_an_export_replaces_an_earlier_one_but_no_other_file(tmp_path):
    model, example = nn.Linear(2, 2), np.zeros((1, 2))
    export_web(nn.Linear(2, 50), tmp_path / "web")
    export_web(model, tmp_path / "web", example)
    names = sorted(path.name for path in (tmp_path / "web").iterdir())
    assert names == ["gradloom.js", "index.html", "model.json", "weights.bin"]
    assert (tmp_path / "web" / "weights.bin").stat().st_size == 4 * 6 and model.training

    (tmp_path / "index.html").write_text("mine")
    with pytest.raises(gl.GradloomError, match=r"its own index\.html"):
        export_web(model, tmp_path, example)
    with pytest.raises(gl.GradloomError, match="is a file"):
        export_web(model, tmp_path / "index.html", example)
    assert (tmp_path / "index.html").read_text() == "mine"


class Recurrent(nn.Module):
    """An LSTM's loop, after a residual convolution with batch norm."""

    def __init__(self):
        self.convolution, self.norm = nn.Conv1d(3, 3, 3, padding=1), nn.BatchNorm1d(3)
        self.norm.running_mean.assign(np.float32([0.5, -1, 2]))
        self.memory = nn.Sequential(nn.LSTM(3, 8), nn.LastStep())

    def forward(self, x):
        return self.memory(x + self.norm(self.convolution(x)))


@pytest.mark.long
@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (Recurrent, (1, 7, 3)),
        (lambda: gl.models.ResNet18(10), (1, 64, 64, 3)),
    ],
    ids=["recurrent", "resnet"],
)
def test_other_layers_run_in_a_browser(page, tmp_path, make, shape):
    model, x = make(), np.random.default_rng(0).normal(size=shape)
    open_export(page, model, tmp_path, x)
    assert_same(page.evaluate(PREDICT, [x.ravel().tolist()]), raw_outputs(model, x))


def test_narrow_weights_stay_narrow_and_give_the_same_answers(page, tmp_path):
    class Narrow(nn.Module):
        def __init__(self):
            values = np.arange(1003) % 99 - 50
            self.tables = [nn.Buffer(values, x) for x in ("int8", "float16", "bfloat16")]

        def forward(self, x):
            terms = (x.astype(table.dtype) * table[-5:] for table in self.tables)
            return sum(term.astype("float32") for term in terms)

    class Rounding(nn.Module):
        def forward(self, x):
            return x.astype("float16")

    model, x = Narrow(), np.float32([[0.1, 1.7, -2.3, 3.9, 1.0]])
    open_export(page, model, tmp_path / "web", x)
    assert_same(page.evaluate(PREDICT, x.tolist()), raw_outputs(model, x))
    assert (tmp_path / "web/weights.bin").stat().st_size == 1004 + 2 * 2008
    with pytest.raises(gl.GradloomError, match="returns float16"):
        export_web(Rounding(), tmp_path / "other", x)
