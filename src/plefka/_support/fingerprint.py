"""A hash of the computation in a traced function, which is the same in every process.

The digest of each value is made from its operation and the digests of that operation's inputs. The
result therefore covers helper functions and closed-over arrays, and does not depend on names,
comments or unused code.
"""

import enum
import hashlib
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax.extend.core import Literal

from .checks import is_key


def fingerprint(*parts: Any) -> str:
    """Return a digest of the arguments: jaxprs, arrays, plain values, or lists of these."""
    return _digest(parts, {})


def _digest(value: Any, known: dict[int, str]) -> str:
    if hasattr(value, "eqns"):
        if id(value) not in known:  # A function with many call sites is hashed only once.
            known[id(value)] = _of_jaxpr(value, known)
        return known[id(value)]
    if isinstance(value, tuple | list):
        return _hash(*(_digest(item, known) for item in value))
    if is_key(value):
        value = jax.random.key_data(value)
    if eqx.is_array_like(value):
        array = np.asarray(value)
        return _hash(array.dtype.name, array.shape, hashlib.sha256(array.tobytes()).hexdigest())
    # Other objects are hashed by their type alone, as their text may contain a memory address.
    return _hash(value if isinstance(value, str | np.dtype | enum.Enum) else type(value).__name__)


def _of_jaxpr(closed: Any, known: dict[int, str]) -> str:
    jaxpr = getattr(closed, "jaxpr", closed)
    digests = {
        variable: _hash(place, variable.aval.str_short())
        for place, variable in enumerate([*jaxpr.invars, *jaxpr.constvars])
    }
    for variable, value in zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=False):
        digests[variable] = _digest(value, known)

    def read(atoms: Any) -> list[str]:
        return [_digest(x.val, known) if isinstance(x, Literal) else digests[x] for x in atoms]

    for equation in jaxpr.eqns:
        options = [item for item in sorted(equation.params.items()) if item[0] != "name"]
        step = _hash(equation.primitive.name, _digest(options, known), *read(equation.invars))
        digests |= {variable: f"{step}.{i}" for i, variable in enumerate(equation.outvars)}
    return _hash(*read(jaxpr.outvars))


def _hash(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()
