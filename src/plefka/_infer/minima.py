"""Models with many minima: annealing from many starts."""

import dataclasses
import operator
from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Int, PRNGKeyArray

from .._free_energy.base import AbstractFreeEnergy
from .._free_energy.plefka import Weiss
from .._models.model import AbstractModel, check_model
from .._solve.solution import Solution, conditions_of
from .._solve.status import Status
from .._support.arrays import concrete, is_concrete, unchecked
from .._support.checks import check_instance
from .starts import solve_starts

_SAME = 0.01  # two solutions whose means differ by no more are one

_STATUSES = [code for code in Status if code != Status.NOT_FOUND]  # that a start can end in


class Minima(Solution):
    """A batch of solutions from `minima`, with the highest log Z first. Index or iterate over it.

    Under a trace no size can depend on values, so the arrays keep a row for every start. The
    distinct solutions come first, and only they are `converged`.
    """

    # Every leaf has a row for each solution, so that `jax.tree.map` can pick one.
    _tally: Int[Array, "rows statuses"] = eqx.field(repr=False)
    _tally_if_empty: tuple[int, ...] = eqx.field(static=True, repr=False)

    __repr__ = Solution.__repr__

    @property
    def count(self) -> Int[Array, ""]:
        """The number of distinct solutions. Unlike `len`, it can be traced."""
        return jnp.sum(jnp.atleast_1d(self.converged), axis=-1)

    @property
    def left_out(self) -> dict[str, Int[Array, ""]]:
        """How many starts gave no new solution, for each reason: a `Status` name in lower case."""
        empty = self._tally_if_empty
        tally = jnp.asarray(empty) if empty else self._tally[..., 0, :]
        return {code.name.lower(): tally[..., code.value] for code in _STATUSES if code}

    def __len__(self) -> int:
        if not self._has_length():
            raise TypeError(
                "These minima are traced or batched, so their number is an array. Use .count."
            )
        return int(np.sum(self.converged))

    def __bool__(self) -> bool:
        return not self._has_length() or len(self) > 0

    def __iter__(self) -> Iterator[Solution]:
        return (self[k] for k in range(len(self)))

    def __getitem__(self, index: Any) -> Solution:
        if self._has_length() and is_concrete(index):
            try:
                index = np.arange(len(self))[index]
            except IndexError as error:
                reasons = {name: int(count) for name, count in self.left_out.items() if count}
                raise IndexError(
                    f"There are {len(self)} minima, and none at {index!r}. Left out: {reasons}."
                ) from error
        return jax.tree.map(operator.itemgetter(index), Solution(*_parts(self)))

    def _has_length(self) -> bool:
        return self.status.ndim == 1 and is_concrete(self.status)


def minima(
    model: AbstractModel,
    free_energy: AbstractFreeEnergy | None = None,
    *,
    key: PRNGKeyArray | None = None,
    n_starts: int = 64,
    temperature: ArrayLike = 1.0,
    clamp: tuple[ArrayLike, ArrayLike] | None = None,
    max_steps: ArrayLike = 1000,
) -> Minima:
    """The distinct converged solutions from many starts, with the highest log Z first.

    Most starts are random, and annealed under Weiss from a temperature of their own. Each is solved
    under `free_energy`, which is `Weiss()` by default. The best is `found[0]`, and there is none if
    none converged. It works under `jit`, `vmap` and derivatives. `key` is fixed by default, and the
    other arguments are those of `solve`.
    """
    free_energy = Weiss() if free_energy is None else free_energy
    key = jax.random.key(0) if key is None else key
    options: Any = {"temperature": temperature, "clamp": clamp, "max_steps": max_steps}
    return distinct(solve_starts(model, free_energy, key, n_starts, **options))


def distinct(solutions: Solution) -> Minima:
    """The converged members of a batch, each once; and under a trace, the others after them."""
    ordered = ranked(solutions)
    if (status := concrete(ordered.status)) is None:
        return ordered
    count = np.sum(status == Status.CONVERGED)

    def first(x: Array) -> Array:  # on the host, no new length is compiled for
        return jax.device_put(np.asarray(x)[:count]) if is_concrete(x) else x[:count]

    kept = jax.tree.map(first, ordered)
    return (
        kept
        if count
        else unchecked(Minima, *_parts(kept), kept._tally, tuple(ordered._tally[0].tolist()))
    )


@jax.jit
def ranked(solutions: Solution) -> Minima:
    """The same with a row for every member."""
    means, log_z = jax.lax.stop_gradient((solutions.means, solutions.log_z))

    def keep_best(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        waiting, kept = carry
        best = jnp.argmax(jnp.where(waiting, log_z, -jnp.inf))
        distances = jnp.max(jnp.abs(means - means[best][None]), axis=range(1, means.ndim))
        return waiting & (distances > _SAME), kept.at[best].set(True)

    start = (solutions.converged, solutions.converged & False)
    _, kept = jax.lax.while_loop(lambda carry: carry[0].any(), keep_best, start)
    status = jnp.where(solutions.converged & ~kept, Status.DUPLICATE.value, solutions.status)
    order = jnp.argsort(jnp.where(kept, -log_z, jnp.inf), stable=True)
    ordered = jax.tree.map(lambda x: x[order], eqx.tree_at(lambda x: x.status, solutions, status))
    tally = jnp.bincount(status, length=len(_STATUSES))
    return unchecked(
        Minima, *_parts(ordered), jnp.broadcast_to(tally, (len(status), len(_STATUSES))), ()
    )


def _parts(solution: Solution) -> list[Any]:
    return [getattr(solution, field.name) for field in dataclasses.fields(Solution)]


def check_solutions(model: AbstractModel, solutions: Solution) -> None:
    """Refuse what is not one solution of this model's shape, or one batch of them."""
    check_model(model, values=True)
    check_instance(solutions, Solution, "solutions", "plefka.minima(model)")
    shape = model.fields.shape
    if solutions.means.shape[-len(shape) :] != shape or solutions.means.size == 0:
        raise ValueError(
            f"The solutions' means have shape {solutions.means.shape}. Pass at least one solution "
            f"of this model, which has {shape[0]} spins; if none converged, use Weiss."
        )
    sides = concrete(conditions_of(solutions)[1].values)
    if sides is not None and np.any(sides.reshape(-1, *shape) != sides.reshape(-1, *shape)[:1]):
        raise ValueError("The solutions have different clamps. Take each of them on its own.")
