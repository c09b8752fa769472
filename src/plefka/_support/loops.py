"""The loops and branches of the solvers, which manage the batch axis themselves under `vmap`."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from . import device
from .arrays import select
from .batching import anywhere, with_batch_rule
from .packing import Packing
from .sharding import mark_varying, varying_axes

Carry = TypeVar("Carry")

_STEPS_A_TEST = 4  # on an accelerator, where each test is a round trip to the host


def only_if(flag: Array, compute: Callable[[], Carry], *, otherwise: Carry) -> Carry:
    """Return `compute()` if the flag is true. A batch skips it if no member's flag is true."""
    return jax.lax.cond(
        anywhere(flag), lambda: select(flag, compute(), otherwise), lambda: otherwise
    )


def times_to_run(flag: Array) -> Any:
    """Return how often to do light work that the flag asks for: 0 if no member does, and else 1.

    On an accelerator it is the Python number 1, since the test would cost more than the work.
    """
    return 1 if device.is_accelerator() else anywhere(flag).astype(jnp.int32)


def repeat_while(
    unfinished: Callable[[Carry], Array],
    advance: Callable[[Carry], Carry],
    carry: Carry,
    *,
    is_long: bool = False,
) -> Carry:
    """Return what `lax.while_loop` returns, with fewer kernels to compile and to launch.

    Under `vmap`, only the test and the body are batched. The loop runs until all members have
    finished, and a member that has finished keeps its carry. An accelerator takes several steps
    between two tests, unless a step `is_long`.
    """
    axes = varying_axes(carry)
    carry = mark_varying(jax.tree.map(jnp.asarray, carry), axes)
    test = eqx.filter_closure_convert(lambda x: unfinished(x), carry)
    body = eqx.filter_closure_convert(lambda x: mark_varying(advance(x), axes), carry)
    if more := varying_axes((test, body)) - axes:
        return repeat_while(unfinished, advance, mark_varying(carry, more), is_long=is_long)
    steps = 1 if is_long else device.sized(1, _STEPS_A_TEST)
    return with_batch_rule(_repeat_one, _repeat_batch, test, body, carry, steps)


def _repeat_one(test: Callable, body: Callable, carry: Any, steps: int) -> Any:
    if steps > 1:
        body = functools.partial(_unless_finished, test, body)
    return _repeat(test, body, carry, steps)


def _repeat_batch(size: Any, axes: Any, test: Any, body: Any, carry: Any, steps: int) -> Any:
    carry = jax.vmap(lambda x: x, (axes[2],), axis_size=size)(carry)
    tests = eqx.filter_vmap(lambda test, x: test(x), in_axes=(axes[0], 0))
    bodies = eqx.filter_vmap(_unless_finished, in_axes=(*axes[:2], 0))
    return _repeat(lambda x: tests(test, x).any(), lambda x: bodies(test, body, x), carry, steps)


def _unless_finished(test: Callable, body: Callable, carry: Any) -> Any:
    return select(test(carry), body(carry), carry)


def _repeat(test: Callable, body: Callable, carry: Any, steps: int) -> Any:
    packing = Packing(carry)

    def step(stacks: list[Array]) -> list[Array]:
        return packing.pack(body(packing.unpack(stacks)))

    def several(stacks: list[Array]) -> list[Array]:
        return jax.lax.fori_loop(0, steps, lambda _, x: step(x), stacks)

    advance = several if steps > 1 else step
    stacks = jax.lax.while_loop(lambda x: test(packing.unpack(x)), advance, packing.pack(carry))
    return packing.unpack(stacks)
