"""Edge lists, matrices and QUBOs: read as their authors meant them, or refused."""

import itertools
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse
from oracles import close
from scipy.special import logsumexp

import plefka as pf
from plefka.io import read_model

CASES = Path(__file__).with_name("cases")
CHAIN = np.diag([0.5, -1.25, 2], 1) + np.diag([0.5, -1.25, 2], -1)
UAI = "MARKOV 3\n2 2 2\n1\n2 0 1\n4 1 2 3 4\n"


def case(name):
    return (CASES / name).read_text()


@pytest.fixture
def read(tmp_path):
    def run(text, evidence=None, **options):
        (tmp_path / "model").write_text(text)
        (tmp_path / "evidence").write_text(evidence or "")
        return read_model(
            tmp_path / "model", evidence=evidence and tmp_path / "evidence", **options
        )

    return run


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (case("edges-with-id.csv"), {}),
        (case("edges-decimal-comma.txt"), {}),
        ("a b 0,5\nb c -1,25\nc d 2\n", {}),
        ("edge,gene1,gene2,score\n7,a,b,0.5\n8,b,c,-1.25\n9,c,d,2\n", {"columns": "2-4"}),
        ("Edge ID;From;To;Score\n7;a;b;0,5\n8;b;c;-1,25\n9;c;d;2\n", {}),
        ("i,j,J\n1,2,0.5\n2,3,-1.25\n3,4,2\n", {}),
        ("0.5 1 2\n-1.25 2 3\n2 3 4\n", {"columns": ["2", "3", "1"]}),
        ("1 2 {'J': 0.5, 'kind': 'x'}\n2 3 {'J': -1.25}\n3 4 {'J': np.float64(2.0)}\n", {}),
        (
            "1 2 {'J': 0.5, 'p': 1}\n2 3 {'J': -1.25, 'p': 0}\n3 4 {'J': 2}\n",
            {"columns": "source,target,J"},
        ),
        ("c a path\np edge 4 3\ne 1 2 0.5\ne 2 3 -1.25\ne 3 4 2\n", {}),
        ("4 4 3\n1 2 0.5\n2 3 -1.25\n3 4 2\n", {"header": True}),
        ("a,b,{'weight': 0.5}\nb,c,{'weight': -1.25, 'kind': 'x'}\nc,d,{'weight': 2}\n", {}),
        ("a\tb\t{'weight': 0.5}\nb\tc\t{'weight': -1.25}\nc\td\t{'weight': 2}\n", {}),
        ("0,1,2\na,b,0.5\nb,c,-1.25\nc,d,2\n", {}),
        (",0,1,2\n0,5,6,0.5\n1,6,7,-1.25\n2,7,8,2\n", {}),
        ("0,1,2\n5,6,0.5\n6,7,-1.25\n7,8,2\n", {"header": True}),
        ('from,to,weight\n"#a",#b,0.5\n#b,%c,-1.25\n#a,d,7\n%c,d,2\n', {}),
        ('"# made by me, in May",,\n## ## ##\na,b,0.5\n#a,c,9\nb,c,-1.25\nc,d,2\n', {}),
        ("%%MatrixMarket matrix coordinate integer general\n4 4 3\n1 2 0,5\n2 3 -1.25\n3 4 2", {}),
    ],
)
def test_a_chain_of_four(read, text, options):
    found = read(text, **options)
    close((found.model.to_dense().couplings, found.model.fields), (CHAIN, np.zeros(4)), 0)
    assert "4 nodes, 3 edges and 0 fields" in found.reading


@pytest.mark.parametrize("header", ['"V1","V2"', "0,1", "bait,prey"])
def test_a_header_is_no_edge_though_there_are_no_weights(read, header):
    assert read(f"{header}\na,b\nb,VEGFA\n").names == ("a", "b", "VEGFA")


def test_a_line_that_could_be_meant_otherwise_is_named(read):
    assert "(line 1 is an edge, unless" in read("id1,id2\na,b\nb,c\n").reading
    assert "(line 2 is a comment, unless" in read("from,to\n#metoo,vote\nvote,news\n").reading
    for plain in "V1,V2\nV2,V3\n", "0,1\n2,3\n", "# from me\na b\nb c\n":
        found = read(plain)
        assert (len(found.model.edges), "unless" in found.reading) == (2, False)


def test_names_that_start_like_comments_survive_an_export(tmp_path):
    rows = pd.DataFrame(np.random.default_rng(0).random((50, 3)) < 0.5, columns=["%fat", "#1", "b"])
    pf.io.write_edges(tmp_path / "e.csv", fit := pf.fit(rows, "nmf"))
    found = read_model(tmp_path / "e.csv")
    order = [*map(found.names.index, fit.names)]
    close(found.model.to_dense().couplings[np.ix_(order, order)], fit.model.couplings, 1e-12)


def test_the_attribute_of_networkx_is_the_weight_and_is_named(read):
    found = read(case("edges-networkx.txt"))
    assert found.model.couplings.tolist() == [0.5, -1]
    assert "weights from 'J'" in found.reading


