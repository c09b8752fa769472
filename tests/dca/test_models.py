import csv
import dataclasses
import gzip
import json
import warnings
from dataclasses import replace
from unittest import mock

import equinox as eqx
import numpy as np
import pytest
from oracles import close
from scipy.special import softmax

import plefka as pf
from plefka._fit.data.inputs import as_inputs
from plefka._fit.methods import potts_pseudolikelihood as regressions
from plefka._fit.methods.table import make_options

PL = "--method", "pseudolikelihood"
LETTERS, N = "-ACGU", 7


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    """Columns 1 and 7 pair, column 3 is never U, and the first record has a gap in column 2."""
    states = np.random.default_rng(0).integers(1, 5, size=(200, N))
    states[:, -1], states[:, 2], states[0, 1] = 5 - states[:, 0], np.minimum(states[:, 2], 3), 0
    path = tmp_path_factory.mktemp("models") / "family.fasta"
    path.write_text("".join(f">=s{k}/11-16\n{spelled(x)}\n" for k, x in enumerate(states)))
    return path, states


def spelled(states):
    return "".join(LETTERS[x] for x in states)


def rows_of(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def log_weight(model, s):
    w, h, i = np.asarray(model.couplings, float), np.asarray(model.fields, float), np.arange(len(s))
    return h[i, s].sum() + w[i[:, None], s[:, None], i, s].sum() / 2


@pytest.mark.slow
@pytest.mark.parametrize("n", [3, 65])  # one group of lookups; and two, the second padded
def test_many_states_meet_the_stated_optimum(n):
    rng, q = np.random.default_rng(n), 8
    cells = rng.integers(q, size=(150, n)).astype(float)
    cells[:75, 1], cells[:, 2] = cells[:75, 0], cells[:, 2] % 5
    mask = np.add.outer(range(n), range(n)) != 3
    model = pf.fit(cells, "pseudolikelihood", categorical=True, l2=0.1, mask=mask).model
    w, x = np.asarray(model.couplings), cells[..., None] == np.arange(q)
    local = np.tensordot(x, w, 2) + np.asarray(model.fields)
    errors = (softmax(local, axis=2) - x) / len(x)
    half = np.tensordot(errors, x, (0, 0))
    gradient = half + half.transpose(2, 3, 0, 1) + 0.1 * w
    close(errors.sum(axis=0), np.zeros((n, q)), 1e-8)
    close(gradient * (mask & ~np.eye(n, dtype=bool))[:, None, :, None], 0 * w, 1e-7)
    assert not w[1, :, 2].any()


def test_looking_up_couplings_weighs_each_cell_as_the_products_do():
    rng, q = np.random.default_rng(0), 8
    inputs = as_inputs(rng.integers(q, size=(50, 3)), categorical=True)
    rows, options = inputs.data, make_options(inputs, "pseudolikelihood")
    observed = rows.weights[..., None] * (rng.random(rows.cells.shape) < 0.8)
    problem = regressions._OnStates(replace(rows, weights=observed), rows.frequencies(), options)
    theta = rng.normal(size=(3 * q + 1, 3 * q))

    @eqx.filter_jit
    def loss_and_gradient(kernel, problem, theta):
        loss, *gradient = kernel(*problem.split(problem.projected(theta)), problem)
        return loss, problem.joined(*gradient)

    kernels = regressions._by_lookup, regressions._by_products
    close(*(loss_and_gradient(kernel, problem, theta) for kernel in kernels), 1e-10)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["nmf", "pseudolikelihood"])
