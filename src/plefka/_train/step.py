"""The interface between `train` and an estimator: the input and the result of one step."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._models.model import AbstractModel, with_couplings
from .._support.noise import Seed


class Batch(NamedTuple):
    """The patterns of one training step, with their weights and the settings for measuring them."""

    patterns: Float[Array, "rows visible *d"]
    weights: Float[Array, " rows"]  # they sum to 1
    seeds: list[Seed]  # one for the clamped phase, and one for the free phase
    n_inputs: int
    mask: np.ndarray | None  # which couplings can be non-zero, if that is known


class Step(NamedTuple):
    """The result of one step of an estimator.

    Attributes:
        gradient: The free phase's statistics minus the clamped phase's, in the shape of the model.
            In a coupling matrix, entries (i, j) and (j, i) each hold the full difference.
        errors: This step's entry of `Training.errors`, or None.
        skipped: This step's entry of `Training.skipped`, or None.
        log_likelihood: This step's entry of `Training.log_likelihoods`, or None.
        chains: The state of any persistent chains, which is passed to the next step.
        to_model: Converts the optimiser's update into a change of the model, for an estimator
            whose gradient is in other coordinates.
    """

    gradient: Any
    errors: Array | None = None
    skipped: Array | None = None
    log_likelihood: Array | None = None
    chains: Any = None
    to_model: Callable[[Any], Any] = lambda update: update


class AbstractEstimator(eqx.Module):
    """The base class of the estimators of the likelihood's gradient, which `train` takes."""

    @abc.abstractmethod
    def _step(self, model: Any, batch: Batch, chains: Any) -> Step:
        """Estimate the gradient of minus the batch's mean log-likelihood."""

    @abc.abstractmethod
    def _check_use(self, model: Any, n_inputs: int) -> None:
        """Raise `ValueError` if the estimator cannot train this model with this many inputs."""

    def _first_chains(self, model: Any, batch: Batch) -> Any:
        """Return the initial state of the persistent chains, or None if the estimator has none."""
        return None

    def _prepared(self, model: Any) -> Any:
        """Precompute what must be static under `jit`, such as an order of elimination."""
        return self


def has_matrix(model: AbstractModel) -> bool:
    """Return whether the model stores its pair couplings as a full symmetric matrix."""
    return (pairs := model.operator.pair_operator) is not None and pairs.stored_matrix is not None


def scale_matrix(tree: Any, factors: Any, model: AbstractModel) -> Any:
    """Multiply the coupling matrix by `(n, n)` factors, in a pytree with the model's structure.

    The pytree is returned unchanged if the model stores no such matrix.
    """
    if not has_matrix(model):
        return tree
    couplings: Any = tree.operator.stored_couplings
    factors = factors if couplings.ndim == 2 else factors[:, None, :, None]
    return with_couplings(tree, jnp.asarray(factors, couplings.dtype) * couplings)
