"""What every model has, and the changes that the library makes to one."""

import dataclasses
from typing import Any, Self, TypeVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from .._support.arrays import by_unit, concrete, first_index
from .._support.checks import check_instance, check_scalar
from .._support.summary import batch_of, span, summary
from .._support.trees import offers
from ..operators import AbstractOperator
from ..operators._applied import AppliedLinks
from ..operators._base import links_of, with_valid_tangents
from ..operators._links import Links
from ..units import AbstractUnits
from ..units._base import law_of
from ..units._clamp import NEVER
from .kinetic_ising import KineticIsing
from .system import System


class AbstractModel(eqx.Module):
    """Any model, for annotations and `isinstance`. To make a new kind, use `Model`.

    Means have the shape of `fields`: `(n,)` for scalar units, and `(n, d)` for vectors.
    """

    units: eqx.AbstractVar[AbstractUnits]
    operator: eqx.AbstractVar[AbstractOperator]
    fields: eqx.AbstractVar[Array]
    offset: eqx.AbstractVar[Array]

    def apply(self, x: ArrayLike, power: int = 1) -> Array:
        """`(W**power) @ x` with an elementwise power, however the pair couplings W are stored."""
        vector = jnp.asarray(x, self.fields.dtype)
        if vector.shape[:1] != self.fields.shape[:1]:
            raise ValueError(f"x has shape {vector.shape}. Put the units on its first axis.")
        links = links_of(with_valid_tangents(self.operator), len(vector))
        return links.raised(power).product(vector)

    def log_weight(self, states: ArrayLike) -> Float[Array, "*batch"]:
        """The unnormalised log-probability, or minus the energy, of states of shape `(..., n)`.

        Vector units other than categories add a last axis. An infinite field adds nothing to a
        state that obeys it, and -inf to one that does not.
        """
        system = system_of(constrained(self))
        law, shape = system.law, np.shape(states)
        batch = shape[: len(shape) - len(law.state_shape)]
        if (*batch, *law.state_shape) != shape:
            raise ValueError(
                f"states has shape {shape}, but one state of the model has {law.state_shape}. "
                "Put that shape last."
            )
        if law.is_spin:  # means are let through, whose weight is that of independent spins
            columns = jnp.asarray(states, self.fields.dtype).reshape(-1, shape[-1]).T
        else:
            columns = law.as_columns(states, "states")
        mask, values = law.pinned(self.fields).for_columns()
        obeys = by_unit(jnp.moveaxis(~mask | (columns == values), -1, 0))
        weights = system.log_weight(columns)
        return jnp.where(obeys & ~(weights <= NEVER / 2), weights, -jnp.inf).reshape(batch)

    def entropy(self, means: ArrayLike) -> Float[Array, ""]:
        """The entropy of independent units with these means, in nats, plus their mean own(s)."""
        law, means = system_of(self).law, jnp.asarray(means, self.fields.dtype)
        return law.entropy(means)

    def variances(self, means: ArrayLike) -> Float[Array, " n *d_d"]:
        """Of independent units with these means: `(n,)`, or for vectors `(n, d, d)`."""
        return system_of(self).law.variances(jnp.asarray(means, self.fields.dtype))

    def to_dense(self) -> Any:
        """The same distribution, with its pair couplings in one dense array."""
        return self

    @summary
    def __repr__(self) -> str:
        batch = self.offset.shape
        text = f"{batch_of(batch)}{self._size(len(batch))}, {self.offset.dtype}; "
        if (couplings := couplings_of(self)) is not None:
            text += f"couplings {span(couplings)}, "
        return f"{text}fields {span(self.fields)}"

    def _size(self, batch_axes: int) -> str:
        return f"{self.fields.shape[batch_axes]:,} spins"

    def _links(self, pairs: Links) -> Links:
        """The couplings of pairs, with any further terms of the log-weight."""
        return pairs

    def _check(self, values: bool) -> None:
        """Raise `ValueError` for bad shapes and, if asked, for bad concrete values."""
        raise NotImplementedError

    # A family stores its parts' arrays as its own fields. These four say where.

    def _couplings(self) -> Any:
        return getattr(self, "couplings", None)

    def _with_fields(self, fields: Array) -> Self:
        return eqx.tree_at(lambda model: model.fields, self, fields)

    def _constrained(self) -> Self:
        operator: Any = with_valid_tangents(self.operator)
        return with_couplings(self, operator.couplings)

    def _scaled(self, factor: Array) -> Self | None:
        """If its log-weight is linear in the family's arrays of floats, and only then."""
        family: Any = next(x for x in type(self).__mro__ if x.__module__.startswith("plefka."))
        names = [x.name for x in dataclasses.fields(family)]
        names = [name for name in names if eqx.is_inexact_array(getattr(self, name))]
        return eqx.tree_at(
            lambda model: [getattr(model, x) for x in names], self, replace_fn=lambda x: factor * x
        )


Same = TypeVar("Same", bound=AbstractModel)


def has_own_apply(model: AbstractModel) -> bool:
    """Whether a subclass has replaced `apply`, so that the stored couplings are not the model's."""
    return not offers(model, "_links", "apply")


def system_of(model: AbstractModel | System) -> System:
    """The model as the algorithms see it. It computes nothing."""
    if isinstance(model, System):
        return model
    fields = model.fields
    pairs = links_of(model.operator, len(fields))
    if has_own_apply(model):
        pairs = AppliedLinks(model, len(fields), fields.shape[1:] if pairs.has_blocks else ())
    law = law_of(model.units, fields.shape, fields.dtype)
    return System(law, model._links(pairs), fields, model.offset)


def constrained(model: Same) -> Same:
    """The same model, whose derivatives are projected on the directions that keep it valid."""
    return model._constrained()


def with_fields(model: Same, fields: Array) -> Same:
    """The model with other fields."""
    return model._with_fields(fields)


def couplings_of(model: AbstractModel) -> Array | None:
    """The one array that holds a coupling for each pair, if there is one."""
    return None if has_own_apply(model) else model._couplings()


def with_couplings(model: Same, couplings: Array) -> Same:
    """The model with another such array."""
    return eqx.tree_at(lambda model: model._couplings(), model, couplings)


def check_model(model: AbstractModel, *, values: bool = False) -> None:
    """Refuse what is not one model."""
    if isinstance(getattr(model, "model", model), KineticIsing):
        raise ValueError("A KineticIsing has no energy. Use simulate, evolve or stationary.")
    if isinstance(getattr(model, "model", None), AbstractModel):
        raise ValueError(f"model is a {type(model).__name__}. Pass its .model.")
    check_instance(model, AbstractModel, "model", "plefka.Ising(couplings, fields)")
    model._check(values)
    if values:
        system_of(model).check()


def check_fields(fields: Any, offset: Any, name: str = "fields") -> None:
    """Refuse concrete NaN fields, and an offset that is not one finite number."""
    check_scalar(offset, "offset", "finite", np.isfinite)
    known = concrete(fields)
    if known is not None and (at := first_index(np.isnan(known))):
        raise ValueError(f"{name}{list(at)} is NaN. Use 0 for no field, or ±inf to clamp a spin.")
