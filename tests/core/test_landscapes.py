"""Saddles, branches and transitions, against the closed forms of uniform magnets."""

import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from oracles import close, random_model, slope
from parts import BlumeCapel

import plefka as pf

pytestmark = pytest.mark.slow

N = 6
UNIFORM, ONES = (1 - np.eye(N)) / (N - 1), np.ones(N)  # the couplings into each unit sum to 1
WEISS = pf.Weiss()


def magnet(coupling, field, dtype=np.float64):
    return pf.Ising(coupling * UNIFORM.astype(dtype), field * ONES.astype(dtype))


def potts(coupling, q=3):
    return pf.Potts(coupling * np.einsum("ij,ab->iajb", UNIFORM, np.eye(q)), np.zeros((N, q)))


def spinodal(coupling, temperature):
    """Return the field at which the positive phase ends, and its mean there."""
    m = jnp.sqrt(1 - temperature / coupling)
    return temperature * jnp.arctanh(m) - coupling * m, m


def roots(coupling, field, temperature):
    """Return the three solutions of m = tanh((Jm + h)/T), and their log Z."""
    edge = float(spinodal(coupling, temperature)[1])
    m = np.array(
        [
            scipy.optimize.brentq(
                lambda m: np.tanh((coupling * m + field) / temperature) - m, *ends, xtol=1e-15
            )
            for ends in [(-1, -edge), (-edge, edge), (edge, 1)]
        ]
    )
    log_z = np.log(2 * np.cosh((coupling * m + field) / temperature))
    return m, N * (log_z - coupling * m**2 / (2 * temperature))


def fold(coupling, temperature, near=0.0, mean=0.95):
    """Search for the spinodal. The numbers become arrays, so that all callers share one trace."""
    coupling, temperature = (jnp.asarray(x, np.float64) for x in (coupling, temperature))
    family = lambda h: (magnet(coupling, h), temperature)  # noqa: E731
    return pf.critical_point(family, near, WEISS, init=mean * ONES)


@eqx.filter_jit
def derivatives_of_g(free_energy, model, means, temperature=1.0):
    """Return the gradient and the Hessian of the free energy with respect to the means."""
    g = lambda m: free_energy(model, m, temperature=temperature)  # noqa: E731
    return jax.grad(g)(means), jax.hessian(g)(means)


def test_an_unstable_solution_and_its_derivatives_match_the_closed_form():
    def middle(field):
        model = magnet(1.0, field)
        return pf.solve(model, WEISS, temperature=0.5, init=0 * ONES, stable=False)

    found, (m, log_z) = middle(0.1), (x[1] for x in roots(1.0, 0.1, 0.5))
    assert found.converged
    close((found.means, found.log_z), (m * ONES, log_z), 1e-12)
    susceptibility = 1 / (0.5 / (1 - m**2) - 1)
    close(jax.grad(lambda h: middle(h).means[0])(0.1), susceptibility, 1e-10)
    close(jax.hessian(lambda h: middle(h).log_z)(0.1), N * susceptibility / 0.5, 1e-9)
    push = pf.response(magnet(1.0, 0.1), found, ONES)
    close(push, 0.5 * susceptibility * ONES, 1e-10)
    with pytest.raises(ValueError, match="not a stable solution"):
        pf.covariance(magnet(1.0, 0.1), found)


@pytest.mark.parametrize("free_energy", [pf.TAP(), pf.Bethe()], ids=["TAP", "Bethe"])
def test_stationary_points_and_their_modes_agree_with_autodiff_of_g(free_energy):
    noise = random_model(0, N, 0.1, 0.05)
    model = pf.Ising(2 * UNIFORM + noise.couplings, noise.fields)
    found = pf.solve(model, free_energy, init=0 * ONES, stable=False)
    assert found.converged
    gradient, hessian = jax.device_get(derivatives_of_g(free_energy, model, found.means))
    close(gradient, 0 * ONES, 1e-10)
    root = np.sqrt(1 - np.asarray(found.means) ** 2)
    scaled = np.outer(root, root) * hessian
    modes = pf.stability(model, found, k=3)
    values, directions = jax.device_get((modes.eigenvalues, modes.directions))
    close(values, np.linalg.eigvalsh(scaled)[:3], 1e-7)
    close(directions @ scaled, values[:, None] * directions, 1e-6)
    assert float(modes.eigenvalue) == values[0] < 0 < values[1]


