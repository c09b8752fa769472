"""Filling in and cleaning patterns with a trained machine."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from .._data.table import CategoricalTable, Table
from .._fixed_point.implicit import nan_unless
from .._free_energy.base import AbstractFreeEnergy
from .._free_energy.plefka import Weiss
from .._models.model import AbstractModel, check_model
from .._solve.solve import solve
from .._support.arrays import aligned, as_array, concrete, is_concrete
from .._support.checks import check_instance, check_scalar
from .._support.noise import draw_seeds
from ..operators._directed import Directed
from ..units._base import are_spins
from ..units._clamp import Clamp
from .held import batch_size, clamps
from .patterns import as_patterns


def reconstruct(
    model: AbstractModel,
    data: ArrayLike | Table,
    free_energy: AbstractFreeEnergy | None = None,
    *,
    noise: ArrayLike = 0.0,
) -> Float[Array, "rows visible"]:
    """The means of the visible units, given damaged rows: inpainting and denoising.

    Args:
        model: A machine whose first units are the columns of `data`.
        data: Rows of states, of shape `(rows, visible)`, with NaN for a missing cell; or a table.
        free_energy: `Weiss()` by default, which holds at any coupling. A row whose solve does not
            converge is NaN.
        noise: The probability, below ½, that a spin was flipped. With 0, cells are clamped.
    """
    free_energy = Weiss() if free_energy is None else free_energy
    check_instance(free_energy, AbstractFreeEnergy, "free_energy", "plefka.Weiss()")
    check_scalar(noise, "noise", "a probability from 0 to below 0.5", lambda p: 0 <= p < 0.5)
    if isinstance(data, Table):
        data = np.where(data.spins == 0, np.nan, data.spins)
    if isinstance(data, CategoricalTable):
        data = np.where(data.states < 0, np.nan, data.states)
    check_model(model)
    if isinstance(model.operator, Directed):
        raise ValueError("reconstruct is for undirected machines. Use solve with a clamp.")
    cells = as_array(data, "data")
    if not are_spins(model.units) and concrete(noise) != 0:
        raise ValueError("noise is for spins. Leave it out, or add the evidence to the fields.")
    filler = _some_states(model, cells)
    library = np if is_concrete((cells, filler)) else jnp
    missing = library.isnan(cells)
    patterns = as_patterns(library.where(missing, filler, cells), model)
    seen = ~missing.reshape(*cells.shape[:2], -1).any(axis=2)
    return _reconstruct(
        model, patterns, seen, free_energy._prepared(model), jnp.asarray(noise, patterns.dtype)
    )


def _some_states(model: AbstractModel, cells: Any) -> Any:
    """Valid states to stand in for missing cells."""
    fits = cells.ndim == len(model.state_shape) + 1 and cells.shape[1] <= len(model.fields)
    if are_spins(model.units) or not fits:
        return 1
    model.units.require("sample", "reconstruct")
    local = model.units.restrict(
        0 * model.finite_fields, model.units.clamp_from_fields(model.fields)
    )
    drawn = model.units.heat_bath_update(local, model.beta, draw_seeds(jax.random.key(0)))(
        local[..., None], jnp.arange(len(local))
    )
    return model.units.as_states(jax.lax.stop_gradient(drawn))[:, : cells.shape[1]]


@eqx.filter_jit
def _reconstruct(
    model: AbstractModel,
    patterns: Array,
    seen: Array,
    free_energy: AbstractFreeEnergy,
    noise: Array,
) -> Array:
    width, certain = patterns.shape[1], noise == 0
    trust = jnp.arctanh(1 - 2 * jnp.where(certain, 0.5, noise))  # the field of one observation

    def one(observed: Clamp) -> Array:
        informed = model.with_fields(model.fields + trust * observed.values)
        held = Clamp(certain & observed.mask, jnp.where(certain, observed.values, 0))
        solution = solve(informed, free_energy, clamp=held)
        return nan_unless(solution.converged, solution.means[:width])

    seen = jnp.broadcast_to(aligned(seen, patterns), patterns.shape)
    mask, values = (clamps(model, x).values for x in (seen, jnp.where(seen, patterns, 0)))
    return jax.lax.map(one, Clamp(mask, values), batch_size=batch_size())