def test_the_tables_hold_the_energies_of_the_saved_model(command, family, tmp_path, method):
    (path, states), files = family, [tmp_path / x for x in ("m", "mutations.csv", "scores.csv")]
    options = "--model", files[0], "--mutations", files[1], "--sequence-scores", files[2]
    record = json.loads(command("contacts", path, "--method", method, *options, "--json").out)
    assert (record["method"], record["pairs"][0][:2]) == (method, [1, N])
    fit, mutants, scores = pf.io.load_fit(files[0]), rows_of(files[1]), rows_of(files[2])
    close(float(fit.pseudocount), 0.5 if method == "nmf" else 0.001, 1e-7)
    wild = log_weight(fit.model, states[0])
    assert (len(mutants), mutants[5]["wild_type"]) == (5 * N, "gap")
    for row in mutants:
        mutant = states[0].copy()
        mutant[int(row["position"]) - 1] = LETTERS.index(row["mutant"].replace("gap", "-"))
        assert abs(float(row["energy_change"]) - wild + log_weight(fit.model, mutant)) < 1e-4
    expected = np.array([log_weight(fit.model, x) for x in states])
    close(np.array([float(row["log_weight"]) for row in scores]), expected, 1e-4)
    close(np.array([float(row["energy_change"]) for row in scores]), wild - expected, 1e-4)
    assert scores[0]["name"] == "'=s0/11-16"

    for name, unpack in ("x.FA", bytes), ("x.fasta.gz", gzip.decompress):
        done = command("sample", files[0], "-n", 20, "--out", tmp_path / name, "--json")
        drawn = enumerate(json.loads(done.out)["samples"], 1)
        text = "".join(f">sample_{k}\n{spelled(x)}\n" for k, x in drawn)
        assert unpack((tmp_path / name).read_bytes()).decode() == text


@pytest.mark.slow
def test_other_sequences_may_have_all_columns_or_those_of_the_reference(command, family, tmp_path):
    path, other, out = (tmp_path / name for name in ("wide.fa", "other.fa", "scores.csv"))
    # The reference has a gap in column 2, which leaves the N columns that other tests compile for.
    states = np.insert(family[1], 2, np.maximum(family[1][:, 1], 1), axis=1)
    path.write_text("".join(f">=s{k}/11-17\n{spelled(x)}\n" for k, x in enumerate(states)))
    options = "--reference", "=s0", "--sequences", other, "--sequence-scores", out
    options += "--model", tmp_path / "m", "--mutations", tmp_path / "mutations.csv"
    for sequence in states[4], np.delete(states[4], 1):
        other.write_text(f">one\n{spelled(sequence).replace('U', 'T')}\n")
        assert command("contacts", path, *options).code == 0
        (row,), model = rows_of(out), pf.io.load(tmp_path / "m")
        close(float(row["log_weight"]), log_weight(model, np.delete(states[4], 1)), 1e-4)
    first = rows_of(tmp_path / "mutations.csv")[0]
    assert (first["position"], first["wild_type"]) == ("11", LETTERS[states[0, 0]])
    other.write_text(">one\nACG\n")
    assert "3 columns, but the alignment has 8" in command("contacts", path, *options).err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--method", "plm"], "nmf, pseudolikelihood or monte-carlo"),
        (["--l2", 1], "--l2 does not apply to --method nmf"),
        ([*PL, "--l2", 0], "above 0"),
        ([*PL, "--pseudocount", 0], "above 0"),
        ([*PL, "--score", "di"], "--method nmf"),
        (["--sequences", "other.fa"], "--sequence-scores"),
        (["--model", "same", "--mutations", "same"], "would overwrite"),
    ],
)
def test_bad_options_are_refused(command, family, options, message):
    done = command("contacts", family[0], *options)
    assert (done.code, done.out, message in done.err) == (2, "", True)


def test_sample_refuses_fasta_for_a_table_and_prints_warnings_plainly(command, family, tmp_path):
    fit, path = pf.fit(family[1], "independent", categorical=True), tmp_path / "m"
    pf.io.save(path, dataclasses.replace(fit, _warnings=("Saved.",)))
    done = command("sample", path, "--out", tmp_path / "x.fasta")
    assert (done.code, "was not fitted to an alignment" in done.err) == (2, True)
    assert not (tmp_path / "x.fasta").exists()

    def stuck(*_, **__):
        warnings.warn("Stuck.", stacklevel=1)
        return np.ones((1, N), int)

    with mock.patch("plefka._cli.sample.sample", stuck):
        assert command("sample", path).err == "Warning: Saved.\nWarning: Stuck.\n"
