"""However a batch is split into chunks, each member gets what it gets alone."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import close, random_family, random_model, stack

import plefka as pf
from plefka._support import batching, device
from plefka._support.batching import only_if, repeat_while
from plefka._support.packing import Packing


def halvings(loop, x, matrix, limit):
    """A loop within a loop, whose lengths differ between members, with a carry of every dtype."""

    def advance(carry):
        y, count, flag, total = carry
        inner = loop(lambda z: z.sum() > 1, lambda z: z / 3, jnp.abs(matrix @ y))
        return y / 2, count + 1, ~flag, total + inner.sum()

    first = x, jnp.int32(2**24), jnp.array(False), jnp.zeros((), x.dtype)
    return loop(lambda carry: jnp.abs(carry[0]).max() > limit, advance, first)


@pytest.mark.parametrize("width", [1, 4, 11])
@pytest.mark.parametrize("axes", [(0, 0, None), (None, 0, None), (None, None, 0)])
def test_loops_in_chunks_give_what_plain_vmap_gives(monkeypatch, width, axes):
    monkeypatch.setattr(batching, "_chunk_width", lambda *_: width)
    rng = np.random.default_rng(0)
    arrays = rng.normal(size=(11, 3)), rng.normal(size=(11, 3, 3)), rng.uniform(0.01, 2, 11)
    arrays = [np.float32(x if axis == 0 else x[0]) for x, axis in zip(arrays, axes, strict=True)]
    found = jax.vmap(lambda *x: batching.in_chunks(halvings, repeat_while, *x), axes)(*arrays)
    expected = jax.vmap(lambda *x: halvings(jax.lax.while_loop, *x), axes)(*arrays)
    for a, b in zip(found[:3], expected[:3], strict=True):
        np.testing.assert_array_equal(a, b, strict=True)
    np.testing.assert_allclose(found[3], expected[3], rtol=1e-5)


@pytest.mark.parametrize("host", [np.float32, np.float64, np.int32])
def test_packing_loses_no_bit(host):
    counts = np.array([0, -1, 1, 2**24 + 1, 2**31 - 1, -(2**31), 2**30, 2**30 - 1], np.int32)
    tree = {"counts": counts, "flags": counts > 0, "host": np.arange(8, dtype=host)}
    packing = Packing(tree)
    assert len(packing.pack(tree)) == 1
    found = jax.jit(packing.unpack)(jax.jit(packing.pack)(tree))
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), found, tree)


def test_a_slow_member_holds_up_only_its_own_chunk():
    seen = []

    def count_down(x):
        jax.debug.callback(seen.append, x)
        return x - 1

    def function(x):
        return batching.in_chunks(repeat_while, lambda x: x > 0, count_down, x)

    found = jax.vmap(function)(jnp.zeros(640, int).at[7].set(10))
    jax.effects_barrier()
    assert not found.any()
    assert len(seen) == 10 * 128  # plain vmap would take each step for all 640


def test_a_branch_that_no_member_takes_is_skipped():
    seen = []

    def function(x):
        def negated():
            jax.debug.callback(seen.append, x)
            return -x

        return only_if(x > 5, negated, otherwise=x)

    np.testing.assert_array_equal(jax.vmap(function)(jnp.arange(3)), [0, 1, 2])
    jax.effects_barrier()
    assert not seen
    np.testing.assert_array_equal(jax.vmap(function)(jnp.array([1, 7])), [1, -7])


@pytest.mark.parametrize("free_energy", [pf.Plefka(3), pf.AdaptiveTAP()])
def test_members_that_each_need_a_large_matrix_run_one_at_a_time(free_energy):
    def log_z(couplings, temperature):
        model = pf.Ising(couplings, jnp.zeros(4000, np.float32))
        return pf.solve(model, free_energy, temperature=temperature).log_z

    shapes = [jax.ShapeDtypeStruct(shape, np.float32) for shape in [(4000, 4000), (50,)]]
    text = str(jax.make_jaxpr(jax.vmap(log_z, (None, 0)))(*shapes))
    assert "[4000,4000]" in text
    assert ",4000,4000]" not in text.replace("[1,4000,4000]", "")  # a loop carries a stack of one


def outputs_and_steps(model, free_energy, temperature=1.0):
    def loss(fields):
        solution = pf.solve(model.with_fields(fields), free_energy, temperature=temperature)
        return jnp.sum(solution.means**2), solution

    gradient, solution = jax.grad(loss, has_aux=True)(model.fields)
    return (gradient, solution.means, solution.log_z, solution.status), solution.steps


def outputs(*arguments):
    return outputs_and_steps(*arguments)[0]


@pytest.mark.slow
@pytest.mark.parametrize(("n", "count"), [(6, 150), (20, 40), (200, 15), (600, 2)])
def test_members_of_any_size_and_difficulty_get_their_own_solutions_and_gradients(n, count):
    models = [random_model(seed, n, 0.5) for seed in range(count - 2)]
    models += [pf.Ising(k / n * (1 - np.eye(n)), np.full(n, h)) for k, h in [(1.5, 0), (-4, 0.3)]]
    one = jax.jit(lambda model: outputs(model, pf.TAP()))
    close(jax.vmap(one)(stack(models)), stack([one(model) for model in models]), 1e-10)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "free_energy"),
    [
        (random_model(0, 30, 1.0), pf.TAP()),
        (pf.lattice((4, 5), 0.5, np.full(20, 0.1)), pf.Bethe()),
        (random_family("potts", 0, 1.0), pf.Weiss()),
    ],
)
def test_nested_batches_that_share_their_couplings(model, free_energy):
    one = jax.jit(lambda scale, t: outputs(model.with_fields(scale * model.fields), free_energy, t))
    scales, temperatures = np.array([1.0, -2.0]), np.linspace(0.7, 3, 20)
    found = jax.vmap(jax.vmap(one, (None, 0)), (0, None))(scales, temperatures)
    close(found, stack([stack([one(s, t) for t in temperatures]) for s in scales]), 1e-9)


def test_an_empty_batch_has_empty_results():
    found = jax.vmap(lambda t: pf.solve(random_model(0, 5), temperature=t))(jnp.ones(0))
    assert found.means.shape == (0, 5)


@pytest.mark.slow
def test_sizes_for_an_accelerator_change_no_result(monkeypatch):
    models = stack([random_model(seed, 20, scale) for seed, scale in enumerate([0.3, 0.6, 0.9])])
    rng = np.random.default_rng(0)
    rows = np.sign(rng.normal(size=(5000, 40)))

    def results():
        solved = jax.jit(jax.vmap(outputs_and_steps, (0, None)))
        tap, (bethe, _) = solved(models, pf.TAP()), solved(models, pf.Bethe())
        exact = pf.solve(random_model(0, 20), pf.Exact()).local_fields
        return tap, bethe, exact, pf.fit(rows, "nmf").model

    expected = results()
    jax.clear_caches()
    monkeypatch.setattr(device, "is_accelerator", lambda: jax.default_backend() == "cpu")
    close(results(), expected, 1e-10)
    jax.clear_caches()


@pytest.mark.slow
def test_an_outer_batch_may_reach_a_small_model_only_through_its_temperature():
    def means(schedule, fields):
        model = random_model(0, 8).with_fields(fields)
        return pf.solve(model, solver=pf.Annealed(pf.Automatic(), schedule)).means

    schedules, fields = np.array([[3.0, 2], [4, 1.5], [2, 1]]), np.linspace(-1, 1, 16).reshape(2, 8)
    found = jax.vmap(jax.vmap(means, (None, 0)), (0, None))(schedules, fields)
    expected = [pf.solve(random_model(0, 8).with_fields(h)).means for h in fields]
    close(found, np.array(3 * [expected]), 1e-10)
