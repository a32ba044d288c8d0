"""Draws a workload's neighbour: the same kind of model, in sizes that no tile divides.

"mlp:7" names the neighbour that seed 7 draws for mlp. If it is much slower for its size than mlp
is, a kernel is fast for round numbers only.
"""

import random
from dataclasses import replace

from benchmarks.real_workloads import REAL_MODELS, ImageClassifier
from benchmarks.workloads import WORKLOADS, Classifier, LanguageModel, RecurrentNetwork


def neighbour_name(name, seed):
    return f"{name}:{seed}"


def base_name(name):
    """The workload that this is a neighbour of, or is itself."""
    return name.partition(":")[0]


def find_workload(name):
    if name in REAL_MODELS:
        return REAL_MODELS[name]
    if name.startswith("timm/"):
        return ImageClassifier(name.replace("/", ":", 1), batch=64)
    base, is_neighbour, seed = name.partition(":")
    if base not in WORKLOADS or (is_neighbour and not seed.isdecimal()):
        raise ValueError(
            f"{name!r} is not one of {', '.join(WORKLOADS | REAL_MODELS)}, nor a neighbour such "
            "as mlp:7, nor timm/NAME"
        )
    # Seeded with the whole name, so that two workloads do not draw alike.
    return _draw(WORKLOADS[base], random.Random(name)) if is_neighbour else WORKLOADS[base]


def _near(size):
    """The sizes within an eighth of this one, or within 1."""
    reach = max(1, size // 8)
    return range(size - reach, size + reach + 1)


def _draw(workload, generator):
    def pick(sizes):
        # Of the generator's methods, only random() gives the same in every version of Python.
        return sizes[int(generator.random() * len(sizes))]

    def odd(size):
        return pick([near for near in _near(size) if near % 2])

    batch = odd(workload.batch)
    cpu_batch = batch if workload.cpu_batch == workload.batch else odd(workload.cpu_batch)
    workload = replace(workload, batch=batch, cpu_batch=cpu_batch)
    if isinstance(workload, Classifier):
        is_image = len(workload.input_shape) > 1
        return replace(
            workload,
            input_shape=workload.input_shape if is_image else (odd(*workload.input_shape),),
            channels=tuple(map(odd, workload.channels)),
            widths=tuple(map(odd, workload.widths)),
        )
    if isinstance(workload, LanguageModel):
        heads, sizes = odd(workload.heads), _near(workload.width // workload.heads)
        head_size = pick([size for size in sizes if size % 4 == 0 and size % 16])
        return replace(
            workload,
            heads=heads,
            width=heads * head_size,
            context=odd(workload.context),
            vocab_size=odd(workload.vocab_size),
        )
    if isinstance(workload, RecurrentNetwork):
        workload = replace(workload, width=odd(workload.width), steps=odd(workload.steps))
    return replace(workload, classes=odd(workload.classes))
