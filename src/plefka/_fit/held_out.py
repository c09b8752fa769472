"""Scoring a method on rows that it was not fitted to."""

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from .._models.clamp import conditioned
from .._models.enumeration import log_partition
from .._models.ising import Ising
from .._support.arrays import inner
from .._support.trace_cache import cached_jit
from ..units._clamp import Clamp
from .method import Options
from .methods import METHODS, run
from .moments import Moments
from .pseudolikelihood import log_pseudolikelihoods
from .rows import Rows, in_chunks, moments_of

FOLDS = 5
_MAX_SCORED_EXACTLY = 20
_SMALL = 5e7  # rows × spins² up to which every fold is used


@dataclass(frozen=True)
class Fold:
    """The same rows, weighted to be the training part and the held-out part."""

    train: Rows
    test: Rows

    @functools.cached_property
    def moments(self) -> Moments:
        """Of the training part."""
        return moments_of(self.train)

    def read_by(self, method: str) -> Rows | Moments:
        """The training part, in the form that a method reads."""
        return (
            self.train
            if METHODS[method].reads is Rows or METHODS[method].also_rows
            else self.moments
        )


def counts(rows: Rows) -> np.ndarray:
    """How often each distinct row counts."""
    return np.asarray(rows.weights, float).ravel()


def cost(rows: Rows) -> float:
    """The multiplications in one product of the distinct rows with the couplings."""
    return float(rows.spins.size * rows.spins.shape[-1])


def host_generator(key: PRNGKeyArray) -> np.random.Generator:
    """A NumPy generator seeded by the key."""
    return np.random.default_rng(np.asarray(jax.random.key_data(key)))


def make_folds(rows: Rows, key: PRNGKeyArray, most: int = FOLDS) -> list[Fold]:
    """Random fifths of the rows, each held out in turn; only the first for a large table."""
    weights, generator = counts(rows), host_generator(key)
    whole = np.floor(weights)
    if whole.sum() <= 1e6:  # dealt like cards, so that small folds are of even size
        owners = np.repeat(np.arange(len(weights)), whole.astype(int))
        places = owners * FOLDS + generator.permutation(len(owners)) % FOLDS
        parts = np.bincount(places, minlength=FOLDS * len(weights)).reshape(-1, FOLDS).astype(float)
    else:
        parts = generator.multinomial(whole.astype(np.int64), [1 / FOLDS] * FOLDS).astype(float)
    parts[np.arange(len(weights)), generator.integers(FOLDS, size=len(weights))] += weights - whole

    def weighted(values: np.ndarray) -> Rows:
        return rows.reweighted(np.maximum(values, 0).astype(rows.weights.dtype))

    usable = [part for part in parts.T if 0 < part.sum() < weights.sum()]
    used = usable[: most if cost(rows) <= _SMALL else 1]
    return [Fold(weighted(weights - part), weighted(part)) for part in used]


def measure(rows: Rows) -> str:
    """What `score` computes for these rows."""
    return (
        "log-likelihood" if rows.spins.shape[-1] <= _MAX_SCORED_EXACTLY else "log-pseudolikelihood"
    )


def score(model: Ising, fold: Fold, *, pseudo: bool = False) -> float:
    """The mean of `measure`, or if asked of the pseudolikelihood, over the held-out rows."""
    exact = measure(fold.test) == "log-likelihood" and not pseudo
    return float(_score(model, fold.test, fold.moments.means, exact))


@cached_jit
def _score(model: Ising, rows: Rows, means: Array, exact: bool) -> Array:
    if not exact:
        return jnp.average(log_pseudolikelihoods(model, rows, means), weights=rows.weights)
    # The log-likelihood is linear in the moments, so those of the observed cells give that of
    # complete rows. Scoring filled-in rows instead would favour the fit that fills them alike.
    m = rows.means()
    second = rows.pairwise_covariance(m) + jnp.outer(m, m)
    energy = inner(model.couplings, second) / 2 + inner(model.fields, m) + model.offset
    return energy - log_partition(model)


def row_scores(model: Ising, spins: np.ndarray, means: np.ndarray) -> np.ndarray:
    """`measure` for each row of a table. A likelihood sums over the row's missing cells."""
    dtype = model.fields.dtype
    rows = in_chunks(spins, np.ones(len(spins)), dtype, complete=bool(spins.all()))
    if measure(rows) != "log-likelihood":
        values = jax.jit(log_pseudolikelihoods)(model, rows, means.astype(dtype))
        return np.asarray(values).ravel()[: len(spins)]
    weights, gaps = np.array(model.log_weight(spins)), ~spins.all(axis=1)
    sums = np.asarray(_log_sums(model, np.r_[0 * spins[:1], spins[gaps]].astype(dtype)))
    weights[gaps] = sums[1:]
    return weights - sums[0]


@jax.jit
def _log_sums(model: Ising, rows: Array) -> Array:
    """For each row, log Z over the states that agree with its observed cells."""
    return jax.lax.map(lambda row: log_partition(conditioned(model, Clamp(row != 0, row))), rows)


def cross_validate(
    method: str, folds: list[Fold], options: Options, starts: list[Ising] | None = None
) -> tuple[float, list[Ising]]:
    """The held-out score, NaN if some fold is singular; and each fold's model."""

    settings = [options._replace(start=start) for start in starts or [options.start] * len(folds)]
    models = [
        run(method, fold.read_by(method), own)[0] for fold, own in zip(folds, settings, strict=True)
    ]
    scores = [score(model, fold) for model, fold in zip(models, folds, strict=True)]
    sizes = [np.sum(np.asarray(fold.test.weights)) for fold in folds]
    return (float(np.average(scores, weights=sizes)) if folds else np.nan), models
