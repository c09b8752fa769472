"""How far to trust a Potts fit."""

from typing import Any

import numpy as np
from jaxtyping import Array, PRNGKeyArray

from ..._data.table import CategoricalTable, listed
from ..._support.arrays import matmul
from ..._support.trace_cache import cached_jit
from ..result import Fit
from .held_out import MEASURE, cross_validate, split
from .inputs import as_states
from .methods import potts_options
from .states import States


def unseen_pairs(data: States, mask: Any) -> np.ndarray:
    """The pairs of columns within the mask that have two levels which no row has together."""
    return np.argwhere(np.triu(np.asarray(_unseen(data)[0]) & np.asarray(mask)))


@cached_jit
def _unseen(data: States) -> tuple[Array]:
    def gram(chunk: Array, weights: Array) -> Array:
        x = data.indicators(chunk).reshape(data.levels.size, -1)
        return matmul(x * weights[None], x.T)

    together = data.rows.total(gram) > 0
    apart = ~together & together.diagonal()[:, None] & together.diagonal()[None]
    return (apart.reshape(2 * data.levels.shape).any(axis=(1, 3)),)


def held_out_scores(fit: Fit, table: CategoricalTable, key: PRNGKeyArray) -> dict[str, Any]:
    """The score of the same method and settings on rows left out, and of independent columns."""
    inputs, data = as_states(table)
    settings = {"pseudocount": fit.pseudocount, "l2": fit.l2, "mask": fit._mask, "tol": fit._tol}
    options, folds = potts_options(inputs, fit.method, settings), split(data, key)
    plain = options._replace(pseudocount=inputs.scalar(1 / (len(table.states) + 1)), start=None)
    own = cross_validate(fit.method, folds, options)[0]
    baseline = cross_validate("independent", folds, plain)[0]
    return {"measure": MEASURE, "held_out": own, "held_out_independent": baseline}


def potts_warnings(fit: Fit, table: CategoricalTable, scores: dict[str, Any]) -> list[str]:
    """What the data cannot determine, whether the method finished, and what the scores say."""
    warnings, (rows, n) = [], table.states.shape
    if not fit.converged:
        warnings.append(
            f"The fit did not converge (residual {float(fit.residual):.2g}). Add --l2, or use "
            "the method auto."
        )
    named = zip(fit.names, fit.coding, strict=True)
    if constant := [repr(name) for name, labels in named if len(labels) == 1]:
        warnings.append(f"Constant columns say nothing of couplings: {listed(constant)}.")
    if fit.method != "independent" and len(pairs := unseen_pairs(as_states(table)[1], fit._mask)):
        regularised = float(fit.pseudocount) > 0 or float(fit.l2) > 0
        origin = "the regularisation" if regularised else "the method; add --pseudocount or --l2"
        first, second = (fit.names[i] for i in pairs[0])
        warnings.append(
            f"In {len(pairs):,} of {n * (n - 1) // 2:,} pairs, two values are never seen together, "
            f"as in {first!r} and {second!r}. The size of such a coupling comes from {origin}."
        )
    if rows < 10 * (free := sum(len(labels) - 1 for labels in fit.coding)):
        warnings.append(
            f"Too few rows: {rows:,} for {free:,} levels past each column's first, where ten for "
            "each is a low bar. Do not read much into single couplings."
        )
    if (missing := table.n_missing / table.states.size) > 0.03 and fit.method != "independent":
        warnings.append(f"{missing:.0%} of the cells are missing, which biases the couplings.")
    if scores and not np.isfinite(scores["held_out"]):
        warnings.append(
            "No held-out score: without some rows the data is singular, or lacks a level. Add "
            "--pseudocount."
        )
    elif (
        scores
        and fit.method != "independent"
        and scores["held_out"] < scores["held_out_independent"]
    ):
        warnings.append(
            "On held-out rows the model is worse than one with no couplings. Use the method auto."
        )
    return warnings
