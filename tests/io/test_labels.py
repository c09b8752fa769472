"""One table gives the same spins in every format, whatever stands beside it."""

import functools
import lzma
import struct
import sys
from pathlib import Path

import h5py
import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pyreadstat
import pytest
import scipy.io

from plefka._data.scales import on_one_scale
from plefka._fit.data.inputs import as_table
from plefka.io import read_table

CASES = Path(__file__).with_name("cases")
A, B, C = [-1, 1, 1, -1, 1, -1], [1, 1, -1, -1, 1, -1], [-1, -1, 1, 1, 1, -1]
UP = np.transpose([A, B, C]) > 0


def r_vector(values, **attributes):
    """A vector or a list in R's text serialisation, as "R Internals" describes it."""

    def string(text):
        return (
            ["9", "-1"] if text is None else ["262153", str(len(text)), text.replace(" ", r"\040")]
        )

    if isinstance(values[0], list):
        kind, body = 19, [line for item in values for line in item]
    elif any(isinstance(x, str) for x in values):
        kind, body = 16, [line for x in values for line in string(x)]
    else:
        kind = 13 if all(isinstance(x, int | None) for x in values) else 14
        body = ["NA" if x is None or x != x else str(x) for x in values]
    for name, value in attributes.items():
        body += ["1026", "1", *string(name), *value]
    return [
        str(kind + 512 * bool(attributes)),
        str(len(values)),
        *body,
        *["254"] * bool(attributes),
    ]


def write_r(path, columns, rows):
    about = {"class": r_vector(["data.frame"]), "row.names": r_vector([None, -rows])}
    frame = r_vector([*columns.values()], names=r_vector([*columns]), **about)
    path.write_text("\n".join(["A", "2", "263427", "131840", *frame, ""]))


# Each writer takes a frame of codes, the labels by column, and the code that means no answer.
def spss(path, frame, labels, code):
    declared = {name: [{"lo": code - 0.5, "hi": code + 0.5}] for name in frame}
    pyreadstat.write_sav(frame, path, variable_value_labels=labels, missing_ranges=declared)


def stata(path, frame, labels, code):
    labels = {k: {"r" if x == code else x: y for x, y in own.items()} for k, own in labels.items()}
    frame = frame.astype(object).mask(frame == code, "r")
    declared = {name: ["r"] for name in frame}
    pyreadstat.write_dta(frame, path, variable_value_labels=labels, missing_user_values=declared)


def haven(path, frame, labels, code):
    def column(name):
        about = (
            {"na_range": r_vector([code - 0.5, code])}
            if code < 0
            else {"na_values": r_vector([code])}
        )
        if own := labels.get(name):
            about["labels"] = r_vector([*map(float, own)], names=r_vector([*own.values()]))
        return r_vector(frame[name].tolist(), **about)

    write_r(path, {name: column(name) for name in frame}, len(frame))


def categories(frame, labels, code, ordered=False):
    def column(values):
        own = {x: y for x, y in sorted(labels.get(values.name, {}).items()) if x != code}
        kind = pd.CategoricalDtype([*own.values()], ordered=ordered)
        return values.map(own).astype(object).astype(kind) if own else values.mask(values == code)

    return frame.apply(column)


def factors(path, *table, ordered=False):
    def column(values):
        if values.dtype == float:
            return r_vector(values.tolist())
        about = {
            "levels": r_vector([*values.cat.categories]),
            "class": r_vector(["ordered"] * ordered + ["factor"]),
        }
        return r_vector([x + 1 or None for x in values.cat.codes.tolist()], **about)

    frame = categories(*table, ordered)
    write_r(path, {name: column(values) for name, values in frame.items()}, len(frame))


def parquet(path, *table, ordered=False):
    categories(*table, ordered).to_parquet(path)


def text(path, *table):
    categories(*table).to_csv(path, index=False)


def workbook(path, *table):
    with path.open("wb") as file:
        categories(*table).to_excel(file, index=False, engine="openpyxl")


def matlab(path, matrix):
    scipy.io.savemat(path, {"x": matrix}, appendmat=False)


def hdf5(path, matrix):
    with h5py.File(path, "w") as file:
        file["x"] = matrix


def npy(path, matrix):
    with path.open("wb") as file:
        np.save(file, matrix)


def npz(path, matrix):
    with path.open("wb") as file:
        np.savez(file, x=matrix)


