"""The stationary state of a kinetic Ising model, found as a fixed point of one time step."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from .._fixed_point.anderson import Anderson
from .._fixed_point.driver import Outcome, Plan, settle
from .._fixed_point.implicit import Root, differentiable, finite_part, nan_unless, stop_gradient
from .._fixed_point.nonsymmetric import solve_affine, stays_near
from .._fixed_point.problem import AbstractProblem, Point
from .._models.kinetic_ising import KineticIsing, check_chain
from .._solve.solve import check_max_steps
from .._solve.status import Status, describe_statuses
from .._support.arrays import cast, default_tolerance, fixed_noise, inner
from .._support.checks import check_non_negative
from .._support.summary import batch_of, span, summary
from .evolve import as_start
from .steps import Dynamics, dynamics_for

_PLAIN_STEPS, _POWER_STEPS = 20, 100


class Stationary(eqx.Module):
    """The result of `stationary`: the statistics of a kinetic Ising model's stationary state.

    The statistics are NaN unless `converged` is true.

    Attributes:
        means: The mean of each spin, of shape `(n,)`.
        covariance: The equal-time covariance matrix, of shape `(n, n)`.
        delayed_covariance: The covariances D at a lag of one step. Entry `[i, j]` is the covariance
            of spin i with spin j one step earlier.
        entropy_production: The entropy production Σᵢⱼ (Jᵢⱼ - Jⱼᵢ) Dᵢⱼ in nats per step, where J is
            the coupling matrix and D is `delayed_covariance`.
        status: A `Status` code. `UNSTABLE` means that the dynamics move away from the fixed point,
            for example into a cycle. With the method `"exact"`, `OUT_OF_STEPS` can also mean that
            the Markov chain mixes so slowly that rounding error hides its stationary distribution.
    """

    means: Float[Array, " n"]
    covariance: Float[Array, "n n"]
    delayed_covariance: Float[Array, "n n"]
    entropy_production: Float[Array, ""]
    status: Int[Array, ""]

    @property
    def converged(self) -> Bool[Array, ""]:
        """A flag that is True if the fixed point met the tolerance and attracts nearby states."""
        return self.status == Status.CONVERGED.value

    @summary
    def __repr__(self) -> str:
        return (
            f"{batch_of(self.status.shape)}{describe_statuses(self.status)}; means "
            f"{span(self.means)}, entropy production {span(self.entropy_production)}"
        )


def stationary(
    chain: KineticIsing,
    *,
    method: str = "gaussian",
    init: ArrayLike = 0.0,
    tol: ArrayLike | None = None,
    max_steps: ArrayLike = 1000,
) -> Stationary:
    """Find the stationary state of a kinetic Ising model, which a time step leaves unchanged.

    The result can be differentiated to any order, by implicit differentiation.

    Args:
        chain: The `KineticIsing` model. Its fields must not vary in time.
        method: How a step is computed, as in `evolve`: `"weiss"`, `"tap"`, `"gaussian"`, or for up
            to 14 spins `"exact"`.
        init: The means to start from, of shape `(n,)`, or one number for all spins. If the
            mean-field equations have several stationary states, the start selects one of them.
        tol: The residual to reach. The default is 2e-6 in float32, and 1e-12 in float64.
        max_steps: The maximum number of solver steps.

    Returns:
        A `Stationary` with the means, the covariances, the entropy production and a status.
    """
    check_chain(chain)
    if chain.fields.ndim > 1:
        raise ValueError(
            "The fields vary in time, so there is no stationary state. Use evolve instead."
        )
    tol = default_tolerance(chain.fields) if tol is None else tol
    check_non_negative(tol, "tol")
    check_max_steps(max_steps)
    dynamics = dynamics_for(method, len(chain.fields), covariances=True)
    plan = Plan(cast(tol, chain.fields.dtype), cast(max_steps, np.int32))
    return _stationary(
        _Step(chain, dynamics), as_start(init, chain, "init"), plan, exact=method == "exact"
    )


class _Step(AbstractProblem):
    """One time step of a kinetic Ising model, as a fixed-point problem for the solver."""

    chain: KineticIsing
    dynamics: Dynamics = eqx.field(static=True)

    def image(self, x: Array) -> tuple[Array, Any]:
        return self.dynamics.step(self.chain.couplings, self.chain.fields, x)

    def evaluate(self, x: Array) -> Point:
        image, statistics = self.image(x)
        residual = jnp.max(jnp.abs(image - x)) / jnp.max(jnp.abs(image))
        return Point(x, image - x, jnp.ones_like(x), statistics.means, 0 * x[0], residual)

    def improves(self, old: Point, new: Point) -> Bool[Array, ""]:
        return stays_near(old, new)

    def solve_linear(self, x: Array, rhs: Array, *, transpose: bool) -> Array:
        push = self._jacobian(x)
        pull = jax.linear_transpose(push, x)
        return solve_affine((lambda y: pull(y)[0]) if transpose else push, rhs, lambda y: y)

    def instability(self, point: Point, needed: Array) -> tuple[Bool[Array, ""], Array]:
        """Return whether a small perturbation grows on average, and its final direction.

        Averaging the growth rate over many steps also detects an unstable pair of complex
        eigenvalues.
        """
        push = self._jacobian(point.x)

        def grow(y: Array, _: None) -> tuple[Array, Array]:
            size = jnp.linalg.norm(image := push(y))
            return image / jnp.where(size > 0, size, 1), jnp.log(size)

        direction, rates = jax.lax.scan(grow, fixed_noise(point.x) + 0.5, length=_POWER_STEPS)
        return rates[_POWER_STEPS // 2 :].mean() > 1e-3, direction

    def _jacobian(self, x: Array) -> Callable[[Array], Array]:
        return jax.linearize(lambda x: self.image(x)[0], x)[1]


@eqx.filter_jit
def _stationary(problem: _Step, means: Array, plan: Plan, exact: bool) -> Stationary:
    frozen, means, plan = stop_gradient((problem, means, plan))

    def reach(start: Array, _: Any) -> tuple[Array, Outcome]:
        # Anderson extrapolation does not follow the dynamics, so take plain steps first to enter
        # the basin of attraction that the dynamics would reach.
        start = jax.lax.fori_loop(0, _PLAIN_STEPS, lambda _, x: frozen.image(x)[0], start)
        found = settle(Anderson(), frozen, start, plan)
        return jnp.zeros_like(start).at[found.x.argmax()].set(1), found

    # One step moves almost no probability between well-separated modes, so the residual can be
    # small even if their weights are wrong. The exact stationary distribution is unique, so it is
    # solved for twice: from the uniform distribution, and then from the most probable configuration
    # that the first solve found. The two results must agree.
    start = frozen.dynamics.start(0 * means if exact else means)
    reached = jax.lax.scan(reach, start, length=1 + exact)[1]
    point = jax.tree.map(lambda x: x[0], reached)
    apart = jnp.abs(reached.x[-1] - point.x).sum()
    met = (point.residual <= plan.tol) & (apart**2 <= plan.tol)
    failures = [~jnp.isfinite(point.residual), ~met, point.unstable]
    codes = [np.int32(x) for x in (Status.NOT_FINITE, Status.OUT_OF_STEPS, Status.UNSTABLE)]
    status = jnp.select(failures, codes, np.int32(Status.CONVERGED))
    trusted, root = status == Status.CONVERGED.value, Root(point.x, point.output, point.value)
    x = differentiable(lambda problem: problem, problem, root, trusted).x
    problem, x = jax.tree.map(finite_part, (problem, x))
    found, couplings = problem.image(x)[1], problem.chain.couplings
    figures = (*found, inner(couplings - couplings.T, found.delayed))
    return Stationary(*(nan_unless(trusted, x) for x in figures), status)  # type: ignore[call-arg]
