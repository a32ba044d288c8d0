"""`gl.table_recipe`."""

import dataclasses
import functools
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gradloom import nn
from gradloom.data.preprocessing import Preprocessing
from gradloom.data.tables.assembly import TableDataset
from gradloom.data.tables.preprocessing import TablePreprocessing
from gradloom.errors import UsageError
from gradloom.models.table_ensemble import TableEnsemble
from gradloom.recipes.job import Conclusion, Job, Outcome
from gradloom.recipes.overrides import Overrides
from gradloom.recipes.recipe import Recipe, resumed_path
from gradloom.recipes.table.conclusion import Extras, conclude
from gradloom.recipes.table.ensemble import EnsembleSettings
from gradloom.recipes.table.settings import TableSettings, is_mostly_text
from gradloom.tensors.tensor import Tensor
from gradloom.train.checkpoints.file import read_outline
from gradloom.train.history import History

NETWORKS: dict[str, type[TableSettings]] = {"ensemble": EnsembleSettings, "mlp": TableSettings}
_MOST_ROWS_FOR_REFIT = 100_000  # beyond them, a ninth more rows are not worth the time
_LEARNT_SINCE = (
    "Warning: The model has learnt the validation rows, and has been trained since, so the score "
    "flatters it. Give --validation-data (validation_data=) rows that it has never seen."
)


class _Earlier(NamedTuple):
    """A model from before a refit, or from before the undoing of one."""

    weights: dict[str, Tensor]
    preprocessing: TablePreprocessing


@dataclass(eq=False)
class TableRecipe(Recipe):
    """A run may end with a refit, in which the model learns the held-out rows too.

    The history is from before that. Another run starts from before that too, since those rows
    validate it.
    """

    dataset: TableDataset
    refit: bool | None = None
    _is_given: bool = field(default=False, repr=False)
    _starts_trained: bool = field(default=False, repr=False)
    _shape: dict[str, Any] = field(default_factory=dict, repr=False)  # settings to replace
    _before_time_refit: _Earlier | None = field(default=None, repr=False)
    _refitted: _Earlier | None = field(default=None, repr=False)  # if this run has undone that

    @classmethod
    def new(cls, dataset: TableDataset, network: str | None, **shape: Any) -> "TableRecipe":
        """`shape` replaces some of the settings, such as `hidden`."""
        is_of_terms = is_mostly_text(dataset) and dataset.preprocessing.encoder is None
        kind = NETWORKS[network or ("mlp" if is_of_terms else "ensemble")]
        settings = dataclasses.replace(kind.for_data(dataset, Overrides()), **shape)
        model = settings.model_for(dataset)
        model.preprocessing = dataset.preprocessing
        return cls(model, dataset, settings.name, _shape=shape)

    def fit(self, **options: Any) -> History:
        """Train as `gradloom train` does. docs/recipes.md lists the arguments."""
        self.follow(resumed_path(options.get("checkpoint")))
        return super().fit(**options)

    def follow(self, checkpoint: Any) -> None:
        """If `checkpoint` is of an MLP, which was once the default, a new ensemble gives way."""
        outline = checkpoint and read_outline(checkpoint)
        is_of_mlp = outline and outline["settings"].get("the model") == "Sequential"
        if is_of_mlp and isinstance(self.model, TableEnsemble) and not self._is_given:
            plain = self.new(self.dataset, "mlp")
            self.model, self.description = plain.model, plain.description

    def job(self, overrides: Overrides) -> Job:
        warnings = self._undo_refit()
        kind = EnsembleSettings if isinstance(self.model, TableEnsemble) else TableSettings
        usual = kind.for_data(self.dataset, overrides, is_new=not self._is_given)
        settings = dataclasses.replace(usual, **self._shape)
        return dataclasses.replace(
            settings.table_job(self.model, self.dataset),
            name=self.description,
            starts_trained=self._starts_trained,
            conclude=functools.partial(self._conclude, settings, self._extras(settings, overrides)),
            notes=(*self.dataset.notes, *warnings),
        )

    @property
    def _is_in_time(self) -> bool:
        split = self.dataset.preprocessing.split
        return split is not None and split.rule == "time"

    def _extras(self, settings: TableSettings, overrides: Overrides) -> Extras:
        """A length that was asked for is all the training, except after a split by time."""
        is_usual = isinstance(self.model, TableEnsemble) and not overrides.has_length
        if self._is_in_time:
            return Extras(refits=self.refit is not False, adds_folds=False)
        is_due = (is_usual and settings.rows <= _MOST_ROWS_FOR_REFIT) or self._refitted is not None
        refits = is_due if self.refit is None else self.refit
        return Extras(refits, adds_folds=is_usual and not self._is_given)

    def _undo_refit(self) -> list[str]:
        """Go back to weights that have not learnt the validation rows. Returns any warning."""
        model, known = self.model, self.model.preprocessing
        if self._before_time_refit is not None:
            model.load_state_dict(self._before_time_refit.weights)
            known, self._before_time_refit = self._before_time_refit.preprocessing, None
        model.preprocessing = self.dataset.preprocessing.with_intervals(known.intervals)
        if not (isinstance(model, TableEnsemble) and model.has_refit):
            return []
        refitted = _Earlier({n: x.detach() for n, x in model.named_parameters()}, known)
        if not self.dataset.spares_refit and model.undo_refit():
            self._refitted = refitted
            return []
        model.forget_refit()
        return [] if self.dataset.spares_refit else [_LEARNT_SINCE]

    def _conclude(self, settings: TableSettings, extras: Extras, outcome: Outcome) -> Conclusion:
        model, refitted = self.model, self._refitted
        self._refitted, weights = None, model.state_dict()
        has_start_won, in_time = outcome.rejected is not None, self._is_in_time
        extras = extras._replace(refits=extras.refits and (in_time or not has_start_won))
        conclusion = conclude(settings, model, self.dataset, outcome, extras)
        if conclusion.refitted is not None and in_time:
            self._before_time_refit = _Earlier(weights, model.preprocessing)
        elif refitted is not None and has_start_won:  # so they get their own refit back
            assert isinstance(model, TableEnsemble)
            before = model.flat_weights()
            model.load_state_dict(refitted.weights, strict=False)
            model.remember_refit(before)
            model.preprocessing = refitted.preprocessing
        return conclusion


