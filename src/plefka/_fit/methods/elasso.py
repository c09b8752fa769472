"""IsingFit's estimator (van Borkulo and others 2014): a lasso for each column, chosen by EBIC.

One loop takes a proximal Newton step in every column's logistic regression at once. Each regression
moves on to its next penalty as soon as it has converged, so a hard point on one path does not hold
up the others. Slopes are indexed by (predictor, regression), and are for the 0/1 coding.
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
# The last penalty over the first: in general, and with fewer rows than predictors.
_SPAN, _SPAN_IF_WIDE = 1e-4, 1e-2
# As in glmnet, a path ends from its fifth penalty on, once the share of the deviance that is
# explained gains less than the one figure or passes the other.
_SHORTEST, _LEAST_GAIN, _SATURATED = 5, 1e-5, 0.999
_MAX_STEPS = 200  # Newton steps at one penalty
_PASSES = 4  # of coordinate descent in a Newton step
_LONGEST = 2.0  # the largest change of a coefficient in a step, in log-odds


class _Design(NamedTuple):
    """The data of all the regressions."""

    x: Float[Array, "rows n+1"]  # the predictors, and last a column of ones
    products: Float[Array, "rows pairs"]  # of each pair of the columns of x
    signs: Float[Array, "n rows"]  # each regression's response, as ±1
    shares: Float[Array, " rows"]  # the weights of the rows, which sum to 1
    means: Float[Array, "n 1"]  # of the predictors
    deviations: Float[Array, "n 1"]
    usable: Bool[Array, "n n"]  # the slopes that may differ from zero


class _Point(NamedTuple):
    """Every regression's parameters, and how well they fit."""

    slopes: Float[Array, "n n"]
    intercepts: Float[Array, " n"]
    deviance: Float[Array, " n"]  # the mean over the rows
    residual: Float[Array, " n"]  # the largest violation of the lasso's optimality conditions


class _Paths(NamedTuple):
    """How far each regression has come along its penalties."""

    slopes: Float[Array, "n n"]
    intercepts: Float[Array, " n"]
    penalty: Float[Array, " n"]
    solved: Int[Array, " n"]  # the number of penalties that are done
    steps: Int[Array, " n"]  # taken at the current penalty, after the one that led to it
    going: Bool[Array, " n"]
    last: _Point  # the solution at the previous penalty
    best: _Point
    least_ebic: Float[Array, " n"]


def elasso(rows: Spins, options: FitOptions) -> Estimate:
    """Select and fit a sparse network. Rows with a missing cell are left out.

    As in IsingFit, a column whose rarer value occurs at most once gets no edges, and is not counted
    in the EBIC.
    """
    rows, options = jax.tree.map(
        lambda x: _refusing(x) if eqx.is_inexact_array(x) else x, (rows, options)
    )
    n, dtype = rows.shape[0], rows.weights.dtype
    cells = rows.cells.reshape(-1, n).astype(dtype)
    counts = jnp.where(jnp.all(cells != 0, axis=1), rows.weights.ravel(), 0)
    size, y = counts.sum(), (cells > 0).astype(dtype)
    shares = counts / size
    ones, zeros = matmul(shares, y), matmul(shares, 1 - y)
    varies = is_regressed(size * ones, size * zeros)
    predictors = jnp.maximum(varies.sum(dtype=dtype) - 1, 1)
    # Each predictor is measured from its commoner value, so that sums over a nearly constant one do
    # not cancel. The choice ignores the weights, so that all resamples share x and its products.
    origins = (cells.sum(axis=0) > 0).astype(dtype)
    x = jnp.hstack([y - origins[None], jnp.ones_like(y[:, :1])])
    first, second = np.triu_indices(n + 1)
    design = _Design(
        x,
        x[:, first] * x[:, second],
        2 * y.T - 1,
        shares,
        jnp.where(origins > 0, -zeros, ones)[:, None],
        jnp.where(varies, jnp.sqrt(ones * zeros), 1)[:, None],
        options.mask & varies[:, None] & varies[None] & ~np.eye(n, dtype=bool),
    )
    # Only a constant column needs a pseudocount, which is at least one imaginary row.
    share = jnp.where(ones * zeros > 0, 0, jnp.maximum(options.pseudocount, 1 / (size + 1)))
    intercepts = jnp.log(((1 - share) * ones + share / 2) / ((1 - share) * zeros + share / 2))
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
    """Whether each column, with these counts of its two values, has both more than once."""
    return (ones > 1.001) & (zeros > 1.001)


