"""Choosing a method and its regularisation. Runs eagerly."""

from typing import Any, NamedTuple

import numpy as np

from .._support.arrays import is_concrete
from .._support.checks import as_mask
from .._support.sharding import is_sharded
from .held_out import Fold, cost, counts, cross_validate, make_folds, measure, score
from .inputs import Inputs
from .method import Options
from .methods import run
from .options import make_options
from .rows import Rows, moments_of
from .singular import degeneracies

_MAX_EXACT = 20  # spins up to which a maximum-likelihood fit takes a fraction of a second
_MAX_VALIDATED = 16  # and up to which the forty of a cross-validation do
_LARGE = 2e10  # rows × spins² from which each further fit takes minutes
ROUGH = 1e-4  # a tolerance that is enough to rank penalties
_EBIC_GAMMA = 0.25


class Choice(NamedTuple):
    """A method, its settings, and why."""

    method: str
    options: Options
    reason: str = ""


def choose(inputs: Inputs, given: dict[str, Any]) -> Choice:
    """The method `auto`. Regularisation that the user gives is kept, and narrows the field."""
    check_eager(inputs, given, "The method 'auto'", "Name a method")
    if not isinstance(inputs.data, Rows):
        return _by_rule(inputs, given)
    rows, n = inputs.data, len(inputs.names)
    size = counts(rows).sum()
    # One imaginary row keeps constant columns and unseen pairs finite.
    given = {"pseudocount": 1 / (size + 1)} | given
    iterative = "exact" if n <= _MAX_VALIDATED and "l1" not in given else "pseudolikelihood"
    given = _without_constant_columns(inputs, given)
    final = make_options(inputs, iterative, **given)
    folds = make_folds(rows, final.key)
    if size < 5 or not folds:
        reason = "with fewer than 5 rows, none can be held out to justify a coupling"
        return Choice("independent", final._replace(l2=inputs.scalar(0), l1=None), reason)

    trials: list[tuple[float, Choice]] = []
    if "l2" not in given and "l1" not in given:
        for method in ("independent", "tap", "bethe"):
            options = make_options(inputs, method, **given)
            trials.append((cross_validate(method, folds, options)[0], Choice(method, options)))
    strengths = (64, 16) if cost(rows) > _LARGE else (1024, 256, 64, 16, 4, 1, 0.25)
    penalties = [given["l2"]] if "l2" in given else [strength / size for strength in strengths]
    trials.append(_best_penalty(inputs, Choice(iterative, final), folds, penalties))
    return best_of(trials, measure(rows), len(folds))


def best_of(trials: list[tuple[float, Choice]], scored_by: str, n_folds: int) -> Choice:
    """The choice with the highest held-out score, and all of the scores as its reason."""
    trials = [(value if np.isfinite(value) else -np.inf, choice) for value, choice in trials]
    ranked = sorted(trials, key=lambda trial: -trial[0])
    scores = ", ".join(f"{choice.method} {value:.4f}" for value, choice in ranked)
    held = "5-fold cross-validation" if n_folds > 1 else "a held-out fifth of the rows"
    return ranked[0][1]._replace(reason=f"best {scored_by} a row on {held} ({scores})")


def _without_constant_columns(inputs: Inputs, given: dict[str, Any]) -> dict[str, Any]:
    """Mask their couplings, which a pseudocount would invent: its rows flip them together."""
    rows: Any = inputs.data
    spins = rows.spins if is_sharded(rows.spins) else np.asarray(rows.spins)
    counted = np.asarray(rows.weights)[..., None] > 0
    seen = [np.asarray(((spins == side) & counted).any(axis=(0, 1))) for side in (-1, 1)]
    varies = seen[0] & seen[1]
    if varies.all():
        return given
    return given | {"mask": as_mask(given.get("mask"), len(varies)) & np.outer(varies, varies)}


def needed_l2(inputs: Inputs) -> float | None:
    """A penalty for a large table whose pseudolikelihood has no maximum; None for any other.

    Without one, the fit would spend hundreds of long passes on its way to infinite couplings.
    """
    rows = inputs.data
    if not isinstance(rows, Rows) or cost(rows) <= _LARGE:
        return None
    return (
        64 / counts(rows).sum() if degeneracies(moments_of(rows), inputs.names).n_unseen else None
    )


def _best_penalty(
    inputs: Inputs, choice: Choice, folds: list[Fold], penalties: list[float]
) -> tuple[float, Choice]:
    """Weaken the L2 penalty, each fit starting from the last, until the score stops rising."""
    rough = choice.options._replace(tol=inputs.scalar(max(ROUGH, float(choice.options.tol))))
    best, best_options, models = -np.inf, choice.options, None
    for penalty in map(inputs.scalar, penalties):
        value, models = cross_validate(choice.method, folds, rough._replace(l2=penalty), models)
        if not value > best:
            break
        best, best_options = value, choice.options._replace(l2=penalty, start=models[0])
    return best, choice._replace(options=best_options)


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
    check_eager(inputs, given, "l1='ebic'", "Give l1 as a number")
    if given["l1"] != "ebic":
        raise ValueError(f"l1 is {given['l1']!r}. Pass a number, or 'ebic' to have it selected.")
    if method == "auto" and isinstance(inputs.data, Rows):
        given = _without_constant_columns(inputs, given)
    options = make_options(
        inputs, "pseudolikelihood" if method == "auto" else method, **given | {"l1": 1}
    )
    rows, n = inputs.data, len(inputs.names)
    assert isinstance(rows, Rows)
    size = counts(rows).sum()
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
        fit_term = -2 * size * score(model, everything, pseudo=True)
        ebic = fit_term + 2 * links * (np.log(size) + 2 * _EBIC_GAMMA * np.log(max(n - 1, 1)))
        best, since_best = ((ebic, options, links), 0) if ebic < best[0] else (best, since_best + 1)
        if since_best == 8:
            break
    reason = (
        f"least EBIC (γ = {_EBIC_GAMMA}) along a path of L1 penalties, with {best[2]} couplings"
    )
    return Choice("pseudolikelihood", best[1], reason)


def check_eager(inputs: Inputs, given: dict[str, Any], what: str, remedy: str) -> None:
    """Refuse traced data or options."""
    if not is_concrete((inputs.data, given)):
        raise ValueError(f"{what} compares fits as it goes, so it cannot be traced. {remedy}.")
