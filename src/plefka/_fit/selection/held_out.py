"""Scoring a method on rows that it was not fitted to."""

from typing import Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from ..._support.arrays import cast
from ..._support.threads import map_in_threads
from ..data.moments import Moments
from ..data.rows import Fold, Rows
from ..methods.estimate import Options
from ..methods.table import kind_of, method_for, run, threads_for, working_bytes

FOLDS = 5
_SMALL = 5e7  # the cost of the rows up to which every fold is used
_WORTH_THREADS = 4e5  # the multiplications in a step from which a pool of threads repays its start


def host_generator(key: PRNGKeyArray) -> np.random.Generator:
    """A NumPy generator seeded by the key."""
    return np.random.default_rng(np.asarray(jax.random.key_data(key)))


def make_folds(rows: Rows, key: PRNGKeyArray, most: int = FOLDS) -> list[Fold]:
    """Random fifths of the rows, each held out in turn; only the first for a large table."""
    weights, generator = rows.counts, host_generator(key)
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
    used = usable[: most if rows.cost <= _SMALL else 1]
    return [Fold(weighted(weights - part), weighted(part)) for part in used]


def cross_validate(
    name: str, folds: list[Fold], options: Options, starts: list[Any] | None = None
) -> tuple[float, list[Any]]:
    """Fit each fold's training rows, and return the mean held-out score and the models.

    The score is not finite if a fold is singular or lacks a level.
    """
    if not folds:
        return np.nan, []
    rows = folds[0].train
    method, kind = method_for(rows, name), kind_of(rows)

    def fit_and_score(job: tuple[Fold, Any]) -> tuple[Any, float]:
        fold, start = job
        data = fold.moments if method.reads is Moments and not method.also_rows else fold.train
        model = run(name, data, options.starting_from(start))[0]
        return model, kind.score(model, fold)

    n = rows.shape[0]
    work = n * 2**n if name == "exact" else rows.cost
    is_slow = (method.penalties or method.selects) and work >= _WORTH_THREADS
    threads = threads_for(rows, sum(working_bytes(name, rows))) if is_slow else 1
    jobs = zip(folds, starts or [options.start] * len(folds), strict=True)
    models, scores = zip(*map_in_threads(fit_and_score, jobs, threads=threads), strict=True)
    sizes = [fold.test.counts.sum() for fold in folds]
    return float(np.average(scores, weights=sizes)), list(models)


def held_out_scores(name: str, rows: Rows, options: Options) -> dict[str, Any]:
    """The score of a method, and that of independent columns with one imaginary row."""
    folds = make_folds(rows, options.key, 1 if name == "monte-carlo" else FOLDS)
    one_row = cast(1 / (rows.counts.sum() + 1), rows.weights.dtype)
    plain = options._replace(pseudocount=one_row, l1=None, start=None)
    return {
        "measure": kind_of(rows).measure(rows),
        "held_out": cross_validate(name, folds, options)[0],
        "held_out_independent": cross_validate("independent", folds, plain)[0],
    }
