"""Closed forms of the Weiss and TAP equations, and Plefka's condition.

They scale vectors by 1/T, never the couplings, so a batch of temperatures shares one matrix.
"""

from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from .._fixed_point.linear import Operator, conjugate_gradients
from .._fixed_point.problem import Point, Verdict
from .._models.base import AbstractModel
from .._support import device
from .._support.arrays import full_precision, inner, peak
from .._support.batch_last import SMALL, batch_last
from .._support.loops import only_if
from ..operators._dense_links import DenseLinks
from ..operators._links import Links
from ..units._clamp import Clamp
from . import small_tap
from .equations import PROBE_STEPS, MeanField, Saved
from .fluctuations import VALIDITY_TOLERANCE, feedback, variance_entries
from .tap_stability import examine_spins


class WeissEquations(MeanField):
    """Eq. 3.10 of Peterson and Anderson."""

    stride: ClassVar[int] = 4

    def interaction_and_field(self, means: Array, x: Array) -> tuple[Array, Array]:
        induced = self.beta * self.system.links.product(means)
        return -means * induced / 2, induced

    def unit_field(self, means: Array, x: Array, unit: Array) -> Array:
        return self.beta * self.system.links.row_product(unit, means)

    def stiffness_matrix(self, means: Array, x: Array) -> Float[Array, "n n"]:
        if means.ndim > 1:
            return super().stiffness_matrix(means, x)
        return self.beta * self.system.couplings

    def _stiffness(self, means: Array, x: Array, saved: Saved | None = None) -> Operator:
        return lambda y: self.clamp.free(self.beta * self.system.links.product(y))


class SeriesEquations(MeanField):
    """The expansion from order 2 up, which can be stable where it means nothing."""

    strength: Any  # of all the terms beyond the first order: 1, or 0 for Weiss's equations

    def __init__(self, model: AbstractModel, beta: Array, clamp: Clamp, free_energy: Any) -> None:
        super().__init__(model, beta, clamp, free_energy)
        self.strength = 1

    def relaxed(self, flag: Array) -> Self:
        """Return Weiss's equations where the flag is true. They have no limit of validity."""
        return eqx.tree_at(lambda x: x.strength, self, 1 - flag.astype(self.beta.dtype))

    def _interaction(self, model: AbstractModel, means: Array) -> Float[Array, ""]:
        with full_precision():
            first, rest = self.free_energy._first_order_and_rest(model, means)
        return first + self.strength * rest

    def within_validity(self, point: Point, needed: Array) -> Bool[Array, ""]:
        def test() -> Array:
            passed, ones = feedback(self.system, point.output, self._root(point.x))
            descent = conjugate_gradients(
                lambda y: y - self.beta**2 * passed(y),
                ones,
                VALIDITY_TOLERANCE,
                PROBE_STEPS,
                needed,
                solves=False,
            )
            return ~descent.indefinite

        # For vectors, even its start holds several matrices a unit.
        return test() if point.x.ndim == 1 else only_if(needed, test, otherwise=needed | True)


class PairSeriesEquations(SeriesEquations):
    """The same where each pair has one coupling, so that the feedback is by W²."""

    squared: Links  # built once, outside the loop

    def __init__(self, model: AbstractModel, beta: Array, clamp: Clamp, free_energy: Any) -> None:
        super().__init__(model, beta, clamp, free_energy)
        self.squared = self.system.links.raised(2)

    def within_validity(self, point: Point, needed: Array) -> Bool[Array, ""]:
        return super().within_validity(point, needed & ~self._is_weak(point))

    def _is_weak(self, point: Point) -> Bool[Array, ""]:
        """Whether a bound on the feedback's row sums, and so on its spectral radius, is below 1."""
        v = self._deviation(point.x) ** 2
        if v.ndim > 1:  # the largest eigenvalue of a unit's covariance is at most this
            v = jnp.minimum(v.max(axis=1), 0.5) if self.law.is_categorical else v.sum(axis=1)
        return peak(v * self._reaction(v)) < 1

    def _reaction(self, x: Array) -> Array:
        return self.strength * self.beta**2 * self.squared.product(x)


