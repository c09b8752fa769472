"""Exact log Z, means and covariance, under a clamp and with finite fields."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._support.arrays import matmul
from .._support.device import sized
from ..operators._layered import layer_slices
from ..units._clamp import NEVER, Clamp
from ..units._table import Table
from .clamp import conditioned
from .enumeration import check_enumerable, exact_moments, log_odds
from .system import System

MAX_STATES = 2**26
_CELLS, _MORE_CELLS = 2**18, 2**22  # of a chunk

Sums = tuple[Float[Array, ""], Array, Callable[[], Array]]  # the covariance only on request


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
    tables = [(part, system.law.table(part), rest) for part, rest in ways]
    found = [Listed(part, table, rest) for part, table, rest in tables if table is not None]
    return min(found, key=lambda listed: listed.log2_states, default=None)


def exact_sums(system: System, clamp: Clamp) -> Sums:
    """For pairs of spins by their own enumeration, and otherwise as derivatives of log Z."""
    if _is_one_table(system):
        log_z, means, matrix = exact_moments(conditioned(system, clamp))
        held = clamp.mask[:, None] | clamp.mask[None]
        return log_z, clamp.impose(means), lambda: jnp.where(held, 0, matrix)

    def of_fields(fields: Array) -> Array:
        return _log_partition(system.replace(fields=fields), clamp)

    def covariance() -> Array:
        shape, push = system.fields.shape, jax.linearize(jax.grad(of_fields), system.fields)[1]
        basis = jnp.eye(system.fields.size, dtype=system.fields.dtype).reshape(-1, *shape)
        rows = jax.lax.map(lambda y: clamp.free(push(clamp.free(y))).ravel(), basis, batch_size=16)
        return ((rows + rows.T) / 2).reshape(2 * shape)

    value, means = jax.value_and_grad(of_fields)(system.fields)
    return value, clamp.impose(means), covariance


def exact_log_marginals(system: System, clamp: Clamp, means: Array) -> Float[Array, "n k"]:
    """Up to a constant for each unit. They keep their digits where a mean rounds to a state."""
    if _is_one_table(system):
        odds = log_odds(conditioned(system, clamp))
        return jnp.stack([-odds, odds], axis=1) / 2
    table = system.law.listed("log_marginals")
    if table.states is not None:
        bonus = jnp.zeros_like(table.log_weights)
        means = jax.grad(lambda bonus: _log_partition(system, clamp, bonus))(bonus)
    return jnp.log(jnp.maximum(means, jnp.finfo(means.dtype).tiny))


def _is_one_table(system: System) -> bool:
    if found := system.is_pairs_of_spins and len(system.links.layers) != 1:
        check_enumerable(len(system.fields))
    return found


def log_weights(
    system: System, clamp: Clamp, listed: Listed, digits: Array, bonus: Array | None = None
) -> Float[Array, " count"]:
    """Of columns of digits, with the rest summed out. `bonus` adds to each state's own."""
    law, (part, table, rest) = system.law, listed
    own = table.within(Clamp(clamp.mask[part], clamp.values[part])).log_weights
    own += 0 if bonus is None else bonus[part]
    chosen = table.indicators(digits)
    columns, total = table.average(chosen), jnp.sum(own[..., None] * chosen, axis=(0, 1))
    if rest is None:
        return total + system.mean_weight(columns)

    weights = system.links.layers[0].T if part.start == 0 else system.links.layers[0]
    inputs = matmul(weights, jax.lax.collapse(columns, 1)).reshape(-1, *columns.shape[1:])
    padding = [(rest.start, len(system.fields) - rest.stop)] + [(0, 0)] * (inputs.ndim - 1)
    local = jnp.pad(inputs, padding) + system.fields[..., None]
    if bonus is None:
        sums = jax.vmap(law.clamped_log_partition, (-1, None), -1)(local, clamp)
    else:
        logits = law.listed("log_marginals").within(clamp).logits(local)
        sums = jax.nn.logsumexp(logits + bonus[..., None], axis=1)
    linear = jnp.sum(system.fields[part][..., None] * columns, axis=range(system.fields.ndim))
    return total + linear + sums[rest].sum(axis=0) + system.offset


def _log_partition(system: System, clamp: Clamp, bonus: Array | None = None) -> Array:
    listed = listed_part(system) or Listed(slice(None), system.law.listed("Exact"))
    n, k = listed.table.log_weights.shape
    if listed.log2_states > math.log2(MAX_STATES):
        units = "units" if listed.rest is None else "units in the smaller layer"
        raise ValueError(
            f"Exact enumeration of {n} {units} would visit {k}^{n} states, and the limit is "
            f"2^{MAX_STATES.bit_length() - 1}. Use an approximation such as plefka.TAP()."
        )
    chunks = -(-(k**n) // max(1, sized(_CELLS, _MORE_CELLS) // max(system.fields.size, n * k)))
    size = -(-(k**n) // chunks)

    @jax.checkpoint
    def chunk(index: Array) -> Array:
        numbers = index * size + jnp.arange(size, dtype=jnp.int32)
        weights = log_weights(system, clamp, listed, listed.digits(numbers), bonus)
        return jax.nn.logsumexp(jnp.where(numbers >= k**n, NEVER, weights))

    return jax.nn.logsumexp(jax.lax.map(chunk, jnp.arange(chunks, dtype=jnp.int32)))
