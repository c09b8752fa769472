"""The log-probability of a sigmoid belief network: Σ sᵢzᵢ - softplus(zᵢ), with z = Ws + b."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax.scipy.special import entr
from jaxtyping import Array, PRNGKeyArray

from .._support.arrays import aligned, matmul, unchecked, without_diagonal
from .._support.averages import smoothed
from .._support.checks import check_finite
from ..units._base import Update
from ..units._clamp import Clamp
from ..units._table import StateTable
from ._base import AbstractOperator, probe_vector
from ._couplings import AbstractCouplings
from ._layered import Layered, layer_slices
from ._softplus_bound import SoftplusBound


class Directed(AbstractCouplings):
    """The log-probability of layers of 0/1 units, each of which is drawn given the layer above.

    The *input* z of a unit is its bias plus the weighted sum of its parents.
    """

    weights: tuple[Array, ...]  # Each matrix has a row per child and a column per parent.
    biases: tuple[Array, ...]
    factor: Array  # This multiplies the whole log-probability, as 1/T does.
    beyond_pairs: ClassVar[tuple[str, str]] = (
        "a BeliefNetwork is a directed model",
        "Weiss, TAP or Exact",
    )

    @property
    def slices(self) -> list[slice]:
        """The slice of the units that belongs to each layer."""
        return layer_slices([matrix.T for matrix in self.weights])

    @property
    def pair_operator(self) -> Layered:
        """The weights as undirected couplings between the layers."""
        return unchecked(Layered, tuple(self.factor * w.T for w in self.weights))

    def product_cost(self, n: int) -> int:
        return sum(matrix.size for matrix in self.weights)

    def scaled(self, factor: Array) -> Self:
        return dataclasses.replace(self, factor=factor * self.factor)

    def check_shape(self, shape: tuple[int, ...]) -> None:
        check_layers(self.weights, self.biases)

    def check_values(self) -> None:
        check_parameters(self.weights, self.biases)

    def state_log_weight(self, columns: Array, axes: int) -> Array:
        inputs = self._inputs(columns)
        return self.factor * jnp.sum(columns * inputs - jax.nn.softplus(inputs), axis=0)

    def mean_log_weight(self, x: Array, axes: int) -> Array:
        """Return Saul, Jaakkola and Jordan's lower bound, because the mean has no closed form."""
        if x.ndim > 1:
            return jax.vmap(self.mean_log_weight, (-1, None), -1)(x, axes)
        return self._bound(x, [SoftplusBound(*family).good_xi() for family in self._families(x)])

    def estimated_log_weight(self, means: Array) -> Array:
        """Return the mean log-weight, approximating each unit's input as Gaussian."""
        inputs = self._inputs(means)
        costs = inputs / 2 + smoothed(0, inputs / 2, self._variances(means) / 4)
        return self.factor * jnp.sum(means * inputs - costs)

    def pairs_at(self, means: Array) -> AbstractOperator:
        """Return couplings between children and parents, and among the parents of each child."""
        gains = smoothed(2, self._inputs(means) / 2, self._variances(means) / 4) / 4
        within = tuple(
            self.factor * without_diagonal(-matmul(w.T, gains[below, None] * w))
            for w, below in zip(self.weights, self.slices[1:], strict=True)
        )
        return _Fluctuations(self.pair_operator, within)

    @property
    def independent_layers(self) -> tuple[slice, ...]:
        return (self.slices[-1],)

    def given_others(self, layer: slice, others: Array) -> tuple[Array, Array]:
        columns = jnp.pad(others, [(0, layer.stop - layer.start), (0, 0)])
        return self.state_log_weight(columns, 1), self.factor * self._inputs(columns)[layer]

    def induced_fields(self, columns: Array, axes: int) -> Array:
        inputs, parts = self._inputs(columns), []
        for w, layer, below in zip(self.weights, self.slices, self.slices[1:], strict=False):
            each = jax.vmap(_from_children, (1, 0, None, None))
            parts.append(each(w, columns[layer], columns[below], inputs[below]))
        parts.append(jnp.zeros_like(columns[self.slices[-1]]))
        return self.factor * (inputs + jnp.concatenate(parts))

    def row_sums(self, like: Array) -> Array:
        from_pairs = self.pair_operator.multiply(probe_vector(like))
        return from_pairs + self.factor * jnp.concatenate(self.biases)

    def influence(self, like: Array, x: Array) -> Array:
        return self.pair_operator.multiply(x, 2) / 16

    def highest_log_weight(self, like: Array, table: StateTable) -> Array:
        return jnp.zeros_like(self.factor)

    def sweep(self, biases: Array, states: Array, update: Update) -> Array:
        def visit(layer: int, k: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            (states, inputs), unit = carry, self.slices[layer].start + k
            w, below = self.weights[layer][:, k], self.slices[layer + 1]
            local = inputs[unit] + _from_children(w, states[unit], states[below], inputs[below])
            new = update((self.factor * local + biases[unit])[None], unit[None])[0]
            change = jnp.outer(w, new - states[unit])
            return states.at[unit].set(new), inputs.at[below].add(change)

        for layer, matrix in enumerate(self.weights):
            start, each = (states, self._inputs(states)), functools.partial(visit, layer)
            states, _ = jax.lax.fori_loop(0, matrix.shape[1], each, start)
        last = self.slices[-1]
        local = (self.factor * self._inputs(states) + biases)[last]
        return states.at[last].set(update(local, jnp.arange(last.start, last.stop)))

    def annealed_bound(self, fixed: Self, clamp: Clamp, temperatures: Array) -> tuple[Array, Array]:
        """Run a mean-field sweep at each temperature. Return a bound on T log Z, and the means.

        The means start at ½, and the last layer must be clamped. The sweeps use `fixed`, a copy of
        the couplings that is not differentiated.
        """

        def sweep(carry: tuple[Array, list[Array]], temperature: Array) -> tuple[Any, None]:
            return fixed._mean_field_sweep(carry[0], 1 / temperature), None

        start = clamp.impose(jnp.full_like(clamp.values, 0.5))
        blank_xis = [start[layer] for layer in self.slices[1:]]  # The first sweep replaces these.
        means, xis = jax.lax.scan(sweep, (start, blank_xis), temperatures)[0]
        entropy = jnp.sum(entr(means) + entr(1 - means))
        return self._bound(means, xis) + temperatures[-1] * entropy, means

    def ancestral(self, key: PRNGKeyArray, count: int) -> Array:
        """Draw `count` independent states at T = 1 as columns, one layer at a time from the top."""
        layers: list[Array] = []
        for k, subkey in enumerate(jax.random.split(key, len(self.biases))):
            inputs = self.biases[k][:, None] + (matmul(self.weights[k - 1], layers[-1]) if k else 0)
            drawn = jax.random.bernoulli(subkey, jax.nn.sigmoid(inputs), (len(inputs), count))
            layers.append(drawn.astype(inputs.dtype))
        return jnp.concatenate(layers)

    def _bound(self, means: Array, xis: list[Array]) -> Array:
        """Return a lower bound on the mean log-weight, given ξ for each layer that has parents.

        ξ is the variational parameter of `SoftplusBound`.
        """
        bounds = (SoftplusBound(*family) for family in self._families(means))
        costs = [jax.nn.softplus(self.biases[0]), *map(SoftplusBound.value, bounds, xis)]
        return self.factor * jnp.sum(means * self._inputs(means) - jnp.concatenate(costs))

    def _mean_field_sweep(self, means: Array, beta: Array) -> tuple[Array, list[Array]]:
        """Update each layer's ξ and each mean above the last layer once. Return the means and ξ."""
        layers, xis = [means[part] for part in self.slices], list[Array]()
        # Sweep upwards, because the evidence is in the bottom layer.
        for k in reversed(range(len(self.weights))):
            inputs = self.biases[k] + (matmul(self.weights[k - 1], layers[k - 1]) if k else 0)
            bound = SoftplusBound(self.weights[k], self.biases[k + 1], layers[k])
            xis.insert(0, bound.good_xi())
            layers[k] = bound.sweep(xis[0], layers[k + 1], inputs, beta * self.factor)
        return jnp.concatenate(layers), xis

    def _families(self, x: Array) -> Iterator[tuple[Array, Array, Array]]:
        """Return `(weights, biases, parents' part of x)` for each layer that has parents."""
        return zip(self.weights, self.biases[1:], (x[part] for part in self.slices), strict=False)

    def _inputs(self, x: Array) -> Array:
        """Return each unit's input z, for states or means x."""
        above = [matmul(w, parents) for w, _, parents in self._families(x)]
        inputs = jnp.concatenate([jnp.zeros_like(x[self.slices[0]]), *above])
        return inputs + aligned(jnp.concatenate(self.biases), x)

    def _variances(self, means: Array) -> Array:
        """Return the variance of each unit's input, for independent parents."""
        above = [matmul(w**2, m * (1 - m)) for w, _, m in self._families(means)]
        return jnp.concatenate([jnp.zeros_like(self.biases[0]), *above])


class _Fluctuations(AbstractOperator):
    """Couplings between neighbouring layers, and within each layer that has children."""

    between: Layered
    within: tuple[Array, ...]

    def apply(self, x: Array, power: int = 1) -> Array:
        total, start = self.between.multiply(x, power), 0
        for matrix in self.within:
            layer = slice(start, start := start + len(matrix))
            total = total.at[layer].add(matmul(matrix**power, x[layer]))
        return total

    def raised(self, power: int) -> "_Fluctuations":
        return _Fluctuations(self.between.raised(power), tuple(w**power for w in self.within))


def layer_sizes(weights: Sequence[Any]) -> list[int]:
    """Return the number of units in each layer. Raise an error if the shapes do not match."""
    shapes = [matrix.shape for matrix in weights]
    matrices = all(len(shape) == 2 and 0 not in shape for shape in shapes)
    if not matrices or any(a[0] != b[1] for a, b in itertools.pairwise(shapes)):
        raise ValueError(
            f"weights has the shapes {shapes}. Pass matrices of shape (children, parents), "
            "ordered from the top layer down, and use jax.vmap for a batch."
        )
    return [shapes[0][1], *(shape[0] for shape in shapes)]


def check_layers(weights: Sequence[Any], biases: Sequence[Any]) -> None:
    """Raise an error if the shapes of the weights and biases do not form a stack of layers."""
    sizes, shapes = layer_sizes(weights), [vector.shape for vector in biases]
    if shapes != [(size,) for size in sizes]:
        raise ValueError(
            f"biases has the shapes {shapes}, but the layers have {sizes} units. Pass a vector for "
            f"each layer, or a single vector of length {sum(sizes)}."
        )


def check_parameters(weights: Sequence[Any], biases: Sequence[Any]) -> None:
    """Raise an error if concrete weights or biases are not finite."""
    for name, arrays in {"weights": weights, "biases": biases}.items():
        for array in arrays:
            check_finite(array, name, "To fix a unit's state, use a clamp.")


def _from_children(weights: Array, parent: Array, children: Array, inputs: Array) -> Array:
    """Return the contribution of one unit's children to its log-odds, in each chain."""
    weights = weights[:, None]
    without = inputs - weights * parent[None]
    costs = jax.nn.softplus(without + weights) - jax.nn.softplus(without)
    return jnp.sum(weights * children - costs, axis=0)
