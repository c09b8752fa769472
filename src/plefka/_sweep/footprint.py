"""An estimate of the memory that a traced function needs, made without compiling it."""

from typing import Any

from jax.extend.core import Var, jaxprs_in_params


def footprint(jaxpr: Any) -> int:
    """Return the largest number of bytes that are live at once in a jaxpr.

    This is usually an overestimate, because the compiler fuses some arrays away.
    """
    return sum(map(_nbytes, [*jaxpr.constvars, *jaxpr.invars])) + _beyond_inputs(jaxpr, {})


def _beyond_inputs(jaxpr: Any, known: dict[int, int]) -> int:
    if id(jaxpr) not in known:  # A function with many call sites is analysed only once.
        alive, most = {x for x in jaxpr.outvars if isinstance(x, Var)}, 0
        alive -= (inputs := {*jaxpr.constvars, *jaxpr.invars})
        total = sum(map(_nbytes, alive))
        for equation in reversed(jaxpr.eqns):
            made = sum(map(_nbytes, alive.intersection(equation.outvars)))
            used = {x for x in equation.invars if isinstance(x, Var)} - inputs - alive
            inner = [_beyond_inputs(x, known) for x in jaxprs_in_params(equation.params)]
            total += sum(map(_nbytes, used)) - made
            most = max(most, total + max([made, *inner]))
            alive.difference_update(equation.outvars)
            alive |= used
        known[id(jaxpr)] = most
    return known[id(jaxpr)]


def _nbytes(variable: Any) -> int:
    kind = variable.aval
    return kind.size * kind.dtype.itemsize if hasattr(kind, "dtype") else 0
