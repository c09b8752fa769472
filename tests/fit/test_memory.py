"""Rows with memory, and sorted rows, which have none."""

import json
import re

import jax
import numpy as np
import pytest
from oracles import close

import plefka as pf
from plefka._fit.data.inputs import as_inputs
from plefka._fit.data.resampling import partition, resample, subset

PAIRS = np.triu_indices(5, 1)


def sticky(seed, correlation, rows=2000, n=5, rate=0.5):
    """Independent columns, in which a cell repeats the one above it with this probability.

    A mean then has the autocorrelation time (1 + c)/(1 - c), and a product the same with c².
    """
    rng = np.random.default_rng(seed)
    fresh = np.where(rng.random((rows, n)) < correlation, 0, np.arange(rows)[:, None])
    spins = np.where(rng.random((rows, n)) < rate, 1.0, -1.0)
    return np.take_along_axis(spins, np.maximum.accumulate(fresh), axis=0)


def answers(seed, rows=600, shift=0):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(rows, 1)) + rng.normal(size=(rows, 8)) + shift > 0.5


def memory(data, weights=None, **kind):
    return as_inputs(data, weights, **kind).with_memory(None).memory


@pytest.mark.parametrize("c", [0.2, 0.6, 0.95])
def test_the_autocorrelation_times_are_those_of_a_markov_chain(c):
    found = memory(sticky(0, c, 50_000, 10))
    np.testing.assert_allclose(found[1:3], [(1 + x) / (1 - x) for x in (c, c * c)], rtol=0.15)


def test_independent_rows_have_no_memory_even_if_events_are_rare():
    tables = [sticky(k, 0, 500, 10, rate) for k in range(50) for rate in (0.5, 0.01)]
    assert {memory(x).block_length for x in [*tables, *map(answers, range(50))]} == {1}


def test_sorted_rows_have_no_memory():
    data = answers(0)
    patterns, counts = np.unique(data[:, :5], axis=0, return_counts=True)
    by_count = np.argsort(counts)
    orders = np.lexsort(data.T), np.lexsort(data.T[:3]), np.argsort(data[:, :4].sum(axis=1))
    tables = [data[order] for order in orders] + [patterns[by_count].repeat(counts[by_count], 0)]
    tables.append(answers(0, shift=np.repeat([1, -1, 0], 200)[:, None]))
    assert [memory(x).block_length for x in tables] == [1] * 5
    assert memory(patterns, counts).block_length == 1


@pytest.mark.parametrize(("c", "rows", "n"), [(0.98, 200, 5), (0.98, 100, 50), (0.99, 200, 20)])
def test_a_short_recording_that_barely_moves_is_worth_few_rows(c, rows, n):
    found = [memory(sticky(seed, c, rows, n)) for seed in range(20)]
    assert np.mean([x.block_length == rows // 8 for x in found]) >= 0.9
    assert np.median([rows / x.time_of_means for x in found]) < 12


@pytest.mark.parametrize(("rows", "n"), [(2000, 20), (4000, 60)])
def test_the_warnings_of_a_named_method_count_the_effective_rows(rows, n):
    found = pf.fit(sticky(0, 0.95, rows, n), "independent")
    worth = re.search(r"Too few rows: .* to (\d+) independent", " ".join(found.warnings))
    assert int(worth[1]) == pytest.approx(rows * (1 - 0.95**2) / (1 + 0.95**2), rel=0.5)
    assert pf.fit(sticky(0, 0, rows, n), "independent").warnings == ()


def test_memory_is_found_wherever_it_hides():
    slow, rng = sticky(0, 0.9), np.random.default_rng(0)
    found = [
        memory(np.c_[slow[:, :2], sticky(1, 0, n=30)]),  # in two columns among many
        memory(slow * sticky(1, 0, n=1)),  # in the products alone
        memory(np.r_[sticky(1, 0.9, rate=0.3), slow]),  # beside a change of rate
        memory(np.c_[np.arange(2000) > 900, slow > 0]),  # beside a column that switches once
        memory(np.where(rng.random(slow.shape) < 0.3, np.nan, slow)),
        memory(slow, rng.random(2000)),
        memory(slow + sticky(1, 0.9), ordinal=True),
        memory(slow + sticky(1, 0.9), categorical=True),
    ]
    assert min(x.block_length for x in found) >= 32


def test_blocks_keep_rows_together_and_pass_over_those_of_no_weight():
    data, weights = sticky(0, 0, 200, 40), np.arange(200) % 2 * 1.5  # all rows differ
    inputs, rng = as_inputs(data, weights).with_memory(10), np.random.default_rng(0)
    parts = partition(inputs, 5, rng)[:, inputs.places]
    close(parts.sum(axis=0), weights, 0)
    assert not np.ptp(parts[:, 1::2].reshape(5, 10, 10), axis=2).any()
    for drawn in resample(inputs, rng), 2 * subset(inputs, 0.5, rng):
        assert drawn.sum() == pytest.approx(150)
        assert not drawn[inputs.places[::2]].any()
        assert np.count_nonzero(np.diff(drawn[inputs.places[1::2]])) <= 16


@pytest.mark.slow
def test_intervals_and_tests_have_their_stated_rates():
    covered, rejected = [], []
    for seed in range(40):
        data, key = sticky(seed, 0.9), jax.random.key(seed)
        found = pf.bootstrap(pf.fit(data, "nmf"), data, key=key)
        low, high = np.c_[found.couplings[:, *PAIRS], found.fields]
        covered.append((low <= 0) & (high >= 0))
        tests = pf.compare(data, sticky(100 + seed, 0.9), "nmf", key=key, n_permutations=99)
        rejected.append([tests.p_structure < 0.0501, tests.p_strength < 0.0501])
    assert 0.9 <= np.mean(covered) <= 0.98
    assert np.mean(rejected) <= 0.1
    changed = sticky(1, 0.9)
    changed[:, 1] = np.where(sticky(2, 0.9)[:, 0] > 0, changed[:, 0], changed[:, 1])
    assert pf.compare(data, changed, "nmf", n_permutations=99).p_edges[0, 1] < 0.05


def test_auto_finds_next_to_nothing_and_its_scores_are_not_too_good():
    def summary(block_length):
        sizes, scores = [], []
        for data in (sticky(seed, 0.9) for seed in range(8)):
            found = pf.fit(data, block_length=block_length)
            assert ("in blocks of" in found.reason) == (block_length is None)
            sizes.append(np.abs(found.model.couplings[PAIRS]).mean())
            scores.append(pf.assess(found, data).held_out)
        return np.mean(sizes), np.mean(scores)

    (size, score), (naive_size, naive_score) = summary(None), summary(1)
    assert size < naive_size / 3
    assert score < -5 * np.log(2) < naive_score  # no model can beat the truth


def test_sampling_errors_are_those_of_the_effective_rows():
    data = sticky(0, 0.9)
    found = pf.fit(data, "nmf")
    report = pf.assess(found, data)
    noise = report.means_noise, report.covariance_noise, report.effective_rows
    np.testing.assert_allclose(noise, [(19 / 2000) ** 0.5, (9.5 / 2000) ** 0.5, 105], rtol=0.25)
    assert "may come from" not in " ".join(pf.assess(found, sticky(1, 0.9)).warnings)
    assert "may come from" in " ".join(pf.assess(found, sticky(1, 0.9), block_length=1).warnings)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"method": "elasso"}, {"l1": "ebic"}])
