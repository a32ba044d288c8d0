"""Which rows of a table validate, so that the score foretells that on the rows still to come."""

import datetime
import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from command_line import assert_refused, results, succeed, working_in

import gradloom as gl
from gradloom.data.preprocessing import preprocessing_from_config

FILES = Path(__file__).parents[1] / "files" / "tables"
SHARED = Path(__file__).parents[3] / "shared" / "data"
COUNT = 300

# NumPy takes several times as long over the ensemble.
with_each_network = pytest.mark.parametrize(
    "network", ["mlp", pytest.param("ensemble", marks=pytest.mark.long)]
)


@pytest.fixture(autouse=True)
def workplace(tmp_path):
    with working_in(tmp_path):
        yield


@pytest.fixture
def random():
    return np.random.default_rng(0)


def days(count, form="%Y-%m-%d"):
    start = datetime.date(2020, 1, 1)
    return [(start + datetime.timedelta(n)).strftime(form) for n in range(count)]


def parts(frame, target="y", **options):
    """The data set, and the frame's rows that train and that validate."""
    data = gl.data.table(frame, target, **options)
    return data, *(frame.iloc[x.row_numbers] for x, _ in (data.train, data.validation))


def shuffled(frame):
    return frame.sample(frac=1, random_state=0)


def independent(random, count=COUNT):
    x, z = random.normal(size=(2, count))
    return pd.DataFrame({"x": x, "z": z, "y": x + 0.3 * random.normal(size=count)})


def repeated(random, name, labels, rows=6):
    ids = np.repeat(np.arange(len(labels)), rows)
    frame = independent(random, len(ids)).assign(**{name: np.array(labels)[ids]})
    return frame.assign(y=frame.y + 2 * random.normal(size=len(labels))[ids], who=ids)


def shops_by_day(random, shops=8, count=50):
    frame = repeated(random, "shop", [f"Shop {chr(65 + n)}" for n in range(shops)], count)
    return frame.assign(date=days(count) * shops).drop(columns="who")


# Time.

