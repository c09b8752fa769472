"""Models on regular lattices."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike

from .._support.arrays import as_array, float_dtype
from .._support.checks import check_count
from .._support.memory import check_memory
from .sparse import SparseIsing


def lattice(
    shape: int | Sequence[int],
    couplings: ArrayLike = 1.0,
    fields: ArrayLike = 0.0,
    *,
    periodic: bool = True,
) -> SparseIsing:
    """Build an Ising model with nearest-neighbour couplings on a lattice of any dimension.

    The spins are numbered in C (row-major) order, so `means.reshape(shape)` arranges the means on
    the lattice.

    Args:
        shape: The number of sites along each axis. An integer gives a chain, and a pair gives a
            square lattice.
        couplings: One coupling for all edges, or one for each edge in the order of the returned
            model's `edges`.
        fields: One field for all sites, or one for each site, either flat or in the given `shape`.
        periodic: Whether the lattice wraps around at its boundaries. An axis with fewer than 3
            sites never wraps, because that would repeat an edge.

    Returns:
        A `SparseIsing` model on the lattice.

    Examples:
        >>> model = pf.lattice((4, 4), couplings=0.2, fields=0.1)
        >>> model.edges.shape
        (32, 2)
        >>> print(f"{pf.solve(model, pf.Bethe()).means.mean():.2f}")
        0.28
    """
    sides = [check_count(side, "each side of shape") for side in np.atleast_1d(shape)]
    n = int(np.prod(sides, dtype=object))
    check_memory(100.0 * n * len(sides), f"A lattice of {n:,} spins", "Use a smaller shape.")
    sites, edges = np.arange(n, dtype=np.int32).reshape(sides), []
    for axis, side in enumerate(sides):
        pairs = np.stack([sites, np.roll(sites, -1, axis)], axis=-1)
        kept = np.arange(side if periodic and side > 2 else side - 1)
        edges.append(pairs.take(kept, axis).reshape(-1, 2))
    values = as_array(fields, "fields")
    if values.shape not in ((), (n,), sites.shape):
        raise ValueError(f"fields has shape {values.shape}. Pass a number, or shape {sites.shape}.")
    library = np if isinstance(values, np.ndarray) else jnp
    vector = library.broadcast_to(values.ravel(), (n,)).astype(float_dtype(couplings, fields))
    return SparseIsing(np.concatenate(edges), couplings, vector)
