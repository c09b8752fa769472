"""log Z and the means of any binary family, with its first units held at each of many patterns."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .._free_energy.base import AbstractFreeEnergy
from .._models.binary import AbstractBinaryModel, log_2cosh, tanh
from .._models.ising import Ising
from .._models.rbm import RBM
from .._solve.solve import solve
from .._support.arrays import matmul
from .._support.device import sized
from .phase import clamped


class Held(NamedTuple):
    """For each pattern, a potential such as log Z, whose gradient is the statistics."""

    potential: Float[Array, " patterns"]
    means: Float[Array, "patterns n"]
    solved: Bool[Array, " patterns"]


def batch_size() -> int:
    """The most patterns to solve at once."""
    return sized(256, 4096)


def solve_held(
    model: AbstractBinaryModel, patterns: Array, free_energy: AbstractFreeEnergy, temperature: Array
) -> Held:
    """The potential is log Z. `patterns` has a row for each."""
    model, n = model._constrained(), model.fields.size
    (count, width), beta = patterns.shape, 1 / temperature
    padded, everything = jnp.pad(patterns, [(0, 0), (0, n - width)]), jnp.ones(count, bool)
    if width == n:
        return Held(beta * model._mean_weight(patterns.T), patterns, everything)
    if isinstance(model, RBM) and width == len(model.weights):
        local = beta * (matmul(patterns, model.weights) + model.hidden_fields[None])
        own = beta * (matmul(patterns, model.visible_fields) + model.offset)
        return Held(own + log_2cosh(local).sum(1), jnp.hstack([patterns, tanh(local)]), everything)

    def solved(model: AbstractBinaryModel, clamp: tuple | None) -> Held:
        solution = solve(model, free_energy, temperature=temperature, clamp=clamp)
        return Held(solution.log_z, solution.means, solution.converged)

    if not isinstance(model, Ising):
        return jax.lax.map(
            lambda x: solved(model, (np.arange(n) < width, x)), padded, batch_size=batch_size()
        )
    # Without the held units, an exact sum is limited only by the number of free ones.
    phase = clamped(model, patterns.T, width, None)
    rest = jax.lax.map(
        lambda biases: solved(Ising(phase.couplings, biases), None),
        phase.biases.T,
        batch_size=batch_size(),
    )
    log_z = beta * model._mean_weight(padded.T) + rest.potential
    return Held(log_z, jnp.hstack([patterns, rest.means]), rest.solved)
