"""Network analysis of a fit: the centrality of its nodes, and differences between two groups."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import ArrayLike, PRNGKeyArray

from ..._data.table import CategoricalTable, Table
from ..._support.checks import check_count, warn
from ..._support.device import on_automatic_axes
from ..._support.options import option
from ..._support.summary import indented, span
from ..data.inputs import Inputs, as_inputs, pooled
from ..data.memory import Memory
from ..data.resampling import block_numbers, merged, subset
from ..methods.table import check_method, kind_of, make_options
from ..methods.titles import method_title
from ..result import Fit
from ..selection.held_out import host_generator
from .refit import inputs_and_options, refits, with_one_imaginary_row
from .warnings import complete_rows_only, regularising_flags

_DROPPED = np.linspace(0.05, 0.75, 8)
_OPTIONS = ("pseudocount", "l2", "l1", "mask", "tol", "gamma", "rule")
CORRELATION, _CERTAINTY, _LEAST_STABILITY = 0.7, 0.95, 0.25


@dataclass(frozen=True, eq=False)
class Strength:
    """The centrality of each node and its stability, as returned by `node_strength`.

    Attributes:
        strengths: The strength of each node, which is the sum of the absolute values of its
            couplings.
        dropped: The eight fractions of the rows that were dropped to test the stability.
        correlations: The correlation between `strengths` and the strengths from a refit of each
            random subset of the rows, of shape `(len(dropped), n_subsets)`. It is zero if either
            set of strengths is constant.
        stability: The correlation stability (CS) coefficient of Epskamp, Borsboom and Fried (2018).
            It is the largest fraction of the rows that can be dropped while 95% of the correlations
            stay above 0.7. If it is below 0.25, do not rank the nodes by strength.
        block_length: The number of consecutive rows that were dropped together.
        influences: The expected influence of each node, which is the signed sum of its couplings.
        influence_correlations: The equivalent of `correlations` for the expected influences.
        influence_stability: The equivalent of `stability` for the expected influences.
    """

    strengths: np.ndarray
    dropped: np.ndarray
    correlations: np.ndarray
    stability: float
    block_length: int
    influences: np.ndarray
    influence_correlations: np.ndarray
    influence_stability: float

    def __repr__(self) -> str:
        return (
            f"<Strength: {len(self.strengths):,} nodes, block length {self.block_length:,}; "
            f"strengths {span(self.strengths)}, stability {self.stability:.3g}>"
        )


@on_automatic_axes
def node_strength(
    fit: Fit,
    data: Any,
    *,
    key: PRNGKeyArray | None = None,
    n_subsets: int = 100,
    weights: ArrayLike | None = None,
    block_length: int | None = None,
    trials: ArrayLike | None = None,
) -> Strength:
    """Compute the strength and expected influence of each node, and test how stable they are.

    The test drops eight different fractions of the training rows, from 5% to 75%. For each fraction
    it fits `n_subsets` random subsets with the method and settings of `fit`, in batches on all
    cores. For a kinetic fit, the strength of a node sums the couplings that act on that node.

    Args:
        fit: A `Fit` of binary, ordinal or kinetic data.
        data: The rows that were fitted.
        key: The random key for choosing the subsets. By default a fixed key is used.
        n_subsets: The number of subsets for each fraction, which must be at least 2.
        weights: The weights that were passed to `fit`, if any. If all weights are whole numbers and
            the block length is 1, they count copies of the rows, and each copy is kept or dropped
            separately. Otherwise a row is kept or dropped with all its weight.
        block_length: The number of consecutive rows that are dropped together. The default is the
            same as in `bootstrap`.
        trials: For a kinetic fit, the label of each row's trial, as in `bootstrap`.

    Returns:
        A `Strength`, which holds both centralities and their stability coefficients.
    """
    inputs, rows, options = inputs_and_options(fit, data, weights, key, block_length, trials)
    count, generator = check_count(n_subsets, "n_subsets", 2), host_generator(options.key)
    fractions = (1 - _DROPPED).repeat(count)

    def kept(k: int) -> np.ndarray:
        return subset(inputs, fractions[k], generator)

    options = with_one_imaginary_row(options, rows.counts.sum())
    found = centralities(refits(fit.method, rows, options, kept, len(fractions))[0])
    whole = centralities(np.asarray(kind_of(rows).parts(fit.model)[0]))
    a, b = (x - x.mean(axis=2, keepdims=True) for x in (found, whole[:, None]))
    with np.errstate(invalid="ignore"):
        correlations = np.sum(a * b, axis=2) / np.sqrt(np.sum(a**2, axis=2) * np.sum(b**2, axis=2))
    correlations = np.nan_to_num(correlations).reshape(2, len(_DROPPED), count)
    holds = np.cumprod(np.mean(correlations > CORRELATION, axis=2) >= _CERTAINTY, axis=1)
    stabilities = np.max(_DROPPED * holds, axis=1).tolist()
    return Strength(
        strengths=whole[0],
        dropped=_DROPPED.copy(),
        correlations=correlations[0],
        stability=stabilities[0],
        block_length=inputs.memory.block_length,
        influences=whole[1],
        influence_correlations=correlations[1],
        influence_stability=stabilities[1],
    )


def stability_warnings(found: Strength) -> list[str]:
    """Return a warning if a centrality is too unstable to rank the nodes by."""
    measures = {"strength": found.stability, "expected influence": found.influence_stability}
    if not (weak := [name for name, value in measures.items() if value < _LEAST_STABILITY]):
        return []
    return [
        f"The stability (CS coefficient) of {' and of '.join(weak)} is below {_LEAST_STABILITY}. "
        "The values change too much when rows are dropped, so do not rank the nodes by "
        f"{' or '.join(weak)}."
    ]


def centralities(couplings: np.ndarray) -> np.ndarray:
    """Return the nodes' strengths and expected influences, stacked on a new first axis."""
    return np.stack([np.abs(couplings).sum(axis=-1), couplings.sum(axis=-1)])


