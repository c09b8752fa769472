"""Input past the memory limit is refused before it is unpacked, and input below it scales."""

import bz2
import contextlib
import cProfile
import gzip
import lzma
import os
import re
import subprocess
import sys
import tracemalloc
import zipfile

import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.io

from plefka.io import read_alignment, read_model, read_table

MEGABYTE = b"0,1,1,0\n" * 125_000
PACKERS = {"plain": bytes, "gzip": gzip.compress, "bzip2": bz2.compress, "xz": lzma.compress}


@contextlib.contextmanager
def traced():
    """Give a list, which receives the peak of the memory that was allocated within."""
    peak = []
    tracemalloc.start()
    try:
        yield peak
        peak.append(tracemalloc.get_traced_memory()[1])
    finally:
        tracemalloc.stop()


def refusal(monkeypatch, limit, read):
    """The estimate that refuses the read, once that has been seen to stay within the limit."""
    monkeypatch.setenv("PLEFKA_MEMORY_GB", str(limit / 1e9))
    with traced() as peak, pytest.raises(ValueError, match="GB of memory") as error:
        read()
    assert peak[0] < limit
    return 1e9 * float(re.search(r"about (\S+) GB", str(error.value))[1])


@pytest.mark.parametrize("name", PACKERS)
def test_oversize_text_is_refused_with_an_estimate_of_the_whole(tmp_path, monkeypatch, name):
    # Varied rows let the packed file be read in several steps, as a real one is.
    noise = np.random.default_rng(0).integers(0, 2, (20_000, 4))
    member = pd.DataFrame(noise).to_csv(index=False, header=False).encode() + MEGABYTE[:840_000]
    (path := tmp_path / "t").write_bytes(PACKERS[name](member) * 60)
    for read in read_table, read_model, read_alignment:
        assert 270e6 < refusal(monkeypatch, 30e6, lambda read=read: read(path)) < 450e6


def write_hdf5(path, zeros):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", zeros.shape, zeros.dtype, compression="gzip")


def write_workbook(path, zeros):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as file:
        file.writestr("xl/workbook.xml", zeros.tobytes())


WRITERS = {
    "t.npz": lambda path, zeros: np.savez_compressed(path, x=zeros),
    "t.mat": lambda path, zeros: scipy.io.savemat(path, {"s": {"x": zeros}}, do_compression=True),
    "t.h5": write_hdf5,
    "t.xlsx": write_workbook,
    "t.parquet": lambda path, zeros: pd.DataFrame(zeros, columns=[*"abcd"]).to_parquet(path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_formats_that_compress_within_are_refused_unread(tmp_path, monkeypatch, name):
    WRITERS[name](tmp_path / name, np.zeros((2_000_000, 4), np.int8))
    assert refusal(monkeypatch, 7e6, lambda: read_table(tmp_path / name)) > 23e6


def test_a_few_spikes_in_very_many_bins_are_refused(tmp_path, monkeypatch):
    (path := tmp_path / "s").write_text("unit,time\na,0.5\nb,300.5\na,600.5\nb,900.5\n")
    assert refusal(monkeypatch, 4e9, lambda: read_table(path, bin_width=1e-5)) > 4.8e9


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="ulimit -v is enforced only by Linux")
def test_the_command_refuses_each_compression_under_ulimit(tmp_path):
    names = ["gzip", "bzip2", "xz"]
    for name in names:
        (tmp_path / name).write_bytes(PACKERS[name](MEGABYTE[:80_000]) * 12_000)
    program = """
import resource, sys
from plefka._cli import main
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 200_000_000,) * 2)
for path in sys.argv[1:]:
    try:
        main(["fit", path])
    except SystemExit as stop:
        print(stop.code)
"""
    environment = {name: x for name, x in os.environ.items() if name != "PLEFKA_MEMORY_GB"}
    command = [sys.executable, "-c", program, *(tmp_path / name for name in names)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert (done.stdout.split(), done.stderr.count("GB of memory")) == (["2"] * 3, 3)


def lines(n, line):
    return "".join(map(line, range(n)))


def uai(n):
    scopes = lines(n, lambda k: f"2 {k} {k + 1}\n")
    return f"MARKOV\n{n + 1}\n{'2 ' * (n + 1)}\n{n}\n{scopes}" + "4\n1 2 2 1\n" * n


KINDS = {
    "table": (lambda n: "a,b\n" + lines(n, lambda k: f"{k % 2},{k % 3 % 2}\n"), read_table),
    "measurements": (
        lambda n: lines(n, lambda k: f"0.{k * 7919 % 10**6:06},0.{k * 4271 % 10**6:06}\n"),
        lambda path: read_table(path, threshold=0.5),
    ),
    "spikes": (
        lambda n: "unit,time\n" + lines(n, lambda k: f"{k % 9},{k / 100:.4f}\n"),
        lambda path: read_table(path, bin_width=1),
    ),
    "edges": (lambda n: lines(n, lambda k: f"{k} {k + 1} 0.{k % 97}\n"), read_model),
    "uai": (lambda n: uai(n // 3), read_model),
    "fasta": (lambda n: lines(n, lambda k: f">s{k}\n{'ACDEFGHIK-' * 10}\n"), read_alignment),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_ten_times_the_rows_cost_at_most_twelve_times_as_much(tmp_path, monkeypatch, kind):
    (write, read), path, costs = KINDS[kind], tmp_path / "file", []
    for n in 500, 5000:
        path.write_text(write(n))
        read(path)  # imports and compilation are no part of the cost
        with cProfile.Profile() as profile, traced() as peak:
            read(path)
        costs.append([sum(entry.callcount for entry in profile.getstats()), peak[0]])
    assert (np.array(costs[1]) < 12 * np.array(costs[0])).all()

    # The estimate is of the right size: it lets this file pass, and stops one ten times larger.
    monkeypatch.setenv("PLEFKA_MEMORY_GB", str(3 * peak[0] / 1e9))
    read(path)
    path.write_text(write(50_000))
    monkeypatch.setenv("PLEFKA_MEMORY_GB", str(4 * peak[0] / 1e9))
    with pytest.raises(ValueError, match="GB of memory"):
        read(path)
