"""The memory of a traced function, before the compiler has seen it."""

from typing import Any

from jax.extend.core import Var, jaxprs_in_params


def footprint(jaxpr: Any) -> int:
    """The most bytes alive at once. Mostly too many, since the compiler fuses some arrays away."""
    return sum(map(_nbytes, [*jaxpr.constvars, *jaxpr.invars])) + _beyond_inputs(jaxpr, {})


def _beyond_inputs(jaxpr: Any, known: dict[int, int]) -> int:
    if id(jaxpr) not in known:  # a function that is called in many places is read once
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
