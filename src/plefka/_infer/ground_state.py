"""The likeliest state."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, PRNGKeyArray, Shaped

from .._models.clamp import IMPOSSIBLE, as_clamp
from .._models.model import AbstractModel, check_model
from .._sample.annealing import best_state
from .._solve.solution import Solution, conditions_of
from .._support.arrays import concrete
from .._support.checks import check_key
from ..units._clamp import Clamp
from .minima import check_solutions


def ground_state(
    model: AbstractModel,
    solutions: Solution | None = None,
    *,
    key: PRNGKeyArray | None = None,
    clamp: tuple[ArrayLike, ArrayLike] | None = None,
) -> Shaped[Array, " n"]:
    """The state with the highest `model.log_weight`.

    It is exact wherever variable elimination takes under about half a minute. Otherwise it is the
    best of 64 annealed chains, relaxed until no change of one unit helps, and is not proven.

    Args:
        model: A model whose units have a list of states.
        solutions: A solution, or a batch such as `minima` gives. Their clamp is kept, and the
            result is no worse than any that they round to.
        key: For annealing; fixed by default.
        clamp: `(mask, values)`, as in `solve`, in place of that of the solutions.
    """
    check_model(model, values=True)
    check_key(key := jax.random.key(0) if key is None else key)
    held, guesses = as_clamp(clamp, model), None
    if solutions is not None:
        check_solutions(model, solutions)
        table, shape = model.state_table("ground_state"), model.fields.shape
        means, *own = (
            x.reshape(-1, *shape) for x in (solutions.means, *conditions_of(solutions)[1])
        )
        guesses = table.pick(table.nearest(jnp.moveaxis(means, 0, -1)))
        held = Clamp(*(x[0] for x in own)) if clamp is None else held
    state, allowed, proven = best_state(model, held, key, guesses)
    if concrete(allowed) is not None and not allowed:
        found = "Annealing found no state that the zeros allow. Check them, and the clamp."
        raise ValueError(IMPOSSIBLE if proven else found)
    return state
