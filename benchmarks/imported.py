"""Times a training step of an imported PyTorch model against that of our own model.

python -m benchmarks.imported gpt-10m resnet-18 --device cuda --precision mixed
"""

import argparse
import time

import torch

import gradloom as gl
from benchmarks import ours, pytorch_models
from benchmarks.neighbours import find_workload
from benchmarks.workloads import LanguageModel, ResidualNetwork
from gradloom.backends.choice import current_device
from gradloom.nn import functional as F


def _compiled_step(model, loss, data, precision):
    optimizer = ours.make_optimizer(model)

    @gl.compile(precision=precision)
    def step(inputs, targets):
        value = loss(inputs, targets)
        optimizer.minimize(value)
        return value

    tensors = [gl.tensor(array) for array in data]
    return lambda: step(*tensors)


def steps_of(name, precision, batch=None):
    """By title, a compiled step of each model. Ours comes first."""
    workload = find_workload(name)
    batch = batch or (workload.cpu_batch if current_device().info.kind == "cpu" else workload.batch)
    inputs, targets = workload.data(batch)
    steps = {"ours": ours.make_step(name, batch, precision)}
    module = pytorch_models.MODELS[type(workload)](workload)
    if isinstance(workload, ResidualNetwork):  # It gets its pictures channels first.
        module, inputs = torch.nn.Sequential(*module), inputs.transpose(0, 3, 1, 2).copy()
    model = gl.import_torch(module, inputs)
    data = inputs, targets
    steps["imported"] = _compiled_step(
        model, lambda x, y: F.cross_entropy(model(x), y), data, precision
    )
    if isinstance(workload, LanguageModel):
        import transformers

        sizes = workload.vocab_size, workload.context, workload.width, workload.layers
        names = "vocab_size", "n_positions", "n_embd", "n_layer"
        rates = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
        fields = dict(zip(names, sizes, strict=True), n_head=workload.heads, **rates)
        module = transformers.GPT2LMHeadModel(transformers.GPT2Config(**fields))
        gpt2 = gl.import_torch(module, {"input_ids": inputs, "labels": targets})
        steps["transformers' GPT-2"] = _compiled_step(
            gpt2, lambda x, y: gpt2(input_ids=x, labels=y)["loss"], data, precision
        )
    for step in steps.values():
        step().item()
    return steps


def report(name, steps, rounds, repeats):
    """The models take turns, so that each meets the same machine. The best round counts."""
    seconds = {title: [] for title in steps}
    for _ in range(rounds):
        for title, step in steps.items():
            began = time.perf_counter()
            [step() for _ in range(repeats)][-1].item()
            seconds[title].append((time.perf_counter() - began) / repeats)
    for title, times in seconds.items():
        ratio = min(times) / min(seconds["ours"])
        print(f"{name} {title}: {min(times) * 1e3:.2f} ms, {ratio:.2f} of ours", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("workloads", nargs="+")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--precision", default="f32")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    gl.use_device(options.device)
    for name in options.workloads:
        report(name, steps_of(name, options.precision), options.rounds, options.repeats)


if __name__ == "__main__":
    main()
