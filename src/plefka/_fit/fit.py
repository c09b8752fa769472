"""The front door: from data to a model."""

import functools
from typing import Any

import jax
import numpy as np
from jaxtyping import ArrayLike, PRNGKeyArray

from .._data.alignment import Alignment
from .._data.table import CategoricalTable, listed_pairs
from .._support.arrays import float_dtype, is_concrete
from .._support.checks import warn
from .._support.sharding import explicit_mesh, on_any_mesh, on_automatic_axes
from .binary import BINARY
from .categorical import CATEGORICAL
from .choose import choose, select_l1
from .estimate import Estimate, Options
from .inputs import Inputs, as_inputs
from .methods import check_method, check_size, kind_of, make_options, method_for, run
from .result import Fit, make_fit


@on_automatic_axes
def fit(
    data: Any,
    method: str = "auto",
    *,
    categorical: bool = False,
    key: PRNGKeyArray | None = None,
    pseudocount: ArrayLike | None = None,
    l2: ArrayLike | None = None,
    l1: ArrayLike | str | None = None,
    weights: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    tol: ArrayLike | None = None,
) -> Fit:
    """Fit an Ising model to binary data, or a Potts model to categorical data.

    Named methods are unregularised unless asked, and work under `jit`, `vmap` and `grad`.
    Concrete singular data raises `ValueError`; under a trace it gives NaN, not `converged`.

    Args:
        data: Samples as rows, in an array, a DataFrame, a sparse matrix or a table from
            `io.read_table`; or `Moments`. In each column the larger of two values becomes +1.
            NaN is a missing cell.
        method: "auto", which chooses on held-out rows; a closed form: "independent", "nmf", "tap",
            "bethe", "sessak-monasson"; Kappen and Rodríguez's "weiss-lsq" or "tap-lsq";
            "pseudolikelihood"; or maximum likelihood: "exact" (to 24 spins), "monte-carlo".
        categorical: Each column's values are its states, and the model is a `Potts` in the
            zero-sum gauge, by "auto", "independent", "nmf" or "pseudolikelihood". An alignment, or
            a table that was read as categorical, implies it.
        key: For "auto" and "monte-carlo"; fixed by default.
        pseudocount: The share, below 1, of uniformly random samples mixed into the data.
        l2: Adds l2/2 Σ_{i<j} Wᵢⱼ² to the mean loss of "pseudolikelihood", "exact" or "monte-carlo".
        l1: Adds l1 Σ_{i<j} |Wᵢⱼ| to that of "pseudolikelihood". "ebic" selects it, eagerly.
        weights: How many times each row counts, of shape `(rows,)`; or its share. An alignment
            gets its `sequence_weights` by default.
        mask: Symmetric booleans of shape `(n, n)`, true where a coupling is allowed.
        tol: The gradient at which an iterative method stops; by default it follows the dtype.
    """
    settings = {
        "key": key,
        "pseudocount": pseudocount,
        "l2": l2,
        "l1": l1,
        "mask": mask,
        "tol": tol,
    }
    given: dict[str, Any] = {name: value for name, value in settings.items() if value is not None}
    categorical = categorical or isinstance(data, CategoricalTable)
    check_method(CATEGORICAL if categorical else BINARY, method, given)
    if isinstance(data, jax.core.Tracer) and explicit_mesh(data):
        again: Any = functools.partial(fit, categorical=categorical, **given)
        return on_any_mesh(lambda data, weights: again(data, method, weights=weights))(
            data, weights
        )
    if isinstance(data, Alignment):  # before its weights, whose time is quadratic in the rows
        largest = "pseudolikelihood" if method == "auto" else method
        shape = len(data.names), len(data.coding[0])
        check_size(CATEGORICAL, largest, shape, float_dtype(weights))
    inputs = as_inputs(data, weights, categorical=categorical)
    if isinstance(l1, str):
        method, options, reason = select_l1(inputs, method, given)
    elif method == "auto":
        method, options, reason = choose(inputs, given)
    else:
        options, reason = make_options(inputs, method, **given), ""
    valid = inputs.valid
    if options.traced and method_for(inputs.data, method).penalties:
        penalties = options.pseudocount + options.l2 + (0 if options.l1 is None else options.l1)
        valid = valid & ((penalties > 0) | kind_of(inputs.data).has_maximum(inputs, options))
    model, estimate = run(method, inputs.data, options, valid)
    if is_concrete(model):
        _check_outcome(inputs, method, options, estimate)
    return make_fit(model, estimate, inputs, method, options, reason)


def _check_outcome(inputs: Inputs, method: str, options: Options, estimate: Estimate) -> None:
    """Raise if concrete data was singular for the method, and warn if the fit is unreliable."""
    kind, singular = kind_of(inputs.data), np.isnan(estimate.residual)
    # A likelihood with no maximum flattens out, so its optimiser reports success.
    unbounded = method_for(inputs.data, method).penalties and options.l1 is None
    unbounded = unbounded and float(options.pseudocount) == 0 == float(options.l2)
    if unbounded and np.abs(np.asarray(estimate.couplings)).max() > kind.small_coupling:
        found = kind.degeneracies(inputs, np.asarray(options.mask))
        singular |= len(found.duplicates) > 0 or found.few_rows
        if len(found.unseen) and not singular:
            pairs = listed_pairs(inputs.names, found.unseen, 3)
            warn(
                f"Two values are never seen together in {pairs}, so that coupling is as large as "
                "the tolerance makes it. Add a pseudocount or l2."
            )
    if singular:
        raise ValueError(
            f"The data is singular for method {method!r}: {kind.why_singular(inputs)} "
            "(--pseudocount), or use the method 'auto'."
        )
    if not np.asarray(estimate.converged):
        warn(
            f"The {method} fit did not converge (residual {np.asarray(estimate.residual):.2g}). "
            "Add a pseudocount or l2, or raise tol."
        )
