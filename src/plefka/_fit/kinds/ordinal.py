"""Ordered answers, which give `Discrete` units with one signed coupling a pair.

log p = Σ_{i<j} Wᵢⱼxᵢxⱼ + Σᵢ aᵢ(xᵢ), as in Marsman, van den Bergh and Haslbeck (2025).
The parameters are the couplings, and beside them each level's log-weight when all other columns
are at their means. A missing cell predicts as its column's mean, and is not itself predicted.
"""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ..._fixed_point.implicit import finite_part, stop_gradient
from ..._fixed_point.minimise import differentiable_minimum
from ..._fixed_point.quasi_newton import Preconditioner, lbfgs
from ..._models.model import Model
from ..._support.arrays import epsilon, inner, matmul, unchecked
from ...operators import Dense
from ...units import Discrete
from ...units._clamp import NEVER
from ..data.inputs import Inputs
from ..data.rows import Fold
from ..data.scores import Scores
from ..data.states import States, log_where_possible, zero_sum
from ..methods.estimate import Estimate, Method, Options, allowed
from .categorical import Categorical
from .kind import Candidate, Degeneracies

_MAX_STEPS = 2000


class Ordinal(Categorical):
    """Its data is `Scores`."""

    name, units, parameters = "ordinal", "{:,} columns of {} levels", "columns"
    if_too_large = "Choose fewer columns."
    small_coupling = 2.0

    def coupling_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return 2 * shape[:1]

    def build(self, data: Scores, couplings: Array, fields: Array, offset: Array) -> Model:
        parts = unchecked(Discrete, data.values, fields), unchecked(Dense, couplings)
        return unchecked(Model, *parts, jnp.zeros_like(fields[..., 0]), offset)

    def parts(self, model: Model) -> tuple[Array, Array]:
        return model.operator.couplings, model.units.log_weights  # type: ignore[attr-defined]

    def estimate(
        self, method: Method, data: Any, options: Options, valid: Any, *extra: Any
    ) -> tuple[Estimate, Any]:
        frequencies = data.frequencies()
        found = method.run(data, frequencies, options)
        possible = data.smoothed(frequencies, options.pseudocount) > 0
        fields = jnp.where(possible, zero_sum(finite_part(found.fields), possible), NEVER)
        return found._replace(fields=fields), valid & found.is_finite

    def score(self, model: Model, fold: Fold, *, pseudo: bool = False) -> float:
        return float(_score(*self.parts(model), fold.train, fold.test)[0])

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
            "some column follows from the others. Leave it out, or add a pseudocount such as 0.01"
        )


ORDINAL = Ordinal()


def independent(data: Scores, frequencies: Array, options: Options) -> Estimate:
    """No couplings."""
    p = data.smoothed(frequencies, options.pseudocount)
    return Estimate(jnp.zeros(2 * p.shape[:1], p.dtype), log_where_possible(p))


def pseudolikelihood(data: Scores, frequencies: Array, options: Options) -> Estimate:
    """Minimise -mean Σᵢ log p(xᵢ | rest) + Σ_{i<j} (l2 Wᵢⱼ²/2 + l1 |Wᵢⱼ|)."""
    n, p = len(frequencies), data.smoothed(frequencies, options.pseudocount)
    problem = (data.reweighted(data.weights / data.weights.sum()), frequencies, options)
    frozen, is_coupling = stop_gradient(problem), (np.arange(n + p.shape[1]) < n)[None]
    free = jnp.hstack([options.mask, p > 0])
    l1 = None if options.l1 is None else jnp.where(is_coupling & free, options.l1 / 2, 0)

    def tidy(theta: Array) -> Array:
        return jnp.hstack([allowed(theta[:, :n], options), zero_sum(theta[:, n:], p > 0)])

    def loss(theta: Array, data: Scores, frequencies: Array, options: Options) -> Array:
        couplings, biases = jnp.split(tidy(theta), [n], axis=1)
        biases = jnp.where(p > 0, biases, NEVER)
        fit = _log_pseudolikelihood(couplings, biases, data, frequencies, options.pseudocount)
        return options.l2 / 4 * inner(couplings, couplings) - fit

    floor, deviations = 100 * epsilon(p.dtype), _deviations(data, frequencies)
    variances = jnp.sum(p * deviations**2, axis=1) + floor
    scales = jnp.hstack([jnp.outer(variances, variances) + options.l2 / 2, p + floor])
    couplings, own = ORDINAL.parts(options.start)
    couplings = allowed(couplings, options)
    warm = jnp.where(own > NEVER / 2, own, 0) + _shift(couplings, data, frequencies)
    biases = jnp.where(jnp.any(couplings != 0), warm, log_where_possible(p))
    start, scales, fixed_l1 = stop_gradient((tidy(jnp.hstack([couplings, biases])), scales, l1))
    found = lbfgs(
        lambda theta: stop_gradient(jax.value_and_grad(loss)(theta, *frozen)),
        start,
        tol=frozen[2].tol,
        max_steps=_MAX_STEPS,
        preconditioner=Preconditioner(lambda _, gradient: tidy(gradient / scales)),
        l1=fixed_l1,
    )
    active = free if l1 is None else free & ((l1 == 0) | (found.x != 0))

    def stationarity(theta: Array) -> Array:
        moving = jnp.where(active, tidy(theta), 0)
        gradient = jax.grad(loss)(moving, *problem) + (0 if l1 is None else l1 * jnp.sign(found.x))
        return jnp.where(active, gradient, 0) + (theta - moving)

    theta = differentiable_minimum(stationarity, found.x) if options.traced else found.x
    couplings, biases = jnp.split(tidy(theta), [n], axis=1)
    own = biases - _shift(couplings, data, frequencies)
    return Estimate(couplings, own, found.residual <= options.tol, found.residual)


def _deviations(data: Scores, frequencies: Array) -> Float[Array, "n k"]:
    """Each level less its column's mean."""
    return data.values[None] - matmul(frequencies, data.values)[:, None]


def _shift(couplings: Array, data: Scores, frequencies: Array) -> Float[Array, "n k"]:
    """What the other columns add to each level's log-weight, at their means."""
    return jnp.outer(matmul(couplings, matmul(frequencies, data.values)), data.values)


def _log_pseudolikelihood(
    couplings: Array, biases: Array, data: Scores, frequencies: Array, pseudocount: Any = 0
) -> Array:
    deviations = _deviations(data, frequencies)[..., None]

    def chunk(states: Array, weights: Array) -> Array:
        x = data.indicators(states)
        local = matmul(couplings, jnp.sum(x * deviations, axis=1))
        logs = jax.nn.log_softmax(biases[..., None] + deviations * local[:, None], axis=1)
        target = (1 - pseudocount) * x + pseudocount * data.uniform[..., None]
        counted = target * (states.T > 0)[:, None] * weights[None, None]
        return inner(counted, jnp.where(counted > 0, logs, 0))

    return data.total(chunk) / data.weights.sum()


@eqx.filter_jit
def _score(couplings: Array, own: Array, train: Scores, test: Scores) -> tuple[Array]:
    frequencies = train.frequencies()
    biases = own + _shift(couplings, train, frequencies)
    return (_log_pseudolikelihood(couplings, biases, test, frequencies),)


@eqx.filter_jit
def _covariance(data: Any) -> tuple[Array]:
    deviations = _deviations(data, data.frequencies())[..., None]

    def gram(states: Array, weights: Array) -> Array:
        x = jnp.sum(data.indicators(states) * deviations, axis=1)
        return matmul(x * weights[None], x.T)

    return (data.total(gram) / data.weights.sum(),)
