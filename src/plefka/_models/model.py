"""A model: units, the couplings between them, and fields."""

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
    """Any model, for annotations and `isinstance`. To make a new kind, use `Model`.

    Means have the shape of `fields`: `(n,)` for scalar units, and `(n, d)` for vectors.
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
        """The d of the term ½ Σ dᵢsᵢ² in the log-weight. It is zero by default."""
        found = self_couplings_of(self.units, self.fields)
        return jnp.zeros_like(self.fields) if found is None else found

    def apply(self, x: ArrayLike, power: int = 1) -> Array:
        """Return `(W**power) @ x`, with the power taken of each coupling, however W is stored."""
        vector = jnp.asarray(x, self.fields.dtype)
        if vector.shape[:1] != self.fields.shape[:1]:
            raise ValueError(f"x has shape {vector.shape}. Put the units on its first axis.")
        pairs = self.operator.with_valid_tangents().pair_operator
        return (self.pairwise_operator() if pairs is None else pairs).multiply(vector, power)

    def log_weight(self, states: ArrayLike) -> Float[Array, "*batch"]:
        """Return the unnormalised log-probability, or minus the energy, of states.

        Their shape is `(..., n)`, and vector units other than categories add a last axis. An
        infinite field adds nothing to a state that obeys it, and -inf to one that does not.
        """
        shape, own = np.shape(states), self.state_shape
        batch = shape[: len(shape) - len(own)]
        if (*batch, *own) != shape:
            raise ValueError(
                f"states has shape {shape}, but one state of the model has {own}. Put that shape "
                "last."
            )
        columns = self.units.as_columns(states, self.fields, "states")
        mask, values = self.units.clamp_from_fields(self.fields).for_columns()
        obeys = by_unit(jnp.moveaxis(~mask | (columns == values), -1, 0))
        weights = self.with_valid_tangents().column_log_weights(columns)
        return jnp.where(obeys & ~(weights <= NEVER / 2), weights, -jnp.inf).reshape(batch)

    def entropy(self, means: ArrayLike) -> Float[Array, ""]:
        """Return the entropy of independent units with these means, in nats.

        It includes the mean log-weight of the units' base measure, if they have one.
        """
        array = jnp.asarray(means, self.fields.dtype)
        return self.units.entropy_of(array, self.beta, self.hint_for(means))

    def variances(self, means: ArrayLike) -> Float[Array, " n *d_d"]:
        """Return the variances of independent units with these means; `(n, d, d)` for vectors."""
        array = jnp.asarray(means, self.fields.dtype)
        return self.units.variances_of(array, self.beta, self.hint_for(means))

    def to_dense(self) -> Any:
        """Return the same distribution, with its pair couplings in one dense array."""
        return self.replace(operator=Dense.of_matrix(self.as_matrix()))

    # The rest is for the library's algorithms. A column is a state in the shape of the means, and
    # an array of columns has one more axis at its end.

    @property
    def beta(self) -> Any:
        """The factor on the log-weight of the units' base measure. It is 1 unless `scaled`."""
        return np.ones((), self.offset.dtype)

    def hint_for(self, means: Any) -> Hint:
        """Return what is known about these means, for the units' methods that take a hint."""
        return NO_HINT

    @property
    def finite_fields(self) -> Array:
        """The fields, with zero in the place of each infinite one."""
        return jnp.where(jnp.isinf(self.fields), 0, self.fields)

    @property
    def state_shape(self) -> tuple[int, ...]:
        """The shape of one state, as users give and get it."""
        return self.units.state_shape(self.fields.shape)

    @property
    def product_cost(self) -> int:
        """About how many multiplications it takes to find the local fields of all units."""
        return self.operator.product_cost(len(self.fields))

    @property
    def is_pairwise(self) -> bool:
        """Whether units are coupled only in pairs, so that the couplings are a matrix W."""
        return isinstance(self.operator, AbstractOperator)

    @property
    def normalised_operator(self) -> Normalised | None:
        """The operator, if Z is known to be 1 at T = 1 for any parameters; otherwise None."""
        return None

    def visible_units(self, count: int) -> slice:
        """Return the units that data with `count` columns describes. By default they come first."""
        return slice(0, count)

    def pairwise_operator(self) -> AbstractOperator:
        """Return the operator, for an algorithm that needs W. Refuse terms beyond pairs."""
        if not isinstance(operator := self.operator, AbstractOperator):
            raise ValueError(
                f"This is defined for units that are coupled in pairs, and {operator.beyond_pairs}"
            )
        return operator

    def as_matrix(self) -> Array:
        """Return W, which may have to be built."""
        return self.pairwise_operator().as_matrix(self.fields)

    def as_graph(self) -> Any:
        """Return the couplings as a `Dense` or a `Sparse` operator."""
        return self.pairwise_operator().as_graph(self.fields)

    def state_table(self, user: str) -> StateTable:
        """Return the units' states and base measure, for the algorithm named `user`."""
        self.units.require("states", user)
        return self.units.state_table(self.fields, self.beta)  # type: ignore[return-value]

    def mean_log_weights(self, columns: Array) -> Float[Array, " count"]:
        """Return the mean log-weight of independent units, for each column of means.

        It leaves out the base measure, and the terms of infinite fields.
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
        """Return traceable flags of whether the units and fields, and the couplings, are valid."""
        units = self.units.are_valid(self.fields) & jnp.isfinite(self.offset)
        return units, self.operator.are_valid(self.fields)

    def passes_checks(self) -> Bool[Array, ""]:
        """Return whether the model passes the checks that can be traced."""
        return jnp.all(jnp.logical_and(*self.validity()))

    def replace(self, **parts: Any) -> "Model":
        """Return a model with some parts replaced, without checking them."""
        plain = unchecked(Model, self.units, self.operator, self.fields, self.offset)
        return with_members(plain, **parts)

    def with_fields(self, fields: Array) -> "AbstractModel":
        """Return the model with other fields."""
        return self.replace(fields=fields)

    def with_valid_tangents(self) -> Any:
        """Return the same model, with derivatives only in the directions that keep it valid."""
        valid = (operator := self.operator).with_valid_tangents()
        return self if valid is operator else self.replace(operator=valid)

    def scaled(self, beta: Array, known: tuple[Array, Hint] | None = None) -> "AbstractModel":
        """Return the model with its whole log-weight multiplied by beta, which divides T by it.

        The fields must be finite. `known` holds means that the result will be asked about, and a
        hint for them.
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
    """Any units on any couplings: log p(s) = ½ sᵀWs + h·s + Σ b(sᵢ) + offset - log Z.

    Here b(s) is the log-weight of the units' base measure. A temperature divides the whole
    log-weight. With vector units, a coupling that is one number multiplies sᵢ·sⱼ. Array fields of
    the parts are parameters, with gradients.

    Args:
        units: What one variable is: one of `plefka.units`, or your own.
        operator: W: one of `plefka.operators`, or your own.
        fields: h, of shape `(n,)`, or `(n, d)` for vector units. Floats set the model's dtype.
        offset: A constant log-weight. It is part of log Z.
        self_couplings: d, for scalar units: one number, or one for each. It adds ½ Σ dᵢsᵢ² to the
            log-weight, and so is the diagonal that W may not have. It becomes a part of the base
            measure of the model's `units`.
    """

    units: AbstractUnits
    operator: Any
    fields: Float[Array, " n *d"]
    offset: Float[Array, ""]
    # Only `scaled` sets these two.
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
        if type(self) is Model:  # terms beyond pairs suit only the units of their own family
            check_instance(self.operator, AbstractOperator, "operator", "plefka.operators.Dense(W)")
        _check_shapes(self)
        _check_parts(self)

    @property
    def beta(self) -> Any:
        return super().beta if self._beta is None else self._beta

    def hint_for(self, means: Any) -> Hint:
        if self._known is None:
            return NO_HINT
        # A free energy may ask about other means too, for which the fields are only a start.
        return dataclasses.replace(self._known[1], is_exact=means is self._known[0])

    def replace(self, **parts: Any) -> Self:
        return with_members(self, **parts)

    def to_dense(self) -> Any:
        return super().to_dense() if self.is_pairwise else self


