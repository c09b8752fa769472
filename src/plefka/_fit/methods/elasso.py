"""eLasso, the estimator of IsingFit (van Borkulo and others, 2014).

Each column is regressed on the others with an L1 penalty, which is chosen by the extended BIC
(EBIC). One loop takes a proximal Newton step in all the logistic regressions at once. Each
regression moves on to its next penalty as soon as it has converged, so a slow point on one path
does not delay the others. Slopes are indexed by (predictor, regression), and refer to the 0/1
coding.
"""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from ..._support.arrays import epsilon, matmul
from ..data.rows import Spins
from .estimate import Estimate, FitOptions

_PENALTIES = 100
# The ratio of the last penalty to the first, normally and with fewer rows than predictors.
_SPAN, _SPAN_IF_WIDE = 1e-4, 1e-2
# As in glmnet, a path has at least `_SHORTEST` penalties. It ends when the explained fraction of
# the deviance rises by less than `_LEAST_GAIN`, or exceeds `_SATURATED`.
_SHORTEST, _LEAST_GAIN, _SATURATED = 5, 1e-5, 0.999
_MAX_STEPS = 200  # Newton steps per penalty
_PASSES = 4  # passes of coordinate descent per Newton step
_LONGEST = 2.0  # the largest change of a coefficient in a step, in log-odds


class _Design(NamedTuple):
    """The data of all the regressions."""

    x: Float[Array, "rows n+1"]  # the predictors, followed by a column of ones
    products: Float[Array, "rows pairs"]  # the product of each pair of columns of x
    signs: Float[Array, "n rows"]  # each regression's response, as ±1
    row_weights: Float[Array, " rows"]  # the weights of the rows, which sum to 1
    means: Float[Array, "n 1"]  # the means of the predictors
    deviations: Float[Array, "n 1"]
    usable: Bool[Array, "n n"]  # the slopes that may differ from zero


class _Point(NamedTuple):
    """The parameters of all the regressions, and how well they fit."""

    slopes: Float[Array, "n n"]
    intercepts: Float[Array, " n"]
    deviance: Float[Array, " n"]  # the mean over the rows
    residual: Float[Array, " n"]  # the largest violation of the lasso's optimality conditions


class _Paths(NamedTuple):
    """The progress of each regression along its path of penalties."""

    slopes: Float[Array, "n n"]
    intercepts: Float[Array, " n"]
    penalty: Float[Array, " n"]
    solved: Int[Array, " n"]  # the number of penalties that are done
    steps: Int[Array, " n"]  # the steps at the current penalty, not counting the first
    going: Bool[Array, " n"]
    last: _Point  # the solution at the previous penalty
    best: _Point
    least_ebic: Float[Array, " n"]


def elasso(rows: Spins, options: FitOptions) -> Estimate:
    """Select and fit a sparse network. Rows with a missing value are left out.

    As in IsingFit, a column whose rarer value occurs at most once gets no edges, and is not counted
    in the EBIC.
    """
    rows, options = jax.tree.map(
        lambda x: _not_differentiable(x) if eqx.is_inexact_array(x) else x, (rows, options)
    )
    n, dtype = rows.shape[0], rows.weights.dtype
    cells = rows.cells.reshape(-1, n).astype(dtype)
    counts = jnp.where(jnp.all(cells != 0, axis=1), rows.weights.ravel(), 0)
    size, y = counts.sum(), (cells > 0).astype(dtype)
    row_weights = counts / size
    ones, zeros = matmul(row_weights, y), matmul(row_weights, 1 - y)
    varies = is_regressed(size * ones, size * zeros)
    predictors = jnp.maximum(varies.sum(dtype=dtype) - 1, 1)
    # Each predictor is measured from its more common value, so that sums over a nearly constant
    # predictor do not cancel. The choice ignores the weights, so that all resamples share x and its
    # products.
    origins = (cells.sum(axis=0) > 0).astype(dtype)
    x = jnp.hstack([y - origins[None], jnp.ones_like(y[:, :1])])
    first, second = np.triu_indices(n + 1)
    design = _Design(
        x,
        x[:, first] * x[:, second],
        2 * y.T - 1,
        row_weights,
        jnp.where(origins > 0, -zeros, ones)[:, None],
        jnp.where(varies, jnp.sqrt(ones * zeros), 1)[:, None],
        options.mask & varies[:, None] & varies[None] & ~np.eye(n, dtype=bool),
    )
    # Only a constant column needs a pseudocount, and it gets at least one row.
    mixed = jnp.where(ones * zeros > 0, 0, jnp.maximum(options.pseudocount, 1 / (size + 1)))
    intercepts = jnp.log(((1 - mixed) * ones + mixed / 2) / ((1 - mixed) * zeros + mixed / 2))
    gamma, either = jnp.asarray(options.selection)
    effective = size / jnp.asarray(options.memory)
    price = (jnp.log(effective) + 2 * gamma * jnp.log(predictors)) / effective
    ratio = jnp.where(size < predictors - 0.5, _SPAN_IF_WIDE, _SPAN) ** (1 / (_PENALTIES - 1))
    best = _best_on_paths(design, intercepts, varies, price, ratio.astype(dtype), options.tol)
    kept = (either > 0) | ((best.slopes != 0) & (best.slopes.T != 0))
    couplings = jnp.where(kept, best.slopes + best.slopes.T, 0) / 8
    thresholds, residual = best.intercepts - matmul(origins, best.slopes), best.residual.max()
    fields = thresholds / 2 + couplings.sum(axis=1)
    return Estimate(couplings, fields, residual <= options.tol, residual)


