"""Checks of a list of coupled groups of spins: the edges of a graph, or triplets."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from .._support.arrays import as_array, concrete, first_index
from .._support.checks import check_finite


class Groups(NamedTuple):
    """A kind of group, by the names of its two arguments."""

    size: int
    members: str
    strengths: str

    def read(self, members: Any, strengths: Any, *, blocks: bool = False) -> tuple[Any, Any]:
        """Both as arrays, with one strength for each group."""
        groups, values = as_array(members, self.members), as_array(strengths, self.strengths)
        groups = groups if groups.size else np.zeros((0, self.size), int)
        if values.ndim == 0:
            library: Any = np if isinstance(values, np.ndarray) else jnp
            values = library.broadcast_to(values, groups.shape[:1])
        self.check_shapes(groups, values, blocks=blocks)
        return groups, values

    def zero_fields(self, members: Any) -> np.ndarray:
        """Fields up to the highest spin that is named."""
        known = concrete(members)
        if known is None:
            raise ValueError(
                f"Traced {self.members} do not tell the number of spins. Pass fields too."
            )
        return np.zeros(int(known.max(initial=-1)) + 1)

    def check_shapes(self, members: Any, strengths: Any, *, blocks: bool = False) -> None:
        if members.ndim != 2 or members.shape[1] != self.size or members.dtype.kind not in "iu":
            raise ValueError(
                f"{self.members} has shape {members.shape} and dtype {members.dtype}. Pass "
                f"integers in {self.size} columns, and use jax.vmap for a batch."
            )
        block = 2 * strengths.shape[2:3] if blocks else ()
        if strengths.shape != (len(members), *block):
            raise ValueError(
                f"{self.strengths} has shape {strengths.shape}. Pass one for each of the "
                f"{len(members)} {self.members}."
            )

    def check_values(self, members: Any, strengths: Any, n: int) -> None:
        check_finite(strengths, self.strengths)
        known, name = concrete(members), self.members[:-1]
        if known is None:
            return
        ordered = np.sort(known, axis=1).astype(np.int64)
        if at := first_index((ordered[:, 0] < 0) | (ordered[:, -1] >= n)):
            raise ValueError(
                f"{self.members}[{at[0]}] is {known[at].tolist()}, but there are {n} fields. "
                "Number the spins from 0."
            )
        if at := first_index(np.diff(ordered) == 0):
            raise ValueError(
                f"{self.members}[{at[0]}] joins spin {ordered[at]} to itself. Remove that {name}."
            )
        keys = np.sort(np.ravel_multi_index(tuple(ordered.T), (n,) * self.size))
        if at := first_index(keys[1:] == keys[:-1]):
            spins = tuple(map(int, np.unravel_index(keys[at], (n,) * self.size)))
            raise ValueError(f"The {name} {spins} appears twice. List each once, in any order.")

    def are_valid(self, members: Array, strengths: Array, n: int) -> Bool[Array, ""]:
        """A repeated group would take a sort to find, so under a trace it passes."""
        apart = (members != jnp.roll(members, 1, axis=1)) & (members >= 0) & (members < n)
        return jnp.all(apart) & jnp.all(jnp.isfinite(strengths))
