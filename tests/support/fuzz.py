"""Fuzzes the readers of users' files with atheris: `python tests/support/fuzz.py [TARGET...]`.

A reader must open a file or raise a GradloomError, within the limits on time and memory below.
Anything else is a finding. Its input is kept, and the run goes on to look for others.
"""

import argparse
import contextlib
import copy
import functools
import gzip
import json
import shutil
import struct
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
import zlib
from pathlib import Path

with contextlib.ExitStack() as stack:
    if "--worker" in sys.argv:
        import atheris

        packages = ["gradloom.formats", "gradloom.data", "gradloom.nn", "gradloom.models"]
        stack.enter_context(atheris.instrument_imports(include=packages))
    import numpy as np
    import safetensors.numpy
    from predecessor_files import Intricate, Neurex, Tensorloop
    from sample_data import idx_bytes
    from stored_examples import preprocessings, small_layers

    import gradloom as gl
    from gradloom.data.arrays.idx import read_part
    from gradloom.formats.inputs import input_form
    from gradloom.formats.loading import load
    from gradloom.formats.model_file import save
    from gradloom.models.summary import summary

MOST_SECONDS = 10  # of the processor, so that a busy machine makes no finding
LIMITS = ["-timeout=300", "-rss_limit_mb=1500", "-malloc_limit_mb=300"]
ODD_VALUES = [
    *(None, True, False, 0, 1, 2, 3, 7, -1, -2, 1000, 40_000, 2**31 - 1, 2**31, 2**63, 10**400),
    *(0.0, 0.5, 2.0, -1.5, 1e308, float("nan"), float("inf")),
    *("", "same", "Same", "valid", "softmax", "0", "weight", "\ud800", "x" * 2000, "(a*)*b"),
    *([], [0], [1], [1, 1], [3, 1, 2], [[]], [None], ["a"], [[1, 1], [1, 1]], [2**30] * 3, [0.5]),
    *({}, {"a": 1}, {"same_as": ""}, {"type": "Sequential", "layers": {}}),
]


