"""The general model, which consists of units, the couplings between them, and fields."""

import dataclasses
from typing import Any, Self, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float

from .._support.arrays import (
    as_array,
    by_unit,
    cast,
    concrete,
    default_tolerance,
    epsilon,
    first_index,
    float_dtype,
    is_concrete,
    is_eager,
    peak,
    unchecked,
    with_members,
)
from .._support.checks import check_instance, check_scalar
from .._support.options import in_command, option
from .._support.summary import batch_of, span, summary
from ..operators import AbstractOperator, Dense
from ..operators._base import check_products
from ..operators._couplings import AbstractCouplings, Normalised
from ..units import AbstractUnits
from ..units._base import NO_HINT, Hint
from ..units._clamp import NEVER
from ..units._self_coupled import SelfCoupled, self_coupled, self_couplings_of
from ..units._table import StateTable
from .kinetic_ising import KineticIsing


class AbstractModel(eqx.Module):
    """The base class of all equilibrium models, for type annotations and `isinstance` checks.

    To define a new type of model, pass custom units or a custom operator to `Model`. The means of a
    model have the shape of its `fields`: `(n,)` for scalar units, and `(n, d)` for vector units.
    """

    units: eqx.AbstractVar[AbstractUnits]
    operator: eqx.AbstractVar[AbstractCouplings]
    fields: eqx.AbstractVar[Array]
    offset: eqx.AbstractVar[Array]

    def __check_init__(self) -> None:
        if type(self).apply is not AbstractModel.apply:
            raise TypeError(
                f"{type(self).__name__} overrides apply, which the algorithms do not call. Write "
                "it in a subclass of plefka.operators.AbstractOperator, and pass that to Model."
            )

    @property
    def self_couplings(self) -> Float[Array, " n"]:
        """The coefficients d of the term ½ Σ dᵢsᵢ² in the log-weight. They are zero by default."""
        found = self_couplings_of(self.units, self.fields)
        return jnp.zeros_like(self.fields) if found is None else found

    def apply(self, x: ArrayLike, power: int = 1) -> Array:
        """Return `(W**power) @ x`, the product of the pairwise couplings with `x`.

        This works however W is stored.

        Args:
            x: An array with the units on its first axis.
            power: The power to which each coupling is raised. This is not a matrix power.
        """
        vector = jnp.asarray(x, self.fields.dtype)
        if vector.shape[:1] != self.fields.shape[:1]:
            raise ValueError(f"x has shape {vector.shape}. Put the units on its first axis.")
        pairs = self.operator.with_valid_tangents().pair_operator
        return (self.pairwise_operator() if pairs is None else pairs).multiply(vector, power)

    def log_weight(self, states: ArrayLike) -> Float[Array, "*batch"]:
        """Return the unnormalised log-probability of each state, which is minus its energy.

        An infinite field contributes zero to a state that agrees with it, and -inf to a state that
        does not.

        Args:
            states: One state or a batch of states, of shape `(..., n)`. For vector units the shape
                is `(..., n, d)`, except that categorical states are integers of shape `(..., n)`.

        Returns:
            The log-weight of each state, in the shape of the batch.
        """
        shape, one = np.shape(states), self.state_shape
        batch = shape[: len(shape) - len(one)]
        if (*batch, *one) != shape:
            raise ValueError(
                f"states has shape {shape}, but one state of the model has shape {one}. Put any "
                "batch axes first."
            )
        columns = self.units.as_columns(states, self.fields, "states")
        mask, values = self.units.clamp_from_fields(self.fields).for_columns()
        obeys = by_unit(jnp.moveaxis(~mask | (columns == values), -1, 0))
        weights = self.with_valid_tangents().column_log_weights(columns)
        return jnp.where(obeys & ~(weights <= NEVER / 2), weights, -jnp.inf).reshape(batch)

    def entropy(self, means: ArrayLike) -> Float[Array, ""]:
        """Return the total entropy of independent units with these `means`, in nats.

        If the units have a non-uniform base measure, as `Gaussian` units do, the mean log-weight of
        that measure is added to the entropy.
        """
        array = jnp.asarray(means, self.fields.dtype)
        return self.units.entropy_of(array, self.beta, self.hint_for(means))

    def variances(self, means: ArrayLike) -> Float[Array, " n *d_d"]:
        """Return the variance of each unit, for independent units with these `means`.

        For vector units the result holds covariance matrices, and has shape `(n, d, d)`.
        """
        array = jnp.asarray(means, self.fields.dtype)
        return self.units.variances_of(array, self.beta, self.hint_for(means))

    def to_dense(self) -> Any:
        """Return an equivalent model whose pairwise couplings are stored in one dense array."""
        return self.replace(operator=Dense.of_matrix(self.as_matrix()))

    # The remaining members are for the library's algorithms. In them, `columns` is a batch of
    # states or means, each in the shape of the means, with the batch axis last.

    @property
    def beta(self) -> Any:
        """The inverse temperature that multiplies the log-weight of the units' base measure.

        It is 1 for a model that you construct, and 1/T for the scaled model that a free energy
        receives.
        """
        return np.ones((), self.offset.dtype)

    def hint_for(self, means: Any) -> Hint:
        """Return the `Hint` to pass to the methods of the units along with these means."""
        return NO_HINT

    @property
    def finite_fields(self) -> Array:
        """The fields, with each infinite field replaced by zero."""
        return jnp.where(jnp.isinf(self.fields), 0, self.fields)

    @property
    def state_shape(self) -> tuple[int, ...]:
        """The shape of one state as users see it."""
        return self.units.state_shape(self.fields.shape)

    @property
    def product_cost(self) -> int:
        """The approximate number of multiplications needed to compute all the local fields."""
        return self.operator.product_cost(len(self.fields))

    @property
    def is_pairwise(self) -> bool:
        """A flag that is True if units interact only in pairs, through a matrix W."""
        return isinstance(self.operator, AbstractOperator)

    @property
    def normalised_operator(self) -> Normalised | None:
        """The operator of a model that is normalised by construction, or None for other models.

        Such a model has Z = 1 at T = 1, for any values of its parameters.
        """
        return None

    def visible_units(self, count: int) -> slice:
        """Return the slice of the units that data with `count` columns describe.

        By default these are the first `count` units.
        """
        return slice(0, count)

    def pairwise_operator(self) -> AbstractOperator:
        """Return the operator W, or raise an error if the model has higher-order terms."""
        if not isinstance(operator := self.operator, AbstractOperator):
            reason, methods = operator.beyond_pairs
            remedy = f"Choose another {option('method')}." if in_command() else f"Use {methods}."
            raise ValueError(
                f"This computation needs a matrix of pairwise couplings, but {reason}. {remedy}"
            )
        return operator

    def as_matrix(self) -> Array:
        """Return the dense matrix W, building it if it is not stored."""
        return self.pairwise_operator().as_matrix(self.fields)

    def as_graph(self) -> Any:
        """Return the couplings as a `Dense` or a `Sparse` operator."""
        return self.pairwise_operator().as_graph(self.fields)

    def state_table(self, user: str) -> StateTable:
        """Return the table of the units' states. `user` names the algorithm, for error messages."""
        self.units.require("states", user)
        return self.units.state_table(self.fields, self.beta)  # type: ignore[return-value]

    def mean_log_weights(self, columns: Array) -> Float[Array, " count"]:
        """Return the mean log-weight of independent units, for each column of means.

        The result excludes the base measure and the infinite fields.
        """
        coupled = self.operator.mean_log_weight(columns, self.fields.ndim)
        return coupled + self._linear_terms(columns)

    def coupled_log_weights(self, columns: Array) -> Float[Array, " count"]:
        """Return the log-weight of each column of states, without the base measure.

        A value at or below NEVER/2 marks a state that is forbidden.
        """
        coupled = self.operator.state_log_weight(columns, self.fields.ndim)
        return coupled + self._linear_terms(columns)

    def column_log_weights(self, columns: Array) -> Float[Array, " count"]:
        """Return the log-weight of each column of states, with the base measure."""
        base = self.units.base_log_weights(columns, self.beta).sum(axis=0)
        return self.coupled_log_weights(columns) + base

    def validity(self) -> tuple[Bool[Array, " n"], Bool[Array, " *n"]]:
        """Return whether the units and fields are valid, and whether the couplings are valid.

        This works on traced values.
        """
        units = self.units.are_valid(self.fields) & jnp.isfinite(self.offset)
        return units, self.operator.are_valid(self.fields)

    def passes_checks(self) -> Bool[Array, ""]:
        """Return whether the model passes the checks that can be traced."""
        return jnp.all(jnp.logical_and(*self.validity()))

    def replace(self, **parts: Any) -> "Model":
        """Return a model with some parts replaced, skipping the checks."""
        plain = unchecked(Model, self.units, self.operator, self.fields, self.offset)
        return with_members(plain, **parts)

    def with_fields(self, fields: Array) -> "AbstractModel":
        """Return the model with its fields replaced."""
        return self.replace(fields=fields)

    def with_valid_tangents(self) -> Any:
        """Return the model with derivatives restricted to the directions that keep it valid."""
        valid = (operator := self.operator).with_valid_tangents()
        return self if valid is operator else self.replace(operator=valid)

    def scaled(self, beta: Array, known: tuple[Array, Hint] | None = None) -> "AbstractModel":
        """Return the model with its whole log-weight multiplied by `beta`, as at T = 1/beta.

        The fields must be finite. `known` is an optional pair of means and a `Hint` for them, which
        `hint_for` of the returned model then supplies.
        """
        return self.replace(
            operator=self.operator.scaled(beta),
            fields=beta * self.fields,
            offset=beta * self.offset,
            _beta=beta * self.beta,
            _known=known,
        )

    @summary
    def __repr__(self) -> str:
        batch = self.offset.shape
        text = f"{batch_of(batch)}{self._size(len(batch))}, {self.offset.dtype}; "
        if (couplings := self.operator.stored_couplings) is not None:
            text += f"couplings {span(couplings)}, "
        return f"{text}fields {span(self.fields)}"

    def _size(self, batch_axes: int) -> str:
        units = f"{type(self.units).__name__} units"
        if isinstance(self.units, SelfCoupled):
            units = f"{type(self.units.units).__name__} units with self-couplings"
        return f"{self.fields.shape[batch_axes]:,} {units} on {type(self.operator).__name__}"

    def _linear_terms(self, columns: Array) -> Float[Array, " count"]:
        terms = self.finite_fields[..., None] * columns
        return jnp.sum(terms, axis=range(self.fields.ndim)) + self.offset


