"""What a fitting method takes and gives."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray

from .._support.arrays import without_diagonal
from .moments import Moments
from .rows import Rows


class Options(NamedTuple):
    """The settings of one fit, as arrays."""

    pseudocount: Float[Array, ""]
    l2: Float[Array, ""]
    l1: Float[Array, ""] | None
    mask: Bool[Array, "n n"]  # the allowed couplings
    tol: Float[Array, ""]
    key: PRNGKeyArray
    start: Any  # a model for a warm start; all zero for a cold one, which thus shares compiled code
    traced: bool  # if not, no derivative can be wanted, and tracing its rule would be wasted


class Estimate(NamedTuple):
    """A method's answer."""

    couplings: Float[Array, "n n"]
    fields: Float[Array, " n"]
    converged: ArrayLike = True
    residual: ArrayLike = 0.0
    rootless: ArrayLike = 0


class Method(NamedTuple):
    """A row of the table of methods."""

    run: Callable[..., Estimate]  # on Moments with the pseudocount mixed in, or Rows
    penalties: tuple[str, ...] = ()
    reads: type[Moments] | type[Rows] = Moments
    also_rows: bool = False  # whether it takes the rows too, or None, as a third argument
    inverts: bool = False  # whether it needs a covariance of full rank
    tolerances: tuple[float, float] = (2e-6, 1e-12)  # the defaults in float32 and float64
    footprint: Callable[[int], float] = lambda n: 16 * n**2  # about how many numbers it holds


def allowed(couplings: Array, options: Options) -> Array:
    """The symmetric part of a matrix, with zeros on the diagonal and outside the mask."""
    return jnp.where(options.mask, without_diagonal((couplings + couplings.T) / 2), 0)
