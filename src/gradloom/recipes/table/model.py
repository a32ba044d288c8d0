"""`gl.table_recipe`."""

import contextlib
import sys
from dataclasses import dataclass, field
from typing import Any

from gradloom import nn
from gradloom.checks import checked_count
from gradloom.data.tables.assembly import TableDataset
from gradloom.errors import UsageError
from gradloom.recipes.table.conclusion import conclude
from gradloom.recipes.table.settings import TableRecipe
from gradloom.tensors.tensor import Tensor
from gradloom.train.distributed.processes import is_first_process
from gradloom.train.history import History
from gradloom.train.run import Callback, Run


@dataclass(eq=False)
class TableModel:
    """A new model for a table, and how to train it."""

    model: nn.Module
    dataset: TableDataset
    description: str
    notes: list[str] = field(default_factory=list)  # what to read the last run's score with
    _before_refit: dict[str, Tensor] = field(default_factory=dict, repr=False)

    def fit(
        self, *, epochs: int | None = None, batch_size: int | None = None, **options: Any
    ) -> History:
        """Train, and keep the weights of the best epoch. `options` go to `gl.fit`.

        After a split by time, the model goes on to learn the latest rows, and the history is from
        before that. Another call starts from before that too, since those rows validate it.
        """
        given = {"epochs": epochs, "steps": options.pop("steps", None), "batch_size": batch_size}
        counts = {name: checked_count(name, x) for name, x in given.items() if x is not None}
        recipe, last = TableRecipe.for_data(self.dataset, **counts), _LastRun()
        callbacks = list(options.pop("callbacks", None) or ())
        if self._before_refit:
            self.model.load_state_dict(self._before_refit)
            self.model.preprocessing, self._before_refit = self.dataset.preprocessing, {}
        history = recipe.fit(self.model, self.dataset, [*callbacks, last], **options)
        if "validation" in options:  # the caller's own rows gave the score
            return history

        weights = self.model.state_dict()
        conclusion = conclude(
            recipe, self.model, self.dataset, last.kept_epoch, last.precision, options.get("loss")
        )
        if conclusion.refitted is not None:
            self.model.preprocessing, self._before_refit = conclusion.refitted, weights
        self.notes = [*self.dataset.notes, *conclusion.notes]
        for callback in callbacks:
            if hasattr(callback, "conclude"):  # gl.Watch, which this package may not import
                callback.conclude(self.notes)
        if options.get("progress", True) and is_first_process():
            with contextlib.suppress(OSError):
                print(*self.notes, sep="\n", file=sys.stderr)
        return history


class _LastRun(Callback):
    def on_end(self, run: Run) -> None:
        self.kept_epoch = run.epoch if run.kept is None else run.kept.number
        self.precision = run.precision


def table_recipe(dataset: TableDataset) -> TableModel:
    """What `gradloom train` does for a table. The model gets the dataset's preprocessing."""
    if not isinstance(dataset, TableDataset):
        raise UsageError(
            f"table_recipe takes what gl.data.table returns, but got {type(dataset).__name__}."
        )
    recipe = TableRecipe.for_data(dataset)
    model = recipe.model()
    model.preprocessing = dataset.preprocessing
    return TableModel(model, dataset, f"The model is {recipe.name}.")
