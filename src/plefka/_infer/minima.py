"""The search for many local minima of a free energy, by annealing from many starts."""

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

_SAME = 0.01  # Two solutions count as the same if no mean differs by more than this.

# These are the statuses that a start can end with.
_STATUSES = [code for code in Status if code != Status.NOT_FOUND]


class Minima(Solution):
    """The result of `minima`: a batch of distinct solutions, with the highest log Z first.

    Indexing gives a `Solution`, so `found[0]` is the best solution. You can also iterate over the
    batch and take its `len`. Each array has one row per solution, except for `count` and
    `left_out`.

    Under `jit` or `vmap`, shapes cannot depend on values, so the arrays keep a row for every start.
    The first `count` rows are then the distinct solutions, and `converged` is false in all other
    rows.

    Attributes:
        means: The mean of each unit in each solution.
        log_z: Each solution's estimate of log Z, in nats, which is minus its free energy.
        local_fields: The local fields of each solution, divided by the temperature.
        log_marginals: The log-probability of each state of each unit, in each solution.
        status: A `Status` code for each row.
        converged: True for each row that is a distinct, converged solution.
        invalid_input: An `InvalidInput` code for each row, which says which input was invalid, if
            any.
        steps: The number of solver steps that each solution took after annealing.
        residual: The final residual of each solution, as in `Solution`.
        history: Always None, because `minima` does not record the steps.
        count: The number of distinct solutions.
        left_out: A dictionary that counts the starts that gave no new solution, by reason.
    """

    # Every leaf has a row for each solution, so that `jax.tree.map` can select a solution.
    _tally: Int[Array, "rows statuses"] = eqx.field(repr=False)
    _tally_if_empty: tuple[int, ...] = eqx.field(static=True, repr=False)

    __repr__ = Solution.__repr__

    @property
    def count(self) -> Int[Array, ""]:
        """The number of distinct solutions. Unlike `len`, it also works under `jit` and `vmap`."""
        return jnp.sum(jnp.atleast_1d(self.converged), axis=-1)

    @property
    def left_out(self) -> dict[str, Int[Array, ""]]:
        """The number of starts that gave no new solution, for each reason.

        The keys are the names of `Status` codes in lower case, such as "duplicate".
        """
        empty = self._tally_if_empty
        tally = jnp.asarray(empty) if empty else self._tally[..., 0, :]
        return {code.name.lower(): tally[..., code.value] for code in _STATUSES if code}

    def __len__(self) -> int:
        if not self._has_length():
            raise TypeError(
                "These minima are traced or batched, so they have no fixed length. Use .count, "
                "which gives their number as an array."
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
                    f"The index {index!r} is out of range for {len(self)} minima. The other starts "
                    f"were left out for these reasons: {reasons}."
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
    """Find the distinct local minima of a free energy, by solving from many starts.

    Most starting points are random, and are annealed with naive mean field (`Weiss`), each from a
    different temperature. If `n_starts` is at least 2, one of them is replaced by the default
    starting point of `solve`. If it is at least 8, two more are ordered states, such as all spins
    up and all spins down. `free_energy` is then minimised from each starting point. Two solutions
    count as the same if none of their means differ by more than 0.01.

    The function works under `jit`, `vmap` and differentiation.

    Args:
        model: The model, such as an `Ising`.
        free_energy: The approximation to minimise, `Weiss()` by default.
        key: The random key for the starts. By default a fixed key is used.
        n_starts: The number of starts.
        temperature: The temperature T > 0, by which the log-weight is divided.
        clamp: A pair `(mask, values)` that fixes the units where `mask` is true, as in `solve`.
        max_steps: The maximum number of solver steps for each start.

    Returns:
        A `Minima` with the distinct converged solutions, the highest log Z first. It is empty if no
            start converged.

    Examples:
        A ferromagnet in a weak field has two minima, and the better one follows the field.

        >>> model = pf.Ising(0.5 * (1 - jnp.eye(4)), jnp.full(4, 0.1))
        >>> for solution in pf.minima(model, n_starts=8):
        ...     print(f"magnetisation {solution.means[0]:.2f}")
        magnetisation 0.89
        magnetisation -0.80
    """
    free_energy = Weiss() if free_energy is None else free_energy
    key = jax.random.key(0) if key is None else key
    options: Any = {"temperature": temperature, "clamp": clamp, "max_steps": max_steps}
    return distinct(solve_starts(model, free_energy, key, n_starts, **options))


def distinct(solutions: Solution) -> Minima:
    """Return the distinct converged solutions in a batch, with the highest log Z first.

    If the batch is traced, the other members are kept, and follow those solutions.
    """
    ordered = ranked(solutions)
    if (status := concrete(ordered.status)) is None:
        return ordered
    count = np.sum(status == Status.CONVERGED)

    # Slicing in NumPy avoids compiling a program for each new length.
    def first(x: Array) -> Array:
        return jax.device_put(np.asarray(x)[:count]) if is_concrete(x) else x[:count]

    kept = jax.tree.map(first, ordered)
    return (
        kept
        if count
        else unchecked(Minima, *_parts(kept), kept._tally, tuple(ordered._tally[0].tolist()))
    )


@jax.jit
def ranked(solutions: Solution) -> Minima:
    """Sort a batch so that its distinct converged solutions come first, by decreasing log Z.

    Every member keeps a row, and a repeated solution gets the status `DUPLICATE`.
    """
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
    """Raise an error unless `solutions` is a solution, or a batch, that fits this model.

    All the solutions in a batch must have the same clamp.
    """
    check_model(model, values=True)
    check_instance(solutions, Solution, "solutions", "plefka.minima(model)")
    shape = model.fields.shape
    if solutions.means.shape[-len(shape) :] != shape or solutions.means.size == 0:
        raise ValueError(
            f"The solutions' means have shape {solutions.means.shape}. Pass at least one solution "
            f"of this model, which has {shape[0]} units. If no start converged, find solutions "
            "with the Weiss free energy."
        )
    sides = concrete(conditions_of(solutions)[1].values)
    if sides is not None and np.any(sides.reshape(-1, *shape) != sides.reshape(-1, *shape)[:1]):
        raise ValueError(
            "The solutions have different clamps. Make a separate call for each clamp."
        )
