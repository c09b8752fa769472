"""Pseudo-arclength continuation, which follows a solution along a parameter and through folds."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from .._fixed_point.driver import Plan
from .._fixed_point.gmres import gmres, linearised
from .._fixed_point.implicit import Root, differentiable, finite_part, stop_gradient
from .._fixed_point.problem import Point
from .._fixed_point.root_finder import RootFinder
from .._free_energy.base import AbstractFreeEnergy
from .._solve.setting import bind
from .._solve.solve import make_plan
from .._solve.stability import find_modes, with_derivatives
from .._solve.status import Status, describe_statuses, first_failure
from .._support.arrays import cast, epsilon, inner, is_concrete, peak, select
from .._support.batching import in_chunks, repeat_while
from .._support.checks import check_count, check_scalar
from .._support.device import on_any_mesh
from .._support.memory import check_device_memory
from .._support.summary import batch_of, span, summary
from .family import Family, as_family, as_start

# The step size is adapted so that these quantities stay near or below their targets: the turn of
# the tangent in radians, the change of the parameter as a fraction of its range, and the average
# and largest change of the means. A step is rejected if any of them is more than twice its target.
_TURN, _PARAMETER, _MEAN_CHANGE, _LARGEST_CHANGE = 0.2, 0.04, 0.05, 0.2
_FIRST_LENGTH, _FIRST_STEPS, _CORRECTIONS = 0.01, 100, 8


class Branch(eqx.Module):
    """The result of `continuation`: a curve of solutions, with one row per point.

    The first `count` rows are the points, in order along the curve. The remaining rows are padding,
    and are NaN (or false in `valid`). The means, log Z and eigenvalues can be differentiated with
    respect to the arrays from which `family` builds the model. In these derivatives, the parameter
    of each point is kept fixed.

    Attributes:
        parameters: The value of the parameter, which is the argument of `family`, at each point.
        means: The means of the units at each point.
        log_z: The estimate of log Z at each point, which is minus the free energy G.
        eigenvalues: The lowest eigenvalue at each point, as `stability` computes it. It is positive
            where the solution is a minimum, and changes sign at a critical point.
        valid: True at each point where the approximation is within its range of validity.
        count: The number of points.
        status: A `Status` code. It is `CONVERGED` if the curve was followed until it reached `stop`
            or returned to `start`, `OUT_OF_STEPS` if `max_points` was too small for that, and
            `NOT_FOUND` if the curve could not be followed further.
        converged: True if the status is `CONVERGED`.
    """

    parameters: Float[Array, " points"]
    means: Float[Array, "points n *q"]
    log_z: Float[Array, " points"]
    eigenvalues: Float[Array, " points"]
    valid: Bool[Array, " points"]
    count: Int[Array, ""]
    status: Int[Array, ""]

    @property
    def converged(self) -> Bool[Array, ""]:
        """A flag that is true if the curve was followed to an end of the parameter's range."""
        return self.status == Status.CONVERGED.value

    @summary
    def __repr__(self) -> str:
        signs = np.sign(self.eigenvalues)
        crossings = np.sum(signs[..., 1:] * signs[..., :-1] < 0, axis=-1)
        used = np.asarray(self.parameters)[~np.isnan(self.parameters)]
        return (
            f"{batch_of(self.status.shape)}{describe_statuses(self.status)}; {span(self.count)} "
            f"points, parameters {span(used)}, {span(crossings)} changes of stability"
        )


def continuation(
    family: Callable,
    start: ArrayLike,
    stop: ArrayLike,
    free_energy: AbstractFreeEnergy | None = None,
    *,
    init: Any = None,
    clamp: tuple[ArrayLike, ArrayLike] | None = None,
    max_points: int = 200,
    tol: ArrayLike | None = None,
) -> Branch:
    """Follow a stable or unstable solution as a parameter goes from `start` to `stop`.

    The method takes steps along the curve of solutions (pseudo-arclength continuation). It can
    therefore pass a fold, where the curve turns back and the parameter reverses direction. Where
    two curves cross, such as where a symmetry breaks, it continues straight on. The curve ends when
    the parameter reaches either end of its range. The step size adapts to the curvature. In general
    no point lies exactly on a fold, so use `critical_point` to locate one precisely.

    Args:
        family: A function that takes a scalar parameter and returns a model, or a pair
            `(model, temperature)`. It must work under `jit`.
        start: The first value of the parameter.
        stop: The last value of the parameter. It may be below `start`.
        free_energy: The approximation, `TAP()` by default.
        init: Means, or a `Solution`, near the first point, which may be a saddle. By default the
            first point is the solution that `solve` finds at `start`.
        clamp: A pair `(mask, values)` that fixes the units where `mask` is true, as in `solve`.
        max_points: The maximum number of points, which is also the number of rows in the result.
        tol: The residual to reach at each point, with the same default as in `solve`.

    Returns:
        A `Branch` with the parameter, the means, log Z and the stability at each point.
    """
    bound, model = as_family(family, start, "start", free_energy, clamp)
    check_scalar(stop, "stop", "finite", np.isfinite)
    if is_concrete((start, stop)) and float(start) == float(stop):  # type: ignore[arg-type]
        raise ValueError(
            "start and stop are equal. Pass different values, or use solve for one point."
        )
    as_family(family, stop, "stop", free_energy, clamp)
    max_points, dtype = check_count(max_points, "max_points", 2), model.fields.dtype
    job = f"Keeping {max_points:,} points"
    check_device_memory(3.0 * max_points * model.fields.nbytes, job, "Lower max_points.")
    ends, tol = (cast(start, dtype), cast(stop, dtype)), make_plan(tol, 0, dtype).tol
    return _continuation(bound, *ends, as_start(init, model), tol, max_points)


