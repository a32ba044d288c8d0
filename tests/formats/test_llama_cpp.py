"""SmolLM2-135M-Instruct, to llama.cpp and back. With -s, these print their figures."""

import json
import math

import llama_cpp
import numpy as np
import pytest
from command_line import succeed
from sample_data import SHAKESPEARE, require

import gradloom as gl
from gradloom.nn import functional as F

pytestmark = [pytest.mark.long, llama_cpp.needed]

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT, CHUNKS = 256, 8


@pytest.fixture(autouse=True, scope="module")
def on_cpu():
    gl.use_device("cpu")


def test_llama_cpp_answers_as_our_fine_tuned_model_does(tmp_path):
    chats = [
        {"prompt": f"What is {x} times 2?", "completion": f"Verily, good sir, it is {2 * x}."}
        for x in range(10, 50)
    ]
    (tmp_path / "chats.json").write_text(json.dumps(chats))
    tuned, file = tmp_path / "tuned.safetensors", tmp_path / "tuned.gguf"
    options = "--lora 4 --steps 8 --batch-size 2 --lr 2e-3 --device cpu"
    succeed(f"train {tmp_path}/chats.json --model {NAME} {options} --out {tuned}")
    succeed(f"convert {tuned} {file}")
    model = gl.load(tuned)
    for question in "What is 7 times 2?", "What is a loom?":
        messages = [{"role": "user", "content": question}]
        ours = gl.chat(model, messages, temperature=0, max_tokens=24)
        print(question, ours)
        assert llama_cpp.answer(file, question, 24) == ours.strip()
        assert "7" not in question or ours.startswith("Verily")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("smollm2")
    gl.export_gguf(gl.load(NAME), folder / "f16.gguf", weights="f16")
    (folder / "text.txt").write_text(require(SHAKESPEARE).read_text()[:20_000])
    return folder


def their_perplexity(folder, type):
    file = folder / f"{type}.gguf"
    llama_cpp.run("quantize", folder / "f16.gguf", file, type, 1)
    return llama_cpp.perplexity(file, folder / "text.txt", CONTEXT, CHUNKS)


def our_perplexity(model, folder):
    """As llama-perplexity measures it: on the second half of each chunk."""
    ids = model.preprocessing.encode((folder / "text.txt").read_text())

    @gl.compile(precision="f32")
    def loss(chunk):
        with gl.no_grad():
            return F.cross_entropy(model(chunk)[0, CONTEXT // 2 : -1], chunk[0, CONTEXT // 2 + 1 :])

    chunks = ids[: CONTEXT * CHUNKS].reshape(CHUNKS, 1, CONTEXT)
    return math.exp(np.mean([loss(chunk).item() for chunk in chunks]))


def test_we_run_its_q4_k_m_within_2_percent_of_its_perplexity(folder):
    theirs = their_perplexity(folder, "Q4_K_M")
    ours = our_perplexity(gl.load(folder / "Q4_K_M.gguf"), folder)
    print(f"Q4_K_M: {ours:.2f} here, and {theirs:.2f} in llama.cpp")
    assert ours == pytest.approx(theirs, rel=0.02)


def test_our_q4_is_no_worse_than_its_q4_0(folder):
    theirs = their_perplexity(folder, "Q4_0")
    ours = our_perplexity(gl.load(NAME, weights="q4"), folder)
    print(f"Our q4: {ours:.2f}. llama.cpp's Q4_0: {theirs:.2f}")
    assert ours <= theirs
