"""TAP for spins that are coupled in pairs. This is the default solve, so it is the most optimised.

The means come from `MeanField.means_at`, as for any units. The exception is `_small_lagged_steps`,
for models of a few spins, which applies tanh and the clamp itself. In this module, `reaction` is
the coefficient W²v of the Onsager reaction term, where v = 1 - m².

The tests of stability and validity share one loop. Each test checks whether an operator of this
form is positive definite:

    y ↦ c y - a W (a y) - b W² (b y), with W divided by T and W² squared elementwise.

| Test      | a  | b        | c                         |
|-----------|----|----------|---------------------------|
| Hessian   | √v | √(2v) m  | 1 + v W²v                 |
| Bound     | √v | 0        | 1 + v W²v - 2 W²(v m²)    |
| Validity  | 0  | v        | 1                         |

The first operator is the scaled Hessian of G. By Gershgorin's theorem the second is a lower bound
on it, so a point that passes the second test is stable. The bound reads one matrix instead of two,
so it is tried first on large models. The last test is Plefka's condition. Because all three have
one form, only one loop of conjugate gradients is compiled.

The stability tests are skipped if stability has been proved in a quicker way. For a few spins, that
is a Cholesky factorisation of the Hessian. For a batch that shares its W, it is a single test for
the whole batch.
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

_BOUND_FROM = 64  # From this many spins, the matrix products take most of a test's time.
_SHARED_FROM = 256  # From this many spins, one test for a whole batch is worth its compile time.
_BOUND, _HESSIAN, _VALIDITY, _DONE = np.arange(4, dtype=np.int32)


class SpinTAPEquations(MeanField):
    """The TAP equations for spins (Kappen and Rodríguez, eqs. 4 and 5).

    The field is f = Wm - m W²(1 - m²), with W divided by T.
    """

    squared: AbstractOperator  # built once, outside the loop

    def __init__(self, model: AbstractModel, beta: Array, clamp: Clamp) -> None:
        super().__init__(model, beta, clamp, None, has_limits=True)
        self.squared = self.operator.raised(2)

    @property
    def is_small(self) -> bool:
        """A flag that says whether to use `_small_lagged_steps` and `_small_is_stable`."""
        has_matrix = self.operator.stored_matrix is not None
        return has_matrix and self.fields.size <= SMALL and not device.is_accelerator()

    def small_parameters(self) -> tuple[Array, Array, Array]:
        """Return the first three arguments of `_small_lagged_steps` and `_small_is_stable`."""
        return self.operator.stored_matrix, self.beta, jnp.asarray(self.strength, self.beta.dtype)

    @property
    def n_lagged(self) -> int:  # type: ignore[override]
        """The number of lagged steps per solver step.

        The Onsager coefficient is kept fixed during these steps. It changes more slowly when spins
        have more neighbours, so denser models take more steps.
        """
        if self.is_small:
            # For small models, lagged steps update the Onsager coefficient, and cost much less than
            # a full evaluation.
            return 33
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
        reaction = point.saved.reaction  # This changes so slowly that it can be kept fixed.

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
        # The field needs the same product, and the compiler computes it only once.
        return Terms(interaction, self._reaction(1 - means**2))

    def _stiffness(self, means: Array, x: Array, saved: Terms | None = None) -> Operator:
        reaction = self._reaction(1 - means**2) if saved is None else saved.reaction

        def stiffness(y: Array) -> Array:
            direct = self.beta * self.operator.multiply(y)
            return self.clamp.free(direct - reaction * y + 2 * means * self._reaction(means * y))

        return stiffness


class _Progress(NamedTuple):
    test: Array  # the next test to run
    verdict: Verdict


def _examine(equations: SpinTAPEquations, point: Point, needed: Array) -> Verdict:
    """Test a solution for stability and validity. The tests are skipped if `needed` is false."""
    beta, squared, means = equations.beta, equations.squared, point.output
    variances = 1 - means**2
    tries_bound = means.size >= _BOUND_FROM
    margin = squared.multiply(2 * variances * (beta * means) ** 2) if tries_bound else 0
    # The row sums of diag(v) W² diag(v) bound its spectral radius, which often proves validity.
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
        needs_squared = times_to_run(is_hessian | is_validity) > 0

        def operator(y: Array) -> Array:
            a, b, c = coefficients
            # b is zero where the product is skipped, so any finite vector may take its place.
            second = jax.lax.cond(needs_squared, lambda z: squared.multiply(z), lambda z: z, b * y)
            direct = a * equations.operator.multiply(a * y)
            return c * y - beta * direct - b * second

        # The validity test starts from a vector of ones, rescaled for the tolerance of `probe`.
        uniform = PROBE_TOLERANCE / VALIDITY_TOLERANCE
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
    # The flags are made from `needed` so that they are arrays of its type, as the loop requires.
    # `escape` is a placeholder, because it is read only at a saddle.
    passed = Verdict(unstable=needed & False, valid=needed | True, escape=means)
    verdict = repeat_while(
        lambda x: x.test != _DONE, run, _Progress(first, passed), is_long=True
    ).verdict
    return verdict._replace(escape=verdict.escape * jax.lax.rsqrt(variances + epsilon(means.dtype)))


def _is_below(operator: AbstractOperator, limit: Array, like: Array) -> Array:
    """Return whether one test proves stability for a whole batch that shares its couplings.

    Each member's `limit` is its smallest c/v, with c from the bound in the module docstring. If the
    largest eigenvalue of W is below every limit, all members pass the bound. This test needs
    products with only a single vector. Outside a batch with shared couplings, the result is false.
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
    """Return whether `probe` ruled out negative curvature, instead of only failing to find it."""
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
    """Take an even `count` of lagged steps from x. Return the state and the previous means."""
    beta, onsager_scale, n = beta[None], (beta * strength)[None], len(x)

    def step(x: Array, before: Array) -> tuple[Array, Array]:
        means = once(clamp.impose(jnp.tanh(x)))
        rows = ((couplings[k], means[None, k]) for k in range(n))
        induced = sum(w * (m - onsager_scale * before * w * (1 - m**2)) for w, m in rows)
        return once(clamp.free(beta * (fields + induced))), means

    # With two steps per iteration, the results end up in their original buffers, so XLA need not
    # copy them.
    pairs = count.max() // 2
    carry = tuple(jnp.broadcast_arrays(x, before, couplings[0], onsager_scale, fields, *clamp)[:2])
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
        off_diagonal = (
            entry(deviations) * w * (1 + 2 * strength[None] * w * entry(means) * means) * deviations
        )
        row = jnp.where(units == k, diagonal, -off_diagonal) - sum(factor * entry(factor, 1))
        row = once(row)
        # The rows are NaN from the first pivot that is not positive.
        row = row * jax.lax.rsqrt(entry(row))
        return jax.lax.dynamic_update_slice_in_dim(factor, row[None], k, 0)

    shapes = (x.shape for x in (couplings[0], beta, strength[None], diagonal))
    factor = jnp.zeros_like(means, shape=(n, *jnp.broadcast_shapes(*shapes)))
    return jax.lax.fori_loop(0, n, add_row, factor)[-1, -1] > 0
