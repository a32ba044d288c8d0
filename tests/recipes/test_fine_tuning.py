"""Fine-tuning: recomputation, the chats' mask, memory, and the commands."""

import dataclasses
import io
import json
import re

import hardware
import numpy as np
import pytest
from command_line import assert_refused, results, run, succeed, working_in
from conftest import require
from oracle import integers
from published import END, on_fast_devices, their_logits, theirs, torch, write_tiny
from sample_data import SHAKESPEARE

import gradloom as gl
from gradloom import optim
from gradloom.backends.choice import current_device
from gradloom.backends.pool import block_size
from gradloom.compiler.pipeline import make_plan
from gradloom.data.text.chat_encoding import IGNORED, encode_chat
from gradloom.data.text.chat_file import chats, read_chats
from gradloom.errors import DataError, OutOfMemoryError, UsageError
from gradloom.models import GPT, Llama
from gradloom.models.language_model import lora
from gradloom.nn import functional as F
from gradloom.nn import initial
from gradloom.recipes.memory import fit_into_memory, step_memory


def exchange(*contents):
    roles = ("user", "assistant")
    return [{"role": roles[at % 2], "content": text} for at, text in enumerate(contents)]


def lines(conversations):
    return "".join(json.dumps({"messages": x}, ensure_ascii=False) + "\n" for x in conversations)


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuning")
    write_tiny(folder / "llama", "llama", "bfloat16")
    write_tiny(folder / "gpt2", "gpt2")
    (folder / "gpt2/tokenizer_config.json").write_text('{"eos_token": "<|end|>"}')
    (folder / "notes.txt").write_text("one two three four five, " * 60)
    talks = [exchange("say " * (n % 7 * 6 + 1), "hello" if n else "hello two") for n in range(22)]
    (folder / "chats.jsonl").write_text(lines(talks))
    return folder


@pytest.fixture(autouse=True)
def folder(made):
    gl.seed(0)
    with working_in(made):
        yield made


def ten_losses_apart(source, ids, rate):
    ours, oracle = gl.load(source, weights="f32").train(), theirs(source)
    step = gl.compile(hardware.training_step(ours, optim.AdamW(ours.parameters(), rate)))
    optimizer, losses = torch.optim.AdamW(oracle.parameters(), rate), []
    for batch in ids:
        tokens = torch.tensor(batch, dtype=torch.long)
        loss = oracle(tokens, labels=tokens).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(abs(step(batch[:, :-1], batch[:, 1:]).item() - loss.item()))
    return max(losses)


@pytest.mark.parametrize("source", ["gpt2", "llama"])
def test_ten_steps_have_pytorchs_losses(source):
    assert ten_losses_apart(source, integers(0, 20, 10, 2, 12), 1e-3) < 1e-4


@on_fast_devices
def test_adapters_over_packed_weights_get_the_same_gradients_when_recomputed(device):
    def gradients(weights, recomputes):
        gl.seed(0)
        gl.save(lora(Llama(20, 8, 2, 2, 16, key_heads=1, weights="int8"), 2), "adapted")
        model = gl.load("adapted", weights=weights)
        model.recomputes = recomputes
        trained = [x for x in model.parameters() if x.requires_grad]
        for parameter in trained:
            parameter.assign(np.random.default_rng(0).normal(0, 0.2, parameter.shape))
        ids = integers(0, 20, 2, 8)
        found = gl.compile(lambda: gl.grad(F.cross_entropy(model(ids), ids), trained))()
        return np.concatenate([x.numpy().ravel() for x in found])

    found = gradients("int8", True)
    gl.use_device("reference")
    expected = gradients("f32", False)
    np.testing.assert_allclose(found, expected, atol=1e-4 * np.abs(expected).max())


