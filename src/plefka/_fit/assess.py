"""How far to trust a fit."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from jaxtyping import ArrayLike, PRNGKeyArray

from .._models.enumeration import exact_moments
from .._models.ising import Ising
from .._sample.sample import sample
from .._support.sharding import on_automatic_axes
from .._support.trace_cache import cached_jit
from .cautions import data_warnings, overlaps, score_warnings
from .held_out import held_out_scores
from .refit import inputs_and_options
from .result import Fit
from .rows import moments_of

_MAX_ENUMERATED = 24
_MEAN_FIELD = ("nmf", "tap", "weiss-lsq", "tap-lsq", "bethe", "sessak-monasson")
_exact_moments = cached_jit(exact_moments)


@dataclass(frozen=True, eq=False)
class Report:
    """The result of `assess`. Scores are in nats a row, and higher is better.

    Attributes:
        measure: "log-likelihood" up to 20 spins, and otherwise "log-pseudolikelihood".
        held_out: The score of the same method and settings on rows that it was not fitted to.
            NaN if leaving rows out makes the data singular.
        held_out_independent: The same for independent spins, with one imaginary row.
        log_likelihood: The mean over the data itself; None past 24 spins or with missing cells.
        means_error: The RMS difference between the model's means and the data's.
        covariance_error: The same for the covariances of all pairs.
        means_noise, covariance_noise: What sampling error alone would make them.
        moments_by: How the model's moments were found: "enumeration" or "sampling".
        warnings: Reasons for doubt, each with a remedy.
        data_means, model_means, data_covariance, model_covariance: The moments themselves.
    """

    measure: str
    held_out: float
    held_out_independent: float
    log_likelihood: float | None
    means_error: float
    means_noise: float
    covariance_error: float
    covariance_noise: float
    moments_by: str
    warnings: tuple[str, ...]
    data_means: np.ndarray = field(repr=False)
    model_means: np.ndarray = field(repr=False)
    data_covariance: np.ndarray = field(repr=False)
    model_covariance: np.ndarray = field(repr=False)


@on_automatic_axes
def assess(
    fit: Fit, data: Any, *, key: PRNGKeyArray | None = None, weights: ArrayLike | None = None
) -> Report:
    """Check a fit against the samples that it was fitted to.

    The held-out score refits up to five times. Runs eagerly; `key` is fixed by default.
    """
    inputs, rows, options = inputs_and_options(fit, data, weights, key)
    n, size = len(fit.names), rows.counts.sum()
    scores = held_out_scores(fit.method, rows, options)

    moments = moments_of(inputs.data)
    m, c = np.asarray(moments.means, float), np.asarray(moments.covariance, float)
    log_likelihood, draws = None, np.inf
    if n <= _MAX_ENUMERATED:
        log_z, means, covariance = (np.asarray(x, float) for x in _exact_moments(fit.model))
        if rows.complete:
            parts = fit.model.couplings, fit.model.fields, fit.model.offset
            w, h, offset = (np.asarray(x, float) for x in parts)
            log_likelihood = float(np.sum(w * (c + np.outer(m, m))) / 2 + h @ m + offset - log_z)
    else:
        means, covariance, draws = _sampled_moments(fit.model, options.key)

    pairs, share = np.triu_indices(n, 1), 1 / np.maximum(overlaps(rows), 1) + 1 / draws
    pair_variances = np.outer(1 - m**2, 1 - m**2) + 4 * np.outer(m, m) * c - c**2
    errors = (
        _rms(means - m),
        _rms(np.sqrt(np.maximum(1 - m**2, 4 / size) * share.diagonal())),
        _rms((covariance - c)[pairs]),
        _rms(np.sqrt(np.maximum(pair_variances, 4 / size) * share)[pairs]),
    )
    warnings = data_warnings(fit, inputs) + score_warnings(fit, scores)
    warnings += _moment_warnings(fit, errors)
    figures = (scores["measure"], scores["held_out"], scores["held_out_independent"])
    how = "enumeration" if n <= _MAX_ENUMERATED else "sampling"
    return Report(*figures, log_likelihood, *errors, how, tuple(warnings), m, means, c, covariance)


def _rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(values**2))) if values.size else 0.0


def _sampled_moments(model: Ising, key: PRNGKeyArray) -> tuple[np.ndarray, np.ndarray, int]:
    n = model.fields.size
    draws = int(np.clip(2e8 / n**2, 2_000, 100_000))
    states = np.asarray(sample(model, key, draws, n_chains=min(draws // 16, 1024), thin=4), float)
    return states.mean(axis=0), np.cov(states.T, bias=True), draws


def _moment_warnings(fit: Fit, errors: tuple) -> list[str]:
    excess = max(error / max(noise, 1e-12) for error, noise in (errors[:2], errors[2:]))
    if not excess > 3 or fit.method == "independent":
        return []
    cause = (
        f"It is too strongly coupled for {fit.method}; use"
        if fit.method in _MEAN_FIELD
        else "To match them, use less regularisation, or"
    )
    return [
        f"The model misses the data's moments by {excess:.0f} times their sampling error. "
        f"{cause} the method exact or monte-carlo."
    ]
