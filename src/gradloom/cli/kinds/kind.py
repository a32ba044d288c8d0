"""What `train`, `evaluate` and `predict` ask of a kind of data."""

import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

from gradloom.cli.answers import Answers
from gradloom.cli.flags import DataFlags, EvaluateFlags, PredictFlags, TrainFlags
from gradloom.cli.output import tell
from gradloom.errors import UsageError, printable
from gradloom.formats.loading import holds_decoder, load
from gradloom.frontends.onnx.endings import with_softmax_apart
from gradloom.frontends.onnx.model import OnnxModel
from gradloom.nn import Module
from gradloom.recipes.evaluation import Evaluation
from gradloom.recipes.job import Job


class Kind(ABC):
    name: ClassVar[str]  # as in "DATA is ..."
    # Flags, by their fields' names. One that no kind lists applies to all.
    own_flags: ClassVar[tuple[str, ...]] = ()

    @abstractmethod
    def recognises(self, flags: DataFlags, model: Module | None) -> bool:
        """Whether DATA, which exists, is of this kind. `model` is what it will be given to."""

    def borrowed_flags(self, flags: DataFlags) -> Sequence[str]:
        """Flags of another kind that apply to this DATA too."""
        return ()

    @abstractmethod
    def job(self, flags: TrainFlags) -> Job: ...

    @abstractmethod
    def evaluation(self, flags: EvaluateFlags, model: Module) -> Evaluation: ...

    @abstractmethod
    def answers(self, flags: PredictFlags, model: Module) -> Answers: ...

    def model_file(self, flags: TrainFlags, networks: Sequence[str]) -> Path | None:
        """The file that --model names. None for a new network, which must be among `networks`."""
        if flags.model is None or flags.model in networks:
            return None
        if not os.path.exists(flags.model):
            raise UsageError(
                f"For {self.name}, --model is {', '.join(networks)} or the path of a model file, "
                f"but got {flags.model}."
            )
        return Path(flags.model)

    def saved_model(self, flags: TrainFlags, networks: Sequence[str]) -> Module | None:
        file = self.model_file(flags, networks)
        return None if file is None else open_model(file)


def is_for_language_model(flags: DataFlags, model: Module | None) -> bool:
    """Whether DATA will be given to one. Of a model that is not loaded yet, this reads little."""
    if model is not None:
        return hasattr(model, "context")
    name = flags.model if isinstance(flags, TrainFlags) else None
    return name is not None and holds_decoder(Path(name))


def open_model(path: str | Path) -> Module:
    """Of an ONNX graph's outputs it keeps the first of floats, since a label may come before."""
    model = load(path)
    if not isinstance(model, OnnxModel):
        return model
    if len(model.outputs) > 1:
        floats = (name for name, x in model.outputs.items() if x and "float" in x.type)
        name = next(floats, next(iter(model.outputs)))
        tell(f"{path} has {len(model.outputs)} outputs. Using {printable(name, 100)!r}.")
        model = model.with_outputs(name)
    return model if model.preprocessing else with_softmax_apart(model)