def test_the_command_trains_adapters_over_4_bits(tmp_path):
    flags = f"--lora 2 --weights q4 --steps 2 --context 8 --device reference --out {tmp_path}/m"
    succeed(f"train notes.txt --model llama {flags}")
    model = gl.load(tmp_path / "m")
    assert (model.weights, model.lora_rank) == ("q4", 2)
    with pytest.raises(gl.errors.UsageError, match="Add --lora"):
        gl.fine_tuning_recipe("notes.txt", "llama", weights="q4")


@pytest.mark.long
def test_recomputation_in_16_bits_stays_near_the_float32_gradients(device):
    model, ids = Llama(20, 32, 2, 2, 32), integers(0, 20, 2, 32)

    def gradients(precision):
        run = gl.compile(precision=precision)(
            lambda: gl.grad(F.cross_entropy(model(ids), ids), model.parameters())
        )
        return np.concatenate([x.numpy().ravel() for x in run()])

    expected = gradients("f32")
    model.recomputes = True
    for precision in current_device().precisions:
        assert np.linalg.norm(gradients(precision) - expected) < 2**-6 * np.linalg.norm(expected)


def test_recomputation_gives_every_weight_its_first_and_second_derivatives():
    model, ids = GPT(9, 5, 2, 1, 8), integers(0, 9, 2, 5)

    def derivatives(recomputes):
        model.recomputes = recomputes
        first = gl.grad(F.cross_entropy(model(ids), ids), model.parameters())
        return [*first, *gl.grad(sum((x**2).sum() for x in first), model.parameters())]

    for found, expected in zip(derivatives(True), derivatives(False), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-4)
    model.dropout, model.recomputes = 0.1, True
    with pytest.raises(UsageError, match="dropout=0"):
        model(ids)


def test_training_packed_weights_without_adapters_says_what_moves():
    model = gl.load("llama")
    with pytest.warns(UserWarning, match="only its norms"):
        optim.SGD(model.parameters(), 0.1).minimize(model([[1]]).sum())


