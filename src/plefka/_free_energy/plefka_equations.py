"""Closed forms of the Weiss and TAP equations, and Plefka's condition.

They scale vectors by 1/T, never the couplings, so a batch of temperatures shares one matrix.
"""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from .._arrays import inner, when
from .._fixed_point.linear import conjugate_gradients
from .._fixed_point.problem import AbstractProblem, Point
from .._models.spins import AbstractSpinModel
from .equations import PROBE_STEPS, PROBE_TOLERANCE, MeanField

# From this size, reading W and W² in each step is bound by memory, and lagging W² pays.
_LAG_FROM = 1000


class WeissEquations(MeanField):
    """Eq. 3.10 of Peterson and Anderson."""

    model: AbstractSpinModel

    def interaction_and_pull(self, means: Array) -> tuple[Array, Array]:
        pull = self.beta * self.model._product(means)
        return -inner(means, pull) / 2, pull

    def unit_pull(self, means: Array, unit: Array) -> Array:
        return self.beta * self.model._row_product(unit, means)

    def stiffness_matrix(self, means: Array) -> Float[Array, "n n"]:
        return self.beta * self.model.to_dense().couplings


class SeriesEquations(MeanField):
    """The expansion from order 2 up, which can be stable where it means nothing."""

    def within_validity(self, point: Point, *, needed: Any = True) -> Bool[Array, ""]:
        # The feedback maps variances to variances, so its leading eigenvector overlaps the unit
        # variances by at least 1, and a tolerance below that makes the test exact.
        feedback, ones = self.model._feedback(point.output)
        start = jnp.where(needed, ones, 0)
        probe = conjugate_gradients(
            lambda y: y - self.beta**2 * feedback(y), start, 0.9, PROBE_STEPS
        )
        return ~probe.indefinite


class SpinSeriesEquations(SeriesEquations):
    """The same for pairs of spins, whose feedback is diag(v) W² diag(v)."""

    model: AbstractSpinModel
    squared: AbstractSpinModel  # built once, outside the loop

    def evaluate(self, x: Array) -> Point:
        # Under TAP this product is in the pull too, and the compiler computes it once.
        return super().evaluate(x)._replace(saved=self._reaction(1 - self._means(x) ** 2))

    def within_validity(self, point: Point, *, needed: Any = True) -> Bool[Array, ""]:
        row_sums = (1 - point.output**2) * point.saved  # which bound the spectral radius
        return super().within_validity(point, needed=jnp.max(row_sums) >= 1)

    def _reaction(self, x: Array) -> Array:
        return self.beta**2 * self.squared._product(x)


class TAPEquations(SpinSeriesEquations):
    """Eqs. 4 and 5 of Kappen and Rodríguez."""

    def interaction_and_pull(self, means: Array) -> tuple[Array, Array]:
        v = 1 - means**2
        direct, reaction = self.beta * self.model._product(means), self._reaction(v)
        return -inner(means, direct) / 2 - inner(v, reaction) / 4, direct - means * reaction

    def unit_pull(self, means: Array, unit: Array) -> Array:
        reaction = self.beta * self.squared._row_product(unit, 1 - means**2)
        return self.beta * (self.model._row_product(unit, means) - means[unit] * reaction)

    def stiffness_matrix(self, means: Array) -> Float[Array, "n n"]:
        w = self.beta * self.model.to_dense().couplings
        return w + 2 * w**2 * jnp.outer(means, means) - jnp.diag(self._reaction(1 - means**2))

    def surrogate(self, x: Array) -> AbstractProblem | None:
        if x.size < _LAG_FROM:
            return None
        reaction = self._reaction(1 - self._means(x) ** 2)
        return _LaggedTAP(self.model, self.beta, self.clamp, self.free_energy, reaction)

    def instability(self, point: Point, *, needed: Any = True) -> tuple[Bool[Array, ""], Array]:
        if point.x.size < _LAG_FROM:
            return super().instability(point)
        # With a = S·m, Gershgorin's theorem bounds the term 2 diag(a) W² diag(a) of SKS by
        # 2 diag(W²a²). That leaves an operator which reads one matrix rather than two, and if
        # it is positive definite, so is the Hessian.
        deviation = self._deviation(point.x)
        v = deviation**2
        diagonal = 1 + v * point.saved - 2 * self._reaction(v * point.output**2)

        def lower_bound(y: Array) -> Array:
            return diagonal * y - self.beta * deviation * self.model._product(deviation * y)

        quick = conjugate_gradients(lower_bound, self._probe(point.x), PROBE_TOLERANCE, PROBE_STEPS)
        return when(
            ~(quick.size <= PROBE_TOLERANCE**2),
            lambda needed: MeanField.instability(self, point, needed=needed),
            (jnp.zeros_like(quick.indefinite), jnp.ones_like(point.x)),
        )


class _LaggedTAP(MeanField):
    """TAP with the reaction W²v held at an earlier value."""

    reaction: Float[Array, " n"]

    def interaction_and_pull(self, means: Array) -> tuple[Array, Array]:
        pull = self.beta * self.model._product(means) - means * self.reaction
        return -inner(means, pull) / 2, pull
