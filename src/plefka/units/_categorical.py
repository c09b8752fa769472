"""Categorical units, each of which takes one of q states."""

from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import xlogy
from jaxtyping import Array, Bool, Float

from .._support.arrays import as_array, by_unit, cast, concrete, first_index
from .._support.checks import check_count
from ._base import AbstractUnits, Hint, Update, check_unit_shape
from ._clamp import NEVER, Clamp
from ._covariance_root import CovarianceRoot
from ._table import StateTable


class Categorical(AbstractUnits):
    """Units that each take one of `q` categories, as in a Potts model.

    Internally a unit is a one-hot vector, so fields and means have shape `(n, q)`, and the means
    are the probabilities of the categories. In samples, clamps and data, a state is an integer from
    0 to q - 1. A field of -inf rules a state out, and a field of +inf clamps the unit to that
    state.

    Args:
        q: The number of categories.
    """

    q: int = eqx.field(static=True)
    failed_state: ClassVar[float] = -1
    means_rule: ClassVar[str] = "probabilities that sum to 1 for each unit"

    def __init__(self, q: int) -> None:
        self.q = check_count(q, "q")

    def log_partition(self, field: Array, beta: Array) -> Array:
        """Return log Σ exp(`field`) over the categories. It does not depend on `beta`."""
        return jax.nn.logsumexp(field, axis=-1)

    def log_weight(self, state: Array, beta: Array) -> Array:
        """Return zero for any one-hot `state` and any `beta`: the base measure is uniform."""
        return jnp.zeros_like(state[..., 0])

    @property
    def states(self) -> np.ndarray:
        """The q one-hot vectors, as the rows of an identity matrix."""
        return np.eye(self.q)

    def log_partitions_at(self, fields: Array, beta: Array) -> Array:
        """Return log Σ exp(field) for each unit."""
        return jax.nn.logsumexp(fields, axis=1)

    def means_at(self, fields: Array, beta: Array) -> Array:
        """Return the softmax of each unit's fields."""
        return jax.nn.softmax(fields, axis=1)

    def deviations_at(self, fields: Array, beta: Array) -> Array:
        """Return the square roots of the probabilities, which `covariance_root` uses."""
        return jnp.exp(jax.nn.log_softmax(fields, axis=1) / 2)

    def entropies_at(self, fields: Array, beta: Array, clamp: Clamp) -> Array:
        """Return -p log p for each state."""
        return clamp.free(-self.means_at(fields, beta) * jax.nn.log_softmax(fields, axis=1))

    def covariance_root(self, fields: Array, beta: Array, clamp: Clamp) -> CovarianceRoot:
        """Return diag(√p)(I - √p √pᵀ), which is a square root of diag(p) - ppᵀ."""
        deviations = clamp.free(self.deviations_at(fields, beta))
        return CovarianceRoot(deviations, *[lambda y: self.project(deviations, y)] * 2)

    def project(self, direction: Array, y: Array) -> Array:
        """Remove from each row of `y` its component along the same row of `direction`."""
        return y - direction * jnp.sum(direction * y, axis=1, keepdims=True)

    def fields_for(self, means: Array, beta: Array, hint: Hint) -> Array:
        """Return the logarithms of the probabilities, kept finite."""
        return jnp.log(jnp.maximum(means, 1e-30))

    def entropy_of(self, means: Array, beta: Array, hint: Hint) -> Float[Array, ""]:
        """Return -Σ p log p."""
        p = jnp.where(hint.mask(means), 0, means)
        return -jnp.sum(xlogy(p, jnp.where(p == 0, 1, p)))

    def variances_of(self, means: Array, beta: Array, hint: Hint) -> Array:
        """Return diag(p) - ppᵀ for each unit."""
        return means[:, :, None] * (jnp.eye(self.q, dtype=means.dtype)[None] - means[:, None])

    def are_means(self, means: Any, beta: Array) -> Any:
        """Return whether each unit's means are probabilities that sum to 1."""
        return (means >= 0).all(axis=-1) & (abs(means.sum(axis=-1) - 1) <= 1e-3)

    def saturated(self, means: Array, hint: Hint) -> Clamp:
        """Return a clamp that rules out the states of probability zero."""
        return Clamp(means <= 0, jnp.zeros_like(means))

    def scale_of(self, means: Array) -> int:
        """Return 1, the largest possible probability."""
        return 1

    def base_log_weights(self, columns: Array, beta: Array) -> Array:
        """Return zeros, because the base measure is uniform."""
        return jnp.zeros_like(columns[:, 0])

    def state_table(self, like: Any, beta: Array, part: slice = slice(None)) -> StateTable:
        """Return a table of the states in which the one-hot vectors are implicit."""
        return StateTable(None, jnp.zeros((like.shape[0], self.q), like.dtype)[part])

    def state_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Return `(n,)`, since a state is one integer for each unit."""
        return shape[:1]

    def as_columns(self, states: Any, like: Array, name: str) -> Array:
        """Check integer states, and return them as columns of one-hot vectors."""
        numbers = jax.lax.collapse(jnp.atleast_2d(as_numbers(states, self.q, name)), 0, -1).T
        columns = jax.nn.one_hot(numbers, self.q, dtype=like.dtype, axis=1)
        return jnp.where(numbers[:, None] < 0, jnp.nan, columns)

    def as_states(self, columns: Array) -> Array:
        """Convert columns of one-hot vectors to rows of integers."""
        return jnp.argmax(columns, axis=1).astype(jnp.int32).T

    def as_clamp(self, mask: Any, values: Any, fields: Array) -> Clamp:
        """Return the `Clamp` for integer or one-hot values.

        Raise an error if an infinite field rules out a concrete value.
        """
        library: Any = jnp if concrete(mask) is None or concrete(values) is None else np
        if values.ndim == 2:
            one_hot = ((values == 1).sum(axis=1) == 1) & ((values != 0).sum(axis=1) == 1)
            values = library.where(one_hot, values.argmax(axis=1), np.nan)
        chosen = library.where(mask, values, 0)
        states, known = as_numbers(chosen, self.q, "The clamp"), concrete(fields)
        if library is np and known is not None:
            field = known[np.arange(len(known)), chosen.astype(int)]
            ruled_out = (field == -np.inf) | ((known.max(axis=1) == np.inf) & (field < np.inf))
            if at := first_index(np.asarray(mask) & ruled_out):
                raise ValueError(
                    f"Unit {at[0]} is clamped to state {chosen[at]:g}, which an infinite field "
                    "rules out. Choose another state, or make the field finite."
                )
        entries = jnp.broadcast_to(jnp.asarray(mask)[:, None], fields.shape)
        indicators = jax.nn.one_hot(states, self.q, dtype=fields.dtype)
        return Clamp(entries, jnp.where(entries, indicators, 0))

    def allows(self, clamp: Clamp) -> Bool[Array, " n"]:
        """Return whether each unit has a free state, or is clamped to exactly one state."""
        return clamp.values.sum(axis=1) == clamp.mask.all(axis=1).astype(clamp.values.dtype)

    def restrict(self, fields: Array, clamp: Clamp) -> Array:
        """Return the fields, made hugely negative at each state that the clamp rules out."""
        return jnp.where(clamp.mask & (clamp.values == 0), NEVER, fields)

    def clamp_from_fields(self, fields: Array) -> Clamp:
        """Return a clamp that rules out states whose field is -inf, and selects those at +inf."""
        chosen = fields == jnp.inf
        mask = (fields == -jnp.inf) | chosen.any(axis=1, keepdims=True)
        return Clamp(mask, chosen.astype(fields.dtype))

    def clamping_fields(self, values: Array) -> Array:
        """Return zero at the chosen states, and -inf at the others."""
        return jnp.where(values > 0, 0 * values, -jnp.inf)

    def mean_update(self, like: Any, beta: Array) -> Update:
        """Return the update that takes the softmax of the local fields."""
        return lambda fields, _: self.means_at(fields, beta)

    def check_shape(self, shape: tuple[int, ...]) -> None:
        """Raise an error unless the fields have shape `(n, q)`."""
        check_unit_shape(self, shape, (self.q,))

    def check_fields(self, fields: Array) -> None:
        """Raise an error if infinite fields leave a unit with no possible state."""
        check_categories(fields)

    def are_valid(self, fields: Array) -> Bool[Array, " n"]:
        """Return for each unit whether its fields are free of NaN. They may be infinite."""
        return by_unit(~jnp.isnan(fields))


def as_numbers(states: Any, q: int, name: str) -> Array:
    """Return states as category indices. An invalid state raises an error, or is -1 if traced."""
    array = as_array(states, name)
    known = concrete(array)
    if known is None:
        number = array.astype(jnp.int32)
        return jnp.where((number == array) & (number >= 0) & (number < q), number, -1)
    if (wrong := known[~np.isin(known, np.arange(q))]).size:
        raise ValueError(
            f"{name} contains {wrong[0]}, but states must be integers from 0 to {q - 1}."
        )
    return cast(known, np.int32)


def check_categories(fields: Any) -> None:
    """Raise an error if concrete, infinite fields leave a unit with no possible state."""
    if (known := concrete(fields)) is None:
        return
    if at := first_index((known == -np.inf).all(axis=1) | ((known == np.inf).sum(axis=1) > 1)):
        raise ValueError(
            f"The infinite fields of unit {at[0]} leave it with no possible state. At least one of "
            "its fields must be greater than -inf, and at most one can be +inf."
        )
