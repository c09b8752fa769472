"""A table of spins that remembers what its columns meant."""

from dataclasses import dataclass, field

import numpy as np

Coding = tuple[str, str]  # the labels that became -1 and +1; "" for one that never occurs


@dataclass(frozen=True, eq=False)
class Table:
    """Binary data, ready for `plefka.fit`.

    Attributes:
        spins: int8, of shape `(rows, n)`: +1, -1, or 0 for a missing cell.
        names: The name of each column.
        coding: For each column, the labels that became -1 and +1.
        notes: What was left out or missing.
    """

    spins: np.ndarray = field(repr=False)
    names: tuple[str, ...]
    coding: tuple[Coding, ...]
    notes: tuple[str, ...] = ()

    @property
    def n_missing(self) -> int:
        """The number of missing cells."""
        return int(self.spins.size - np.count_nonzero(self.spins))


def listed(items: list[str], most: int = 5) -> str:
    """The first few items, for a message."""
    rest = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(items[:most]) + rest
