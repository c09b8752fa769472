"""Count sequential loop iterations, with the block sizes of a CPU and with those of a GPU.

On a GPU each iteration costs kernel launches. An iteration whose stopping test depends on computed
values also costs a round trip to the host. The script runs on any device, and prints JSON with both
counts for each task and each set of sizes.
"""

import json
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import problems
from jax.extend.core import jaxprs_in_params

import plefka as pf
from plefka._fit.data import reweighting
from plefka._support import device
from plefka.papers import _learning


def _fixed(jaxpr):
    """The iterations of a jaxpr, or None if they depend on values."""
    total = 0
    for equation in jaxpr.eqns:
        inner, name = [*map(_fixed, jaxprs_in_params(equation.params))], equation.primitive.name
        if name == "while" or None in inner or (name == "cond" and any(inner)):
            return None
        total += equation.params["length"] * (1 + inner[0]) if name == "scan" else sum(inner[:1])
    return total


def _as_they_run(function, *arguments):
    """Count by callbacks from the loops and branches, where the iterations depend on values."""
    counts, loop, scan, cond = np.zeros(2, int), jax.lax.while_loop, jax.lax.fori_loop, jax.lax.cond

    def counted(part, *amounts):
        def run(*operands):
            jax.debug.callback(lambda: np.add(counts, amounts, out=counts))
            return part(*operands)

        return run

    def while_loop(test, body, carry):
        return loop(counted(test, 0, 1), counted(body, 1, 0), carry)

    def fori_loop(first, last, body, carry):
        is_tested = not isinstance(last, int)
        return counted(scan, 0, is_tested)(first, last, counted(body, 1, is_tested), carry)

    def branch(flag, *rest):
        return counted(cond, 0, not isinstance(flag, bool))(flag, *rest)

    with mock.patch.multiple(jax.lax, while_loop=while_loop, fori_loop=fori_loop, cond=branch):
        jax.block_until_ready(jax.jit(function)(*arguments))
    jax.effects_barrier()
    return counts.tolist()


def count(function, *arguments):
    if (total := _fixed(jax.make_jaxpr(function)(*arguments).jaxpr)) is not None:
        return [total, 0]
    jax.clear_caches()
    return _as_they_run(function, *arguments)


def _reweighting(rows, columns):
    states = np.random.default_rng(0).integers(21, size=(rows, columns), dtype=np.int8)
    alignment = mock.Mock(pf.io.Alignment, states=states, coding=[range(21)])
    kernel, counts = reweighting._count_neighbours, []

    def counted(blocks, copies, furthest):
        counts.extend(count(kernel, blocks, copies, furthest))
        return (jnp.ones_like(copies),)

    with mock.patch.multiple(reweighting, _count_neighbours=counted, _ON_HOST=0):
        pf.sequence_weights(alignment)
    return counts


def _learning_experiments():
    runs = [
        _learning.experiment(x, name)
        for x in _learning.PROTOCOLS.values()
        for name in _learning.SWEEPS
    ]
    return np.sum([count(run, jax.random.key(0)) for run in runs], axis=0).tolist()


def tasks(tiny):
    n, rows = (60, 500) if tiny else (1000, 100_000)
    model, large = (pf.Ising(**problems.dense(size)) for size in (100, n))
    return {
        "A TAP solve, n = 100": lambda: count(pf.solve, model),
        f"`sample`, n = {n:,}, 10,000 samples": lambda: count(
            lambda key: pf.sample(large, key, 10_000), jax.random.key(0)
        ),
        f"`sequence_weights`, {rows:,} sequences × 300 sites": lambda: _reweighting(rows, 300),
        "The learning experiments of `plefka reproduce`": _learning_experiments,
    }


def on(is_accelerator, task):
    jax.clear_caches()
    with mock.patch.object(device, "is_accelerator", return_value=is_accelerator):
        return task()


if __name__ == "__main__":
    found = tasks("--tiny" in sys.argv)
    print(json.dumps({name: [on(False, x), on(True, x)] for name, x in found.items()}))
