"""The change in a sequence's energy under each point mutation."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from .._data.table import Coding, listed
from .._fit.result import Fit
from .._models.model import AbstractModel, check_model
from .._support.arrays import as_array, concrete
from ..units._base import are_categories
from ..units._categorical import as_numbers


def mutation_energies(model: AbstractModel | Fit, sequence: str | ArrayLike) -> Float[Array, "n q"]:
    """Compute the change in a sequence's energy for every single-site mutation.

    The energy E is minus the unnormalised log-probability. The result is the same in every gauge,
    and computing it takes one matrix-vector product with the couplings.

    Args:
        model: A model with categorical units, such as a `Potts`, or a fit of such a model.
        sequence: The state of each column, as an array of shape `(n,)`. If `model` is a fit, it may
            also be a string with one letter per column. Use `jax.vmap` for several sequences.

    Returns:
        An array of shape `(n, q)`, whose entry `[i, a]` is E(the sequence with state a at column
            i) - E(the sequence). A positive entry means that the mutant is less likely than the
            sequence. The entries for the sequence's current states are 0.
    """
    if isinstance(sequence, str) and not isinstance(model, Fit):
        raise ValueError(
            "sequence is a string, but a model does not store the letters of its states. Pass the "
            "fit instead of the model, or give the states as numbers from 0."
        )
    coding, potts = (model.coding, model.model) if isinstance(model, Fit) else ((), model)
    check_model(potts)
    potts, n = potts.with_valid_tangents(), len(potts.fields)
    if not are_categories(potts.units):
        raise ValueError(
            "model does not have categorical units. Pass a Potts model, or the result of "
            "plefka.fit(alignment, method)."
        )
    given = list(sequence) if isinstance(sequence, str) else as_array(sequence, "sequence")
    if np.shape(given) != (n,):
        raise ValueError(
            f"sequence has shape {np.shape(given)}. Pass one state for each of the {n} columns, "
            "including gaps but not inserts."
        )
    states = as_numbers(
        _numbered(given, coding) if isinstance(given, list) else given,
        potts.fields.shape[1],
        "sequence",
    )
    columns = np.arange(n)
    local = potts.fields + potts.pairwise_operator().multiply(
        potts.state_table("A mutation").pick(states)
    )
    current = local[columns, states]
    if (known := concrete(current)) is not None and np.isinf(known).any():
        raise ValueError(
            "The sequence has no finite energy, because the field of its state at index "
            f"{np.isinf(known).argmax()} is infinite. Fit the model with a pseudocount."
        )
    return jnp.where(jnp.all(states >= 0), current[:, None] - local, jnp.nan)


def _numbered(letters: list[str], coding: Sequence[Coding]) -> list[int]:
    states = []
    for place, (letter, labels) in enumerate(zip(letters, coding, strict=True), 1):
        forms = [
            x for x in (letter, letter.upper(), letter.upper().replace("T", "U")) if x in labels
        ]
        if not forms:
            raise ValueError(
                f"Letter {place} of the sequence is {letter!r}. Use one of "
                f"{listed(list(labels), 21)}."
            )
        states.append(labels.index(forms[0]))
    return states
