"""Traced functions kept on disk, for the command line.

JAX's own cache saves compiling, but each new process must still trace a function to look it up.
For a small table that tracing is most of the work.
"""

import contextlib
import contextvars
import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import equinox as eqx
import jax

from .arrays import is_concrete

Function = TypeVar("Function", bound=Callable)

# It must be as private as JAX's cache, since both hold code. None turns the cache off.
folder: contextvars.ContextVar[Path | None] = contextvars.ContextVar("folder", default=None)


def cached_jit(function: Function) -> Function:
    """`eqx.filter_jit` for a function that returns a tuple of arrays; traced once a `folder`."""
    plain, known = eqx.filter_jit(function), {}

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        place = folder.get()
        if place is None or not is_concrete(arguments):
            return plain(*arguments)
        arrays, static = eqx.partition(arguments, eqx.is_array)
        leaves, structure = jax.tree.flatten(arrays)
        signature = (*map(jax.typeof, leaves), structure, *jax.tree.leaves(static))
        signature += (jax.config.values["jax_enable_x64"],)
        if signature not in known:
            text = repr((function.__module__, function.__qualname__, signature, environment()))
            known[signature] = _load_or_trace(
                place / f"{hashlib.sha256(text.encode()).hexdigest()}-trace",
                lambda leaves: function(
                    *eqx.combine(jax.tree.unflatten(structure, leaves), static)
                ),
                leaves,
            )
        return known[signature](leaves)

    return cast(Function, call)


def _load_or_trace(path: Path, function: Callable, leaves: list) -> Callable:
    try:
        content = path.read_bytes()
    except OSError:
        content = b""
    if content[:32] != hashlib.sha256(content[32:]).digest():  # absent, or not written in full
        body = jax.export.export(jax.jit(function))(leaves).serialize()
        content = hashlib.sha256(body).digest() + body
        with contextlib.suppress(OSError):
            path.write_bytes(content)
    return jax.jit(jax.export.deserialize(bytearray(content[32:])).call)


@functools.cache
def environment() -> tuple:
    """All else that a trace depends on."""
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    code = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
    return code, jax.__version__, eqx.__version__, jax.default_backend()
