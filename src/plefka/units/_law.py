"""Independent units at a temperature: all that mean-field theory asks of them."""

import dataclasses
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from .._fixed_point.implicit import stop_gradient
from .._support.arrays import aligned, by_unit, epsilon, peak
from .._support.linalg import small_roots
from . import _inverse
from ._clamp import Clamp
from ._covariance_root import CovarianceRoot, blocks_of, times
from ._states import AbstractStates, traced_once


class Law(AbstractStates):
    """By autodiff of the units' `log_partition`. Subclasses give closed forms.

    Local fields are in units of T, and have the shape of the means.
    """

    held: Any = None  # a clamp's mask: a mean alone does not tell that its unit has no variance
    near: Any = None  # local fields that have about the means which will be asked about
    is_at: bool = eqx.field(static=True, default=False)  # whether they have just those means

    is_spin: ClassVar[bool] = False
    is_categorical: ClassVar[bool] = False
    means_rule: ClassVar[str] = "means that the units can have"

    def tempered(self, beta: Array) -> Self:
        """With the temperature divided by beta."""
        return dataclasses.replace(self, beta=self.beta * beta)

    def around(self, held: Array | None, near: Array | None = None, is_at: bool = False) -> Self:
        """With these entries held, and a start for the search for fields."""
        return dataclasses.replace(self, held=held, near=near, is_at=is_at)

    # In given local fields.

    @traced_once
    def log_partition(self, local: Array) -> Float[Array, " n"]:
        return self._each(self.units.log_partition, local)

    def clamped_log_partition(self, local: Array, clamp: Clamp) -> Float[Array, " n"]:
        """The same over the states that obey a clamp."""
        held = _by_units(clamp.values * local) + self.held_weights(clamp.values)
        free = self.log_partition(self.restricted(local, clamp))
        return jnp.where(by_unit(clamp.mask), held, free)

    @traced_once
    def means(self, local: Array) -> Array:
        if (table := self.table()) is None:
            total, pull = jax.vjp(self.log_partition, local)
            (slopes,) = pull(jnp.ones_like(total))
            # Just short of an overflow, the slope of log(cosh x) is flushed to zero. That puts its
            # tangent above the function at a field of zero, which no convex one allows.
            excess = total - _by_units(local * slopes) - self.log_partition(jnp.zeros_like(local))
            return jnp.where(aligned(excess > 1 + jnp.abs(total) / 100, local), jnp.nan, slopes)
        # About the likeliest state, derivatives keep their digits in saturation.
        logits = table.logits(local)
        centre = jax.lax.stop_gradient(table.pick(jnp.argmax(logits, axis=1)))
        centred = table._replace(states=table.states - centre[:, None])
        return centre + centred.average(jax.nn.softmax(logits, axis=1))

    def local_entropy(self, local: Array, clamp: Clamp) -> Array:
        """Each entry's share of the entropy plus the mean own log-weight."""
        total = self.clamped_log_partition(local, clamp)
        return aligned(total, local) / local[0].size - local * clamp.impose(self.means(local))

    def deviation(self, local: Array) -> Array:
        """Each entry's standard deviation."""
        blocks = self._covariances(local)
        variances = blocks if local.ndim == 1 else jnp.diagonal(blocks, 0, 1, 2)
        return jnp.where(variances <= 0, 0, jnp.sqrt(jnp.where(variances <= 0, 1, variances)))

    def covariance_root(self, local: Array, clamp: Clamp) -> CovarianceRoot:
        deviation = clamp.free(self.deviation(local))
        if local.ndim == 1:
            return CovarianceRoot(deviation)
        scale = deviation[:, :, None] * deviation[:, None]
        correlations = jnp.where(scale > 0, self._covariances(local), 0)
        correlations /= jnp.where(scale > 0, scale, 1)
        roots = small_roots(jnp.where(jnp.eye(local.shape[1], dtype=bool)[None], 1, correlations))
        return CovarianceRoot(deviation, lambda y: times(roots, y), lambda y: times(roots.mT, y))

    def project(self, direction: Array, y: Array) -> Array:
        """y, less its part along `direction` within each unit whose means have a fixed sum."""
        return y

    # At given means.

    @traced_once
    def fields_of(self, means: Array) -> Array:
        """An inverse of `means`, kept finite."""
        floor = self._floor(means)
        return _inverse.differentiable(lambda x: self._gap(x, means), self._search(means), floor)

    def entropy(self, means: Array) -> Float[Array, ""]:
        """The Legendre transform of `log_partition`."""
        local = self.fields_of(means)
        total = self.clamped_log_partition(local, self.saturated(means)).sum()
        return total - jnp.sum(local * means)

    def variances(self, means: Array) -> Float[Array, " n *d_d"]:
        """Each unit's variance, or for vectors its covariance matrix."""
        blocks = self._covariances(self.fields_of(means))
        return jnp.where(aligned(self._is_held(means), blocks), 0, blocks)

    def cumulants(self, means: Array, order: int) -> list[Array]:
        """Of scalar units: the variance v, and then κ₃/v to κ_order/v, which stay finite."""
        local, table = self.fields_of(means), self.table()
        if table is not None:
            found = table.cumulants(local, order)
        else:
            derivatives = [self.means]
            for _ in range(1, order):
                derivatives.append(jax.grad(lambda x, last=derivatives[-1]: last(x).sum()))
            found = [derivative(local) for derivative in derivatives[1:]]
        v, *higher = (jnp.where(self._is_held(means), 0, x) for x in found)
        return [v, *(x / jnp.maximum(v, self._floor(means)) for x in higher)]

    @traced_once
    def are_means(self, means: Any) -> Any:
        """For each unit, whether it can have these means."""
        means = jnp.asarray(means, self.beta.dtype)
        gap = _inverse.lengths(self._gap(self._search(means), means))
        return gap <= epsilon(means.dtype) ** 0.5 * (1 + _inverse.lengths(means))

    def saturated(self, means: Array) -> Clamp:
        """The entries that no finite field gives."""
        held = self._is_held(means)
        return Clamp(held, jnp.where(held, means, 0))

    def magnitude(self, means: Array) -> Any:
        """What a change of the means is measured against."""
        return jnp.maximum(peak(means), 1)

    # The units as a whole.

    def uniform_field(self, like: Array) -> Array:
        """The change of the fields that the magnetisation answers to."""
        return jnp.ones_like(like) if like.ndim == 1 else jnp.zeros_like(like).at[:, 0].set(1)

    def tail_variances(self) -> Array | None:
        """Each unit's variance in an infinite field, if it is known that some have one."""
        return None

    @traced_once
    def valid_units(self, fields: Array) -> Bool[Array, " n"]:
        """Whether the parameters and the fields are sound."""
        zero, arrays = jnp.zeros_like(fields), eqx.filter(self.units, eqx.is_inexact_array)
        sound = jnp.isfinite(self.log_partition(zero)) & by_unit(jnp.isfinite(fields))
        for array in jax.tree.leaves(arrays):
            sound &= jnp.all(jnp.isfinite(array))
        return sound

    @traced_once
    def _covariances(self, local: Array) -> Array:
        return blocks_of(jax.linearize(self.means, local)[1], local)

    def _is_held(self, like: Array) -> Array:
        return jnp.zeros_like(like, bool) if self.held is None else self.held

    def _gap(self, local: Array, means: Array) -> Array:
        return jnp.where(self._is_held(means), local, self.means(local) - means)

    def _floor(self, means: Array) -> Float[Array, " n"]:
        """The variance that is rounding. By autodiff it is a difference of second moments."""
        eps = epsilon(means.dtype) ** (2 if self.offers("states") else 1)
        least = float(jnp.finfo(means.dtype).tiny) ** 0.3  # whose inverse can be cubed
        return eps * _inverse.lengths(jax.lax.stop_gradient(means)) ** 2 + least

    def _search(self, means: Array) -> Array:
        if self.is_at:
            return self.near
        law, goal = stop_gradient((self, means))
        start = jnp.zeros_like(goal) + (0 if law.near is None else law.near)
        tol = 4 * epsilon(goal.dtype) * _inverse.lengths(jnp.abs(goal) + law.deviation(start))
        return _inverse.search(lambda x: law._gap(x, goal), start, tol, law._floor(goal))


def _by_units(x: Array) -> Array:
    return x if x.ndim == 1 else x.sum(axis=1)
