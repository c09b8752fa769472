"""What a fitting method takes and gives."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray

from ..._fixed_point.implicit import finite_part, nan_unless
from ..._support.arrays import without_diagonal
from ..._support.checks import warn
from ..data.moments import Moments
from ..data.rows import Rows
from .masks import COMPLETE


class FitOptions(NamedTuple):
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
    memory: Array | None = None  # for elasso: how many rows are worth one independent row
    mask_shape: str = COMPLETE  # for a closed form, whose formula depends on it
    copies: int = 1  # how many times over the missing cells are drawn
    selector: Any = None  # for a refit, the name and options of the method that selects the mask

    @property
    def are_valid(self) -> Array:
        """What no check could ask of traced values."""
        in_range = (self.pseudocount >= 0) & (self.pseudocount < 1) & (self.l2 >= 0)
        return in_range & (self.l1 is None or self.l1 >= 0)

    def starting_from(self, model: Any) -> "FitOptions":
        """With a warm start, if the method takes one."""
        return self if self.start is None else self._replace(start=model)


class Estimate(NamedTuple):
    """A method's answer."""

    couplings: Float[Array, "n n"] | Float[Array, "n q n q"]
    fields: Float[Array, " n"] | Float[Array, "n q"]
    converged: ArrayLike = True
    residual: ArrayLike = 0.0
    rootless: ArrayLike = 0
    potential: Float[Array, " n+1"] | None = None  # of a K-pairwise model

    @property
    def is_finite(self) -> Array:
        return jnp.all(jnp.isfinite(self.couplings)) & jnp.all(jnp.isfinite(self.fields))

    def nan_unless(self, valid: Array) -> "Estimate":
        """As arrays, which if not `valid` are NaN and have not converged."""
        couplings, fields = nan_unless(valid, finite_part(self.couplings)), self.fields
        residual = jnp.where(valid, jnp.asarray(self.residual, fields.dtype), jnp.nan)
        outcome = valid & self.converged, residual, jnp.asarray(self.rootless, jnp.int32)
        potential = None if self.potential is None else nan_unless(valid, self.potential)
        return Estimate(couplings, nan_unless(valid, fields), *outcome, potential)

    def warn_unless_converged(self, method: str) -> None:
        """For a concrete estimate."""
        if not np.asarray(self.converged):
            warn(
                f"The {method} fit did not converge (residual {np.asarray(self.residual):.2g}). "
                "Add a pseudocount or l2, or raise tol."
            )


class Method(NamedTuple):
    """A row of the table of methods."""

    run: Callable[..., Estimate]  # called by its kind's `estimate`
    penalties: tuple[str, ...] = ()  # a method that has any is iterative, and gets a start
    tolerances: tuple[float, float] = (2e-6, 1e-12)  # the defaults in float32 and float64
    footprint: Callable[[int], float] = lambda n: 16 * n**2  # the numbers it holds, for n fields
    reads: type[Moments] | type[Rows] = Moments
    # Whether it takes the rows, or None, as a third argument; and if so even those with no gaps.
    also_rows: Literal["never", "with gaps", "always"] = "never"
    inverts: bool = False  # whether it needs a covariance of full rank
    draws_gaps: bool = False  # whether it draws the missing cells from its model
    selects: bool = False  # whether it takes gamma and rule
    masks: tuple[str, ...] = ()  # for a closed form, the shapes of mask that it can honour
    samples: bool = False  # whether it learns from samples of its model, which takes long
    has_potential: bool = False  # whether its model has a potential on the number of spins at +1

    def needs(self, rows: Rows) -> bool:
        """Whether the moments of these rows are not enough for it."""
        gaps = self.also_rows == "with gaps" and not rows.complete
        return self.reads is Rows or self.also_rows == "always" or gaps


def allowed(couplings: Array, options: FitOptions) -> Array:
    """The symmetric part of a matrix, with zeros on the diagonal and outside the mask."""
    return jnp.where(options.mask, without_diagonal((couplings + couplings.T) / 2), 0)
