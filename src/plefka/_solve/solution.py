"""The result of `solve`."""

from collections import Counter

import equinox as eqx
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from .._status import Status
from .._summary import batch_of, span, summary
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

    @summary
    def __repr__(self) -> str:
        batch, name = self.status.shape, type(self._setting.free_energy).__name__
        name += f"({getattr(self._setting.free_energy, 'order', '')})" * (name == "Plefka")
        counts = Counter(Status(code).name.lower() for code in np.ravel(self.status).tolist())
        outcomes = [
            f"{count:,} " * bool(batch) + x.replace("_", " ") for x, count in counts.items()
        ]
        return (
            f"{name}, {batch_of(batch)}{', '.join(outcomes) or 'empty'}; log Z {span(self.log_z)}, "
            f"means {span(self.means)}, {span(self.steps)} steps"
        )
