"""A scikit-learn estimator for Ising models, which needs the optional `sklearn` extra."""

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
    """A scikit-learn density estimator that fits an Ising model with `plefka.fit`.

    Use it in pipelines, or with `GridSearchCV` to tune the regularisation.

    Args:
        method: The fitting method, as in `plefka.fit`.
        pseudocount: The fraction of uniformly random samples that is mixed into the data.
        l2: The strength of the L2 penalty on the couplings.
        l1: The strength of the L1 penalty on the couplings, or "ebic" to select the edges by the
            extended Bayesian information criterion.
        mask: Symmetric booleans of shape `(n, n)`, which are true where a coupling is allowed.
        random_state: The seed for `fit`, and the default seed for `sample`. It is an integer, a
            `numpy.random.RandomState` or None, as usual in scikit-learn.

    Attributes:
        fit_: The `plefka.Fit`.
        couplings_: The fitted couplings in ±1 coding, of shape `(n, n)`.
        fields_: The fitted fields in ±1 coding, of shape `(n,)`.
        n_features_in_: The number of columns that were fitted.
        feature_names_in_: The names of the fitted columns, if the data was a DataFrame whose column
            names are all strings.

    Examples:
        >>> from plefka.sklearn import IsingEstimator
        >>> X = np.repeat([[1, 1], [0, 0], [1, 0], [0, 1]], [40, 40, 10, 10], axis=0)
        >>> estimator = IsingEstimator("exact").fit(X)
        >>> print(f"{estimator.couplings_[0, 1]:.2f}")
        0.69
        >>> print(f"{np.exp(estimator.score_samples(X)[0]):.2f}")  # the probability of [1, 1]
        0.40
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
        """Fit the model to binary data.

        Args:
            X: The data, with one row per sample, in any coding that `plefka.fit` accepts.
            y: Ignored. It is present for compatibility with scikit-learn.
            sample_weight: How many times each row counts, of shape `(rows,)`.

        Returns:
            The fitted estimator.
        """
        table, settings = as_table(X), self.get_params()
        del settings["random_state"]
        self.fit_ = fit(table, key=self._key(self.random_state), weights=sample_weight, **settings)
        self.couplings_ = np.asarray(self.fit_.model.couplings)
        self.fields_ = np.asarray(self.fit_.model.fields)
        # Columns that were left out, such as identifiers, do not count as features.
        self.n_features_in_ = len(table.names)
        if hasattr(X, "columns") and all(isinstance(name, str) for name in X.columns):
            self.feature_names_in_ = np.asarray(table.names, object)
        elif hasattr(self, "feature_names_in_"):
            del self.feature_names_in_
        self._means = table.spins.sum(axis=0) / np.maximum(np.count_nonzero(table.spins, axis=0), 1)
        return self

    def score_samples(self, X: Any) -> np.ndarray:
        """Return the log-likelihood of each row, or its log-pseudolikelihood beyond 20 spins.

        Args:
            X: Rows with the same columns and labels as the training data. Only the observed values
                of a row are scored.

        Returns:
            The scores in nats, of shape `(rows,)`.
        """
        check_is_fitted(self)
        spins = recode(as_grid(X), self.fit_.names, self.fit_.coding)
        return row_scores(self.fit_.model, spins, self._means)

    def score(self, X: Any, y: None = None, sample_weight: Any = None) -> float:
        """Return the mean of `score_samples` over the rows.

        Args:
            X: Rows with the same columns and labels as the training data.
            y: Ignored. It is present for compatibility with scikit-learn.
            sample_weight: The weight of each row in the mean, of shape `(rows,)`.

        Returns:
            The mean score in nats per row. Higher is better.
        """
        return float(np.average(self.score_samples(X), weights=sample_weight))

    def sample(self, n_samples: int = 1, random_state: Any = None) -> np.ndarray:
        """Draw samples from the fitted model.

        Args:
            n_samples: The number of rows to draw.
            random_state: The seed. By default the `random_state` of the estimator is used.

        Returns:
            An array of shape `(n_samples, n)`, with the same labels as the training data.
        """
        check_is_fitted(self)
        key = self._key(self.random_state if random_state is None else random_state)
        up = np.asarray(sample(self.fit_.model, key, n_samples)) > 0
        # A column that was constant has only one label.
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
