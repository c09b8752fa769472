"""The result of `solve`."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from .._fixed_point.driver import History
from .._free_energy.names import name_of
from .._support.summary import batch_of, span, summary
from ..units._clamp import NEVER, Clamp
from .setting import Setting
from .status import Status, describe_statuses


class Solution(eqx.Module):
    """What `solve` found. It holds no copy of the model.

    Attributes:
        means: ⟨s⟩, in the shape of the fields; for categories, their probabilities. NaN if the
            input was invalid, the model has no distribution, or the run was not finite.
        log_z: -G at the solution, in nats, offset included; NaN in the same cases.
        status: A `Status` code.
        steps: The number of solver steps taken.
        residual: The largest change of any mean under one undamped update, relative to the
            largest mean if that is above 1. Under `AdaptiveTAP` it covers the standard deviations
            too, and is relative for small units as well.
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
    _logits: Any = eqx.field(repr=False)  # None if the local fields tell the marginals
    _failed_check: Array = eqx.field(repr=False)
    history: History | None

    @property
    def local_fields(self) -> Float[Array, " n *q"]:
        """In units of T: those in which independent units have the means. For spins, their tanh.

        They keep their digits where the means saturate. A clamp makes those of spins and categories
        infinite, and any others NaN.
        """
        return self._local_fields

    @property
    def log_marginals(self) -> Float[Array, "n states"]:
        """log p of each unit's states in order, -1 before +1. Use them for a cross-entropy."""
        local, logits = self._local_fields, self._logits
        if logits is not None and not logits.shape[-1]:
            raise ValueError(
                "log_marginals needs units with a list of states: the extras `states` and "
                "`log_weight`. Use means, or local_fields."
            )
        if logits is not None:
            return jnp.where(logits <= NEVER / 2, -jnp.inf, jax.nn.log_softmax(logits, axis=-1))
        if local.ndim > self.log_z.ndim + 1:
            return jax.nn.log_softmax(local, axis=-1)
        return jax.nn.log_sigmoid(2 * jnp.stack([-local, local], axis=-1))

    @property
    def converged(self) -> Bool[Array, ""]:
        """Whether it met the tolerance, is within validity, and unless `stable=False` is stable."""
        return self.status == Status.CONVERGED.value

    @property
    def invalid_input(self) -> Int[Array, ""]:
        """An `InvalidInput` code, which says what failed where the status is `INVALID_INPUT`."""
        return self._failed_check

    @summary
    def __repr__(self) -> str:
        return (
            f"{name_of(self._setting.free_energy)}, {batch_of(self.status.shape)}"
            f"{describe_statuses(self.status)}; log Z {span(self.log_z)}, "
            f"means {span(self.means)}, {span(self.steps)} steps"
        )


def conditions_of(solution: Solution) -> tuple[Array, Clamp]:
    """The temperature and the clamp that it was found under."""
    return solution._setting.temperature, solution._setting.clamp
