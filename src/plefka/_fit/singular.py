"""Saying what makes a data set singular."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from .._data.table import listed
from .._fixed_point.implicit import stop_gradient
from .._support.arrays import epsilon
from .._support.checks import warn
from .inputs import Inputs
from .method import Estimate, Options
from .methods import METHODS
from .moments import Moments
from .rows import moments_of


class Degeneracies(NamedTuple):
    """Columns and pairs whose maximum-likelihood parameters are infinite, by name."""

    constant: list[str]
    duplicates: list[str]
    unseen: list[str]  # other pairs that never show one of their four joint states; the first few
    n_unseen: int


def degeneracies(moments: Moments, names: tuple[str, ...], mask: Any = True) -> Degeneracies:
    """Find them from concrete moments, among the pairs in `mask`."""
    m, c = np.asarray(moments.means, float), np.asarray(moments.covariance, float)
    slack = float(_slack(moments, np))
    varies = np.abs(m) < 1 - slack / 8
    pairs = np.triu(np.outer(varies, varies) & mask, 1)
    empty = sum(
        (np.outer(1 + a * m, 1 + b * m) + a * b * c <= slack).astype(np.int8)
        for a in (1, -1)
        for b in (1, -1)
    )
    duplicate, unseen = np.argwhere(pairs & (empty > 1)), np.argwhere(pairs & (empty == 1))

    def named(indices: np.ndarray) -> list[str]:
        return [f"{names[i]!r} and {names[j]!r}" for i, j in indices]

    constant = [repr(names[i]) for i in np.flatnonzero(~varies)]
    return Degeneracies(constant, named(duplicate[:1000]), named(unseen[:3]), len(unseen))


def _slack(moments: Moments, library: Any) -> Any:
    """A difference of moments that is put down to the rounding of sums, but is under one row's."""
    eps = epsilon(moments.means.dtype)
    if moments.n_samples is None:
        return 16 * eps
    return library.maximum(
        library.minimum(1 / library.asarray(moments.n_samples), eps**0.5), 16 * eps
    )


def check_outcome(inputs: Inputs, method: str, options: Options, estimate: Estimate) -> None:
    """Raise if concrete data was singular for the method, and warn if the fit is doubtful."""
    if np.isnan(estimate.residual):
        raise _singular_error(inputs, method)
    # A likelihood with no maximum flattens out, so its optimiser reports success.
    unbounded = bool(METHODS[method].penalties) and options.l1 is None
    unbounded &= float(options.pseudocount) == 0 and float(options.l2) == 0
    if unbounded and np.abs(np.asarray(estimate.couplings)).max() > 1:
        found = degeneracies(moments_of(inputs.data), inputs.names, np.asarray(options.mask))
        if found.duplicates or (
            _has_too_few_rows(inputs) and np.asarray(options.mask).mean() > 0.5
        ):
            raise _singular_error(inputs, method)
        if found.unseen:
            warn(
                f"Two values are never seen together in {listed(found.unseen, 3)}, so that "
                "coupling is as large as the tolerance makes it. Add a pseudocount or l2.",
            )
    warn_unless_converged(method, estimate)


def warn_unless_converged(method: str, estimate: Estimate) -> None:
    """Warn of a concrete run that did not meet its tolerance."""
    if not np.asarray(estimate.converged):
        warn(
            f"The {method} fit did not converge (residual {np.asarray(estimate.residual):.2g}). "
            "Add a pseudocount or l2, or raise tol.",
        )


def has_maximum(inputs: Inputs, method: str, options: Options) -> Any:
    """False, as a value that can be traced, where `check_outcome` would refuse a likelihood."""
    if not METHODS[method].penalties:
        return True
    moments = stop_gradient(moments_of(inputs.data))
    second = jnp.abs(moments.covariance + jnp.outer(moments.means, moments.means))
    duplicates = jnp.any(options.mask & (second >= 1 - _slack(moments, jnp) / 2))
    few = _has_too_few_rows(inputs) & (options.mask.mean() > 0.5)
    penalties = options.pseudocount + options.l2 + (0 if options.l1 is None else options.l1)
    return (penalties > 0) | ~(duplicates | few)


def _has_too_few_rows(inputs: Inputs) -> bool:
    return inputs.weights is not None and len(inputs.weights) <= len(inputs.names)


def _singular_error(inputs: Inputs, method: str) -> ValueError:
    """The error for data on which `method` gave no finite model."""
    moments, n = moments_of(inputs.data), len(inputs.names)
    found = degeneracies(moments, inputs.names)
    remedy = "Remove the columns at fault, or add"
    if found.constant:
        cause = f"these columns are constant: {listed(found.constant)}"
    elif inputs.table is not None and _has_too_few_rows(inputs):
        cause = f"it has {len(inputs.table.spins)} rows for {n} columns"
        remedy = "Check whether it needs transposing, or add"
    elif found.duplicates:
        cause = f"these columns are duplicates or opposites: {listed(found.duplicates, 3)}"
    elif found.unseen and np.linalg.eigvalsh(np.asarray(moments.covariance, float))[0] > 1e-5:
        cause = f"these pairs never show one of their four joint states: {listed(found.unseen)}"
        remedy = "Add"
    else:
        cause = "its covariance has no inverse, as when a column follows linearly from others"
    return ValueError(
        f"The data is singular for method {method!r}: {cause}. {remedy} a pseudocount such as "
        "0.01 (--pseudocount), or use the method 'auto'."
    )
