"""IsingFit's estimator (van Borkulo and others 2014): a lasso for each column, chosen by EBIC.

All columns go down their paths at once, by Newton steps whose penalised quadratics are solved by
coordinate descent. Arrays are (predictor, column), and a column's own place holds its intercept.
"""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._support.arrays import matmul, peak, select, without_diagonal
from .estimate import Estimate, Options
from .rows import Spins

_PENALTIES, _RANGE = 100, 1e-4
# As in glmnet, a path ends from its fifth penalty on, once the share of the deviance that is
# explained gains less than the one figure or passes the other.
_SHORTEST, _LEAST_GAIN, _SATURATED = 5, 1e-5, 0.999
_MAX_STEPS, _PASSES, _LONGEST = 200, 3, 2.0


class _Best(NamedTuple):
    ebic: Array
    coefficients: Array
    residual: Array


def elasso(rows: Spins, options: Options) -> Estimate:
    """Rows with a missing cell are left out."""
    rows, options = jax.tree.map(
        lambda x: _refusing(x) if eqx.is_inexact_array(x) else x, (rows, options)
    )
    n, dtype = rows.shape[0], rows.weights.dtype
    cells = rows.cells.reshape(-1, n).astype(dtype)
    counts = jnp.where(jnp.all(cells != 0, axis=1), rows.weights.ravel(), 0)
    size, y = counts.sum(), (cells > 0).astype(dtype)
    shares, own = counts / size, np.eye(n, dtype=bool)
    rates = matmul(shares, y)
    varies = (matmul(counts, y) > 0) & (matmul(counts, 1 - y) > 0)
    scales = jnp.where(varies, jax.lax.rsqrt(rates * (1 - rates)), 0)
    usable = options.mask & varies[:, None] & varies[None]
    # In the coefficients of the bare 0/1 columns, every resample shares the products of its rows.
    x = jnp.hstack([y, jnp.ones_like(y[:, :1])])
    products = (x[:, :, None] * x[:, None]).reshape(len(x), -1)
    to_raw = jnp.vstack([jnp.diag(scales), -(rates * scales)[None]])  # from standardised ones

    def raw(beta: Array) -> Array:
        return matmul(to_raw, without_diagonal(beta)).at[n].add(jnp.diagonal(beta))

    def standardised(by_raw: Array) -> Array:
        return jnp.where(own, by_raw[n][None], matmul(to_raw.T, by_raw))

    def examine(beta: Array, penalties: Array) -> tuple[Array, Array, Array]:
        p = jax.nn.sigmoid(matmul(x, raw(beta)))
        gradient = standardised(matmul(x.T, shares[:, None] * (p - y)))
        shrunk = jnp.maximum(jnp.abs(gradient) - penalties, 0)
        slope = jnp.where(beta == 0, shrunk, jnp.abs(gradient + penalties * jnp.sign(beta)))
        return p, gradient, jnp.max(jnp.where(usable | (own & varies[None]), slope, 0), axis=0)

    def hessian(p: Array) -> Array:
        weights = shares[:, None] * jnp.maximum(p * (1 - p), 1e-5)
        by_raw = matmul(products.T, weights).reshape(n + 1, n + 1, n)
        return jax.vmap(standardised)(jax.vmap(standardised, 1, 1)(by_raw))

    def newton(beta: Array, gradient: Array, curvature: Array, penalties: Array) -> Array:
        free = usable | (own & varies[None])

        def coordinate(k: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            (new, slope), j = carry, k % n
            stiffness = curvature[j, j] + 1e-10
            goal = stiffness * new[j] - slope[j]
            value = jnp.sign(goal) * jnp.maximum(jnp.abs(goal) - penalties[j], 0) / stiffness
            value = jnp.where(free[j], value, new[j])
            return new.at[j].set(value), slope + curvature[j] * (value - new[j])[None]

        move = jax.lax.fori_loop(0, _PASSES * n, coordinate, (beta, gradient))[0] - beta
        return beta + move / jnp.maximum(1, jnp.max(jnp.abs(move), axis=0) / _LONGEST)[None]

    def deviance_of(beta: Array) -> Array:
        return 2 * matmul(counts, jax.nn.softplus((1 - 2 * y) * matmul(x, raw(beta))))

    def descend(carry: tuple, place: tuple[Array, Array]) -> tuple[Any, None]:
        (before, last, earlier, going, best), (share, early) = carry, place
        penalties = jnp.where(own, 0, share * highest[None])
        guess = jnp.where((2 * last - before) * last > 0, 2 * last - before, last)
        p, *found = examine(guess, penalties)
        curvature = hessian(p)

        def step(state: tuple) -> tuple:
            beta = newton(state[0], state[1], curvature, penalties)
            return beta, *examine(beta, penalties)[1:], state[3] + 1

        def unfinished(state: tuple) -> Array:
            return (peak(state[2]) > options.tol) & (state[3] < _MAX_STEPS)

        start: tuple = (guess, *found, 0)
        beta, _, residual, _ = jax.lax.while_loop(unfinished, step, start)
        deviance = deviance_of(beta)
        ebic = deviance + price * jnp.sum(without_diagonal(beta) != 0, axis=0, dtype=dtype)
        better = going & (ebic < best.ebic)
        kept = select(better, (ebic, residual), (best.ebic, best.residual))
        best = _Best(kept[0], jnp.where(better[None], beta, best.coefficients), kept[1])
        gains = (earlier - deviance >= _LEAST_GAIN * null) & (deviance >= (1 - _SATURATED) * null)
        return (last, beta, deviance, going & (gains | early), best), None

    smoothed = jnp.where(varies, rates, (1 - options.pseudocount) * rates + options.pseudocount / 2)
    empty = jnp.diag(jax.scipy.special.logit(smoothed))
    gamma, either = jnp.asarray(options.selection)
    price = jnp.log(size) + 2 * gamma * np.log(max(n - 1, 1))
    highest = jnp.max(jnp.where(usable, jnp.abs(examine(empty, 0 * empty)[1]), 0), axis=0)
    null, none = deviance_of(empty), _Best(jnp.full_like(rates, jnp.inf), empty, 0 * rates)
    start, early = (empty, empty, null, jnp.ones_like(varies), none), np.arange(_PENALTIES) + 1
    path = np.geomspace(1, _RANGE, _PENALTIES).astype(dtype)
    best = jax.lax.scan(descend, start, (jnp.asarray(path), jnp.asarray(early < _SHORTEST)))[0][-1]
    found = raw(best.coefficients)
    kept = (either > 0) | ((found[:n] != 0) & (found[:n].T != 0))
    couplings = jnp.where(kept, found[:n] + found[:n].T, 0) / 8
    residual = best.residual.max()
    return Estimate(
        couplings, found[n] / 2 + couplings.sum(axis=1), residual <= options.tol, residual
    )


@jax.custom_jvp
def _refusing(x: Array) -> Array:
    return x


@_refusing.defjvp
def _refusing_jvp(primals: Any, tangents: Any) -> Any:
    raise ValueError(
        "elasso selects its edges, and has no derivative. Use pseudolikelihood with l1."
    )
