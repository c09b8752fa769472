"""The Hopfield network."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Shaped

from .._models.base import AbstractModel, check_model
from .._models.clamp import Clamp, as_clamp
from .._models.ising import Ising
from .._support.arrays import float_dtype, matmul, without_diagonal
from .._support.checks import as_spins
from .chains import AbstractChains, chains_of


def hebb(patterns: ArrayLike) -> Ising:
    """Store `(count, n)` ±1 patterns by Hebb's rule, Wᵢⱼ = Σ ξᵢξⱼ / n (Peterson-Anderson 1.1)."""
    spins = as_spins(patterns, "patterns", float_dtype(patterns))
    if spins.ndim != 2:
        raise ValueError(f"patterns has shape {spins.shape}. Pass one pattern a row.")
    return Ising(without_diagonal(matmul(spins.T, spins)) / spins.shape[1])


def recall(model: AbstractModel, states: ArrayLike) -> Shaped[Array, "*batch n"]:
    """Relax states of shape `(..., n)` at zero temperature, until no unit changes.

    Each spin in turn becomes +1 if its local field is positive, and -1 otherwise (eq. 2.3 of
    Peterson and Anderson); a Potts unit takes its best state. The energy never rises, so this
    ends in a local minimum.
    """
    check_model(model, values=True)
    given, n = model._as_states(states, "states"), len(model.fields)
    if given.shape[-1:] != (n,):
        raise ValueError(f"states has shape {given.shape}. Put the {n} spins on the last axis.")
    return relax(chains_of(model), given.reshape(-1, n).T, as_clamp(None, model)).T.reshape(
        given.shape
    )


@eqx.filter_jit
def relax(chains: AbstractChains, states: Array, clamp: Clamp) -> Array:
    """The local minima below `(n, chains)` states."""
    model, _, biases, valid = chains.held(clamp)
    descend = chains.descent(biases)

    def sweep(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        states = descend(carry[0])
        return states, jnp.any(jnp.abs(states - carry[0]) > 0)

    # Asymmetric couplings could cycle.
    relaxed = jax.lax.while_loop(lambda carry: carry[1], sweep, (states, valid))[0]
    sound = jnp.isfinite(jax.lax.collapse(model._as_columns(states.T), 0, -1)).all(axis=0)
    return jnp.where(valid & sound[None], relaxed, chains.invalid)
