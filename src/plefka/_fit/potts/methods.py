"""The methods that fit a Potts model, their options, and one compiled way to run any of them."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ..._data.table import CategoricalTable
from ..._fixed_point.implicit import finite_part, nan_unless
from ..._models.potts import Potts
from ..._support.arrays import cast, concrete, unchecked
from ..._support.memory import check_device_memory
from ..._support.trace_cache import cached_jit
from ..inputs import Inputs
from ..method import Estimate, Options
from ..options import make_options
from .closed_forms import independent, nmf
from .pseudolikelihood import pseudolikelihood
from .states import States, zero_sum

# Each method, and about how many arrays the size of the couplings it holds.
METHODS = {
    "independent": (independent, 2),
    "nmf": (nmf, 7),
    "pseudolikelihood": (pseudolikelihood, 40),
}


def check_method(name: str, l1: Any, l2: Any) -> None:
    """Refuse a method or a penalty that only spins have."""
    if name not in ("auto", *METHODS):
        raise ValueError(
            f"Method {name!r} is for binary data. For categorical data, choose from auto, "
            f"{', '.join(METHODS)}."
        )
    if l1 is not None and np.any(concrete(l1) != 0):
        raise ValueError("A categorical fit takes no l1. Use l2, or a mask.")
    if l2 is not None and name in ("independent", "nmf") and np.any(concrete(l2) != 0):
        raise ValueError(f"Method {name!r} takes no l2. Use pseudocount, or 'pseudolikelihood'.")


def check_size(table: CategoricalTable, name: str, dtype: np.dtype) -> None:
    """Refuse a fit that is too large for the memory."""
    n, q = len(table.names), max(map(len, table.coding))
    name = "pseudolikelihood" if name == "auto" else name
    check_device_memory(
        (METHODS[name][1] * n * q + 10_000) * n * q * dtype.itemsize,
        f"Fitting {n:,} columns of up to {q} states by {name}",
        "Choose fewer columns, merge rare levels, or use the method nmf.",
    )


def potts_options(inputs: Inputs, name: str, given: dict[str, Any]) -> Options:
    """The options as arrays, with the defaults of the method `name` filled in."""
    n, q, dtype = len(inputs.names), max(map(len, inputs.coding)), inputs.dtype
    options = make_options(inputs, name, **given)
    if name != "pseudolikelihood":
        return options._replace(start=None)
    zeros = (cast(np.zeros(shape), dtype) for shape in ((n, q, n, q), (n, q), ()))
    return options._replace(start=unchecked(Potts, *zeros))


def run(name: str, data: States, options: Options, valid: Any = True) -> tuple[Potts, Estimate]:
    """The model that a method fits, NaN if `data` is singular for it, and how the run went."""
    offset, *summary = _run(name, data, options, np.asarray(valid) if valid is True else valid)
    return unchecked(Potts, *summary[:2], offset), Estimate(*summary)


@cached_jit
def _run(name: str, data: States, options: Options, valid: Any) -> tuple[Array, ...]:
    valid &= (options.pseudocount >= 0) & (options.pseudocount < 1) & (options.l2 >= 0)
    frequencies = data.frequencies()
    found = METHODS[name][0](data, frequencies, options)
    valid &= jnp.all(jnp.isfinite(found.couplings)) & jnp.all(jnp.isfinite(found.fields))
    possible = data.smoothed(frequencies, options.pseudocount) > 0
    fields = jnp.where(possible, zero_sum(finite_part(found.fields), possible), -jnp.inf)
    couplings, fields = nan_unless(valid, finite_part(found.couplings)), nan_unless(valid, fields)
    residual = jnp.where(valid, jnp.asarray(found.residual, fields.dtype), jnp.nan)
    rootless = jnp.zeros((), jnp.int32)
    return jnp.zeros_like(residual), couplings, fields, valid & found.converged, residual, rootless
