"""A few lines of Python train what `gradloom train` does."""

import json
from pathlib import Path

import numpy as np
import pytest
from command_line import results, succeed, working_in
from picture_samples import colour_folder

import gradloom as gl
from gradloom import nn
from gradloom.backends import choice

RHYME = "warp and weft, the shuttle flies; "
TINY = {"layers": 1, "heads": 2, "width": 8}


@pytest.fixture(autouse=True)
def folder(tmp_path):
    with working_in(tmp_path):
        Path("notes.txt").write_text(RHYME * 12)
        yield tmp_path


def as_flags(keywords):
    return " ".join(f"--{name.replace('_', '-')} {value}" for name, value in keywords.items())


def assert_trains_like(line, make_recipe, **run):
    """The two model files are equal, so they also have the same layers and preprocessing."""
    succeed(f"train {line} {as_flags(run)} --out typed")
    gl.seed(0)
    recipe = make_recipe()
    recipe.fit(progress=False, **run)
    gl.save(recipe.model, "written")
    assert Path("written").read_bytes() == Path("typed").read_bytes()
    return recipe


def write_table(name="t.csv", rows=60, start=0):
    x = np.random.default_rng(start).normal(size=(rows, 2))
    Path(name).write_text("a,b,y\n" + "".join(f"{a:.4f},{b:.4f},{a - b:.4f}\n" for a, b in x))


@pytest.mark.parametrize(("steps", "dropout"), [(3, 0.0), (12, 0.1)])
def test_text(steps, dropout):
    recipe = assert_trains_like(
        f"notes.txt {as_flags(TINY)}", lambda: gl.text_recipe("notes.txt", **TINY), steps=steps
    )
    assert recipe.model.dropout == dropout and f"dropout {dropout:g}" in recipe.description


def test_a_text_data_set_and_a_trained_model():
    assert_trains_like(
        f"notes.txt {as_flags(TINY)} --context 8 --tokenizer words",
        lambda: gl.text_recipe(gl.data.text("notes.txt", context=8, tokenizer="words"), **TINY),
        steps=3,
        lr=0.01,
    )
    Path("typed").rename("first")
    assert_trains_like(
        "notes.txt --model first", lambda: gl.text_recipe("notes.txt", gl.load("first")), epochs=1
    )


@pytest.fixture
def published():
    tokenizer = gl.data.SubwordTokenizer.from_text(RHYME * 9, vocab_size=260)
    model = gl.models.Llama(tokenizer.vocab_size, context=64, layers=1, heads=2, width=8)
    model.preprocessing = tokenizer
    gl.export_huggingface(model, "llama")
    config = Path("llama/tokenizer_config.json")
    settings = json.loads(config.read_text()) if config.exists() else {}
    config.write_text(json.dumps(settings | {"eos_token": ";"}))
    chats = [{"prompt": f"say {number}", "completion": "weft"} for number in range(12)]
    Path("chats.jsonl").write_text("\n".join(map(json.dumps, chats)))
    return "llama"


@pytest.mark.parametrize("data", ["notes.txt", "chats.jsonl"])
@pytest.mark.parametrize("options", [{}, {"lora": 2, "micro_batch": 2, "context": 48}])
def test_fine_tuning(published, data, options):
    assert_trains_like(
        f"{data} --model {published} {as_flags(options)}",
        lambda: gl.fine_tuning_recipe(data, published, **options),
        steps=2,
    )


def test_fine_tuning_on_data_sets(published):
    def on_chats():
        model = gl.fine_tuning_recipe("chats.jsonl", published).model  # which gets a template
        return gl.fine_tuning_recipe(gl.data.chats("chats.jsonl", model.preprocessing), model)

    def on_text():
        model = gl.load(published)
        data = gl.data.text("notes.txt", context=8, tokenizer=model.preprocessing)
        return gl.text_recipe(data, model)

    assert_trains_like(f"chats.jsonl --model {published}", on_chats, steps=2)
    assert_trains_like(f"notes.txt --model {published} --context 8", on_text, steps=2)


