"""The `assess` function, which measures how well a fitted model describes data."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from jaxtyping import ArrayLike, PRNGKeyArray

from ..._models.ising import Ising
from ..._models.k_pairwise import potential_of
from ..._models.kinetic_ising import KineticIsing
from ..._support.device import on_automatic_axes
from ..._support.options import option
from ..._support.summary import indented
from ...units._base import are_categories
from ..data.inputs import Inputs
from ..data.rows import Fold, Rows, moments_of, overlaps
from ..kinds.binary import mean_log_weight
from ..kinds.categorical import CATEGORICAL
from ..methods.imputation import filled_in
from ..methods.table import METHODS, kind_of, make_options, method_for
from ..methods.titles import method_title
from ..result import Fit
from ..selection.held_out import held_out_scores
from . import generated
from .activity import activity_error
from .correlations import OTHER_ROWS, closer_match
from .enumerated import MAX_ENUMERATED, exact_statistics, some_triplets
from .generated import rms
from .observed import samples_of
from .potts_report import assess_potts
from .refit import any_rows, options_of, with_memory_of
from .warnings import data_warnings, score_warnings

_MEAN_FIELD = ("nmf", "tap", "weiss-lsq", "tap-lsq", "bethe", "sessak-monasson")


@dataclass(frozen=True, eq=False)
class Report:
    """The result of `assess` for binary data. Scores are in nats per row, and higher is better.

    Attributes:
        measure: The name of the held-out score. It is "log-likelihood" up to 20 spins and for a
            kinetic fit. It is "log-pseudolikelihood" for more spins, or if summing over the missing
            values would be slow.
        held_out: On the training data, this is the cross-validated score, for which the model is
            refitted in each fold with the same method and settings. It is NaN if holding out rows
            makes the data singular. On new data, it is the score of the fitted model.
        held_out_independent: The same score for a model of independent spins, as a baseline. That
            model is regularised by adding one uniformly random row.
        log_likelihood: The mean log-likelihood of the rows under the fitted model, or None if any
            value is missing.
        log_likelihood_error: The standard error of the estimate of log Z, and therefore of
            `log_likelihood`. It is zero if log Z is exact.
        means_error: The root-mean-square (RMS) difference between the means of the model and of the
            data.
        means_noise: The value of `means_error` that sampling error alone would give.
        covariance_error: The RMS difference between the covariances of the model and of the data,
            over all pairs.
        covariance_noise: The value of `covariance_error` that sampling error alone would give.
        moments_by: How the statistics of the model were computed: "enumeration" or "sampling".
        warnings: The problems that were found, and what to do about them.
        entropy: The entropy of the model, in nats.
        multi_information: The entropy of independent spins with the same means as the model, minus
            `entropy`. A penalty on the couplings lowers the multi-information, often by a large
            amount.
        is_penalised: Whether the couplings were shrunk by `l1`, `l2` or "elasso".
        multi_information_bound: A lower bound on the multi-information of an unpenalised fit of
            these rows. It is `log_likelihood` plus the sum of the entropies of the single columns,
            but at least zero. It is None if any value is missing.
        block_length: The number of consecutive rows that were held out together, which is 1 for
            independent rows.
        effective_rows: The number of independent rows that would estimate the means as precisely as
            these possibly autocorrelated rows do.
        data_means: The means of the data, with any missing values sampled from the model.
        model_means: The means of the model.
        data_covariance: The covariance matrix of the data, with any missing values sampled from the
            model.
        model_covariance: The covariance matrix of the model.
        data_activity: P(K), the fraction of the complete rows in which K spins are +1, for K from 0
            to n.
        data_activity_error: The standard error of `data_activity`, which allows for autocorrelation
            between the rows.
        model_activity: P(K) under the model.
        triplets: The indices of triplets of spins, of shape `(count, 3)`. If there are more than
            2,000 triplets, 2,000 are chosen at random.
        data_triplets: The third central moment of each triplet in the data.
        model_triplets: The third central moment of each triplet under the model.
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
    log_likelihood_error: float
    entropy: float
    multi_information: float
    is_penalised: bool
    multi_information_bound: float | None
    block_length: int
    effective_rows: float
    data_means: np.ndarray = field(repr=False)
    model_means: np.ndarray = field(repr=False)
    data_covariance: np.ndarray = field(repr=False)
    model_covariance: np.ndarray = field(repr=False)
    data_activity: np.ndarray = field(repr=False)
    data_activity_error: np.ndarray = field(repr=False)
    model_activity: np.ndarray = field(repr=False)
    triplets: np.ndarray = field(repr=False)
    data_triplets: np.ndarray = field(repr=False)
    model_triplets: np.ndarray = field(repr=False)

    def __repr__(self) -> str:
        return (
            f"<Report: held-out {self.measure} {self.held_out:.6g} nats per row (independent "
            f"model: {self.held_out_independent:.6g}); RMS error of the means "
            f"{self.means_error:.2g} (sampling error: {self.means_noise:.2g}), and of the "
            f"covariances {self.covariance_error:.2g} (sampling error: "
            f"{self.covariance_noise:.2g}){indented(self.warnings)}>"
        )


