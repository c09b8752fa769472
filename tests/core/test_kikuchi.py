"""Kikuchi's free energy, against exact sums where it is exact, and against published figures."""

import itertools
import json
import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from graphs import Joint

import plefka as pf
from plefka._free_energy.kikuchi.regions import find_regions
from plefka._solve.setting import bind, prepare

LADDER = np.asarray(pf.lattice((2, 4), periodic=False).edges)


def close(found, expected, tol=1e-9):
    np.testing.assert_allclose(found, expected, rtol=0, atol=tol, equal_nan=False)


def ladder(seed=0):
    rng = np.random.default_rng(seed)
    return pf.SparseIsing(LADDER, rng.normal(size=10), rng.normal(0, 0.5, 8))


def agrees_with_exact(model, free_energy, **options):
    found, exact = (pf.solve(model, x, **options) for x in (free_energy, pf.Exact()))
    assert found.converged
    close(found.log_z, exact.log_z)
    close(found.means, exact.means)
    close(np.exp(found.log_marginals), np.exp(exact.log_marginals))
    return found, exact


@pytest.mark.parametrize("seed", range(20))
def test_regions_and_counts_match_their_definition(seed):
    rng, n = np.random.default_rng(seed), 9
    sets = [rng.permutation(n)[: rng.integers(1, 6)] for _ in range(rng.integers(2, 10))]
    rows = np.array([[*x, *[n] * (5 - len(x))] for x in sets])
    given = {frozenset(x.tolist()) for x in sets} | {frozenset([unit]) for unit in range(n)}
    outer = {x for x in given if not any(x < y for y in given)}
    closure = set(outer)
    while more := {a & b for a in closure for b in closure if a & b} - closure:
        closure |= more
    expected = {}
    for region in sorted(closure, key=len, reverse=True):
        expected[region] = 1 - sum(count for x, count in expected.items() if region < x)

    regions, found = find_regions(rows[:2], [rows[2:]], n), {}
    for units, subsets in regions.groups:
        for mask, k in np.ndindex(subsets.shape):
            if regions.is_inner[subsets[mask, k]] or mask == len(subsets) - 1:
                members = (unit for bit, unit in enumerate(units[:, k]) if mask >> bit & 1)
                found[frozenset(members)] = regions.counts[subsets[mask, k]]
    assert found == expected


@pytest.mark.slow
def test_exact_on_a_ladder_with_clamps_a_temperature_and_a_start():
    mask, values = np.arange(8) % 5 == 1, np.array([1, -1] * 4)
    for seed in range(5):
        agrees_with_exact(ladder(seed), pf.Kikuchi())
        agrees_with_exact(ladder(seed), pf.Kikuchi(), temperature=0.4, init=0.9 * values)
        found, exact = agrees_with_exact(ladder(seed), pf.Kikuchi(), clamp=(mask, values))
    model = ladder(seed)
    close(pf.covariance(model, found), pf.covariance(model, exact))
    close(*(pf.stability(model, x).eigenvalue for x in (found, exact)))


@pytest.mark.slow
def test_derivatives_are_exact_on_a_ladder():
    model = ladder()

    def gradient(free_energy):
        def loss(couplings, fields, temperature):
            changed = pf.SparseIsing(LADDER, couplings, fields)
            found = pf.solve(changed, free_energy, temperature=temperature)
            return found.log_z + jnp.sum(found.means**3)

        return jax.jit(jax.grad(loss, (0, 1, 2)))(model.couplings, model.fields, 1.3)

    jax.tree.map(close, gradient(pf.Kikuchi()), gradient(pf.Exact()))


@pytest.mark.slow
def test_the_equations_suit_a_root_finder():
    """The root is isolated, G is stationary there, and `start` comes close from its means."""
    rng = np.random.default_rng(0)
    model = pf.lattice((3, 3), rng.normal(0, 0.6, 12), rng.normal(size=9), periodic=False)
    found = pf.solve(model, pf.Kikuchi(), clamp=(np.arange(9) == 1, np.ones(9)))

    @eqx.filter_jit
    def examined(model, found):
        equations = bind(prepare(model, found._setting)[0])
        return jax.jacfwd(equations.evaluate)(found._state), equations.start(found.means)

    slopes, start = examined(model, found)
    assert np.linalg.svd(slopes.step, compute_uv=False).min() > 0.01
    close(slopes.value, 0)
    close(start, found._state, 1e-2)


