"""What a solution says of single units."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ..units._clamp import NEVER, Clamp
from ..units._law import Law


class Beliefs(NamedTuple):
    """In the form that a `Solution` keeps."""

    local_fields: Array  # in which independent units have its means, but for the held entries
    logits: Any = None  # of the marginals, where `has_own_marginals`


def has_own_marginals(law: Law) -> bool:
    """Whether the units have a list of states, whose probabilities their fields do not tell."""
    return law.offers("states") and not (law.is_spin or law.is_categorical)


def beliefs_of(law: Law, clamp: Clamp, means: Array, logits: Float[Array, "n k"]) -> Beliefs:
    """From log marginals, each up to a constant."""
    never = law.listed("log_marginals").within(clamp).log_weights <= NEVER / 2
    if has_own_marginals(law):
        return Beliefs(law.fields_of(means), jnp.where(never, NEVER, logits))
    logits = jnp.where(never, 0, logits)
    return Beliefs((logits[:, 1] - logits[:, 0]) / 2 if law.is_spin else logits)


def log_marginals_of(law: Law, clamp: Clamp, beliefs: Beliefs) -> Float[Array, "n k"]:
    """The inverse of that, with NEVER at what the clamp rules out."""
    table = law.listed("log_marginals").within(clamp)
    logits = table.logits(beliefs.local_fields) if beliefs.logits is None else beliefs.logits
    return jax.nn.log_softmax(logits, axis=1)
