"""Checks of a list of coupled groups of spins: the edges of a graph, or triplets."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from .._support.arrays import as_array, concrete
from .base import check_finite


class Groups(NamedTuple):
    """A kind of group, by the names of its two arguments."""

    size: int
    members: str
    strengths: str

    def read(self, members: Any, strengths: Any) -> tuple[Any, Any]:
        """Both as arrays, with one strength for each group."""
        groups, values = as_array(members, self.members), as_array(strengths, self.strengths)
        groups = groups if groups.size else np.zeros((0, self.size), int)
        if values.ndim == 0:
            library: Any = np if isinstance(values, np.ndarray) else jnp
            values = library.broadcast_to(values, groups.shape[:1])
        self.check_shapes(groups, values)
        return groups, values

    def zero_fields(self, members: Any) -> np.ndarray:
        """Fields up to the highest spin that is named."""
        known = concrete(members)
        if known is None:
            raise ValueError(
                f"Traced {self.members} do not tell the number of spins. Pass fields too."
            )
        return np.zeros(int(known.max(initial=-1)) + 1)

    def check_shapes(self, members: Any, strengths: Any) -> None:
        if members.ndim != 2 or members.shape[1] != self.size or members.dtype.kind not in "iu":
            raise ValueError(
                f"{self.members} has shape {members.shape} and dtype {members.dtype}. Pass "
                f"integers in {self.size} columns, and use jax.vmap for a batch."
            )
        if strengths.shape != members.shape[:1]:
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
        for e in np.flatnonzero((ordered[:, 0] < 0) | (ordered[:, -1] >= n))[:1]:
            raise ValueError(
                f"{self.members}[{e}] is {known[e].tolist()}, but there are {n} fields. Number "
                "the spins from 0."
            )
        for e, k in np.argwhere(np.diff(ordered) == 0)[:1]:
            raise ValueError(
                f"{self.members}[{e}] joins spin {ordered[e, k]} to itself. Remove that {name}."
            )
        keys = np.sort(np.ravel_multi_index(tuple(ordered.T), (n,) * self.size))
        for key in keys[1:][keys[1:] == keys[:-1]][:1]:
            spins = tuple(map(int, np.unravel_index(key, (n,) * self.size)))
            raise ValueError(f"The {name} {spins} appears twice. List each once, in any order.")

    def are_valid(self, members: Array, strengths: Array, n: int) -> Bool[Array, ""]:
        """A repeated group would take a sort to find, so under a trace it passes."""
        apart = (members != jnp.roll(members, 1, axis=1)) & (members >= 0) & (members < n)
        return jnp.all(apart) & jnp.all(jnp.isfinite(strengths))
