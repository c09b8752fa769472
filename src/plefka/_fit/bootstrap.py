"""Confidence intervals by refitting resampled rows."""

from dataclasses import dataclass, field
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from .._support.checks import check_count, check_scalar
from .._support.memory import check_device_memory
from .._support.sharding import on_automatic_axes
from .estimate import Options
from .held_out import host_generator
from .methods import method_for, run
from .refit import inputs_and_options
from .result import Fit
from .rows import Rows

_BATCH_BYTES = 2e8


@dataclass(frozen=True, eq=False)
class Intervals:
    """The result of `bootstrap`.

    Attributes:
        couplings: Lower and upper ends, of shape `(2, n, n)`.
        fields: Lower and upper ends, of shape `(2, n)`.
        level: The share of resamples that each interval spans.
        n_resamples: How many were drawn.
        n_failed: How many gave no finite, converged fit. Those not finite are left out.
    """

    couplings: np.ndarray = field(repr=False)
    fields: np.ndarray = field(repr=False)
    level: float
    n_resamples: int
    n_failed: int


@on_automatic_axes
def bootstrap(
    fit: Fit,
    data: Any,
    *,
    key: PRNGKeyArray | None = None,
    n_resamples: int = 200,
    level: float = 0.95,
    weights: ArrayLike | None = None,
) -> Intervals:
    """Percentile intervals for a fit's parameters, from its own samples, method and settings.

    The resamples are fitted by `vmap`. Each gets a pseudocount of at least one imaginary row, so
    that a column which turns constant in it stays finite. The intervals show sampling error, and
    not the bias of a method or a penalty. They take the rows to be independent.
    """
    inputs, rows, options = inputs_and_options(fit, data, weights, key)
    n_resamples = check_count(n_resamples, "n_resamples", minimum=2)
    check_scalar(level, "level", "between 0 and 1, such as 0.95", lambda x: 0 < x < 1)
    n, dtype, shares = len(fit.names), inputs.dtype, rows.counts
    job = f"{n_resamples:,} resamples of {n:,} spins"
    check_device_memory(3 * n_resamples * n**2 * dtype.itemsize, f"Keeping {job}", "Draw fewer.")
    size = round(shares.sum())
    options = options._replace(
        pseudocount=inputs.scalar(max(float(fit.pseudocount), 1 / (size + 1)))
    )
    each = dtype.itemsize * (
        method_for(rows, fit.method).footprint(n) + 4 * rows.cells[0].size + shares.size
    )
    batches = -(-n_resamples // int(np.clip(_BATCH_BYTES // each, 1, 50)))
    batch, generator = -(-n_resamples // batches), host_generator(options.key)
    parts = []
    for keys in jax.random.split(options.key, (batches, batch)):
        drawn = generator.multinomial(size, shares / shares.sum(), batch).astype(dtype)
        parts.append(_refit(fit.method, rows, options, drawn, keys))
    couplings, fields, converged = (
        np.concatenate(x)[:n_resamples] for x in zip(*parts, strict=True)
    )
    finite = np.isfinite(fields).all(axis=1)
    if not finite.any():
        raise ValueError(
            f"No resample could be fitted by {fit.method}. Fit with a larger pseudocount."
        )
    ends = [(1 - level) / 2, (1 + level) / 2]
    couplings, fields = (np.quantile(x[finite], ends, axis=0) for x in (couplings, fields))
    return Intervals(couplings, fields, level, n_resamples, int(np.sum(~converged)))


@eqx.filter_jit
def _refit(method: str, rows: Rows, options: Options, weights: Any, keys: PRNGKeyArray) -> tuple:
    def one(weights: Array, key: PRNGKeyArray) -> tuple:
        return run(method, rows.reweighted(weights), options._replace(key=key))[1][:3]

    return jax.vmap(one)(weights, keys)
