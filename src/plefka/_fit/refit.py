"""Recovering the rows and the settings of a finished fit, to fit them again."""

from typing import Any

from .._arrays import is_concrete
from .._checks import check_instance
from .inputs import Inputs, as_inputs
from .method import Options
from .options import make_options
from .result import Fit
from .rows import Rows


def inputs_and_options(fit: Fit, data: Any, weights: Any, key: Any) -> tuple[Inputs, Rows, Options]:
    """The data, which must be the fit's own samples, and options that start from its model."""
    check_instance(fit, Fit, "fit", "plefka.fit(data)")
    inputs = as_inputs(data, weights, fit.model.fields.dtype)
    if not isinstance(inputs.data, Rows) or not is_concrete((fit, inputs.data)):
        raise ValueError("This needs the samples themselves, outside jit and vmap. Pass the rows.")
    if len(inputs.names) != len(fit.names):
        raise ValueError(
            f"The data has {len(inputs.names)} columns, but the fit has {len(fit.names)} spins. "
            "Pass the data that was fitted."
        )
    settings = {name: getattr(fit, name) for name in ("pseudocount", "l2", "l1")}
    options = make_options(inputs, fit.method, key=key, mask=fit._mask, tol=fit._tol, **settings)
    return inputs, inputs.data, options._replace(start=fit.model)
