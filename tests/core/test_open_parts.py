"""A user's parts can do what the built-in ones do, through documented methods alone."""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import close
from parts import KINDS, Ring, example, symmetric

import plefka as pf

KEY = jax.random.key(0)
DAMPED = pf.Damped()  # the quickest solver to compile, used where the solver does not matter


class MySpin(pf.units.AbstractUnits):
    """A copy of `Spin`, with the closed forms that a solve and the sampler use."""

    def log_partition(self, field, beta):
        return jnp.logaddexp(field, -field)

    def log_weight(self, state, beta):
        return 0 * state

    @property
    def states(self):
        return np.array([-1.0, 1.0])

    def means_at(self, fields, beta):
        return jnp.tanh(fields)

    def deviations_at(self, fields, beta):
        decay = jnp.exp(-jnp.abs(fields))
        return 2 * decay / (1 + decay**2)

    def entropies_at(self, fields, beta, clamp):
        size = jnp.abs(fields)
        odds = jnp.exp(-2 * size)
        return clamp.free(jnp.log(1 + odds) + 2 * size * odds / (1 + odds))

    def scale_of(self, means):
        return 1

    def allows(self, clamp):
        return (jnp.abs(clamp.values) == 1) | ~clamp.mask

    def clamp_from_fields(self, fields):
        mask = jnp.isinf(fields)
        return pf.units.Clamp(mask, jnp.where(mask, jnp.sign(fields), 0))

    def are_valid(self, fields):
        return ~jnp.isnan(fields)


class MyDense(pf.operators.AbstractOperator):
    """A copy of `Dense`."""

    matrix: jax.Array

    def apply(self, x, power=1):
        return self.multiply(x, power)

    def multiply(self, x, power=1):
        return jnp.tensordot(self.matrix if power == 1 else self.matrix**power, x, 1)

    def raised(self, power):
        return MyDense(self.matrix**power)

    def scaled(self, factor):
        return MyDense(factor * self.matrix)

    @property
    def stored_matrix(self):
        return self.matrix

    def as_matrix(self, like):
        return self.matrix

    def are_valid(self, like):
        probe = 1 + np.sin(np.arange(len(like))) / 4
        gap = self.matrix @ probe - probe @ self.matrix
        return (jnp.abs(gap) < 1e-8) & (jnp.diagonal(self.matrix) == 0)


@pytest.mark.slow
@pytest.mark.parametrize("n", [10, 40])
def test_copies_of_spin_and_dense_give_the_same_solve_in_as_few_kernels(n):
    w, h = symmetric(0, n, 0.6 / n**0.5), np.linspace(-0.5, 0.5, n)
    models = pf.Model(MySpin(), MyDense(jnp.asarray(w)), h), pf.Ising(w, h)
    clamp = np.arange(n) == 1, -np.ones(n)
    solve = jax.jit(lambda model, clamp: pf.solve(model, temperature=0.9, clamp=clamp))
    programs = [solve.lower(model, clamp).compile() for model in models]
    mine, ours = (run(model, clamp) for run, model in zip(programs, models, strict=True))
    assert mine.converged
    assert mine.steps == ours.steps
    for name in ("means", "log_z"):
        close(getattr(mine, name), getattr(ours, name), 1e-12)
    close(np.exp(mine.log_marginals), np.exp(ours.log_marginals), 1e-12)
    kernels = [program.as_text().count(" fusion(") for program in programs]
    assert 0 < kernels[0] <= kernels[1]


@pytest.mark.slow
def test_the_copies_reach_the_other_algorithms():
    w, h = symmetric(1, 24, 0.1), np.linspace(-0.5, 0.5, 24)
    mine, ours = pf.Model(MySpin(), MyDense(jnp.asarray(w)), h), pf.Ising(w, h)
    close(pf.sample(mine, KEY, 20), pf.sample(ours, KEY, 20), 0)
    for free_energy in (pf.Bethe(), pf.Exact()):
        close(*(pf.solve(x, free_energy, solver=DAMPED).log_z for x in (mine, ours)), 1e-10)


class Compatible(pf.operators.AbstractOperator):
    """W[i, a, j, b] = kernel[i, j] compatibility[a, b], which mixes the labels."""

    kernel: jax.Array
    compatibility: jax.Array

    @property
    def block_shape(self):
        return self.compatibility.shape[:1]

    def apply(self, x, power=1):
        return self.kernel**power @ x @ (self.compatibility**power).T


