"""Clamps, which fix units at given states, either on request or through infinite fields.

`as_clamp` converts a user's `(mask, values)` to a `Clamp`. `with_infinite_fields` then adds the
units that infinite fields clamp. `MeanField.means_at` and the sampler's `Chains` apply
`Clamp.impose` to the means or states that the units return. `Bethe` and `Exact` apply it to the
means that they compute themselves.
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
    "The model has no distribution, because it cannot be normalised: diag(1/variance - "
    "self_couplings) - W is not positive definite over its unclamped Gaussian units. Lower the "
    "variances or the couplings. For a regression with very little noise, the cause may be "
    "rounding in float32, so use float64."
)
IMPOSSIBLE = (
    "No state is possible: the factors give zero probability to every state that agrees with the "
    "evidence (the clamped variables). Check the factor tables and the evidence."
)


def as_clamp(clamp: Any, model: AbstractModel) -> Clamp:
    """Check a user's `(mask, values)` and convert it to a `Clamp`. None clamps no units."""
    shape, dtype = model.fields.shape, model.fields.dtype
    if clamp is None and is_eager():  # Building the zeros in NumPy avoids a compilation.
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
            f"model needs shape {shape[:1]}. Give each unit an entry. The values of unclamped "
            "units are ignored."
        )
    if mask.dtype != bool:
        raise ValueError(
            f"The clamp's mask has dtype {mask.dtype}. Pass booleans, True at each clamped unit."
        )
    return model.units.as_clamp(mask, values, model.fields)


def with_infinite_fields(model: AbstractModel, clamp: Clamp) -> tuple[Clamp, Bool[Array, " n"]]:
    """Extend a clamp with the units that infinite fields clamp.

    Return the extended clamp, and for each unit whether it is valid. The caller must then use the
    model's `finite_fields` instead of its `fields`.
    """
    implied = model.units.clamp_from_fields(model.fields)
    agree = by_unit(~(implied.mask & clamp.mask) | (implied.values == clamp.values))
    merged = Clamp(clamp.mask | implied.mask, implied.impose(clamp.values))
    return merged, agree & model.units.allows(merged)


def has_distribution(model: AbstractModel, clamp: Clamp) -> Bool[Array, ""] | bool:
    """Return False if a factor forbids the clamp, or if Gaussian tails make Z infinite."""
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
    """Return a pairwise model of spins in which the clamped spins are decoupled.

    Their couplings are absorbed into the fields and the offset. The Z of the result, without a
    clamp, equals the Z of the original model under the clamp.
    """
    induced = model.pairwise_operator().multiply(clamp.values)
    constant = inner(clamp.values, induced / 2 + model.fields)
    constant -= math.log(2) * jnp.sum(clamp.mask, dtype=induced.dtype)
    return model.replace(
        operator=model.as_graph().without(clamp.mask),
        fields=clamp.free(model.fields + induced),
        offset=model.offset + constant,
    )