class _Curve(NamedTuple):
    """The family's equations, plus one equation that confines the unknowns z to a hyperplane.

    z contains the solver state, followed by one entry for the parameter. That entry increases from
    `start` to `stop` by the square root of the state's size, so that it counts as much in the
    arclength as a change of 1 in every entry of the state. It is measured from the point of the
    range that is nearest to zero, so that it is as precise as the parameter itself.
    """

    family: Family
    ends: tuple[Array, Array]
    shape: tuple[int, ...]
    normal: Any = None
    through: Any = None

    @property
    def width(self) -> float:
        """The increase in the last entry of z from `start` to `stop`."""
        return max(float(np.prod(self.shape)), 1) ** 0.5

    @property
    def origin(self) -> Array:
        """The parameter where the last entry of z is zero."""
        return jnp.clip(0, jnp.minimum(*self.ends), jnp.maximum(*self.ends))

    @property
    def unit(self) -> Array:
        """The change of the parameter when the last entry of z rises by 1."""
        return (self.ends[1] - self.ends[0]) / self.width

    @property
    def limits(self) -> Float[Array, " 2"]:
        """The last entry of z at `start` and at `stop`."""
        return (jnp.stack(self.ends) - self.origin) / self.unit

    def split(self, z: Array) -> tuple[Array, Array]:
        """Split z into the solver state and the parameter."""
        return z[:-1].reshape(self.shape), self.origin + self.unit * z[-1]

    def evaluate(self, z: Array) -> Point:
        point = self.family.evaluate(*self.split(z))
        step = jnp.append(point.step, inner(self.normal, self.through - z))
        # Saturated means can hide an error in the state, which would later look like a sharp turn.
        residual = jnp.maximum(point.residual, peak(point.step) / (4 + 4 * peak(point.x)))
        return Point(z, step, jnp.ones_like(point.value), point.output, point.value, residual)


class _Walk(NamedTuple):
    z: Array  # the last point accepted
    means: Array
    tangent: Array  # a unit vector
    length: Float[Array, ""]  # the length of the next step, in units of the curve's `width`
    points: Float[Array, "max_points size"]
    filled: Int[Array, ""]  # the number of rows of `points` that are filled
    has_arrived: Bool[Array, ""]


def _attempt(curve: _Curve, tol: Array, walk: _Walk) -> _Walk:
    """Take one predictor-corrector step along the curve. If it fails, shorten the next step."""
    z, tangent, width, is_first = walk.z, walk.tangent, curve.width, walk.filled == 0
    length = jnp.where(is_first, 0, walk.length * width)
    # The last step lands on an end of the range, and is corrected at that fixed parameter.
    low, high = curve.limits
    end = jnp.where(tangent[-1] > 0, high, low)
    to_end = (end - z[-1]) / tangent[-1]
    is_last = ~is_first & (to_end >= 0) & (to_end <= 1.2 * length)
    guess = z + jnp.where(is_last, to_end, length) * tangent
    guess = guess.at[-1].set(jnp.where(is_last, end, guess[-1]))
    last_axis = jnp.zeros_like(z).at[-1].set(1)
    plane = curve._replace(normal=jnp.where(is_last, last_axis, tangent), through=guess)

    tol = curve.family.tolerance(curve.split(guess)[1], tol)
    rule = RootFinder(shortest=jnp.where(is_first, RootFinder().shortest, 0.5 + 0 * tol))
    steps = jnp.where(is_first, _FIRST_STEPS, _CORRECTIONS + 0 * walk.filled)
    point = rule.find(plane, guess, Plan(tol, steps)).point
    found = point.x.at[-1].set(jnp.where(is_first | is_last, guess[-1], point.x[-1]))
    is_inside = is_first | is_last | ((low < found[-1]) & (found[-1] < high))
    is_root = (point.residual <= tol) & is_inside
    jacobian = linearised(plane._replace(normal=tangent), found)
    onward = gmres(jacobian, jnp.where(is_root, last_axis, 0), 1e-3, 300)
    onward /= jnp.linalg.norm(onward)

    moved = (point.output - walk.means) / jnp.maximum(1, peak(point.output))
    parts = (
        jnp.linalg.norm(onward - tangent) / _TURN,
        jnp.linalg.norm(found - guess) / (_TURN * length),
        jnp.abs(found[-1] - z[-1]) / (_PARAMETER * width),
        jnp.linalg.norm(moved) / (_MEAN_CHANGE * len(moved) ** 0.5),
        peak(moved) / _LARGEST_CHANGE,
    )
    excess = jnp.where(is_root, jnp.max(jnp.stack(parts)), jnp.nan)
    accepted = is_root & (is_first | (excess <= 2)) & jnp.isfinite(onward[-1])
    factor = jnp.where(jnp.isnan(excess), 0.3, jnp.clip(1 / excess, 0.3, 2))
    length = jnp.where(
        is_first, jnp.where(accepted, _FIRST_LENGTH, 0 * length), factor * walk.length
    )
    z, means, tangent = select(accepted, (found, point.output, onward), (z, walk.means, tangent))
    row = jnp.where(accepted, walk.filled, len(walk.points))
    points = walk.points.at[row].set(found, mode="drop")
    count = walk.filled + accepted.astype(jnp.int32)
    return _Walk(z, means, tangent, length, points, count, accepted & is_last)


