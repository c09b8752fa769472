"""Input past the memory limit is refused before it is unpacked, and input below it scales."""

import bz2
import contextlib
import cProfile
import gc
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
import pyarrow as pa
import pyarrow.parquet as pq
import pyreadstat
import pytest
import scipy.io

from plefka.io import read_alignment, read_model, read_table

MEGABYTE = b"0,1,1,0\n" * 125_000
POOL = pa.proxy_memory_pool(pa.default_memory_pool())  # it must outlive what it allocates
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


def write_sparse(file, shape, rows, starts):
    """A sparse matrix of ones, as MATLAB v7.3 stores it."""
    group = file.create_group("x")
    group.attrs["MATLAB_sparse"] = shape[0]
    for name, values in ("data", np.ones(len(rows))), ("ir", rows), ("jc", starts):
        group.create_dataset(name, data=values, compression="gzip", compression_opts=1)


def write_sparse_7_3(path, zeros):
    with h5py.File(path, "w", userblock_size=512) as file:
        write_sparse(file, zeros.shape, np.zeros(10**6, np.uint64), np.arange(5) * 250_000)


def write_cells_7_3(path, zeros):
    with h5py.File(path, "w", userblock_size=512) as file:
        train = file.create_dataset("#refs#/a", zeros.shape, zeros.dtype, compression="gzip")
        cells = file.create_dataset("x", data=[[train.ref]], dtype=h5py.ref_dtype)
        cells.attrs["MATLAB_class"] = np.bytes_(b"cell")


def write_zsav(path, zeros):
    frame = pd.DataFrame(zeros.reshape(-1, 40)[:20_000]).add_prefix("v")
    pyreadstat.write_sav(frame, path, compress=True)


def write_uncounted_zsav(path, zeros):
    write_zsav(path, zeros)
    with path.open("r+b") as file:
        file.seek(80)  # the number of cases, which a writer may leave unknown
        file.write(b"\xff" * 4)


def write_repeated_text(path, zeros):
    pd.DataFrame({"a": ["x" * 400, "y" * 400] * 10_000}).to_parquet(path)


WRITERS = {
    "sparse.mat": write_sparse_7_3,
    "cells.mat": write_cells_7_3,
    "t.zsav": write_zsav,
    "text.parquet": write_repeated_text,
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


def test_an_spss_file_that_does_not_count_its_rows_is_sized_too(tmp_path, monkeypatch):
    write_uncounted_zsav(path := tmp_path / "t", np.zeros((20_000, 4), np.int8))
    assert read_table(path).spins.shape == (2000, 40)
    refusal(monkeypatch, 1.5e6, lambda: read_table(path))


UP = np.random.default_rng(0).random((400, 3)) < 0.5
RECORDING = np.zeros((2_000_000, 4), np.int8)


def beside_sparse(path):
    with h5py.File(path, "w", userblock_size=512) as file:
        write_sparse(file, RECORDING.shape, np.zeros(10**6, np.uint64), np.arange(5) * 250_000)
        file["t"] = UP.T.astype(np.uint8)


@pytest.mark.parametrize(
    ("name", "variable", "write"),
    [
        ("t.npz", "t", lambda path: np.savez(path, raw=RECORDING, t=UP)),
        ("t.npz", None, lambda path: np.savez_compressed(path, raw=RECORDING.ravel(), t=UP)),
        ("t.mat", "t", lambda path: scipy.io.savemat(path, {"raw": RECORDING, "t": UP})),
        ("t.mat", "t", beside_sparse),
        (
            "t.mat",
            None,
            lambda path: scipy.io.savemat(
                path,
                {"s": {"raw": RECORDING.ravel(), "none": {}, "inner": {"t": UP}, "z": [[1j]]}},
                do_compression=True,
            ),
        ),
    ],
)
def test_a_large_array_beside_the_table_is_not_read(tmp_path, monkeypatch, name, variable, write):
    write(tmp_path / name)
    monkeypatch.setenv("PLEFKA_MEMORY_GB", "0.002")
    with traced() as peak:
        assert (
            read_table(tmp_path / name, variable=variable).spins.tolist() == (2 * UP - 1).tolist()
        )
    assert peak[0] < 2e6


@pytest.mark.parametrize("encoding", [None, "PLAIN", "DELTA_BYTE_ARRAY", "zsav"])
def test_long_texts_beside_the_table_are_not_read(tmp_path, monkeypatch, encoding):
    # One text that repeats takes almost no room in a Parquet file, and the first rows hide it.
    length, blanks = (10_000, 0) if encoding == "zsav" else (50_000, 120)
    frame = pd.DataFrame(np.where(UP, "yes", "no"), columns=[*"abc"])
    frame["essay"] = [""] * blanks + ["x" * length] * (len(UP) - blanks)
    if encoding == "zsav":
        pyreadstat.write_sav(frame, tmp_path / "t", compress=True)
    else:
        options = {"use_dictionary": encoding is None, "column_encoding": encoding}
        pq.write_table(pa.table(frame), tmp_path / "t", **options)
    monkeypatch.setenv("PLEFKA_MEMORY_GB", "0.005")
    usual = pa.default_memory_pool()
    pa.set_memory_pool(POOL)
    try:
        with traced() as peak:
            table = read_table(tmp_path / "t")
    finally:
        pa.set_memory_pool(usual)
    assert table.spins.tolist() == (2 * UP - 1).tolist()
    assert "'essay', which holds lists, long texts" in table.notes[0]
    assert peak[0] + POOL.max_memory() < 5e6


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
    "matrix market": (
        lambda n: (
            f"%%MatrixMarket matrix coordinate real symmetric\n{n + 1} {n + 1} {n}\n"
            + lines(n, lambda k: f"{k + 2} {k + 1} 0.{k % 97 + 1}\n")
        ),
        read_model,
    ),
    "fasta": (lambda n: lines(n, lambda k: f">s{k}\n{'ACDEFGHIK-' * 10}\n"), read_alignment),
}


@pytest.mark.parametrize("kind", ["matrix market", "fasta"])
def test_the_garbage_collector_does_not_walk_the_lines_of_a_file(tmp_path, kind):
    (write, read), path = KINDS[kind], tmp_path / "file"
    path.write_text(write(10_000))
    before = sum(x["collections"] for x in gc.get_stats())
    read(path)
    assert sum(x["collections"] for x in gc.get_stats()) - before <= 1
    path.write_text("")
    with pytest.raises(ValueError, match="empty"):
        read(path)
    assert gc.isenabled()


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


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_an_hdf5_file_is_closed_even_if_its_error_is_kept(tmp_path, pack):
    """An open file would crash Python at exit."""
    with h5py.File(path := tmp_path / "two.h5", "w") as file:
        file["a"] = file["b"] = np.eye(3)
    path.write_bytes(pack(path.read_bytes()))
    before = h5py.h5f.get_obj_count(types=h5py.h5f.OBJ_DATASET)
    with pytest.raises(ValueError, match="variable") as error:
        read_table(path)
    assert h5py.h5f.get_obj_count(types=h5py.h5f.OBJ_DATASET) == before, error
