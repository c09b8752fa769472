"""Variable elimination for any model whose units have a finite list of states.

This module converts a model to tables of log-weights. `program.py` turns the structure of those
tables into an elimination program, and `run.py` runs the program.
"""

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
SECONDS_PER_ENTRY = 1.3e-8  # the time that a CPU takes per table entry
_MAX_UNITS = 200_000  # Building a program takes a fraction of a millisecond per unit.
# With this lock, a second thread waits for the first thread's program and then reuses it.
_PLANNING = threading.Lock()
# A traced matrix is treated as a complete graph and may be batched, so it gets a lower limit.
_TRACED = 2**17
# Up to this many entries, it is not worth compiling a separate program for each clamp.
_FEW = 2**20
_OTHER_MODEL = (
    "This Exact was prepared for another model. Call Exact.for_graph with the model that you are "
    "solving."
)


def plan(
    model: AbstractModel, clamp: Clamp | None, limit: float = MAX_ENTRIES
) -> EliminationProgram | None:
    """Return an elimination program for the model, or None if elimination is not feasible.

    Elimination is not feasible if the graph is traced, if it would visit `limit` table entries or
    more, or if the tables would not fit in memory. Call this function outside `jit`.

    If a clamp is given, even an empty one, the program may omit the states that the clamp or
    infinite fields rule out. It then returns NaN if it is run with a clamp or fields that allow
    those states.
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
    """Return the model's couplings as tables, or raise an error if they have no such form."""
    if (tables := model.operator.as_tables(model.fields)) is None:
        raise ValueError(_OTHER_MODEL)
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
    """Return log Z, and the marginal probability of each state of each unit.

    If no state of the model is possible, log Z is at most `NEVER / 2`.
    """
    tables, constant, shape = _tables(program, model, clamp)
    log_z, probabilities = log_partition(program, tables)
    return log_z + constant, probabilities[: shape[0] * shape[1]].reshape(shape)


def states(
    program: EliminationProgram,
    model: AbstractModel,
    clamp: Clamp,
    key: PRNGKeyArray | None,
    count: int = 1,
) -> tuple[Array, Array]:
    """Return `count` independent samples as columns, or the most probable state if `key` is None.

    The second result is false if no state of the model is possible.
    """
    tables, constant, _ = _tables(program, model, clamp)
    draw = in_chunks(lambda tables, key=None: run.states(program, tables, key, count), program)
    total, numbers = draw(tables) if key is None else draw(tables, key)
    return model.state_table("Exact").pick(numbers), total + constant > NEVER / 2


def _tables(
    program: EliminationProgram, model: AbstractModel, clamp: Clamp
) -> tuple[Array, Array, tuple[int, ...]]:
    """Return the flattened log-tables, a constant to add to log Z, and the unary table's shape.

    The constant is NaN if the program omits a state that this clamp allows.
    """
    table, (sides, scopes, lows, highs) = model.state_table("Exact"), program.structure
    never = table.within(clamp).log_weights <= NEVER / 2
    if model.operator.state_counts(table) != sides:
        raise ValueError(_OTHER_MODEL)
    if table.states is not None:
        # Adding this zero gives the result its derivatives with respect to the clamped values.
        change = clamp.values - jax.lax.stop_gradient(clamp.values)
        table = table._replace(states=table.states + change[:, None])
    unary = jnp.where(never, NEVER, table.logits(model.fields))
    tops, numbers = jax.lax.stop_gradient(unary).max(axis=1), np.arange(max(sides))[None]
    summed = (np.c_[[*lows]] <= numbers) & (numbers < np.c_[[*highs]])
    constant = jnp.where(jnp.all(summed | never), tops.sum() + model.offset, jnp.nan)
    joint = tables_for(model).log_tables(model.fields, table, scopes)
    return jnp.concatenate([(unary - tops[:, None]).ravel(), joint]), constant, unary.shape
