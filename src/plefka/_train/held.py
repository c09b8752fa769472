"""log Z and the means of a model, with its first units held at each of many patterns."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .._free_energy.base import AbstractFreeEnergy
from .._models.base import AbstractModel, constrained, system_of
from .._models.ising import Ising
from .._models.system import System
from .._solve.response import covariance
from .._solve.solve import solve
from .._support.arrays import aligned, matmul
from .._support.device import sized
from ..units._clamp import Clamp
from .phase import clamped


class Observed(NamedTuple):
    """For each pattern, a potential such as log Z, whose gradient is the statistics."""

    potential: Float[Array, " patterns"]
    means: Float[Array, "patterns n *d"]
    solved: Bool[Array, " patterns"]
    covariances: Any = None  # among the free units, if they were asked for


def batch_size() -> int:
    """The most patterns to solve at once."""
    return sized(256, 4096)


def clamps(system: System, patterns: Array) -> Clamp:
    """One for each row of `patterns`, which holds the first units, or a directed model's last."""
    n, width = len(system.fields), patterns.shape[1]
    values = jnp.pad(patterns, [(0, 0), (0, n - width)] + [(0, 0)] * (patterns.ndim - 2))
    mask = aligned(jnp.asarray(np.arange(n) < width)[None], values)
    held = Clamp(jnp.broadcast_to(mask, values.shape), values)
    return Clamp(*(jnp.roll(x, -width, 1) for x in held)) if system.links.is_directed else held


def is_restricted(system: System) -> bool:
    """Whether it is two layers of scalar units."""
    return len(system.links.layers) == 1 and system.fields.ndim == 1


def solve_held(
    model: AbstractModel,
    patterns: Array,
    free_energy: AbstractFreeEnergy,
    temperature: Array,
    *,
    covariances: bool = False,
) -> Observed:
    """The potential is log Z. `patterns` has a row for each."""
    system = system_of(model := constrained(model))
    (count, width), beta = patterns.shape[:2], 1 / temperature
    law, held, everything = (
        system.law.tempered(beta),
        clamps(system, patterns),
        jnp.ones(count, bool),
    )
    if width == len(system.fields):
        columns = jnp.moveaxis(patterns, 0, -1)
        own = law.log_weights(columns).sum(axis=0)
        return Observed(beta * system.state_weight(columns) + own, patterns, everything)
    if is_restricted(system) and width == len(system.links.layers[0]):
        inputs = jnp.pad(matmul(patterns, system.links.layers[0]), [(0, 0), (width, 0)])
        local = beta * (inputs + system.fields[None])
        log_z = jax.vmap(law.clamped_log_partition)(local, held).sum(axis=1) + beta * system.offset
        return Observed(log_z, held.impose(jax.vmap(law.means)(local)), everything)

    def solved(model: AbstractModel, clamp: Clamp | None) -> Observed:
        found = solve(model, free_energy, temperature=temperature, clamp=clamp)
        free = slice(width - len(system.fields), None)
        matrix = covariance(model, found)[free, free] if covariances else None
        return Observed(found.log_z, found.means, found.converged, matrix)

    if not (system.is_dense and law.is_spin):
        return jax.lax.map(lambda clamp: solved(model, clamp), held, batch_size=batch_size())
    # Without the held units, an exact sum is limited only by the number of free ones.
    phase = clamped(system.couplings, system.fields, patterns.T, width)
    rest = jax.lax.map(
        lambda biases: solved(Ising(phase.couplings, biases), None),
        phase.biases.T,
        batch_size=batch_size(),
    )
    log_z = beta * system.mean_weight(held.values.T) + rest.potential
    return rest._replace(potential=log_z, means=jnp.hstack([patterns, rest.means]))