def test_repeated_eigenvalues_are_all_found_and_higher_ones_have_derivatives():
    model = magnet(0.5, 0.0)
    found = pf.solve(model, WEISS)
    close(pf.stability(model, found, k=4).eigenvalues, np.array([0.5, 1.1, 1.1, 1.1]), 1e-10)

    glass = random_model(1, N)

    @jax.jit
    @jax.value_and_grad
    def second(scale):
        model = pf.Ising(scale * glass.couplings, glass.fields)
        modes = pf.stability(model, pf.solve(model, WEISS), k=2)
        return modes.eigenvalues[1] + modes.directions[1, 0] ** 2

    close(second(1.0)[1], slope(lambda scale: second(scale)[0], 1.0), 1e-7)


def test_a_search_with_no_stationary_point_near_says_so():
    """Just past the spinodal, Newton's method stalls near where the two solutions vanished."""
    field, m = spinodal(1.0, 0.5)
    model = magnet(1.0, field - 1e-3)
    found = pf.solve(model, WEISS, temperature=0.5, init=m * ONES, stable=False)
    assert found.status == pf.Status.NOT_FOUND
    assert np.isnan(found.means).all()


def barrier(coupling, field, dtype=np.float64):
    model = magnet(coupling, field, dtype)
    a, b = (pf.solve(model, WEISS, temperature=0.5, init=x * ONES) for x in (-0.95, 0.95))
    top = pf.saddle(model, a, b)
    return a.log_z - top.log_z, top


def test_the_barrier_and_its_derivatives_match_the_closed_form():
    fields = np.array([0.0, 0.1, 0.26, 0.5])  # the third is near the spinodal, the last past it
    each = jax.vmap(jax.value_and_grad(barrier, (0, 1), has_aux=True), (None, 0))
    (heights, tops), (by_coupling, by_field) = jax.device_get(jax.jit(each)(1.0, fields))
    for i, field in enumerate(fields[:3]):
        m, log_z = roots(1.0, field, 0.5)
        close((heights[i], tops.means[i]), (log_z[0] - log_z[1], m[1] * ONES), 1e-9)
        close(by_coupling[i], N * (m[0] ** 2 - m[1] ** 2), 1e-9)
        close(by_field[i], 2 * N * (m[0] - m[1]), 1e-9)
    assert tops.status.tolist() == [0, 0, 0, pf.Status.INVALID_INPUT]
    assert np.isnan(heights[3])


def test_a_magnet_reverses_through_a_wall_and_not_through_its_uniform_state():
    model = pf.lattice((12,), 1.0, periodic=False)
    a, b = (pf.solve(model, WEISS, temperature=1.6, init=np.full(12, x)) for x in (-0.9, 0.9))
    top = pf.saddle(model, a, b)
    assert top.converged
    hessian = derivatives_of_g(WEISS, model, top.means, 1.6)[1]
    assert np.sum(np.linalg.eigvalsh(hessian) < 0) == 1
    assert np.asarray(top.means)[[0, -1]].prod() < 0
    assert 12 * np.log(2) < top.log_z < a.log_z


@jax.jit
def batch_of_folds(parameters):
    """Search for a spinodal, in a batch with two other searches that must fail.

    `parameters` holds the coupling and the temperature. Return the Jacobian of the field and of the
    mean, each summed over the successful searches, and the batch of results.
    """

    def total(parameters):
        temperatures = jnp.append(parameters[1], np.array([1.5, -1.0]))
        folds = jax.vmap(fold, (None, 0))(parameters[0], temperatures)
        found = jnp.stack([folds.parameter, folds.means[:, 0]])
        return jnp.where(folds.converged[None], found, 0).sum(axis=1), folds

    return jax.jacrev(total, has_aux=True)(parameters)


