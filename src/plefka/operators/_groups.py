"""Validation of lists of coupled spins: the edges of a graph, or triplets."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from .._support.arrays import as_array, concrete, first_index, is_concrete
from .._support.checks import check_finite


class Groups(NamedTuple):
    """A validator for groups of `size` coupled spins, such as edges or triplets.

    `members` and `strengths` are the names of the user's two arguments, for error messages.
    """

    size: int
    members: str
    strengths: str

    def read(self, members: Any, strengths: Any, *, blocks: bool = False) -> tuple[Any, Any]:
        """Return the members and the strengths as arrays, with one strength for each group."""
        groups, values = as_array(members, self.members), as_array(strengths, self.strengths)
        groups = groups if groups.size else np.zeros((0, self.size), int)
        if values.ndim == 0:
            library: Any = np if isinstance(values, np.ndarray) else jnp
            values = library.broadcast_to(values, groups.shape[:1])
        self.check_shapes(groups, values, blocks=blocks)
        return groups, values

    def count_spins(self, members: Any, fields: Any) -> int:
        """Return the length of `fields` if it is an array, or else the highest member plus one."""
        if fields is not None and (array := as_array(fields, "fields")).ndim:
            return array.size
        known = concrete(members)
        if known is None:
            raise ValueError(
                f"The number of spins cannot be inferred from traced {self.members}. Pass fields "
                "with one entry for each spin."
            )
        return int(known.max(initial=-1)) + 1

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
                f"Number the spins from 0 to {n - 1}."
            )
        if at := first_index(np.diff(ordered) == 0):
            raise ValueError(
                f"{self.members}[{at[0]}] joins spin {ordered[at]} to itself. Remove that {name}."
            )
        keys = np.sort(np.ravel_multi_index(tuple(ordered.T), (n,) * self.size))
        if at := first_index(keys[1:] == keys[:-1]):
            spins = tuple(map(int, np.unravel_index(keys[at], (n,) * self.size)))
            raise ValueError(
                f"The {name} {spins} appears twice. List each {name} only once, whatever the "
                "order of its spins."
            )

    def are_valid(self, members: Array, strengths: Array, n: int) -> Bool[Array, ""]:
        """Run the tests of `check_values` in a traceable form, except the test for duplicates."""
        apart = (members != jnp.roll(members, 1, axis=1)) & (members >= 0) & (members < n)
        return jnp.all(apart) & jnp.all(jnp.isfinite(strengths))

    def unless_repeated(self, members: Array, strengths: Array) -> Array:
        """Return the strengths, or NaN if the members are traced and contain a duplicate group.

        Finding duplicates takes a sort, which would slow down every solve. So the constructor
        checks once, and the NaN makes `are_valid` false from then on.
        """
        if is_concrete(members):  # `check_values` has already checked concrete members.
            return strengths
        keys = jax.lax.sort([*jnp.sort(members, axis=1).T], num_keys=self.size, is_stable=False)
        is_repeated = jnp.stack([key[1:] == key[:-1] for key in keys]).all(axis=0).any()
        return jnp.where(is_repeated, jnp.nan, strengths)
