"""Recovering the rows and the settings of a finished fit, to fit them again."""

from typing import Any

import numpy as np

from .._support.arrays import is_concrete
from .._support.checks import check_instance
from .binary import BINARY
from .estimate import Options
from .inputs import Inputs, as_inputs
from .methods import METHODS, make_options
from .result import Fit
from .rows import Rows


def inputs_and_options(fit: Fit, data: Any, weights: Any, key: Any) -> tuple[Inputs, Rows, Options]:
    """The data, which must be the fit's own samples, and options that start from its model."""
    check_instance(fit, Fit, "fit", "plefka.fit(data)")
    # An RBM's training is none of the methods, and a Potts unit has a vector of fields.
    if fit.method not in METHODS[BINARY] or fit.model.fields.ndim > fit.converged.ndim + 1:
        raise ValueError(
            f"assess and bootstrap take an Ising fit, and this is {type(fit.model).__name__}. "
            "Fit other rows or weights to see how it varies; the method 'auto' gives held-out "
            "scores in its reason."
        )
    inputs = as_inputs(data, weights, fit.model.fields.dtype)
    if not isinstance(inputs.data, Rows) or not is_concrete((fit, inputs.data)):
        raise ValueError("This needs the samples themselves, outside jit and vmap. Pass the rows.")
    if len(inputs.names) != len(fit.names) or not _is_the_same(inputs, fit):
        raise ValueError(
            "These are not the rows that were fitted. Pass the same data, with its columns in the "
            "same order, and the same weights."
        )
    return inputs, inputs.data, options_of(fit, inputs, key).starting_from(fit.model)


def options_of(fit: Fit, inputs: Inputs, key: Any) -> Options:
    """The fit's own settings, with a cold start."""
    settings = {name: getattr(fit, name) for name in ("pseudocount", "l2", "l1")}
    return make_options(inputs, fit.method, key=key, mask=fit._mask, tol=fit._tol, **settings)


def _is_the_same(inputs: Inputs, fit: Fit) -> bool:
    if fit._signature is None:  # fitted to Moments, or under a trace
        return True
    ours, theirs = (
        np.append(np.asarray(means), np.log(np.asarray(count)))
        for means, count in ((inputs.signature, inputs.n_samples), (fit._signature, fit.n_samples))
    )
    return np.allclose(ours, theirs, rtol=0, atol=1e-5)