def test_the_batch_is_cut_and_then_recomputed_until_it_fits(monkeypatch):
    require("cpu")
    device, model = current_device(), lora(Llama(50, 64, 4, 2, 32, weights="bf16"), 2)
    monkeypatch.setattr(device, "info", dataclasses.replace(device.info, kind="discrete"))
    one, three = (step_memory(model, (n, 64), device, "f32").total for n in (1, 3))

    def fitted(free):
        monkeypatch.setattr(device, "free_memory", lambda: free)
        found = fit_into_memory(model, 6, 64, device, "f32")
        assert found.memory.total < free
        return found.rows, model.recomputes

    assert [fitted(x) for x in (10 * one, 1.4 * three, one)] == [(6, False), (3, False), (2, True)]
    with pytest.raises(OutOfMemoryError, match="shorter --context"):
        fitted(one // 20)


@pytest.mark.webgpu
def test_no_step_is_refused_on_a_guess_of_the_memory(monkeypatch):
    require("webgpu")
    from gradloom.backends.webgpu import device as webgpu

    monkeypatch.setattr(webgpu, "_ASSUMED_MEMORY", 10_000)
    info = dataclasses.replace(current_device().info, kind="discrete")
    card = webgpu.WebGpuDevice(info, current_device().gpu.adapter)
    model = Llama(50, 16, 1, 2, 16)
    found = fit_into_memory(model, 2, 16, card, "f32")
    assert found.memory.total > 10_000 and found.free is None
    assert (found.rows, model.recomputes) == (1, True)
    assert "but fewer are free" in str(card.out_of_memory(1))


def test_only_answers_and_their_end_tokens_are_learnt():
    tokenizer = gl.load("llama").preprocessing
    messages = [{"role": "system", "content": "hello"}, *exchange("hello", "é two", "one", "", "a")]
    tokens, targets = encode_chat(messages, tokenizer)
    assert tokenizer.decode(tokens) + "\n" == tokenizer.chat_text(messages, opens_reply=False)
    assert tokenizer.decode(targets[targets != IGNORED]) == "é two<|end|><|end|>"
    (places,) = np.nonzero(targets != IGNORED)
    assert tokens[places + 1].tolist() == targets[places].tolist() and targets[places[-1]] == END
    assert tokenizer.decode(tokens[: places[0] + 1]).endswith("<|start|>assistant\n")


def test_chats_need_a_template_or_an_end_token(tmp_path):
    model = gl.load("gpt2")
    model.preprocessing.special_tokens.clear()
    gl.save(model, tmp_path / "m")
    assert_refused(f"train chats.jsonl --model {tmp_path}/m", "no end token", tmp_path)


def test_an_answer_with_the_weight_0_is_not_learnt():
    tokenizer, messages = gl.load("llama").preprocessing, exchange("a", "one", "b", "two")
    messages[1]["weight"], messages[3]["weight"] = 0, 1
    _, targets = encode_chat(messages, tokenizer)
    assert tokenizer.decode(targets[targets != IGNORED]) == "two<|end|>"


def test_a_folder_without_a_tokenizer_says_how_to_add_one(tmp_path):
    (write_tiny(tmp_path, "llama") / "tokenizer.json").unlink()
    assert "save_pretrained" in run("generate --prompt a", str(tmp_path)).err


def test_chats_come_in_a_few_lengths_and_truncated_ones_are_counted(tmp_path):
    tokenizer = gl.load("llama").preprocessing
    talks = [exchange("a", "#" * n + "\u2028") for n in range(0, 200, 10)]
    talks.append(exchange("#" * 200, "lost"))
    (tmp_path / "c").write_text("\ufeff" + lines(talks).replace("\n", "\r\n\r\n"), "utf-8")
    data = chats(tmp_path / "c", tokenizer, context=128, batch_size=3)
    cut = sum(len(encode_chat(talk, tokenizer).tokens) > 128 for talk in talks)
    assert "18 chats to train on" in data.description
    assert f"128 tokens: {cut}. Of those, left out because no answer remains: 1" in data.description
    batches = list(data.train)
    assert len(batches) == len(data.train) == 6
    assert {(3, 64), (3, 128)} <= {x.shape for x, _ in batches} <= {(3, 32), (3, 64), (3, 128)}
    learnt = sum(int((targets != IGNORED).sum()) for _, targets in batches)
    assert f"with {learnt:,} tokens of answers" in data.description


def test_chats_may_be_an_array_or_fenced_and_roles_in_any_case(tmp_path):
    tokenizer = gl.load("llama").preprocessing
    talks = [exchange("USER [", "```json"), exchange("a", "b,\n]"), exchange("c", "d")]
    expected = [encode_chat(talk, tokenizer).targets.tolist() for talk in talks]
    for text in (
        json.dumps([{"messages": talk} for talk in talks], indent=2),
        f"```jsonl\n{lines(talks)}```\n",
        lines(talks).replace('"user"', '" User"').replace('"assistant"', '"ASSISTANT"'),
    ):
        (tmp_path / "c").write_text(text)
        file = read_chats(tmp_path / "c", tokenizer, 128)
        assert [chat.targets.tolist() for chat in file.train + file.held_out] == expected


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("{", "not JSON.*at the end"),
        ("# a note\n", "not JSON.*'# a note'"),
        ('{"messages": [\n' + lines([exchange("a", "b")]), "not JSON"),
        ('{"text": "a"}', 'no "messages"'),
        ('{"messages": [{"role": "user", "content": 1}]}', 'no text under "content"'),
        ('{"messages": [{"role": "bot", "content": "a"}]}', "'bot'"),
        (lines([exchange("a")]), "no answer"),
        (lines([exchange("a", "b")]).replace('"b"', '"b", "weight": 0'), "no answer"),
        (lines([exchange("a", "b")]).replace('"b"', '"b", "weight": 0.5'), "0 or 1, not 0.5"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, message):
    (tmp_path / "c").write_text(lines([exchange("a", "b")]) + line)
    with pytest.raises(DataError, match=f"Line 2 .*{message}"):
        chats(tmp_path / "c", gl.load("llama").preprocessing)


@pytest.mark.parametrize("flags", ["llama --lora 4 --lr 0.02", "llama --lr 0.003", "gpt2 --lora 4"])
def test_text_is_learnt_and_handed_to_transformers(flags, tmp_path):
    before = results(f"evaluate {flags.split()[0]} notes.txt")["loss"]
    after = results(f"train notes.txt --context 32 --steps 12 --out {tmp_path}/m --model {flags}")
    assert after["val_loss"] < before
    assert results(f"evaluate {tmp_path}/m notes.txt")["loss"] == pytest.approx(after["val_loss"])
    model, ids = gl.load(tmp_path / "m"), integers(0, 283, 1, 9)
    assert (model.weights == "f32") == ("--lora" not in flags)
    succeed(f"convert {tmp_path}/m {tmp_path}/out --to huggingface")
    np.testing.assert_allclose(their_logits(theirs(tmp_path / "out"), ids), model(ids), atol=5e-5)
    shown = results(f"inspect {tmp_path}/m")
    adapters = shown["trainable"] if "--lora" in flags else 0
    assert shown["parameters"] - adapters == theirs(tmp_path / "out").num_parameters()


@pytest.mark.parametrize("source", ["llama", "gpt2"])
def test_chats_are_learnt_and_the_command_answers(source, tmp_path, monkeypatch):
    trained = results(
        f"train chats.jsonl --model {source} --steps 60 --lr 0.005 --out {tmp_path}/m"
    )
    evaluated = results(f"evaluate {tmp_path}/m chats.jsonl")
    assert evaluated["loss"] == pytest.approx(trained["val_loss"], abs=1e-5)
    monkeypatch.setattr("sys.stdin", io.StringIO("say \n\n/exit\nunread\n"))
    assert succeed(f"chat {tmp_path}/m --temperature 0 --weights int8").out == "hello\n"


@pytest.mark.parametrize("data", ["chats.jsonl", "notes.txt --context 32 --lora 4"])
def test_a_tuned_model_is_kept_if_further_tuning_ruins_it(data, tmp_path):
    good, kept = tmp_path / "good", tmp_path / "kept"
    succeed(f"train {data} --model llama --steps 12 --lr 0.01 --out {good}")
    result = succeed(f"train {data} --model {good} --steps 2 --lr 10 --out {kept}")
    assert "training made them worse" in result.err and kept.read_bytes() == good.read_bytes()


def test_a_16_bit_llama_converts_to_onnx(tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    succeed(f"convert llama {tmp_path}/m.onnx")
    session, ids = runtime.InferenceSession(tmp_path / "m.onnx"), integers(0, 283, 2, 540)
    (given,) = session.get_inputs()
    ids = ids.astype(np.int64 if "64" in given.type else np.int32)
    expected = their_logits(theirs("llama"), ids)
    np.testing.assert_allclose(session.run(None, {given.name: ids})[0], expected, atol=1e-4)


def test_a_long_chat_forgets_its_oldest_exchanges(monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO(("#" * 200 + "\n") * 3))
    result = succeed("chat llama --max-tokens 2 --top-k 5 --seed 1 --system brief")
    assert result.err.count("forgets") == 1


def test_micro_batches_change_no_result_and_the_memory_comes_first():
    line = "train chats.jsonl --model llama --lora 2 --steps 3 --lr 0.01"
    whole, parts = results(line), results(f"{line} --micro-batch 1")
    assert parts["val_loss"] == pytest.approx(whole["val_loss"], rel=1e-4)
    require("cpu")
    said = run("train notes.txt --model llama --lora 2 --steps 1 --context 8 --micro-batch 2").err
    assert re.search(r"Memory: about .* GB.*2 micro-batches of 2.*Training adapters", said, re.S)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train notes.txt --lora 2", "--model"),
        ("train chats.jsonl", "--model"),
        ("train notes.txt --model llama --layers 2", "shape already"),
        ("train notes.txt --model llama --context 999", "at most 540"),
        ("train notes.txt --model llama --lora 99", "at most the model's width"),
        ("train notes.txt --model llama --batch-size 4 --micro-batch 3", "does not divide"),
        ("chat gpt2", "no chat template"),
        ("generate llama --prompt a --top-p 2", "top_p"),
        ("convert llama gpt2 --to huggingface", "other files"),
    ],
)
def test_a_mistake_is_refused_before_any_work(folder, line, message):
    assert_refused(line, message, folder)