def edited(value, program):
    """Changed bytes seldom leave JSON whole, so each four bytes here say how to edit one value."""
    root = [copy.deepcopy(value)]
    for where, action, choice in struct.iter_unpack("<HBB", program[: len(program) // 4 * 4][:24]):
        places = list(places_in(root))
        holder, key = places[where % len(places)]
        if action % 4 == 0 and holder is not root:
            del holder[key]
        elif action % 4 == 1:
            other, other_key = places[(action * 256 + choice) % len(places)]
            holder[key] = copy.deepcopy(other[other_key])
        else:
            holder[key] = copy.deepcopy(ODD_VALUES[choice % len(ODD_VALUES)])
    return root[0]


def places_in(holder):
    """Of a long list or table, only the start: the rest is more of the same."""
    keys = list(holder if isinstance(holder, dict) else range(len(holder)))
    for key in keys if len(keys) < 24 else keys[:3]:
        yield holder, key
        if isinstance(holder[key], dict | list):
            yield from places_in(holder[key])


def written(path, data):
    path.unlink(missing_ok=True)  # writing over a file would wait for the disk
    path.write_bytes(data)
    return path


def open_and_inspect(path, **hints):
    model = load(path, **hints)
    form = input_form(model)
    str(summary(model, input_shape=None if form is None else (1, *form.shape)))
    if isinstance(model.preprocessing, gl.data.Tokenizer):
        model.preprocessing.decode(model.preprocessing.encode("a lower b."))


@functools.cache
def model_files():
    examples = [(layer, None) for layer in small_layers()]
    examples += [(gl.nn.Linear(2, 2), preprocessing) for preprocessing in preprocessings()] * 6
    files = []
    with tempfile.TemporaryDirectory() as folder:
        for number, (model, preprocessing) in enumerate(examples):
            save(model, path := Path(folder, str(number)), preprocessing)
            with safetensors.safe_open(path, "numpy") as file:
                header = {"frozen_statistics": [], "metadata": 0}
                header |= json.loads(file.metadata()["gradloom"])
            del header["checksum"]  # or it would refuse every edit before the reader saw it
            files.append((safetensors.numpy.load_file(path), header))
    return files


def fuzz_model_file(data, folder):
    arrays, header = model_files()[int.from_bytes(data[:1]) % len(model_files())]
    text = json.dumps(edited(header, data[1:]))
    open_and_inspect(written(folder / "model", safetensors.numpy.save(arrays, {"gradloom": text})))


def fuzz_idx(data, folder):
    pack = gzip.compress if data[:1] == b"z" else bytes
    images, _, labels = data[1:].partition(b"||")
    read_part(written(folder / "images", pack(images)), written(folder / "labels", labels))


@functools.cache
def neurex_files():
    dense = Neurex(1, 1, 2, 1).dense(2, "relu").dense(1, "softmax")
    pictures = Neurex(3, 2, 1).convolution(1, (2, 1), 2, "same", "tanh").pool((2, 2), 1, "same")
    grown = Neurex(1, 1, 2, 1).reshape(2, 1, 1).convolution(1, (2, 1), 2, "same", "relu", True)
    words = Neurex(1, 1, 2).embedding(2, 2).recurrent(1, "tanh", True).recurrent(1, "relu", False)
    earlier = [dense.file(1), dense.file(2), pictures.file(2), pictures.file(3)]
    return [*earlier, *(network.file() for network in (dense, pictures, grown, words))]


def fuzz_neurex(data, folder):
    """A whole file as it is, or else edits to the JSON of a sound one."""
    if not data.startswith(b"NRX"):
        sound = neurex_files()[int.from_bytes(data[:1]) % len(neurex_files())]
        stream = zlib.decompressobj()
        fields = json.loads(stream.decompress(sound[9 if sound[4] == 4 else 5 :]))
        packed = zlib.compress(json.dumps(edited(fields, data[1:])).encode())
        length = struct.pack("<I", len(packed)) if sound[4] == 4 else b""
        data = sound[:5] + length + packed + stream.unused_data
    open_and_inspect(written(folder / "model", data))


def intricate_files():
    network = Intricate(6).convolution(3, 2, 2, 1).activation("ReLU").dense(2)
    old = Intricate(1, old=True).dense(1).activation("TanH")
    return [network.file(), network.file(False), network.file(False, True), old.file()]


def fuzz_intricate(data, folder):
    open_and_inspect(written(folder / "model", data))


def fuzz_tensorloop(data, folder):
    """The files have no structure, so edits change names and sizes. The rest is a vocabulary."""
    program, _, vocabulary = data.partition(b"||")
    choice = int.from_bytes(program[:1])
    model = folder / "tensorloop"
    shutil.rmtree(model, ignore_errors=True)
    Tensorloop(["1.5", "2.1.68", "2.1.78"][choice % 3], choice // 3 % 3, 4, 2, 2).write(model)
    names = ["a.bin", "pos.bin", "vec.bin", "query.bin", "block7", "block-0", "x1", "\udc80.bin"]
    for where, action, size in struct.iter_unpack(
        "BBB", program[1:][: (len(program) - 1) // 3 * 3]
    ):
        paths = sorted(model.rglob("*"))
        path = paths[where % len(paths)] if paths else model
        other = model / names[size % len(names)]
        with contextlib.suppress(OSError):
            edits = [path.unlink, other.mkdir, functools.partial(path.rename, other)]
            edits += [functools.partial(written, place, bytes(size)) for place in (path, other)]
            edits[action % len(edits)]()
    open_and_inspect(
        model,
        tensorloop_version=[None, None, "1.4", "2.1.69"][choice // 9 % 4],
        vocabulary=written(folder / "vocabulary", vocabulary) if vocabulary else None,
    )


def idx_files():
    labels = b"||" + idx_bytes(np.uint8([0, 1]))
    return [mark + idx_bytes(np.ones((2, 2, 1), np.uint8)) + labels for mark in (b"z", b"p")]


def first_bytes(count, rest=b""):
    return [bytes([number]) + rest for number in range(count)]


# Each target, and the sound inputs that it starts from.
TARGETS = {
    "model": (fuzz_model_file, lambda: first_bytes(len(model_files()))),
    "idx": (fuzz_idx, idx_files),
    "neurex": (fuzz_neurex, lambda: neurex_files() + first_bytes(len(neurex_files()))),
    "intricate": (fuzz_intricate, intricate_files),
    "tensorloop": (fuzz_tensorloop, lambda: first_bytes(9, b'||["$12", "$130", "a", "<unk>"]')),
}


def work(name, seconds, findings):
    target, sound_inputs = TARGETS[name]
    scratch, corpus = findings / "scratch", findings / "scratch" / f"{name}-corpus"
    corpus.mkdir(parents=True)
    gl.use_device("reference")
    warnings.simplefilter("ignore")
    for number, data in enumerate(sound_inputs()):
        (corpus / str(number)).write_bytes(data)

    def try_one(data):
        start = time.process_time()
        try:
            with contextlib.suppress(gl.GradloomError):
                target(data, scratch)
            assert time.process_time() - start < MOST_SECONDS
        except BaseException as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            kept = findings / f"{name}-{type(error).__name__}-{place.name}-{place.lineno}"
            if not kept.exists():
                kept.write_bytes(data)
                print(f"FINDING {kept}\n{traceback.format_exc(-4)}", flush=True)

    options = [f"-max_total_time={seconds}", f"-artifact_prefix={findings}/{name}-", "-verbosity=0"]
    atheris.Setup([name, str(corpus), "-print_final_stats=1", *options, *LIMITS], try_one)
    atheris.Fuzz()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", default=list(TARGETS), help=", ".join(TARGETS))
    parser.add_argument("--seconds", type=int, default=40, help="for each target")
    parser.add_argument("--worker", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        work(options.targets[0], options.seconds, options.worker)
    findings = Path(tempfile.mkdtemp(prefix="gradloom-fuzz-"))
    failed = False
    for name in options.targets:  # libFuzzer ends its process, so each has one of its own
        print(f"Fuzzing {name}", flush=True)
        arguments = [name, f"--seconds={options.seconds}", "--worker", findings]
        failed |= subprocess.run([sys.executable, __file__, *arguments]).returncode != 0
    shutil.rmtree(findings / "scratch", ignore_errors=True)
    if failed or any(findings.iterdir()):
        sys.exit(f"A target failed, or has findings in {findings}.")
    findings.rmdir()


if __name__ == "__main__":
    main()
