"""Trains gpt-10m on the characters of a text, and prints the best validation loss and the time.

The sides "ours" and "pytorch" start from the same weights and see the same batches; only their
dropout draws differ. The side "recipe" has the model and the optimizer of `gl.text_recipe`, at the
same size and on the same batches. Training time leaves out compilation and validation.
The last tenth of the text is held out, and all of its consecutive windows are the validation set.
"""

import argparse
import dataclasses
import math
import time
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from benchmarks.options import PRECISIONS, positive
from benchmarks.workloads import WORKLOADS

DROPOUT = 0.2
PEAK_RATE, FINAL_RATE, WARM_UP_STEPS = 1e-3, 1e-4, 100
BETAS = (0.9, 0.99)
MATRIX_DECAY = 0.1
LARGEST_NORM = 1.0


def gpt2_weights(workload, generator):
    """Layers that add to the residual stream start smaller, to keep its variance level."""
    weights = {}
    for name, shape in workload.parameter_shapes().items():
        if len(shape) == 1:
            weights[name] = np.full(shape, name.endswith("norm.weight"), np.float32)
        else:
            depth = 2 * workload.layers if name.endswith("output.weight") else 1
            weights[name] = generator.standard_normal(shape, np.float32) * (0.02 / math.sqrt(depth))
    return weights


def decay_groups(parameters):
    parameters = list(parameters)
    return [
        {"params": [x for x in parameters if x.ndim >= 2], "weight_decay": MATRIX_DECAY},
        {"params": [x for x in parameters if x.ndim < 2], "weight_decay": 0.0},
    ]


def gradloom_side(workload, weights, arguments):
    """(train, validate): each takes windows [batch, context + 1] and returns their mean loss."""
    import gradloom as gl

    info = gl.use_device(arguments.device)
    print(f"gradloom on {info.description}, {info.driver}")
    gl.seed(arguments.seed)
    sizes = workload.vocab_size, workload.context, workload.layers, workload.heads, workload.width
    model = gl.models.GPT(*sizes, arguments.dropout)
    for parameter, array in zip(model.parameters(), weights.values(), strict=True):
        parameter.assign(array)
    warm_up = min(WARM_UP_STEPS, arguments.steps)
    schedule = gl.optim.warmup_cosine(PEAK_RATE, arguments.steps, warm_up, FINAL_RATE)
    groups = decay_groups(model.parameters())
    optimizer = gl.optim.AdamW(groups, schedule, BETAS, max_grad_norm=LARGEST_NORM)

    return compiled_steps(model, optimizer, arguments)


def recipe_side(workload, weights, arguments):
    import gradloom as gl
    from gradloom.recipes.overrides import Overrides

    info = gl.use_device(arguments.device)
    print(f"gradloom on {info.description}, {info.driver}")
    gl.seed(arguments.seed)
    sizes = {name: getattr(workload, name) for name in ("layers", "heads", "width", "context")}
    recipe = gl.text_recipe(arguments.text, dropout=arguments.dropout, **sizes)
    job = recipe.job(Overrides(steps=arguments.steps, batch_size=arguments.batch))
    return compiled_steps(job.model, job.optimizer, arguments)


def compiled_steps(model, optimizer, arguments):
    import gradloom as gl
    from gradloom.nn import functional as F

    @gl.compile(precision=arguments.precision)
    def train(windows):
        model.train()
        loss = F.cross_entropy(model(windows[:, :-1]), windows[:, 1:])
        optimizer.minimize(loss)
        return loss

    @gl.compile(precision=arguments.precision)
    def validate(windows):
        model.eval()
        with gl.no_grad():
            return F.cross_entropy(model(windows[:, :-1]), windows[:, 1:])

    return train, validate


def learning_rates(steps):
    for step in range(steps):
        if step < WARM_UP_STEPS:
            yield PEAK_RATE * (step + 1) / min(WARM_UP_STEPS, steps)
        else:
            angle = math.pi * (step - WARM_UP_STEPS) / (steps - WARM_UP_STEPS)
            yield FINAL_RATE + (PEAK_RATE - FINAL_RATE) * (1 + math.cos(angle)) / 2


