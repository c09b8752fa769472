"""Tables and lists of spikes in the shapes that other tools write: read right, or refused."""

import datetime
import sys
from pathlib import Path

import h5py
import numpy as np
import openpyxl
import pandas as pd
import pyreadstat
import pytest
import scipy.io

import plefka as pf
from plefka._data.coding import recode
from plefka._data.grid import as_grid
from plefka.io import read_alignment, read_table

CASES = Path(__file__).with_name("cases")
FRAME = pd.read_csv(CASES / "clean.csv")
CLEAN, NAMES = 2 * FRAME.to_numpy() - 1, ("cough", "fever", "ache")
TRAINS = [[1, -1], [-1, 1], [1, -1]]  # of the times (0.5, 2.5) and (1.5,), in bins of 1


@pytest.fixture
def read(tmp_path):
    def run(text, **options):
        (tmp_path / "table").write_bytes(text.encode() if isinstance(text, str) else text)
        return read_table(tmp_path / "table", **options)

    return run


def is_clean(table):
    assert (table.names, table.spins.tolist()) == (NAMES, CLEAN.tolist())
    return " ".join(table.notes)


def labelled(low, high):
    return FRAME.map(lambda x: high if x else low).to_csv(index=False)


@pytest.mark.parametrize(
    ("name", "note"),
    [
        ("clean.csv", ""),
        ("checked.csv", ""),
        ("endorsed.csv", ""),
        ("label-or-blank.csv", "tick boxes"),
        ("three-header-rows.csv", "line 3, which is a further row of headings"),
        ("clean.rds", ""),
    ],
)
def test_each_is_the_clean_table(name, note):
    table = read_table(CASES / name)
    assert (CLEAN > 0).sum(axis=0).tolist() == [4, 7, 6]
    assert note in is_clean(table)
    assert "12 rows" in table.reading
    assert "Kept 3 columns: 'cough', 'fever', 'ache'" in table.reading


@pytest.mark.parametrize(
    "pair",
    [
        "Non-smoker/Smoker",
        "no pain/Mild pain",
        "Did not attend/Attended",
        "I don't agree/I agree",
        "very dissatisfied/content and satisfied",
        "inactive/active",
        "none/any",
        "NOT_DONE/DONE",
        "nee/ja",
    ],
)
def test_a_label_that_negates_the_other_is_minus_one(read, pair):
    assert is_clean(read(labelled(*pair.split("/")))) == ""


def test_where_no_label_is_the_affirmative_it_says_which_was_taken_and_lets_one_choose(read):
    table = read(labelled("low", "high"))
    assert table.spins.tolist() == (-CLEAN).tolist()
    assert "'low' in 'cough'" in table.notes[0]
    assert is_clean(read(labelled("low", "high"), positive="HIGH")) == ""
    is_clean(read(labelled(2, 1), positive=["1"]))
    for positive, message in (["tall"], "No column holds 'tall'"), (["low", "high"], "both"):
        with pytest.raises(ValueError, match=message):
            read(labelled("low", "high"), positive=positive)


def test_a_box_that_no_one_ticked_keeps_its_side(read):
    table = read("a,b\nChecked,Unchecked\nUnchecked,Unchecked\nChecked,Unchecked\n")
    assert table.spins.tolist() == [[1, -1], [-1, -1], [1, -1]]


@pytest.mark.parametrize("mark", ["x", "1", "Yes", None])
def test_tick_boxes_keep_the_rows_with_no_tick_and_with_all(read, mark):
    ticks = pd.DataFrame({name: np.where(FRAME[name], mark or name, "") for name in NAMES})
    assert "nothing ticked" in is_clean(read(ticks.to_csv(index=False)))
    is_clean(read(ticks.assign(remarks=["late", ""] * 6).to_csv(lineterminator=",\n")))


def test_tick_boxes_of_a_frame_are_fitted_and_scored_alike():
    frame = pd.read_csv(CASES / "label-or-blank.csv", index_col="id")
    found = pf.fit(frame, "independent")
    np.testing.assert_allclose(np.tanh(found.model.fields), CLEAN.mean(axis=0), atol=1e-6)
    assert recode(as_grid(frame), found.names, found.coding).tolist() == CLEAN.tolist()


@pytest.mark.parametrize("error", ["#NULL!", "#DIV/0!", "#NAME?", "#WERT!", "#N/A", "Err:502"])
def test_an_error_value_is_a_missing_cell(read, error):
    table = read((CASES / "null-cells.csv").read_text().replace("#NULL!", error))
    assert table.spins[2, 0] == table.spins[4, 1] == 0
    assert np.count_nonzero(table.spins != CLEAN) == table.n_missing == 2
    assert error in table.notes[0]


