import os
import pickle
import shutil
import signal
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest
from sweep import worker

import plefka as pf

pytestmark = pytest.mark.slow


@pytest.fixture
def start():
    """A function that starts a worker, which does not outlive the test."""
    started = []

    def run(*arguments, devices=1, threads=8):
        settings = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
        settings["PLEFKA_THREADS"] = str(threads)
        inherited = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
        command = [sys.executable, worker.__file__, *map(str, arguments)]
        started.append(subprocess.Popen(command, env=inherited | settings))
        return started[-1]

    yield run
    for process in started:
        process.kill()
        process.wait()


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    """The workers' sweep on one CPU device, and the folder that it saved."""
    folder = tmp_path_factory.mktemp("alone")
    options = {"n_seeds": worker.SEEDS, "folder": folder, "chunk_size": 3}
    if jax.device_count() > 1 or jax.default_backend() != "cpu":
        pytest.skip("the reference is one CPU device")
    return pf.sweep(worker.experiment, worker.GRID, **options), folder


def check_report(path, expected):
    report = pickle.loads(path.read_bytes())
    assert report["devices"] == 4
    assert expected.diverged.sum(axis=1).tolist() == [0, 0, 7]
    np.testing.assert_array_equal(report["diverged"], expected.diverged)
    for found, leaf in zip(report["leaves"], jax.tree.leaves(expected.values), strict=True):
        np.testing.assert_allclose(found, leaf, rtol=0, atol=1e-12, strict=True)
    assert "from a sweep with grid" in report["refused"]
    return report


def test_four_devices_agree_with_one(start, alone, tmp_path):
    assert start("devices", tmp_path, devices=4).wait(300) == 0
    check_report(tmp_path / "report-0", alone[0])
    assert len(list((tmp_path / "chunks-0").iterdir())) == 3  # of 8, 8 and 5


def test_two_hosts_agree_with_one_and_share_what_the_first_had_saved(start, alone, tmp_path):
    (tmp_path / "chunks-0").mkdir()
    saved = shutil.copy(sorted(alone[1].iterdir())[1], tmp_path / "chunks-0")
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    # The first host runs its chunks in turn, and the second runs them side by side.
    hosts = [start("hosts", tmp_path, k, port, devices=2, threads=1 + 5 * k) for k in range(2)]
    assert [host.wait(300) for host in hosts] == [0, 0]
    for process in range(2):
        report = check_report(tmp_path / f"report-{process}", alone[0])
        assert "different sweeps" in report["unlike"]
    assert os.path.exists(saved)
    assert len(list((tmp_path / "chunks-0").iterdir())) == 4  # of 3 saved, and 8, 8 and 2
    assert not (tmp_path / "chunks-1").exists()


def test_a_killed_sweep_resumes_with_nothing_lost_or_repeated(start, alone, tmp_path):
    log = tmp_path / "log"
    log.touch()
    assert start("killed", tmp_path).wait(300) == -signal.SIGKILL
    assert len(log.read_text().split()) == 10  # two chunks of four, and half of the third
    log.write_text("")
    options = {"folder": tmp_path / "chunks", "chunk_size": 5}
    for _ in range(2):
        result = pf.sweep(worker.logged(log), {"x": np.arange(23)}, **options)
        jax.effects_barrier()
        assert sorted(map(int, log.read_text().split())) == list(range(8, 23))
        noise = jax.random.uniform(jax.random.fold_in(jax.random.key(0), 0))
        np.testing.assert_allclose(result.values[:, 0], np.arange(23) + noise, rtol=1e-15)
