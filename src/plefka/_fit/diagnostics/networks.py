"""Questions about a fitted network: how central its nodes are, and whether two groups differ."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from jaxtyping import ArrayLike, PRNGKeyArray

from ..._data.table import CategoricalTable, Table
from ..._support.checks import check_count
from ..._support.sharding import on_automatic_axes
from ..data.inputs import as_inputs, pooled
from ..methods.table import check_method, kind_of, make_options
from ..result import REFITTED, SELECTION_FIXED, Fit
from ..selection.held_out import host_generator
from .refit import inputs_and_options, refits, with_one_imaginary_row

_DROPPED = np.linspace(0.05, 0.75, 8)
_OPTIONS = ("pseudocount", "l2", "l1", "mask", "tol", "gamma", "rule")
_CORRELATION, _CERTAINTY = 0.7, 0.95


@dataclass(frozen=True, eq=False)
class Strength:
    """The result of `node_strength`.

    Attributes:
        strengths: For each node, the sum of the sizes of its couplings.
        dropped: The shares of the rows that were left out.
        correlations: Of shape `(dropped, subsets)`: of each subset's strengths with `strengths`.
            It is zero where either has no spread.
        stability: The most that can be dropped while 95% of those stay above 0.7 (Epskamp, Borsboom
            and Fried 2018). Under 0.25, do not rank the nodes.
    """

    strengths: np.ndarray = field(repr=False)
    dropped: np.ndarray = field(repr=False)
    correlations: np.ndarray = field(repr=False)
    stability: float


@on_automatic_axes
def node_strength(
    fit: Fit,
    data: Any,
    *,
    key: PRNGKeyArray | None = None,
    n_subsets: int = 100,
    weights: ArrayLike | None = None,
) -> Strength:
    """Each node's strength, and how well their order stands when rows are dropped.

    For each of eight shares up to 75%, it refits `n_subsets` random subsets of the fit's own rows,
    with its method and settings, in batches on every core.
    """
    _, rows, options = inputs_and_options(fit, data, weights, key)
    if fit.reason.startswith(REFITTED):
        raise ValueError(SELECTION_FIXED)
    count, generator = check_count(n_subsets, "n_subsets", 2), host_generator(options.key)
    counts = _whole(rows.counts)
    sizes = np.maximum(np.rint((1 - _DROPPED) * counts.sum()).astype(int), 1).repeat(count)

    def subset(k: int) -> np.ndarray:
        return generator.multivariate_hypergeometric(counts, sizes[k])

    options = with_one_imaginary_row(options, counts.sum())
    found = np.abs(refits(fit.method, rows, options, subset, len(sizes))[0]).sum(axis=2)
    strengths = np.abs(np.asarray(kind_of(rows).parts(fit.model)[0])).sum(axis=1)
    a, b = found - found.mean(axis=1, keepdims=True), strengths - strengths.mean()
    with np.errstate(invalid="ignore"):
        correlations = np.nan_to_num(a @ b / np.sqrt(np.sum(a**2, axis=1) * (b @ b)))
    correlations = correlations.reshape(len(_DROPPED), count)
    holds = np.cumprod(np.mean(correlations > _CORRELATION, axis=1) >= _CERTAINTY)
    return Strength(strengths, _DROPPED.copy(), correlations, float(np.max(_DROPPED * holds)))


@dataclass(frozen=True, eq=False)
class Comparison:
    """The result of `compare`. Each p-value is the share of permutations that differ as much.

    Attributes:
        couplings: Each group's, of shape `(2, n, n)`.
        strengths: Each group's sum of the sizes of its couplings, over pairs.
        p_structure: For the largest difference of any coupling.
        p_strength: For the difference of the two `strengths`.
        p_edges: For each coupling, against the permutations' largest difference. So they are
            corrected for there being many.
        names: The name of each column.
    """

    couplings: np.ndarray = field(repr=False)
    strengths: tuple[float, float]
    p_structure: float
    p_strength: float
    p_edges: np.ndarray = field(repr=False)
    names: tuple[str, ...] = field(repr=False)


def compare(
    rows_a: Any,
    rows_b: Any,
    method: str | None = None,
    *,
    ordinal: bool = False,
    key: PRNGKeyArray | None = None,
    n_permutations: int = 1000,
    **options: Any,
) -> Comparison:
    """Permutation tests of whether two groups of independent rows have the same network.

    The rows are dealt anew into groups of the same sizes, and refitted in batches on every core.
    Groups that differ only in their columns' frequencies can be told apart too.

    Args:
        rows_a: A table, as `fit` takes it.
        rows_b: Another, with the same columns.
        method: A named one. By default "elasso", or for ordinal data "pseudolikelihood".
        ordinal: As in `fit`.
        key: For the permutations; fixed by default.
        n_permutations: How many; no p-value is below one over one more than that.
        **options: `pseudocount`, `l2`, `l1`, `mask`, `tol`, `gamma` or `rule`, as in `fit`.
    """
    count = check_count(n_permutations, "n_permutations")
    if unknown := options.keys() - set(_OPTIONS):
        raise ValueError(f"compare takes no {min(unknown)}. Choose from {', '.join(_OPTIONS)}.")
    table: Table | CategoricalTable
    table, size = pooled(rows_a, rows_b, ordinal)
    inputs = as_inputs(table, ordinal=ordinal)
    method = method or ("pseudolikelihood" if ordinal else "elasso")
    if method == "auto" or isinstance(options.get("l1"), str):
        raise ValueError("compare needs a named method, and a number for l1. Take them from a fit.")
    rows: Any = inputs.data
    check_method(kind_of(rows), method, options)
    settings = make_options(inputs, method, key=key, **options)
    counts, generator = _whole(rows.counts), host_generator(settings.key)
    # Weights of 2 and 1 keep the rows and their order, and tell the first group's copies.
    marked = np.where(np.arange(len(inputs.weights)) < size, 2.0, 1.0)
    marks: Any = as_inputs(table, marked, inputs.dtype, ordinal=ordinal).data
    deals = [np.rint(marks.counts).astype(int) - counts]

    def group(k: int) -> np.ndarray:
        if k % 2:
            return counts - deals.pop()
        deals.extend([generator.multivariate_hypergeometric(counts, size)] if k else [])
        return deals[-1]

    settings = with_one_imaginary_row(settings, counts.sum())
    found = refits(method, rows, settings, group, 2 * count + 2)[0]
    if not np.isfinite(found[:2]).all():
        raise ValueError(f"A group is singular for method {method!r}. Add a pseudocount or l2.")
    strengths = np.abs(found).sum(axis=(1, 2)).reshape(-1, 2) / 2
    gaps = np.abs(found[::2] - found[1::2])
    largest = gaps.max(axis=(1, 2))

    def p_value(all_found: np.ndarray, observed: Any) -> Any:
        """A permutation that could not be fitted counts against a difference."""
        below = np.searchsorted(np.sort(all_found), observed * (1 - 1e-6))
        return 1 - below / len(all_found)

    spread = np.abs(np.diff(strengths)[:, 0])
    figures = float(p_value(largest, largest[0])), float(p_value(spread, spread[0]))
    totals = (float(strengths[0, 0]), float(strengths[0, 1]))
    return Comparison(found[:2], totals, *figures, p_value(largest, gaps[0]), inputs.names)


def _whole(counts: np.ndarray) -> np.ndarray:
    if np.abs(counts - np.rint(counts)).max() > 1e-3:
        raise ValueError(
            "Rows can be dropped only if their weights are counts. Pass whole numbers."
        )
    return np.rint(counts).astype(np.int64)
