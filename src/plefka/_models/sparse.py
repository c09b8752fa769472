"""The Ising model on a graph."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from .._support.arrays import as_array, cast, float_dtype, unchecked
from .._support.memory import check_device_memory
from .base import check_fields
from .groups import Groups
from .ising import Ising
from .spins import AbstractSpinModel

_EDGES = Groups(2, "edges", "couplings")


class SparseIsing(AbstractSpinModel):
    """p(s) ∝ exp(Σₑ Wₑ sᵢsⱼ + hᵀs) over edges e = (i, j), for s = ±1, in O(edges) memory.

    Args:
        edges: Spin numbers from 0, of shape `(E, 2)`. Each pair appears once, in either order.
        couplings: Of shape `(E,)`, or one number for all edges.
        fields: h, of shape `(n,)`. By default zero, up to the highest spin in `edges`.
        offset: A constant log-weight. It is part of log Z.

    The edges are integers, so differentiate a whole model with `equinox.filter_grad`.
    """

    edges: Int[Array, "E 2"]
    couplings: Float[Array, " E"]
    fields: Float[Array, " n"]
    offset: Float[Array, ""]

    def __init__(
        self,
        edges: ArrayLike,
        couplings: ArrayLike,
        fields: ArrayLike | None = None,
        offset: ArrayLike = 0.0,
    ) -> None:
        dtype = float_dtype(couplings, fields)
        pairs, weights = _EDGES.read(edges, couplings)
        vector = _EDGES.zero_fields(pairs) if fields is None else as_array(fields, "fields")
        _check(pairs, weights, vector, offset, values=True)
        self.edges = cast(pairs, np.int32)
        self.couplings = cast(weights, dtype)
        self.fields = cast(vector, dtype)
        self.offset = cast(offset, dtype)

    @classmethod
    def from_scipy(
        cls, matrix: Any, fields: ArrayLike | None = None, offset: ArrayLike = 0.0
    ) -> Self:
        """The model whose couplings are a symmetric `scipy.sparse` matrix with a zero diagonal."""
        import scipy.sparse

        matrix = scipy.sparse.csr_array(matrix, copy=True)
        matrix.sum_duplicates()
        n = matrix.shape[0]
        if matrix.shape != (n, n) or np.shape(np.zeros(n) if fields is None else fields) != (n,):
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
        fields = np.zeros(n, float_dtype(matrix)) if fields is None else fields
        return cls(np.stack(upper.coords, axis=1), upper.data, fields, offset)

    @classmethod
    def from_networkx(cls, graph: Any, *, weight: str = "weight", field: str = "field") -> Self:
        """The model of an undirected graph, with spins in the order of `graph.nodes`.

        An edge without the attribute `weight` has coupling 1, and a node without `field` has none.
        """
        if not hasattr(graph, "is_directed") or graph.is_directed() or graph.is_multigraph():
            raise ValueError(
                "graph must be undirected, with no parallel edges. Pass a networkx.Graph."
            )
        number = {node: i for i, node in enumerate(graph)}
        links = list(graph.edges(data=weight, default=1.0))
        return cls(
            np.array([(number[a], number[b]) for a, b, _ in links]),
            np.array([w for _, _, w in links]),
            np.array([h for _, h in graph.nodes(data=field, default=0.0)]),
        )

    def to_dense(self) -> Ising:
        """The same distribution as an `Ising`, which holds n² couplings."""
        return unchecked(Ising, self._matrix(self._arcs()), self.fields, self.offset)

    def _size(self, batch_axes: int) -> str:
        return f"{super()._size(batch_axes)}, {self.couplings.shape[-1]:,} edges"

    def _dense_for(self, user: str) -> Ising:
        raise ValueError(
            f"{user} needs all n² couplings, and this model is sparse. Pass model.to_dense(), or "
            "use Weiss, TAP or Bethe."
        )

    def _product(self, x: Array) -> Array:
        weights = jax.lax.expand_dims(self._arcs(), range(2, x.ndim + 1))
        return self._into_targets(weights * self._at_sources(x))

    def _row_product(self, unit: Array, x: Array) -> Array:
        terms = self._arcs() * self._at_sources(x)
        return jnp.sum(jnp.where(self._reversed(self.edges.T) == unit, terms, 0))

    def _arcs(self) -> Array:
        return jnp.broadcast_to(self.couplings, (2, len(self.couplings)))

    def _at_sources(self, x: Array) -> Array:
        return x.at[self.edges.T].get(mode="clip", wrap_negative_indices=False)

    def _into_targets(self, arcs: Array) -> Array:
        sums = jnp.zeros_like(arcs, shape=(self.fields.size, *arcs.shape[2:]))
        # In one dimension, XLA need not transpose the arcs at each use.
        targets, flat = self._reversed(self.edges.T).ravel(), jax.lax.collapse(arcs, 0, 2)
        return sums.at[targets].add(flat, wrap_negative_indices=False)

    def _reversed(self, arcs: Array) -> Array:
        return arcs[::-1]

    def _like_couplings(self, arcs: Array) -> Array:
        return arcs[1]

    def _matrix(self, arcs: Array) -> Array:
        n = self.fields.size
        job = f"A dense matrix for {n:,} spins"
        check_device_memory(
            3 * n**2 * arcs.dtype.itemsize, job, "Keep to Weiss, TAP, Bethe and response."
        )
        return jnp.zeros((n, n), arcs.dtype).at[self.edges.T[::-1], self.edges.T].add(arcs)

    def _edge_list(self) -> tuple[np.ndarray, np.ndarray]:
        return np.asarray(self.edges), np.asarray(self.couplings)

    def _valid_units(self) -> Bool[Array, " n"]:
        sound = _EDGES.are_valid(self.edges, self.couplings, self.fields.size)
        return sound & self._has_sound_fields()

    def _check(self, *, values: bool = True) -> None:
        _check(self.edges, self.couplings, self.fields, self.offset, values=values)


def _check(edges: Any, couplings: Any, fields: Any, offset: Any, *, values: bool) -> None:
    _EDGES.check_shapes(edges, couplings)
    if fields.ndim != 1 or fields.size == 0:
        raise ValueError(f"fields has shape {fields.shape}. Pass one field for each spin.")
    if values:
        check_fields(fields, offset)
        _EDGES.check_values(edges, couplings, fields.size)
