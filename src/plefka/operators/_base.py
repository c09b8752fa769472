"""The base class of all operators: one required method, and defaults for all that follows."""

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
from .._support.overrides import drop_inherited, public_members
from ..units._base import Update
from ..units._table import StateTable
from ._couplings import MAX_TERMS, AbstractCouplings, Tables

# These describe the stored arrays, and so still hold when a subclass replaces `apply`.
_KEPT = {"block_shape", "with_valid_tangents", "check_shape", "check_values"}
_EXTRAS = ("pairs", "field_covariances")


class AbstractOperator(AbstractCouplings):
    """Pair couplings W that are symmetric, with a zero diagonal. Subclass it and write `apply`.

    Array fields of the subclass are parameters that can be differentiated, batched and trained.
    `Weiss` needs only `apply`, and so does `TAP` unless the couplings are blocks. Otherwise W is
    built from n products, in n² memory. Two extras are optional, and avoid that:

    - `pairs(n)`, for `Bethe` and the sampler: `(edges, couplings)`, as `Sparse` takes them.
    - `field_covariances(covariances)`, for `TAP` with a `block_shape`: Σⱼ Wᵢⱼ Cⱼ Wᵢⱼᵀ for each unit
      i, from symmetric matrices C of shape `(n, q, q)`. It is the covariance of the field that
      independent units with those covariances exert on unit i.

    Every other method has a default, which a faster one can override. That includes the methods of
    the parent class, `AbstractCouplings`, where those without a docstring here are described. To
    couple different entries of vector units, override `block_shape`. In all methods, `like` has the
    shape and the dtype of the fields.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        derived = {*public_members(AbstractCouplings, AbstractOperator), *_EXTRAS} - _KEPT
        drop_inherited(cls, AbstractOperator, "apply", derived)

    @abc.abstractmethod
    def apply(self, x: Float[Array, " n *q"], power: int = 1) -> Float[Array, " n *q"]:
        """Return `(W**power) @ x`, where the power is taken of each coupling.

        The library passes one vector of shape `(n,)` at a time, or `(n, q)` with a `block_shape`.
        """

    def multiply(self, x: Array, power: int = 1) -> Array:
        """Return what `apply` does, for an x with any further axes. Algorithms call this one.

        By default it maps `apply` over those axes.
        """
        if x.ndim > 1 + len(self.block_shape):
            return jax.vmap(lambda column: self.multiply(column, power), -1, -1)(x)
        with full_precision():
            result = jnp.asarray(self.apply(x, power), x.dtype)
        if result.shape != x.shape:
            raise ValueError(
                f"{type(self).__name__}.apply gave shape {result.shape} for x of shape "
                f"{x.shape}. Return an entry for each of x."
            )
        return result

    def multiply_row(self, unit: Array, x: Array) -> Array:
        """Return `(W @ x)[unit]`."""
        return self.multiply(x)[unit]

    def raised(self, power: int) -> "AbstractOperator":
        """Return the operator whose couplings are these to the given power.

        A solver calls this once, before its loop. So override it to store W², if that is cheaper
        than to square the couplings in each product.
        """
        return self if power == 1 else _Derived(self, None, power)

    def scaled(self, factor: Array) -> "AbstractOperator":
        """Return the operator whose couplings are these times a factor, such as 1/T."""
        return _Derived(self, factor, 1)

    def as_graph(self, like: Array) -> Any:
        """Return the same couplings as a `Sparse` or a `Dense` operator."""
        from ._dense import Dense  # both import this module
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
        """Return W, of shape `(n, n)`, or `(n, q, n, q)` for blocks."""
        return self.as_graph(like).as_matrix(like)

    def sweep(self, biases: Array, states: Array, update: Update) -> Array:
        return self.as_graph(states[..., 0]).sweep(biases, states, update)

    def for_sweeps(self, like: Array) -> AbstractCouplings:
        has_own_sweep = type(self).sweep is not AbstractOperator.sweep
        return self if has_own_sweep else self.as_graph(like).for_sweeps(like)

    def as_tables(self, like: Array) -> Tables | None:
        return None if self.couples_all_pairs and len(like) > MAX_TERMS**2 else self.as_graph(like)

    @property
    def pair_operator(self) -> "AbstractOperator":
        return self

    @property
    def couples_all_pairs(self) -> bool:
        return not getattr(self, "pairs", None)

    def mean_log_weight(self, x: Array, axes: int) -> Array:
        return jnp.sum(x * self.multiply(x), axis=range(axes)) / 2

    def influence(self, like: Array, x: Array) -> Array:
        return self.as_graph(like).influence(like, x)

    def highest_log_weight(self, like: Array, table: StateTable) -> Array:
        return self.as_graph(like).highest_log_weight(like, table)

    def row_sums(self, like: Array) -> Array:
        return self.multiply(probe_vector(like, self.block_shape))

    def are_valid(self, like: Array) -> Bool[Array, " *n"]:
        passed = jnp.stack([*_test_products(self, like).values()])
        return super().are_valid(like).all() & passed.all()


class _Derived(AbstractOperator):
    """The operator factor·W**power, for an operator W that has no cheaper way to form it."""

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
        own = getattr(self.operator, "field_covariances", None) if self.power == 1 else None
        return own and (lambda covariances: self._scale(covariances) ** 2 * own(covariances))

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
    """Return fixed random numbers near 1, whose product no structure of the couplings cancels."""
    return 1 + fixed_noise(like if block_shape or like.ndim == 1 else like[:, 0]) / 4


def check_products(operator: AbstractCouplings, like: Array) -> None:
    """Refuse a concrete operator whose products show that its W is not valid.

    An operator that overrides `are_valid` vouches for its own W.
    """
    if not isinstance(operator, AbstractOperator):
        return
    if not type(operator).__module__.startswith("plefka."):
        _check_overrides(operator, like)
    if type(operator).are_valid is not AbstractOperator.are_valid:
        return
    name = type(operator).__name__
    if not is_concrete(sums := operator.row_sums(like)):
        return  # the operator closes over a traced value
    if not np.isfinite(sums).all():
        raise ValueError(f"{name}.apply gives NaN or infinity. Make its couplings finite.")
    for complaint, passed in _test_products(operator, like).items():
        if not passed:
            raise ValueError(
                f"{name}.apply {complaint}. It must give (W**power) @ x for a symmetric W with a "
                "zero diagonal; Model takes a diagonal as self_couplings."
            )


def _check_overrides(operator: AbstractOperator, like: Array) -> None:
    """Refuse a user's operator whose faster forms of a product disagree with its `apply`."""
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
                f"{type(operator).__name__}.{name} disagrees with its apply. The algorithms call "
                f"it as an override of AbstractOperator.{name}, so correct it or rename it."
            )


