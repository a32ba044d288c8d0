"""Text and chats as people have them: several files, folders and tables. And packed chats."""

import json
from pathlib import Path

import numpy as np
import pytest
from command_line import results, run, succeed, working_in
from published import write_tiny
from small_runs import on_reference  # noqa: F401

import gradloom as gl
from gradloom.data.text.chat_file import read_chats
from gradloom.errors import DataError
from gradloom.nn import functional as F
from gradloom.recipes.overrides import Overrides

PAIRS = [(f"say {n}, please", f'one "two"\nthree 00{n}') for n in range(6)]
SMALL = "--layers 1 --width 8 --heads 2 --context 4 --steps 1"


@pytest.fixture(scope="module", autouse=True)
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    write_tiny(folder / "llama", "llama")
    with working_in(folder):
        write("docs/b.md", "second " * 9)
        write("docs/a.TXT", "first " * 9 + "\r\n", "utf-16")
        write("docs/more/c.txt", "caf\xe9 " * 9, "cp1252")
        for name in "docs/.hidden.txt", "docs/.git/x.txt", "docs/scan.pdf":
            write(name, "unread")
        write("docs/empty.txt", "\ufeff\n")
        write("qa.json", json.dumps([{"question": q, "answer": a} for q, a in PAIRS]))
        write("qa.csv", table(["Question", "Answer"], PAIRS))
        yield folder


def write(name, text, encoding="utf-8"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(text.encode(encoding))
    return name


def table(header, rows, delimiter=","):
    quoted = (('"' + cell.replace('"', '""') + '"' for cell in row) for row in [header, *rows])
    return "".join(delimiter.join(row) + "\r\n" for row in quoted)


def whole_text(data):
    return data.preprocessing.decode(np.concatenate([data.train.tokens, data.validation.tokens]))


def tokens_of(source):
    file = read_chats(source, gl.load("llama").preprocessing, 128)
    return [chat.tokens.tolist() for chat in file.train + file.held_out]


def test_a_folder_is_its_documents_in_the_order_of_their_names():
    texts = "first " * 9, "second " * 9, "caf\xe9 " * 9
    assert whole_text(gl.data.text("docs", context=4)) == "\n\n".join(texts)
    listed = gl.data.text(
        ["docs/b.md", "docs"], context=4, tokenizer=gl.load("llama").preprocessing
    )
    assert whole_text(listed) == "<|end|>".join(texts[at] for at in (1, 0, 2))
    said = succeed(f"train docs {SMALL}").err
    assert "Documents read: 3" in said and "1 (scan.pdf)" in said and "1 (empty.txt)" in said


def test_the_commands_take_several_files():
    trained = results(f"train docs/a.TXT docs/b.md {SMALL} --out m")
    assert results("evaluate m docs/a.TXT docs/b.md")["loss"] == pytest.approx(trained["val_loss"])
    assert "all are text" in run("train docs/b.md qa.csv").err
    assert "would overwrite" in run("train docs/a.TXT docs/b.md --out docs/b.md --force").err
    assert "docs/b.md?" in run("train docs/a.TXT docs/b.mb").err
    with pytest.raises(DataError, match="has no text"):
        gl.data.text(Path(write("scans/x.pdf", "unread")).parent)


def test_a_table_gives_the_chats_that_its_records_give():
    expected, reversed_pairs = tokens_of("qa.json"), [pair[::-1] for pair in PAIRS]
    numbered = [(str(n), a, q) for n, (q, a) in enumerate(PAIRS)]
    for source in (
        "qa.csv",
        write("other.csv", table(["Frage", "Antwort"], PAIRS, ";"), "utf-16"),
        write("reversed.tsv", table(["Answer", "Asked"], reversed_pairs, "\t")),
        write("wide.csv", table(["id", "Response", "Prompt"], numbered)),
        write("gap.csv", table(["question", "answer"], [*PAIRS[:3], ("", "stray"), *PAIRS[3:]])),
        {"q": [q for q, _ in PAIRS], "a": [a for _, a in PAIRS]},
        json.loads(Path("qa.json").read_text()),
    ):
        assert tokens_of(source) == expected
    assert sorted(tokens_of(["qa.csv", "qa.json"])) == sorted(expected * 2)
    with pytest.raises(DataError, match="Call two of them question and answer"):
        tokens_of(write("unclear.csv", table(["id", "x", "y"], numbered)))


def test_a_table_is_chats_only_for_a_language_model():
    trained = results("train qa.csv --model llama --lora 2 --steps 1 --out tuned")
    assert results("evaluate tuned qa.json")["loss"] == pytest.approx(trained["val_loss"], 1e-5)
    write("bare.csv", table(PAIRS[0], PAIRS[1:]))
    assert "5 chats" in succeed("train bare.csv --model tuned --header-row 0 --steps 1").err
    assert "--target" in run("train qa.csv").err


def test_packed_chats_have_the_loss_and_the_gradients_of_padded_ones():
    lengths = np.random.default_rng(0).integers(1, 30, 40).tolist()
    records = [{"prompt": "#" * (31 - n), "completion": "%" * (n // 2 + 1)} for n in lengths]
    records[0]["prompt"] *= 20
    job = gl.fine_tuning_recipe(records, "llama").job(Overrides(batch_size=6))
    model, file = job.model, job.dataset.file
    gl.seed(1)
    packed = list(job.dataset.train)
    gl.seed(1)
    padded = list(file.dataset(model.preprocessing, 6).train)
    assert sum(y[..., 0].size for _, y in packed) < 0.7 * sum(y.size for _, y in padded)
    (inputs, targets), (x, y) = next(
        x for x in zip(packed, padded, strict=True) if x[0][1].ndim == 3
    )
    assert len(targets) < len(y)
    losses = [F.cross_entropy(model(x[at : at + 1]), y[at : at + 1]) for at in range(6)]
    expected, found = sum(losses) / 6, job.loss(model(*inputs), gl.tensor(targets))
    assert found.item() == pytest.approx(expected.item(), 1e-5)
    parameters = model.parameters()
    for ours, theirs in zip(gl.grad(found, parameters), gl.grad(expected, parameters), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)
    right = (model(x).numpy().argmax(-1) == y)[y >= 0].mean()
    assert job.metric_function(model(*inputs), gl.tensor(targets)).item() == pytest.approx(right)