class Model(AbstractModel):
    """A model built from any units, coupling operator and fields.

    The log-probability is log p(s) = ½ sᵀWs + h·s + Σᵢ b(sᵢ) + offset - log Z, where b(s) is the
    log-weight of the units' base measure, which weights their states before any field or coupling
    acts. A temperature divides the whole log-weight. For vector units, a scalar coupling multiplies
    the dot product sᵢ·sⱼ. The array attributes of the units and of the operator are parameters of
    the model, and have gradients.

    Args:
        units: The type of the variables: an instance of a class in `plefka.units`, or custom units.
        operator: The couplings W: an instance of a class in `plefka.operators`, or a custom
            operator.
        fields: The fields h, of shape `(n,)`, or `(n, d)` for vector units. If this is a
            floating-point array, its dtype becomes the dtype of the model.
        offset: A constant that is added to the log-weight of every state, and so to log Z.
        self_couplings: Coefficients d that add ½ Σ dᵢsᵢ² to the log-weight, for scalar units only.
            Pass one number, or one for each unit. Use them instead of the diagonal of W, which must
            be zero. They become part of the base measure of the model's `units`.

    Examples:
        Two coupled units with states 0 and 1:

        >>> operator = pf.operators.Dense([[0.0, 1.0], [1.0, 0.0]])
        >>> model = pf.Model(pf.units.Binary(), operator, fields=jnp.zeros(2))
        >>> print(f"{pf.solve(model, pf.Exact()).log_z:.3f}")  # log(3 + e)
        1.744
    """

    units: AbstractUnits
    operator: Any
    fields: Float[Array, " n *d"]
    offset: Float[Array, ""]
    # Only `scaled` sets the next two fields.
    _beta: Array | None = eqx.field(default=None, init=False, kw_only=True, repr=False)
    _known: tuple[Array, Hint] | None = eqx.field(
        default=None, init=False, kw_only=True, repr=False
    )

    def __init__(
        self,
        units: AbstractUnits,
        operator: AbstractCouplings,
        fields: ArrayLike,
        offset: ArrayLike = 0.0,
        *,
        self_couplings: ArrayLike | None = None,
    ) -> None:
        check_instance(units, AbstractUnits, "units", "plefka.units.Spin()")
        check_instance(operator, AbstractCouplings, "operator", "plefka.operators.Dense(W)")
        array = as_array(fields, "fields")
        has_floats = eqx.is_inexact_array(fields)
        dtype = float_dtype(*([fields] if has_floats else jax.tree.leaves(operator)))

        def as_parameter(leaf: Any) -> Any:
            is_number = isinstance(leaf, float) or eqx.is_inexact_array(leaf)
            return cast(leaf, dtype) if is_number else leaf

        check_fields(array, offset)
        units, self.operator = jax.tree.map(as_parameter, (units, operator))
        if self_couplings is not None:
            units = _with_self_couplings(units, self_couplings, array.shape, dtype)
        self.units = units
        self.fields, self.offset = cast(array, dtype), cast(offset, dtype)
        self._beta = self._known = None

    def __check_init__(self) -> None:
        # Higher-order terms work only with particular units, so only subclasses may have them.
        if type(self) is Model:
            check_instance(self.operator, AbstractOperator, "operator", "plefka.operators.Dense(W)")
        _check_shapes(self)
        _check_parts(self)

    @property
    def beta(self) -> Any:
        """The inverse temperature that multiplies the log-weight of the units' base measure.

        It is 1 for a model that you construct, and 1/T for the scaled model that a free energy
        receives.
        """
        return super().beta if self._beta is None else self._beta

    def hint_for(self, means: Any) -> Hint:
        if self._known is None:
            return NO_HINT
        # The stored fields are exact only for the stored means. If a free energy passes other
        # means, those fields are only the starting point of the search.
        return dataclasses.replace(self._known[1], is_exact=means is self._known[0])

    def replace(self, **parts: Any) -> Self:
        return with_members(self, **parts)

    def to_dense(self) -> Any:
        """Return an equivalent model whose pairwise couplings are stored in one dense array.

        A model with higher-order terms is returned unchanged.
        """
        return super().to_dense() if self.is_pairwise else self