@pytest.mark.slow
@pytest.mark.parametrize("free_energy", [pf.Weiss(), pf.TAP(), pf.Bethe(), pf.Exact()], ids=repr)
def test_a_users_operator_can_mix_labels(free_energy):
    kernel, fields = symmetric(0, 4, 0.5), np.random.default_rng(0).normal(size=(4, 3))
    compatibility = symmetric(1, 3, 1.0) + np.eye(3)
    operator = Compatible(jnp.asarray(kernel), jnp.asarray(compatibility))
    mine = pf.Model(pf.units.Categorical(3), operator, fields)
    potts = pf.Potts(np.einsum("ij,ab->iajb", kernel, compatibility), fields)
    found = pf.solve(mine, free_energy, temperature=1.3)
    wanted = pf.solve(potts, free_energy, temperature=1.3, solver=DAMPED)
    close((found.status, found.means, found.log_z), (0, wanted.means, wanted.log_z), 1e-10)


def test_a_users_fields_may_have_the_fields_usual_names():
    class Mixture(pf.units.AbstractUnits):
        means: jax.Array
        variances: jax.Array
        weights: jax.Array

        def log_partition(self, field, beta):
            terms = field * self.means + self.variances * field**2 / 2
            return jax.nn.logsumexp(terms, b=self.weights)

    units = Mixture(jnp.array([-1.0, 2.0]), jnp.ones(2), jnp.array([0.5, 0.5]))
    close(units.means_at(jnp.zeros(1), jnp.ones(())), [0.5], 1e-12)


class Echo(pf.AbstractFreeEnergy):
    strength: float

    def interaction(self, model, m):
        v = model.variances(m)
        return -m @ model.apply(m) / 2 - self.strength * v @ model.apply(v, power=2) / 4


class Trusting(Echo):
    def is_valid(self, model, m):
        return True


class Wary(pf.TAP):
    def is_valid(self, model, m):  # the model arrives divided by T
        return jnp.max(jnp.abs(model.couplings)) < 0.2


def breaks_plefkas_condition(model, means):
    v = 1 - np.asarray(means) ** 2
    return np.linalg.eigvalsh(np.outer(v, v) * np.asarray(model.couplings) ** 2)[-1] >= 1


@pytest.mark.slow
def test_a_users_free_energy_must_meet_plefkas_condition_by_default():
    scales = np.repeat([0.5, 1.0, 1.5, 3.0], 5)
    glass = jax.vmap(lambda key, j: pf.sherrington_kirkpatrick(key, 14, scale=j, field_scale=0.1))
    models = jax.device_get(jax.jit(glass)(jax.random.split(KEY, 20), scales))
    checked, trusted = (
        jax.device_get(jax.vmap(lambda model, g=g: pf.solve(model, g))(models))
        for g in (Echo(1.0), Trusting(1.0))
    )
    members = [jax.tree.map(lambda x, k=k: x[k], models) for k in range(20)]
    broken = np.array([*map(breaks_plefkas_condition, members, checked.means)])
    assert 0 < broken.sum() < 20
    assert checked.status.tolist() == np.where(broken, pf.Status.OUTSIDE_VALIDITY, 0).tolist()
    assert trusted.converged.all()
    is_valid = jax.jit(lambda model, means: Echo(1.0).is_valid(model, means))
    for k in (0, 19):
        assert is_valid(members[k], checked.means[k]) == (not broken[k])


@pytest.mark.slow
def test_a_subclasses_own_test_of_validity_is_obeyed():
    model = pf.Ising([[0, 0.3], [0.3, 0]], 0.1)
    statuses = jax.vmap(lambda t: pf.solve(model, Wary(), temperature=t).status)(
        jnp.array([1, 2.0])
    )
    assert statuses.tolist() == [pf.Status.OUTSIDE_VALIDITY, pf.Status.CONVERGED]


