import gzip

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import plefka as pf

ROWS = ["MKV-LE", "MRVALE", "-KIAL-"]
FASTA = ">a/11-15 first\nMKV-LE\n>b\nMRVALE\n>c\n-KIAL-\n"


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("alignments") / "family"

    def run(content, **options):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return pf.io.read_alignment(path, **options)

    return run


def spelled(alignment):
    return ["".join(alignment.coding[0][state] for state in row) for row in alignment.states]


@pytest.mark.parametrize(
    ("content", "note"),
    [
        (FASTA, ""),
        (gzip.compress(FASTA.encode()), ""),
        (FASTA.replace("\n", " \r\n\r\n").encode("utf-8-sig"), ""),
        (FASTA.encode("utf-16"), ""),
        (FASTA.replace("V", "V\n"), ""),
        (FASTA.replace("V-", "V.").replace("-K", ".K"), ""),
        (FASTA.lower(), "15 lower-case letters"),
        (FASTA.replace("MRV", "mrV"), "2 lower-case letters"),
        (FASTA.replace("V-", "VX").replace("L-", "LB"), "2 ambiguous"),
        (">a\nMK..V-LE\n>b\nMRgsVALE\n>c\n-Kt.IAL-\n", "3 inserted"),
        ("#6\t1\n>a\nMKV-LE\n>b\nMRgsVALE\n>c\n-KtIAL-\n\0", "3 inserted"),
        (">ss_pred\nCCHHHC\n>ss_conf\n998877\n" + FASTA, "2 annotation"),
        ("# STOCKHOLM 1.0\n#=GF ID x\na MKV\nb MRV\nc .KI\n\na .LE\nb ALE\nc AL.\n//\n", ""),
        ("# STOCKHOLM 1.0\na MK.V-LE\nb MRgVALE\n#=GR b PP 9999999\nc -K.IAL-\n//", "1 inserted"),
        ("# STOCKHOLM 1.0\na MK-V-LE\nb MRGVALE\nc -K-IAL-\n#=GC RF xx.xxxx\n//", "1 inserted"),
    ],
    ids=range(15),
)
def test_every_format_gives_the_same_family_and_counts_its_changes(read, content, note):
    alignment = read(content)
    assert (spelled(alignment), alignment.alphabet) == (ROWS, "protein")
    assert (alignment.records[1:], alignment.positions) == (("b", "c"), (1, 2, 3, 4, 5, 6))
    assert len(alignment.notes) == bool(note)
    assert note in "".join(alignment.notes)


@given(st.integers(0, 2**32 - 1), st.integers(1, 30))
def test_inserts_and_wrapping_change_no_column(read, seed, width):
    rng = np.random.default_rng(seed)
    rows = ["W" + "".join(rng.choice(list("-ACDEFGHIKLMNPQRSTVWY"), 12)) for _ in range(5)]
    texts = ["".join(x + "g" * rng.poisson(0.3) for x in row) for row in rows]
    lines = [[">s", *(x[i : i + width] for i in range(0, len(x), width))] for x in texts]
    assert spelled(read("\n".join(line for record in lines for line in record))) == rows


def test_nucleotides_are_detected_and_duplicates_dropped(read):
    content = ">a\nacgtnacg\n>b\nacgu-acg\n>c\naggtcacg\n"
    alignment = read(content, drop_duplicates=True)
    assert (alignment.alphabet, alignment.records) == ("rna", ("a", "c"))
    assert spelled(alignment) == ["ACGU-ACG", "AGGUCACG"]
    assert "Left out 1 duplicate sequences." in alignment.notes
    assert spelled(read(content, alphabet="protein"))[0] == "ACGTNACG"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\n \n", "empty"),
        (">a\n>b\n", "no sequences"),
        (">a\nMKV\n", "one sequence"),
        ("x,y\n1,0\n", "no line starts with '>'"),
        (FASTA + ">short\nMKV-L\n", "unequal length.*'short' on line 7 has 5"),
        (FASTA + ">blank\n", "'blank' on line 7 has 0"),
        (">a\nMK-V\n>b\nMKggAV\n>c\nMKgV\n", "without their inserts, but 'c' on line 5 has 3"),
        (">a\nMKVLE\n>b\nMRVALE\n>c\nKIAL\n", "not aligned"),
        (FASTA.replace("MRV", "M3V"), "'b', which starts on line 3, holds '3'"),
        (">a\n---\n>b\n---\n", "only gaps"),
        (">a\nM\n>b\nK\n", "two columns"),
        ("# STOCKHOLM 1.0\na MKV\nb MRV\n", "cut off"),
        ("# STOCKHOLM 1.0\na MKV\nb MRV\n//\n" * 2, "second alignment"),
        ("# STOCKHOLM 1.0\na MKV\nb MRV\n#=GC RF xx\n//\n", "RF line has 2"),
        (gzip.compress(FASTA.encode())[:-9], "damaged"),
    ],
    ids=range(15),
)
def test_bad_files_are_refused_with_their_cause(read, content, message):
    with pytest.raises(ValueError, match=f"family: .*{message}"):
        read(content)


def test_a_record_numbers_the_columns_from_its_range_and_past_its_inserts(read):
    alignment = read(FASTA.replace("MKV", "MKggV"), reference="a")
    assert (alignment.positions, alignment.reference) == ((11, 12, 15, 16, 17), "MKVLE")
    assert spelled(alignment) == ["MKVLE", "MRVLE", "-KIL-"]
    with pytest.raises(ValueError, match="neither a record of the alignment nor a file"):
        read(FASTA, reference="z")
    with pytest.raises(ValueError, match="Several records"):
        read(FASTA + ">a/40-45\nMRVALE\n", reference="a")


def test_a_whole_chain_is_aligned_to_the_nearest_record(read, tmp_path):
    family = ">far\nWWHHCCWWHHCCWWHHCCWWH\n>near\nMKVLEDAGRT-PYFNQISHWC\n"
    chain = tmp_path / "chain.fasta"
    chain.write_text(">chain\nGGGGMKVLEDSGRTPYFAAANQISHWCGG\n")
    alignment = read(family, reference=chain)
    assert alignment.positions == (*range(5, 18), *range(21, 28))
    assert alignment.reference == "MKVLEDSGRTPYFNQISHWC"
    chain.write_text(">other\n" + "PG" * 15)
    with pytest.raises(ValueError, match="identical to the nearest record"):
        read(family, reference=chain)


def test_inserts_are_found_where_the_lengths_agree_by_chance(tmp_path):
    (tmp_path / "a.a3m").write_text(">a\nACDwEFGHK\n>b\nACDEFwGHK\n>c\nAwCDEFGHK\n")
    states = pf.io.read_alignment(tmp_path / "a.a3m").states
    assert states.tolist() == [[1, 2, 3, 4, 5, 6, 7, 9]] * 3


def test_a_consensus_is_named_when_left_out_and_kept_as_a_reference(tmp_path):
    (path := tmp_path / "a.fa").write_text(">Homo_consensus\nKL-M\n>b\nKLEM\n>c\nKIEM\n")
    assert "Homo_consensus" in pf.io.read_alignment(path).notes[0]
    assert pf.io.read_alignment(path, reference="Homo_consensus").reference == "KLM"
