"""What `train` gives an estimator at each step, and what it gets back."""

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
    """One step's patterns."""

    patterns: Float[Array, "rows visible *d"]
    shares: Float[Array, " rows"]  # they sum to 1
    seeds: list[Seed]  # one for each phase
    n_inputs: int
    links: np.ndarray | None  # which couplings can be non-zero, if that is known


class Step(NamedTuple):
    """What an estimator found."""

    gradient: Any  # free minus clamped statistics, by the pair, in the shape of the model
    errors: Array | None = None
    skipped: Array | None = None
    log_likelihood: Array | None = None
    chains: Any = None  # for the next step
    finish: Callable[[Any], Any] = lambda move: move  # from the optimiser's move to the model's


class AbstractEstimator(eqx.Module):
    """A way to estimate the gradient of the likelihood."""

    @abc.abstractmethod
    def _step(self, model: Any, batch: Batch, chains: Any) -> Step: ...

    def _first_chains(self, model: Any, batch: Batch) -> Any:
        """What it carries from step to step, if anything."""
        return None

    def _prepared(self, model: Any) -> Any:
        """With what must be settled before the model is traced."""
        return self

    def _check_use(self, model: Any, n_inputs: int) -> None:
        """Refuse a machine that it cannot train."""


def has_matrix(model: AbstractModel) -> bool:
    """Whether the model stores a coupling for every pair, twice."""
    return (pairs := model.operator.pair_operator) is not None and pairs.stored_matrix is not None


def with_dense(tree: Any, factors: Any, model: AbstractModel) -> Any:
    """A tree like the model, with such couplings multiplied by `(n, n)` factors, if it has them."""
    if not has_matrix(model):
        return tree
    couplings: Any = tree.operator.stored_couplings
    factors = factors if couplings.ndim == 2 else factors[:, None, :, None]
    return with_couplings(tree, jnp.asarray(factors, couplings.dtype) * couplings)
