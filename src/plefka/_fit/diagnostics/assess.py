"""How far to trust a fit."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from jaxtyping import ArrayLike, PRNGKeyArray

from ..._models.ising import Ising
from ..._models.k_pairwise import potential_of
from ..._models.kinetic_ising import KineticIsing
from ..._support.device import on_automatic_axes
from ..._support.summary import indented
from ...units._base import are_categories
from ..data.inputs import Inputs
from ..data.rows import Fold, Rows, moments_of, overlaps
from ..kinds.binary import mean_log_weight
from ..kinds.categorical import CATEGORICAL
from ..methods.imputation import filled_in
from ..methods.table import METHODS, kind_of, make_options, method_for
from ..result import Fit
from ..selection.held_out import held_out_scores
from . import generated
from .activity import activity_error
from .enumerated import MAX_ENUMERATED, exact_statistics, some_triplets
from .generated import rms
from .observed import samples_of
from .potts_report import assess_potts
from .refit import any_rows, options_of, with_memory_of
from .warnings import data_warnings, score_warnings

_MEAN_FIELD = ("nmf", "tap", "weiss-lsq", "tap-lsq", "bethe", "sessak-monasson")


@dataclass(frozen=True, eq=False)
class Report:
    """The result of `assess`. Scores are in nats a row, and higher is better.

    Attributes:
        measure: "log-likelihood" up to 20 spins, and otherwise "log-pseudolikelihood".
        held_out: For the fit's own rows, the score of its method and settings on parts that were
            left out; NaN if that makes the data singular. For other rows, the model's score.
        held_out_independent: The same for independent spins, with one imaginary row.
        log_likelihood: The model's mean over the rows; None if they have missing cells.
        means_error: The RMS difference between the model's means and the data's.
        covariance_error: The same for the covariances of all pairs.
        means_noise, covariance_noise: What sampling error alone would make them.
        moments_by: How the model's figures were found: "enumeration" or "sampling".
        warnings: Reasons for doubt, each with a remedy.
        log_likelihood_error: The standard error of log Z, and so of `log_likelihood`.
        entropy: The model's, in nats.
        multi_information: The entropy of independent spins with the model's means, less that.
            A penalty lowers it, often by much.
        is_penalised: Whether the model is shrunk by `l1`, `l2` or "elasso".
        multi_information_bound: What an unpenalised fit of these rows would have at least: the
            entropy of their columns, plus `log_likelihood`. None if they have missing cells.
        block_length: How many consecutive rows were held out together; 1 for independent rows.
        effective_rows: How many independent rows would give the means as precisely.
        data_means, model_means, data_covariance, model_covariance: The moments themselves. The
            data's missing cells are drawn from the model for them.
        data_activity, model_activity: P(K), the chance that K spins are +1, for K from 0 to n. The
            data's is over its complete rows.
        data_activity_error: The standard error of `data_activity`, which allows for rows' memory.
        triplets: Of shape `(count, 3)`: all, or 2,000 at random.
        data_triplets, model_triplets: Their third central moments.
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
            f"<Report: held-out {self.measure} {self.held_out:.6g} (independent spins "
            f"{self.held_out_independent:.6g}); error of means {self.means_error:.2g} (noise "
            f"{self.means_noise:.2g}), of covariances {self.covariance_error:.2g} (noise "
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
    """Check a fit against its own rows, or any others with the same columns.

    Binary data gives a `Report`. Categorical data and alignments give a `PottsReport`.

    On its own rows, the held-out score refits up to five times. Runs eagerly; `key` is fixed by
    default. Rows with memory are held out in blocks, as `bootstrap` draws them, and their sampling
    errors are those of their effective number.

    A kinetic fit remembers the trials of its own rows, and takes `trials` for others. Its scores
    and its entropy are per transition, and its moments are those within one row of a simulation.
    """
    if isinstance(fit, Fit) and _is_potts(fit):
        if trials is not None:
            raise ValueError("trials is for a kinetic fit. Leave it out.")
        return assess_potts(fit, data, key, weights, block_length)
    inputs, rows, is_own = any_rows(fit, data, weights, trials)
    kind = kind_of(inputs.data)
    if is_own:
        inputs = with_memory_of(fit, inputs, block_length)
        options = options_of(fit, inputs, key).starting_from(fit.model)
    else:  # nothing is fitted, so the fit's method need not suit these rows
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
        if is_own
        else _scores(fit, inputs, model)
    )
    pairs, seen = np.triu_indices(n, 1), np.maximum(overlaps(rows), 1)
    own_share = memory.time_of_means / seen.diagonal() + 1 / model.draws
    share = memory.time_of_pairs / seen + 1 / model.draws
    pair_variances = np.outer(1 - m**2, 1 - m**2) + 4 * np.outer(m, m) * c - c**2
    errors = (
        rms(model.means - m),
        rms(np.sqrt(np.maximum(1 - m**2, 4 / size) * own_share)),
        rms((model.covariance - c)[pairs]),
        rms(np.sqrt(np.maximum(pair_variances, 4 / size) * share)[pairs]),
    )
    warnings = [*filter(generated.is_unlike, fit._warnings)]
    if is_own and not warnings and fit.method != kind.independent:
        wanted = generated.Activity.of_moments(m, c, size / memory.time_of_means)
        complaint = generated.complaint(model.summary, wanted)
        warnings += [generated.as_warning(complaint)] if complaint else []
    warnings += data_warnings(fit, inputs) if is_own else []
    warnings += score_warnings(fit, scores) + _moment_warnings(fit, rows, errors, is_own)
    activity, third = _counted(np.asarray(rows.cells).reshape(-1, n), rows.counts, m, triplets)
    # Where cells are missing, the complete rows need not be typical of all.
    is_pairwise = not kind.is_directed and potential is None and fit.method != kind.independent
    if is_own and is_pairwise and rows.complete:
        warnings += _activity_warnings(activity, model.activity, own_share.max())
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
    """What a model generates."""

    log_z: float
    log_z_error: float
    entropy: float
    means: np.ndarray
    covariance: np.ndarray
    activity: np.ndarray
    triplets: np.ndarray
    summary: generated.Activity
    draws: float = np.inf  # as many independent ones as its samples are worth


