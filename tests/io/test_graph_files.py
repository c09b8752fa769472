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
        ('from,to,weight\n"#a",#b,0.5\n# a,d,7\n"#b",%c,-1.25\n"%c",d,2\n', {}),
        ("#from,to,weight\n#a,#b,0.5\n#b,%c,-1.25\n# a,d,7\n%c,d,2\n", {"comments": False}),
        ("#i j J\n1 2 0.5\n#1 3 9\n2 3 -1.25\n3 4 2\n", {}),
        ("1.0 2 0.5\n2.0 3 -1.25\n3.000e+00 4 2\n", {}),
        ("4 3\n01 02 0.5\n2 03 -1.25\n3 4 2\n", {}),
        ("1.1;1.10;0,5\n1.10;1,1;-1,25\n1,1;1,10;2\n", {"decimal": ",", "columns": "1-3"}),
        ("V1,V2,V3\nV5,V6,0.5\nV6,V7,-1.25\nV7,V8,2\n", {}),
        (
            '"# made by me, in May",,\n## ## ##\na,b,0.5\n#a,c,9\nb,c,-1.25\nc,d,2\n',
            {"comments": True},
        ),
        ("%%MatrixMarket matrix coordinate integer general\n4 4 3\n1 2 0,5\n2 3 -1.25\n3 4 2", {}),
    ],
)
def test_a_chain_of_four(read, text, options):
    found = read(text, **options)
    close((found.model.to_dense().couplings, found.model.fields), (CHAIN, np.zeros(4)), 0)
    assert "4 nodes, 3 edges and 0 fields" in found.reading


@pytest.mark.parametrize("header", ['"V1","V2"', "0,1", "bait,prey", "Gene A,Gene B"])
def test_a_header_is_no_edge_though_there_are_no_weights(read, header):
    assert read(f"{header}\na,b\nb,VEGFA\n").names == ("a", "b", "VEGFA")


@pytest.mark.parametrize(
    ("text", "line", "option"),
    [
        ("id1,id2\na,b\nb,c\n", 1, "header"),
        ("BRCA1,BRCA2\nTP53,MDM2\nMDM2,ATM\n", 1, "header"),
        ("My network\na b\nb c\n", 1, "header"),
        ("0,1\n2,3\n3,0\n", 1, "header"),
        ("0,1,2\n5,6,0.5\n6,7,2\n", 1, "header"),
        ("V1,V2\nV2,V3\nV3,V4\n", 1, "header"),
        ("from,to\n#metoo,vote\nvote,news\nnews,fake\n", 2, "comments"),
        ("a b 1\nb c 2\n%fat sugar 3\n", 3, "comments"),
        ("1 2\n#top 2\n2 3\n", 2, "comments"),
    ],
)
def test_a_line_that_may_be_an_edge_is_refused_until_an_option_decides(read, text, line, option):
    with pytest.raises(ValueError, match=f"Line {line},? .*{option}=True .*{option}=False "):
        read(text)
    assert [len(read(text, **{option: x}).model.edges) for x in (True, False)] == [2, 3]


@pytest.mark.parametrize(
    "text", ["0 1\n2 3\n", "# from me\na b\nb c\n", "#Nodes: 3\n#From\tTo\n0\t1\n1\t2\n"]
)
def test_a_plain_first_edge_needs_no_option(read, text):
    assert len(read(text).model.edges) == 2


@pytest.mark.parametrize("weight", ["NA", "nan", "null", "?", "-", "None", ""])
@pytest.mark.parametrize("rest", ["a,b,0.5\nb,c,1\n", "1,2,0.5\n2,3,1\n", "y,b,0.5\nb,c,1\n"])
def test_a_first_edge_without_its_weight_is_no_header(read, weight, rest):
    for nodes in "x,y", "BRCA1,BRCA2":
        with pytest.raises(ValueError, match=r"Line 1 .*weight"):
            read(f"{nodes},{weight}\n{rest}")


