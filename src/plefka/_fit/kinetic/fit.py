"""A named kinetic method, or the one that predicts held-out time best."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ..._data.table import listed, listed_pairs
from ..._fixed_point.implicit import finite_part
from ..._models.kinetic_ising import KineticIsing
from ..._support.arrays import as_array, cast, concrete, is_concrete, matmul, unchecked
from ..._support.checks import check_non_negative, warn
from ..._support.memory import check_device_memory
from ..._support.progress import tell
from ..data.rows import Spins
from ..methods.estimate import Estimate, Options
from ..methods.table import check_pseudocount
from ..result import Fit
from . import closed_forms
from .likelihood import likelihood, mean_log_likelihood
from .transitions import Transitions, as_transitions, lagged_moments

LIKELIHOOD, INDEPENDENT = "kinetic-likelihood", "kinetic-independent"
_CLOSED = {
    f"kinetic-{x}": getattr(closed_forms, x) for x in ("independent", "nmf", "tap", "gaussian")
}
METHODS = ("kinetic", *_CLOSED, LIKELIHOOD)
_FEWEST, _PENALTIES = 20, 10.0 ** np.arange(5, -3, -1)  # l2, in units of one transition
_LARGE = 2.0  # a coupling below which no fit is searched for infinite ones


def check_kinetic(method: str, given: dict[str, Any]) -> None:
    """Refuse a method or a setting that kinetic fits lack."""
    if method not in METHODS:
        raise ValueError(f"There is no method {method!r}. Choose from {', '.join(METHODS)}.")
    penalties = () if method in _CLOSED else ("l1", "l2", "mask")
    for name, value in given.items():
        known = name in ("key", "pseudocount", "tol", *penalties) and not isinstance(value, str)
        if value is not None and not known:
            raise ValueError(
                f"Method {method!r} takes no {name}={value!r:.20}. {LIKELIHOOD} takes a mask, and "
                "numbers for l1 and l2."
            )


def fit_kinetic(data: Any, method: str, weights: Any, trials: Any, given: dict[str, Any]) -> Fit:
    """What `fit` does for these methods."""
    check_kinetic(method, given)
    transitions = as_transitions(data, weights, trials)
    options, reason = _options(transitions, given), ""
    if method == "kinetic":
        method, options, reason = _choose(transitions, options, given)
    rows, table = transitions.rows(), transitions.table
    found: Any = _run(method, rows, options, jnp.asarray(transitions.valid))
    if is_concrete(found):
        _check_outcome(method, found, rows, options, table.names)
    notes, count = table.notes, transitions.weights.sum()
    if (known := concrete(transitions.weights)) is not None and (lost := np.sum(known == 0)):
        notes += (f"Left out {lost:,} transitions, across the end of a trial or a gap.",)
    return Fit(
        unchecked(KineticIsing, found.couplings, found.fields),
        found.converged,
        found.residual,
        found.rootless,
        cast(count, transitions.dtype),
        options.pseudocount,
        options.l2,
        0 * options.l2 if options.l1 is None else options.l1,
        method,
        reason,
        table.names,
        table.coding,
        notes,
        options.tol,
        options.mask,
        None,
    )


def held_out_scores(fit: Fit, data: Any) -> dict[str, Any]:
    """Its settings fitted again without some blocks of time, and scored on those."""
    transitions = as_transitions(data, None, None)
    settings = {name: getattr(fit, name) for name in ("pseudocount", "l2", "l1")}
    options, scores = _options(transitions, settings), [np.nan, np.nan]
    if transitions.weights.sum() >= _FEWEST:
        score = _scorer(transitions)
        smoothed = options._replace(pseudocount=_one_row(transitions))
        scores = [score(fit.method, options)[0], score(INDEPENDENT, smoothed)[0]]
    return {"measure": "log-likelihood", "held_out": scores[0], "held_out_independent": scores[1]}


def _options(transitions: Transitions, given: dict[str, Any]) -> Options:
    n, dtype = len(transitions.table.names), transitions.dtype
    check_device_memory(60.0 * n**2 * dtype.itemsize, f"Fitting {n:,} spins", "Use fewer columns.")
    values = {"pseudocount": 0, "l2": 0, "l1": 0, "tol": 1e-5 if dtype.itemsize == 4 else 1e-9}
    values |= {name: given[name] for name in values if given.get(name) is not None}
    for name, value in values.items():
        check_non_negative(value, name)
    check_pseudocount(values["pseudocount"])
    mask = as_array(given.get("mask", np.ones((n, n), bool)), "mask")
    if mask.shape != (n, n):
        raise ValueError(f"mask has shape {mask.shape}. Pass booleans of shape {(n, n)}.")
    pseudocount, l2, l1, tol = (cast(value, dtype) for value in values.values())
    start = Estimate(cast(np.zeros((n, n)), dtype), cast(np.zeros(n), dtype))
    traced = not is_concrete((transitions.cells, transitions.weights, values))
    sparse = None if concrete(values["l1"]) == 0 else l1
    return Options(pseudocount, l2, sparse, cast(mask, bool), tol, jax.random.key(0), start, traced)


@eqx.filter_jit
def _run(method: str, rows: Spins, options: Options, valid: Array) -> Estimate:
    moments = lagged_moments(rows, options.pseudocount)
    found = likelihood(rows, moments, options) if method == LIKELIHOOD else _CLOSED[method](moments)
    valid &= found.is_finite & options.are_valid
    if method == LIKELIHOOD and options.l1 is None:  # with no single maximum, it would still stop
        inverts = closed_forms.nmf(moments).is_finite | ~options.mask.all()
        valid &= (options.l2 > 0) | (inverts & closed_forms.independent(moments).is_finite)
    return found._replace(fields=finite_part(found.fields)).nan_unless(valid)


_score = eqx.filter_jit(mean_log_likelihood)


def _one_row(transitions: Transitions) -> Array:
    return cast(1 / (transitions.weights.sum() + 1), transitions.dtype)


def _scorer(transitions: Transitions) -> Any:
    held = transitions.held_out()
    train, test = transitions.rows(~held), transitions.rows(held)

    def score(method: str, options: Options) -> tuple[float, Estimate]:
        tell(f"{method}, l2 {options.l2:.2g}")
        found = _run(method, train, options, jnp.asarray(True))
        return float(_score(found, test)) if found.converged else -np.inf, Estimate(*found[:2])

    return score


def _choose(
    transitions: Transitions, options: Options, given: dict[str, Any]
) -> tuple[str, Options, str]:
    """The closed forms, and maximum likelihood under a falling l2 until its score turns."""
    if options.traced or np.count_nonzero(transitions.weights) < _FEWEST:
        raise ValueError(
            f"Choosing a method needs {_FEWEST} transitions or more, outside jit and vmap. Name "
            f"one, such as {LIKELIHOOD!r}."
        )
    score, count = _scorer(transitions), transitions.weights.sum()
    if "pseudocount" not in given:
        options = options._replace(pseudocount=_one_row(transitions))
    closed = () if given.keys() & {"l1", "l2", "mask"} else _CLOSED
    tried = {method: (score(method, options)[0], options) for method in closed}
    tried[LIKELIHOOD] = (-np.inf, options)
    path = [options.l2] if "l2" in given else _PENALTIES[count > _PENALTIES / 10] / count
    for l2 in path:
        options = options._replace(l2=cast(l2, transitions.dtype))
        value, start = score(LIKELIHOOD, options)
        if value <= tried[LIKELIHOOD][0] > -np.inf:
            break
        options = options._replace(start=start) if value > -np.inf else options
        tried[LIKELIHOOD] = (value, options)
    best = max(tried, key=lambda method: tried[method][0])
    scores = ", ".join(f"{x.removeprefix('kinetic-')} {y[0]:.5g}" for x, y in tried.items())
    return best, tried[best][1], f"the best log-likelihood on held-out blocks of time, of {scores}"


def _check_outcome(
    method: str, found: Estimate, rows: Spins, options: Options, names: tuple[str, ...]
) -> None:
    if np.isnan(found.residual):
        moments = lagged_moments(rows, 0 * options.pseudocount)
        still = np.maximum(np.abs(moments.before), np.abs(moments.after)) > 1 - 1e-6
        constant = listed([repr(names[i]) for i in np.flatnonzero(still)])
        why = f"{constant} never change" if constant else "some columns are sums of others"
        raise ValueError(
            f"The data is singular for method {method!r}: {why}. Add a pseudocount, or use the "
            "method 'kinetic'."
        )
    if count := int(found.rootless):  # type: ignore[arg-type]
        warn(
            f"The equation of {method} has no root for {count:,} of {len(names):,} spins, so their "
            f"couplings are not to be trusted. Use {LIKELIHOOD}."
        )
    bare = options.l1 is None and options.l2 == 0 == options.pseudocount
    doubtful = method == LIKELIHOOD and bare and np.abs(found.couplings).max() > _LARGE
    if doubtful and len(pairs := np.argwhere(_never_follow(rows) & options.mask.T)):
        warn(
            f"Two values never follow each other in {listed_pairs(names, pairs, 3)}, so that "
            "coupling is as large as the tolerance makes it. Add a pseudocount or l2."
        )
    found.warn_unless_converged(method)


@eqx.filter_jit
def _never_follow(rows: Spins) -> Array:
    """For each earlier and each later spin, whether one of their four joint states never occurs."""
    n = rows.shape[0] // 2

    def chunk(spins: Array, weights: Array) -> Array:
        before, after = (jnp.hstack([1 + x, 1 - x]) for x in (spins[:, :n], spins[:, n:]))
        return matmul(before.T, weights[:, None] * after)

    return rows.total(chunk).reshape(2, n, 2, n).min(axis=(0, 2)) == 0
