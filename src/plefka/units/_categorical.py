"""Units that are in one of q categories."""

from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import xlogy
from jaxtyping import Array, Bool, Float

from .._support.arrays import as_array, by_unit, cast, concrete, first_index
from .._support.checks import check_count
from ._base import AbstractUnits
from ._clamp import NEVER, Clamp
from ._covariance_root import CovarianceRoot
from ._law import Law
from ._states import Update
from ._table import Table


class Categorical(AbstractUnits):
    """One of `q` categories, as the vector that indicates it. Fields and means are `(n, q)`.

    States are integers from 0, in samples, clamps and data, and means are probabilities. A field
    of -inf rules a state out, and +inf clamps its unit to that state.
    """

    q: int = eqx.field(static=True)

    def __init__(self, q: int) -> None:
        self.q = check_count(q, "q")

    def log_partition(self, field: Array, beta: Array) -> Array:
        """log Σ exp(field)."""
        return jax.nn.logsumexp(field, axis=-1)

    def _law(self, shape: tuple[int, ...], beta: Any) -> Law:
        return _CategoricalLaw(self, shape, beta)

    def _check(self, shape: tuple[int, ...]) -> None:
        self._check_shape(shape, (self.q,))


class _CategoricalLaw(Law):
    is_categorical: ClassVar[bool] = True
    means_rule: ClassVar[str] = "probabilities that sum to 1 for each unit"
    invalid: ClassVar[float] = -1

    def offers(self, extra: str) -> bool:
        return True

    def table(self, part: slice = slice(None)) -> Table:
        return Table(None, jnp.zeros(self.shape, self.beta.dtype)[part])

    def log_partition(self, local: Array) -> Array:
        return jax.nn.logsumexp(local, axis=1)

    def log_weights(self, columns: Array) -> Array:
        return jnp.zeros_like(columns[:, 0])

    def means(self, local: Array) -> Array:
        return jax.nn.softmax(local, axis=1)

    def local_entropy(self, local: Array, clamp: Clamp) -> Array:
        logs = jax.nn.log_softmax(local, axis=1)
        return clamp.free(-self.means(local) * logs)

    def deviation(self, local: Array) -> Array:
        """The roots of the probabilities, which `project` turns into a root of the covariance."""
        return jnp.exp(jax.nn.log_softmax(local, axis=1) / 2)

    def covariance_root(self, local: Array, clamp: Clamp) -> CovarianceRoot:
        deviation = clamp.free(self.deviation(local))
        return CovarianceRoot(deviation, *[lambda y: self.project(deviation, y)] * 2)

    def project(self, direction: Array, y: Array) -> Array:
        return y - direction * jnp.sum(direction * y, axis=1, keepdims=True)

    def fields_of(self, means: Array) -> Array:
        return jnp.log(jnp.maximum(means, 1e-30))

    def entropy(self, means: Array) -> Float[Array, ""]:
        p = jnp.where(self._is_held(means), 0, means)
        return -jnp.sum(xlogy(p, jnp.where(p == 0, 1, p)))

    def variances(self, means: Array) -> Array:
        return means[:, :, None] * (
            jnp.eye(self.shape[1], dtype=means.dtype)[None] - means[:, None]
        )

    def are_means(self, means: Any) -> Any:
        return (means >= 0).all(axis=-1) & (abs(means.sum(axis=-1) - 1) <= 1e-3)

    def saturated(self, means: Array) -> Clamp:
        return Clamp(means <= 0, jnp.zeros_like(means))

    def magnitude(self, means: Array) -> int:
        return 1

    def valid_units(self, fields: Array) -> Bool[Array, " n"]:
        return by_unit(~jnp.isnan(fields))

    @property
    def state_shape(self) -> tuple[int, ...]:
        return self.shape[:1]

    def as_columns(self, states: Any, name: str) -> Array:
        numbers = jax.lax.collapse(jnp.atleast_2d(as_numbers(states, self.shape[1], name)), 0, -1).T
        columns = jax.nn.one_hot(numbers, self.shape[1], dtype=self.beta.dtype, axis=1)
        return jnp.where(numbers[:, None] < 0, jnp.nan, columns)

    def as_states(self, columns: Array) -> Array:
        return jnp.argmax(columns, axis=1).astype(jnp.int32).T

    def clamp(self, mask: Any, values: Any, fields: Any) -> Clamp:
        n, q = self.shape
        library: Any = jnp if concrete(mask) is None or concrete(values) is None else np
        if values.ndim == 2:
            one_hot = ((values == 1).sum(axis=1) == 1) & ((values != 0).sum(axis=1) == 1)
            values = library.where(one_hot, values.argmax(axis=1), np.nan)
        chosen = library.where(mask, values, 0)
        states, known = as_numbers(chosen, q, "The clamp"), concrete(fields)
        if library is np and known is not None:
            own = known[np.arange(n), chosen.astype(int)]
            ruled_out = (own == -np.inf) | ((known.max(axis=1) == np.inf) & (own < np.inf))
            if at := first_index(np.asarray(mask) & ruled_out):
                raise ValueError(
                    f"Unit {at[0]} is held at state {chosen[at]:g}, which an infinite field rules "
                    "out. Choose another state, or make the field finite."
                )
        held = jnp.broadcast_to(jnp.asarray(mask)[:, None], self.shape)
        return Clamp(held, jnp.where(held, jax.nn.one_hot(states, q, dtype=fields.dtype), 0))

    def allows(self, clamp: Clamp) -> Bool[Array, " n"]:
        return clamp.values.sum(axis=1) == clamp.mask.all(axis=1).astype(clamp.values.dtype)

    def pinned(self, fields: Array) -> Clamp:
        chosen = fields == jnp.inf
        mask = (fields == -jnp.inf) | chosen.any(axis=1, keepdims=True)
        return Clamp(mask, chosen.astype(fields.dtype))

    def restricted(self, local: Array, clamp: Clamp) -> Array:
        return jnp.where(clamp.mask & (clamp.values == 0), NEVER, local)

    def held_fields(self, values: Array) -> Array:
        return jnp.where(values > 0, 0 * values, -jnp.inf)

    def averager(self) -> Update:
        return lambda local, _: self.means(local)


def as_numbers(states: Any, q: int, name: str) -> Array:
    """Check the numbers of categories. Traced ones that are none become -1."""
    array = as_array(states, name)
    known = concrete(array)
    if known is None:
        number = array.astype(jnp.int32)
        return jnp.where((number == array) & (number >= 0) & (number < q), number, -1)
    if (wrong := known[~np.isin(known, np.arange(q))]).size:
        raise ValueError(f"{name} holds {wrong[0]}. Number the states from 0 to {q - 1}.")
    return cast(known, np.int32)


def check_categories(fields: Any) -> None:
    """Refuse concrete fields that leave a unit no state."""
    if (known := concrete(fields)) is None:
        return
    if at := first_index((known == -np.inf).all(axis=1) | ((known == np.inf).sum(axis=1) > 1)):
        raise ValueError(
            f"The infinite fields of unit {at[0]} leave it no state. Make one field above -inf, "
            "and at most one +inf."
        )
