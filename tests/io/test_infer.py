import gzip
import json
import re
from pathlib import Path

import equinox as eqx
import numpy as np
import pytest
from oracles import close
from scipy.special import comb, logsumexp, softmax

import plefka as pf

CASES = Path(__file__).with_name("cases")
UNARY, FIRST, SECOND = (
    np.array([1.0, 3]),
    np.array([[1.0, 2], [3, 5]]),
    np.array([[4.0, 1], [2, 7]]),
)
JOINT = np.einsum("a,ab,cb->abc", UNARY, FIRST, SECOND)
UAI = "MARKOV\n3\n2 2 2\n3\n1 0\n2 0 1\n2 2 1\n\n2\n1 3\n4\n1 2\n3 5\n4\n4 1 2 7\n"
LIBDAI = (
    "# a chain\n3\n\n1\n0\n2\n2\n0 1\n1 3\n\n2\n0 1\n2 2\n4\n0 1\n1 3\n2 2\n3 5\n\n"
    "2\n2 1\n2 2\n4\n3 7\n0 4\n1 2\n2 1\n"
)


def read(path):
    found = pf.io.read_model(path)
    return found.model, found.names


@pytest.fixture
def file(tmp_path):
    def write(content, name="model.dat"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write


def matches(done, joint):
    found = json.loads(done.out)
    marginals = np.array([np.einsum(joint, [0, 1, 2], [k]) for k in range(3)]) / joint.sum()
    assert (done.code, found["converged"]) == (0, True)
    close((found["log_z"], np.array(found["marginals"])), (np.log(joint.sum()), marginals), 1e-10)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["auto", "bethe"])
@pytest.mark.parametrize(
    "content",
    [
        UAI,
        LIBDAI,
        gzip.compress(UAI.encode()),
        UAI.replace("\n", "\r\n").encode("utf-16"),
        f"c made by hand\n{UAI}",
    ],
    ids=["uai", "libdai", "gzip", "windows", "comment"],
)
def test_factor_graphs_give_their_own_marginals_and_log_z(command, file, content, method):
    matches(command("infer", file(content), "--method", method, "--json"), JOINT)


@pytest.mark.parametrize("evidence", ["1 1 0", "1\n1 1 0\n"])
def test_evidence_is_a_clamp(command, file, evidence):
    done = command(
        "infer", file(UAI), "--evidence", file(evidence, "e"), "--method", "bethe", "--json"
    )
    matches(done, JOINT * np.array([1, 0])[None, :, None])


@pytest.mark.slow
@pytest.mark.parametrize("method", ["exact", "bethe"])
def test_variables_with_other_numbers_of_states_make_a_potts_model(command, file, method):
    rng = np.random.default_rng(0)
    unary, first, second = rng.random(3) * [1, 0, 1], rng.random((2, 3)), rng.random((4, 3))
    tables = "\n".join(f"{x.size} {' '.join(map(str, x.ravel()))}" for x in (unary, first, second))
    model = file(f"MARKOV 3\n2 3 4\n3\n1 1\n2 0 1\n2 2 1\n{tables}")
    evidence = model.with_name("evidence")
    evidence.write_text("1 2 1")
    joint = np.einsum("b,ab,cb,c->abc", unary, first, second, np.eye(4)[1])
    found = json.loads(
        command("infer", model, "--evidence", evidence, "--method", method, "--json").out
    )
    close(found["log_z"], np.log(joint.sum()), 1e-10)
    for row, others in zip(found["marginals"], [(1, 2), (0, 2), (0, 1)], strict=True):
        close(np.array(row), joint.sum(axis=others) / joint.sum(), 1e-10)
    assert found["state"] == [*np.unravel_index(joint.argmax(), joint.shape)]
    assert (
        "0: 0.000000  1: 1.000000  2: 0.000000  3: 0.000000"
        in command("infer", model, "--evidence", evidence, "--method", method).out
    )


def test_zeros_are_clamps_and_one_clamp_can_force_the_next(command, file):
    content = UAI.replace("1 3\n", "0 3\n").replace("3 5\n", "3 0\n")
    expected = JOINT * np.array([[0, 0], [1, 0]])[..., None]
    matches(command("infer", file(content), "--method", "bethe", "--json"), expected)


