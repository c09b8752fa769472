"""Files of format version 1, which every release must open whole. They are never written again."""

import json
import shutil
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import optax
import pytest
from oracles import Enumerated, Summed, close

import plefka as pf

FOLDER = Path(__file__).with_name("format-v1")
PAIRS = np.array([[0, 0.5, 0], [0.5, 0, -1], [0, -1, 0]])
FIELDS = np.array([0.25, np.inf, -2])
MODELS = {
    "ising": lambda: pf.Ising(PAIRS.astype(np.float32), FIELDS.astype(np.float32), 1.5),
    "sparse-ising": lambda: pf.SparseIsing([[0, 1], [2, 1]], [0.5, -1], FIELDS, 1.5),
    "rbm": lambda: pf.RBM(PAIRS[:, :2], FIELDS, [1.0, 3.0], 1.5),
    "potts": lambda: pf.Potts(
        np.einsum("ij,ab->iajb", PAIRS, [[1, 2], [2, 3]]), np.c_[-FIELDS, np.ones(3)], 1.5
    ),
    "triplet-ising": lambda: pf.TripletIsing([[2, 0, 1]], [0.75], PAIRS, FIELDS, 1.5),
    "k-pairwise": lambda: pf.KPairwise(PAIRS, FIELDS, [0.5, -1, 0, 2], 1.5),
    "factor-graph": lambda: pf.FactorGraph(
        [3, 2, 1], [((0, 2, 1), np.where(PAIRS == 0.5, -np.inf, PAIRS)[:, None, :2]), ((), 1.5)]
    ),
    "belief-network": lambda: pf.BeliefNetwork([PAIRS[:, :2], PAIRS[:1]], np.arange(6) / 4),
    "kinetic-ising": lambda: pf.KineticIsing(np.triu(PAIRS), PAIRS[:2]),
}
units, operators = pf.units, pf.operators
STACK = units.Stacked(
    (units.Gaussian([0.5]), 1), (units.Binary(), 1), (units.Discrete([0, 2], [1, -np.inf]), 1)
)
KERNEL = operators.GaussianKernel(PAIRS[:, :2], 0.75)
PARTS = {
    "stacked-layered": (STACK, operators.Layered([[[0.5]], [[-1.0]]]), ()),
    "sphere-convolution": (units.Sphere(2), operators.Convolution([1, 0, 1], 3, periodic=True), 2),
    "categorical-sparse": (units.Categorical(2), operators.Sparse([[2, 0]], [PAIRS[1:, :2]], 3), 2),
    "spin-low-rank": (units.Spin(), operators.LowRank(PAIRS[:2]), ()),
    "discrete-dense": (units.Discrete([-1, 0, 1], PAIRS), operators.Dense(PAIRS), ()),
    "spin-gaussian-kernel": (units.Spin(), KERNEL, ()),
    "categorical-kronecker": (units.Categorical(2), operators.Kronecker(KERNEL, PAIRS[1:, 1:]), 2),
    "spike-and-slab": (units.SpikeAndSlab([0.25, 0.5, 0.75], 2), operators.Dense(PAIRS), ()),
    "negative-low-rank": (units.Spin(), operators.NegativeLowRank(PAIRS[:2]), ()),
}
MODELS["model-self-coupled"] = lambda: pf.Model(
    STACK, operators.Dense(PAIRS), np.full(3, 0.25), 1.5, self_couplings=[-1, 0.5, 2]
)
MODELS |= {
    f"model-{name}": lambda x=x: pf.Model(*x[:2], np.full((3, *np.ravel(x[2])), 0.25), 1.5)
    for name, x in PARTS.items()
}
ROWS = np.array([[1, 1, -1], [-1, -1, 1], [1, -1, 1.0]])


def saved(name):
    return FOLDER / f"{name}.safetensors"


