"""Budgets of kernels. A first answer is mostly compilation, at about 15 ms a kernel on a CPU."""

import json
import os
import subprocess
import sys

import jax
import pytest

SCRIPT = """
import json, jax, jax.numpy as jnp, plefka as pf

def means(model):
    solution = pf.solve(model, tol=1e-5)
    return jnp.where(solution.converged, solution.means, jnp.nan)

def batch(function):
    return jax.vmap(lambda couplings, fields: function(pf.Ising(couplings, fields)))

def kernels(function, *arguments):
    return jax.jit(function).lower(*arguments).compile().as_text().count(" fusion(")

w, h = jnp.zeros((100, 100, 100)), jnp.zeros((100, 100))
gradient = jax.value_and_grad(lambda model: jnp.sum(means(model) ** 2))
one = kernels(pf.solve, pf.Ising(w[0], h[0]))
print(json.dumps([one, kernels(batch(means), w, h), kernels(batch(gradient), w, h)]))
"""


@pytest.mark.slow
@pytest.mark.skipif(jax.__version__ != "0.10.2", reason="each version of XLA fuses differently")
def test_a_solve_a_batch_and_its_gradient_keep_their_budgets():
    # Kernels are fused before LLVM optimises them, so only the flags need to be the defaults.
    environment = {k: v for k, v in os.environ.items() if k != "XLA_FLAGS"}
    environment["JAX_PLATFORMS"] = "cpu"
    done = subprocess.run([sys.executable, "-c", SCRIPT], env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr
    one, batch, with_gradient = json.loads(done.stdout)
    assert one <= 75
    assert batch <= 90
    assert with_gradient <= 130
