"""log Z and the means of a model, with its first units held at each of many patterns."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .._free_energy.base import AbstractFreeEnergy
from .._models.ising import Ising
from .._models.model import AbstractModel
from .._sample.chains import is_dense_ising
from .._solve.response import covariance
from .._solve.solve import solve
from .._support.arrays import aligned, matmul
from .._support.device import sized
from ..operators._directed import Directed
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


def clamps(model: AbstractModel, patterns: Array) -> Clamp:
    """One for each row of `patterns`, which holds the first units, or a directed model's last."""
    n, width = len(model.fields), patterns.shape[1]
    values = jnp.pad(patterns, [(0, 0), (0, n - width)] + [(0, 0)] * (patterns.ndim - 2))
    mask = aligned(jnp.asarray(np.arange(n) < width)[None], values)
    held = Clamp(jnp.broadcast_to(mask, values.shape), values)
    return (
        Clamp(*(jnp.roll(x, -width, 1) for x in held))
        if isinstance(model.operator, Directed)
        else held
    )


def is_restricted(model: AbstractModel) -> bool:
    """Whether it is two layers of scalar units."""
    return len(model.operator.stored_layers) == 1 and model.fields.ndim == 1


def solve_held(
    model: AbstractModel,
    patterns: Array,
    free_energy: AbstractFreeEnergy,
    temperature: Array,
    *,
    covariances: bool = False,
) -> Observed:
    """The potential is log Z. `patterns` has a row for each."""
    model, units = model.with_valid_tangents(), model.units
    (count, width), beta = patterns.shape[:2], 1 / temperature
    held, everything = clamps(model, patterns), jnp.ones(count, bool)
    if width == len(model.fields):
        columns = jnp.moveaxis(patterns, 0, -1)
        own = units.base_log_weights(columns, beta).sum(axis=0)
        return Observed(beta * model.coupled_log_weights(columns) + own, patterns, everything)
    if is_restricted(model) and width == len(model.operator.stored_layers[0]):
        inputs = jnp.pad(matmul(patterns, model.operator.stored_layers[0]), [(0, 0), (width, 0)])
        local = beta * (inputs + model.fields[None])
        log_z = (
            jax.vmap(units.clamped_log_partitions, (0, None, 0))(local, beta, held).sum(axis=1)
            + beta * model.offset
        )
        return Observed(
            log_z, held.impose(jax.vmap(units.means_at, (0, None))(local, beta)), everything
        )

    def solved(model: AbstractModel, clamp: Clamp | None) -> Observed:
        found = solve(model, free_energy, temperature=temperature, clamp=clamp)
        free = slice(width - len(model.fields), None)
        matrix = covariance(model, found)[free, free] if covariances else None
        return Observed(found.log_z, found.means, found.converged, matrix)

    if not is_dense_ising(model):
        return jax.lax.map(lambda clamp: solved(model, clamp), held, batch_size=batch_size())
    # Without the held units, an exact sum is limited only by the number of free ones.
    phase = clamped(model.as_matrix(), model.fields, patterns.T, width)
    rest = jax.lax.map(
        lambda biases: solved(Ising(phase.couplings, biases), None),
        phase.biases.T,
        batch_size=batch_size(),
    )
    log_z = beta * model.mean_log_weights(held.values.T) + rest.potential
    return rest._replace(potential=log_z, means=jnp.hstack([patterns, rest.means]))