class TAPEquations(PairSeriesEquations):
    """With one product by W, and one by W², for any units."""

    def interaction_and_field(self, means: Array, x: Array) -> tuple[Array, Array]:
        entries, back = jax.vjp(lambda m: variance_entries(self._law_near(x), m), means)
        direct, reaction = self.beta * self.system.links.product(means), self._reaction(entries)
        value = -inner(means, direct) / 2 - inner(entries, reaction) / 4
        return value, direct + back(reaction)[0] / 2


class SpinSeriesEquations(PairSeriesEquations):
    """For spins, each point keeps its reaction."""

    def _is_weak(self, point: Point) -> Bool[Array, ""]:
        return peak((1 - point.output**2) * point.saved.reaction) < 1

    def _saved(self, means: Array, saved: Saved) -> Saved:
        # Under TAP this product is in the induced field too, and the compiler computes it once.
        return saved._replace(reaction=self._reaction(1 - means**2))


class SpinTAPEquations(SpinSeriesEquations):
    """Eqs. 4 and 5 of Kappen and Rodríguez."""

    @property
    def is_small(self) -> bool:
        """Whether the functions of `small_tap.py` serve the model."""
        is_dense = isinstance(self.system.links, DenseLinks)
        return is_dense and self.system.fields.size <= SMALL and not device.is_accelerator()

    def small_parameters(self) -> tuple[Array, Array, Array]:
        """Return the first three arguments of the functions of `small_tap.py`."""
        return self.system.couplings, self.beta, jnp.asarray(self.strength, self.beta.dtype)

    @property
    def stride(self) -> int:  # type: ignore[override]
        """The more neighbours a spin has, the longer its reaction can be held."""
        if self.is_small:
            return 21  # its lagged steps renew the reaction, and cost little beside a tested one
        return 4 if self.system.links.size >= 16 * self.system.fields.size else 3

    def interaction_and_field(self, means: Array, x: Array) -> tuple[Array, Array]:
        v = 1 - means**2
        direct, reaction = self.beta * self.system.links.product(means), self._reaction(v)
        return -means * direct / 2 - v * reaction / 4, direct - means * reaction

    def unit_field(self, means: Array, x: Array, unit: Array) -> Array:
        reaction = self.beta * self.squared.row_product(unit, 1 - means**2)
        return self.beta * (self.system.links.row_product(unit, means) - means[unit] * reaction)

    def stiffness_matrix(self, means: Array, x: Array) -> Float[Array, "n n"]:
        w = self.beta * self.system.couplings
        return w + 2 * w**2 * jnp.outer(means, means) - jnp.diag(self._reaction(1 - means**2))

    def lag(self, point: Point, before: Array) -> Array:
        return self.clamp.free((point.output - before) * point.saved.reaction)

    def lagged_steps(self, point: Point, x: Array, count: Array) -> tuple[Array, Array]:
        if self.is_small:
            model = *self.small_parameters(), self.system.fields, self.clamp
            return batch_last(small_tap.lagged_steps, *model, x, point.output, count)
        reaction = point.saved.reaction  # it changes so little that it is held

        def step(_: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            means = self._means(carry[0])
            direct = self.system.fields + self.system.links.product(means)
            return self.clamp.free(self.beta * direct - carry[1] * reaction), means

        return jax.lax.fori_loop(0, count, step, (x, point.output))

    def examine(self, point: Point, needed: Array) -> Verdict:
        return examine_spins(self, point, needed)

    def _stiffness(self, means: Array, x: Array, saved: Saved | None = None) -> Operator:
        reaction = self._reaction(1 - means**2) if saved is None else saved.reaction

        def stiffness(y: Array) -> Array:
            direct = self.beta * self.system.links.product(y)
            return self.clamp.free(direct - reaction * y + 2 * means * self._reaction(means * y))

        return stiffness