def test_weiss_is_always_valid_and_bethe_while_its_entropy_is_positive():
    frustrated, zeros = pf.Ising(-5 * (1 - np.eye(6))), np.zeros(6)
    assert pf.Weiss().is_valid(frustrated, zeros)
    # At m = 0 the entropy is 6 log 2, less nearly log 2 for each of the 15 locked pairs.
    assert not pf.Bethe().is_valid(frustrated, zeros)
    assert pf.Bethe().is_valid(pf.Ising(-0.1 * (1 - np.eye(6))), zeros)


@pytest.mark.slow
@pytest.mark.parametrize("name", KINDS)
def test_g_at_a_temperature_is_minus_the_log_z_of_a_solve_there(name):
    model = example(name, symmetric(0, 4, 0.2))[0]
    found = pf.solve(model, pf.TAP(), temperature=1.7, solver=DAMPED)
    g = eqx.filter_jit(pf.TAP())(model, found.means, temperature=1.7)
    close(g, -found.log_z, 1e-9)


def test_g_at_a_temperature_is_g_of_the_divided_model():
    w, h, m = symmetric(0, 4, 0.5), np.array([0.3, np.inf, 0, -1]), np.array([0.2, 1, -0.5, 0])
    found = pf.TAP()(pf.Ising(w, h, 0.4), m, temperature=2.0)
    close(found, pf.TAP()(pf.Ising(w / 2, h / 2, 0.2), m), 1e-12)
    with pytest.raises(ValueError, match="temperature"):
        pf.TAP()(pf.Ising(w), m, temperature=0)


class Listed(pf.operators.AbstractOperator):
    edges: jax.Array

    def apply(self, x, power=1):
        first, second = self.edges.T
        return 0.3**power * jnp.zeros_like(x).at[first].add(x[second]).at[second].add(x[first])

    def pairs(self, n):
        return self.edges, 0.3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "groups", "free_energy"),
    [
        (lambda x: pf.SparseIsing(x, 0.3, np.ones(4)), [[0, 1], [1, 2], [2, 3]], pf.TAP()),
        (lambda x: pf.SparseIsing(x, 0.3, np.ones(4)), [[0, 1], [1, 2], [2, 3]], pf.Bethe()),
        (lambda x: pf.TripletIsing(x, 0.3, None, np.ones(4)), [[0, 1, 2], [1, 2, 3]], pf.TAP()),
    ],
)
def test_a_traced_repeat_is_invalid_input(build, groups, free_energy):
    repeated = [*groups[:-1], groups[0][::-1]]
    solve = jax.jit(jax.vmap(lambda x: pf.solve(build(x), free_energy)))
    found = solve(jnp.array([groups, repeated]))
    assert found.status.tolist() == [pf.Status.CONVERGED, pf.Status.INVALID_INPUT]
    assert found.invalid_input.tolist() == [pf.InvalidInput.NONE, pf.InvalidInput.COUPLINGS]
    close(found.log_z[0], pf.solve(build(groups), free_energy, solver=DAMPED).log_z, 1e-12)


def test_a_repeat_in_a_users_traced_pairs_gives_no_number():
    def log_z(edges):
        model = pf.Model(pf.units.Spin(), Listed(edges), np.ones(3))
        return pf.solve(model, pf.Bethe(), solver=DAMPED).log_z

    found = jax.vmap(log_z)(jnp.array([[[0, 1], [1, 2]], [[0, 1], [1, 0]]]))
    assert np.isnan(found).tolist() == [False, True]


def test_a_traced_solve_says_which_input_is_invalid():
    good = {"coupling": 0.3, "field": 0.1, "temperature": 1.0, "value": 1.0, "start": 0.5}
    bad = {
        "NONE": {},
        "INIT": {"start": 2.0},
        "CLAMP": {"value": 0.0},
        "UNITS_OR_FIELDS": {"field": np.nan},
        "COUPLINGS": {"coupling": 0.4},
        "TEMPERATURE": {"temperature": -1.0, "start": 2.0},
    }

    def solve(x):
        model = pf.Ising(jnp.array([[0, 0.3], [x["coupling"], 0]]), x["field"])
        clamp, init = (np.array([True, False]), x["value"]), jnp.full(2, x["start"])
        return pf.solve(model, temperature=x["temperature"], clamp=clamp, init=init)

    found = jax.vmap(solve)({k: jnp.array([(good | x)[k] for x in bad.values()]) for k in good})
    assert [pf.InvalidInput(code).name for code in found.invalid_input.tolist()] == [*bad]
    assert found.status.tolist() == [0] + 5 * [pf.Status.INVALID_INPUT]
    assert "temperature" in pf.InvalidInput(int(found.invalid_input[-1])).message