def test_the_spinodal_and_its_derivatives_match_the_closed_form():
    def exact(parameters):
        return jnp.stack(spinodal(*parameters))

    at = np.array([1.3, 0.5])
    jacobian, folds = jax.device_get(batch_of_folds(at))
    close((folds.parameter[0], folds.means[0, 0]), spinodal(*at), 1e-12)
    close(jacobian, jax.jit(jax.jacrev(exact))(at), 1e-9)


def test_a_fold_is_found_on_its_own_branch_from_far_and_from_saturated_means():
    search = jax.jit(fold)
    guesses, means = (-1.0, -0.3, 0.0, 0.3, 1.0), (0.5, 0.9, 0.99, 0.9999, 1.0)
    for temperature, *start in itertools.product((0.02, 0.3, 0.5, 0.8, 0.95), guesses, means):
        close(search(1.0, temperature, *start).parameter, spinodal(1.0, temperature)[0], 1e-9)


class Landau(pf.AbstractFreeEnergy):
    """A uniform magnet's interaction at J/T = 2, whatever the model and its temperature are."""

    def interaction(self, model, m):
        return -N * m.mean() ** 2

    def is_valid(self, model, m):
        return True


def test_a_fold_is_found_where_the_interaction_ignores_the_temperature():
    found = pf.critical_point(lambda h: magnet(0.0, h), 0.0, Landau(), init=0.9 * ONES)
    close(found.parameter, spinodal(2.0, 1.0)[0], 1e-9)


SQUARE = pf.lattice((4, 4), 1.0)


@jax.jit
def bethes_transition(coupling, weights, near):
    """Return the derivative of the critical temperature by the coupling, and the search's result.

    Each edge of the square lattice has the coupling times its entry of `weights`.
    """

    def search(coupling):
        model = pf.SparseIsing(SQUARE.edges, coupling * weights, SQUARE.fields)
        found = pf.critical_point(lambda t: (model, t), near, pf.Bethe())
        return found.parameter, found

    return jax.grad(search, has_aux=True)(coupling)


def test_bethes_transition_on_the_square_lattice():
    by_coupling, found = bethes_transition(1.0, np.ones(32), 3.5)
    close((found.parameter, by_coupling), (2 / np.log(2), 2 / np.log(2)), 1e-7)


def test_a_ring_has_no_critical_point_under_bethe():
    """Its lowest eigenvalue only tends to zero as it cools."""
    # The ring winds through the square lattice, so that both tests use one costly program.
    ring = np.array([0, 1, 2, 3, 7, 6, 5, 4, 8, 9, 10, 11, 15, 14, 13, 12])
    on_ring = np.isin(np.ptp(np.argsort(ring)[np.asarray(SQUARE.edges)], axis=1), (1, 15))
    assert on_ring.sum() == 16
    found = bethes_transition(1.0, 1.0 * on_ring, 1.0)[1]
    assert found.status == pf.Status.NOT_FOUND
    assert np.isnan(found.parameter)


def test_a_spinodal_has_second_derivatives():
    found = jax.jacfwd(jax.jacfwd(lambda coupling: fold(coupling, 0.5).parameter))
    exact = jax.hessian(lambda coupling: spinodal(coupling, 0.5)[0])
    close(jax.jit(found)(1.3), jax.jit(exact)(1.3), 1e-8)


def test_a_symmetry_breaks_at_the_largest_eigenvalue_from_either_side():
    couplings = np.abs(random_model(2, N).couplings)
    values, vectors = np.linalg.eigh(couplings)

    def transition(couplings, near):
        return pf.critical_point(lambda t: (pf.Ising(couplings), t), near, WEISS).parameter

    each = jax.vmap(jax.value_and_grad(transition), (None, 0))
    found, slopes = jax.jit(each)(couplings, values[-1] * np.array([1.5, 0.7]))
    close(found, values[-1], 1e-10)
    close(slopes, np.stack(2 * [(1 - np.eye(N)) * np.outer(vectors[:, -1], vectors[:, -1])]), 1e-7)


