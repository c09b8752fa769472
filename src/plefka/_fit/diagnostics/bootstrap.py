"""Confidence intervals by refitting resampled rows."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import ArrayLike, PRNGKeyArray

from ..._support.checks import check_count, check_scalar
from ..._support.device import on_automatic_axes
from ..._support.progress import listening
from ..._support.summary import span
from ..data.resampling import resample
from ..result import Fit
from ..selection.held_out import host_generator
from .refit import inputs_and_options, refits, with_one_imaginary_row


@dataclass(frozen=True, eq=False)
class Intervals:
    """The result of `bootstrap`.

    Attributes:
        couplings: Lower and upper ends, of shape `(2, n, n)`.
        fields: Lower and upper ends, of shape `(2, n)`; for an ordinal fit, of its log-weights.
        level: The share of resamples that each interval spans.
        n_resamples: How many were drawn.
        n_failed: How many gave no finite, converged fit. Those not finite are left out.
        coupling_draws, field_draws: The parameters of each of the others, on a first axis.
        block_length: How many consecutive rows were drawn together.
    """

    couplings: np.ndarray
    fields: np.ndarray
    level: float
    n_resamples: int
    n_failed: int
    coupling_draws: np.ndarray
    field_draws: np.ndarray
    block_length: int

    def __repr__(self) -> str:
        lower, upper = self.couplings
        pairs = ~np.eye(len(lower), dtype=bool)
        return (
            f"<Intervals: {100 * self.level:g}%, {self.n_resamples:,} resamples, {self.n_failed:,} "
            f"failed, block length {self.block_length:,}; widths {span((upper - lower)[pairs])} "
            f"for couplings, {span(self.fields[1] - self.fields[0])} for fields>"
        )


@on_automatic_axes
def bootstrap(
    fit: Fit,
    data: Any,
    *,
    key: PRNGKeyArray | None = None,
    n_resamples: int = 200,
    level: float = 0.95,
    weights: ArrayLike | None = None,
    block_length: int | None = None,
    trials: ArrayLike | None = None,
) -> Intervals:
    """Percentile intervals for a fit's parameters, from its own samples, method and settings.

    The resamples are fitted in batches, on every core. Each gets a pseudocount of at least one
    imaginary row, so that a column which turns constant in it stays finite. The intervals show
    sampling error, not the bias of a method or a penalty.

    Rows with memory are drawn in blocks of `block_length`. By default that is the fit's, or follows
    the rows' autocorrelation; 1 takes them to be independent. A kinetic fit has its transitions
    drawn. It remembers its `trials`, unless it was traced or saved by an earlier release.
    """
    inputs, rows, options = inputs_and_options(fit, data, weights, key, block_length, trials)
    n_resamples = check_count(n_resamples, "n_resamples", minimum=2)
    check_scalar(level, "level", "between 0 and 1, such as 0.95", lambda x: 0 < x < 1)
    generator = host_generator(options.key)
    options = with_one_imaginary_row(options, round(rows.counts.sum()))
    with listening():
        *draws, converged = refits(
            fit.method, rows, options, lambda _: resample(inputs, generator), n_resamples
        )
    finite = np.isfinite(draws[1]).reshape(n_resamples, -1).all(axis=1)
    if not finite.any():
        raise ValueError(
            f"No resample could be fitted by {fit.method}. Fit with a larger pseudocount."
        )
    draws = [x[finite] for x in draws]
    couplings, fields = (np.quantile(x, [(1 - level) / 2, (1 + level) / 2], axis=0) for x in draws)
    n_failed, length = int(np.sum(~converged)), inputs.memory.block_length
    return Intervals(couplings, fields, level, n_resamples, n_failed, draws[0], draws[1], length)