AnyModel = TypeVar("AnyModel", bound=AbstractModel)


def with_couplings(model: AnyModel, couplings: Array) -> AnyModel:
    """Return the model with its operator's `stored_couplings` replaced by `couplings`."""
    return eqx.tree_at(lambda model: model.operator.stored_couplings, model, couplings)


def tolerance_for(model: AbstractModel, temperature: Array) -> Float[Array, ""]:
    """Return the dtype's default tolerance, increased if large fields cause more rounding."""
    eps = epsilon(model.fields.dtype)
    rounding = 4 * eps * peak(model.operator.row_sums(model.fields)) / temperature
    return jnp.fmax(jnp.minimum(rounding, eps**0.5), default_tolerance(model.fields))


def as_fields(fields: Any, shape: tuple[int, ...], dtype: Any, name: str = "fields") -> Any:
    """Convert an argument to an array of fields. None gives zeros, and a number is broadcast."""
    array = np.zeros(shape) if fields is None else as_array(fields, name)
    library: Any = np if isinstance(array, np.ndarray) else jnp
    return (array if array.ndim else library.broadcast_to(array, shape)).astype(dtype)


def check_model(model: AbstractModel, *, values: bool = False) -> None:
    """Raise an error unless `model` is a single model. If `values`, also recheck its values."""
    if isinstance(getattr(model, "model", model), KineticIsing):
        raise ValueError(
            "A KineticIsing has no energy function. Use simulate, evolve or stationary instead."
        )
    if isinstance(getattr(model, "model", None), AbstractModel):
        raise ValueError(f"model is a {type(model).__name__}. Pass its .model attribute.")
    check_instance(model, AbstractModel, "model", "plefka.Ising(couplings, fields)")
    _check_shapes(model)
    if values:
        model.operator.check_values()
        check_fields(model.fields, model.offset)
        _check_parts(model)


