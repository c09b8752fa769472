"""The sigmoid belief network."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from .._support.arrays import as_array, cast, float_dtype
from .._support.summary import batch_of, span, summary
from ..operators._directed import Directed, check_layers, check_parameters, layer_sizes
from ..units import Binary
from .model import AbstractModel


class BeliefNetwork(AbstractModel):
    """A sigmoid belief network: a directed model with layers of 0/1 units.

    Each layer is drawn given the layer above, with P(sᵢ = 1 | layer above) = σ(Σⱼ Wᵢⱼsⱼ + bᵢ).
    Means, samples and clamps list the units from the top layer down. The columns of a data set are
    the units of the bottom layer, or of the lowest few layers.

    The model is normalised, so Z = 1. With some units clamped, log Z is therefore the
    log-probability of the clamped values. `Weiss` gives a lower bound on it, and `TAP` an estimate.

    Args:
        weights: A list with a matrix for each layer below the top. The matrix has a row for each
            unit of that layer, and a column for each unit of the layer above.
        biases: A list with a vector for each layer, or a single vector for all the units. The
            biases are zero by default.
    """

    # This is not a `Model`, because its fields and offset are constants that must not be trained.
    weights: tuple[Float[Array, "children parents"], ...]
    biases: tuple[Float[Array, " units"], ...]

    def __init__(
        self, weights: Sequence[ArrayLike], biases: Sequence[ArrayLike] | ArrayLike | None = None
    ) -> None:
        if not isinstance(weights, list | tuple) or not weights:
            raise ValueError("weights must be a list of matrices. For two layers, pass [W].")
        matrices = [as_array(matrix, "weights") for matrix in weights]
        sizes = layer_sizes(matrices)
        parts: Any = np.zeros(sum(sizes), np.float32) if biases is None else biases
        if not (isinstance(parts, list | tuple) and any(map(np.ndim, parts))):
            flat = as_array(parts, "biases")
            ends = itertools.pairwise([0, *np.cumsum(sizes[:-1]).tolist(), None])
            parts = [flat[slice(*end)] for end in ends] if flat.ndim == 1 else [flat]
        dtype = float_dtype(*matrices, *(() if biases is None else parts))
        vectors = [as_array(part, "biases") for part in parts]
        check_layers(matrices, vectors)
        check_parameters(matrices, vectors)
        self.weights = tuple(cast(matrix, dtype) for matrix in matrices)
        self.biases = tuple(cast(vector, dtype) for vector in vectors)

    @property  # type: ignore[misc]
    def fields(self) -> Float[Array, " n"]:  # type: ignore[override]
        """Zeros in the shape of the means. The biases are not fields, but part of `operator`.

        A field adds only a linear term to the log-weight. A bias also changes the term that
        normalises its unit's conditional probability.
        """
        return jnp.zeros_like(jnp.concatenate(self.biases, axis=-1))

    @property  # type: ignore[misc]
    def offset(self) -> Float[Array, ""]:  # type: ignore[override]
        """The constant in the log-weight, which is always zero."""
        return jnp.zeros_like(self.biases[0][..., 0])

    @property  # type: ignore[misc]
    def units(self) -> Binary:  # type: ignore[override]
        """The type of the units, which is `Binary`: each state is 0 or 1."""
        return Binary()

    @property  # type: ignore[misc]
    def operator(self) -> Directed:  # type: ignore[override]
        """The terms of the log-probability, which hold the weights and the biases."""
        return Directed(self.weights, self.biases, np.ones((), self.biases[0].dtype))  # type: ignore[arg-type]

    @property
    def normalised_operator(self) -> Directed:
        """The operator, which is normalised because each layer is a conditional distribution."""
        return self.operator

    def visible_units(self, count: int) -> slice:
        """Return the slice of the last `count` units, which must consist of whole layers."""
        layers = self.operator.slices
        n = layers[-1].stop
        if count and n - count not in [layer.start for layer in layers]:
            raise ValueError(
                f"The data has {count} columns. Pass one for each of the {n - layers[-1].start} "
                "units of the BeliefNetwork's last layer."
            )
        return slice(n - count, n)

    @summary
    def __repr__(self) -> str:
        sizes = " × ".join(f"{vector.shape[-1]:,}" for vector in self.biases)
        weights, biases = (np.concatenate([*map(np.ravel, x)]) for x in (self.weights, self.biases))
        text = f"{batch_of(self.offset.shape)}{sizes} units, {weights.dtype}; "
        return f"{text}weights {span(weights)}, biases {span(biases)}"