@on_automatic_axes
def assess(
    fit: Fit,
    data: Any,
    *,
    key: PRNGKeyArray | None = None,
    weights: ArrayLike | None = None,
    block_length: int | None = None,
    trials: ArrayLike | None = None,
) -> Any:
    """Measure how well a fit describes its training data, or new data with the same columns.

    The report gives a held-out score, and compares the moments of the model with those of the data.
    On the training data, the score comes from cross-validation, which refits the model up to five
    times. On new data, nothing is refitted. This function cannot run under `jit`, `vmap` or `grad`.

    Autocorrelated rows are held out in blocks, and their standard errors are based on the effective
    number of rows. For a kinetic fit, the scores and the entropy are per transition, and the
    moments are the equal-time moments of a simulation.

    Args:
        fit: A `Fit` of binary, categorical or kinetic data.
        data: The rows that were fitted, or other rows with the same columns.
        key: The random key for the folds and for sampling. By default a fixed key is used.
        weights: How many times each row counts. For the training data, pass the same weights as you
            passed to `fit`.
        block_length: The number of consecutive rows that are held out together. By default it is
            `fit.block_length` if `data` is the training data and that attribute is set, and is
            otherwise estimated from the autocorrelation of the rows. Pass 1 to treat the rows as
            independent.
        trials: For a kinetic fit, the label of each row's trial. The fit stores the trials of its
            training data, so you need this only for new data.

    Returns:
        A `Report` for binary data, or a `PottsReport` for categorical data and alignments.

    Examples:
        The model of two spins that usually agree predicts held-out rows better than independent
        spins do.

        >>> data = np.repeat([[1, 1], [0, 0], [1, 0], [0, 1]], [400, 400, 100, 100], axis=0)
        >>> report = pf.assess(pf.fit(data, "bethe"), data)
        >>> print(f"{report.held_out:.1f} against {report.held_out_independent:.1f}")
        -1.2 against -1.4
    """
    if isinstance(fit, Fit) and _is_potts(fit):
        if trials is not None:
            raise ValueError("trials applies only to a kinetic fit. Leave it out.")
        return assess_potts(fit, data, key, weights, block_length)
    inputs, rows, is_training = any_rows(fit, data, weights, trials)
    kind = kind_of(inputs.data)
    if is_training:
        inputs = with_memory_of(fit, inputs, block_length)
        options = options_of(fit, inputs, key).starting_from(fit.model)
    else:  # Nothing is refitted, so the method of the fit does not have to suit these rows.
        inputs = inputs.with_memory(block_length)
        options = make_options(inputs, kind.independent, key=key)
    memory = inputs.memory
    couplings, fields, potential = fit.model.couplings, fit.model.fields, potential_of(fit.model)
    whole = samples_of(filled_in(rows, couplings, fields, options.key, potential))
    rows = samples_of(rows)
    n, size, moments = len(fit.names), rows.counts.sum(), moments_of(whole)
    m, c = np.asarray(moments.means, float), np.asarray(moments.covariance, float)
    triplets = some_triplets(n)
    if kind.is_directed:
        model = _sampled(fit.model, generated.simulated(fit.model, options.key), triplets)
    elif n <= MAX_ENUMERATED:
        model = _enumerated(fit.model)
    else:
        model = _sampled(fit.model, generated.with_log_z(fit.model, options.key), triplets)
    scores = (
        held_out_scores(fit.method, inputs, options, fit.model)
        if is_training
        else _scores(fit, inputs, model)
    )
    pairs, seen = np.triu_indices(n, 1), np.maximum(overlaps(rows), 1)
    means_factor = memory.time_of_means / seen.diagonal() + 1 / model.draws
    pairs_factor = memory.time_of_pairs / seen + 1 / model.draws
    pair_variances = np.outer(1 - m**2, 1 - m**2) + 4 * np.outer(m, m) * c - c**2
    errors = (
        rms(model.means - m),
        rms(np.sqrt(np.maximum(1 - m**2, 4 / size) * means_factor)),
        rms((model.covariance - c)[pairs]),
        rms(np.sqrt(np.maximum(pair_variances, 4 / size) * pairs_factor)[pairs]),
    )
    warnings = [*filter(generated.is_unlike, fit._warnings)]
    if is_training and not warnings and fit.method != kind.independent:
        wanted = generated.Activity.of_moments(m, c, size / memory.time_of_means)
        complaint = generated.complaint(model.summary, wanted)
        warnings += [generated.as_warning(complaint)] if complaint else []
    warnings += data_warnings(fit, inputs) if is_training else []
    warnings += score_warnings(fit, scores) + _moment_warnings(fit, rows, errors, is_training)
    activity, third = _counted(np.asarray(rows.cells).reshape(-1, n), rows.counts, m, triplets)
    # If values are missing, the complete rows may not be typical, so P(K) is not checked.
    is_pairwise = not kind.is_directed and potential is None and fit.method != kind.independent
    if is_training and is_pairwise and rows.complete:
        warnings += _activity_warnings(activity, model.activity, means_factor.max())
    if not rows.complete:
        likelihood = None
    elif kind.is_directed:
        likelihood = kind.score(fit.model, Fold(inputs.data, inputs.data))
    else:
        likelihood = mean_log_weight(fit.model, m, c, activity) - model.log_z
    information = _entropy_alone(model.means) - model.entropy
    bound = None if likelihood is None else max(_entropy_alone(m) + likelihood, 0.0)
    is_lasso = fit.method == "elasso" or (float(fit.l1) > 0 and fit._sparse_mask is None)
    is_penalised = is_lasso or float(fit.l2) > 0
    return Report(
        **scores,
        log_likelihood=likelihood,
        means_error=errors[0],
        means_noise=errors[1],
        covariance_error=errors[2],
        covariance_noise=errors[3],
        moments_by="sampling" if np.isfinite(model.draws) else "enumeration",
        warnings=tuple(warnings),
        log_likelihood_error=model.log_z_error,
        entropy=model.entropy,
        multi_information=information,
        is_penalised=is_penalised,
        multi_information_bound=bound,
        block_length=memory.block_length,
        effective_rows=size / memory.time_of_means,
        data_means=m,
        model_means=model.means,
        data_covariance=c,
        model_covariance=model.covariance,
        data_activity=activity,
        data_activity_error=activity_error(inputs, rows, activity),
        model_activity=model.activity,
        triplets=triplets,
        data_triplets=third,
        model_triplets=model.triplets,
    )


