"""Spikes from NWB, SpikeInterface and phy, and lists that hold more than spikes."""

import gzip
import shutil
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest

from plefka.io import read_table

CASES = Path(__file__).with_name("cases")
PHY = {"clusters": CASES / "phy/spike_clusters.npy", "bin_width": 600}


@pytest.fixture
def read(tmp_path):
    def run(text, **options):
        (tmp_path / "spikes").write_text(text)
        return read_table(tmp_path / "spikes", bin_width=1, **options)

    return run


def case(name):
    return (CASES / name).read_text()


def raster(trains, width):
    """The spins by NumPy's histogram."""
    edges = width * np.arange(201)
    return np.array([np.where(np.histogram(x, edges)[0], 1, -1) for x in trains]).T.tolist()


@pytest.mark.parametrize("name", ["units.nwb", "units-waveforms.nwb"])
def test_the_units_of_nwb(tmp_path, name):
    with h5py.File(CASES / name) as file:
        times, ends = file["units/spike_times"][:], file["units/spike_times_index"][:]
    wanted = raster([times[: ends[0]], times[ends[0] : ends[1]], times[ends[1] :]], 0.1)
    (tmp_path / "zipped").write_bytes(gzip.compress((CASES / name).read_bytes()))
    for path in CASES / name, tmp_path / "zipped":
        table = read_table(path, bin_width=0.1)
        assert (table.names, table.spins.tolist()) == (("4", "9", "17"), wanted)
    with pytest.raises(ValueError, match=r"NWB.*bin_width"):
        read_table(CASES / name)


def test_a_recording_beside_the_units_is_not_read(tmp_path, monkeypatch):
    with h5py.File(path := shutil.copy(CASES / "units.nwb", tmp_path), "r+") as file:
        file["acquisition/raw"] = np.zeros((10**6, 4), np.int16)
        file["units/spike_times_index"][1] = file["units/spike_times_index"][0]
    monkeypatch.setenv("PLEFKA_MEMORY_GB", "0.002")
    table = read_table(path, bin_width=0.1)
    assert (table.names, table.notes[0]) == (("4", "17"), "Left out the units that never fire: 9.")


def test_an_nwb_file_without_sound_units_is_refused(tmp_path):
    with h5py.File(path := shutil.copy(CASES / "units.nwb", tmp_path), "r+") as file:
        file["units/spike_times_index"][2] = 999
    with pytest.raises(ValueError, match="does not match"):
        read_table(path, bin_width=0.1)
    with h5py.File(path, "r+") as file:
        del file["units"]
    with pytest.raises(ValueError, match="no table of units"):
        read_table(path, bin_width=0.1)


def test_the_spike_vector_of_spikeinterface(tmp_path):
    vector = np.load(path := CASES / "spike_vector.npy")
    trains = [vector["sample_index"][vector["unit_index"] == k] for k in range(3)]
    table = read_table(path, bin_width=3000)
    assert (table.names, table.spins.tolist()) == (("0", "1", "2"), raster(trains, 3000))
    with pytest.raises(ValueError, match="bin_width"):
        read_table(path)
    vector["segment_index"][100:] = 1
    np.save(tmp_path / "two.npy", vector)
    with pytest.raises(ValueError, match="2 segments"):
        read_table(tmp_path / "two.npy", bin_width=3000)


def test_any_other_structured_array_is_a_table_of_spikes(tmp_path):
    spikes = np.array([(0.5, 3), (1.5, 8), (2.5, 3)], [("time", float), ("unit", int)])
    np.save(tmp_path / "s.npy", spikes)
    table = read_table(tmp_path / "s.npy", bin_width=1)
    assert (table.names, table.spins[:, 0].tolist()) == (("3", "8"), [1, -1, 1])


def test_clusters_of_phy_are_chosen_by_their_ids():
    path = CASES / "phy/spike_times.npy"
    assert read_table(path, exclude="3", **PHY).names == ("0", "2", "7", "12")
    for exclude in "3,4", "4":
        with pytest.raises(ValueError, match="no column '4'"):
            read_table(path, exclude=exclude, **PHY)


@pytest.mark.parametrize("options", [{}, {"decimal": "."}])
@pytest.mark.parametrize(
    "names", ["01 001 1", "1E2 10E1 100", "1.1 1.10 1.0", f"{2**60} {2**60 + 1}"]
)
def test_units_that_differ_as_text_stay_apart(read, names, options):
    rows = "".join(f"{name},{k}.5\n" for k, name in enumerate(names.split()))
    assert {*read(f"unit,time\n{rows}", **options).names} == {*names.split()}


