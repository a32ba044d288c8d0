"""The exported form gives the answers and notes of `gradloom predict`, in a real browser."""

import csv
import io
import re

import numpy as np
import pytest
from browser import PHONE, chromium, page  # noqa: F401
from command_line import run, succeed, working_in

import gradloom as gl
from gradloom import nn

# ruff: noqa: F811, RUF001 (a fixture's name is repeated; cells are written in many scripts)

USUAL = {
    "bill": "39",
    "mass": "3750",
    "price": "$12",
    "share": "40%",
    "ratio": "0",
    "weight": "7 kg",
    "lead": "3",
    "fans": "2K",
    "day": "2023-03-15",
    "moment": "2023-03-15 10:30",
    "island": "Dream",
    "member": "yes",
    "grade": "1.5",
    "review": "very good",
}
CELLS = {
    "bill": "39,1|39.1|391|-5||NA|unknown|-|39 mm|39k|abc|3.91e1|3,91E1|(39)|39-|−39"
    "|３９.１|٣٩|39,|,5|39,100|39.100|3 9|39,1,2|+39|--39|0x27|1e400|1e99|inf"
    "|'39|constructor|-999|-999,0",
    "mass": "3,750|3.750|3 750|3'750|3.750,5|3,750.5|1,23,456|37,50|0,375|999,999|3750 g",
    "price": "12|€12|12 EUR|USD 12|$1,200|($12)|$(12)|-$12|$-12|12 kg|$12 USD|12,50 €|$999,999",
    "share": "40|0.4|0,4 %|%40|40‰|0",
    "ratio": "40%|0.4%|0,40",
    "weight": "7|7kg|7 KG|7 lb|7,5 kg",
    "lead": "<1.0|≤ 0,5|>=9|<-2|<x|3k",
    "fans": "1.5M|900|2 bn|1,5 k|<2K|2 kg",
    "day": "15/03/2023|03/15/2023|04/03/2023|04.03.2023|4-3-23|03/03/2023|15 March 2023"
    "|Mar 15th, 2023|Wed, 15 Mar 2023|15. März 2023|1er août 2023|March 2023|2023-03|03/2023"
    "|20230315|2023/3/15|2023年3月15日|45000|2023-02-30|31/31/2023|1.2.10|1823-03-15|soon||tbd|31/02/23"
    "|2023 Q2|Q4-2022|2023-W01|2020-W53-7|2023-W53|Mar-23|Mär '23",
    "moment": "2023-03-15T10:30:15.5Z|2023-03-15T10:30+02:00|2023-03-15T10|2023-03-15 1030"
    "|15/03/2023 10:30 pm|15 Mar 2023, 12:05 a.m.|2023-03-15 10:30 UTC|10:30|04/03/2023 9:00 -0130",
    "island": " dream |BISCOE|Paris||n/a|L’Île|constructor|1",
    "member": "Y|TRUE|wahr|non|0|1.0|maybe|",
    "grade": "1,50|01.5|2.0|7|yes",
    "review": "NOT good!|zzz||n/a",
}
# One cell may settle how another is written.
TOGETHER = [
    {"bill": "39,1", "mass": "3.750"},
    {"bill": "39.1", "mass": "3,750"},
    {"bill": "39,1", "ratio": "0.4", "mass": "3.750"},
    {"day": "04/03/2023", "moment": "03/15/2023 10:30"},
    dict.fromkeys(USUAL, ""),
]
ASK = """(rows) => Promise.all(rows.map((row) => model.predict(row).then(
    ({ probabilities, notes }) => ({ probabilities, notes }),
    ({ notes }) => ({ notes }),
)))"""


