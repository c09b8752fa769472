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
    """Nearest neighbours on a chain, a square lattice or one of any dimension.

    Spins are numbered in C order, so `means.reshape(shape)` is a picture. `couplings` is one
    number or one for each edge; `fields` is one number or one for each site. A side shorter
    than 3 does not wrap, which would repeat an edge.
    """
    sides = [check_count(side, "each side of shape") for side in np.atleast_1d(shape)]
    n = int(np.prod(sides, dtype=object))
    check_memory(100.0 * n * len(sides), f"A lattice of {n:,} spins", "Make it smaller.")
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