@pytest.mark.parametrize(
    "content",
    [
        "1 2 0.5\n2 3 -2\n",
        "3 2\r\n1 2 0.5\r\n3 2 -2\r\n",
        "# a graph\n1\t2\t0.5\n2\t1\t0.5\n2\t3\t-2\n",
        "My network\n\nsource;target;weight\n1;2;0,5\n2;3;-2\n",
        "source,target,weight,note\n1,2,0.5,\n2,3,-2,checked\n",
        "1 2 {'weight': 0.5}\n2 3 {'colour': 'red', 'weight': -2}\n",
        "3\n1 2 .5 # strong\n2 3 -2\n",
        ",weight,from,to\n0,0.5,1,2\n1,-2,2,3\n",
        "%%MatrixMarket matrix coordinate real symmetric\n3 3 2\n2 1 0.5\n3 2 -2\n",
    ],
)
def test_edge_lists_as_people_write_them(file, content):
    model, names = read(file(content))
    assert names == ("1", "2", "3")
    close(model.to_dense().couplings, np.array([[0, 0.5, 0], [0.5, 0, -2], [0, -2, 0]]), 0)


def test_named_nodes_unweighted_edges_and_fields(file):
    model, names = read(file("source,target\nAnn Lee,'=b\n'=b,c\nc,c\n"))
    assert names == ("Ann Lee", "=b", "c")
    assert (model.couplings.tolist(), model.fields.tolist()) == ([1, 1], [0, 0, 1])


@pytest.mark.parametrize(
    ("content", "names"),
    [
        ("u v\nv w\nw x\n", "uvwx"),
        ("a b\nb c\nc 1\n1 2\n", "abc12"),
        ("gene1,gene2\nA,B\nB,C\n", "ABC"),
        ("Source,Target,Id\n1,2,0\n2,3,7\n", "123"),
        ("0 1 {}\n1 2 {}\n", "012"),
    ],
)
def test_an_unweighted_path_keeps_each_edge_and_gains_none(file, content, names):
    model, found = read(file(content))
    assert (found, model.couplings.tolist()) == (tuple(names), [1] * (len(names) - 1))


def test_auto_is_right_with_its_error_where_bethe_is_invalid(command, file):
    complete = file("".join(f"{i} {j} -1\n" for i in range(36) for j in range(i)))
    done, up = command("infer", complete, "--json", "--budget", 1), np.arange(37)
    found = json.loads(done.out)
    log_z = logsumexp(18 - (2 * up - 36) ** 2 / 2, b=comb(36, up))
    assert found["log_z_bounds"][0] <= log_z <= found["log_z_bounds"][1]
    assert abs(found["log_z"] - log_z) < 5 * found["log_z_error"] < 1
    assert (found["marginals"], found["error"]) == ([[0.5, 0.5]] * 36, 0)
    assert found["method"] == "symmetry"
    assert done.code == 1 - found["converged"]


@pytest.mark.slow
@pytest.mark.parametrize("method", ["auto", "exact", "bethe"])
def test_larger_factors_and_zeros_make_a_factor_graph(command, file, method):
    joint = JOINT * np.array([[1, 0], [1, 1]])[:, None]
    path = file(
        f"MARKOV 3\n2 2 2\n1\n3 2 0 1\n8 {' '.join(map(str, joint.transpose(2, 0, 1).flat))}"
    )
    assert isinstance(pf.io.read_model(path).model, pf.FactorGraph)
    matches(command("infer", path, "--method", method, "--json"), joint)
    done = command("infer", path, "--evidence", file("2 0 0 2 1", "e"))
    assert (done.code, "No state is possible" in done.err) == (2, True)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["auto", "weiss"])
def test_evidence_that_only_the_whole_graph_forbids_is_named(command, file, method):
    odd_ring = "MARKOV 3\n2 2 2\n3\n2 0 1\n2 1 2\n2 2 0\n" + "4 0 1 1 0\n" * 3
    done = command("infer", file(odd_ring), "--method", method)
    assert (done.code, "No state is possible" in done.err) == (2, True)


@pytest.mark.parametrize("method", ["auto", "exact"])
@pytest.mark.parametrize(
    ("name", "cut"), [("ring16", 16), ("cut18", 205), ("cut18-small-weights", 0.205)]
)
def test_the_best_cut_does_not_depend_on_the_scale(command, name, cut, method):
    done = command("infer", CASES / f"{name}.txt", "--max-cut", "--method", method, "--json")
    close(json.loads(done.out)["cut"], cut, 1e-12)


def test_saved_models_and_written_edges_are_read_back(command, tmp_path):
    model, path = pf.lattice(3, [0.5, -1, 2], [0, 0.1, np.inf]), tmp_path / "model"
    pf.io.save(path, model)
    assert eqx.tree_equal(pf.io.load(path), model)
    assert "3 variables. Method: exact summation" in command("infer", path).out
    assert len(json.loads(command("sample", path, "-n", 4, "--json").out)["samples"]) == 4
    pf.io.write_edges(path, model)
    close(pf.io.read_model(path).model.to_dense().couplings, model.to_dense().couplings, 0)


