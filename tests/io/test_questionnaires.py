"""plefka fit with --weights, --group and --stability, and its file of figures."""

import json
import re

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from oracles import Enumerated, close

import plefka as pf
from plefka._cli import fit_groups, fit_run


def chain(*couplings):
    return Enumerated(pf.Ising(np.diag(couplings, 1) + np.diag(couplings, -1), 0.1))


NAMES = ["$a^$", "b", "ж", "d"]
FIRST, SECOND = chain(0.6, -0.5, 0.4).draw(0, 300), chain(0.6, 0.4, 0.4).draw(1, 200)
FRAME = pd.DataFrame((np.r_[FIRST, SECOND] > 0).astype(int), columns=NAMES)
ARM = ["$x_$"] * 300 + ["zählt"] * 200
QUICK = ("--method", "nmf", "--no-check")


@pytest.fixture
def fit(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(frame, *options):
        frame.to_csv("t.csv", index=False)
        return command("fit", "t.csv", *options)

    return run


def pages(path):
    return len(re.findall(rb"/Type /Page\b", path.read_bytes()))


def test_counts_give_the_fit_of_the_rows_that_they_count(fit):
    counted = FRAME.value_counts().reset_index(name="n")
    found, wanted = (
        json.loads(fit(frame, *QUICK, "--json", "--bootstrap", 200, *more).out)
        for frame, more in ((counted, ("--weights", "n")), (FRAME, ()))
    )
    assert found["names"] == NAMES
    close(np.array(found["couplings"]), np.array(wanted["couplings"]), 1e-12)
    close(*(np.array(x["intervals"]["couplings"]) for x in (found, wanted)), 0.06)


def test_the_scale_of_survey_weights_does_not_matter(fit):
    weights = np.random.default_rng(0).uniform(0.2, 3, 500)
    small, large = (
        json.loads(fit(FRAME.assign(w=k * weights), *QUICK, "--weights", "w", "--json").out)
        for k in (1, 1000)
    )
    inverse = np.linalg.inv(np.cov(2 * FRAME.T - 1, aweights=weights, ddof=0))
    close(np.array(large["couplings"]), np.diag(inverse.diagonal()) - inverse, 1e-9)
    close(
        (small["effective_rows"], large["effective_rows"]),
        (weights.sum() ** 2 / (weights @ weights),) * 2,
        1e-6,
    )


def test_two_groups_are_fitted_tested_and_written(fit, tmp_path):
    frame = FRAME.assign(arm=ARM).sample(frac=1, random_state=0)
    frame = pd.concat([frame, FRAME[:7]])  # these are in neither group
    files = ("--edges", "e.csv", "--out", "m.st", "--matrix", "a.csv", "--bootstrap", 20)
    done = fit(frame, *QUICK, "--group", "arm", "--permutations", 99, *files, "--json")
    found, edges = json.loads(done.out), pd.read_csv("e.csv")
    assert "Left out 7 of the rows" in done.err
    assert [(x["group"], x["n_samples"]) for x in found["groups"]] == [
        ("$x_$", 300),
        ("zählt", 200),
    ]
    for number, rows in enumerate((FIRST, SECOND), 1):
        wanted = pf.fit(rows, "nmf", pseudocount=1 / 501).model.couplings
        close(pf.io.load(f"m-{number}.st").couplings, wanted, 1e-9)
        close(pd.read_csv(f"a-{number}.csv", index_col=0).to_numpy(), wanted, 1e-9)
        close(np.array(found["comparison"]["couplings"][number - 1]), wanted, 1e-9)
        assert edges[f"coupling_{number}"].between(edges[f"low_{number}"], edges[f"high_{number}"])[
            0
        ]
    assert (len(edges), edges.group_2[0]) == (6, "arm = zählt")
    assert edges[edges.p < 0.05][["source", "target"]].to_numpy().tolist() == [["b", "ж"]]
    close(found["comparison"]["p_structure"], 0.01, 1e-12)


@pytest.mark.slow
def test_the_figures_of_two_groups_are_in_one_file(fit, tmp_path):
    options = ("--group", "arm", "--permutations", 99, "--plot", "r.pdf")
    done = fit(FRAME.assign(arm=ARM), *QUICK, *options)
    assert (done.code, pages(tmp_path / "r.pdf")) == (0, 8)
    assert "Group 2: arm = zählt" in done.out
    assert "coupling): p = 0.01" in done.out


@pytest.mark.slow
def test_ratings_are_compared_at_one_penalty_though_a_group_lacks_a_level(fit):
    ratings = (
        1 + FRAME + FRAME.to_numpy()[:, ::-1] * np.random.default_rng(0).integers(2, size=(500, 4))
    )
    ratings[300:] = ratings[300:].clip(upper=2)
    options = ("--ordinal", "--l1", "ebic", "--no-check", "--permutations", 9, "--json")
    found = json.loads(fit(ratings.assign(arm=ARM), "--group", "arm", *options).out)
    first, second = found["groups"]
    assert first["l1"] == second["l1"] > 0
    each = np.array([first["couplings"], second["couplings"]])
    close(np.array(found["comparison"]["couplings"]), each, 1e-2)


@pytest.mark.slow
def test_a_sparse_network_gets_intervals_for_all_pairs_and_its_stability(fit, tmp_path):
    options = ("--bootstrap", 20, "--stability", "--edges", "e.csv", "--plot", "r.pdf", "--json")
    done = fit(FRAME[:300], "--method", "elasso", "--no-check", *options)
    found, edges = json.loads(done.out), pd.read_csv("e.csv")
    assert (len(edges), np.count_nonzero(edges.coupling), pages(tmp_path / "r.pdf")) == (6, 3, 6)
    assert np.all((edges.low <= edges.coupling) & (edges.coupling <= edges.high))
    close(np.array(found["centrality"]["influences"]), np.sum(found["couplings"], axis=1), 1e-6)
    assert found["centrality"]["influence_stability"] >= 0.25
    assert found["intervals"]["n_failed"] == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scale", "options"),
    [
        (300, "--ordinal --method pseudolikelihood --l2 1 --bootstrap 2"),
        (1, "--categorical --method nmf --pseudocount 0.1"),
        (1, "--kinetic --method nmf --stability"),
    ],
)
def test_every_kind_of_fit_leaves_out_rows_of_no_weight(fit, scale, options):
    frame, options = scale * (1 + FRAME), [*options.split(), "--no-check", "--json"]
    found = fit(frame.assign(w=1 * (np.arange(500) < 300)), "--weights", "w", *options)
    wanted = fit(frame[:300], *options)
    close(*(np.array(json.loads(x.out)["couplings"]) for x in (found, wanted)), 1e-6)


