"""The Hessian of the Bethe free energy for spins.

Eliminating the two messages of each pair from the linearised equations leaves a symmetric system
over the spins. Its matrix is the Hessian of G with respect to the means, scaled by the standard
deviations of the spins. It depends only on each pair's correlation coefficient ρ. Its diagonal
entries are 1 + Σ ρ²/(1 - ρ²), and its other entries are -ρ/(1 - ρ²).
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from ..._fixed_point.linear import Operator, conjugate_gradients, largest, probe
from ..._support.arrays import epsilon, fixed_noise, inner
from ...operators._graph import AbstractGraph

_MAX_TRIES = 6


class Reduced(NamedTuple):
    """The Bethe Hessian scaled to a unit diagonal, on which conjugate gradients converge faster."""

    graph: AbstractGraph
    gains: Array  # the derivative of each message with respect to its cavity field
    slack: Array  # 1 - ρ² for each directed edge
    off_diagonal: Array  # minus the entries off the diagonal
    scale: Array  # one over the square root of the diagonal before scaling
    deviation: Array

    def hessian(self, y: Array) -> Array:
        return y - self.graph.into_targets(self.off_diagonal * self.graph.at_sources(y))

    def is_dominant(self) -> Bool[Array, ""]:
        """Return whether a few products prove that the Hessian is positive definite.

        Write the Hessian as I - L. If a positive vector v has |L| v < v, every eigenvalue of L lies
        between -1 and 1, and `probe` can be skipped. Power iteration looks for such a vector, and
        stops early if its Rayleigh quotient shows that there is none.
        """

        def improve(carry: tuple[Array, ...]) -> tuple[Array, ...]:
            v, tries, _, _ = carry
            inputs = self.graph.into_targets(jnp.abs(self.off_diagonal) * self.graph.at_sources(v))
            proven = jnp.all(inputs < v)
            onward = ~proven & (inner(v, v - inputs) > 0) & (tries < _MAX_TRIES)
            return inputs + v / 4, tries + 1, proven, onward

        one = jnp.ones_like(self.scale, jnp.int32, shape=())
        start: tuple[Array, ...] = (1 / self.scale, one, one < 0, one > 0)
        return jax.lax.while_loop(lambda carry: carry[-1], improve, start)[2]

    def instability(self, needed: Array) -> tuple[Bool[Array, ""], Array]:
        """Return whether the Hessian has negative curvature, and that direction as messages."""
        start = fixed_noise(self.scale) + 0.5
        saddle, descent = probe(self.hessian, start, needed & ~self.is_dominant())
        away = self.graph.at_sources(self.scale * descent.direction / (self.deviation + 0.01))
        return saddle, self.gains * away

    def invert(self, rhs: Array) -> Array:
        """Return approximately (I - J)⁻¹ rhs for the messages. JAX can transpose this function."""
        graph, gains = self.graph, self.gains

        def paired(x: Array) -> Array:
            return (x - gains * graph.reversed(x)) / self.slack

        def solve(hessian: Operator, b: Array) -> Array:
            size, b = largest(b), b / largest(b)
            tol = epsilon(b.dtype) ** 0.5 * jnp.linalg.norm(b)
            return size * conjugate_gradients(hessian, b, tol).solution

        push = self.scale * self.deviation * graph.into_targets(paired(rhs))
        y = jax.lax.custom_linear_solve(self.hessian, push, solve, symmetric=True)
        local = self.scale * y / jnp.maximum(self.deviation, epsilon(y.dtype) ** 0.5)
        return paired(rhs + gains * graph.at_sources(local))


def reduced_system(graph: AbstractGraph, gains: Array, deviation: Array) -> Reduced:
    """Return the scaled Bethe Hessian at a point.

    ρ is clipped away from ±1, so that rounding error is not mistaken for negative curvature.
    """
    size = jnp.sqrt(jnp.maximum(gains * graph.reversed(gains), 0))
    rho = jnp.sign(gains) * jnp.minimum(size, 1 - epsilon(size.dtype) ** 0.5)
    slack = 1 - rho**2
    scale = jax.lax.rsqrt(1 + graph.into_targets(rho**2 / slack))
    ends = graph.at_sources(scale)
    off_diagonal = rho / slack * ends * graph.reversed(ends)
    return Reduced(graph, gains, slack, off_diagonal, scale, deviation)
