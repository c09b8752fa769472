"""Random ensembles of models."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import ArrayLike, PRNGKeyArray

from .._support.checks import check_count, check_non_negative
from .._support.memory import check_device_memory
from .ising import Ising


def sherrington_kirkpatrick(
    key: PRNGKeyArray,
    n: int,
    *,
    scale: ArrayLike = 1.0,
    mean: ArrayLike = 0.0,
    field_scale: ArrayLike = 0.0,
    dtype: DTypeLike = float,
) -> Ising:
    """Draw a random Sherrington-Kirkpatrick spin glass.

    Each coupling is Gaussian with mean J₀/(n − 1) and variance J²/(n − 1), as in Kappen and
    Rodríguez (1998). In zero field, a large model is paramagnetic at T = 1 as long as both J and J₀
    are below 1.

    Args:
        key: A JAX random key.
        n: The number of spins, at least 2.
        scale: J, which sets the spread of the couplings.
        mean: J₀, which sets the mean of the couplings.
        field_scale: The standard deviation of the fields, which are Gaussian with mean zero.
        dtype: The floating-point type of the model. The default is JAX's default float type.

    Returns:
        An `Ising` model with the random couplings and fields.
    """
    n = check_count(n, "n", minimum=2)
    check_non_negative(scale, "scale")
    check_non_negative(field_scale, "field_scale")
    size = jax.dtypes.canonicalize_dtype(dtype).itemsize
    remedy = "Lower n, or use a SparseIsing."
    check_device_memory(4.0 * size * n**2, f"A dense model of {n:,} spins", remedy)
    coupling_key, field_key = jax.random.split(key)
    noise = jax.random.normal(coupling_key, (n, n), dtype)
    scale, mean, field_scale = (jnp.asarray(x, noise.dtype) for x in (scale, mean, field_scale))
    upper = jnp.triu(mean / (n - 1) + scale / (n - 1) ** 0.5 * noise, 1)
    return Ising(upper + upper.T, field_scale * jax.random.normal(field_key, (n,), dtype))