def _trace(
    family: Family, start: Array, stop: Array, init: Any, tol: Array, max_points: int
) -> tuple[Array, ...]:
    """Return the states and the parameters along the curve, their count, and the status."""
    x = family.minimum(start, None).x if init is None else family.equations(start).start(init)
    is_valid = family.is_valid_input(start, init) & family.is_valid_input(stop) & (start != stop)
    curve = _Curve(family, (start, stop), x.shape)
    z = jnp.append(x, curve.limits[0])
    walk = _Walk(
        z=z,
        means=jnp.zeros_like(family.at(start)[0].fields),
        tangent=jnp.zeros_like(z).at[-1].set(1),
        length=is_valid.astype(z.dtype),
        points=jnp.broadcast_to(finite_part(z), (max_points, z.size)),
        filled=jnp.zeros_like(start, jnp.int32),
        has_arrived=jnp.zeros_like(start, bool),
    )
    shortest = epsilon(z.dtype) ** 0.5 / 100
    walk = repeat_while(
        lambda w: ~w.has_arrived & (w.filled < max_points) & (w.length > shortest),
        lambda w: _attempt(curve, tol, w),
        walk,
        is_long=True,
    )
    status = first_failure(
        {
            Status.INVALID_INPUT: ~is_valid,
            Status.OUT_OF_STEPS: ~walk.has_arrived & (walk.filled == max_points),
            Status.NOT_FOUND: ~walk.has_arrived,
        }
    )
    states, values = jax.vmap(curve.split)(walk.points)
    # The first point, and the last point of a complete curve, lie exactly on an end of the range.
    end = jnp.where(walk.z[-1] > curve.limits.mean(), stop, start)
    rows = np.arange(max_points, dtype=np.int32)
    values = jnp.where(walk.has_arrived & (rows == walk.filled - 1), end, values)
    return states, values.at[0].set(start), walk.filled, status


@eqx.filter_jit
@on_any_mesh
def _continuation(
    family: Family, start: Array, stop: Array, init: Any, tol: Array, max_points: int
) -> Branch:
    frozen = stop_gradient((family, start, stop, init, tol))
    states, values, count, status = in_chunks(_trace, *frozen, max_points)
    used, family = np.arange(max_points, dtype=np.int32) < count, jax.tree.map(finite_part, family)

    @jax.checkpoint
    def describe(mode: Array, row: tuple[Array, Array, Array]) -> tuple[Array, tuple]:
        """Compute one point's derivatives and stability.

        `mode` is the previous point's lowest eigenvector, which is used as the starting guess.
        """
        x, parameter, is_used = row
        parameters = family.at(parameter)
        point = bind(stop_gradient(parameters)).evaluate(x)
        root = Root(x, point.output, point.value)
        root = differentiable(bind, parameters, root, is_used, any_index=True)
        modes = find_modes((parameters, x), 1, needed=is_used, guess=mode)
        lowest = with_derivatives((parameters, root.x), modes).values
        valid = stop_gradient(family).examine(x, parameter, is_used).valid & is_used
        numbers = (jnp.where(is_used, x, jnp.nan) for x in (root.output, -root.value, lowest[0]))
        return finite_part(modes.vectors[0]), (*numbers, valid)

    blank = jnp.zeros_like(stop_gradient(family.at(values[0])[0].fields))
    rows = jax.lax.scan(describe, blank, (states, finite_part(values), used))[1]
    means, log_z, lowest, valid = rows
    return Branch(jnp.where(used, values, jnp.nan), means, log_z, lowest, valid, count, status)