def test_ebic_counts_the_effective_rows(options):
    def false_edges(seed, block_length):
        data = sticky(seed, 0.9)
        data[:, 1] = np.where(sticky(100 + seed, 0.9)[:, 0] > 0, data[:, 0], data[:, 1])
        couplings = pf.fit(data, block_length=block_length, **options).model.couplings
        assert couplings[0, 1] > 0.2
        return np.count_nonzero(couplings[PAIRS]) - 1

    blocks, rows = (np.mean([false_edges(seed, x) for seed in range(6)]) for x in (None, 1))
    assert blocks < 1 < rows


def test_dropping_blocks_loses_more_than_dropping_rows_whose_neighbours_stay():
    data = sticky(0, 0.95)
    found = pf.fit(data, "nmf")
    blocks, rows = (pf.node_strength(found, data, n_subsets=40, block_length=x) for x in (None, 1))
    assert np.all(blocks.correlations.mean(axis=1) < rows.correlations.mean(axis=1))


def test_rows_are_dropped_with_weights_that_are_no_counts():
    data, weights = answers(0), np.random.default_rng(0).uniform(0.5, 2, 600)
    found = pf.node_strength(pf.fit(data, "nmf", weights=weights), data, weights=weights)
    assert np.all(np.diff(found.correlations.mean(axis=1)) < 0)


@pytest.mark.slow
def test_the_command_says_what_length_it_took_and_a_saved_fit_keeps_it(command, tmp_path):
    data, table, out = sticky(0, 0.9), tmp_path / "rows.csv", tmp_path / "fit"
    np.savetxt(table, data, "%d", ",")
    printed = command("fit", table, "--method", "nmf").out
    assert f"blocks of {memory(data).block_length}." in printed
    options = "--method", "nmf", "--block-length", 50, "--bootstrap", 20, "--json", "--out", out
    found = json.loads(command("fit", table, *options).out)
    assert found["block_length"] == found["intervals"]["block_length"] == 50
    assert pf.bootstrap(pf.io.load_fit(out), data, n_resamples=20).block_length == 50


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: pf.fit(x, block_length=0), "at least 1"),
        (lambda x: pf.fit(x, block_length=2.5), "Python integer"),
        (lambda x: pf.compare(x[:100], x[100:], block_length=21), "at most 20"),
        (jax.jit(lambda x: pf.fit(x, "nmf", block_length=5)), "outside jit"),
    ],
)
def test_a_bad_block_length_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(answers(0))


@pytest.mark.slow
def test_relatives_in_an_alignment_are_held_out_together(tmp_path):
    rng = np.random.default_rng(0)
    letters = rng.integers(4, size=(60, 20)).repeat(5, axis=0)  # independent columns
    letters[np.arange(300), rng.integers(20, size=300)] = rng.integers(4, size=300)
    records = ("".join("ACGU"[k] for k in row) for row in rng.permutation(letters))
    (tmp_path / "a.fasta").write_text("".join(f">s{k}\n{x}\n" for k, x in enumerate(records)))
    alignment = pf.io.read_alignment(tmp_path / "a.fasta")
    together, apart = (pf.fit(alignment, block_length=x).model.couplings for x in (None, 1))
    assert np.abs(together).max() < 0.05 < 0.5 < np.abs(apart).max()