CLOCKS = {
    "ISO": {"date": days(COUNT)},
    "day first": {"when": days(COUNT, "%d/%m/%Y")},
    "month names": {"Datum": days(COUNT, "%B %d, %Y")},
    "compact": {"d": [int(day) for day in days(COUNT, "%Y%m%d")]},
    "years": {"Year": 2010 + np.arange(COUNT) // 30},
    "year and month": {
        "year": 2020 + np.arange(COUNT) // 120,
        "month": np.arange(COUNT) // 10 % 12,
    },
    "quarters": {"p": [f"{2000 + n // 20}-Q{n // 5 % 4 + 1}" for n in range(COUNT)]},
    "seconds": {"timestamp": 1_600_000_000 + 3600 * np.arange(COUNT)},
    "weeks": {"week": np.arange(COUNT) // 3},
}


@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize("clock", CLOCKS)
def test_rows_in_time_order_validate_on_the_latest(random, clock, step):
    data, train, held_out = parts(independent(random).assign(**CLOCKS[clock])[::step])
    assert train.index.max() < held_out.index.min() and 50 <= len(held_out) <= 75
    assert "Validating on the latest rows by" in data.description


def test_a_target_that_follows_its_neighbours_is_in_time_order(random):
    walk = random.normal(size=COUNT).cumsum()
    wave = np.sin(np.arange(COUNT) / 4) + 0.3 * random.normal(size=COUNT)
    for frame in (
        independent(random).assign(y=walk),
        independent(random).assign(y=np.where(wave > 0, "wet", "dry")),
        pd.DataFrame({"n": np.arange(COUNT), "y": walk}),
        shuffled(pd.DataFrame({"date": days(COUNT), "y": walk})),
    ):
        assert sorted(parts(frame)[2].index) == list(range(240, COUNT))


def test_a_panel_validates_on_the_latest_days_in_any_order(random):
    panel = shops_by_day(random)
    for frame in (panel, panel.sort_values("date"), shuffled(panel), panel[::-1]):
        _, train, held_out = parts(frame)
        assert train.date.max() < held_out.date.min() and held_out.shop.nunique() == 8
    _, train, held_out = parts(panel, ignore="date")
    assert train.date.max() < held_out.date.min()


def test_time_is_an_input_only_where_its_trend_lasts(random):
    frame = independent(random).assign(
        year=1700 + np.arange(COUNT), odometer=np.arange(COUNT) * 7.5
    )

    def inputs(frame, **options):
        return [x.name for x in gl.data.table(frame, "y", **options).preprocessing.columns]

    assert inputs(frame) == ["x", "z"]
    assert "year" in inputs(frame, types={"year": "number"})
    assert "year" in inputs(frame.assign(y=frame.y + 0.02 * frame.year))
    known = gl.data.table(independent(random).assign(date=days(COUNT)), "y").preprocessing
    mondays = known.inputs({"x": [0, 0], "z": [0, 0], "date": ["2020-01-06", "2030-01-07"]})
    np.testing.assert_allclose(mondays[0], mondays[1], atol=1e-5)


@with_each_network
def test_later_rows_get_the_latest_level_or_go_on_with_a_trend(random, network):
    gl.seed(0)
    frame, day = independent(random, 360).assign(date=days(360)), np.arange(360)
    for change in (6.0 * (day >= 255), day / 30):
        table = frame.assign(y=frame.y + change)
        recipe = gl.table_recipe(gl.data.table(table[:COUNT], "y"), network)
        recipe.fit(epochs=50, progress=False)
        later = recipe.model.preprocessing.read(table[COUNT:])
        assert abs((gl.predict(recipe.model, later) - table.y[COUNT:]).mean()) < 0.8


def test_a_refit_that_does_harm_is_undone(random):
    independent(random).assign(week=np.arange(COUNT)).to_csv("t.csv", index=False)
    pd.read_csv("t.csv")[:250].to_csv("early.csv", index=False)
    succeed("train early.csv --target y --model mlp --epochs 10 --out m")
    before = Path("m").read_bytes()
    assert "undone" in succeed("train t.csv --model m --out m --epochs 2 --lr 10").err
    assert Path("m").read_bytes() == before


# Groups and duplicates.


@pytest.mark.parametrize("arrange", [lambda frame: frame, shuffled], ids=["together", "shuffled"])
@pytest.mark.parametrize(
    ("name", "labels"),
    [
        ("customer", [f"C{n:03}" for n in range(50)]),
        ("PatientID", range(1000, 1050)),
        ("subject", range(12)),
        ("contact", [f"p{n}@example.org" for n in range(50)]),
        ("machine", [f"{a}{b}" for a in "ABCDE" for b in "vwxyz"]),
        ("Probe", [f"P-{n}" for n in range(40)]),
    ],
)
def test_rows_that_repeat_a_person_or_a_thing_validate_on_unseen_ones(
    random, name, labels, arrange
):
    frame = arrange(repeated(random, name, labels)).drop(columns="who")
    data, train, held_out = parts(frame)
    assert not set(train[name]) & set(held_out[name]) and len(train) + len(held_out) == len(frame)
    assert name not in [column.name for column in data.preprocessing.columns]
    assert f"unseen values of {name!r}" in data.description


def test_repeated_measurements_are_grouped_with_or_without_a_name(random):
    frame = repeated(random, "patient", [f"P{n}" for n in range(50)])
    visits = frame.assign(day=np.tile(np.arange(6), 50))
    fixed = {name: random.normal(50, 15, 50).round(1)[frame.who] for name in ("a", "b", "c")}
    unnamed = frame.assign(**fixed).drop(columns="patient")
    chicks = visits.assign(chick=visits.who).drop(columns="patient")
    for table in (visits, unnamed, shuffled(unnamed), shuffled(chicks), chicks.drop(columns="day")):
        _, train, held_out = parts(table.drop(columns="who"))
        assert not set(frame.who[train.index]) & set(frame.who[held_out.index])


def test_duplicates_stay_on_one_side(random):
    frame = independent(random)
    copies = pd.concat([frame, frame[:200], frame[:50]])
    for table in (shuffled(copies), copies.sort_index()):
        data, train, held_out = parts(table.assign(id=np.arange(len(table))))
        assert not set(train.index) & set(held_out.index) and 30 < len(held_out) < 80
        assert "at random" in data.notes[0]


def test_independent_rows_are_drawn_at_random_however_they_are_sorted(random):
    frame = independent(random)
    kinds, towns = random.integers(3, size=COUNT), random.integers(25, size=COUNT)
    by_kind = frame.assign(kind=np.array(list("abc"))[kinds], y=frame.y + 3 * kinds)
    by_town = frame.assign(town=[f"Town {n}" for n in towns], y=frame.y + towns)
    classes = frame.assign(y=np.array(list("abc"))[kinds], x=frame.x + 2 * kinds)
    dated = frame.assign(
        date=random.choice(days(900), COUNT), year=random.integers(1990, 2020, COUNT)
    )
    tables = {
        "by target": frame.sort_values("y"),
        "by falling target": dated.sort_values("y", ascending=False),
        "by class": classes.sort_values("y"),
        "by an input": frame.sort_values("x"),
        "a curve": pd.DataFrame({"x": np.arange(COUNT), "y": np.sin(np.arange(COUNT) / 30)}),
        "by a category": by_kind.sort_values("kind"),
        "by a category and the target": by_kind.sort_values(["kind", "y"]),
        "by a dose": frame.assign(dose=kinds, y=frame.y + 3 * kinds).sort_values("dose"),
        "by age": frame.assign(age=towns, y=frame.y + towns).sort_values("age", kind="stable"),
        "a count that ends like a thing": frame.assign(years_with_manager=towns, y=frame.y + towns),
        "towns": by_town,
        "by town": by_town.sort_values("town"),
        "dates in no order": dated,
        "by birth": frame.assign(birth_date=days(COUNT)),
        "coarse": pd.DataFrame({"a": kinds, "b": towns % 4, "y": np.where(kinds, "p", "q")}),
    }
    for name, table in tables.items():
        data, _, held_out = parts(table)
        assert data.notes[0] == "Validating on rows drawn at random." and len(held_out) == 30, name


def test_the_rows_drawn_for_a_seed_never_change():
    frame = pd.DataFrame({"x": np.arange(40) * 17 % 41, "y": np.arange(40) * 7 % 43 / 10})
    assert list(parts(frame, seed=3, types={"x": "number"})[2].index) == [
        9,
        11,
        16,
        18,
        26,
        27,
        29,
        38,
    ]


# What the user asks for.


def test_a_split_can_be_chosen(random):
    panel = shops_by_day(random)
    _, train, held_out = parts(panel, split="group:shop")
    assert not set(train.shop) & set(held_out.shop)
    _, train, held_out = parts(panel, split="random")
    assert held_out.date.min() < train.date.max() and len(held_out) == 40
    _, train, held_out = parts(panel, split="time:z", validation=0.1)
    assert train.z.max() < held_out.z.min() and len(held_out) == 40
    for split, message in {
        "latest": "random, time, time:COLUMN or group:COLUMN",
        "group:shops": "Did you mean 'shop'",
        "time:shop": "no dates or numbers",
        "group:y": "is the target",
    }.items():
        with pytest.raises(gl.GradloomError, match=message):
            gl.data.table(panel, "y", split=split)


def test_a_file_can_validate(random):
    own, other = independent(random), independent(random, 40)
    own.to_csv("own.csv", index=False)
    other.to_csv("other.csv", index=False)
    line = "train own.csv --target y --epochs 2 --validation-data"
    score = results(f"{line} other.csv --out m")["val_r2"]
    assert score == pytest.approx(results("evaluate m other.csv")["r2"], rel=1e-4)
    assert "was trained on about 300" in succeed("evaluate m own.csv").err
    data = gl.data.table(own, "y", validation_data=pd.concat([other, own[:5]]))
    assert (len(data.train[1]), len(data.validation[1])) == (COUNT, 40)
    assert_refused(f"{line} own.csv", "every row of own.csv", Path())
    assert_refused(f"{line} other.csv --split random", "Leave out --validation and --split", Path())


# Training further.


def stored(preprocessing):
    return preprocessing_from_config(json.loads(json.dumps(preprocessing.to_config())))


@pytest.mark.parametrize("kind", ["independent", "groups", "coarse"])
def test_training_further_never_validates_on_trained_rows(random, kind):
    frame = independent(random, 420)
    if kind == "groups":
        frame = repeated(random, "user", [f"U{n}" for n in range(70)]).drop(columns="who")
    if kind == "coarse":
        frame = frame.assign(x=frame.x.round(), z=frame.z.round())
    data, train, _ = parts(frame[:COUNT])
    trained = set(train.index)
    for later in (frame[:COUNT], frame[: COUNT + 1], shuffled(frame[20:360]), frame[::-1]):
        data, train, held_out = parts(later, preprocessing=stored(data.preprocessing), seed=5)
        assert len(held_out) >= 15 and not trained & set(held_out.index)
        trained |= set(train.index)


def test_an_older_model_s_rows_are_known_at_the_start_of_a_longer_table(random):
    frame = independent(random)
    data, train, _ = parts(frame[:-3])
    config = data.preprocessing.to_config()
    config["split"] = {name: config["split"][name] for name in ("fraction", "seed", "fingerprint")}
    older = preprocessing_from_config(config)
    assert older.to_config() == config
    assert not set(train.index) & set(parts(frame, preprocessing=older)[2].index)
    assert "does not say which rows" in parts(frame[5:], preprocessing=older)[0].description


@with_each_network
def test_the_model_learns_the_latest_rows_after_they_have_given_the_score(random, network):
    frame = independent(random, 340).assign(week=np.arange(340))
    frame["z"] = np.where(frame.week < 240, "old", random.choice(["old", "new"], 340))
    frame["y"] += 5 * (frame.z == "new")
    recipe = gl.table_recipe(gl.data.table(frame[:COUNT], "y"), network)
    for _ in range(2):
        assert max(recipe.fit(epochs=15, progress=False)["val_r2"]) < 0.3
        errors = gl.predict(recipe.model, frame[COUNT:]) - frame.y[COUNT:]
        assert errors.abs().mean() < 0.7 and "from before" in recipe.notes[-1]
    known = stored(recipe.model.preprocessing)
    assert list(parts(frame, preprocessing=known)[2].index) == list(range(COUNT, 340))
    assert parts(frame[100:], preprocessing=known)[2].index.min() >= COUNT
    with pytest.raises(gl.GradloomError, match="none is left to validate on"):
        gl.data.table(frame[:COUNT], preprocessing=known)


# The command line.


@with_each_network
def test_a_walk_s_score_is_that_of_its_latest_days_from_before_the_refit(network):
    trained = succeed(
        f"train {FILES}/walk.csv --target price --epochs 30 --out m --report r.html --json",
        f"--model={network}",
    )
    score = json.loads(trained.out)["val_r2"]
    assert score < 0.45 and results(f"evaluate m {FILES}/walk_next.csv")["r2"] < 0.3
    evaluated = succeed(f"evaluate m {FILES}/walk.csv --json")
    assert json.loads(evaluated.out)["r2"] == pytest.approx(score, rel=1e-4)
    for text in trained.err, evaluated.err, Path("r.html").read_text(encoding="utf-8"):
        assert "from before the model went on to learn from the latest rows" in text


@with_each_network
def test_the_score_is_that_for_new_customers(network):
    line = f"train {FILES}/groups.csv --target churned --model {network} --epochs 30 --out m"
    score = results(line)["val_accuracy"]
    assert score <= results(f"evaluate m {FILES}/groups_new.csv")["accuracy"] + 0.15


@pytest.mark.skipif(not SHARED.exists(), reason="needs pollution.csv in shared/data")
@with_each_network
def test_the_score_for_pollution_foretells_the_last_year_s(network):
    frame = pd.read_csv(SHARED / "pollution.csv")
    cut = len(frame) * 4 // 5
    frame[:cut].to_csv("early.csv", index=False)
    frame[cut:].to_csv("late.csv", index=False)
    line = f"train early.csv --target pm2.5 --model {network} --epochs 6 --out m --device cpu"
    score = results(line)["val_r2"]
    later = results("evaluate m late.csv --device cpu")["r2"]
    assert later >= 0.5 and score <= later + 0.15


def test_shops_get_a_score_for_known_ones_and_one_for_unseen_ones(random):
    shops_by_day(random).to_csv("shops.csv", index=False)
    trained = succeed("train shops.csv --target y --model mlp --epochs 10 --json")
    scores = json.loads(trained.out)
    assert scores["val_r2"] > 0.9 and scores["val_r2_unseen"] < 0.7
    assert f"For unseen ones, R² is {scores['val_r2_unseen']:.4f}" in trained.err


def test_a_column_that_gives_the_target_away_is_named(random):
    told = succeed(f"train {FILES}/leak.csv --target churned --steps 1").err
    assert "'status' alone gives the target away" in told and "'age' alone" not in told
    frame = independent(random)
    has_left = frame.y > 0
    for table in (
        frame.assign(leak=frame.y * 1.2 + 7),
        frame.assign(y=has_left, leak=np.where(has_left, random.random(COUNT), np.nan)),
        frame.assign(y=has_left, leak=frame.y),
    ):
        assert re.findall("'(.*)' alone", gl.data.table(table, "y").description) == ["leak"]


def test_the_interval_is_near_the_bootstrap_s(random):
    recipe = gl.table_recipe(gl.data.table(independent(random, 600), "y", validation=0.5), "mlp")
    recipe.fit(epochs=5, progress=False)
    told = [float(x) for x in re.search(r"is (\S+) to (\S+)\.$", recipe.notes[-1]).groups()]
    truth = recipe.dataset.preprocessing.answers(recipe.dataset.validation[1])
    errors = gl.predict(recipe.model, recipe.dataset.validation) - truth
    draws = random.integers(len(truth), size=(2000, len(truth)))
    scores = 1 - np.square(errors[draws]).mean(1) / truth[draws].var(1)
    np.testing.assert_allclose(told, np.quantile(scores, [0.025, 0.975]), atol=0.006)
