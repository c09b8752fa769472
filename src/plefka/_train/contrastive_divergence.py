"""Training an RBM by a few sweeps of Gibbs sampling."""

import equinox as eqx
import jax
from jaxtyping import Array

from .._models.model import AbstractModel
from .._support.arrays import matmul
from .._support.checks import check_count
from .._support.noise import Seed, derive_seeds
from .clamping import hidden_fields, is_restricted
from .layers import (
    AbstractLayerwise,
    LayeredModel,
    Layers,
    LayerStatistics,
    equal_weights,
    start_chains,
)
from .step import Batch


class ContrastiveDivergence(AbstractLayerwise):
    """An estimator for `train` that trains a restricted Boltzmann machine by Gibbs sampling.

    The free phase is estimated from a few sweeps that start at the rows of the batch. The two
    layers can be of any scalar units that can be sampled. The training cannot have inputs.

    Args:
        sweeps: The number of sweeps in each training step.
        persistent: If true, up to 256 chains continue from step to step instead of restarting at
            the batch. This is persistent contrastive divergence.
    """

    sweeps: int = eqx.field(static=True)
    persistent: bool = eqx.field(static=True)

    def __init__(self, *, sweeps: int = 1, persistent: bool = False) -> None:
        self.sweeps, self.persistent = check_count(sweeps, "sweeps"), bool(persistent)

    def _check_use(self, model: AbstractModel, n_inputs: int) -> None:
        super()._check_use(model, n_inputs)
        if not is_restricted(model):
            raise ValueError(
                "ContrastiveDivergence trains only models with two layers. For more layers, use "
                "plefka.PersistentMeans()."
            )
        model.units.require("sample", "ContrastiveDivergence")

    def _first_chains(self, model: AbstractModel, batch: Batch) -> Layers | None:
        return start_chains(model, batch) if self.persistent else None

    def _clamped_phase(self, layered: LayeredModel, batch: Batch) -> LayerStatistics:
        return LayerStatistics(layered.upward_pass(batch.patterns), batch.weights)

    def _free_phase(
        self, layered: LayeredModel, clamped: LayerStatistics, seed: Seed, chains: Layers | None
    ) -> LayerStatistics:
        model = layered.model

        def sweep(carry: tuple[Array, Array], seed: Seed) -> tuple[tuple[Array, Array], None]:
            draw = model.units.heat_bath_update(model.fields, model.beta, seed)
            hidden = layered.update_layer(1, draw, carry[1])
            local = matmul(hidden, layered.couplings[0].T) + layered.fields[0][None]
            visible = layered.update_layer(0, draw, local)
            return (visible, hidden_fields(model, visible)), None

        visible = (clamped.means if chains is None else chains)[0]
        start = (visible, hidden_fields(model, visible))
        visible, local = jax.lax.scan(sweep, start, derive_seeds(seed, self.sweeps))[0]
        last = (visible, layered.means_at(1, local))
        if chains is None:
            return LayerStatistics(last, clamped.weights)
        return LayerStatistics(last, equal_weights(last), chains=last)
