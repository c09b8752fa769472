"""Encodings and compressions, in every reader."""

import bz2
import gzip
import json
import lzma
import random
from pathlib import Path

import equinox as eqx
import pytest
from oracles import random_model

import plefka as pf
from plefka.io import read_alignment, read_model, read_table

CASES = Path(__file__).with_name("cases")
ROWS = "0,1,1\n1,0,0\n1,1,0\n0,0,1\n"
PACKERS = {
    "gzip": gzip.compress,
    "bzip2": bz2.compress,
    "bzip2 -1": lambda content: bz2.compress(content, 1),
    "xz": lzma.compress,
}


@pytest.fixture
def file(tmp_path):
    def write(content):
        (tmp_path / "file").write_bytes(content)
        return tmp_path / "file"

    return write


def test_signs_in_utf_8_are_read_as_written():
    table = read_table(CASES / "utf8-signs.csv")
    assert (table.names, table.notes) == (("age≥65", "BMI≥30", "smoker"), ())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
def test_random_names_come_back_as_written(file, encoding):
    signs = "éßñøÅ°±µ€–" + "≥→✓Δж痛🙂" * (encoding != "cp1252")
    for seed in range(30):
        rng = random.Random(seed)
        names = tuple(f"{stem}{rng.choice(signs)}{rng.choice(['', 'x', '65'])}" for stem in "abc")
        text = f"{','.join(names)}\n{ROWS * rng.choice([1, 100])}"
        table = read_table(file(text.encode(encoding)))
        assert table.names == names
        assert len(table.notes) == (encoding == "cp1252")


def test_a_sign_far_down_the_file_decides_the_encoding(file):
    text = "a b 1\n" * 50_000 + "b é 2\n"
    for encoding in "utf-8", "cp1252":
        assert read_model(file(text.encode(encoding))).names == ("a", "b", "é")


@pytest.mark.parametrize(
    ("names", "encoding"),
    [("Кашель Жар Боль", "cp1251"), ("咳嗽 发烧 疼痛", "gbk"), ("kaszel ból żar", "cp1250")],
)
def test_another_code_page_gets_a_note_that_shows_the_name(file, names, encoding):
    a, b, c = names = tuple(names.split())
    garbled = next(x for x in names if not x.isascii()).encode(encoding).decode("cp1252")
    for text, reader in (
        (f"{a},{b},{c}\n{ROWS}", read_table),
        (f"{a},{b},1\n{b},{c},2\n", read_model),
        (f">{a}\nACD\n>{b}\nACE\n>{c}\nAC-\n", read_alignment),
    ):
        found = reader(path := file(text.encode(encoding)))
        said = " ".join([found.reading, *getattr(found, "notes", ())])
        assert f"{garbled!r}. If that looks garbled, set the encoding option" in said
        found = reader(path, encoding=encoding)
        assert getattr(found, "records", found.names) == names
        assert "garbled" not in " ".join([found.reading, *getattr(found, "notes", ())])


def test_the_cyrillic_case_points_to_the_option():
    assert "the encoding option" in read_table(CASES / "cyrillic-1251.csv").notes[0]


@pytest.mark.parametrize("encoding", ["shift_jis", "utf-32"])
def test_text_that_fits_no_detected_encoding_is_refused(file, encoding):
    path = file(f"咳・,発熱,痛み\n{ROWS}".encode(encoding))
    with pytest.raises(ValueError, match="the encoding option"):
        read_table(path)
    assert read_table(path, encoding=encoding).names == ("咳・", "発熱", "痛み")


def test_a_name_that_is_padded_with_nul_is_the_same_name(file):
    rows = "ant\0,bee,0.5\n" + "bee,cat,1\ncat,ant,2\n" * 10
    assert read_model(file(rows.encode())).names == ("ant", "bee", "cat")


def test_the_end_mark_of_dos_is_no_cell(file):
    assert read_table(file(f"a,b,c\n{ROWS}\x1a".encode())).spins.shape == (4, 3)


@pytest.mark.parametrize("name", PACKERS)
def test_a_compressed_file_whole_in_two_members_and_cut_off(file, name):
    pack = PACKERS[name]
    assert read_table(file(pack(f"a,b,c\n{ROWS}".encode()))).spins.shape == (4, 3)
    assert read_table(file(pack(ROWS.encode()) * 2)).spins.shape == (8, 3)
    with pytest.raises(ValueError, match=f"{name.split()[0]} data is damaged"):
        read_table(file(pack(ROWS.encode())[:-12]))
    with pytest.raises(ValueError, match="is empty"):
        read_table(file(pack(b"")))
    pf.io.save(path := file(b""), model := random_model(0, 3))
    assert eqx.tree_equal(pf.io.load(file(pack(path.read_bytes()))), model)


def test_one_sequence_a_line_is_the_same_family_as_in_fasta(file):
    lines = (CASES / "family.aln").read_text().split()
    found = read_alignment(CASES / "family.aln")
    assert (found.states.shape, found.records[-1]) == ((200, 12), "200")
    for text in "".join(f">s\n{x}\n" for x in lines), "# mine\r\n" + "\r\n\r\n".join(lines):
        assert read_alignment(file(text.encode())).states.tolist() == found.states.tolist()
    assert read_alignment(CASES / "family.aln", reference="1").reference == lines[0]


@pytest.mark.slow
def test_the_best_pair_of_a_family_with_one_sequence_a_line(command):
    done = command("contacts", CASES / "family.aln", "--method", "nmf", "--json")
    best = json.loads(done.out)["pairs"][0]
    assert best[:2] == [3, 10]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("ACDE\nACDF\nAC-\nACDE\n", "'3' on line 3 has 3"),
        ("My family\nACDE\nACDF\nAC-E\n", "line 1, holds ' '"),
        ("CLUSTAL W (1.83)\n\na ACDE\nb ACDF\n", "Clustal"),
        (" 2 4\na ACDE\nb ACDF\n", "PHYLIP"),
        (ROWS, "holds no sequences"),
    ],
)
def test_lines_that_are_no_family_are_refused(file, text, message):
    with pytest.raises(ValueError, match=message):
        read_alignment(file(text.encode()))
