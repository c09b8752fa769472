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
from jaxtyping import Array, Bool, PyTree

from .._support.arrays import peak
from .._support.batching import in_chunks, is_in_batch
from .gmres import linearised, solve_general


class Root(NamedTuple):
    """The parts of a fixed point that carry derivatives."""

    x: Array
    output: Array
    value: Any
    beliefs: Any = None  # if they are wanted


def stop_gradient(tree: PyTree) -> PyTree:
    """`lax.stop_gradient` on the arrays of a pytree."""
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
    """Give `root`, a fixed point of `bind(parameters)` found elsewhere, its derivatives.

    If it is not `trusted`, every derivative that uses it is NaN. A loss that masks it out gets
    exactly zero from it, so one bad member of a batch leaves shared parameters unharmed.
    `workspace` limits how many members are differentiated at once, as in `in_chunks`. A problem's
    own `solve_linear` may rely on a stable point, so with `any_index` GMRES takes its place.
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
        """With the step in the place of x."""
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
    """Zero in place of NaN and infinity, so that a zero cotangent stays zero on its way back."""
    return _finite_part(leaf) if eqx.is_inexact_array(leaf) else leaf


@jax.custom_jvp
def _finite_part(x: Array) -> Array:
    return jnp.where(jnp.isfinite(x), x, 0)


_finite_part.defjvp(lambda primals, tangents: (_finite_part(*primals), tangents[0]))


def spoil_unless(trusted: Array, tangents: PyTree, *, of_nan: bool = False) -> PyTree:
    """The identity, except that non-zero tangents and cotangents turn NaN if not `trusted`.

    If they are those `of_nan`, a loss such as a square sends back 0 × NaN even once it is masked
    out. So within a batch, where the others would suffer, such a cotangent counts as zero.
    """

    def spoil(_: Any, t: Array) -> Array:
        return jnp.where(trusted | (t == 0), t, jnp.nan)

    def spoil_back(_: Any, t: Array) -> Array:
        masked = ~trusted & is_in_batch(trusted) & jnp.isnan(t) if of_nan else False
        return spoil(_, jnp.where(masked, 0, t))

    # JAX transposes only what it takes to be linear, and it takes a solver on trust.
    return jax.tree.map(
        lambda t: jax.lax.custom_linear_solve(lambda v: v, t, spoil, spoil_back), tangents
    )


@jax.custom_jvp
def nan_unless(trusted: Bool[Array, ""], x: Array) -> Array:
    """x if `trusted`; otherwise NaN, with derivatives that are NaN unless they are masked out."""
    return jnp.where(trusted, x, jnp.nan)


@nan_unless.defjvp
def _nan_unless_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    return nan_unless(*primals), spoil_unless(primals[0], tangents[1], of_nan=True)