def check_fields(fields: Any, offset: Any, name: str = "fields") -> None:
    """Raise an error if a concrete field is NaN, or the offset is not one finite number."""
    check_scalar(offset, "offset", "finite", np.isfinite)
    known = concrete(fields)
    if known is not None and (at := first_index(np.isnan(known))):
        raise ValueError(f"{name}{list(at)} is NaN. Use 0 for no field, or ±inf to clamp a spin.")


def _with_self_couplings(
    units: AbstractUnits, given: ArrayLike, shape: tuple[int, ...], dtype: Any
) -> AbstractUnits:
    """Check a user's self-couplings, for fields of this shape, and add them to the units."""
    units.check_shape(shape)
    values = as_fields(given, shape[:1], dtype, "self_couplings")
    if len(shape) != 1 or values.shape != shape:
        raise ValueError(
            f"self_couplings has shape {values.shape}, and fields has shape {shape}. "
            "Self-couplings need scalar units. Pass one number, or one for each unit."
        )
    units.require("tilted_log_partition", "A model with self_couplings")
    return self_coupled(units, cast(values, dtype))


def _check_shapes(model: AbstractModel) -> None:
    shape = model.fields.shape
    model.units.check_shape(shape)
    if len(shape) not in (1, 2) or 0 in shape:
        raise ValueError(
            f"fields has shape {shape}. Pass shape (n,), or (n, d) for vector units. Flatten an "
            "image, and use jax.vmap for a batch."
        )
    model.operator.check_shape(shape)


def _check_parts(model: AbstractModel) -> None:
    """Raise an error if concrete units or operators, such as custom ones, are inconsistent."""
    if is_concrete(model) and is_eager():
        check_products(model.operator, model.fields)
        model.units.check_fields(model.fields)
