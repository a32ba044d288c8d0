"""Draws models of timm that no kernel was tuned for, and prints their names for --workloads.

Each is a small member of its family, with pictures of 224x224 and at most 30 million parameters.
"""

import argparse
import itertools
import random

import timm

from benchmarks.architectures import names_in
from benchmarks.options import positive, seed

MOST_PARAMETERS = 30e6


def suits(name):
    model = timm.create_model(name)
    is_small = sum(weight.numel() for weight in model.parameters()) <= MOST_PARAMETERS
    return is_small and tuple(model.pretrained_cfg["input_size"]) == (3, 224, 224)


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.further_models", description=__doc__)
    parser.add_argument("seed", type=seed)
    parser.add_argument("--count", type=positive(int), default=3, help="default: %(default)s")
    arguments = parser.parse_args()
    names = names_in("timm")
    random.Random(arguments.seed).shuffle(names)
    drawn = itertools.islice(filter(suits, names), arguments.count)
    print(",".join(f"timm/{name}" for name in drawn))


if __name__ == "__main__":
    main()
