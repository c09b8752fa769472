"""The linearised messages, with each pair's two eliminated: a symmetric system over the spins.

It is G's Hessian by the means, scaled by their deviations, and depends only on each pair's
correlation coefficient ρ. Its diagonal is 1 + Σ ρ²/(1 - ρ²), and its other entries -ρ/(1 - ρ²).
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
    """That system, scaled to a unit diagonal, which saves conjugate gradients some steps."""

    graph: AbstractGraph
    gains: Array  # the derivative of each message by its cavity field
    slack: Array  # 1 - ρ² for each arc
    links: Array  # minus the entries off the diagonal
    scale: Array  # one over the root of the diagonal as it was
    deviation: Array

    def hessian(self, y: Array) -> Array:
        return y - self.graph.into_targets(self.links * self.graph.at_sources(y))

    def is_dominant(self) -> Bool[Array, ""]:
        """Whether a few products prove the Hessian positive definite, and so spare the probe.

        A positive v with |links| v < v puts every eigenvalue of the links within ±1. Power
        iteration looks for one, until its Rayleigh quotient shows that there is none.
        """

        def improve(carry: tuple[Array, ...]) -> tuple[Array, ...]:
            v, tries, _, _ = carry
            inputs = self.graph.into_targets(jnp.abs(self.links) * self.graph.at_sources(v))
            proven = jnp.all(inputs < v)
            onward = ~proven & (inner(v, v - inputs) > 0) & (tries < _MAX_TRIES)
            return inputs + v / 4, tries + 1, proven, onward

        one = jnp.ones_like(self.scale, jnp.int32, shape=())
        start: tuple[Array, ...] = (1 / self.scale, one, one < 0, one > 0)
        return jax.lax.while_loop(lambda carry: carry[-1], improve, start)[2]

    def instability(self, needed: Array) -> tuple[Bool[Array, ""], Array]:
        """Whether the Hessian has negative curvature, and messages that lead that way."""
        start = fixed_noise(self.scale) + 0.5
        saddle, descent = probe(self.hessian, start, needed & ~self.is_dominant())
        away = self.graph.at_sources(self.scale * descent.direction / (self.deviation + 0.01))
        return saddle, self.gains * away

    def invert(self, rhs: Array) -> Array:
        """Roughly (I - J)⁻¹ rhs for the messages. It is linear, so it can be transposed."""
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
    """The system at a point. A clip on ρ keeps rounding from passing for negative curvature."""
    size = jnp.sqrt(jnp.maximum(gains * graph.reversed(gains), 0))
    rho = jnp.sign(gains) * jnp.minimum(size, 1 - epsilon(size.dtype) ** 0.5)
    slack = 1 - rho**2
    scale = jax.lax.rsqrt(1 + graph.into_targets(rho**2 / slack))
    ends = graph.at_sources(scale)
    links = rho / slack * ends * graph.reversed(ends)
    return Reduced(graph, gains, slack, links, scale, deviation)
