"""`ground_state` with a number of sweeps and of restarts, against enumeration."""

from types import SimpleNamespace

import equinox as eqx
import jax
import numpy as np
import pytest
from graphs import Joint, random_factors
from oracles import Enumerated, close, random_model, states
from scipy.linalg import block_diag

import plefka as pf
from plefka._models.clamp import as_clamp
from plefka._sample import annealing

GLASS, KEY = random_model(0, 16, 3.0), jax.random.key(0)


@eqx.filter_jit
def log_weight(model, state):
    return model.log_weight(state)


def search(n_sweeps, n_restarts):
    clamp = as_clamp(None, GLASS)
    return annealing.best_state(GLASS, clamp, KEY, n_sweeps=n_sweeps, n_restarts=n_restarts)


@pytest.mark.slow
def test_more_sweeps_find_the_best_state_more_often_and_compile_nothing(compilations):
    brief, truth = search(1, 64), Enumerated(GLASS)
    with compilations() as seen:
        long = search(500, 64)
    assert seen == []
    assert not long.is_exact
    assert 2 * brief.n_hits < long.n_hits
    close(long.state, truth.states[truth.p.argmax()], 0)


@pytest.mark.slow
def test_batches_of_restarts_differ_and_depend_on_neither_threads_nor_pieces(monkeypatch):
    found = search(3, 130)
    batches = np.asarray(found.log_weights).reshape(3, 64)
    assert not np.array_equal(batches[0], batches[1])
    close(log_weight(GLASS, found.state), batches.max(), 1e-12)
    monkeypatch.setenv("PLEFKA_THREADS", "1")
    monkeypatch.setattr(annealing, "_PIECE_SECONDS", 1e-12)
    close(search(3, 130).log_weights, found.log_weights, 0)


@pytest.mark.slow
def test_annealing_works_under_vmap_with_a_clamp_and_at_scales_beyond_single_precision():
    def best(scale):
        model = jax.tree.map(lambda x: scale * x, GLASS)
        return pf.ground_state(model, clamp=clamp, n_sweeps=200, n_restarts=70)

    clamp = np.arange(16) < 2, -1.0
    truth = Enumerated(GLASS, 1, clamp)
    found = jax.jit(jax.vmap(best))(np.array([1e-60, 1, 1e20]))
    close(found, np.tile(truth.states[truth.p.argmax()], (3, 1)), 0)


@pytest.mark.slow
def test_the_shortest_annealing_is_no_worse_than_the_solutions_that_it_is_given():
    truth = Enumerated(GLASS)
    best = truth.states[truth.p.argmax()]
    solution = pf.solve(GLASS, pf.Weiss(), temperature=0.1, init=0.99 * best)
    close(pf.ground_state(GLASS, solution, n_sweeps=1, n_restarts=1), best, 0)


@pytest.mark.slow
def test_annealing_obeys_the_zeros_of_factors():
    sides, factors = random_factors(1, 8, 10, zeros=0.2)
    model, truth = pf.FactorGraph(sides, factors), Joint(sides, factors)
    close(log_weight(model, pf.ground_state(model, n_sweeps=100)), truth.log_weights.max(), 1e-12)


@pytest.mark.slow
def test_each_of_two_scales_of_couplings_gets_its_own_temperatures():
    couplings, spins = np.asarray(GLASS.couplings), states(16)
    model = pf.Ising(block_diag(1e3 * couplings, couplings))
    best = np.sum(spins @ couplings * spins, axis=1).max() / 2
    close(log_weight(model, pf.ground_state(model, n_sweeps=500)), 1001 * best, 1e-9)


def test_compilation_does_not_use_up_the_time_of_a_search(monkeypatch):
    spent = []

    def annealed(model, clamp, key, guesses, n_sweeps, n_restarts):
        spent.append(n_sweeps / 1000 if spent else 60)
        return annealing.Best(None, True, False, np.array([0.0, n_sweeps]), n_sweeps)

    monkeypatch.setattr(annealing, "_annealed", annealed)
    monkeypatch.setattr(annealing, "time", SimpleNamespace(monotonic=lambda: sum(spent)))
    assert annealing.best_state_within(2, GLASS, None, KEY, 2).n_sweeps > 1000
    assert sum(spent[1:]) <= 2 + 1e-9


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_sweeps": 0}, "at least 1"),
        ({"n_sweeps": 2**40}, "at most"),
        ({"n_restarts": 1.5}, "a Python integer"),
        ({"n_restarts": 10**15}, "Lower n_restarts"),
    ],
)
def test_bad_counts_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        pf.ground_state(GLASS, **options)
