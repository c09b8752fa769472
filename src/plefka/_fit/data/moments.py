"""Means and covariances, which are all that most methods need from the data."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from ..._support.arrays import as_array, concrete, epsilon, float_dtype
from ..._support.checks import check_scalar
from ..._support.summary import batch_of, span, summary


class Moments(eqx.Module):
    """The means and covariances of ±1 spins, which `fit` accepts in place of samples.

    Each argument is stored as an attribute of the same name.

    Args:
        means: The means ⟨sᵢ⟩, of shape `(n,)`.
        covariance: The covariances ⟨sᵢsⱼ⟩ - ⟨sᵢ⟩⟨sⱼ⟩, of shape `(n, n)`. The diagonal should be 1 -
            means², but may differ slightly, as it does in the result of `numpy.cov` or of linear
            response.
        n_samples: The number of samples that the moments were estimated from, if any.
    """

    means: Float[Array, " n"]
    covariance: Float[Array, "n n"]
    n_samples: Float[Array, ""] | None

    def __init__(
        self, means: ArrayLike, covariance: ArrayLike, n_samples: ArrayLike | None = None
    ) -> None:
        dtype = float_dtype(means, covariance)
        vector, matrix = as_array(means, "means"), as_array(covariance, "covariance")
        if vector.ndim != 1 or vector.size == 0 or matrix.shape != 2 * vector.shape:
            raise ValueError(
                f"means has shape {vector.shape} and covariance has shape {matrix.shape}. Pass "
                "the shapes (n,) and (n, n), and use jax.vmap for a batch."
            )
        _check_values(concrete(vector), concrete(matrix))
        if n_samples is not None:
            check_scalar(n_samples, "n_samples", "positive", lambda n: 0 < n < np.inf)
        self.means = jnp.asarray(vector, dtype)
        self.covariance = jnp.asarray(matrix, dtype)
        self.n_samples = None if n_samples is None else jnp.asarray(n_samples, dtype)

    @summary
    def __repr__(self) -> str:
        rows = "" if self.n_samples is None else f", {span(self.n_samples)} rows"
        return (
            f"{batch_of(self.means.shape[:-1])}{self.means.shape[-1]:,} spins{rows}; "
            f"means {span(self.means)}, covariances {span(self.covariance)}"
        )


def _check_values(means: Any, covariance: Any) -> None:
    if means is None or covariance is None:
        return
    means, covariance = means.astype(float), covariance.astype(float)
    if (outside := ~(np.abs(means) <= 1)).any():
        i = outside.argmax()
        raise ValueError(f"means[{i}] is {means[i]:g}. Pass the means of ±1 spins, from -1 to 1.")
    if not np.isfinite(covariance).all() or np.abs(covariance - covariance.T).max() > 1e-4:
        raise ValueError(
            "covariance must be finite and symmetric. Pass ⟨sᵢsⱼ⟩ - ⟨sᵢ⟩⟨sⱼ⟩ for every pair."
        )
    # A 0/1 column has the variance m(1 - m), which is at most half of a spin's 1 - m².
    variances, implied = covariance.diagonal(), 1 - means**2
    varies = implied > 100 * epsilon(np.float32)
    midway = (means * (1 - means) + implied) / 2 if means.min() >= 0 else 0.3 * implied
    if varies.any() and np.all((variances < midway)[varies]):
        i = varies.argmax()
        raise ValueError(
            f"covariance[{i}, {i}] is {variances[i]:.3g}, but a ±1 spin with mean {means[i]:.3g} "
            f"has variance {implied[i]:.3g}. For 0/1 data, pass 2 * means - 1 and 4 * covariance."
        )


def smoothed(moments: Moments, pseudocount: Array) -> Moments:
    """Return the moments after mixing in the uniform distribution with weight `pseudocount`."""
    kept, means = 1 - pseudocount, moments.means
    identity = jnp.eye(means.size, dtype=means.dtype)
    covariance = kept * moments.covariance + pseudocount * (
        kept * jnp.outer(means, means) + identity
    )
    return Moments(kept * means, covariance, moments.n_samples)