LABELLED, ARRAYS = [spss, stata, haven, factors, parquet], [matlab, hdf5, npy, npz]
PAIRS = [("No", "Yes"), ("false", "TRUE"), ("Unchecked", "Checked"), ("Not done", "Done")]
# Neither of these negates the other, so the later in the alphabet is +1, whatever its code.
PAIRS += [("Female", "Male"), ("left", "Right"), ("m", "W"), ("A", "a"), ("01", "1"), None]
ORDERED = [functools.partial(write, ordered=True) for write in (factors, parquet)]


@pytest.mark.parametrize("seed", range(12))
def test_a_random_table_gives_the_same_spins_in_every_format(tmp_path, seed):
    rng, path = np.random.default_rng(seed), tmp_path / "table"
    code, codes, labels = int(rng.choice([-99, -9, 8, 99])), {}, {}
    spins = rng.choice([-1, 1, 0], (14, 6), p=[0.4, 0.4, 0.2])
    spins[:2] = [[-1], [1]]
    spins[:, 5] = rng.choice([-1, 1])  # one answer only, with the labels of the column before
    for j, name in enumerate("abcdef"):
        if j < 5:
            pair, own = (
                PAIRS[(seed + j) % (len(PAIRS) - (j == 4))],
                [[0, 1], [1, 2], [1, 5]][rng.integers(3)],
            )
            low, high = rng.permutation(own).tolist() if pair else own
        gaps = rng.choice([code, np.nan], len(spins))
        codes[name] = np.select([spins[:, j] < 0, spins[:, j] > 0], [low, high], gaps)
        labels |= {name: {low: pair[0], high: pair[1], code: "Refused"}} if pair else {}
    for write in *LABELLED, text, workbook:
        write(path, pd.DataFrame(codes), labels, code)
        table = read_table(path)
        assert (table.names, table.spins.tolist()) == (tuple(codes), spins.tolist()), write
    frame = categories(pd.DataFrame(codes), labels, code)
    assert as_table(frame).spins.tolist() == spins.tolist()
    for write in ARRAYS:
        write(path, np.select([spins < 0, spins > 0], [0, 1], rng.choice([code, np.nan], (14, 6))))
        assert read_table(path, missing=str(code)).spins.tolist() == spins.tolist(), write


def scores(table):
    table, values = on_one_scale(table)
    return np.where(table.states < 0, 0, values[table.states]).T.tolist()


@pytest.mark.parametrize("write", ORDERED)
def test_a_declared_order_decides_unless_one_label_is_the_affirmative(tmp_path, write):
    labels = {"a": {1: "low", 2: "high"}, "b": {1: "Yes", 2: "No"}}
    write(tmp_path / "t", pd.DataFrame({"a": [1, 2.0], "b": [1, 2.0]}), labels, 9)
    assert read_table(tmp_path / "t").spins.tolist() == [[-1, 1], [1, -1]]


@pytest.mark.parametrize("write", [spss, stata, haven, *ORDERED])
def test_labels_that_differ_only_in_case_keep_their_codes_order(tmp_path, write):
    frame = pd.DataFrame({"a": [1, 2, 3, 2.0], "b": [3, 2, 3, 3.0]})
    write(tmp_path / "t", frame, {x: {1: "aa", 2: "Aa", 3: "AA"} for x in "ab"}, 9)
    table = read_table(tmp_path / "t", categorical=True)
    assert table.coding == (("aa", "Aa", "AA"), ("Aa", "AA"))
    assert scores(table) == frame.T.to_numpy().tolist()
    assert read_table(tmp_path / "t", categorical=True, missing="aa").coding[0] == ("Aa", "AA")


@pytest.mark.parametrize("write", [spss, stata, haven, *ORDERED])
@pytest.mark.parametrize("code", [-9, 99])
def test_the_labels_of_missing_codes_are_no_steps_of_a_scale(tmp_path, write, code):
    steps = {code: "Refused", 1: "hate", 2: "disagree", 3: "agree", 4: "love"}
    frame = pd.DataFrame({"a": [1, 2, 3, 4, code, 1], "b": [4, 4, 1, 2, 1, 2], "c": [2, 3] * 3})
    write(tmp_path / "t", frame.astype(float), dict.fromkeys("abc", steps), code)
    table = read_table(tmp_path / "t", categorical=True)
    assert table.coding[0] == ("hate", "disagree", "agree", "love")
    assert scores(table) == frame.replace(code, 0).T.to_numpy().tolist()