@pytest.mark.slow
@pytest.mark.parametrize("family", MODELS)
def test_a_model_of_each_family(family):
    assert eqx.tree_equal(pf.io.load(saved(family)), MODELS[family]())


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["discrete-dense", "categorical-sparse", "spin-low-rank", "categorical-kronecker"]
)
def test_the_commands_take_a_model_of_parts(command, name):
    model, path = MODELS[f"model-{name}"](), saved(f"model-{name}")
    found, wanted = json.loads(command("infer", path, "--json").out), pf.solve(model, pf.Exact())
    close(np.array(found["marginals"]), np.exp(wanted.log_marginals), 1e-9)
    drawn = json.loads(command("sample", path, "--json").out)["samples"]
    assert np.isfinite(eqx.filter_jit(model.log_weight)(np.array(drawn))).all()


def test_an_ising_fit():
    found = pf.io.load_fit(saved("ising-fit"))
    assert (found.method, found.n_samples) == ("exact", 10)
    assert (found.names, found.coding) == (("rain", "café"), (("no", "yes"), ("0", "1")))
    # It was fitted to counts of 4, 1, 2 and 3, and two spins can match any four counts.
    close(Enumerated(found.model).p, np.array([0.4, 0.1, 0.2, 0.3]), 1e-11)


def test_a_potts_fit():
    found = pf.io.load_fit(saved("potts-fit"))
    assert (found.method, found.n_samples, found.names) == ("pseudolikelihood", 21, ("sky", "wet"))
    assert found.coding == (("blue", "grey", "red"), ("no", "yes"))
    close(Summed(found.model).p, np.array([1, 2, 0, 3, 4, 0, 5, 6, 0]) / 21, 1e-7)


def test_a_training_goes_on():
    def run(start):
        return pf.train(start, ROWS, optax.adam(0.1), key=jax.random.key(0), steps=2)

    earlier = pf.io.load_training(saved("training"))
    assert (earlier.steps, earlier.log_likelihoods.shape, earlier.errors) == (3, (3,), None)
    later = run(earlier)
    assert later.steps == 5
    assert np.abs(later.model.weights - run(earlier.model).model.weights).max() > 1e-3


@pytest.mark.slow
def test_a_checkpoint_of_the_command_resumes(command, tmp_path):
    np.savetxt(tmp_path / "rows.csv", ROWS, "%d", ",")
    checkpoint = shutil.copy(saved("checkpoint"), tmp_path)
    options = ("--hidden", 2, "--epochs", 320, "--no-check", "--checkpoint", checkpoint)
    done = command("fit", tmp_path / "rows.csv", *options)
    assert done.code == 0
    assert "after 10 steps" in done.err
    assert pf.io.load_training(checkpoint).steps == 40


@pytest.mark.slow
def test_an_ordinal_fit_with_a_warning_and_a_fit_by_elasso():
    ordinal, sparse = (pf.io.load_fit(saved(name)) for name in ("ordinal-fit", "elasso-fit"))
    assert (ordinal.warnings, ordinal.coding[0]) == (("Not to be sampled.",), ("1", "2", "4"))
    close(pf.solve(ordinal.model, pf.Exact()).means, np.array([7, 8]) / 3, 1e-9)
    assert (sparse.method, sparse._selection.tolist()) == ("elasso", [0.5, 1])


def test_a_kinetic_fit_and_a_deep_machine():
    kinetic, deep = (pf.io.load_fit(saved(name)) for name in ("kinetic-fit", "deep-fit"))
    assert (kinetic.method, kinetic.n_samples, kinetic.names) == ("kinetic-likelihood", 7, ("a",))
    # After -1 came +1 in two of three steps, and after +1 in two of four.
    close(np.exp(kinetic.model.log_likelihood([[-1], [1], [1]])), np.array([2 / 3, 1 / 2]), 1e-8)
    assert (deep.method, deep.names[2:]) == ("dbm-tap", ("3", "hidden 1", "hidden 2", "hidden 3"))
    assert [w.shape for w in deep.model.operator.weights] == [(3, 2), (2, 1)]
