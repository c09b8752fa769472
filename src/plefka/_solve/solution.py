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
    """The result of `solve`: the means, an estimate of log Z, and how the solver ended.

    A solution does not contain a copy of the model.

    Attributes:
        means: The means ⟨s⟩, in the shape of the fields. For categorical units these are the
            probabilities of the categories. They are NaN if the status is `INVALID_INPUT`,
            `NO_DISTRIBUTION`, `NOT_FINITE` or `NOT_FOUND`.
        log_z: The estimate of log Z in nats, including the model's offset. It is -G for the free
            energy G at the solution, and is NaN in the same cases as `means`.
        converged: Whether the status is `Status.CONVERGED`.
        status: A `Status` code.
        invalid_input: An `InvalidInput` code, which says which input was invalid, if any.
        steps: The number of solver steps taken.
        residual: The largest change of any mean under one undamped update. If the largest mean is
            above 1, the change is relative to that mean. Under `AdaptiveTAP` the residual also
            covers the standard deviations, and changes are relative even for means below 1. Under
            `Bethe` it is the largest change of a message, and under `Kikuchi` that of a Lagrange
            multiplier.
        local_fields: The fields, divided by T, in which independent units would have these means.
        log_marginals: The log-probability of each state of each unit.
        history: A `History` if `solve` was called with `history=True`, and otherwise None.
    """

    means: Float[Array, " n *q"]
    log_z: Float[Array, ""]
    status: Int[Array, ""]
    steps: Int[Array, ""]
    residual: Float[Array, ""]
    _state: Array = eqx.field(repr=False)
    _setting: Setting = eqx.field(repr=False)
    _local_fields: Array = eqx.field(repr=False)
    # This is None if the marginals follow from the local fields.
    _logits: Any = eqx.field(repr=False)
    _failed_check: Array = eqx.field(repr=False)
    history: History | None

    @property
    def local_fields(self) -> Float[Array, " n *q"]:
        """The fields, divided by T, in which independent units would have these means.

        For spins, the means are the tanh of the local fields. The local fields stay accurate where
        the means round to ±1. They are infinite for clamped spins and categories, and NaN for other
        clamped units.
        """
        return self._local_fields

    @property
    def log_marginals(self) -> Float[Array, "n states"]:
        """The log-probability of each state of each unit, with shape `(n, states)`.

        The states are in the order in which the units list them, so for spins -1 comes before +1.
        Use these values to compute a cross-entropy. Reading this property raises `ValueError`
        unless the units have a finite list of states.
        """
        local, logits = self._local_fields, self._logits
        if logits is not None and not logits.shape[-1]:
            raise ValueError(
                "log_marginals needs units with a list of states, that is, units that define "
                "`states` and `log_weight`. Use means or local_fields instead."
            )
        if logits is not None:
            return jnp.where(logits <= NEVER / 2, -jnp.inf, jax.nn.log_softmax(logits, axis=-1))
        if local.ndim > self.log_z.ndim + 1:
            return jax.nn.log_softmax(local, axis=-1)
        return jax.nn.log_sigmoid(2 * jnp.stack([-local, local], axis=-1))

    @property
    def converged(self) -> Bool[Array, ""]:
        """A flag that is true if the status is `Status.CONVERGED`.

        The residual then meets the tolerance, and the approximation is valid at the solution. The
        solution is also stable, unless `solve` was called with `stable=False`.
        """
        return self.status == Status.CONVERGED.value

    @property
    def invalid_input(self) -> Int[Array, ""]:
        """An `InvalidInput` code that names the bad input, if the status is `INVALID_INPUT`."""
        return self._failed_check

    @summary
    def __repr__(self) -> str:
        return (
            f"{name_of(self._setting.free_energy)}, {batch_of(self.status.shape)}"
            f"{describe_statuses(self.status)}; log Z {span(self.log_z)}, "
            f"means {span(self.means)}, {span(self.steps)} steps"
        )


def conditions_of(solution: Solution) -> tuple[Array, Clamp]:
    """Return the temperature and the clamp under which the solution was found."""
    return solution._setting.temperature, solution._setting.clamp