@pytest.mark.long
def test_ten_steps_of_gpt2_have_pytorchs_losses():
    require("cpu")
    apart = ten_losses_apart("openai-community/gpt2", integers(0, 50257, 10, 1, 33), 5e-5)
    print(f"The losses differ by {apart:.1e}")
    assert apart < 1e-3


@pytest.mark.long
@pytest.mark.skipif(not SHAKESPEARE.exists(), reason="It needs shared/data.")
def test_adapters_learn_shakespeare(tmp_path):
    require("cpu")
    name, text = "HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path / "text"
    text.write_text(SHAKESPEARE.read_text()[:40_000])
    before = results(f"evaluate {name} {text}")["loss"]
    flags = f"--lora 8 --steps 12 --batch-size 1 --out {tmp_path}/m"
    after = results(f"train {text} --model {name} {flags}")["val_loss"]
    succeed(f"convert {tmp_path}/m {tmp_path}/out --to huggingface")
    require("cpu")
    model = gl.load(tmp_path / "m")
    ids = model.preprocessing.encode("First Citizen:\nBefore we proceed any further")[None]
    apart = np.abs(their_logits(theirs(tmp_path / "out"), ids) - gl.compile(model)(ids).numpy())
    print(f"The validation loss goes from {before:.3f} to {after:.3f}; logits {apart.max():.1e}")
    assert after < before and apart.max() < 1e-3


