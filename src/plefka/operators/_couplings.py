"""The base class of everything that couples units: pairs, triplets, tables or directed layers."""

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

Scopes = tuple[tuple[int, ...], ...]  # the units of each term of the log-weight
MAX_TERMS = 40  # for each unit; a denser graph is too wide to eliminate


class Tables(Protocol):
    """Couplings that variable elimination can read as one table for each term."""

    def term_scopes(self, like: Array) -> Scopes | None:
        """Return the units of each term, on the host; None if they are traced, or too many."""

    def log_tables(self, like: Array, table: StateTable, scopes: Scopes) -> Array:
        """Return the log-weights of the terms with these scopes, flattened one after another."""

    def left_out(self, like: Array, scopes: Scopes) -> Any:
        """Return zero, or NaN if these scopes miss a term. The same holds for its derivatives."""


class Normalised(Protocol):
    """The couplings of a model whose Z is 1 at T = 1, whatever its parameters are."""

    def ancestral(self, key: PRNGKeyArray, count: int) -> Array:
        """Draw columns of independent states at T = 1, with no chain."""

    def annealed_bound(self, fixed: Self, clamp: Clamp, temperatures: Array) -> tuple[Array, Array]:
        """Run a mean-field sweep at each temperature. Return a bound on T log Z, and the means.

        The sweeps use `fixed`, which holds the same values, so the bound's gradient by these
        couplings is taken at fixed means.
        """


