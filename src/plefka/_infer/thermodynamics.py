"""Energy, entropy and their responses along a range of temperatures."""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from .._free_energy.base import AbstractFreeEnergy
from .._free_energy.names import Name, name_of
from .._free_energy.plefka import TAP
from .._models.clamp import as_clamp
from .._models.model import AbstractModel, check_model
from .._sample.chains import for_chains
from .._solve.solve import solve
from .._solve.status import Status, describe_statuses
from .._support.arrays import inner
from .._support.checks import check_count, check_instance, check_key, check_temperatures
from .._support.summary import batch_of, span, summary
from ..units._base import uniform_field
from ..units._clamp import Clamp
from .reweighting import sampled


class Thermodynamics(eqx.Module):
    """The result of `thermodynamics`: for each temperature, totals over all units.

    Attributes:
        temperatures: As given.
        log_z: In nats.
        energy: Minus the mean log-weight, -∂log Z/∂β with β = 1/T.
        entropy: log Z + energy/T, in nats.
        heat_capacity: ∂energy/∂T.
        magnetisation: The sum of the means; for vectors, of their first entries.
        susceptibility: Its derivative by a uniform field.
        status: A `Status` code. Where a solve failed, the derivatives are NaN.
        method: The name of the free energy, such as "TAP" or "Plefka(3)"; or "sampling".
    """

    temperatures: Float[Array, " count"]
    log_z: Float[Array, " count"]
    energy: Float[Array, " count"]
    entropy: Float[Array, " count"]
    heat_capacity: Float[Array, " count"]
    magnetisation: Float[Array, " count"]
    susceptibility: Float[Array, " count"]
    status: Int[Array, " count"]
    method: str

    @property
    def converged(self) -> Bool[Array, " count"]:
        """Whether each solve met its tolerance, is stable, and is within validity."""
        return self.status == Status.CONVERGED.value

    @summary
    def __repr__(self) -> str:
        methods = " or ".join(dict.fromkeys(np.ravel(self.method)))  # a sweep may hold several
        return (
            f"{methods}, {batch_of(self.status.shape[:-1])}{describe_statuses(self.status)}; "
            f"T {span(self.temperatures)}, energy {span(self.energy)}, heat capacity "
            f"{span(self.heat_capacity)}, susceptibility {span(self.susceptibility)}"
        )


def thermodynamics(
    model: AbstractModel,
    temperatures: ArrayLike | Sequence[float],
    free_energy: AbstractFreeEnergy | None = None,
    *,
    clamp: tuple[ArrayLike, ArrayLike] | None = None,
    key: PRNGKeyArray | None = None,
    n_samples: int = 8192,
) -> Thermodynamics:
    """Solve at each temperature in turn, and differentiate log Z twice. `TAP()` by default.

    Each solve starts from the last that converged, so the sweep follows one branch, and heating
    may differ from cooling.

    With a `key` in place of a free energy, the figures are sampled: `parallel_tempering` draws
    `n_samples` in each of its replicas, down to the lowest temperature, and those are reweighted to
    each temperature. The status is `OUT_OF_STEPS` where the independent sets of replicas disagree,
    or few samples carry the weight.
    """
    check_model(model, values=True)
    values = jnp.asarray(check_temperatures(temperatures), model.fields.dtype)
    held = as_clamp(clamp, model)
    if key is not None:
        check_key(key)
        if free_energy is not None:
            raise ValueError("A key asks for sampling, with no free energy. Leave one of them out.")
        ready, count = for_chains(model), check_count(n_samples, "n_samples")
        fields: Any = (values, *sampled(ready, values, held, key, count), Name("sampling"))
        return Thermodynamics(*fields)
    free_energy = TAP() if free_energy is None else free_energy
    check_instance(free_energy, AbstractFreeEnergy, "free_energy", "plefka.TAP()")
    return _sweep(model, values, free_energy._prepared(model, (values.min(), held)), held)


@eqx.filter_jit
def _sweep(
    model: AbstractModel, temperatures: Array, free_energy: AbstractFreeEnergy, clamp: Clamp
) -> Thermodynamics:
    uniform = uniform_field(model.fields)

    def stage(init: Array, t: Array) -> tuple[Array, Thermodynamics]:
        def log_z(x: Array) -> tuple[Array, Any]:
            shifted = model.with_fields(model.fields + x[1] * uniform)
            solution = solve(shifted, free_energy, temperature=x[0], clamp=clamp, init=init)
            return solution.log_z, solution

        def slopes(x: Array) -> tuple[Array, Any]:
            gradient, solution = jax.grad(log_z, has_aux=True)(x)
            return gradient, (gradient, solution)

        second, (first, found) = jax.jacfwd(slopes, has_aux=True)(jnp.stack([t, 0 * t]))
        energy, capacity = t**2 * first[0], 2 * t * first[0] + t**2 * second[0, 0]
        figures = (
            energy,
            found.log_z + energy / t,
            capacity,
            inner(found.means, uniform),
            t * second[1, 1],
        )
        row = Thermodynamics(t, found.log_z, *figures, found.status, name_of(free_energy))
        return jnp.where(found.converged, found.means, init), row

    beta = 1 / temperatures[0]
    start = model.units.means_at(jnp.nan_to_num(beta * model.fields), beta * model.beta)
    return jax.lax.scan(stage, jax.lax.stop_gradient(start), temperatures)[1]
