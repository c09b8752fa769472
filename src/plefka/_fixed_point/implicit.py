"""Derivatives of a fixed point by the implicit function theorem, in either mode and to any order.

From x = F(θ, x) follows (I - J) dx = ∂F/∂θ dθ. The objective is stationary in x, so its
derivative is ∂value/∂θ dθ and needs no linear solve. Both rules are written in terms of the
differentiable point itself, which is what makes their own derivatives right.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PyTree

from .problem import AbstractProblem, Point


class Root(NamedTuple):
    """The parts of a `Point` that carry derivatives."""

    x: Array
    output: Array
    value: Float[Array, ""]


def stop_gradient(tree: PyTree) -> PyTree:
    """`lax.stop_gradient` on the arrays of a pytree."""
    return jax.tree.map(lambda x: jax.lax.stop_gradient(x) if eqx.is_array(x) else x, tree)


def differentiable(
    bind: Callable[[PyTree], AbstractProblem],
    parameters: PyTree,
    point: Point,
    trusted: Bool[Array, ""],
) -> Root:
    """Give `point`, a fixed point of `bind(parameters)` found elsewhere, its derivatives.

    If it is not `trusted`, every derivative that uses it is NaN. A loss that masks it out gets
    exactly zero from it, so one bad member of a batch leaves shared parameters unharmed.
    """
    root = stop_gradient(Root(point.x, point.output, point.value))
    return _attach(parameters, root, trusted, bind=bind)


@eqx.filter_custom_jvp
def _attach(parameters: PyTree, root: Root, trusted: Array, *, bind: Callable) -> Root:
    return root


@_attach.def_jvp
def _attach_jvp(primals: Any, tangents: Any, *, bind: Callable) -> tuple[Root, Root]:
    parameters, _, trusted = primals
    root = _attach(*primals, bind=bind)
    parameters, x = jax.tree.map(finite_part, (parameters, root.x))
    d_parameters = tangents[0]

    def at_fixed_x(parameters: PyTree) -> tuple[Array, Array, Array]:
        point = bind(parameters).evaluate(x)
        return point.step, point.output, point.value

    _, moved = eqx.filter_jvp(at_fixed_x, (parameters,), (d_parameters,))
    d_step, d_output, d_value = (
        jnp.zeros_like(like) if d is None else d for d, like in zip(moved, root, strict=True)
    )
    problem = bind(parameters)
    frozen, frozen_x = stop_gradient((problem, x))
    dx = jax.lax.custom_linear_solve(
        lambda v: -jax.jvp(lambda x: problem.evaluate(x).step, (x,), (v,))[1],
        d_step,
        solve=lambda _, rhs: frozen.solve_linear(frozen_x, rhs, transpose=False),
        transpose_solve=lambda _, rhs: frozen.solve_linear(frozen_x, rhs, transpose=True),
    )
    d_output += jax.jvp(lambda x: problem.evaluate(x).output, (x,), (dx,))[1]
    return root, spoil_unless(trusted, Root(dx, d_output, d_value))


def finite_part(leaf: Any) -> Any:
    """Zero in place of NaN and infinity, so that a zero cotangent stays zero on its way back."""
    return _finite_part(leaf) if eqx.is_inexact_array(leaf) else leaf


@jax.custom_jvp
def _finite_part(x: Array) -> Array:
    return jnp.where(jnp.isfinite(x), x, 0)


_finite_part.defjvp(lambda primals, tangents: (_finite_part(*primals), tangents[0]))


def spoil_unless(trusted: Array, tangents: PyTree) -> PyTree:
    """The identity, except that non-zero tangents and cotangents turn NaN if not `trusted`."""

    def spoil(_: Any, tree: PyTree) -> PyTree:
        return jax.tree.map(lambda t: jnp.where(trusted | (t == 0), t, jnp.nan), tree)

    # JAX transposes only what it takes to be linear, and it takes a solver on trust.
    return jax.tree.map(
        lambda t: jax.lax.custom_linear_solve(lambda v: v, t, spoil, symmetric=True), tangents
    )


@jax.custom_jvp
def nan_unless(trusted: Bool[Array, ""], x: Array) -> Array:
    """x if `trusted`; otherwise NaN, with derivatives that are NaN unless they are masked out."""
    return jnp.where(trusted, x, jnp.nan)


nan_unless.defjvp(lambda args, tangents: (nan_unless(*args), spoil_unless(args[0], tangents[1])))