class AbstractCouplings(eqx.Module):
    """The terms of the log-weight that involve more than one unit.

    Terms of two units are an `AbstractOperator`. Triplets, factor tables and belief networks
    subclass this class directly, and so work only with the algorithms that need no matrix W.

    In all methods, `like` has the shape and the dtype of the fields. Other arrays start with the
    shape of the means, and may have further axes, such as one of chains.
    """

    # For terms beyond pairs: what an algorithm that needs W says about them.
    beyond_pairs: ClassVar[str]

    @abc.abstractmethod
    def mean_log_weight(self, x: Array, axes: int) -> Array:
        """Return the mean of these terms for independent units, whose means fill `axes` of x."""

    @abc.abstractmethod
    def scaled(self, factor: Array) -> "AbstractCouplings":
        """Return these terms multiplied by a factor, such as 1/T."""

    @abc.abstractmethod
    def sweep(self, biases: Array, states: Array, update: Update) -> Array:
        """Update each unit once, in many chains, and return the new states.

        `update(fields, indices)` gives the new states of the units at `indices`, from their biases
        plus the fields that the other units induce. Units that move together must not be coupled.
        """

    @abc.abstractmethod
    def influence(self, like: Array, x: Array) -> Array:
        """Return about tanh²(W) @ x, for a number at each unit. `Conditioned` ranks units by it."""

    @abc.abstractmethod
    def highest_log_weight(self, like: Array, table: StateTable) -> Array:
        """Return the sum of each term's maximum over the states in `table`."""

    @abc.abstractmethod
    def row_sums(self, like: Array) -> Array:
        """Return about the field that all the others could exert on each unit."""

    # What the couplings store.

    @property
    def block_shape(self) -> tuple[int, ...]:
        """`(q,)` if each pair of vector units has a q × q block of couplings, and otherwise `()`.

        With `()`, a coupling is one number that multiplies sᵢ·sⱼ, so `apply` is called on one
        entry of the units at a time and cannot mix them. With `(q,)`, it gets x of shape `(n, q)`.
        """
        return ()

    @property
    def pair_operator(self) -> Any:
        """The operator of those terms that couple pairs, or None if there is none."""
        return None

    @property
    def stored_couplings(self) -> Array | None:
        """The one array that holds a coupling for each coupled pair, or None if there is none."""
        return None

    @property
    def stored_matrix(self) -> Array | None:
        """W, if it is stored as one matrix and is all of the couplings; otherwise None."""
        return None

    @property
    def stored_patterns(self) -> tuple[int, Array] | None:
        """A sign and a matrix ξ, if W is stored as sign·ξᵀξ without its diagonal; or None."""
        return None

    @property
    def stored_layers(self) -> tuple[Array, ...]:
        """The matrices between neighbouring layers, if they are all of the couplings; or `()`."""
        return ()

    @property
    def couples_all_pairs(self) -> bool:
        """Whether every pair has a coupling, which has a derivative even where it is zero."""
        return False

    def product_cost(self, n: int) -> int:
        """Return about how many multiplications it takes to find the fields on all n units."""
        return n + sum(np.size(x) for x in jax.tree.leaves(self))

    # Other forms of the same couplings.

    def with_valid_tangents(self) -> Self:
        """Return the same couplings, with derivatives only in directions that keep them valid.

        For example, a stored matrix makes its gradient symmetric, with a zero diagonal.
        """
        return self

    def for_loops(self) -> Self:
        """Return the same couplings, with whatever each product would otherwise compute again."""
        return self

    def for_sweeps(self, like: Array) -> "AbstractCouplings":
        """Return the same couplings, ready for `sweep`. Outside `jit`, it can plan the order."""
        return self

    def as_tables(self, like: Array) -> Tables | None:
        """Return the same couplings for variable elimination, or None if it cannot use them."""
        return None

    def state_counts(self, table: StateTable) -> tuple[int, ...]:
        """Return how many states of each unit the tables of `as_tables` have."""
        n, k = table.log_weights.shape
        return (k,) * n

    def absolute(self) -> Self:
        """Return couplings of the same magnitudes that are all positive, to estimate rounding."""
        return jax.tree.map(jnp.abs, self)

    # What Plefka's expansion and the samplers ask beyond `mean_log_weight`.

    def estimated_log_weight(self, means: Array) -> Array:
        """Return `mean_log_weight` for one set of means, or a closer value if that is a bound."""
        return self.mean_log_weight(means, means.ndim)

    def state_log_weight(self, columns: Array, axes: int) -> Array:
        """Return the sum of these terms for each column of states. -1e30 stands for -inf."""
        return self.mean_log_weight(columns, axes)

    def induced_fields(self, columns: Array, axes: int) -> Array:
        """Return the field that the other units exert on each unit, in each column of states."""
        return jax.grad(lambda x: self.mean_log_weight(x, axes).sum())(columns)

    def pairs_at(self, means: Array) -> Any:
        """Return the operator that couples the fluctuations about these means, or None."""
        return self.pair_operator

    def variance_beyond_pairs(self, means: Array) -> Any:
        """Return what the terms of more than two units add to the variance of the log-weight."""
        return 0

    # Layers that can be summed out exactly.

    @property
    def independent_layers(self) -> tuple[slice, ...]:
        """The runs of first or last units that are independent once all other units are given."""
        return ()

    def given_others(self, layer: slice, others: Array) -> tuple[Any, Array]:
        """Return these terms with one of `independent_layers` at zero, and the fields on it.

        `others` holds columns of states of all the units outside that layer.
        """
        raise NotImplementedError

    # Terms that forbid some combinations of states. Only factor tables do.

    def allows(self, clamp: Clamp) -> Any:
        """Return False if some term alone shows that no state obeys the clamp."""
        return True

    def obeys(self, columns: Array) -> Any:
        """Return for each column of states whether no term forbids it, even if `softened`."""
        return True

    def softened(self, fields: Array, temperature: Any = 1) -> Self:
        """Return couplings with a finite penalty on what is forbidden, so hot chains can pass."""
        return self

    # Checks.

    def check_shape(self, shape: tuple[int, ...]) -> None:
        """Raise `ValueError` if the stored arrays have wrong shapes, or do not suit the fields."""

    def check_values(self) -> None:
        """Raise `ValueError` if the stored arrays are concrete and hold invalid values."""

    def are_valid(self, like: Array) -> Bool[Array, " *n"]:
        """Return whether the couplings are valid, as one flag or one for each unit.

        This can be traced. By default an operator is tested with a few products, so override this
        if your W is symmetric with a zero diagonal by construction, or has a cheaper test.
        """
        return jnp.isfinite(self.row_sums(like))


def unit_by_unit(states: Array, local_field: Any, update: Update) -> Array:
    """Sweep in index order. `local_field(unit, states)` must keep a first axis of one."""

    def visit(unit: Array, states: Array) -> Array:
        new = update(local_field(unit, states), unit[None])
        return jax.lax.dynamic_update_slice_in_dim(states, new, unit, 0)

    return jax.lax.fori_loop(np.uint32(0), np.uint32(len(states)), visit, states)
