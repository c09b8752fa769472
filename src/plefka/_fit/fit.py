"""The front door: from data to a model."""

import functools
from typing import Any

import jax
from jaxtyping import ArrayLike, PRNGKeyArray

from .._data.table import CategoricalTable
from .._support.arrays import is_concrete
from .._support.sharding import explicit_mesh, on_any_mesh, on_automatic_axes
from .choose import choose, select_l1
from .inputs import as_inputs
from .methods import check_method, run
from .options import make_options
from .potts.fit import fit_potts
from .result import Fit, make_fit
from .singular import check_outcome, has_maximum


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
    check_method(method)
    settings = {
        "key": key,
        "pseudocount": pseudocount,
        "l2": l2,
        "l1": l1,
        "mask": mask,
        "tol": tol,
    }
    given: dict[str, Any] = {name: value for name, value in settings.items() if value is not None}
    if isinstance(data, jax.core.Tracer) and explicit_mesh(data):
        again: Any = functools.partial(fit, categorical=categorical, **given)
        return on_any_mesh(lambda data, weights: again(data, method, weights=weights))(
            data, weights
        )
    if categorical or isinstance(data, CategoricalTable):
        return fit_potts(data, method, weights, given)
    inputs = as_inputs(data, weights)
    if isinstance(l1, str):
        method, options, reason = select_l1(inputs, method, given)
    elif method == "auto":
        method, options, reason = choose(inputs, given)
    else:
        options, reason = make_options(inputs, method, **given), ""
    valid = inputs.valid & has_maximum(inputs, method, options) if options.traced else inputs.valid
    model, estimate = run(method, inputs.data, options, valid)
    if is_concrete(model):
        check_outcome(inputs, method, options, estimate)
    return make_fit(model, estimate, inputs, method, options, reason)
