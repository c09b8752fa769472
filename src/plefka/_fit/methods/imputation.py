"""Missing cells drawn from the model, so that a regression sees whole rows.

A cell that stood at its column's mean would pass its effect on to its neighbours, and overstate
their couplings however many rows there were.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from ..._sample.sweeps import anneal
from ..._support.noise import Seed, draw_seeds
from ..data.rows import Spins

ROUNDS = 10  # of drawing and fitting; each leaves about the missing share of the error before it
_SWEEPS, _ROWS = 3, 2**13


def repeated(rows: Spins) -> Spins:
    """Rows that were merged need several draws each. Traced ones have not been."""
    is_merged = not jnp.issubdtype(rows.cells.dtype, jnp.floating)
    copies = max(2, _ROWS // rows.weights.size) if is_merged else 1
    cells, weights = jnp.tile(rows.cells, (1, copies, 1)), jnp.tile(rows.weights, (1, copies))
    return Spins(cells, weights / copies, complete=False)


def drawn(rows: Spins, last: Array, couplings: Array, fields: Array, key: PRNGKeyArray) -> Array:
    """Cells with the gaps filled, by a few sweeps from the `last` ones."""

    def chunk(parts: tuple[Array, Array, Seed]) -> Array:  # whose rows may be on several devices
        known, states = (x.T.astype(fields.dtype) for x in parts[:2])
        biases = jnp.where(known == 0, fields[:, None], jnp.copysign(jnp.inf, known))
        states = anneal(couplings, biases, states, jnp.ones(_SWEEPS), parts[2])[0]
        return states.T.astype(last.dtype)

    return jax.lax.map(chunk, (rows.cells, last, draw_seeds(key, len(last), _SWEEPS)))


def completed(rows: Spins, cells: Array) -> Spins:
    """The rows with these cells in their gaps."""
    return Spins(jnp.where(rows.cells == 0, cells, rows.cells), rows.weights, complete=True)
