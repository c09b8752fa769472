"""Preconditioned L-BFGS with an optional L1 penalty, for problems too large for a Hessian.

The L-BFGS in optax supports neither a preconditioner nor a non-smooth penalty.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from .._support.arrays import inner, select
from .linear import Operator, largest
from .minimise import change_or_estimate

_HISTORY = 10
_SHORTEST = 1e-10
_UPDATE_GAP = 3  # the fewest steps between updates of the preconditioner


class Minimum(NamedTuple):
    """The point at which a minimiser stopped."""

    x: Array
    value: Float[Array, ""]
    residual: Float[Array, ""]  # the largest entry of the gradient
    steps: Array


class Preconditioner(NamedTuple):
    """An approximation of the inverse Hessian.

    `apply` multiplies a gradient by it. `update` computes a new `state` from a point and its
    gradient.
    """

    apply: Callable[[Any, Array], Array] = lambda state, gradient: gradient
    state: Any = None
    update: Callable[[Array, Array], Any] | None = None


class _History(NamedTuple):
    moves: Array
    changes: Array  # the changes of the gradient
    curvatures: Array  # move·change; infinite where unused
    kept: Array


class _State(NamedTuple):
    best: Minimum
    gradient: Array  # the gradient without the L1 penalty
    direction: Array
    length: Array
    history: _History
    scaling: Any  # the preconditioner's state
    scaling_age: Array
    goal: Any  # the residual at which to stop, if `reduction` is given


def lbfgs(
    value_and_gradient: Callable[[Array], tuple[Array, Array]],
    x: Array,
    *,
    tol: ArrayLike,
    max_steps: ArrayLike,
    preconditioner: Preconditioner = Preconditioner(),  # noqa: B008
    l1: Array | None = None,
    longest: float = 2.0,
    reduction: Array | None = None,
) -> Minimum:
    """Minimise f(x) + Σ l1·|x|, with one evaluation per step. A trial with a NaN value is rejected.

    With `l1`, each step stays in one orthant, and an entry at zero moves only if its gradient
    exceeds the penalty. No entry moves by more than `longest` in one step, which keeps the
    iteration in the basin of the nearest local minimum. The preconditioner is updated only when
    progress is slow. If `reduction` is given, the iteration also stops once the residual is below
    that fraction of its initial value.
    """

    def slope(x: Array, gradient: Array) -> Array:
        if l1 is None:
            return gradient
        at_zero = jnp.sign(gradient) * jnp.maximum(jnp.abs(gradient) - l1, 0)
        return jnp.where(x == 0, at_zero, gradient + l1 * jnp.sign(x))

    def advance(state: _State) -> _State:
        best, history = state.best, state.history
        old_slope = slope(best.x, state.gradient)
        x = best.x + state.length * state.direction
        if l1 is not None:
            side = jnp.sign(jnp.where(best.x == 0, -old_slope, best.x))
            x = jnp.where((l1 > 0) & (x * side <= 0), 0, x)
        value, gradient = value_and_gradient(x)
        value += 0 if l1 is None else inner(l1, jnp.abs(x))
        move, change, first = x - best.x, gradient - state.gradient, best.steps == 0
        expected, curvature = inner(old_slope, move), inner(move, change)
        gain = change_or_estimate(best.value, value, expected + curvature / 2, 1)
        accept = first | ((gain <= 1e-4 * expected) & (expected < 0))
        history = _remember(history, move, change, curvature, accept & (curvature > 0))
        new_slope = slope(x, gradient)
        free = True if l1 is None else (l1 == 0) | (x != 0) | (new_slope != 0)
        found = Minimum(x, value, jnp.max(jnp.abs(new_slope)), best.steps + 1)
        scaling, age = state.scaling, state.scaling_age + 1
        if (update := preconditioner.update) is not None:
            due = accept & (age >= _UPDATE_GAP) & (found.residual > best.residual / 2)
            scaling = jax.lax.cond(due, lambda: update(x, new_slope), lambda: state.scaling)
            age = jnp.where(due, 0, age)
        direction = -_two_loops(
            history, new_slope, free, lambda g: preconditioner.apply(scaling, g)
        )
        moved = (found, gradient, direction, jnp.minimum(1, longest / largest(direction)))
        stayed = (
            best._replace(steps=found.steps),
            state.gradient,
            state.direction,
            state.length / 3,
        )
        goal = None if reduction is None else select(first, reduction * found.residual, state.goal)
        return _State._make((*select(accept, moved, stayed), history, scaling, age, goal))

    def unfinished(state: _State) -> Array:
        best, goal = state.best, tol if reduction is None else jnp.maximum(tol, state.goal)
        return (best.residual > goal) & (best.steps < max_steps) & (state.length > _SHORTEST)

    # The first step has zero length and evaluates the start, so f is compiled only once.
    zero, infinity = jnp.zeros_like(x), jnp.full_like(x, jnp.inf, shape=())
    none, empty = jnp.zeros_like(infinity, int), jnp.zeros_like(x, shape=(_HISTORY, *x.shape))
    history = _History(empty, empty, jnp.full_like(x, jnp.inf, shape=(_HISTORY,)), none)
    unknown, one = Minimum(x, infinity, infinity, none), jnp.ones_like(infinity)
    start = _State(unknown, zero, zero, one, history, preconditioner.state, none, reduction)
    return jax.lax.while_loop(unfinished, advance, start).best


def _remember(
    history: _History, move: Array, change: Array, curvature: Array, keep: Array
) -> _History:
    """Store a move and its change of gradient in the next slot of the history.

    If `keep` is false, the slot is cleared instead, and the next call overwrites it.
    """
    slot = history.kept % _HISTORY
    return _History(
        history.moves.at[slot].set(jnp.where(keep, move, 0)),
        history.changes.at[slot].set(jnp.where(keep, change, 0)),
        history.curvatures.at[slot].set(jnp.where(keep, curvature, jnp.inf)),
        history.kept + keep.astype(history.kept.dtype),
    )


def _two_loops(history: _History, slope: Array, free: ArrayLike, precondition: Operator) -> Array:
    """Multiply `slope` by the L-BFGS inverse Hessian, restricted to the `free` entries."""

    def base(vector: Array) -> Array:
        return jnp.where(free, precondition(jnp.where(free, vector, 0)), 0)

    def remove(vector: Array, slot: Array) -> tuple[Array, Array]:
        weight = inner(history.moves[slot], vector) / history.curvatures[slot]
        return vector - weight * jnp.where(free, history.changes[slot], 0), weight

    def restore(vector: Array, item: tuple[Array, Array]) -> tuple[Array, None]:
        slot, weight = item
        weight -= inner(history.changes[slot], vector) / history.curvatures[slot]
        return vector + weight * jnp.where(free, history.moves[slot], 0), None

    slots = (history.kept - 1 - jnp.arange(_HISTORY)) % _HISTORY  # newest first
    vector, weights = jax.lax.scan(remove, slope, slots)
    change = history.changes[slots[0]]
    scale = history.curvatures[slots[0]] / inner(change, base(change))
    scale = jnp.where(jnp.isfinite(scale), scale, 1)
    return jax.lax.scan(restore, scale * base(vector), (slots, weights), reverse=True)[0]