def test_a_model_that_was_read_keeps_its_names_in_exports(file, tmp_path):
    found = pf.io.read_model(file("ant bee 0.5\nbee cat -2\n"))
    pf.io.write_edges(tmp_path / "edges.csv", found)
    assert (tmp_path / "edges.csv").read_text().split()[1:] == ["bee,cat,-2.0", "ant,bee,0.5"]
    assert pf.io.to_networkx(found)["cat"]["bee"]["weight"] == -2


def test_the_cut_of_an_odd_ring_misses_one_edge(command, file):
    ring = file("".join(f"{i} {(i + 1) % 5} 2\n" for i in range(5)))
    done = command("infer", ring, "--max-cut", "--method", "weiss", "--ais")
    assert done.out.startswith("Cut weight: 8, proven optimal\n")
    assert "distinct solutions" in done.err
    sampled = float(re.search(r"by annealed importance sampling: (\S+)", done.out)[1])
    close(sampled, np.log(32 * (np.cosh(2) ** 5 - np.sinh(2) ** 5)), 0.1)


def test_a_cut_estimates_no_marginals_unless_a_method_is_named(command):
    asked = "infer", CASES / "cut18.txt", "--max-cut", "--json"
    done = command(*asked, "--max-steps", 0)
    found = json.loads(done.out)
    assert (done.code, next(iter(found)), found["cut"]) == (0, "cut", 205)
    assert not found.keys() & {"marginals", "log_z"}
    assert json.loads(command(*asked, "--method", "auto").out).keys() > {"cut", "marginals"}


@pytest.mark.slow
def test_a_search_for_a_cut_ends_once_all_restarts_agree_and_can_be_repeated(command, file):
    # The best cut of a complete graph halves it, and no elimination can prove that.
    path = file("".join(f"{i} {j} 1.5\n" for i in range(50) for j in range(i)))
    done = command("infer", path, "--max-cut", "--budget", 1e6, "--json")
    found = json.loads(done.out)
    assert (done.code, found["cut"], found["state_is_exact"]) == (0, 1.5 * 25**2, False)
    assert (found["n_hits"], sum(found["state"])) == (found["n_restarts"], 0)
    effort = "--sweeps", found["n_sweeps"], "--restarts", found["n_restarts"]
    assert json.loads(command("infer", path, "--max-cut", *effort, "--json").out) == found
    hurried = command("infer", path, "--max-cut", "--budget", 1e-9)
    assert hurried.code == 0
    found_by = r"found by \d+ of \d+ annealing restarts, each of 4 sweeps"
    assert re.match(rf"Cut weight: 937.5, not proven optimal \({found_by}\)", hurried.out)


def test_a_cut_leaves_out_fields_and_keeps_nodes_on_their_given_sides(command, file):
    path = file("source,target,weight\na,b,1\nb,c,2\na,a,9\nb,b,9\n")
    done = command("infer", path, "--max-cut")
    assert (done.out[:14], "fields are left out" in done.err) == ("Cut weight: 3,", True)
    done = command("infer", path, "--max-cut", "--given", "a=+1", "--given", "c=-1")
    assert (
        " ".join(done.out.split())
        == "Cut weight: 2, proven optimal Node Side ---- ---- a 1 b 1 c -1"
    )


@pytest.mark.parametrize("vartype", ["spin", "couplings"])
def test_a_cut_has_the_weights_that_the_file_states(command, file, vartype):
    path = file("0 1 1\n1 2 2\n0 2 -4\n")
    assert command("infer", path, "--max-cut", "--vartype", vartype).out.startswith(
        "Cut weight: 3,"
    )


@pytest.mark.slow
@pytest.mark.optimised
def test_the_best_known_cut_of_g1(command, shared):
    path = shared("data/models/G1.txt")
    done = command("infer", path, "--max-cut", "--sweeps", 400, "--json")
    found, ends = json.loads(done.out), np.loadtxt(path, int, skiprows=1)[:, :2] - 1
    assert (done.code, found["cut"]) == (0, 11624)
    assert np.count_nonzero(np.diff(np.array(found["state"])[ends])) == 11624


