import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def reports():
    """The report for each type of mesh axis, from one process that has four devices."""
    here = Path(__file__)
    settings = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4", "JAX_ENABLE_X64": "1"}
    settings["PYTHONPATH"] = os.pathsep.join([str(here.parents[1]), *sys.path])
    command = [sys.executable, here.with_name("sharded.py")]
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("axes", ["Auto", "Explicit"])
def test_sharded_couplings_and_rows_give_the_same_results_and_are_never_gathered(reports, axes):
    report = reports[axes]
    assert max(report["errors"]) < 1e-8
    assert report["to_host"] == 0
    assert report["couplings"] == 64 * 64 / 4
    assert report["rows"] < 40_004 * 8 / 3
