"""llama.cpp's programs as an oracle. Tests that need them are skipped unless they are on PATH."""

import json
import re
import shutil
import subprocess

import numpy as np
import pytest

needed = pytest.mark.skipif(not shutil.which("llama-debug"), reason="llama.cpp is not on PATH")
_QUIETLY = ("-t", "1", "--no-warmup", "-fit", "off")


def run(program, *arguments):
    command = [f"llama-{program}", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, check=False)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-2000:]
    return done.stdout.decode(errors="replace"), done.stderr.decode(errors="replace")


def ids(file, text):
    """With the marks that the model expects around a text."""
    output, _ = run("tokenize", "-m", file, "--ids", "--no-escape", "-p", text)
    return json.loads(output.splitlines()[-1])


def last_logits(file, text, context):
    """The text's ids, and the logits after them."""
    folder = file.parent / "logits"
    options = ["--save-logits", "--logits-output-dir", folder, "--tensor-filter", "none"]
    options += ["-c", context, "-ctk", "f32", "-ctv", "f32", "-fa", "off"]
    run("debug", "-m", file, "-p", text, *options, *_QUIETLY)
    tokens = np.fromfile(folder / f"llamacpp-{file.stem}-tokens.bin", np.int32)
    return tokens, np.fromfile(folder / f"llamacpp-{file.stem}.bin", np.float32)


def answer(file, question, count):
    """The greedy answer through the file's own chat template."""
    options = ["--jinja", "-cnv", "-st", "--no-display-prompt", "--temp", 0, "-n", count, "-c", 512]
    output, _ = run("completion", "-m", file, "-p", question, *options, *_QUIETLY)
    return output.replace("[end of text]", "").strip()


def perplexity(file, text_file, context, chunks):
    options = ["-c", context, "-b", context, "--chunks", chunks]
    output = run("perplexity", "-m", file, "-f", text_file, *options, *_QUIETLY)
    return float(re.search(r"Final estimate: PPL = ([\d.]+)", "".join(output))[1])