def _is_potts(fit: Fit) -> bool:
    return fit.method in METHODS[CATEGORICAL] and are_categories(fit.model.units)


def _entropy_alone(means: np.ndarray) -> float:
    """Return the entropy of independent spins with these means."""
    chances = np.maximum((1 + np.outer(means, [-1, 1])) / 2, 1e-300)
    return float(-np.sum(chances * np.log(chances)))


@dataclass(frozen=True)
class _Figures:
    """The statistics of a model, computed by enumeration or estimated from samples."""

    log_z: float
    log_z_error: float
    entropy: float
    means: np.ndarray
    covariance: np.ndarray
    activity: np.ndarray
    triplets: np.ndarray
    summary: generated.Activity
    draws: float = np.inf  # the effective number of independent samples


def _enumerated(model: Ising) -> _Figures:
    log_z, m, c, activity, third = exact_statistics(model)
    entropy = log_z - mean_log_weight(model, m, c, activity)
    return _Figures(log_z, 0.0, entropy, m, c, activity, third, generated.Activity.of_moments(m, c))


def _sampled(model: Any, drawn: generated.Drawn, triplets: np.ndarray) -> _Figures:
    states, (m, errors) = drawn.states.reshape(-1, len(model.fields)), drawn.average(drawn.states)
    higher = _counted(states, np.ones(len(states)), m, triplets)
    worth = min(len(states), np.sum(1 - m**2) / max(np.sum(errors**2), 1e-30))
    c = np.atleast_2d(np.cov(states.T, bias=True))
    if isinstance(model, KineticIsing):  # Its transitions are normalised, so it needs no log Z.
        local = states @ np.asarray(model.couplings).T + np.asarray(model.fields)
        entropies = np.logaddexp(local, -local) - local * np.tanh(local)
        totals = 0.0, 0.0, float(entropies.sum(axis=1, dtype=float).mean())
    else:
        entropy = drawn.log_z - mean_log_weight(model, m, c, higher[0])
        totals = drawn.log_z, drawn.log_z_error, entropy
    return _Figures(*totals, m, c, *higher, generated.Activity.of_draws(drawn), max(worth, 1))


