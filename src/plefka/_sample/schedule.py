"""Annealing schedules."""

from collections.abc import Sequence

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from .._support.arrays import float_dtype
from .._support.checks import check_count, check_temperatures


class Schedule(eqx.Module):
    """An annealing schedule: a number of sweeps at each of a sequence of temperatures.

    A sweep updates each free unit once.

    Args:
        temperatures: The positive temperatures, in the order in which they are used. They can be
            traced and batched.
        sweeps: The number of sweeps at each temperature: either one count for all temperatures, or
            one count for each. The counts cannot be traced.

    Attributes:
        temperatures: The temperatures, as an array.
        sweeps: The number of sweeps at each temperature, as a tuple.
    """

    temperatures: Float[Array, " stages"]
    sweeps: tuple[int, ...] = eqx.field(static=True)

    def __init__(
        self, temperatures: ArrayLike | Sequence[float], sweeps: int | Sequence[int] = 1
    ) -> None:
        self.temperatures = jnp.asarray(check_temperatures(temperatures), float_dtype(temperatures))
        stages = len(self.temperatures)
        counts = list(np.ravel(sweeps)) if np.ndim(sweeps) else [sweeps] * stages
        if len(counts) != stages:
            raise ValueError(
                f"sweeps has {len(counts)} counts for {stages} temperatures. Pass one count for "
                "each temperature, or a single count for all."
            )
        self.sweeps = tuple(check_count(count, "sweeps") for count in counts)


def each_sweep(schedule: Schedule) -> Float[Array, " sweeps"]:
    """Return the temperature of each sweep. A traced temperature that is not positive gives NaN."""
    temperatures = jnp.where(schedule.temperatures > 0, schedule.temperatures, jnp.nan)
    return temperatures[np.repeat(np.arange(len(schedule.sweeps)), schedule.sweeps)]
