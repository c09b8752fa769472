"""`solve` under `shard_map`, `jax.export`, strict dtype promotion and a GPU's precision."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, PartitionSpec
from oracles import close, random_family, random_model
from parts import Ring, TiltedBlumeCapel

import plefka as pf
from plefka._support import device

MODEL, TEMPERATURES = random_model(0, 6), np.linspace(1, 2, 40)
OWN_PARTS = pf.Model(TiltedBlumeCapel(jnp.array(0.3)), Ring(jnp.array(0.2)), MODEL.fields)
REGRESSION = pf.linear_regression(pf.units.SpikeAndSlab(0.3), MODEL.couplings[:2], [1, 0], 0.5)
CASES = {
    "TAP": (MODEL, pf.TAP(), None),
    "Bethe": (MODEL, pf.Bethe(), None),
    "Newton": (MODEL, pf.Plefka(3), pf.Newton()),
    "Exact": (MODEL, pf.Exact(), None),
    "AdaptiveTAP": (MODEL, pf.AdaptiveTAP(), pf.Anderson()),
    "Potts, TAP": (random_family("potts", 0, 1.0), pf.TAP(), None),
    "Potts, Bethe": (random_family("potts", 0, 1.0), pf.Bethe(), None),
    "triplets": (random_family("triplet", 0, 1.0), pf.Exact(), None),
    "Conditioned": (MODEL, pf.Conditioned(pf.Weiss(), 1), None),
    "own parts": (OWN_PARTS, pf.AdaptiveTAP(), None),
    "regression": (REGRESSION, pf.AdaptiveTAP(), None),
}


def slopes(model, free_energy, solver):
    def first_mean(temperature):
        return pf.solve(model, free_energy, temperature=temperature, solver=solver).means.ravel()[0]

    return jax.vmap(jax.value_and_grad(first_mean))


def split(function):
    mesh = jax.make_mesh((1,), ("batch",), (AxisType.Auto,))
    parts = PartitionSpec("batch")
    return jax.shard_map(function, mesh=mesh, in_specs=parts, out_specs=parts)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_every_kind_of_solve_passes_the_checks_of_shard_map_and_of_strict_promotion(name):
    with jax.numpy_dtype_promotion("strict"):
        shapes = jax.eval_shape(split(slopes(*CASES[name])), TEMPERATURES)
    assert [x.shape for x in shapes] == [(40,), (40,)]


@pytest.mark.slow
def test_shard_map_strict_promotion_and_export_give_the_plain_results():
    function = slopes(*CASES["TAP"])
    expected = jax.jit(function)(TEMPERATURES)
    with jax.numpy_dtype_promotion("strict"):
        close(jax.jit(split(function))(TEMPERATURES), expected, 1e-12)
    any_count = jax.ShapeDtypeStruct(jax.export.symbolic_shape("count"), TEMPERATURES.dtype)
    exported = jax.export.export(jax.jit(function))(any_count)
    close(exported.call(TEMPERATURES), expected, 1e-12)
    close(exported.call(TEMPERATURES[:3]), [x[:3] for x in expected], 1e-12)


@pytest.mark.slow
def test_the_limits_of_a_solve_may_differ_between_devices():
    steps = split(jax.vmap(lambda count: pf.solve(MODEL, max_steps=count, tol=0.0).steps))
    np.testing.assert_array_equal(jax.jit(steps)(jnp.arange(3)), [0, 1, 2])


class NextNeighbours(pf.AbstractFreeEnergy):
    def interaction(self, model, m):
        strong = model.couplings > 0.1
        return -m @ (model.couplings + jnp.where(strong @ strong, 0.01, 0)) @ m / 2


@pytest.mark.slow
def test_a_free_energy_may_multiply_boolean_matrices_in_a_batch():
    def means(temperature):
        return pf.solve(MODEL, NextNeighbours(), temperature=temperature).means

    for temperature, m in zip(TEMPERATURES, jax.vmap(means)(TEMPERATURES), strict=True):
        w = np.asarray(MODEL.couplings) / temperature
        w = w + 0.01 * ((w > 0.1) @ (w > 0.1))
        close(m, np.tanh(MODEL.fields / temperature + w @ m), 1e-10)


class Matrix(pf.operators.AbstractOperator):
    couplings: jax.Array

    def apply(self, x, power=1):
        return self.couplings**power @ x


class Quadratic(pf.AbstractFreeEnergy):
    def interaction(self, model, m):
        return -m @ model.apply(m) / 2


@pytest.mark.parametrize("free_energy", [pf.TAP(), Quadratic()])
def test_a_users_products_run_at_full_precision_on_an_accelerator(monkeypatch, free_energy):
    def loss(couplings):
        model = pf.Model(pf.units.Spin(), Matrix(couplings), MODEL.fields)
        return pf.solve(model, free_energy).means[0] + free_energy(model, np.zeros(6))

    monkeypatch.setattr(device, "is_accelerator", lambda: True)
    jax.clear_caches()
    text = jax.jit(jax.value_and_grad(loss)).lower(MODEL.couplings).as_text()
    jax.clear_caches()
    products = re.findall("dot_general.*", text)
    assert products
    assert [x for x in products if "HIGHEST" not in x] == []