@pytest.mark.parametrize("write", [spss, stata, haven])
def test_labelled_ratings_score_as_their_codes_beside_unlabelled_ones(tmp_path, write):
    frame = pd.DataFrame({"a": [0, 1, 2, 1, 99.0], "b": [2, 1, 0, 0, 1.0]})
    labels = {"a": {0: "never", 1: "some", 2: "often", 99: "Unsure"}, "b": {0: "low", 2: "high"}}
    write(tmp_path / "t", frame, labels, -1)
    with pytest.raises(ValueError, match=r"99 \('Unsure'\) in column 'a'.*missing=\['99'\]"):
        scores(read_table(tmp_path / "t", categorical=True))
    for missing in "99", "unsure":
        table = read_table(tmp_path / "t", categorical=True, missing=missing)
        assert scores(table) == [[0, 1, 2, 1, 0], [2, 1, 0, 0, 1]]


@pytest.mark.parametrize("write", [spss, stata, haven])
def test_a_refusal_is_no_unticked_box_and_a_lone_no_stays_no(tmp_path, write):
    frame = pd.DataFrame({"a": [1, np.nan, 9, 1], "b": [2.0] * 4, "c": [3, 4, 3, 4.0]})
    labels = {"a": {1: "Apple", 9: "Refused"}, "b": {1: "Yes", 2: "No"}, "c": {3: "x", 4: "x"}}
    write(tmp_path / "t", frame, labels, 9)
    assert read_table(tmp_path / "t").spins.T.tolist() == [[1, -1, 0, 1], [-1] * 4, [-1, 1] * 2]
    assert read_table(tmp_path / "t", columns="b", threshold=1).spins.T.tolist() == [[-1] * 4]


@pytest.mark.parametrize(
    ("name", "columns"),
    [
        ("only-no.sav", {"a": [-1] * 6, "b": [1, -1, -1, 1, -1, 1]}),
        ("haven.rds", {"a": [1, -1, 1, -1, 1, 1], "b": [1, -1, 0, -1, 1, -1], "c": C}),
        ("haven-missing.rds", {"a": [1, -1, 1, -1, 1, 1], "b": [1, -1, 0, -1, 1, -1], "c": C}),
        ("stata-labelled-missing.dta", {"a": [1, -1, 0, -1, 1, 1], "c": C}),
        ("addna.rds", {"a": [-1, 1, 0, -1, 1, -1], "b": B, "c": C}),
        ("int64.rds", {"a": [-1, 1, 0, -1, 1, -1], "b": B, "c": C}),
        ("repeated-name.rds", {"a": A, "b": B, "c": C, "a (2)": [1, 1, 1, -1, -1, -1]}),
        ("charmat.rds", {"a": [-x for x in A], "b": [-x for x in B], "c": [-x for x in C]}),
        ("ascii.rds", {"a": A, "b": B, "c": C}),
        ("scaled-column.rds", {"a": A, "b": B, "c": C}),
        ("with-function.RData", {"a": A, "b": B, "c": C}),
        # Beside a model, an environment that holds itself, 1:1e9, byte code and an S4 object. Its
        # own columns include R's compact forms, dates, a list and another data frame.
        ("crowded.RData", {"a": [-1, 1, 0, -1, 1, -1], "b": [1, 1, -1, 0, 1, -1], "c": sorted(A)}),
    ],
)
def test_files_of_spss_stata_and_r(name, columns):
    table = read_table(CASES / name)
    assert dict(zip(table.names, table.spins.T.tolist(), strict=True)) == columns


def test_spss_declares_missing_codes_of_strings_and_dates_too(tmp_path):
    frame = pd.DataFrame({"day": pd.date_range("2024", periods=6), "a": [*"jx9"] * 2})
    labels, missing = {"a": {"j": "Yes", "x": "No"}}, {"day": [0.0], "a": ["9"]}
    pyreadstat.write_sav(
        frame, tmp_path / "t", variable_value_labels=labels, missing_ranges=missing
    )
    assert read_table(tmp_path / "t").spins.T.tolist() == [[1, -1, 0] * 2]


def test_64_bit_integers_keep_their_values():
    assert read_table(CASES / "int64.rds").coding[0] == ("0", "1")


def test_parquet_columns_that_are_no_variables_are_left_out(tmp_path):
    others = {"tags": [[k] for k in range(6)], "where": [{"x": k} for k in range(6)]}
    others["day"] = pa.array(range(2**30, 2**30 + 6), pa.date32())
    others["time"] = pa.array(range(6), pa.time64("ns"))
    others["blob"] = [bytes([255, k]) for k in range(6)]
    columns = [*others.values(), *UP.T]
    pq.write_table(pa.table(columns, [*others, "a", "b", "a"]), tmp_path / "t")
    table = read_table(tmp_path / "t")
    assert (table.names, table.spins.T.tolist()) == (("a", "b", "a (2)"), [A, B, C])
    assert "'tags', which holds lists" in table.notes[0]
    assert read_table(tmp_path / "t", columns="7").spins.T.tolist() == [B]
    pd.DataFrame(UP, index=[0, 1] * 3, columns=[*"abc"]).to_parquet(tmp_path / "t")
    assert read_table(tmp_path / "t").names == tuple("abc")