def test_the_potts_magnet_has_its_instability_and_its_coexistence_where_theory_says():
    flat, ordered = np.full((N, 3), 1 / 3), np.tile([0.8, 0.1, 0.1], (N, 1))

    def unstable(coupling):
        return pf.critical_point(lambda t: (potts(coupling), t), 0.6, WEISS, init=flat).parameter

    def coexisting(coupling):
        family = lambda t: (potts(coupling), t)  # noqa: E731
        found = pf.coexistence(family, 0.35 * coupling, WEISS, init=(flat, ordered))
        return found.parameter, found.means

    close(jax.value_and_grad(unstable)(1.5), (0.5, 1 / 3), 1e-9)
    (temperature, means), by_coupling = jax.value_and_grad(coexisting, has_aux=True)(1.5)
    close(np.array([temperature, by_coupling]), np.array([1.5, 1]) / (4 * np.log(2)), 1e-10)
    close(means[:, 0], np.array([[2, 2, 2], [4, 1, 1]]) / 6, 1e-9)


class Linear(pf.AbstractFreeEnergy):
    """Weiss's free energy with its couplings multiplied by a parameter."""

    gain: jax.Array

    def interaction(self, model, m):
        return -self.gain * jnp.vdot(m, model.apply(m)) / 2

    def is_valid(self, model, m):
        return True


def test_a_users_units_and_free_energy_in_float32():
    """Blume and Capel's magnet orders where T = J⟨s²⟩, up to its tricritical point."""

    def transition(crystal, gain):
        operator = pf.operators.Dense(UNIFORM.astype(np.float32))
        model = pf.Model(BlumeCapel(crystal), operator, np.zeros(N, np.float32))
        return pf.critical_point(lambda t: (model, t), 1.0, Linear(gain)).parameter

    def gap(t, crystal, gain):
        return t - gain * 2 / (2 + jnp.exp(crystal / t))

    crystals, gain = np.array([0.0, 0.2, 0.36, 0.44], np.float32), np.float32(1)
    each = jax.vmap(jax.value_and_grad(transition, (0, 1)), (0, None))
    found, slopes = jax.device_get(jax.jit(each)(crystals, gain))
    assert found.dtype == np.float32
    assert np.all(found > 1 / 3)  # the nearer of the two roots
    gaps = jax.jit(jax.vmap(jax.value_and_grad(gap, (0, 1, 2)), (0, 0, None)))
    residuals, (by_t, *others) = jax.device_get(gaps(found, crystals, gain))
    close(residuals, np.zeros(4), 2e-6)
    close(slopes, [-x / by_t for x in others], 1e-4)


def test_a_fold_a_barrier_and_coexistence_in_float32():
    def family(field):
        return magnet(1.0, field, np.float32), 0.5

    end = pf.critical_point(family, 0.0, WEISS, init=0.95 * ONES)
    both = pf.coexistence(family, 0.1, WEISS, init=(0.9 * ONES, -0.9 * ONES))
    (height, top), log_z = barrier(1.0, 0.1, np.float32), roots(1.0, 0.1, 0.5)[1]
    assert end.converged & both.converged & top.converged
    assert end.parameter.dtype == both.parameter.dtype == height.dtype == np.float32
    expected = spinodal(1.0, 0.5)[0], 0, log_z[0] - log_z[1]
    close((end.parameter, both.parameter, height), expected, 1e-5)


def test_a_transition_that_does_not_exist_is_not_returned_and_spares_the_batch():
    def coexisting(temperature):
        family = lambda h: (magnet(1.0, h), temperature)  # noqa: E731
        return pf.coexistence(family, 0.1, WEISS, init=(0.9 * ONES, -0.9 * ONES))

    jacobian, folds = jax.device_get(batch_of_folds(np.array([1.0, 0.5])))
    close(jacobian[0, 0], -(0.5**0.5), 1e-9)
    for found in folds, jax.device_get(jax.vmap(coexisting)(np.array([0.5, 1.5, -1.0]))):
        assert found.status.tolist() == [0, pf.Status.NOT_FOUND, pf.Status.INVALID_INPUT]
        assert np.isnan(found.parameter[1:]).all()
        assert np.isnan(found.means[1:]).all()