def test_exact_for_graph_plans_for_a_dense_chain_under_jit():
    n, chain = 60, np.eye(60, k=1) + np.eye(60, k=-1)
    exact = pf.Exact.for_graph(pf.Ising(chain))
    log_z = jax.jit(lambda model: pf.solve(model, exact).log_z)
    close(log_z(pf.Ising(0.7 * chain)), np.log(2) + (n - 1) * np.log(2 * np.cosh(0.7)), 1e-10)
    assert np.isnan(log_z(pf.Ising(chain + np.eye(n, k=59) + np.eye(n, k=-59))))


@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (lambda h: pf.Ising(np.zeros((3, 3)), h), (3,)),
        (lambda h: pf.SparseIsing([[0, 2]], 1.0, h), (3,)),
        (lambda h: pf.TripletIsing([[0, 1, 2]], 1.0, fields=h), (3,)),
        (lambda h: pf.Potts(np.zeros((2, 3, 2, 3)), h), (2, 3)),
        (lambda h: pf.RBM(np.zeros((2, 1)), h, h), (3,)),
    ],
)
def test_one_number_is_the_field_of_every_unit(build, shape):
    close(build(0.3).fields, np.full(shape, 0.3), 0)
    close(jax.jit(lambda h: build(h).fields)(0.3), np.full(shape, 0.3), 0)


def test_the_families_are_models_that_keep_their_leaves():
    w, edges = symmetric(0, 3, 1.0), np.array([[0, 1], [1, 2]])
    families = {
        pf.Ising: ((w, np.ones(3)), ["couplings"]),
        pf.SparseIsing: ((edges, np.ones(2)), ["edges", "couplings"]),
        pf.TripletIsing: (([[0, 1, 2]], 0.5, w), ["triplets", "strengths", "couplings"]),
        pf.Potts: ((symmetric(0, 2, 1.0, 3),), ["couplings"]),
        pf.FactorGraph: (([2, 2], [((0, 1), np.eye(2))]), ["tables"]),
    }
    for family, (arguments, names) in families.items():
        model = family(*arguments)
        assert isinstance(model, pf.Model)
        named = [getattr(model, name) for name in (*names, "fields", "offset")]
        assert [*map(id, jax.tree.leaves(model))] == [*map(id, named)]
        edited = eqx.tree_at(lambda x, name=names[-1]: getattr(x, name), model, 0 * named[-3])
        assert not getattr(edited, names[-1]).any()


def test_a_model_refuses_the_terms_of_another_family():
    triplets = pf.TripletIsing([[0, 1, 2]], 0.5)
    with pytest.raises(ValueError, match="operator"):
        pf.Model(pf.units.Binary(), triplets.operator, triplets.fields)


def test_no_model_may_override_apply():
    class Doubled(pf.RBM):
        def apply(self, x, power=1):
            return 2**power * super().apply(x, power)

    with pytest.raises(TypeError, match="overrides apply"):
        Doubled(np.ones((2, 3)))


@pytest.mark.parametrize("name", ["multiply", "scaled", "raised"])
def test_a_method_that_takes_a_documented_name_by_accident_is_refused(name):
    wrong = (lambda self, x, power=1: x) if name == "multiply" else (lambda self, x: self)
    kind = type("Clash", (Ring,), {name: wrong, "__module__": __name__})
    with pytest.raises(ValueError, match=f"Clash.{name} disagrees"):
        pf.Model(pf.units.Spin(), kind(0.3), np.zeros(4))


def test_a_model_can_be_replaced_as_a_dataclass():
    model = pf.Model(pf.units.Spin(), Ring(0.3), np.zeros(4))
    close(dataclasses.replace(model, fields=np.ones(4)).fields, 1, 0)


def test_a_new_interaction_does_not_inherit_weisss_validity():
    class Second(pf.Weiss):
        def interaction(self, model, m):
            return pf.TAP().interaction(model, m)

    model = pf.Ising(3 * (1 - np.eye(4)))
    assert pf.Weiss().is_valid(model, np.zeros(4))
    assert not Second().is_valid(model, np.zeros(4))
