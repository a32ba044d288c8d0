"""The default recipe for a table as scikit-learn estimators, for its pipelines and searches."""

from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np

from gradloom.checks import checked_count
from gradloom.data.preprocessing import softmax
from gradloom.data.tables import table
from gradloom.dtypes import Array
from gradloom.errors import UsageError
from gradloom.recipes.table.recipe import NETWORKS, TableRecipe
from gradloom.tensors.ops import randomness
from gradloom.train.prediction import predict

try:
    from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
    from sklearn.utils.multiclass import check_classification_targets
    from sklearn.utils.validation import (
        check_array,
        check_consistent_length,
        check_is_fitted,
        check_random_state,
        column_or_1d,
        validate_data,
    )
except ImportError as error:
    raise ImportError(
        "gl.sklearn needs scikit-learn 1.6 or later. Run: pip install --upgrade scikit-learn"
    ) from error

__all__ = ["Classifier", "Regressor"]

_TARGET = "the target y"
_ROWS_AT_ONCE = 256


class _Estimator(BaseEstimator):  # type: ignore[misc]
    _task: ClassVar[str]

    def __init__(
        self,
        hidden: Sequence[int] | None = None,
        *,
        network: str | None = None,
        dropout: float | None = None,
        epochs: int | None = None,
        batch_size: int | None = None,
        lr: float | None = None,
        validation: float | None = None,
        random_state: Any = None,
    ) -> None:
        self.hidden = hidden
        self.network = network
        self.dropout = dropout
        self.epochs = epochs
        self.batch_size = batch_size
        self.lr = lr
        self.validation = validation
        self.random_state = random_state

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _checked(self, X: Any, y: Any) -> tuple[dict[str, Any], Array]:
        """The columns by name, and the targets."""
        self._takes_words = _has_words(X)
        if self._takes_words:
            validate_data(self, X, y, skip_check_array=True)
            y = check_array(column_or_1d(y, warn=True), ensure_2d=False, dtype=None, input_name="y")
            check_consistent_length(X, y)
        else:
            X, y = validate_data(self, X, y, ensure_all_finite="allow-nan", ensure_min_samples=2)
        names = getattr(self, "feature_names_in_", range(self.n_features_in_))
        self._names = [name if isinstance(name, str) else f"x{name}" for name in names]
        return self._columns(X), y

    def _columns(self, X: Any) -> dict[str, Any]:
        if hasattr(X, "columns"):
            return dict(zip(self._names, (X[name] for name in X.columns), strict=True))
        return dict(
            zip(
                self._names,
                np.asarray(X, None if isinstance(X, np.ndarray) else object).T,
                strict=True,
            )
        )

    def _train(self, columns: dict[str, Any], targets: Array) -> None:
        seed = int(check_random_state(self.random_state).randint(2**31 - 1))
        data = table(
            columns | {_TARGET: targets},
            _TARGET,
            task=self._task,
            # A pipeline has chosen the numbers already, so none is taken for an identifier.
            types=None if self._takes_words else dict.fromkeys(columns, "number"),
            validation=self.validation,
            split="random",  # scikit-learn's own splitters measure the estimator
            seed=seed,
        )
        if self.network not in (None, *NETWORKS):
            raise UsageError(f"network is {' or '.join(NETWORKS)}, but got {self.network!r}.")
        shape = self._shape()
        is_linear = shape.get("hidden") == ()  # which the ensemble's embeddings would not be
        with randomness.preserved():
            randomness.seed(seed)
            recipe = TableRecipe.new(data, "mlp" if is_linear else self.network, **shape)
            history = recipe.fit(
                epochs=self.epochs, batch_size=self.batch_size, lr=self.lr, progress=False
            )
        self.history_ = dict(history)
        self.model_, self.description_ = recipe.model.eval(), data.description

    def _shape(self) -> dict[str, Any]:
        shape: dict[str, Any] = {} if self.dropout is None else {"dropout": float(self.dropout)}
        if self.hidden is not None:
            widths = np.atleast_1d(self.hidden).tolist()
            shape["hidden"] = tuple(checked_count("A hidden layer's width", n) for n in widths)
        return shape

    def _outputs(self, X: Any) -> Array:
        check_is_fitted(self, "model_")
        if self._takes_words:
            validate_data(self, X, reset=False, skip_check_array=True)
        else:
            X = validate_data(self, X, reset=False, ensure_all_finite="allow-nan")
        preprocessing: Any = self.model_.preprocessing
        # As a Table, new categories and far values raise no warnings, which would flood a search.
        rows = preprocessing.read(self._columns(X))
        # With batches of one size, a row's result does not depend on how many come with it.
        batches = (
            (np.pad(batch, ((0, _ROWS_AT_ONCE - len(batch)), (0, 0))), None)
            for batch in preprocessing.batches(rows, _ROWS_AT_ONCE)
        )
        outputs = predict(self.model_.forward, batches, batch_size=_ROWS_AT_ONCE)
        return outputs[: len(rows)].astype(np.float64)


class Classifier(ClassifierMixin, _Estimator):  # type: ignore[misc]
    """A neural network that predicts classes. Each setting left at None is fitted to the data."""

    _task = "classification"

    def fit(self, X: Any, y: Any) -> Self:
        columns, y = self._checked(X, y)
        check_classification_targets(y)
        self.classes_, ids = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise UsageError(f"y has only one class, {y[0]!r}, so there is nothing to learn.")
        self._train(columns, ids)
        return self

    def predict_proba(self, X: Any) -> Array:
        """[rows, classes], in the order of `classes_`."""
        return softmax(self._outputs(X))

    def predict(self, X: Any) -> Array:
        ids = self._outputs(X).argmax(1)
        labels: Array = self.classes_[ids]
        return labels


class Regressor(RegressorMixin, _Estimator):  # type: ignore[misc]
    """A neural network that predicts a number. Each setting left at None is fitted to the data."""

    _task = "regression"

    def fit(self, X: Any, y: Any) -> Self:
        columns, y = self._checked(X, y)
        self._train(columns, y.astype(np.float64))
        return self

    def predict(self, X: Any) -> Array:
        outputs = self._outputs(X)
        assert self.model_.preprocessing is not None
        answers: Array = self.model_.preprocessing.answers(outputs)
        return answers

    def predict_interval(self, X: Any) -> Array:
        """[rows, 2]: the ends of each row's 90% prediction interval."""
        answers = self.predict(X)
        bounds: Array | None = self.model_.preprocessing.bounds(answers)
        if bounds is None:
            raise UsageError("Too few rows were held out for intervals. Fit on more rows.")
        return bounds


def _has_words(X: Any) -> bool:
    """Whether this is a data frame with a column that is not numbers."""
    return hasattr(X, "columns") and any(
        np.asarray(X[name]).dtype.kind not in "biuf" for name in X.columns
    )
