"""Every layout of a batch gives what each member gives alone."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import close, random_family, random_model, stack

import plefka as pf
from plefka._batching import layout
from plefka._batching.lanes import Lanes
from plefka._models.base import with_fields
from plefka._support import device

LAYOUTS = {  # for 11 members
    "lanes": Lanes(11, -1, 11),
    "chunks of lanes": Lanes(4, -1, 2),
    "chunks": Lanes(6, 0, 2),
    "one at a time": Lanes(1, 0, 1),
}


@pytest.fixture(params=LAYOUTS)
def laid_out(request, monkeypatch):
    monkeypatch.setattr(layout._Program, "_layout", lambda *_: LAYOUTS[request.param])
    return layout.laid_out


def mixture_of_operations(matrix, x, shared, places):
    y = matrix @ x + x @ shared + jnp.einsum("ij,ik->kj", matrix, shared)[1] + (shared @ matrix)[0]
    y += jnp.einsum("ij,ij->i", matrix, matrix) + jnp.einsum("ij,ji->", matrix, shared)
    y = y.at[places].add(x[places[::-1]]).at[jnp.argmax(x)].set(1) + jnp.sort(x) + jnp.cumsum(x)
    y += (
        jnp.pad(x[1:], (0, 1), constant_values=x[0])
        + jnp.pad(x[:-1], (1, 0))
        + matrix.T.ravel()[:3]
    )
    y = jax.lax.fori_loop(0, 3, lambda k, y: y.at[k].set(y[k] * x[2 - k]), y)
    total, rows = jax.lax.scan(
        lambda c, row: (c + row, c * row), jnp.zeros(3), matrix, reverse=True
    )

    def shrink(carry):
        y, count, _ = carry
        inner = jax.lax.while_loop(lambda z: z.sum() > 1, lambda z: z / 3, jnp.abs(y))
        return y / 2, count + 1, inner

    def long_way():
        return jax.lax.while_loop(lambda c: jnp.abs(c[0]).max() > 0.1, shrink, (y, 0, x))

    choice = jnp.sum(x > 0) % 3
    picked = jax.lax.switch(choice, [lambda: (x, 7, y), long_way, lambda: (-y, -1, x)])
    noise = jax.random.normal(jax.random.fold_in(jax.random.key(0), choice))
    return picked, total, rows, noise, shared[0], jax.nn.softmax(jnp.concatenate([x, shared[0]]))


@pytest.mark.slow
@pytest.mark.parametrize("axes", [(0, 0, None, None), (None, 0, None, None), (0, None, 0, 0)])
def test_any_function_gives_what_vmap_gives(laid_out, axes):
    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=(11, *shape)) for shape in [(3, 3), (3,), (3, 3)]]
    arrays.append(rng.integers(3, size=(11, 4)))
    arrays = [
        jnp.asarray(x[0] if axis is None else x) for x, axis in zip(arrays, axes, strict=True)
    ]
    found = jax.vmap(lambda *x: laid_out(mixture_of_operations, *x), axes)(*arrays)
    close(found, jax.vmap(mixture_of_operations, axes)(*arrays), 1e-12)


def test_a_branch_runs_only_for_the_members_that_take_it(monkeypatch):
    monkeypatch.setattr(layout._Program, "_layout", lambda *_: Lanes(50, -1, 2))
    seen = []

    def count_down(x):
        jax.debug.callback(seen.append, x)
        return x - 1

    def function(x):
        def slow():
            return jax.lax.while_loop(lambda x: x > 0, count_down, x)

        return jax.lax.cond(x > 50, slow, lambda: x)

    found = jax.vmap(lambda x: layout.laid_out(function, x))(jnp.arange(50).at[7].set(100))
    np.testing.assert_array_equal(found, jnp.arange(50).at[7].set(0))
    jax.effects_barrier()
    assert len(seen) == 2 * 100


def outputs(model, free_energy, temperature=1.0):
    def loss(fields):
        solution = pf.solve(with_fields(model, fields), free_energy, temperature=temperature)
        return jnp.sum(solution.means**2), (solution.means, solution.log_z, solution.status)

    return jax.grad(loss, has_aux=True)(model.fields)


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
    one = jax.jit(
        lambda scale, t: outputs(with_fields(model, scale * model.fields), free_energy, t)
    )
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
        jax.clear_caches()
        solved = [jax.vmap(lambda x, f=f: outputs(x, f))(models) for f in (pf.TAP(), pf.Bethe())]
        exact = pf.solve(random_model(0, 20), pf.Exact()).local_fields
        return solved, jax.vmap(pf.solve)(models).steps, exact, pf.fit(rows, "nmf").model

    expected = results()
    monkeypatch.setattr(device, "is_accelerator", lambda: jax.default_backend() == "cpu")
    close(results(), expected, 1e-10)
    jax.clear_caches()