@pytest.mark.slow
def test_a_named_method_gives_halves_without_fields_but_not_with_a_clamp(command, file):
    asked = "infer", file("a b 2\nb c 2\n"), "--json", "--method"
    done = command(*asked, "weiss", "--starts", 3)
    assert json.loads(done.out)["marginals"] == [[0.5, 0.5]] * 3
    assert "exactly one half" in done.err
    done = command(*asked, "bethe", "--given", "a=1")
    close(
        np.array(json.loads(done.out)["marginals"])[:, 1], (1 + np.tanh(2) ** np.r_[:3]) / 2, 1e-6
    )
    assert "one half" not in done.err


@pytest.fixture(scope="module")
def survey(tmp_path_factory):
    """The path of a saved exact fit of two columns, which reproduces their counts."""
    folder = tmp_path_factory.mktemp("survey")
    rows = ["Yes,2"] * 6 + ["Yes,1"] * 2 + ["No,2"] + ["No,1"] * 3
    (folder / "rows.csv").write_text("\n".join(["cough,a=b", *rows]))
    pf.io.save(folder / "fit", pf.fit(pf.io.read_table(folder / "rows.csv"), "bethe"))
    return folder / "fit"


@pytest.mark.parametrize(
    ("given", "marginals", "probability"),
    [
        (["cough=Yes"], [[0, 1], [1 / 4, 3 / 4]], 8 / 12),
        ([" cough = no"], [[1, 0], [3 / 4, 1 / 4]], 4 / 12),
        (["a=b=1.0"], [[3 / 5, 2 / 5], [1, 0]], 5 / 12),
        (["a=b=2", "cough=No"], [[1, 0], [0, 1]], 1 / 12),
    ],
)
def test_evidence_goes_by_the_names_and_labels_of_a_fit(
    command, survey, given, marginals, probability
):
    found = json.loads(command("infer", survey, "--json", *(f"--given={x}" for x in given)).out)
    close(np.array(found["marginals"]), np.array(marginals, float), 1e-9)
    prior = json.loads(command("infer", survey, "--json").out)
    close(np.exp(found["log_z"] - prior["log_z"]), probability, 1e-9)
    assert found["coding"] == [["No", "Yes"], ["1", "2"]]


def test_the_table_shows_the_labels_of_a_fit(command, survey):
    out = command("infer", survey, "--given", "a=b=1").out
    assert out.splitlines()[-2].split() == ["cough", "No", "No:", "0.600000", "Yes:", "0.400000"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--given", "cough"], "Write it as NAME=STATE"),
        (["--given", "fever=Yes"], "No variable is named 'fever'. The names are 'cough', 'a=b'"),
        (["--given", "cough=1"], "no state '1'. Give one of 'No', 'Yes'"),
        (["--given", "a=b=yes"], "no state 'yes'"),
        (["--given", "cough="], "no state ''"),
        (["--given", "cough=Yes", "--given", "cough=No"], "sets 'cough' to two different states"),
        (["--evidence", "cough=Yes"], "use --given"),
    ],
)
def test_bad_evidence_is_named(command, survey, flags, message):
    done = command("infer", survey, *flags)
    assert (done.code, message in done.err) == (2, True), done.err


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["categories", "ratings"])
def test_evidence_on_units_of_several_states(command, tmp_path, kind):
    log_weights = np.array([[0.3, -0.2, -np.inf], [0, 0.5, 0.1]])
    if kind == "categories":
        block, label = np.arange(9.0).reshape(3, 3) ** 0.5, "1"
        operator = pf.operators.Sparse([(0, 1)], block[None], 2)
        model = pf.Model(pf.units.Categorical(3), operator, log_weights)
    else:
        block, label = 0.2 * np.outer([1, 2, 4], [1, 2, 4]), "2"
        operator = pf.operators.Sparse([(0, 1)], 0.2, 2)
        model = pf.Model(pf.units.Discrete([1, 2, 4], log_weights), operator, np.zeros(2))
    pf.io.save(path := tmp_path / "model", model)
    found = json.loads(command("infer", path, "--given", f"1={label}", "--json").out)
    close(
        np.array(found["marginals"]),
        np.stack([np.eye(3)[1], softmax(block[1] + log_weights[1])]),
        1e-9,
    )
    done = command("infer", path, "--given", f"1={2 * int(label)}")
    assert (done.code, "a probability of zero" in done.err) == (2, True)


def test_only_a_named_method_reports_starts(command, file):
    auto = json.loads(command("infer", file(UAI), "--json").out)
    assert not auto.keys() & {"n_starts", "n_solutions"}
    named = command("infer", file(UAI), "--method", "weiss", "--starts", 3, "--json")
    assert json.loads(named.out)["n_starts"] == 3