def write_table(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """An untrained linear model, whose answer moves with every feature."""
    random, folder = np.random.default_rng(0), tmp_path_factory.mktemp("form")
    first = np.datetime64("2022-01-01")
    rows = [
        {
            "bill": f"{random.uniform(32, 59):.1f}",
            "mass": random.integers(2700, 6300),
            "price": f"${random.uniform(5, 20):.2f}",
            "share": f"{random.integers(20, 70)}%",
            "ratio": f"{random.uniform(0.2, 0.7):.2f}",
            "weight": f"{random.uniform(3, 9):.1f} kg",
            "lead": random.choice(["<1.0", f"{random.uniform(1, 9):.2f}"]),
            "fans": f"{random.uniform(1, 900):.1f}{random.choice(['K', 'M'])}",
            "day": f"{(first + random.integers(700)).item():%d/%m/%Y}",
            "moment": first + np.timedelta64(random.integers(1_000_000), "m"),
            "island": random.choice(["Dream", "Biscoe", "L'Île"]),
            "member": random.choice(["yes", "no"]),
            "grade": random.choice(["1.5", "2", "1"]),
            "review": " ".join(random.choice(["very", "good", "not", "bad", "slow", "fine"], 8)),
            "kind": random.choice(["Adelie", "Gentoo", "Chinstrap"]),
        }
        for _ in range(200)
    ]
    write_table(folder / "train.csv", rows)
    with working_in(folder):
        gl.seed(0)
        types = {"grade": "category", "review": "text"}
        data = gl.data.table("train.csv", "kind", types=types, missing=["n/a", "-999"])
        assert [column.name for column in data.preprocessing.columns] == list(USUAL)
        model = nn.Linear(data.preprocessing.features, 3)
        gl.save(model, "model", preprocessing=data.preprocessing)
        succeed("convert model web --to web")
    return folder


def command_line_s(folder, row):
    """Each label's probability, or None if the row is refused; and the notes or the refusal."""
    write_table(folder / "row.csv", [{"id": "a", **row}])
    with working_in(folder):
        result = run("predict model row.csv --probabilities")
    lines = [gist(line) for line in result.err.splitlines() if re.search("column '", line)]
    if result.code:
        return None, lines
    (answer,) = csv.DictReader(io.StringIO(result.out))
    return {x: float(answer[f"probability_{x}"]) for x in ("Adelie", "Chinstrap", "Gentoo")}, lines


def gist(message):
    """Its first sentence, less the place in a file. Remedies name flags, which a form lacks."""
    message = message.removeprefix("Error: ").replace(", row 2 of row.csv", "")
    return re.split(r"\. [A-Z]|\.$", message.replace("an empty cell in", "'' in"))[0].replace(
        '"', "'"
    )


def open_form(page, folder):
    page.goto((folder / "web" / "index.html").as_uri())
    page.wait_for_selector("#prediction")


@pytest.mark.filterwarnings("ignore:.*far outside")
def test_an_ensemble_s_targets_and_intervals_are_those_of_python(page, tmp_path):
    random = np.random.default_rng(0)
    size = random.uniform(1, 9, 500)
    table = {
        "size": size,
        "town": [f"Town {n}" for n in random.integers(15, size=500)],
        "price": size * random.exponential(size=500),
        "kind": np.where(size < 5, "small", "big"),
    }
    with working_in(tmp_path):
        recipe = gl.table_recipe(gl.data.table(table, ["price", "kind"], validation=0.5))
        recipe.fit(steps=8, progress=False)
        gl.save(recipe.model, "model")
        succeed("convert model web --to web")
        rows = [{"size": size, "town": "Town 3"} for size in (0.5, 4.0, 5.5, 12.0)]
        expected = gl.predict(recipe.model, rows, details=True)
    page.goto((tmp_path / "web" / "index.html").as_uri())
    page.wait_for_selector(".prediction")
    assert "90% interval" in page.inner_text("#answer")
    for at, row in enumerate(rows):
        answer = page.evaluate("(row) => model.predict(row)", row)
        price, kind = answer["targets"]["price"], answer["targets"]["kind"]
        assert answer["prediction"] == pytest.approx(expected.answers[at].tolist(), abs=1e-3)
        np.testing.assert_allclose(price["interval"], expected.intervals[at, 0], atol=1e-3)
        np.testing.assert_allclose(kind["probabilities"], expected.probabilities[at], atol=1e-3)


def test_the_module_reads_each_cell_as_the_command_line_does(page, exported):
    changes = [{name: cell} for name, cells in CELLS.items() for cell in cells.split("|")]
    changes += TOGETHER
    open_form(page, exported)
    labels = page.evaluate("model.task.labels")
    answers = page.evaluate(ASK, [USUAL | change for change in changes])
    differences, refusals = [], 0
    for change, answer in zip(changes, answers, strict=True):
        expected, told = command_line_s(exported, USUAL | change)
        notes = [gist(note["text"]) for note in answer["notes"]]
        shares = answer.get("probabilities")
        refusals += expected is None
        if expected is None or shares is None:
            agree = expected is shares
        else:
            agree = np.allclose(shares, [expected[x] for x in labels], rtol=0, atol=1e-5)
        if not agree or notes != told:
            differences.append((change, expected, told, shares, notes))
    assert not differences, "\n".join(map(str, differences))
    assert 10 < refusals < len(changes) / 4


def test_a_number_from_a_program_is_never_read_as_a_spelling(page, exported):
    open_form(page, exported)
    typed, spelt = page.evaluate(
        ASK, [USUAL | {"bill": "39,1", "mass": x} for x in (3.751, "3,7510")]
    )
    assert typed == spelt


def test_the_form_shows_the_answer_and_each_note_beside_its_field_on_a_phone(page, exported):
    page.set_viewport_size(PHONE)
    open_form(page, exported)
    fields = dict(zip(USUAL, page.locator(".field").all(), strict=True))

    def enter(row):
        for name, cell in row.items():
            control = fields[name].locator("input, select, textarea")
            if name in ("island", "member", "grade"):
                control.select_option(cell)
            else:
                control.fill("")
                control.press_sequentially(cell) if name == "bill" else control.fill(cell)

    def is_in_sight(locator):
        box = locator.bounding_box()
        return 0 <= box["y"] <= PHONE["height"] - box["height"]

    enter(USUAL)
    row = dict(USUAL)
    for change in [
        *({"bill": cell} for cell in ("39,1", "391", "-5", "39k", "39")),
        {"island": "(another value)", "day": "04/03/2023"},
        dict.fromkeys(USUAL, ""),
    ]:
        enter(change)
        row |= change
        expected, told = command_line_s(exported, row)
        page.evaluate(ASK, [row])  # answers come in order, so the form has its own by then
        shown = {name: field.locator(".note").all_inner_texts() for name, field in fields.items()}
        assert [gist(text) for texts in shown.values() for text in texts] == told
        assert all(f"column '{name}'" in text for name in shown for text in shown[name])
        if expected is None:
            assert "No answer" in page.inner_text("#answer") and "No" in page.text_content(".brief")
            continue
        label = max(expected, key=expected.get)
        assert page.inner_text("#prediction") == label
        assert page.text_content(".brief").startswith(f"{label} · {expected[label]:.1%}")
        assert page.is_visible("#answer .caution") == bool(told)
        if change.get("bill") in ("391", "-5"):
            answer = page.locator(".brief")
            assert is_in_sight(fields["bill"].locator(".note")) and is_in_sight(answer)
        assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("navigator.gpu.requestAdapter = async () => null", "has WebGPU, but found no graphics"),
        (
            "GPUAdapter.prototype.requestDevice = () => Promise.reject(new Error('It is gone'))",
            "could not be opened (It is gone)",
        ),
        ("delete Navigator.prototype.gpu", "has no WebGPU"),
        (
            "delete Navigator.prototype.gpu;"
            "Object.defineProperty(window, 'isSecureContext', { value: false })",
            "plain http://",
        ),
    ],
    ids=["no adapter", "no device", "no WebGPU", "not secure"],
)
def test_a_page_that_cannot_start_gives_the_real_cause(page, exported, script, cause):
    page.add_init_script(script)
    page.goto((exported / "web" / "index.html").as_uri())
    problem = page.wait_for_selector("#problem").inner_text()
    assert cause in problem and ("recent" in problem) == (cause == "has no WebGPU")