def test_grouped_thousands_are_read_as_the_decimal_mark_says(read):
    wanted = [[1, -1], [-1, 1], [1, 1]]
    assert (
        read("a;b\n1,200;5\n80;300\n900;200\n", threshold=99, decimal=".").spins.tolist() == wanted
    )
    assert (
        read("a;b\n1.200;5\n8,5;300\n900;200\n", threshold=99, decimal=",").spins.tolist() == wanted
    )
    with pytest.raises(ValueError, match="decimal=','"):
        read("a;b\n1.200;5\n8,5;300\n900;200\n", threshold=99)


@pytest.mark.parametrize("write", [pyreadstat.write_sav, pyreadstat.write_dta])
def test_spss_and_stata_give_their_labels_and_missing_codes(tmp_path, write):
    frame = pd.DataFrame({"a": [1, 2, 1, 9, 2, 1.0], "b": [1, 2, 3, 3, 9, 1.0]})
    labels = {"a": {1: "Yes", 2: "No", 9: "Refused"}}
    labels["b"] = {1: "never", 2: "at times", 3: "often", 9: "Refused"}
    spss = write is pyreadstat.write_sav
    options = {"missing_ranges": {"a": [9], "b": [9]}} if spss else {}
    write(frame, tmp_path / "t", variable_value_labels=labels, **options)
    missing = () if spss else "refused"
    table = read_table(tmp_path / "t", columns="a", missing=missing)
    assert (table.spins[:, 0].tolist(), table.coding) == ([1, -1, 1, 0, -1, 1], (("No", "Yes"),))
    table = read_table(tmp_path / "t", columns="b", threshold=2, missing="9")
    assert table.spins[:, 0].tolist() == [-1, -1, 1, 1, 0, -1]
    table = read_table(tmp_path / "t", categorical=True, missing=missing)
    assert table.coding[1] == ("never", "at times", "often")
    assert pf.fit(table, "independent", ordinal=True).coding[1] == ("0", "1", "2", "3")


@pytest.mark.parametrize("write", [pyreadstat.write_sav, pyreadstat.write_dta])
def test_a_missing_code_needs_no_label(tmp_path, write):
    labels = {name: {1: "Yes", 2: "No"} for name in "ab"}
    frame = pd.DataFrame({"a": [1, 2, 9.0], "b": [1, 2, 1.0]})
    write(frame, tmp_path / "t", variable_value_labels=labels)
    assert read_table(tmp_path / "t", missing="9").spins.tolist() == [[1, 1], [-1, -1], [0, 1]]


@pytest.mark.parametrize("marks", [("No", "Yes"), ("", "Apple")])
def test_the_three_rows_of_headings_of_qualtrics(read, marks):
    names = ["Status", "IPAddress", "Progress", "Finished", *NAMES]
    texts = ["Response Type", "IP Address", "Progress", "Finished", *(f"Any {x}?" for x in NAMES)]
    ids = [f'{{"ImportId":"{name}"}}' for name in names]
    rows = (["IP Address", f"*{k}", 100, True, *np.take(marks, x)] for k, x in enumerate(CLEAN > 0))
    text = pd.DataFrame([texts, ids, *rows], columns=names).to_csv(index=False)
    assert is_clean(read(text, columns=NAMES)).count("a further row of headings") == 2


@pytest.mark.parametrize("options", [{}, {"exclude": "spare"}])
def test_the_index_of_pandas_is_no_spin_in_any_order(read, options):
    frame = FRAME * np.linspace(1, 2, 12)[:, None]
    frame = frame.assign(spare=1) if options else frame
    for index in np.arange(12) * 5 % 12, np.arange(12) % 6:
        text = frame.set_axis(index).to_csv()
        assert "looks like a column of IDs" in is_clean(read(text, threshold=0.5, **options))


def test_columns_named_by_numbers_beside_an_index(read):
    frame = (FRAME * np.linspace(1, 2, 12)[:, None]).set_axis([101, 102, 105], axis=1)
    table = read(frame.to_csv(), threshold=0.5)
    assert (table.names, table.spins.tolist()) == (("101", "102", "105"), CLEAN.tolist())


def test_a_threshold_leaves_the_affirmative_of_two_labels_as_it_is(tmp_path):
    frame = pd.DataFrame({"a": [1, 2, 1.0], "b": [1, 5, 5.0]})
    pyreadstat.write_sav(frame, tmp_path / "t", variable_value_labels={"a": {1: "Yes", 2: "No"}})
    assert read_table(tmp_path / "t", threshold=3).spins.tolist() == [[1, -1], [-1, 1], [1, 1]]


