"""`gl.table_recipe`."""

import dataclasses
import functools
from dataclasses import dataclass, field
from typing import Any

from gradloom import nn
from gradloom.data.preprocessing import Preprocessing
from gradloom.data.tables.assembly import TableDataset
from gradloom.errors import UsageError
from gradloom.recipes.job import Conclusion, Job, Outcome
from gradloom.recipes.logits import before_softmax
from gradloom.recipes.overrides import Overrides
from gradloom.recipes.recipe import Recipe
from gradloom.recipes.table.conclusion import conclude
from gradloom.recipes.table.settings import TableSettings
from gradloom.tensors.tensor import Tensor


@dataclass(eq=False)
class TableRecipe(Recipe):
    """After a split by time, a run ends with a refit, in which the model learns the latest rows.

    The history is from before that. Another run starts from before that too, since those rows
    validate it.
    """

    dataset: TableDataset
    _starts_trained: bool = field(default=False, repr=False)
    _before_refit: dict[str, Tensor] = field(default_factory=dict, repr=False)

    def job(self, overrides: Overrides) -> Job:
        if self._before_refit:
            self.model.load_state_dict(self._before_refit)
            self.model.preprocessing, self._before_refit = self.dataset.preprocessing, {}
        settings = TableSettings.for_data(self.dataset, overrides)
        return dataclasses.replace(
            settings.table_job(self.model, self.dataset),
            name=self.description,
            starts_trained=self._starts_trained,
            conclude=functools.partial(self._conclude, settings),
            notes=self.dataset.notes,
        )

    def _conclude(self, settings: TableSettings, outcome: Outcome) -> Conclusion:
        weights = self.model.state_dict()
        conclusion = conclude(settings, before_softmax(self.model), self.dataset, outcome)
        if conclusion.refitted is not None:
            self.model.preprocessing, self._before_refit = conclusion.refitted, weights
        return conclusion


def table_recipe(dataset: TableDataset, network: nn.Module | None = None) -> TableRecipe:
    """What `gradloom train` does for a table: by default, an MLP of a size for its rows.

    `network` is a model of your own, or a trained one. The model gets the dataset's preprocessing.
    """
    if not isinstance(dataset, TableDataset):
        raise UsageError(
            f"table_recipe takes what gl.data.table returns, but got {type(dataset).__name__}."
        )
    if network is None:
        settings = TableSettings.for_data(dataset, Overrides())
        recipe = TableRecipe(settings.model(), dataset, settings.name)
    elif isinstance(network, nn.Module):
        known = network.preprocessing
        if known is not None and _without_split(known) != _without_split(dataset.preprocessing):
            raise UsageError(
                "The model was trained on other columns or scales than this data set has. Read the "
                "table with gl.data.table(..., preprocessing=model.preprocessing)."
            )
        description = f"the given {type(network).__name__}"
        recipe = TableRecipe(network, dataset, description, known is not None)
    else:
        raise UsageError(f"The network is an nn.Module, as gl.load returns, but got {network!r}.")
    recipe.model.preprocessing = dataset.preprocessing
    return recipe


def _without_split(preprocessing: Preprocessing) -> dict[str, Any]:
    return preprocessing.to_config() | {"split": None}
