"""Maximum pseudolikelihood: one softmax regression a column, all in one matrix product.

The parameters are the couplings, as a symmetric matrix, and below it a row of biases: the local
fields when all other columns are at their frequencies. Both stay in the zero-sum gauge. A missing
cell predicts as its column's frequencies, and is not itself predicted.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from .._fixed_point.implicit import stop_gradient
from .._fixed_point.minimise import differentiable_minimum
from .._fixed_point.quasi_newton import Preconditioner, lbfgs
from .._models.potts import Potts
from .._support.arrays import epsilon, inner, matmul
from ..units._clamp import NEVER
from .estimate import Estimate, Options
from .states import States, allowed, apply, centred, log_where_possible, outer, zero_sum

_MAX_STEPS = 2000


class _Problem(NamedTuple):
    data: States  # with weights that sum to 1
    frequencies: Float[Array, "n q"]
    options: Options

    @property
    def smoothed(self) -> Float[Array, "n q"]:
        return self.data.smoothed(self.frequencies, self.options.pseudocount)

    @property
    def possible(self) -> Bool[Array, "n q"]:
        return self.smoothed > 0

    def split(self, theta: Array) -> tuple[Float[Array, "n q n q"], Float[Array, "n q"]]:
        shape = self.frequencies.shape
        return theta[:-1].reshape(2 * shape), theta[-1].reshape(shape)

    def projected(self, couplings: Array, biases: Array) -> Array:
        """The nearest parameters that are allowed."""
        couplings = allowed(couplings, self.possible, self.options.mask).reshape(biases.size, -1)
        return jnp.vstack([couplings, zero_sum(biases, self.possible).ravel()])


def pseudolikelihood(data: States, frequencies: Array, options: Options) -> Estimate:
    """Minimise -mean Σᵢ log p(sᵢ | rest) + l2/2 Σ_{i<j} Σ_ab W[i, a, j, b]²."""
    problem = _Problem(data.reweighted(data.weights / data.weights.sum()), frequencies, options)
    frozen = stop_gradient(problem)
    found = lbfgs(
        lambda theta: _loss_and_gradient(theta, frozen),
        _start(frozen),
        tol=frozen.options.tol,
        max_steps=_MAX_STEPS,
        preconditioner=_preconditioner(frozen),
    )

    def stationarity(theta: Array) -> Array:
        moving = problem.projected(*problem.split(theta))
        return _loss_and_gradient(moving, problem)[1] + (theta - moving)

    theta = differentiable_minimum(stationarity, found.x) if options.traced else found.x
    couplings, biases = problem.split(problem.projected(*problem.split(theta)))
    fields = biases - apply(couplings, frequencies)
    return Estimate(couplings, fields, found.residual <= options.tol, found.residual)


def log_pseudolikelihood(model: Potts, data: States, frequencies: Array) -> Float[Array, ""]:
    """The mean of Σᵢ log p(sᵢ | rest) over the rows. Missing cells stand at `frequencies`."""
    biases = model.fields + apply(model.couplings, frequencies)

    def chunk(states: Array, weights: Array) -> Array:
        x = data.indicators(states)
        logs = jax.nn.log_softmax(_local(model.couplings, biases, centred(x, frequencies)), axis=1)
        counted = x * weights[None, None]
        return inner(counted, jnp.where(counted > 0, logs, 0))

    return data.total(chunk) / data.weights.sum()


def _local(couplings: Array, biases: Array, inputs: Array) -> Float[Array, "n q rows"]:
    products = matmul(couplings.reshape(biases.size, -1), inputs)
    return products.reshape(*biases.shape, -1) + biases[..., None]


def _loss_and_gradient(theta: Array, problem: _Problem) -> tuple[Array, Array]:
    (data, frequencies, options), (couplings, biases) = problem, problem.split(theta)
    biases = jnp.where(problem.possible, biases, NEVER)

    def chunk(states: Array, weights: Array) -> tuple[Array, Array, Array]:
        x = data.indicators(states)
        inputs, counted = centred(x, frequencies), (states.T > 0)[:, None] * weights[None, None]
        local = _local(couplings, biases, inputs)
        local -= stop_gradient(local.max(axis=1, keepdims=True))
        odds = jnp.exp(local)
        total = odds.sum(axis=1, keepdims=True)
        target = (1 - options.pseudocount) * x + options.pseudocount * data.uniform[..., None]
        loss = inner(counted, jnp.log(total) - jnp.sum(target * local, axis=1, keepdims=True))
        errors = counted * (odds / total - target)
        return loss, matmul(errors.reshape(inputs.shape), inputs.T), errors.sum(axis=2)

    loss, products, sums = data.total(chunk)
    gradient = problem.projected(
        products.reshape(couplings.shape) + options.l2 / 2 * couplings, sums
    )
    return loss + options.l2 / 4 * inner(couplings, couplings), gradient


def _start(problem: _Problem) -> Array:
    couplings, fields = problem.options.start.couplings, problem.options.start.fields
    warm = jnp.where(jnp.isfinite(fields), fields, 0) + apply(couplings, problem.frequencies)
    cold = log_where_possible(problem.smoothed)
    return problem.projected(couplings, jnp.where(jnp.any(couplings != 0), warm, cold))


def _preconditioner(problem: _Problem) -> Preconditioner:
    """Between independent columns, the curvature is pᵢ(a) pⱼ(b) a coupling and pᵢ(a) a bias."""
    p = problem.smoothed + 100 * epsilon(problem.frequencies.dtype)

    def scaled(_: None, gradient: Array) -> Array:
        couplings, biases = problem.split(gradient)
        curvature = outer(p) + problem.options.l2 / 2
        return problem.projected(couplings / curvature, biases / p)

    return Preconditioner(scaled)