def _counted(
    spins: np.ndarray, weights: np.ndarray, means: np.ndarray, triplets: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return P(K) over the complete rows, and each triplet's moment where it is observed."""
    activity = np.bincount(np.sum(spins > 0, axis=1), weights * spins.all(axis=1), len(means) + 1)
    sums = np.zeros((2, len(triplets)))
    for start in range(0, len(spins), 1024):
        part, counts = (
            spins[start : start + 1024].T,
            weights[start : start + 1024].astype(np.float32),
        )
        seen = part != 0
        x = ((part - means[:, None]) * seen).astype(np.float32)
        sums[0] += np.prod(x[triplets.T], axis=0) @ counts
        sums[1] += counts.sum() if seen.all() else seen[triplets.T].all(axis=0) @ counts
    with np.errstate(invalid="ignore"):
        return activity / activity.sum(), sums[0] / sums[1]


def _scores(fit: Fit, inputs: Inputs, model: _Figures) -> dict[str, Any]:
    """Score new rows. The independent model gets the means of the training data."""
    rows: Any = inputs.data
    known = fit._signature if fit._centres is None else fit._centres
    means = model.means if known is None else np.asarray(known, float)
    count = np.inf if fit.n_samples is None else float(fit.n_samples)
    fields = inputs.scalar(np.arctanh(np.clip(means / (1 + 1 / count), -1 + 1e-7, 1 - 1e-7)))
    kind = kind_of(rows)
    scored = (fit.model, kind.model(0 * fit.model.couplings, fields))
    held_out, independent = (kind.score(x, Fold(rows, rows)) for x in scored)
    return {
        "measure": kind.measure(rows),
        "held_out": held_out,
        "held_out_independent": independent,
    }


def _activity_warnings(data: np.ndarray, model: np.ndarray, inverse_size: float) -> list[str]:
    """Suggest the K-pairwise model if a pairwise model clearly gets some P(K) wrong.

    `inverse_size` is the sum of one over the effective number of rows, and one over the effective
    number of samples from the model.
    """
    larger = np.maximum(data, model)
    excess = (
        np.abs(model - data) - 4 * np.sqrt(larger * inverse_size) - np.maximum(0.1 * larger, 0.01)
    )
    if not excess[k := excess.argmax()] > 0:
        return []
    return [
        f"The model does not match P(K), the probability that K spins are +1. For K = {k} it gives "
        f"{model[k]:.3f}, but the data has {data[k]:.3f}. To fit P(K) as well, use "
        f"{option('method', 'k-pairwise')}."
    ]


def _moment_warnings(fit: Fit, rows: Rows, errors: tuple, is_training: bool) -> list[str]:
    excess = max(error / max(noise, 1e-12) for error, noise in (errors[:2], errors[2:]))
    if not excess > 3 or fit.method.endswith("independent"):
        return []
    missed = (
        f"The model does not match the means or covariances of the data: they differ by "
        f"{excess:.0f} standard errors (RMS)."
    )
    if not is_training:
        return [f"{missed} {OTHER_ROWS}"]
    if isinstance(fit.model, KineticIsing):
        return [
            f"{missed} The spins of a kinetic model do not interact within one time step, so "
            "shorter time steps may help."
        ]
    if method_for(rows, fit.method).samples:
        return [f"{missed} {closer_match()}"]
    cause = (
        f"The data is too strongly coupled for {method_title(fit.method)}. Use"
        if fit.method in _MEAN_FIELD
        else "For a closer match, use less regularisation, or use"
    )
    methods = f"{option('method', 'exact')} or {option('method', 'monte-carlo')}"
    return [f"{missed} {cause} maximum likelihood ({methods})."]
