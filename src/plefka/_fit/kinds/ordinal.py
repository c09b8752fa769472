"""Ordinal data (ratings), which is fitted by `Discrete` units with one coupling per pair.

The model is log p = Σ_{i<j} Wᵢⱼxᵢxⱼ + Σᵢ aᵢ(xᵢ) - log Z, as in Marsman, van den Bergh and Haslbeck
(2025).
"""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ..._fixed_point.implicit import finite_part
from ..._models.model import Model
from ..._support.arrays import matmul, unchecked
from ..._support.options import option
from ...operators import Dense
from ...units import Discrete
from ...units._clamp import NEVER
from ..data.inputs import Inputs
from ..data.scores import Scores
from ..data.states import States, log_where_possible, zero_sum
from ..methods.estimate import Estimate, FitOptions, Method
from .categorical import CategoricalKind
from .kind import Candidate, Degeneracies


class OrdinalKind(CategoricalKind):
    """The kind for ordinal data, which is stored as `Scores`."""

    name, units, parameters = "ordinal", "{:,} columns of {} levels", "columns"
    if_too_large = "Fit fewer columns."
    small_coupling = 2.0

    def coupling_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return 2 * shape[:1]

    def build(self, data: Scores, couplings: Array, fields: Array, offset: Array) -> Model:
        parts = unchecked(Discrete, data.values, fields), unchecked(Dense, couplings)
        return unchecked(Model, *parts, jnp.zeros_like(fields[..., 0]), offset)

    def parts(self, model: Model) -> tuple[Array, Array]:
        return model.operator.couplings, model.units.log_weights  # type: ignore[attr-defined]

    def estimate(
        self, method: Method, data: Any, options: FitOptions, valid: Any, *extra: Any
    ) -> tuple[Estimate, Any]:
        frequencies = data.frequencies()
        found = method.run(data, frequencies, options)
        possible = data.smoothed(frequencies, options.pseudocount) > 0
        fields = jnp.where(possible, zero_sum(finite_part(found.fields), possible), NEVER)
        return found._replace(fields=fields), valid & found.is_finite

    def steepest(self, rows: Any) -> np.ndarray:
        return 2 * np.abs(_covariance(rows)[0])

    def candidates(self, rows: States, given: dict[str, Any]) -> list[Candidate]:
        return [Candidate("independent"), Candidate("pseudolikelihood", "l2", 256)]

    def degeneracies(self, inputs: Inputs, mask: Any = True) -> Degeneracies:
        covariance = np.asarray(_covariance(inputs.data)[0], float)
        variances = covariance.diagonal()
        varies = variances > 1e-9
        alike = covariance**2 >= (1 - 1e-5) * np.outer(variances, variances)
        duplicates = np.argwhere(np.triu(alike & np.outer(varies, varies) & mask, 1))
        return Degeneracies(np.flatnonzero(~varies), (), duplicates)

    def why_singular(self, inputs: Inputs) -> str:
        return (
            "one column is determined by the others. Leave that column out, or regularise the fit, "
            f"for example with {option('pseudocount', 0.01)}."
        )


ORDINAL = OrdinalKind()


def independent(data: Scores, frequencies: Array, options: FitOptions) -> Estimate:
    """Fit the log-weights of the levels, with no couplings."""
    p = data.smoothed(frequencies, options.pseudocount)
    return Estimate(jnp.zeros(2 * p.shape[:1], p.dtype), log_where_possible(p))


@eqx.filter_jit
def _covariance(data: Any) -> tuple[Array]:
    deviations = data.deviations(data.frequencies())[..., None]

    def gram(states: Array, weights: Array) -> Array:
        x = jnp.sum(data.indicators(states) * deviations, axis=1)
        return matmul(x * weights[None], x.T)

    return (data.total(gram) / data.weights.sum(),)
