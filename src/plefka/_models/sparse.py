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
    """The Ising model on a graph, stored in O(edges) memory.

    The distribution is p(s) ∝ exp(Σₑ Wₑ sᵢsⱼ + hᵀs) for spins s = ±1, where the sum is over the
    edges e = (i, j). The edges are an integer array, so use `equinox.filter_grad` to differentiate
    with respect to the whole model.

    Args:
        edges: The two spins of each edge, numbered from 0, of shape `(E, 2)`. Each pair appears
            once, in either order.
        couplings: The coupling of each edge, of shape `(E,)`, or one number for all edges.
        fields: The fields h, of shape `(n,)`, or one number for all spins. They are zero by
            default. An array of fields sets the number of spins. Otherwise that number is the
            highest index in `edges` plus one.
        offset: A constant that is added to the log-weight of every state, and so to log Z.

    Examples:
        A chain of three spins, with a field on the first. `Bethe` is exact on a tree:

        >>> model = pf.SparseIsing([[0, 1], [1, 2]], couplings=0.5, fields=[1.0, 0.0, 0.0])
        >>> means = pf.solve(model, pf.Bethe()).means
        >>> print(f"{means[0]:.2f} {means[1]:.2f} {means[2]:.2f}")
        0.76 0.35 0.16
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
        """Build a model from a `scipy.sparse` coupling matrix.

        Args:
            matrix: The couplings, as a symmetric sparse matrix with a zero diagonal.
            fields: The fields, of shape `(n,)`, or one number for all spins. They are zero by
                default.
            offset: A constant that is added to the log-weight of every state, and so to log Z.

        Returns:
            A `SparseIsing` model with an edge for each coupled pair.
        """
        import scipy.sparse

        matrix = scipy.sparse.csr_array(matrix, copy=True)
        matrix.sum_duplicates()
        n = matrix.shape[0]
        if matrix.shape != (n, n) or (fields is not None and np.shape(fields) not in ((), (n,))):
            raise ValueError(
                f"The matrix has shape {matrix.shape}. It must be square, with one row for each "
                "spin. If fields is an array, it must have one entry for each spin."
            )
        if matrix.diagonal().any():
            raise ValueError("The matrix has a non-zero diagonal. Clear it with setdiag(0).")
        if np.isfinite(matrix.data).all() and (matrix != matrix.T).nnz:
            raise ValueError(
                "The matrix is not symmetric. Pass (W + W.T) / 2, or W + W.T if only one triangle "
                "is filled."
            )
        upper = scipy.sparse.triu(matrix.maximum(matrix.T), 1, "coo")  # NaN on either side is kept.
        fields = as_fields(fields, (n,), float_dtype(matrix, fields))
        return cls(np.stack(upper.coords, axis=1), upper.data, fields, offset)

    @classmethod
    def from_networkx(
        cls, graph: Any, *, weight: str | None = "weight", field: str | None = "field"
    ) -> Self:
        """Build a model from a NetworkX graph, with the spins in the order of `graph.nodes`.

        Args:
            graph: An undirected graph without parallel edges.
            weight: The name of the edge attribute that holds the coupling. An edge without this
                attribute has coupling 1. Pass None to give every edge coupling 1.
            field: The name of the node attribute that holds the field. A node without this
                attribute has field 0. Pass None to give every node field 0.

        Returns:
            A `SparseIsing` model on the graph.

        Raises:
            ValueError: If an attribute name looks like a mistake. That is the case if you pass a
                name that no edge or node has, if the edges have other numerical attributes but no
                `"weight"`, or if the nodes have a `"bias"` but no `"field"`.
        """
        if not hasattr(graph, "is_directed") or graph.is_directed() or graph.is_multigraph():
            raise ValueError(
                "graph must be undirected, with no parallel edges. Pass a networkx.Graph."
            )
        number = {node: i for i, node in enumerate(graph)}
        edges, nodes = list(graph.edges(data=True)), [x for _, x in graph.nodes(data=True)]
        return cls(
            np.array([(number[a], number[b]) for a, b, _ in edges]),
            _attribute([x for _, _, x in edges], weight, "edge"),
            _attribute(nodes, field, "node"),
        )

    @property
    def edges(self) -> Int[Array, "E 2"]:
        """The two spins of each edge, of shape `(E, 2)`."""
        return self.operator.edges

    @property
    def couplings(self) -> Float[Array, " E"]:
        """The coupling of each edge, of shape `(E,)`."""
        return self.operator.couplings

    def to_dense(self) -> Ising:
        """Return the equivalent `Ising` model, which stores all n² couplings."""
        return Ising.of_arrays(self.as_matrix(), self.fields, self.offset)

    def _size(self, batch_axes: int) -> str:
        return f"{self.fields.shape[batch_axes]:,} spins, {self.couplings.shape[-1]:,} edges"


def _attribute(items: list[dict], name: str | None, kind: str) -> np.ndarray:
    """Return an attribute of each edge or node. Raise an error if its name looks mistaken."""
    option, default = ("weight", 1.0) if kind == "edge" else ("field", 0.0)
    if name is not None and items and not any(name in item for item in items):
        numeric = {key for item in items for key, x in item.items() if isinstance(x, Real)}
        # Nodes often have numerical attributes that are not fields, so those are ignored. The
        # exception is "bias", which is dimod's name for a field.
        if name != option or (numeric if kind == "edge" else "bias" in numeric):
            found = ", ".join(sorted({repr(key) for item in items for key in item})) or "none"
            energy = " dimod's 'bias' is an energy, so negate it first." * ("bias" in numeric)
            raise ValueError(
                f"No {kind} has the attribute {name!r}. The {kind}s have: {found}. Choose one with "
                f"{option}=, or pass {option}=None to give every {kind} the value {default:g}."
                f"{energy}"
            )
    return np.array([item.get(name, default) for item in items])
