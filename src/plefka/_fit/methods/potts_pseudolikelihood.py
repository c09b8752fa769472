"""Maximum pseudolikelihood: one softmax regression a column, all in one pass over the rows.

The parameters are the couplings, as a symmetric matrix, and below it a row of biases: the local
fields when all other columns are at their frequencies. Both stay in the zero-sum gauge. A missing
cell predicts as its column's frequencies, and is not itself predicted.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from ..._fixed_point.implicit import stop_gradient
from ..._fixed_point.minimise import differentiable_minimum
from ..._fixed_point.quasi_newton import Preconditioner, lbfgs
from ..._models.potts import Potts
from ..._support.arrays import epsilon, inner, matmul
from ..._support.device import is_accelerator
from ...units._clamp import NEVER
from ..data.states import States, apply, centred, log_where_possible, zero_sum
from .estimate import Estimate, Options

_MAX_STEPS = 2000
_STIFFENING = 2  # of the couplings, over that of independent columns; it saves steps on proteins
_MANY_STATES = 8  # from which a CPU looks up rows faster than it multiplies by indicators
_MOST_LOOKUPS = 64  # in one kernel
_BLOCK = 32  # rows whose local fields stay in a core's cache
_IN_BOUNDS: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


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
        (n, q), matrix = biases.shape, self.gauged(couplings.reshape(biases.size, -1))
        mask = jnp.repeat(self.options.mask, q, axis=1)[:, None]
        matrix = jnp.where(mask, (matrix + matrix.T).reshape(n, q, -1) / 2, 0).reshape(n * q, -1)
        return jnp.vstack([matrix, zero_sum(biases, self.possible).ravel()])

    def gauged(self, matrix: Float[Array, "n*q n*q"]) -> Array:
        """The transpose in the zero-sum gauge. Products and long axes are quick to compile."""
        kept = self.possible.astype(matrix.dtype)
        means = kept[:, :, None] * (kept / kept.sum(axis=1, keepdims=True))[:, None]
        centre = kept[:, :, None] * jnp.eye(kept.shape[1], dtype=kept.dtype)[None] - means
        for turned in False, True:
            blocks = (matrix.T if turned else matrix).reshape(*kept.shape, -1)
            matrix = matmul(centre, blocks).reshape(kept.size, -1)
        return matrix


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
    options, (couplings, biases) = problem.options, problem.split(theta)
    biases = jnp.where(problem.possible, biases, NEVER)
    # Tracing for derivatives needs the products, whose transposes are as quick as they are.
    looks_up = biases.shape[1] >= _MANY_STATES and not (options.traced or is_accelerator())
    loss, products, sums = (_by_lookup if looks_up else _by_products)(couplings, biases, problem)
    gradient = problem.projected(products + options.l2 / 2 * couplings, sums)
    return loss + options.l2 / 4 * inner(couplings, couplings), gradient


def _softmax_errors(local: Array, target: Array, counted: Array) -> tuple[Array, Array]:
    """The weighted cross-entropy over axis 1, and its gradient by the local fields."""
    local -= stop_gradient(local.max(axis=1, keepdims=True))
    odds = jnp.exp(local)
    total = odds.sum(axis=1, keepdims=True)
    loss = inner(counted, jnp.log(total) - jnp.sum(target * local, axis=1, keepdims=True))
    return loss, odds * (counted / total) - counted * target


def _by_products(couplings: Array, biases: Array, problem: _Problem) -> tuple[Array, Array, Array]:
    """The loss, and its gradients by the couplings and the biases, from two matrix products."""
    data, frequencies, options = problem

    def chunk(states: Array, weights: Array) -> tuple[Array, Array, Array]:
        x = data.indicators(states)
        inputs, counted = centred(x, frequencies), (states.T > 0)[:, None] * weights[None, None]
        target = (1 - options.pseudocount) * x + options.pseudocount * data.uniform[..., None]
        loss, errors = _softmax_errors(_local(couplings, biases, inputs), target, counted)
        return loss, matmul(errors.reshape(inputs.shape), inputs.T), errors.sum(axis=2)

    loss, products, sums = data.total(chunk)
    return loss, products.reshape(couplings.shape), sums


def _by_lookup(couplings: Array, biases: Array, problem: _Problem) -> tuple[Array, Array, Array]:
    """The same in q times fewer operations: a cell picks one row of the couplings.

    The predicted columns are the last axis, which is longer than that of their states.
    """
    (data, frequencies, options), (n, q) = problem, biases.shape
    shifted = couplings - jnp.sum(couplings * frequencies[..., None, None], axis=1, keepdims=True)
    table = jnp.pad(shifted.mT.reshape(n, q, -1), [(0, 0), (1, 0), (0, 0)])  # 0 is a missing cell
    table, levels = table.reshape(-1, q * n), np.arange(1, q + 1, dtype=np.int32)[None, :, None]
    groups = -(-n // _MOST_LOOKUPS)

    def add_rows(local: Array, group: Array) -> tuple[Array, None]:
        return sum((table.at[rows].get(**_IN_BOUNDS) for rows in group), local), None

    def block(part: tuple[Array, Array]) -> tuple[Array, Array]:
        states, weights = part
        rows = states.T + (q + 1) * np.arange(n, dtype=np.int32)[:, None]
        rows = jnp.pad(rows, [(0, -n % groups), (0, 0)]).reshape(groups, -1, _BLOCK)
        local = jnp.broadcast_to(biases.T.reshape(1, -1), (_BLOCK, q * n))
        local = jax.lax.scan(add_rows, local, rows, unroll=groups == 1)[0].reshape(-1, q, n)
        x = (states[:, None] == levels).astype(weights.dtype)
        target = (1 - options.pseudocount) * x + options.pseudocount * data.uniform.T[None]
        counted = (states > 0)[:, None] * weights[:, None, None]
        loss, errors = _softmax_errors(local, target, counted)
        return loss, errors.reshape(_BLOCK, -1)

    def chunk(cells: Array, weights: Array) -> tuple[Array, Array]:
        padding = (0, -len(cells) % _BLOCK)
        states, weights = (
            jnp.pad(cells.astype(np.int32), [padding, (0, 0)]),
            jnp.pad(weights, padding),
        )
        losses, errors = jax.lax.map(
            block, (states.reshape(-1, _BLOCK, n), weights.reshape(-1, _BLOCK))
        )
        errors, zero = errors.reshape(-1, q * n), jnp.zeros((q + 1, q * n), errors.dtype)
        sums = jax.lax.map(lambda column: zero.at[column].add(errors, **_IN_BOUNDS), states.T)
        return losses.sum(), sums

    loss, sums = data.total(chunk)
    seen = sums[:, 1:].reshape(n, q, q, n).mT
    products = seen - frequencies[..., None, None] * seen.sum(axis=1, keepdims=True)
    return loss, products, sums[0].sum(axis=0).reshape(q, n).T


def _start(problem: _Problem) -> Array:
    couplings, fields = problem.options.start.couplings, problem.options.start.fields
    warm = jnp.where(jnp.isfinite(fields), fields, 0) + apply(couplings, problem.frequencies)
    cold = log_where_possible(problem.smoothed)
    return problem.projected(couplings, jnp.where(jnp.any(couplings != 0), warm, cold))


def _preconditioner(problem: _Problem) -> Preconditioner:
    """Between independent columns, the curvature is vᵢ(a) vⱼ(b) a coupling and vᵢ(a) a bias.

    v = p(1 - p) is an indicator's variance. Correlated columns stiffen the couplings further.
    """
    p = problem.smoothed
    variance = (p * (1 - p)).ravel() + 100 * epsilon(p.dtype)

    def scaled(_: None, gradient: Array) -> Array:
        curvature = _STIFFENING * jnp.outer(variance, variance) + problem.options.l2 / 2
        couplings = problem.gauged(gradient[:-1] / curvature)  # still symmetric and masked
        biases = zero_sum((gradient[-1] / variance).reshape(p.shape), problem.possible)
        return jnp.vstack([couplings, biases.ravel()])

    return Preconditioner(scaled)
