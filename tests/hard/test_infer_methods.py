"""Which methods `infer` runs, what they cost to compile, and how accurate its answers are."""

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


@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.mark.slow
def test_every_method_runs_if_sampling_is_slow_to_reach_the_tolerance():
    def run(left):
        stages = []
        question, key = ask(random_model(0, 12, 0.3)), jax.random.key(0)
        _approximate(question, key, lambda: left * (len(stages) < 8), 1e-9, stages.append)
        return [stage[stage.index("bethe") :] for stage in stages if "bethe" in stage]

    assert run(left=1.0) == ["bethe"]  # which the samples accept
    assert run(left=0.6) == ["bethe", "bethe, conditioned on 6 units"]


@pytest.mark.slow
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


@pytest.mark.slow
def test_branches_that_cannot_occur_are_left_out():
    sides, factors = random_factors(5, 4, 5, zeros=0.3)
    truth = Joint(sides, factors)
    # Softened zeros give some weight to every state that a variable has.
    sampled = Inference("", truth.means, np.arange(max(sides))[None] < np.c_[sides], truth.log_z)
    (found,) = conditioned(ask(pf.FactorGraph(sides, factors)), "", 3, sampled)
    close((found.log_z, found.marginals), (truth.log_z, truth.means), 1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["dense spins", "sparse categories"])
def test_the_shared_program_gives_the_results_of_bethe_and_tree_reweighted(kind):
    rng = np.random.default_rng(0)
    model = random_model(0, 12, 0.8)
    if kind == "sparse categories":
        operator = pf.operators.Sparse(pf.lattice((3, 3)).edges, rng.normal(0, 0.5, 18), 9)
        model = pf.Model(pf.units.Categorical(3), operator, rng.normal(0, 0.3, (9, 3)))
    clamp = np.arange(len(model.fields)) == 4, 1
    question = ask(model, 1.3, clamp)
    upper, (reweighted,) = upper_bound(question, quick=False)
    (bethe,) = dict(approximations(question, reweighted))["bethe"]()
    for found, free_energy in (reweighted, pf.TreeReweighted()), (bethe, pf.Bethe()):
        alone = pf.solve(model, free_energy, temperature=1.3, clamp=clamp)
        close((found.means, found.log_z), (alone.means, alone.log_z), 1e-9)
    close(upper, reweighted.log_z, 1e-9)


def covers(found, marginals, log_z):
    assert found.doubt is None
    assert np.abs(np.asarray(found.marginals) - marginals).mean() <= 3 * found.error + 1e-3 < 0.05
    assert abs(found.log_z - log_z) <= 5 * found.log_z_error < 0.5
    assert found.log_z_bounds[0] <= log_z <= found.log_z_bounds[1] < np.inf


@pytest.mark.slow
def test_infer_states_its_error_with_exact_sums_switched_off():
    options = {"exact": False, "budget": np.inf, "tol": 0.01}
    for scale in 0.3, 3.0:
        model = random_model(0, 12, scale)
        truth, found = Enumerated(model), pf.infer(model, **options)
        covers(found, (1 + np.outer(truth.means, [-1, 1])) / 2, truth.log_z)
        close(found.means, truth.means, 0.05)
    sides, factors = random_factors(3, zeros=0.1)
    truth = Joint(sides, factors)
    covers(pf.infer(pf.FactorGraph(sides, factors), **options), truth.means, truth.log_z)


@pytest.mark.slow
def test_spins_without_fields_have_marginals_of_one_half_unless_one_is_clamped():
    model = pf.Ising(random_model(0, 12, 3.0).couplings)
    options = {"exact": False, "budget": np.inf, "tol": 0.01}
    for found, method in (pf.infer(model), "exact"), (pf.infer(model, **options), "symmetry"):
        assert (found.method, found.error, found.means.shape) == (method, 0, (12,))
        assert np.all(found.marginals == 0.5)
        assert not found.means.any()
        assert abs(found.log_z - Enumerated(model).log_z) <= 5 * found.log_z_error + 1e-10 < 0.5
    clamp = np.arange(12) == 1, 1.0
    close(pf.infer(model, clamp=clamp).means, Enumerated(model, 1, clamp).means, 1e-11)


def test_a_triplet_breaks_the_symmetry_of_spins_without_fields():
    pairs = np.zeros((3, 3))
    pairs[0, 1] = pairs[1, 0] = 1.0
    found = pf.infer(pf.TripletIsing([(0, 1, 2)], [0.5], pairs))
    close(found.means, np.array([0, 0, np.tanh(1) * np.tanh(0.5)]), 1e-12)


def test_infer_is_exact_where_it_can_be():
    model, clamp = random_model(0, 12, 3.0), (np.arange(12) == 1, 1.0)
    truth, found = Enumerated(model, 0.5, clamp), pf.infer(model, temperature=0.5, clamp=clamp)
    assert (found.method, found.error, found.marginals[1, 0]) == ("exact", 0, 0)
    close((found.log_z_bounds, found.means), ((truth.log_z,) * 2, truth.means), 1e-11)


@pytest.mark.slow
def test_infer_says_when_nothing_can_be_trusted():
    with pytest.warns(UserWarning, match="The estimates and their errors cannot be trusted"):
        found = pf.infer(random_model(0, 300, 30.0), budget=1e-9)
    assert "NOT TO BE TRUSTED" in repr(found)