def table_recipe(
    dataset: TableDataset, network: nn.Module | str | None = None, *, refit: bool | None = None
) -> TableRecipe:
    """What `gradloom train` does for a table: by default, an ensemble of a size for its rows.

    `network` is "ensemble", "mlp", a model of your own, or a trained one. The model gets the
    dataset's preprocessing. `refit` says whether it ends by learning the held-out rows too.
    """
    if not isinstance(dataset, TableDataset):
        raise UsageError(
            f"table_recipe takes what gl.data.table returns, but got {type(dataset).__name__}."
        )
    if isinstance(network, nn.Module):
        recipe = _for_given(network, dataset)
    elif network is None or (isinstance(network, str) and network in NETWORKS):
        recipe = TableRecipe.new(dataset, network)
    else:
        raise UsageError(
            f"The network is {', '.join(map(repr, NETWORKS))}, or an nn.Module, as gl.load "
            f"returns, but got {network!r}."
        )
    if refit and not recipe._is_in_time and not isinstance(recipe.model, TableEnsemble):
        raise UsageError(
            "Only the ensemble can refit after a split that is not by time, since it keeps the "
            "weights that were validated. Leave out --refit (refit=), or train the ensemble."
        )
    recipe.refit = refit
    return recipe


def _for_given(network: nn.Module, dataset: TableDataset) -> TableRecipe:
    known = network.preprocessing
    if known is not None and _encoding(known) != _encoding(dataset.preprocessing):
        raise UsageError(
            "The model was trained on other columns or scales than this data set has. Read the "
            "table with gl.data.table(..., preprocessing=model.preprocessing)."
        )
    if dataset.fold_count:
        raise UsageError(
            "Cross-validation builds a new network for each fold, so it cannot use a given one. "
            "Leave out folds=, or the network."
        )
    if not (isinstance(network, TableEnsemble) and network.has_refit and known is not None):
        network.preprocessing = dataset.preprocessing  # a refit's record stays until it is undone
    description = f"the given {type(network).__name__}"
    return TableRecipe(
        network, dataset, description, _is_given=True, _starts_trained=known is not None
    )


def _encoding(preprocessing: Preprocessing) -> dict[str, Any]:
    return preprocessing.to_config() | {"split": None, "intervals": None}
