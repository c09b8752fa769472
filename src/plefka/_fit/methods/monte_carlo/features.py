"""The interface between Boltzmann learning and a family of models."""

import abc
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from ...._sample.chains import Chains
from ...data.conditionals import Conditionals
from ...data.rows import Rows
from ..estimate import Estimate, FitOptions

Vector = Float[Array, " features"]
Cells = Float[Array, "n count"]  # states in the coding of `Rows`, one state per column
_LEAST_FRACTION = 0.1  # At least this fraction of a feature's variance counts as observed.


class Effort(NamedTuple):
    """The settings that control the cost of a fit and the length of its steps."""

    draws: int  # the number of states that each chain contributes to a block of samples
    thin: int  # the sweeps between two draws
    data_weight: float  # the weight of the data in the Fisher matrix, where samples have the rest
    solver_steps: int  # the limit on iterations of conjugate gradients
    reach: float  # the largest change in log-probability per step, among the Fisher matrix's states
    max_steps: int
    takes_back: bool  # whether a step is undone if the mismatch jumps


class Features(eqx.Module):
    """A family of models with the log-weight θ·φ(s), and the averages of φ in the data.

    The parameters θ and the averages of the features φ are vectors with the same layout. The
    feature of a pair is a product of deviations from the means of the data, so that the fields
    hardly need to change when the couplings do.

    Attributes:
        centre: The means or frequencies of the data, with the pseudocount mixed in.
        target: The averages of the features in the data, with the pseudocount mixed in.
        size: The number of rows.
        options: The settings of the fit.
    """

    centre: Array
    target: Vector
    size: Float[Array, ""]
    options: FitOptions
    effort: ClassVar[Effort]

    # The parameters.

    @property
    @abc.abstractmethod
    def free(self) -> Bool[Array, " features"]:
        """A mask of the parameters that may differ from zero."""

    @property
    @abc.abstractmethod
    def independent_fields(self) -> Array:
        """The fields that give independent units the means of the data."""

    @abc.abstractmethod
    def starts(self) -> tuple[Vector, Vector]:
        """Return cautious starting parameters, and the parameters of the model `options.start`."""

    @abc.abstractmethod
    def penalty_slope(self, theta: Vector) -> Vector:
        """Return the gradient of the L2 penalty, which is linear in θ."""

    @abc.abstractmethod
    def chains(self, theta: Vector) -> Chains:
        """Return the Markov chains of the model at θ."""

    @abc.abstractmethod
    def conditionals(self, theta: Vector, rows: Rows) -> Conditionals:
        """Return the model at θ in the form that samples the missing values of these rows."""

    @abc.abstractmethod
    def estimate(self, theta: Vector) -> Estimate:
        """Return the model at θ in its public parametrisation."""

    def jumped(self, chains: Chains, columns: Array, key: PRNGKeyArray) -> Array:
        """Return the states after a move between modes, if the family has one."""
        return columns

    def ridge(self, slope: Vector, variances: Vector) -> Vector:
        """Return the amount that a step adds to the diagonal of the Fisher matrix.

        It accounts for events that are too rare to be sampled, and keeps their steps below 0.5.
        """
        return 0.1 * variances + 2 * jnp.abs(slope)

    # The features of states.

    @abc.abstractmethod
    def as_cells(self, columns: Array) -> Cells:
        """Convert the states of chains to the coding of `Rows.cells`."""

    @abc.abstractmethod
    def encode(self, cells: Cells) -> Any:
        """Return states in the form that `log_weights` and `averages` take."""

    @abc.abstractmethod
    def log_weights(self, theta: Vector, states: Any) -> Float[Array, " count"]:
        """Return θ·φ for each state, up to a constant."""

    @abc.abstractmethod
    def averages(self, states: Any, weights: Float[Array, " count"]) -> Vector:
        """Return the weighted sum of φ over the states."""

    # Sampling errors.

    @property
    @abc.abstractmethod
    def uniform_averages(self) -> Vector:
        """The averages of the features over the uniformly random rows of a pseudocount."""

    @abc.abstractmethod
    def variances(self, averages: Vector) -> Vector:
        """Return each feature's variance, but at least that of an event that was seen once."""

    @abc.abstractmethod
    def unobserved(self, rows: Rows, before: Array, after: Array) -> Vector:
        """Return the part of each feature's variance that is due to the missing values.

        `before` and `after` are the values of `rows`, completed by two different draws.
        """

    @abc.abstractmethod
    def in_errors(self, differences: Vector, variances: Vector) -> Float[Array, ""]:
        """Return the size of differences of averages, in standard errors of the data."""

    def observed_variances(self, variances: Vector, unobserved: Any) -> Vector:
        """Return the part of the variances that adds to the sampling error of the gradient."""
        return jnp.clip(variances - unobserved, _LEAST_FRACTION * variances, variances)

    def row_averages(self, rows: Rows, cells: Array) -> Vector:
        """Return the sum of φ over the completed rows `cells`, with the weights of `rows`."""
        filled = eqx.tree_at(lambda rows: rows.cells, rows, cells)
        return filled.total(lambda chunk, weights: self.averages(self.encode(chunk.T), weights))
