"""The base class of all operators, with one required method and defaults derived from it."""

import abc
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float

from .._support.arrays import (
    by_unit,
    epsilon,
    fixed_noise,
    full_precision,
    inner,
    is_concrete,
    peak,
)
from .._support.memory import check_device_memory
from .._support.options import in_command
from .._support.overrides import drop_inherited, public_members
from ..units._base import Update
from ..units._table import StateTable
from ._couplings import MAX_TERMS, AbstractCouplings, Tables

# These members describe the stored arrays, so they stay valid when a subclass overrides `apply`.
_KEPT = {"block_shape", "with_valid_tangents", "check_shape", "check_values"}
_EXTRAS = ("pairs", "field_covariances")


class AbstractOperator(AbstractCouplings):
    """The base class of operators, which represent a matrix W of pairwise couplings.

    W must be symmetric, with a zero diagonal. To define a custom operator, subclass this class and
    implement `apply`, which multiplies a vector by W. Array attributes of the subclass are
    parameters, which can be differentiated, batched and trained.

    By default each pair of units has one scalar coupling. To couple different entries of vector
    units, override `block_shape`, so that each pair has a block of couplings.

    `Weiss` needs only `apply`, and so does `TAP` unless the couplings are blocks. Algorithms that
    need the individual couplings build W by calling `apply` on n basis vectors, which takes O(n²)
    memory. Two optional methods avoid that cost:

    - `pairs(n)` returns `(edges, couplings)` in the form that `Sparse` takes. `Bethe` and the
      sampler use it.
    - `field_covariances(covariances)` returns Σⱼ Wᵢⱼ Cⱼ Wᵢⱼᵀ for each unit i, given symmetric
      matrices C of shape `(n, q, q)`. This is the covariance of the field on unit i, if the other
      units are independent with covariances Cⱼ. `TAP` uses it for blocks of couplings.

    All other methods have defaults, which you can override with faster versions. Their argument
    `like` is an array with the shape and dtype of the fields, whose values are not used. Their
    argument `columns` is a batch of states, with the batch axis last.

    Examples:
        A ring in which each spin is coupled to its two neighbours:

        >>> class Ring(pf.operators.AbstractOperator):
        ...     strength: jax.Array
        ...     def apply(self, x, power=1):
        ...         return self.strength**power * (jnp.roll(x, 1) + jnp.roll(x, -1))
        >>> model = pf.Model(pf.units.Spin(), Ring(strength=0.2), jnp.full(10, 0.1))
        >>> print(f"{pf.solve(model, pf.Weiss()).means[0]:.2f}")
        0.16
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        derived = {*public_members(AbstractCouplings, AbstractOperator), *_EXTRAS} - _KEPT
        drop_inherited(cls, AbstractOperator, "apply", derived)

    @abc.abstractmethod
    def apply(self, x: Float[Array, " n *q"], power: int = 1) -> Float[Array, " n *q"]:
        """Return `(W**power) @ x`, the product of the coupling matrix with a vector.

        Args:
            x: One vector of shape `(n,)`, or of shape `(n, q)` if `block_shape` is `(q,)`.
            power: The power to which each coupling is raised. This is not a matrix power.
        """

    def multiply(self, x: Array, power: int = 1) -> Array:
        """Return `(W**power) @ x` like `apply`, but allow `x` to have any further axes.

        The algorithms call this method rather than `apply`. The default maps `apply` over the
        further axes. `power` is applied to each coupling separately.
        """
        if x.ndim > 1 + len(self.block_shape):
            return jax.vmap(lambda column: self.multiply(column, power), -1, -1)(x)
        with full_precision():
            result = jnp.asarray(self.apply(x, power), x.dtype)
        if result.shape != x.shape:
            raise ValueError(
                f"{type(self).__name__}.apply returned shape {result.shape} for x of shape "
                f"{x.shape}. It must return an array of the same shape as x."
            )
        return result

    def multiply_row(self, unit: Array, x: Array) -> Array:
        """Return `(W @ x)[unit]`, the field that the values `x` exert on one `unit`."""
        return self.multiply(x)[unit]

    def raised(self, power: int) -> "AbstractOperator":
        """Return the operator with each coupling raised to the given `power`.

        A solver calls this once, before its loop. Override it to store the squared couplings, if
        that is cheaper than squaring them in every product.
        """
        return self if power == 1 else _Derived(self, None, power)

    def scaled(self, factor: Array) -> "AbstractOperator":
        """Return the operator with each coupling multiplied by `factor`, such as 1/T."""
        return _Derived(self, factor, 1)

    def as_graph(self, like: Array) -> Any:
        """Return the couplings as a `Sparse` or a `Dense` operator.

        `like` has the shape and dtype of the fields.
        """
        from ._dense import Dense  # These imports are local because both modules import this one.
        from ._sparse import Sparse

        if pairs := getattr(self, "pairs", None):
            edges, couplings = pairs(len(like))
            return Sparse.of_pairs(edges, couplings, like)
        shape = (len(like), *self.block_shape)
        check_dense_size(2 * shape, like.dtype)
        return Dense.of_matrix(
            self.multiply(jnp.eye(np.prod(shape), dtype=like.dtype).reshape(2 * shape))
        )

    def as_matrix(self, like: Array) -> Array:
        """Return W as an array of shape `(n, n)`, or `(n, q, n, q)` if the couplings are blocks.

        `like` has the shape and dtype of the fields.
        """
        return self.as_graph(like).as_matrix(like)

    def sweep(self, biases: Array, states: Array, update: Update) -> Array:
        """Update every unit once in each of many Markov chains, and return the new states.

        Units that are updated at the same time must not be coupled to each other. The default
        converts the operator with `as_graph`, and sweeps over that graph.

        Args:
            biases: The external field on each unit, with a last axis for the chains.
            states: The current states, in the shape of the means with a last axis for the chains.
            update: A function `update(fields, indices)` that returns the new states of the units at
                `indices`. Its `fields` are the biases plus the fields from the other units.
        """
        return self.as_graph(states[..., 0]).sweep(biases, states, update)

    def for_sweeps(self, like: Array) -> AbstractCouplings:
        """Return an equivalent operator that is prepared for repeated calls of `sweep`.

        The default converts the operator with `as_graph`, unless the subclass overrides `sweep`.
        Outside `jit`, it can also precompute the order of the updates. `like` has the shape and
        dtype of the fields.
        """
        overrides_sweep = type(self).sweep is not AbstractOperator.sweep
        return self if overrides_sweep else self.as_graph(like).for_sweeps(like)

    def as_tables(self, like: Array) -> Tables | None:
        """Return the couplings in the form that variable elimination uses, or None.

        By default this is the result of `as_graph`. It is None if the operator couples all pairs of
        more than 1,600 units. `like` has the shape and dtype of the fields.
        """
        return None if self.couples_all_pairs and len(like) > MAX_TERMS**2 else self.as_graph(like)

    @property
    def pair_operator(self) -> "AbstractOperator":
        """The operator of the pairwise terms, which is this operator itself."""
        return self

    @property
    def couples_all_pairs(self) -> bool:
        """A flag that is True if every pair of units has a coupling, even one that is zero.

        Derivatives are then defined for the coupling of every pair. The default is True unless the
        operator defines `pairs`.
        """
        return not getattr(self, "pairs", None)

    def mean_log_weight(self, x: Array, axes: int) -> Array:
        """Return ½ xᵀWx, the mean log-weight of the couplings for independent units with means `x`.

        The first `axes` axes of `x` have the shape of the means, and any others are batch axes.
        """
        return jnp.sum(x * self.multiply(x), axis=range(axes)) / 2

    def influence(self, like: Array, x: Array) -> Array:
        """Return approximately tanh²(W) @ `x`, where `x` has one number per unit.

        The function tanh² is applied to each coupling. `Conditioned` uses the result to rank the
        units. `like` has the shape and dtype of the fields.
        """
        return self.as_graph(like).influence(like, x)

    def highest_log_weight(self, like: Array, table: StateTable) -> Array:
        """Return an upper bound on ½ sᵀWs: the sum of the largest log-weight of each pair.

        `table` lists the states of each unit. `like` has the shape and dtype of the fields.
        """
        return self.as_graph(like).highest_log_weight(like, table)

    def row_sums(self, like: Array) -> Array:
        """Return the approximate row sums of W, as an estimate of the size of the local fields.

        The result is the product of W with a fixed random vector whose entries are near 1. `like`
        has the shape and dtype of the fields.
        """
        return self.multiply(probe_vector(like, self.block_shape))

    def are_valid(self, like: Array) -> Bool[Array, " *n"]:
        """Return whether the couplings are valid, as one flag or one flag per unit.

        This works on traced values. The default multiplies a few vectors by W to test that W is
        finite and symmetric with a zero diagonal, and that `apply` handles its `power`. Override it
        if your W is valid by construction, or has a cheaper test. `like` has the shape and dtype of
        the fields.
        """
        passed = jnp.stack([*_test_products(self, like).values()])
        return super().are_valid(like).all() & passed.all()


class _Derived(AbstractOperator):
    """The operator factor·W**power, used when W has no cheaper way to scale or raise itself."""

    operator: AbstractOperator
    factor: Array | None
    power: int = eqx.field(static=True)

    def apply(self, x: Array, power: int = 1) -> Array:
        return self.multiply(x, power)

    def multiply(self, x: Array, power: int = 1) -> Array:
        product = self.operator.multiply(x, self.power * power)
        return product if self.factor is None else self.factor**power * product

    @property
    def block_shape(self) -> tuple[int, ...]:
        return self.operator.block_shape

    @property
    def couples_all_pairs(self) -> bool:
        return self.operator.couples_all_pairs

    @property
    def field_covariances(self) -> Any:
        unscaled = getattr(self.operator, "field_covariances", None) if self.power == 1 else None
        return unscaled and (
            lambda covariances: self._scale(covariances) ** 2 * unscaled(covariances)
        )

    def as_graph(self, like: Array) -> Any:
        graph = self.operator.as_graph(like).raised(self.power)
        return graph if self.factor is None else graph.scaled(self.factor)

    def for_sweeps(self, like: Array) -> AbstractCouplings:
        return self._unscaled(like).for_sweeps(like).scaled(self._scale(like))

    def sweep(self, biases: Array, states: Array, update: Update) -> Array:
        def scaled(induced: Array, indices: Array) -> Array:
            return update(self._scale(states) * induced + biases[indices], indices)

        return self._unscaled(states[..., 0]).sweep(jnp.zeros_like(biases), states, scaled)

    def are_valid(self, like: Array) -> Bool[Array, " *n"]:
        return self.operator.are_valid(like) & jnp.isfinite(self._scale(like))

    def _unscaled(self, like: Array) -> AbstractOperator:
        return self.operator if self.power == 1 else self.operator.as_graph(like).raised(self.power)

    def _scale(self, like: Array) -> Any:
        return np.ones((), like.dtype) if self.factor is None else self.factor


def probe_vector(like: Array, block_shape: tuple[int, ...] = ()) -> Array:
    """Return a fixed random vector near 1, so that structured couplings cannot cancel on it."""
    return 1 + fixed_noise(like if block_shape or like.ndim == 1 else like[:, 0]) / 4


def check_products(operator: AbstractCouplings, like: Array) -> None:
    """Raise an error if products with a concrete operator show that its W is not valid.

    An operator that overrides `are_valid` is trusted to check its own W.
    """
    if not isinstance(operator, AbstractOperator):
        return
    if not type(operator).__module__.startswith("plefka."):
        _check_overrides(operator, like)
    if type(operator).are_valid is not AbstractOperator.are_valid:
        return
    name = type(operator).__name__
    if not is_concrete(sums := operator.row_sums(like)):
        return  # The operator closes over a traced value.
    if not np.isfinite(sums).all():
        raise ValueError(f"{name}.apply returns NaN or infinity. Make its couplings finite.")
    for complaint, passed in _test_products(operator, like).items():
        if not passed:
            raise ValueError(
                f"{name}.apply {complaint}. It must return (W**power) @ x for a symmetric W with a "
                "zero diagonal. Pass any diagonal to Model as self_couplings."
            )


def _check_overrides(operator: AbstractOperator, like: Array) -> None:
    """Raise an error if an override in a user-defined operator disagrees with its `apply`."""
    x, half = probe_vector(like, operator.block_shape), jnp.asarray(0.5, like.dtype)
    forms: dict[str, tuple[Callable[[], Array], int, Any]] = {
        "multiply": (lambda: operator.multiply(x), 1, 1),
        "scaled": (lambda: operator.scaled(half).multiply(x), 1, half),
        "raised": (lambda: operator.raised(2).multiply(x), 2, 1),
    }
    for name, (form, power, factor) in forms.items():
        if getattr(getattr(operator, name), "__module__", "").startswith("plefka."):
            continue
        with full_precision():
            wanted = factor * operator.apply(x, power)
            agrees = ~(peak(form() - wanted) > epsilon(x.dtype) ** 0.5 * peak(wanted))
        if is_concrete(agrees) and not agrees:
            raise ValueError(
                f"{type(operator).__name__}.{name} disagrees with its apply method. It overrides "
                f"AbstractOperator.{name}, which the algorithms call, so correct it or rename it."
            )


def _test_products(operator: AbstractOperator, like: Array) -> dict[str, Array]:
    """Test W with a few products. Map the failure message of each test to whether it passed."""
    x, n = probe_vector(like, operator.block_shape) - 1, len(like)
    y, slack = jnp.roll(x[::-1], 1, axis=0) + x**2, 100 * epsilon(x.dtype) ** (2 / 3)
    wx, wy, norm = operator.multiply(x), operator.multiply(y), jnp.linalg.norm
    gap = jnp.abs(inner(y, wx) - inner(x, wy)) * n**0.5
    # Read the middle column of W, and the first and last, where mistakes at a boundary show up.
    places = np.array([0, n // 2, n - 1])
    picks = jnp.zeros_like(x, shape=(*x.shape, 3)).at[places, ..., np.arange(3)].set(1)
    picks = picks.at[:, 1:].set(0) if operator.block_shape else picks
    columns, squares = operator.multiply(picks), operator.multiply(picks, 2)
    diagonal = columns[places, ..., np.arange(3)]
    return {
        "is not symmetric": ~(gap > slack * (norm(y) * norm(wx) + norm(x) * norm(wy))),
        "couples a unit to itself": by_unit(jnp.abs(diagonal) <= slack * peak(columns)).all(),
        "does not square each coupling for power=2": (
            peak(squares - columns**2) <= slack * peak(squares)
        ),
    }


def as_operand(operator: AbstractOperator, x: ArrayLike) -> Array:
    """Convert `x` to an array, and raise an error if its shape does not match the operator."""
    array = jnp.asarray(x)
    operator.check_shape(array.shape[: 1 + len(operator.block_shape)])
    return array


def check_size(operator: AbstractOperator, n: int, shape: tuple[int, ...]) -> None:
    """Raise an error if an array of this shape does not match an operator on `n` units."""
    block = operator.block_shape
    if shape[:1] != (n,) or (block and shape[1:] != block):
        size = f"{n} units" + "".join(f" of {q} entries" for q in block)
        raise ValueError(
            f"This {type(operator).__name__} couples {size}, but was given an array of shape "
            f"{shape}. Put the units on the first axis (flatten an image), and use jax.vmap for a "
            "batch."
        )


def check_dense_size(shape: tuple[int, ...], dtype: np.dtype) -> None:
    """Raise an error if a dense coupling matrix of this shape would not fit in memory."""
    remedy = (
        "Use Weiss, TAP or response, which need only products with the couplings. Bethe and the "
        "sampler also avoid the matrix if the operator is Sparse or defines the method `pairs`."
    )
    if in_command():
        remedy = "Use a smaller model, or a method that needs no dense matrix."
    check_device_memory(
        3.0 * np.prod(shape, dtype=float) * dtype.itemsize,
        f"A dense matrix for {shape[0]:,} units",
        remedy,
    )
