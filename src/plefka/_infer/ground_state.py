"""The likeliest state."""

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
    """The state with the highest `model.log_weight`.

    It is exact wherever variable elimination takes under about half a minute. Otherwise, or if
    `n_sweeps` or `n_restarts` is given, it is found by simulated annealing, and is not proven. Each
    restart is cooled from a random state, and then relaxed until no change of one unit helps.

    Args:
        model: A model whose units have a list of states.
        solutions: A solution, or a batch such as `minima` gives. Their clamp is kept, and the
            result is no worse than any that they round to.
        key: For annealing; fixed by default.
        clamp: `(mask, values)`, as in `solve`, in place of that of the solutions.
        n_sweeps: How often each restart updates each unit. By default it is between 100 and 3,000,
            with fewer for a larger model. Another value compiles nothing new.
        n_restarts: The number of independent restarts, 64 by default. A larger number is rounded
            up to whole batches of 64, which run side by side on the cores of a CPU.
    """
    check_model(model, values=True)
    check_key(key := jax.random.key(0) if key is None else key)
    n_restarts = None if n_restarts is None else check_count(n_restarts, "n_restarts")
    n_sweeps = None if n_sweeps is None else check_count(n_sweeps, "n_sweeps")
    if (n_sweeps or 0) > MAX_SWEEPS:
        raise ValueError(f"n_sweeps is {n_sweeps:,}, but can be at most {MAX_SWEEPS:,}.")
    held, guesses = as_clamp(clamp, model), None
    if solutions is not None:
        check_solutions(model, solutions)
        table, shape = model.state_table("ground_state"), model.fields.shape
        means, *own = (
            x.reshape(-1, *shape) for x in (solutions.means, *conditions_of(solutions)[1])
        )
        guesses = table.pick(table.nearest(jnp.moveaxis(means, 0, -1)))
        held = Clamp(*(x[0] for x in own)) if clamp is None else held
    with listening():
        best = best_state(model, held, key, guesses, n_sweeps=n_sweeps, n_restarts=n_restarts)
    if concrete(best.is_allowed) is not None and not best.is_allowed:
        found = "Annealing found no state that the zeros allow. Check them, and the clamp."
        raise ValueError(IMPOSSIBLE if best.is_exact else found)
    return best.state
