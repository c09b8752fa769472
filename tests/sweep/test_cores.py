"""A sweep on several cores."""

import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import plefka as pf
from plefka._support.linalg import inverse
from plefka._sweep import checkpoint, devices

pytestmark = pytest.mark.skipif(
    jax.default_backend() != "cpu" or jax.device_count() > 1, reason="it needs one CPU device"
)
PATIENCE = 60  # seconds after which a test fails instead of hanging


@pytest.fixture(autouse=True)
def _three_threads(monkeypatch):
    monkeypatch.setenv("PLEFKA_THREADS", "3")


@pytest.fixture
def before_each_chunk(monkeypatch):
    """A function that installs a hook, which gets each chunk's indices in the thread running it."""

    def install(hook):
        def call(program, indices):
            hook(indices)
            return run(program, indices)

        monkeypatch.setattr(devices.BlockProgram, "__call__", call)

    run = devices.BlockProgram.__call__
    return install


def noise(key):
    return jax.random.uniform(key, (4, 4)) + 4 * jnp.eye(4)


@pytest.mark.slow
def test_results_and_files_do_not_depend_on_the_number_of_threads(tmp_path, monkeypatch):
    def experiment(key, temperature):
        model = pf.sherrington_kirkpatrick(key, 12, field_scale=0.3)
        return pf.solve(model, temperature=temperature)

    def run(threads):
        monkeypatch.setenv("PLEFKA_THREADS", threads)
        grid, folder = {"temperature": [0.7, 1.0, 2.0]}, tmp_path / threads
        result = pf.sweep(experiment, grid, n_seeds=67, folder=folder)
        assert result.values.converged[2].all()
        files = sorted(path.name for path in folder.iterdir())
        return [x.tobytes() for x in jax.tree.leaves(result.values)], files

    assert run("1") == run("2") == run("5")


@pytest.mark.parametrize(
    "options", [{"n_seeds": 96, "grid": {"power": [2]}}, {"grid": {"power": [1, 2, 3]}}]
)
def test_chunks_of_one_block_or_of_several_run_at_once(options, before_each_chunk):
    together = threading.Barrier(3, timeout=PATIENCE)
    before_each_chunk(lambda _: together.wait())
    result = pf.sweep(lambda key, power: 3.0**power, **options)
    assert result.values[:, -1].tolist() == [3**power for power in options["grid"]["power"]]


def test_running_chunks_share_the_memory_budget(monkeypatch):
    made, compile_within = [], devices.compile_within
    monkeypatch.setattr(
        "plefka._sweep.sweep.compile_within", lambda *x: made.append(compile_within(*x)) or made[-1]
    )
    pf.sweep(lambda key: jnp.cumsum(jax.random.uniform(key, (10_000,)))[-1], n_seeds=8)
    (program,) = made
    each = program.nbytes / 1e9
    assert [program.threads(chunks * each) for chunks in (1.5, 2.5, 10)] == [1, 2, 3]
    monkeypatch.setenv("PLEFKA_MEMORY_GB", str(5 * each))  # of which chunks may take half
    assert program.threads(None) == 2


@pytest.mark.parametrize(
    ("function", "in_caller"),
    [
        (lambda key: jnp.linalg.inv(noise(key)), True),
        (lambda key: jax.debug.callback(lambda: None) or noise(key), True),
        (lambda key: inverse(noise(key)), False),
    ],
)
def test_callbacks_and_batched_lapack_run_one_chunk_at_a_time(
    function, in_caller, before_each_chunk
):
    seen = []
    before_each_chunk(lambda _: seen.append(threading.current_thread() is threading.main_thread()))
    pf.sweep(function, n_seeds=6, chunk_size=2)
    assert seen == [in_caller] * 3


def test_a_sweep_that_fails_keeps_the_earlier_chunks_and_resumes(tmp_path, before_each_chunk):
    def fail(indices):
        if indices[0] == 6:
            raise MemoryError

    options = {"n_seeds": 12, "chunk_size": 2}
    before_each_chunk(fail)
    with pytest.raises(MemoryError):
        pf.sweep(noise, folder=tmp_path, **options)
    again = []
    before_each_chunk(again.extend)
    resumed = pf.sweep(noise, folder=tmp_path, **options)
    assert sorted(again) == list(range(6, 12))
    np.testing.assert_array_equal(resumed.values, pf.sweep(noise, **options).values)


def test_a_failure_to_save_leaves_no_thread_running(tmp_path, monkeypatch):
    def full(*_):
        raise OSError("The disk is full.")

    monkeypatch.setattr(checkpoint, "save", full)
    with pytest.raises(OSError, match="disk is full") as caught:
        pf.sweep(noise, n_seeds=200, chunk_size=2, folder=tmp_path)
    assert caught.traceback  # which keeps the sweep's frames alive, as a notebook does
    assert [x.name for x in threading.enumerate() if x.name.startswith("plefka")] == []
