"""Closed forms of the Weiss and TAP equations, and Plefka's condition.

They scale vectors by 1/T, never the couplings, so a batch of temperatures shares one matrix.
"""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from .._fixed_point.linear import Operator, conjugate_gradients
from .._fixed_point.problem import Point
from .._models.spins import AbstractSpinModel
from .._support.arrays import peak
from .equations import PROBE_STEPS, PROBE_TOLERANCE, MeanField, Saved, probe

# From this size, the products are most of a probe's time, and a bound that halves them pays.
_BOUND_FROM = 64


class WeissEquations(MeanField):
    """Eq. 3.10 of Peterson and Anderson."""

    model: AbstractSpinModel
    stride: ClassVar[int] = 3

    def interaction_and_pull(self, means: Array) -> tuple[Array, Array]:
        pull = self.beta * self.model._product(means)
        return -means * pull / 2, pull

    def unit_pull(self, means: Array, unit: Array) -> Array:
        return self.beta * self.model._row_product(unit, means)

    def stiffness_matrix(self, means: Array) -> Float[Array, "n n"]:
        return self.beta * self.model.to_dense().couplings

    def _stiffness(self, means: Array, saved: Saved | None = None) -> Operator:
        return lambda y: self.clamp.free(self.beta * self.model._product(y))


class SeriesEquations(MeanField):
    """The expansion from order 2 up, which can be stable where it means nothing."""

    def within_validity(self, point: Point, needed: Array) -> Bool[Array, ""]:
        # The feedback maps variances to variances, so its leading eigenvector overlaps the unit
        # variances by at least 1, and a tolerance below that makes the test exact.
        feedback, ones = self.model._feedback(point.output)
        descent = conjugate_gradients(
            lambda y: y - self.beta**2 * feedback(y), ones, 0.9, PROBE_STEPS, needed
        )
        return ~descent.indefinite


class SpinSeriesEquations(SeriesEquations):
    """The same for pairs of spins, whose feedback is diag(v) W² diag(v)."""

    model: AbstractSpinModel
    squared: AbstractSpinModel  # built once, outside the loop

    def within_validity(self, point: Point, needed: Array) -> Bool[Array, ""]:
        return super().within_validity(point, needed & ~self._is_weak(point))

    def _is_weak(self, point: Point) -> Bool[Array, ""]:
        """Whether the feedback's row sums, which bound its spectral radius, are below 1."""
        return peak((1 - point.output**2) * point.saved.reaction) < 1

    def _saved(self, means: Array, interaction: Array) -> Saved:
        # Under TAP this product is in the pull too, and the compiler computes it once.
        return Saved(interaction, self._reaction(1 - means**2))

    def _reaction(self, x: Array) -> Array:
        return self.beta**2 * self.squared._product(x)


class TAPEquations(SpinSeriesEquations):
    """Eqs. 4 and 5 of Kappen and Rodríguez."""

    @property
    def stride(self) -> int:  # type: ignore[override]
        """The more neighbours a spin has, the longer its reaction can be held."""
        return 5 if self.model.couplings.size >= 1000 * self.model.fields.size else 3

    def interaction_and_pull(self, means: Array) -> tuple[Array, Array]:
        v = 1 - means**2
        direct, reaction = self.beta * self.model._product(means), self._reaction(v)
        return -means * direct / 2 - v * reaction / 4, direct - means * reaction

    def unit_pull(self, means: Array, unit: Array) -> Array:
        reaction = self.beta * self.squared._row_product(unit, 1 - means**2)
        return self.beta * (self.model._row_product(unit, means) - means[unit] * reaction)

    def stiffness_matrix(self, means: Array) -> Float[Array, "n n"]:
        w = self.beta * self.model.to_dense().couplings
        return w + 2 * w**2 * jnp.outer(means, means) - jnp.diag(self._reaction(1 - means**2))

    def lagged(self, point: Point, before: Array, count: Any) -> tuple[Array, Array]:
        reaction = point.saved.reaction  # it changes so little that it is held

        def step(_: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            means = self._means(carry[0])
            direct = self.model.fields + self.model._product(means)
            return self.clamp.free(self.beta * direct - carry[1] * reaction), means

        x = point.x + point.step + self.clamp.free((point.output - before) * reaction)
        return jax.lax.fori_loop(1, count, step, (x, point.output))

    def is_certain(self, point: Point, needed: Array) -> Bool[Array, ""]:
        hessian = self._linearised(point.x, point.saved)[2]
        if point.x.size >= _BOUND_FROM:
            # With a = S·m, Gershgorin's theorem bounds the term 2 diag(a) W² diag(a) of SKS by
            # 2 diag(W²a²). That leaves an operator which reads one matrix rather than two, and if
            # it is positive definite, so is the Hessian.
            deviation = self._deviation(point.x)
            v = deviation**2
            diagonal = 1 + v * point.saved.reaction - 2 * self._reaction(v * point.output**2)

            def hessian(y: Array) -> Array:
                return diagonal * y - self.beta * deviation * self.model._product(deviation * y)

        needed &= self._is_weak(point)
        descent = probe(hessian, self._noise(point.x), needed)[1]
        return needed & (descent.size <= PROBE_TOLERANCE**2) & ~descent.indefinite

    def _stiffness(self, means: Array, saved: Saved | None = None) -> Operator:
        reaction = self._reaction(1 - means**2) if saved is None else saved.reaction

        def stiffness(y: Array) -> Array:
            direct = self.beta * self.model._product(y)
            return self.clamp.free(direct - reaction * y + 2 * means * self._reaction(means * y))

        return stiffness
