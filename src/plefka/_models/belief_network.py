"""The sigmoid belief network."""

import itertools
from collections.abc import Sequence
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from .._support.arrays import as_array, cast, float_dtype, unchecked
from .._support.checks import check_finite
from .._support.summary import batch_of, span, summary
from ..operators import Layered
from ..operators._directed_links import DirectedLinks
from ..operators._links import Links
from ..units import Binary
from .base import AbstractModel


class BeliefNetwork(AbstractModel):
    """Layers of 0/1 units, in which P(sᵢ = 1 | the layer above) = σ(Σⱼ Wᵢⱼsⱼ + bᵢ).

    Means, samples and clamps list the top layer first, and data is of the last. Z is 1, so under a
    clamp log Z is log P(evidence). `Weiss` gives a lower bound on it, and `TAP` an estimate.

    Args:
        weights: A matrix for each layer but the top, with a row for each of its units and a column
            for each in the layer above.
        biases: A vector for each layer, or one for all units; zero by default.
    """

    weights: tuple[Float[Array, "children parents"], ...]
    biases: tuple[Float[Array, " units"], ...]
    _fields: Array | None  # from outside the network, to take derivatives by

    def __init__(
        self, weights: Sequence[ArrayLike], biases: Sequence[ArrayLike] | ArrayLike | None = None
    ) -> None:
        if not isinstance(weights, list | tuple) or not weights:
            raise ValueError("weights must be a list of matrices. For two layers, pass [W].")
        matrices = [as_array(matrix, "weights") for matrix in weights]
        sizes = _sizes(matrices)
        parts: Any = np.zeros(sum(sizes), np.float32) if biases is None else biases
        if not (isinstance(parts, list | tuple) and any(map(np.ndim, parts))):
            flat = as_array(parts, "biases")
            ends = itertools.pairwise([0, *np.cumsum(sizes[:-1]).tolist(), None])
            parts = [flat[slice(*end)] for end in ends] if flat.ndim == 1 else [flat]
        dtype = float_dtype(*matrices, *(() if biases is None else parts))
        vectors = [as_array(part, "biases") for part in parts]
        _check(matrices, vectors, values=True)
        self.weights = tuple(cast(matrix, dtype) for matrix in matrices)
        self.biases = tuple(cast(vector, dtype) for vector in vectors)
        self._fields = None

    @property  # type: ignore[misc]
    def fields(self) -> Float[Array, " n"]:  # type: ignore[override]
        """Zeros in the shape of the means. The biases are no fields: they also normalise."""
        if self._fields is not None:
            return self._fields
        return jnp.zeros_like(jnp.concatenate(self.biases, axis=-1))

    @property  # type: ignore[misc]
    def offset(self) -> Float[Array, ""]:  # type: ignore[override]
        """Zero."""
        return jnp.zeros_like(self.biases[0][..., 0])

    @property  # type: ignore[misc]
    def units(self) -> Binary:  # type: ignore[override]
        """0 or 1."""
        return Binary()

    @property  # type: ignore[misc]
    def operator(self) -> Layered:  # type: ignore[override]
        """The weights, without their direction."""
        return unchecked(Layered, tuple(matrix.mT for matrix in self.weights))

    def to_dense(self) -> Any:
        """Refused: no pair couplings give this distribution."""
        raise ValueError("A BeliefNetwork is directed, and has no dense twin. Use its weights.")

    @summary
    def __repr__(self) -> str:
        sizes = " × ".join(f"{vector.shape[-1]:,}" for vector in self.biases)
        weights, biases = (np.concatenate([*map(np.ravel, x)]) for x in (self.weights, self.biases))
        text = f"{batch_of(self.offset.shape)}{sizes} units, {weights.dtype}; "
        return f"{text}weights {span(weights)}, biases {span(biases)}"

    def _links(self, pairs: Links) -> Links:
        return DirectedLinks(self.weights, self.biases, jnp.ones_like(self.offset))

    def _check(self, values: bool) -> None:
        _check(self.weights, self.biases, values)

    def _with_fields(self, fields: Array) -> Self:
        return unchecked(type(self), self.weights, self.biases, fields)

    def _constrained(self) -> Self:
        return self

    def _scaled(self, factor: Array) -> None:
        return None


def _sizes(weights: Sequence[Any]) -> list[int]:
    shapes = [matrix.shape for matrix in weights]
    matrices = all(len(shape) == 2 and 0 not in shape for shape in shapes)
    if not matrices or any(a[0] != b[1] for a, b in itertools.pairwise(shapes)):
        raise ValueError(
            f"weights has the shapes {shapes}. Pass matrices of (children, parents) from the top "
            "layer down, and use jax.vmap for a batch."
        )
    return [shapes[0][1], *(shape[0] for shape in shapes)]


def _check(weights: Sequence[Any], biases: Sequence[Any], values: bool) -> None:
    sizes, shapes = _sizes(weights), [vector.shape for vector in biases]
    if shapes != [(size,) for size in sizes]:
        raise ValueError(
            f"biases has the shapes {shapes}, and the layers have {sizes} units. Pass a vector for "
            f"each layer, or one of {sum(sizes)}."
        )
    for name, arrays in {"weights": weights, "biases": biases}.items() if values else ():
        for array in arrays:
            check_finite(array, name, "To hold a unit, use a clamp.")
