"""Bootstrap confidence intervals for the parameters of a fit."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import ArrayLike, PRNGKeyArray

from ..._support.checks import check_count, check_scalar
from ..._support.device import on_automatic_axes
from ..._support.options import option
from ..._support.progress import listening
from ..._support.summary import span
from ..data.resampling import resample
from ..methods.titles import method_title
from ..result import Fit
from ..selection.held_out import host_generator
from .refit import inputs_and_options, refits, with_one_imaginary_row


@dataclass(frozen=True, eq=False)
class Intervals:
    """Bootstrap confidence intervals for the parameters of a fit, as returned by `bootstrap`.

    Attributes:
        couplings: The lower and upper limits of the couplings, of shape `(2, n, n)`.
        fields: The lower and upper limits of the fields, of shape `(2, n)`. For an ordinal fit they
            are the limits of the log-weights of the levels, of shape `(2, n, levels)`.
        level: The confidence level, which is the fraction of the resamples that each interval
            spans.
        n_resamples: The number of resamples that were drawn.
        n_failed: The number of resamples whose fit did not converge or was not finite. Fits that
            are not finite are left out of the intervals, but finite fits that did not converge are
            included.
        coupling_draws: The couplings of each finite refit, stacked on the first axis.
        field_draws: The fields of each finite refit, stacked on the first axis.
        block_length: The number of consecutive rows that were resampled together.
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
    """Compute percentile bootstrap intervals for the couplings and fields of a fit.

    The training rows are resampled with replacement, and each resample is fitted with the method
    and settings of `fit`. These refits run in batches on all cores. Each refit has a pseudocount
    that adds at least one uniformly random row, so that its parameters stay finite if a column
    happens to be constant in the resample. For a kinetic fit, the transitions are resampled.

    The intervals show the sampling error. They do not include the bias of a method or a penalty.

    Args:
        fit: A `Fit` of binary, ordinal or kinetic data.
        data: The rows that were fitted.
        key: The random key for the resampling. By default a fixed key is used.
        n_resamples: The number of resamples, which must be at least 2.
        level: The confidence level, between 0 and 1.
        weights: The weights that were passed to `fit`, if any.
        block_length: The number of consecutive rows that are resampled together. By default it is
            taken from the fit, or else estimated from the autocorrelation of the rows. Pass 1 to
            treat the rows as independent.
        trials: For a kinetic fit, the label of each row's trial. The fit stores its trials, so you
            need this only if the fit was made under `jit`, `vmap` or `grad`, or was saved by an
            earlier release.

    Returns:
        The `Intervals`, which also hold the parameters of every refit.

    Examples:
        >>> data = np.repeat([[1, 1], [0, 0], [1, 0], [0, 1]], [400, 400, 100, 100], axis=0)
        >>> intervals = pf.bootstrap(pf.fit(data, "bethe"), data)
        >>> low, high = intervals.couplings[:, 0, 1]
        >>> print(f"{low:.1f} to {high:.1f}")  # The true coupling is 0.69.
        0.6 to 0.8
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
            f"None of the resamples could be fitted by {method_title(fit.method)}. Fit the data "
            f"again with a larger {option('pseudocount')}."
        )
    draws = [x[finite] for x in draws]
    couplings, fields = (np.quantile(x, [(1 - level) / 2, (1 + level) / 2], axis=0) for x in draws)
    n_failed, length = int(np.sum(~converged)), inputs.memory.block_length
    return Intervals(couplings, fields, level, n_resamples, n_failed, draws[0], draws[1], length)
