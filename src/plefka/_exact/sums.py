"""Exact log Z, means and covariance of a clamped model whose fields are finite."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._models.clamp import conditioned
from .._models.model import AbstractModel
from .._support.device import sized
from ..units._base import are_spins
from ..units._clamp import NEVER, Clamp
from ..units._table import StateTable
from . import elimination
from .enumeration import MAX_SPINS, check_enumerable, exact_moments, log_odds, too_wide_message
from .program import EliminationProgram

MAX_STATES = 2**26
_CELLS, _MORE_CELLS = 2**18, 2**22  # the number of array entries per chunk
# If enumeration takes fewer seconds than this, it is not worth searching for an elimination order.
_QUICK = 2e-3


class Sums(NamedTuple):
    """The exact sums of a model. `covariance` and `logits` are computed only when called."""

    log_z: Float[Array, ""]  # at most NEVER / 2 if no state is possible
    means: Array
    covariance: Callable[[], Array]
    # The logits of the marginals stay precise even where a mean saturates.
    logits: Callable[[], Array]


class Listed(NamedTuple):
    """The units whose states are enumerated, and the layer that is summed out in closed form.

    Attributes:
        part: The units that are enumerated.
        table: The states of those units.
        rest: The layer of the remaining units, which are independent given `part`, or None.
    """

    part: slice
    table: StateTable
    rest: slice | None = None

    @property
    def log2_states(self) -> float:
        n, k = self.table.log_weights.shape
        return n * math.log2(k)

    def digits(self, numbers: Array) -> Array:
        """Decode the numbers of joint states into columns of state indices, one row per unit."""
        n, k = self.table.log_weights.shape
        places = jnp.asarray([k**place for place in range(n)], jnp.int32)
        return jax.lax.rem(jax.lax.div(numbers[None], places[:, None]), jnp.int32(k))


def listed_part(model: AbstractModel) -> Listed | None:
    """Choose the units to enumerate so that the fewest states are visited.

    Return None if every choice includes units that have no finite list of states.
    """
    ways: list[Any] = [
        (slice(0, rest.start) if rest.start else slice(rest.stop, len(model.fields)), rest)
        for rest in model.operator.independent_layers
    ] or [(slice(None), None)]
    tables = [
        (part, model.units.state_table(model.fields, model.beta, part), rest) for part, rest in ways
    ]
    found = [Listed(part, table, rest) for part, table, rest in tables if table is not None]
    return min(found, key=lambda listed: listed.log2_states, default=None)


def enumeration_seconds(model: AbstractModel) -> float:
    """Estimate the seconds that enumeration takes on a CPU, or infinity if it is not allowed."""
    if _is_one_table(model):
        return 3e-9 * 2.0 ** len(model.fields) if len(model.fields) <= MAX_SPINS else math.inf
    found: list[Any] = []
    jax.eval_shape(lambda: found.append(getattr(listed_part(model), "log2_states", math.inf)))
    cells = 10 * model.fields.size + model.product_cost / (8 if model.is_pairwise else 1)
    return 1e-9 * cells * 2 ** found[0] if found[0] <= math.log2(MAX_STATES) else math.inf


def cheapest(model: AbstractModel, clamp: Clamp | None) -> tuple[EliminationProgram | None, float]:
    """Return an elimination program, or None if enumeration is faster, and the time in seconds.

    The time is an estimate for the faster method. It is infinite if neither method is feasible.
    """
    seconds = enumeration_seconds(model)
    limit = min(seconds / elimination.SECONDS_PER_ENTRY, elimination.MAX_ENTRIES)
    program = elimination.plan(model, clamp, limit) if seconds > _QUICK else None
    if program is None or program.work * elimination.SECONDS_PER_ENTRY > seconds:
        return None, seconds
    return program, program.work * elimination.SECONDS_PER_ENTRY


def exact_sums(
    model: AbstractModel, clamp: Clamp, program: EliminationProgram | None = None
) -> Sums:
    """Compute the exact sums by elimination if a program is given, and otherwise by enumeration."""
    if program is None and _is_one_table(model):
        check_enumerable(len(model.fields), instead=too_wide_message())
        rest = conditioned(model, clamp)
        log_z, means, matrix = exact_moments(rest)
        is_clamped = clamp.mask[:, None] | clamp.mask[None]

        def odds() -> Array:
            return jnp.outer(log_odds(rest), jnp.array([-0.5, 0.5], means.dtype))

        return Sums(log_z, clamp.impose(means), lambda: jnp.where(is_clamped, 0, matrix), odds)

    def in_fields(fields: Array) -> tuple[Array, Array, Array | None]:
        if program is None:
            value = jax.value_and_grad(lambda x: _log_partition(model.replace(fields=x), clamp))
            return *value(fields), None
        log_z, p = elimination.marginals(program, model.replace(fields=fields), clamp)
        return log_z, model.state_table("Exact").average(p), p

    def covariance() -> Array:
        shape, push = means.shape, jax.linearize(lambda x: in_fields(x)[1], model.fields)[1]
        basis = jnp.eye(means.size, dtype=means.dtype).reshape(-1, *shape)
        rows = jax.lax.map(lambda y: clamp.free(push(clamp.free(y))).ravel(), basis, batch_size=16)
        return ((rows + rows.T) / 2).reshape(2 * shape)

    def logits() -> Array:
        table, found = model.state_table("log_marginals"), means if p is None else p
        if p is None and table.states is not None:
            found = jax.grad(lambda x: _log_partition(model, clamp, x))(0 * table.log_weights)
        return jnp.log(jnp.maximum(found, jnp.finfo(found.dtype).tiny))

    log_z, means, p = in_fields(model.fields)
    return Sums(log_z, clamp.impose(means), covariance, logits)


def _is_one_table(model: AbstractModel) -> bool:
    """Return whether `enumeration.py` should sum the model: pairwise spins, but not an RBM."""
    is_rbm = len(model.operator.stored_layers) == 1
    return are_spins(model.units) and model.is_pairwise and not is_rbm


def log_weights(
    model: AbstractModel, clamp: Clamp, listed: Listed, digits: Array, bonus: Array | None = None
) -> Float[Array, " count"]:
    """Return the log-weight of each column of `digits`, with the remaining layer summed out.

    The result omits the constant `_heights` and the model's offset. `bonus`, of shape
    `(n, states)`, is added to the log-weight of each unit's state, so that the gradient of log Z
    with respect to `bonus` gives the marginals.
    """
    part, table, rest = listed
    unary = _unary_log_weights(model, clamp, listed) - _heights(model, clamp, listed)[:, None]
    unary += 0 if bonus is None else bonus[part]
    chosen = table.indicators(digits)
    columns, total = table.average(chosen), jnp.sum(unary[..., None] * chosen, axis=(0, 1))
    if rest is None:
        return total + model.operator.state_log_weight(columns, model.fields.ndim)

    weight, inputs = model.operator.given_others(rest, columns)
    total += weight
    padding = [(rest.start, len(model.fields) - rest.stop)] + [(0, 0)] * (inputs.ndim - 1)
    local = jnp.pad(inputs, padding) + model.fields[..., None]
    if bonus is None:
        sums = jax.vmap(model.units.clamped_log_partitions, (-1, None, None), -1)(
            local, model.beta, clamp
        )
    else:
        logits = model.state_table("log_marginals").within(clamp).logits(local)
        sums = jax.nn.logsumexp(logits + bonus[..., None], axis=1)
    return total + sums[rest].sum(axis=0)


def _unary_log_weights(
    model: AbstractModel, clamp: Clamp, listed: Listed
) -> Float[Array, "listed k"]:
    part, table, _ = listed
    return table.within(Clamp(clamp.mask[part], clamp.values[part])).logits(model.fields[part])


def _heights(model: AbstractModel, clamp: Clamp, listed: Listed) -> Array:
    """Return the largest single-unit log-weight of each enumerated unit.

    It is subtracted, because a huge value would cause the other terms to be lost in rounding.
    """
    return jax.lax.stop_gradient(_unary_log_weights(model, clamp, listed)).max(axis=1)


def _log_partition(model: AbstractModel, clamp: Clamp, bonus: Array | None = None) -> Array:
    listed = listed_part(model) or Listed(slice(None), model.state_table("Exact"))
    n, k = listed.table.log_weights.shape
    if listed.log2_states > math.log2(MAX_STATES):
        has_choice = len(model.operator.independent_layers) > 1
        part = "in the smaller layer" if has_choice else "above the last layer"
        units = "units" if listed.rest is None else f"units {part}"
        raise ValueError(
            f"Exact enumeration of {n} {units} would visit {k}^{n} states, but the limit is "
            f"2^{MAX_STATES.bit_length() - 1}. {too_wide_message()}."
        )
    chunks = -(-(k**n) // max(1, sized(_CELLS, _MORE_CELLS) // max(model.fields.size, n * k)))
    size = -(-(k**n) // chunks)

    @jax.checkpoint
    def chunk(index: Array) -> Array:
        numbers = index * size + jnp.arange(size, dtype=jnp.int32)
        weights = log_weights(model, clamp, listed, listed.digits(numbers), bonus)
        return jax.nn.logsumexp(jnp.where(numbers >= k**n, NEVER, weights))

    total = jax.nn.logsumexp(jax.lax.map(chunk, jnp.arange(chunks, dtype=jnp.int32)))
    return total + _heights(model, clamp, listed).sum() + model.offset
