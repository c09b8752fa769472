import json
import subprocess
import sys

import equinox as eqx
import numpy as np
import pytest
from oracles import Summed, close, random_family

import plefka as pf

TRUTH = Summed(random_family("rbm", 0, 2.0))
ROWS = np.random.default_rng(0).choice(TRUTH.states, 3000, p=TRUTH.p)[:, :4]
OPTIONS = ("--hidden", 3, "--epochs", 300)


@pytest.fixture
def table(tmp_path):
    np.savetxt(tmp_path / "rows.csv", ROWS > 0, "%d", ",", header="a,b,c,=d", comments="")
    return tmp_path / "rows.csv"


@pytest.mark.slow
def test_a_killed_training_resumes_to_the_result_of_an_unbroken_one(command, table, tmp_path):
    whole, resumed, checkpoint = (tmp_path / name for name in ("whole", "resumed", "checkpoint"))
    arguments = ["fit", table, *OPTIONS, "--checkpoint", checkpoint, "--out", resumed]
    program = [sys.executable, "-c", "from plefka._cli import main; main()", *map(str, arguments)]
    with subprocess.Popen(program, stderr=subprocess.PIPE, text=True) as child:
        next(
            line
            for line in child.stderr
            if line.startswith("[3/20] training; the TAP log-likelihood")
        )
        child.kill()
    assert 0 < pf.io.load_training(checkpoint).steps < 25_000
    assert not resumed.exists()

    before = checkpoint.read_bytes()
    refused = command(*arguments, "--learning-rate", 0.5)
    assert (refused.code, checkpoint.read_bytes()) == (2, before)
    assert "differs in its learning rate" in refused.err

    assert "Resuming from" in command(*arguments).err
    found = json.loads(command("fit", table, *OPTIONS, "--out", whole, "--json").out)
    assert eqx.tree_equal(pf.io.load(resumed), pf.io.load(whole))

    ours, theirs = (x.p.reshape(16, 8).sum(axis=1) for x in (Summed(pf.io.load(whole)), TRUTH))
    close(found["log_likelihood"], theirs @ np.log(ours), 0.06)
    assert found["held_out"] > found["held_out_independent"] + 0.1
    header = command("sample", whole, "-n", 1).out.splitlines()[0]
    assert header == "a,b,c,'=d,hidden 1,hidden 2,hidden 3"


@pytest.mark.slow
def test_gaps_are_noted_and_other_estimators_run(command, tmp_path):
    (tmp_path / "gaps.csv").write_text("a,b\n" + "y,y\nn,n\n?,y\n" * 10)
    done = command("fit", tmp_path / "gaps.csv", "--hidden", 2, "--method", "pcd", "--no-check")
    assert done.code == 0
    assert "drawn at random" in done.err
    assert "30 rows, 2 visible and 2 hidden units. Method: persistent contrastive" in done.out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--hidden", 2, "--method", "nmf"), "Set --method to one of auto, weiss"),
        (("--hidden", 2, "--l2", 1), "--l2 cannot be combined with --hidden"),
        (("--hidden", 2, "--categorical"), "--hidden needs binary data"),
        (("--hidden", 2, "--learning-rate", 0), "must be positive"),
        (("--hidden", 10**12), "needs about"),
        (("--epochs", 2), "Add --hidden"),
    ],
)
def test_bad_options_are_refused(command, table, options, message):
    done = command("fit", table, *options)
    assert done.code == 2
    assert message in done.err


def test_a_file_that_is_no_checkpoint_is_left_alone(command, table, tmp_path):
    pf.io.save(tmp_path / "model", random_family("rbm", 0, 1.0))
    before = (tmp_path / "model").read_bytes()
    done = command("fit", table, *OPTIONS, "--checkpoint", tmp_path / "model")
    assert (done.code, (tmp_path / "model").read_bytes()) == (2, before)
    assert "is not a checkpoint" in done.err