def test_a_mark_within_a_name_starts_no_comment(read):
    text, names = "from,to\na,Item # 2\nb,Item # 3\n", ("a", "Item # 2", "b", "Item # 3")
    for doubtful in text, "# made by me # today\nTotal # of visits,b,1\nb,c,2\nc,d,3\n":
        with pytest.raises(ValueError, match=r"Line 2 .*comments=True .*comments=False "):
            read(doubtful)
    assert read(text, comments=False).names == names
    assert read(text, comments=True).names == ("a", "Item", "b")
    assert read('from,to\na,"Item # 2"\nb,"Item # 3"  # last\n').names == names
    for plain in "a,b,1 # first, and best\nb,c,2\n", "a b  # first, and best\nb c\n":
        assert read(plain).names == ("a", "b", "c")


def test_names_that_differ_as_text_are_different_nodes(read):
    assert read(case("well-names.csv")).names == ("1E2", "1A1", "10E1", "1B1", "01", "001")
    for names in "1 01 001", "100 1E2 10E1", "1 1.0 1.1 1.10", "no No n", f"{2**60} {2**60 + 1}":
        rows = "".join(f"{name},0,0.5\n" for name in names.split())
        assert {*read(f"source,target,weight\n{rows}").names} == {"0", *names.split()}


@pytest.mark.parametrize("names", [["%fat", "#1", "b"], ["Q # 1", "Q # 2", "b"]])
def test_names_that_look_like_comments_survive_an_export(tmp_path, names):
    rows = pd.DataFrame(np.random.default_rng(0).random((50, 3)) < 0.5, columns=names)
    pf.io.write_edges(tmp_path / "e.csv", fit := pf.fit(rows, "nmf"))
    found = read_model(tmp_path / "e.csv")
    order = [*map(found.names.index, fit.names)]
    close(found.model.to_dense().couplings[np.ix_(order, order)], fit.model.couplings, 1e-12)


def test_the_attribute_of_networkx_is_the_weight_and_is_named(read):
    found = read(case("edges-networkx.txt"))
    assert found.model.couplings.tolist() == [0.5, -1]
    assert "weights in column 'J'" in found.reading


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
        (case("unweighted.txt"), "header=True.*header=False"),
        ("4 4 3\n1 2 0.5\n2 3 -1.25\n3 4 2\n", "header=True"),
        (case("rectangular.mtx"), "3 × 2"),
        (case("skew.mtx"), "skew-symmetric"),
        (
            "%%MatrixMarket matrix coordinate real general\n2 2 2\n1 2 1\n2 1 3\n",
            "different weight",
        ),
        (
            "%%MatrixMarket matrix coordinate real general\n2 2 2\n1 2 1\n",
            "do not match its header",
        ),
        ("n,left,right,weight\n1,a,b,0.5\n2,b,c,1\n", "hold the nodes.*columns option"),
        ("1,a,b,0.5\n2,b,c,1\n", "hold the nodes.*columns option"),
        ("source,target,r,p\na,b,0.5,0.01\n", "hold the weights.*columns option"),
        ("1 2 {'J': 0.5, 'p': 1}\n", "J, p hold the weights"),
        ("Title,\n" + case("edges-decimal-comma.txt"), "several cells"),
        ("0.5 1 2\n-1.25 2 3\n", "looks like a weight"),
        ("0,0.5,0\n0.5,0,-2\n0,-2,0\n", "looks like a weight"),
        ("a;b;1,250\nb;c;3\n", "decimal=','"),
        (case("same.qubo").replace("3 3 2", "3 3 3"), "there are 6 terms"),
        (case("binary.coo").replace("BINARY", "INTEGER"), "binary, spin or couplings"),
        ('"V1" "V2"\n"1" 2 3\n"2" 3 4\n"3" 2 4\n', "too many cells"),
        (case("sprinkler.bif"), "BIF format"),
        ("// by hand\n" + case("sprinkler.bif").split("\n", 2)[2], "BIF format"),
        ("net\n{\n}\nnode rain\n{\n", "Hugin format"),
        ("graph [\n  node [\n    id 0\n", "GML format"),
        ("strict graph G {\na -- b;\n}\n", "DOT format"),
        (case("child-first.uai"), r"factor 1 .*sum to 1.3 over the child.*slowest"),
        (case("no-vartype.coo"), "vartype='binary'.*vartype='couplings'"),
        (case("small.qs").split("\n", 1)[1], "vartype="),
        (case("small.qs").replace("3 3 0.75", "2 1 0.75"), "one triangle"),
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


