"""Newton's method for fixed points that may be saddle points, which a minimiser cannot reach."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from .._support.arrays import epsilon, select
from .._support.batching import repeat_while
from .driver import AbstractSolver, AbstractUpdateRule, Outcome, Plan, Run, begin, iterate
from .gmres import gmres, linearised
from .problem import Point

_SHORTEST, _LINEAR_STEPS = 2.0**-10, 300


class _Memory(NamedTuple):
    sizes: Float[Array, " window"]  # the norms of F(x) - x at the most recent points
    moved: Bool[Array, ""]  # whether the last Newton step was accepted


class RootFinder(AbstractUpdateRule):
    """Newton-GMRES, with each step halved until it reduces the norm of F(x) - x.

    The problem needs only an `evaluate` method. If no step helps, the run ends early with a
    residual above `tol`. The final point is never reported as unstable.

    Attributes:
        enough: Below this residual, only full steps are tried, and they must reduce the norm by
            30%. Set it together with a `tol` of zero to get all the accuracy that rounding allows.
        shortest: The smallest fraction of a step to try.
        last_reach: If set, a step may change the last entry of the state by at most this much, or
            by a fifth of that entry if this is more. The other entries then take shorter steps too.
            Short steps are less likely to overshoot the nearest root.
        window: A step must improve on the worst of this many previous points. This helps near a
            singular root, where full steps converge even though some of them increase the norm.
    """

    enough: Any = 0.0
    shortest: Any = _SHORTEST
    last_reach: float | None = eqx.field(static=True, default=None)
    window: int = eqx.field(static=True, default=1)
    _starts_blank: ClassVar[bool] = True
    _can_unroll: ClassVar[bool] = False

    def init(self, point: Point) -> _Memory:
        return _Memory(jnp.zeros_like(point.residual, shape=self.window), moved=point.residual >= 0)

    def step(self, problem: Any, point: Point, memory: _Memory) -> tuple[Point, _Memory]:
        eps, size = epsilon(point.x.dtype), jnp.linalg.norm(point.step)
        forcing = jnp.clip(point.residual, eps**0.5, 0.01)
        tol = jnp.minimum(jnp.maximum(forcing * size, eps * jnp.linalg.norm(point.x)), size / 2)
        direction = gmres(linearised(problem, point.x), point.step, tol, _LINEAR_STEPS)
        # Near a fold the Newton step is huge. Limit it, or it would jump to a distant solution.
        reach = 1 + jnp.abs(point.x) / 2 + jnp.abs(point.step)
        if self.last_reach is not None:
            reach = (1 + jnp.abs(point.x)) / 4
            reach = reach.at[-1].set(jnp.maximum(self.last_reach, jnp.abs(point.x[-1]) / 5))
        longest = 1 / jnp.max(jnp.abs(direction) / reach, initial=1)
        is_polishing, sizes = point.residual <= self.enough, jnp.append(memory.sizes[1:], size)

        def shorten(carry: tuple[Point, Array, Array]) -> tuple[Point, Array, Array]:
            length = carry[1]
            trial = problem.evaluate(point.x + length * longest * direction)
            goal = jnp.where(is_polishing, 0.7, 1 - length * longest / 10) * sizes.max()
            gains = (jnp.linalg.norm(trial.step) < goal) & (trial.residual >= 0)
            return (
                trial,
                jnp.where(is_polishing, 0, length / 2),
                gains | (point.residual == jnp.inf),
            )

        trial, _, accepted = repeat_while(
            lambda carry: ~carry[2] & (carry[1] >= self.shortest),
            shorten,
            (point, jnp.ones_like(size), jnp.zeros_like(size, bool)),
            is_long=True,
        )
        return select(accepted, trial, point), _Memory(sizes, accepted)

    def find(self, problem: Any, x: Array, plan: Plan) -> Run:
        """Run from x until the plan says to stop, or until no step helps."""
        return iterate(self, problem, begin(problem, x, plan), plan, lambda _, last: last.moved)

    def _run(self, problem: Any, at_temperature: Callable, x: Array, plan: Plan) -> Outcome:
        run = self.find(problem, x, plan)
        found = _examined(problem, run, plan.tol)
        return found._replace(unstable=jnp.zeros_like(found.unstable))


class Examiner(AbstractSolver):
    """A solver that takes no step, and only tests its start for stability and validity."""

    def _run(self, problem: Any, at_temperature: Callable, x: Array, plan: Plan) -> Outcome:
        return _examined(
            problem, begin(problem, x, plan)._replace(point=problem.evaluate(x)), plan.tol
        )


def _examined(problem: Any, run: Run, tol: Float[Array, ""]) -> Outcome:
    point = problem.finished(run.point)
    unstable, valid, _ = problem.examine(point, point.residual <= tol)
    return Outcome.of(run._replace(point=point), unstable=unstable, valid=valid)
