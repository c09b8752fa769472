"""Run by test_sharding.py on four devices: the errors, and the largest arrays on any device."""

import json
import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from oracles import random_model

import plefka as pf

mesh = jax.make_mesh((4,), ("x",), (AxisType[sys.argv[1]],))
split = NamedSharding(mesh, PartitionSpec("x"))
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


model = random_model(0, 64)
couplings = jax.device_put(model.couplings, split)
rows = np.sign(np.random.default_rng(0).normal(size=(40_004, 8)).cumsum(axis=1))
sharded_rows = jax.device_put(rows, split)

sharded = pf.Ising(couplings, model.fields)
solution, wanted = pf.solve(sharded), pf.solve(model)
compiled = jax.jit(slopes).lower(couplings).compile()
found = [solution.means, pf.response(sharded, solution, np.ones(64)), *fitted(sharded_rows)]
report = {"to_host": max(gathered, default=0), "couplings": largest(compiled)}
report["rows"] = largest(jax.jit(fitted).lower(sharded_rows).compile())
found.append(compiled(couplings))
plain = [
    wanted.means,
    pf.response(model, wanted, np.ones(64)),
    *fitted(rows),
    slopes(model.couplings),
]
report["errors"] = [
    np.abs(np.asarray(a) - np.asarray(b)).max() for a, b in zip(found, plain, strict=True)
]
assert gathered  # by that comparison, which shows that the spy sees
with jax.set_mesh(mesh):
    counts = jax.device_put(np.arange(len(rows)) % 3.0, split)
    weighted = pf.fit(sharded_rows > 0, "tap", weights=counts)
    swept = pf.sweep(lambda key: jax.random.normal(key), n_seeds=5).values
on_host = pf.fit((rows > 0).astype(int), "tap", weights=np.asarray(counts))
assert weighted.coding == on_host.coding
pairs = [
    (weighted.model.couplings, on_host.model.couplings),
    (weighted._signature, on_host._signature),
]
pairs += [(swept[3], jax.random.normal(jax.random.fold_in(jax.random.key(0), 3)))]
report["errors"] += [np.abs(np.asarray(a) - np.asarray(b)).max() for a, b in pairs]
print(json.dumps(report))
