"""What `gradloom evaluate` says of a table's model."""

import dataclasses

import numpy as np

from gradloom.data.tables.preprocessing import TablePreprocessing
from gradloom.data.tables.targets import Answers
from gradloom.dtypes import Array
from gradloom.recipes.evaluation import Evaluation, score_classes
from gradloom.recipes.table.scores import answered, scores_of


def evaluate_rows(
    subject: str, known: TablePreprocessing, rows: Answers, outputs: Array
) -> tuple[Evaluation, list[str]]:
    """The scores of the model's `outputs` for `rows`, and any warning about them."""
    targets = answered(known, rows.each_target, outputs, None)
    scores, intervals = scores_of(targets), {x.name: x for x in known.intervals}
    for one in targets:
        if one.target.name in intervals:
            low, high = intervals[one.target.name].around(one.given).T
            name = "coverage" if len(targets) == 1 else f"coverage[{one.target.name}]"
            scores[name] = float(np.mean((low <= one.truth) & (one.truth <= high)))
    if len(targets) > 1:
        loss = float(np.square(outputs - rows.targets).mean(dtype=np.float64))
        return Evaluation(subject, {"loss": loss, **scores}), []
    if known.labels is None:
        return Evaluation(subject, scores), []

    unseen, warnings = list(dict.fromkeys(rows.values[rows.targets < 0])), []
    if unseen:
        warnings.append(
            f"Warning: The model has never seen {len(unseen):,} of the labels, such as "
            f"{unseen[0]!r}. Their rows count as wrong, and have no part in the loss."
        )
    ids = {label: at for at, label in enumerate([*known.labels, *unseen])}
    by_class = score_classes(subject, np.array([ids[x] for x in rows.values]), outputs, list(ids))
    return dataclasses.replace(by_class, scores=scores), warnings
