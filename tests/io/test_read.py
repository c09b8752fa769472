import gzip

import h5py
import numpy as np
import openpyxl
import pandas as pd
import pytest
import scipy.io
import scipy.sparse
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from plefka.io import read_table

UP = np.random.default_rng(0).random((12, 3)) < 0.5
SPINS = 2 * UP - 1
NAMES = ("café", "b c", "d")


def text(separator=",", labels=("0", "1"), names=NAMES, end="\n", up=UP):
    rows = [names] * bool(names) + [[labels[int(x)] for x in row] for row in up]
    return "".join(separator.join(row) + end for row in rows)


@pytest.fixture
def read(tmp_path):
    def run(content, **options):
        path = tmp_path / "table.dat"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(path, **options)

    return run


def same(table, spins=SPINS, names=None):
    np.testing.assert_array_equal(table.spins, spins)
    assert names is None or table.names == names


@settings(max_examples=400, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    seed=st.integers(0, 1000),
    separator=st.sampled_from([",", ";", "\t", "|", ", "]),
    labels=st.sampled_from(
        ["0 1", "-1 1", "-1 +1", "1 2", "0.0 1.0", "FALSE True", "n Y", "No YES", "left right"]
    ),
    named=st.booleans(),
    end=st.sampled_from(["\n", "\r\n", "\r", "\n\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"]),
    title=st.sampled_from(["", "Survey of 2024\n", "# exported\n", "My data\n\n"]),
    zipped=st.booleans(),
)
def test_every_spelling_of_a_table_is_read(
    read, seed, separator, labels, named, end, encoding, title, zipped
):
    up = np.random.default_rng(seed).permuted(np.tile(np.arange(12)[:, None] < 5, 3), axis=0)
    content = (title + text(separator, labels.split(), NAMES * named, end, up)).encode(encoding)
    table = read(gzip.compress(content) if zipped else content)
    same(table, 2 * up - 1, NAMES if named else ("1", "2", "3"))
    assert table.coding == (tuple(labels.split()),) * 3


@pytest.mark.parametrize(
    "content",
    [
        text("", names=(), end="\r\n"),
        text("", ("n", "y"), ()),
        text("   ", names=("a", "b", "c")),
        text(";", ("0,0", "1,0")),
        text(",", ('"0"', '"1"'), ('"a,1"', '"b\nc"', '"d"')),
        text(",", ("−1", "1")),
        text(end=",\n"),
        "sep=;\n" + text(";"),
        "Exported,2024\n" + text(),
        "Exported,2024,\n" + text(),
        "Study 1\n" + text(" ", names="abc"),
        "Title,,\n,,\n" + text() + ",,\nSource: a survey,,\n",
        "# a b c\n" + text(" ", ("0.000000000000000000e+00", "1.000000000000000000e+00"), ()),
        pd.DataFrame(UP.astype(int)).to_csv(),
        pd.DataFrame(UP.astype(int)).to_csv(index=False),
        pd.DataFrame(UP, index=list("abcdefghijkl"), columns=list("xyz")).to_csv(index_label=False),
    ],
    ids=lambda content: repr(content[:20]),
)
def test_layouts_that_programs_write(read, content):
    same(read(content))


def test_missing_cells_are_counted_and_their_rows_kept(read):
    table = read("a,b,c\n1,,0\nNA,1,1\n0,0,?\n1,-99,0\n", missing=["-99"])
    same(table, [[1, 0, -1], [0, 1, 1], [-1, -1, 0], [1, 0, -1]])
    assert table.n_missing == 4


def test_a_last_row_with_a_gap_is_data_and_no_footnote(read):
    table = read("name,a,b,c\nann,1,2,1\nbob,2,1,1\ncy,2,2,2\nBob Lee,2,2,\n")
    same(table, [[-1, 1, -1], [1, -1, -1], [1, 1, 1], [1, 1, 0]])
    table = read("a,b,c\nr1,1,0,1\nr2,0,1,0\nr3,1,1,0\nr4,0,0,\n")
    same(table, [[1, -1, 1], [-1, 1, -1], [1, 1, -1], [-1, -1, 0]], ("a", "b", "c"))


def test_a_header_is_found_above_ordinal_data_and_words_for_missing(read):
    ordinal = np.random.default_rng(0).integers(0, 4, (50, 3))
    same(read(pd.DataFrame(ordinal).to_csv(), threshold=1), 2 * (ordinal > 1) - 1)
    table = read("a,b\n" + "1,0\n0,1\nrefused,refused\n" * 4, missing="refused")
    same(table, [[1, -1], [-1, 1], [0, 0]] * 4, ("a", "b"))


@pytest.mark.parametrize(
    ("content", "options", "note"),
    [
        ("a,b,c\n0,1,1\n1,0,9\n1,1,1\n", {}, "'c' is coded 1/9"),
        ("a,b\n1,0\n,1\n1,0\n", {}, "If a missing value there means no"),
        ("a,b\n0,1\n1,5\n0,4\n", {"threshold": 3}, "binary columns constant: 'a'"),
    ],
)
def test_a_doubtful_coding_is_noted(read, content, options, note):
    assert note in " ".join(read(content, **options).notes)


def test_id_and_text_columns_are_left_out_with_a_note(read):
    frame = pd.DataFrame(UP, columns=NAMES).assign(id=range(101, 113), town=list("abcdefabcdef"))
    table = read(frame.to_csv(index=False))
    same(table, names=NAMES)
    assert ["'id'" in table.notes[0], "'town'" in table.notes[1]] == [True, True]


def test_a_constant_column_takes_its_side_from_the_others(read):
    same(read("a,b\n1,1\n2,1\n1,1\n"), [[-1, -1], [1, -1], [-1, -1]])