@dataclass(frozen=True, eq=False)
class Comparison:
    """Permutation tests of the difference between two networks, as returned by `compare`.

    Each permutation reassigns the rows to the two groups at random. A p-value is the fraction of
    the permutations in which the groups differ at least as much as the real groups do, where the
    real assignment counts as one permutation. If correlated rows are permuted in blocks, the real
    difference is first scaled down, to allow for the correlations that the blocks cut.

    Attributes:
        couplings: The couplings of the two groups, of shape `(2, n, n)`.
        strengths: The total strength of each group, which is the sum of the absolute couplings over
            all pairs.
        p_structure: The p-value for the largest difference in any coupling.
        p_strength: The p-value for the difference between the two `strengths`.
        p_edges: The p-value for the difference in each coupling, of shape `(n, n)`. Each difference
            is compared with the largest difference in each permutation, which corrects for multiple
            comparisons.
        names: The name of each column.
        block_length: The number of consecutive rows that were permuted together.
        warnings: The problems that were found with the tests, and what to do about them.
    """

    couplings: np.ndarray
    strengths: tuple[float, float]
    p_structure: float
    p_strength: float
    p_edges: np.ndarray
    names: tuple[str, ...]
    block_length: int
    warnings: tuple[str, ...]

    def __repr__(self) -> str:
        first, second = self.strengths
        return (
            f"<Comparison: {len(self.names):,} nodes, block length {self.block_length:,}; "
            f"p = {self.p_structure:.3g} for structure, p = {self.p_strength:.3g} for strength "
            f"({first:.3g} against {second:.3g}){indented(self.warnings)}>"
        )