def matlab_object(name, kind):
    """A variable of a class such as string, as MATLAB appends it to a v7 file."""

    def element(kind, data):
        return struct.pack("<II", kind, len(data)) + data + bytes(-len(data) % 8)

    def matrix(kind, *parts):
        return element(14, element(6, struct.pack("<II", kind, 0)) + b"".join(parts))

    shape, ids = element(5, struct.pack("<ii", 6, 1)), struct.pack("<6I", 0xDD000000, 2, 1, 1, 1, 1)
    reference = matrix(13, shape, element(1, b""), element(6, ids))
    return matrix(17, *(element(1, x) for x in (name, b"MCOS", kind)), reference)


def test_objects_beside_a_matrix_do_not_stop_it_being_read(tmp_path):
    matlab(tmp_path / "v7", UP)
    with (tmp_path / "v7").open("ab") as file:
        file.writelines(matlab_object(x[:2], x) for x in (b"string", b"datetime", b"table"))
    hdf5(tmp_path / "v73", UP)
    with h5py.File(tmp_path / "v73", "a") as file:
        file.create_dataset("s", data=np.ones((2, 6), "u4")).attrs["MATLAB_object_decode"] = 3
        file["nothing"] = h5py.Empty("f")
    np.savez(tmp_path / "both.npz", x=UP, about={"rate": 20}, names=np.array([*"abc"], object))
    for name in "v7", "v73", "both.npz":
        assert read_table(tmp_path / name).spins.T.tolist() == [A, B, C]


@pytest.mark.parametrize("write", [*LABELLED, workbook, *ARRAYS, "clean.rds"])
def test_a_file_that_is_cut_off_is_said_to_be(tmp_path, write):
    path, frame = tmp_path / "t", pd.DataFrame(np.tile(UP + 1.0, (40, 1)), columns=[*"abc"])
    if isinstance(write, str):
        path.write_bytes(lzma.decompress((CASES / write).read_bytes()))
    elif write in ARRAYS:
        write(path, frame.to_numpy())
    else:
        write(path, frame, {"a": {1: "Yes", 2: "No"}}, 9)
    content = path.read_bytes()
    for fraction in 0.3, 0.5, 0.7, 0.9, 0.97:
        path.write_bytes(content[: int(fraction * len(content))])
        with pytest.raises(ValueError, match=r"cut off|zip archive"):
            read_table(path)


def test_a_whole_file_is_not_said_to_be_cut_off(tmp_path):
    np.save(tmp_path / "objects.npy", UP.astype(object))
    (tmp_path / "raw.rds").write_text("A\n2\n263427\n131840\n24\n1\nff\n")
    for name, cause in ("objects.npy", "Python objects"), ("raw.rds", "raw vector.*saveRDS"):
        with pytest.raises(ValueError, match=cause) as caught:
            read_table(tmp_path / name)
        assert "cut off" not in str(caught.value)


def test_a_workspace_of_very_many_objects_is_read(tmp_path):
    objects = {f"x{k}": r_vector([k]) for k in range(5000)}
    objects["m"] = r_vector([*A, *B, *C], dim=r_vector([6, 3]))
    pairs = (["1026", "1", "9", str(len(name)), name, *lines] for name, lines in objects.items())
    lines = ["RDA2", "A", "2", "263427", "131840", *(x for pair in pairs for x in pair), "254", ""]
    (tmp_path / "t").write_text("\n".join(lines))
    depth = sys.getrecursionlimit()
    assert read_table(tmp_path / "t").spins.T.tolist() == [A, B, C]
    assert sys.getrecursionlimit() == depth


def test_a_formula_with_no_stored_value_is_refused_unless_it_is_left_out(tmp_path):
    book = openpyxl.Workbook()
    for row in [*"abc", "any"], *([*map(int, x), f"=MAX(A{k}:C{k})"] for k, x in enumerate(UP, 2)):
        book.active.append(row)
    book.active["A2"].value, book.active["A2"].number_format = None, "0.0"  # stored, but empty
    book.save(tmp_path / "t.xlsx")
    with pytest.raises(ValueError, match="'any' has a formula with no stored value, on line 2"):
        read_table(tmp_path / "t.xlsx")
    assert read_table(tmp_path / "t.xlsx", exclude="any").spins.T.tolist() == [[0, *A[1:]], B, C]
