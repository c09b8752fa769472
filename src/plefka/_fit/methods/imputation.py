"""Imputation: sampling each missing value from the model, given the rest of its row.

Replacing a missing value by the mean of its column would transfer its effect to its neighbours, and
bias their couplings however many rows there were. The sampled values are used to predict the
observed values, but are not themselves predicted. Their terms in the gradient would average to
zero, so they would only add noise and pull each round back towards the previous result.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, PRNGKeyArray

from ..._fixed_point.implicit import spoil_unless
from ..._fixed_point.quasi_newton import Minimum
from ..._support.arrays import concrete, inner
from ..._support.noise import draw_seeds
from ..data.conditionals import Conditionals
from ..data.rows import Rows
from .estimate import Estimate

Some = TypeVar("Some", bound=Rows)

_DRAWS = 16  # The draws per row are this times the fraction of its values that are missing.
_FEWEST_CELLS, _MOST_CELLS = 2**14, 2**20  # limits on the size of all copies together
_ONE_CHUNK = 2**17  # Up to this many values, the copies of a chunk form a single chunk.
_FIRST_SWEEPS, _SWEEPS = 5, 2
_MAX_ROUNDS = 200
_REDUCTION = 0.1  # Each round but the last reduces the gradient by this factor.


def copies_for(rows: Rows) -> int:
    """Return how many completed copies keep the noise of imputation below the noise of the data.

    A row that stands for many duplicates needs proportionally more draws.
    """
    if rows.complete or jnp.issubdtype(rows.cells.dtype, jnp.floating):
        return 1  # Traced rows are not merged, and usually have no missing values.
    cells, counts, draws = concrete(rows.cells), concrete(rows.weights), 4.0
    if cells is not None and counts is not None:
        draws = _DRAWS * np.average(counts * np.mean(cells == 0, axis=-1), weights=counts)
    fewest = _FEWEST_CELLS * (4 if counts is None else 1)
    wanted = max(draws, fewest / rows.cells.size)
    most = max(_MOST_CELLS / rows.cells.size, 2)
    # Rounding to a power of two lets similar tables share compiled code.
    return 2 ** round(np.log2(np.clip(wanted, 2, most)))


def repeated(rows: Some, copies: int) -> Some:
    """Return `copies` copies of the rows, with the same total weight."""
    times = (1, copies) if copies * rows.cells[0].size <= _ONE_CHUNK else (copies, 1)
    cells, weights = jnp.tile(rows.cells, (*times, 1)), jnp.tile(rows.weights, times)
    return dataclasses.replace(rows, cells=cells, weights=weights / copies)


def drawn(
    model: Conditionals, rows: Rows, last: Array, key: PRNGKeyArray, sweeps: ArrayLike
) -> Array:
    """Return the rows' values with the missing ones sampled, by Gibbs sweeps from `last`."""

    def sweep(number: Array, cells: Array) -> Array:
        seeds = draw_seeds(jax.random.fold_in(key, number), len(cells))
        return jax.lax.map(lambda chunk: model.sweep(*chunk), (rows.cells, cells, seeds))

    return jax.lax.fori_loop(0, sweeps, sweep, last)


def filled_in(
    rows: Some, couplings: Array, fields: Array, key: PRNGKeyArray, potential: Array | None = None
) -> Some:
    """Return complete rows, with the missing values sampled from this model. Runs eagerly.

    A correct model reproduces the statistics of these completed rows. It need not reproduce the
    statistics of the observed values alone, which depend on which values are missing.
    """
    if rows.complete:
        return rows
    return _filled_in(rows, couplings, fields, potential, key, copies_for(rows))


@eqx.filter_jit
def _filled_in(
    rows: Some, couplings: Array, fields: Array, potential: Any, key: PRNGKeyArray, copies: int
) -> Some:
    model = rows.conditionals(couplings, fields, rows.centres())._replace(potential=potential)
    rows = repeated(rows, copies)
    cells = drawn(model, rows, rows.cells, key, 4 * _FIRST_SWEEPS)
    return dataclasses.replace(rows, cells=cells, complete=True)