def is_regressed(ones: Any, zeros: Any) -> Any:
    """Return whether both values of each column occur more than once, given their counts."""
    return (ones > 1.001) & (zeros > 1.001)


def _best_on_paths(
    design: _Design, intercepts: Array, varies: Array, price: Array, ratio: Array, tol: Array
) -> _Point:
    """Follow the path of each regression, and return its point with the lowest EBIC.

    The EBIC is the mean deviance, plus `price` for each slope that is not zero. The paths start
    with zero slopes and with these `intercepts`, and each penalty is `ratio` times the previous
    one. A regression is run only where `varies` is true.
    """

    def advance(paths: _Paths) -> _Paths:
        deviance, gradient, weights = _evaluate(design, paths.slopes, paths.intercepts)
        residual = _residual(design, paths.slopes, gradient, paths.penalty)
        here = _Point(paths.slopes, paths.intercepts, deviance, residual)
        ebic = deviance + price * jnp.sum(here.slopes != 0, axis=0, dtype=price.dtype)
        # The first step at a penalty often meets the tolerance, but only just. A point that could
        # be selected takes a second one, which makes its slopes several times as accurate.
        needs_polish = (paths.steps == 0) & (ebic - price < paths.least_ebic)
        unfinished = ((residual > tol) | needs_polish) & (paths.steps < _MAX_STEPS)
        done = paths.going & ~unfinished
        better = done & (ebic < paths.least_ebic)
        best, least_ebic = _select(better, (here, ebic), (paths.best, paths.least_ebic))

        solved = paths.solved + done
        gains = paths.last.deviance - deviance >= _LEAST_GAIN * null
        onward = (gains & (deviance >= (1 - _SATURATED) * null)) | (solved < _SHORTEST)
        going = paths.going & (onward | ~done) & (solved < _PENALTIES)
        penalty = jnp.where(done, ratio * paths.penalty, paths.penalty)
        # Slopes are nearly linear in the penalty, so extrapolating leaves little for the descent.
        ahead = here.slopes + ratio * (here.slopes - paths.last.slopes)
        guess = _select(done, jnp.where(ahead * here.slopes > 0, ahead, 0), here.slopes)
        stepped = _newton_step(design, here, gradient, weights, penalty, guess)
        slopes, intercepts = _select(going, stepped, (here.slopes, here.intercepts))
        steps, last = jnp.where(done, 0, paths.steps + 1), _select(done, here, paths.last)
        return _Paths(slopes, intercepts, penalty, solved, steps, going, last, best, least_ebic)

    slopes = jnp.zeros_like(intercepts, shape=design.usable.shape)
    null, gradient, _ = _evaluate(design, slopes, intercepts)
    zero, none = jnp.zeros_like(null), jnp.zeros_like(null, np.int32)
    # The first penalty is the smallest at which all slopes are zero, so its solution is known.
    highest = _residual(design, slopes, gradient, zero)
    empty = _Point(slopes, intercepts, null, zero)
    start = _Paths(
        slopes,
        intercepts,
        penalty=ratio * highest,
        solved=none + 1,
        steps=none,
        going=varies,
        last=empty,
        best=empty,
        least_ebic=null,
    )
    return jax.lax.while_loop(lambda paths: paths.going.any(), advance, start).best


