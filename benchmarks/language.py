"""Decode and prompt speed of SmolLM2-135M, beside transformers and llama.cpp.

    python -m benchmarks.language --devices cpu --llama-bench PATH/bin/llama-bench
    python -m benchmarks.language --devices cuda,webgpu,opencl --peer-device cuda

Without --model the weights are seeded, in the same shape, so no network is needed. Decode is the
tokens a second after a prompt of one token. Prompt is its length over the time to the first token.
Each contender runs in a process of its own, and the median of its rounds counts. transformers runs
`generate` as it comes, uncompiled. llama.cpp gets the file that `gl.export_gguf` writes.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.processes import worker_environment

PROMPT_TOKENS = 512
NEW_TOKENS = 128


def median_seconds(run, rounds):
    run()  # compiles
    times = []
    for _ in range(rounds):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def speeds(write, vocab_size, options):
    """`write(prompt, count)` returns once it has that many tokens."""
    prompt = np.random.default_rng(0).integers(vocab_size, size=PROMPT_TOKENS).tolist()
    reading = median_seconds(lambda: write(prompt, 1), options.rounds)
    writing = median_seconds(lambda: write(prompt[:1], options.tokens), options.rounds)
    return {"decode": options.tokens / writing, "prompt": PROMPT_TOKENS / reading}


def time_ours(folder, device, options):
    import gradloom as gl
    from gradloom.models.decoding import continuation
    from gradloom.models.sampling import Sampling

    gl.use_device(device)
    model = gl.load(folder, weights=options.weights)
    sampling = Sampling(temperature=0)

    def write(prompt, count):
        assert len(list(continuation(model, prompt, count, sampling, model.vocab_size))) == count

    found = speeds(write, model.vocab_size, options)
    if options.profile:
        for prompt, count in ([0], options.tokens), ([0] * PROMPT_TOKENS, 1):
            with gl.profile() as report:
                write(prompt, count)
            print(report, file=sys.stderr)
    return found


def time_transformers(folder, dtype, options):
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=getattr(torch, dtype))
    model.to(options.peer_device)

    def write(prompt, count):
        ids = torch.tensor([prompt], device=options.peer_device)
        lengths = {"min_new_tokens": count, "max_new_tokens": count}
        text = model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **lengths)
        assert len(text[0].tolist()) == len(prompt) + count

    return speeds(write, model.config.vocab_size, options)


def time_llama_cpp(folder, scratch, options):
    import gradloom as gl
    from gradloom.backends.host import usable_cores

    gl.export_gguf(gl.load(folder), scratch / "model.gguf", weights=options.weights)
    sizes = (
        f"-p {PROMPT_TOKENS} -n {options.tokens} -r {options.rounds} -t {usable_cores()} -o json"
    )
    rows = json.loads(
        output_of([options.llama_bench, "-m", scratch / "model.gguf", *sizes.split()])
    )
    return {"decode" if x["n_gen"] else "prompt": statistics.median(x["samples_ts"]) for x in rows}


def write_seeded(folder):
    import warnings

    import gradloom as gl
    from gradloom.formats.huggingface.writing import export_huggingface

    gl.seed(0)
    model = gl.models.Llama(
        49152, 8192, 30, 9, 576, key_heads=3, hidden=1536, rotary_base=1e5, weights="bf16"
    )
    with warnings.catch_warnings(action="ignore"):  # that it has no tokenizer
        export_huggingface(model, folder)
    return folder


def output_of(command):
    return subprocess.check_output(command, text=True, env=worker_environment())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", help="a hub name or a folder; default: seeded weights")
    parser.add_argument("--devices", default="cpu")
    parser.add_argument("--weights", default="bf16", choices=["f32", "bf16", "f16", "int8", "q4"])
    parser.add_argument("--peer-device", default="cpu", help="PyTorch's name for it")
    parser.add_argument(
        "--peer-types", default="float32,bfloat16", help="empty for no transformers"
    )
    parser.add_argument("--llama-bench", help="the path of llama.cpp's program")
    parser.add_argument("--tokens", type=int, default=NEW_TOKENS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--profile", action="store_true", help="also print our kernels' times")
    parser.add_argument("--worker", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        library, variant, folder = options.worker
        measure = time_ours if library == "gradloom" else time_transformers
        print(json.dumps(measure(folder, variant, options)))
        return

    contenders = [("gradloom", device) for device in options.devices.split(",") if device]
    contenders += [("transformers", dtype) for dtype in options.peer_types.split(",") if dtype]
    results = {}
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.model or write_seeded(Path(scratch, "model"))
        worker = [sys.executable, "-m", "benchmarks.language", *sys.argv[1:], "--worker"]
        for contender in contenders:
            results[" ".join(contender)] = json.loads(output_of([*worker, *contender, folder]))
        if options.llama_bench:
            results["llama.cpp"] = time_llama_cpp(folder, Path(scratch), options)

    peers = [x["decode"] for name, x in results.items() if name.startswith("transformers")]
    columns = "Decode, tokens/s | Prompt, tokens/s | Decode over transformers' best"
    print(f"| {options.weights} weights | {columns} |")
    print("|---|---|---|---|")
    for name, found in results.items():
        ratio = f"{found['decode'] / max(peers):.2f}" if peers else ""
        print(f"| {name} | {found['decode']:,.1f} | {found['prompt']:,.0f} | {ratio} |")


if __name__ == "__main__":
    main()