def s_shaped_curves(temperatures, ends):
    """Trace a magnet's solutions as its field goes from -end to end, at each temperature."""

    def trace(temperature, end):
        family = lambda h: (magnet(1.0, h, temperature.dtype), temperature)  # noqa: E731
        return pf.continuation(family, -end, end, WEISS)

    return jax.device_get(jax.vmap(trace)(temperatures, ends))


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_one_call_traces_the_s_shaped_curve_at_each_temperature(dtype):
    temperatures, tol = (
        np.array([0.05, 0.5, 0.98, 1.5], dtype),
        1e-10 if dtype == np.float64 else 1e-4,
    )
    branches = s_shaped_curves(temperatures, np.ones(4, dtype))
    assert branches.converged.all()
    for i, temperature in enumerate(temperatures):
        used = slice(int(branches.count[i]))
        h, m, lowest = (
            x[i, used] for x in (branches.parameters, branches.means, branches.eigenvalues)
        )
        assert (h[0], h[-1]) == (-1, 1)
        assert np.isnan(branches.parameters[i, used.stop :]).all()
        assert np.all(np.diff(m[:, 0]) >= 0)
        assert np.diff(m[:, 0]).max() <= 0.11
        close(m, np.tanh((m + h[:, None]) / temperature), 10 * tol)
        close(lowest, 1 - (1 - m[:, 0] ** 2) / temperature, tol)
        turns = np.flatnonzero(np.diff(np.sign(lowest)))
        assert len(turns) == (2 if temperature < 1 else 0)
        for turn, side in zip(turns, (-1, 1), strict=False):
            assert m[turn, 0] < side * spinodal(1.0, temperature)[1] < m[turn + 1, 0]


def test_a_wide_range_keeps_its_folds_in_float32():
    ends = np.float32([10, 1e2, 1e3, 1e4])
    branches = s_shaped_curves(np.full(4, 0.5, np.float32), ends)
    for i, end in enumerate(ends):
        branch = jax.tree.map(lambda x, i=i: x[i], branches)
        h, m = branch.parameters[: branch.count], branch.means[: branch.count]
        assert branch.converged
        assert (h[0], h[-1]) == (-end, end)
        assert np.count_nonzero(np.diff(np.sign(branch.eigenvalues[: branch.count]))) == 2
        close(m, np.tanh(2 * (m + h[:, None])), 1e-4)


def test_a_branch_has_the_derivatives_of_its_solutions_at_fixed_parameters():
    def total(coupling):
        branch = pf.continuation(lambda h: (magnet(coupling, h), 0.5), -1, 1, WEISS, max_points=90)
        terms = branch.means[:, 0] ** 2 + branch.log_z + branch.eigenvalues
        return jnp.sum(jnp.where(jnp.arange(90) < branch.count, terms, 0)), branch

    gradient, branch = jax.device_get(jax.jit(jax.grad(total, has_aux=True))(1.0))
    m = branch.means[: branch.count, 0]
    by_coupling = m / (0.5 / (1 - m**2) - 1)
    close(gradient, np.sum(6 * m * by_coupling + N * m**2 - 2 * (1 - m**2)), 1e-6)


def test_a_branch_goes_straight_through_a_broken_symmetry_and_may_come_back():
    def trace(start, stop, mean, **options):
        family, init = (lambda t: (SQUARE, t)), np.full(16, mean)
        return jax.device_get(
            pf.continuation(family, start, stop, pf.Bethe(), init=init, **options)
        )

    symmetric, ordered = trace(4.0, 2.5, 0.0), trace(2.0, 4.0, 0.9)
    assert symmetric.converged & ordered.converged
    t, lowest = (x[: symmetric.count] for x in (symmetric.parameters, symmetric.eigenvalues))
    assert np.all((lowest > 0) == (t > 2 / np.log(2)))
    last = ordered.count - 1
    close((ordered.parameters[last], ordered.means[last]), (2.0, -ordered.means[0]), 1e-9)
    close(np.nanmax(ordered.parameters), 2 / np.log(2), 0.01)


