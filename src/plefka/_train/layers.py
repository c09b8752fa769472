"""The centred gradient for models in layers, where no two units of a layer are coupled."""

import abc
from itertools import pairwise
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._models.model import AbstractModel
from .._support.arrays import inner, matmul
from .._support.noise import Seed
from ..operators._layered import layer_slices
from ..units._base import Update, are_spins
from .clamping import hidden_fields, sum_out_hidden
from .step import AbstractEstimator, Batch, Step

_MAX_CHAINS = 256

Layers = tuple[Array, ...]  # states or means, from the visible layer up, with a row for each chain


class LayeredModel(NamedTuple):
    """A model in layers, with its couplings and its fields split by layer."""

    model: AbstractModel
    couplings: tuple[Array, ...]  # a matrix between each layer and the next
    fields: list[Array]

    @classmethod
    def of(cls, model: AbstractModel) -> "LayeredModel":
        """Split a model whose operator has `stored_layers`."""
        couplings = model.operator.stored_layers
        return cls(model, couplings, [model.fields[layer] for layer in layer_slices(couplings)])

    def update_layer(self, layer: int, update: Update, local: Array) -> Array:
        """Apply an update of the units to one layer, whose local fields have a row per chain."""
        first, (n_chains, size) = layer_slices(self.couplings)[layer].start, local.shape
        if are_spins(self.model.units):
            # All spins have the same update, so the axis of chains can be passed as the axis of
            # units, which saves two transpositions. The indices select random numbers, and start
            # after those that the layers below have used.
            return update(local, -(-n_chains * first // size) + jnp.arange(n_chains))
        return update(local.T, first + jnp.arange(size)).T

    def means_at(self, layer: int, local: Array) -> Array:
        """Return the means of one layer in these local fields."""
        update = self.model.units.mean_update(self.model.fields, self.model.beta)
        return self.update_layer(layer, update, local)

    def upward_pass(self, visible: Array) -> Layers:
        """Return each layer's means given only the layer below. In an RBM these are exact."""
        means = [visible, self.means_at(1, hidden_fields(self.model, visible))]
        for layer in range(2, len(self.fields)):
            local = matmul(means[-1], self.couplings[layer - 1]) + self.fields[layer][None]
            means.append(self.means_at(layer, local))
        return tuple(means)


class LayerStatistics(NamedTuple):
    """The statistics of the layers in one phase.

    Attributes:
        means: The means or the states of each layer, with a row for each chain or pattern.
        weights: The weight of each row. They sum to 1.
        covariances: For each matrix of couplings, ⟨sᵢsⱼ⟩ minus the mean product of `means`.
        log_z: An estimate of log Z without the offset, or None. In the clamped phase it is the mean
            over the patterns.
        chains: The persistent chains for the next step, or None.
    """

    means: Layers
    weights: Float[Array, " rows"]
    covariances: Any = (0.0,)
    log_z: Array | None = None
    chains: Layers | None = None


class AbstractLayerwise(AbstractEstimator):
    """An estimator for layers, which centres each layer on its means in the clamped phase.

    Without centring, the fields would have to compensate for every change of the couplings. In an
    RBM with fields a and b, the optimiser therefore works on W, a + Wλ and b + Wᵀμ, where μ are the
    visible means and λ the hidden means.
    """

    @abc.abstractmethod
    def _clamped_phase(self, layered: LayeredModel, batch: Batch) -> LayerStatistics:
        """Measure the phase in which the first layer is clamped to the batch."""

    @abc.abstractmethod
    def _free_phase(
        self, layered: LayeredModel, clamped: LayerStatistics, seed: Seed, chains: Any
    ) -> LayerStatistics:
        """Measure the phase in which no unit is clamped."""

    def _check_use(self, model: AbstractModel, n_inputs: int) -> None:
        if not model.operator.stored_layers or model.fields.ndim > 1 or n_inputs:
            raise ValueError(
                f"{type(self).__name__} trains an RBM or another model with layers of scalar "
                "units, and takes no inputs. Use another estimator, such as "
                "plefka.ProductOfMeans()."
            )

    def _step(self, model: AbstractModel, batch: Batch, chains: Layers | None) -> Step:
        layered = LayeredModel.of(model)
        if batch.patterns.shape[1] != len(layered.fields[0]):
            raise ValueError(
                f"data has {batch.patterns.shape[1]} columns. Pass one for each of the "
                f"{len(layered.fields[0])} units of the first layer."
            )
        clamped = self._clamped_phase(layered, batch)
        free = self._free_phase(layered, clamped, batch.seeds[0], chains)
        centres = [matmul(batch.weights, x) for x in clamped.means]

        def uncentred(update: Any) -> Any:
            shifts = update.pairwise_operator().multiply(jnp.concatenate(centres))
            return update.with_fields(update.fields - shifts)

        gradient = _centred_gradient(model, free, clamped, centres)
        score = None if free.log_z is None or clamped.log_z is None else clamped.log_z - free.log_z
        return Step(gradient, log_likelihood=score, chains=free.chains, to_model=uncentred)


def start_chains(model: AbstractModel, batch: Batch) -> Layers:
    """Return chains that start at rows of the batch, with their hidden layers at their means."""
    layered = LayeredModel.of(model)
    return layered.upward_pass(rows_for_chains(batch.patterns)[:, : len(layered.fields[0])])


def rows_for_chains(rows: Any) -> Any:
    """Return evenly spaced rows of each array, as many as there are chains."""
    return jax.tree.map(lambda x: x[:: -(-len(x) // _MAX_CHAINS)], rows)


def equal_weights(layers: Layers) -> Float[Array, " chains"]:
    """Return the same weight for each chain."""
    return jnp.full_like(layers[0][:, 0], 1 / len(layers[0]))


def _centred_gradient(
    model: AbstractModel, free: LayerStatistics, clamped: LayerStatistics, centres: list[Array]
) -> Any:
    """Return the free minus the clamped statistics about `centres`, as a pytree like the model."""
    # The rows of both phases go into one matrix product.
    weights = jnp.concatenate([free.weights, -clamped.weights])
    rows = [jnp.concatenate(x) for x in zip(free.means, clamped.means, strict=True)]
    centred = [x - centre[None] for x, centre in zip(rows, centres, strict=True)]
    covariances = [a - b for a, b in zip(free.covariances, clamped.covariances, strict=True)]
    by_couplings = [
        matmul(lower.T, weights[:, None] * upper) + covariance
        for (lower, upper), covariance in zip(pairwise(centred), covariances, strict=True)
    ]
    by_fields = jnp.concatenate([matmul(weights, x) for x in centred])

    def potential(varied: AbstractModel) -> Array:
        """Return a scalar whose gradient puts each statistic at its parameter in the model."""
        total = inner(varied.fields, by_fields)
        total += sum(map(inner, varied.operator.stored_layers, by_couplings))
        if not jax.tree.leaves(varied.units):
            return total
        exact = sum_out_hidden(model.replace(units=varied.units), rows[0], model.beta)
        return total + inner(weights, exact.potential)  # for the parameters of the units

    return eqx.filter_grad(potential)(model)
