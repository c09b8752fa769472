"""The base class of all interactions between units: pairs, triplets, factors and layers."""

import abc
from typing import Any, ClassVar, Protocol, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, PRNGKeyArray

from ..units._base import Update
from ..units._clamp import Clamp
from ..units._table import StateTable

Scopes = tuple[tuple[int, ...], ...]  # A scope lists the units of one term of the log-weight.
# The most terms per unit for variable elimination. A denser graph has too large a treewidth.
MAX_TERMS = 40


class Tables(Protocol):
    """Couplings in the form that variable elimination uses: one table of log-weights per term."""

    def term_scopes(self, like: Array) -> Scopes | None:
        """Return the units of each term as Python integers, or None if traced or too many."""

    def log_tables(self, like: Array, table: StateTable, scopes: Scopes) -> Array:
        """Return the log-weight tables of the terms with these scopes, flattened and joined."""

    def left_out(self, like: Array, scopes: Scopes) -> Any:
        """Return zero if `scopes` covers every term, and NaN if not. Derivatives do the same."""


class Normalised(Protocol):
    """The couplings of a model for which Z = 1 at T = 1, for any values of the parameters."""

    def ancestral(self, key: PRNGKeyArray, count: int) -> Array:
        """Draw `count` independent states at T = 1 as columns, by ancestral sampling."""

    def annealed_bound(self, fixed: Self, clamp: Clamp, temperatures: Array) -> tuple[Array, Array]:
        """Run a mean-field sweep at each temperature. Return a bound on T log Z, and the means.

        `fixed` is a copy of these couplings that is not differentiated. The sweeps use that copy,
        so the gradient of the bound with respect to the couplings is taken at fixed means.
        """


