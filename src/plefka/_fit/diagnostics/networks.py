"""Questions about a fitted network: how central its nodes are, and whether two groups differ."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import ArrayLike, PRNGKeyArray

from ..._data.table import CategoricalTable, Table
from ..._support.checks import check_count, warn
from ..._support.device import on_automatic_axes
from ..._support.summary import indented, span
from ..data.inputs import Inputs, as_inputs, pooled
from ..data.memory import Memory
from ..data.resampling import block_numbers, merged, subset
from ..methods.table import check_method, kind_of, make_options
from ..result import Fit
from ..selection.held_out import host_generator
from .refit import inputs_and_options, refits, with_one_imaginary_row
from .warnings import complete_rows_only

_DROPPED = np.linspace(0.05, 0.75, 8)
_OPTIONS = ("pseudocount", "l2", "l1", "mask", "tol", "gamma", "rule")
CORRELATION, _CERTAINTY, _LEAST_STABILITY = 0.7, 0.95, 0.25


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
        block_length: How many consecutive rows were dropped together.
        influences: For each node, its expected influence: the signed sum of its couplings.
        influence_correlations: As `correlations`, for the expected influences.
        influence_stability: As `stability`, for the expected influences.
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
    """Each node's strength and expected influence, and how well they stand when rows are dropped.

    For each of eight shares up to 75%, it refits `n_subsets` random subsets of the fit's own rows,
    with its method and settings, in batches on every core. Weights that are whole numbers count as
    copies of a row; otherwise a row is dropped with its weight. Rows with memory are dropped in
    blocks, as in `bootstrap`. A kinetic fit takes `trials` as in `bootstrap`, and a node's strength
    sums the couplings that act on it.
    """
    inputs, rows, options = inputs_and_options(fit, data, weights, key, block_length, trials)
    count, generator = check_count(n_subsets, "n_subsets", 2), host_generator(options.key)
    shares = (1 - _DROPPED).repeat(count)

    def kept(k: int) -> np.ndarray:
        return subset(inputs, shares[k], generator)

    options = with_one_imaginary_row(options, rows.counts.sum())
    found = centralities(refits(fit.method, rows, options, kept, len(shares))[0])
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
    """Say which centralities are too unstable to rank the nodes by."""
    measures = {"strength": found.stability, "expected influence": found.influence_stability}
    if not (weak := [name for name, value in measures.items() if value < _LEAST_STABILITY]):
        return []
    return [
        f"The stability of {' and of '.join(weak)} is below {_LEAST_STABILITY}, so do not rank the "
        "nodes by it."
    ]


def centralities(couplings: np.ndarray) -> np.ndarray:
    """Return the nodes' strengths and expected influences, stacked on a new first axis."""
    return np.stack([np.abs(couplings).sum(axis=-1), couplings.sum(axis=-1)])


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
        block_length: How many consecutive rows were dealt together.
        warnings: Reasons to doubt the tests, each with a remedy.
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
            f"p {self.p_structure:.3g} for structure, p {self.p_strength:.3g} for strength "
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
    """Permutation tests of whether two groups of rows have the same network.

    The rows are dealt anew into groups of the same sizes, and refitted in batches on every core.
    Groups that differ only in their columns' frequencies can be told apart too.

    Args:
        rows_a: A table, as `fit` takes it.
        rows_b: Another, with the same columns.
        method: A named one. By default "elasso", or for ordinal data "pseudolikelihood".
        ordinal: As in `fit`.
        key: For the permutations; fixed by default.
        n_permutations: How many; no p-value is below one over one more than that.
        block_length: How many consecutive rows are dealt together. By default it follows the
            autocorrelation within the groups; 1 takes the rows to be independent.
        **options: `pseudocount`, `l2`, `l1`, `mask`, `tol`, `gamma` or `rule`, as in `fit`.
    """
    count = check_count(n_permutations, "n_permutations")
    if unknown := options.keys() - set(_OPTIONS):
        raise ValueError(f"compare takes no {min(unknown)}. Choose from {', '.join(_OPTIONS)}.")
    table: Table | CategoricalTable
    table, size = pooled(rows_a, rows_b, ordinal)
    inputs = _with_memory_within(as_inputs(table, ordinal=ordinal), size, block_length)
    method = method or ("pseudolikelihood" if ordinal else "elasso")
    if method == "auto" or isinstance(options.get("l1"), str):
        raise ValueError("compare needs a named method, and a number for l1. Take them from a fit.")
    rows: Any = inputs.data
    check_method(kind_of(rows), method, options)
    warnings: tuple[str, ...] = ()
    if method == "elasso" and isinstance(table, Table) and table.n_missing:
        warnings = (f"{complete_rows_only(table)} The method pseudolikelihood uses every cell.",)
    settings = make_options(inputs, method, key=key, **options)
    groups = _groups(inputs, size, host_generator(settings.key))
    settings = with_one_imaginary_row(settings, rows.counts.sum())
    found = refits(method, rows, settings, lambda _: next(groups), 2 * count + 2)[0]
    if not np.isfinite(found[:2]).all():
        raise ValueError(f"A group is singular for method {method!r}. Add a pseudocount or l2.")
    strengths = np.abs(found).sum(axis=(1, 2)).reshape(-1, 2) / 2
    gaps = np.abs(found[::2] - found[1::2])
    largest = gaps.max(axis=(1, 2))

    def p_value(all_found: np.ndarray, observed: Any) -> Any:
        """A permutation that could not be fitted counts against a difference."""
        # Dealing blocks loses the variance that crosses their ends, which the real groups have.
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
    """Measure each group's memory apart, since a difference between the groups is no memory."""
    in_first = np.arange(len(inputs.weights)) < size
    a, b = (
        inputs._replace(weights=inputs.weights * own).with_memory(block_length).memory
        for own in (in_first, ~in_first)
    )
    longer = Memory(*map(max, a, b))  # type: ignore[arg-type]
    return inputs._replace(measured=longer._replace(captured=min(a.captured, b.captured)))


def _groups(inputs: Inputs, size: int, generator: np.random.Generator) -> Iterator[np.ndarray]:
    """Yield the weights of the first group and of the second: as given, and then dealt anew."""
    total, length = len(inputs.weights), inputs.memory.block_length
    counts, first = merged(inputs, 1), merged(inputs, np.arange(total) < size)
    own = block_numbers(size, length)
    blocks = np.r_[own, own[-1] + 1 + block_numbers(total - size, length)]
    while True:
        yield from (first, counts - first)
        if length == 1:
            first = generator.multivariate_hypergeometric(counts.astype(np.int64), size)
        else:
            first = merged(inputs, generator.permutation(blocks[-1] + 1)[blocks] <= own[-1])


def _empty_networks(strengths: tuple[float, float], method: str) -> tuple[str, ...]:
    if all(strengths) or method == "independent":
        return ()
    which = "first" if strengths[1] else "second"
    subject = f"The {which} group's network is" if any(strengths) else "Both networks are"
    return (
        f"{subject} empty, which may only mean that there are too few rows to select an edge. "
        "Compare the groups by a method that selects none, such as 'pseudolikelihood' with l2.",
    )
