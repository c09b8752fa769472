"""Running a program: forward for log Z, and back for marginals, samples or the best state."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from .program import EliminationProgram, Instructions

_UNCHECKED: Any = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


def marginals(program: EliminationProgram, tables: Array) -> tuple[Float[Array, ""], Array]:
    """log Z, and its gradient: the probability of each entry. It has only forward derivatives."""

    def back(values: Array, step: _Step, height: int, wanted: Array, shares: Array) -> Array:
        def spread(tile: Array, shares: Array) -> Array:
            places = step.places(height, tile)
            own = step.read(shares, tile)
            flow = jnp.where(step.inside, own, 0)[None]
            if height > 1:
                flow *= _softmax(step.terms(values, places))
            for k in range(2):
                shares = shares.at[places[k].ravel()].add(flow.ravel(), **_UNCHECKED)
            return shares

        def clear(tile: Array, shares: Array) -> Array:  # for the next segment that lies here
            return step.write(shares, tile, 0)

        return step.each_tile(wanted, clear, step.each_tile(wanted, spread, shares))

    root = program.instructions.address[-1]
    one = jnp.where(jnp.isnan(tables[0]), tables[0], 1)  # or XLA would make a huge constant
    shares = jnp.pad(one[None], (root, program.size - root - 1))
    log_z, shares = _run(program, tables, _log_sum, back, shares)
    return log_z, shares[: len(tables)]


def states(
    program: EliminationProgram, tables: Array, key: PRNGKeyArray | None, count: int
) -> tuple[Float[Array, ""], Int[Array, "n count"]]:
    """log Z and independent samples; or without a key, the highest log-weight and its state."""

    def back(values: Array, step: _Step, height: int, wanted: Array, found: Array) -> Array:
        def choose(_: Array, found: Array) -> Array:
            own = step.own
            offsets = jnp.sum(own.strides[:, :, None] * found[own.variables][None], axis=1)
            terms = step.terms(values, step.with_summed(height, offsets))
            if key is not None:
                own_key = jax.random.fold_in(key, own.summed)
                terms += jax.random.gumbel(own_key, terms.shape, terms.dtype)
            return found.at[own.summed].set(jnp.argmax(terms, axis=0).astype(found.dtype))

        return found if height == 1 else jax.lax.fori_loop(0, 1 * wanted, choose, found)

    lows = np.array(program.structure.lows, np.int32)
    found = jnp.zeros_like(tables, jnp.int32, (len(lows) + 1, count))
    reduce = functools.partial(_over_rows, jnp.maximum) if key is None else _log_sum
    total, found = _run(program, tables, reduce, back, found)
    return total, found[:-1] + lows[:, None]


@jax.custom_jvp
def _log_sum(terms: Array) -> Array:
    top = _over_rows(jnp.maximum, terms)
    if len(terms) == 2:
        # log(1 + e) is 2 artanh z. A CPU sums that series four times faster than it takes a log.
        z = 1 / (1 + 2 * jnp.exp(jnp.abs(terms[0] - terms[1])))
        powers = range(terms.dtype.itemsize * 4 + 1, 0, -2)
        return top + z * functools.reduce(lambda total, k: total * z**2 + 2 / k, powers, 0 * z)
    return top + jnp.log(_over_rows(jnp.add, jnp.exp(terms - top[None]))) if len(terms) > 1 else top


_log_sum.defjvps(lambda change, _, terms: _over_rows(jnp.add, _softmax(terms) * change))


def _softmax(terms: Array) -> Array:
    odds = jnp.exp(terms - _over_rows(jnp.maximum, jax.lax.stop_gradient(terms))[None])
    return odds / _over_rows(jnp.add, odds)[None]


def _over_rows(rule: Any, x: Array) -> Array:
    """A few rows are fused with what follows, where a reduction would be a kernel of its own."""
    return functools.reduce(rule, x) if len(x) <= 16 else rule.reduce(x, axis=0)


class _Step:
    """One instruction. A tile's terms have a row for each state of the variable that goes."""

    def __init__(self, own: Instructions, tile: int, shifts: Array) -> None:
        entries = jnp.arange(tile, dtype=jnp.int32)
        self.own, self.inside, self.shifts = own, entries < own.length, shifts[own.slots]
        fastest = own.places[: tile.bit_length(), None]
        quotients = jax.lax.div(jnp.where(self.inside, entries, 0)[None], fastest)
        self.within = _over_rows(
            jnp.add, own.weights.T[: len(fastest), :, None] * quotients[:, None]
        )

    def places(self, height: int, tile: Array) -> Int[Array, "2 height tile"]:
        quotients = jax.lax.div(tile * self.own.length, self.own.places)
        start = jnp.sum(self.own.weights * quotients[None], axis=1, dtype=jnp.int32)
        return self.with_summed(height, self.within + start[:, None])

    def with_summed(self, height: int, offsets: Array) -> Array:
        rows = jnp.minimum(np.arange(height, dtype=np.int32), self.own.summed_count - 1)
        starts = self.own.bases[:, None] + self.own.summed_strides[:, None] * rows[None]
        return (starts[:, :, None] + offsets[:, None]).astype(jnp.int32)

    def terms(self, values: Array, places: Array) -> Array:
        a, b = (
            values.at[x.ravel()].get(**_UNCHECKED).reshape(x.shape) - shift
            for x, shift in zip(places, self.shifts, strict=True)
        )
        return jnp.where(
            np.arange(len(a), dtype=np.int32)[:, None] < self.own.summed_count, a + b, -jnp.inf
        )

    def read(self, array: Array, tile: Array) -> Array:
        return jax.lax.dynamic_slice_in_dim(array, self._start(tile), len(self.inside))

    def write(self, array: Array, tile: Array, new: Any) -> Array:
        new = jnp.where(self.inside, new, self.read(array, tile))
        return jax.lax.dynamic_update_slice_in_dim(array, new, self._start(tile), 0)

    def each_tile(self, wanted: Array, body: Callable, carry: Any) -> Any:
        """A loop that may be empty, since a branch would copy the arrays."""
        return jax.lax.fori_loop(np.int32(0), jnp.where(wanted, self.own.tiles, 0), body, carry)

    def _start(self, tile: Array) -> Array:
        return (self.own.address + tile * self.own.length).astype(jnp.uint32)