def _best_on_paths(
    design: _Design, intercepts: Array, varies: Array, price: Array, ratio: Array, tol: Array
) -> _Point:
    """Follow each regression's path, and return its point of least EBIC.

    That is the mean deviance, plus `price` for each slope that is not zero. The paths start with no
    slopes and with these `intercepts`, and each penalty is `ratio` times the one before. Only the
    regression of a column that `varies` moves.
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
    # The first penalty is the least that allows no slope, so its solution is already known.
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
    """Return the mean deviance, the gradient of half of it, and each row's weight in the Hessian.

    The last row of the gradient is by the intercepts.
    """
    margins = design.signs * matmul(jnp.vstack([slopes, intercepts[None]]).T, design.x.T)
    odds = jnp.exp(-jnp.abs(margins))  # of the less likely response
    errors = -design.signs * jnp.where(margins > 0, odds, 1) / (1 + odds)
    deviance = 2 * matmul(jnp.log1p(odds) + jnp.maximum(-margins, 0), design.shares)
    weights = design.shares[None] * jnp.maximum(odds / (1 + odds) ** 2, 1e-9)
    return deviance, matmul(design.shares[None] * errors, design.x).T, weights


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
    # A predictor's square is its magnitude. The ridge keeps the diagonal positive despite rounding.
    diagonal = jnp.abs(firsts) * (1 + 16 * epsilon(sums.dtype) - jnp.abs(centres))
    inverse = jnp.where(design.usable, 1 / diagonal, 0)
    thresholds = inverse * design.deviations * penalty[None]
    reduced = gradient[:-1] - centres * gradient[-1:]

    def one_pass(number: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        """Update each slope in turn, and the model's gradient. Pass 0 only moves to the guess."""
        model_gradient, old = carry

        def coordinate(model_gradient: Array, j: Array) -> tuple[Array, Array]:
            goal = old[j] - inverse[j] * model_gradient[j]
            shrunk = goal - jnp.clip(goal, -thresholds[j], thresholds[j])
            new = jnp.where(number == 0, guess[j], shrunk)
            return model_gradient + hessian[j] * (new - old[j])[None], new

        return jax.lax.scan(coordinate, model_gradient, jnp.asarray(np.arange(n, dtype=np.uint32)))

    move = jax.lax.fori_loop(0, 1 + _PASSES, one_pass, (reduced, here.slopes))[1] - here.slopes
    shift = -gradient[-1] / total[0] - jnp.sum(move * centres, axis=0)
    # A rare response has almost no curvature at first, so its full step would overshoot by far.
    longest = jnp.maximum(jnp.max(jnp.abs(move), axis=0), jnp.abs(shift))
    length = 1 / jnp.maximum(1, longest / _LONGEST)
    return here.slopes + length[None] * move, here.intercepts + length * shift


def _select(condition: Bool[Array, " n"], if_true: Any, if_false: Any) -> Any:
    """Choose between two pytrees, separately for each regression."""
    return jax.tree.map(
        lambda a, b: jnp.where(jnp.broadcast_to(condition, a.shape), a, b), if_true, if_false
    )


@jax.custom_jvp
def _refusing(x: Array) -> Array:
    return x


@_refusing.defjvp
def _refusing_jvp(primals: Any, tangents: Any) -> Any:
    raise ValueError(
        "elasso selects its edges, and has no derivative. Use pseudolikelihood with l1."
    )
