"""Filling in missing values and removing noise from patterns, with a trained model."""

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
from ..units._base import are_spins
from ..units._clamp import Clamp
from .clamping import pattern_clamps, patterns_at_once
from .patterns import as_patterns, in_coding_of


def solve_rows(
    model: AbstractModel, data: Any, free_energy: AbstractFreeEnergy | None, noise: ArrayLike
) -> Float[Array, "rows visible"]:
    """Return the means of the visible units given each incomplete or noisy row, by a solve each."""
    free_energy = Weiss() if free_energy is None else free_energy
    check_instance(free_energy, AbstractFreeEnergy, "free_energy", "plefka.Weiss()")
    check_scalar(noise, "noise", "a probability from 0 to below 0.5", lambda p: 0 <= p < 0.5)
    check_model(model)
    if isinstance(data, Table):
        data = np.where(data.spins == 0, np.nan, in_coding_of(model, data.spins))
    if isinstance(data, CategoricalTable):
        data = np.where(data.states < 0, np.nan, data.states)
    if model.normalised_operator is not None:
        raise ValueError(
            "reconstruct is for undirected models only. For a belief network, call solve with a "
            "clamp."
        )
    cells = as_array(data, "data")
    if not are_spins(model.units) and concrete(noise) != 0:
        raise ValueError(
            "noise is for spins only. For other units, leave it out and add the evidence from the "
            "noisy observations to the model's fields."
        )
    placeholders = _placeholders(model, cells)
    library = np if is_concrete((cells, placeholders)) else jnp
    missing = library.isnan(cells)
    patterns = as_patterns(library.where(missing, placeholders, cells), model)
    seen = ~missing.reshape(*cells.shape[:2], -1).any(axis=2)
    return _reconstruct(
        model, patterns, seen, free_energy._prepared(model), jnp.asarray(noise, patterns.dtype)
    )


def _placeholders(model: AbstractModel, cells: Any) -> Any:
    """Return valid states to replace the missing values while the other values are checked."""
    fits = cells.ndim == len(model.state_shape) + 1 and cells.shape[1] <= len(model.fields)
    # For spins, +1 is always a valid state. A wrong shape raises an error later.
    if are_spins(model.units) or not fits:
        return 1
    units = model.units
    units.require("sample", "reconstruct")
    local = units.restrict(0 * model.finite_fields, units.clamp_from_fields(model.fields))
    draw = units.heat_bath_update(local, model.beta, draw_seeds(jax.random.key(0)))
    drawn = draw(local[..., None], jnp.arange(len(local)))
    return units.as_states(jax.lax.stop_gradient(drawn))[:, : cells.shape[1]]


@eqx.filter_jit
def _reconstruct(
    model: AbstractModel,
    patterns: Array,
    seen: Array,
    free_energy: AbstractFreeEnergy,
    noise: Array,
) -> Array:
    width, is_certain = patterns.shape[1], noise == 0
    # A noisy observation of a spin acts on it as a field of this strength.
    evidence = jnp.arctanh(1 - 2 * jnp.where(is_certain, 0.5, noise))

    def one_row(observed: Clamp) -> Array:
        informed = model.with_fields(model.fields + evidence * observed.values)
        clamp = Clamp(is_certain & observed.mask, jnp.where(is_certain, observed.values, 0))
        solution = solve(informed, free_energy, clamp=clamp)
        return nan_unless(solution.converged, solution.means[:width])

    seen = jnp.broadcast_to(aligned(seen, patterns), patterns.shape)
    mask, values = (pattern_clamps(model, x).values for x in (seen, jnp.where(seen, patterns, 0)))
    return jax.lax.map(one_row, Clamp(mask, values), batch_size=patterns_at_once())