def _test_products(operator: AbstractOperator, like: Array) -> dict[str, Array]:
    """Test W with a few products. Return whether each test passed, by its complaint."""
    x, n = probe_vector(like, operator.block_shape) - 1, len(like)
    y, slack = jnp.roll(x[::-1], 1, axis=0) + x**2, 100 * epsilon(x.dtype) ** (2 / 3)
    wx, wy, norm = operator.multiply(x), operator.multiply(y), jnp.linalg.norm
    gap = jnp.abs(inner(y, wx) - inner(x, wy)) * n**0.5
    # Three columns of W are read: the ends, where a boundary goes wrong, and the middle.
    places = np.array([0, n // 2, n - 1])
    picks = jnp.zeros_like(x, shape=(*x.shape, 3)).at[places, ..., np.arange(3)].set(1)
    picks = picks.at[:, 1:].set(0) if operator.block_shape else picks
    columns, squares = operator.multiply(picks), operator.multiply(picks, 2)
    own = columns[places, ..., np.arange(3)]
    return {
        "is not symmetric": ~(gap > slack * (norm(y) * norm(wx) + norm(x) * norm(wy))),
        "couples a unit to itself": by_unit(jnp.abs(own) <= slack * peak(columns)).all(),
        "does not square each coupling for power=2": (
            peak(squares - columns**2) <= slack * peak(squares)
        ),
    }


def as_operand(operator: AbstractOperator, x: ArrayLike) -> Array:
    """Return a user's x as an array, and refuse one whose shape the operator cannot take."""
    array = jnp.asarray(x)
    operator.check_shape(array.shape[: 1 + len(operator.block_shape)])
    return array


def check_size(operator: AbstractOperator, n: int, shape: tuple[int, ...]) -> None:
    """Refuse fields of a shape that does not suit an operator on n units."""
    block = operator.block_shape
    if shape[:1] != (n,) or (block and shape[1:] != block):
        size = f"{n} units" + "".join(f" of {q} entries" for q in block)
        raise ValueError(
            f"This {type(operator).__name__} couples {size}, but is given shape {shape}. Put the "
            "units on the first axis, with an image flattened, and use jax.vmap for a batch."
        )


def check_dense_size(shape: tuple[int, ...], dtype: np.dtype) -> None:
    """Refuse to form a matrix of all pairs that would not fit in memory."""
    check_device_memory(
        3.0 * np.prod(shape, dtype=float) * dtype.itemsize,
        f"A dense matrix for {shape[0]:,} units",
        "Keep to Weiss, TAP and response, which need only products. Bethe and the sampler need "
        "no matrix if the operator has edges, or the extra `pairs`.",
    )
