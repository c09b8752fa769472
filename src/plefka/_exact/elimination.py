"""Any model with lists of states as tables, for variable elimination."""

import threading
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from .._models.model import AbstractModel
from .._support.arrays import concrete, is_concrete
from .._support.memory import device_memory
from ..operators._couplings import Tables
from ..units import AbstractUnits
from ..units._clamp import NEVER, Clamp
from . import run
from .derivatives import in_chunks, log_partition
from .program import EliminationProgram, Structure, compile_program

MAX_ENTRIES = 2**32
SECONDS_AN_ENTRY = 1.3e-8  # of a program's work, on a CPU
_MAX_UNITS = 200_000  # each takes the host a fraction of a millisecond to plan
_PLANNING = threading.Lock()  # a second thread waits for the first one's plan
_TRACED = 2**17  # entries for a traced matrix, which counts as a complete graph, in a batch
_FEW = 2**20  # entries, up to which no clamp is worth a program of its own


def plan(
    model: AbstractModel, clamp: Clamp | None, limit: float = MAX_ENTRIES
) -> EliminationProgram | None:
    """Call this outside `jit`. None if the graph is traced, too wide, or would not fit in memory.

    With a clamp, even an empty one, the program may leave out the states that it and infinite
    fields rule out. It then gives NaN for any others.
    """
    n = len(model.fields)
    if not model.units.offers("states") or n > min(_MAX_UNITS, limit / 200):
        return None
    with jax.ensure_compile_time_eval():
        tables = model.operator.as_tables(model.fields)
        if tables is None or (scopes := tables.term_scopes(model.fields)) is None:
            return None
    if model.operator.couples_all_pairs and not is_concrete(model.operator):
        limit = min(limit, _TRACED)
    sides = model.operator.state_counts(jax.eval_shape(lambda: model.state_table("Exact")))
    whole = Structure(sides, scopes, (0,) * n, sides)
    narrowed = whole if clamp is None else _narrowed(whole, model, clamp)
    with _PLANNING:
        program = compile_program(whole, min(_FEW, limit)) if narrowed != whole else None
        program = program or compile_program(narrowed, limit)
    fits = program and 2.2 * program.size * model.fields.dtype.itemsize <= device_memory()
    return program if fits else None


def tables_for(model: AbstractModel) -> Tables:
    """Return the couplings as tables, for a model that a program is about to be run on."""
    if (tables := model.operator.as_tables(model.fields)) is None:
        raise ValueError("This Exact was planned for another model. Call Exact.for_graph on this.")
    return tables


def _narrowed(structure: Structure, model: AbstractModel, clamp: Clamp) -> Structure:
    mask, fields = concrete(clamp.mask), concrete(model.fields)
    if mask is None or not (mask.any() or (fields is not None and np.isinf(fields).any())):
        return structure
    with jax.ensure_compile_time_eval():
        possible = concrete(_possible(model.units, clamp, None if fields is None else model.fields))
    if possible is None or not possible.any(axis=1).all():
        return structure
    ends = possible.argmax(axis=1), possible.shape[1] - possible[:, ::-1].argmax(axis=1)
    highs = np.minimum(ends[1], structure.sides)
    lows = np.minimum(ends[0], highs - 1)
    return structure._replace(lows=tuple(lows.tolist()), highs=tuple(highs.tolist()))


@eqx.filter_jit
def _possible(units: AbstractUnits, clamp: Clamp, fields: Array | None) -> Array:
    whole: Any = units.state_table(clamp.values, jnp.ones((), clamp.values.dtype))
    table = whole.within(clamp)
    if fields is not None:
        table = table.within(units.clamp_from_fields(fields))
    return table.log_weights > NEVER / 2


def marginals(
    program: EliminationProgram, model: AbstractModel, clamp: Clamp
) -> tuple[Float[Array, ""], Float[Array, "n k"]]:
    """log Z, which is at most NEVER/2 if no state is possible, and each state's probability."""
    tables, constant, shape = _tables(program, model, clamp)
    log_z, shares = log_partition(program, tables)
    return log_z + constant, shares[: shape[0] * shape[1]].reshape(shape)


def states(
    program: EliminationProgram,
    model: AbstractModel,
    clamp: Clamp,
    key: PRNGKeyArray | None,
    count: int = 1,
) -> tuple[Array, Array]:
    """Columns of independent samples, or without a key the best state; and whether there is any."""
    tables, constant, _ = _tables(program, model, clamp)
    draw = in_chunks(lambda tables, key=None: run.states(program, tables, key, count), program)
    total, numbers = draw(tables) if key is None else draw(tables, key)
    return model.state_table("Exact").pick(numbers), total + constant > NEVER / 2


def _tables(
    program: EliminationProgram, model: AbstractModel, clamp: Clamp
) -> tuple[Array, Array, tuple[int, ...]]:
    """They are flat, and less a constant. That is NaN if the program is for another clamp."""
    table, (sides, scopes, lows, highs) = model.state_table("Exact"), program.structure
    never = table.within(clamp).log_weights <= NEVER / 2
    if model.operator.state_counts(table) != sides:
        raise ValueError("This Exact was planned for another model. Call Exact.for_graph on this.")
    if table.states is not None:  # so that the clamp's values have their derivatives
        change = clamp.values - jax.lax.stop_gradient(clamp.values)
        table = table._replace(states=table.states + change[:, None])
    own = jnp.where(never, NEVER, table.logits(model.fields))
    tops, numbers = jax.lax.stop_gradient(own).max(axis=1), np.arange(max(sides))[None]
    summed = (np.c_[[*lows]] <= numbers) & (numbers < np.c_[[*highs]])
    constant = jnp.where(jnp.all(summed | never), tops.sum() + model.offset, jnp.nan)
    joint = tables_for(model).log_tables(model.fields, table, scopes)
    return jnp.concatenate([(own - tops[:, None]).ravel(), joint]), constant, own.shape