AnyModel = TypeVar("AnyModel", bound=AbstractModel)


def with_couplings(model: AnyModel, couplings: Array) -> AnyModel:
    """Return the model with another array in the place of its operator's `stored_couplings`."""
    return eqx.tree_at(lambda model: model.operator.stored_couplings, model, couplings)


def tolerance_for(model: AbstractModel, temperature: Array) -> Float[Array, ""]:
    """Return the dtype's default tolerance, or more where large local fields round coarsely."""
    eps = epsilon(model.fields.dtype)
    rounding = 4 * eps * peak(model.operator.row_sums(model.fields)) / temperature
    return jnp.fmax(jnp.minimum(rounding, eps**0.5), default_tolerance(model.fields))


def as_fields(fields: Any, shape: tuple[int, ...], dtype: Any, name: str = "fields") -> Any:
    """Convert a family's argument to fields. None means zeros, and a number is given to all."""
    array = np.zeros(shape) if fields is None else as_array(fields, name)
    library: Any = np if isinstance(array, np.ndarray) else jnp
    return (array if array.ndim else library.broadcast_to(array, shape)).astype(dtype)


def check_model(model: AbstractModel, *, values: bool = False) -> None:
    """Refuse what is not one model. With `values`, also run the constructors' checks again."""
    if isinstance(getattr(model, "model", model), KineticIsing):
        raise ValueError("A KineticIsing has no energy. Use simulate, evolve or stationary.")
    if isinstance(getattr(model, "model", None), AbstractModel):
        raise ValueError(f"model is a {type(model).__name__}. Pass its .model.")
    check_instance(model, AbstractModel, "model", "plefka.Ising(couplings, fields)")
    _check_shapes(model)
    if values:
        model.operator.check_values()
        check_fields(model.fields, model.offset)
        _check_parts(model)


def check_fields(fields: Any, offset: Any, name: str = "fields") -> None:
    """Refuse concrete NaN fields, and an offset that is not one finite number."""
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
            f"self_couplings has shape {values.shape}, and fields {shape}. They are for scalar "
            "units: pass one number, or one for each unit."
        )
    units.require("tilted_log_partition", "A model with self_couplings")
    return self_coupled(units, cast(values, dtype))


def _check_shapes(model: AbstractModel) -> None:
    shape = model.fields.shape
    model.units.check_shape(shape)
    if len(shape) not in (1, 2) or 0 in shape:
        raise ValueError(
            f"fields has shape {shape}. Pass (n,), or (n, d) for vector units, with an image "
            "flattened; and use jax.vmap for a batch."
        )
    model.operator.check_shape(shape)


def _check_parts(model: AbstractModel) -> None:
    """Refuse concrete parts, such as a user's own, that do not do what they should."""
    if is_concrete(model) and is_eager():
        check_products(model.operator, model.fields)
        model.units.check_fields(model.fields)
