"""The default checks of the fields, states and clamps that a user passes, for any units."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._support.arrays import aligned, as_array, cast, concrete, first_index, fixed_noise
from ._clamp import Clamp


def check_fields(units: Any, fields: Array) -> None:
    """Raise an error if a field is infinite, or the units are invalid.

    Units are invalid if a parameter or `log_partition` at zero field is not finite, if every state
    of a unit is ruled out, or if `log_partition` disagrees with the sum over `states`.
    """
    name = type(units).__name__
    if at := first_index(np.isinf(fields)):
        raise ValueError(
            f"fields{list(at)} is infinite. To fix the state of a {name} unit, use a clamp."
        )
    if at := first_index(~np.asarray(units.are_valid(fields))):
        raise ValueError(
            f"{name}.log_partition is not finite for unit {at[0]} at zero field, or a parameter "
            "of the units is not finite. Check that the parameters are finite and in range."
        )
    beta = np.asarray(0.7, fields.dtype)  # A beta of 1 would hide a method that ignores beta.
    if (table := units.state_table(fields, beta)) is None:
        return
    if at := first_index(np.all(table.log_weights < -1e20, axis=1)):
        raise ValueError(
            f"Every state of unit {at[0]} is ruled out. Give at least one a finite log-weight."
        )
    trial = fixed_noise(fields) / jnp.maximum(jnp.abs(table.states).max(), 1)
    summed = np.logaddexp.reduce(np.asarray(table.logits(trial)), axis=1)
    if not np.allclose(units.log_partitions_at(trial, beta), summed, 1e-4, 1e-4):
        raise ValueError(
            f"{name}.log_partition is not the sum over its states. It must return "
            "log Σ exp(field·s + log_weight(s, beta)), so any constant must appear in both methods."
        )


def check_tilt(units: Any, like: Array) -> None:
    """Raise an error if `tilted_log_partition` and `log_partition` disagree near zero precision."""
    if getattr(units, "tilted_log_partition", None) is None or like.ndim > 1:
        return
    found, expected = _tilted_and_expected(units, like, np.asarray(0.7, like.dtype))
    if not np.allclose(found, expected, 1e-3, 1e-4):
        raise ValueError(
            f"{type(units).__name__}.tilted_log_partition does not agree with log_partition. It "
            "must return log Σ exp(field·s - precision·s²/2 + beta·b(s)), so any constant must "
            "appear in both methods."
        )


@eqx.filter_jit
def _tilted_and_expected(units: Any, like: Array, beta: Any) -> tuple[Array, Array]:
    """Return the actual and the expected values of `tilted_log_partition` at zero precision.

    Each of the two arrays stacks the values and their derivatives with respect to the precision.
    """
    fields, zeros = fixed_noise(like) / 10, jnp.zeros_like(like)

    def tilted(precisions: Array) -> Array:
        return units._for_each_unit(units.tilted_log_partition, fields, precisions, beta)

    squares = units.means_at(fields, beta) ** 2 + units.deviations_at(fields, beta) ** 2
    expected = units.log_partitions_at(fields, beta), -squares / 2
    return jnp.stack(jax.jvp(tilted, (zeros,), (zeros + 1,))), jnp.stack(expected)


def as_columns(units: Any, states: Any, like: Array, name: str) -> Array:
    """Convert rows of states to columns. Raise an error if a concrete value is not a state."""
    units.require("log_weight", f"Passing states in {name}")
    array = cast(as_array(states, name), like.dtype)
    given = array.reshape(-1, *array.shape[array.ndim - like.ndim :])
    columns, width = jnp.moveaxis(given, 0, -1), given.shape[1]
    padding = [(0, len(like) - width)] + [(0, 0)] * like.ndim
    valid = units.are_states(jnp.pad(columns, padding))[:width]
    if concrete(valid) is not None and (wrong := first_index(~np.asarray(valid))):
        raise ValueError(
            f"{name} contains {given[wrong[::-1]]} for unit {wrong[0]}, which is not a state of "
            f"these {type(units).__name__} units. Pass only values that the units can take."
        )
    return jnp.where(valid if given.ndim == 2 else valid[:, None], columns, jnp.nan)


def as_clamp(units: Any, mask: Any, values: Any, fields: Array) -> Clamp:
    """Return a `Clamp` of whole units. Raise an error if a concrete value is not a state."""
    units.require("log_weight", "A clamp")
    if values.shape not in ((), fields.shape):
        raise ValueError(
            f"The clamp's values have shape {values.shape}. Pass shape {fields.shape}."
        )
    given = jnp.broadcast_to(cast(values, fields.dtype), fields.shape)
    entries = jnp.broadcast_to(aligned(jnp.asarray(mask), given), fields.shape)
    clamp = Clamp(entries, jnp.where(entries, given, 0))
    valid = concrete(units.allows(clamp))
    if valid is not None and (wrong := first_index(~valid)):
        raise ValueError(
            f"Unit {wrong[0]} is clamped to {given[wrong]}, which is not a state of these "
            f"{type(units).__name__} units. Pass a value that the unit can take."
        )
    return clamp