def test_unstable_centrality_is_a_warning(fit):
    noise = pd.DataFrame(np.random.default_rng(0).integers(2, size=(500, 4)), columns=NAMES)
    done = fit(noise, *QUICK, "--stability")
    assert "Expected influence" in done.out
    assert "do not rank the nodes" in done.err


@pytest.mark.parametrize(
    ("column", "options", "words"),
    [
        (np.arange(500) % 5, "", "Likert scale, use --ordinal"),
        (np.arange(500) % 3, "--group x", "has 3: '0', '1', '2'"),
        (np.arange(500) < 2, "--group x", "only 2 of the rows"),
        (ARM, "--group y", "no column 'y'"),
        (ARM, "--group 4-5", "refers to 2 columns"),
        (ARM, "--group x --weights b", "do not support --weights"),
        (ARM, "--group x --kinetic", "binary or ordinal"),
        (ARM, "--group x --out m.csv --edges m-2.csv", "would overwrite"),
        (ARM, "--group x --hidden 2", "--group cannot be combined with --hidden"),
        (ARM, "--permutations 9", "Add --group"),
        (ARM, "--stability --categorical", "binary or ordinal"),
        ([1] * 499 + ["many"], "--weights x", "is 'many' in row 500"),
        ([1] * 499 + [None], "--weights x", "is missing in row 500"),
        ([-1] + [1] * 499, "--weights x", "is -1.0 in row 1"),
        (0, "--weights x", "Every weight"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(fit, tmp_path, column, options, words):
    done = fit(FRAME.assign(x=column), *options.split())
    assert (done.code, done.out, len([*tmp_path.iterdir()])) == (2, "", 1)
    assert words in done.err


@pytest.mark.parametrize("options", [(), ("--ordinal",)])
def test_a_column_that_one_group_never_answered_is_not_compared(fit, options):
    frame = FRAME.assign(arm=ARM, d=FRAME.d[:300])
    done = fit(frame, "--group", "arm", *options)
    assert (done.code, "Where arm = zählt, every value of 'd' is missing" in done.err) == (2, True)


@pytest.mark.parametrize(
    ("method", "origin"),
    [
        pytest.param("elasso", "the regularisation, not by the data.", marks=pytest.mark.slow),
        ("nmf", "the method, not by the data. Regularise the fit with --pseudocount."),
    ],
)
def test_a_warning_advises_no_option_that_the_method_refuses(fit, method, origin):
    done = fit(FRAME.assign(d=FRAME.d * FRAME.b), "--method", method, "--no-check")
    assert f"is set by {origin}" in done.err


@pytest.mark.parametrize("options", [(), ("--group", "arm", "--permutations", 99)])
def test_a_closed_pipe_does_not_cost_the_figures(fit, monkeypatch, tmp_path, options):
    def closed(_):
        raise OSError("nobody is reading")

    for module in fit_run, fit_groups:
        monkeypatch.setattr(module, "show_fit", closed)
        monkeypatch.setattr(module, "write_pages", lambda path, _: path.touch())
    done = fit(FRAME.assign(arm=ARM), *QUICK, *options, "--plot", "r.pdf")
    assert ("nobody is reading" in done.err, (tmp_path / "r.pdf").exists()) == (True, True)


@pytest.mark.slow
def test_the_matrices_of_two_groups_share_their_order_and_scale(fit, monkeypatch):
    drawn = []
    monkeypatch.setattr(fit_groups, "write_pages", lambda _, make: drawn.extend(make()))
    fit(FRAME.assign(arm=ARM), *QUICK, "--group", "arm", "--permutations", 99, "--plot", "r.pdf")
    figures = [Figure(), Figure(), Figure()]
    for page, figure in zip(drawn[1:4], figures, strict=True):
        page.draw(figure)
    difference, first, second = (figure.axes[0].images[0] for figure in figures)
    assert first.get_clim() == second.get_clim()
    close(np.asarray(second.get_array() - first.get_array()), difference.get_array().data, 1e-9)
