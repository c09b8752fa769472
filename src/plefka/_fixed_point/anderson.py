"""Safeguarded Anderson acceleration."""

from typing import ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from .._support.arrays import epsilon, matmul, once, select, sums
from .._support.checks import check_count
from .driver import AbstractUpdateRule
from .problem import AbstractProblem, Point


class _History(NamedTuple):
    moves: Float[Array, "history size"]  # differences of x, newest first; zero where unused
    changes: Float[Array, "history size"]  # the matching differences of F(x) - x
    mixing: Float[Array, ""]  # the fraction of the plain step to take
    is_empty: Bool[Array, ""]


class Anderson(AbstractUpdateRule):
    """Anderson acceleration, which extrapolates from the last few steps, with a safeguard.

    Each step evaluates the equations x = F(x) once. A step is accepted only if it lowers the free
    energy. Under `Bethe`, `Kikuchi` and `AdaptiveTAP`, it is instead accepted unless the norm of
    F(x) - x grows by more than half. A rejected step clears the history, so the next step is a
    damped update without extrapolation. If that is rejected too, its length is halved. The method
    therefore converges whenever some amount of damping would.

    Args:
        history: The number of past steps to extrapolate from.
    """

    history: int = eqx.field(static=True)
    _starts_blank: ClassVar[bool] = True
    _can_unroll: ClassVar[bool] = False

    def __init__(self, history: int = 6) -> None:
        self.history = check_count(history, "history")

    def init(self, point: Point) -> _History:
        """Return the initial memory, an empty history whose size and dtype match `point.x`."""
        empty = jnp.zeros_like(point.x, shape=(self.history, point.x.size))
        return _History(
            moves=empty,
            changes=empty,
            mixing=jnp.full_like(point.residual, 0.8),
            is_empty=jnp.ones_like(point.residual, bool),
        )

    def step(
        self, problem: AbstractProblem, point: Point, memory: _History
    ) -> tuple[Point, _History]:
        """Try one step of `problem` from `point`, and return the next point and the new memory.

        `memory` holds the history of past steps. If the step is rejected, the next point is
        `point`.
        """
        move = _extrapolate(point, memory)
        trial = problem.evaluate(point.x + move)
        first = point.residual == jnp.inf
        learnt = once(problem.improves(point, trial) & ~first)
        shorter = jnp.where(memory.is_empty & ~first, memory.mixing / 2, memory.mixing)
        history = _History(
            jnp.where(learnt, _push(memory.moves, move), 0),
            jnp.where(learnt, _push(memory.changes, trial.step - point.step), 0),
            jnp.where(learnt, jnp.minimum(1.1 * memory.mixing, 1), shorter),
            ~learnt,
        )
        return select(learnt | first, trial, point), history


def _push(rows: Array, newest: Array) -> Array:
    return jnp.concatenate([newest.ravel()[None], rows[:-1]])


def _extrapolate(point: Point, memory: _History) -> Array:
    """Return the Anderson move from the current point.

    The move goes to the combination of past points with the smallest weighted residual, and takes a
    plain step from there.
    """
    weight, step = point.weight.ravel(), point.step.ravel()
    basis = jnp.concatenate([memory.changes, step[None]]) * weight[None]
    mixture = _regression(matmul(basis, basis.T))
    past = mixture[:, None] * (memory.mixing * memory.changes + memory.moves)
    move = once(memory.mixing * step - sum(past[k] for k in range(len(past))))
    # Extrapolation is attracted to saddle points as well as to minima. If the move points uphill,
    # it is reversed.
    last = memory.moves[0]
    slope, overlap, size, last_size = sums(weight**2 * step * move, move * last, move**2, last**2)
    sign = jnp.where(slope < 0, -1, jnp.ones_like(slope))
    # If the move reverses the previous move, a solution lies between the last two points. Going
    # back further could reach the basin of another minimum, so such a move is cut to half of the
    # previous move.
    is_too_far = (sign * overlap < -last_size) & (overlap**2 > 0.9 * size * last_size)
    factor = jnp.where(is_too_far, -last_size / (2 * overlap), sign)
    return (factor * move).reshape(point.x.shape)


def _regression(gram: Array) -> Array:
    """Return the least-squares coefficients of the last vector on the others, from a Gram matrix.

    This uses Gauss-Jordan elimination with a ridge. Unlike a call to LAPACK, that is one small
    kernel for a whole batch.
    """
    ridge, rows = 100 * epsilon(gram.dtype), jnp.arange(len(gram))[:, None]

    def eliminate(k: Array, a: Array) -> Array:
        pivot = a[k, k] + ridge * gram[k, k]
        row = jnp.where(pivot > 0, a[k] / pivot, 0)[None]
        return jnp.where(rows == k, row, a - a[:, k, None] * row)

    return jax.lax.fori_loop(0, len(gram) - 1, eliminate, gram)[:-1, -1]
