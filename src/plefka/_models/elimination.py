"""Any model with lists of states as tables, for variable elimination."""

import threading
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from .._elimination import run
from .._elimination.derivatives import in_chunks, log_partition
from .._elimination.program import Program, Structure, compile_program
from .._support.arrays import concrete, is_concrete
from .._support.memory import device_memory
from ..units._clamp import NEVER, Clamp
from .system import System

MAX_ENTRIES = 2**32
SECONDS_AN_ENTRY = 1.3e-8  # of a program's work, on a CPU
_MAX_UNITS = 200_000  # each takes the host a fraction of a millisecond to plan
_PLANNING = threading.Lock()  # a second thread waits for the first one's plan
_TRACED = 2**17  # entries for a traced matrix, which counts as a complete graph, in a batch
_FEW = 2**20  # entries, up to which no clamp is worth a program of its own


def plan(system: System, clamp: Clamp | None, limit: float = MAX_ENTRIES) -> Program | None:
    """Call this outside `jit`. None if the graph is traced, too wide, or would not fit in memory.

    With a clamp, even an empty one, the program may leave out the states that it and infinite
    fields rule out. It then gives NaN for any others.
    """
    n = len(system.fields)
    if not system.law.offers("states") or n > min(_MAX_UNITS, limit / 200):
        return None
    with jax.ensure_compile_time_eval():
        if (scopes := system.links.scopes(system.fields)) is None:
            return None
    if system.links.stores_zeros and not is_concrete(system.links):
        limit = min(limit, _TRACED)
    sides = system.links.sides(jax.eval_shape(system.law.table))
    whole = Structure(sides, scopes, (0,) * n, sides)
    narrowed = whole if clamp is None else _narrowed(whole, system, clamp)
    with _PLANNING:
        program = compile_program(whole, min(_FEW, limit)) if narrowed != whole else None
        program = program or compile_program(narrowed, limit)
    fits = program and 2.2 * program.size * system.fields.dtype.itemsize <= device_memory()
    return program if fits else None


def _narrowed(structure: Structure, system: System, clamp: Clamp) -> Structure:
    mask, fields = concrete(clamp.mask), concrete(system.fields)
    if mask is None or not (mask.any() or (fields is not None and np.isinf(fields).any())):
        return structure
    with jax.ensure_compile_time_eval():
        possible = concrete(_possible(system.law, clamp, None if fields is None else system.fields))
    if possible is None or not possible.any(axis=1).all():
        return structure
    ends = possible.argmax(axis=1), possible.shape[1] - possible[:, ::-1].argmax(axis=1)
    highs = np.minimum(ends[1], structure.sides)
    lows = np.minimum(ends[0], highs - 1)
    return structure._replace(lows=tuple(lows.tolist()), highs=tuple(highs.tolist()))


@eqx.filter_jit
def _possible(law: Any, clamp: Clamp, fields: Array | None) -> Array:
    table = law.table().within(clamp)
    return (table if fields is None else table.within(law.pinned(fields))).log_weights > NEVER / 2


def marginals(
    program: Program, system: System, clamp: Clamp
) -> tuple[Float[Array, ""], Float[Array, "n k"]]:
    """log Z, which is at most NEVER/2 if no state is possible, and each state's probability."""
    tables, constant, shape = _tables(program, system, clamp)
    log_z, shares = log_partition(program, tables)
    return log_z + constant, shares[: shape[0] * shape[1]].reshape(shape)


def states(
    program: Program, system: System, clamp: Clamp, key: PRNGKeyArray | None, count: int = 1
) -> tuple[Array, Array]:
    """Columns of independent samples, or without a key the best state; and whether there is any."""
    tables, constant, _ = _tables(program, system, clamp)
    draw = in_chunks(lambda tables, key=None: run.states(program, tables, key, count), program)
    total, numbers = draw(tables) if key is None else draw(tables, key)
    return system.law.listed("Exact").pick(numbers), total + constant > NEVER / 2


def _tables(program: Program, system: System, clamp: Clamp) -> tuple[Array, Array, tuple[int, ...]]:
    """They are flat, and less a constant. That is NaN if the program is for another clamp."""
    table, (sides, scopes, lows, highs) = system.law.listed("Exact"), program.structure
    never = table.within(clamp).log_weights <= NEVER / 2
    if system.links.sides(table) != sides:
        raise ValueError("This Exact was planned for another model. Call Exact.for_graph on this.")
    if table.states is not None:  # so that the clamp's values have their derivatives
        change = clamp.values - jax.lax.stop_gradient(clamp.values)
        table = table._replace(states=table.states + change[:, None])
    own = jnp.where(never, NEVER, table.logits(system.fields))
    tops, numbers = jax.lax.stop_gradient(own).max(axis=1), np.arange(max(sides))[None]
    summed = (np.c_[[*lows]] <= numbers) & (numbers < np.c_[[*highs]])
    constant = jnp.where(jnp.all(summed | never), tops.sum() + system.offset, jnp.nan)
    joint = system.links.tables(system.fields, table, scopes)
    return jnp.concatenate([(own - tops[:, None]).ravel(), joint]), constant, own.shape
