import csv
import dataclasses
import itertools
import json
import re
from unittest import mock

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from oracles import close

import plefka as pf

LETTERS = np.array(list("-ACDEFGHIKLMNPQRSTVWY"))
N = 13  # two groups of columns, the second of them padded


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    """Columns 2 and 12 covary, and the last rows nearly repeat the first."""
    rng = np.random.default_rng(0)
    states = rng.integers(21, size=(400, N))
    states[:200, 11] = rng.permutation(21)[states[:200, 1]]
    states[350:, 1:] = states[:50, 1:]
    states[0, :2] = 0, 1
    states[0, 2:] = np.maximum(states[0, 2:], 1)
    file = tmp_path_factory.mktemp("contacts") / "family.fasta"
    file.write_text(
        "".join(f">s{k}/101-112\n{''.join(LETTERS[x])}\n" for k, x in enumerate(states))
    )
    return file


@pytest.fixture(scope="module")
def alignment(path):
    return pf.io.read_alignment(path)


def plain_weights(states, least):
    return 1 / ((states[:, None] == states[None]).sum(axis=2) >= least).sum(axis=1)


def plain_scores(states, score):
    weights, x = plain_weights(states, 11), np.eye(21)[states]
    weights /= weights.sum()
    single = np.einsum("r,ria->ia", weights, x) / 2 + 0.5 / 21
    joint = np.einsum("r,ria,rjb->iajb", weights, x, x, optimize=True) / 2 + 0.5 / 21**2
    for i in range(N):
        joint[i, :, i] = np.diag(single[i])
    covariance = (joint - np.multiply.outer(single, single))[:, 1:, :, 1:]
    couplings = -np.linalg.inv(covariance.reshape(20 * N, -1)).reshape(covariance.shape)
    scores, centre = np.zeros((N, N)), (np.eye(21) - 1 / 21)[1:, 1:]
    for i, j in itertools.combinations(range(N), 2):
        pair = np.exp(np.pad(couplings[i, :, j], (1, 0)))
        while np.abs(pair.sum(axis=1) - single[i]).max() > 1e-13:
            pair *= (single[i] / pair.sum(axis=1))[:, None]
            pair *= single[j] / pair.sum(axis=0)
        information = (pair * np.log(pair / np.outer(single[i], single[j])))[1:, 1:].sum()
        norm = np.linalg.norm(centre @ couplings[i, :, j] @ centre)
        scores[i, j] = scores[j, i] = information if score == "di" else norm
    return scores