def test_options_choose_turn_and_threshold(read):
    same(read(text(), columns=["3", "1"]), SPINS[:, [2, 0]], ("d", "café"))
    same(read(text(), columns="1-3", exclude="b c"), SPINS[:, [0, 2]])
    same(read(text(names=(), up=UP.T), transpose=True))
    turned = pd.DataFrame(UP.T.astype(int), index=NAMES).to_csv(header=False)
    same(read(turned, transpose=True), names=NAMES)
    same(read("a,b\n1,5\n3,2\n4,3\n2,2\n", threshold=2), [[-1, 1], [1, -1], [1, 1], [-1, -1]])
    named = ("да", "нет", "я")
    same(read(text(names=named).encode("cp1251"), encoding="cp1251"), names=named)


@pytest.mark.parametrize("end", ["\n", ",\n"])
def test_spike_times_are_binned(read, end):
    table = read("time,unit\n0.05,7\n0.3,12\n0.31,7\n0.39,7\n".replace("\n", end), bin_width=0.1)
    same(table, [[1, -1], [-1, -1], [-1, -1], [1, 1]], ("7", "12"))


@pytest.mark.parametrize("header", ["spike_templates,sample", "section,onset", "a,b"])
def test_the_time_column_is_told_from_the_unit_and_named(read, header):
    table = read(
        header + "\n1.1,100\n1.10,4000\n1.1,7000\n1.10,9500\n".replace("00\n", "00.5\n"),
        bin_width=3000,
    )
    same(table, [[1, -1], [-1, 1], [1, -1], [-1, 1]], ("1.1", "1.10"))
    assert f"{header.split(',')[1]!r} as the time" in table.notes[0]


def test_a_cell_array_of_spike_times_is_binned(tmp_path):
    trains = np.array([np.array([0.5, 2.5]), np.array([1.5])], object)
    scipy.io.savemat(tmp_path / "spikes.mat", {"trains": trains})
    same(read_table(tmp_path / "spikes.mat", bin_width=1), [[1, -1], [-1, 1], [1, -1]])


def write_workbook(path):
    book = openpyxl.Workbook()
    for row in [["A title"], [], NAMES, *UP.tolist()]:
        book.active.append(row)
    book.save(path)


def write_matlab_7_3(path):
    with h5py.File(path, "w", userblock_size=512) as file:
        file.create_dataset("x", data=UP.T.astype(np.uint8)).attrs["MATLAB_class"] = b"logical"
    with open(path, "r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file")


WRITERS = {
    "a.xlsx": write_workbook,
    "a.npy": lambda path: np.save(path, UP),
    "a.npz": lambda path: np.savez_compressed(path, x=SPINS, rate=20.0),
    "sparse.npz": lambda path: scipy.sparse.save_npz(path, scipy.sparse.csr_array(UP)),
    "a.mat": lambda path: scipy.io.savemat(path, {"x": UP, "about": "spikes"}),
    "struct.mat": lambda path: scipy.io.savemat(path, {"s": {"x": UP, "rate": 20}}),
    "sparse.mat": lambda path: scipy.io.savemat(path, {"x": scipy.sparse.csc_array(1.0 * UP)}),
    "hdf5.mat": write_matlab_7_3,
}


@pytest.mark.parametrize("name", WRITERS)
def test_binary_formats_are_read_and_refused_when_cut_off(tmp_path, read, name):
    WRITERS[name](tmp_path / name)
    content = (tmp_path / name).read_bytes()
    same(read(content))
    same(read(gzip.compress(content)))
    with pytest.raises(ValueError, match=r"table.dat: .*(cut off|zip archive)"):
        read(content[:-20])


def test_one_of_several_variables_must_be_named(tmp_path):
    np.savez(tmp_path / "two.npz", train=UP, test=~UP)
    with pytest.raises(ValueError, match="variable option: train, test"):
        read_table(tmp_path / "two.npz")
    same(read_table(tmp_path / "two.npz", variable="test"), -SPINS)


def test_nothing_is_unpickled(tmp_path):
    np.save(tmp_path / "objects.npy", UP.astype(object))
    with pytest.raises(ValueError, match="Python objects"):
        read_table(tmp_path / "objects.npy")


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("", {}, "is empty"),
        ("a,b,c\n", {}, "is empty"),
        (text() + "0,1\n1,1,1\n", {}, "Line 14 has 2 cells.*NA"),
        (text() + "0,1,0,1\n", {}, "Line 14 has 4 cells"),
        (text() + "0,1,2\n", {}, "'d' is not binary.*line 14.*threshold="),
        (text() + "0,l,1\n", {}, "unexpected value 'l' on line 14.*missing="),
        (text() + '0,"1,1\n0,0,0\n', {}, "quotation mark on line 14"),
        (text() + "0,1\0,1\n" + "0,0,0\n" * 9, {}, "unexpected value .* on line 14"),
        (text(names="ab"), {}, "Line 1 has 2 cells"),
        (text(labels=("left", "right")) + "left,right\n", {}, "Line 14 has 2 cells"),
        ("a;b\n1,200;5\n80;300\n", {"threshold": 100}, "thousands or decimals"),
        (text(), {"columns": ["z"]}, "no column 'z'.*café"),
        (text(), {"variable": "x"}, "columns option"),
        (gzip.compress(text().encode())[:-9], {}, "gzip data is damaged"),
        (bytes(range(256)), {}, "known format"),
        ("unit,time\n1,0\n2,1e12\n", {"bin_width": 1e-3}, "GB of memory.*bin_width"),
    ],
    ids=lambda x: x if isinstance(x, str) and "\n" not in x else "",
)
def test_an_error_names_the_file_the_place_and_the_remedy(read, content, options, message):
    with pytest.raises(ValueError, match=f"table.dat: .*{message}"):
        read(content, **options)
