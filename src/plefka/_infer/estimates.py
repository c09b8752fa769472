"""The approximations and bounds that `infer` tries."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from .._free_energy.base import AbstractFreeEnergy
from .._free_energy.bethe import Bethe
from .._free_energy.conditioned import Conditioned
from .._free_energy.plefka import TAP, Weiss
from .._free_energy.tree_reweighted import TreeReweighted
from .._models.base import AbstractModel, system_of
from .._models.system import System
from .._sample.chains import explain_failure, held_chains
from .._solve.solve import solve
from .._support.arrays import epsilon
from ..units._clamp import Clamp
from .minima import ranked
from .mixture import mixture
from .starts import solve_starts

STARTS = 8  # of the sampler's ladders that begin in a valley
_WORK = 2e6  # multiplications of a step, over all starts or branches
_MESSAGE = 20  # so many multiplications cost as much as a message


class Question(NamedTuple):
    """What is asked."""

    model: AbstractModel
    temperature: Array
    clamp: Clamp

    @property
    def options(self) -> dict[str, Any]:
        return {"temperature": self.temperature, "clamp": self.clamp}

    @property
    def work(self) -> int:
        return system_of(self.model).links.size + self.model.fields.size


class Estimate(NamedTuple):
    """One method's answer, on the host."""

    method: str
    marginals: np.ndarray
    log_z: float


def valleys(question: Question, key: PRNGKeyArray) -> tuple[list[Estimate], float, Array]:
    """The mixture of Weiss's minima if there are any, its lower bound, and states in the best."""
    model, count = question.model, int(np.clip(_WORK / 8 / question.work, STARTS, 32))
    tried = ranked(solve_starts(model, Weiss(), key, count, **question.options))
    if not (converged := np.asarray(tried.converged)).any():
        explain_failure(model, question.clamp)
    logs = np.asarray(tried.log_marginals)
    # Where no valley is left, a ladder starts in one of the others.
    numbers = logs.argmax(axis=2)[np.arange(STARTS) % max(converged.sum(), 1)]
    starts = system_of(model).law.listed("infer").pick(jnp.asarray(numbers.T))
    if not converged.any():
        return [], -math.inf, starts
    mixed = mixture(model, tried)
    marginals = np.tensordot(np.asarray(mixed.weights)[converged], np.exp(logs[converged]), 1)
    lower = max(float(mixed.log_z), float(np.asarray(tried.log_z)[0]))
    found = Estimate("mixture of weiss", marginals, float(mixed.log_z))
    return [found], lower - rounding(question, lower), starts


def upper_bound(question: Question, quick: bool) -> tuple[float, list[Estimate]]:
    """The sum of each term's maximum, or the tree-reweighted bound if that is reached."""
    system, found = system_of(question.model), []
    has_tables = not system.links.is_pairwise or _passes_messages(question)
    upper = (
        float(_ceiling(system, question.temperature, question.clamp)) if has_tables else math.inf
    )
    if system.links.is_pairwise and has_tables and not quick:
        found = _solved(question, "tree-reweighted", TreeReweighted())
    upper = min([upper, *(x.log_z for x in found)])
    return upper + rounding(question, upper), found


def candidates(question: Question) -> Iterator[tuple[str, Callable[[], list[Estimate]]]]:
    """The approximations that suit the model, each with a function that runs it."""
    system = system_of(question.model)
    ways: dict[str, AbstractFreeEnergy] = {}
    if _passes_messages(question) and (system.links.is_pairwise or system.law.is_categorical):
        n, states = jax.eval_shape(system.law.table).log_weights.shape
        branches = min(64, _WORK / (_MESSAGE * question.work))
        k = min(int(math.log(branches + 1e-9, max(states, 2))), n)
        ways |= {f"bethe, conditioned on {k} units": Conditioned(Bethe(), k)} if k > 0 else {}
        ways["bethe"] = Bethe()
    elif system.law.is_spin or system.links.is_pairwise:
        ways["tap"] = TAP()
    for name, free_energy in ways.items():
        yield name, lambda name=name, x=free_energy: _solved(question, name, x)  # type: ignore[misc]


def rounding(question: Question, log_z: float) -> float:
    """What a bound is widened by."""
    return 100 * epsilon(question.temperature.dtype) * (abs(log_z) + question.model.fields.size)


def _passes_messages(question: Question) -> bool:
    """Whether that is cheap. An operator with no edges would have to form its matrix."""
    links, size = system_of(question.model).links, question.model.fields.size
    return (size**2 if links.stores_zeros else question.work) <= _WORK


def _solved(question: Question, name: str, free_energy: AbstractFreeEnergy) -> list[Estimate]:
    steps = int(np.clip(100 * _WORK // question.work, 100, 1000))
    found = solve(question.model, free_energy, max_steps=steps, **question.options)
    estimate = Estimate(name, np.exp(found.log_marginals), float(found.log_z))
    return [estimate] if found.converged else []


@eqx.filter_jit
def _ceiling(system: System, temperature: Array, clamp: Clamp) -> Array:
    chains = held_chains(system, clamp)[0]
    system = chains.system.scaled(1 / temperature)
    alone = system.law.clamped_log_partition(system.fields, chains.clamp).sum() + system.offset
    return alone + system.links.ceiling(system.fields, system.law.listed("infer"))