def test_a_table_and_then_more_rows():
    write_table()
    assert_trains_like(
        "t.csv --target y", lambda: gl.table_recipe(gl.data.table("t.csv", "y")), steps=20
    )
    Path("typed").rename("first")
    write_table("more.csv", start=1)

    def further():
        model = gl.load("first")
        return gl.table_recipe(gl.data.table("more.csv", preprocessing=model.preprocessing), model)

    assert_trains_like("more.csv --model first", further, steps=5, lr=0.001)


@pytest.mark.parametrize("network", ["cnn", "mlp"])
def test_pictures(folder, network):
    colour_folder(folder / "flags", {"red": 6, "blue": 6})
    assert_trains_like(
        f"flags --model {network} --image-size 8",
        lambda: gl.image_recipe(gl.data.images("flags", size=8), network),
        epochs=2,
    )


def test_starting_weights_that_validate_better_are_kept(published):
    start = gl.load(published).state_dict()

    def is_unchanged(**options):
        recipe = gl.fine_tuning_recipe("notes.txt", published)
        recipe.fit(steps=2, lr=30.0, progress=False, **options)
        now = recipe.model.state_dict()
        same = all(np.array_equal(start[name].numpy(), now[name].numpy()) for name in start)
        assert same == any("keep_trained=True" in note for note in recipe.notes)
        return same

    assert is_unchanged() and is_unchanged(metrics=[])
    assert not is_unchanged(keep_trained=True)


def test_a_resumed_run_keeps_its_precision(monkeypatch):
    def fit():
        gl.seed(0)
        recipe = gl.text_recipe("notes.txt", **TINY)
        return recipe.fit(steps=2, checkpoint="run", progress=False)

    line = f"train notes.txt {as_flags(TINY)} --steps 2 --out m"
    with monkeypatch.context() as patch:
        patch.setattr(Path, "unlink", lambda *_, **__: None)  # so that the checkpoint stays
        typed, written = results(line), fit()
    monkeypatch.setattr(type(choice.current_device()), "precisions", ("bf16", "f32"))
    assert results(f"{line} --resume")["val_loss"] == typed["val_loss"]
    assert fit() == written


def test_the_json_of_a_table_s_run_has_the_interval_that_is_told():
    write_table()
    result = succeed("train t.csv --target y --steps 30 --json")
    found = json.loads(result.out)
    told = result.err.partition("validation R² is ")[2].splitlines()[0].rstrip(".").split(" to ")
    assert found["val_r2_low"] < found["val_r2"] < found["val_r2_high"]
    assert [found["val_r2_low"], found["val_r2_high"]] == pytest.approx(
        [float(x) for x in told], abs=0.006
    )


def test_a_softmax_in_a_nested_sequential_is_not_applied_twice():
    x = np.random.default_rng(0).normal(size=(40, 3)).astype("f4")
    np.savez("a.npz", x=x, y=x.argmax(1))
    layer = nn.Linear(3, 3)
    gl.save(nn.Sequential(nn.Flatten(), nn.Sequential(layer, nn.Softmax())), "nested")
    expected = gl.evaluate(layer, (x, x.argmax(1)), loss=nn.functional.cross_entropy)["loss"]
    assert results("evaluate nested a.npz")["loss"] == pytest.approx(expected, rel=1e-5)


def test_mistakes_are_named(published):
    write_table()
    write_table("other.csv", start=1)
    characters = gl.data.text("notes.txt", context=8)
    trained = gl.table_recipe(gl.data.table("t.csv", "y")).model
    mistakes = {
        "another tokenizer": lambda: gl.fine_tuning_recipe(characters, published),
        "has its tokenizer already": lambda: gl.text_recipe(characters, tokenizer="bpe"),
        "has a context of 8": lambda: gl.text_recipe(characters, context=4),
        "has its shape already": lambda: gl.text_recipe("notes.txt", published, width=8),
        "at most 64 tokens": lambda: gl.fine_tuning_recipe("notes.txt", published, context=65),
        "path of a text file": lambda: gl.text_recipe([b"a text"]),
        "Leave one out": lambda: gl.text_recipe(characters, **TINY).fit(epochs=1, steps=1),
        "lr is a number above 0": lambda: gl.text_recipe(characters, **TINY).fit(lr=0),
        "preprocessing=": lambda: gl.table_recipe(gl.data.table("other.csv", "y"), trained),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(gl.GradloomError, match=message):
            mistake()
