"""The options, the result and the description of a fitting method."""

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
    """The settings of one fit, as arrays.

    Attributes:
        mask: Which couplings are allowed.
        start: The model that an iterative method starts from. A cold start is a model of zeros, so
            that it shares the compiled code of a warm start.
        traced: Whether any input is traced. If none is, no derivative can be requested, and the
            rule for it is not traced.
        selection: For eLasso, γ followed by 1 for the rule "or" or 0 for the rule "and".
        tells: Whether the compiled code reports its progress.
        memory: For eLasso, the number of rows that are equivalent to one independent row.
        mask_shape: The structure of the mask, which decides the formula of a closed form.
        copies: The number of completed copies of the rows, if values are missing.
        selector: For a refit, the name and options of the method that selects the mask.
    """

    pseudocount: Float[Array, ""]
    l2: Float[Array, ""]
    l1: Float[Array, ""] | None
    mask: Bool[Array, "n n"]
    tol: Float[Array, ""]
    key: PRNGKeyArray
    start: Any
    traced: bool
    selection: Array | None = None
    tells: bool = False
    memory: Array | None = None
    mask_shape: str = COMPLETE
    copies: int = 1
    selector: Any = None

    @property
    def are_valid(self) -> Array:
        """A flag that the penalties are in range, since traced values cannot raise an error."""
        in_range = (self.pseudocount >= 0) & (self.pseudocount < 1) & (self.l2 >= 0)
        return in_range & (self.l1 is None or self.l1 >= 0)

    def starting_from(self, model: Any) -> "FitOptions":
        """Return the options with `model` as a warm start, if the method accepts one."""
        return self if self.start is None else self._replace(start=model)


class Estimate(NamedTuple):
    """The parameters that a method found, and whether it converged."""

    couplings: Float[Array, "n n"] | Float[Array, "n q n q"]
    fields: Float[Array, " n"] | Float[Array, "n q"]
    converged: ArrayLike = True
    residual: ArrayLike = 0.0
    rootless: ArrayLike = 0
    potential: Float[Array, " n+1"] | None = None  # only for a K-pairwise model

    @property
    def is_finite(self) -> Array:
        return jnp.all(jnp.isfinite(self.couplings)) & jnp.all(jnp.isfinite(self.fields))

    def nan_unless(self, valid: Array) -> "Estimate":
        """Return the estimate as arrays. Unless `valid`, it is NaN and marked as not converged."""
        couplings, fields = nan_unless(valid, finite_part(self.couplings)), self.fields
        residual = jnp.where(valid, jnp.asarray(self.residual, fields.dtype), jnp.nan)
        outcome = valid & self.converged, residual, jnp.asarray(self.rootless, jnp.int32)
        potential = None if self.potential is None else nan_unless(valid, self.potential)
        return Estimate(couplings, nan_unless(valid, fields), *outcome, potential)

    def warn_unless_converged(self, title: str) -> None:
        """Warn if this concrete estimate did not converge. `title` names the method in words."""
        if not np.asarray(self.converged):
            warn(
                f"The fit by {title} did not converge (residual {np.asarray(self.residual):.2g}). "
                "Regularise it more strongly with pseudocount or l2, or raise tol."
            )


class Method(NamedTuple):
    """The description of a fitting method, as an entry in `METHODS`.

    Attributes:
        run: The function that fits. `Kind.estimate` calls it.
        penalties: The names of the penalties that the method accepts. A method that accepts any is
            iterative, and is given a starting model.
        tolerances: The default tolerances in float32 and in float64.
        footprint: A function that gives how many numbers the method stores, for n fields.
        reads: The form of the data that `run` takes.
        also_rows: When `run` needs the rows as a third argument, in addition to the moments. With
            "with gaps", that argument is None unless values are missing.
        inverts: Whether the method needs a covariance matrix of full rank.
        draws_gaps: Whether the method samples missing values from its model.
        selects: Whether the method selects edges, and so accepts `gamma` and `rule`.
        masks: For a closed form, the structures of mask that it supports.
        samples: Whether the method learns from samples of its model, which is slow.
        has_potential: Whether the model has a potential on the number of spins at +1.
    """

    run: Callable[..., Estimate]
    penalties: tuple[str, ...] = ()
    tolerances: tuple[float, float] = (2e-6, 1e-12)
    footprint: Callable[[int], float] = lambda n: 16 * n**2
    reads: type[Moments] | type[Rows] = Moments
    also_rows: Literal["never", "with gaps", "always"] = "never"
    inverts: bool = False
    draws_gaps: bool = False
    selects: bool = False
    masks: tuple[str, ...] = ()
    samples: bool = False
    has_potential: bool = False

    def needs(self, rows: Rows) -> bool:
        """Return whether the method needs the rows themselves, and not only their moments."""
        gaps = self.also_rows == "with gaps" and not rows.complete
        return self.reads is Rows or self.also_rows == "always" or gaps


def allowed(couplings: Array, options: FitOptions) -> Array:
    """Return the symmetric part of a matrix, with zeros on the diagonal and outside the mask."""
    return jnp.where(options.mask, without_diagonal((couplings + couplings.T) / 2), 0)
