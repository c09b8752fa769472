"""What a fit costs: the kernels that it compiles, and the threads that it runs on."""

import os
import subprocess
import sys
import threading

import jax
import numpy as np
import pytest

import plefka as pf
from plefka._fit.diagnostics import refit
from plefka._fit.selection import held_out
from plefka._support.device import is_accelerator

FIRST_FIT = """
import numpy as np
import plefka as pf

rng = np.random.default_rng(0)
data = rng.normal(size=(1000, 1)) + rng.normal(size=(1000, 10)) > 0
pf.assess(pf.fit(data), data)
"""
on_a_cpu = pytest.mark.skipif(is_accelerator(), reason="an accelerator has no pool of threads")


def table(rows, columns):
    rng = np.random.default_rng(0)
    return 0.6 * rng.normal(size=(rows, 1)) + rng.normal(size=(rows, columns)) > 0


DATA = table(200, 5)


@pytest.mark.slow
@pytest.mark.skipif(jax.__version__ != "0.10.2", reason="each version of XLA fuses differently")
def test_a_first_fit_and_its_report_stay_within_the_budget_of_kernels(tmp_path):
    settings = {"XLA_FLAGS": f"--xla_dump_to={tmp_path} --xla_dump_hlo_as_text"}
    settings |= {"JAX_PLATFORMS": "cpu", "JAX_ENABLE_X64": "0"}
    subprocess.run([sys.executable, "-c", FIRST_FIT], env=os.environ | settings, check=True)
    programs = sorted(tmp_path.glob("*after_optimizations.txt"))
    kernels = {path.name: path.read_text().count(" fusion(") for path in programs}
    # Each of the four candidates has one program, for its folds and its final fit alike.
    assert sum("jit__run." in name for name in kernels) == 4, kernels
    assert sum("jit__enumerate." in name for name in kernels) == 1, kernels
    assert sum(kernels.values()) <= 160, kernels


@pytest.fixture
def with_threads(monkeypatch):
    """Call a function with so many threads. Return its result, and whether a pool did its fits."""
    names = []

    def noting(function):
        def noted(*arguments):
            names.append(threading.current_thread().name)
            return function(*arguments)

        return noted

    monkeypatch.setattr(refit, "_refit", noting(refit._refit))
    monkeypatch.setattr(held_out, "run", noting(held_out.run))

    def call(count, function):
        names.clear()
        monkeypatch.setenv("PLEFKA_THREADS", str(count))
        return function(), any(name.startswith("plefka") for name in names)

    return call


def bootstrap():
    found = pf.bootstrap(pf.fit(DATA, "tap"), DATA, n_resamples=99)
    return found.coupling_draws, found.field_draws


def node_strength():
    return [pf.node_strength(pf.fit(DATA, "tap"), DATA, n_subsets=10).correlations]


def compare():
    found = pf.compare(DATA[:100], DATA[100:], "tap", n_permutations=49)
    return found.couplings, found.p_edges, found.p_structure, found.p_strength


def auto():
    found = pf.fit(table(300, 15))
    return found.model.couplings, found.model.fields, found.reason


@on_a_cpu
@pytest.mark.parametrize(
    "job", [bootstrap, node_strength, compare, pytest.param(auto, marks=pytest.mark.slow)]
)
def test_results_do_not_depend_on_the_number_of_threads(with_threads, job):
    (pooled, used_pool), (alone, used_pool_alone) = with_threads(3, job), with_threads(1, job)
    assert (used_pool, used_pool_alone) == (True, False)
    for a, b in zip(pooled, alone, strict=True):
        np.testing.assert_array_equal(a, b)


@on_a_cpu
def test_the_pool_stays_within_the_memory_limit(with_threads, monkeypatch):
    # A batch of these refits needs about 0.1 MB, and the pool may use half of the limit.
    for gigabytes, has_room in (1e-2, True), (1e-4, False):
        monkeypatch.setenv("PLEFKA_MEMORY_GB", str(gigabytes))
        assert with_threads(3, bootstrap)[1] == has_room


def test_small_folds_do_not_wait_for_a_pool_to_start(with_threads):
    assert not with_threads(3, lambda: pf.fit(DATA))[1]
