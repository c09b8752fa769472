"""The public function that finds the most probable state of a model."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, PRNGKeyArray, Shaped

from .._models.clamp import IMPOSSIBLE, as_clamp
from .._models.model import AbstractModel, check_model
from .._sample.annealing import MAX_SWEEPS, best_state
from .._solve.solution import Solution, conditions_of
from .._support.arrays import concrete
from .._support.checks import check_count, check_key
from .._support.progress import listening
from ..units._clamp import Clamp
from .minima import check_solutions


def ground_state(
    model: AbstractModel,
    solutions: Solution | None = None,
    *,
    key: PRNGKeyArray | None = None,
    clamp: tuple[ArrayLike, ArrayLike] | None = None,
    n_sweeps: int | None = None,
    n_restarts: int | None = None,
) -> Shaped[Array, " n"]:
    """Find the most probable state of a model, which has the highest `model.log_weight`.

    The result is exact if variable elimination takes less than about half a minute. Otherwise, or
    if `n_sweeps` or `n_restarts` is given, the state is found by simulated annealing and is not
    proven to be optimal. Each restart cools a random state, and then changes one unit at a time
    until no such change raises the log-weight.

    Args:
        model: A model whose units have a finite list of states, such as spins or categories.
        solutions: A `Solution`, or a batch of them such as `minima` returns. The result is at least
            as probable as each solution rounded to its nearest state, and keeps the units that were
            clamped in the solutions at their clamped values.
        key: The random key for annealing. By default a fixed key is used.
        clamp: A pair `(mask, values)` that fixes the units where `mask` is true, as in `solve`. It
            replaces the clamp of `solutions`.
        n_sweeps: The number of sweeps per restart, where a sweep updates each unit once. The
            default is between 100 and 3,000, with fewer for a larger model. Changing it does not
            recompile.
        n_restarts: The number of independent restarts, 64 by default. A number above 64 is rounded
            up to whole batches of 64, which run in parallel on the cores of a CPU.

    Returns:
        The best state that was found, with one entry per unit.

    Raises:
        ValueError: If no state with non-zero probability was found.

    Examples:
        The field favours +1 for the first spin, and the coupling favours opposite spins.

        >>> model = pf.Ising(jnp.array([[0.0, -1.0], [-1.0, 0.0]]), jnp.array([0.5, 0.0]))
        >>> pf.ground_state(model).tolist()
        [1.0, -1.0]
    """
    check_model(model, values=True)
    check_key(key := jax.random.key(0) if key is None else key)
    n_restarts = None if n_restarts is None else check_count(n_restarts, "n_restarts")
    n_sweeps = None if n_sweeps is None else check_count(n_sweeps, "n_sweeps")
    if (n_sweeps or 0) > MAX_SWEEPS:
        raise ValueError(f"n_sweeps is {n_sweeps:,}, but can be at most {MAX_SWEEPS:,}.")
    clamped, guesses = as_clamp(clamp, model), None
    if solutions is not None:
        check_solutions(model, solutions)
        table, shape = model.state_table("ground_state"), model.fields.shape
        means, *clamps = (
            x.reshape(-1, *shape) for x in (solutions.means, *conditions_of(solutions)[1])
        )
        guesses = table.pick(table.nearest(jnp.moveaxis(means, 0, -1)))
        clamped = Clamp(*(x[0] for x in clamps)) if clamp is None else clamped
    with listening():
        best = best_state(model, clamped, key, guesses, n_sweeps=n_sweeps, n_restarts=n_restarts)
    if concrete(best.is_allowed) is not None and not best.is_allowed:
        found = (
            "Annealing found no state with non-zero probability. Check that the clamp and the zero "
            "entries of the factors allow some state."
        )
        raise ValueError(IMPOSSIBLE if best.is_exact else found)
    return best.state
