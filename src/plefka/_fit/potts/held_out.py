"""Scoring Potts fits on held-out rows, and choosing among them. Runs eagerly."""

from typing import Any

import numpy as np
from jaxtyping import Array, PRNGKeyArray

from ..._models.potts import Potts
from ..._support.trace_cache import cached_jit
from ..choose import ROUGH, Choice, best_of, check_eager
from ..held_out import FOLDS, cost, counts, make_folds
from ..inputs import Inputs
from ..method import Options
from .methods import potts_options, run
from .pseudolikelihood import log_pseudolikelihood
from .states import States

MEASURE = "log-pseudolikelihood"
_SMALL = 5e7  # rows × (columns × states)² up to which every fold is used
_PSEUDOCOUNTS = (0.8, 0.5, 0.2, 0.05, 0.01)
_STRENGTHS = (4096, 1024, 256, 64, 16, 4, 1, 0.25)  # of the L2 penalty, times the rows

Folds = list[tuple[States, States]]  # the training part and the held-out part of each


def split(data: States, key: PRNGKeyArray) -> Folds:
    """Random fifths of the rows, each held out in turn; only the first for a large table."""
    most = FOLDS if cost(data.rows) * data.levels.shape[1] ** 2 <= _SMALL else 1
    folds = make_folds(data.rows, key, most)
    return [(data._replace(rows=fold.train), data._replace(rows=fold.test)) for fold in folds]


def cross_validate(
    method: str, folds: Folds, options: Options, starts: list[Potts] | None = None
) -> tuple[float, list[Potts]]:
    """The held-out score, not finite if a fold is singular or lacks a level; and the models."""
    settings = [options._replace(start=start) for start in starts or [options.start] * len(folds)]
    models = [run(method, train, own)[0] for (train, _), own in zip(folds, settings, strict=True)]
    scores = [float(_score(model, *fold)[0]) for model, fold in zip(models, folds, strict=True)]
    sizes = [counts(test.rows).sum() for _, test in folds]
    return (float(np.average(scores, weights=sizes)) if folds else np.nan), models


@cached_jit
def _score(model: Potts, train: States, test: States) -> tuple[Array]:
    return (log_pseudolikelihood(model, test, train.frequencies()),)


def choose(inputs: Inputs, data: States, given: dict[str, Any]) -> Choice:
    """The method `auto`. Regularisation that the user gives is kept, and narrows the field."""
    check_eager(inputs, given, "The method 'auto'", "Name a method")
    size = counts(data.rows).sum()
    # One imaginary row keeps a level that only the held-out rows have finite.
    settings = {"pseudocount": 1 / (size + 1)} | given
    final = potts_options(inputs, "pseudolikelihood", settings)
    folds = split(data, final.key)
    plain = final._replace(l2=inputs.scalar(0), start=None)
    if size < 5 or not folds:
        reason = "with fewer than 5 rows, none can be held out to justify a coupling"
        return Choice("independent", plain, reason)

    def best_along(method: str, options: Options, name: str, values: Any) -> tuple[float, Choice]:
        """Weaken the regularisation until the score stops rising."""
        rough = options._replace(tol=inputs.scalar(max(ROUGH, float(options.tol))))
        best, best_options, starts = -np.inf, options, None
        for value in [given[name]] if name in given else values:
            change: dict[str, Any] = {name: inputs.scalar(value)}
            score, models = cross_validate(method, folds, rough._replace(**change), starts)
            if not score > best:
                break
            starts = None if options.start is None else models
            best, best_options = score, options._replace(**change, start=starts and starts[0])
        return best, Choice(method, best_options)

    trials = [best_along("pseudolikelihood", final, "l2", [x / size for x in _STRENGTHS])]
    if "l2" not in given:
        trials.append(
            (cross_validate("independent", folds, plain)[0], Choice("independent", plain))
        )
        trials.append(best_along("nmf", plain, "pseudocount", _PSEUDOCOUNTS))
    return best_of(trials, MEASURE, len(folds))
