"""Linear response: correlations from the curvature of the free energy."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from .._fixed_point.implicit import Root, differentiable, finite_part, nan_unless, stop_gradient
from .._models.model import AbstractModel, check_model, with_couplings
from .._support.arrays import as_array, concrete
from .._support.checks import check_instance
from .._support.device import on_any_mesh
from .._support.memory import check_device_memory
from ..units._base import are_categories, are_spins
from .setting import Parameters, bind, prepare, reachable_tolerance, run_checks
from .solution import Solution
from .status import Status


def covariance(model: AbstractModel, solution: Solution) -> Float[Array, "..."]:
    """Compute the covariance ⟨sᵢsⱼ⟩ - ⟨sᵢ⟩⟨sⱼ⟩ of the units by linear response.

    The covariance is the inverse Hessian of the free energy (Kappen and Rodríguez 1998, eq. 5).
    Computing it costs O(n³). Divided by T², it is the Hessian of `log_z` with respect to the
    fields.

    Args:
        model: The model that was solved.
        solution: The result of `solve` on this model. Its free energy, temperature and clamp are
            used here too.

    Returns:
        An array of shape `(n, n)`, or `(n, d, n, d)` for vector units. The rows and columns of
            clamped units are zero.

    Raises:
        ValueError: If `solution` is not a stable solution of `model`. Under `jit` or `vmap`, the
            result is NaN instead.

    Examples:
        Two spins with coupling 0.2 have the exact covariance tanh(0.2) = 0.197.

        >>> model = pf.Ising([[0.0, 0.2], [0.2, 0.0]])
        >>> matrix = pf.covariance(model, pf.solve(model))
        >>> print(f"{matrix[0, 1]:.2f}")
        0.19
    """
    check_arguments(model, solution)
    n, remedy = model.fields.size, "Use response, which does not form the matrix."
    check_device_memory(4 * n * model.fields.nbytes, f"The covariance of {n:,} spins", remedy)
    return explain_failure(model, solution, *_covariance(model, solution))


def response(model: AbstractModel, solution: Solution, vector: ArrayLike) -> Float[Array, " n *q"]:
    """Multiply the linear-response covariance by a vector, without forming the matrix.

    This costs about as much as one solve. Divided by T, the result is the derivative of the means
    when the fields change in the direction of `vector`.

    Args:
        model: The model that was solved.
        solution: The result of `solve` on this model. A saddle point from `solve` with
            `stable=False` is also accepted.
        vector: An array in the shape of the means.

    Returns:
        The product `covariance(model, solution) @ vector`, in the shape of the means.

    Raises:
        ValueError: If `solution` is not a stable solution of `model`. Under `jit` or `vmap`, the
            result is NaN instead.
    """
    check_arguments(model, solution)
    array = as_array(vector, "vector")
    if array.shape != model.fields.shape:
        raise ValueError(
            f"vector has shape {array.shape}, but the means have shape {model.fields.shape}. "
            "Pass one entry for each spin, or use jax.vmap for several vectors."
        )
    result = _response(model, solution, jnp.asarray(array, model.fields.dtype))
    return explain_failure(model, solution, *result)


def pair_marginals(model: AbstractModel, solution: Solution) -> Float[Array, "*pairs q q"]:
    """Compute the joint distribution p(sᵢ, sⱼ) of each pair for which the model stores a coupling.

    The distributions come from the derivative of log Z with respect to the couplings, so the cost
    is proportional to the number of couplings. Under `Bethe` they are the pair beliefs, and under
    `Weiss` they are products of the marginals. Under `TAP` and higher orders of Plefka's expansion,
    entries can be negative.

    Args:
        model: The model that was solved. `Ising`, `SparseIsing` and `Potts` are supported. So is a
            `Model` with a `Dense` or `Sparse` operator, if its units are spins, or are categorical
            with a q × q block of couplings for each pair.
        solution: The result of `solve` on this model. A saddle point from `solve` with
            `stable=False` is also accepted.

    Returns:
        A table of probabilities for each pair. For spins the shape is that of the couplings
            followed by `(2, 2)`, with -1 before +1. For `Potts` it is `(n, n, q, q)`.

    Raises:
        ValueError: If `solution` is not a stable solution of `model`. Under `jit` or `vmap`, the
            result is NaN instead.
    """
    check_arguments(model, solution)
    has_blocks = are_categories(model.units) and model.operator.block_shape
    if model.operator.stored_couplings is None or not (are_spins(model.units) or has_blocks):
        raise ValueError(
            "pair_marginals needs spins, or categories with a block of couplings for each pair, "
            "on a Dense or Sparse operator. Use covariance, or the gradient of log_z with respect "
            "to the operator."
        )
    return explain_failure(model, solution, *_pair_marginals(model, solution))


@eqx.filter_jit
@on_any_mesh
def _pair_marginals(model: AbstractModel, solution: Solution) -> tuple[Array, Array]:
    def log_z(couplings: Array) -> tuple[Array, tuple[Array, Array]]:
        _, root, trusted, _ = recheck(with_couplings(model, couplings), solution)
        return -solution._setting.temperature * root.value, (root.output, trusted)

    slopes, (means, trusted) = jax.grad(log_z, has_aux=True)(model.operator.stored_couplings)
    return nan_unless(trusted, _pair_tables(with_couplings(model, slopes), means)), trusted


def _pair_tables(slopes: AbstractModel, means: Array) -> Array:
    """Return the pair marginals, given a model whose couplings hold the derivatives of log Z."""
    graph = slopes.operator.pair_operator.as_graph(means)
    i, j, first, second = (
        graph.by_pair(end(x))[..., None]
        for x in (jnp.arange(len(means)), means)
        for end in (graph.at_targets, graph.at_sources)
    )
    products, same = (
        graph.entries_a_pair * graph.by_pair(graph.edge_couplings()),
        (i == j)[..., None],
    )
    if graph.block_shape:
        identity = jax.lax.broadcast_to_rank(jnp.eye(means.shape[1], dtype=bool), first.ndim)
        return jnp.where(same, jnp.where(identity, first, 0), products)
    signs = np.mgrid[-1:2:2, -1:2:2].astype(means.dtype)
    a, b = (jax.lax.broadcast_to_rank(x, same.ndim) for x in signs)
    products = jnp.where(same, 1, products[..., None, None])
    tables = (1 + a * first[..., None] + b * second[..., None] + a * b * products) / 4
    couplings: Any = slopes.operator.stored_couplings
    return tables.reshape(*couplings.shape, 2, 2)


@eqx.filter_jit
@on_any_mesh
def _covariance(model: AbstractModel, solution: Solution) -> tuple[Array, Array]:
    parameters, root, trusted, _ = recheck(model, solution)
    parameters, x = jax.tree.map(finite_part, (parameters, root.x))
    matrix = bind(parameters).covariance(x)
    trusted &= jnp.all(jnp.isfinite(jnp.diagonal(matrix.reshape(root.output.size, -1))))
    return nan_unless(trusted, matrix), trusted


@eqx.filter_jit
@on_any_mesh
def _response(model: AbstractModel, solution: Solution, vector: Array) -> tuple[Array, Array]:
    def means(fields: Array) -> tuple[Array, Array]:
        _, root, trusted, _ = recheck(model.with_fields(fields), solution)
        return root.output, trusted

    push = solution._setting.temperature * vector
    _, result, trusted = jax.jvp(means, (model.fields,), (push,), has_aux=True)
    trusted &= jnp.all(jnp.isfinite(result)) | ~jnp.all(jnp.isfinite(vector))
    return nan_unless(trusted, result), trusted


def recheck(model: AbstractModel, solution: Solution) -> tuple[Parameters, Root, Array, Array]:
    """Check a solution against a model, and make it a differentiable function of that model.

    Return the parameters of the equations, the fixed point, and two flags. The first flag says
    whether the point is a converged solution of this model. The second says whether the solution
    came from this model, converged or not. Derivatives include the change of the solution with the
    model, even if `solve` was called outside `grad`.
    """
    parameters, valid = prepare(model, solution._setting)
    frozen = stop_gradient(parameters)
    point, floor = bind(frozen).evaluate(solution._state), reachable_tolerance(frozen)
    stable = solution.converged | (solution.status == Status.OUTSIDE_VALIDITY.value)
    close = (solution.status == Status.OUT_OF_STEPS.value) & (solution.residual <= floor)
    belongs = run_checks(frozen, valid)[0] & (point.residual <= solution.residual + 10 * floor)
    root, trusted = Root(point.x, point.output, point.value), belongs & (stable | close)
    root = differentiable(bind, parameters, root, trusted, any_index=not solution._setting.stable)
    return parameters, root, trusted, belongs


def check_arguments(model: AbstractModel, solution: Solution) -> None:
    """Raise an error unless the arguments are one model and one solution of matching shape."""
    check_model(model)
    check_instance(solution, Solution, "solution", "plefka.solve(model)")
    have, want = solution.means, model.fields
    if have.shape != want.shape or have.dtype != want.dtype:
        raise ValueError(
            f"The solution has {have.dtype} means of shape {have.shape}, but the model needs "
            f"{want.dtype} of shape {want.shape}. Pass a solution of this model. For a batch of "
            "solutions, use jax.vmap."
        )


def explain_failure(
    model: AbstractModel, solution: Solution, result: Array, trusted: Array
) -> Array:
    """Return `result`, or raise an error that gives the cause if `trusted` is known to be false."""
    known = concrete(trusted)
    if known is None or known:
        return result
    check_model(model, values=True)
    status = Status(int(solution.status))
    if status not in (Status.CONVERGED, Status.OUTSIDE_VALIDITY):
        raise ValueError(f"Linear response needs a converged solution. {status.message}")
    raise ValueError(
        "The solution is not a stable solution of this model: it belongs to another model, or "
        "lies at a critical point, where the response is infinite. Call solve on this model, "
        "or change the temperature."
    )
