"""What a new device could get wrong, in float32. As a script it needs no pytest: see bench-gpu."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from oracles import Enumerated, close, random_model, stack

import plefka as pf

KEY = jax.random.key(0)


def tap_map(model, m):
    w, h = np.asarray(model.couplings, float), np.asarray(model.fields, float)
    return np.tanh(h + w @ m - m * (w**2 @ (1 - m**2)))


def test_batches_of_each_layout_reach_the_default_tolerance():
    for n, count in (8, 300), (200, 20):
        scales = np.linspace(0.1, 0.7, count)
        models = [random_model(k, n, scale, dtype=np.float32) for k, scale in enumerate(scales)]
        found = jax.vmap(pf.solve)(stack(models))
        assert found.converged.all()
        for model, m in zip(models, np.asarray(found.means, float), strict=True):
            close(tap_map(model, m), m, 3e-6)


def test_a_gradient_through_shared_couplings_is_the_covariance():
    model = random_model(0, 200, dtype=np.float32)

    def both(temperature):
        def total(fields):
            solution = pf.solve(pf.Ising(model.couplings, fields), temperature=temperature)
            return solution.means.sum(), solution

        gradient, solution = jax.grad(total, has_aux=True)(model.fields)
        return temperature * gradient, pf.covariance(model, solution).sum(axis=1)

    close(*jax.jit(jax.vmap(both))(jnp.linspace(1, 2, 10, dtype=jnp.float32)), 1e-4)


def test_a_ferromagnet_leaves_its_saddle():
    found = pf.solve(pf.lattice((30, 30), np.float32(0.4)), pf.Weiss())
    m = np.asarray(found.means, float)
    assert found.converged
    close(np.abs(m), np.full(900, 0.890643), 1e-4)  # the root of m = tanh(1.6 m)


def short_chain():
    fields = np.linspace(-0.5, 0.5, 10, dtype=np.float32)
    return pf.lattice((10,), np.float32(0.6), fields, periodic=False)


def test_exact_sums_and_messages_on_a_chain_agree_with_enumeration():
    chain = short_chain()
    truth = Enumerated(chain.to_dense())
    for free_energy in pf.Exact(), pf.Bethe():
        found = pf.solve(chain, free_energy)
        close((found.means, found.log_z), (truth.means, truth.log_z), 2e-5)


def check_samples(model):
    truth = Enumerated(short_chain().to_dense())
    close(pf.sample(model, KEY, 10_000).mean(axis=0), truth.means, 0.05)  # five standard errors


def test_samples_of_a_dense_model_agree_with_enumeration():
    check_samples(short_chain().to_dense())


def test_samples_of_a_sparse_model_agree_with_enumeration():
    check_samples(short_chain())  # SciPy colours its graph


def test_a_sweep_of_machines_learns_xor():
    task = pf.papers.parity(2)

    def experiment(key):
        start, key = jax.random.split(key)
        model = task.random_model(start, 1.0, dtype=np.float32)
        options = {"n_inputs": task.n_inputs, "mask": task.mask, "steps": 60}
        return pf.train(model, task.data, optax.sgd(1.0), key=key, **options).errors

    errors = pf.sweep(experiment, n_seeds=200).values.mean(axis=0)
    assert errors[-1] < errors[0] / 2


if __name__ == "__main__":
    print(jax.devices())
    for name, test in dict(globals()).items():
        if name.startswith("test_"):
            try:
                test()
                print("passed:", name, flush=True)
            except ModuleNotFoundError as error:
                if error.name.partition(".")[0] != "scipy":
                    raise
                print("skipped, since SciPy is not installed:", name, flush=True)
