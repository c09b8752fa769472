"""Run by test_sharding.py on four devices: the errors, and the largest arrays on any device."""

import json
import re

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from oracles import random_model

import plefka as pf

gathered, value = [], type(jnp.zeros(1))._value


def spy(array):
    if not array.is_fully_replicated:
        gathered.append(array.size)
    return value.fget(array)


type(jnp.zeros(1))._value = property(spy)


def largest(compiled):
    shapes = re.findall(r"\b(?:f32|f64|s8|s32|pred)\[([\d,]+)\]", compiled.as_text())
    return max(int(np.prod([*map(int, shape.split(","))])) for shape in shapes)


def slopes(couplings):
    def loss(couplings):
        return jnp.sum(pf.solve(pf.Ising(couplings, model.fields)).means ** 2)

    return jax.grad(loss)(couplings)


def fitted(rows):
    return [pf.fit(rows, method).model.couplings for method in ("tap", "pseudolikelihood")]


def errors(found, expected):
    pairs = zip(found, expected, strict=True)
    return [np.abs(np.asarray(a) - np.asarray(b)).max() for a, b in pairs]


def report_for(axes):
    """Compare the results on a mesh with this type of axis with the results on one device."""
    mesh = jax.make_mesh((4,), ("x",), (AxisType[axes],))
    split = NamedSharding(mesh, PartitionSpec("x"))
    couplings, sharded_rows = jax.device_put((model.couplings, rows), split)
    gathered.clear()

    sharded = pf.Ising(couplings, model.fields)
    solution = pf.solve(sharded)
    compiled = jax.jit(slopes).lower(couplings).compile()
    found = [solution.means, pf.response(sharded, solution, np.ones(64)), *fitted(sharded_rows)]
    report = {"to_host": max(gathered, default=0), "couplings": largest(compiled)}
    report["rows"] = largest(jax.jit(fitted).lower(sharded_rows).compile())
    report["errors"] = errors([*found, compiled(couplings)], plain)
    assert gathered  # That comparison gathers arrays, which shows that the spy works.
    with jax.set_mesh(mesh):
        weighted = pf.fit(sharded_rows > 0, "tap", weights=jax.device_put(counts, split))
        swept = pf.sweep(lambda key: jax.random.normal(key), n_seeds=5).values
    assert weighted.coding == on_host.coding
    drawn = jax.random.normal(jax.random.fold_in(jax.random.key(0), 3))
    report["errors"] += errors(
        (weighted.model.couplings, weighted._signature, swept[3]),
        (on_host.model.couplings, on_host._signature, drawn),
    )
    return report


model = random_model(0, 64)
rows = np.sign(np.random.default_rng(0).normal(size=(40_004, 8)).cumsum(axis=1))
counts = np.arange(len(rows)) % 3.0
wanted = pf.solve(model)
plain = [
    wanted.means,
    pf.response(model, wanted, np.ones(64)),
    *fitted(rows),
    jax.jit(slopes)(model.couplings),
]
on_host = pf.fit((rows > 0).astype(int), "tap", weights=counts)
print(json.dumps({axes: report_for(axes) for axes in ("Auto", "Explicit")}))