def compare(
    rows_a: Any,
    rows_b: Any,
    method: str | None = None,
    *,
    ordinal: bool = False,
    key: PRNGKeyArray | None = None,
    n_permutations: int = 1000,
    block_length: int | None = None,
    **options: Any,
) -> Comparison:
    """Test by permutation whether two groups of rows have the same network.

    The rows are repeatedly shuffled into two groups of the original sizes, and these are refitted
    in batches on all cores. A small p-value does not prove that the couplings differ: it can also
    occur if the groups differ only in how often each value appears in a column.

    Args:
        rows_a: The data of the first group, in any form of rows that `fit` accepts.
        rows_b: The data of the second group, with the same columns.
        method: The name of the fitting method, which cannot be "auto". The default is "elasso", or
            "pseudolikelihood" for ordinal data.
        ordinal: Whether the values are ratings, as in `fit`.
        key: The random key for the permutations. By default a fixed key is used.
        n_permutations: The number of permutations. The smallest possible p-value is 1 /
            (`n_permutations` + 1).
        block_length: The number of consecutive rows that are permuted together. By default it is
            estimated from the autocorrelation within the groups. Pass 1 to treat the rows as
            independent.
        **options: Any of `pseudocount`, `l2`, `l1`, `mask`, `tol`, `gamma` and `rule`, as in `fit`.
            `l1` must be a number.

    Returns:
        A `Comparison`, which holds both networks and the p-values.
    """
    count = check_count(n_permutations, "n_permutations")
    if unknown := options.keys() - set(_OPTIONS):
        raise ValueError(
            f"compare has no option {min(unknown)!r}. Choose from {', '.join(_OPTIONS)}."
        )
    table: Table | CategoricalTable
    table, size = pooled(rows_a, rows_b, ordinal)
    inputs = _with_memory_within(as_inputs(table, ordinal=ordinal), size, block_length)
    method = method or ("pseudolikelihood" if ordinal else "elasso")
    if method == "auto" or isinstance(options.get("l1"), str):
        raise ValueError(
            "compare needs a named method and a numeric l1, so it does not accept 'auto' or "
            "'ebic'. Run plefka.fit first, and pass the method and l1 that it chose."
        )
    rows: Any = inputs.data
    check_method(kind_of(rows), method, options)
    warnings: tuple[str, ...] = ()
    if method == "elasso" and isinstance(table, Table) and table.n_missing:
        remedy = f"To use all the rows, pass {option('method', 'pseudolikelihood')}."
        warnings = (f"{complete_rows_only(table)} {remedy}",)
    settings = make_options(inputs, method, key=key, **options)
    groups = _groups(inputs, size, host_generator(settings.key))
    settings = with_one_imaginary_row(settings, rows.counts.sum())
    found = refits(method, rows, settings, lambda _: next(groups), 2 * count + 2)[0]
    if not np.isfinite(found[:2]).all():
        raise ValueError(
            f"The fit by {method_title(method)} failed because the data of one group is singular. "
            f"Regularise it with {regularising_flags(kind_of(rows), method)}."
        )
    strengths = np.abs(found).sum(axis=(1, 2)).reshape(-1, 2) / 2
    gaps = np.abs(found[::2] - found[1::2])
    largest = gaps.max(axis=(1, 2))

    def p_value(all_found: np.ndarray, observed: Any) -> Any:
        """Return the p-value. A permutation that could not be fitted counts as more extreme."""
        # Permuting blocks loses the variance due to correlations across their boundaries. The real
        # groups have that variance, so their difference is scaled down to match.
        threshold = observed * inputs.memory.captured**0.5 * (1 - 1e-6)
        return (len(all_found) - np.searchsorted(np.sort(all_found), threshold)) / len(all_found)

    spread = np.abs(np.diff(strengths)[:, 0])
    totals = (float(strengths[0, 0]), float(strengths[0, 1]))
    warnings += _empty_networks(totals, method)
    for warning in warnings:
        warn(warning)
    return Comparison(
        couplings=found[:2],
        strengths=totals,
        p_structure=float(p_value(largest, largest[0])),
        p_strength=float(p_value(spread, spread[0])),
        p_edges=p_value(largest, gaps[0]),
        names=inputs.names,
        block_length=inputs.memory.block_length,
        warnings=warnings,
    )


def _with_memory_within(inputs: Inputs, size: int, block_length: int | None) -> Inputs:
    """Measure the autocorrelation within each group, so that a group difference does not count."""
    in_first = np.arange(len(inputs.weights)) < size
    a, b = (
        inputs._replace(weights=inputs.weights * members).with_memory(block_length).memory
        for members in (in_first, ~in_first)
    )
    longer = Memory(*map(max, a, b))  # type: ignore[arg-type]
    return inputs._replace(measured=longer._replace(captured=min(a.captured, b.captured)))


def _groups(inputs: Inputs, size: int, generator: np.random.Generator) -> Iterator[np.ndarray]:
    """Yield the row weights of the two groups: first the real groups, then each permutation."""
    total, length = len(inputs.weights), inputs.memory.block_length
    counts, first = merged(inputs, 1), merged(inputs, np.arange(total) < size)
    first_blocks = block_numbers(size, length)
    blocks = np.r_[first_blocks, first_blocks[-1] + 1 + block_numbers(total - size, length)]
    while True:
        yield from (first, counts - first)
        if length == 1:
            first = generator.multivariate_hypergeometric(counts.astype(np.int64), size)
        else:
            first = merged(
                inputs, generator.permutation(blocks[-1] + 1)[blocks] <= first_blocks[-1]
            )


def _empty_networks(strengths: tuple[float, float], method: str) -> tuple[str, ...]:
    if all(strengths) or method == "independent":
        return ()
    which = "first" if strengths[1] else "second"
    subject = f"The {which} group's network is" if any(strengths) else "Both networks are"
    return (
        f"{subject} empty, which may only mean that there are too few rows to select an edge. "
        "Compare the groups by a method that keeps all edges, such as "
        f"{option('method', 'pseudolikelihood')} with {option('l2')}.",
    )
