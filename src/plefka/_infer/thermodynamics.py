"""Energy, entropy, heat capacity and susceptibility over a range of temperatures."""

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
    """The result of `thermodynamics`: thermodynamic quantities at each temperature.

    Each array has one entry per temperature. The quantities are totals over all units, not averages
    per unit.

    Attributes:
        temperatures: The temperatures, in the order in which they were given.
        log_z: The logarithm of the partition function, in nats.
        energy: The mean energy, which is minus the mean log-weight, or -∂log Z/∂β with β = 1/T.
        entropy: The entropy, log Z + energy/T, in nats.
        heat_capacity: The derivative of the energy with respect to the temperature.
        magnetisation: The sum of the means. For vector units, it is the sum of their first entries.
        susceptibility: The derivative of the magnetisation with respect to a uniform field.
        status: A `Status` code. Where a solve failed, the energy, entropy, heat capacity and
            susceptibility are NaN, because they come from derivatives of log Z.
        converged: True where the status is `CONVERGED`.
        method: The name of the free energy, such as "TAP" or "Plefka(3)", or "sampling" if the
            quantities were sampled.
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
        """A flag for each temperature that is true if its status is `CONVERGED`.

        For a free energy, this means that the solve met its tolerance, and that the solution is
        stable and within the approximation's range of validity.
        """
        return self.status == Status.CONVERGED.value

    @summary
    def __repr__(self) -> str:
        # The result of `sweep` may contain several methods.
        methods = " or ".join(dict.fromkeys(np.ravel(self.method)))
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
    """Compute the energy, entropy, heat capacity and susceptibility at each temperature.

    By default the function minimises a free energy at each temperature in turn, and differentiates
    log Z twice. Each solve starts from the last solution that converged, so the results follow one
    branch of solutions, and heating may give different results from cooling.

    If you pass a `key` instead of a free energy, the quantities are estimated by sampling. If the
    units have a finite list of states, one run of parallel tempering covers all the `temperatures`,
    and its samples are reweighted to each of them. Other units need a separate run per temperature.
    The status is `OUT_OF_STEPS` if the independent sets of replicas disagree, or if the reweighting
    to that temperature leaves fewer than 100 effective samples.

    Args:
        model: The model, such as an `Ising`.
        temperatures: The positive temperatures, in the order in which to solve them.
        free_energy: The approximation, `TAP()` by default. It cannot be combined with `key`.
        clamp: A pair `(mask, values)` that fixes the units where `mask` is true, as in `solve`.
        key: A random key, which selects sampling instead of a free energy.
        n_samples: The number of samples that parallel tempering draws at each of its temperatures.
            It is used only with a `key`.

    Returns:
        A `Thermodynamics` whose arrays have one entry per temperature.
    """
    check_model(model, values=True)
    values = jnp.asarray(check_temperatures(temperatures), model.fields.dtype)
    clamped = as_clamp(clamp, model)
    if key is not None:
        check_key(key)
        if free_energy is not None:
            raise ValueError(
                "Both key and free_energy were given, but a key selects sampling, which uses no "
                "free energy. Leave one of them out."
            )
        ready, count = for_chains(model), check_count(n_samples, "n_samples")
        fields: Any = (values, *sampled(ready, values, clamped, key, count), Name("sampling"))
        return Thermodynamics(*fields)
    free_energy = TAP() if free_energy is None else free_energy
    check_instance(free_energy, AbstractFreeEnergy, "free_energy", "plefka.TAP()")
    return _sweep(model, values, free_energy._prepared(model, (values.min(), clamped)), clamped)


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