def test_an_r_workspace_gives_matrices_gaps_and_ordered_factors():
    path = CASES / "several.RData"
    with pytest.raises(ValueError, match="variable option: m, gaps, likert"):
        read_table(path)
    is_clean(read_table(path, variable="m"))
    gaps = read_table(path, variable="gaps").spins
    assert gaps.tolist() == (CLEAN * (np.arange(12) != 1)[:, None]).tolist()
    likert = read_table(path, variable="likert", categorical=True)
    assert likert.coding[0] == ("low", "mid", "high")
    assert likert.states[:, 0].tolist() == [0, 2, 1, -1, 0, 1]


def test_parquet_is_read_and_names_its_extra(read, monkeypatch):
    content = FRAME.astype({"cough": "boolean", "ache": "Int8"}).to_parquet()
    is_clean(read(content))
    with pytest.raises(ValueError, match="cut off"):
        read(content[:-20])
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(ValueError, match=r"\[tables\]"):
        read(content)


@pytest.mark.parametrize(
    ("name", "width", "bins"),
    [("single-precision-spikes.mat", 0.01, 400), ("spikes-unix-time.csv", 0.001, 100)],
)
def test_spikes_on_the_edges_of_bins_fire_in_turn(name, width, bins):
    table = read_table(CASES / name, bin_width=width)
    assert table.spins.tolist() == [[1, -1], [-1, 1]] * (bins // 2)
    assert f"2 units, in {bins} bins" in table.reading


def test_times_stored_more_coarsely_than_a_bin_are_refused(tmp_path):
    np.save(tmp_path / "s.npy", np.float32([[1, 1e6 + 0.25], [2, 1e6 + 0.5], [1, 1e6 + 0.75]]))
    with pytest.raises(ValueError, match="coarser than a bin"):
        read_table(tmp_path / "s.npy", bin_width=0.01)


@pytest.mark.parametrize(
    ("name", "options", "fired"),
    [
        ("spikes-clock.csv", {"bin_width": 0.1}, [[0, 3, 9], [1, 5], [3, 7]]),
        ("spikes-by-column.csv", {"bin_width": 0.1}, [[0, 3, 9], [1, 5, 7]]),
        ("spikes-thousands.csv", {"bin_width": 100, "decimal": "."}, [[0, 13], [7], [29]]),
    ],
)
def test_lists_of_spikes(name, options, fired):
    spins = read_table(CASES / name, **options).spins
    assert [np.flatnonzero(column > 0).tolist() for column in spins.T] == fired


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("unit,time\na,00:00.5\nb,00:01.5\na,00:02.5\n", {}),
        (
            "cell;when\na;2024-05-01T23:59:59.5Z\nb;2024-05-02 00:00:00.5\na;2024-05-02 00:00:01\n",
            {},
        ),
        ("unit,time\n7,0.5\n8,1.5\n7.0,2.5\n", {}),
        ("1 0,5\n2 1,5\n1 2,5\n", {}),
        ("unit time\na 0,5\nb 1,5\na 2,5\n", {}),
        ("unit,time\nunit 1,0\nunit 2,1\nunit 1,2\n", {}),
        ("a 0,5\nb 1,5\na 2,5\n", {"decimal": ","}),
        ("cell_a1,cell_a2\n0.5,1.5\n2.5,\n", {}),
        ("unit1,unit2\n0.5,1.5\n2.5,-1\n", {"missing": "-1"}),
        ("unit1,unit2\n1.5,2.5\n3.5,0\n", {"missing": "0"}),
        ("unit,time\n1,0.5\n-1,0.7\n2,1.5\n1,2.5\n", {"missing": "-1"}),
        ("x,y,z\n0.5,1.5,\n2.5,,\n", {"times": "1-3"}),
        ("x,y\n0.5,1.1\n1.5,1.2\n2.5,1.1\n", {"times": "x"}),
    ],
)
def test_spikes_as_people_write_them(read, text, options):
    assert read(text, bin_width=1, **options).spins.tolist() == TRAINS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ((CASES / "spikes-thousands.csv").read_text(), "'1,310'.*decimal=','"),
        ("0.05,0.12\n0.31,0.58\n0.95,0.77\n", "times option"),
        ("50,120\n310,580\n950,770\n", "times option"),
        ("onset,offset\n0.1,0.3\n0.5,0.9\n", "times option"),
        ("a 0,5\nb 1,5\na 2,5\n", "decimal=','"),
        ("unit,time\n1,early\n2,late\n1,later\n", "'early' on line 2 is not a time"),
        ("trial,unit,time\n1,1,0.5\n2,1,0.5\n", "columns option"),
    ],
)
def test_spikes_that_can_be_read_two_ways_are_refused(read, text, message):
    with pytest.raises(ValueError, match=message):
        read(text, bin_width=1)