def _enumerated(model: Ising) -> _Figures:
    log_z, m, c, activity, third = exact_statistics(model)
    entropy = log_z - mean_log_weight(model, m, c, activity)
    return _Figures(log_z, 0.0, entropy, m, c, activity, third, generated.Activity.of_moments(m, c))


def _sampled(model: Any, drawn: generated.Drawn, triplets: np.ndarray) -> _Figures:
    states, (m, errors) = drawn.states.reshape(-1, len(model.fields)), drawn.average(drawn.states)
    higher = _counted(states, np.ones(len(states)), m, triplets)
    worth = min(len(states), np.sum(1 - m**2) / max(np.sum(errors**2), 1e-30))
    c = np.atleast_2d(np.cov(states.T, bias=True))
    if isinstance(model, KineticIsing):  # whose steps are normalised, and so need no log Z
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
    """P(K) over complete rows, and each triplet's moment over the rows that have all three."""
    activity = np.bincount(np.sum(spins > 0, axis=1), weights * spins.all(axis=1), len(means) + 1)
    sums = np.zeros((2, len(triplets)))
    for start in range(0, len(spins), 1024):
        part, own = spins[start : start + 1024].T, weights[start : start + 1024].astype(np.float32)
        seen = part != 0
        x = ((part - means[:, None]) * seen).astype(np.float32)
        sums[0] += np.prod(x[triplets.T], axis=0) @ own
        sums[1] += own.sum() if seen.all() else seen[triplets.T].all(axis=0) @ own
    with np.errstate(invalid="ignore"):
        return activity / activity.sum(), sums[0] / sums[1]


def _scores(fit: Fit, inputs: Inputs, model: _Figures) -> dict[str, Any]:
    """On rows that the fit has not seen. Independent spins get the means that it was fitted to."""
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


def _activity_warnings(data: np.ndarray, model: np.ndarray, share: float) -> list[str]:
    """Point to the K-pairwise model, if a pairwise one clearly misses the chance of some count.

    `share` is one over the number of independent rows and samples behind the two distributions.
    """
    larger = np.maximum(data, model)
    excess = np.abs(model - data) - 4 * np.sqrt(larger * share) - np.maximum(0.1 * larger, 0.01)
    if not excess[k := excess.argmax()] > 0:
        return []
    return [
        f"The model misses P(K), the chance that K columns are +1: for K = {k} it gives "
        f"{model[k]:.3f}, and the data has {data[k]:.3f}. The method k-pairwise fits P(K) too."
    ]


def _moment_warnings(fit: Fit, rows: Rows, errors: tuple, is_own: bool) -> list[str]:
    excess = max(error / max(noise, 1e-12) for error, noise in (errors[:2], errors[2:]))
    if not excess > 3 or fit.method.endswith("independent"):
        return []
    missed = f"The model misses the data's moments by {excess:.0f} times their sampling error."
    if not is_own:
        return [f"{missed} These rows may differ from those that it was fitted to."]
    if isinstance(fit.model, KineticIsing):
        return [f"{missed} Its spins do not interact within a step, so shorter steps may help."]
    if method_for(rows, fit.method).samples:
        return [f"{missed} To match them, use less regularisation, or a smaller tol."]
    cause = (
        f"It is too strongly coupled for {fit.method}; use"
        if fit.method in _MEAN_FIELD
        else "To match them, use less regularisation, or"
    )
    return [f"{missed} {cause} the method exact or monte-carlo."]