def log_weights(model, low):
    """Every state of a small model, and its log-weight."""
    states = np.array([*itertools.product([low, 1], repeat=len(model.fields))])
    couplings = np.asarray(model.as_matrix())
    pairs = np.einsum("si,ij,sj->s", states, couplings, states) / 2
    return states, pairs + states @ np.asarray(model.fields) + float(model.offset)


def test_terms_that_declare_no_vartype_are_read_as_the_option_says(tmp_path):
    for vartype, low, log_z in ("binary", 0, 2.940), ("couplings", -1, 7.008):
        model = read_model(CASES / "no-vartype.coo", vartype=vartype).model
        close(logsumexp(log_weights(model, low)[1]), log_z, 5e-4)
    (tmp_path / "pairs.coo").write_text("0 1 2.0\n1 2 2.0\n")
    with pytest.raises(ValueError, match="vartype="):
        read_model(tmp_path / "pairs.coo")


@pytest.mark.parametrize("header", ["i,j,Q", "i,j,Q_ij", "u,v,bias", "i,j,value"])
def test_a_header_does_not_turn_energies_into_couplings(read, header):
    text = f"{header}\n0,0,-1\n0,1,2\n1,1,0.5\n"
    with pytest.raises(ValueError, match="vartype="):
        read(text)
    logs = log_weights(read(text, vartype="binary").model, 0)[1]
    close(logs, np.array([0, -0.5, 1, -1.5]), 1e-12)


def test_the_name_of_the_weights_tells_couplings_from_energies(read):
    for name in "J", "J_ij", "weight", "Coupling":
        assert read(f"i,j,{name}\n0,0,-1\n0,1,2\n").model.couplings.tolist() == [2]
    assert read("from,to,value\na,b,2\nb,c,1\n").model.couplings.tolist() == [2, 1]
    with pytest.raises(ValueError, match="vartype="):
        read("from,to,Q\na,b,2\nb,c,1\n")


def test_a_qubo_of_qoblib_is_known_by_its_offset_or_its_suffix(read, tmp_path):
    (tmp_path / "bare.qs").write_text(case("small.qs").split("\n", 1)[1])
    for found, offset in (read(case("small.qs")), 0), (read_model(tmp_path / "bare.qs"), 3):
        states, logs = log_weights(found.model, 0)
        close(logsumexp(logs), 1.613424 + offset, 1e-6)
        assert states[logs.argmax()].tolist() == [1, 0, 0, 1]


def test_a_bayesian_network_with_the_child_fastest_has_its_marginals(read):
    text = case("child-first.uai").replace("0.4 0.1", "0.1 0.4").replace("0.25 0.2 ", "0.2 0.25 ")
    states, logs = log_weights(read(text).model, -1)
    close(np.exp(logs) @ (states > 0), np.array([0.3, 0.25, 0.3375]), 1e-6)
    as_written = read(case("child-first.uai").replace("BAYES", "MARKOV")).model
    close(logsumexp(log_weights(as_written, -1)[1]), 0.122, 5e-4)
    assert read("BAYES 1\n3\n1\n1 0\n3 0.33 0.33 0.33").names == ("0",)


def test_matrix_market_of_unsigned_integers(tmp_path):
    scipy.io.mmwrite(tmp_path / "m.mtx", np.uint64([[0, 3], [3, 0]]))
    assert "unsigned-integer" in (tmp_path / "m.mtx").read_text()
    assert read_model(tmp_path / "m.mtx").model.couplings.tolist() == [3]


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
    with pytest.raises(ValueError, match="case option to a number from 1 to 2"):
        read(UAI, "2\n1 0 1\n1 1 0\n", case=number)
