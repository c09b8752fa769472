"""What Boltzmann learning needs to know about a family of models."""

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
Cells = Float[Array, "n count"]  # states in the coding of `Rows`, with one in each column
_LEAST_SHARE = 0.1  # of a feature's variance that is taken to be observed


class Effort(NamedTuple):
    """How much work goes into a fit, and how far each step trusts its samples."""

    draws: int  # the sweeps of each chain that are kept in a block of samples
    thin: int  # the sweeps between two draws
    data_share: float  # the weight of the data's rows in the Fisher matrix, beside the samples
    solver_steps: int  # of conjugate gradients
    reach: float  # the most that a step may change the log-probability of any state that it sees
    max_steps: int
    takes_back: bool  # whether a step is undone if the mismatch jumps


class Features(eqx.Module):
    """A family whose log-weight is θ·φ(s), with the data's averages of the features φ.

    Parameters and averages are vectors of one layout. The features of pairs are products of
    deviations from the data's means, which keeps the fields from having to chase the couplings.

    Attributes:
        centre: The data's means or frequencies, with the pseudocount mixed in.
        target: The data's averages of the features, likewise.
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
        """Which parameters may differ from zero."""

    @property
    @abc.abstractmethod
    def independent_fields(self) -> Array:
        """The fields in which independent units have the data's means."""

    @abc.abstractmethod
    def starts(self) -> tuple[Vector, Vector]:
        """Return cautious parameters to start from, and those of the model `options.start`."""

    @abc.abstractmethod
    def penalty_slope(self, theta: Vector) -> Vector:
        """Return the gradient of the L2 penalty, which is linear in θ."""

    @abc.abstractmethod
    def chains(self, theta: Vector) -> Chains:
        """Return the Markov chains of the model at θ."""

    @abc.abstractmethod
    def conditionals(self, theta: Vector, rows: Rows) -> Conditionals:
        """Return the model at θ in the form that draws the missing cells of these rows."""

    @abc.abstractmethod
    def estimate(self, theta: Vector) -> Estimate:
        """Return the model at θ in the form that users get."""

    def jumped(self, chains: Chains, columns: Array, key: PRNGKeyArray) -> Array:
        """Return the states after a move between modes, if the family has one."""
        return columns

    def ridge(self, slope: Vector, variances: Vector) -> Vector:
        """Return what a step adds to the diagonal of the Fisher matrix.

        It stands in for events too rare to be sampled, and keeps their steps below 0.5.
        """
        return 0.1 * variances + 2 * jnp.abs(slope)

    # The features of states.

    @abc.abstractmethod
    def as_cells(self, columns: Array) -> Cells:
        """Convert the states of chains to the coding of rows."""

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
        """Return the part of each feature's variance that the observed cells leave open.

        `before` and `after` are the cells of `rows`, with their gaps filled by two different draws.
        """

    @abc.abstractmethod
    def in_errors(self, differences: Vector, variances: Vector) -> Float[Array, ""]:
        """Return the size of differences of averages, in standard errors of the data."""

    def observed_variances(self, variances: Vector, unobserved: Any) -> Vector:
        """Return the part of the variances that adds to the sampling error of the gradient."""
        return jnp.clip(variances - unobserved, _LEAST_SHARE * variances, variances)

    def row_averages(self, rows: Rows, cells: Array) -> Vector:
        """Return the sum of φ over these cells, with the weights of `rows`."""
        filled = eqx.tree_at(lambda rows: rows.cells, rows, cells)
        return filled.total(lambda chunk, weights: self.averages(self.encode(chunk.T), weights))
