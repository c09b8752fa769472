"""Units that are clamped to a state, by request or by an infinite field.

A user's `(mask, values)` becomes a `Clamp` in `as_clamp`. `with_infinite_fields` then adds the
units that infinite fields hold. `MeanField.means_at` and the sampler's `Chains` call `Clamp.impose`
on whatever the units return. `Bethe` and `Exact` impose it on their own means.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from .._fixed_point.linear import conjugate_gradients
from .._support.arrays import as_array, by_unit, epsilon, fixed_noise, inner, is_eager
from ..units._clamp import Clamp
from .model import AbstractModel, Model

NO_DISTRIBUTION = (
    "The model has no distribution: over its free Gaussian units, diag(1/variance - "
    "self_couplings) - W is not positive definite. Lower the variances or the couplings. A "
    "regression with very little noise only seems so in float32: use float64."
)
IMPOSSIBLE = (
    "No state is possible: the zeros of the factors forbid all that the clamp or the evidence "
    "allows. Check both."
)


def as_clamp(clamp: Any, model: AbstractModel) -> Clamp:
    """Check a user's `(mask, values)` and convert it. None clamps nothing."""
    shape, dtype = model.fields.shape, model.fields.dtype
    if clamp is None and is_eager():  # from the host, which compiles nothing
        return Clamp(*jax.device_put((np.zeros(shape, bool), np.zeros(shape, dtype))))
    if clamp is None:
        # Under jit these would be constants, which XLA takes seconds to fold for a large model.
        return jax.lax.optimization_barrier(Clamp(jnp.zeros(shape, bool), jnp.zeros(shape, dtype)))
    if isinstance(clamp, Clamp):
        return clamp
    if not isinstance(clamp, tuple | list) or len(clamp) != 2:
        raise ValueError("clamp must be a pair. Pass clamp=(mask, values), each of shape (n,).")
    mask, values = as_array(clamp[0], "the clamp's mask"), as_array(clamp[1], "the clamp's values")
    if mask.shape != shape[:1] or values.shape not in (shape, shape[:1], ()):
        raise ValueError(
            f"clamp has a mask of shape {mask.shape} and values of shape {values.shape}, but the "
            f"model needs shape {shape[:1]}. Give each spin an entry; values of free ones are "
            "ignored."
        )
    if mask.dtype != bool:
        raise ValueError(
            f"The clamp's mask has dtype {mask.dtype}. Pass booleans, True at each clamped spin."
        )
    return model.units.as_clamp(mask, values, model.fields)


def with_infinite_fields(model: AbstractModel, clamp: Clamp) -> tuple[Clamp, Bool[Array, " n"]]:
    """Add to a clamp the units that infinite fields hold. Also return where the result is valid.

    The caller must then use the model's `finite_fields`.
    """
    implied = model.units.clamp_from_fields(model.fields)
    agree = by_unit(~(implied.mask & clamp.mask) | (implied.values == clamp.values))
    merged = Clamp(clamp.mask | implied.mask, implied.impose(clamp.values))
    return merged, agree & model.units.allows(merged)


def has_distribution(model: AbstractModel, clamp: Clamp) -> Bool[Array, ""] | bool:
    """Return False if a factor forbids the clamp, or if the free Gaussian units could run away."""
    if (variances := model.units.tail_variances(model.fields, model.beta)) is None:
        return model.operator.allows(clamp)
    root, margin, tol = clamp.free(jnp.sqrt(variances)), 30 * epsilon(variances.dtype), 1e-3
    descent = conjugate_gradients(
        lambda y: (1 - margin) * y - root * model.pairwise_operator().multiply(root * y),
        fixed_noise(root) + 0.5,
        tol,
    )
    return (descent.squared_norm <= tol**2) & ~descent.indefinite


def conditioned(model: AbstractModel, clamp: Clamp) -> Model:
    """Cut the couplings of clamped spins, in a pairwise model, without changing its clamped Z."""
    induced = model.pairwise_operator().multiply(clamp.values)
    constant = inner(clamp.values, induced / 2 + model.fields)
    constant -= math.log(2) * jnp.sum(clamp.mask, dtype=induced.dtype)
    return model.replace(
        operator=model.as_graph().without(clamp.mask),
        fields=clamp.free(model.fields + induced),
        offset=model.offset + constant,
    )
