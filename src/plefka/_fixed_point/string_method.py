"""The climbing string method (Ren and Vanden-Eijnden 2013), which finds a pass between minima."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from .._support.arrays import aligned, fixed_noise
from .._support.batching import repeat_while
from .driver import AbstractSolver, Outcome, Plan
from .root_finder import RootFinder

_IMAGES = 17
_BEND = 0.5  # of the first path, in units of the state, which breaks any symmetry
_RELAXED, _CLOSE = 1e-2, 1e-4  # when the highest image starts to climb, and when it stops
_MOST_RELAXING, _NEWTON_STEPS = 300, 50


class _String(NamedTuple):
    images: Float[Array, " images *state"]
    moves: Float[Array, " images *state"]  # the last step of each, before its rate was applied
    rates: Float[Array, " images"]
    top: Int[Array, ""]
    is_climbing: Array
    residual: Float[Array, ""]  # of the highest image, once it climbs
    steps: Int[Array, ""]


class ClimbingString(AbstractSolver):
    """A solver for the highest point on a path of steepest descent from its start to `end`.

    A string of states between the two slides downhill by damped steps, and is respaced evenly after
    each. Then its highest image reverses the part of its step that lies along the string, and so
    climbs to the saddle. Newton's method gives the last digits.
    """

    begin: Array
    end: Array

    def _run(self, problem: Any, at_temperature: Callable, x: Array, plan: Plan) -> Outcome:
        along = aligned(np.linspace(0, 1, _IMAGES, dtype=x.dtype), x[None])
        bend = _BEND * jnp.sin(np.pi * along) * fixed_noise(x)[None]
        images = (1 - along) * self.begin[None] + along * self.end[None] + bend + 0 * x[None]
        zero = jnp.zeros_like(x, jnp.int32, shape=())
        rates = jnp.full_like(x, 0.5, shape=(_IMAGES,))
        string = _String(images, 0 * images, rates, zero, zero > 0, rates[0] + jnp.inf, zero)
        string = repeat_while(
            lambda s: (s.residual > _CLOSE) & (s.steps < plan.max_steps),
            lambda s: _advance(problem, s),
            string,
        )
        polish = Plan(plan.tol, zero + _NEWTON_STEPS)
        found = RootFinder()._run(problem, at_temperature, string.images[string.top], polish)
        return found._replace(steps=jnp.minimum(string.steps + found.steps, plan.max_steps))


def _advance(problem: Any, string: _String) -> _String:
    """Move every image but the two ends, and respace those on each side of the highest."""
    images, places = string.images, np.arange(_IMAGES)
    points = jax.vmap(problem.evaluate)(images)
    top = (1 + jnp.argmax(points.value[1:-1])).astype(jnp.int32)
    tangent, step = images[top + 1] - images[top - 1], points.step[top]
    # Saturated entries change much and matter little, so the projection leaves them out.
    dual = tangent * points.weight[top] ** 2
    uphill = step - 2 * tangent * jnp.sum(dual * step) / jnp.sum(dual * tangent)
    moves = points.step.at[top].set(jnp.where(string.is_climbing, uphill, step))
    moves = jnp.where(aligned((places > 0) & (places < _IMAGES - 1), moves), moves, 0)
    # An image whose step turns back has overshot.
    overshot = _by_image(moves * string.moves) < 0
    rates = jnp.where(overshot, string.rates / 2, jnp.minimum(1.1 * string.rates, 1))
    moved = images + aligned(rates, moves) * moves

    means = jax.vmap(lambda x: problem.evaluate(x).output)(moved)
    lengths = jnp.sqrt(_by_image(jnp.diff(means, axis=0) ** 2))
    arc = jnp.concatenate([jnp.zeros_like(lengths[:1]), jnp.cumsum(lengths)])
    pinned = jnp.where(string.is_climbing, top, _IMAGES - 1)
    knots = jnp.stack([0 * pinned, pinned, 0 * pinned + _IMAGES - 1])
    even = jnp.interp(places.astype(arc.dtype), knots.astype(arc.dtype), arc[knots])
    at = jnp.interp(even, arc, places.astype(arc.dtype))
    at = jnp.where((places == 0) | (places == pinned) | (places == _IMAGES - 1), places, at)
    below = jnp.minimum(at.astype(jnp.int32), _IMAGES - 2)
    fraction = aligned(at - below.astype(at.dtype), moved)
    spaced = (1 - fraction) * moved[below] + fraction * moved[below + 1]

    shift = jnp.abs(jax.vmap(lambda x: problem.evaluate(x).output)(spaced) - points.output)
    has_relaxed = jnp.max(shift / aligned(rates, shift)) < _RELAXED
    is_climbing = string.is_climbing | has_relaxed | (string.steps >= _MOST_RELAXING)
    residual = jnp.where(string.is_climbing, points.residual[top], jnp.inf) + 0 * arc[-1]
    return _String(spaced, moves, rates, top, is_climbing, residual, string.steps + 1)


def _by_image(terms: Array) -> Float[Array, " images"]:
    return terms.reshape(len(terms), -1).sum(axis=1)