@pytest.mark.slow
def test_exact_for_other_units_on_a_dense_square_with_a_tail():
    rng, matrix = np.random.default_rng(1), np.zeros((6, 6))
    matrix[[0, 1, 2, 0, 3], [1, 2, 3, 3, 4]] = rng.normal(size=5)  # the last unit is alone
    units = pf.units.Discrete([-1.0, 0.0, 1.0], [0.0, 0.5, -0.2])
    model = pf.Model(units, pf.operators.Dense(matrix + matrix.T), rng.normal(size=6))
    agrees_with_exact(model, pf.Kikuchi(), temperature=1.5)


@pytest.mark.slow
def test_custom_regions_are_exact_for_factors_with_zeros_and_unequal_cardinalities():
    rng, sides = np.random.default_rng(2), [2, 3, 2, 3, 2, 2]
    factors = []
    for scope in (2, 0, 1), (3, 1), (2, 3), (4, 3), (2, 4), (5, 4), (0,):
        table = rng.normal(size=[sides[v] for v in scope])
        table.flat[-1] = -np.inf if len(scope) > 1 else 0
        factors.append((scope, table))
    model, chain = pf.FactorGraph(sides, factors), pf.Kikuchi([(1, 2, 3), {4, 3, 2}])
    for clamp in (np.arange(6) == 3, np.ones(6, int)), None:
        found, joint = pf.solve(model, chain, clamp=clamp), Joint(sides, factors, clamp=clamp)
        assert found.converged
        close(found.log_z, joint.log_z)
        close(found.means, joint.means)
    close(pf.covariance(model, found), joint.covariance)


@pytest.mark.slow
def test_no_regions_give_bethe():
    model = pf.lattice((3, 3), 0.2, np.linspace(-1, 1, 9))
    found, bethe = (pf.solve(model, x) for x in (pf.Kikuchi([]), pf.Bethe()))
    close(found.log_z, bethe.log_z)
    close(found.means, bethe.means)


@pytest.mark.slow
def test_the_square_lattice_has_the_known_free_energy_and_transition():
    model, critical = pf.lattice((5, 5)), 2 / np.log((5 + 17**0.5) / 4)

    def solved(temperature, **options):
        return pf.solve(model, pf.Kikuchi(), temperature=temperature, **options)

    known = (2, 1.02574791, 0.913456), (2.269, 0.92904760, 0.751321), (3, 0.81564005, 0)
    for (temperature, log_z, mean), init in itertools.product(known, (None, np.zeros(25))):
        found = solved(temperature, init=init)
        assert found.converged
        close(found.log_z / 25, log_z, 1e-8)
        close(np.abs(found.means), mean, 1e-6)
    close(pf.stability(model, solved(critical, init=np.zeros(25))).eigenvalue, 0, 1e-8)
    # The cold lattice's G is almost flat between the phases, which a start must not get lost in.
    for temperature, init in itertools.product((1, 0.3), (None, np.full(25, 0.5))):
        found = solved(temperature, init=init)
        assert found.converged
        close(found.log_z / 25, 2 / temperature + np.exp(-8 / temperature), 2e-5)


@pytest.mark.slow
def test_critical_point_finds_the_square_lattices_transition():
    model = pf.lattice((5, 5))
    found = pf.critical_point(lambda t: (model, t), 2.6, pf.Kikuchi())
    assert found.converged
    close(found.parameter, 2 / np.log((5 + 17**0.5) / 4))


@pytest.mark.slow
def test_eigenvalues_far_from_zero_match_their_closed_form():
    """Under Bethe they are (1 - λt + (z - 1)t²)/(1 - t²), for the adjacency's eigenvalues λ."""
    model, t = pf.Ising(1 - np.eye(14)), np.tanh(1 / 2.5)
    found = pf.solve(model, pf.Kikuchi([]), temperature=2.5, init=np.zeros(14), stable=False)
    expected = (1 - np.array([13, -1]) * t + 12 * t**2) / (1 - t**2)  # -2.6 and 3.6
    close(pf.stability(model, found, k=2).eigenvalues, expected)


def test_planning_keeps_the_regions_however_they_are_given():
    regions = ((0, 1, 2, 4, 5, 6),)
    planned = pf.Kikuchi(regions).for_graph(ladder())
    assert planned.regions == regions
    assert planned == pf.Kikuchi.for_graph(ladder(), regions) != pf.Kikuchi.for_graph(ladder())


