"""The climbing string method (Ren and Vanden-Eijnden 2013), for a saddle point between minima."""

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
# The initial path is bent by this much, in the units of the state, to break any symmetry.
_BEND = 0.5
# The highest image starts to climb when the string moves less than _RELAXED, and stops when its
# residual is below _CLOSE.
_RELAXED, _CLOSE = 1e-2, 1e-4
_MOST_RELAXING, _NEWTON_STEPS = 300, 50


class _String(NamedTuple):
    images: Float[Array, " images *state"]
    moves: Float[Array, " images *state"]  # each image's last step, before scaling by its rate
    rates: Float[Array, " images"]
    top: Int[Array, ""]
    is_climbing: Array
    residual: Float[Array, ""]  # the residual of the highest image, once it climbs
    steps: Int[Array, ""]


class ClimbingString(AbstractSolver):
    """A solver for the highest point on the minimum-energy path from `begin` to `end`.

    The string is a sequence of states, called images, between the two ends. It moves downhill by
    damped steps, and the images are respaced evenly after each step. Then the highest image
    reverses the component of its step along the string, and so climbs to the saddle point. Newton's
    method refines the result.
    """

    begin: Array
    end: Array

    def _run(self, problem: Any, at_temperature: Callable, x: Array, plan: Plan) -> Outcome:
        along = aligned(np.linspace(0, 1, _IMAGES, dtype=x.dtype), x[None])
        bend = _BEND * jnp.sin(np.pi * along) * fixed_noise(x)[None]
        images = (1 - along) * self.begin[None] + along * self.end[None] + bend + 0 * x[None]
        zero = jnp.zeros_like(x, jnp.int32, shape=())
        rates = jnp.full_like(x, 0.5, shape=(_IMAGES,))
        string = _String(
            images,
            0 * images,
            rates,
            top=zero,
            is_climbing=zero > 0,
            residual=rates[0] + jnp.inf,
            steps=zero,
        )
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
    # Saturated entries change a lot but hardly affect the means, so they get little weight here.
    dual = tangent * points.weight[top] ** 2
    uphill = step - 2 * tangent * jnp.sum(dual * step) / jnp.sum(dual * tangent)
    moves = points.step.at[top].set(jnp.where(string.is_climbing, uphill, step))
    moves = jnp.where(aligned((places > 0) & (places < _IMAGES - 1), moves), moves, 0)
    # If an image's step reverses direction, the image has overshot, so its rate is halved.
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
