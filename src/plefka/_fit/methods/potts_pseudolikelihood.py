"""Maximum pseudolikelihood for categories: one softmax regression per column, in one pass.

The parameters are the symmetric matrix of couplings, with a row of biases below it. The biases are
the local fields when the indicators of all other columns equal their frequencies. Both parts stay
in the zero-sum gauge.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from ..._fixed_point.implicit import stop_gradient
from ..._fixed_point.quasi_newton import Preconditioner
from ..._support import device
from ..._support.arrays import epsilon, inner, matmul
from ...units._clamp import NEVER
from ..data.states import States, apply, centred, log_where_possible, zero_sum
from .estimate import Estimate, FitOptions
from .regression import Regression, by_cell, regress

# The assumed curvature of the couplings, relative to independent columns. This factor saves steps
# on protein alignments.
_STIFFENING = 2
_MANY_STATES = 8  # From this many states, a CPU is faster with lookups than with matrix products.
_MOST_LOOKUPS = 64  # lookups per kernel
_BLOCK = 32  # The local fields of this many rows stay in the cache of a core.
_IN_BOUNDS: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


def pseudolikelihood(data: States, frequencies: Array, options: FitOptions) -> Estimate:
    """Minimise -mean Σᵢ log p(sᵢ | rest) + l2/2 Σ_{i<j} Σ_ab W[i, a, j, b]²."""
    return regress(_OnStates(data.normalised(), frequencies, options))


class _OnStates(Regression):
    @property
    def smoothed(self) -> Float[Array, "n q"]:
        return self.rows.smoothed(self.centres, self.options.pseudocount)

    @property
    def possible(self) -> Bool[Array, "n q"]:
        return self.smoothed > 0

    def split(self, theta: Array) -> tuple[Float[Array, "n q n q"], Float[Array, "n q"]]:
        shape = self.centres.shape
        return theta[:-1].reshape(2 * shape), theta[-1].reshape(shape)

    def joined(self, couplings: Array, biases: Array) -> Array:
        """Return the allowed parameters that are nearest to these two parts."""
        (n, q), matrix = biases.shape, self.gauged(couplings.reshape(biases.size, -1))
        mask = jnp.repeat(self.options.mask, q, axis=1)[:, None]
        matrix = jnp.where(mask, (matrix + matrix.T).reshape(n, q, -1) / 2, 0).reshape(n * q, -1)
        return jnp.vstack([matrix, zero_sum(biases, self.possible).ravel()])

    def gauged(self, matrix: Float[Array, "n*q n*q"]) -> Array:
        """Return the transpose of the matrix, in the zero-sum gauge.

        This is written with matrix products and long axes, because they compile quickly.
        """
        kept = self.possible.astype(matrix.dtype)
        means = kept[:, :, None] * (kept / kept.sum(axis=1, keepdims=True))[:, None]
        centre = kept[:, :, None] * jnp.eye(kept.shape[1], dtype=kept.dtype)[None] - means
        for turned in False, True:
            blocks = (matrix.T if turned else matrix).reshape(*kept.shape, -1)
            matrix = matmul(centre, blocks).reshape(kept.size, -1)
        return matrix

    def projected(self, theta: Array) -> Array:
        return self.joined(*self.split(theta))

    def loss_and_gradient(self, theta: Array) -> tuple[Array, Array]:
        options, (couplings, biases) = self.options, self.split(theta)
        biases = jnp.where(self.possible, biases, NEVER)
        # Derivatives need the matrix products, which are just as fast when they are transposed.
        looks_up = biases.shape[1] >= _MANY_STATES and not (
            options.traced or device.is_accelerator()
        )
        loss, products, sums = (_by_lookup if looks_up else _by_products)(couplings, biases, self)
        gradient = self.joined(products + options.l2 / 2 * couplings, sums)
        return loss + options.l2 / 4 * inner(couplings, couplings), gradient

    def prepared(self) -> tuple[Array, Preconditioner]:
        couplings, fields = self.options.start.couplings, self.options.start.fields
        warm = jnp.where(jnp.isfinite(fields), fields, 0) + apply(couplings, self.centres)
        biases = jnp.where(jnp.any(couplings != 0), warm, log_where_possible(self.smoothed))
        return self.joined(couplings, biases), _preconditioner(self)

    def parts(self, theta: Array) -> tuple[Array, Array]:
        couplings, biases = self.split(theta)
        return couplings, jnp.where(self.possible, biases - apply(couplings, self.centres), NEVER)


def _local(couplings: Array, biases: Array, inputs: Array) -> Float[Array, "n q rows"]:
    products = matmul(couplings.reshape(biases.size, -1), inputs)
    return products.reshape(*biases.shape, -1) + biases[..., None]


def _softmax_errors(local: Array, target: Array, counted: Array) -> tuple[Array, Array]:
    """Return the weighted cross-entropy over axis 1, and its gradient with respect to `local`."""
    local -= stop_gradient(local.max(axis=1, keepdims=True))
    odds = jnp.exp(local)
    total = odds.sum(axis=1, keepdims=True)
    loss = inner(counted, jnp.log(total) - jnp.sum(target * local, axis=1, keepdims=True))
    return loss, odds * (counted / total) - counted * target


def _by_products(couplings: Array, biases: Array, problem: _OnStates) -> tuple[Array, Array, Array]:
    """Return the loss and its gradients in the couplings and biases, by two matrix products."""
    data, frequencies, options = problem.rows, problem.centres, problem.options

    def chunk(states: Array, weights: Array) -> tuple[Array, Array, Array]:
        x = data.indicators(states)
        inputs, counted = centred(x, frequencies), by_cell(weights).T[:, None]
        target = (1 - options.pseudocount) * x + options.pseudocount * data.uniform[..., None]
        loss, errors = _softmax_errors(_local(couplings, biases, inputs), target, counted)
        return loss, matmul(errors.reshape(inputs.shape), inputs.T), errors.sum(axis=2)

    loss, products, sums = data.total(chunk)
    return loss, products.reshape(couplings.shape), sums


def _by_lookup(couplings: Array, biases: Array, problem: _OnStates) -> tuple[Array, Array, Array]:
    """Return the same results as `_by_products`, with q times fewer operations.

    Each value selects one row of the couplings. The predicted columns are on the last axis, because
    there are more columns than states.
    """
    data, frequencies, options = problem.rows, problem.centres, problem.options
    n, q = biases.shape
    shifted = couplings - jnp.sum(couplings * frequencies[..., None, None], axis=1, keepdims=True)
    table = jnp.pad(shifted.mT.reshape(n, q, -1), [(0, 0), (1, 0), (0, 0)])  # Padding adds zero.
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
        loss, errors = _softmax_errors(local, target, weights[:, None])
        return loss, errors.reshape(_BLOCK, -1)

    def chunk(cells: Array, weights: Array) -> tuple[Array, Array]:
        padding = [(0, -len(cells) % _BLOCK), (0, 0)]
        states, weights = (jnp.pad(x, padding) for x in (cells.astype(np.int32), by_cell(weights)))
        blocks = tuple(x.reshape(-1, _BLOCK, x.shape[1]) for x in (states, weights))
        losses, errors = jax.lax.map(block, blocks)
        errors, zero = errors.reshape(-1, q * n), jnp.zeros((q + 1, q * n), errors.dtype)
        sums = jax.lax.map(lambda column: zero.at[column].add(errors, **_IN_BOUNDS), states.T)
        return losses.sum(), sums

    loss, sums = data.total(chunk)
    seen = sums[:, 1:].reshape(n, q, q, n).mT
    products = seen - frequencies[..., None, None] * seen.sum(axis=1, keepdims=True)
    return loss, products, sums[0].sum(axis=0).reshape(q, n).T


def _preconditioner(problem: _OnStates) -> Preconditioner:
    """Return a diagonal preconditioner, based on the curvature for independent columns.

    That curvature is vᵢ(a) vⱼ(b) for a coupling and vᵢ(a) for a bias, where v = p(1 - p) is the
    variance of an indicator. Correlations between the columns raise the curvature of the couplings.
    """
    p = problem.smoothed
    variance = (p * (1 - p)).ravel() + 100 * epsilon(p.dtype)

    def scaled(_: None, gradient: Array) -> Array:
        curvature = _STIFFENING * jnp.outer(variance, variance) + problem.options.l2 / 2
        couplings = problem.gauged(gradient[:-1] / curvature)  # It stays symmetric and masked.
        biases = zero_sum((gradient[-1] / variance).reshape(p.shape), problem.possible)
        return jnp.vstack([couplings, biases.ravel()])

    return Preconditioner(scaled)
