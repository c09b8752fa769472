"""The result of `solve`."""

from collections import Counter

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from .._fixed_point.driver import History
from .._support.summary import batch_of, span, summary
from .setting import Setting
from .status import Status


class Solution(eqx.Module):
    """What `solve` found. It holds no copy of the model.

    Attributes:
        means: ⟨s⟩, of shape `(n,)`; for `Potts`, probabilities of shape `(n, q)`. NaN if the
            input was invalid or the run not finite.
        log_z: -G at the solution, in nats, offset included; NaN in the same cases.
        status: A `Status` code.
        steps: The number of solver steps taken.
        residual: The largest change of any mean under one undamped update.
        history: A `History` if one was asked for, and otherwise None.
    """

    means: Float[Array, " n *q"]
    log_z: Float[Array, ""]
    status: Int[Array, ""]
    steps: Int[Array, ""]
    residual: Float[Array, ""]
    _state: Array = eqx.field(repr=False)
    _setting: Setting = eqx.field(repr=False)
    _local_fields: Array = eqx.field(repr=False)
    history: History | None

    @property
    def local_fields(self) -> Float[Array, " n *q"]:
        """In units of T: the means are their tanh, or for `Potts` their softmax.

        They keep their digits where the means saturate. A clamp makes them infinite.
        """
        return self._local_fields

    @property
    def log_marginals(self) -> Float[Array, "n states"]:
        """log p of each unit's states, with -1 before +1. Use them for a cross-entropy."""
        local = self._local_fields
        if local.ndim > self.log_z.ndim + 1:
            return jax.nn.log_softmax(local, axis=-1)
        return jax.nn.log_sigmoid(2 * jnp.stack([-local, local], axis=-1))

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