@pytest.mark.parametrize("matrix", [CHAIN, scipy.sparse.coo_array(CHAIN)])
def test_what_scipy_writes_as_matrix_market(tmp_path, matrix):
    scipy.io.mmwrite(tmp_path / "m.mtx", matrix)
    close(read_model(tmp_path / "m.mtx").model.to_dense().couplings, CHAIN, 0)


def test_a_first_line_is_counts_or_an_edge_as_the_option_says(read):
    for header, edges in (True, 4), (False, 5):
        found = read(case("unweighted.txt"), header=header)
        assert (len(found.names), len(found.model.edges)) == (5, edges)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (case("unweighted.txt"), "--header.*--no-header"),
        ("4 4 3\n1 2 0.5\n2 3 -1.25\n3 4 2\n", "--header"),
        (case("rectangular.mtx"), "3 × 2"),
        (case("skew.mtx"), "skew-symmetric"),
        ("%%MatrixMarket matrix coordinate real general\n2 2 2\n1 2 1\n2 1 3\n", "another weight"),
        ("%%MatrixMarket matrix coordinate real general\n2 2 2\n1 2 1\n", "do not fit its header"),
        ("n,left,right,weight\n1,a,b,0.5\n2,b,c,1\n", "hold the nodes.*--columns"),
        ("1,a,b,0.5\n2,b,c,1\n", "hold the nodes.*--columns"),
        ("source,target,r,p\na,b,0.5,0.01\n", "hold the weights.*--columns"),
        ("1 2 {'J': 0.5, 'p': 1}\n", "J, p hold the weights"),
        ("Title,\n" + case("edges-decimal-comma.txt"), "several cells"),
        ("0.5 1 2\n-1.25 2 3\n", "looks like a weight"),
        ("0,0.5,0\n0.5,0,-2\n0,-2,0\n", "looks like a weight"),
        ("a;b;1,250\nb;c;3\n", "--decimal"),
        (case("same.qubo").replace("3 3 2", "3 3 3"), "announces 6 terms"),
        (case("binary.coo").replace("BINARY", "INTEGER"), "binary and spin"),
        ('"V1" "V2"\n"1" 2 3\n"2" 3 4\n"3" 2 4\n', "one too many"),
        ("PK\x03\x04xl/workbook", "as CSV"),
        ("", "is empty"),
        (" \r\n\n", "is empty"),
    ],
)
def test_what_can_be_read_two_ways_or_in_none_is_refused(read, text, message):
    with pytest.raises(ValueError, match=message):
        read(text)


@pytest.mark.parametrize(
    ("text", "flags", "low"),
    [
        (case("binary.coo"), [], 0),
        (case("same.qubo"), [], 0),
        (case("binary.coo").replace("0 1 2.0", "0 1 0.5\n1 0 1.5"), [], 0),
        (case("binary.coo").split("\n", 1)[1], ["--vartype", "BINARY"], 0),
        (case("binary.coo").replace("BINARY", "SPIN"), [], -1),
    ],
)
def test_energies_of_dimod_and_qbsolv(command, tmp_path, text, flags, low):
    (tmp_path / "model").write_text(text)
    done = command("infer", tmp_path / "model", "--json", *flags)
    states = np.array([*itertools.product([low, 1], repeat=3)])
    a, b, c = states.T
    energies, found = -a + 0.5 * b - 0.25 * c + 2 * a * b - 1.5 * b * c, json.loads(done.out)
    close(found["log_z"], logsumexp(-energies), 1e-12)
    assert found["state"] in states[energies == energies.min()].tolist()  # over 0/1, two tie
    assert low or round(found["log_z"], 6) == 2.645939
    assert "as energies of" in done.err


def test_a_comment_above_a_uai_file(command):
    close(
        json.loads(command("infer", CASES / "comment.uai", "--json").out)["log_z"],
        np.log(10),
        1e-12,
    )


@pytest.mark.parametrize(
    ("evidence", "number", "clamps"),
    [
        ("3\n1 0 1\n2 1 0 2 1\n0\n", 2, [0, -1, 1]),
        ("3\n1 0 1\n2 1 0 2 1\n0\n", 3, [0, 0, 0]),
        ("2\n1 0 1\n0\n", 1, [1, 0, 0]),
        ("2\n1 0\n2 1\n", None, [0, -1, 1]),
        ("1\n0\n", None, [0, 0, 0]),
    ],
)
def test_a_case_of_evidence(read, evidence, number, clamps):
    fields = read(UAI, evidence, case=number).model.fields
    assert (np.sign(fields) * np.isinf(fields)).tolist() == clamps


@pytest.mark.parametrize("number", [None, 0, 3])
def test_one_of_several_cases_must_be_chosen(read, number):
    with pytest.raises(ValueError, match="--case, from 1 to 2"):
        read(UAI, "2\n1 0 1\n1 1 0\n", case=number)
