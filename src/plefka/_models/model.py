"""A model of any parts."""

from typing import Any, Self

import equinox as eqx
import jax
from jaxtyping import Array, ArrayLike, Float

from .._support.arrays import as_array, cast, float_dtype, unchecked
from .._support.checks import check_instance
from ..operators import AbstractOperator, Dense, Sparse
from ..operators._base import Scaled, check_operator, with_valid_tangents
from ..units import AbstractUnits
from ..units._base import Tempered, check_units
from ..units._law import Law
from .base import AbstractModel, check_fields, has_own_apply, system_of


class Model(AbstractModel):
    """log p(s) = ½ sᵀWs + h·s + Σ own(sᵢ) + offset - log Z, for any units on any couplings.

    A temperature divides all of that. With vector units, a coupling that is one number
    multiplies sᵢ·sⱼ. Array fields of the parts are parameters, with gradients.

    Args:
        units: What one variable is, and its own(s): one of `plefka.units`, or your own.
        operator: W: one of `plefka.operators`, or your own.
        fields: h, of shape `(n,)`, or `(n, d)` for vector units. Floats set the model's dtype.
        offset: A constant log-weight. It is part of log Z.
    """

    units: AbstractUnits
    operator: AbstractOperator
    fields: Float[Array, " n *d"]
    offset: Float[Array, ""]

    def __init__(
        self,
        units: AbstractUnits,
        operator: AbstractOperator,
        fields: ArrayLike,
        offset: ArrayLike = 0.0,
    ) -> None:
        check_instance(units, AbstractUnits, "units", "plefka.units.Spin()")
        check_instance(operator, AbstractOperator, "operator", "plefka.operators.Dense(W)")
        array = as_array(fields, "fields")
        has_floats = eqx.is_inexact_array(fields)
        dtype = float_dtype(*([fields] if has_floats else jax.tree.leaves(operator)))

        def as_parameter(leaf: Any) -> Any:
            is_number = isinstance(leaf, float) or eqx.is_inexact_array(leaf)
            return cast(leaf, dtype) if is_number else leaf

        check_fields(array, offset)
        self.units, self.operator = jax.tree.map(as_parameter, (units, operator))
        self.fields, self.offset = cast(array, dtype), cast(offset, dtype)

    def __check_init__(self) -> None:
        self._check(values=False)
        system_of(self).check()

    def to_dense(self) -> "Model":
        """The same distribution, with a `Dense` operator."""
        dense = unchecked(Dense, system_of(self).couplings)
        return unchecked(Model, self.units, dense, self.fields, self.offset)

    def _size(self, batch_axes: int) -> str:
        units, operator = (type(part).__name__ for part in (self.units, self.operator))
        return f"{self.fields.shape[batch_axes]:,} {units} units on {operator}"

    def _check(self, values: bool) -> None:
        shape = self.fields.shape
        check_units(self.units, shape)
        if len(shape) not in (1, 2) or 0 in shape:
            raise ValueError(
                f"fields has shape {shape}. Pass (n,), or (n, d) for vector units, with an image "
                "flattened; and use jax.vmap for a batch."
            )
        check_operator(self.operator, shape, values)
        if values:
            check_fields(self.fields, self.offset)

    def _couplings(self) -> Array | None:
        operator: Any = self.operator
        return operator.couplings if type(operator) in (Dense, Sparse) else None

    def _constrained(self) -> Self:
        return eqx.tree_at(lambda model: model.operator, self, with_valid_tangents(self.operator))

    def _scaled(self, factor: Array) -> None:
        return None


def at_temperature(model: AbstractModel, beta: Array, law: Law) -> AbstractModel:
    """The model divided by T, for a free energy's `interaction`. `law` is its units at that T."""
    family = None if has_own_apply(model) else model._scaled(beta)
    if family is not None:
        return family
    system = system_of(model).scaled(beta)
    return unchecked(Model, Tempered(law), Scaled(system.links), system.fields, system.offset)
