"""Binary rows in time order, which are fitted by a kinetic Ising model."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ..._data.table import listed
from ..._fixed_point.implicit import finite_part
from ..._models.kinetic_ising import KineticIsing
from ..._support.arrays import as_array, concrete, matmul, unchecked
from ..._support.options import option
from ..data.inputs import Inputs
from ..data.rows import Fold, Rows, observed
from ..data.transitions import Transitions
from ..methods import kinetic_closed_forms as closed_forms
from ..methods.estimate import Estimate, FitOptions, Method
from .kind import Candidate, Degeneracies, Kind


class KineticKind(Kind):
    """The kind for binary rows in time order, which are stored as `Transitions`."""

    name, model, units, parameters = "kinetic", KineticIsing, "{:,} spins", "spins"
    auto, independent = "kinetic", "kinetic-independent"
    never_together, is_directed = "never follow each other", True
    small_coupling = 2.0

    def build(self, data: Any, couplings: Any, fields: Any, offset: Any) -> KineticIsing:
        return unchecked(KineticIsing, couplings, fields)

    def as_mask(self, mask: Any, n: int) -> Any:
        array = np.ones((n, n), bool) if mask is None else as_array(mask, "mask")
        if array.shape != (n, n):
            raise ValueError(f"mask has shape {array.shape}. Pass booleans of shape {(n, n)}.")
        return (array if (known := concrete(array)) is None else known) != 0

    def estimate(
        self, method: Method, data: Transitions, options: FitOptions, valid: Any, *extra: Any
    ) -> tuple[Estimate, Any]:
        moments = (rows := data.normalised()).moments(options.pseudocount)
        found = method.run(rows, moments, options) if method.penalties else method.run(moments)
        if method.penalties and options.l1 is None:
            # The optimiser stops even if the maximum is not unique, so test for that separately.
            inverts = closed_forms.nmf(moments).is_finite | ~options.mask.all()
            valid &= (options.l2 > 0) | (inverts & closed_forms.independent(moments).is_finite)
        return found._replace(fields=finite_part(found.fields)), valid & found.is_finite

    def measure(self, rows: Transitions) -> str:
        return "log-likelihood"

    def score(self, model: KineticIsing, fold: Fold, *, pseudo: bool = False) -> float:
        return float(_mean_log_likelihood(model, fold.test))

    def candidates(self, rows: Transitions, given: dict[str, Any]) -> list[Candidate]:
        closed = () if "mask" in given else ("independent", "nmf", "tap", "gaussian")
        likelihood = Candidate("kinetic-likelihood", "l2", 64)
        return [*(Candidate(f"kinetic-{name}") for name in closed), likelihood]

    def degeneracies(self, inputs: Inputs, mask: Any = True) -> Degeneracies:
        n = len(inputs.names)
        seen = np.asarray(_joint_counts(inputs.rows)).reshape(2, n, 2, n) > 0
        before, after = seen.any(axis=(2, 3)).all(axis=0), seen.any(axis=(0, 1)).all(axis=0)
        unseen = ~seen.all(axis=(0, 2)) & np.outer(before, after) & np.transpose(mask)
        return Degeneracies(np.flatnonzero(~(before & after)), np.argwhere(unseen))

    def why_singular(self, inputs: Inputs) -> str:
        constant = listed([repr(inputs.names[i]) for i in self.degeneracies(inputs).constant])
        cause = "some columns are linear combinations of others"
        if constant:
            cause = f"these columns never change: {constant}"
        return f"{cause}. Regularise the fit, for example with {option('pseudocount', 0.01)}."


KINETIC = KineticKind()


@eqx.filter_jit
def _mean_log_likelihood(model: KineticIsing, rows: Transitions) -> Array:
    def chunk(spins: Array, weights: Array) -> Array:
        before, after = jnp.split(spins, 2, axis=1)
        local = matmul(before, model.couplings.T) + model.fields[None]
        return -matmul(weights, observed(after) * jnp.logaddexp(0, -2 * after * local)).sum()

    return rows.normalised().total(chunk)


@eqx.filter_jit
def _joint_counts(rows: Rows) -> Array:
    """Count how often each state of spin i is followed by each state of spin j."""

    def chunk(spins: Array, weights: Array) -> Array:
        before, after = (jax.nn.relu(jnp.hstack([x, -x])) for x in jnp.split(spins, 2, axis=1))
        return matmul(before.T, weights[:, None] * after)

    return rows.total(chunk)
