"""The result of `fit`."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from .._data.table import Coding, Table
from .._support.arrays import cast, is_concrete
from .._support.summary import span, summary
from .data.inputs import Inputs
from .data.moments import Moments
from .data.rows import Spins, centres_of
from .data.transitions import Transitions
from .diagnostics.generated import Observed, as_warning, how_unlike, is_unlike
from .methods.estimate import Estimate, FitOptions
from .methods.titles import method_title

# The attributes of a fit that are saved in a file, in addition to its model.
FIT_ARRAYS = ["converged", "residual", "rootless", "n_samples", "pseudocount", "l2", "l1"]
FIT_ARRAYS += ["_tol", "_mask", "_signature", "_selection", "_spread", "block_length"]
FIT_ARRAYS += ["_centres", "_unchecked", "_sparse_mask", "_trial_ends"]
FIT_TEXT = ("method", "reason", "names", "coding", "notes", "_warnings")


class Fit(eqx.Module):
    """A fitted model, with a record of how it was fitted.

    Attributes:
        model: The fitted model. Binary data gives an `Ising` in ±1 coding, categorical data a
            `Potts` in the zero-sum gauge, and ordinal data a `Model` of `Discrete` units with a
            `Dense` operator. The kinetic methods give a `KineticIsing`, and "k-pairwise" gives a
            `KPairwise`. A fit saved by `plefka fit --hidden` holds an `RBM`, or a `Model` with a
            `Layered` operator. Under `jit`, `vmap` or `grad`, the parameters are NaN if the data is
            singular.
        converged: Whether the model is finite and, for an iterative method, met the tolerance.
        residual: How far an iterative method was from solving its equations when it stopped, such
            as the size of the last gradient. It is zero for a closed-form method.
        rootless: For "tap", "bethe" and "tap-lsq", the number of pairs of spins for which the
            equation for the coupling has no solution, so that an approximate value was used. For
            "kinetic-tap" and "kinetic-gaussian" it counts spins instead of pairs.
        n_samples: The number of rows, or their effective number if they are weighted. It is None if
            the number is unknown.
        block_length: The number of consecutive rows that are held out or resampled together, where
            1 means independent rows. It is set only if you passed it to `fit`, or if it was
            estimated for model selection, and is otherwise None.
        pseudocount: The pseudocount that was used.
        l2: The L2 penalty that was used.
        l1: The L1 penalty that was used. After `l1="ebic"` or `refit=True`, this penalty only
            selected the edges, and did not shrink their couplings.
        method: The name of the method that was used. After "auto", it is the method that was
            chosen.
        reason: Why the method or its penalty was chosen. It is empty if no choice was made.
        names: The name of the column for each unit.
        coding: For each spin, the labels in the data that became -1 and +1. For a unit with more
            states, the labels of its states in order.
        notes: Remarks on what was left out of the data, or was missing from it.
        warnings: The problems that were found with the fit.
    """

    model: Any
    converged: Bool[Array, ""]
    residual: Float[Array, ""]
    rootless: Int[Array, ""]
    n_samples: Float[Array, ""] | None
    pseudocount: Float[Array, ""]
    l2: Float[Array, ""]
    l1: Float[Array, ""]
    method: str = eqx.field(static=True)
    reason: str = eqx.field(static=True)
    names: tuple[str, ...] = eqx.field(static=True)
    coding: tuple[Coding, ...] = eqx.field(static=True, repr=False)
    notes: tuple[str, ...] = eqx.field(static=True)
    _tol: Float[Array, ""] = eqx.field(repr=False)
    _mask: Bool[Array, "n n"] | None = eqx.field(repr=False)
    _signature: Float[Array, " n"] | None = eqx.field(repr=False)
    _selection: Array | None = eqx.field(repr=False, default=None)
    _spread: Array | None = eqx.field(repr=False, default=None)
    _warnings: tuple[str, ...] = eqx.field(static=True, default=())
    block_length: Int[Array, ""] | None = None
    # The fields of `Observed`. `_unchecked` holds the last two until the samples have been checked.
    _centres: Array | None = eqx.field(repr=False, default=None)
    _unchecked: Float[Array, " 2"] | None = eqx.field(repr=False, default=None)
    # After a refit, the mask of the fit that selected its edges.
    _sparse_mask: Bool[Array, "n n"] | None = eqx.field(repr=False, default=None)
    _trial_ends: Int[Array, " trials"] | None = eqx.field(repr=False, default=None)

    @property
    def warnings(self) -> tuple[str, ...]:
        """The problems that were found with this fit, and what to do about them.

        One of the checks compares samples from the model with the data. The method "auto" makes
        this check while it fits. For a named method, the check runs each time that you read this
        property, and takes a few seconds beyond 20 spins. `assess` makes further checks, which need
        refits.
        """
        return checked(self)._warnings

    @summary
    def __repr__(self) -> str:
        penalties = {name: getattr(self, name) for name in ("pseudocount", "l2", "l1")}
        parts = [method_title(self.method)]
        parts += [f"{k} {span(x)}" for k, x in penalties.items() if np.any(x)]
        parts += [] if self.n_samples is None else [f"{span(self.n_samples)} rows"]
        failed = np.count_nonzero(~np.asarray(self.converged))
        count = f"{failed:,} " if self.converged.ndim else ""
        parts += [f"{count}not converged" if failed else "converged"]
        parts += ["DOES NOT REPRODUCE THE DATA"] if any(map(is_unlike, self._warnings)) else []
        return f"{', '.join(parts)}\n  {self.model!r}"


def checked(fit: Fit) -> Fit:
    """Return the fit after comparing its samples with the data, if that is still to be done."""
    if fit._unchecked is None or not is_concrete(fit) or fit.converged.ndim:
        return fit
    observed = Observed(np.asarray(fit._centres), *np.asarray(fit._unchecked))
    fault = how_unlike(fit.model, observed, jax.random.key(0))
    return with_warnings(fit, [as_warning(fault), *fit._warnings] if fault else fit._warnings)


def with_warnings(fit: Fit, warnings: Sequence[str]) -> Fit:
    """Return the fit with these warnings, and mark its samples as checked."""
    return dataclasses.replace(fit, _warnings=tuple(warnings), _unchecked=None)


def make_fit(
    model: Any, estimate: Estimate, inputs: Inputs, method: str, options: FitOptions, reason: str
) -> Fit:
    """Return the `Fit` that records a finished run of a method."""
    sparse = options if options.selector is None else options.selector[1]
    return Fit(
        model,
        jnp.asarray(estimate.converged),
        jnp.asarray(estimate.residual),
        jnp.asarray(estimate.rootless),
        inputs.n_samples,
        options.pseudocount,
        options.l2,
        inputs.scalar(0) if sparse.l1 is None else sparse.l1,
        method,
        reason,
        inputs.names,
        inputs.coding,
        inputs.notes,
        options.tol,
        options.mask,
        inputs.signature,
        sparse.selection,
        inputs.spread,
        block_length=inputs.measured and cast(inputs.memory.block_length, np.int32),
        _centres=_means(inputs),
        _sparse_mask=None if sparse is options else sparse.mask,
        _trial_ends=None if inputs.trial_ends is None else cast(inputs.trial_ends, np.int32),
    )


def _means(inputs: Inputs) -> Array | None:
    """Return the means of binary data, or None if `inputs.signature` already holds them.

    `Moments` and traced rows have no signature. With missing values, the signature differs from the
    means, because it counts each missing value as zero.
    """
    if isinstance(inputs.data, Moments):
        return inputs.data.means
    rows = inputs.data
    if not isinstance(rows, Spins | Transitions) or (rows.complete and is_concrete(rows)):
        return None
    return centres_of(rows)


def fit_of_rbm(model: Any, table: Table, method: str, count: int) -> Fit:
    """Return the `Fit` of a model with hidden layers that was trained on `count` rows."""
    zero = jnp.zeros_like(model.offset)
    hidden = [f"hidden {k + 1}" for k in range(len(model.fields) - len(table.names))]
    return Fit(
        model,
        converged=zero == 0,
        residual=zero * jnp.nan,  # Training solves no equations, so it has no residual.
        rootless=zero.astype(jnp.int32),
        n_samples=zero + count,
        pseudocount=zero,
        l2=zero,
        l1=zero,
        method=f"{'rbm' if len(model.operator.weights) == 1 else 'dbm'}-{method}",
        reason="",
        names=(*table.names, *hidden),
        coding=(*table.coding, *[("-1", "1")] * len(hidden)),
        notes=table.notes,
        _tol=zero,
        _mask=None,
        _signature=None,
    )
