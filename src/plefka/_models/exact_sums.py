"""Exact log Z, means and covariance, under a clamp and with finite fields."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._elimination.program import Program
from .._support.arrays import matmul
from .._support.device import sized
from ..operators._directed_links import DirectedLinks
from ..operators._layered import layer_slices
from ..units._clamp import NEVER, Clamp
from ..units._table import Table
from . import elimination
from .clamp import conditioned
from .enumeration import MAX_SPINS, WIDE, check_enumerable, exact_moments, log_odds
from .system import System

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
    table: Table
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


def listed_part(system: System) -> Listed | None:
    """The fewest states to visit; None if too few units have a list of them."""
    ways: list[Any] = [(slice(None), None)]
    if len(system.links.layers) == 1:
        layers = layer_slices(system.links.layers)
        ways = [layers[::-1], layers]
    elif isinstance(system.links, DirectedLinks):
        last = system.links.slices[-1]
        ways = [(slice(0, last.start), last)]
    tables = [(part, system.law.table(part), rest) for part, rest in ways]
    found = [Listed(part, table, rest) for part, table, rest in tables if table is not None]
    return min(found, key=lambda listed: listed.log2_states, default=None)


def enumeration_seconds(system: System) -> float:
    """Roughly, on a CPU; infinite past the limits."""
    if system.is_pairs_of_spins and len(system.links.layers) != 1:
        return 3e-9 * 2.0 ** len(system.fields) if len(system.fields) <= MAX_SPINS else math.inf
    found: list[Any] = []
    jax.eval_shape(lambda: found.append(getattr(listed_part(system), "log2_states", math.inf)))
    cells = 10 * system.fields.size + system.links.size / (8 if system.links.is_pairwise else 1)
    return 1e-9 * cells * 2 ** found[0] if found[0] <= math.log2(MAX_STATES) else math.inf


def cheapest(system: System, clamp: Clamp | None) -> tuple[Program | None, float]:
    """A program if elimination beats enumeration, and the seconds that the better one takes."""
    seconds = enumeration_seconds(system)
    limit = min(seconds / elimination.SECONDS_AN_ENTRY, elimination.MAX_ENTRIES)
    program = elimination.plan(system, clamp, limit) if seconds > _QUICK else None
    if program is None or program.work * elimination.SECONDS_AN_ENTRY > seconds:
        return None, seconds
    return program, program.work * elimination.SECONDS_AN_ENTRY


def exact_sums(system: System, clamp: Clamp, program: Program | None = None) -> Sums:
    """By the program if there is one, and otherwise by enumeration."""
    if program is None and _is_one_table(system):
        rest = conditioned(system, clamp)
        log_z, means, matrix = exact_moments(rest)
        held = clamp.mask[:, None] | clamp.mask[None]

        def odds() -> Array:
            return jnp.outer(log_odds(rest), jnp.array([-0.5, 0.5], means.dtype))

        return Sums(log_z, clamp.impose(means), lambda: jnp.where(held, 0, matrix), odds)

    def in_fields(fields: Array) -> tuple[Array, Array, Array | None]:
        if program is None:
            value = jax.value_and_grad(lambda x: _log_partition(system.replace(fields=x), clamp))
            return *value(fields), None
        log_z, p = elimination.marginals(program, system.replace(fields=fields), clamp)
        return log_z, system.law.listed("Exact").average(p), p

    def covariance() -> Array:
        shape, push = means.shape, jax.linearize(lambda x: in_fields(x)[1], system.fields)[1]
        basis = jnp.eye(means.size, dtype=means.dtype).reshape(-1, *shape)
        rows = jax.lax.map(lambda y: clamp.free(push(clamp.free(y))).ravel(), basis, batch_size=16)
        return ((rows + rows.T) / 2).reshape(2 * shape)

    def logits() -> Array:
        table, found = system.law.listed("log_marginals"), means if p is None else p
        if p is None and table.states is not None:
            found = jax.grad(lambda x: _log_partition(system, clamp, x))(0 * table.log_weights)
        return jnp.log(jnp.maximum(found, jnp.finfo(found.dtype).tiny))

    log_z, means, p = in_fields(system.fields)
    return Sums(log_z, clamp.impose(means), covariance, logits)


def _is_one_table(system: System) -> bool:
    if found := system.is_pairs_of_spins and len(system.links.layers) != 1:
        check_enumerable(len(system.fields), instead=f"{WIDE} plefka.infer, or plefka.TAP()")
    return found


def log_weights(
    system: System, clamp: Clamp, listed: Listed, digits: Array, bonus: Array | None = None
) -> Float[Array, " count"]:
    """Of columns of digits, with the rest summed out, less `_heights` and the offset.

    `bonus` adds to each state's own.
    """
    law, (part, table, rest) = system.law, listed
    own = _own_weights(system, clamp, listed) - _heights(system, clamp, listed)[:, None]
    own += 0 if bonus is None else bonus[part]
    chosen = table.indicators(digits)
    columns, total = table.average(chosen), jnp.sum(own[..., None] * chosen, axis=(0, 1))
    if rest is None:
        return total + system.links.state_weight(columns, system.fields.ndim)

    if isinstance(system.links, DirectedLinks):
        weight, inputs = system.links.leaf_fields(columns)
        total += weight
    else:
        weights = system.links.layers[0].T if part.start == 0 else system.links.layers[0]
        inputs = matmul(weights, jax.lax.collapse(columns, 1)).reshape(-1, *columns.shape[1:])
    padding = [(rest.start, len(system.fields) - rest.stop)] + [(0, 0)] * (inputs.ndim - 1)
    local = jnp.pad(inputs, padding) + system.fields[..., None]
    if bonus is None:
        sums = jax.vmap(law.clamped_log_partition, (-1, None), -1)(local, clamp)
    else:
        logits = law.listed("log_marginals").within(clamp).logits(local)
        sums = jax.nn.logsumexp(logits + bonus[..., None], axis=1)
    return total + sums[rest].sum(axis=0)


def _own_weights(system: System, clamp: Clamp, listed: Listed) -> Float[Array, "listed k"]:
    part, table, _ = listed
    return table.within(Clamp(clamp.mask[part], clamp.values[part])).logits(system.fields[part])


def _heights(system: System, clamp: Clamp, listed: Listed) -> Array:
    """Each unit's highest own weight. Left in, a huge one would take the others' digits."""
    return jax.lax.stop_gradient(_own_weights(system, clamp, listed)).max(axis=1)


def _log_partition(system: System, clamp: Clamp, bonus: Array | None = None) -> Array:
    listed = listed_part(system) or Listed(slice(None), system.law.listed("Exact"))
    n, k = listed.table.log_weights.shape
    if listed.log2_states > math.log2(MAX_STATES):
        part = "above the last layer" if system.links.is_directed else "in the smaller layer"
        units = "units" if listed.rest is None else f"units {part}"
        raise ValueError(
            f"Exact enumeration of {n} {units} would visit {k}^{n} states, and the limit is "
            f"2^{MAX_STATES.bit_length() - 1}. {WIDE} plefka.infer, or an approximation such "
            "as plefka.TAP()."
        )
    chunks = -(-(k**n) // max(1, sized(_CELLS, _MORE_CELLS) // max(system.fields.size, n * k)))
    size = -(-(k**n) // chunks)

    @jax.checkpoint
    def chunk(index: Array) -> Array:
        numbers = index * size + jnp.arange(size, dtype=jnp.int32)
        weights = log_weights(system, clamp, listed, listed.digits(numbers), bonus)
        return jax.nn.logsumexp(jnp.where(numbers >= k**n, NEVER, weights))

    total = jax.nn.logsumexp(jax.lax.map(chunk, jnp.arange(chunks, dtype=jnp.int32)))
    return total + _heights(system, clamp, listed).sum() + system.offset
