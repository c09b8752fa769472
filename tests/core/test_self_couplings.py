"""Self-couplings, against the sum over states with a diagonal in the couplings."""

import equinox as eqx
import jax
import numpy as np
import pytest
from oracles import close
from parts import BlumeCapel, Ring, Truth, kind, names, symmetric

import plefka as pf

KEY = jax.random.key(0)
W, FIELDS = symmetric(0, 4, 0.25), np.array([0.3, -0.2, 0.1, 0.4])
CHAIN = W * (np.abs(np.subtract.outer(range(4), range(4))) == 1)
D = np.array([-0.6, 0.2, -0.3, 0.5])


def example(name, couplings=W, temperature=0.8):
    units, sites = kind(name)
    model = pf.Model(units, pf.operators.Dense(couplings), FIELDS, 0.2, self_couplings=D)
    return model, Truth(sites, couplings + np.diag(D), FIELDS, 0.2, temperature)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "free_energy"),
    [
        ("Spin", pf.Exact()),
        ("Stacked lists", pf.Exact()),
        ("Discrete", pf.Bethe()),
        ("Discrete", pf.Kikuchi()),
        ("Gaussian", pf.AdaptiveTAP()),
    ],
    ids=names,
)
def test_exact_methods_give_the_sums_on_a_chain(name, free_energy):
    model, truth = example(name, CHAIN)
    found = pf.solve(model, free_energy, temperature=0.8)
    close((found.log_z, found.means), (truth.log_z, truth.means), 1e-8)
    close(model.log_weight(truth.states[::7][:50]), truth.log_weights[::7][:50], 1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("free_energy", [pf.Weiss(), pf.Plefka(3)], ids=names)
def test_they_equal_a_change_of_the_units_own_parameters(free_energy):
    def log_z(units, **options):
        model = pf.Model(units, Ring(0.3), FIELDS, **options)
        return pf.solve(model, free_energy, temperature=0.8).log_z

    own = kind("TiltedBlumeCapel")[0]
    close(log_z(own, self_couplings=0.5), log_z(type(own)(0.4 - 0.5 / 2)), 1e-10)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Discrete", "Stacked"])
def test_samples_have_the_moments(name):
    model, truth = example(name)
    drawn = np.asarray(pf.sample(model, KEY, 20_000, temperature=0.8, n_chains=100))
    deviations = np.sqrt(np.diag(truth.covariance))
    close((drawn.mean(axis=0) - truth.means) / deviations, np.zeros(4), 0.04)
    close(drawn.std(axis=0) / deviations, np.ones(4), 0.04)


def test_they_can_be_read_back_and_added_to():
    model, _ = example("Stacked")
    close(model.self_couplings, D, 0)
    more = pf.Model(model.units, model.operator, FIELDS, self_couplings=-1)
    close(more.self_couplings, D - 1, 1e-15)
    assert not pf.Ising(W).self_couplings.any()


@pytest.mark.slow
def test_gaussian_units_that_they_let_run_away_have_no_distribution():
    def status(d):
        model = pf.Model(pf.units.Gaussian(), Ring(0.25), FIELDS, self_couplings=d)
        return pf.solve(model, pf.Weiss()).status

    expected = [pf.Status.CONVERGED, pf.Status.NO_DISTRIBUTION, pf.Status.INVALID_INPUT]
    assert jax.vmap(status)(np.array([0.45, 0.55, 1.5])).tolist() == expected


def test_a_saved_model_keeps_them(tmp_path):
    model, _ = example("Stacked")
    pf.io.save(tmp_path / "model", model)
    assert eqx.tree_equal(pf.io.load(tmp_path / "model"), model)


def test_exports_keep_them_or_refuse(tmp_path):
    model, _ = example("Discrete")
    assert "4 Discrete units with self-couplings on Dense" in repr(model)
    close([d for _, d in pf.io.to_networkx(model).nodes(data="self_coupling")], list(D), 0)
    for write in pf.io.write_edges, pf.io.write_matrix:
        with pytest.raises(ValueError, match="has self_couplings"):
            write(tmp_path / "model.csv", model)


@pytest.mark.parametrize(
    ("units", "fields", "given", "message"),
    [
        (
            pf.units.Gaussian(),
            FIELDS,
            [0, 0, 2, 0],
            r"self_couplings\[2\] is 2.*cannot be normalised",
        ),
        (pf.units.Binary(), FIELDS, [0, np.nan, 0, 0], r"self_couplings\[1\] is NaN"),
        (pf.units.Binary(), FIELDS, [1, 2], "one for each unit"),
        (pf.units.Sphere(2), np.zeros((4, 2)), D, "scalar units"),
        (pf.units.Spin(), FIELDS + np.inf, D, "use a clamp"),
        (BlumeCapel(0.3), FIELDS, D, "tilted_log_partition"),
    ],
)
def test_bad_ones_are_refused(units, fields, given, message):
    with pytest.raises(ValueError, match=message):
        pf.Model(units, pf.operators.Dense(W), fields, self_couplings=given)


def test_the_error_for_a_diagonal_points_to_them():
    with pytest.raises(ValueError, match="self_couplings"):
        pf.operators.Dense(np.eye(3))
