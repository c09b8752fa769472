"""The log-probability of a sigmoid belief network: Σ sᵢzᵢ - softplus(zᵢ), with z = Ws + b."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from .._support.arrays import aligned, matmul, without_diagonal
from .._support.averages import smoothed
from ..units._states import Update
from ..units._table import Table
from ._layered import LayeredLinks, layer_slices
from ._links import Graph, Links
from ._softplus_bound import SoftplusBound


class DirectedLinks(Links):
    """Layers of 0/1 units, each of which draws the next. All of it is multiplied by `factor`."""

    weights: tuple[Array, ...]  # a row for each child
    biases: tuple[Array, ...]
    factor: Array
    is_pairwise: ClassVar[bool] = False
    is_directed: ClassVar[bool] = True

    @property
    def size(self) -> int:
        return sum(matrix.size for matrix in self.weights)

    @property
    def slices(self) -> list[slice]:
        """The units of each layer."""
        return layer_slices([matrix.T for matrix in self.weights])

    def product(self, x: Array) -> Array:
        return self._pairs(None, 1).product(x)

    def raised(self, power: int) -> Links:
        return self._pairs(None, power)

    def scaled(self, factor: Array) -> Self:
        return dataclasses.replace(self, factor=factor * self.factor)

    def graph(self, like: Array) -> Graph:
        raise ValueError(
            "This is defined for units that are coupled in pairs, and a BeliefNetwork is directed. "
            "Use Weiss, TAP or Exact."
        )

    def state_weight(self, columns: Array, axes: int) -> Array:
        inputs = self._inputs(columns)
        return self.factor * jnp.sum(columns * inputs - jax.nn.softplus(inputs), axis=0)

    def weight(self, x: Array, axes: int) -> Array:
        """The mean has no closed form. This is Saul, Jaakkola and Jordan's bound from below."""
        if x.ndim > 1:
            return jax.vmap(self.weight, (-1, None), -1)(x, axes)
        return self.bound(x, [SoftplusBound(*family).good_xi() for family in self._families(x)])

    def bound(self, means: Array, xis: list[Array]) -> Array:
        """Return a lower bound on the mean log-weight, given ξ for each layer that has parents."""
        bounds = (SoftplusBound(*family) for family in self._families(means))
        costs = [jax.nn.softplus(self.biases[0]), *map(SoftplusBound.value, bounds, xis)]
        return self.factor * jnp.sum(means * self._inputs(means) - jnp.concatenate(costs))

    def estimated_weight(self, means: Array) -> Array:
        """With each unit's input taken as Gaussian."""
        inputs = self._inputs(means)
        costs = inputs / 2 + smoothed(0, inputs / 2, self._variances(means) / 4)
        return self.factor * jnp.sum(means * inputs - costs)

    def at_means(self, means: Array) -> Links:
        """Children with their parents, and the parents of one child, which explain it away."""
        gains = smoothed(2, self._inputs(means) / 2, self._variances(means) / 4) / 4
        return self._pairs(gains, 1)

    def leaf_fields(self, parents: Array) -> tuple[Array, Array]:
        """For columns of all but the last layer: the weight with that at zero, and its fields."""
        columns = jnp.pad(parents, [(0, len(self.biases[-1])), (0, 0)])
        return self.state_weight(columns, 1), self.factor * self._inputs(columns)[len(parents) :]

    def induced(self, columns: Array, axes: int) -> Array:
        inputs, parts = self._inputs(columns), []
        for w, own, below in zip(self.weights, self.slices, self.slices[1:], strict=False):
            each = jax.vmap(_from_children, (1, 0, None, None))
            parts.append(each(w, columns[own], columns[below], inputs[below]))
        parts.append(jnp.zeros_like(columns[self.slices[-1]]))
        return self.factor * (inputs + jnp.concatenate(parts))

    def row_sums(self, fields: Array) -> Array:
        weights = self.row_weights(fields)
        return self.product(weights) + self.factor * jnp.concatenate(self.biases)

    def influence(self, like: Array, x: Array) -> Array:
        return self._pairs(None, 2).product(x) / 16

    def scopes(self, like: Array) -> None:
        return None

    def ceiling(self, like: Array, table: Table) -> Array:
        return jnp.zeros_like(self.factor)

    def for_sweeps(self, like: Array) -> Self:
        return self

    def sweep(self, biases: Array, states: Array, update: Update) -> Array:
        def visit(layer: int, k: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            (states, inputs), unit = carry, self.slices[layer].start + k
            w, below = self.weights[layer][:, k], self.slices[layer + 1]
            local = inputs[unit] + _from_children(w, states[unit], states[below], inputs[below])
            new = update((self.factor * local + biases[unit])[None], unit[None])[0]
            change = jnp.outer(w, new - states[unit])
            return states.at[unit].set(new), inputs.at[below].add(change)

        for layer, matrix in enumerate(self.weights):
            start = (states, self._inputs(states))
            states = jax.lax.fori_loop(0, matrix.shape[1], functools.partial(visit, layer), start)[
                0
            ]
        last = self.slices[-1]
        local = (self.factor * self._inputs(states) + biases)[last]
        return states.at[last].set(update(local, jnp.arange(last.start, last.stop)))

    def mean_field_sweep(self, means: Array, beta: Array) -> tuple[Array, list[Array]]:
        """Choose each layer's ξ, and update each mean above the last layer once. Return both."""
        layers, xis = [means[part] for part in self.slices], list[Array]()
        for k in reversed(range(len(self.weights))):  # upward, since the evidence is at the bottom
            inputs = self.biases[k] + (matmul(self.weights[k - 1], layers[k - 1]) if k else 0)
            bound = SoftplusBound(self.weights[k], self.biases[k + 1], layers[k])
            xis.insert(0, bound.good_xi())
            layers[k] = bound.sweep(xis[0], layers[k + 1], inputs, beta * self.factor)
        return jnp.concatenate(layers), xis

    def ancestral(self, key: PRNGKeyArray, count: int) -> Array:
        """Independent states at T = 1 as columns, each layer drawn from the one above."""
        layers: list[Array] = []
        for k, own in enumerate(jax.random.split(key, len(self.biases))):
            inputs = self.biases[k][:, None] + (matmul(self.weights[k - 1], layers[-1]) if k else 0)
            drawn = jax.random.bernoulli(own, jax.nn.sigmoid(inputs), (len(inputs), count))
            layers.append(drawn.astype(inputs.dtype))
        return jnp.concatenate(layers)

    def _families(self, x: Array) -> Iterator[tuple[Array, Array, Array]]:
        """For each layer that has parents: its weights, its biases, and their part of x."""
        return zip(self.weights, self.biases[1:], (x[part] for part in self.slices), strict=False)

    def _inputs(self, x: Array) -> Array:
        above = [matmul(w, parents) for w, _, parents in self._families(x)]
        inputs = jnp.concatenate([jnp.zeros_like(x[self.slices[0]]), *above])
        return inputs + aligned(jnp.concatenate(self.biases), x)

    def _variances(self, means: Array) -> Array:
        above = [matmul(w**2, m * (1 - m)) for w, _, m in self._families(means)]
        return jnp.concatenate([jnp.zeros_like(self.biases[0]), *above])

    def _pairs(self, gains: Array | None, power: int) -> Links:
        within = [
            without_diagonal(-matmul(w.T, gains[below, None] * w))
            for w, below in zip(self.weights, self.slices[1:], strict=True)
            if gains is not None
        ]
        between = LayeredLinks(tuple(w.T for w in self.weights))
        return _Fluctuations(between, tuple(within)).scaled(self.factor).raised(power)


class _Fluctuations(Links):
    """Couplings between neighbouring layers, and within each of the first ones."""

    between: Links
    within: tuple[Array, ...]

    @property
    def size(self) -> int:
        return self.between.size + sum(matrix.size for matrix in self.within)

    def product(self, x: Array) -> Array:
        total, start = self.between.product(x), 0
        for matrix in self.within:
            own = slice(start, start := start + len(matrix))
            total = total.at[own].add(matmul(matrix, x[own]))
        return total

    def raised(self, power: int) -> Links:
        return _Fluctuations(self.between.raised(power), tuple(w**power for w in self.within))

    def scaled(self, factor: Array) -> Links:
        return _Fluctuations(self.between.scaled(factor), tuple(factor * w for w in self.within))

    def graph(self, like: Array) -> Graph:
        raise NotImplementedError("Only products are asked of it.")


def _from_children(weights: Array, own: Array, children: Array, inputs: Array) -> Array:
    """What one unit's children add to its log-odds, in each chain."""
    weights = weights[:, None]
    without = inputs - weights * own[None]
    costs = jax.nn.softplus(without + weights) - jax.nn.softplus(without)
    return jnp.sum(weights * children - costs, axis=0)