def _run(
    program: EliminationProgram, tables: Array, reduce: Callable, back: Callable, result: Array
) -> tuple[Array, Array]:
    """Each table is read less its largest entry, so that no digits are lost as log Z grows."""
    instructions = jax.tree.map(jnp.asarray, program.instructions)

    def each_height(number: Array, shifts: Array, body: Callable, carry: Any) -> Any:
        step = _Step(jax.tree.map(lambda x: x[number], instructions), program.tile, shifts)
        for lower, height in itertools.pairwise((0, *program.heights)):
            fits = (lower < step.own.summed_count) & (step.own.summed_count <= height)
            carry = body(step, height, fits, carry)
        return carry

    def fill(step: _Step, height: int, wanted: Array, carry: Any) -> Any:
        def one(tile: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            new = reduce(step.terms(carry[0], step.places(height, tile)))
            return step.write(carry[0], tile, new), jnp.maximum(carry[1], new)

        return step.each_tile(wanted, one, carry)

    def forward(number: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        values, shifts = carry
        top = jnp.full_like(values, -jnp.inf, shape=program.tile)
        values, top = each_height(number, shifts, fill, (values, top))
        return values, shifts.at[number].set(jax.lax.stop_gradient(top).max())

    def segment(carry: tuple[Array, ...], row: Array) -> tuple[tuple[Array, ...], None]:
        values, shifts = jax.lax.fori_loop(row[0], row[1], forward, carry[:2])

        def backward(done: Array, result: Array) -> Array:
            return each_height(row[1] - 1 - done, shifts, functools.partial(back, values), result)

        return (values, shifts, jax.lax.fori_loop(np.int32(0), row[2], backward, carry[2])), None

    values = jnp.pad(tables, (0, program.size - len(tables)))
    shifts = jnp.zeros_like(tables, shape=len(instructions.address) + 1)
    carry: tuple[Array, ...] = (values, shifts, result)
    _, shifts, result = jax.lax.scan(segment, carry, jnp.asarray(program.schedule))[0]
    return shifts.sum(), result
