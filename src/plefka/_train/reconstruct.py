"""Filling in and cleaning patterns with a trained machine."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from .._data.table import Table
from .._fixed_point.implicit import nan_unless
from .._free_energy.base import AbstractFreeEnergy
from .._free_energy.plefka import Weiss
from .._models.binary import AbstractBinaryModel
from .._solve.solve import solve
from .._support.arrays import as_array, concrete
from .._support.checks import check_instance, check_scalar
from .held import batch_size
from .patterns import as_patterns


def reconstruct(
    model: AbstractBinaryModel,
    data: ArrayLike | Table,
    free_energy: AbstractFreeEnergy | None = None,
    *,
    noise: ArrayLike = 0.0,
) -> Float[Array, "rows visible"]:
    """The means of the visible units, given damaged rows: inpainting and denoising.

    Args:
        model: A machine whose first units are the columns of `data`.
        data: Rows of ±1, of shape `(rows, visible)`, with NaN for a missing cell; or a table.
        free_energy: `Weiss()` by default, which holds at any coupling. A row whose solve does not
            converge is NaN.
        noise: The probability, below ½, that a cell was flipped. With 0, cells are clamped.
    """
    free_energy = Weiss() if free_energy is None else free_energy
    check_instance(free_energy, AbstractFreeEnergy, "free_energy", "plefka.Weiss()")
    check_scalar(noise, "noise", "a probability from 0 to below 0.5", lambda p: 0 <= p < 0.5)
    if isinstance(data, Table):
        data = np.where(data.spins == 0, np.nan, data.spins)
    cells = as_array(data, "data")
    library = jnp if concrete(cells) is None else np
    missing = library.isnan(cells)
    patterns = jnp.where(missing, 0, as_patterns(library.where(missing, 1, cells), model))
    return _reconstruct(model, patterns, free_energy, jnp.asarray(noise, patterns.dtype))


@eqx.filter_jit
def _reconstruct(
    model: AbstractBinaryModel, patterns: Array, free_energy: AbstractFreeEnergy, noise: Array
) -> Array:
    width, certain = patterns.shape[1], noise == 0
    trust = jnp.arctanh(1 - 2 * jnp.where(certain, 0.5, noise))  # the field of one observation

    def one(seen: Array) -> Array:
        observed = model._with_fields(model.fields + trust * seen)
        solution = solve(observed, free_energy, clamp=(certain & (seen != 0), seen))
        return nan_unless(solution.converged, solution.means[:width])

    padded = jnp.pad(patterns, [(0, 0), (0, model.fields.size - width)])
    return jax.lax.map(one, padded, batch_size=batch_size())
