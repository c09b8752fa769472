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

# What a file keeps of a fit, beside its model.
FIT_ARRAYS = ["converged", "residual", "rootless", "n_samples", "pseudocount", "l2", "l1"]
FIT_ARRAYS += ["_tol", "_mask", "_signature", "_selection", "_spread", "block_length"]
FIT_ARRAYS += ["_centres", "_unchecked", "_sparse_mask", "_trial_ends"]
FIT_TEXT = ("method", "reason", "names", "coding", "notes", "_warnings")


class Fit(eqx.Module):
    """A fitted model, and how it was fitted.

    Attributes:
        model: An `Ising` in ±1 coding, or for categorical data a `Potts` in the zero-sum gauge.
            Ordinal data gives a `Model` of `Discrete` units on a `Dense` operator.
            The kinetic methods give a `KineticIsing`, and "k-pairwise" a `KPairwise`.
            `plefka fit --hidden` saves an `RBM`, or a `Model` on `Layered`.
            Under a trace, singular data makes it NaN.
        converged: Whether the model is finite and, for an iterative method, met its tolerance.
        residual: What an iterative method left of its equations; zero for a closed form.
        rootless: The number of pairs whose equation has no root (`tap`, `bethe`, `tap-lsq`),
            or in a kinetic fit of spins.
        n_samples: The number of rows, or their effective number under weights; None if unknown.
        block_length: How many consecutive rows belong together, where 1 means independent rows. It
            is None unless it was given, or the method selects a model and so had to estimate it.
        pseudocount, l2, l1: The regularisation that was used. After `l1="ebic"` or `refit=True`,
            `l1` only selected the edges, and does not shrink them.
        method: The method that was used, which for `auto` is the one it chose.
        reason: Why the method or its penalty was chosen, if it was not given.
        names: The name of each spin's column.
        coding: For each spin, the labels that became -1 and +1; for a Potts unit, those of its
            states in order.
        notes: What was left out of the data, or missing from it.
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
    # The parts of `Observed`. The last two are kept only until the model has been checked.
    _centres: Array | None = eqx.field(repr=False, default=None)
    _unchecked: Float[Array, " 2"] | None = eqx.field(repr=False, default=None)
    # After a refit, the mask of the fit that selected its edges.
    _sparse_mask: Bool[Array, "n n"] | None = eqx.field(repr=False, default=None)
    _trial_ends: Int[Array, " trials"] | None = eqx.field(repr=False, default=None)

    @property
    def warnings(self) -> tuple[str, ...]:
        """The reasons to doubt this fit, each with a remedy. `assess` adds those that need refits.

        `auto` has already checked whether its model generates the data. For a named method that
        check is made whenever this is read, and takes some seconds past 20 spins.
        """
        return checked(self)._warnings

    @summary
    def __repr__(self) -> str:
        penalties = {name: getattr(self, name) for name in ("pseudocount", "l2", "l1")}
        parts = [self.method, *(f"{k} {span(x)}" for k, x in penalties.items() if np.any(x))]
        parts += [] if self.n_samples is None else [f"{span(self.n_samples)} rows"]
        failed = np.count_nonzero(~np.asarray(self.converged))
        count = f"{failed:,} " if self.converged.ndim else ""
        parts += [f"{count}not converged" if failed else "converged"]
        parts += ["DOES NOT GENERATE ITS DATA"] if any(map(is_unlike, self._warnings)) else []
        return f"{', '.join(parts)}\n  {self.model!r}"


def checked(fit: Fit) -> Fit:
    """Compare the model's samples with its rows, if that is still to do, and keep any warning."""
    if fit._unchecked is None or not is_concrete(fit) or fit.converged.ndim:
        return fit
    observed = Observed(np.asarray(fit._centres), *np.asarray(fit._unchecked))
    fault = how_unlike(fit.model, observed, jax.random.key(0))
    return with_warnings(fit, [as_warning(fault), *fit._warnings] if fault else fit._warnings)


def with_warnings(fit: Fit, warnings: Sequence[str]) -> Fit:
    """Return the fit with these warnings, which come from a check that included its samples."""
    return dataclasses.replace(fit, _warnings=tuple(warnings), _unchecked=None)


def make_fit(
    model: Any, estimate: Estimate, inputs: Inputs, method: str, options: FitOptions, reason: str
) -> Fit:
    """The record of a finished run."""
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
    """Return the means of binary data, unless its signature has them.

    `Moments` and traced rows have no signature, and that of rows with gaps counts those as zero.
    """
    if isinstance(inputs.data, Moments):
        return inputs.data.means
    rows = inputs.data
    if not isinstance(rows, Spins | Transitions) or (rows.complete and is_concrete(rows)):
        return None
    return centres_of(rows)


def fit_of_rbm(model: Any, table: Table, method: str, count: int) -> Fit:
    """The record of layers that were trained on `count` rows of the table."""
    zero = jnp.zeros_like(model.offset)
    hidden = [f"hidden {k + 1}" for k in range(len(model.fields) - len(table.names))]
    return Fit(
        model,
        converged=zero == 0,
        residual=zero * jnp.nan,  # a training has no equations to meet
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