def test_ids_of_18_digits_stay_apart_beside_fractional_times(tmp_path):
    ids = 864691135000000000 + np.array([1, 2, 1])
    spikes = pd.DataFrame({"unit": ids, "time": [0.5, 1.5, 2.5]})
    spikes.to_parquet(tmp_path / "s.parquet")
    np.savez(tmp_path / "s.npz", **spikes)
    for name in "s.parquet", "s.npz":
        table = read_table(tmp_path / name, bin_width=1)
        assert (table.names, table.spins[:, 0].tolist()) == ((str(ids[0]), str(ids[1])), [1, -1, 1])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (case("spikes-midnight.csv"), "pass midnight.*dates"),
        ("unit,time\na,00:00:00.3\nb,00:00:01.5\na,23:59:58.1\nb,23:59:59.2\n", "midnight"),
        ("unit,time\n" + "".join(f"a,{h % 24:02}:00:00\n" for h in range(9, 40)), "midnight"),
        ("unit1,unit2\n23:59:58,23:59:59\n00:00:01,00:00:02\n", "midnight"),
        ("unit,time\na,59:58.1\nb,59:59.2\na,00:00.3\n", "pass a full hour"),
        (case("spikes-zero-padded.csv"), r"'unit2' ends in 0.*missing=\['0'\]"),
        ("unit1,unit2\n0.5,1.5\n2.5,-1\n", r"missing=\['-1'\]"),
        ("unit1,unit2\n0.5,1.5\n2.5,9999\n3.5,9999\n", r"missing=\['9999'\]"),
        ("unit1,unit2\n0.5,0\n2.5,0\n", r"missing=\['0'\]"),
        ("".join(f"{k}.5,{k + 0.25 if k < 3 else 0}\n" for k in range(12)), "times option"),
        ("unit,time\na,12:59:58.1\nb,12:59:59.2\na,01:00:00.3\n", "12-hour clock"),
        ("unit,time\na,11:59:58.1\nb,11:59:59.2\na,00:00:00.3\n", "12-hour clock"),
        ("unit,time\n" + "".join(f"a,{h % 12 + 1}:30:00\n" for h in range(8, 17)), "12-hour"),
        ("unit,time\n1,100.5\n2,101.5\n0,0\n", "0,0 on line 4 looks like padding"),
        ("unit,time\n0,100.5\n1,101.5\n0.0,0.0\n0.0,0.0\n", "0,0 on line 5"),
        ("unit,time\n1,100.5\n0,0\n0,0\n2,101.5\n2,102.5\n", "0,0 on line 4"),
        ("unit,time\n1,100.5\n2,101.5\n-1,-1\n", r"missing=\['-1'\]"),
        ("unit,time\n1,0.1\n2,1.2\n1,2.3\n2,3.4\n6,7.0\n", "totals .* line 6"),
        ("unit1,unit2\n0.5,1.5\n2.5,2.75\n3.5,\n6.5,4.25\n", "totals .* line 5"),
        ("unit1,unit2\n0.1,0.15\n0.2,0.25\n0.3,\n3,2\n", "totals .* line 5"),
        ("unit,time\n", "no spikes"),
        (case("spikes-total.csv"), "'Total' on line 6 is not a unit"),
        ("unit,time\n1,0.1\n2,1.2\n1,2.3\nSUM:,3.6\n", "'SUM:' on line 5"),
        ("unit,time\na,100.5\nb,101.5\na,102.5\nTotal spikes,3\n", "'Total spikes' on line 5"),
        ("unit,time\n1,100.5\n2,101.5\n1,102.5\nAll,3\n", "'All' on line 5"),
    ],
)
def test_what_is_no_spike_is_refused_by_name(read, text, message):
    with pytest.raises(ValueError, match=message):
        read(text)


def test_the_remedies_give_four_bins_of_two_units(read):
    dated = case("spikes-midnight.csv").replace(",23", ",2024-05-01 23")
    for table in (
        read(dated.replace(",00", ",2024-05-02 00")),
        read(case("spikes-total.csv"), missing="Total"),
    ):
        assert table.spins.tolist() == [[1, -1], [-1, 1]] * 2
    padded = read(case("spikes-zero-padded.csv"), missing="0")
    assert padded.spins.tolist() == [[1, 1], [1, 1], [1, -1], [1, -1]]


@pytest.mark.parametrize(
    ("rows", "bins"),
    [
        ("0,0 1,0.5 0,1.5 1,2.5", 3),  # unit 0 fires at the start
        ("1,2.5 0,1.5 1,0.5 0,0", 3),  # the latest spike comes first
        ("0,0 1,1 0,2 0,0 1,1 0,1", 3),  # two trials, on one clock
        ("a,02:00:00 b,02:00:01 a,09:00:00", 7 * 3600 + 1),
        ("a,12:59:59 b,13:00:00 a,13:00:01", 3),
    ],
)
def test_spikes_at_time_zero_and_long_pauses_are_read(read, rows, bins):
    assert read("\n".join(["unit,time", *rows.split()])).spins.shape == (bins, 2)


def test_a_long_day_of_clock_times_is_read(read):
    rows = "".join(f"{unit},{h:02}:00:00\n" for unit in "ab" for h in range(1, 23))
    assert read(f"unit,time\n{rows}").spins.shape == (21 * 3600 + 1, 2)


def test_a_first_spike_that_could_be_the_header_of_pandas_is_refused(read):
    text = pd.DataFrame([(1 + k % 3, k % 3 + k / 100) for k in range(12)]).to_csv(index=False)
    with pytest.raises(ValueError, match=r"line 1.*header=True.*header=False"):
        read(text)
    assert read(text, header=True).spins.tolist() == (2 * np.eye(3) - 1).tolist()
    assert read(text, header=False).names == ("0", "1", "2", "3")