@pytest.mark.slow
def test_exact_for_clamped_categories_on_a_ladder():
    rng, edges = np.random.default_rng(3), pf.lattice((2, 3), periodic=False).edges
    operator = pf.operators.Sparse(edges, rng.normal(size=(7, 3, 3)), 6)
    model = pf.Model(pf.units.Categorical(3), operator, rng.normal(size=(6, 3)))
    clamp = np.arange(6) == 2, np.eye(3)[np.ones(6, int)]
    both = agrees_with_exact(model, pf.Kikuchi(), temperature=0.7, clamp=clamp)
    close(*(pf.pair_marginals(model, x) for x in both))
    close(*(pf.stability(model, x, k=2).eigenvalues for x in both))


@pytest.mark.slow
def test_frustrated_grids_converge_in_a_float32_batch():
    rng, grid = np.random.default_rng(0), pf.lattice((6, 6), periodic=False)
    couplings, fields = np.float32(rng.normal(size=(12, 60))), np.float32(rng.normal(0, 0.3, 36))
    edges, planned = np.asarray(grid.edges), pf.Kikuchi.for_graph(grid)
    others = np.concatenate([edges[:-1], [[0, 35]]])

    def solved(free_energy, edges):
        def one(edges, couplings):
            return pf.solve(pf.SparseIsing(edges, couplings, fields), free_energy)

        return jax.jit(jax.vmap(one))(np.stack(edges), couplings)

    found = solved(planned, [*11 * [edges], others])
    exact = solved(pf.Exact.for_graph(grid), 12 * [edges])
    assert found.means.dtype == np.float32
    assert found.status.tolist() == [*11 * [pf.Status.CONVERGED], pf.Status.NOT_FINITE]
    assert np.median(np.abs(found.means - exact.means)[:-1].mean(axis=1)) < 0.02


@pytest.mark.slow
def test_the_command_matches_libdai(command, shared):
    published = shared("data/models/testfast.out").read_text().split("HAK_LOOP4 ")[1]
    marginals = np.array(re.findall(r"\(([\d.e+-]+), ([\d.e+-]+)\)", published)[:16], float)
    path = shared("data/models/testfast.fg")
    found, exact = (
        json.loads(command("infer", path, "--method", x, "--json").out)
        for x in ("kikuchi", "exact")
    )
    close(found["marginals"], marginals, 5e-5)
    errors = np.abs(np.subtract(found["marginals"], exact["marginals"]))
    # libDAI prints four digits, and stops at a tolerance of 1e-9.
    close([errors.max(), errors.mean()], [1.302e-5, 4.029e-6], 5e-9 + 1e-9)
    close(found["log_z"] - exact["log_z"], -1.179e-5, 5e-9)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pf.Kikuchi(4), "regions"),
        (lambda: pf.Kikuchi([0, 1, 2]), "Region 0 is 0"),
        (lambda: pf.Kikuchi([(0, 1), (2, 2)]), "Region 1 .* distinct unit numbers"),
        (lambda: pf.Kikuchi([(0, -1)]), "from 0"),
        (lambda: pf.solve(ladder(), pf.Kikuchi([(0, 8)])), "unit 8.* from 0 to 7"),
        (lambda: pf.solve(pf.lattice(50), pf.Kikuchi([range(40)])), "40 units.*smaller regions"),
        (lambda: pf.solve(pf.Ising(1 - np.eye(30)), pf.Kikuchi()), "loops.* Use Bethe"),
        (lambda: pf.solve(pf.Ising(1 - np.eye(500)), pf.Kikuchi()), "too many edges.* Use Bethe"),
        (lambda: jax.jit(lambda x: pf.solve(x, pf.Kikuchi()))(ladder()), "for_graph"),
        (lambda: pf.solve(pf.lattice(9), pf.Kikuchi.for_graph(ladder())), "another model"),
        (lambda: pf.solve(pf.lattice(8), pf.Kikuchi.for_graph(ladder())), "another model"),
        (lambda: pf.Kikuchi()(ladder(), np.zeros(8)), "not of the means alone"),
    ],
)
def test_bad_input_is_refused_with_a_remedy(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.slow
def test_the_softest_mode_is_found_on_the_way_to_a_solution():
    """There the linearised equations are not symmetric, which must not stall the search."""
    model = pf.lattice((5, 5), 0.3, np.linspace(-0.5, 0.8, 25))
    early, last = (pf.solve(model, pf.Kikuchi(), max_steps=k) for k in (0, 100))
    assert early.residual > 1e-3
    close(pf.stability(model, early).eigenvalue, pf.stability(model, last).eigenvalue, 0.2)
