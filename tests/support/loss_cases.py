"""Seeded problems with ignored labels and class weights, and ways to divide their rows.

As a script under mpiexec, it trains on each problem and writes what it ends with to OUT.RANK.json.
"""

import itertools
import json
import sys
from functools import partial
from pathlib import Path

import numpy as np

import gradloom as gl
from gradloom import nn, optim, settings
from gradloom.nn import functional as F

ROWS, TIME, FEATURES, CLASSES = 18, 4, 3, 5
SGD = {"lr": 0.05, "momentum": 0.9, "weight_decay": 0.1}
UPDATES = 2

# Each takes a `functional` module and the options. PyTorch's spelling gets flattened rows.
SPELLINGS = {
    "partial": lambda F, options: partial(F.cross_entropy, **options),
    "lambda": lambda F, options: lambda x, y: F.nll_loss(F.log_softmax(x, -1), y, **options),
    "smoothed": lambda F, options: partial(F.cross_entropy, label_smoothing=0.2, **options),
    "scaled": lambda F, options: lambda x, y: -(3 * F.cross_entropy(x, y, **options).mean()) / -2,
    "sum": lambda F, options: partial(F.cross_entropy, reduction="sum", **options),
}


class Case:
    """Rows 4 to 9 have no label at all, and the others from none to all of theirs."""

    def __init__(self, seed):
        self.random = random = np.random.default_rng(seed)
        self.spelling = list(SPELLINGS)[seed % len(SPELLINGS)]
        self.ignore_index = (-100, 1)[seed % 2]
        self.class_weights = random.choice([0.1, 1, 19], CLASSES).astype(np.float32)
        self.x = random.normal(size=(ROWS, TIME, FEATURES)).astype(np.float32)
        is_ignored = random.random((ROWS, TIME)) < random.random((ROWS, 1))
        is_ignored[4:10] = True
        self.y = np.where(is_ignored, self.ignore_index, random.integers(0, CLASSES, (ROWS, TIME)))
        self.start = random.normal(size=(CLASSES, FEATURES)).astype(np.float32)

    def loss(self, functional=F, as_tensor=np.asarray):
        options = {"weight": as_tensor(self.class_weights), "ignore_index": self.ignore_index}
        return SPELLINGS[self.spelling](functional, options)

    def model(self):
        model = nn.Linear(FEATURES, CLASSES, bias=False)
        model.weight.assign(self.start)
        return model

    def batches(self, cuts):
        return [(self.x[a:b], self.y[a:b]) for a, b in itertools.pairwise([0, *cuts, ROWS])]

    def random_batches(self):
        """One of them has no label."""
        return self.batches(sorted({5, 9, *self.random.choice([1, 2, 3, 4, 10, 13, 17], 2)}))

    def fit(self, data, accumulation_steps, **options):
        """Each epoch is one update."""
        model = self.model()
        history = gl.fit(
            model,
            data,
            loss=self.loss(),
            optimizer=optim.SGD(model.parameters(), **SGD, accumulation_steps=accumulation_steps),
            epochs=UPDATES,
            validation=data,
            metrics=["accuracy"],
            progress=False,
            **options,
        )
        return {**history, "weight": model.weight.tolist()}


def in_processes(seed):
    case, whole = Case(seed), Case(seed).batches([])
    unlabelled = (case.x[4:10], case.y[4:10])
    return [
        case.fit((case.x, case.y), 1, batch_size=ROWS, shuffle=False),
        case.fit(case.batches([1, 5, 9]), 4),  # the first batch leaves processes idle
        case.fit([unlabelled, *whole], 1),
    ]


if __name__ == "__main__":
    results = [in_processes(seed) for seed in range(len(SPELLINGS))]
    Path(f"{sys.argv[1]}.{settings.launch().rank}.json").write_text(json.dumps(results))
