"""The result of `solve`."""

import equinox as eqx
from jaxtyping import Array, Bool, Float, Int

from .._status import Status
from .setting import Setting


class Solution(eqx.Module):
    """What `solve` found. It holds no copy of the model.

    Attributes:
        means: ⟨s⟩, of shape `(n,)`; for `Potts`, probabilities of shape `(n, q)`. NaN if the
            input was invalid or the run not finite.
        log_z: -G at the solution, in nats, offset included; NaN in the same cases.
        status: A `Status` code.
        steps: The number of solver steps taken.
        residual: The largest change of any mean under one undamped update.
    """

    means: Float[Array, " n *q"]
    log_z: Float[Array, ""]
    status: Int[Array, ""]
    steps: Int[Array, ""]
    residual: Float[Array, ""]
    _state: Array = eqx.field(repr=False)
    _setting: Setting = eqx.field(repr=False)

    @property
    def converged(self) -> Bool[Array, ""]:
        """Whether the solution met the tolerance, is stable, and is within validity."""
        return self.status == Status.CONVERGED.value
