"""The approximations that `infer` tries.

Each method runs as one compiled program, and its results are then processed in NumPy. Any other JAX
operation here would compile a separate small program.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PRNGKeyArray

from .._free_energy.base import AbstractFreeEnergy
from .._free_energy.bethe.free_energy import Bethe
from .._free_energy.bethe.tree_reweighted import WeightedBethe
from .._free_energy.conditioned import hubs
from .._free_energy.plefka import TAP, Weiss
from .._models.k_pairwise import potential_of
from .._models.model import AbstractModel
from .._sample.chains import explain_failure
from .._solve.solve import solve
from .._support.arrays import aligned
from ..units._base import are_categories, are_spins
from ..units._clamp import Clamp
from .minima import ranked
from .mixture import mixture
from .starts import solve_starts

STARTS = 8  # This many of the reference sampler's sets of replicas start in a mean-field mode.
_WORK = 2e6  # the multiplications allowed per step, summed over all starts or branches
_MESSAGE = 20  # the cost of one message, in multiplications
# A branch need not converge if the logarithm of its fraction of Z is below this.
_NEGLIGIBLE = math.log(1e-6)


class Question(NamedTuple):
    """The inference problem that was passed to `infer`: a model, a temperature and a clamp."""

    model: AbstractModel
    temperature: Array
    clamp: Clamp

    @property
    def work(self) -> int:
        """The approximate number of multiplications in one mean-field step."""
        return self.model.product_cost + self.model.fields.size

    @property
    def passes_messages(self) -> bool:
        """A flag that is true if message passing is affordable for this model.

        An operator that stores no list of edges would have to form its whole matrix.
        """
        is_dense = self.model.operator.couples_all_pairs
        return (self.model.fields.size**2 if is_dense else self.work) <= _WORK


class Inference(NamedTuple):
    """The estimate from one method, as NumPy arrays."""

    method: str
    means: np.ndarray
    marginals: np.ndarray
    log_z: float


def weiss_mixture(question: Question, key: PRNGKeyArray) -> tuple[list[Inference], float, Array]:
    """Find the minima of the Weiss free energy, and combine them into a mixture.

    Return a list with the mixture's estimate, a lower bound on log Z, and starting states for the
    sampler in the best modes. If no start converged, the list is empty and the bound is minus
    infinity.
    """
    figures, starts = _weiss_mixture(question, key)
    count, means, marginals, log_z, best_log_z = jax.device_get(figures)
    if not count:
        explain_failure(question.model, question.clamp)
        return [], -math.inf, starts
    found = Inference("mixture of weiss", means, marginals, float(log_z))
    return [found], float(max(log_z, best_log_z)), starts


@eqx.filter_jit
def _weiss_mixture(question: Question, key: PRNGKeyArray) -> tuple[tuple[Array, ...], Array]:
    model, temperature, clamp = question
    count = int(np.clip(_WORK / 8 / question.work, STARTS, 32))
    tried = ranked(solve_starts(model, Weiss(), key, count, temperature=temperature, clamp=clamp))
    mixed, logs = mixture(model, tried), tried.log_marginals
    weighted = aligned(mixed.weights, logs) * jnp.exp(logs)
    marginals = jnp.sum(jnp.where(aligned(tried.converged, logs), weighted, 0), axis=0)
    # If there are fewer modes than starts, the modes are reused cyclically.
    numbers = logs[jnp.arange(STARTS) % jnp.maximum(tried.count, 1)].argmax(axis=2)
    starts = model.state_table("infer").pick(numbers.T)
    return (tried.count, mixed.means, marginals, mixed.log_z, tried.log_z[0]), starts


def approximations(question: Question, sampled: Inference) -> Iterator[tuple[str, Callable]]:
    """Yield the remaining approximations that suit the model, cheapest first.

    Each item is a name and a function. The function returns a list that contains the estimate, or
    an empty list if the method did not converge.
    """
    model, (n, states) = question.model, sampled.marginals.shape
    if question.passes_messages and (model.is_pairwise or are_categories(model.units)):
        yield "bethe", lambda: solved(question, "bethe", _bethe(question))
        branches = min(64, _WORK / (_MESSAGE * question.work))
        if (k := min(int(math.log(branches + 1e-9, max(states, 2))), n)) > 0:
            name = f"bethe, conditioned on {k} units"
            yield name, functools.partial(conditioned, question, name, k, sampled)
    elif (are_spins(model.units) or model.is_pairwise) and potential_of(model) is None:
        yield "tap", functools.partial(solved, question, "tap", TAP())


def solved(question: Question, name: str, free_energy: AbstractFreeEnergy) -> list[Inference]:
    """Return a list with the estimate from one solve, or an empty list if it did not converge."""
    free = np.full(len(question.model.fields), -1, np.int32)
    converged, means, marginals, log_z = jax.device_get(_solve(question, free_energy, free))
    return [Inference(name, means, marginals, float(log_z))] if converged else []


def conditioned(question: Question, name: str, k: int, sampled: Inference) -> list[Inference]:
    """Return a list with the estimate of `Conditioned(Bethe(), k)`, or an empty list on failure.

    A branch is one joint state of the k conditioning units. The branches are solved one at a time,
    by the program that is already compiled for Bethe. If a branch that is not negligible fails to
    converge, the remaining branches are skipped.
    """
    units = np.asarray(hubs(question.model, question.temperature, question.clamp, k))
    bethe, branches = _bethe(question), []
    # A state that a clamp or an infinite field rules out has a sampled probability of exactly 0.
    for states in itertools.product(*(np.flatnonzero(p > 0) for p in sampled.marginals[units])):
        clamped = np.full(len(sampled.marginals), -1, np.int32)
        clamped[units] = states
        converged, *branch = jax.device_get(_solve(question, bethe, clamped))
        if converged:
            branches.append(branch)
        # The log Z of an impossible branch is NaN, so it fails this test and is skipped.
        elif branch[-1] > sampled.log_z + _NEGLIGIBLE:
            return []
    if not branches:
        return []
    means, marginals, logs = (np.array(x, float) for x in zip(*branches, strict=True))
    log_z = float(np.logaddexp.reduce(logs))
    means, marginals = (np.tensordot(np.exp(logs - log_z), x, 1) for x in (means, marginals))
    return [Inference(name, means, marginals, log_z)]


def _bethe(question: Question) -> AbstractFreeEnergy:
    """Return the Bethe free energy, in the form that reuses the upper bound's compiled program."""
    is_pairwise = question.model.is_pairwise
    return WeightedBethe.plain(question.model) if is_pairwise else Bethe()


@eqx.filter_jit
def _solve(
    question: Question, free_energy: AbstractFreeEnergy, numbers: Int[np.ndarray, " n"]
) -> tuple[Array, ...]:
    """Solve with each unit clamped to its state index in `numbers`, unless that index is -1."""
    (model, temperature, clamp), clamped = question, jnp.asarray(numbers)
    states = model.state_table("infer").pick(clamped)
    mask = aligned(clamped >= 0, states)
    clamp = Clamp(clamp.mask | mask, jnp.where(mask, states, clamp.values))
    steps = int(np.clip(100 * _WORK // question.work, 100, 1000))
    found = solve(model, free_energy, temperature=temperature, clamp=clamp, max_steps=steps)
    return found.converged, found.means, jnp.exp(found.log_marginals), found.log_z
