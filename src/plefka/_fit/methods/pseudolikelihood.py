"""Maximum pseudolikelihood: one logistic regression a spin, all in one matrix product.

The parameters are one symmetric matrix: the couplings, with on the diagonal each spin's bias,
which is its local field when all other spins are at their means. Missing cells are drawn from the
model; only in a score do they stand at their column's mean.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ..._fixed_point.implicit import stop_gradient
from ..._fixed_point.minimise import differentiable_minimum
from ..._fixed_point.quasi_newton import Minimum, Preconditioner, lbfgs
from ..._models.ising import Ising
from ..._support.arrays import epsilon, inner, matmul, without_diagonal
from ..._support.linalg import lapack
from ..._support.progress import tell_traced
from ..data.rows import Spins, centred, observed
from . import imputation
from .estimate import Estimate, Options, allowed
from .imputation import ROUNDS

_MAX_STEPS, _ROUGH = 1000, 1e-3


def pseudolikelihood(rows: Spins, options: Options) -> Estimate:
    """Minimise -mean Σᵢ log p(sᵢ | rest) + Σ_{i<j} (l2 Wᵢⱼ²/2 + l1 |Wᵢⱼ|)."""
    rows = rows.reweighted(rows.weights / rows.weights.sum())
    means = rows.means()
    identity = jnp.eye(means.size, dtype=bool)
    free = options.mask | identity
    l1 = None if options.l1 is None else jnp.where(identity, 0, options.l1 / 2)

    frozen, fixed_l1 = stop_gradient((rows, means, options)), stop_gradient(l1)
    preconditioner = _preconditioner(*frozen)

    def minimise(rows: Spins, start: Array, tol: Array) -> Minimum:
        def evaluate(theta: Array) -> tuple:
            found = _loss_and_gradient(theta, rows, *frozen[1:])
            if options.tells:
                tell_traced("pseudolikelihood {:.6f}", -found[0])
            return found

        settings: Any = {"preconditioner": preconditioner, "l1": fixed_l1}
        return lbfgs(evaluate, start, tol=tol, max_steps=_MAX_STEPS, **settings)

    if rows.complete:
        found = minimise(frozen[0], _start(*frozen[1:]), frozen[2].tol)
    else:
        rows = imputation.repeated(rows)
        found, cells = _with_gaps(minimise, stop_gradient(rows), *frozen[1:])
        rows = imputation.completed(rows, cells)
    problem = (rows, means, options)
    active = free if l1 is None else free & ((l1 == 0) | (found.x != 0))

    def stationarity(theta: Array) -> Array:
        moving = jnp.where(active, (theta + theta.T) / 2, 0)
        gradient = _loss_and_gradient(moving, *problem)[1]
        gradient += 0 if l1 is None else l1 * jnp.sign(found.x)
        return jnp.where(active, gradient, 0) + (theta - moving)

    theta = differentiable_minimum(stationarity, found.x) if options.traced else found.x
    couplings = allowed(theta, options)
    fields = jnp.diagonal(theta) - matmul(couplings, means)
    return Estimate(couplings, fields, found.residual <= options.tol, found.residual)


def _with_gaps(
    minimise: Callable, rows: Spins, means: Array, options: Options
) -> tuple[Minimum, Array]:
    """Draw the missing cells and fit, in turn. Gives the last minimum, and its cells."""
    rounds = jnp.where(jnp.any((rows.cells == 0) & (rows.weights[..., None] > 0)), ROUNDS, 1)

    def advance(number: Array, carry: tuple[Minimum, Array]) -> tuple[Minimum, Array]:
        couplings = without_diagonal(theta := carry[0].x)
        fields, key = jnp.diagonal(theta) - matmul(couplings, means), options.key
        cells = imputation.drawn(rows, carry[1], couplings, fields, jax.random.fold_in(key, number))
        tol = jnp.where(number == rounds - 1, options.tol, jnp.maximum(options.tol, _ROUGH))
        return minimise(imputation.completed(rows, cells), theta, tol), cells

    first = Minimum(_start(means, options), 0 * means[0], 0 * means[0], jnp.zeros((), int))
    return jax.lax.fori_loop(0, rounds, advance, (first, rows.cells))


def log_pseudolikelihoods(model: Ising, rows: Spins, means: Array) -> Float[Array, "chunks rows"]:
    """Σᵢ log p(sᵢ | rest) for each row. Missing cells stand at `means`."""
    biases = model.fields + matmul(model.couplings, means)

    def chunk(spins: Array) -> Array:
        spins = spins.astype(means.dtype)
        local = matmul(centred(spins, means), model.couplings) + biases[None]
        return -jnp.sum(observed(spins) * jax.nn.softplus(-2 * spins * local), axis=1)

    return jax.lax.map(chunk, rows.cells)


def _loss_and_gradient(theta: Array, rows: Spins, means: Array, options: Options) -> tuple:
    couplings, biases = without_diagonal(theta), jnp.diagonal(theta)

    def chunk(spins: Array, weights: Array) -> tuple[Array, Array, Array]:
        inputs = spins - means[None]
        local = matmul(inputs, couplings) + biases[None]
        target, predicted = (1 - options.pseudocount) * spins, jnp.tanh(local)
        # log 2cosh(u) = |u| + log 2 - log(1 + |tanh u|), which reuses the tanh.
        loss = jnp.abs(local) - target * local - jnp.log((1 + jnp.abs(predicted)) / 2)
        errors = weights[:, None] * (predicted - target)
        return matmul(weights, loss).sum(), matmul(inputs.T, errors), errors.sum(axis=0)

    loss, products, sums = rows.total(chunk)
    gradient = allowed(products, options) + options.l2 / 2 * couplings + jnp.diag(sums)
    return loss + options.l2 / 4 * inner(couplings, couplings), gradient


def _start(means: Array, options: Options) -> Array:
    couplings = allowed(options.start.couplings, options)
    cold = jnp.arctanh(jnp.clip((1 - options.pseudocount) * means, -0.9999, 0.9999))
    warm = options.start.fields + matmul(couplings, means)
    return couplings + jnp.diag(jnp.where(jnp.any(couplings != 0), warm, cold))


class _Curvature(NamedTuple):
    """Each spin's regression, with its rows weighted by how uncertain its prediction is."""

    total: Float[Array, " n"]  # the sum of those weights, which is the curvature along the bias
    centres: Float[Array, "n n"]  # the weighted means of its inputs
    scale: Float[Array, "n n"]  # one over the root of the curvature along each coupling