@pytest.mark.parametrize(
    ("flags", "note"),
    [
        ([], None),
        (["--budget", 30], None),
        (["--max-steps", 1000], "--max-steps have no effect on --method auto"),
        (["--method", "exact", "--max-steps", 1000], None),
        (["--method", "exact", "--budget", 30], "--budget has no effect on --method exact"),
        (["--max-cut", "--temperature", 1], "--temperature does not change"),
    ],
)
def test_a_flag_at_its_default_value_counts_as_given(command, file, flags, note):
    said = command("infer", file(UAI), *flags).err
    assert note in said if note else "Note:" not in said


def test_a_run_that_did_not_converge_says_so_and_exits_with_1(command, file):
    done = command("infer", file(UAI), "--method", "bethe", "--max-steps", 0, "--json")
    assert (done.code, json.loads(done.out)["converged"]) == (1, False)
    assert "did not converge" in done.err


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (UAI.replace("2 0 1\n", "2 1 1\n"), r"Line 6 defines factor 1 \(variables 1, 1\)"),
        (UAI.replace("2 2 2", "2 0 2"), "Variable 1 has 0 states"),
        (f"MARKOV 2 2 {10**12} 0", "2 variables with up to 1,000,000,000,000 states needs about"),
        (UAI.replace("1 3\n", "0 0\n"), "No state is possible: factor 0"),
        (UAI.replace("3 5", "3 -5"), "Line 13 has '-5'"),
        (UAI.replace("2 2 1", "2 7 1"), "Line 7 has '7'.*0 to 2"),
        (UAI[:-4], "ends at line 15"),
        (UAI + "4\n", "Line 16 continues"),
        (LIBDAI.replace("3 7", "4 7"), "Line 24 has '4'"),
        ("3 5\n1 2 1\n2 3 1\n", "there are 5 edges, but 2"),
        ("1 2 1\n2 1 3\n", "Line 2 repeats"),
        ("1 2 1\n2 3\n3 4 1\n", "Line 2 has too few"),
        ("source,target,weight\na,b,n/a\nb,c,1\n", "Line 2 has the weight"),
        ("a,b,n/a\nb,c,1\n", "Line 1 has the weight"),
        ("source,target,weight\n,,-\nb,c,1\n", "Line 2 has too few"),
        ("1 2 1\n2 3 nan\n", "Line 2 has the weight"),
        ("0,1,1,0\n1,0,0,1\n", "hold the nodes"),
        ("a b\nb c\nc d 0.5\n", "Line 2 starts like an edge"),
        ('{"a": 1, "b": 2}', "JSON"),
        ("", "The file is empty.*two nodes and a weight on each line"),
        ("a\nb\n", "two nodes on each line"),
    ],
    ids=lambda x: "" if "\n" in x else x,
)
def test_an_error_names_the_file_the_place_and_the_cause(file, content, message):
    with pytest.raises(ValueError, match=f"model.dat: .*{message}"):
        pf.io.read_model(file(content))


@pytest.mark.slow
def test_bethe_matches_libdai(command, shared):
    published = shared("data/models/testfast.out").read_text().split("BP_SEQMAX ")[1]
    marginals = np.array(re.findall(r"\(([\d.e+-]+), ([\d.e+-]+)\)", published)[:16], float)
    done = command("infer", shared("data/models/testfast.fg"), "--method", "bethe", "--json")
    close(np.array(json.loads(done.out)["marginals"]), marginals, 1e-4)
    close(json.loads(done.out)["log_z"], 14.328233 + 7.187e-4, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "least", "exact"), [("DBN_11", 134, 134.7718), ("Grids_11", 380, 390.0772)]
)
def test_annealed_weiss_is_a_tight_lower_bound(command, shared, name, least, exact):
    done = command("infer", shared(f"data/models/{name}.uai"), "--method", "weiss", "--json")
    assert least <= json.loads(done.out)["log_z"] <= exact


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["Pedigree_13", pytest.param("Promedus_11", marks=pytest.mark.optimised)]
)
def test_published_marginals_of_networks_with_evidence(command, shared, name):
    path, evidence, marginals, log10 = (
        shared(f"data/models/{name}.uai{x}") for x in ("", ".evid", ".MAR", ".PR")
    )
    found = json.loads(command("infer", path, "--evidence", evidence, "--json").out)
    close(found["log_z"] / np.log(10), float(log10.read_text().split()[1]), 1e-4)
    listed = np.concatenate([[len(row), *row] for row in found["marginals"]])
    close(listed, np.array(marginals.read_text().split()[2:], float), 1e-5)
