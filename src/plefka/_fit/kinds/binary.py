"""Binary data, which is fitted by an Ising model."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from ..._data.table import listed, listed_pairs
from ..._exact.sums import exact_sums
from ..._fixed_point.implicit import finite_part, stop_gradient
from ..._models.ising import Ising
from ..._models.k_pairwise import potential_of
from ..._support.arrays import epsilon
from ..._support.linalg import inverse_spd
from ..._support.options import in_command, option
from ...units._clamp import Clamp
from ..data.inputs import Inputs
from ..data.marginals import is_quick, observed_log_likelihood
from ..data.moments import Moments, smoothed
from ..data.rows import LARGE, Fold, Spins, in_chunks, moments_of, overlaps
from ..diagnostics.enumerated import exact_log_z
from ..methods.estimate import Estimate, FitOptions, Method
from ..methods.scoring import log_pseudolikelihoods, pseudo_score
from .kind import Candidate, Degeneracies, Kind

_MAX_SCORED_EXACTLY = 20
_MAX_VALIDATED = 16  # Up to this many spins, forty exact fits take a fraction of a second.
MAX_EXACT = 20  # Up to this many spins, one exact fit takes a fraction of a second.


class BinaryKind(Kind):
    """The kind for binary data, which is stored as `Spins` or `Moments`."""

    name, model, units, parameters = "binary", Ising, "{:,} spins", "spins"
    small_coupling = 1.0

    @property
    def if_too_large(self) -> str:
        if in_command():
            return (
                f"Choose fewer columns with {option('columns')}, or pass {option('transpose')} if "
                "each row of the table is a spin."
            )
        return "Fit fewer columns, or transpose the table if each of its rows is a spin."

    def estimate(
        self, method: Method, data: Any, options: FitOptions, valid: Any, *extra: Any
    ) -> tuple[Estimate, Any]:
        if method.reads is Moments:
            moments = smoothed(data, options.pseudocount)
            valid &= jnp.all(jnp.abs(moments.means) < 1)
            if method.inverts:
                valid &= _has_full_rank(moments)
            data = _harmless_unless(valid, moments)
        elif not method.selects:
            valid &= jnp.all((1 - options.pseudocount) * jnp.abs(data.means()) < 1)
        found = method.run(data, options, *extra)
        return found._replace(fields=finite_part(found.fields)), valid & found.is_finite

    def measure(self, rows: Spins) -> str:
        return "log-likelihood" if _is_scored_exactly(rows) else "log-pseudolikelihood"

    def score(self, model: Ising, fold: Fold, *, pseudo: bool = False) -> float:
        if pseudo or not _is_scored_exactly(fold.test):
            return pseudo_score(model.couplings, model.fields, fold, potential_of(model))
        if not fold.test.complete:
            return float(_observed_score(model, fold.test))
        activity = None if potential_of(model) is None else fold.test.activity()
        return mean_log_weight(model, *fold.test_moments, activity) - exact_log_z(model)

    def candidates(self, rows: Spins, given: dict[str, Any]) -> list[Candidate]:
        exact = rows.shape[0] <= _MAX_VALIDATED and is_quick(rows, 32) and "l1" not in given
        iterative = Candidate("exact" if exact else "pseudolikelihood", "l2", 64)
        # A closed form trusts all covariances equally, even those of pairs that are rarely observed
        # together. The held-out score would not reveal this, as it also has few rows of such pairs.
        is_patchy = overlaps(rows).min() < rows.counts.sum() / 2
        return [
            *map(Candidate, ["independent"] + ([] if is_patchy else ["tap", "bethe"])),
            iterative,
        ]

    def steepest(self, rows: Spins) -> np.ndarray:
        return 2 * np.abs(np.asarray(moments_of(rows).covariance))

    def most_likely(self, rows: Spins) -> str:
        return "exact" if rows.shape[0] <= MAX_EXACT and is_quick(rows) else "monte-carlo"

    def degeneracies(self, inputs: Inputs, mask: Any = True) -> Degeneracies:
        moments = moments_of(inputs.data)
        m, c = np.asarray(moments.means, float), np.asarray(moments.covariance, float)
        slack = float(_slack(moments, np))
        varies = np.abs(m) < 1 - slack / 8
        pairs = np.triu(np.outer(varies, varies) & mask, 1)
        empty = sum(
            (np.outer(1 + a * m, 1 + b * m) + a * b * c <= slack).astype(np.int8)
            for a in (1, -1)
            for b in (1, -1)
        )
        unseen, duplicates = np.argwhere(pairs & (empty == 1)), np.argwhere(pairs & (empty > 1))
        few_rows = _has_too_few_rows(inputs) and np.mean(mask) > 0.5
        return Degeneracies(np.flatnonzero(~varies), unseen, duplicates, few_rows)

    def why_singular(self, inputs: Inputs) -> str:
        found, names = self.degeneracies(inputs), inputs.names
        covariance = np.asarray(moments_of(inputs.data).covariance, float)
        remedy = "Remove the columns that cause this, or regularise"
        if len(found.constant):
            cause = (
                f"these columns are constant: {listed([repr(names[i]) for i in found.constant])}"
            )
        elif inputs.table is not None and found.few_rows:
            cause = f"it has only {len(inputs.table.spins)} rows for {len(names)} columns"
            remedy = "Check whether the table should be transposed, or regularise"
        elif len(found.duplicates):
            pairs = listed_pairs(names, found.duplicates, 3)
            cause = f"these columns are duplicates or opposites: {pairs}"
        elif len(found.unseen) and np.linalg.eigvalsh(covariance)[0] > 1e-5:
            pairs = listed_pairs(names, found.unseen, 3)
            cause = f"one of the four joint states never occurs in these pairs: {pairs}"
            remedy = "Regularise"
        else:
            cause = (
                "its covariance matrix has no inverse, perhaps because one column is a linear "
                "combination of others"
            )
        return f"{cause}. {remedy} the fit, for example with {option('pseudocount', 0.01)}."

    def has_maximum(self, inputs: Inputs, options: FitOptions) -> Any:
        moments = stop_gradient(moments_of(inputs.data))
        second = jnp.abs(moments.covariance + jnp.outer(moments.means, moments.means))
        duplicates = jnp.any(options.mask & (second >= 1 - _slack(moments, jnp) / 2))
        return ~(duplicates | (_has_too_few_rows(inputs) & (options.mask.mean() > 0.5)))


BINARY = BinaryKind()


def needed_l2(inputs: Inputs) -> float | None:
    """Return an L2 penalty if the table is large and its pseudolikelihood has no maximum.

    Without a penalty, the fit would make hundreds of slow passes over the data while some couplings
    grow without limit. For any other table the result is None.
    """
    rows = inputs.data
    if isinstance(rows, Spins) and rows.cost > LARGE and len(BINARY.degeneracies(inputs).unseen):
        return 64 / rows.counts.sum()
    return None


def row_scores(model: Ising, spins: np.ndarray, means: np.ndarray) -> np.ndarray:
    """Return the log-likelihood of each row, or its log-pseudolikelihood beyond 20 spins.

    The likelihood is summed over the missing values of the row.
    """
    dtype = model.fields.dtype
    rows = Spins(*in_chunks(spins, np.ones(len(spins)), dtype, complete=bool(spins.all())))
    if spins.shape[1] > _MAX_SCORED_EXACTLY:
        parts = model.couplings, model.fields, means.astype(dtype)
        values = log_pseudolikelihoods(*parts, rows, 4, potential_of(model))
        return np.asarray(values).ravel()[: len(spins)]
    weights, gaps = np.array(model.log_weight(np.where(spins, spins, 1))), ~spins.all(axis=1)
    sums = np.asarray(_log_sums(model, np.r_[0 * spins[:1], spins[gaps]].astype(dtype)))
    weights[gaps] = sums[1:]
    return weights - sums[0]


@jax.jit
def _log_sums(model: Ising, rows: Array) -> Array:
    """Return, for each row, log Z over the states that agree with its observed values."""
    return jax.lax.map(lambda row: exact_sums(model, Clamp(row != 0, row)).log_z, rows)


def _is_scored_exactly(rows: Spins) -> bool:
    return rows.shape[0] <= _MAX_SCORED_EXACTLY and is_quick(rows)


@eqx.filter_jit
def _observed_score(model: Ising, rows: Spins) -> Array:
    theta = model.couplings + jnp.diag(model.fields)
    return observed_log_likelihood(theta, rows, potential_of(model))[0]


def mean_log_weight(
    model: Ising, means: np.ndarray, covariance: np.ndarray, activity: Any
) -> float:
    """Return the unnormalised log-probability, averaged over rows that have these moments.

    `activity` is P(K), the fraction of the rows in which K spins are +1. Only a K-pairwise model
    needs it.
    """
    w, h, offset = (np.asarray(x, float) for x in (model.couplings, model.fields, model.offset))
    if (potential := potential_of(model)) is not None:
        offset = offset + np.asarray(activity, float) @ np.asarray(potential, float)
    return float(np.sum(w * (covariance + np.outer(means, means))) / 2 + h @ means + offset)


def _has_full_rank(moments: Moments) -> Bool[Array, ""]:
    """Return whether each spin's variance, with the others regressed out, exceeds rounding."""
    inflation = jnp.diagonal(inverse_spd(moments.covariance)) * jnp.diagonal(moments.covariance)
    return jnp.all(inflation < 0.01 / epsilon(inflation.dtype))


def _harmless_unless(valid: Array, moments: Moments) -> Moments:
    """Return the moments if they are `valid`, and otherwise the moments of independent spins.

    Singular moments would give NaN, which would spread to the gradients of shared parameters.
    """
    identity = jnp.eye(moments.means.size, dtype=moments.means.dtype)
    means = jnp.where(valid, moments.means, 0)
    return Moments(means, jnp.where(valid, moments.covariance, identity), moments.n_samples)


def _slack(moments: Moments, library: Any) -> Any:
    """Return how far moments may differ by rounding alone, kept below the effect of one row."""
    eps = epsilon(moments.means.dtype)
    if moments.n_samples is None:
        return 16 * eps
    return library.maximum(
        library.minimum(1 / library.asarray(moments.n_samples), eps**0.5), 16 * eps
    )


def _has_too_few_rows(inputs: Inputs) -> bool:
    return inputs.weights is not None and len(inputs.weights) <= len(inputs.names)
