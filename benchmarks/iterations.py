"""Loop iterations in sequence, counted on any device, with the sizes of a CPU and of a GPU.

On a GPU each costs kernel launches, and each one whose end is tested a round trip to the host.
It prints JSON: for each task and device, all iterations and the tested ones.
"""

import json
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import problems
from jax.extend.core import Literal, jaxprs_in_params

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


def _run(closed, values):
    """Evaluate a jaxpr, in Python wherever its iterations depend on values, and count them."""
    jaxpr, counts = closed.jaxpr, np.zeros(2, int)
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *values], strict=True))

    def read(atoms):
        return [x.val if isinstance(x, Literal) else known[x] for x in atoms]

    def call(inner, operands):
        results, more = _run(inner, operands)
        counts[:] += more
        return results

    for equation in jaxpr.eqns:
        operands, options, name = read(equation.invars), equation.params, equation.primitive.name
        if (count := _fixed(jaxpr.replace(eqns=[equation]))) is not None:
            results = equation.primitive.bind(
                *operands, **equation.primitive.get_bind_params(options)
            )
            results = results if equation.primitive.multiple_results else [results]
            counts[0] += count
        elif name == "while":
            first, last = options["cond_nconsts"], options["cond_nconsts"] + options["body_nconsts"]
            results, counts[1] = operands[last:], counts[1] + 1
            while call(options["cond_jaxpr"], operands[:first] + results)[0]:
                results = call(options["body_jaxpr"], operands[first:last] + results)
                counts[:] += 1
        elif name == "cond":
            results, counts[1] = (
                call(options["branches"][int(operands[0])], operands[1:]),
                counts[1] + 1,
            )
        else:  # a call; no task has a loop of unknown length within one of fixed length
            (key,) = {"jaxpr", "call_jaxpr", "call"} & set(options)
            assert name != "scan"
            results = call(options[key], operands)
        known.update(zip(equation.outvars, results, strict=True))
    return read(jaxpr.outvars), counts


def count(function, *arguments):
    closed = jax.make_jaxpr(function)(*arguments)
    if (total := _fixed(closed.jaxpr)) is not None:
        return [total, 0]
    return _run(closed, jax.tree.leaves(arguments))[1].tolist()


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
        f"`sample`, n = {n:,}, 10,000 rows": lambda: count(
            lambda key: pf.sample(large, key, 10_000), jax.random.key(0)
        ),
        f"`sequence_weights`, {rows:,} × 300": lambda: _reweighting(rows, 300),
        "The learning experiments of `reproduce`": _learning_experiments,
    }


def on(is_accelerator, task):
    jax.clear_caches()
    with mock.patch.object(device, "is_accelerator", return_value=is_accelerator):
        return task()


if __name__ == "__main__":
    found = tasks("--tiny" in sys.argv)
    print(json.dumps({name: [on(False, x), on(True, x)] for name, x in found.items()}))
