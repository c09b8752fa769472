"""Exact log Z, means and covariance, under a clamp and with finite fields."""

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
from .enumeration import MAX_SPINS, WIDE, check_enumerable, exact_moments, log_odds
from .program import EliminationProgram

MAX_STATES = 2**26
_CELLS, _MORE_CELLS = 2**18, 2**22  # of a chunk
_QUICK = 2e-3  # seconds of enumeration, which no program is worth planning for


class Sums(NamedTuple):
    """The last two are computed only on request."""

    log_z: Float[Array, ""]  # at most NEVER/2 if no state is possible
    means: Array
    covariance: Callable[[], Array]
    logits: Callable[[], Array]  # of the marginals, which keep their digits where a mean saturates


class Listed(NamedTuple):
    """The units whose states are visited. The others, if any, are a layer that is summed out."""

    part: slice
    table: StateTable
    rest: slice | None = None

    @property
    def log2_states(self) -> float:
        n, k = self.table.log_weights.shape
        return n * math.log2(k)

    def digits(self, numbers: Array) -> Array:
        """The states with these numbers, as a column of each unit's own number."""
        n, k = self.table.log_weights.shape
        places = jnp.asarray([k**place for place in range(n)], jnp.int32)
        return jax.lax.rem(jax.lax.div(numbers[None], places[:, None]), jnp.int32(k))


def listed_part(model: AbstractModel) -> Listed | None:
    """The fewest states to visit; None if too few units have a list of them."""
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
    """Roughly, on a CPU; infinite past the limits."""
    if _is_one_table(model):
        return 3e-9 * 2.0 ** len(model.fields) if len(model.fields) <= MAX_SPINS else math.inf
    found: list[Any] = []
    jax.eval_shape(lambda: found.append(getattr(listed_part(model), "log2_states", math.inf)))
    cells = 10 * model.fields.size + model.product_cost / (8 if model.is_pairwise else 1)
    return 1e-9 * cells * 2 ** found[0] if found[0] <= math.log2(MAX_STATES) else math.inf


def cheapest(model: AbstractModel, clamp: Clamp | None) -> tuple[EliminationProgram | None, float]:
    """A program if elimination beats enumeration, and the seconds that the better one takes."""
    seconds = enumeration_seconds(model)
    limit = min(seconds / elimination.SECONDS_AN_ENTRY, elimination.MAX_ENTRIES)
    program = elimination.plan(model, clamp, limit) if seconds > _QUICK else None
    if program is None or program.work * elimination.SECONDS_AN_ENTRY > seconds:
        return None, seconds
    return program, program.work * elimination.SECONDS_AN_ENTRY


def exact_sums(
    model: AbstractModel, clamp: Clamp, program: EliminationProgram | None = None
) -> Sums:
    """By the program if there is one, and otherwise by enumeration."""
    if program is None and _is_one_table(model):
        check_enumerable(len(model.fields), instead=f"{WIDE} plefka.infer, or plefka.TAP()")
        rest = conditioned(model, clamp)
        log_z, means, matrix = exact_moments(rest)
        held = clamp.mask[:, None] | clamp.mask[None]

        def odds() -> Array:
            return jnp.outer(log_odds(rest), jnp.array([-0.5, 0.5], means.dtype))

        return Sums(log_z, clamp.impose(means), lambda: jnp.where(held, 0, matrix), odds)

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
    """Return whether the model is pairs of spins that `enumeration.py` should sum whole."""
    is_rbm = len(model.operator.stored_layers) == 1
    return are_spins(model.units) and model.is_pairwise and not is_rbm


def log_weights(
    model: AbstractModel, clamp: Clamp, listed: Listed, digits: Array, bonus: Array | None = None
) -> Float[Array, " count"]:
    """Of columns of digits, with the rest summed out, less `_heights` and the offset.

    `bonus` adds to each state's own.
    """
    part, table, rest = listed
    own = _own_weights(model, clamp, listed) - _heights(model, clamp, listed)[:, None]
    own += 0 if bonus is None else bonus[part]
    chosen = table.indicators(digits)
    columns, total = table.average(chosen), jnp.sum(own[..., None] * chosen, axis=(0, 1))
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


def _own_weights(model: AbstractModel, clamp: Clamp, listed: Listed) -> Float[Array, "listed k"]:
    part, table, _ = listed
    return table.within(Clamp(clamp.mask[part], clamp.values[part])).logits(model.fields[part])


def _heights(model: AbstractModel, clamp: Clamp, listed: Listed) -> Array:
    """Each unit's highest own weight. Left in, a huge one would take the others' digits."""
    return jax.lax.stop_gradient(_own_weights(model, clamp, listed)).max(axis=1)


def _log_partition(model: AbstractModel, clamp: Clamp, bonus: Array | None = None) -> Array:
    listed = listed_part(model) or Listed(slice(None), model.state_table("Exact"))
    n, k = listed.table.log_weights.shape
    if listed.log2_states > math.log2(MAX_STATES):
        has_choice = len(model.operator.independent_layers) > 1
        part = "in the smaller layer" if has_choice else "above the last layer"
        units = "units" if listed.rest is None else f"units {part}"
        raise ValueError(
            f"Exact enumeration of {n} {units} would visit {k}^{n} states, and the limit is "
            f"2^{MAX_STATES.bit_length() - 1}. {WIDE} plefka.infer, or an approximation such "
            "as plefka.TAP()."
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
