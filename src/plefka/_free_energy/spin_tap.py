"""TAP for spins that are coupled in pairs: the default solve, and so the most tuned one.

The means come from `MeanField.means_at`, as for any units. Only `_small_lagged_steps`, which
serves models of a few spins, applies tanh and the clamp itself.

The tests of stability and validity share one loop. With v = 1 - m², each test asks whether an
operator of this form is positive definite:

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
from jaxtyping import Array, Bool, Float

from .._fixed_point.linear import PROBE_TOLERANCE, Descent, Operator, probe
from .._fixed_point.problem import Point, Verdict
from .._models.model import AbstractModel
from .._support import device
from .._support.arrays import epsilon, fixed_noise, once, peak
from .._support.batch_last import SMALL, batch_last
from .._support.batching import repeat_while, times_to_run, with_batch_rule
from ..operators import AbstractOperator
from ..units._clamp import Clamp
from .fluctuations import VALIDITY_TOLERANCE
from .mean_field import MeanField, Terms

_BOUND_FROM = 64  # spins; from this size, the products take most of a test's time
_SHARED_FROM = 256  # spins; from this size, one test for a whole batch repays its compilation
_BOUND, _HESSIAN, _VALIDITY, _DONE = np.arange(4, dtype=np.int32)


class SpinTAPEquations(MeanField):
    """The field f = Wm - m W²(1 - m²), with W over T: eqs. 4 and 5 of Kappen and Rodríguez."""

    squared: AbstractOperator  # built once, outside the loop

    def __init__(self, model: AbstractModel, beta: Array, clamp: Clamp) -> None:
        super().__init__(model, beta, clamp, None, has_limits=True)
        self.squared = self.operator.raised(2)

    @property
    def is_small(self) -> bool:
        """Whether the model suits the two functions for a few spins, at the end of this file."""
        has_matrix = self.operator.stored_matrix is not None
        return has_matrix and self.fields.size <= SMALL and not device.is_accelerator()

    def small_parameters(self) -> tuple[Array, Array, Array]:
        """Return the first three arguments of those two functions."""
        return self.operator.stored_matrix, self.beta, jnp.asarray(self.strength, self.beta.dtype)

    @property
    def stride(self) -> int:  # type: ignore[override]
        """The more neighbours a spin has, the longer its reaction can be held."""
        if self.is_small:
            return 33  # its lagged steps renew the reaction, and cost little beside a tested one
        return 4 if self.model.product_cost >= 16 * self.fields.size else 3

    def interaction_and_field(self, means: Array, x: Array) -> tuple[Array, Array]:
        v = 1 - means**2
        direct, reaction = self.beta * self.operator.multiply(means), self._reaction(v)
        return -means * direct / 2 - v * reaction / 4, direct - means * reaction

    def unit_field(self, means: Array, x: Array, unit: Array) -> Array:
        reaction = self.beta * self.squared.multiply_row(unit, 1 - means**2)
        return self.beta * (self.operator.multiply_row(unit, means) - means[unit] * reaction)

    def stiffness_matrix(self, means: Array, x: Array) -> Float[Array, "n n"]:
        w = self.beta * self.model.as_matrix()
        return w + 2 * w**2 * jnp.outer(means, means) - jnp.diag(self._reaction(1 - means**2))

    def lag(self, point: Point, before: Array) -> Array:
        return self.clamp.free((point.output - before) * point.saved.reaction)

    def lagged_steps(self, point: Point, x: Array, count: Array) -> tuple[Array, Array]:
        if self.is_small:
            model = *self.small_parameters(), self.fields, self.clamp
            return batch_last(_small_lagged_steps, *model, x, point.output, count)
        reaction = point.saved.reaction  # it changes so little that it is held

        def step(_: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            means = self.means_at(carry[0])
            direct = self.fields + self.operator.multiply(means)
            return self.clamp.free(self.beta * direct - carry[1] * reaction), means

        return jax.lax.fori_loop(0, count, step, (x, point.output))

    def examine(self, point: Point, needed: Array) -> Verdict:
        return _examine(self, point, needed)

    def _reaction(self, x: Array) -> Array:
        return self.strength * self.beta**2 * self.squared.multiply(x)

    def _terms(self, means: Array, interaction: Array) -> Terms:
        # This product is in the field too, and the compiler computes it once.
        return Terms(interaction, self._reaction(1 - means**2))

    def _stiffness(self, means: Array, x: Array, saved: Terms | None = None) -> Operator:
        reaction = self._reaction(1 - means**2) if saved is None else saved.reaction

        def stiffness(y: Array) -> Array:
            direct = self.beta * self.operator.multiply(y)
            return self.clamp.free(direct - reaction * y + 2 * means * self._reaction(means * y))

        return stiffness


class _Progress(NamedTuple):
    test: Array  # the next one to run
    verdict: Verdict


def _examine(equations: SpinTAPEquations, point: Point, needed: Array) -> Verdict:
    """Test a solution for stability and validity, if `needed`."""
    beta, squared, means = equations.beta, equations.squared, point.output
    variances = 1 - means**2
    tries_bound = means.size >= _BOUND_FROM
    margin = squared.multiply(2 * variances * (beta * means) ** 2) if tries_bound else 0
    # The row sums of diag(v) W² diag(v) bound its spectral radius, which often settles validity.
    after_stability = jnp.where(peak(variances * point.saved.reaction) < 1, _DONE, _VALIDITY)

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
            echo = jax.lax.cond(needs_echo, lambda z: squared.multiply(z), lambda z: z, b * y)
            direct = a * equations.operator.multiply(a * y)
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
        first = jnp.where(batch_last(_small_is_stable, *arrays), after_stability, first)
    elif means.size >= _SHARED_FROM:
        limit = jnp.min((1 + variances * point.saved.reaction - margin) / (beta * variances))
        is_below = _is_below(equations.operator, jnp.where(needed, limit, jnp.inf), means)
        first = jnp.where(is_below, after_stability, first)
    first = jnp.where(needed, first, _DONE)
    passed = Verdict(needed & False, needed | True, escape=means)  # only a saddle's escape is read
    verdict = repeat_while(
        lambda x: x.test != _DONE, run, _Progress(first, passed), is_long=True
    ).verdict
    return verdict._replace(escape=verdict.escape * jax.lax.rsqrt(variances + epsilon(means.dtype)))


def _is_below(operator: AbstractOperator, limit: Array, like: Array) -> Array:
    """Return whether a batch that shares its couplings has proved them to be below every limit.

    If the largest eigenvalue of W is below the least c/v of every member, they all pass the bound.
    That takes products with a single vector. Outside such a batch, the answer is false.
    """

    def for_batch(
        size: Any, axes: Any, operator: AbstractOperator, limits: Array, like: Array
    ) -> Array:
        if jax.tree.leaves(axes[0]):
            return jnp.zeros(size, bool)
        least, start = (
            jnp.min(limits, initial=jnp.inf),
            fixed_noise(jnp.zeros_like(like, shape=like.shape[-1:])) + 0.5,
        )
        descent = probe(lambda y: least * y - operator.multiply(y), start, jnp.isfinite(least))[1]
        return jnp.full(size, jnp.isfinite(least) & _is_proven(descent))

    return with_batch_rule(lambda _, x, __: x < -jnp.inf, for_batch, operator, limit, like)


def _is_proven(descent: Descent) -> Array:
    """Return whether a probe has ruled out negative curvature, and not merely failed to find it."""
    return (descent.squared_norm <= PROBE_TOLERANCE**2) & ~descent.indefinite


# The arrays of a model of a few spins are too short to fill a processor's vector lanes. The two
# functions below therefore take any number of batch axes at the end of each array, and `batch_last`
# puts the axis of a `vmap` there.


def _small_lagged_steps(
    couplings: Float[Array, "n n *batch"],
    beta: Array,
    strength: Array,
    fields: Array,
    clamp: Clamp,
    x: Array,
    before: Array,
    count: Array,
) -> tuple[Array, Array]:
    """Take an even `count` of steps from x. Return the state, and the means of the step before."""
    beta, echo, n = beta[None], (beta * strength)[None], len(x)

    def step(x: Array, before: Array) -> tuple[Array, Array]:
        means = once(clamp.impose(jnp.tanh(x)))
        rows = ((couplings[k], means[None, k]) for k in range(n))
        induced = sum(w * (m - echo * before * w * (1 - m**2)) for w, m in rows)
        return once(clamp.free(beta * (fields + induced))), means

    # Two steps at a time end in the arrays that they began in, which spares XLA a copy of each.
    pairs = count.max() // 2
    carry = tuple(jnp.broadcast_arrays(x, before, couplings[0], echo, fields, *clamp)[:2])
    return jax.lax.fori_loop(0, pairs, lambda _, carry: step(*step(*carry)), carry)


def _small_is_stable(
    couplings: Float[Array, "n n *batch"],
    beta: Array,
    strength: Array,
    means: Array,
    reaction: Array,
) -> Bool[Array, " *batch"]:
    """Return whether the scaled Hessian has a Cholesky factor, and so is positive definite."""
    n, beta, variances = len(means), beta[None], 1 - means**2
    deviations, diagonal = jnp.sqrt(variances), 1 + variances * reaction
    units = jax.lax.broadcasted_iota(jnp.int32, means.shape, 0)

    def add_row(k: Array, factor: Array) -> Array:
        def entry(x: Array, axis: int = 0) -> Array:
            return jax.lax.dynamic_slice_in_dim(x, k, 1, axis, allow_negative_indices=False)

        w = beta * entry(couplings)[0]
        links = (
            entry(deviations) * w * (1 + 2 * strength[None] * w * entry(means) * means) * deviations
        )
        row = jnp.where(units == k, diagonal, -links) - sum(factor * entry(factor, 1))
        row = once(row)
        row = row * jax.lax.rsqrt(entry(row))  # NaN from the first pivot that is not positive
        return jax.lax.dynamic_update_slice_in_dim(factor, row[None], k, 0)

    shapes = (x.shape for x in (couplings[0], beta, strength[None], diagonal))
    factor = jnp.zeros_like(means, shape=(n, *jnp.broadcast_shapes(*shapes)))
    return jax.lax.fori_loop(0, n, add_row, factor)[-1, -1] > 0
