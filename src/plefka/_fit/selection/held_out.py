"""Cross-validation: scoring a method on rows that it was not fitted to."""

from typing import Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from ..._support.threads import map_in_threads
from ..data.inputs import Inputs
from ..data.resampling import partition
from ..data.rows import Fold, Rows
from ..methods.estimate import FitOptions
from ..methods.table import kind_of, make_options, method_for, run, threads_for, working_bytes

FOLDS = 5
_SMALL = 5e7  # All five folds are used if `Rows.cost` is at most this.
_WORTH_THREADS = 4e5  # Threads pay off from this many multiplications per step.


def host_generator(key: PRNGKeyArray) -> np.random.Generator:
    """Return a NumPy random generator that is seeded by a JAX key."""
    return np.random.default_rng(np.asarray(jax.random.key_data(key)))


def make_folds(inputs: Inputs, key: PRNGKeyArray) -> list[Fold]:
    """Split the rows or blocks into five random folds. For a large table, return only one."""
    rows, parts = inputs.rows, partition(inputs, FOLDS, host_generator(key))

    def weighted(values: np.ndarray) -> Rows:
        return rows.reweighted(values.astype(rows.weights.dtype))

    # Summing the other parts gives exact zeros, which subtracting from the total might not.
    pairs = [(np.delete(parts, k, axis=0).sum(axis=0), part) for k, part in enumerate(parts)]
    usable = [Fold(*map(weighted, pair)) for pair in pairs if all(map(np.any, pair))]
    return usable[: FOLDS if rows.cost <= _SMALL else 1]


def cross_validate(
    name: str, folds: list[Fold], options: FitOptions, starts: list[Any] | None = None
) -> tuple[float, list[Any]]:
    """Fit the training rows of each fold, and return the mean held-out score and the models.

    The score is not finite if the training rows of a fold are singular, or lack a level.
    """
    if not folds:
        return np.nan, []
    rows = folds[0].train
    method, kind = method_for(rows, name), kind_of(rows)

    def fit_and_score(job: tuple[Fold, Any]) -> tuple[Any, float]:
        fold, start = job
        data = fold.train if method.needs(rows) or options.selector else fold.moments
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


def held_out_scores(name: str, inputs: Inputs, options: FitOptions, model: Any) -> dict[str, Any]:
    """Return the cross-validated scores of a method and of the independent model.

    `model` is the fit of all the rows by that method. The independent model gets a pseudocount of
    one row.
    """
    rows, folds = inputs.rows, make_folds(inputs, options.key)
    one_row, independent = 1 / (rows.counts.sum() + 1), kind_of(rows).independent
    plain = make_options(inputs, independent, key=options.key, pseudocount=one_row)
    baseline = cross_validate(independent, folds, plain)[0]
    if method_for(rows, name).samples and folds:
        # A Monte Carlo method is too slow to refit more than one fold. That fold measures how much
        # higher rows score when they are in the training set, and this gain is subtracted from the
        # training score of all the rows.
        on_fold, on_all = (kind_of(rows).score(model, x) for x in (folds[0], Fold(rows, rows)))
        score = on_all - (on_fold - cross_validate(name, folds[:1], options)[0])
    else:
        score = cross_validate(name, folds, options)[0]
    return {
        "measure": kind_of(rows).measure(rows),
        "held_out": score,
        "held_out_independent": baseline,
    }
