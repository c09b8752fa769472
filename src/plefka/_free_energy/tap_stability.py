"""The tests of stability and validity for TAP on spins, which share one loop.

With v = 1 - m², each test asks whether an operator of this form is positive definite:

    y ↦ c y - a W (a y) - b W² (b y), with W divided by T and W² squared elementwise.

| Test      | a  | b        | c                         |
|-----------|----|----------|---------------------------|
| Hessian   | √v | √(2v) m  | 1 + v W²v                 |
| Bound     | √v | 0        | 1 + v W²v - 2 W²(v m²)    |
| Validity  | 0  | v        | 1                         |

The first is the scaled Hessian of G. By Gershgorin's theorem the bound lies below it, so a point
that passes the bound is stable. The bound reads one matrix rather than two, so large models try it
first. The last test is Plefka's condition. To write all three in one form is to compile one loop of
conjugate gradients rather than three. A point skips the tests of stability if a quicker proof has
been found: for a few spins by factorising the Hessian, or once for a batch that shares its W.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._fixed_point.linear import Descent
from .._fixed_point.problem import Point, Verdict
from .._support.arrays import epsilon, fixed_noise, once
from .._support.batch_last import batch_last
from .._support.batching import with_batch_rule
from .._support.loops import repeat_while, times_to_run
from ..operators._links import Links
from . import small_tap
from .equations import PROBE_TOLERANCE, probe
from .fluctuations import VALIDITY_TOLERANCE

_BOUND_FROM = 64  # spins; from this size, the products take most of a test's time
_SHARED_FROM = 256  # spins; from this size, one test for a whole batch repays its compilation
_BOUND, _HESSIAN, _VALIDITY, _DONE = np.arange(4, dtype=np.int32)


class _Progress(NamedTuple):
    test: Array  # the next one to run
    verdict: Verdict


def examine_spins(equations: Any, point: Point, needed: Array) -> Verdict:
    """Test a solution of `SpinTAPEquations`, if `needed`."""
    beta, squared, means = equations.beta, equations.squared, point.output
    variances = 1 - means**2
    tries_bound = means.size >= _BOUND_FROM
    margin = squared.product(2 * variances * (beta * means) ** 2) if tries_bound else 0
    after_stability = jnp.where(equations._is_weak(point), _DONE, _VALIDITY)

    def run(progress: _Progress) -> _Progress:
        test, verdict = progress
        is_bound, is_hessian, is_validity = test == _BOUND, test == _HESSIAN, test == _VALIDITY
        a = jnp.sqrt(jnp.where(is_validity, 0, variances))
        b = jnp.where(is_validity, variances, jnp.where(is_bound, 0, 2**0.5) * a * means)
        c = variances * point.saved.reaction - jnp.where(is_bound, margin, 0)
        coefficients = once(
            jnp.stack([a, b * beta * equations.strength, 1 + jnp.where(is_validity, 0, c)])
        )
        needs_echo = times_to_run(is_hessian | is_validity) > 0

        def operator(y: Array) -> Array:
            a, b, c = coefficients
            # b is zero where the product is skipped, so any finite vector may take its place.
            echo = jax.lax.cond(needs_echo, lambda z: squared.product(z), lambda z: z, b * y)
            direct = a * equations.system.links.product(a * y)
            return c * y - beta * direct - b * echo

        uniform = PROBE_TOLERANCE / VALIDITY_TOLERANCE  # ones, scaled to the probe's tolerance
        start = jnp.where(is_validity, uniform, equations._noise(point.x))
        is_saddle, descent = probe(operator, start, test != _DONE)
        following = jnp.where(is_bound & ~_is_proven(descent), _HESSIAN, after_stability)
        verdict = Verdict(
            unstable=jnp.where(is_hessian, is_saddle, verdict.unstable),
            valid=~(is_validity & descent.indefinite),
            escape=jnp.where(is_hessian, descent.direction - descent.image, verdict.escape),
        )
        return _Progress(jnp.where(is_validity, _DONE, following), verdict)

    first: Any = _BOUND if tries_bound else _HESSIAN
    if equations.is_small:
        arrays = *equations.small_parameters(), means, point.saved.reaction
        first = jnp.where(batch_last(small_tap.is_stable, *arrays), after_stability, first)
    elif means.size >= _SHARED_FROM:
        limit = jnp.min((1 + variances * point.saved.reaction - margin) / (beta * variances))
        is_below = _is_below(equations.system.links, jnp.where(needed, limit, jnp.inf), means)
        first = jnp.where(is_below, after_stability, first)
    first = jnp.where(needed, first, _DONE)
    passed = Verdict(needed & False, needed | True, escape=means)  # only a saddle's escape is read
    verdict = repeat_while(
        lambda x: x.test != _DONE, run, _Progress(first, passed), is_long=True
    ).verdict
    return verdict._replace(escape=verdict.escape * jax.lax.rsqrt(variances + epsilon(means.dtype)))


def _is_below(links: Links, limit: Array, like: Array) -> Array:
    """Return whether a batch that shares its couplings has proved them to be below every limit.

    If the largest eigenvalue of W is below the least c/v of every member, they all pass the bound.
    That takes products with a single vector. Outside such a batch, the answer is false.
    """

    def for_batch(size: Any, axes: Any, links: Links, limits: Array, like: Array) -> Array:
        if jax.tree.leaves(axes[0]):
            return jnp.zeros(size, bool)
        least, start = (
            jnp.min(limits, initial=jnp.inf),
            fixed_noise(jnp.zeros_like(like, shape=like.shape[-1:])) + 0.5,
        )
        descent = probe(lambda y: least * y - links.product(y), start, jnp.isfinite(least))[1]
        return jnp.full(size, jnp.isfinite(least) & _is_proven(descent))

    return with_batch_rule(lambda _, x, __: x < -jnp.inf, for_batch, links, limit, like)


def _is_proven(descent: Descent) -> Array:
    """Return whether a probe has ruled out negative curvature, and not merely failed to find it."""
    return (descent.squared_norm <= PROBE_TOLERANCE**2) & ~descent.indefinite