def completed(rows: Some, cells: Array) -> Some:
    """Return the rows with missing values taken from `cells`, and zero weight on those values."""
    is_missing = rows.cells == 0
    weights = jnp.where(is_missing, 0, rows.weights[..., None])
    cells = jnp.where(is_missing, cells, rows.cells)
    return dataclasses.replace(rows, cells=cells, weights=weights, complete=True)


def without_derivatives(found: Estimate, rows: Rows, *, ignores_empty_rows: bool) -> Estimate:
    """Make the derivatives of a fit fail if it sampled any missing value.

    They raise an error if the data is concrete, and are NaN otherwise. The sampled values depend on
    the parameters, but are discrete. An implicit derivative would treat them as constants, and
    would be too small by about the fraction of values that are missing.
    """
    cells: Any = rows.cells if (known := concrete(rows.cells)) is None else known
    is_partial, is_empty = (cells == 0).any(axis=-1), (cells == 0).all(axis=-1)
    has_gaps = (is_partial & ~is_empty).any()  # Empty rows may be only padding.
    if not ignores_empty_rows and not concrete(has_gaps):
        has_gaps = has_gaps | jnp.any(is_empty & (rows.weights > 0))
    parameters = found.couplings, found.fields, found.potential
    couplings, fields, potential = _failing_if(has_gaps, parameters)
    return found._replace(couplings=couplings, fields=fields, potential=potential)


@jax.custom_jvp
def _failing_if(has_gaps: Any, parameters: tuple) -> tuple:
    return parameters


@_failing_if.defjvp
def _failing_if_jvp(primals: Any, tangents: Any) -> Any:
    if concrete(has_gaps := primals[0]):
        raise ValueError(
            "This fit samples its missing values at random, so it has no derivative. Use "
            "method='exact' or a closed form, or leave out the rows with missing values."
        )
    return _failing_if(*primals), spoil_unless(jnp.logical_not(has_gaps), tangents[1])


class _Round(NamedTuple):
    found: Minimum
    cells: Array
    move: Array  # the last change in the parameters
    number: Array
    last: Array  # the number of the final round


def in_rounds(
    minimise: Callable[[Rows, Array, Array], Minimum],
    model_at: Callable[[Array], Conditionals],
    rows: Rows,
    start: Array,
    key: PRNGKeyArray,
) -> tuple[Minimum, Array, Bool[Array, ""]]:
    """Alternate between sampling the missing values and fitting, until only noise moves the fit.

    While the fit drifts towards its limit, successive moves point in the same direction. Once it
    has arrived, each move undoes part of the noise of the previous move. After the first such
    reversal, the loop runs half as many rounds again.

    `minimise(rows, start, reduction)` may stop once it has reduced the gradient by that factor. The
    results are the last minimum, the values that it was fitted to, and whether the drift had ended.
    """

    def advance(state: _Round) -> _Round:
        theta, number = state.found.x, state.number
        sweeps = jnp.where(number == 0, _FIRST_SWEEPS, _SWEEPS)
        cells = drawn(model_at(theta), rows, state.cells, jax.random.fold_in(key, number), sweeps)
        reduction = jnp.where(number == state.last, 0, _REDUCTION).astype(theta.dtype)
        found = minimise(completed(rows, cells), theta, reduction)
        move = found.x - theta
        has_turned = (number >= 2) & ~(inner(move, state.move) > 0)
        last = jnp.where(has_turned, jnp.minimum(state.last, number + number // 2 + 1), state.last)
        return _Round(found, cells, move, number + 1, last)

    has_gaps = jnp.any((rows.cells == 0) & (rows.weights[..., None] > 0))
    last, zero = jnp.where(has_gaps, _MAX_ROUNDS, 0).astype(np.int32), jnp.zeros((), start.dtype)
    unknown = Minimum(start, zero, zero, jnp.zeros((), int))
    first = _Round(unknown, rows.cells, jnp.zeros_like(start), 0 * last, last)
    end = jax.lax.while_loop(lambda state: state.number <= state.last, advance, first)
    return end.found, end.cells, end.last < _MAX_ROUNDS
