"""Upper bounds on log Z, for `infer`."""

import math

import equinox as eqx
import jax
from jaxtyping import Array

from .._free_energy.bethe.free_energy import Bethe
from .._free_energy.bethe.tree_reweighted import WeightedBethe
from .._sample.chains import clamped_chains
from .._solve.setting import Setting, prepare
from .._support.arrays import epsilon
from .estimates import Inference, Question, solved


def upper_bound(question: Question, quick: bool) -> tuple[float, list[Inference]]:
    """Return an upper bound on log Z, and the tree-reweighted estimate if there is one.

    The simple bound is the sum of the maxima of the terms in the log-weight. The tree-reweighted
    bound is tighter, but needs a solve, which is skipped if `quick` is true. For a pairwise model
    that is too large for message passing, the bound is infinite.
    """
    is_pairwise, found = question.model.is_pairwise, []
    if is_pairwise and not question.passes_messages:
        return math.inf, []
    if is_pairwise and not quick:
        found = solved(question, "tree-reweighted", jax.device_get(_tree_reweighted(question)))
    upper = min([float(_simple_bound(question)), *(x.log_z for x in found)])
    return upper + rounding(question, upper), found


def rounding(question: Question, log_z: float) -> float:
    """Return how far a bound on log Z must be widened to allow for rounding errors."""
    return 100 * epsilon(question.temperature.dtype) * (abs(log_z) + question.model.fields.size)


@eqx.filter_jit
def _tree_reweighted(question: Question) -> WeightedBethe:
    (model, setting), _ = prepare(question.model, Setting(Bethe(), *question[1:]))
    return WeightedBethe.of_trees(model, setting.clamp)


@eqx.filter_jit
def _simple_bound(question: Question) -> Array:
    chains = clamped_chains(question.model, question.clamp)[0]
    model = chains.model.scaled(1 / question.temperature)
    units = model.units.clamped_log_partitions(model.fields, model.beta, chains.clamp).sum()
    return (
        units
        + model.operator.highest_log_weight(model.fields, model.state_table("infer"))
        + model.offset
    )
