"""Which methods `infer` runs, and what they cost to compile."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from graphs import Joint, random_factors
from oracles import Enumerated, close, random_model

import plefka as pf
from plefka._infer.bounds import upper_bound
from plefka._infer.estimates import Inference, Question, approximations, conditioned
from plefka._infer.infer import _approximate, answer
from plefka._models.clamp import as_clamp

pytestmark = pytest.mark.slow

# A weak and a strong spin glass, which between them need every method.
SPIN_GLASSES = """
import numpy as np
import plefka as pf

rng = np.random.default_rng(0)
for scale in 0.3, 1.5:
    upper = np.triu(rng.normal(0, scale / 7, (50, 50)), 1)
    model = pf.Ising(upper + upper.T, rng.normal(0, 0.2, 50))
    assert pf.infer(model, budget=np.inf, tol=0.004).doubt is None
"""


def ask(model, temperature=1.0, clamp=None):
    return Question(model, jnp.asarray(temperature, model.fields.dtype), as_clamp(clamp, model))


@pytest.mark.skipif(jax.__version__ != "0.10.2", reason="each version of XLA fuses differently")
def test_all_methods_together_stay_within_the_budget_of_kernels(tmp_path):
    # Kernels are fused before LLVM runs, so switching off its optimiser changes no count.
    flags = f"--xla_dump_to={tmp_path} --xla_dump_hlo_as_text --xla_backend_optimization_level=0"
    settings = {"XLA_FLAGS": flags, "JAX_PLATFORMS": "cpu", "JAX_ENABLE_X64": "0"}
    subprocess.run([sys.executable, "-c", SPIN_GLASSES], env=os.environ | settings, check=True)
    programs = sorted(tmp_path.glob("*after_optimizations.txt"))
    kernels = {path.name: path.read_text().count(" fusion(") for path in programs}
    # The tree-reweighted bound, Bethe and its conditioned branches all share one solver program.
    assert sum("jit__solve." in name for name in kernels) == 1, kernels
    assert any("jit_hubs." in name for name in kernels), "Conditioning did not run."
    assert len(kernels) <= 12, kernels
    assert sum(kernels.values()) <= 550, kernels


def test_a_method_runs_only_once_the_samples_have_rejected_those_before_it():
    def run(model):
        stages = []
        found = answer(model, None, 1.0, None, np.inf, 0.01, False, stages.append)
        return found, [stage[stage.index("bethe") :] for stage in stages if "bethe" in stage]

    fields = np.linspace(-1, 1, 12)
    found, stages = run(pf.Ising(np.zeros((12, 12)), fields))
    assert stages == []  # Weiss is exact for independent spins
    close(found.means, np.tanh(fields), 1e-12)
    assert run(random_model(0, 12, 3.0))[1] == ["bethe", "bethe, conditioned on 6 units"]


def test_every_method_runs_if_sampling_is_slow_to_reach_the_tolerance():
    def run(left):
        stages = []
        question, key = ask(random_model(0, 12, 0.3)), jax.random.key(0)
        _approximate(question, key, lambda: left * (len(stages) < 8), 1e-9, stages.append)
        return [stage[stage.index("bethe") :] for stage in stages if "bethe" in stage]

    assert run(left=1.0) == ["bethe"]  # which the samples accept
    assert run(left=0.6) == ["bethe", "bethe, conditioned on 6 units"]


def test_branches_solved_one_by_one_are_exact_on_a_cutset():
    rng = np.random.default_rng(0)
    edges = [(3, i) for i in (0, 1, 2, 4, 5, 6)] + [(0, 1), (1, 2), (2, 4), (4, 5), (5, 6)]
    model = pf.SparseIsing(edges, rng.choice([-1.0, 1.0], 11), rng.normal(0, 0.5, 7))
    clamp = np.arange(7) == 6, -1.0
    truth = Enumerated(model.to_dense(), 1.3, clamp)
    exact = Inference("", truth.means, (1 + np.outer(truth.means, [-1, 1])) / 2, truth.log_z)
    exact.marginals[6] = 1, 0
    for k in 2, 7:  # seven units include the clamped one
        (found,) = conditioned(ask(model, 1.3, clamp), "", k, exact)
        for ours, true in zip(found[1:], exact[1:], strict=True):
            close(ours, true, 1e-10)


def test_branches_that_cannot_occur_are_left_out():
    sides, factors = random_factors(5, 4, 5, zeros=0.3)
    truth = Joint(sides, factors)
    # Softened zeros give some weight to every state that a variable has.
    sampled = Inference("", truth.means, np.arange(max(sides))[None] < np.c_[sides], truth.log_z)
    (found,) = conditioned(ask(pf.FactorGraph(sides, factors)), "", 3, sampled)
    close((found.log_z, found.marginals), (truth.log_z, truth.means), 1e-9)


@pytest.mark.parametrize("kind", ["dense spins", "sparse categories"])
def test_the_shared_program_gives_the_results_of_bethe_and_tree_reweighted(kind):
    rng = np.random.default_rng(0)
    model, clamp = random_model(0, 9, 0.8), (np.arange(9) == 4, 1)
    if kind == "sparse categories":
        operator = pf.operators.Sparse(pf.lattice((3, 3)).edges, rng.normal(0, 0.5, 18), 9)
        model = pf.Model(pf.units.Categorical(3), operator, rng.normal(0, 0.3, (9, 3)))
    question = ask(model, 1.3, clamp)
    upper, (reweighted,) = upper_bound(question, quick=False)
    (bethe,) = dict(approximations(question, reweighted))["bethe"]()
    for found, free_energy in (reweighted, pf.TreeReweighted()), (bethe, pf.Bethe()):
        alone = pf.solve(model, free_energy, temperature=1.3, clamp=clamp)
        close((found.means, found.log_z), (alone.means, alone.log_z), 1e-9)
    close(upper, reweighted.log_z, 1e-9)