def test_a_matrix_beside_a_cell_array_is_the_spikes_only_if_that_holds_text(tmp_path):
    events, cells = [[1, 0.5], [2, 1.5], [1, 2.5]], np.array([[0.5, 2.5], [1.5]], object)
    scipy.io.savemat(tmp_path / "s.mat", {"stim": events, "spikes": cells})
    with pytest.raises(ValueError, match="variable option: stim, spikes"):
        read_table(tmp_path / "s.mat", bin_width=1)
    scipy.io.savemat(tmp_path / "s.mat", {"st": events, "names": np.array(["a", "b"], object)})
    assert read_table(tmp_path / "s.mat", bin_width=1).spins.tolist() == TRAINS


def test_a_workbook_of_clock_times(tmp_path):
    book = openpyxl.Workbook()
    for row in ("unit", "time"), *((1 + k % 2, datetime.time(9, 0, k, 500_000)) for k in range(3)):
        book.active.append(row)
    book.save(tmp_path / "s.xlsx")
    assert read_table(tmp_path / "s.xlsx", bin_width=1).spins.tolist() == TRAINS


def test_times_and_clusters_as_two_arrays(tmp_path):
    times, clusters = np.uint64([[15_000], [45_000], [75_000]]), np.int32([4, 11, 4])
    np.save(tmp_path / "times.npy", times)
    np.save(tmp_path / "clusters.npy", clusters)
    np.savez(tmp_path / "both.npz", spike_clusters=clusters, spike_times=times, rate=30_000)
    scipy.io.savemat(tmp_path / "three.mat", {"st": times, "clu": clusters, "amp": 0.1 * times})
    for name, options in (
        ("times.npy", {"clusters": tmp_path / "clusters.npy"}),
        ("both.npz", {}),
        ("three.mat", {"variable": "st", "clusters": "clu"}),
    ):
        table = read_table(tmp_path / name, bin_width=30_000, **options)
        assert (table.names, table.spins.tolist()) == (("4", "11"), TRAINS)
    np.save(tmp_path / "clusters.npy", clusters[:2])
    for options, message in (
        ({}, "clusters option"),
        ({"clusters": tmp_path / "clusters.npy"}, "shapes"),
    ):
        with pytest.raises(ValueError, match=message):
            read_table(tmp_path / "times.npy", bin_width=1, **options)


def test_a_matlab_7_3_cell_array(tmp_path):
    with h5py.File(tmp_path / "s.mat", "w", userblock_size=512) as file:
        trains = {"a": [[0.5], [2.5]], "b": np.uint64([0, 0]), "c": [[1.5]]}
        items = [file.create_dataset(f"#refs#/{name}", data=x) for name, x in trains.items()]
        items[1].attrs["MATLAB_empty"] = np.uint8(1)
        cells = file.create_dataset("st", data=[[x.ref] for x in items], dtype=h5py.ref_dtype)
        cells.attrs["MATLAB_class"] = np.bytes_(b"cell")
        file["rate"] = [[30.0]]
    table = read_table(tmp_path / "s.mat", bin_width=1)
    assert (table.names, table.spins.tolist()) == (("1", "3"), TRAINS)
    assert "never fire: 2" in table.notes[0]


def test_alignments_separated_by_nul_are_not_pooled(tmp_path):
    with pytest.raises(ValueError, match=r"2 alignments, separated by NUL.*'101', '102'"):
        read_alignment(CASES / "two-queries.a3m")
    first = (CASES / "two-queries.a3m").read_bytes().split(b"\0")[0]
    (tmp_path / "one").write_bytes(first + b"\0")
    assert len(read_alignment(tmp_path / "one").states) == 3
    with pytest.raises(ValueError, match="read_alignment"):
        read_table(tmp_path / "one")


def test_a_refit_on_an_array_forgets_the_names_of_a_frame():
    from plefka.sklearn import IsingEstimator

    estimator = IsingEstimator("independent").fit(FRAME)
    assert tuple(estimator.feature_names_in_) == NAMES
    assert not hasattr(estimator.fit(CLEAN), "feature_names_in_")
