"""The interpreter of elimination programs.

The forward pass computes log Z. The backward pass computes marginals, samples or the most probable
state. `program.py` explains the words *tile* and *segment*.
"""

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
    """Return log Z and its gradient, which is the marginal probability of each table entry.

    This function can be differentiated only in forward mode.
    """

    def back(values: Array, step: _Step, height: int, wanted: Array, probabilities: Array) -> Array:
        def spread(tile: Array, probabilities: Array) -> Array:
            places = step.places(height, tile)
            of_result = step.read(probabilities, tile)
            flow = jnp.where(step.inside, of_result, 0)[None]
            if height > 1:
                flow *= _softmax(step.terms(values, places))
            for k in range(2):
                probabilities = probabilities.at[places[k].ravel()].add(flow.ravel(), **_UNCHECKED)
            return probabilities

        # The next segment reuses these addresses, so they must be cleared.
        def clear(tile: Array, probabilities: Array) -> Array:
            return step.write(probabilities, tile, 0)

        return step.each_tile(wanted, clear, step.each_tile(wanted, spread, probabilities))

    root = program.instructions.address[-1]
    # This 1 depends on the tables, because XLA would otherwise fold the padding into a huge
    # constant.
    one = jnp.where(jnp.isnan(tables[0]), tables[0], 1)
    probabilities = jnp.pad(one[None], (root, program.size - root - 1))
    log_z, probabilities = _run(program, tables, _log_sum, back, probabilities)
    return log_z, probabilities[: len(tables)]


def states(
    program: EliminationProgram, tables: Array, key: PRNGKeyArray | None, count: int
) -> tuple[Float[Array, ""], Int[Array, "n count"]]:
    """Return log Z and `count` independent samples.

    If `key` is None, return the highest log-weight and the state that has it instead.
    """

    def back(values: Array, step: _Step, height: int, wanted: Array, found: Array) -> Array:
        def choose(_: Array, found: Array) -> Array:
            instruction = step.instruction
            offsets = jnp.sum(
                instruction.strides[:, :, None] * found[instruction.variables][None], axis=1
            )
            terms = step.terms(values, step.with_summed(height, offsets))
            if key is not None:
                variable_key = jax.random.fold_in(key, instruction.summed)
                terms += jax.random.gumbel(variable_key, terms.shape, terms.dtype)
            return found.at[instruction.summed].set(jnp.argmax(terms, axis=0).astype(found.dtype))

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
        # With d the gap between the terms, log(1 + exp(-d)) = 2 artanh z. A CPU sums the series of
        # artanh four times faster than it computes a logarithm.
        z = 1 / (1 + 2 * jnp.exp(jnp.abs(terms[0] - terms[1])))
        powers = range(terms.dtype.itemsize * 4 + 1, 0, -2)
        return top + z * functools.reduce(lambda total, k: total * z**2 + 2 / k, powers, 0 * z)
    return top + jnp.log(_over_rows(jnp.add, jnp.exp(terms - top[None]))) if len(terms) > 1 else top


_log_sum.defjvps(lambda change, _, terms: _over_rows(jnp.add, _softmax(terms) * change))


def _softmax(terms: Array) -> Array:
    odds = jnp.exp(terms - _over_rows(jnp.maximum, jax.lax.stop_gradient(terms))[None])
    return odds / _over_rows(jnp.add, odds)[None]


def _over_rows(rule: Any, x: Array) -> Array:
    """Reduce over the first axis with a binary ufunc.

    A few rows are unrolled, so that XLA fuses them with later operations instead of adding a
    kernel.
    """
    return functools.reduce(rule, x) if len(x) <= 16 else rule.reduce(x, axis=0)


class _Step:
    """One instruction, with the methods that read its inputs and write its result.

    The terms of a tile have one row for each state of the variable that is summed out.
    """

    def __init__(self, instruction: Instructions, tile: int, shifts: Array) -> None:
        entries = jnp.arange(tile, dtype=jnp.int32)
        self.instruction = instruction
        self.inside, self.shifts = entries < instruction.length, shifts[instruction.slots]
        fastest = instruction.places[: tile.bit_length(), None]
        quotients = jax.lax.div(jnp.where(self.inside, entries, 0)[None], fastest)
        self.within = _over_rows(
            jnp.add, instruction.weights.T[: len(fastest), :, None] * quotients[:, None]
        )

    def places(self, height: int, tile: Array) -> Int[Array, "2 height tile"]:
        quotients = jax.lax.div(tile * self.instruction.length, self.instruction.places)
        start = jnp.sum(self.instruction.weights * quotients[None], axis=1, dtype=jnp.int32)
        return self.with_summed(height, self.within + start[:, None])

    def with_summed(self, height: int, offsets: Array) -> Array:
        rows = jnp.minimum(np.arange(height, dtype=np.int32), self.instruction.summed_count - 1)
        starts = (
            self.instruction.bases[:, None] + self.instruction.summed_strides[:, None] * rows[None]
        )
        return (starts[:, :, None] + offsets[:, None]).astype(jnp.int32)

    def terms(self, values: Array, places: Array) -> Array:
        a, b = (
            values.at[x.ravel()].get(**_UNCHECKED).reshape(x.shape) - shift
            for x, shift in zip(places, self.shifts, strict=True)
        )
        is_state = np.arange(len(a), dtype=np.int32)[:, None] < self.instruction.summed_count
        return jnp.where(is_state, a + b, -jnp.inf)

    def read(self, array: Array, tile: Array) -> Array:
        return jax.lax.dynamic_slice_in_dim(array, self._start(tile), len(self.inside))

    def write(self, array: Array, tile: Array, new: Any) -> Array:
        new = jnp.where(self.inside, new, self.read(array, tile))
        return jax.lax.dynamic_update_slice_in_dim(array, new, self._start(tile), 0)

    def each_tile(self, wanted: Array, body: Callable, carry: Any) -> Any:
        """Run `body` on each tile, or on none if `wanted` is false.

        An empty loop is used because `lax.cond` would copy the arrays.
        """
        return jax.lax.fori_loop(
            np.int32(0), jnp.where(wanted, self.instruction.tiles, 0), body, carry
        )

    def _start(self, tile: Array) -> Array:
        return (self.instruction.address + tile * self.instruction.length).astype(jnp.uint32)


def _run(
    program: EliminationProgram, tables: Array, reduce: Callable, back: Callable, result: Array
) -> tuple[Array, Array]:
    """Run the forward and backward passes, and return the total and the backward pass's result.

    Each computed table has its largest entry subtracted when it is read, so that no precision is
    lost as log Z grows.
    """
    instructions = jax.tree.map(jnp.asarray, program.instructions)

    def each_height(number: Array, shifts: Array, body: Callable, carry: Any) -> Any:
        step = _Step(jax.tree.map(lambda x: x[number], instructions), program.tile, shifts)
        for lower, height in itertools.pairwise((0, *program.heights)):
            count = step.instruction.summed_count
            fits = (lower < count) & (count <= height)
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
