"""`fit` for categorical data."""

from typing import Any

import numpy as np

from ..._support.arrays import float_dtype, is_concrete
from ..._support.checks import warn
from ..method import Estimate, Options
from ..result import Fit, make_fit
from ..singular import warn_unless_converged
from .doubts import unseen_pairs
from .held_out import choose
from .inputs import as_categories, as_states
from .methods import check_method, check_size, potts_options, run
from .states import States


def fit_potts(data: Any, method: str, weights: Any, given: dict[str, Any]) -> Fit:
    """Fit a Potts model, with the options of `fit` that were `given`."""
    check_method(method, given.get("l1"), given.get("l2"))
    table, dtype = as_categories(data), float_dtype(data, weights)
    check_size(table, method, dtype)
    inputs, states = as_states(table, weights, dtype)
    if method == "auto":
        method, options, reason = choose(inputs, states, given)
    else:
        options, reason = potts_options(inputs, method, given), ""
    model, estimate = run(method, states, options, inputs.valid)
    if is_concrete(model):
        _check_outcome(states, inputs.names, method, options, estimate)
    return make_fit(model, estimate, inputs, method, options, reason)


def _check_outcome(
    data: States, names: tuple[str, ...], method: str, options: Options, estimate: Estimate
) -> None:
    if np.isnan(estimate.residual):
        raise ValueError(
            f"The data is singular for method {method!r}: its covariance has no inverse, as when "
            "a level follows from other columns, or there are fewer rows than levels in all. Add a "
            "pseudocount such as 0.2 (--pseudocount), or use the method 'auto'."
        )
    # A pseudolikelihood with no maximum flattens out, so its optimiser reports success.
    if method == "pseudolikelihood" and float(options.pseudocount) == 0 == float(options.l2):
        for i, j in unseen_pairs(data, options.mask)[:1]:
            warn(
                f"Two values are never seen together in {names[i]!r} and {names[j]!r}, so that "
                "coupling is as large as the tolerance makes it. Add a pseudocount or l2.",
            )
    warn_unless_converged(method, estimate)
