"""The combination of several mean-field solutions into one mixture distribution."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._fixed_point.implicit import finite_part, nan_unless
from .._models.model import AbstractModel
from .._solve.solution import Solution, conditions_of
from .._support.arrays import aligned, concrete
from .._support.summary import batch_of, span, summary
from ..units._clamp import NEVER, Clamp
from .minima import check_solutions


class Mixture(eqx.Module):
    """The result of `mixture`: the means and log Z of a weighted mixture of solutions.

    Attributes:
        means: The mean of each unit under the mixture, with the same shape as `model.fields`.
        log_z: The estimate of log Z, in nats. It is a lower bound if the solutions are minima of
            `Weiss`.
        weights: The weight of each solution in the mixture. The weights sum to 1, and a solution
            that did not converge has weight zero.
    """

    means: Float[Array, " n *q"]
    log_z: Float[Array, ""]
    weights: Float[Array, " solutions"]

    @summary
    def __repr__(self) -> str:
        return (
            f"{batch_of(self.log_z.shape)}log Z {span(self.log_z)}, means {span(self.means)}, "
            f"weights {span(self.weights)}"
        )


def mixture(model: AbstractModel, solutions: Solution) -> Mixture:
    """Combine several solutions of a model into one estimate of the means and of log Z.

    Each solution describes one mode of the distribution, and is weighted by its estimate of Z.
    Solutions that overlap share their weight, so a repeated solution counts only once. The function
    works under `jit`, `vmap` and differentiation.

    Args:
        model: The model that the solutions come from.
        solutions: A batch of solutions at the same temperature and clamp, such as `minima` returns,
            or a single `Solution`.

    Returns:
        A `Mixture` with the means, log Z and the weight of each solution.

    Raises:
        ValueError: If no solution has converged, or if their temperatures differ. Under `jit` or
            `vmap`, the result is NaN instead.
    """
    check_solutions(model, solutions)
    if (converged := concrete(solutions.converged)) is not None and not converged.any():
        raise ValueError(
            "No solution has converged. Use minima with the Weiss free energy, which always has a "
            "minimum."
        )
    if (known := concrete(conditions_of(solutions)[0])) is not None and np.ptp(known) > 0:
        raise ValueError(
            "The solutions have different temperatures. Call mixture once for each temperature."
        )
    if solutions.status.ndim == 0:
        solutions = jax.tree.map(lambda x: jnp.asarray(x)[None], solutions)
    return _mixture(model, solutions)


@eqx.filter_jit
def _mixture(model: AbstractModel, solutions: Solution) -> Mixture:
    used, (temperatures, clamps) = solutions.converged, conditions_of(solutions)
    beta, clamp = model.beta / temperatures[0], Clamp(*(x[0] for x in clamps))
    log_z, means, local = (
        jnp.where(aligned(used, x), finite_part(x), 0)
        for x in (solutions.log_z, solutions.means, solutions.local_fields)
    )

    def sums(local: Array) -> Array:
        return model.units.clamped_log_partitions(clamp.free(local), beta, clamp)

    # The Bhattacharyya overlaps between components give a lower bound on the entropy of a mixture
    # (Kolchinsky and Tracey 2017).
    def overlaps(row: tuple[Array, Array]) -> Array:
        middles = jax.vmap(sums)((local + row[0][None]) / 2)
        return jnp.sum(middles - (log_partitions + row[1][None]) / 2, axis=1)

    log_partitions = jax.vmap(sums)(local)
    logs = jax.lax.map(overlaps, (local, log_partitions))

    def crowding(logits: Array) -> Array:
        return jax.nn.logsumexp(logs + jnp.where(used, logits, NEVER)[None], axis=1)

    logits = jax.nn.log_softmax(jnp.where(used, log_z - crowding(0 * log_z), NEVER))
    weights = jnp.exp(logits)
    total = jnp.sum(jnp.where(used, weights * (log_z - crowding(logits)), 0))
    figures = (jnp.sum(aligned(weights, means) * means, axis=0), total, weights)
    return Mixture(
        *(nan_unless(used.any() & jnp.all(temperatures == temperatures[0]), x) for x in figures)
    )
