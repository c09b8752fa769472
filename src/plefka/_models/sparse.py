"""The Ising model on a graph."""

from numbers import Real
from typing import Any, ClassVar, Self

import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from .._support.arrays import float_dtype
from ..operators._sparse import EDGES, Sparse
from ..units import Spin
from .ising import Ising
from .model import Model, as_fields


class SparseIsing(Model):
    """Spins on a graph, in O(edges) memory: p(s) ∝ exp(Σₑ Wₑ sᵢsⱼ + hᵀs) over edges e = (i, j).

    Args:
        edges: Spin numbers from 0, of shape `(E, 2)`. Each pair appears once, in either order.
        couplings: Of shape `(E,)`, or one number for all edges.
        fields: h, of shape `(n,)`. One number, which is zero by default, is given to every spin
            up to the highest in `edges`.
        offset: A constant log-weight. It is part of log Z.

    The edges are integers, so differentiate a whole model with `equinox.filter_grad`.
    """

    _unnamed_part: ClassVar[str] = "operator"

    def __init__(
        self,
        edges: ArrayLike,
        couplings: ArrayLike,
        fields: ArrayLike | None = None,
        offset: ArrayLike = 0.0,
    ) -> None:
        pairs, weights = EDGES.read(edges, couplings)
        n = EDGES.count_spins(pairs, fields)
        vector = as_fields(fields, (n,), dtype := float_dtype(couplings, fields))
        if vector.ndim != 1 or vector.size == 0:
            raise ValueError(f"fields has shape {vector.shape}. Pass one field for each spin.")
        super().__init__(Spin(), Sparse(pairs, weights.astype(dtype), n), vector, offset)

    @classmethod
    def from_scipy(
        cls, matrix: Any, fields: ArrayLike | None = None, offset: ArrayLike = 0.0
    ) -> Self:
        """Return the model of a symmetric `scipy.sparse` matrix with a zero diagonal."""
        import scipy.sparse

        matrix = scipy.sparse.csr_array(matrix, copy=True)
        matrix.sum_duplicates()
        n = matrix.shape[0]
        if matrix.shape != (n, n) or (fields is not None and np.shape(fields) not in ((), (n,))):
            raise ValueError(
                f"The matrix has shape {matrix.shape}. Pass one row, one column and, if any, one "
                "field for each spin."
            )
        if matrix.diagonal().any():
            raise ValueError("The matrix has a non-zero diagonal. Clear it with setdiag(0).")
        if np.isfinite(matrix.data).all() and (matrix != matrix.T).nnz:
            raise ValueError(
                "The matrix is not symmetric. Pass (W + W.T) / 2, or W + W.T if only one triangle "
                "is filled."
            )
        upper = scipy.sparse.triu(matrix.maximum(matrix.T), 1, "coo")  # NaN on either side stays
        fields = as_fields(fields, (n,), float_dtype(matrix, fields))
        return cls(np.stack(upper.coords, axis=1), upper.data, fields, offset)

    @classmethod
    def from_networkx(
        cls, graph: Any, *, weight: str | None = "weight", field: str | None = "field"
    ) -> Self:
        """Return the model of an undirected graph, with spins in the order of `graph.nodes`.

        The attribute `weight` is an edge's coupling, and `field` is a node's field. An edge
        without one has coupling 1, and a node without one has field 0; None gives that to all.
        It is an error if no edge has `weight` though the edges hold other numbers.
        """
        if not hasattr(graph, "is_directed") or graph.is_directed() or graph.is_multigraph():
            raise ValueError(
                "graph must be undirected, with no parallel edges. Pass a networkx.Graph."
            )
        number = {node: i for i, node in enumerate(graph)}
        links, nodes = list(graph.edges(data=True)), [x for _, x in graph.nodes(data=True)]
        return cls(
            np.array([(number[a], number[b]) for a, b, _ in links]),
            _attribute([x for _, _, x in links], weight, "edge"),
            _attribute(nodes, field, "node"),
        )

    @property
    def edges(self) -> Int[Array, "E 2"]:
        """The two spins of each edge."""
        return self.operator.edges

    @property
    def couplings(self) -> Float[Array, " E"]:
        """The coupling of each edge."""
        return self.operator.couplings

    def to_dense(self) -> Ising:
        """Return the same distribution as an `Ising`, which holds n² couplings."""
        return Ising.of_arrays(self.as_matrix(), self.fields, self.offset)

    def _size(self, batch_axes: int) -> str:
        return f"{self.fields.shape[batch_axes]:,} spins, {self.couplings.shape[-1]:,} edges"


def _attribute(items: list[dict], name: str | None, kind: str) -> np.ndarray:
    """Return each edge's or node's attribute, and refuse a name that looks like a mistake."""
    option, default = ("weight", 1.0) if kind == "edge" else ("field", 0.0)
    if name is not None and items and not any(name in item for item in items):
        numeric = {key for item in items for key, x in item.items() if isinstance(x, Real)}
        # Nodes often carry numbers that are no fields, but dimod's "bias" is one.
        if name != option or (numeric if kind == "edge" else "bias" in numeric):
            found = ", ".join(sorted({repr(key) for item in items for key in item})) or "none"
            energy = " dimod's 'bias' is an energy, so negate it first." * ("bias" in numeric)
            raise ValueError(
                f"No {kind} has the attribute {name!r}. The {kind}s have: {found}. Name one with "
                f"{option}=, or pass {option}=None to give every {kind} {default:g}.{energy}"
            )
    return np.array([item.get(name, default) for item in items])
