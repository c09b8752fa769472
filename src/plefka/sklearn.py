"""A scikit-learn estimator. It needs the extra `sklearn`."""

from typing import Any, Self

import jax
import numpy as np

try:
    from sklearn.base import BaseEstimator, DensityMixin
    from sklearn.utils import check_random_state
    from sklearn.utils.validation import check_is_fitted
except ImportError:
    raise ImportError("plefka.sklearn needs scikit-learn. Run: pip install scikit-learn") from None

from ._data.cells import meaning
from ._data.coding import recode
from ._data.grid import as_grid
from ._fit.data.inputs import as_table
from ._fit.fit import fit
from ._fit.kinds.binary import row_scores
from ._sample.sample import sample

__all__ = ["IsingEstimator"]


class IsingEstimator(DensityMixin, BaseEstimator):
    """`plefka.fit` as an estimator, for `GridSearchCV` and pipelines.

    The parameters are those of `plefka.fit`; `random_state` seeds it and `sample`.

    Attributes:
        fit_: The `plefka.Fit`.
        couplings_, fields_: Its model's parameters, in ±1 coding.
    """

    def __init__(
        self,
        method: str = "auto",
        *,
        pseudocount: float | None = None,
        l2: float | None = None,
        l1: float | str | None = None,
        mask: Any = None,
        random_state: Any = 0,
    ) -> None:
        self.method = method
        self.pseudocount = pseudocount
        self.l2 = l2
        self.l1 = l1
        self.mask = mask
        self.random_state = random_state

    def fit(self, X: Any, y: None = None, sample_weight: Any = None) -> Self:
        """Fit to the rows of `X`, in any coding that `plefka.fit` takes."""
        table, settings = as_table(X), self.get_params()
        del settings["random_state"]
        self.fit_ = fit(table, key=self._key(self.random_state), weights=sample_weight, **settings)
        self.couplings_ = np.asarray(self.fit_.model.couplings)
        self.fields_ = np.asarray(self.fit_.model.fields)
        # Columns that were left out, such as ids, are no features.
        self.n_features_in_ = len(table.names)
        if hasattr(X, "columns") and all(isinstance(name, str) for name in X.columns):
            self.feature_names_in_ = np.asarray(table.names, object)
        elif hasattr(self, "feature_names_in_"):
            del self.feature_names_in_
        self._means = table.spins.sum(axis=0) / np.maximum(np.count_nonzero(table.spins, axis=0), 1)
        return self

    def score_samples(self, X: Any) -> np.ndarray:
        """Each row's log-likelihood; past 20 spins, its log-pseudolikelihood."""
        check_is_fitted(self)
        spins = recode(as_grid(X), self.fit_.names, self.fit_.coding)
        return row_scores(self.fit_.model, spins, self._means)

    def score(self, X: Any, y: None = None, sample_weight: Any = None) -> float:
        """The mean of `score_samples`."""
        return float(np.average(self.score_samples(X), weights=sample_weight))

    def sample(self, n_samples: int = 1, random_state: Any = None) -> np.ndarray:
        """Rows drawn from the model, with the labels of the data that it was fitted to."""
        check_is_fitted(self)
        key = self._key(self.random_state if random_state is None else random_state)
        up = np.asarray(sample(self.fit_.model, key, n_samples)) > 0
        # A column that was constant has one label only.
        labels = [
            [_as_given(low or high), _as_given(high or low)] for low, high in self.fit_.coding
        ]
        text = any(isinstance(label, str) for pair in labels for label in pair)
        low, high = np.array(labels, object if text else None).T
        return np.asarray(np.where(up, high, low))

    @staticmethod
    def _key(random_state: Any) -> Any:
        return jax.random.key(check_random_state(random_state).randint(2**31 - 1))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = tags.input_tags.string = True
        return tags


def _as_given(label: str) -> Any:
    value = meaning(label)
    if type(value) is float:
        return int(value) if value.is_integer() else value
    return value if label in ("False", "True") else label
