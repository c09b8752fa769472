"""Choosing a method and its regularisation. Runs eagerly."""

from typing import Any, NamedTuple

import numpy as np

from .._support.arrays import is_concrete
from .._support.checks import as_mask
from .._support.sharding import is_sharded
from .binary import BINARY
from .estimate import Options
from .held_out import cross_validate, make_folds
from .inputs import Inputs
from .kind import Candidate
from .methods import kind_of, make_options, method_for, run
from .rows import Fold, Rows, Spins

_MAX_EXACT = 20  # spins up to which a maximum-likelihood fit takes a fraction of a second
_ROUGH = 1e-4  # a tolerance that is enough to rank penalties
_EBIC_GAMMA = 0.25


class Choice(NamedTuple):
    """A method, its settings, and why."""

    method: str
    options: Options
    reason: str


def choose(inputs: Inputs, given: dict[str, Any]) -> Choice:
    """The method `auto`. Regularisation that the user gives is kept, and narrows the field."""
    _check_eager(inputs, given, "The method 'auto'", "Name a method")
    if not isinstance(inputs.data, Rows):
        return _by_rule(inputs, given)
    rows, kind, size = inputs.data, kind_of(inputs.data), inputs.data.counts.sum()
    candidates = [
        x._replace(values=()) if x.option in given else x for x in kind.candidates(rows, given)
    ]
    (iterative,) = (x for x in candidates if x.option == "l2")
    if given.keys() & method_for(rows, iterative.method).penalties:
        candidates = [iterative]
    # One imaginary row keeps constant columns, and pairs and levels that a fold lacks, finite.
    given = {"pseudocount": 1 / (size + 1)} | _without_constant_columns(inputs, given)
    options = make_options(inputs, iterative.method, **given)
    folds = make_folds(rows, options.key)
    if size < 5 or not folds:
        reason = "with fewer than 5 rows, none can be held out to justify a coupling"
        plain = options._replace(l2=inputs.scalar(0), l1=None, start=None)
        return Choice("independent", plain, reason)

    trials = [_best_along(inputs, candidate, folds, given) for candidate in candidates]
    trials.sort(key=lambda trial: -trial[0])
    scores = ", ".join(f"{method} {score:.4f}" for score, method, _ in trials)
    held = "5-fold cross-validation" if len(folds) > 1 else "a held-out fifth of the rows"
    return Choice(*trials[0][1:], f"best {kind.measure(rows)} a row on {held} ({scores})")


def _best_along(
    inputs: Inputs, candidate: Candidate, folds: list[Fold], given: dict[str, Any]
) -> tuple[float, str, Options]:
    """Weaken the regularisation, each fit starting from the last, until the score stops rising."""
    method, option, values = candidate
    options = make_options(inputs, method, **given)
    rough = inputs.scalar(max(_ROUGH, float(options.tol)))
    best, starts = -np.inf, None
    for value in values or [given[option]]:
        trial = options._replace(**{option: inputs.scalar(value)})  # type: ignore[arg-type]
        score, models = cross_validate(method, folds, trial._replace(tol=rough), starts)
        if not score > best:
            break
        best, options, starts = score, trial.starting_from(models[0]), models
    return best, method, options


def _without_constant_columns(inputs: Inputs, given: dict[str, Any]) -> dict[str, Any]:
    """Mask their couplings, which a pseudocount would invent: its rows flip them together."""
    rows = inputs.data
    if not isinstance(rows, Spins):
        return given
    spins = rows.cells if is_sharded(rows.cells) else np.asarray(rows.cells)
    counted = np.asarray(rows.weights)[..., None] > 0
    seen = [np.asarray(((spins == side) & counted).any(axis=(0, 1))) for side in (-1, 1)]
    varies = seen[0] & seen[1]
    if varies.all():
        return given
    return given | {"mask": as_mask(given.get("mask"), len(varies)) & np.outer(varies, varies)}


def _by_rule(inputs: Inputs, given: dict[str, Any]) -> Choice:
    """With no rows to hold out: maximum likelihood, by enumeration where that is quick."""
    n, size = len(inputs.names), inputs.n_samples
    method = "exact" if n <= _MAX_EXACT else "monte-carlo"
    if size is not None:
        given = {"pseudocount": 1 / (float(size) + 1), "l2": 1 / float(size)} | given
    reason = "Moments have no rows to hold out; the rule is exact up to 20 spins, then monte-carlo"
    return Choice(method, make_options(inputs, method, **given), reason)


def select_l1(inputs: Inputs, method: str, given: dict[str, Any]) -> Choice:
    """The L1 penalty with the least extended BIC, on a falling path from the empty network."""
    _check_eager(inputs, given, "l1='ebic'", "Give l1 as a number")
    if given["l1"] != "ebic":
        raise ValueError(f"l1 is {given['l1']!r}. Pass a number, or 'ebic' to have it selected.")
    if method == "auto":
        given = _without_constant_columns(inputs, given)
    options = make_options(
        inputs, "pseudolikelihood" if method == "auto" else method, **given | {"l1": 1}
    )
    rows, n = inputs.data, len(inputs.names)
    assert isinstance(rows, Rows)
    size = rows.counts.sum()
    if method == "auto" and "pseudocount" not in given:
        options = options._replace(pseudocount=inputs.scalar(1 / (size + 1)))
    everything = Fold(rows, rows)
    covariance = np.abs(np.asarray(everything.moments.covariance)) * np.asarray(options.mask)
    empty = max(2 * covariance.max(), 1e-6)  # the least penalty that leaves no coupling
    best, since_best = (np.inf, options, 0), 0
    for l1 in np.geomspace(empty, empty / 1000, 31):
        options = options._replace(l1=inputs.scalar(l1))
        model, _ = run("pseudolikelihood", rows, options)
        options = options._replace(start=model)
        links = int(np.count_nonzero(model.couplings)) // 2
        # The sum of each spin's own EBIC, in which a link is a parameter of both its ends.
        fit_term = -2 * size * BINARY.score(model, everything, pseudo=True)
        ebic = fit_term + 2 * links * (np.log(size) + 2 * _EBIC_GAMMA * np.log(max(n - 1, 1)))
        best, since_best = ((ebic, options, links), 0) if ebic < best[0] else (best, since_best + 1)
        if since_best == 8:
            break
    reason = (
        f"least EBIC (γ = {_EBIC_GAMMA}) along a path of L1 penalties, with {best[2]} couplings"
    )
    return Choice("pseudolikelihood", best[1], reason)


def _check_eager(inputs: Inputs, given: dict[str, Any], what: str, remedy: str) -> None:
    if not is_concrete((inputs.data, given)):
        raise ValueError(f"{what} compares fits as it goes, so it cannot be traced. {remedy}.")