def _evaluate(design: _Design, slopes: Array, intercepts: Array) -> tuple[Array, Array, Array]:
    """Return the mean deviance, half of its gradient, and each row's weight in the Hessian.

    The last row of the gradient is with respect to the intercepts.
    """
    margins = design.signs * matmul(jnp.vstack([slopes, intercepts[None]]).T, design.x.T)
    odds = jnp.exp(-jnp.abs(margins))  # the odds of the less likely response
    errors = -design.signs * jnp.where(margins > 0, odds, 1) / (1 + odds)
    deviance = 2 * matmul(jnp.log1p(odds) + jnp.maximum(-margins, 0), design.row_weights)
    weights = design.row_weights[None] * jnp.maximum(odds / (1 + odds) ** 2, 1e-9)
    return deviance, matmul(design.row_weights[None] * errors, design.x).T, weights


def _residual(design: _Design, slopes: Array, gradient: Array, penalty: Array) -> Array:
    """Return each regression's largest subgradient, in terms of standardised predictors."""
    by_slopes = (gradient[:-1] - design.means * gradient[-1:]) / design.deviations
    at_zero = jnp.abs(by_slopes) - penalty[None]
    sizes = jnp.where(slopes == 0, at_zero, jnp.abs(by_slopes + penalty[None] * jnp.sign(slopes)))
    return jnp.maximum(jnp.max(jnp.where(design.usable, sizes, 0), axis=0), jnp.abs(gradient[-1]))


def _newton_step(
    design: _Design, here: _Point, gradient: Array, weights: Array, penalty: Array, guess: Array
) -> tuple[Array, Array]:
    """Return the slopes and intercepts that roughly minimise the penalised quadratic model.

    The intercept is eliminated exactly, which centres the predictors and so makes them less
    correlated. The slopes are then found by coordinate descent from `guess`.
    """
    n = len(guess)
    pairs = np.zeros((n + 1, n + 1), np.int32)
    pairs[np.triu_indices(n + 1)] = np.arange(design.products.shape[1])
    sums = matmul(weights, design.products).T
    total, firsts = sums[-1:], sums[pairs[:n, n]]
    centres = firsts / total
    hessian = sums[np.maximum(pairs, pairs.T)[:n, :n]] - firsts[:, None] * centres[None]
    # A predictor is 0 or ±1, so its square equals its absolute value. The small ridge keeps the
    # diagonal positive despite rounding.
    diagonal = jnp.abs(firsts) * (1 + 16 * epsilon(sums.dtype) - jnp.abs(centres))
    inverse = jnp.where(design.usable, 1 / diagonal, 0)
    thresholds = inverse * design.deviations * penalty[None]
    reduced = gradient[:-1] - centres * gradient[-1:]

    def one_pass(number: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        """Update each slope in turn, and the gradient with it. Pass 0 only moves to the guess."""
        model_gradient, old = carry

        def coordinate(model_gradient: Array, j: Array) -> tuple[Array, Array]:
            goal = old[j] - inverse[j] * model_gradient[j]
            shrunk = goal - jnp.clip(goal, -thresholds[j], thresholds[j])
            new = jnp.where(number == 0, guess[j], shrunk)
            return model_gradient + hessian[j] * (new - old[j])[None], new

        return jax.lax.scan(coordinate, model_gradient, jnp.asarray(np.arange(n, dtype=np.uint32)))

    move = jax.lax.fori_loop(0, 1 + _PASSES, one_pass, (reduced, here.slopes))[1] - here.slopes
    shift = -gradient[-1] / total[0] - jnp.sum(move * centres, axis=0)
    # A rare response has almost no curvature at first, so its full step would overshoot badly.
    longest = jnp.maximum(jnp.max(jnp.abs(move), axis=0), jnp.abs(shift))
    length = 1 / jnp.maximum(1, longest / _LONGEST)
    return here.slopes + length[None] * move, here.intercepts + length * shift


def _select(condition: Bool[Array, " n"], if_true: Any, if_false: Any) -> Any:
    """Choose between two pytrees, separately for each regression."""
    return jax.tree.map(
        lambda a, b: jnp.where(jnp.broadcast_to(condition, a.shape), a, b), if_true, if_false
    )


@jax.custom_jvp
def _not_differentiable(x: Array) -> Array:
    return x


@_not_differentiable.defjvp
def _not_differentiable_jvp(primals: Any, tangents: Any) -> Any:
    raise ValueError(
        "eLasso has no derivative, because it makes a discrete choice of edges. Use "
        "method='pseudolikelihood' with a number for l1."
    )