def _preconditioner(rows: Spins, means: Array, options: Options) -> Preconditioner:
    """At zero couplings the Hessian maps Δ to (VΔC + CΔV)/2 with V = diag(v).

    The eigenvectors of the correlation matrix diagonalise that map, at O(n³) a use. In sparse data
    a spin is uncertain only while its neighbours fire, so an update centres and scales anew.
    """
    floor = 100 * epsilon(means.dtype)
    variances = 1 - ((1 - options.pseudocount) * means) ** 2 + floor
    products = jnp.outer(variances, variances)

    def gram(spins: Array, weights: Array) -> Array:
        inputs = centred(spins, means)
        return matmul(inputs.T, weights[:, None] * inputs)

    correlation = rows.total(gram) * jax.lax.rsqrt(products)
    values, vectors = lapack(
        lambda a: tuple(jnp.linalg.eigh(a, symmetrize_input=False)), correlation
    )
    eigenvalues = (values[:, None] + values[None]) / 2 + 0.05

    def update(theta: Array, gradient: Array) -> _Curvature:
        def chunk(spins: Array, weights: Array) -> tuple[Array, Array]:
            inputs = centred(spins, means)
            local = matmul(inputs, without_diagonal(theta)) + jnp.diagonal(theta)[None]
            uncertainty = weights[:, None] * observed(spins) * (1 - jnp.tanh(local) ** 2)
            return uncertainty.sum(axis=0), matmul(uncertainty.T, inputs)

        total, sums = rows.total(chunk)
        centres = sums / (total[:, None] + floor**2)
        spread = total[:, None] * jnp.maximum(1 - (centres + means[None]) ** 2, 0)
        damping = jnp.abs(gradient) + floor  # which keeps every step below about 1
        scale = jax.lax.rsqrt((spread + spread.T + options.l2) / 2 + damping)
        return _Curvature(total + jnp.diagonal(damping), without_diagonal(centres), scale)

    def apply(curvature: _Curvature, gradient: Array) -> Array:
        total, centres, scale = curvature
        through_biases = jnp.diagonal(gradient)[:, None] * centres
        pairs = allowed(gradient - through_biases, options) * scale
        rotated = matmul(vectors.T, matmul(pairs, vectors)) / eigenvalues
        step = allowed(matmul(vectors, matmul(rotated, vectors.T)) * scale, options)
        return step + jnp.diag(jnp.diagonal(gradient) / total - jnp.sum(step * centres, axis=1))

    scale = jax.lax.rsqrt(products + options.l2 / 2)
    return Preconditioner(apply, _Curvature(variances, jnp.zeros_like(scale), scale), update)