@pytest.mark.long
@pytest.mark.parametrize(
    ("billions", "card"), [(1.7, "f32"), (1.7, "bf16"), (1.7, "smallest WebGPU"), (8, "bf16")]
)
def test_adapters_train_within_7_gb(billions, card):
    """SmolLM2-1.7B's shape, or Llama-3.1-8B's in q4, at context 1,024. The step is only planned."""
    capabilities = {
        "f32": hardware.LARGE_CARD,
        "bf16": hardware.AMPERE,
        "smallest WebGPU": hardware.SMALLEST_WEBGPU,
    }[card]
    with initial.shapes_only():
        model = Llama(49152, 8192, 24, 32, 2048, hidden=8192, weights="bf16", lora_rank=16)
        if billions == 8:
            sizes = {"key_heads": 8, "hidden": 14336, "tied": False}
            model = Llama(128256, 8192, 32, 32, 4096, **sizes, weights="q4", lora_rank=16)
    model.recomputes = True
    optimizer = optim.AdamW(model.parameters(), max_grad_norm=1.0, accumulation_steps=8)
    ids = integers(0, 9, 1, 1024)
    precision = "bf16" if card == "bf16" else "f32"
    graph = hardware.graph_of(
        hardware.training_step(model, optimizer), ids, ids, precision=precision
    )
    held = sum(node.dtype.size * node.size for node in graph.nodes() if node.op.name == "INPUT")
    temporaries = sum(map(block_size, make_plan(graph, capabilities, precision).temporaries))
    print(f"{card}: {held / 1e9:.2f} GB of state and {temporaries / 1e9:.2f} GB of temporaries")
    assert 3.4e9 < held + temporaries < 7e9
