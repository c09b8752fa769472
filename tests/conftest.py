import os

import xla_flags

# Most of the suite's time goes to compiling, and its arrays are too small to repay optimisation.
# PLEFKA_TEST_DEFAULTS=1 runs the tests as users run the library: optimised, and in float32.
if not os.environ.get("PLEFKA_TEST_DEFAULTS"):
    os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    os.environ.setdefault("XLA_FLAGS", xla_flags.QUICK)
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # workers share one GPU
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # idle threads spin, and stall other workers
os.environ["PLEFKA_CACHE_DIR"] = ""
os.environ["MPLBACKEND"] = "agg"

import contextlib
import gc
import sys
from pathlib import Path
from types import SimpleNamespace

import hypothesis
import jax
import pytest

from plefka._cli import main

jax.config.update("jax_enable_x64", not os.environ.get("PLEFKA_TEST_DEFAULTS"))
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_traceback_in_locations_limit", 0)
# Tracing makes many small objects, which set off needless collections.
gc.freeze()
gc.set_threshold(100_000, 20, 100)
hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=25, database=None
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def close_figures():
    """Plots draw on the current axes, so no test may leave its figure to the next."""
    yield
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        pyplot.close("all")


@pytest.fixture(autouse=True)
def _optimise_if_marked(request):
    """Compile optimised code for a test that spends longer running it than compiling it."""
    name = "jax_disable_most_optimizations"
    before = jax.config.values[name]
    jax.config.update(name, before and not request.node.get_closest_marker("optimised"))
    yield
    jax.config.update(name, before)


@pytest.fixture
def shared():
    """A function from a name in ../shared to its path, which skips the test if it is absent."""

    def find(name):
        path = Path(__file__).parents[2] / "shared" / name
        if not path.exists():
            pytest.skip(f"../shared/{name} is not distributed with the project")
        return path

    return find


@pytest.fixture
def command(capsys, monkeypatch):
    """Run the command line in this process."""
    monkeypatch.setattr(gc, "freeze", lambda: None)  # it would keep earlier tests' garbage for ever

    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        return SimpleNamespace(code=stop.value.code, out=out, err=err)

    return run


@pytest.fixture
def compilations():
    """A context that gives a list, which gains an entry for each program compiled within it."""

    @contextlib.contextmanager
    def watch():
        def note(event, seconds, **_):
            if event.endswith("backend_compile_duration"):
                seen.append(seconds)

        seen = []
        jax.monitoring.register_event_duration_secs_listener(note)
        try:
            yield seen
        finally:
            jax.monitoring.unregister_event_duration_listener(note)

    return watch


@pytest.fixture(autouse=True, scope="module")
def _forget_compiled_code():
    """Each compiled function holds memory mappings, and a process may have only so many."""
    yield
    jax.clear_caches()