class AbstractCouplings(eqx.Module):
    """The base class of the terms of the log-weight that involve more than one unit.

    Pairwise couplings subclass `AbstractOperator`. Triplets, factor tables and belief networks
    subclass this class directly, so they work only with algorithms that need no coupling matrix W.

    In all methods, `like` has the shape and dtype of the fields. Other arrays start with the shape
    of the means, and may have further axes, such as an axis for the Markov chains.
    """

    # Higher-order terms set this for the error of an algorithm that needs W. It holds a clause that
    # describes the terms, and the names of the methods that support them.
    beyond_pairs: ClassVar[tuple[str, str]]

    @abc.abstractmethod
    def mean_log_weight(self, x: Array, axes: int) -> Array:
        """Return the expectation of these terms for independent units with means `x`.

        The first `axes` axes of `x` have the shape of the means, and any others are batch axes.
        """

    @abc.abstractmethod
    def scaled(self, factor: Array) -> "AbstractCouplings":
        """Return these terms multiplied by a factor, such as 1/T."""

    @abc.abstractmethod
    def sweep(self, biases: Array, states: Array, update: Update) -> Array:
        """Update every unit once in each of many Markov chains, and return the new states.

        Units that are updated at the same time must not be coupled to each other.

        Args:
            biases: The external field on each unit, with a last axis for the chains.
            states: The current states, in the shape of the means with a last axis for the chains.
            update: A function `update(fields, indices)` that returns the new states of the units at
                `indices`. Its `fields` are the biases plus the fields from the other units.
        """

    @abc.abstractmethod
    def influence(self, like: Array, x: Array) -> Array:
        """Return approximately tanh²(W) @ `x`, which `Conditioned` uses to rank the units."""

    @abc.abstractmethod
    def highest_log_weight(self, like: Array, table: StateTable) -> Array:
        """Return an upper bound: the sum of each term's maximum over the states in `table`."""

    @abc.abstractmethod
    def row_sums(self, like: Array) -> Array:
        """Return an estimate of the field that all the other units can exert on each unit."""

    # How the couplings are stored.

    @property
    def block_shape(self) -> tuple[int, ...]:
        """The shape `(q,)` if each pair of vector units has q × q couplings, and otherwise `()`.

        With `()`, a coupling is one number that multiplies the dot product sᵢ·sⱼ. `apply` is then
        called separately for each component of the vectors, so it cannot mix components. With
        `(q,)`, `apply` receives an `x` of shape `(n, q)`.
        """
        return ()

    @property
    def pair_operator(self) -> Any:
        """The operator of the pairwise terms, or None if there are none."""
        return None

    @property
    def stored_couplings(self) -> Array | None:
        """The array of all pairwise couplings, or None if they are not stored as one array."""
        return None

    @property
    def stored_matrix(self) -> Array | None:
        """The matrix W, if it is stored densely and there are no other terms, or else None."""
        return None

    @property
    def stored_patterns(self) -> tuple[int, Array] | None:
        """The pair `(sign, ξ)` if W is stored as sign·ξᵀξ without its diagonal, or else None."""
        return None

    @property
    def stored_layers(self) -> tuple[Array, ...]:
        """The matrices between adjacent layers, if these are the only couplings, or else `()`."""
        return ()

    @property
    def couples_all_pairs(self) -> bool:
        """A flag that is True if every pair has a coupling, and so a derivative, even if zero."""
        return False

    def product_cost(self, n: int) -> int:
        """Return roughly how many multiplications it takes to compute the fields on `n` units."""
        return n + sum(np.size(x) for x in jax.tree.leaves(self))

    # Other forms of the same couplings.

    def with_valid_tangents(self) -> Self:
        """Return the couplings with derivatives restricted to the directions that keep them valid.

        The values do not change. For example, the gradient with respect to a stored matrix becomes
        symmetric, with a zero diagonal.
        """
        return self

    def for_loops(self) -> Self:
        """Return equivalent couplings that are prepared for repeated products with vectors.

        For example, a small `GaussianKernel` computes its matrix once. The default returns the
        couplings unchanged.
        """
        return self

    def for_sweeps(self, like: Array) -> "AbstractCouplings":
        """Return equivalent couplings that are prepared for repeated calls of `sweep`.

        Outside `jit`, this can precompute the order of the updates.
        """
        return self

    def as_tables(self, like: Array) -> Tables | None:
        """Return the couplings in the form that variable elimination uses, or None if it cannot."""
        return None

    def state_counts(self, table: StateTable) -> tuple[int, ...]:
        """Return the number of states of each unit in `as_tables`, given the `table` of states."""
        n, k = table.log_weights.shape
        return (k,) * n

    def absolute(self) -> Self:
        """Return couplings of the same magnitudes but all positive, to bound rounding error."""
        return jax.tree.map(jnp.abs, self)

    # Further quantities that Plefka's expansion and the samplers need.

    def estimated_log_weight(self, means: Array) -> Array:
        """Return the best estimate of the mean log-weight of independent units with these `means`.

        The default is `mean_log_weight`. Override it where that method gives only a bound.
        """
        return self.mean_log_weight(means, means.ndim)

    def state_log_weight(self, columns: Array, axes: int) -> Array:
        """Return the log-weight that the couplings give to each state in `columns`.

        The first `axes` axes of `columns` hold one state. A forbidden state gets -1e30 instead of
        -inf.
        """
        return self.mean_log_weight(columns, axes)

    def induced_fields(self, columns: Array, axes: int) -> Array:
        """Return the field that the other units exert on each unit, for each state in `columns`.

        The first `axes` axes of `columns` hold one state.
        """
        return jax.grad(lambda x: self.mean_log_weight(x, axes).sum())(columns)

    def pairs_at(self, means: Array) -> Any:
        """Return the effective pairwise couplings at these `means`, which `TAP` uses, or None.

        By default this is `pair_operator`. Higher-order terms can add to it. For example, a triplet
        couples two of its spins in proportion to the mean of the third.
        """
        return self.pair_operator

    def variance_beyond_pairs(self, means: Array) -> Any:
        """Return what terms of three or more units add to the variance of the log-weight.

        The variance is for independent units with these `means`. The default is zero.
        """
        return 0

    # Layers that can be summed out exactly.

    @property
    def independent_layers(self) -> tuple[slice, ...]:
        """The layers whose units are independent of each other, given the units outside the layer.

        Each layer is a slice at the start or the end of the units, as the layers of an RBM are.
        Such a layer can be summed out exactly.
        """
        return ()

    def given_others(self, layer: slice, others: Array) -> tuple[Any, Array]:
        """Return the log-weight of the couplings and the fields on `layer`, given the other units.

        The log-weight is computed with the units of `layer` set to zero.

        Args:
            layer: One of the `independent_layers`.
            others: The states of all the units outside that layer, with the batch axis last.
        """
        raise NotImplementedError

    # Hard constraints, which forbid some combinations of states. Only factor tables have them.

    def allows(self, clamp: Clamp) -> Any:
        """Return False if a single term forbids every state that obeys `clamp`, and True if not."""
        return True

    def obeys(self, columns: Array) -> Any:
        """Return for each state in `columns` whether it meets every hard constraint.

        A constraint still counts after `softened` has replaced it by a finite penalty.
        """
        return True

    def softened(self, fields: Array, temperature: Any = 1) -> Self:
        """Return couplings in which forbidden states have a large but finite penalty.

        Markov chains at high temperature can then pass through those states. The size of the
        penalty depends on the model's `fields` and the `temperature`. The default returns the
        couplings unchanged.
        """
        return self

    # Checks.

    def check_shape(self, shape: tuple[int, ...]) -> None:
        """Raise `ValueError` if the stored arrays do not match fields of the given `shape`."""

    def check_values(self) -> None:
        """Raise `ValueError` if the stored arrays are concrete and contain invalid values."""

    def are_valid(self, like: Array) -> Bool[Array, " *n"]:
        """Return whether the couplings are valid, as one flag or one flag per unit.

        This works on traced values. The default tests that `row_sums` is finite.
        """
        return jnp.isfinite(self.row_sums(like))


def unit_by_unit(states: Array, local_field: Any, update: Update) -> Array:
    """Update the units one at a time, in index order.

    `local_field(unit, states)` must return the field on that unit, with a first axis of length 1.
    """

    def visit(unit: Array, states: Array) -> Array:
        new = update(local_field(unit, states), unit[None])
        return jax.lax.dynamic_update_slice_in_dim(states, new, unit, 0)

    return jax.lax.fori_loop(np.uint32(0), np.uint32(len(states)), visit, states)
