"""How far to trust a fit."""

from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jaxtyping import ArrayLike, PRNGKeyArray

from .._data.table import listed
from .._models.enumeration import exact_moments
from .._models.ising import Ising
from .._sample.sample import sample
from .._support.sharding import on_automatic_axes
from .._support.trace_cache import cached_jit
from .held_out import FOLDS, counts, cross_validate, make_folds, measure
from .inputs import Inputs
from .refit import inputs_and_options
from .result import Fit
from .rows import Rows, moments_of
from .singular import degeneracies

_MAX_ENUMERATED = 24
_MEAN_FIELD = ("nmf", "tap", "weiss-lsq", "tap-lsq", "bethe", "sessak-monasson")
_exact_moments, _compiled_overlaps = cached_jit(exact_moments), cached_jit(Rows.overlaps)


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
    n, size = len(fit.names), counts(rows).sum()
    folds = make_folds(rows, options.key, 1 if fit.method == "monte-carlo" else FOLDS)
    held_out = cross_validate(fit.method, folds, options)[0]
    plain = options._replace(pseudocount=inputs.scalar(1 / (size + 1)), l1=None)
    independent = cross_validate("independent", folds, plain)[0]

    moments = moments_of(inputs.data)
    m, c = np.asarray(moments.means, float), np.asarray(moments.covariance, float)
    log_likelihood, draws = None, np.inf
    if n <= _MAX_ENUMERATED:
        log_z, means, covariance = (np.asarray(x, float) for x in _exact_moments(fit.model))
        if rows.complete:
            w, h, offset = (np.asarray(x, float) for x in jax.tree.leaves(fit.model))
            log_likelihood = float(np.sum(w * (c + np.outer(m, m))) / 2 + h @ m + offset - log_z)
    else:
        means, covariance, draws = _sampled_moments(fit.model, options.key)

    pairs, share = np.triu_indices(n, 1), 1 / np.maximum(_overlaps(rows), 1) + 1 / draws
    pair_variances = np.outer(1 - m**2, 1 - m**2) + 4 * np.outer(m, m) * c - c**2
    errors = (
        _rms(means - m),
        _rms(np.sqrt(np.maximum(1 - m**2, 4 / size) * share.diagonal())),
        _rms((covariance - c)[pairs]),
        _rms(np.sqrt(np.maximum(pair_variances, 4 / size) * share)[pairs]),
    )
    warnings = data_warnings(fit, inputs) + _fit_warnings(fit, held_out, independent, errors)
    scores = (measure(rows), held_out, independent, log_likelihood)
    how = "enumeration" if n <= _MAX_ENUMERATED else "sampling"
    return Report(*scores, *errors, how, tuple(warnings), m, means, c, covariance)


def _overlaps(rows: Rows) -> np.ndarray:
    if rows.complete:
        return np.full(2 * rows.spins.shape[-1:], counts(rows).sum())
    return np.asarray(_compiled_overlaps(rows), float)


def _rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(values**2))) if values.size else 0.0


def _sampled_moments(model: Ising, key: PRNGKeyArray) -> tuple[np.ndarray, np.ndarray, int]:
    n = model.fields.size
    draws = int(np.clip(2e8 / n**2, 2_000, 100_000))
    states = np.asarray(sample(model, key, draws, n_chains=min(draws // 16, 1024), thin=4), float)
    return states.mean(axis=0), np.cov(states.T, bias=True), draws


def data_warnings(fit: Fit, inputs: Inputs) -> list[str]:
    """What the data cannot determine, and whether the method finished."""
    found, n = degeneracies(moments_of(inputs.data), fit.names), len(fit.names)
    regularised = any(float(x) > 0 for x in (fit.pseudocount, fit.l2, fit.l1))
    origin = "the regularisation" if regularised else "the method; add --pseudocount or --l2"
    size = counts(inputs.data).sum() if isinstance(inputs.data, Rows) else np.inf
    warnings = []
    if not fit.converged:
        warnings.append(
            f"The fit did not converge (residual {float(fit.residual):.2g}). Add --pseudocount "
            "or --l2, or use another method."
        )
    if found.constant:
        warnings.append(f"Constant columns say nothing of couplings: {listed(found.constant)}.")
    if found.duplicates:
        warnings.append(
            f"Some columns are duplicates or opposites: {listed(found.duplicates, 3)}. Leave one "
            "of each pair out with --exclude."
        )
    if found.n_unseen and fit.method != "independent":
        warnings.append(
            f"In {found.n_unseen:,} of {n * (n - 1) // 2:,} pairs, two values are never seen "
            f"together, as in {found.unseen[0]}. The size of such a coupling comes from {origin}."
        )
    if isinstance(inputs.data, Rows) and not inputs.data.complete:
        warnings += _gap_warnings(fit, _overlaps(inputs.data) / size)
    if size < 10 * n:
        hint = " If the spins are the table's rows, use --transpose." if size < n else ""
        warnings.append(
            f"Too few rows: {size:,.0f} for {n:,} spins, where ten for each spin is a low bar. "
            f"Do not read much into single couplings.{hint}"
        )
    if fit.rootless:
        warnings.append(
            f"The equations of {fit.method} have no root for {int(fit.rootless):,} pairs: the data "
            "is too strongly coupled for it. Use the method auto."
        )
    return warnings


def _gap_warnings(fit: Fit, overlaps: np.ndarray) -> list[str]:
    warnings, missing = [], 1 - overlaps.diagonal().mean()
    apart = np.argwhere(np.triu((overlaps == 0) & np.asarray(fit._mask)))
    if len(apart) and fit.method != "independent":
        pairs = [f"{fit.names[i]!r} and {fit.names[j]!r}" for i, j in apart]
        warnings.append(
            f"Some columns are never observed in the same row: {listed(pairs, 3)}. The data says "
            "nothing of their coupling, so do not read it."
        )
    if missing > 0.03 and fit.method == "pseudolikelihood":
        warnings.append(
            f"{missing:.0%} of the cells are missing, and pseudolikelihood then overstates the "
            "couplings. The methods exact and monte-carlo do not."
        )
    return warnings


def _fit_warnings(fit: Fit, held_out: float, independent: float, errors: tuple) -> list[str]:
    warnings = []
    if np.isnan(held_out):
        warnings.append(
            "No held-out score: without some rows the data is singular. Add --pseudocount."
        )
    elif held_out < independent and fit.method != "independent":
        warnings.append(
            "On held-out rows the model is worse than one with no couplings. Use the method auto."
        )
    excess = max(error / max(noise, 1e-12) for error, noise in (errors[:2], errors[2:]))
    if excess > 3 and fit.method != "independent":
        cause = (
            f"It is too strongly coupled for {fit.method}; use"
            if fit.method in _MEAN_FIELD
            else ("To match them, use less regularisation, or")
        )
        warnings.append(
            f"The model misses the data's moments by {excess:.0f} times their sampling error. "
            f"{cause} the method exact or monte-carlo."
        )
    return warnings
