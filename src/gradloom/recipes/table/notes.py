"""The sentences that go with a table's scores."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from gradloom.data.tables.assembly import OtherUse
from gradloom.data.tables.split_record import Split
from gradloom.data.tables.targets import ClassTarget
from gradloom.data.tables.wording import listed, option, shown
from gradloom.recipes.baselines import METRIC_NAMES, Baseline, commonest_class, training_mean
from gradloom.recipes.table.scores import Answered, rare_class


def _held_out(split: Split) -> str:
    return "the latest rows" if split.rule == "time" else "the held-out rows"


def before_refit(split: Split) -> str:
    return f"These scores are from before the model went on to learn from {_held_out(split)} too."


def refit_undone(split: Split) -> str:
    return f"Training on {_held_out(split)} too made the model worse, so that is undone."


def uncertainty(metric: str, interval: tuple[float, float] | None) -> str:
    if interval is None:
        return f"Too few different rows validate to say how sure the {METRIC_NAMES[metric]} is."
    low, high = interval
    digits = min(max(1 - math.floor(math.log10(max(high - low, 1e-9))), 2), 4)
    return (
        f"The 95% confidence interval of the validation {METRIC_NAMES[metric]} is "
        f"{low:z.{digits}f} to {high:z.{digits}f}."
    )


def of_folds(metric: str, scores: Sequence[float]) -> str:
    each = listed([f"{score:z.3f}" for score in scores], 10)
    return f"The scores are from {len(scores)} folds, with {METRIC_NAMES[metric]} {each}."


def of_imbalance(one: Answered, scores: Mapping[str, float]) -> list[str]:
    if not isinstance(one.target, ClassTarget) or (rare := rare_class(one.truth)) is None:
        return []
    return [
        f"The classes are unbalanced. AUC is {scores['auc']:.3f}, against 0.5 for guessing, and "
        f"the model finds {scores['rare_recall']:.0%} of the {np.sum(one.truth == rare):,} rows of "
        f"the rarest, {shown(one.target.labels[rare])}."
    ]


def other_use(use: OtherUse, metric: str, score: float) -> str:
    columns = listed([shown(name) for name in use.columns])
    result = f"{METRIC_NAMES[metric]} is {score:z.4f}"
    if use.name == "known":
        return (
            f"The validation score is for unseen values of {columns}. For more rows of "
            f"known ones, {result} with {option('split', 'random')}."
        )
    return (
        f"The validation score is for known values of {columns}. For unseen ones, "
        f"{result} with {option('split', f'group:{use.columns[0]}')}."
    )


def verdict(parts: Sequence[list[Answered]], scores: Mapping[str, float]) -> str:
    """Each target's score beside that of the trivial answer. Both are means over the `parts`."""
    lines = []
    for same in zip(*parts, strict=True):
        each, metric, name = list(map(_baseline, same)), same[0].metric, same[0].target.name
        score = float(np.mean([x.score for x in each]))
        baseline = Baseline(score, each[-1].answer, sum(x.examples for x in each))
        if len(parts[0]) == 1:
            return baseline.verdict(metric, scores[metric])
        lines.append(f"{shown(name)}: {baseline.verdict(metric, scores[f'{metric}[{name}]'])}")
    return "\n".join(lines)


def _baseline(one: Answered) -> Baseline:
    if isinstance(one.target, ClassTarget):
        return commonest_class(one.trained, one.truth, one.target.labels)
    return training_mean(one.trained, one.truth)
