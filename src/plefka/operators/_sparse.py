"""The operator that lists its edges."""

import equinox as eqx
from jaxtyping import Array, ArrayLike, Float, Int

from .._support.arrays import as_indices, cast, float_dtype
from .._support.checks import check_count
from ._base import AbstractOperator
from ._sparse_links import EDGES, SparseLinks


class Sparse(AbstractOperator):
    """A graph, in O(edges) memory. Differentiate it with `equinox.filter_grad`.

    Args:
        edges: Unit numbers from 0, of shape `(E, 2)`. Each pair appears once, in either order.
        couplings: Of shape `(E,)`, or one number for all. Or `(E, q, q)`: for each edge a block,
            whose rows belong to its first unit.
        n: The number of units.
    """

    edges: Int[Array, "E 2"]
    couplings: Float[Array, " E *q_q"]
    n: int = eqx.field(static=True)

    def __init__(self, edges: ArrayLike, couplings: ArrayLike, n: int) -> None:
        self.n = check_count(n, "n")
        pairs, weights = EDGES.read(edges, couplings, blocks=True)
        EDGES.check_values(pairs, weights, self.n)
        self.edges, self.couplings = as_indices(pairs), cast(weights, float_dtype(couplings))

    def apply(self, x: ArrayLike, power: int = 1) -> Array:
        """`(W**power) @ x`, for x with any further axes."""
        return self._apply(x, power)

    def _links(self, n: int) -> SparseLinks:
        return SparseLinks(self.edges, self.couplings, n)

    def _block(self) -> tuple[int, ...]:
        return self.couplings.shape[2:]

    def _check(self, shape: tuple[int, ...], values: bool) -> None:
        EDGES.check_shapes(self.edges, self.couplings, blocks=True)
        self._check_size(self.n, shape)
        if values:
            EDGES.check_values(self.edges, self.couplings, self.n)
