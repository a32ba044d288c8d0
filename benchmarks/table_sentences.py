"""Banking77 with ten examples of each class, with the pretrained encoder and without it.

    python -m benchmarks.table_sentences FOLDER [--examples N] [--seeds N]

FOLDER is banking_data of github.com/PolyAI-LDN/task-specific-datasets (Casanueva and others,
"Efficient Intent Detection with Dual Sentence Encoders", 2020; CC BY 4.0). The examples are drawn
from its train.csv, and the score is the accuracy on all of its test.csv.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd

import gradloom as gl

TARGET = 0.85


def accuracy(train: pd.DataFrame, test: pd.DataFrame, encoder: bool | None) -> float:
    recipe = gl.table_recipe(gl.data.table(train, "category", encoder=encoder))
    recipe.fit(progress=False)
    return float(np.mean(gl.predict(recipe.model, test) == test["category"].to_numpy()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--examples", type=int, default=10, help="of each class")
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    train, test = (pd.read_csv(arguments.folder / f"{name}.csv") for name in ("train", "test"))
    for name, encoder in (f"no flags (target {TARGET})", None), ("terms alone", False):
        scores = []
        for seed in range(arguments.seeds):
            classes = train.sample(frac=1, random_state=seed).groupby("category")
            gl.seed(seed)
            scores.append(accuracy(classes.head(arguments.examples), test, encoder))
        each = ", ".join(f"{score:.4f}" for score in scores)
        print(f"{name}: {np.mean(scores):.4f}, the mean of {each}", flush=True)


if __name__ == "__main__":
    main()
