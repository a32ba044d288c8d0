"""NumPy's .npy and .npz files."""

from pathlib import Path

import numpy as np

from gradloom import nn
from gradloom.cli.answers import Answers, answer
from gradloom.cli.flags import DataFlags, EvaluateFlags, PredictFlags, TrainFlags
from gradloom.cli.kinds.kind import Kind
from gradloom.cli.output import tell
from gradloom.data.arrays.examples import (
    encoded,
    joined,
    not_trained_on,
    read_parts,
    require_finite,
)
from gradloom.data.arrays.files import read_arrays, read_named
from gradloom.data.trained_examples import flattery_warnings
from gradloom.frontends.onnx.model import OnnxModel
from gradloom.recipes.arrays import array_job, array_preprocessing, learnt_targets
from gradloom.recipes.evaluation import Evaluation, score_classifier, score_numbers, score_raw
from gradloom.recipes.job import Job
from gradloom.recipes.logits import before_softmax
from gradloom.recipes.plain import plain_job
from gradloom.recipes.saved import class_order_remarks, require_accepted
from gradloom.train.metrics.reports import targets_and_outputs


class Arrays(Kind):
    name = "a NumPy file"
    own_flags = ("target", "task")

    def recognises(self, flags: DataFlags, model: nn.Module | None) -> bool:
        return flags.data.lower().endswith((".npy", ".npz"))

    def job(self, flags: TrainFlags) -> Job:
        saved = self.saved_model(flags, ["mlp", "cnn"])
        data, overrides = flags.data, flags.overrides
        parts = read_parts(Path(data), flags.sole_target)
        if saved is not None and saved.preprocessing is None:
            require_accepted(saved, str(flags.model), next(iter(parts.values())).x, data)
            flags.refuse_without_preprocessing()
            return plain_job(saved, str(flags.model), parts, data, flags.seed, overrides)
        return array_job(
            parts, data, flags.model, saved, overrides, task=flags.task, seed=flags.seed
        )

    def evaluation(self, flags: EvaluateFlags, model: nn.Module) -> Evaluation:
        parts = read_parts(Path(flags.data), flags.target)
        preprocessing = None
        if model.preprocessing is not None:
            preprocessing = array_preprocessing(model, flags.model, flags.data)
        if flags.all:
            part, is_held_out = joined(list(parts.values())), False
        else:
            part, is_held_out = not_trained_on(
                parts, flags.data, None if preprocessing is None else preprocessing.split
            )
        subject = flags.describe_part(f"{len(part.rows):,} examples", is_held_out=is_held_out)
        if preprocessing is None:
            require_accepted(model, flags.model, part.x, flags.data)
            return score_raw(subject, model, part.x, part.y, flags.data, **flags.running)
        if not (flags.all or is_held_out):
            tell(*flattery_warnings(preprocessing.split, part.x, "rows"))
        tell(*class_order_remarks(preprocessing.labels))
        targets = learnt_targets(part, preprocessing, flags.model, flags.data)
        examples = encoded(part, targets, preprocessing)
        if preprocessing.labels is not None:
            return score_classifier(subject, model, examples, preprocessing.labels, **flags.running)
        targets, outputs = targets_and_outputs(before_softmax(model), examples, **flags.running)
        answers = preprocessing.answers(outputs)
        return score_numbers(subject, part.y[part.rows], answers, targets, outputs)

    def answers(self, flags: PredictFlags, model: nn.Module) -> Answers:
        if model.preprocessing is not None:
            array_preprocessing(model, flags.model, flags.data)
        elif isinstance(model, OnnxModel) and len(model.inputs) > 1:
            inputs = read_named(Path(flags.data), list(model.inputs))
            return answer(model, inputs, flags, {"row": np.arange(len(inputs[0]))})
        parts = read_arrays(Path(flags.data))
        name = next(name for name in ("test", "validation", "train") if name in parts)
        x = parts[name][0]
        require_finite(x, f"The inputs of {flags.data}")
        if len(parts) > 1:
            tell(f"Predicting for the {len(x):,} examples of the {name} part of {flags.data}.")
        x = x[:, None] if x.ndim == 1 else x
        if model.preprocessing is None:
            require_accepted(model, flags.model, x, flags.data)
        return answer(model, x, flags, {"row": np.arange(len(x))})
