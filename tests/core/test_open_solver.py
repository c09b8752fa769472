"""Update rules of one's own, histories, unrolled derivatives and local fields."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import Enumerated, close, random_family, random_model, slope, stack

import plefka as pf

MODEL, OTHER = random_model(0, 8), random_model(1, 8)


class Momentum(pf.AbstractUpdateRule):
    def init(self, point):
        return jnp.zeros_like(point.x)

    def step(self, problem, point, memory):
        move = 0.5 * point.step + 0.3 * memory
        return problem.evaluate(point.x + move), move


def pull(model, m, before):
    return model.fields + model.couplings @ m - before * (model.couplings**2 @ (1 - m**2))


def damped_by_hand(model, steps, damping=0.5):
    x = model.fields
    for _ in range(steps):
        x += (1 - damping) * (pull(model, jnp.tanh(x), jnp.tanh(x)) - x)
    return jnp.tanh(x)


def squared_means(model, free_energy, **options):
    solution = pf.solve(model, free_energy, **options)
    return jnp.sum(solution.means**2), solution.converged


@eqx.filter_jit
def gradient_of(model, free_energy, **options):
    """Return the gradient of the sum of the squared means with respect to the model."""
    return jax.grad(squared_means, has_aux=True)(model, free_energy, **options)[0]


@pytest.mark.slow
@pytest.mark.parametrize("free_energy", [pf.TAP(), pf.Bethe()])
def test_a_rule_of_ones_own_works_under_jit_vmap_and_grad(free_energy):
    gradient = jax.grad(lambda x: squared_means(x, free_energy, solver=Momentum()), has_aux=True)
    found, converged = jax.jit(jax.vmap(gradient))(stack([MODEL, OTHER]))
    expected = stack([gradient_of(model, free_energy) for model in (MODEL, OTHER)])
    assert converged.all()
    close(found.couplings, expected.couplings, 1e-10)


def test_a_rule_that_returns_something_else_is_told_what_to_return():
    class Forgetful(pf.AbstractUpdateRule):
        def step(self, problem, point, memory):
            return point.x + point.step, memory

    with pytest.raises(ValueError, match=r"Forgetful.step must return \(point, memory\)"):
        pf.solve(MODEL, solver=Forgetful())


def test_a_rule_with_float64_parameters_keeps_a_float32_model_in_float32():
    class Scaled(pf.AbstractUpdateRule):
        rate: jax.Array

        def step(self, problem, point, memory):
            return problem.evaluate(point.x + self.rate * point.step), memory

    solution = pf.solve(random_model(0, 8, dtype=np.float32), solver=Scaled(jnp.float64(0.5)))
    assert solution.converged
    assert solution.means.dtype == np.float32


def test_lagged_steps_are_approximate_message_passing():
    m = before = np.tanh(MODEL.fields)
    for _ in range(4):
        m, before = np.tanh(pull(MODEL, m, before)), m
    close(pf.solve(MODEL, solver=pf.Lagged(), max_steps=4).means, m, 1e-14)
    close(
        pf.solve(MODEL, solver=pf.Lagged()).means, pf.solve(MODEL, solver=pf.Newton()).means, 1e-10
    )


def test_a_history_holds_what_each_step_reached():
    solution = jax.device_get(pf.solve(MODEL, solver=pf.Damped(), history=True, max_steps=200))
    g = jax.jit(lambda m: pf.TAP()(MODEL, m))
    for k in 1, 2, 7:
        m = damped_by_hand(MODEL, k)
        close(solution.history.free_energies[k - 1], g(m), 1e-12)
        close(solution.history.residuals[k - 1], abs(np.tanh(pull(MODEL, m, m)) - m).max(), 1e-13)
    assert pf.solve(MODEL).history is None


@pytest.mark.slow
@pytest.mark.parametrize("solver", [pf.Automatic(), pf.Anderson()])
def test_a_history_changes_nothing_and_ends_with_the_last_step(solver):
    saddle = pf.Ising(0.3 * (1 - np.eye(8)))
    models = stack([MODEL, random_model(0, 8, 1.5), saddle])

    def run(history):
        options = {"solver": solver, "history": history, "max_steps": 300}
        return jax.device_get(jax.vmap(lambda x: pf.solve(x, pf.Weiss(), **options))(models))

    kept, plain = run(True), run(False)
    np.testing.assert_array_equal(kept.steps, plain.steps)
    close(kept.means, plain.means, 1e-12)
    for record, last in (
        (kept.history.residuals, kept.residual),
        (kept.history.free_energies, -kept.log_z),
    ):
        np.testing.assert_array_equal(
            np.isfinite(record), np.arange(300)[None] < kept.steps[:, None]
        )
        close(record[np.arange(3), kept.steps - 1], last, 1e-12)


@pytest.mark.slow
def test_unrolled_derivatives_are_those_of_the_loop_written_out():
    def ours(model, damping):
        solution = pf.solve(model, solver=pf.Damped(damping), max_steps=5, adjoint=pf.Unrolled())
        return solution.means[0] + solution.log_z

    def by_hand(model, damping):
        m = damped_by_hand(model, 5, damping)
        return m[0] - pf.TAP()(model, m)

    def derivatives(f):
        """Return the gradients by the model and the damping, and the curvature in the damping."""

        def gradients(damping):
            both = jax.grad(f, (0, 1))(MODEL, damping)
            return both[1], both

        curvature, both = jax.jit(jax.jacfwd(gradients, has_aux=True))(0.3)
        return jax.device_get((*both, curvature))

    found, expected = derivatives(ours), derivatives(by_hand)
    close(found[0].fields, expected[0].fields, 1e-12)
    close(found[1], expected[1], 1e-12)
    pairs = (expected[0].couplings + expected[0].couplings.T) / 2
    close(found[0].couplings, pairs * (1 - np.eye(8)), 1e-12)
    close(found[2], expected[2], 1e-11)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("free_energy", "solver"),
    [
        (pf.TAP(), None),
        (pf.TAP(), pf.Lagged()),
        (pf.Bethe(), Momentum()),
        (pf.Weiss(), pf.Annealed(pf.Sequential(), [2.0])),
        (pf.Exact(), pf.Flow()),
    ],
)
def test_many_unrolled_steps_give_the_implicit_derivative(free_energy, solver):
    found = gradient_of(MODEL, free_energy, solver=solver, max_steps=300, adjoint=pf.Unrolled())
    close(found.fields, gradient_of(MODEL, free_energy).fields, 1e-9)


def test_options_that_cannot_work_name_the_remedy():
    with pytest.raises(ValueError, match=r"safeguards of Anderson.*use Damped"):
        pf.solve(MODEL, solver=pf.Anderson(), adjoint=pf.Unrolled())
    with pytest.raises(ValueError, match=r"max_steps is being traced.*Python number"):
        jax.jit(lambda steps: pf.solve(MODEL, max_steps=steps, history=True))(5)
    with pytest.raises(ValueError, match=r"adjoint must be an object such as plefka.Unrolled\(\)"):
        pf.solve(MODEL, adjoint=pf.Unrolled)


@pytest.mark.slow
@pytest.mark.parametrize("free_energy", [pf.TAP(), pf.Bethe(), pf.Exact()])
@pytest.mark.parametrize("family", ["dense", "rbm", "potts"])
def test_log_marginals_are_those_of_the_means_and_so_are_their_derivatives(family, free_energy):
    model = MODEL if family == "dense" else random_family(family, 0, 0.2)
    n = len(model.fields)
    clamp = (np.arange(n) == 1, np.ones(n))

    def both(temperature):
        options = {"temperature": temperature, "clamp": clamp, "solver": pf.Damped()}
        solution = pf.solve(model, free_energy, **options)
        m = solution.means
        return jnp.exp(solution.log_marginals), m if m.ndim == 2 else jnp.c_[1 - m, 1 + m] / 2

    values, slopes = jax.jvp(both, (1.3,), (1.0,))
    close(*values, 1e-11)
    close(*slopes, 1e-10)
    assert values[0][1, 0] == 0


@pytest.mark.slow
@pytest.mark.parametrize("free_energy", [pf.Bethe(), pf.Exact()])
def test_a_cross_entropy_is_right_where_the_means_saturate(free_energy):
    fields = np.float32([150, 0.3, -25])
    couplings = np.float32([[0, 0.5, 0], [0.5, 0, -0.7], [0, -0.7, 0]])  # a tree
    truth = Enumerated(pf.Ising(np.float64(couplings), np.float64(fields)))
    expected = [[np.logaddexp.reduce(truth.log_p[s == v]) for v in (-1, 1)] for s in truth.states.T]

    def log_marginals(fields):
        found = pf.solve(pf.Ising(couplings, fields), free_energy).log_marginals
        return found[0, 0], found

    gradient, found = jax.device_get(jax.grad(log_marginals, has_aux=True)(fields))
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5)
    close(gradient[0], -2, 1e-4)


@pytest.mark.slow
def test_exact_sums_of_other_families_keep_the_digits_of_a_saturated_spin():
    rbm = pf.RBM(
        np.float32([[0.5, -0.3, 0.2], [0.1, 0.4, 0]]), np.float32([20, 0]), np.float32([0, -15, 1])
    )
    dense = rbm.to_dense()
    triplets = pf.TripletIsing([[0, 1, 2]], np.float32([0]), dense.couplings, dense.fields)
    for model in rbm, triplets:
        found, expected = (pf.solve(x, pf.Exact()).local_fields for x in (model, dense))
        close(found, expected, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("adjoint", [pf.Implicit(), pf.Unrolled()])
@pytest.mark.parametrize("free_energy", [pf.TAP(), pf.Bethe()])
def test_invalid_members_masked_out_of_any_loss_leave_shared_gradients_unharmed(
    free_energy, adjoint
):
    @jax.jit
    @jax.value_and_grad
    def loss(model, shifts, temperatures, kept):
        def one(shift, temperature):
            own = pf.Ising(model.couplings, model.fields + shift)
            options = {"temperature": temperature, "adjoint": adjoint, "max_steps": 60}
            solution = pf.solve(own, free_energy, **options)
            return jnp.sum(solution.means**2 + solution.log_marginals[:, 0]) + solution.log_z**2

        return jnp.sum(jnp.where(kept, jax.vmap(one)(shifts, temperatures), 0))

    first = np.arange(4) == 0
    spoiled = np.array([0, np.nan, 0, 0]), np.array([1, 1, -1, np.nan])
    found, expected = loss(MODEL, *spoiled, first), loss(MODEL, np.zeros(4), np.ones(4), first)
    jax.tree.map(lambda a, b: close(a, b, 1e-12), found, expected)
    assert np.isnan(loss(MODEL, *spoiled, first | True)[0])


def test_one_invalid_model_has_a_nan_gradient_under_any_loss():
    invalid = eqx.tree_at(lambda x: x.fields, MODEL, MODEL.fields.at[0].set(np.nan))
    assert np.isnan(gradient_of(invalid, pf.TAP()).fields).any()


class Learned(pf.AbstractFreeEnergy):
    network: eqx.nn.MLP

    def interaction(self, model, m):
        return -m @ model.apply(m) / 2 + 0.1 * self.network(m)


@pytest.mark.slow
def test_a_free_energy_may_hold_a_network():
    learned = Learned(eqx.nn.MLP(8, "scalar", 4, 1, jnp.tanh, key=jax.random.key(0)))
    alone = pf.solve(MODEL, learned)
    batch = jax.jit(jax.vmap(lambda model: pf.solve(model, learned)))(stack([MODEL, OTHER]))
    first = jax.tree.map(lambda x: jax.device_put(np.asarray(x)[0]), batch)
    close(first.means, alone.means, 1e-11)
    close(pf.covariance(MODEL, first), pf.covariance(MODEL, alone), 1e-10)
    close(pf.minima(MODEL, learned, n_starts=2)[0].means, alone.means, 1e-10)
    energy = slope(lambda t: pf.solve(MODEL, learned, temperature=t).log_z, 1.0)
    close(pf.thermodynamics(MODEL, [1.0], learned).energy[0], energy, 1e-8)
