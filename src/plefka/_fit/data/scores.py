"""Ordinal rows."""

from jaxtyping import Array, Float

from .states import States


class Scores(States):
    """Rows of states that stand for numbers, which are the same in every column."""

    values: Float[Array, " k"]

    @property
    def cost(self) -> float:
        return float(self.weights.size * len(self.levels) ** 2)
