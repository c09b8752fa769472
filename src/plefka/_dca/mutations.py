"""What each point mutation does to a sequence's energy."""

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
    """E(the sequence with state a at i) - E(the sequence), where E is minus the log-weight.

    A positive entry is a mutant that is less likely, and the sequence's own states get 0. The
    result is the same in every gauge, and costs one product with the couplings.

    Args:
        model: A model of categories, such as a `Potts`, or a fit of one.
        sequence: `(n,)` states; or for a fit, a string with each column's letter. Use `jax.vmap`
            for several.
    """
    if isinstance(sequence, str) and not isinstance(model, Fit):
        raise ValueError("A bare model has no letters. Pass the fit, or states numbered from 0.")
    coding, potts = (model.coding, model.model) if isinstance(model, Fit) else ((), model)
    check_model(potts)
    potts, n = potts.with_valid_tangents(), len(potts.fields)
    if not are_categories(potts.units):
        raise ValueError("model has no categories. Pass plefka.fit(alignment, method).")
    given = list(sequence) if isinstance(sequence, str) else as_array(sequence, "sequence")
    if np.shape(given) != (n,):
        raise ValueError(
            f"sequence has shape {np.shape(given)}. Pass one state for each of the {n} columns, "
            "with gaps and without inserts."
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
    own = local[columns, states]
    if (known := concrete(own)) is not None and np.isinf(known).any():
        raise ValueError(
            f"The field of the sequence's own state at index {np.isinf(known).argmax()} is "
            "infinite, so it has no finite energy. Fit with a pseudocount."
        )
    return jnp.where(jnp.all(states >= 0), own[:, None] - local, jnp.nan)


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