def pytorch_side(workload, weights, arguments):
    """As `gradloom_side`: eager, with autocast and fused AdamW."""
    import torch
    from torch.nn import functional as F

    from benchmarks.pytorch_models import GPT
    from benchmarks.pytorch_peer import AUTOCAST_TYPES

    device = torch.device(arguments.device)
    is_cuda, half = device.type == "cuda", AUTOCAST_TYPES.get(arguments.precision)
    print(f"PyTorch {torch.__version__} on {torch.cuda.get_device_name() if is_cuda else device}")
    torch.manual_seed(arguments.seed)
    model = GPT(workload, arguments.dropout)
    model.load_state_dict({name: torch.from_numpy(array) for name, array in weights.items()})
    model.to(device)
    parameters = list(model.parameters())
    optimizer = torch.optim.AdamW(decay_groups(parameters), PEAK_RATE, BETAS, fused=True)
    scaler = torch.amp.GradScaler(device.type, enabled=half is torch.float16)
    rates = learning_rates(arguments.steps)

    def loss_of(windows):
        windows = torch.from_numpy(windows).long()
        if is_cuda:  # a copy from pinned memory does not wait for the step before it
            windows = windows.pin_memory().to(device, non_blocking=True)
        with torch.autocast(device.type, half, enabled=half is not None):
            return F.cross_entropy(model(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())

    def train(windows):
        if not model.training:
            model.train()
        rate = next(rates)
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.zero_grad()
        loss = loss_of(windows)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(parameters, LARGEST_NORM)
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()

    @torch.no_grad()
    def validate(windows):
        model.eval()
        return loss_of(windows)

    return train, validate


SIDES = {"ours": gradloom_side, "pytorch": pytorch_side, "recipe": recipe_side}


def parse_arguments():
    parser = argparse.ArgumentParser("python -m benchmarks.shakespeare", description=__doc__)
    add, default = parser.add_argument, "default: %(default)s"
    add("text", type=Path, metavar="TEXT_FILE")
    add("--side", choices=SIDES, default="ours", help=default)
    add("--device", default="cuda", help=default)
    add("--precision", choices=PRECISIONS, default="bf16", help=default)
    add("--steps", type=positive(int), default=5000, help=default)
    add("--batch", type=positive(int), default=64, help=default)
    add("--dropout", type=float, default=DROPOUT, help=default)
    add("--validate-every", type=positive(int), default=250, metavar="STEPS", help=default)
    add("--seed", type=int, default=0, help=default)
    return parser.parse_args()


def main():
    began, arguments = time.perf_counter(), parse_arguments()
    characters = np.frombuffer(arguments.text.read_text("utf-8").encode("utf-32-le"), "<u4")
    alphabet, tokens = np.unique(characters, return_inverse=True)
    workload = dataclasses.replace(WORKLOADS["gpt-10m"], vocab_size=len(alphabet))
    parts = np.split(tokens.astype(np.int32), [len(tokens) * 9 // 10])
    if len(parts[1]) <= workload.context:
        raise SystemExit(f"The last tenth of {arguments.text} is shorter than one window.")
    windows, held_out = (sliding_window_view(part, workload.context + 1) for part in parts)
    held_out = np.array(held_out[:: workload.context])
    batches = np.split(held_out, range(arguments.batch, len(held_out), arguments.batch))

    generator = np.random.default_rng(arguments.seed)
    weights = gpt2_weights(workload, generator)
    train, validate = SIDES[arguments.side](workload, weights, arguments)
    best_loss, best_step, training, resumed = math.inf, 0, 0.0, None
    for step in range(1, arguments.steps + 1):
        loss = train(windows[generator.integers(len(windows), size=arguments.batch)])
        if step == 1 or step % arguments.validate_every == 0 or step == arguments.steps:
            last_loss = loss.item()  # which waits for the device
            training += time.perf_counter() - resumed if resumed else 0.0
            total = sum(validate(batch).item() * len(batch) for batch in batches)
            validation_loss = total / len(held_out)
            if validation_loss < best_loss:
                best_loss, best_step = validation_loss, step
            print(
                f"step {step:5}: loss {last_loss:.4f}, validation {validation_loss:.4f}, "
                f"{training:.2f} s of training, {time.perf_counter() - began:.1f} s in all",
                flush=True,
            )
            resumed = time.perf_counter()
    print(
        f"{arguments.side}, {arguments.precision}: best validation loss {best_loss:.4f} at step "
        f"{best_step}; {time.perf_counter() - began:.1f} s in all, with imports and compilation"
    )


if __name__ == "__main__":
    main()