def test_a_branch_that_is_cut_short_says_so():
    branch = pf.continuation(lambda h: magnet(2.0, h), -1, 1, WEISS, max_points=5)
    assert (branch.status, branch.count) == (pf.Status.OUT_OF_STEPS, 5)
    axes = pf.plot.branch(branch)
    close(axes.lines[0].get_xdata(), branch.parameters, 0)


def test_equal_families_share_a_program_and_a_changed_one_does_not(compilations):
    def transition(model, shift):
        return pf.critical_point(lambda t: (model, t + shift), 2.0, WEISS, init=0 * ONES).parameter

    close(transition(magnet(1.0, 0.0), 0.0), 1.0, 1e-12)
    other = magnet(1.5, 0.0)
    with compilations() as seen:
        found = transition(other, 0.0)
    assert seen == []
    close((found, transition(other, 0.25)), (1.5, 1.25), 1e-12)


def test_no_search_forms_a_matrix_of_all_pairs():
    model, n = pf.lattice((30, 30), 1.0), 900

    def searches(coupling):
        family = lambda h: (pf.SparseIsing(model.edges, coupling, h), 3.0)  # noqa: E731
        found = pf.critical_point(family, 0.0, WEISS, init=np.full(n, 0.8))
        return found.parameter + pf.continuation(family, -1, 1, WEISS, max_points=3).log_z[0]

    text = str(eqx.filter_make_jaxpr(jax.grad(searches))(jnp.ones(()))[0])
    assert f"{n}]" in text
    assert not any(f"{a},{b}]" in text for a in (n, n + 1) for b in (n, n + 1))


MODEL = pf.Ising(2 * UNIFORM)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pf.critical_point(MODEL, 1.0), "Pass a function"),
        (lambda: pf.critical_point(lambda t: t, 1.0), "Return a model"),
        (lambda: pf.critical_point(lambda t: (MODEL, t), -1.0), "temperature"),
        (lambda: pf.critical_point(lambda t: (MODEL, t), np.nan), "near"),
        (lambda: pf.critical_point(lambda t: (MODEL, t if t > 0 else 1), 1.0), "under jit"),
        (lambda: pf.critical_point(lambda t: (MODEL, t), 1.0, init=ONES[1:]), "init has shape"),
        (lambda: pf.coexistence(lambda t: (MODEL, t), 1.0, init=ONES), "both phases"),
        (lambda: pf.continuation(lambda t: (MODEL, t), 1.0, 1.0), "are equal"),
        (lambda: pf.continuation(lambda t: (MODEL, t), 1.0, 0.0), "temperature"),
        (lambda: pf.continuation(lambda t: (MODEL, t), 1, 2, max_points=10**12), "max_points"),
        (lambda: pf.solve(MODEL, stable=False, solver=pf.Damped()), "Leave out solver"),
        (lambda: pf.stability(MODEL, pf.solve(MODEL, WEISS), k=N + 1), "Lower k"),
        (lambda: pf.saddle(MODEL, *[pf.solve(MODEL, WEISS)] * 2), "same minimum"),
        (lambda: pf.saddle(MODEL, *[pf.solve(MODEL, pf.Exact())] * 2), "no barrier"),
        (
            lambda: pf.saddle(MODEL, pf.solve(MODEL, WEISS), pf.solve(MODEL, pf.Exact())),
            "only init",
        ),
        (
            lambda: pf.saddle(MODEL, *(pf.solve(MODEL, WEISS, temperature=t) for t in (1.0, 0.5))),
            "only init",
        ),
    ],
)
def test_bad_input_is_refused_with_its_remedy(call, message):
    with pytest.raises(ValueError, match=message):
        call()
