"""Closed forms of the Weiss and TAP equations, for any units that are coupled in pairs."""

import functools
from typing import Any, ClassVar

import jax
from jaxtyping import Array, Bool, Float

from .._fixed_point.linear import Operator
from .._fixed_point.problem import Point
from .._models.model import AbstractModel
from .._support.arrays import inner
from ..operators import AbstractOperator
from ..units._clamp import Clamp
from .fluctuations import covariance_map, meets_plefka_condition, variance_entries
from .mean_field import MeanField, Terms


class WeissEquations(MeanField):
    """The naive mean-field equations, with f = Wm/T (Peterson and Anderson, eq. 3.10)."""

    n_lagged: ClassVar[int] = 4

    def __init__(self, model: AbstractModel, beta: Array, clamp: Clamp) -> None:
        super().__init__(model, beta, clamp, None, has_limits=False)

    def interaction_and_field(self, means: Array, x: Array) -> tuple[Array, Array]:
        induced = self.beta * self.operator.multiply(means)
        return -means * induced / 2, induced

    def unit_field(self, means: Array, x: Array, unit: Array) -> Array:
        return self.beta * self.operator.multiply_row(unit, means)

    def stiffness_matrix(self, means: Array, x: Array) -> Float[Array, "n n"]:
        if means.ndim > 1:
            return super().stiffness_matrix(means, x)
        return self.beta * self.model.as_matrix()

    def _stiffness(self, means: Array, x: Array, saved: Terms | None = None) -> Operator:
        return lambda y: self.clamp.free(self.beta * self.operator.multiply(y))


class TAPEquations(MeanField):
    """The TAP equations for any units that are coupled in pairs.

    An evaluation takes one product with W and one with its elementwise square. If the couplings are
    blocks, a call of the operator's `field_covariances` replaces the second product.
    """

    squared: AbstractOperator | None  # built once, outside the loop; None for blocks

    def __init__(self, model: AbstractModel, beta: Array, clamp: Clamp) -> None:
        super().__init__(model, beta, clamp, None, has_limits=True)
        self.squared = None if self.operator.block_shape else self.operator.raised(2)

    def interaction_and_field(self, means: Array, x: Array) -> tuple[Array, Array]:
        units, hint = self.model.units, self.hint(x)
        variances: Any = units.variances_of
        passed: Any = covariance_map(self.operator)
        if self.squared is not None:
            variances, passed = functools.partial(variance_entries, units), self.squared.multiply
        entries, back = jax.vjp(lambda m: variances(m, self.base_beta, hint), means)
        direct = self.beta * self.operator.multiply(means)
        reaction = self.strength * self.beta**2 * passed(entries)
        value = -inner(means, direct) / 2 - inner(entries, reaction) / 4
        return value, direct + back(reaction)[0] / 2

    def within_validity(self, point: Point, needed: Array) -> Bool[Array, ""]:
        root, needed = self._root(point.x), needed & (self.strength == 1)
        return meets_plefka_condition(self.model, point.output, root, self.beta, needed)
