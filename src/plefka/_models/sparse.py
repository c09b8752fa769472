"""The Ising model on a graph."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from .._arrays import as_array, cast, concrete, float_dtype, unchecked
from .._memory import check_memory
from .ising import Ising
from .spins import AbstractSpinModel, check_fields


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
        pairs, weights = as_array(edges, "edges"), as_array(couplings, "couplings")
        pairs = pairs if pairs.size else np.zeros((0, 2), int)
        if weights.ndim == 0:
            library: Any = np if isinstance(weights, np.ndarray) else jnp
            weights = library.broadcast_to(weights, pairs.shape[:1])
        if fields is None and concrete(pairs) is None:
            raise ValueError("Traced edges do not tell the number of spins. Pass fields too.")
        if fields is None:
            fields = np.zeros(int(np.asarray(pairs).max(initial=-1)) + 1)
        vector = as_array(fields, "fields")
        _check_shapes(pairs, weights, vector)
        _check_values(pairs, weights, vector, offset)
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
        check_memory(3 * n**2 * arcs.dtype.itemsize, job, "Keep to Weiss, TAP, Bethe and response.")
        return jnp.zeros((n, n), arcs.dtype).at[self.edges.T[::-1], self.edges.T].add(arcs)

    def _edge_list(self) -> tuple[np.ndarray, np.ndarray]:
        return np.asarray(self.edges), np.asarray(self.couplings)

    def _constrained(self) -> Self:
        return self

    def _is_valid(self) -> Bool[Array, ""]:
        # A repeated edge would take a sort to find, so under a trace it passes.
        inside = jnp.all((self.edges >= 0) & (self.edges < self.fields.size))
        sound = jnp.all((self.edges[:, 0] != self.edges[:, 1]) & jnp.isfinite(self.couplings))
        return inside & sound & ~jnp.any(jnp.isnan(self.fields)) & jnp.isfinite(self.offset)

    def _check(self, *, values: bool = True) -> None:
        _check_shapes(self.edges, self.couplings, self.fields)
        if values:
            _check_values(self.edges, self.couplings, self.fields, self.offset)


def _check_shapes(edges: Any, couplings: Any, fields: Any) -> None:
    if edges.ndim != 2 or edges.shape[1] != 2 or edges.dtype.kind not in "iu":
        raise ValueError(
            f"edges has shape {edges.shape} and dtype {edges.dtype}. Pass integers of shape "
            "(E, 2), and use jax.vmap for a batch."
        )
    if couplings.shape != edges.shape[:1]:
        raise ValueError(
            f"couplings has shape {couplings.shape}. Pass one for each of the {len(edges)} edges."
        )
    if fields.ndim != 1 or fields.size == 0:
        raise ValueError(f"fields has shape {fields.shape}. Pass one field for each spin.")


def _check_values(edges: Any, couplings: Any, fields: Any, offset: Any) -> None:
    check_fields(fields, offset)
    pairs, weights, n = concrete(edges), concrete(couplings), fields.size
    for e in () if weights is None else np.flatnonzero(~np.isfinite(weights))[:1]:
        raise ValueError(f"couplings[{e}] is not finite. Use 0 for a pair that is not coupled.")
    if pairs is None:
        return
    low, high = np.minimum(*pairs.T).astype(np.int64), np.maximum(*pairs.T).astype(np.int64)
    for e in np.flatnonzero((low < 0) | (high >= n))[:1]:
        raise ValueError(
            f"edges[{e}] is {pairs[e].tolist()}, but there are {n} fields. Number the spins from 0."
        )
    for e in np.flatnonzero(low == high)[:1]:
        raise ValueError(f"edges[{e}] joins spin {low[e]} to itself. Remove that edge.")
    keys = np.sort(low * n + high)
    for key in keys[1:][keys[1:] == keys[:-1]][:1]:
        raise ValueError(
            f"The edge ({key // n}, {key % n}) appears twice. List each pair once, in either order."
        )
