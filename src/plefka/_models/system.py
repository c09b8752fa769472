"""A model as the algorithms see it."""

import dataclasses

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .._fixed_point.linear import conjugate_gradients
from .._support.arrays import epsilon, first_index, fixed_noise, is_concrete, is_eager
from ..operators._applied import AppliedLinks
from ..operators._dense_links import DenseLinks
from ..operators._links import Graph, Links
from ..units._categorical import check_categories
from ..units._clamp import Clamp
from ..units._law import Law

NO_DISTRIBUTION = (
    "The model has no distribution: over its free Gaussian units, diag(1/variance) - W is not "
    "positive definite. Lower the variances or the couplings."
)

IMPOSSIBLE = (
    "No state is possible: the zeros of the factors forbid all that the clamp or the evidence "
    "allows. Check both."
)


class System(eqx.Module):
    """Independent units, the links between them, and the fields. `system_of` gives a model's."""

    law: Law
    links: Links
    fields: Array
    offset: Float[Array, ""]

    @property
    def couplings(self) -> Array:
        """W as a matrix, which may have to be built."""
        return self.links.matrix(self.fields)

    @property
    def graph(self) -> Graph:
        return self.links.graph(self.fields)

    @property
    def finite_fields(self) -> Array:
        return jnp.where(jnp.isinf(self.fields), 0, self.fields)

    @property
    def is_dense(self) -> bool:
        """Whether it is pairs alone, in one matrix."""
        return isinstance(self.links, DenseLinks)

    @property
    def is_pairs_of_spins(self) -> bool:
        return self.law.is_spin and self.links.is_pairwise

    def replace(self, **parts: object) -> "System":
        return dataclasses.replace(self, **parts)  # type: ignore[arg-type]

    def scaled(self, beta: Array) -> "System":
        """With the whole log-weight multiplied by beta. The fields must be finite."""
        parts = (self.law.tempered(beta), self.links.scaled(beta))
        return System(*parts, beta * self.fields, beta * self.offset)

    def coupled_weight(self, x: Array) -> Array:
        """The couplings' share of the mean log-weight of independent units with the means x."""
        return self.links.weight(x, self.fields.ndim)

    def mean_weight(self, columns: Array) -> Float[Array, " count"]:
        """For each column of means, all the mean log-weight but own(s) and infinite fields."""
        return self.coupled_weight(columns) + self._linear_weight(columns)

    def state_weight(self, columns: Array) -> Float[Array, " count"]:
        """The same for states. At or below NEVER/2, a state is forbidden."""
        return self.links.state_weight(columns, self.fields.ndim) + self._linear_weight(columns)

    def log_weight(self, columns: Array) -> Float[Array, " count"]:
        """That, with own(s)."""
        return self.state_weight(columns) + self.law.log_weights(columns).sum(axis=0)

    def _linear_weight(self, columns: Array) -> Float[Array, " count"]:
        terms = self.finite_fields[..., None] * columns
        return jnp.sum(terms, axis=range(self.fields.ndim)) + self.offset

    def valid_units(self) -> Bool[Array, " n"]:
        """What the checks test, as flags that can be traced, and reduced along with others."""
        sound = self.law.valid_units(self.fields) & jnp.isfinite(self.offset)
        return sound & self.links.valid_units(self.fields)

    def has_distribution(self, clamp: Clamp) -> Bool[Array, ""] | bool:
        """False if a factor forbids the clamp, or if the free Gaussian units could run away."""
        if (variances := self.law.tail_variances()) is None:
            return self.links.allows(clamp)
        root, margin, tol = clamp.free(jnp.sqrt(variances)), 30 * epsilon(variances.dtype), 1e-3
        descent = conjugate_gradients(
            lambda y: (1 - margin) * y - root * self.links.product(root * y),
            fixed_noise(root) + 0.5,
            tol,
        )
        return (descent.squared_norm <= tol**2) & ~descent.indefinite

    def check(self) -> None:
        """Refuse concrete parts, such as a user's own, that do not do what they should."""
        if not (is_concrete(self) and is_eager()):
            return
        if isinstance(self.links, AppliedLinks):
            name = type(self.links.operator).__name__
            if not is_concrete(sums := self.links.row_sums(self.fields)):
                return  # the operator closes over a traced value
            if not np.isfinite(sums).all():
                raise ValueError(f"{name}.apply gives NaN or infinity. Make its couplings finite.")
            for complaint, passed in self.links.tests(self.fields).items():
                if not passed:
                    raise ValueError(
                        f"{name}.apply {complaint}. It must give (W**power) @ x for a symmetric W "
                        "with a zero diagonal."
                    )
        if self.law.is_categorical:
            check_categories(self.fields)
        elif not self.law.is_spin:
            self._check_units(type(self.law.units).__name__)

    def _check_units(self, name: str) -> None:
        if at := first_index(np.isinf(self.fields)):
            raise ValueError(f"fields{list(at)} is infinite. To hold a {name} unit, use a clamp.")
        if at := first_index(~np.asarray(self.law.valid_units(self.fields))):
            raise ValueError(
                f"{name}.log_partition is not finite for unit {at[0]} in a zero field, or a "
                "parameter is not. Make the parameters finite, and within their range."
            )
        law, local = (
            self.law.tempered(jnp.asarray(0.7, self.fields.dtype)),
            fixed_noise(self.fields),
        )
        if (table := law.table()) is None:
            return
        if at := first_index(np.all(table.log_weights < -1e20, axis=1)):
            raise ValueError(f"Every state of unit {at[0]} is ruled out. Give one a finite weight.")
        local /= jnp.maximum(jnp.abs(table.states).max(), 1)
        summed = np.logaddexp.reduce(np.asarray(table.logits(local)), axis=1)
        if not np.allclose(law.log_partition(local), summed, 1e-4, 1e-4):
            raise ValueError(
                f"{name}.log_partition is not the sum over its states. Make it log Σ exp(field·s + "
                "log_weight(s, beta)), with any constant in both."
            )
