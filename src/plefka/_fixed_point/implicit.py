"""Derivatives of a fixed point by the implicit function theorem, in either mode and to any order.

From x = F(θ, x) follows (I - J) dx = ∂F/∂θ dθ, where J = ∂F/∂x. The objective is stationary in x,
so its derivative is ∂value/∂θ dθ and needs no linear solve. Both rules are written in terms of the
differentiable point itself, which makes the higher derivatives correct too.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, PyTree

from .._support.arrays import peak
from .._support.batching import in_chunks, is_in_batch
from .gmres import linearised, solve_general


class Root(NamedTuple):
    """The parts of a fixed point that carry derivatives."""

    x: Array
    output: Array
    value: Any
    beliefs: Any = None  # None if the caller does not need them


def stop_gradient(tree: PyTree) -> PyTree:
    """Apply `lax.stop_gradient` to the arrays of a pytree."""
    return jax.tree.map(lambda x: jax.lax.stop_gradient(x) if eqx.is_array(x) else x, tree)


def differentiable(
    bind: Callable[[PyTree], Any],
    parameters: PyTree,
    root: Root,
    trusted: Bool[Array, ""],
    workspace: int = 0,
    *,
    any_index: bool = False,
) -> Root:
    """Attach implicit derivatives to `root`, an already computed fixed point of `bind(parameters)`.

    If `trusted` is false, every derivative that uses the root is NaN. However, a loss that masks
    the root out gets a contribution of exactly zero, so one failed member of a batch does not spoil
    the gradient of shared parameters.

    `workspace` limits how many members are differentiated at once, as in `in_chunks`. Set
    `any_index` if the root may be a saddle point. GMRES then replaces the problem's `solve_linear`,
    which may assume a stable point.
    """
    options = {"bind": bind, "workspace": workspace, "any_index": any_index}
    return _attach(parameters, stop_gradient(root), trusted, **options)


@eqx.filter_custom_jvp
def _attach(parameters: PyTree, root: Root, trusted: Array, **options: Any) -> Root:
    return root


@_attach.def_jvp
def _attach_jvp(
    primals: Any, tangents: Any, *, bind: Callable, workspace: int, any_index: bool
) -> tuple[Root, Root]:
    parameters, _, trusted = primals
    root = _attach(*primals, bind=bind, workspace=workspace, any_index=any_index)
    frozen = stop_gradient((parameters, root.x))
    parameters, x = jax.tree.map(finite_part, (parameters, root.x))
    d_parameters = tangents[0]

    def moved(parameters: PyTree, x: Array) -> Root:
        """Evaluate the problem, and return a `Root` whose field `x` holds the step F(x) - x."""
        point = (problem := bind(parameters)).evaluate(x)
        beliefs = None if root.beliefs is None else problem.beliefs(x)
        return Root(point.step, point.output, point.value, beliefs)

    def solve(rhs: Array, transpose: bool) -> Array:
        def run(parameters: PyTree, x: Array, rhs: Array) -> Array:
            if any_index:
                answer = solve_general(linearised(bind(parameters), x, transpose=transpose), rhs)
            else:
                answer = bind(parameters).solve_linear(x, rhs, transpose=transpose)
            return jnp.where(peak(rhs) == 0, 0, answer)

        return in_chunks(run, *frozen, rhs, workspace=workspace)

    _, direct = eqx.filter_jvp(lambda each: moved(each, x), (parameters,), (d_parameters,))
    direct = jax.tree.map(lambda a, b: jnp.zeros_like(a) if b is None else b, root, direct)
    through_x = jax.linearize(lambda x: moved(parameters, x)._replace(value=None), x)[1]
    dx = jax.lax.custom_linear_solve(
        lambda v: -through_x(v).x,
        direct.x,
        solve=lambda _, rhs: solve(rhs, transpose=False),
        transpose_solve=lambda _, rhs: solve(rhs, transpose=True),
    )
    _, d_output, _, d_beliefs = through_x(dx)
    d_beliefs = jax.tree.map(jnp.add, direct.beliefs, d_beliefs)
    return root, spoil_unless(trusted, Root(dx, direct.output + d_output, direct.value, d_beliefs))


def finite_part(leaf: Any) -> Any:
    """Replace NaN and infinity by zero, so that a zero cotangent stays zero in reverse mode."""
    return _finite_part(leaf) if eqx.is_inexact_array(leaf) else leaf


@jax.custom_jvp
def _finite_part(x: Array) -> Array:
    return jnp.where(jnp.isfinite(x), x, 0)


_finite_part.defjvp(lambda primals, tangents: (_finite_part(*primals), tangents[0]))


def spoil_unless(trusted: Array, tangents: PyTree, *, of_nan: bool = False) -> PyTree:
    """Return the tangents, but turn non-zero tangents and cotangents into NaN if not `trusted`.

    Set `of_nan` if the untrusted primal values are NaN. A loss such as a square then sends back the
    cotangent 0 × NaN, even if that value is masked out. Within a batch this would spoil the
    gradient for the other members, so there a NaN cotangent is treated as zero.
    """

    def spoil(_: Any, t: Array) -> Array:
        return jnp.where(trusted | (t == 0), t, jnp.nan)

    def spoil_back(_: Any, t: Array) -> Array:
        masked = ~trusted & is_in_batch(trusted) & jnp.isnan(t) if of_nan else False
        return spoil(_, jnp.where(masked, 0, t))

    # JAX can transpose only linear operations, and `spoil` is not linear. Passing it as the solver
    # of `custom_linear_solve` works, because JAX does not check that a solver is linear.
    return jax.tree.map(
        lambda t: jax.lax.custom_linear_solve(lambda v: v, t, spoil, spoil_back), tangents
    )


@jax.custom_jvp
def nan_unless(trusted: Bool[Array, ""], x: Array) -> Array:
    """Return x if `trusted`, and otherwise NaN, whose derivatives are NaN unless masked out."""
    return jnp.where(trusted, x, jnp.nan)


@nan_unless.defjvp
def _nan_unless_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    return nan_unless(*primals), spoil_unless(primals[0], tangents[1], of_nan=True)
