"""What the library does beside a GPU, checked on a CPU with stand-ins for the devices."""

import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from oracles import Enumerated, close

import plefka as pf
from plefka._support import device, linalg, memory, progress, threads

CPU = jax.devices("cpu")[0]


@pytest.fixture
def gpu_by_default(monkeypatch):
    """Make JAX report a GPU with 8 GB as its default platform, beside the real CPU."""
    gpu = SimpleNamespace(platform="gpu", memory_stats=lambda: {"bytes_limit": 8e9})
    monkeypatch.setattr(
        jax, "local_devices", lambda backend=None: [CPU if backend == "cpu" else gpu]
    )
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.delenv("PLEFKA_MEMORY_GB", raising=False)
    monkeypatch.setenv("PLEFKA_THREADS", "3")


@pytest.fixture
def no_cpu_device(monkeypatch):
    """Make JAX refuse to name a CPU device, as it does under JAX_PLATFORMS=cuda."""

    def local_devices(backend=None):
        if backend == "cpu":
            raise RuntimeError("Unknown backend cpu")
        return [CPU]

    monkeypatch.setattr(jax, "local_devices", local_devices)
    jax.clear_caches()
    yield
    jax.clear_caches()


def choices():
    """Each choice that depends on the device."""
    factorise = jax.vmap(lambda matrix: linalg.log_det_spd(matrix))
    return {
        "is_accelerator": device.is_accelerator(),
        "memory": memory.device_memory(),
        "threads": threads.thread_count(),
        "one matrix at a time": "scan" in str(jax.make_jaxpr(factorise)(np.ones((2, 3, 3)))),
    }


@pytest.mark.usefixtures("gpu_by_default")
@pytest.mark.parametrize("chosen", [CPU, "cpu"])
def test_choices_follow_the_default_device(chosen):
    assert list(choices().values()) == [True, 8e9, 1, False]
    with jax.default_device(chosen):
        assert list(choices().values()) == [False, memory.memory_limit(), 3, True]
        # The stand-in for the GPU cannot run anything, so this shows that the sweep avoids it.
        assert pf.sweep(lambda key, x: 2 * x, {"x": [1.0, 2.0]}).values.tolist() == [[2], [4]]


def test_compiled_code_reports_progress_only_if_there_is_a_cpu_device(request):
    def stages():
        heard = []
        progress.begin_steps()
        with progress.listening(heard.append):
            jax.jit(lambda x: progress.tell_step("step {step}: {residual:g}", x, 1))(3.0)
            jax.effects_barrier()
        return heard

    assert stages() == ["step 1: 3 (target: 1)"]
    request.getfixturevalue("no_cpu_device")
    assert stages() == []


@pytest.mark.usefixtures("no_cpu_device")
def test_without_a_cpu_device_the_upper_bound_warns_and_still_holds():
    ring = pf.lattice(6, 0.8, np.linspace(-0.5, 0.5, 6))
    means = np.zeros(6)
    with pytest.warns(UserWarning, match="JAX_PLATFORMS=cuda,cpu"):
        found = pf.solve(ring, pf.TreeReweighted())
    assert found.converged
    assert found.log_z > Enumerated(ring.to_dense()).log_z
    # Each edge has the weight 2/3. At zero means that is Bethe's free energy of couplings 3/2 as
    # strong, whose pairs each add log cosh of their coupling to log Z.
    for model in ring, ring.to_dense():
        interaction = jax.jit(pf.TreeReweighted().interaction)
        with pytest.warns(UserWarning, match="looser"):
            lowered = interaction.lower(model, means)
        assert "callback" not in lowered.as_text()
        close(lowered.compile()(model, means), -6 * 2 / 3 * np.log(np.cosh(0.8 * 3 / 2)), 1e-6)


def test_what_bench_gpu_imports_needs_no_scipy():
    script = """
import builtins
def guarded(name, importer=None, *rest, **options):
    # Older versions of JAX depend on SciPy, and may import it themselves.
    if name.startswith("scipy") and not importer["__name__"].startswith(("jax", "scipy")):
        raise ModuleNotFoundError(f"{importer['__name__']} imports {name}")
    return plain(name, importer, *rest, **options)
plain, builtins.__import__ = builtins.__import__, guarded
import sys
sys.path += ["tests", "benchmarks"]
import test_device, run, contenders.ours, contenders.by_hand, contenders.symmetry
"""
    root = Path(__file__).parents[1]
    done = subprocess.run([sys.executable, "-c", script], cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
