"""The result of `fit`."""

import equinox as eqx
from jaxtyping import Array, Bool, Float, Int

from .._data.table import Coding
from .._models.ising import Ising


class Fit(eqx.Module):
    """A fitted model, and how it was fitted.

    Attributes:
        model: The `Ising` model, in ±1 coding. Under a trace, singular data makes it NaN.
        converged: Whether the model is finite and, for an iterative method, met its tolerance.
        residual: What an iterative method left of its equations; zero for a closed form.
        rootless: The number of pairs whose equation has no root (`tap`, `bethe`, `tap-lsq`).
        n_samples: The number of rows, or their effective number under weights; None if unknown.
        pseudocount, l2, l1: The regularisation that was used.
        method: The method that was used, which for `auto` is the one it chose.
        reason: Why the method or its penalty was chosen, if it was not given.
        names: The name of each spin's column.
        coding: For each spin, the labels that became -1 and +1.
        notes: What was left out of the data, or missing from it.
    """

    model: Ising
    converged: Bool[Array, ""]
    residual: Float[Array, ""]
    rootless: Int[Array, ""]
    n_samples: Float[Array, ""] | None
    pseudocount: Float[Array, ""]
    l2: Float[Array, ""]
    l1: Float[Array, ""]
    method: str = eqx.field(static=True)
    reason: str = eqx.field(static=True)
    names: tuple[str, ...] = eqx.field(static=True)
    coding: tuple[Coding, ...] = eqx.field(static=True, repr=False)
    notes: tuple[str, ...] = eqx.field(static=True)
    _tol: Float[Array, ""] = eqx.field(repr=False)
    _mask: Bool[Array, "n n"] = eqx.field(repr=False)
    _signature: Float[Array, " n"] | None = eqx.field(repr=False)
