"""The Hopfield network: storing patterns by Hebb's rule, and recalling them."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Shaped

from .._models.clamp import as_clamp
from .._models.ising import Ising
from .._models.model import AbstractModel, check_model
from .._support.arrays import aligned, by_unit, float_dtype, matmul, without_diagonal
from .._support.checks import as_spins
from .._support.memory import check_device_memory
from ..units._clamp import Clamp
from .chains import Chains, clamped_chains, for_chains


def hebb(patterns: ArrayLike) -> Ising:
    """Build a Hopfield network that stores the given patterns by Hebb's rule.

    The couplings are Wᵢⱼ = Σ ξᵢξⱼ / n, summed over the patterns ξ, with a zero diagonal (Peterson
    and Anderson 1987, eq. 1.1).

    Args:
        patterns: An array of ±1 values, of shape `(count, n)`, with one pattern per row.

    Returns:
        An `Ising` model with these couplings and no fields.
    """
    spins = as_spins(patterns, "patterns", float_dtype(patterns))
    if spins.ndim != 2:
        raise ValueError(
            f"patterns has shape {spins.shape}. Pass a matrix with one pattern per row."
        )
    n, remedy = spins.shape[1], "Build a Model with operators.LowRank, which stores no matrix."
    job = f"Storing the couplings of {n:,} spins"
    check_device_memory(3.0 * spins.dtype.itemsize * n**2, job, remedy)
    return Ising(without_diagonal(matmul(spins.T, spins)) / spins.shape[1])


def recall(model: AbstractModel, states: ArrayLike) -> Shaped[Array, "*batch n"]:
    """Recall stored patterns, by relaxing states at zero temperature until no unit changes.

    Each spin in turn becomes +1 if its local field is positive, and -1 otherwise (Peterson and
    Anderson 1987, eq. 2.3). A unit that is not a spin takes its most probable state given the
    others. The energy never rises, so each state ends in a local minimum.

    Args:
        model: The model, such as the result of `hebb`.
        states: The starting states, of shape `(..., n)`.

    Returns:
        The relaxed states, in the same shape as `states`.
    """
    check_model(model, values=True)
    model, given = for_chains(model), np.shape(states)
    shape = model.state_shape
    if given[len(given) - len(shape) :] != shape:
        raise ValueError(f"states has shape {given}. Put the {shape[0]} units on the last axis.")
    columns = model.units.as_columns(states, model.fields, "states")
    return _recall(model, columns, as_clamp(None, model)).reshape(given)


@eqx.filter_jit
def _recall(model: AbstractModel, columns: Array, clamp: Clamp) -> Array:
    chains, valid = clamped_chains(model, clamp)
    rows = model.units.as_states(relaxed(chains, columns, valid))
    is_state = by_unit(jnp.moveaxis(jnp.isfinite(columns), -1, 0))
    return jnp.where(aligned(valid & is_state, rows), rows, model.units.failed_state)


def relaxed(chains: Chains, columns: Array, valid: Array) -> Array:
    """Lower the energy of each state (a column of `columns`) until it is a local minimum.

    The states are left unchanged if `valid` is false, because an invalid model may have asymmetric
    couplings, with which the updates could cycle forever.
    """
    margin, model = chains.rounding(), chains.model

    def sweep(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        states = chains.sweep(
            carry[0], model.units.greedy_update(model.fields, model.beta, carry[0], margin)
        )
        return states, jnp.any(jnp.abs(states - carry[0]) > 0)

    return jax.lax.while_loop(lambda carry: carry[1], sweep, (columns, valid))[0]
