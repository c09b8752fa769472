"""The options of `plefka infer` that change the problem: `--given` and `--max-cut`."""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._data.labels import find_label
from .._data.table import listed
from .._models.clamp import as_clamp
from .._models.model import AbstractModel, with_couplings
from .._support.arrays import aligned
from ..io._read_model import NamedModel
from ..units._base import are_spins
from ..units._clamp import NEVER, Clamp
from .console import say


def clamp_of(given: Sequence[str], source: NamedModel) -> Clamp:
    """Return the clamp for the `NAME=STATE` values of `--given`."""
    if not given:
        return as_clamp(None, source.model)
    numbers = np.full(len(source.names), -1, np.int32)
    for text in given:
        unit, number = _unit_and_state(text, source)
        if numbers[unit] not in (-1, number):
            raise ValueError(
                f"--given sets {source.names[unit]!r} to two different states. Give only one."
            )
        numbers[unit] = number
    clamp, is_possible = jax.device_get(_clamp(source.model, numbers))
    if not is_possible.all():
        unit = int(is_possible.argmin())
        name, label = source.names[unit], source.coding[unit][numbers[unit]]
        raise ValueError(
            f"The model gives {name}={label} a probability of zero. Give another state. If this "
            "state never occurred in the fitted data, run plefka fit again with --pseudocount."
        )
    return jax.device_put(clamp)


def _unit_and_state(text: str, source: NamedModel) -> tuple[int, int]:
    """Parse `NAME=STATE` into the indices of a unit and a state. Either name may contain "="."""
    splits = [(text[:k].strip(), text[k + 1 :]) for k, char in enumerate(text) if char == "="]
    if not splits:
        raise ValueError(f"--given {text!r} does not name a state. Write it as NAME=STATE.")
    if not (named := [split for split in splits if split[0] in source.names]):
        raise ValueError(
            f"No variable is named {splits[0][0]!r}. The names are "
            f"{listed([*map(repr, source.names)], 20)}."
        )
    name, label = named[-1]
    labels = source.coding[unit := source.names.index(name)]
    if (number := find_label(label, labels)) is None:
        raise ValueError(
            f"{name!r} has no state {label!r}. Give one of "
            f"{listed([repr(x) for x in labels if x], 25)}. To clamp several variables, repeat "
            "--given."
        )
    return unit, number


@eqx.filter_jit
def _clamp(model: AbstractModel, numbers: Any) -> tuple[Clamp, Array]:
    """Return a clamp of each unit to its numbered state, and whether the model allows that state.

    A unit whose number is -1 stays free.
    """
    table = model.state_table("plefka infer").within(model.units.clamp_from_fields(model.fields))
    states = table.pick(numbers)
    is_possible = jnp.sum(table.indicators(numbers) * table.log_weights, axis=1) > NEVER / 2
    return Clamp(jnp.broadcast_to(aligned(numbers >= 0, states), states.shape), states), is_possible


def as_max_cut(source: NamedModel) -> AbstractModel:
    """Return a model whose most probable state is the maximum cut of the graph.

    The edge weights are the numbers in the file, whether those are couplings or energies.
    """
    model, sign = source.model, 1 if source._of_energies else -1
    couplings, fields = model.operator.stored_couplings, np.asarray(model.fields)
    if couplings is None or not (are_spins(model.units) and model.is_pairwise):
        raise ValueError(
            "--max-cut needs a model of ±1 spins with pairwise couplings. Leave it out, and the "
            "command still reports the most probable state, such as the minimum of a QUBO."
        )
    say("Note: For --max-cut, the numbers in the file are used as edge weights, with their signs.")
    if fields[np.isfinite(fields)].any():
        say(
            "Note: The model's fields are left out, since a cut counts only edges between two "
            "nodes."
        )
    clamping_fields = np.where(np.isinf(fields), fields, 0)
    parts = jax.device_put((sign * np.asarray(couplings), clamping_fields))
    return with_couplings(model, parts[0]).with_fields(parts[1])


@eqx.filter_jit
def weigh(model: AbstractModel, state: Array, with_cut: bool) -> tuple[Array, Array | None]:
    """Return the log-weight of a state, and the weight of its cut if `with_cut` is true.

    The cut is meaningful only for a model from `as_max_cut`.
    """
    cut = (state @ model.apply(state) - model.apply(state**2).sum()) / 4 if with_cut else None
    return model.log_weight(state), cut
