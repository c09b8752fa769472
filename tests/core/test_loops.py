"""The list of a graph's triangles and squares, against a search of all sequences of units."""

import itertools

import numpy as np
import pytest

from plefka.operators._loops import short_loops


def searched(edges, n, length):
    """Return each loop as the set of its edges' numbers."""
    number = {frozenset(pair): k for k, pair in enumerate(edges.tolist())}
    walks = (
        frozenset(
            number.get(frozenset(pair)) for pair in zip(units, np.roll(units, -1), strict=True)
        )
        for units in itertools.permutations(range(n), length)
    )
    return {walk for walk in walks if None not in walk}


@pytest.mark.parametrize("density", [0, 0.1, 0.3, 0.5, 0.7, 1])
def test_each_loop_is_listed_once_with_its_edges_in_order(density):
    rng, n = np.random.default_rng(0), 8
    edges = np.argwhere(np.triu(rng.random((n, n)) < density, 1))
    edges = rng.permuted(rng.permutation(edges), axis=1)
    for length, loops in enumerate(short_loops(edges, "A test", ""), 3):
        expected = searched(edges, n, length)
        assert loops.units.shape == loops.edges.shape == (len(expected), length)
        assert set(map(frozenset, loops.edges.tolist())) == expected
        sides = np.stack([loops.units, np.roll(loops.units, -1, axis=1)], axis=2)
        np.testing.assert_array_equal(np.sort(edges[loops.edges]), np.sort(sides))


def test_a_hub_costs_no_more_than_its_edges(monkeypatch):
    monkeypatch.setenv("PLEFKA_MEMORY_GB", "0.01")
    star = np.stack([np.zeros(50_000, int), np.arange(1, 50_001)], axis=1)
    assert [len(loops.units) for loops in short_loops(star, "A test", "")] == [0, 0]


def test_too_many_loops_are_refused_with_the_remedy(monkeypatch):
    monkeypatch.setenv("PLEFKA_MEMORY_GB", "1")
    with pytest.raises(ValueError, match=r"A test needs about .* Use less"):
        short_loops(np.transpose(np.triu_indices(400, 1)), "A test", "Use less.")
    complete = np.transpose(np.triu_indices(5, 1))  # 10 triangles and 15 squares
    short_loops(complete, "A test", "", limit=25)
    with pytest.raises(ValueError, match=r"limited to 24 loops .* at least 25. Use less"):
        short_loops(complete, "A test", "Use less.", limit=24)
