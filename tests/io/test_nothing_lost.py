"""Outputs that cannot be written, readers that leave, and jobs that cannot fit."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest

import plefka as pf
from plefka._support import memory

TABLE = Path(__file__).with_name("cases") / "clean.csv"


@pytest.mark.slow
@pytest.mark.parametrize("options", ["--method nmf", "--hidden 1 --epochs 1 --method cd"])
def test_files_are_written_though_no_one_reads_the_report(tmp_path, options):
    closed, pipe = os.pipe()
    os.close(closed)
    arguments = ["fit", TABLE, *options.split(), "--no-check", "--edges", tmp_path / "p.csv"]
    start = [sys.executable, "-u", "-c", "from plefka._cli import main; main()"]
    done = subprocess.run([*start, *arguments], stdout=pipe, stderr=subprocess.PIPE, text=True)
    os.close(pipe)
    assert len(pd.read_csv(tmp_path / "p.csv")) == 3
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize("flag", ["--out", "--edges", "--checkpoint"])
def test_a_read_only_file_is_refused_before_the_table_is_read(command, tmp_path, flag):
    kept = tmp_path / "kept"
    kept.write_text("mine")
    kept.chmod(0o444)
    done = command("fit", tmp_path / "absent.csv", "--hidden", 2, flag, kept)
    assert (done.code, "kept: The file is read-only" in done.err) == (2, True)
    with pytest.raises(PermissionError):
        pf.io.save(kept, pf.Ising(np.zeros((1, 1))))
    assert (kept.read_text(), [*tmp_path.iterdir()]) == ("mine", [kept])


def test_a_folder_that_takes_no_file_is_refused_first(command, tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise OSError(30, "Read-only file system")

    monkeypatch.setattr(Path, "touch", refuse)
    for arguments in ("fit", "absent.csv"), ("contacts", "absent.fa"):
        assert "m: Read-only file system" in command(*arguments, "--out", tmp_path / "m").err
    assert "results.json: Read-only" in command("reproduce", "--out", tmp_path).err


def test_text_comes_back_as_it_was_named(command, tmp_path):
    names = ["=1+1", "'=x", "@b"]
    frame = pd.read_csv(TABLE).set_axis(names, axis=1).map(lambda x: "+a" if x else "-b")
    pf.io.save(
        tmp_path / "model", pf.fit(frame.rename(columns=str), "independent", categorical=True)
    )
    command("sample", tmp_path / "model", "--out", tmp_path / "rows.csv")
    assert (tmp_path / "rows.csv").read_text().startswith("'=1+1,''=x,'@b\n'")
    table = pf.io.read_table(tmp_path / "rows.csv", categorical=True)
    assert (table.names, table.coding) == (tuple(names), (("+a", "-b"),) * 3)


def test_a_second_sweep_on_one_empty_folder_is_refused_and_overwrites_nothing(tmp_path):
    def run(value):
        return pf.sweep(lambda key: value, n_seeds=4, chunk_size=2, folder=tmp_path)

    compile_within = pf._sweep.sweep.compile_within
    with pytest.MonkeyPatch.context() as patch:

        def overtaken(*arguments):
            patch.undo()
            run(2.0)
            return compile_within(*arguments)

        patch.setattr(pf._sweep.sweep, "compile_within", overtaken)
        with pytest.raises(ValueError, match="Another sweep has begun"):
            run(1.0)
    assert run(2.0).values.tolist() == [2.0] * 4


def test_dense_models_too_large_for_memory_are_refused(monkeypatch):
    monkeypatch.setenv("PLEFKA_MEMORY_GB", "16")
    with pytest.raises(ValueError, match="100,000 spins needs about"):
        pf.sherrington_kirkpatrick(jax.random.key(0), 10**5)
    with pytest.raises(ValueError, match="LowRank"):
        pf.hebb(np.ones((1, 10**5)))


@pytest.mark.parametrize(
    ("line", "file"),
    [
        ("0::/slurm/job/step", "slurm/job/memory.max"),
        ("4:memory:/a/b", "memory/a/memory.limit_in_bytes"),
    ],
)
def test_the_limit_of_a_group_above_this_process_counts(tmp_path, monkeypatch, line, file):
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text("5000000\n")
    (tmp_path / "memory.max").write_text("max\n")
    (tmp_path / "own").write_text(f"3:cpu:/other\n{line}\n")
    monkeypatch.setattr(memory, "_MEMBERSHIP", tmp_path / "own")
    monkeypatch.setattr(memory, "_GROUPS", tmp_path)
    assert memory.memory_limit() == 5e6