@given(st.integers(0, 2**32 - 1), st.integers(33, 64), st.integers(0, 100))
def test_weights_count_every_neighbour_even_at_the_threshold(alignment, seed, n, percent):
    rng = np.random.default_rng(seed)
    mutated = rng.random((330, n)) < rng.uniform(0.05, 0.5, (330, 1))
    states = np.where(mutated, rng.integers(21, size=(330, n)), 3).astype(np.int8)
    states[300:] = states[:30]
    family = dataclasses.replace(alignment, states=states)
    for limit in 0, np.inf:  # compiled, and on the host
        with mock.patch("plefka._fit.data.reweighting._ON_HOST", limit):
            found = pf.sequence_weights(family, identity=percent / 100)
        close(found, plain_weights(states, -(-percent * n // 100)), 0)


@pytest.mark.parametrize("score", ["frobenius", "di"])
def test_scores_equal_those_of_plain_numpy(alignment, score):
    expected = plain_scores(alignment.states, score)
    close(pf.contact_scores(alignment, score=score, apc=False), expected, 1e-8)
    means = expected.sum(axis=1) / (N - 1)
    expected -= np.outer(means, means) / means.mean() * (1 - np.eye(N))
    close(pf.contact_scores(alignment, score=score), expected, 1e-8)


@pytest.mark.slow
def test_a_fit_gives_the_same_scores_and_the_energy_of_every_mutant(alignment):
    fit = pf.fit(alignment, "nmf", pseudocount=0.5)
    close(fit.n_samples, plain_weights(alignment.states, 11).sum(), 1e-9)
    close(pf.contact_scores(fit), pf.contact_scores(alignment), 1e-9)
    wild = alignment.states[3]
    mutants = np.where(np.eye(N, dtype=bool)[:, None], np.arange(21)[:, None], wild)
    log_weights = np.asarray(jax.jit(pf.Potts.log_weight)(fit.model, mutants))
    expected = log_weights[0, wild[0]] - log_weights
    close(pf.mutation_energies(fit, "".join(LETTERS[wild])), expected, 1e-9)
    several = jax.jit(jax.vmap(pf.mutation_energies, (None, 0)))(fit.model, alignment.states[2:4])
    close(several[1], expected, 1e-9)
    for sequence, message in (
        ("MK", "each of the 13"),
        ("X" * N, "Letter 1"),
        ([21] * N, "contains 21"),
    ):
        with pytest.raises(ValueError, match=message):
            pf.mutation_energies(fit, sequence)
    with pytest.raises(ValueError, match="only the score 'frobenius'"):
        pf.contact_scores(fit, score="di")


def test_the_command_ranks_every_pair_and_writes_its_files(command, path, alignment, tmp_path):
    out, plot = tmp_path / "pairs.csv", tmp_path / "map.png"
    record = json.loads(command("contacts", path, "--json", "--out", out, "--plot", plot).out)
    i, j, scores = np.transpose(record["pairs"])
    assert (len(i), i[0], j[0]) == (N * (N - 1) // 2, 2, 12)
    assert np.all(np.diff(scores) <= 0)
    close(scores, pf.contact_scores(alignment)[i.astype(int) - 1, j.astype(int) - 1], 1e-4)
    close(record["effective_sequences"], plain_weights(alignment.states, 11).sum(), 1e-9)
    close(np.loadtxt(out, delimiter=",", skiprows=1), np.array(record["pairs"]), 0)
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_the_command_numbers_residues_by_a_reference(command, path, alignment, tmp_path):
    done = command("contacts", path, "--reference", "s0", "--out", tmp_path / "pairs.csv")
    best = next(csv.DictReader((tmp_path / "pairs.csv").read_text().splitlines()))
    assert (best["i"], best["j"], best["residue_i"]) == ("101", "111", "A")
    assert best["residue_j"] == LETTERS[alignment.states[0, 11]]
    assert "101  111" in done.out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--score", "mi"], "frobenius or di"),
        (["--pseudocount", "0"], "above 0"),
        (["--identity", "80"], "such as 0.8"),
        (["--alphabet", "dna"], "protein or rna"),
        (["--alphabet", "rna"], "not in the rna alphabet"),
        (["--plot", "map.bmp"], ".png"),
    ],
)
def test_bad_options_are_refused(command, path, options, message):
    done = command("contacts", path, *options)
    assert (done.code, done.out) == (2, "")
    assert message in done.err


def test_a_job_too_large_is_refused_with_its_estimate(command, tmp_path, monkeypatch):
    monkeypatch.setenv("PLEFKA_MEMORY_GB", "3")
    (tmp_path / "wide.fasta").write_text(f">a\n{'MKVLE' * 1000}\n>b\n{'MRVIE' * 1000}\n")
    done = command("contacts", tmp_path / "wide.fasta")
    assert done.code == 2
    estimate = re.search(r"5,000 columns of 2 sequences needs about ([\d.]+) GB", done.err)
    assert 20 < float(estimate[1]) < 30  # half of a float32 matrix of 100,000² is 20 GB


@pytest.mark.slow
def test_the_contacts_of_pf00014(command, shared):
    file = shared("data/alignments/PF00014_mgap6.fasta.gz")
    record = json.loads(command("contacts", file, "--json").out)
    structure = np.loadtxt(shared("data/alignments/PF00014_struct.dat"))
    touching = {(i, j) for i, j, _, distance in structure if distance < 8}
    best = [(i, j) for i, j, _ in record["pairs"] if j - i > 4][:53]
    assert round(record["effective_sequences"], 1) == 4363.9
    assert len(touching.intersection(best)) / 53 >= 0.96


def test_rf00167_has_the_scores_of_pydca(command, shared):
    file = shared("data/alignments/RF00167.faclean")
    done = command("contacts", file, "--score", "di", "--drop-duplicates", "--json")
    published = np.loadtxt(shared("data/alignments/RF00167_mfDCA.txt")).tolist()
    close(np.array(sorted(json.loads(done.out)["pairs"])), np.array(sorted(published)), 1e-3)
