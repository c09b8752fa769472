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
    start: Any  # a model, if the method takes one; zero for a cold start, which shares its code
    traced: bool  # if not, no derivative can be wanted, and tracing its rule would be wasted
    selection: Array | None = None  # for elasso: γ, and 1 if one end is enough for an edge
    tells: bool = False  # whether compiled code reports its progress

    def starting_from(self, model: Any) -> "Options":
        """With a warm start, if the method takes one."""
        return self if self.start is None else self._replace(start=model)


class Estimate(NamedTuple):
    """A method's answer."""

    couplings: Float[Array, "n n"] | Float[Array, "n q n q"]
    fields: Float[Array, " n"] | Float[Array, "n q"]
    converged: ArrayLike = True
    residual: ArrayLike = 0.0
    rootless: ArrayLike = 0

    @property
    def is_finite(self) -> Array:
        return jnp.all(jnp.isfinite(self.couplings)) & jnp.all(jnp.isfinite(self.fields))


class Method(NamedTuple):
    """A row of the table of methods."""

    run: Callable[..., Estimate]  # called by its kind's `estimate`
    penalties: tuple[str, ...] = ()  # a method that has any is iterative, and gets a start
    tolerances: tuple[float, float] = (2e-6, 1e-12)  # the defaults in float32 and float64
    footprint: Callable[[int], float] = lambda n: 16 * n**2  # the numbers it holds, for n fields
    reads: type[Moments] | type[Rows] = Moments
    also_rows: bool = False  # whether it takes the rows too, or None, as a third argument
    inverts: bool = False  # whether it needs a covariance of full rank
    selects: bool = False  # whether it takes gamma and rule


def allowed(couplings: Array, options: Options) -> Array:
    """The symmetric part of a matrix, with zeros on the diagonal and outside the mask."""
    return jnp.where(options.mask, without_diagonal((couplings + couplings.T) / 2), 0)
