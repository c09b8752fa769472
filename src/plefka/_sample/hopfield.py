"""The Hopfield network."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from .._arrays import epsilon, float_dtype, matmul, without_diagonal
from .._checks import as_spins
from .._models.base import AbstractModel, check_model
from .._models.ising import Ising
from .chains import AbstractChains, chains_of


def hebb(patterns: ArrayLike) -> Ising:
    """Store `(count, n)` ±1 patterns by Hebb's rule, Wᵢⱼ = Σ ξᵢξⱼ / n (Peterson-Anderson 1.1)."""
    spins = as_spins(patterns, "patterns", float_dtype(patterns))
    if spins.ndim != 2:
        raise ValueError(f"patterns has shape {spins.shape}. Pass one pattern a row.")
    return Ising(without_diagonal(matmul(spins.T, spins)) / spins.shape[1])


def recall(model: AbstractModel, states: ArrayLike) -> Float[Array, "*batch n"]:
    """Relax ±1 states of shape `(..., n)` at zero temperature, until no spin changes.

    Each spin in turn becomes +1 if its local field is positive, and -1 otherwise (eq. 2.3 of
    Peterson and Anderson). The energy never rises, so this ends in a local minimum.
    """
    check_model(model, values=True)
    spins = as_spins(states, "states", model.fields.dtype)
    if spins.shape[-1:] != model.fields.shape:
        raise ValueError(
            f"states has shape {spins.shape}. Put the {model.fields.size} spins on the last axis."
        )
    return _recall(chains_of(model), spins.reshape(-1, spins.shape[-1]).T).T.reshape(spins.shape)


@eqx.filter_jit
def _recall(chains: AbstractChains, states: Array) -> Array:
    # A field that is zero but for rounding counts as zero, or ties could flip for ever.
    model = chains.model
    noise = 2 * epsilon(states.dtype) * model._into_targets(jnp.abs(model._arcs()))

    def step(local: Array, _: Array) -> Array:
        return jnp.where(local == 0, -1, jnp.sign(local))

    def sweep(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        states = chains.sweep((model.fields - noise)[:, None], carry[0], step)
        return states, jnp.any(states * carry[0] < 0)

    valid = model._is_valid()  # asymmetric couplings could cycle
    relaxed = jax.lax.while_loop(lambda carry: carry[1], sweep, (states, valid))[0]
    return jnp.where(valid, relaxed, jnp.nan)
