"""`gl.explain` and `gradloom explain`, on tables whose causes are known."""

import numpy as np
import pandas as pd
import pytest
from browser import chromium, page  # noqa: F401
from command_line import results, run, succeed

import gradloom as gl
from gradloom import nn

# ruff: noqa: F811 (a fixture's name is repeated)


def synthetic(rows, seed=0):
    random = np.random.default_rng(seed)
    strong, weak, *noise = random.normal(size=(6, rows))
    shop = random.choice(["north", "south", "<b>west</b>"], rows)
    columns = {"echo": strong + 0.3 * noise[0], "noise": noise[1], "static": noise[2]}
    columns |= {"weak": weak, "shop": shop, "strong": 100 + 10 * strong}
    y = 3 * strong + 0.5 * weak + 2 * (shop == "north") + 0.3 * noise[3]
    return pd.DataFrame(columns | {"y": y})


@pytest.fixture
def leaning(tmp_path, monkeypatch):
    """A linear model that leans on `echo`, which only follows `strong`, more than on `weak`."""
    monkeypatch.chdir(tmp_path)
    gl.use_device("reference")
    (table := synthetic(1500)).to_csv("table.csv", index=False)
    data = gl.data.table(table, "y", split="random")
    x, y = map(np.asarray, data.train)
    weights = np.linalg.lstsq(x, y, rcond=None)[0].T
    weights[0, 0] += 0.25
    weights[0, -1] -= 0.25
    model = nn.Linear(x.shape[1], 1, bias=False)
    model.weight.assign(weights)
    gl.save(model, "model", preprocessing=data.preprocessing)
    return gl.load("model"), table


def test_causes_come_before_a_column_that_follows_one(leaning):
    model, table = leaning
    columns = {x.name: x for x in gl.explain(model, table).columns}
    assert [*columns][:4] == ["strong", "shop", "weak", "echo"]
    assert columns["echo"].importance > columns["weak"].importance
    assert [name for name, x in columns.items() if x.is_redundant] == ["echo"]
    assert columns["noise"].importance < 0.001
    slope = np.polyfit(columns["weak"].values, columns["weak"].predictions, 1)[0]
    assert slope == pytest.approx(0.5, abs=0.03)
    by_shop = dict(zip(columns["shop"].values, columns["shop"].predictions, strict=True))
    assert by_shop["north"] - by_shop["south"] == pytest.approx(2, abs=0.1)
    assert gl.explain(model, table.drop(columns="y")).columns[0].name == "strong"


@pytest.mark.long
@pytest.mark.parametrize("is_classes", [False, True])
def test_the_default_model_s_causes_come_first(is_classes):
    gl.use_device("cpu")
    gl.seed(0)
    table = synthetic(2000, seed=1)
    table["y"] = np.where(table["y"] > 0.5, "high", "low") if is_classes else table["y"]
    recipe = gl.table_recipe(gl.data.table(table, "y"))
    recipe.fit(progress=False)
    names = [x.name for x in gl.explain(recipe.model, table).columns]
    assert set(names[:3]) == {"strong", "shop", "weak"}, names


def test_the_command_prints_and_draws_them(leaning, page, tmp_path):
    assert results("explain model table.csv --device reference")["columns"][0]["name"] == "strong"
    lines = succeed("explain model table.csv --device reference --report why.html").out.splitlines()
    assert lines[0].startswith("strong") and "other columns tell the same" in lines[3]
    page.goto((tmp_path / "why.html").as_uri())
    assert page.locator(".importances td:first-child").all_inner_texts()[:2] == ["strong", "shop"]
    assert page.locator(".effects polyline").count() >= 2
    assert "<b>west</b>: " in "".join(page.locator(".effects title").all_text_contents())
    gl.save(nn.Linear(2, 1), "bare")
    assert run("explain bare table.csv").code != 0
